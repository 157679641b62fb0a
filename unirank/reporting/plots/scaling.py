"""The figures of a `scale` study."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from unirank.analysis.metadata import StudyMetadata
from unirank.analysis.scaling.fitting import SIZE_AXES
from unirank.analysis.scaling.laws import ScalingLaw
from unirank.analysis.scaling.types import ScalingFit
from unirank.reporting.document import Plot
from unirank.reporting.formatting import build_file_name
from unirank.reporting.plots import style

_EXTRAPOLATION_FACTOR = 2.0  # a curve extends to this multiple of the largest measured size
_VARIABLE_LABELS = {"parameters": "dense parameters", "samples": "training samples", "length": "history length"}


def build_law_plots(fits: Sequence[ScalingFit]) -> list[Plot]:
    """Return a plot per model, with a subplot for each of `fits` that has a single variable."""
    caption = (
        "Each dot is one seed. The band is the 90% prediction interval for one run, and the dashed line is an "
        "extrapolation. The cross is the prediction for the largest size by the same form, fitted without that size."
    )
    plots = []
    for model in dict.fromkeys(fit.model for fit in fits):
        if model_fits := [fit for fit in fits if fit.model == model and fit.axis in (*SIZE_AXES, "data")]:
            draw_figure = functools.partial(_draw_law_figure, model_fits)
            plots.append(Plot(build_file_name("laws", model), f"Scaling laws of {model}", caption, draw_figure))
    return plots


def build_compute_plot(size_means: pd.DataFrame, metadata: StudyMetadata) -> Plot:
    """Return a plot of AUC against FLOPs for `size_means`, from `aggregate_by_size`.

    If `metadata.preset` is "paper", it follows the paper's figure: nominal FLOPs, all tasks and no error bars.
    """
    is_paper = metadata.preset == "paper"
    if is_paper:
        x_column, x_label = "nominal_flops_per_sample", "nominal FLOPs per sample (forward pass)"
        y_column, y_label = "mean_auc", "mean validation AUC of all tasks"
    else:
        x_column, x_label = "flops_per_sample", "executed FLOPs per sample (forward pass)"
        y_column, y_label = "auc", "mean validation AUC" if len(metadata.objective_tasks) > 1 else "validation AUC"

    def draw_figure() -> Figure:
        figure, (axes,) = style.create_subplots(1, row_height=4.2)
        handles, labels = {}, []
        groups = size_means.groupby(["model", "axis"], sort=False)
        for ((model, axis), rows), series_style in zip(groups, style.cycle_series_styles(), strict=False):
            rows = rows.sort_values([x_column, *SIZE_AXES])
            handles[f"{model}, {axis}" if axis != "data" else str(model)] = axes.errorbar(
                rows[x_column],
                rows[y_column],
                None if is_paper else rows["auc_sd"],
                linestyle="" if axis == "joint" else "-",
                elinewidth=0.8,
                **series_style,
            )
            for row in rows.to_dict("records") if axis in SIZE_AXES else []:
                labels.append((f"{row[axis]:.0f}", (row[x_column], row[y_column]), series_style["color"]))
        style.set_log_x_axis(axes, size_means[x_column])
        axes.set(xlabel=x_label, ylabel=y_label)
        style.add_legend(figure, handles, max_columns=4)
        figure.draw_without_rendering()  # `label_points` needs the final layout
        style.label_points(axes, labels)
        return figure

    caption = "Means over seeds at the end of the epoch, each labelled with its value on the swept axis."
    if not is_paper:
        caption += " Error bars are one standard deviation."
    return Plot("auc-against-compute", "AUC against compute", caption, draw_figure)


def _draw_law_figure(fits: Sequence[ScalingFit]) -> Figure:
    axis_names = list(dict.fromkeys(fit.axis for fit in fits))
    loss_names = list(dict.fromkeys(fit.loss for fit in fits))
    column_count = len(axis_names) if len(axis_names) > 1 else len(loss_names)
    figure, subplots = style.create_subplots(len(axis_names) * len(loss_names), column_count, row_height=2.9)
    handles: dict[str, Any] = {}
    for fit in fits:
        axes = subplots[loss_names.index(fit.loss) * len(axis_names) + axis_names.index(fit.axis)]
        handles |= _draw_law(axes, fit.law)
        axes.set_title(
            f"{fit.axis}: {_format_form(fit.law)}", color=style.TEXT if fit.law.reliable else style.MUTED_TEXT
        )
        if fit.axis == axis_names[0]:
            axes.set_ylabel(f"validation {fit.loss}")
    style.add_legend(figure, handles)
    return figure


def _format_form(law: ScalingLaw) -> str:
    if law.form == "power":
        return f"exponent {law.parameters['alpha'].value:.2f}"
    return law.form or "no reliable fit"


def _draw_law(axes: Axes, law: ScalingLaw) -> dict[str, Any]:
    """Draw the points of `law`, its hold-out prediction and its curve, and return the legend handles."""
    points, holdout = law.points, law.holdout
    x, y = points.sizes[:, 0], points.loss
    is_held_out = points.scale >= (holdout.min_scale if holdout else np.inf)
    handles: dict[str, Any] = {
        "run": axes.scatter(x[~is_held_out], y[~is_held_out], 14, style.BLUE, alpha=0.7, lw=0, zorder=3)
    }
    if holdout:
        held_out_x, held_out_y = x[is_held_out], y[is_held_out]
        handles["held-out run"] = axes.scatter(held_out_x, held_out_y, 18, "white", edgecolors=style.ORANGE, zorder=3)
        handles["hold-out prediction"] = axes.scatter(
            held_out_x, holdout.predicted, 36, style.TEXT, marker="x", lw=1.2, zorder=4
        )
    max_x = x.max() * (_EXTRAPOLATION_FACTOR if law.reliable else 1)
    if law.reliable:
        grid = np.union1d(np.geomspace(x.min(), max_x, 60), [x.max()])
        predicted, low, high = law.predict(grid)
        handles["scaling law"] = axes.plot(grid[grid <= x.max()], predicted[grid <= x.max()], color=style.BLUE)[0]
        axes.plot(grid[grid >= x.max()], predicted[grid >= x.max()], "--", color=style.BLUE)
        handles["90% interval"] = axes.fill_between(grid, low, high, color=style.BLUE, alpha=0.13, lw=0)
    else:
        handles["mean"] = axes.plot(np.unique(x), points.compute_group_means(y), color=style.GRAY, lw=1)[0]
    style.set_log_x_axis(axes, [x.min(), max_x])
    axes.set_xlabel(_VARIABLE_LABELS.get(points.variables[0], points.variables[0]))
    return handles
