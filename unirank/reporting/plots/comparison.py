"""The figures of a `benchmark` or `handbook` study."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from unirank.analysis.comparison import Comparison, ComparisonRow, get_estimate
from unirank.analysis.estimate import Estimate
from unirank.reporting.document import Plot
from unirank.reporting.formatting import format_score_name, format_verdict
from unirank.reporting.plots import style

_MAX_MODELS_PER_NARROW_SUBPLOT = 6  # the labels of more models need the full figure width
_VERDICT_COLORS = {"better": style.GREEN, "worse": style.RED}


def build_leaderboard_plot(comparison: Comparison) -> Plot:
    """Return a plot of the score of each model of `comparison`, and of its difference from the best."""
    rows = [row for row in comparison.rows if row["mean"] is not None]
    score_name = format_score_name(comparison.metadata, "test")

    def draw_figure() -> Figure:
        figure, (score_axes, difference_axes) = style.create_subplots(2, row_height=1.2 + 0.32 * len(rows), sharey=True)
        for index, row in enumerate(rows):
            color = style.BLUE if index == 0 or row["model"] in rows[0]["tied_with"] else style.TEXT
            score_axes.scatter(row["values"], [index] * row["seeds"], 60, style.GRAY, marker="|", lw=1)
            _draw_interval(score_axes, get_estimate(row), index, color)
        score_axes.set_yticks(range(len(rows)), [row["model"] for row in rows])
        score_axes.set(xlabel=score_name, title="Mean and individual seeds", ylim=(len(rows) - 0.4, -0.6))
        handles = _draw_differences(difference_axes, rows)
        difference_axes.set(xlabel="difference", title=f"Difference from {rows[0]['model']}")
        for axes in (score_axes, difference_axes):
            axes.locator_params(axis="x", nbins=6)
        style.add_legend(figure, handles)
        return figure

    caption = (
        "Left: 95% intervals over seeds; blue models are not significantly different from the best. "
        "Right: 95% intervals over seeds and users, coloured by the Holm-corrected verdict."
    )
    return Plot("leaderboard", "Scores and differences", caption, draw_figure)


def build_frontier_plot(comparison: Comparison) -> Plot:
    """Return a plot of the score of each model of `comparison` against its FLOPs, parameters and latency."""
    rows = [row for row in comparison.rows if row["mean"] is not None]
    score_name = format_score_name(comparison.metadata, "test")
    costs_by_label = {
        "executed FLOPs per sample": [row["flops_per_sample"] for row in rows],
        "dense parameters": [row["dense_parameters"] for row in rows],
        "milliseconds to score 128 rows": [(row["scoring_latency_seconds"] or 0) * 1000 or None for row in rows],
    }
    costs_by_label = {label: costs for label, costs in costs_by_label.items() if None not in costs}
    is_stacked = len(rows) > _MAX_MODELS_PER_NARROW_SUBPLOT

    def draw_figure() -> Figure:
        figure, subplots = style.create_subplots(len(costs_by_label), 1 if is_stacked else 3, 3.7, sharey=True)
        for axes, (x_label, costs) in zip(subplots, costs_by_label.items(), strict=True):
            frontier = [index for index, cost in enumerate(costs) if all(other > cost for other in costs[:index])]
            frontier_costs, frontier_scores = zip(
                *((costs[index], rows[index]["mean"]) for index in frontier), strict=True
            )
            axes.step(frontier_costs, frontier_scores, where="pre", color=style.BLUE, lw=1, alpha=0.5)
            for index, (row, cost) in enumerate(zip(rows, costs, strict=True)):
                color = style.BLUE if index in frontier else style.GRAY
                error_bar = style.get_error_bar(get_estimate(row))
                axes.errorbar(cost, row["mean"], error_bar, fmt="o", color=color, elinewidth=0.6)
            style.set_log_x_axis(axes, costs)
            axes.set_xlabel(x_label)
            axes.set_ylabel(score_name if axes is subplots[0] or is_stacked else "")
        figure.draw_without_rendering()  # `label_points` needs the final layout
        for axes, costs in zip(subplots, costs_by_label.values(), strict=True):
            labels = [(row["model"], (cost, row["mean"]), style.TEXT) for row, cost in zip(rows, costs, strict=True)]
            style.label_points(axes, labels)
        return figure

    caption = (
        "Blue models are on the Pareto frontier: no model is better at the same or a lower cost. "
        "Error bars are 95% intervals over seeds."
    )
    return Plot("frontier", "Quality against cost", caption, draw_figure)


def build_ablation_plot(comparison: Comparison) -> Plot:
    """Return a plot of the difference of each variant of `comparison` from its base, by ablation and model."""
    groups: dict[tuple[str, str], list[ComparisonRow]] = {}
    for row in comparison.rows:
        groups.setdefault((row["ablation"], row["model"]), []).append(row)

    def draw_figure() -> Figure:
        heights = [len(rows) + 0.5 for rows in groups.values()]
        figure_size = (style.FIGURE_WIDTH * 0.75, 0.9 + 0.22 * sum(heights) + 0.35 * len(groups))
        figure = Figure(figure_size, layout="constrained")
        subplots = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        handles: dict[str, Any] = {}
        for axes, ((ablation, model), rows) in zip(subplots, groups.items(), strict=True):
            handles |= _draw_differences(axes, rows)
            axes.set_yticks(range(len(rows)), [row["variant"] + (" (base)" if row["base"] else "") for row in rows])
            axes.set(title=f"{ablation} in {model}", ylim=(len(rows) - 0.4, -0.6))
        subplots[-1].set_xlabel(f"difference in {format_score_name(comparison.metadata, 'test')}")
        style.add_legend(figure, handles)
        return figure

    caption = "95% intervals over seeds and users, coloured by the Holm-corrected verdict."
    return Plot("ablations", "Differences from the base", caption, draw_figure)


def _draw_interval(axes: Axes, estimate: Estimate, y: int, color: str) -> Any:
    return axes.errorbar(estimate.value, y, xerr=style.get_error_bar(estimate), fmt="o", color=color, elinewidth=1.4)


def _draw_differences(axes: Axes, rows: Sequence[ComparisonRow]) -> dict[str, Any]:
    """Draw the difference of each of `rows` that has one, and return a legend handle per verdict."""
    axes.axvline(0, color=style.TEXT, lw=0.8)
    return {
        format_verdict(row): _draw_interval(
            axes, get_estimate(row, "difference"), index, _VERDICT_COLORS.get(row["verdict"], style.GRAY)
        )
        for index, row in enumerate(rows)
        if row["difference"] is not None
    }
