"""Assembles the report of each study type. A `StudySpec` names its `build_*_content` function."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from unirank.analysis.comparison import Comparison, compare_models, compare_variants
from unirank.analysis.estimate import to_json_value
from unirank.analysis.loader import StoredStudy
from unirank.analysis.metadata import StudyMetadata
from unirank.analysis.scaling.fitting import aggregate_by_size, fit_scaling_laws
from unirank.analysis.scaling.types import ScalingFit
from unirank.analysis.trials import TrialAnalysis
from unirank.display import format_duration
from unirank.reporting import conclusions
from unirank.reporting.document import ReportContent, Section, Table
from unirank.reporting.formatting import format_dataset
from unirank.reporting.tables import comparison as comparison_tables
from unirank.reporting.tables import scaling as scaling_tables
from unirank.reporting.tables import search as search_tables
from unirank.tracking import frames


@dataclass(frozen=True)
class Report:
    """The result of `unirank.report`."""

    facts: StudyMetadata
    path: Path  # the HTML file; the directories `figures` and `tables` are next to it
    conclusion: str
    rows: tuple[dict[str, Any], ...] = field(repr=False)  # one per size, model, variant or trial
    fits: tuple[ScalingFit, ...] = field(repr=False)
    summary: tuple[Table, ...] = field(repr=False)  # the tables that the command prints
    notes: tuple[str, ...] = ()

    @property
    def study(self) -> str:
        """The name of the study."""
        return self.facts.study

    @property
    def kind(self) -> str:
        """The study type, which is the name of its command."""
        return self.facts.kind

    def frame(self) -> pd.DataFrame:
        """Return `rows` as a DataFrame."""
        return pd.json_normalize(list(self.rows))

    def to_dict(self) -> dict[str, Any]:
        """Return the `--json` output."""
        return {
            "study": self.study,
            "kind": self.kind,
            "simulated": self.facts.simulated,
            "conclusion": self.conclusion,
            "notes": list(self.notes),
            "report": str(self.path),
            "fits": [fit.to_dict() for fit in self.fits],
            "rows": list(self.rows),
        }


def build_benchmark_comparison(study: StoredStudy) -> tuple[Comparison, str]:
    """Return the leaderboard of a `benchmark` study, and its conclusion."""
    comparison = compare_models(study.load_comparison_runs(), study.metadata, study.models)
    return comparison, conclusions.format_leaderboard_conclusion(comparison)


def build_handbook_comparison(study: StoredStudy) -> tuple[Comparison, str]:
    """Return the differences of the variants of a `handbook` study from their bases, and their conclusion."""
    comparison = compare_variants(study.load_comparison_runs(), study.metadata, study.variant_labels)
    return comparison, conclusions.format_ablation_conclusion(comparison)


def build_search_content(study: StoredStudy) -> ReportContent:
    """Return the report content of a `train` or `tune` study: the best trial's metrics, and the search's progress."""
    from unirank.reporting.plots.search import build_learning_curve_plot, build_progress_plot

    search = TrialAnalysis(study.metadata, study.runs)
    best_run, is_single_run = search.best_run, len(study.runs) == 1
    labels = {best_run["run_id"]: best_run["model"] if is_single_run else f"best (trial {best_run['trial']})"}
    if best_run["trial"] != 0:
        labels |= dict.fromkeys(study.runs["run_id"][study.runs["trial"] == 0], "default settings")
    best_trials = [run for run in study.trials if run.id == best_run["run_id"]]
    curves = build_learning_curve_plot(
        frames.load_curve_frame(study.reader, study.trials, "rung/objective"),
        frames.load_curve_frame(study.reader, best_trials, "train/loss"),
        labels,
        study.metadata,
    )
    task_table = search_tables.build_task_table(search)
    metric_tables = [task_table, *search_tables.build_subset_tables(search)]
    sections: list[Section] = [*metric_tables, curves]
    if not is_single_run:
        sections = [build_progress_plot(search), curves, *metric_tables, search_tables.build_trial_table(search)]
    return ReportContent(
        conclusions.format_search_conclusion(search),
        sections,
        [task_table],
        tuple(search.rows),
        extra_details={"Command to reproduce": best_run["command"]},
    )


def build_scaling_content(study: StoredStudy) -> ReportContent:
    """Return the report content of a `scale` study: its scaling laws, marginal returns and measured sizes."""
    from unirank.reporting.plots.scaling import build_compute_plot, build_law_plots

    metadata, rounds = study.metadata, study.load_rounds()
    fits, returns = fit_scaling_laws(rounds, (None, *metadata.tasks))
    objective_fits = [fit for fit in fits if fit.task is None]
    task_fits = [fit for fit in fits if fit.task is not None]
    size_means = aggregate_by_size(rounds)
    law_tables = [scaling_tables.build_law_table(objective_fits)] if objective_fits else []
    return_tables = [scaling_tables.build_return_table(returns)] if returns else []
    size_table = scaling_tables.build_size_table(size_means, list(rounds["hardware"]))
    law_plots, compute_plot = build_law_plots(objective_fits), build_compute_plot(size_means, metadata)
    sections: list[Section] = [compute_plot, *law_plots] if metadata.preset == "paper" else [*law_plots, compute_plot]
    sections += [*return_tables, *law_tables, size_table]
    if task_fits and len(metadata.tasks) > 1:
        sections.append(scaling_tables.build_law_table(task_fits, "task-laws", "Scaling laws by task"))
    return ReportContent(
        conclusions.format_scaling_conclusion(metadata, fits, returns),
        sections,
        [size_table, *law_tables, *return_tables],
        tuple(to_json_value(size_means.to_dict("records"))),
        fits,
    )


def build_benchmark_content(study: StoredStudy) -> ReportContent:
    """Return the report content of a `benchmark` study: its leaderboard, costs, learning curves and best settings."""
    from unirank.reporting.plots.comparison import build_frontier_plot, build_leaderboard_plot
    from unirank.reporting.plots.search import build_learning_curve_plot

    comparison, conclusion = build_benchmark_comparison(study)
    models = study.runs.set_index("run_id")["model"]
    scored_models = [row["model"] for row in comparison.rows if row["seeds"]]
    labels = {run_id: model for model in scored_models for run_id in models.index[models == model]}
    final_runs = [run for run in study.trials if frames.is_finished_final(run)]
    validation_curves = frames.load_curve_frame(study.reader, final_runs, "rung/objective")
    leaderboard_table = comparison_tables.build_leaderboard_table(comparison)
    cost_table = comparison_tables.build_cost_table(comparison)
    sections: list[Section] = [
        leaderboard_table,
        build_leaderboard_plot(comparison),
        build_frontier_plot(comparison),
        cost_table,
        build_learning_curve_plot(validation_curves, pd.DataFrame(), labels, study.metadata),
        comparison_tables.build_settings_table(comparison),
        comparison_tables.build_task_table(comparison),
    ]
    return ReportContent(conclusion, sections, [leaderboard_table, cost_table], comparison.rows)


def build_handbook_content(study: StoredStudy) -> ReportContent:
    """Return the report content of a `handbook` study: the difference of each variant from its base."""
    from unirank.reporting.plots.comparison import build_ablation_plot

    comparison, conclusion = build_handbook_comparison(study)
    tables = comparison_tables.build_ablation_tables(comparison)
    sections: list[Section] = [build_ablation_plot(comparison), *tables, comparison_tables.build_task_table(comparison)]
    return ReportContent(conclusion, sections, tables, comparison.rows)


def build_details(study: StoredStudy) -> dict[str, str]:
    """Return the entries of the "Details" section that the report of any `study` has, by label."""
    metadata, parent, runs = study.metadata, study.parent, study.runs
    sample_counts = (f"{parent.metrics[f'{split}_samples']:,.0f} {split}" for split in ("train", "valid", "test"))
    details = {
        "Data": f"{format_dataset(metadata)}, {metadata.protocol} protocol, fingerprint {metadata.fingerprint}",
        "Samples": ", ".join(sample_counts),
        "Objective": study.tags["objective"],
        "Runs": ", ".join(f"{count} {state}" for state, count in runs["state"].value_counts().items()),
        "Hardware": "; ".join((runs["hardware"] + ", " + runs["precision"]).dropna().unique()),
        "Training time": f"{format_duration(runs['device_seconds'].sum())} of device time",
        "Code": study.tags["code"],
        "MLflow run": parent.id,
    }
    if study.tags.get("negatives_drawn"):
        details["Negatives"] = "Sampled, so scores are not probabilities and logloss is not reported"
    return details
