"""The plan that a study prints before it starts, its summary when it ends, and the list of studies."""

from __future__ import annotations

import collections
import itertools
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from unirank.cli.rendering.common import (
    build_key_value_table,
    build_table,
    format_dataset_summary,
    format_metric,
    format_settings,
)
from unirank.cli.rendering.runs import render_run_result
from unirank.display import format_count, format_duration, format_size
from unirank.models.registry import get_short_name

if TYPE_CHECKING:
    from unirank.api.listings import StudyInfo
    from unirank.api.results import RunResult, SweepResult, TuneResult
    from unirank.studies.plan import StudyPlan
    from unirank.studies.records import Trial

_SHOWN_DEFAULT_SETTINGS = ("width", "depth", "length", "batch_size", "learning_rate", "run_length")
_MAX_LISTED_TRIALS = 5


def render_study_plan(plan: StudyPlan, existing_trials: Mapping[int, Trial]) -> Table:
    """Return the data, design, resources and estimated duration of `plan`, given its `existing_trials`."""
    definition, placement = plan.definition, plan.placement
    terminal_count = sum(trial.is_terminal for trial in existing_trials.values())
    entries = {
        "Study": f"{plan.name}{f' ({terminal_count} already done)' if terminal_count else ''}",
        "Data": format_dataset_summary(plan.dataset.manifest),
        **(_describe_multi_seed_design(plan) if definition.spec.is_multi_seed else _describe_search(plan)),
    }
    if any(variant.space.dimensions for variant in definition.variants):
        entries["Objective"] = str(definition.objective)
    gpu_share = "a GPU and " if placement.per_gpu == 1 else f"1/{placement.per_gpu} of a GPU and "
    entries["Resources"] = (
        f"{placement.parallel} at a time, each on {format_count(placement.workers, 'worker')} with "
        f"{gpu_share if placement.gpu else ''}{format_count(placement.threads, 'thread')}"
    )
    if seconds := plan.estimate_remaining_seconds(existing_trials.values()):
        entries["Estimate"] = f"roughly {format_duration(seconds)}, and {format_size(plan.worker_memory)} per worker"
    return build_key_value_table(entries)


def format_resume_command(plan: StudyPlan) -> str:
    """Return the `unirank resume` command for the study of `plan`, with its home, storage and cluster."""
    return shlex.join(["unirank", "resume", plan.name, *_select_arguments(plan, "--home", "--storage", "--address")])


def _select_arguments(plan: StudyPlan, *flags: str) -> list[str]:
    return [
        word
        for option in itertools.batched(plan.train_arguments, 2, strict=True)
        if option[0] in flags
        for word in option
    ]


def render_tune_result(result: TuneResult) -> Iterator[RenderableType]:
    """Yield the top trials of `result`, the winner's metrics, and follow-up commands."""
    from unirank.datasets.pipeline.codebook import CODEBOOK_DIRECTORY

    if not result.trials:
        yield "Nothing was trained."
        return
    plan = result.plan
    assert plan
    state_counts = collections.Counter(trial.state for trial in result.trials)
    yield f"\nTrials: {_format_state_counts(state_counts)}."
    if plan.first_variant_plan.trial_count > len(result.trials) and not state_counts["interrupted"]:
        yield "The search ended early, because its space or its time budget is exhausted."
    if state_counts["interrupted"] or state_counts["failed"]:
        yield f"Resume the interrupted trials and retry the failed ones:\n  {format_resume_command(plan)}"
    if (best := result.best) is None:
        yield "No trial finished within the time budget. Increase --time-budget, or pass --user-fraction."
        return
    yield _build_leaderboard(result, best)
    gain = f", {result.gain:+.4f} against the defaults" if best.trial and result.gain is not None else ""
    winner = f"trial {best.trial}" if best.trial else "the defaults"
    yield Text(f"\nWinner: {winner}, at {format_metric(best.objective)}{gain}.", "bold green")
    yield from render_run_result(best)
    yield f"\nTrain it again:\n  {best.command}"
    workspace_arguments = _select_arguments(plan, "--home", "--storage")
    if (plan.dataset.directory / CODEBOOK_DIRECTORY).exists():
        model = plan.first_variant_plan.variant.model
        arguments = ["--events", "new.csv", "--out", "scored.csv", *(["--model", model] if ":" in model else [])]
        yield f"Score new rows:\n  {shlex.join(['unirank', 'predict', best.run_id, *arguments, *workspace_arguments])}"
    yield f"Write a report:\n  {shlex.join(['unirank', 'report', plan.name, *workspace_arguments])}"
    yield f"See every trial:\n  {shlex.join(['unirank', 'ui', *workspace_arguments])}"


def render_sweep_result(result: SweepResult) -> Iterator[RenderableType]:
    """Yield the run counts and errors of `result`, how to resume it if it is incomplete, and its report."""
    if not result.runs:
        yield "Nothing was trained."
        return
    assert result.plan
    yield f"\nRuns: {_format_state_counts(collections.Counter(run.state for run in result.runs))}."
    failed_runs = [run for run in result.runs if run.error]
    for run in failed_runs[:_MAX_LISTED_TRIALS]:
        yield f"Run {run.number} ({run.model}) failed: {run.error}"
    if not result.complete:
        yield f"The time budget ended the study early. Resume it:\n  {format_resume_command(result.plan)}"
    if result.report:
        from unirank.cli.rendering.analysis import render_report

        yield from render_report(result.report)


def render_study_list(studies: Sequence[StudyInfo]) -> Iterator[RenderableType]:
    """Yield a table of `studies`, or a hint if there are none."""
    if not studies:
        yield "This home has no studies yet. Try: unirank tune --model rankmixer --dataset demo"
        return
    table = build_table(
        [
            {
                "study": study.name,
                "kind": study.kind,
                "models": ", ".join(study.models) if len(study.models) <= 3 else f"{len(study.models)} models",
                "data": f"{study.dataset}{' (simulated)' * study.simulated}, {study.protocol}",
                "runs": _format_state_counts(collections.Counter(study.runs)),
                "updated": study.updated,
            }
            for study in studies
        ]
    )
    table.columns[0].no_wrap = True  # Users copy study names into commands.
    yield table
    if any("interrupted" in study.runs for study in studies):
        yield "\nResume an interrupted study with: unirank resume STUDY"


def _describe_search(plan: StudyPlan) -> dict[str, str]:
    variant, cost = plan.first_variant_plan.variant, plan.first_variant_plan.cost
    defaults = {name: value for name, value in variant.default_settings.items() if name in _SHOWN_DEFAULT_SETTINGS}
    entries = {
        "Model": f"{variant.model}, {cost.dense_parameters:,} dense and "
        f"{cost.embedding_parameters:,} embedding parameters",
        "Defaults": format_settings(defaults | variant.fixed_settings),
    }
    if not plan.definition.spec.is_single_run:
        entries["Search"] = (
            f"{format_count(plan.trials, 'trial')} by {variant.search}, {'with' if variant.early_stop else 'without'} "
            f"early stopping, over {', '.join(variant.space.names) or 'nothing'}"
        )
    return entries


def _describe_multi_seed_design(plan: StudyPlan) -> dict[str, str]:
    definition = plan.definition
    labels_by_group: dict[tuple[str, str], list[str]] = {}
    for variant_label in definition.labels:
        model = get_short_name(definition.get_variant(variant_label.variant_key).model)
        suffix = " (base)" if variant_label.is_base and variant_label.label != "base" else ""
        labels_by_group.setdefault((model, variant_label.group), []).append(variant_label.label + suffix)
    design_lines = [
        f"{model}, {group}: {f'{len(labels)} sizes' if group == 'joint' else ', '.join(labels)}"
        for (model, group), labels in labels_by_group.items()
    ]
    tuned_plans = [variant_plan for variant_plan in plan.variant_plans.values() if variant_plan.trial_count]
    if not tuned_plans:
        tuning = "none"
    elif tuned_plans[0].variant.search == "ladder":  # The stored name of the learning rate sweep.
        tuning = (
            f"the learning rate of {len(tuned_plans)} of {format_count(len(plan.variant_plans), 'variant')}, "
            f"in about {tuned_plans[0].trial_count} trials each"
        )
    else:
        search_method = tuned_plans[0].variant.search
        tuning = f"{tuned_plans[0].trial_count} trials per model, by {search_method} with early stopping"
    model_names = ", ".join(get_short_name(variant.model) for variant in definition.variants)
    return {
        "Design": "\n".join(design_lines) or model_names,
        "Tuning": tuning,
        "Runs": f"about {plan.trials:,}, with {format_count(len(plan.seeds), 'seed')} per variant; "
        f"{plan.flops:.1e} training FLOPs",
    }


def _build_leaderboard(result: TuneResult, best: RunResult) -> Table:
    """Return the objective and parameters of the top finished trials and of the defaults, one column per trial."""
    finished_trials = [trial for trial in result.trials if trial.state == "finished"]
    finished_trials.sort(key=lambda trial: abs((trial.objective or 0) - (best.objective or 0)))
    shown_trials = [
        trial for rank, trial in enumerate(finished_trials) if rank < _MAX_LISTED_TRIALS or trial.number == 0
    ]
    columns = {f"trial {trial.number}" if trial.number else "defaults": trial for trial in shown_trials}
    objective_row = {"": "objective"} | {header: format_metric(trial.objective) for header, trial in columns.items()}
    parameter_rows = [
        {"": name}
        | {header: "-" if trial.params[name] is None else str(trial.params[name]) for header, trial in columns.items()}
        for name in shown_trials[0].params
    ]
    return build_table([objective_row, *parameter_rows])


def _format_state_counts(state_counts: collections.Counter[Any]) -> str:
    return ", ".join(f"{count} {state}" for state, count in state_counts.most_common())
