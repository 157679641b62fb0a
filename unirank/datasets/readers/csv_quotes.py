"""Rewriting of stray and backslash-escaped quotes as RFC 4180 quoting, which Arrow's CSV parser reads.

A stray quote opens a cell that its writer never closes. CSV parsers extend that cell to the next quote, and so merge
the rows in between. The result is often valid CSV, so only the content of the enclosed lines shows the fault.
"""

import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from unirank.datasets.readers.streams import LINE_END_PATTERN

DIGIT_PATTERN = re.compile(rb"\d")
_MAX_INSPECTED_LINES = 100
_LINE_PATTERN = re.compile(rb"[^\r\n]+")
_NULL_PATTERN = re.compile(rb'^[\s"]*(na|n/a|nan|null|none|\\n)?[\s"]*$', re.IGNORECASE)
# From strict to lenient: a number or an ISO time, an id without spaces, and any text with a digit.
_VALUE_PATTERNS = (re.compile(rb"^(?=.*\d)[\d\WTZeE]+$"), re.compile(rb"^(?=.*\d)\S+$"), DIGIT_PATTERN)
_ESCAPE_PATTERN = re.compile(rb'\\(["\\])')
# The text of a quoted cell, by whether a backslash escapes a quote. EXCLUDED stands for further excluded bytes.
_QUOTED_TEXT = {False: rb'(?:[^"EXCLUDED]++|"")*+', True: rb'(?:[^"\\EXCLUDED]++|\\[^\0EXCLUDED]|"")*+'}


class InvalidRowError(Exception):
    """The row at `offset` is invalid or ambiguous. `problem` completes the sentence "line 5 ...".

    `hint` is the remedy. With None, the file is reported as truncated or corrupt.
    """

    def __init__(self, offset: int, problem: str, hint: str | None = None) -> None:
        super().__init__(offset, problem, hint)
        self.offset, self.problem, self.hint = offset, problem, hint


class _IncompleteRowError(Exception):
    """The text ends inside a quoted cell, and more text follows."""


@dataclass(frozen=True)
class CsvDialect:
    """The syntax of a file's rows.

    Attributes:
        delimiter: The byte between cells.
        column_count: The number of cells in a row.
        digit_columns: The indices of the columns whose cells nearly always contain a digit, as ids and times do.
        prefers_backslash: Whether a backslash escapes a quote in a row that is valid both with and without escapes.
        value_patterns: For each column, the result of `infer_value_pattern`.
        has_padding: Whether a space usually follows a delimiter.
        quoted_columns: The indices of the columns in which a single-line quoted cell contains the delimiter.
    """

    delimiter: bytes
    column_count: int
    digit_columns: tuple[int, ...] = ()
    prefers_backslash: bool = False
    value_patterns: tuple[re.Pattern[bytes] | None, ...] = ()
    has_padding: bool = False
    quoted_columns: tuple[int, ...] = ()

    def is_row(self, line: bytes) -> bool:
        """Return whether `line` has `column_count` cells, with digits (or nulls) in most `digit_columns`."""
        if not (cells := self._split_complete_line(line)):
            return False
        digit_cells = (cells[index] for index in self.digit_columns)
        match_count = sum(bool(DIGIT_PATTERN.search(cell) or _NULL_PATTERN.match(cell)) for cell in digit_cells)
        return not self.digit_columns or 2 * match_count > len(self.digit_columns)

    def is_well_formed(self, line: bytes, uses_backslash: bool) -> bool:
        """Return whether `line` is a whole row without stray quotes, with escapes if `uses_backslash`."""
        return bool(_compile_row_pattern(self.delimiter, self.column_count, uses_backslash).fullmatch(line))

    def normalize_quotes(self, text: bytes, is_final: bool) -> tuple[bytes, bytes]:
        """Rewrite the whole lines `text` with RFC 4180 quoting, preserving the line ends.

        Returns:
            The rewritten rows, and the unchanged text of a last row that needs more lines. That is empty if `is_final`.

        Raises:
            InvalidRowError: The text has no reading as rows, or has two.
        """
        skip_pattern = _compile_skip_pattern(self.delimiter, self.column_count, self.prefers_backslash)
        parts, offset = [], 0
        while True:
            start = match.end() if (match := skip_pattern.match(text, offset)) else offset
            parts.append(text[offset:start])
            if start == len(text):
                return b"".join(parts), b""
            try:
                row, offset = self._normalize_row(text, start, is_final)
            except _IncompleteRowError:
                return b"".join(parts), text[start:]
            parts.append(row)

    def _split_complete_line(self, line: bytes) -> list[bytes] | None:
        """Return the cells of `line`, or None if it does not have `column_count` cells with or without escapes."""
        for uses_backslash in (False, True) if b'\\"' in line else (False,):
            if len(cells := split_line(line, self.delimiter, uses_backslash)) == self.column_count:
                return cells
        return None

    def _normalize_row(self, text: bytes, start: int, is_final: bool) -> tuple[bytes, int]:
        """Return the rewritten row that begins at `start`, and its end offset, which excludes the line end."""
        readings: list[tuple[bool, int, int, list[bytes], int]] = []
        for uses_backslash in (self.prefers_backslash, not self.prefers_backslash):
            cells, end, stray_count = self._split_row(text, start, is_final, uses_backslash)
            is_valid = len(cells) == self.column_count
            readings.append((not is_valid, stray_count, len(readings), cells, end))
            if is_valid and not stray_count:
                break
            if not readings[1:] and not self.prefers_backslash and text.find(b'\\"', start, end + 2**16) < 0:
                break
        is_invalid, stray_count, _, cells, end = min(readings)
        if stray_count and (is_invalid or (is_final and end == len(text) and text.count(b'"', start) == 1)):
            # A last line without a line end is probably truncated.
            raise InvalidRowError(start, "has an unclosed quote")
        return self.delimiter.join(cells), end

    def _split_row(self, text: bytes, start: int, is_final: bool, uses_backslash: bool) -> tuple[list[bytes], int, int]:
        """Return the rewritten cells of the row at `start`, its end offset, and its number of stray quotes."""
        quoted_pattern, plain_pattern = _compile_cell_patterns(self.delimiter, uses_backslash)
        cells: list[bytes] = []
        offset, stray_count = start, 0
        while True:
            plain, quoted = plain_pattern.match(text, offset), quoted_pattern.match(text, offset)
            assert plain
            if quoted and self._is_quoted_cell(text, start, len(cells), quoted, is_final):
                content = _ESCAPE_PATTERN.sub(_convert_escape, quoted[1]) if uses_backslash else quoted[1]
                cell, offset = b'"%b"%b' % (content, quoted[3]), quoted.end()
            else:
                cell, offset = _ESCAPE_PATTERN.sub(rb"\1", plain[0]) if uses_backslash else plain[0], plain.end()
                stray_count += bool(quoted)
                cell = b'"%b"' % cell.replace(b'"', b'""') if cell.startswith(b'"') else cell
            if quoted and not uses_backslash and quoted[3].strip() and quoted[1].endswith(b"\\"):
                stray_count += 1  # the closing quote looks escaped, so a reading with escapes is preferred
            cells.append(cell)
            if text[offset : offset + 1] != self.delimiter:
                return cells, offset, stray_count
            offset += 1

    def _is_quoted_cell(
        self, text: bytes, row_start: int, column_index: int, quoted: re.Match[bytes], is_final: bool
    ) -> bool:
        """Return whether the opening quote of `quoted` starts a quoted cell. Otherwise it is a stray quote."""
        content, closing_quote, trailing_text = quoted.groups()
        if not (line_end := LINE_END_PATTERN.search(text, quoted.start(), quoted.end(1))):
            if closing_quote and trailing_text.strip() and self.delimiter in content:  # as in `"a,b" c`
                line = _LINE_PATTERN.match(text, row_start)
                return not (line and self.is_row(line[0]))
            return bool(closing_quote)
        if trailing_text.strip():
            return False
        matches = itertools.islice(_LINE_PATTERN.finditer(text, line_end.end()), _MAX_INSPECTED_LINES)
        lines = [match[0] for match in itertools.takewhile(lambda match: match.start() <= quoted.end(1), matches)]
        if not closing_quote and (is_final or len(lines) < _MAX_INSPECTED_LINES):
            if is_final:
                return False
            raise _IncompleteRowError
        has_escapes = any(
            b'""' in cell and cell != b'""'
            for cell in LINE_END_PATTERN.sub(self.delimiter, content).split(self.delimiter)
        )
        if closing_quote and len(lines) <= 2 and has_escapes:
            return True  # a writer that escapes quotes leaves no stray ones
        if self._are_rows(row_start, [text[row_start : line_end.start()], *filter(bytes.strip, lines)], column_index):
            return False
        if not closing_quote:
            raise _IncompleteRowError
        return True

    def _are_rows(self, row_start: int, lines: Sequence[bytes], column_index: int) -> bool:
        """Return whether `lines`, which a quote in the column `column_index` spans, are rows and not one cell's text.

        Raises:
            InvalidRowError: Both readings are plausible. The error has the offset `row_start`.
        """
        rows = list(map(self._split_complete_line, lines))
        row_count = sum(map(bool, rows[1:]))
        if self.column_count == 1 or 2 * row_count < len(lines) or not (rows[0] or row_count > 1):
            return False
        # Only the enclosed cells are evidence, because the others are the same in both readings.
        enclosed_cells = [
            (index, cell)
            for line_index, cells in enumerate(rows)
            for index, cell in enumerate(cells or [])
            if (line_index > 0 or index > column_index) and (line_index < len(rows) - 1 or index <= column_index)
        ]
        match_count, mismatch_count, has_patterns = 0, rows.count(None), False
        for index, cell in enclosed_cells:
            pattern = None if index == column_index else self.value_patterns[index]
            has_patterns |= bool(pattern)
            if index and cell.startswith(b" ") and cell.strip() and not self.has_padding:
                mismatch_count += 1  # in prose, a space follows a comma
            elif pattern and not _NULL_PATTERN.match(cell):
                if pattern.search(value := cell.strip(b' "')):
                    match_count += 1
                elif index == 0 or b" " in value:  # outside the key column, one word may be a null such as "unknown"
                    mismatch_count += 1
        if match_count > mismatch_count:
            return True
        if mismatch_count >= row_count and mismatch_count > 2 * match_count:
            return False
        if not has_patterns and 2 * mismatch_count < row_count and (row_count > 2 or self.delimiter == b"\t"):
            return True
        if mismatch_count and column_index in self.quoted_columns:
            return False  # the writer quotes this column's cells where it must
        raise InvalidRowError(
            row_start,
            "has a quote that either spans several rows or encloses a multi-line cell",
            'If the quote is text, quote its cell and double the quote, as in """text". If the cell is multi-line, '
            "remove its line breaks. Or export the table from its source as Parquet or JSON Lines.",
        )


def infer_value_pattern(cells: Sequence[bytes]) -> re.Pattern[bytes] | None:
    """Return the strictest pattern that 95% of a column's non-null `cells` match, or None if the column is text."""
    values = [cell.strip(b' "') for cell in cells if not _NULL_PATTERN.match(cell)]
    for pattern in _VALUE_PATTERNS:
        if values and sum(bool(pattern.search(value)) for value in values) >= 0.95 * len(values):
            return pattern
    return None


def split_line(line: bytes, delimiter: bytes, uses_backslash: bool = False) -> list[bytes]:
    """Return the cells of `line` with their quotes. A quote that no cell of the line closes is literal text."""
    if b'"' not in line:
        return line.split(delimiter)
    return _compile_split_pattern(delimiter, uses_backslash).findall(line + delimiter)


def _convert_escape(match: re.Match[bytes]) -> bytes:
    return b'""' if match[1] == b'"' else match[1]


def _build_quoted_pattern(uses_backslash: bool) -> bytes:
    """Return the pattern of a quoted cell without line ends."""
    return b'"%b" *' % _QUOTED_TEXT[uses_backslash].replace(b"EXCLUDED", rb"\r\n")


@functools.cache
def _compile_split_pattern(delimiter: bytes, uses_backslash: bool) -> re.Pattern[bytes]:
    escaped = re.escape(delimiter)
    return re.compile(b"(%b|[^%b]*)%b" % (_build_quoted_pattern(uses_backslash), escaped, escaped))


@functools.cache
def _compile_row_pattern(delimiter: bytes, column_count: int, uses_backslash: bool) -> re.Pattern[bytes]:
    escaped = re.escape(delimiter)
    cell = rb'(?>%b|(?!")[^%b\r\n]*+)' % (_build_quoted_pattern(uses_backslash), escaped)
    return re.compile(b"%b(?:%b%b){%d}" % (cell, escaped, cell, column_count - 1))


@functools.cache
def _compile_skip_pattern(delimiter: bytes, column_count: int, stops_at_backslash: bool) -> re.Pattern[bytes]:
    """Return the pattern of consecutive lines that need no rewriting."""
    row = _compile_row_pattern(delimiter, column_count, False).pattern
    guard = rb"(?![^\\\r\n]*+\\)" if stops_at_backslash else b""
    return re.compile(rb'(?:%b(?:[^"\r\n]*+|%b)(?:[\r\n]++|\Z))*+' % (guard, row))


@functools.cache
def _compile_cell_patterns(delimiter: bytes, uses_backslash: bool) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Return the patterns of a quoted cell (its content, closing quote and trailing text) and of an unquoted one."""
    plain = rb"[^%b\r\n]*+" % re.escape(delimiter)
    content = _QUOTED_TEXT[uses_backslash].replace(b"EXCLUDED", b"")
    return re.compile(b'"(%b)("?)(%b)' % (content, plain)), re.compile(plain)
