"""Writes a report: a self-contained HTML file, with its figures and tables as separate files next to it."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from unirank.analysis.metadata import StudyMetadata
from unirank.errors import UniRankError
from unirank.reporting.document import Plot, ReportContent, Section, Table
from unirank.reporting.formatting import format_dataset
from unirank.reporting.plots.style import FIGURE_WIDTH, MUTED_TEXT, use_report_style

HTML_FILE_NAME = "report.html"  # of both the template and the output
_TITLE_SUFFIX = b"UniRank</title>"  # in the page of every release
_MAX_EXPANDED_ROWS = 30  # a longer table starts collapsed


def write_report(
    output_directory: Path, metadata: StudyMetadata, content: ReportContent, details: Mapping[str, str]
) -> None:
    """Write `report.html`, `figures/` and `tables/` into `output_directory`.

    Args:
        output_directory: Created if it does not exist.
        metadata: Labels the page, and each figure and table, with the study's data.
        content: The conclusion and the sections.
        details: The entries of the "Details" section, by label.
    """
    figure_directory, table_directory = output_directory / "figures", output_directory / "tables"
    for directory in (figure_directory, table_directory):
        directory.mkdir(parents=True, exist_ok=True)
    sections = [
        _write_figure(figure_directory, section, metadata)
        if isinstance(section, Plot)
        else _write_table(table_directory, section, metadata)
        for section in _deduplicate_names(content.sections)
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    html = environment.get_template(HTML_FILE_NAME).render(
        metadata=metadata,
        conclusion=content.conclusion,
        sections=sections,
        details={**details, **content.extra_details},
    )
    (output_directory / HTML_FILE_NAME).write_text(html, encoding="utf-8")


def _deduplicate_names(sections: Sequence[Section]) -> Iterator[Section]:
    """Add a suffix to colliding file names: user-defined names may differ only in case or in replaced characters."""
    used_names = set()
    for section in sections:
        name, suffix = section.name, 1
        while (type(section), name.lower()) in used_names:
            suffix += 1
            name = f"{section.name}-{suffix}"
        used_names.add((type(section), name.lower()))
        yield replace(section, name=name)


def _format_data_source(metadata: StudyMetadata) -> str:
    return f"{format_dataset(metadata)}, {metadata.protocol} protocol"


def _write_figure(directory: Path, plot: Plot, metadata: StudyMetadata) -> dict[str, Any]:
    """Write `plot` as PNG and PDF, and return its template variables."""
    png_path = directory / f"{plot.name}.png"
    with use_report_style():
        figure = plot.draw_figure()
        # Each figure names its data, because it may be used outside the report.
        figure.suptitle(_format_data_source(metadata), x=0.995, ha="right", fontsize=7.5, color=MUTED_TEXT)
        figure.savefig(png_path)
        figure.set_layout_engine("none")  # reuse the layout of the PNG
        figure.savefig(directory / f"{plot.name}.pdf", metadata={"CreationDate": None})
    width_percent = round(100 * figure.get_figwidth() / FIGURE_WIDTH)
    return {"content": plot, "image": base64.b64encode(png_path.read_bytes()).decode(), "width_percent": width_percent}


def _write_table(directory: Path, table: Table, metadata: StudyMetadata) -> dict[str, Any]:
    """Write `table` as CSV and LaTeX, and return its template variables."""
    source_columns = {"dataset": metadata.dataset, "protocol": metadata.protocol, "simulated": metadata.simulated}
    (directory / f"{table.name}.csv").write_text(table.to_csv(source_columns), encoding="utf-8")
    latex = table.to_latex(f"On {_format_data_source(metadata)}.")
    (directory / f"{table.name}.tex").write_text(latex, encoding="utf-8")
    return {
        "content": table,
        "image": None,
        "is_numeric": {heading: table.is_numeric(heading) for heading in table.headings},
        "is_collapsed": len(table.rows) > _MAX_EXPANDED_ROWS,
    }


def check_report_destination(report_directory: Path, destination: Path, *, is_single_file: bool) -> None:
    """Raise `UniRankError` if copying `report_directory` to `destination` would replace anything but an earlier report.

    If `is_single_file`, only the page is copied, and `destination` is its file.
    """
    page = destination if is_single_file else destination / HTML_FILE_NAME
    if page.is_file():
        with page.open("rb") as file:
            if _TITLE_SUFFIX in file.read(4096):
                return
    other_files = [] if is_single_file else filter(Path.is_file, report_directory.rglob("*"))
    for target in [page, *(destination / file.relative_to(report_directory) for file in other_files)]:
        if target.is_file() and target.stat().st_size:
            raise UniRankError(f"--out would replace {target}, which is not part of a report.\nChoose another --out.")
