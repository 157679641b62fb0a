"""The summary of a run that has been evaluated on the test split."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType

from unirank.cli.rendering.common import build_table, format_metric

if TYPE_CHECKING:
    from unirank.api.results import RunResult
    from unirank.training.evaluation import Evaluation

_METRIC_HEADERS = {
    "auc": "test AUC",
    "logloss": "logloss",
    "normalised_entropy": "NE",
    "user_auc": "GAUC",
    "calibration": "calibration\nratio",
}
_RANKING_METRICS = ("auc", "user_auc")
_MAX_SLICE_TASKS = 6  # More columns would not fit in a terminal.


def render_run_result(result: RunResult) -> Iterator[RenderableType]:
    """Yield the metrics of `result` per task and slice, any comparison with production, and its size and speed."""
    yield "\nThe data is simulated." if result.simulated else ""
    headers = {
        metric: header
        for metric, header in _METRIC_HEADERS.items()
        if metric in _RANKING_METRICS or not result.negatives_drawn
    }
    yield build_table(
        [
            {"task": task, "valid AUC": format_metric(result.valid[task].auc)}
            | {header: format_metric(getattr(metrics, metric)) for metric, header in headers.items()}
            | {"pos.": metrics.positives}
            for task, metrics in result.test.items()
        ]
    )
    if result.negatives_drawn:
        yield "With sampled negatives, scores rank items but are not probabilities, so there is no logloss."
    for split, evaluation in (("validation", result.valid), ("test", result.test)):
        if single_class_tasks := [task for task, metrics in evaluation.items() if metrics.auc is None]:
            yield f"The {split} split has only one class of {', '.join(single_class_tasks)}, so its AUC is undefined."
    yield from _render_slices(result.test)
    yield from _render_production_comparison(result.test)
    mode = f"{result.precision}{', compiled' if result.compiled else ''}"
    yield f"\n{result.dense_parameters:,} dense parameters; {result.samples_per_second:,.0f} samples/s ({mode})."
    yield f"MLflow run: {result.run_id}"


def _render_slices(evaluation: Evaluation) -> Iterator[RenderableType]:
    shown_tasks = list(evaluation.items())[:_MAX_SLICE_TASKS]
    rows = [
        {"test AUC by slice": slice_name, "rows": row_count}
        # The trailing space keeps a task that is named "rows" from replacing that column.
        | {f"{task} ": format_metric(metrics.slices[slice_name].auc) for task, metrics in shown_tasks}
        for slice_name in next(iter(evaluation.values())).slices
        if (row_count := max(metrics.slices[slice_name].rows for metrics in evaluation.values()))
    ]
    if rows:
        yield ""
        yield build_table(rows)


def _render_production_comparison(evaluation: Evaluation) -> Iterator[RenderableType]:
    rows = [
        {
            "task": task,
            "rows": comparison.ours.rows,
            "production\nAUC": format_metric(comparison.theirs.auc),
            "candidate\nAUC": format_metric(comparison.ours.auc),
            "production\nlogloss": format_metric(comparison.theirs.logloss),
            "candidate\nlogloss": format_metric(comparison.ours.logloss),
        }
        for task, metrics in evaluation.items()
        if (comparison := metrics.production)
    ]
    if rows:
        yield "\nThis candidate against your production model, on the test rows that have a production score:"
        yield build_table(rows)
