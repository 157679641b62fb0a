"""Latency of commands and Python calls, other than the training steps and the preparation of large logs."""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import unirank
from unirank.distributed import DistributedContext
from unirank.metrics.accumulator import USER_GROUP_COUNT, MetricAccumulator
from unirank.studies.execution.callbacks import StudyCallback
from unirank.studies.records import Trial


def print_latency(name: str, seconds: float) -> None:
    """Print one line of JSON with the latency, in `seconds`, of the operation `name`."""
    print(json.dumps({"operation": name, "seconds": round(seconds, 3)}), flush=True)


def time_call[T](name: str, function: Callable[[], T], repeat_count: int = 1) -> T:
    """Call `function` `repeat_count` times, print the median latency under `name`, and return the last result."""
    durations = []
    for _ in range(repeat_count):
        start_time, result = time.perf_counter(), function()
        durations.append(time.perf_counter() - start_time)
    print_latency(name, statistics.median(durations))
    return result


def time_command(name: str, *arguments: object, repeat_count: int = 1) -> None:
    """Like `time_call`, for `unirank ARGUMENTS` in a new process. Raises `CalledProcessError` if it fails."""
    command = [sys.executable, "-m", "unirank", *map(str, arguments)]
    time_call(name, functools.partial(subprocess.run, command, check=True, capture_output=True), repeat_count)


def measure_metrics(row_count: int = 10_000_000, block_count: int = 80) -> None:
    """Time one task's AUC, logloss, GAUC and calibration ratio on `row_count` rows, added in `block_count` blocks."""
    rng = np.random.default_rng(0)
    logits = rng.normal(-0.5, 1, row_count).astype(np.float32)
    labels, user_ids = rng.logistic(size=row_count) < logits, np.arange(row_count // block_count) // 1000

    def compute_metrics() -> None:
        accumulator = MetricAccumulator()
        for block in zip(np.split(logits, block_count), np.split(labels, block_count), strict=True):
            accumulator.add_rows(*block, user_ids, user_ids % USER_GROUP_COUNT)
        accumulator.compute_metrics(DistributedContext())

    time_call(f"metrics on {row_count:,} rows", compute_metrics, 3)


class TrialTimingCallback(StudyCallback):
    """Records each finished trial's end time and training seconds, by trial number."""

    def __init__(self) -> None:
        self.timings: dict[int, tuple[float, float]] = {}

    def on_trial_update(self, trial: Trial) -> None:
        if trial.state == "finished" and trial.progress:
            self.timings.setdefault(trial.number, (time.perf_counter(), trial.progress.seconds))


def measure_trial_overhead(home: Path) -> None:
    """Time the interval between two trials' ends in `home`, with five evaluations but no training steps."""
    callback = TrialTimingCallback()
    unirank.tune("rankmixer", "demo:20k", trials=9, early_stop=False, parallel=1, home=home, observer=callback)
    end_times, training_seconds = np.array(list(callback.timings.values())).T
    print_latency("overhead of a short trial", float(np.median(np.diff(end_times) - training_seconds[1:])))


def measure_prediction(home: Path) -> None:
    """Time training a model in `home`, finding the finished run, loading the model and scoring with it."""
    run = time_call("train on demo, Python", lambda: unirank.train("rankmixer", "demo", name="latency", home=home))
    time_command(
        "train again, command", "train", "--model=rankmixer", "--dataset=demo", "--name=latency", "--home", home
    )
    [log_path] = home.glob("raw/demo-200000-*/log_*.csv")
    log = pd.read_csv(log_path)
    request = pd.DataFrame({"user_id": 3, "video_id": range(300), "time_ms": log.time_ms.max() + 1, "tab": 1})
    request.to_csv(home / "request.csv", index=False)
    for name, events_path in (("300 candidates", home / "request.csv"), (f"{len(log):,} rows", log_path)):
        arguments = ["predict", run.run_id, "--events", events_path, "--out", home / "scored.csv", "--home", home]
        time_command(f"predict {name}, command", *arguments)
    scorer = time_call("load", lambda: unirank.load(run.run_id, home=home))
    time_call("score 300 candidates, Python", lambda: scorer.score(request), 9)
    time_call(f"score {len(log):,} rows, Python", lambda: scorer.score(log))


def measure_analysis(home: Path) -> None:
    """Time `fit` on generated tables of runs, and `report` on the `tune` study in `home`."""
    rng, csv_path = np.random.default_rng(0), home / "runs.csv"
    for run_count in (30, 3000):
        sizes = 10 ** rng.uniform(4, 8, run_count)
        pd.DataFrame({"size": sizes, "loss": 0.3 + sizes**-0.3 + rng.normal(0, 5e-4, run_count)}).to_csv(csv_path)
        time_command(f"fit {run_count:,} runs, command", "fit", "--csv", csv_path, "--size=size", "--loss=loss")
    [tune_study] = [study for study in unirank.list_studies(home=home) if study.kind == "tune"]
    time_command("report of a search, command", "report", tune_study.name, "--home", home)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    time_command("--help", "--help", repeat_count=5)
    measure_metrics()
    with tempfile.TemporaryDirectory() as home:
        time_command("prepare demo, command", "prepare", "--dataset=demo", "--home", home)
        time_command("prepare again, command", "prepare", "--dataset=demo", "--home", home)
        for measure in (measure_trial_overhead, measure_prediction, measure_analysis):
            measure(Path(home))


if __name__ == "__main__":
    main()
