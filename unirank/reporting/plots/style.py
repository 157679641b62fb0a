"""The shared style and layout of figures. Nothing uses pyplot, so the caller's figures and backend are unaffected."""

import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from matplotlib.transforms import Bbox

from unirank.analysis.estimate import Estimate
from unirank.analysis.units import format_si_number

FIGURE_WIDTH = 10.0  # inches
BLUE, ORANGE, GREEN, RED, GRAY = "#2563a8", "#d9730d", "#16845b", "#c23b3b", "#98a1ad"
TEXT, MUTED_TEXT = "#1c2430", "#6b7480"
_PALETTE = (BLUE, ORANGE, GREEN, "#a14fb0", RED, "#2aa3b8", "#8a6d3b", "#5b6472")
_RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # a task may be called $5_off$
    "font.size": 9,
    "text.color": TEXT,
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e9ecf0",
    "xtick.color": GRAY,
    "ytick.color": GRAY,
    "xtick.labelcolor": TEXT,
    "ytick.labelcolor": TEXT,
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 5,
    "pdf.fonttype": 42,
    "savefig.dpi": 170,
}
# The ticks in each decade of a logarithmic axis, by the minimum ratio of its largest value to its smallest.
_TICKS_BY_RATIO = {100: (1,), 15: (1, 3), 7: (1, 2, 5), 2.5: (1, 2, 3, 5)}


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply the report's Matplotlib style within the context."""
    with matplotlib.style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables show such names correctly
        yield


def create_subplots(
    count: int, max_columns: int = 3, row_height: float = 3.2, **subplot_options: Any
) -> tuple[Figure, list[Axes]]:
    """Return a figure and `count` subplots, in up to `max_columns` columns and rows of `row_height` inches.

    `subplot_options` are passed to `Figure.subplots`.
    """
    column_count = min(max_columns, count)
    row_count = math.ceil(count / column_count)
    figure = Figure((FIGURE_WIDTH * (1 if column_count > 1 else 0.75), row_height * row_count), layout="constrained")
    subplots = list(figure.subplots(row_count, column_count, squeeze=False, **subplot_options).flat)
    for unused_axes in subplots[count:]:
        unused_axes.remove()
    return figure, subplots[:count]


def cycle_series_styles() -> Iterator[dict[str, Any]]:
    """Yield a color and a marker for each series, so that series also differ in grayscale."""
    for color, marker in zip(itertools.cycle(_PALETTE), itertools.cycle("osD^vPX")):
        yield {"color": color, "marker": marker}


def set_log_x_axis(axes: Axes, values: Iterable[float]) -> None:
    """Give `axes` a logarithmic x axis with SI labels for `values`. If one of them is zero, the scale is symlog."""
    values = [value for value in values if value >= 0]
    positive_values = [value for value in values if value > 0] or [1.0]
    low, high = min(positive_values), max(positive_values)
    axis: Axis = axes.xaxis
    decade_ticks = next((ticks for ratio, ticks in _TICKS_BY_RATIO.items() if high > ratio * low), None)
    if len(positive_values) < len(values):
        threshold = 10 ** math.floor(math.log10(low))
        axes.set_xscale("symlog", linthresh=threshold, linscale=0.4)
        powers = range(round(math.log10(threshold)), math.ceil(math.log10(high)) + 1)
        axis.set_ticks([0, *(10**power for power in powers)])
        axes.set_xlim(-0.3 * threshold, 2.5 * high)
    elif decade_ticks:
        axes.set_xscale("log")
        axis.set_major_locator(LogLocator(subs=decade_ticks))
    else:  # the range is too narrow for a logarithmic scale to matter
        axes.locator_params(axis="x", nbins=5)
    axis.set_major_formatter(FuncFormatter(lambda value, _: format_si_number(value) if value >= 1 else f"{value:g}"))
    axis.set_minor_locator(NullLocator())


def add_legend(figure: Figure, handles: dict[str, Any], max_columns: int = 6) -> None:
    """Add a legend below `figure` for `handles`, which maps labels to artists, in up to `max_columns` columns."""
    if handles:
        labels = [f" {label}" for label in handles]  # Matplotlib drops a label that starts with an underscore
        figure.legend(list(handles.values()), labels, loc="outside lower center", ncols=min(max_columns, len(handles)))


def get_error_bar(estimate: Estimate) -> list[list[float]]:
    """Return the interval of `estimate` in the format of Matplotlib's `xerr` and `yerr`."""
    return [[estimate.value - estimate.low], [estimate.high - estimate.value]]


def label_points(axes: Axes, labels: Sequence[tuple[str, tuple[float, float], str]]) -> None:
    """Annotate `axes` with each (text, point, color) of `labels`, at the offset with the fewest overlaps.

    The figure's layout must already be computed.
    """
    pixels = (axes.transData.transform(point) for _, point, _ in labels)
    occupied_boxes = [Bbox([pixel - 2, pixel + 2]) for pixel in pixels]
    for text, point, color in labels:
        label = axes.annotate(text, point, (0, 0), textcoords="offset points", color=color, fontsize=7.5, va="center")
        label.set_in_layout(False)
        candidates: list[tuple[Any, ...]] = []
        for y_offset, (x_offset, alignment) in itertools.product((-7, 7, 0, -14, 14), ((5, "left"), (-5, "right"))):
            label.set(position=(x_offset, y_offset), horizontalalignment=alignment)
            box = label.get_window_extent()
            is_inside = axes.bbox.contains(*box.min) and axes.bbox.contains(*box.max)
            penalty = box.count_overlaps(occupied_boxes) + 2 * (not is_inside)
            candidates.append((penalty, len(candidates), (x_offset, y_offset), alignment, box))
        *_, position, alignment, box = min(candidates)
        label.set(position=position, horizontalalignment=alignment)
        occupied_boxes.append(box)
