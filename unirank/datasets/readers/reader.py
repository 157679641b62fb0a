"""Reading of raw tables by column name, in file splits that can be read in parallel."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from unirank.datasets.readers.conversion import convert_column
from unirank.datasets.readers.csv import CsvFile
from unirank.datasets.readers.discovery import parse_partition_values, select_partition_values
from unirank.datasets.readers.file_formats import TextFile, open_text_file
from unirank.datasets.readers.impressions import expand_impressions
from unirank.datasets.readers.json_lines import JsonLinesFile
from unirank.datasets.readers.table_spec import Column, ParseOptions, RawTable, normalize_name
from unirank.datasets.readers.text import wrap_conversion_errors
from unirank.errors import UniRankError
from unirank.storage import Location

FILE_SPLIT_BYTES = 64 * 2**20  # the target size of a text file split
FILE_SPLIT_ROWS = 1_000_000  # the target size of a Parquet file split
_BATCH_ROWS, _NESTED_BATCH_ROWS = 2**17, 2**11
_PREVIEW_ROWS = 1000
_TYPICAL_COMPRESSION_RATIO = 6
_LIKELY_INTEGER_KINDS = ("integer", "flag", "time")  # parsing these directly as int64 is several times faster

type _UntypedBatch = tuple[int, dict[Column, pa.Array]]  # the row count, and the values as stored


@dataclass(frozen=True)
class FileSplit:
    """The input of one read task: a byte range of a text file, or a range of row groups of a Parquet file."""

    file: Location
    text_file: TextFile | None  # None for Parquet
    start: int
    stop: int | None  # exclusive; None is the end of a text file


def plan_file_splits(table: RawTable) -> list[FileSplit]:
    """Return the file splits that cover `table`, in row order.

    Raises:
        UniRankError: A file is unreadable or lacks a column.
    """
    splits = []
    for file in table.files:
        if text_file := open_text_file(file, table.columns, table.parse_options):
            _find_stored_columns(table, file, text_file.column_names)
            byte_ranges = text_file.compute_byte_ranges(FILE_SPLIT_BYTES)
            splits += [FileSplit(file, text_file, start, stop) for start, stop in byte_ranges]
            continue
        with _open_parquet(file) as parquet:
            _find_stored_columns(table, file, _explode_schema(parquet.schema_arrow, table.nested).names)
            start, row_count = 0, 0
            for group_index in range(parquet.num_row_groups):
                metadata = parquet.metadata.row_group(group_index)
                row_count += max(metadata.column(index).num_values for index in range(metadata.num_columns))
                if row_count >= FILE_SPLIT_ROWS or group_index == parquet.num_row_groups - 1:
                    splits.append(FileSplit(file, None, start, group_index + 1))
                    start, row_count = group_index + 1, 0
    return splits


def estimate_uncompressed_size(file: Location) -> int:
    """Return the approximate size of `file` as uncompressed text, in bytes."""
    is_uncompressed = file.name.lower().endswith(
        (".csv", ".tsv", ".txt", ".dat", ".inter", ".json", ".jsonl", ".ndjson")
    )
    return int(file.get_file_info().size) * (1 if is_uncompressed else _TYPICAL_COMPRESSION_RATIO)


def read_first_rows(file: Location, expected_columns: Sequence[Column], options: ParseOptions) -> pa.Table:
    """Return the first rows of `file`, with all its columns and without type conversion.

    `expected_columns` identifies the header line of a text file, and `options` decode it.

    Raises:
        UniRankError: The file is unreadable or has no matching header.
    """
    text_file = open_text_file(file, expected_columns, options)
    if isinstance(text_file, JsonLinesFile):
        return text_file.read_all_columns(_PREVIEW_ROWS)
    if text_file is None:
        with _open_parquet(file) as parquet:
            return pa.Table.from_batches(itertools.islice(parquet.iter_batches(_PREVIEW_ROWS), 1), parquet.schema_arrow)
    return _read_as_strings(text_file, max_batches=1)[:_PREVIEW_ROWS]


def read_file_split(table: RawTable, split: FileSplit) -> Iterator[pa.Table]:
    """Yield the rows of `split` in order, in batches with the typed columns of `table`. Empty rows are skipped.

    Raises:
        UniRankError: The file is malformed, a value is invalid, or a required value is null.
        SplitInsideQuotesError: The split ends inside a quoted value, so the file must be read as one split.
        DateOrderRequiredError: The dates need `infer_date_order` first.
    """
    if isinstance(split.text_file, JsonLinesFile):
        batches = _read_json_batches(table, split, split.text_file)
    elif split.text_file:
        batches = _read_csv_batches(table, split, split.text_file)
    else:
        batches = _read_parquet_batches(table, split)
    for row_count, arrays in batches:
        partitions = _repeat_values(parse_partition_values(split.file), row_count)
        partition_arrays = {
            column: partitions[name]
            for column in table.columns
            for name in partitions
            if column not in arrays and column.matches_name(name)
        }
        arrays |= partition_arrays
        if table.impressions:
            arrays = expand_impressions(table, arrays)
        rows = convert_columns(table, arrays, _get_parse_options(table, split), split.file)
        rows = _drop_empty_rows(rows, [column.name for column in partition_arrays])
        for column in table.columns:
            if column.required and rows[column.name].null_count:
                hint = "\nTo read it as 0, use {column: NAME, equals: 1}." if column.kind == "flag" else ""
                raise UniRankError(f"{split.file}: column '{column.display_name}' has a missing value.{hint}")
        yield rows


def convert_columns(
    table: RawTable, arrays: Mapping[Column, pa.Array], options: ParseOptions, origin: object
) -> pa.Table:
    """Return the columns of `table`, converted from `arrays` with `options`. A column absent from `arrays` is null.

    Raises:
        UniRankError: A value is invalid. The message names `origin` and the column.
        DateOrderRequiredError: The dates need a date order in `options`.
    """
    nulls, converted = pa.nulls(len(next(iter(arrays.values()))), pa.string()), {}
    for column in table.columns:
        with wrap_conversion_errors(origin, column):
            converted[column.name] = convert_column(arrays.get(column, nulls), column, options)
    return pa.table(converted)


def read_untyped_file(table: RawTable, file: Location) -> tuple[pa.Table, ParseOptions]:
    """Read all of `file` into memory, without type conversion.

    Returns:
        All its columns followed by the partition columns that `table` needs, and the options to convert them with.

    Raises:
        UniRankError: The file is unreadable or malformed, or lacks a column of `table`.
    """
    splits = plan_file_splits(dataclasses.replace(table, files=(file,)))
    if splits and (text_file := splits[0].text_file):
        rows = text_file.read_all_columns() if isinstance(text_file, JsonLinesFile) else _read_as_strings(text_file)
        options = _get_parse_options(table, splits[0])
    else:
        with _open_parquet(file) as parquet:
            rows, options = pa.table(_explode_rows(parquet.read(), table.nested)), table.parse_options
    rows = _drop_empty_rows(rows)
    partition_values = select_partition_values(file, table.columns, rows.column_names)
    for name, values in _repeat_values(partition_values, len(rows)).items():
        rows = rows.append_column(name, values)
    return rows, options


def read_sequentially(table: RawTable) -> Iterator[pa.Table]:
    """Yield all rows of `table` as `read_file_split` does, but read each text file as a single split."""
    for split in plan_file_splits(table):
        if not split.text_file:
            yield from read_file_split(table, split)
        elif split.start == split.text_file.data_offset:
            yield from read_file_split(table, dataclasses.replace(split, stop=None))


def _read_as_strings(csv_file: CsvFile, max_batches: int | None = None) -> pa.Table:
    """Read all columns as strings. A column with invalid UTF-8 stays binary, and fails only if it is used."""
    column_types = dict.fromkeys(range(len(csv_file.column_names)), pa.binary())
    empty_table = pa.schema([(str(index), data_type) for index, data_type in column_types.items()]).empty_table()
    batches = itertools.islice(csv_file.read_range(column_types, csv_file.data_offset, None), max_batches)
    columns = pa.concat_tables([empty_table, *batches]).columns
    for index, values in enumerate(columns):
        with suppress(pa.ArrowInvalid):
            columns[index] = values.cast(pa.string())
    return pa.table(columns, csv_file.column_names)


def _get_parse_options(table: RawTable, split: FileSplit) -> ParseOptions:
    semicolon_delimited = isinstance(split.text_file, CsvFile) and split.text_file.layout.separator == ";"
    return dataclasses.replace(table.parse_options, semicolon_delimited=semicolon_delimited)


def _find_stored_columns(table: RawTable, file: Location, stored_names: list[str]) -> dict[Column, int]:
    """Return the index of each column in `stored_names`. Partition columns are validated but omitted."""
    indices = table.find_column_indices(file, [*stored_names, *parse_partition_values(file, stored_names)])
    return {column: index for column, index in indices.items() if index < len(stored_names)}


def _repeat_values(values: Mapping[str, str | None], row_count: int) -> dict[str, pa.Array]:
    return {name: pa.repeat(pa.scalar(value, pa.string()), row_count) for name, value in values.items()}


def _drop_empty_rows(rows: pa.Table, ignored_columns: Sequence[str] = ()) -> pa.Table:
    columns = rows.drop_columns(ignored_columns).columns
    if not columns or not all(values.null_count for values in columns):
        return rows
    return rows.filter(functools.reduce(pc.or_, map(pc.is_valid, columns)))


def _read_csv_batches(table: RawTable, split: FileSplit, csv_file: CsvFile) -> Iterator[_UntypedBatch]:
    indices = _find_stored_columns(table, split.file, csv_file.column_names)
    column_types = dict.fromkeys(indices.values(), pa.int64())
    column_types |= {
        index: pa.string() for column, index in indices.items() if column.kind not in _LIKELY_INTEGER_KINDS
    }
    for rows in csv_file.read_range(column_types, split.start, split.stop):
        yield len(rows), {column: rows[str(index)].combine_chunks() for column, index in indices.items()}
        # After a fallback to strings, later batches skip the integer attempt.
        column_types.update({index: rows[str(index)].type for index in column_types})


def _read_json_batches(table: RawTable, split: FileSplit, json_file: JsonLinesFile) -> Iterator[_UntypedBatch]:
    indices = _find_stored_columns(table, split.file, json_file.column_names)
    names = {column: json_file.column_names[index] for column, index in indices.items()}
    for rows in json_file.read_range(list(dict.fromkeys(names.values())), split.start, split.stop):
        yield len(rows), {column: rows[name].combine_chunks() for column, name in names.items()}


def _read_parquet_batches(table: RawTable, split: FileSplit) -> Iterator[_UntypedBatch]:
    with _open_parquet(split.file) as parquet:
        schema = parquet.schema_arrow
        names = _explode_schema(schema, table.nested).names
        stored_names = {
            column: names[index] for column, index in _find_stored_columns(table, split.file, names).items()
        }
        nested_name = _find_nested_column(schema, table.nested)
        for batch in parquet.iter_batches(
            _NESTED_BATCH_ROWS if nested_name or table.impressions else _BATCH_ROWS,
            range(split.start, split.stop or 0),
            [name for name in schema.names if name == nested_name or name in stored_names.values()],
            use_threads=False,
        ):
            arrays = _explode_rows(pa.table(batch), table.nested)
            row_count = len(next(iter(arrays.values()), batch))
            yield row_count, {column: arrays[name] for column, name in stored_names.items()}


def _explode_rows(rows: pa.Table, nested: str | None) -> dict[str, pa.Array]:
    """Return the columns of `rows`, with one row per struct of the list column `nested` if it exists."""
    arrays = {name: values.combine_chunks() for name, values in zip(rows.column_names, rows.columns, strict=True)}
    if nested_name := _find_nested_column(rows.schema, nested):
        lists = arrays.pop(nested_name)
        structs, parent_indices = pc.list_flatten(lists), pc.list_parent_indices(lists)
        arrays = {name: values.take(parent_indices) for name, values in arrays.items()}
        arrays |= dict(zip(structs.type.names, structs.flatten(), strict=True))
    return arrays


def _explode_schema(schema: pa.Schema, nested: str | None) -> pa.Schema:
    """Return `schema` with the list column `nested` replaced by the fields of its structs."""
    nested_name = _find_nested_column(schema, nested)
    return pa.schema(
        [child for field in schema for child in (field.type.value_type if field.name == nested_name else [field])]
    )


def _find_nested_column(schema: pa.Schema, nested: str | None) -> str | None:
    struct_lists = [field for field in schema if pa.types.is_struct(getattr(field.type, "value_type", pa.null()))]
    return next((field.name for field in struct_lists if normalize_name(field.name) == nested), None)


@contextmanager
def _open_parquet(file: Location) -> Iterator[Any]:
    try:
        with file.open() as stream, pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False) as parquet:
            yield parquet
    except (OSError, pa.ArrowInvalid) as error:
        raise UniRankError(f"{file} is truncated or corrupt ({str(error).splitlines()[0][:200]}).") from error
