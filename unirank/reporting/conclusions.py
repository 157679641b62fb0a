"""States the result of each analysis in English. A conclusion claims only what was tested, and names what was not."""

from collections.abc import Hashable, Sequence

import pandas as pd

from unirank.analysis.comparison import Comparison, ComparisonRow, get_flops, is_significant
from unirank.analysis.metadata import StudyMetadata
from unirank.analysis.scaling.budget import Budget
from unirank.analysis.scaling.fitting import LOSS_NAMES
from unirank.analysis.scaling.planner import PlanCandidate
from unirank.analysis.scaling.types import MarginalReturn, ScalingFit
from unirank.analysis.trials import TrialAnalysis
from unirank.analysis.units import format_si_number
from unirank.reporting.formatting import format_dataset, format_score_name, format_unfinished_runs

_MAX_LISTED_NAMES = 4


def format_search_conclusion(search: TrialAnalysis) -> str:
    """Return the scores of the best trial of `search`, and its gain over the default settings."""
    metadata, best_run = search.metadata, search.best_run
    test_names = [f"test/{task}/{metadata.metric}" for task in metadata.objective_tasks]
    test_scores = pd.Series([best_run.get(name) for name in test_names], dtype=float)
    score = f"a {format_score_name(metadata, 'validation')} of {best_run['objective']:.4f}"
    if test_scores.notna().any():
        score += f", and {test_scores.mean():.4f} on the test split"
    dataset = format_dataset(metadata)
    if len(search.runs) == 1:
        return f"On {dataset}, {best_run['model']} reaches {score}."
    result = f"On {dataset}, the best of {len(search.runs)} trials of {best_run['model']} reaches {score}."
    if best_run["trial"] == 0:
        return f"{result} No trial beat the default settings."
    default_run = search.finished_runs[search.finished_runs["trial"] == 0]
    if default_run.empty:
        return result
    gain = best_run["objective"] - default_run["objective"].iloc[0]
    return f"{result} That is {gain:+.4f} relative to the default settings on validation, with one seed."


def format_leaderboard_conclusion(comparison: Comparison) -> str:
    """Return which model of `comparison` leads, whether the lead is significant, and which results are incomplete."""
    return _add_comparison_context(comparison, _format_leader(comparison))


def format_ablation_conclusion(comparison: Comparison) -> str:
    """Return which variants of `comparison` differ significantly from their base, and which results are incomplete."""
    return _add_comparison_context(comparison, _format_ablation_effects(comparison))


def format_table_conclusion(fit: ScalingFit) -> str:
    """Return the equation of `fit`, or the reason why it has none."""
    return f"{fit.loss} = {fit.law.formula}" if fit.law.reliable else f"No reliable scaling law: {fit.law.reason}."


def format_scaling_conclusion(
    metadata: StudyMetadata, fits: Sequence[ScalingFit], returns: Sequence[MarginalReturn]
) -> str:
    """Return, for each model, the most efficient axis in `returns`, or why `fits` has no reliable scaling law.

    Only the task of `fits[0]` is covered. Models with the same result share a sentence.
    """
    models_by_text: dict[str, list[str]] = {}
    for model in dict.fromkeys(fit.model for fit in fits):
        if model_fits := [fit for fit in fits if (fit.model, fit.task) == (model, fits[0].task)]:
            text = _format_model_scaling(model_fits, [step for step in returns if step.model == model])
            models_by_text.setdefault(text, []).append(str(model))
    sentences = (f"{' and '.join(models)}, {text}." for text, models in models_by_text.items())
    return f"On {format_dataset(metadata)}, for {' For '.join(sentences)}{_format_partial_warning(metadata)}"


def format_plan_conclusion(metadata: StudyMetadata, budget: Budget, best: PlanCandidate, metric: str) -> str:
    """Return the recommendation of `best` for `budget`, with its predicted loss for `metric`."""
    sizes = ", ".join(f"{name} {value:,}" for name, value in best.sizes.items())
    return (
        f"For {budget} on {format_dataset(metadata)}, train {best.model}{f' at {sizes}' if sizes else ''} "
        f"({format_si_number(best.dense_parameters)} dense parameters) on {best.samples:,} samples. "
        f"The predicted validation {LOSS_NAMES[metric]} is {best.loss.to_text()}."
    )


def format_plan_notes(budget: Budget, best: PlanCandidate, hardware: str, *, is_full_epoch: bool) -> tuple[str, ...]:
    """Return the caveats of recommending `best` for `budget`.

    `hardware` is what the sweep ran on, and `is_full_epoch` is whether `best` uses all training samples.
    """
    if best.no_law:
        notes = [f"This axis has no reliable scaling law ({best.no_law}), so only its measured sizes are candidates."]
    elif best.extrapolation > 1:
        notes = [
            f"This is {best.extrapolation:.1f} times the largest measured size. "
            "The learning rate is that of the nearest measured size, so consider tuning it."
        ]
    else:
        notes = ["This is within the range of the measured sizes."]
    if best.condition:
        notes.append(f"The scaling law was fitted {best.condition}.")
    if (fraction := best.get_cost(budget) / budget.amount) < 0.5:
        percentage = f"{fraction:.0%}" if fraction >= 0.01 else "under 1%"
        subject = "The dataset has no more samples, and no" if is_full_epoch else "No"
        notes.append(
            f"It uses {percentage} of the budget. {subject} costlier candidate within the budget is predicted to "
            "lower the loss by more than half the seed noise."
        )
    if budget.unit == "device_seconds":
        notes.append(f"Device time is training time on the sweep's hardware ({hardware}).")
    return tuple(notes)


def _format_partial_warning(metadata: StudyMetadata) -> str:
    return "" if metadata.state == "finished" else " The study has not finished, so these results are partial."


def _add_comparison_context(comparison: Comparison, text: str) -> str:
    metadata = comparison.metadata
    sentences = [f"On {format_dataset(metadata)}, {text}", *_format_incomplete_results(comparison.rows)]
    return " ".join(sentences) + _format_partial_warning(metadata)


def _format_leader(comparison: Comparison) -> str:
    scored = [row for row in comparison.rows if row["seeds"]]
    tested = [row for row in scored if row["seeds"] > 1]
    best, *others = tested if len(tested) > 1 else scored
    score = f"a {format_score_name(comparison.metadata, 'test')} of {best['mean']:.4f}"
    if not others:
        return f"{best['model']} has {score}. No other model finished."
    if len(tested) < 2:
        return f"{best['model']} leads with {score}. With one seed, the significance of the lead can't be tested."
    lead = f"{best['model']} leads{'' if best is scored[0] else ' the tested models'} with {score}."
    if tied_models := best["tied_with"]:
        outperformed = {pair["model"] for pair in comparison.pairs if is_significant(pair)}
        cheapest = min((row for row in tested if row["model"] not in outperformed), key=get_flops)
        tie = f"{lead} It is not significantly different from {_join_names(tied_models, 'or')}"
        if cheapest is best:
            return f"{tie}."
        return f"{tie}; {cheapest['model']} is the cheapest model that no other significantly outperforms."
    noun = "model" if len(tested) == len(comparison.rows) else "tested model"
    margin = abs(best["mean"] - others[0]["mean"])
    return f"{lead} It is significantly better than every other {noun}, and {margin:.4f} ahead of {others[0]['model']}."


def _format_ablation_effects(comparison: Comparison) -> str:
    tested = [row for row in comparison.rows if row["p_value"] is not None]
    if not tested:
        return "no variant can be tested: a variant and its base each need two finished seeds."
    better, worse = (
        sorted((row for row in tested if row["verdict"] == verdict), key=lambda row: -abs(row["difference"]))
        for verdict in ("better", "worse")
    )
    score = format_score_name(comparison.metadata, "test")
    if not better and not worse:
        return f"none of {len(tested)} variants is significantly different from its base in {score}."

    def format_variants(rows: list[ComparisonRow]) -> str:
        return _join_names([f"{_format_row_name(row)} ({row['difference']:+.4f})" for row in rows], "and")

    if better:
        text = f"the {score} is significantly better with {format_variants(better)}"
    else:
        text = f"no variant significantly improves the {score}"
    if worse:
        text += f", and it is significantly worse with {format_variants(worse)}"
    if tie_count := len(tested) - len(better) - len(worse):
        text += f". For {tie_count} of {len(tested)} variants, the difference is not significant"
    return f"{text}."


def _format_incomplete_results(rows: Sequence[ComparisonRow]) -> list[str]:
    """Return a sentence for each kind of row that the tests cover only in part, or not at all."""
    has_tests = any(row["seeds"] > 1 for row in rows)
    groups = {
        "Some seeds are missing from the mean": [
            (row, format_unfinished_runs(row)) for row in rows if row["seeds"] and row["unfinished"]
        ],
        "Untested, with one seed": [(row, f"{row['mean']:.4f}") for row in rows if row["seeds"] == 1 and has_tests],
        "No result": [(row, format_unfinished_runs(row) or "no final run started") for row in rows if not row["seeds"]],
    }
    return [
        f"{heading}: {_join_names([f'{_format_row_name(row)} ({detail})' for row, detail in entries], 'and')}."
        for heading, entries in groups.items()
        if entries
    ]


def _format_row_name(row: ComparisonRow) -> str:
    return f"{row['variant']} in {row['model']}" if "variant" in row else row["model"]


def _join_names(names: Sequence[str], conjunction: str) -> str:
    if len(names) > _MAX_LISTED_NAMES:
        names = [*names[: _MAX_LISTED_NAMES - 1], f"{len(names) - _MAX_LISTED_NAMES + 1} others"]
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}" if len(names) > 1 else names[0]


def _format_model_scaling(fits: Sequence[ScalingFit], returns: Sequence[MarginalReturn]) -> str:
    """Describe one model and task. A loss with a scaling law comes first; the other follows only if it disagrees."""
    texts_by_finding: dict[Hashable, str] = {}
    for loss in dict.fromkeys(
        fit.loss for fit in sorted(_select_size_fits(fits), key=lambda fit: not fit.law.reliable)
    ):
        loss_fits = [fit for fit in fits if fit.loss == loss]
        size_fits = _select_size_fits(loss_fits)
        loss_name = f"{loss} of {loss_fits[0].task}" if loss_fits[0].task else loss
        if has_law := any(fit.law.reliable for fit in size_fits):
            finding, text = _describe_best_axis(size_fits, [step for step in returns if step.loss == loss], loss_name)
        else:
            finding, text = _describe_missing_law(loss_fits, loss_name)
        increasing_axes = tuple(fit.axis for fit in size_fits if fit.law.has_increasing_loss)
        texts_by_finding.setdefault((has_law, increasing_axes, finding), text)
    return ". The two losses differ: ".join(texts_by_finding.values())


def _select_size_fits(fits: Sequence[ScalingFit]) -> Sequence[ScalingFit]:
    """Return the fits whose axis does not involve data, or all `fits` if there are none."""
    return [fit for fit in fits if "data" not in str(fit.axis)] or fits


def _describe_missing_law(fits: Sequence[ScalingFit], loss_name: str) -> tuple[Hashable, str]:
    """Return a key that identifies the finding, and its text."""
    size_fits = _select_size_fits(fits)
    axes = " or ".join(str(fit.axis) for fit in size_fits).replace("joint", "the joint design")
    reasons = list(dict.fromkeys(str(fit.law.reason) for fit in size_fits))
    if len(reasons) > 1:
        reasons = [str(fit.law.reason) for fit in size_fits if fit.law.has_increasing_loss]
    text = f"{loss_name} has no reliable scaling law in {axes}"
    if reasons:
        text += f" ({'; '.join(reasons)})"
    if has_data_law := any(fit.axis == "data" and fit.law.reliable for fit in fits):
        text += ", but more data lowers it"
    return has_data_law, text


def _describe_best_axis(
    size_fits: Sequence[ScalingFit], returns: Sequence[MarginalReturn], loss_name: str
) -> tuple[Hashable, str]:
    """Return a key that identifies the finding, and its text. At least one of `size_fits` is reliable."""
    steps = [step for step in returns if step.axis in {fit.axis for fit in size_fits}]
    if not (best := next((step for step in steps if step.clear), None)):
        law = next(fit.law for fit in size_fits if fit.law.reliable)
        return (law.points.variables, law.points.fixed_values), f"{loss_name} = {law.formula}"
    if best.axis == "data":
        return best.axis, f"the last doubling of the data lowers {loss_name} by {best.gain.to_text()}"
    if tied_axes := [step.axis for step in steps if step is not best and not best.is_more_efficient_than(step)]:
        claim = f"{best.axis} helps, but {' or '.join(tied_axes)} may gain as much or more per FLOP"
    else:
        claim = f"{best.axis} has the largest gain per FLOP" if len(steps) > 1 else f"{best.axis} helps"
    basis = "by its scaling law" if best.basis == "law" else "as measured, since it has no reliable scaling law"
    text = (
        f"{claim}: from {best.start:,} to {best.end:,}, {best.axis} lowers {loss_name} by {best.gain.to_text()} "
        f"for {best.cost_ratio:.2f} times the FLOPs, {basis}"
    )
    if increasing_axes := " and ".join(str(fit.axis) for fit in size_fits if fit.law.has_increasing_loss):
        text += f"; that loss increases with {increasing_axes}"
    return (best.axis, best.basis, *sorted(tied_axes)), text
