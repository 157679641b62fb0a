"""Learning curves, and the progress of a hyperparameter search."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from unirank.analysis.metadata import StudyMetadata
from unirank.analysis.trials import MIN_IMPORTANCE_TRIALS, TrialAnalysis
from unirank.reporting.document import Plot
from unirank.reporting.formatting import format_score_name
from unirank.reporting.plots import style


def build_learning_curve_plot(
    validation: pd.DataFrame, training: pd.DataFrame, labels: Mapping[str, str], metadata: StudyMetadata
) -> Plot:
    """Return a plot of the validation objective and the training loss against the number of training samples.

    Args:
        validation: The objective at each round, with the columns `run_id`, `samples` and `value`.
        training: The training loss, with the same columns. An empty frame gets no subplot.
        labels: Legend labels by run id. Validation curves with the same label are averaged; unlabelled runs are gray.
        metadata: Names the objective.
    """
    frames = {format_score_name(metadata, "validation"): validation, "training loss, summed over tasks": training}
    frames = {y_label: frame for y_label, frame in frames.items() if not frame.empty}

    def draw_figure() -> Figure:
        figure, subplots = style.create_subplots(len(frames), row_height=3.6)
        handles: dict[str, Any] = {}
        for axes, (y_label, frame) in zip(subplots, frames.items(), strict=True):
            row_labels = frame["run_id"].map(labels)
            for _, run in frame[row_labels.isna()].groupby("run_id"):
                lines = axes.plot(run["samples"], run["value"], ".-", color=style.GRAY, lw=0.7, alpha=0.7)
                handles["other trials"] = lines[0]
            for label, line_style in zip(dict.fromkeys(labels.values()), style.cycle_series_styles(), strict=False):
                curve = frame[row_labels == label]
                if frame is validation:  # average by round index: the sample counts differ slightly between seeds
                    curve = curve.groupby(curve.groupby("run_id").cumcount())[["samples", "value"]].mean()
                line_style["marker"] = line_style["marker"] if len(curve) < 20 else ""
                handles.setdefault(label, axes.plot(curve["samples"], curve["value"], **line_style)[0])
            style.set_log_x_axis(axes, frame["samples"])
            axes.set(xlabel="training samples", ylabel=y_label)
        style.add_legend(figure, handles, max_columns=5)
        return figure

    caption = "Validation runs at the end of each round, always on the same rows."
    return Plot("learning-curves", "Learning curves", caption, draw_figure)


def build_progress_plot(search: TrialAnalysis) -> Plot:
    """Return a plot of the objective of each trial of `search`, and of the settings' importances if there are any."""
    importances = search.compute_importances()

    def draw_figure() -> Figure:
        figure, subplots = style.create_subplots(1 + bool(importances), row_height=3.4)
        axes, finished, sign = subplots[0], search.finished_runs, search.metadata.sign
        stopped = search.runs[search.runs["state"] == "stopped"]
        trial_numbers = pd.RangeIndex(search.runs["trial"].max() + 1)
        running_best = sign * (sign * finished.set_index("trial")["objective"]).cummax().reindex(trial_numbers).ffill()
        handles: dict[str, Any] = {
            "finished": axes.scatter(finished["trial"], finished["objective"], 24, style.BLUE, zorder=3),
            "best so far": axes.step(trial_numbers, running_best, where="post", color=style.ORANGE)[0],
        }
        if len(stopped):
            last_values = search.objective_values[stopped.index]
            handles["stopped early"] = axes.scatter(stopped["trial"], last_values, 22, style.GRAY, marker="x")
        axes.set(xlabel="trial", ylabel=format_score_name(search.metadata, "validation"), title="Progress")
        axes.locator_params(axis="x", integer=True)
        if importances:
            importance_axes = subplots[1]
            bars = importance_axes.barh(range(len(importances)), list(importances.values()), 0.6, color=style.BLUE)
            importance_axes.bar_label(bars, fmt="{:.0%}", padding=3, color=style.TEXT)
            importance_axes.set_yticks(range(len(importances)), list(importances))
            importance_axes.set(title="Importance", xticks=[], ylim=(len(importances) - 0.4, -0.6), xmargin=0.12)
            importance_axes.grid(False)
        style.add_legend(figure, handles)
        return figure

    caption = (
        "Importance measures how much a setting's distribution in the best 30% of trials differs from that in all "
        "trials (PED-ANOVA). With few trials, it is a rough estimate."
        if importances
        else f"Importances require {MIN_IMPORTANCE_TRIALS} scored trials and two settings that vary."
    )
    return Plot("search", "Hyperparameter search", caption, draw_figure)
