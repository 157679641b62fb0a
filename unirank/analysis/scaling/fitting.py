"""Fits scaling laws to a sweep or to any table of runs, and estimates the marginal return of each axis."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from unirank.analysis.estimate import Estimate
from unirank.analysis.metadata import require_same_data
from unirank.analysis.scaling.curves import Form
from unirank.analysis.scaling.laws import CONFIDENCE_LEVEL, TREND_ALPHA, ScalingLaw, fit_scaling_law
from unirank.analysis.scaling.points import ScalingPoints
from unirank.analysis.scaling.types import MarginalReturn, ScalingFit
from unirank.analysis.significance import SeedScores, estimate_difference
from unirank.errors import build_unknown_name_error

SIZE_AXES = ("width", "depth", "length")
AXES = (*SIZE_AXES, "joint", "data", "width+data", "depth+data")
LOSS_NAMES = {"logloss": "logloss", "auc": "1 − AUC"}  # by metric
_VARIABLE_NAMES = {"dense_parameters": "parameters"}  # by column


def parse_loss_metric(metric: str | None) -> str | None:
    """Return `metric` in lower case, or None if it is None. Raise `UniRankError` if it is not in `LOSS_NAMES`."""
    if metric is not None and metric.lower() not in LOSS_NAMES:
        raise build_unknown_name_error("metric", metric, LOSS_NAMES)
    return metric and metric.lower()


def fit_table(
    table: pd.DataFrame, size_column: str, loss_column: str, data_column: str | None = None, form: Form | None = None
) -> ScalingFit:
    """Fit `loss_column` against `size_column` and `data_column`, treating each row of `table` as an independent run.

    Without `form`, hold-out validation selects one.
    """
    variables = (size_column, data_column) if data_column else (size_column,)
    sizes = table[list(variables)].to_numpy(float)
    points = ScalingPoints(variables, sizes, table[loss_column].to_numpy(float), np.arange(len(table)), sizes[:, 0])
    return ScalingFit(fit_scaling_law(points, form), loss_column)


def fit_scaling_laws(
    rounds: pd.DataFrame,
    tasks: Sequence[str | None] = (None,),
    *,
    axes: Sequence[str] = AXES,
    metrics: Sequence[str] = tuple(LOSS_NAMES),
    form: Form | None = None,
) -> tuple[tuple[ScalingFit, ...], tuple[MarginalReturn, ...]]:
    """Fit a scaling law for each model, task, metric and axis.

    Args:
        rounds: A table with the columns of `unirank.scaling_runs`.
        tasks: The tasks to fit. None stands for the mean over the objective's tasks.
        axes: The axes to fit. Those without runs are skipped.
        metrics: Keys of `LOSS_NAMES`.
        form: The functional form. By default, hold-out validation selects one for each fit.

    Returns:
        The fits, and the marginal returns on `tasks[0]`, the most efficient first within each model and metric.

    Raises:
        UniRankError: If the runs differ in their data.
    """
    require_same_data(rounds)
    fits, returns = [], []
    for model, model_rounds in rounds.groupby("model", sort=False):
        for task_index, task in enumerate(tasks):
            for metric in metrics:
                axis_returns = []
                for axis, rows in _iter_axis_rows(model_rounds):
                    if axis not in axes or not (points := build_axis_points(rows, axis, metric, task)):
                        continue
                    law = _fit_axis(points, rows, axis, metric, task, form)
                    fits.append(fit := ScalingFit(law, LOSS_NAMES[metric], str(model), axis, metric, task))
                    if task_index == 0 and axis in (*SIZE_AXES, "data"):
                        axis_returns.append(_estimate_marginal_return(fit, rows, model_rounds))
                returns += sorted(filter(None, axis_returns), key=lambda step: -step.efficiency.value)
    return tuple(fits), tuple(returns)


def get_losses(rows: pd.DataFrame, metric: str, task: str | None = None) -> pd.Series:
    """Return the loss of each of `rows` for `metric` and `task`: 1 − AUC for "auc", and NaN if it was not recorded."""
    values = rows.get(f"{task}/{metric}" if task else metric, pd.Series(np.nan, rows.index)).astype(float)
    return 1 - values if metric == "auc" else values


def select_last_round(rounds: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `rounds` with the highest round number, at the end of the epoch."""
    return rounds[rounds["round"] == rounds["round"].max()]


def build_axis_points(rows: pd.DataFrame, axis: str, metric: str, task: str | None = None) -> ScalingPoints | None:
    """Return the points of `axis` in `rows` for `metric` and `task`, or None if the loss is undefined on all rows.

    Rows with a size of zero are dropped, because a power law is undefined there.
    """
    if axis == "joint":
        columns = [name for name in SIZE_AXES if rows[name].nunique() > 1] or ["dense_parameters"]
    else:
        columns = [_select_size_column(rows, component) for component in axis.split("+")]
    rows = rows[(rows[columns] > 0).all(axis=1) & (get_losses(rows, metric, task) > 0)]
    if rows.empty:
        return None
    sizes, variables = rows[columns].to_numpy(float), tuple(_VARIABLE_NAMES.get(name, name) for name in columns)
    scale = rows["flops_per_sample"].to_numpy(float) if axis == "joint" else sizes[:, 0]
    points = ScalingPoints(
        variables, sizes, get_losses(rows, metric, task).to_numpy(), pd.factorize(rows["run_id"])[0], scale
    )
    return _select_decreasing_variables(points) if axis == "joint" else points


def aggregate_by_size(rounds: pd.DataFrame) -> pd.DataFrame:
    """Return a row per model, axis and size of `rounds`, with the means over seeds at the end of the epoch."""
    groups = select_last_round(rounds).groupby(["model", "axis", *SIZE_AXES], dropna=False)
    costs = ["dense_parameters", "flops_per_sample", "nominal_flops_per_sample", "training_flops", "device_seconds"]
    table = groups[[*costs, "mean_window_events", "learning_rate", "mean_auc", *LOSS_NAMES]].mean()
    table = table.join(groups[list(LOSS_NAMES)].std().add_suffix("_sd")).assign(seeds=groups.size()).reset_index()
    return table.sort_values(
        ["model", "axis"], key=lambda column: column.map(AXES.index) if column.name == "axis" else column, kind="stable"
    )


def _iter_axis_rows(model_rounds: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each axis and its rows. Size axes use the last round, and the data axis uses the base size."""
    rows_by_axis = dict(iter(model_rounds.groupby("axis")))
    for axis in (*SIZE_AXES, "joint"):
        if axis in rows_by_axis:
            yield axis, select_last_round(rows_by_axis[axis])
    yield "data", _select_base_rows(model_rounds, model_rounds).drop_duplicates(["run_id", "round"])
    for axis in ("width", "depth"):
        if axis in rows_by_axis:
            yield f"{axis}+data", rows_by_axis[axis]


def _select_size_column(rows: pd.DataFrame, axis: str) -> str:
    """Size is the dense parameter count, unless `axis` leaves that unchanged, as length or shared layers do."""
    if axis == "data":
        return "samples"
    return axis if axis == "length" or rows["dense_parameters"].nunique() < rows[axis].nunique() else "dense_parameters"


def _select_decreasing_variables(points: ScalingPoints) -> ScalingPoints:
    """Keep only the variables with which the loss decreases, if there are any.

    Any other variable has an unidentifiable exponent, which would invalidate the joint fit. A variable without a trend
    is dropped. One that increases the loss is fixed at its best value, or its effect would be counted as noise.
    """
    p_values = [points.compute_trend_p_values(column) for column in range(len(points.variables))]
    increasing = [
        column for column, (p_decrease, p_increase) in enumerate(p_values) if p_increase <= min(p_decrease, TREND_ALPHA)
    ]
    decreasing = [
        column
        for column, (p_decrease, _) in enumerate(p_values)
        if p_decrease <= TREND_ALPHA and column not in increasing
    ]
    if not decreasing:
        return points
    return functools.reduce(ScalingPoints.fix_at_best_value, increasing, points).select_variables(decreasing)


def _fit_axis(
    points: ScalingPoints, rows: pd.DataFrame, axis: str, metric: str, task: str | None, form: Form | None
) -> ScalingLaw:
    size_axis, includes_data, _ = axis.partition("+")
    # Large models converge faster, which can produce a trend in size that disappears by the end of the epoch.
    last_round_points = build_axis_points(select_last_round(rows), size_axis, metric, task) if includes_data else None
    if last_round_points and not fit_scaling_law(last_round_points, form).reliable:
        return ScalingLaw(points, f"{size_axis} alone has none at the end of the epoch")
    return fit_scaling_law(points, form)


def _select_base_rows(rows: pd.DataFrame, model_rounds: pd.DataFrame) -> pd.DataFrame:
    """Return the `rows` at the size that lies on the most axes. Among several such sizes, use the median one."""
    axis_counts = rows["run_id"].map(model_rounds.groupby("run_id")["axis"].nunique())
    groups = [group for _, group in rows[axis_counts == axis_counts.max()].groupby(list(SIZE_AXES), dropna=False)]
    return groups[(len(groups) - 1) // 2]


def _estimate_marginal_return(fit: ScalingFit, rows: pd.DataFrame, model_rounds: pd.DataFrame) -> MarginalReturn | None:
    """Return the gain of one step up from the base size, or of the last step in data; None with only one size."""
    assert fit.model and fit.axis and fit.metric
    is_data_axis = fit.axis == "data"
    size_column, axis_column = _select_size_column(rows, fit.axis), "samples" if is_data_axis else fit.axis
    rows = rows.assign(loss=get_losses(rows, fit.metric, fit.task)).dropna(subset="loss")
    rows = rows[rows[size_column] > 0]
    sizes = rows.groupby(axis_column, as_index=False)[list({size_column, "training_flops"} - {axis_column})].mean()
    if len(sizes) < 2:
        return None
    base_value = math.inf if is_data_axis else _select_base_rows(rows, model_rounds)[axis_column].iloc[0]
    index = min(int(sizes[axis_column].searchsorted(base_value)), len(sizes) - 2)
    start, end = sizes.iloc[index], sizes.iloc[index + 1]
    if is_data_axis:
        cost_ratio = end[axis_column] / start[axis_column]
    else:
        cost_ratio = max(end["training_flops"], 1) / max(start["training_flops"], 1)
    build_return = functools.partial(
        MarginalReturn, fit.model, fit.axis, fit.loss, int(start[axis_column]), int(end[axis_column]), float(cost_ratio)
    )
    if fit.law.reliable:
        return build_return(fit.law.estimate_gain(start[size_column], end[size_column]), "law", True)
    start_losses, end_losses = (
        rows[rows[axis_column] == size[axis_column]].set_index("run_id")["loss"] for size in (start, end)
    )

    def measure_gain(level: float) -> Estimate:
        if is_data_axis:  # paired, because both ends come from the same runs
            return SeedScores((start_losses - end_losses).dropna().to_numpy()).estimate_mean(level)
        return estimate_difference(
            SeedScores(start_losses.to_numpy()), SeedScores(end_losses.to_numpy()), level
        ).estimate

    return build_return(measure_gain(CONFIDENCE_LEVEL), "measured", measure_gain(1 - 2 * TREND_ALPHA).low > 0)
