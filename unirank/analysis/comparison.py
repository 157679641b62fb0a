"""Leaderboards and ablations: the final runs of several models or variants, compared on the test split."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unirank.analysis.estimate import Estimate, to_json_value
from unirank.analysis.metadata import StudyMetadata, require_same_data
from unirank.analysis.significance import (
    CONFIDENCE_LEVEL,
    Difference,
    SeedScores,
    apply_holm_correction,
    estimate_difference,
    moderate_variances,
)
from unirank.errors import UniRankError
from unirank.tracking.schema import ABLATION_GROUP, get_group_tag_name

ComparisonRow = dict[str, Any]
"""The statistics of one model, variant or pair. The keys are those of the `--json` output."""

NOT_SIGNIFICANT = "within noise"  # a value of a row's "verdict", beside "better", "worse" and "untested"
_COST_METRICS = (
    "dense_parameters",
    "embedding_parameters",
    "flops_per_sample",
    "nominal_flops_per_sample",
    "samples_per_second",
    "scoring_latency_seconds",
)
_EMPTY_SIGNIFICANCE_ROW: ComparisonRow = dict.fromkeys(
    ("difference", "difference_low", "difference_high", "seed_noise", "user_noise", "p_value", "verdict")
)


class VariantLabel(NamedTuple):
    """The name of one variant of `model` within an ablation."""

    ablation: str
    model: str
    name: str
    is_base: bool


@dataclass(frozen=True)
class Comparison:
    """The statistics of a leaderboard or of a set of ablations."""

    metadata: StudyMetadata
    rows: tuple[ComparisonRow, ...]  # "mean" is None for a model or variant without a finished run
    pairs: tuple[ComparisonRow, ...] = ()  # leaderboards only: the test of every pair of models


def compare_models(runs: pd.DataFrame, metadata: StudyMetadata, models: Sequence[str] = ()) -> Comparison:
    """Return a leaderboard with a row per model, best first. All pairs are tested, with one Holm correction.

    Args:
        runs: A row per trial, as from `build_run_frame`, with an added `leave_one_out` column.
        metadata: Names the objective's metric and tasks.
        models: Models to list even if they have no run.

    Raises:
        UniRankError: If the runs differ in their data, or no final run has finished.
    """
    _validate_runs(runs, metadata)
    summaries, scores = _summarize_groups(
        {str(model): runs[runs["model"] == model] for model in dict.fromkeys([*runs["model"], *models])}, metadata
    )
    ranked = sorted(scores, key=lambda model: -metadata.sign * summaries[model]["mean"])
    model_pairs = list(itertools.combinations(ranked, 2))
    differences = [estimate_difference(scores[lower], scores[higher]) for higher, lower in model_pairs]
    tests = dict(zip(model_pairs, _build_significance_rows(differences, metadata), strict=True))
    pairs = [{"model": lower, "against": higher} | test for (higher, lower), test in tests.items()]
    ties = {frozenset(pair) for pair, test in tests.items() if test["verdict"] == NOT_SIGNIFICANT}
    rows: list[ComparisonRow] = []
    for model in (*ranked, *(model for model in summaries if model not in scores)):
        row = {"rank": ranked.index(model) + 1 if model in scores else None, "model": model} | summaries[model]
        row |= tests.get((ranked[0], model), _EMPTY_SIGNIFICANCE_ROW)
        row["tied_with"] = [other for other in ranked if frozenset((model, other)) in ties]
        row["on_frontier"] = model in scores and all(get_flops(better_row) > get_flops(row) for better_row in rows)
        rows.append(row)
    return Comparison(metadata, tuple(to_json_value(rows)), tuple(to_json_value(pairs)))


def compare_variants(runs: pd.DataFrame, metadata: StudyMetadata, labels: Sequence[VariantLabel]) -> Comparison:
    """Return a row per variant in `labels`, with its difference from the base of its ablation.

    One Holm correction covers all ablations, because one conclusion does. `runs`, `metadata` and the errors are as
    for `compare_models`.
    """
    _validate_runs(runs, metadata)
    groups: dict[tuple[str, str], list[VariantLabel]] = {}
    for label in labels:
        groups.setdefault((label.ablation, label.model), []).append(label)
    rows: list[ComparisonRow] = []
    differences: dict[int, Difference] = {}  # by row index
    for (ablation, model), group in groups.items():
        variant_names = runs.get(get_group_tag_name(ABLATION_GROUP, ablation), pd.Series(None, runs.index))
        summaries, scores = _summarize_groups(
            {label.name: runs[(runs["model"] == model) & (variant_names == label.name)] for label in group}, metadata
        )
        base = next((label.name for label in group if label.is_base), None)
        for name in sorted(
            summaries,
            key=lambda name: (name != base, name not in scores, -metadata.sign * (summaries[name]["mean"] or 0)),
        ):
            if name != base and name in scores and base in scores:
                differences[len(rows)] = estimate_difference(scores[name], scores[base])
            identity = {"ablation": ablation, "model": model, "variant": name, "base": name == base}
            rows.append(identity | summaries[name] | _EMPTY_SIGNIFICANCE_ROW)
    for index, test in zip(differences, _build_significance_rows(list(differences.values()), metadata), strict=True):
        rows[index] |= test
    return Comparison(metadata, tuple(to_json_value(rows)))


def get_estimate(row: ComparisonRow, key: str = "mean") -> Estimate:
    """Return the value of `row` under `key`, which is "mean" or "difference", with its interval."""
    prefix = "" if key == "mean" else f"{key}_"
    return Estimate(*(math.nan if row[name] is None else row[name] for name in (key, f"{prefix}low", f"{prefix}high")))


def get_flops(row: ComparisonRow) -> float:
    """Return the FLOPs per sample of `row`, or 0 if they are unknown."""
    return row["flops_per_sample"] or 0


def is_significant(row: ComparisonRow) -> bool:
    """Return whether the difference in `row` is significant after the Holm correction."""
    return row["verdict"] in ("better", "worse")


def _validate_runs(runs: pd.DataFrame, metadata: StudyMetadata) -> None:
    require_same_data(runs)
    if _select_final_runs(runs, metadata).empty:
        raise UniRankError(f"Study '{metadata.study}' has no finished final run.\nRun `unirank resume`.")


def _get_scored_tasks(runs: pd.DataFrame, metadata: StudyMetadata) -> list[str]:
    return [task for task in metadata.objective_tasks if f"test/{task}/{metadata.metric}" in runs]


def _select_final_runs(runs: pd.DataFrame, metadata: StudyMetadata) -> pd.DataFrame:
    has_score = runs[[f"test/{task}/{metadata.metric}" for task in _get_scored_tasks(runs, metadata)]].notna()
    is_finished_final = (runs["role"] == "final") & (runs["state"] == "finished")
    return runs[is_finished_final & has_score.all(axis=1) & has_score.any(axis=1)]


def _summarize_groups(
    runs_by_name: dict[str, pd.DataFrame], metadata: StudyMetadata
) -> tuple[dict[str, ComparisonRow], dict[str, SeedScores]]:
    """Return a summary of every group of runs, and the moderated scores of the groups with a finished final run."""
    results = {name: _summarize_runs(runs, metadata) for name, runs in runs_by_name.items()}
    scores_by_name = {name: scores for name, (_, scores) in results.items() if scores}
    return {name: summary for name, (summary, _) in results.items()}, moderate_variances(scores_by_name)


def _summarize_runs(runs: pd.DataFrame, metadata: StudyMetadata) -> tuple[ComparisonRow, SeedScores | None]:
    final_runs, tasks = _select_final_runs(runs, metadata), _get_scored_tasks(runs, metadata)
    values = final_runs[[f"test/{task}/{metadata.metric}" for task in tasks]].to_numpy(float)
    seed_count, scores = len(final_runs), None
    if seed_count:
        scores = SeedScores(values.mean(1), _stack_leave_one_out(final_runs, values, tasks, metadata.metric))
    mean = scores.estimate_mean() if scores else Estimate(math.nan)
    states = runs[(runs["role"] == "final") | final_runs.empty]["state"]
    tuning_states = runs[runs["role"] == "tuning"]["state"]
    means = final_runs.mean(numeric_only=True)
    row = {
        "seeds": seed_count,
        "mean": mean.value,
        "low": np.maximum(mean.low, 0),  # with two seeds, Student's interval can exceed the metric's range
        "high": np.minimum(mean.high, 1 if metadata.sign > 0 else math.inf),
        "values": scores.values.tolist() if scores else [],
        "mean_auc": means.get("test/mean_auc"),
        "mean_logloss": means.get("test/mean_logloss"),
        **{name: final_runs[name].median() if seed_count and name in final_runs else None for name in _COST_METRICS},
        "tasks": {
            task: {metric: means.get(f"test/{task}/{metric}") for metric in ("auc", "logloss")}
            for task in metadata.tasks
        },
        "unfinished": states[~states.isin(["finished", "stopped"])].value_counts().to_dict(),
        "tuning_trials": len(tuning_states),
        "completed_tuning_trials": int(tuning_states.isin(["finished", "stopped"]).sum()),
        "hardware": sorted(set(final_runs.get("hardware", ()))),
        "chosen": final_runs["chosen"].iloc[0] if seed_count else None,
        "command": final_runs["command"].iloc[0] if seed_count else None,
    }
    return to_json_value(row), scores


def _stack_leave_one_out(runs: pd.DataFrame, values: np.ndarray, tasks: list[str], metric: str) -> np.ndarray | None:
    """Return the leave-one-out scores [seeds, user groups], averaged over `tasks`. `values` replace undefined ones."""
    stored = [[(artifact or {}).get(task, {}).get(metric) for task in tasks] for artifact in runs["leave_one_out"]]
    if not all(map(all, stored)):
        return None  # only AUC and logloss have leave-one-out scores
    leave_one_out = np.array(stored, dtype=float)
    return np.where(np.isnan(leave_one_out), values[..., None], leave_one_out).mean(1)


def _build_significance_rows(differences: Sequence[Difference], metadata: StudyMetadata) -> list[ComparisonRow]:
    """Return the keys of `_EMPTY_TEST` for each of `differences`, with Holm-corrected p-values and verdicts."""
    rows = []
    p_values = apply_holm_correction([difference.p_value for difference in differences])
    for difference, p_value in zip(differences, p_values, strict=True):
        estimate = difference.estimate
        direction = "better" if metadata.sign * estimate.value > 0 else "worse"
        verdict = (
            "untested" if math.isnan(p_value) else direction if p_value < 1 - CONFIDENCE_LEVEL else NOT_SIGNIFICANT
        )
        standard_errors = (difference.seed_standard_error, difference.user_standard_error)
        values = (estimate.value, estimate.low, estimate.high, *standard_errors, p_value, verdict)
        rows.append(dict(zip(_EMPTY_SIGNIFICANCE_ROW, values, strict=True)))
    return rows
