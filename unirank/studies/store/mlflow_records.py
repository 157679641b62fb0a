"""Converts a study and its trials to MLflow run records. The step of a trial's metric is a training sample count."""

import statistics
from collections.abc import Iterator
from typing import Any

from unirank.metrics.accumulator import METRICS
from unirank.models.registry import get_short_name
from unirank.serialization import to_stored
from unirank.studies.records import StudyDefinition, Trial, TrialState, select_best_trial
from unirank.studies.store.journal import JournalHeader
from unirank.tracking.schema import (
    ABLATION_GROUP,
    DEFINITION_ARTIFACT,
    PRODUCTION_METRIC_NAMES,
    encode_tags,
    get_group_tag_name,
    get_leave_one_out_artifact,
)
from unirank.tracking.tracker import RunRecord
from unirank.training.evaluation import Evaluation

_MetricPoint = tuple[str, float | None, int]  # name, value and step
_MLFLOW_STATUSES: dict[TrialState, Any] = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "stopped": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
    "interrupted": "KILLED",
}


def build_all_records(name: str, header: JournalHeader, state: TrialState, trials: list[Trial]) -> Iterator[RunRecord]:
    """Yield the parent run of the study `name`, and then a child run for each of `trials`.

    `header`, `state` and `trials` all come from the journal, so the journal alone can restore the runs.
    """
    yield build_study_record(name, header, state, trials)
    yield from (build_trial_record(name, header, trial) for trial in trials)


def build_study_record(name: str, header: JournalHeader, state: TrialState, trials: list[Trial]) -> RunRecord:
    """Return the parent run of the study `name`, from its journal's `header`, its `state` and its `trials`."""
    definition = header.definition
    variants, objective = definition.variants, definition.objective
    tags = _build_shared_tags(name, definition) | {
        "kind": definition.kind,
        "state": state,
        "model": ",".join(dict.fromkeys(get_short_name(variant.model) for variant in variants)),
        "tasks": list(definition.schema.task_names),
        "train_options": header.train_arguments,
        "home": header.home_id,
    }
    metrics = [("trials", float(len(trials)), len(trials))]
    metrics += [(f"{split}_samples", float(count), 0) for split, count in definition.sample_counts.items()]
    search_params = {}
    if not definition.spec.is_multi_seed:
        search_params = {"model": variants[0].model, "search": variants[0].search}
        best_trial = select_best_trial(trials, objective)
        if best_trial and (best_value := objective.compute_value(best_trial.valid)) is not None:
            tags["best_trial"] = best_trial.number
            metrics.append(("best_objective", best_value, len(trials)))
    shared_settings = {
        key: value
        for key, value in variants[0].fixed_settings.items()
        if all(variant.default_settings.get(key, value) == value for variant in variants)
    }
    return RunRecord(
        key=header.id,
        name=name,
        started=header.created_at,
        ended=max(header.created_at, *(trial.ended_at or 0 for trial in trials), 0),
        status=_MLFLOW_STATUSES[state],
        params={**search_params, "seed": definition.seed, **shared_settings},
        tags=encode_tags(tags),
        metrics=metrics,
        artifacts={DEFINITION_ARTIFACT: to_stored(definition)},
    )


def build_trial_record(name: str, header: JournalHeader, trial: Trial) -> RunRecord:
    """Return the child run of `trial` in the study `name`, whose journal has `header`."""
    definition = header.definition
    points = _generate_trial_metrics(definition, trial)
    return RunRecord(
        key=trial.attempt_id,
        name=f"{name}/{trial.number}",
        started=trial.started_at,
        ended=trial.ended_at,
        status=_MLFLOW_STATUSES[trial.state],
        params={
            "model": trial.model,
            "seed": trial.seed,
            "workers": definition.workers,
            "threads": trial.threads,
            **trial.settings,
        },
        tags=encode_tags(_build_shared_tags(name, definition) | _build_trial_tags(header, trial)),
        metrics=[(key, float(value), step) for key, value, step in points if value is not None],
        artifacts={
            get_leave_one_out_artifact(split): {task: metrics.leave_one_out for task, metrics in evaluation.items()}
            for split, evaluation in (("valid", trial.valid), ("test", trial.test))
            if evaluation
        },
    )


def _build_shared_tags(name: str, definition: StudyDefinition) -> dict[str, object]:
    return {
        "dataset": definition.dataset,
        "protocol": definition.protocol,
        "fingerprint": definition.fingerprint,
        "simulated": definition.simulated,
        "objective": str(definition.objective),
        "study": name,
        "code": definition.training_version,
        "objective_metric": definition.objective.metric,
        "objective_tasks": definition.objective.tasks,
        "negatives_drawn": definition.schema.sampled_negatives,
        **({"preset": definition.preset} if definition.preset else {}),
    }


def _build_trial_tags(header: JournalHeader, trial: Trial) -> dict[str, object]:
    definition = header.definition
    variant, labels = definition.get_variant(trial.variant_key), definition.get_labels(trial)
    tags: dict[str, object] = {
        "kind": "trial",
        "trial": trial.number,
        "state": trial.state,
        "trainer": trial.trainer,
        "model": get_short_name(trial.model),
        "role": trial.role,
        "arm": trial.variant_key,
        "searched": variant.space.names,
        "chosen": variant.get_overrides(trial.params, trial.settings),
        "command": definition.format_command(trial, header.train_arguments),
    }
    if group_tag := definition.spec.group_tag:
        tags |= {get_group_tag_name(group_tag, label.group): label.label for label in labels}
    if group_tag == ABLATION_GROUP:
        tags["base"] = [label.group for label in labels if label.is_base]
    if setup := trial.setup:
        tags |= {
            "hardware": setup.hardware,
            "precision": setup.precision,
            "compiled": setup.compiled,
            "micro_batch": setup.micro_batch,
            "cost": to_stored(setup.cost),
        }
    return tags | {
        "error": trial.error,
        "restarts": trial.restarts,
        "blocks": trial.blocks,
        "weights": trial.weights if trial.state == "finished" else None,
    }


def _generate_trial_metrics(definition: StudyDefinition, trial: Trial) -> Iterator[_MetricPoint]:
    if trial.setup:
        cost = trial.setup.cost
        yield "dense_parameters", cost.dense_parameters, 0
        yield "embedding_parameters", cost.embedding_parameters, 0
        yield "nominal_dense_parameters", cost.nominal_dense_parameters, 0
        yield "flops_per_sample", cost.flops, 0
        yield "nominal_flops_per_sample", cost.nominal_flops, 0
        yield "train_samples", definition.sample_counts["train"], 0
        yield "mean_window_events", trial.mean_history_length, 0
    for progress in trial.curve:
        yield "train/loss", progress.loss, progress.samples
    for round_end in trial.rounds:
        step = round_end.progress.samples
        yield "rung/objective", definition.objective.compute_value(round_end.valid), step
        yield "rung/device_seconds", round_end.progress.steady_seconds * definition.workers, step
        yield from _generate_task_metrics("rung", round_end.valid, step)
    step = trial.samples_seen
    if trial.progress and trial.state != "running":
        yield "samples_seen", trial.samples_seen, step
        yield "samples_per_second", trial.progress.samples_per_second, step
        yield "train_seconds", trial.progress.seconds, step
        yield "device_seconds", trial.progress.steady_seconds * definition.workers, step
        yield "scoring_latency_seconds", trial.scoring_latency, step
        yield "checkpoint_seconds", trial.checkpoint_seconds, step
        yield "peak_memory_bytes", trial.peak_memory, step
        yield "objective", definition.objective.compute_value(trial.valid), step
    yield from _generate_task_metrics("valid", trial.valid or {}, step)
    yield from _generate_task_metrics("test", trial.test or {}, step)
    if trial.role == "final" or trial.test:  # slice metrics are numerous, so other tuning trials don't log them
        yield from _generate_subset_metrics("valid", trial.valid or {}, step)
        yield from _generate_subset_metrics("test", trial.test or {}, step)


def _generate_task_metrics(prefix: str, evaluation: Evaluation, step: int) -> Iterator[_MetricPoint]:
    for metric in METRICS:
        values = {task: getattr(metrics, metric) for task, metrics in evaluation.items()}
        yield from ((f"{prefix}/{task}/{metric}", value, step) for task, value in values.items())
        if defined_values := [value for value in values.values() if value is not None]:
            yield f"{prefix}/mean_{metric}", statistics.fmean(defined_values), step


def _generate_subset_metrics(split: str, evaluation: Evaluation, step: int) -> Iterator[_MetricPoint]:
    """Yield the metrics of each slice, and of the production and candidate models on rows with a production score."""
    for task, metrics in evaluation.items():
        subsets = {f"slices/{split}/{task}/{name}": subset for name, subset in metrics.slices.items()}
        if comparison := metrics.production:
            for role, subset in (("production", comparison.theirs), ("candidate", comparison.ours)):
                subsets[f"production/{split}/{task}/{PRODUCTION_METRIC_NAMES[role]}"] = subset
        for prefix, subset in subsets.items():
            if subset.rows:
                yield from ((f"{prefix}/{name}", getattr(subset, name), step) for name in ("rows", "auc", "logloss"))
