"""Helpers for the tests that run whole studies."""

import time
from pathlib import Path

from unirank.studies.execution.callbacks import StudyCallback
from unirank.tracking.client import connect_mlflow

FAULTY_MODEL = f"{Path(__file__).parent / 'faulty_model.py'}:FaultyModel"
SMALL_SETTINGS = {"width": 16, "depth": 1, "length": 8, "embedding_width": 4}


class RecordingCallback(StudyCallback):
    """Collects the messages, and the numbers of the trials that ran."""

    def __init__(self):
        self.messages, self.started_numbers = [], set()

    def on_message(self, text):
        self.messages.append(text)

    def on_trial_update(self, trial):
        if trial.state == "running":
            self.started_numbers.add(trial.number)


class DelayingCallback(StudyCallback):
    """Delays each trial's first step by `seconds`, so that a time budget expires during the first trial."""

    def __init__(self, seconds):
        self.seconds = seconds

    def on_trial_update(self, trial):
        if trial.state == "running" and trial.setup and not trial.progress:
            time.sleep(self.seconds)


def read_mlflow_runs(home, study):
    """Return the MLflow client, the study's parent run, and its child runs by id."""
    client, experiment_id = connect_mlflow(home, home)
    runs = client.search_runs([experiment_id], f"tags.`unirank.study` = '{study}'")
    [parent] = [run for run in runs if run.data.tags["unirank.kind"] != "trial"]
    return client, parent, {run.info.run_id: run for run in runs if run is not parent}
