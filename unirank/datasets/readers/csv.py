"""Delimited text files: parsing of byte ranges."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from unirank.datasets.readers import streams
from unirank.datasets.readers.csv_layout import UNIT_SEPARATOR, CsvLayout, replace_separator
from unirank.datasets.readers.csv_quotes import InvalidRowError
from unirank.errors import UniRankError
from unirank.storage import Location

READ_BUFFER_BYTES = 2**21  # small enough to stay in the CPU cache during parsing
_MAX_ROW_BYTES = 2**26


class SplitInsideQuotesError(Exception):
    """A byte range ends inside a quoted value, so the next range does not start at a row boundary."""


@dataclass(frozen=True)
class CsvFile:
    """A delimited text file whose layout has been detected."""

    location: Location
    encoding: str
    layout: CsvLayout

    @property
    def column_names(self) -> list[str]:
        """The names of the columns."""
        return self.layout.column_names

    @property
    def data_offset(self) -> int:
        """The byte offset of the first row in the decompressed UTF-8 text."""
        return self.layout.data_offset

    def open_stream(self, offset: int) -> AbstractContextManager[Any]:
        """Open the text as UTF-8 bytes from `offset` on. Raise `UniRankError` if it is unreadable."""
        return streams.open_text(self.location, self.encoding, offset)

    def compute_byte_ranges(self, range_bytes: int) -> list[tuple[int, int | None]]:
        """Return (start, stop) ranges of about `range_bytes` that end at line ends. The last stop is None."""
        return streams.compute_byte_ranges(self.location, self.encoding, self.data_offset, range_bytes)

    def read_range(self, column_types: Mapping[int, pa.DataType], start: int, stop: int | None) -> Iterator[pa.Table]:
        """Yield the rows of a byte range in batches, with each column named by its index.

        Args:
            column_types: The preferred type of each column to read, by index. A batch in which any value does not
                parse as that type has strings in all its columns.
            start: The offset of the first row.
            stop: The offset after the last row, or None for the end of the file.

        Raises:
            SplitInsideQuotesError: `stop` is inside a quoted value.
            UniRankError: The file is unreadable, has another encoding, or has a malformed row.
        """
        with self.open_stream(start) as stream:
            offset, partial_line, partial_row, at_end = start, b"", b"", False
            while not at_end:
                # Doubling the buffer keeps the parsing of an unclosed quote linear in time.
                read_size = max(READ_BUFFER_BYTES, len(partial_line) + len(partial_row))
                chunk = stream.read(read_size if stop is None else min(read_size, stop - offset))
                buffer, at_end, offset = partial_line + chunk, not chunk, offset + len(chunk)
                size = len(buffer) if at_end else (buffer.rfind(b"\n") + 1 or buffer.rfind(b"\r", 0, -1) + 1)
                text, partial_line = (
                    partial_row + replace_separator(buffer[:size], self.layout.separator),
                    buffer[size:],
                )
                end_offset = offset - len(partial_line)
                if len(partial_line) > _MAX_ROW_BYTES:
                    raise self._build_row_error(end_offset, b"", f"is longer than {_MAX_ROW_BYTES:,} bytes")
                is_final = (at_end and stop is None) or len(partial_row) > _MAX_ROW_BYTES
                table, partial_row = self._parse_lines(text, column_types, is_final, end_offset)
                if table is not None:
                    yield table
            if partial_row:
                raise SplitInsideQuotesError

    def _parse_lines(
        self, text: bytes, column_types: Mapping[int, pa.DataType], is_final: bool, end_offset: int
    ) -> tuple[pa.Table | None, bytes]:
        """Return the rows in `text`, which ends at `end_offset`, and the text of a last row that needs more lines."""
        dialect, partial_row = self.layout.dialect, b""
        try:
            text = self.layout.remove_repeated_headers(text)
            has_quotes = b'"' in text
            has_escapes = b"\\" in text and (dialect.prefers_backslash or b'\\"' in text)
            if has_quotes and not has_escapes and text.endswith((b"\n", b"\r")):
                # If each line is one row, no quote is open at a line end. The sentinel tests that for the last line.
                sentinel = dialect.delimiter * dialect.column_count + b"\0"
                table, invalid_rows = self._parse_rows(text + sentinel, column_types)
                is_closed = [row.text for row in invalid_rows] == [sentinel.decode()]
                if is_closed and table is not None and len(table) == streams.count_line_ends(text):
                    return self._restore_separators(table), b""
            if has_quotes or has_escapes:
                text, partial_row = dialect.normalize_quotes(text, is_final)
        except InvalidRowError as error:
            raise self._build_row_error(end_offset, text[error.offset :], error.problem, error.hint) from None
        if not text:
            return None, partial_row
        table, invalid_rows = self._parse_rows(text, column_types)
        if invalid_rows:
            row = invalid_rows[0]
            line = re.search(rb"(?<![^\r\n])%b(?![^\r\n])" % re.escape(row.text.encode()), text)
            problem = f"has {row.actual_columns} columns, expected {row.expected_columns}"
            raise self._build_row_error(end_offset, text[line.start() if line else 0 :] + partial_row, problem)
        if table is None:
            raise streams.build_encoding_error(self.location, self.encoding)
        return self._restore_separators(table) if has_quotes else table, partial_row

    def _parse_rows(
        self, text: bytes, column_types: Mapping[int, pa.DataType]
    ) -> tuple[pa.Table | None, Sequence[Any]]:
        """Return the rows of `text`, or None if it is invalid, and the first rows with a wrong column count."""
        delimiter = self.layout.dialect.delimiter.decode()
        invalid_rows: list[Any] = []

        def handle_invalid_row(row: Any) -> str:
            if row.text.strip(f'{delimiter} \t"'):
                invalid_rows.append(row)
            return "skip" if len(invalid_rows) < 3 else "error"

        index_names = list(map(str, range(len(self.column_names))))
        for attempted_types in (column_types, dict.fromkeys(column_types, pa.string())):
            invalid_rows.clear()
            try:
                table = pyarrow.csv.read_csv(
                    pa.BufferReader(pa.py_buffer(text)),
                    pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=index_names),
                    pyarrow.csv.ParseOptions(delimiter=delimiter, invalid_row_handler=handle_invalid_row),
                    pyarrow.csv.ConvertOptions(
                        column_types={str(index): data_type for index, data_type in attempted_types.items()},
                        include_columns=list(map(str, column_types)),
                        null_values=[""],
                        strings_can_be_null=True,
                    ),
                )
            except pa.ArrowInvalid:
                continue
            return table, invalid_rows
        return None, invalid_rows

    def _restore_separators(self, table: pa.Table) -> pa.Table:
        """Undo `replace_separator` inside the quoted cells of `table`."""
        if len(self.layout.separator.encode()) == 1:
            return table
        columns = [
            values
            if pa.types.is_integer(values.type)
            else pc.replace_substring(values, UNIT_SEPARATOR, self.layout.separator)
            for values in table.columns
        ]
        return pa.table(columns, table.column_names)

    def _build_row_error(
        self, end_offset: int, remaining_text: bytes, problem: str, hint: str | None = None
    ) -> UniRankError:
        """Return an error that reports `problem` for the first line of `remaining_text`, which ends at `end_offset`.

        `hint` replaces the remedy for a corrupt file.
        """
        with self.open_stream(0) as stream:
            line_number = streams.find_line_number(stream, end_offset) - streams.count_line_ends(remaining_text)
        hint = hint or "The file may be truncated or corrupt: copy or export it again, or save it as Parquet."
        return UniRankError(f"{self.location}: line {line_number} {problem}.\n{hint}")
