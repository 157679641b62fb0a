"""Selects the model size and sample count with the lowest predicted loss within a compute budget."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, special

from unirank.analysis.estimate import Estimate
from unirank.analysis.metadata import require_same_data
from unirank.analysis.scaling.budget import Budget
from unirank.analysis.scaling.fitting import SIZE_AXES, build_axis_points, get_losses, select_last_round
from unirank.analysis.scaling.laws import CONFIDENCE_LEVEL, ScalingLaw, fit_scaling_law
from unirank.errors import UniRankError

_MAX_EXTRAPOLATION = 4  # a multiple of the largest measured width, depth or length
_COST_COLUMNS = ["dense_parameters", "flops_per_sample"]

CostFunction = Callable[[str, Mapping[str, int]], tuple[int, int] | None]
"""Maps a run id and new sizes to (dense parameters, FLOPs per sample), or to None if the model rejects the sizes."""


@dataclass(frozen=True)
class PlanCandidate:
    """A model size and a sample count, with their cost and predicted loss. The fields are JSON keys."""

    model: str
    axis: str
    sizes: dict[str, int]
    rounds: int
    samples: int
    dense_parameters: int
    flops_per_sample: int
    training_flops: float
    device_seconds: float
    loss: Estimate  # with the prediction interval for one run
    extrapolation: float  # the size divided by the largest measured size; 1 within the measured range
    no_law: str | None  # if set, `loss` is a measured mean, and this is why no scaling law predicts it
    run_id: str  # the nearest measured run, which supplies all other settings
    condition: str | None = None  # the `Points.condition` of the scaling law that predicted `loss`

    def get_cost(self, budget: Budget) -> float:
        """Return the training cost in the unit of `budget`."""
        return getattr(self, budget.unit)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, with the entries of `sizes` at the top level."""
        values = dataclasses.asdict(self)
        return {**values.pop("sizes"), **values}


def plan_budget(
    rounds: pd.DataFrame, budget: Budget, metric: str, compute_cost: CostFunction, max_flops: float | None = None
) -> tuple[PlanCandidate, list[PlanCandidate]]:
    """Select the candidate with the lowest predicted loss. Each round of the epoch has its own scaling law.

    Args:
        rounds: A table with the columns of `unirank.scaling_runs`.
        budget: The limit on the training cost.
        metric: "logloss" or "auc".
        compute_cost: Supplies the cost of sizes that were not measured.
        max_flops: The limit on the FLOPs of scoring one sample.

    Returns:
        The best candidate overall, and the best of each model and axis in order of increasing loss.

    Raises:
        UniRankError: If the runs differ in their data or lack `metric`, or no candidate is within the limits.
    """
    require_same_data(rounds)
    rounds = rounds[get_losses(rounds, metric) > 0]
    if rounds.empty:
        raise UniRankError(f"The runs recorded no {metric}.\nChoose another --metric.")
    candidates = [
        candidate
        for (_, axis), rows in rounds.groupby(["model", "axis"], sort=False)
        for candidate in _generate_candidates(rows, str(axis), metric, compute_cost)
    ]
    servable = [candidate for candidate in candidates if max_flops is None or candidate.flops_per_sample <= max_flops]
    if not servable:
        min_flops = min(candidate.flops_per_sample for candidate in candidates)
        raise UniRankError(
            f"--max-flops={max_flops:g} is below the {min_flops:,} FLOPs per sample of the smallest measured size."
            "\nRaise --max-flops."
        )
    affordable = [candidate for candidate in servable if candidate.get_cost(budget) <= budget.amount]
    if not affordable:
        min_budget = Budget(min(candidate.get_cost(budget) for candidate in servable), budget.unit)
        raise UniRankError(f"--budget is {budget}, but the cheapest measured run costs {min_budget}.\nRaise --budget.")
    last_round = select_last_round(rounds).drop_duplicates("run_id")
    size_keys = [last_round[name] for name in ("model", *SIZE_AXES)]
    seed_variance = get_losses(last_round, metric).groupby(size_keys, dropna=False).var().median()
    tolerance = 0.0 if math.isnan(seed_variance) else math.sqrt(seed_variance) / 2

    def select_best(options: list[PlanCandidate]) -> PlanCandidate:
        """Return the cheapest option whose loss is within half a seed standard deviation of the lowest."""
        max_loss = min(option.loss.value for option in options) + tolerance
        near_best = (option for option in options if option.loss.value <= max_loss)
        return min(near_best, key=lambda option: option.get_cost(budget))

    groups = itertools.groupby(affordable, lambda candidate: (candidate.model, candidate.axis))
    best_by_axis = sorted((select_best(list(group)) for _, group in groups), key=lambda candidate: candidate.loss.value)
    return select_best(affordable), best_by_axis


def _get_size_settings(rows: pd.DataFrame) -> list[str]:
    return [name for name in SIZE_AXES if rows[name].notna().all()]


def _generate_candidates(
    rows: pd.DataFrame, axis: str, metric: str, compute_cost: CostFunction
) -> Iterator[PlanCandidate]:
    """Yield a candidate for each round and size of one model's `axis`."""
    size_settings = _get_size_settings(rows)
    laws = {
        round_number: (
            fit_scaling_law(points)
            if axis != "data" and (points := build_axis_points(round_rows, axis, metric))
            else None
        )
        for round_number, round_rows in rows.groupby("round")
    }
    last_law = laws[max(laws)]  # unmeasured sizes are candidates only if a scaling law holds at the end of the epoch
    unmeasured = pd.DataFrame()
    if last_law and last_law.reliable:
        unmeasured = _build_unmeasured_sizes(rows, axis, last_law, compute_cost)
    for round_number, round_rows in rows.groupby("round"):
        law, round_rows = laws[round_number], round_rows.assign(loss=get_losses(round_rows, metric))
        table = _aggregate_measured_sizes(round_rows, size_settings)
        table["no_law"] = law.reason if law else "the model has no size setting"
        table["extrapolation"] = 1.0
        if law and law.reliable:
            table = _add_predictions(table, unmeasured, law)
        training_factor = float((round_rows["training_flops"] / round_rows["flops_per_sample"]).mean())
        for row in table.to_dict("records"):
            yield PlanCandidate(
                model=str(round_rows["model"].iloc[0]),
                axis=axis,
                sizes={name: int(row[name]) for name in size_settings},
                rounds=int(round_number),
                samples=int(round_rows["samples"].min()),
                dense_parameters=int(row["dense_parameters"]),
                flops_per_sample=int(row["flops_per_sample"]),
                training_flops=training_factor * row["flops_per_sample"] if row["flops_per_sample"] else 0.0,
                device_seconds=row["device_seconds"],
                loss=Estimate(row["loss"], row["low"], row["high"]),
                extrapolation=row["extrapolation"],
                no_law=row["no_law"] if isinstance(row["no_law"], str) else None,
                run_id=row["run_id"],
                condition=law.points.condition if law and pd.isna(row["no_law"]) else None,
            )


def _aggregate_measured_sizes(rows: pd.DataFrame, size_settings: list[str]) -> pd.DataFrame:
    """Return a row per size, with its mean loss and Student's prediction interval, which is NaN with one seed."""
    means = {name: (name, "mean") for name in (*_COST_COLUMNS, "device_seconds", "loss")}
    groups = rows.groupby(size_settings or ["model"], as_index=False)
    table = groups.agg(**means, run_id=("run_id", "first"), seeds=("loss", "size"), variance=("loss", "var"))
    t_quantile = special.stdtrit(table["seeds"] - 1, (1 + CONFIDENCE_LEVEL) / 2)
    margin = t_quantile * np.sqrt(table["variance"] * (1 + 1 / table["seeds"]))
    return table.assign(low=(table["loss"] - margin).clip(lower=0), high=table["loss"] + margin)


def _add_predictions(measured: pd.DataFrame, unmeasured: pd.DataFrame, law: ScalingLaw) -> pd.DataFrame:
    """Return the measured and unmeasured sizes together, with the predictions of `law` wherever it applies."""
    table = pd.concat([measured, unmeasured], ignore_index=True)
    # Device time is modelled as a constant overhead plus a term proportional to the FLOPs.
    design = np.column_stack([np.ones(len(table)), table["flops_per_sample"] / max(table["flops_per_sample"].max(), 1)])
    coefficients, _ = optimize.nnls(design[: len(measured)], measured["device_seconds"].to_numpy(float))
    table["device_seconds"] = table["device_seconds"].fillna(pd.Series(design @ coefficients))
    sizes = table.rename(columns={"dense_parameters": "parameters"})[list(law.points.variables)].to_numpy(float)
    has_fixed_values = _match_fixed_values(table, law)
    is_predicted = (sizes > 0).all(1) & has_fixed_values
    table.loc[is_predicted, ["loss", "low", "high"]] = np.column_stack(law.predict(sizes[is_predicted]))
    table.loc[is_predicted, "no_law"] = None
    table.loc[~is_predicted, "no_law"] = "a scaling law is undefined at size zero"
    table.loc[~has_fixed_values, "no_law"] = f"the scaling law holds only {law.points.condition}"
    table["extrapolation"] = np.where(is_predicted, np.maximum((sizes / law.points.sizes.max(0)).max(1), 1), 1)
    return table[(table["low"] > 0) | (table["extrapolation"] == 1)].dropna(subset="loss")


def _match_fixed_values(rows: pd.DataFrame, law: ScalingLaw) -> np.ndarray:
    fixed_values = dict(law.points.fixed_values)
    return (rows[list(fixed_values)].to_numpy(float) == list(fixed_values.values())).all(1)


def _build_unmeasured_sizes(rows: pd.DataFrame, axis: str, law: ScalingLaw, compute_cost: CostFunction) -> pd.DataFrame:
    """Return valid sizes between and beyond the measured ones, each with its exact cost and nearest measured run."""
    size_settings = _get_size_settings(rows)
    varied = [name for name in size_settings if name in (law.points.variables if axis == "joint" else [axis])]
    measured = rows[_match_fixed_values(rows, law)].drop_duplicates(size_settings).sort_values(size_settings)
    measured_values = set(measured[varied].itertuples(index=False, name=None))
    unmeasured = []
    for values in itertools.product(*(_build_size_grid(rows, name, 1 if axis == "joint" else 3) for name in varied)):
        if values in measured_values:
            continue
        sizes = dict(zip(varied, values, strict=True))
        distance = np.abs(np.log1p(measured[varied].to_numpy(float)) - np.log1p(values)).sum(1)
        nearest_run = measured.iloc[int(distance.argmin())]
        if costs := compute_cost(nearest_run["run_id"], sizes):
            cost_columns = dict(zip(_COST_COLUMNS, costs, strict=True))
            unmeasured.append({**nearest_run[[*size_settings, "run_id"]], **sizes, **cost_columns})
    return pd.DataFrame(unmeasured)


def _build_size_grid(rows: pd.DataFrame, setting: str, steps_per_doubling: int) -> list[int]:
    measured = sorted(int(value) for value in rows[setting].unique() if value)
    max_value = measured[-1] * _MAX_EXTRAPOLATION
    if setting == "length":
        history_lengths = rows.groupby("length")["mean_window_events"].mean()
        if history_lengths.iloc[-1] < history_lengths.index[-1] / 2:  # the longest window is mostly padding
            max_value = measured[-1]
    divisor = math.gcd(*measured)  # keeps a width divisible by the head and token counts
    grid = np.geomspace(measured[0], max_value, round(math.log2(max_value / measured[0]) * steps_per_doubling) + 1)
    return sorted({*measured, *(round(value / divisor) * divisor for value in grid)})
