"""Converts the MLflow runs of a study to pandas DataFrames."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from unirank.tracking.reader import RunReader, StoredRun
from unirank.tracking.schema import AXIS_GROUP, decode_tags, get_leave_one_out_artifact, list_groups

_TRAINING_FLOPS_FACTOR = 3  # a backward pass has twice the matmuls of a forward pass
_IDENTITY_TAGS = ("study", "dataset", "protocol", "fingerprint", "model", "simulated")
_NUMERIC_PARAMS = ("width", "depth", "length", "learning_rate")
_COST_METRICS = (
    "dense_parameters",
    "embedding_parameters",
    "flops_per_sample",
    "nominal_flops_per_sample",
    "mean_window_events",
)
_TASK_METRICS = ("auc", "logloss")
_ROUND_COLUMNS = (
    *_IDENTITY_TAGS,
    *("run_id", "hardware", "seed", "axis", *_NUMERIC_PARAMS, *_COST_METRICS),
    *("round", "samples", "training_flops", "device_seconds", *_TASK_METRICS, "mean_auc"),
)


def is_finished_final(run: StoredRun) -> bool:
    """Return whether `run` has the role "final", as opposed to "tuning", and has finished."""
    return (run.tags.get("role"), run.tags["state"]) == ("final", "finished")


def build_run_frame(runs: Sequence[StoredRun]) -> pd.DataFrame:
    """Return a row for each of `runs`, with a column per decoded tag and per metric, at its last value."""
    return pd.DataFrame(
        [
            {
                **{"chosen": {}, "searched": [], "base": []},
                **decode_tags(run.tags),
                "objective": float("nan"),  # the column is the metric, not the tag of the same name
                "seed": int(run.params["seed"]),
                **run.metrics,
                "run_id": run.id,
                "settings": run.params,
            }
            for run in runs
        ]
    )


def load_leave_one_out(reader: RunReader, runs: Sequence[StoredRun]) -> list[dict[str, Any] | None]:
    """Read the leave-one-out test metrics of each of `runs` with `reader`; None unless it is a tested final run."""
    return [
        reader.read_json_artifact(run, get_leave_one_out_artifact("test"))
        if is_finished_final(run) and any(name.startswith("test/") for name in run.metrics)
        else None
        for run in runs
    ]


def load_curve_frame(reader: RunReader, runs: Sequence[StoredRun], metric: str) -> pd.DataFrame:
    """Read the history of `metric` for `runs` with `reader`, as the columns `run_id`, `samples` and `value`."""
    rows = [(run.id, *point) for run in runs for point in reader.get_metric_history(run, metric).items()]
    return pd.DataFrame(rows, columns=["run_id", "samples", "value"])


def load_round_frame(reader: RunReader, runs: Sequence[StoredRun]) -> pd.DataFrame:
    """Read the finished final runs among `runs` with `reader`, as a row per run, round and axis that it lies on."""
    frame = pd.DataFrame([row for run in runs if is_finished_final(run) for row in _load_round_rows(reader, run)])
    return frame.reindex(columns=[*_ROUND_COLUMNS, *(name for name in frame if name not in _ROUND_COLUMNS)])


def _load_round_rows(reader: RunReader, run: StoredRun) -> list[dict[str, Any]]:
    tags = decode_tags(run.tags)
    task_metrics = [
        name for name in run.metrics if name.startswith("rung/") and name.rpartition("/")[2] in _TASK_METRICS
    ]
    histories = {
        name.removeprefix("rung/"): reader.get_metric_history(run, name)
        for name in (*task_metrics, "rung/mean_auc", "rung/device_seconds")
    }
    run_columns = {
        **{name: tags[name] for name in _IDENTITY_TAGS},
        "run_id": run.id,
        "hardware": tags["hardware"],
        "seed": int(run.params["seed"]),
        **{name: pd.to_numeric(run.params.get(name, "nan"), errors="coerce") for name in _NUMERIC_PARAMS},
        **{name: run.metrics.get(name) for name in _COST_METRICS},
    }
    axes, rows = list_groups(tags, AXIS_GROUP), []
    for round_number, samples in enumerate(histories["device_seconds"], start=1):
        row = {name: history.get(samples) for name, history in histories.items()}
        for metric in _TASK_METRICS:
            values = [value for task in tags["objective_tasks"] if (value := row.get(f"{task}/{metric}")) is not None]
            row[metric] = sum(values) / len(values) if values else float("nan")
        training_flops = _TRAINING_FLOPS_FACTOR * run.metrics["flops_per_sample"] * samples
        progress = {"round": round_number, "samples": samples, "training_flops": training_flops}
        rows += [run_columns | row | progress | {"axis": axis} for axis in axes]
    return rows
