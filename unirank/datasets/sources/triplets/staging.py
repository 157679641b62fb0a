"""Conversion of one published triplet to chunks of validated sample records, sorted by their user's hash bucket.

Arrays that grow with the triplet are memory-mapped temporary files, which the operating system can page out.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from unirank.data.blocks import IntArray
from unirank.data.schema import SPLITS, Field, Schema
from unirank.datasets import sql
from unirank.datasets.pipeline import scratch
from unirank.datasets.pipeline.staging import Chunk, ChunkSlice, coalesce_tables, sort_by_bucket
from unirank.datasets.readers.table_spec import ParseOptions
from unirank.datasets.readers.text import InvalidValueError
from unirank.datasets.readers.timestamps import parse_timestamps
from unirank.datasets.sources.triplets.metadata import (
    TIMESTAMP_COLUMN,
    Triplet,
    TripletDataset,
    build_corruption_error,
    open_parquet,
)
from unirank.errors import UniRankError
from unirank.storage import Location

BATCH_VALUES = 2**18  # rows per read or, for a list column, list elements per read
_ITEM_SEQUENCE_COLUMN = "full_item_seq"
_ACTION_SEQUENCE_COLUMN = "full_action_seq"

RecordArray = npt.NDArray[np.void]


@dataclass(frozen=True)
class StagedTriplet:
    """The scratch files of one triplet."""

    chunks: list[Chunk]
    item_bitmap_file: Location  # one bit per item id, set if a sample has that item


def stage_triplet(
    source: TripletDataset, triplet: Triplet, user_fraction: float, scratch_directory: Location, threads: int
) -> StagedTriplet:
    """Write the samples of `triplet` whose users are within `user_fraction` to `scratch_directory`.

    Raises:
        UniRankError: If the triplet is corrupt or inconsistent with `source`, or the temporary directory is full.
    """
    schema, chunks = source.schema, []
    is_item_seen = np.zeros(schema.item[0].size, dtype=bool)
    with sql.connect(threads) as connection:
        for chunk_index, table in enumerate(coalesce_tables(map(_convert_to_table, _read_samples(source, triplet)))):
            samples = _convert_to_records(table, schema)
            users = pa.chunked_array([samples["request"][schema.user[0].name].ravel()])
            row_indices, bucket_starts = sort_by_bucket(connection, users, user_fraction)
            file = scratch_directory / f"{chunk_index}.arrow"
            scratch.write_table(file, _convert_to_table(samples.take(row_indices)), scratch.SLICE_BATCH_ROWS)
            chunks.append(Chunk(file, len(samples), bucket_starts))
            is_item_seen[samples["item"][schema.item[0].name][row_indices]] = True
    item_bitmap_file = scratch_directory / "items"
    item_bitmap_file.write_bytes(np.packbits(is_item_seen, bitorder="little").tobytes())
    return StagedTriplet(chunks, item_bitmap_file)


def read_records(slices: Sequence[ChunkSlice], schema: Schema) -> RecordArray:
    """Return the staged samples in `slices` as a structured array, with the dtype that `schema` determines."""
    tables = (scratch.read_slice(chunk_slice.file, chunk_slice.start, chunk_slice.stop) for chunk_slice in slices)
    return _convert_to_records(pa.concat_tables(tables), schema)


def _build_sample_dtype(schema: Schema) -> np.dtype[np.void]:
    scalars = [("time", np.int64), ("position", np.int32), ("sequence_length", np.int32), ("split", np.int8)]
    codes = [("request", _build_codes_dtype(schema.request_fields)), ("item", _build_codes_dtype(schema.item))]
    return np.dtype([*scalars, ("labels", np.uint16), *codes])


def _build_codes_dtype(fields: Sequence[Field]) -> np.dtype[np.void]:
    return np.dtype([(field.name, np.min_scalar_type(-field.size), (field.slots,)) for field in fields])


def _convert_to_table(records: RecordArray) -> pa.Table:
    buffers = [None, pa.py_buffer(records.view(np.uint8))]
    return pa.table({"record": pa.Array.from_buffers(pa.binary(records.itemsize), len(records), buffers)})


def _convert_to_records(table: pa.Table, schema: Schema) -> RecordArray:
    records, dtype = table["record"].combine_chunks(), _build_sample_dtype(schema)
    return np.frombuffer(records.buffers()[1] or b"", dtype, len(records), records.offset * dtype.itemsize)


def _read_samples(source: TripletDataset, triplet: Triplet) -> Iterator[RecordArray]:
    """Yield batches of the samples of `triplet`, each checked against its user's sequences."""
    schema, path = source.schema, triplet.data
    items = _read_items(triplet.item_info, schema.item)
    sequence_starts, sequence_lengths, events = _read_sequences(source, triplet.user_info, len(items))
    field_names = [field.name for field in schema.request_fields]
    for batch in _read_batches(path, ["user_index", "item_index", "seq_len", *field_names, *schema.task_names]):
        user_indices = batch.get_integers("user_index", len(sequence_starts))
        item_indices = batch.get_integers("item_index", len(items))
        samples = np.empty(len(user_indices), _build_sample_dtype(schema))
        samples["position"] = positions = batch.get_integers("seq_len", 2**31)
        samples["sequence_length"] = lengths = sequence_lengths[user_indices]
        if (positions >= lengths).any():
            raise build_corruption_error(path, "has a 'seq_len' past the end of its user's sequences")
        sample_events = events.take(sequence_starts[user_indices] + positions)
        labels = sum(batch.get_integers(task, 2).astype(np.int32) << bit for bit, task in enumerate(schema.task_names))
        if (sample_events["item"] != item_indices).any():
            raise build_corruption_error(path, f"has a sample whose item is not the one in '{_ITEM_SEQUENCE_COLUMN}'")
        if (sample_events["labels"] != labels).any():
            raise build_corruption_error(
                path, f"has a sample whose labels are not those in '{_ACTION_SEQUENCE_COLUMN}'"
            )
        samples["time"] = (
            _convert_timestamps(triplet.user_info, sample_events["time"]) if source.has_timestamps else positions
        )
        samples["split"], samples["labels"] = SPLITS.index(triplet.split), labels
        for field in schema.request_fields:
            samples["request"][field.name] = batch.get_codes(field)
        _view_as_bytes(samples["item"])[:] = _view_as_bytes(items).take(item_indices)
        yield samples


def _read_items(path: Location, fields: Sequence[Field]) -> RecordArray:
    """Return the codes of `fields` in the item table `path`, indexed by `item_index`."""
    with open_parquet(path) as file:
        item_count = file.metadata.num_rows
    items = _allocate_memory_map(item_count, _build_codes_dtype(fields))
    for batch in _read_batches(path, ["item_index", *(field.name for field in fields)]):
        item_indices = batch.get_integers("item_index", item_count)
        for field in fields:
            items[field.name][item_indices] = batch.get_codes(field)
    return items


def _read_sequences(source: TripletDataset, path: Location, item_count: int) -> tuple[IntArray, IntArray, RecordArray]:
    """Return the start and the length of each user's sequence in the user table `path`, and all sequences' events."""
    columns = [_ITEM_SEQUENCE_COLUMN, _ACTION_SEQUENCE_COLUMN, *([TIMESTAMP_COLUMN] if source.has_timestamps else [])]
    with open_parquet(path, columns) as file:
        metadata = file.metadata
        user_count = metadata.num_rows
        leaf_index = [leaf.path.partition(".")[0] for leaf in metadata.schema].index(_ITEM_SEQUENCE_COLUMN)
        row_groups = map(metadata.row_group, range(metadata.num_row_groups))
        event_count = sum(row_group.column(leaf_index).num_values for row_group in row_groups)
    label_masks = np.full(max(source.action_label_masks) + 1, -1, np.int32)
    label_masks[list(source.action_label_masks)] = list(source.action_label_masks.values())

    events = _allocate_memory_map(event_count, np.dtype([("time", np.int64), ("item", np.int32), ("labels", np.int32)]))
    starts, lengths, offset = np.zeros(user_count, np.int64), np.zeros(user_count, np.int32), 0
    batch_rows = BATCH_VALUES * user_count // max(event_count, 1) + 1
    for batch in _read_batches(path, ["user_index", *columns], batch_rows):
        user_indices = batch.get_integers("user_index", user_count)
        batch_lengths = batch.get_list_lengths(_ITEM_SEQUENCE_COLUMN)
        if any((batch.get_list_lengths(name) != batch_lengths).any() for name in columns[1:]):
            raise build_corruption_error(path, "has a user whose sequences differ in length")
        starts[user_indices], lengths[user_indices] = offset + batch_lengths.cumsum() - batch_lengths, batch_lengths
        batch_events = events[offset : offset + batch_lengths.sum()]
        batch_events["item"] = batch.get_integers(_ITEM_SEQUENCE_COLUMN, item_count, is_list=True)
        action_codes = batch.get_integers(_ACTION_SEQUENCE_COLUMN, len(label_masks), is_list=True)
        batch_events["labels"] = label_masks[action_codes]
        if source.has_timestamps:
            batch_events["time"] = batch.get_integers(TIMESTAMP_COLUMN, 2**63, is_list=True)
        offset += len(batch_events)
    return starts, lengths, events


@dataclass(frozen=True)
class _ValidatingBatch:
    """A record batch of the file `path`. Its accessors raise `UniRankError` for an invalid column."""

    path: Location
    rows: pa.RecordBatch

    def get_integers(self, name: str, limit: int, *, is_list: bool = False) -> IntArray:
        """Return the column `name`, flattened if `is_list`. Its values must be integers in [0, `limit`)."""
        try:
            column = pc.list_flatten(self.rows[name]) if is_list else self.rows[name]
            values = (column if pa.types.is_signed_integer(column.type) else column.cast(pa.int64())).to_numpy()
        except pa.ArrowException as error:
            raise build_corruption_error(
                self.path, f"has a value in '{name}' that is null or not an integer"
            ) from error
        if len(values) and not 0 <= values.min() <= values.max() < limit:
            raise build_corruption_error(self.path, f"has a value in '{name}' outside 0 to {limit - 1:,}")
        return values

    def get_list_lengths(self, name: str) -> IntArray:
        """Return the length of each list in the column `name`."""
        try:
            return pc.list_value_length(self.rows[name]).to_numpy()
        except pa.ArrowException as error:
            raise build_corruption_error(self.path, f"has a value in '{name}' that is not a list") from error

    def get_codes(self, field: Field) -> IntArray:
        """Return the codes of `field`, with shape (rows, slots)."""
        if field.slots > 1 and (self.get_list_lengths(field.name) != field.slots).any():
            raise build_corruption_error(self.path, f"has lists of several lengths in '{field.name}'")
        return self.get_integers(field.name, field.size, is_list=field.slots > 1).reshape(-1, field.slots)


def _read_batches(path: Location, columns: Sequence[str], batch_rows: int | None = None) -> Iterator[_ValidatingBatch]:
    with open_parquet(path, columns) as file:
        for batch in file.iter_batches(batch_rows or BATCH_VALUES, columns=columns, use_threads=False):
            yield _ValidatingBatch(path, batch)


def _convert_timestamps(path: Location, timestamps: IntArray) -> IntArray:
    """Return `timestamps` in microseconds. Their unit is inferred: it is not recorded, and MerRec's varies."""
    try:
        return parse_timestamps(pa.array(timestamps), ParseOptions()).fill_null(0).to_numpy()
    except InvalidValueError as error:
        raise build_corruption_error(path, f"has a value in '{TIMESTAMP_COLUMN}' that is not a Unix time") from error


def _view_as_bytes(records: RecordArray) -> RecordArray:
    """Return an unstructured view of `records`, which NumPy copies in bulk instead of field by field."""
    return records.view(f"V{records.itemsize}")


def _allocate_memory_map(row_count: int, dtype: np.dtype[Any]) -> RecordArray:
    byte_count = int(row_count) * dtype.itemsize
    if not byte_count:
        return np.empty(0, dtype)
    try:
        with tempfile.TemporaryFile(prefix="unirank-") as file:
            if hasattr(os, "posix_fallocate"):  # without it, a full disk would kill the process with SIGBUS
                os.posix_fallocate(file.fileno(), 0, byte_count)
            return np.asarray(np.memmap(file, dtype, "w+", shape=int(row_count)))
    except OSError as error:
        raise UniRankError(
            f"The import cannot allocate {byte_count / 1e9:.1f} GB in {tempfile.gettempdir()} ({error.strerror})."
            "\nFree some space, or set TMPDIR to another directory."
        ) from error
