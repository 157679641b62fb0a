"""Detection of a delimited file's header, separator and dialect, and removal of repeated headers.

CSV sniffers are unsuitable: they mistake a title line for the header when a spreadsheet has padded it with separators.
"""

import codecs
import csv
import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from unirank.datasets.readers.csv_quotes import (
    DIGIT_PATTERN,
    CsvDialect,
    InvalidRowError,
    infer_value_pattern,
    split_line,
)
from unirank.datasets.readers.streams import LINE_END_PATTERN, PREFIX_BYTES
from unirank.datasets.readers.table_spec import Column, ParseOptions, normalize_name
from unirank.errors import UniRankError

UNIT_SEPARATOR = "\x1f"  # replaces a separator of several bytes, because Arrow's parser takes only one byte
_SEPARATORS = (",", ";", "\t", "||", "|", "::", "\x01")
_HEADER_SEARCH_LINES, _SAMPLE_LINES = 100, 200
_SEPARATOR_HINT = "Set `separator` in the log config to the text between its columns."


@dataclass(frozen=True)
class CsvLayout:
    """The structure of a delimited file.

    Attributes:
        column_names: The names of the columns.
        separator: The text between columns.
        data_offset: The byte offset of the first row in the decompressed UTF-8 text.
        dialect: The syntax of the rows after `replace_separator`.
        header_names: The normalized names in the header, or in `column_names` if there is no header.
        header_marker: A name in the header that is rare in the rows. Searching for it finds repeated headers.
        title_lines: The title and comment lines before the first row.
    """

    column_names: list[str]
    separator: str
    data_offset: int
    dialect: CsvDialect
    header_names: list[str]
    header_marker: bytes
    title_lines: tuple[bytes, ...]

    def remove_repeated_headers(self, text: bytes) -> bytes:
        """Return the whole lines `text` with repeated headers and titles emptied, and without byte-order marks.

        Raises:
            InvalidRowError: A repeated header has another column order.
        """
        if b"\xef" in text and codecs.BOM_UTF8 in text:
            text = text.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
        if self.dialect.column_count == 1 or not any(mark in text for mark in (self.header_marker, *self.title_lines)):
            return text
        lines = text.splitlines(keepends=True)
        for index, line in enumerate(lines):
            is_header = self.header_marker in line and self._is_header(line, lines, index)
            if is_header or (self.title_lines and line.rstrip(b"\r\n") in self.title_lines):
                lines[index] = _clear_line(line)
            if is_header:  # the titles of two exports may differ, as in their dates
                preceding = (earlier for earlier in range(index - 1, -1, -1) if lines[earlier].strip())
                for earlier, _ in zip(preceding, self.title_lines, strict=False):
                    resembles_title = lines[earlier].startswith(tuple(title[:4] for title in self.title_lines))
                    if not resembles_title or _has_row_content(self.dialect, lines[earlier]):
                        break
                    lines[earlier] = _clear_line(lines[earlier])
        return b"".join(lines)

    def _is_header(self, line: bytes, lines: list[bytes], index: int) -> bool:
        names = _normalize_names(_split_names(line, self.dialect.delimiter.decode()))
        if names != self.header_names and sorted(names) == sorted(self.header_names):
            raise InvalidRowError(sum(map(len, lines[:index])), "repeats the header with another column order")
        return names == self.header_names


def replace_separator(text: bytes, separator: str) -> bytes:
    """Return `text` with `UNIT_SEPARATOR` for each `separator`, if that has several bytes."""
    return text if len(separator.encode()) == 1 else text.replace(separator.encode(), UNIT_SEPARATOR.encode())


def detect_layout(
    origin: object, prefix: bytes, expected_columns: Sequence[Column], options: ParseOptions
) -> CsvLayout:
    """Return the layout of the file `origin`, which starts with `prefix`.

    The header is the line that matches the most `expected_columns`. `options.column_names` and `options.separator`
    apply unless a header contradicts them, so a model of a headerless log also scores files that have a header.

    Raises:
        UniRankError: The file has neither a matching header nor rows that fit `options.column_names`.
    """
    offset = len(codecs.BOM_UTF8) if prefix.startswith(codecs.BOM_UTF8) else 0
    raw_lines = prefix[offset:].splitlines(keepends=True)
    if len(prefix) >= PREFIX_BYTES and len(raw_lines) > 1:
        raw_lines.pop()  # it is incomplete
    lines = [line.rstrip(b"\r\n") for line in raw_lines[: _HEADER_SEARCH_LINES + _SAMPLE_LINES]]
    separators = list(dict.fromkeys(filter(None, (options.separator, *_SEPARATORS))))
    header = find_header(lines, separators, expected_columns, options)
    if header and _has_other_separator(lines[header[0] + 1 :], header[1], len(header[2])):
        header = None  # it is a comment that describes the columns
    if header:
        header_index, separator, header_names = header
    elif options.column_names:
        header_index, header_names = -1, list(options.column_names)
        separator = _infer_separator(origin, lines, options)
    else:
        raise _build_header_error(origin, lines, expected_columns)

    lines = [replace_separator(line, separator) for line in lines]
    dialect = _detect_dialect(lines[header_index + 1 :], separator, len(header_names))
    titles = [line for line in lines[: max(header_index, 0)] if line.strip(dialect.delimiter + b' "')]
    if titles and len(dialect.digit_columns) > 1 and all(_has_row_content(dialect, line) for line in titles):
        raise UniRankError(f"{origin} has rows above its header, in line {header_index + 1}.\nMove the header up.")
    data_index = header_index + 1
    while data_index < len(lines) and _is_comment(dialect, lines[data_index]):
        titles += filter(bytes.strip, [lines[data_index]])
        data_index += 1
    sample = b"\n".join(lines[data_index:])
    markers = [name.strip().encode() for name in header_names if name.strip() and not set(name) & set('"\ufffd')]
    return CsvLayout(
        list(options.column_names) if _is_renamed(header_names, options) else header_names,
        separator,
        offset + sum(map(len, raw_lines[:data_index])),
        dialect,
        _normalize_names(header_names),
        min(markers, key=lambda marker: (sample.count(marker), -len(marker)), default=b"\0"),
        tuple(line for line in titles if not _has_row_content(dialect, line)),
    )


def find_header(
    lines: Sequence[bytes], separators: Sequence[str], expected_columns: Sequence[Column], options: ParseOptions
) -> tuple[int, str, list[str]] | None:
    """Return the index, separator and names of the one of `lines` that best matches `expected_columns`, if any does.

    With `options.column_names` a header is optional, so a single match, which may be a value, is not enough.
    """
    keys = {normalize_name(name) for column in expected_columns for name in column.aliases or (column.name,)}
    keys |= set(map(normalize_name, options.column_names))
    best_header, best_match_count = None, 1 if len(options.column_names) > 1 else 0
    for index, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        for separator in separators:
            if separator != separators[0] and separator.encode() not in line:
                continue
            names = _split_names(line, separator)
            if names and normalize_name(names[0]) not in keys and normalize_name(names[0].lstrip("#")) in keys:
                names[0] = names[0].lstrip("# ")
            if (match_count := len(keys.intersection(map(normalize_name, names)))) > best_match_count:
                best_header, best_match_count = (index, separator, names), match_count
        if best_match_count == len(keys):
            break
    return best_header


def _split_names(line: bytes, separator: str) -> list[str]:
    text = replace_separator(line, separator).decode("utf-8-sig", errors="replace")[: csv.field_size_limit()]
    try:
        return next(csv.reader([text], delimiter=_get_delimiter(separator).decode(), skipinitialspace=True), [])
    except csv.Error, ValueError:
        return []


def _normalize_names(names: Sequence[str]) -> list[str]:
    return [normalize_name(name.lstrip("#")) for name in names]


def _get_delimiter(separator: str) -> bytes:
    return replace_separator(separator.encode(), separator)


def _clear_line(line: bytes) -> bytes:
    """Return a blank line with the line end of `line`. The space keeps a preceding CR apart from its LF."""
    return b" " + match[0] if (match := LINE_END_PATTERN.search(line)) else b""


def _is_renamed(header_names: Sequence[str], options: ParseOptions) -> bool:
    """Return whether `options.column_names` can replace `header_names`: each shared name has the same index."""
    stored, configured = _normalize_names(header_names), _normalize_names(options.column_names)
    return len(stored) == len(configured) and all(
        name == other or name not in configured for name, other in zip(stored, configured, strict=True)
    )


def _count_columns(lines: Sequence[bytes], separator: str) -> Counter[int]:
    """Return the number of `lines` by their column count, without blank lines and leading comments."""
    rows = [line for line in lines if line.strip()]
    rows = [line for line in rows if not line.startswith(b"#")] or rows
    delimiter = _get_delimiter(separator)
    split_rows = (replace_separator(line, separator) for line in rows)
    return Counter(len(split_line(line, delimiter, b'\\"' in line)) for line in split_rows)


def _has_other_separator(lines: Sequence[bytes], separator: str, column_count: int) -> bool:
    """Return whether none of `lines` has `separator`, and another separator divides each into `column_count` cells."""
    if column_count == 1 or any(separator.encode() in line for line in lines if not line.startswith(b"#")):
        return False
    return any(set(_count_columns(lines, other)) == {column_count} for other in _SEPARATORS if other != separator)


def _infer_separator(origin: object, lines: Sequence[bytes], options: ParseOptions) -> str:
    """Return the separator that divides the most `lines` into as many cells as `options.column_names` has."""
    column_count = len(options.column_names)
    if column_count == 1 or not any(map(bytes.strip, lines)):
        return options.separator or ","
    for separators in ([options.separator] if options.separator else [], _SEPARATORS, [" "]):
        line_counts = {separator: _count_columns(lines, separator)[column_count] for separator in separators}
        best = [separator for separator, count in line_counts.items() if count == max(line_counts.values()) and count]
        if len(best) > 1:
            raise UniRankError(f"{origin} can be split at {best[0]!r} or at {best[1]!r}.\n{_SEPARATOR_HINT}")
        if best:
            return best[0]
    raise UniRankError(
        f"{origin} has no header, and its rows don't have the {column_count} `columns` of the log config: "
        f"'{_format_first_line(lines)}'.\nAdd a header, or correct `columns` or `separator`."
    )


def _detect_dialect(lines: Sequence[bytes], separator: str, column_count: int) -> CsvDialect:
    dialect = CsvDialect(_get_delimiter(separator), column_count)
    balance = sum(
        dialect.is_well_formed(line, True) - dialect.is_well_formed(line, False) for line in lines if b'\\"' in line
    )
    rows, is_inside_quotes = [], False
    for line in lines:  # the lines of a multi-line cell must not count as rows, unless there are no others
        if len(cells := split_line(line, dialect.delimiter, balance > 0)) == column_count:
            rows.append((is_inside_quotes or line.count(b'"') % 2 == 1, cells))
        is_inside_quotes ^= line.count(b'"') % 2 == 1
    sample = [cells for is_partial, cells in rows if not is_partial] or [cells for _, cells in rows]
    digit_columns = []
    for index in range(column_count):
        values = [cells[index] for cells in sample if cells[index].strip(b' "')]
        if values and sum(bool(DIGIT_PATTERN.search(value)) for value in values) >= 0.8 * len(sample):
            digit_columns.append(index)
    quoted_columns = {index for cells in sample for index, cell in enumerate(cells) if dialect.delimiter in cell}
    padded_count = sum(any(cell.startswith(b" ") for cell in cells[1:]) for cells in sample)
    return dataclasses.replace(
        dialect,
        digit_columns=tuple(digit_columns),
        prefers_backslash=balance > 0,
        value_patterns=tuple(infer_value_pattern([cells[index] for cells in sample]) for index in range(column_count)),
        has_padding=2 * padded_count > len(sample),
        quoted_columns=tuple(sorted(quoted_columns)),
    )


def _has_row_content(dialect: CsvDialect, line: bytes) -> bool:
    """Return whether `line` is a row, and not a title that a spreadsheet has padded with separators."""
    cells = split_line(line.rstrip(b"\r\n"), dialect.delimiter)
    filled_count = sum(bool(cell.strip(b' "')) for cell in cells)
    return dialect.is_row(line.rstrip(b"\r\n")) and 2 * filled_count > len(cells)


def _is_comment(dialect: CsvDialect, line: bytes) -> bool:
    """Return whether `line` is blank, or starts with # and is neither a row nor the start of one."""
    return not line.strip() or (line.startswith(b"#") and not dialect.is_row(line) and line.count(b'"') % 2 == 0)


def _format_first_line(lines: Sequence[bytes]) -> str:
    return next(filter(bytes.strip, lines), b"").decode(errors="replace").strip()[:200]


def _build_header_error(origin: object, lines: Sequence[bytes], expected_columns: Sequence[Column]) -> UniRankError:
    names = ", ".join(dict.fromkeys(column.display_name for column in expected_columns))
    first_line = _format_first_line(lines)
    hint = "Add a header, or list the file's `columns` in the log config. For an unusual separator, set `separator`."
    return UniRankError(f"{origin} has no header naming {names}. Its first line is '{first_line}'.\n{hint}")
