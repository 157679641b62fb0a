"""The terminal output of `fit`, `plan` and `report`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from unirank.analysis.units import format_si_number
from unirank.cli.rendering.common import build_key_value_table, build_table
from unirank.display import ProgressCallback
from unirank.reporting.tables.scaling import build_law_table, build_return_table

if TYPE_CHECKING:
    from unirank.analysis.scaling.laws import ScalingLaw
    from unirank.reporting import document
    from unirank.reporting.report import Report
    from unirank.reporting.results import BudgetPlan, FitResult


class StderrCallback(ProgressCallback):
    """Prints messages to standard error, and ignores progress."""

    def on_message(self, text: str) -> None:
        """Print `text` to standard error."""
        print(text, file=sys.stderr)


def render_fits(result: FitResult) -> Iterator[RenderableType]:
    """Yield the scaling laws of the first task of `result`, their marginal returns and the conclusion."""
    fits = [fit for fit in result.fits if fit.task == result.fits[0].task]
    if result.facts:
        return_tables = [build_return_table(result.returns)] if result.returns else []
        yield from _render_tables([build_law_table(fits), *return_tables])
        yield ""
    yield Text(result.conclusion, "bold")
    if len(fits) == 1:
        yield _build_parameter_table(fits[0].law)
    else:
        yield "Pass --axis and --metric for the parameters of one fit, --task for one task, or --json for all of them."


def render_plan(result: BudgetPlan) -> Iterator[RenderableType]:
    """Yield the best candidate of each axis of `result`, the conclusion, the notes and the training command."""
    rows = [
        {
            "model": candidate.model,
            "axis": candidate.axis,
            "/".join(result.best.sizes) or "size": "/".join(map(str, candidate.sizes.values())),
            "samples": candidate.samples,
            "FLOPs": format_si_number(candidate.training_flops),
            f"{result.loss} (90%)": candidate.loss.to_text(),
        }
        for candidate in result.by_axis
    ]
    if len(rows) > 1:
        yield from (build_table(rows), "")
    yield Text(result.conclusion, "bold")
    yield from result.notes
    yield f"\nTrain it:\n  {result.command}"


def render_report(result: Report) -> Iterator[RenderableType]:
    """Yield the summary tables of `result`, its conclusion, its path and its notes."""
    yield from _render_tables(result.summary)
    yield Text(f"\n{result.conclusion}", "bold")
    yield f"Report: {result.path}"
    yield from map(Text, result.notes)


def _build_parameter_table(law: ScalingLaw) -> Table:
    summary = law.to_dict()
    entries = {"Form": f"{law.form}, with 90% intervals"} if law.reliable else {}
    entries |= {name: estimate.to_text(".4g") for name, estimate in law.parameters.items()}
    if holdout := law.holdout:
        entries["Hold-out"] = f"error {holdout.error:.2g}, noise {holdout.noise:.2g}, gain {holdout.gain:.2g}"
    entries["Measured"] = f"{summary['runs']:,} runs at {summary['sizes']:,} sizes"
    return build_key_value_table(entries)


def _render_tables(report_tables: Iterable[document.Table]) -> Iterator[RenderableType]:
    for report_table in report_tables:
        headings = report_table.terminal_headings or report_table.headings
        table = Table(box=None, header_style="bold", pad_edge=False)
        for heading in headings:
            table.add_column(
                Text(heading), justify="right" if report_table.is_numeric(heading) else "left", overflow="fold"
            )
        for index, row in enumerate(report_table.rows):
            style = "green" if index in report_table.highlighted_rows else None
            table.add_row(*(Text(row[heading]) for heading in headings), style=style)
        yield Text(f"\n{report_table.title}", "bold underline")
        yield table
