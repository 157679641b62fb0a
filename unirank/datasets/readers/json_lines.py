"""JSON Lines files: one object per line, whose keys are the columns. A key's type may vary between lines."""

import codecs
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.json

from unirank.datasets.readers import streams
from unirank.datasets.readers.table_spec import Column
from unirank.errors import UniRankError
from unirank.storage import Location

READ_BUFFER_BYTES = 2**22
_ARROW_ERRORS = (pa.ArrowException, OverflowError, UnicodeError)


@dataclass(frozen=True)
class JsonLinesFile:
    """A JSON Lines file, and the keys that were found in it."""

    location: Location
    encoding: str
    column_names: list[str]
    data_offset: int = 0

    @classmethod
    def open(cls, location: Location, expected_columns: Sequence[Column], encoding: str) -> JsonLinesFile:
        """Return the file at `location`, which is in `encoding`, reading until it has shown all `expected_columns`.

        Raises:
            UniRankError: The file is unreadable, or a line is not a JSON object.
        """
        file, names = cls(location, encoding, []), dict[str, None]()
        for offset, text in file._read_lines(0, None):
            names |= dict.fromkeys(itertools.chain.from_iterable(file._parse_objects(text, offset)))
            if all(any(map(column.matches_name, names)) for column in expected_columns):
                break
        return cls(location, encoding, list(names))

    def compute_byte_ranges(self, range_bytes: int) -> list[tuple[int, int | None]]:
        """Return (start, stop) ranges of about `range_bytes` that end at line ends. The last stop is None."""
        return streams.compute_byte_ranges(self.location, self.encoding, 0, range_bytes)

    def read_range(self, names: Sequence[str], start: int, stop: int | None) -> Iterator[pa.Table]:
        """Yield the columns `names` of the byte range `start:stop` in batches, whose types may differ.

        Raises:
            UniRankError: The file is unreadable, or a line is not a JSON object.
        """
        schema = None
        for offset, text in self._read_lines(start, stop):
            # Arrow's parser is several times faster, but requires the types of the previous batch.
            if schema is None or (table := _parse_with_schema(text, schema)) is None:
                table = _build_table(self._parse_objects(text, offset), names)
                schema = table.schema
            yield table

    def read_all_columns(self, max_rows: int | None = None) -> pa.Table:
        """Return every key of the file as a column. With `max_rows`, return a preview, in which objects are structs.

        Raises:
            UniRankError: The file is unreadable, or a line is not a JSON object.
        """
        batches = (self._parse_objects(text, offset) for offset, text in self._read_lines(0, None))
        objects = list(itertools.islice(itertools.chain.from_iterable(batches), max_rows))
        names = list(dict.fromkeys(itertools.chain(self.column_names, *objects)))
        table = _build_table(objects, names)
        for index, name in enumerate(names if max_rows else []):
            if any(_is_structured(row.get(name)) for row in objects):  # the type excludes it from the default fields
                table = table.set_column(index, name, pa.nulls(len(table), pa.struct({"json": pa.string()})))
        return table

    def _read_lines(self, start: int, stop: int | None) -> Iterator[tuple[int, bytes]]:
        """Yield the offset and the text of each batch of whole lines in the byte range `start:stop`."""
        with streams.open_text(self.location, self.encoding, start) as stream:
            buffer, at_end = b"", False
            while not at_end:
                read_size = max(READ_BUFFER_BYTES, len(buffer))
                chunk = stream.read(read_size if stop is None else min(read_size, stop - start - len(buffer)))
                buffer, at_end = buffer + chunk, not chunk
                if size := len(buffer) if at_end else buffer.rfind(b"\n") + 1:
                    yield start, buffer[:size]
                    buffer, start = buffer[size:], start + size

    def _parse_objects(self, text: bytes, offset: int) -> list[dict[str, Any]]:
        objects = []
        for index, line in enumerate(text.splitlines()):
            if not (line := line.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            try:
                value = json.loads(line.decode())
            except UnicodeError as error:
                raise streams.build_encoding_error(self.location, self.encoding) from error
            except ValueError, RecursionError:
                value = None
            if not isinstance(value, dict):
                with streams.open_text(self.location, self.encoding) as stream:
                    line_number = streams.find_line_number(stream, offset) + index
                raise UniRankError(
                    f"{self.location}: line {line_number} is not a JSON object."
                    "\nA JSON Lines file has one whole object per line. It may be truncated: export it again."
                )
            objects.append(value)
        return objects


def _parse_with_schema(text: bytes, schema: pa.Schema) -> pa.Table | None:
    """Return the columns of `schema`, or None if `text` has other types or is invalid."""
    with suppress(pa.ArrowException):
        table = pyarrow.json.read_json(
            pa.BufferReader(text),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
        return table
    return None


def _build_table(objects: Sequence[dict[str, Any]], names: Sequence[str]) -> pa.Table:
    return pa.table({name: _build_array([row.get(name) for row in objects]) for name in names})


def _build_array(values: list[Any]) -> pa.Array:
    """Return `values` with their common type, or else as strings or lists of strings."""
    types = set(map(type, values)) - {type(None)}
    if types & {dict, list} and any(map(_is_structured, values)):
        return pa.array(map(_format_value, values), pa.string())
    if len(types) == 1:
        with suppress(*_ARROW_ERRORS):
            array = pa.array(values)
            return array.cast(pa.list_(pa.string())) if array.type == pa.list_(pa.null()) else array
    if types == {int, float}:
        with suppress(*_ARROW_ERRORS):  # raised for an integer that a float would round
            return pa.array(values, pa.float64())
    if list in types:
        lists = (value if value is None or isinstance(value, list) else [value] for value in values)
        return pa.array([entries and list(map(_format_value, entries)) for entries in lists], pa.list_(pa.string()))
    return pa.array(map(_format_value, values), pa.string())


def _is_structured(value: object) -> bool:
    """Return whether `value` is an object, or a list that holds objects or lists."""
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(v, dict | list) for v in value))


def _format_value(value: object) -> str | None:
    if value is None or value != value:  # NaN is missing
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # JSON can hold unpaired surrogates, and UTF-8 cannot
