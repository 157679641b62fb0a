"""`TrialStore` keeps a study's journal, MLflow runs, checkpoints and weights consistent with its trials."""

import dataclasses
import enum
import time
from collections.abc import Collection

from unirank.display import ProgressCallback
from unirank.storage import Location
from unirank.studies.records import Trial, TrialState
from unirank.studies.store.artifacts import ArtifactStore
from unirank.studies.store.journal import Journal
from unirank.studies.store.mlflow_records import build_all_records, build_trial_record
from unirank.tracking.tracker import Tracker
from unirank.workspace.layout import Workspace


class Durability(enum.IntEnum):
    """How far an update of a trial is persisted. Each level includes the lower ones."""

    MEMORY = 0
    MLFLOW = 1
    JOURNAL = 2
    BACKUP = 3  # blocks until the journal is copied to the storage


class TrialStore:
    """The trials of the study `name`, loaded from `journal`. It is not thread-safe.

    Paths in the journal are redirected to `workspace` and `blocks_directory`, since a home can be moved or copied.
    Methods that write raise `UniRankError` if the storage or MLflow fails.
    """

    def __init__(self, name: str, journal: Journal, workspace: Workspace, blocks_directory: Location) -> None:
        self._name, self._journal = name, journal
        self.artifacts = ArtifactStore(workspace.storage, name, journal.header.id)
        self._trials = {
            number: dataclasses.replace(trial, weights=self.artifacts.find_weights(trial), blocks=blocks_directory)
            for number, trial in journal.trials.items()
        }
        self._tracker = Tracker(
            workspace.home, workspace.artifacts_directory, journal.header.id, journal.database_backup
        )

    @property
    def trials(self) -> Collection[Trial]:
        """A live view of the trials."""
        return self._trials.values()

    @property
    def tracking_uri(self) -> str:
        """MLflow's URI, without any password."""
        return self._tracker.uri

    def get_trial(self, number: int) -> Trial:
        """Return the trial with `number`."""
        return self._trials[number]

    def get_run_id(self, trial: Trial | None = None) -> str:
        """Return the MLflow run id of `trial`, or of the study's parent run. It is known after `close_tracking`."""
        return self._tracker.get_run_id(trial.attempt_id if trial else self._journal.header.id)

    def save_trial(self, trial: Trial, durability: Durability = Durability.JOURNAL) -> Trial:
        """Store `trial` at the level `durability`, and return it with a new `updated_at`."""
        trial = self._trials[trial.number] = dataclasses.replace(trial, updated_at=time.time())
        if durability >= Durability.JOURNAL:
            self._journal.append(trial)
        if durability >= Durability.MLFLOW:
            self._tracker.write_run(build_trial_record(self._name, self._journal.header, trial))
        if durability >= Durability.BACKUP:
            self._journal.flush()
        return trial

    def sync_tracking(self, state: TrialState) -> None:
        """Queue the MLflow records of the study, which is in `state`, and of all its trials."""
        for record in build_all_records(self._name, self._journal.header, state, list(self.trials)):
            self._tracker.write_run(record)

    def delete_unused_files(
        self, winner: Trial | None, max_failed_checkpoints: int, *, closing: bool = False, retry: bool = True
    ) -> None:
        """Delete unneeded checkpoints and weights, but only after the journal and its backup no longer refer to them.

        Args:
            winner: The only ended trial that keeps its weights. Another can never become the best.
            max_failed_checkpoints: How many of the latest failed trials keep their checkpoints.
            closing: No trial is running any more.
            retry: Retry the backup on an object store.
        """
        losers = [trial for trial in self.trials if trial.weights and trial.state != "running" and trial is not winner]
        for trial in losers:
            self.save_trial(dataclasses.replace(trial, weights=None))
        self._journal.flush(retry=retry)
        for trial in losers:
            # Not `trial.weights`, which can be in the storage that this one was copied from.
            self.artifacts.delete_file(self.artifacts.get_weights_path(trial.number))
        self.artifacts.delete_unused_files(self.trials, max_failed_checkpoints, closing=closing)

    def close_journal(self, state: TrialState, *, retry: bool) -> None:
        """Record the study's final `state` and wait for the backup, with retries if `retry`."""
        try:
            self._journal.record_state(state)
        finally:
            self._journal.flush(retry=retry)

    def close_tracking(self, state: TrialState, callback: ProgressCallback, *, retry: bool) -> None:
        """Send the final `state` and all trials to MLflow. If `retry`, retry failed writes and notify `callback`."""
        self.sync_tracking(state)
        self._tracker.delete_runs_except([trial.attempt_id for trial in self.trials])
        self._tracker.flush(callback, retry=retry)

    def back_up_run(self, run_id: str) -> None:
        """Update the backup with what was added to the MLflow run `run_id` after `close_tracking`, such as a model."""
        self._tracker.export_run(run_id)
