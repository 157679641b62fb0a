"""The content of a report, and the export of its tables as CSV and LaTeX. Every export escapes user-defined names."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from unirank.analysis.scaling.types import ScalingFit

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"−": "$-$", "±": r"$\pm$", "×": r"$\times$", "–": "--", "\n": " "},
    **{"'": r"\textquotesingle{}", "`": r"\textasciigrave{}", '"': r'\texttt{"}'},
}
_LIGATURE_PATTERN = re.compile(r"([-,])(?=\1)|-(?=–)|–(?=[-–])")  # TeX would join these to the next character
_NUMERIC_PATTERN = re.compile(r"[-+<]? ?\d|–$")
_SPREADSHEET_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Table:
    """A table of a report, both formatted and at full precision."""

    name: str  # the stem of its file names
    title: str
    caption: str
    rows: Sequence[Mapping[str, str]]  # formatted cells by heading, for HTML, LaTeX and the terminal
    data: pd.DataFrame  # full-precision values, for CSV
    highlighted_rows: frozenset[int] = frozenset()
    terminal_headings: tuple[str, ...] = ()  # the columns that fit in a terminal; empty for all

    @property
    def headings(self) -> list[str]:
        """The column headings, in order."""
        return list(self.rows[0])

    def is_numeric(self, heading: str) -> bool:
        """Return whether the column `heading` holds numbers, and so is aligned right."""
        return all(_NUMERIC_PATTERN.match(row[heading]) for row in self.rows if row[heading])

    def to_csv(self, constant_columns: Mapping[str, object]) -> str:
        """Return `data` and `constant_columns` as CSV, escaping strings that a spreadsheet would evaluate."""
        escaped = self.data.assign(**constant_columns).astype(object).map(_escape_csv).rename(columns=_escape_csv)
        return escaped.to_csv(index=False, lineterminator="\n")

    def to_latex(self, comment: str) -> str:
        """Return a `tabular` for the booktabs package, preceded by `comment` and the caption as a LaTeX comment."""

        def format_row(cells: Sequence[str], is_bold: bool = False) -> str:
            texts = map(_escape_latex, cells)
            return " & ".join(f"\\textbf{{{text}}}" if is_bold and text else text for text in texts) + r" \\"

        alignments = "".join("r" if self.is_numeric(heading) else "l" for heading in self.headings)
        lines = [
            f"% {' '.join([*comment.split(), *self.caption.split()])}",
            f"\\begin{{tabular}}{{{alignments}}}",
            r"\toprule",
            format_row(self.headings),
            r"\midrule",
            *(format_row(list(row.values()), index in self.highlighted_rows) for index, row in enumerate(self.rows)),
            r"\bottomrule",
            r"\end{tabular}",
        ]
        return "\n".join(lines) + "\n"


@dataclass(frozen=True)
class Plot:
    """A figure of a report. It is drawn only when the report is written."""

    name: str  # the stem of its file names
    title: str
    caption: str
    draw_figure: Callable[[], Figure]


Section = Table | Plot


@dataclass(frozen=True)
class ReportContent:
    """The part of a report that depends on the study type."""

    conclusion: str
    sections: list[Section]
    terminal_tables: list[Table]
    rows: tuple[dict[str, Any], ...]  # the `rows` of the JSON output
    fits: tuple[ScalingFit, ...] = ()
    extra_details: Mapping[str, str] = field(default_factory=dict)  # appended to the "Details" section


def _escape_latex(text: str) -> str:
    return "".join(
        _LATEX_ESCAPES.get(character, character) + ("{}" if _LIGATURE_PATTERN.match(text, index) else "")
        for index, character in enumerate(text)
    )


def _escape_csv(value: Any) -> Any:
    if isinstance(value, list):
        value = " ".join(map(str, value))
    return f"'{value}" if isinstance(value, str) and value.startswith(_SPREADSHEET_FORMULA_PREFIXES) else value
