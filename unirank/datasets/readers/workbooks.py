"""Excel and OpenDocument workbooks. A sheet is rendered as delimited text, so the rules of CSV files apply to it."""

import csv
import dataclasses
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from unirank.datasets.readers.csv import CsvFile
from unirank.datasets.readers.csv_layout import UNIT_SEPARATOR, detect_layout, find_header
from unirank.datasets.readers.table_spec import Column, ParseOptions
from unirank.errors import UniRankError
from unirank.storage import Location

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PREFIX_ROWS = 300


@dataclass(frozen=True)
class WorkbookSheet(CsvFile):
    """The sheet of a workbook that holds a table."""

    sheet_name: str
    decimal: str  # the decimal separator of rendered numbers, which must be the one that they are later parsed with

    @classmethod
    def open(cls, location: Location, expected_columns: Sequence[Column], options: ParseOptions) -> WorkbookSheet:
        """Return the sheet of the workbook at `location` that has `expected_columns`, or `options.column_names`.

        Raises:
            UniRankError: The workbook is unreadable, or not exactly one sheet can hold the table.
        """
        decimal, prefixes, widths = options.decimal or ".", {}, {}
        with _open_workbook(location) as workbook:
            for name in workbook.sheet_names:
                if rows := workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False, nrows=_PREFIX_ROWS
                ):
                    prefixes[name], widths[name] = _render_rows(rows, decimal), len(rows[0])
        match_counts = {}
        for name, prefix in prefixes.items():
            header = find_header(prefix.splitlines(), [UNIT_SEPARATOR], expected_columns, options)
            names = header[2] if header else []
            match_counts[name] = sum(any(map(column.matches_name, names)) for column in expected_columns)
        if not prefixes:
            raise UniRankError(f"The workbook {location} is empty.")
        best_name = max(match_counts, key=match_counts.__getitem__)
        # A sheet of the same width without a header may continue the table.
        candidates = [
            name
            for name, count in match_counts.items()
            if count >= min(match_counts[best_name], 2) or (not count and widths[name] == widths[best_name])
        ]
        if len(candidates) > 1:
            raise UniRankError(
                f"The workbook {location} has several sheets that may hold the table: {', '.join(candidates)}."
                "\nSave each sheet to read as a file of its own."
            )
        options = dataclasses.replace(options, separator=UNIT_SEPARATOR)
        layout = detect_layout(location, prefixes[best_name], expected_columns, options)
        return cls(location, "utf-8", layout, best_name, decimal)

    def open_stream(self, offset: int) -> AbstractContextManager[Any]:
        """Open the rendered sheet from `offset` on. Raise `UniRankError` if the workbook is unreadable."""
        with _open_workbook(self.location) as workbook:
            rows = workbook.get_sheet_by_name(self.sheet_name, load_merged_cells=False).to_python(skip_empty_area=False)
        stream = io.BytesIO(_render_rows(rows, self.decimal))
        stream.seek(offset)
        return stream

    def compute_byte_ranges(self, range_bytes: int) -> list[tuple[int, int | None]]:
        """Return one range regardless of `range_bytes`, because a sheet is parsed as a whole."""
        return [(self.data_offset, None)]


@contextmanager
def _open_workbook(location: Location) -> Iterator[Any]:
    import python_calamine

    try:
        with python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(location.read_bytes())) as workbook:
            yield workbook
    except (OSError, python_calamine.CalamineError) as error:
        raise UniRankError(f"Cannot read the workbook {location}: {error}") from error


def _render_rows(rows: Iterable[Sequence[object]], decimal: str) -> bytes:
    text = io.StringIO()
    csv.writer(text, delimiter=UNIT_SEPARATOR).writerows([_render_cell(cell, decimal) for cell in row] for row in rows)
    return text.getvalue().encode()


def _render_cell(cell: object, decimal: str) -> object:
    if not isinstance(cell, float):
        return cell
    if abs(cell) >= 2**53:  # the exponent marks it as rounded, so it is rejected as an id
        return f"{cell:.16e}".replace(".", decimal)
    return int(cell) if cell.is_integer() else repr(cell).replace(".", decimal)
