"""Stage 1: read splits of the raw files into chunks of typed rows, with events sorted by their user's hash bucket."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unirank.data.blocks import IntArray
from unirank.datasets import sql
from unirank.datasets.pipeline import rows, scratch
from unirank.datasets.pipeline.key_totals import write_key_totals
from unirank.datasets.pipeline.label_windows import compute_time_stats
from unirank.datasets.pipeline.runner import TaskRunner
from unirank.datasets.pipeline.splits import MIN_DAYS_FOR_DAILY_SPLIT
from unirank.datasets.readers import reader
from unirank.datasets.readers.csv import SplitInsideQuotesError
from unirank.datasets.readers.date_order import infer_date_order
from unirank.datasets.readers.timestamps import DateOrderRequiredError
from unirank.datasets.spec import LogSpec, PreparationRules
from unirank.errors import UniRankError
from unirank.storage import Location

# A block is a range of hash buckets. The count is prime, so that blocks are independent of the metrics' user groups.
HASH_BUCKET_COUNT = 4093
_READ_ERRORS = (UniRankError, SplitInsideQuotesError, DateOrderRequiredError)


@dataclass(frozen=True)
class Chunk:
    """A scratch file of staged rows.

    Attributes:
        file: The scratch file.
        raw_row_count: The row count before any row was dropped.
        bucket_starts: The index of each hash bucket's first row, and then the row count. None for a side table.
        period_stats: For events, the result of `_compute_period_stats`.
        drop_counts: The number of dropped rows by reason.
        time_stats: For events and outcomes, the result of `compute_time_stats`.
    """

    file: Location
    raw_row_count: int
    bucket_starts: IntArray | None = None
    period_stats: pa.Table | None = None
    drop_counts: Counter[str] = field(default_factory=Counter)
    time_stats: pa.Table | None = None


@dataclass(frozen=True)
class ChunkSlice:
    """The rows `start:stop` of a chunk, which belong to one block."""

    file: Location
    start: int
    stop: int
    position_offset: int  # the position of the chunk's first raw row in the whole table


@dataclass(frozen=True)
class StagedLog:
    """The result of staging: the chunks of each table of a log."""

    log: LogSpec  # with the order of day and month resolved
    chunks: dict[str, list[Chunk]]  # by table role

    @property
    def raw_row_count(self) -> int:
        """The row count of the raw event table."""
        return sum(chunk.raw_row_count for chunk in self.chunks["events"])

    @property
    def time_stats(self) -> pa.Table | None:
        """The `time_stats` of all chunks, or None if no task needs a complete label window."""
        tables = [chunk.time_stats for chunks in self.chunks.values() for chunk in chunks if chunk.time_stats]
        return pa.concat_tables(tables) if tables else None

    def count_rows(self, role: str) -> int:
        """Return the number of staged rows of the table `role`, which is "events" or "outcomes"."""
        return sum(
            int(chunk.bucket_starts[-1]) for chunk in self.chunks.get(role, []) if chunk.bucket_starts is not None
        )

    def get_files(self, role: str) -> list[Location]:
        """Return the chunk files of the table `role`."""
        return [chunk.file for chunk in self.chunks.get(role, [])]

    def get_slices(self, role: str, block_index: int, block_count: int) -> list[ChunkSlice]:
        """Return the slices of the table `role` that belong to block `block_index` of `block_count`.

        Outcomes are positioned after all events, so an outcome at a sample's own time counts as later.
        """
        position_offset = self.raw_row_count if role == "outcomes" else 0
        return get_block_slices(self.chunks.get(role, []), block_index, block_count, position_offset)


def choose_block_count(event_count: float, events_per_block: float, multiple: int) -> int:
    """Return `event_count / events_per_block`, rounded up to a `multiple` so that workers get equal shards."""
    return min(max(math.ceil(event_count / events_per_block / multiple), 1) * multiple, HASH_BUCKET_COUNT)


def assign_blocks(user_hashes: IntArray, block_count: int) -> IntArray:
    """Return the block index, below `block_count`, of each of `user_hashes`."""
    bucket_ends = np.arange(1, block_count + 1) * HASH_BUCKET_COUNT // block_count
    return bucket_ends.searchsorted(user_hashes % HASH_BUCKET_COUNT, "right")


def sort_by_bucket(
    connection: sql.Connection, users: pa.ChunkedArray, user_fraction: float
) -> tuple[IntArray, IntArray]:
    """Select the rows of `users` that are within `user_fraction`, and sort them by hash bucket.

    A smaller fraction selects a subset of the users of a larger one.

    Returns:
        The selected row indices in bucket order, and each bucket's start among them, followed by their count.
    """
    hashes = rows.hash_users(connection, users)
    row_indices = np.flatnonzero(hashes < user_fraction * rows.HASH_RANGE)
    buckets = (hashes[row_indices] % HASH_BUCKET_COUNT).astype(np.uint16)
    bucket_starts = np.bincount(buckets + 1, minlength=HASH_BUCKET_COUNT + 1).cumsum().astype(np.int32)
    return row_indices[buckets.argsort(kind="stable")], bucket_starts


def get_block_slices(
    chunks: Sequence[Chunk], block_index: int, block_count: int, position_offset: int = 0
) -> list[ChunkSlice]:
    """Return the slices of `chunks` for block `block_index` of `block_count`, with positions from `position_offset`."""
    bucket_range = [index * HASH_BUCKET_COUNT // block_count for index in (block_index, block_index + 1)]
    slices: list[ChunkSlice] = []
    for chunk in chunks:
        assert chunk.bucket_starts is not None
        start, stop = (int(chunk.bucket_starts[bucket]) for bucket in bucket_range)
        if stop > start or not slices:  # the first slice provides the schema, even if it is empty
            slices.append(ChunkSlice(chunk.file, start, stop, position_offset))
        position_offset += chunk.raw_row_count
    return slices


def read_slices(slices: Sequence[ChunkSlice]) -> pa.Table:
    """Return the rows of `slices`, with `position` relative to the whole raw table."""
    tables = [
        _offset_positions(
            scratch.read_slice(chunk_slice.file, chunk_slice.start, chunk_slice.stop), chunk_slice.position_offset
        )
        for chunk_slice in slices
    ]
    return pa.concat_tables(tables)


def stage_log(log: LogSpec, rules: PreparationRules, scratch_directory: Location, run_tasks: TaskRunner) -> StagedLog:
    """Read all tables of `log` under `rules` into chunks in `scratch_directory`, with one task per file split.

    Raises:
        UniRankError: If a raw file cannot be read, or holds an invalid value.
    """
    file_splits = [(role, split) for role, table in log.tables.items() for split in reader.plan_file_splits(table)]
    results: dict[int, list[Chunk] | Exception] = {}
    while pending_indices := [index for index in range(len(file_splits)) if index not in results]:
        tasks = [
            partial(_stage_file_split, log, rules, index, *file_splits[index], scratch_directory)
            for index in pending_indices
        ]
        results |= zip(pending_indices, run_tasks("Reading raw files", tasks), strict=True)
        for index, (role, file_split) in enumerate(file_splits):
            result = results.get(index)
            if isinstance(result, SplitInsideQuotesError):  # retry with the rest of the file as one split
                file_splits[index] = role, dataclasses.replace(file_split, stop=None)
                for later_index in range(index, len(file_splits)):
                    if file_splits[later_index][1].text_file is file_split.text_file:
                        results[later_index] = []
                del results[index]
            elif isinstance(result, DateOrderRequiredError):
                log = log.replace_tables({role: infer_date_order(log.tables[role], run_tasks)})
                results = {key: value for key, value in results.items() if not isinstance(value, Exception)}
            elif isinstance(result, Exception):
                raise result
    chunks: dict[str, list[Chunk]] = {role: [] for role in log.tables}
    for index, (role, _) in enumerate(file_splits):
        chunks[role] += results[index]  # type: ignore[arg-type]
    return StagedLog(log, chunks)


def coalesce_tables(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Yield concatenations of consecutive `tables`, each about the size of a chunk."""
    pending_tables, row_count, byte_count = [], 0, 0
    for table in tables:
        pending_tables.append(table)
        row_count += len(table)
        byte_count += table.get_total_buffer_size()
        if row_count >= reader.FILE_SPLIT_ROWS or byte_count >= 2 * reader.FILE_SPLIT_BYTES:
            yield pa.concat_tables(pending_tables)
            pending_tables, row_count, byte_count = [], 0, 0
    if pending_tables:
        yield pa.concat_tables(pending_tables)


def _stage_file_split(
    log: LogSpec,
    rules: PreparationRules,
    split_index: int,
    role: str,
    file_split: reader.FileSplit,
    scratch_directory: Location,
    threads: int,
) -> list[Chunk] | Exception:
    """Return the split's chunks, or its read error, which is valid only if the previous split ended at a row's end."""
    chunks = []
    try:
        with sql.connect(threads) as connection:
            tables = coalesce_tables(reader.read_file_split(log.tables[role], file_split))
            for chunk_index, raw_rows in enumerate(tables):
                file = scratch_directory / f"{role}-{split_index}-{chunk_index}.arrow"
                side_position_offset = split_index << 40 | chunk_index << 24  # preserves the order of the raw rows
                chunks.append(_write_chunk(connection, log, rules, role, raw_rows, file, side_position_offset))
    except _READ_ERRORS as error:
        return error
    return chunks


def _write_chunk(
    connection: sql.Connection,
    log: LogSpec,
    rules: PreparationRules,
    role: str,
    raw_rows: pa.Table,
    file: Location,
    side_position_offset: int,
) -> Chunk:
    if role in ("users", "items"):
        table = _offset_positions(rows.select_side_rows(connection, log, role, raw_rows), side_position_offset)
        return Chunk(scratch.write_table(file, table), len(raw_rows))
    drop_counts: Counter[str] = Counter()
    if role == "events":
        table = rows.select_event_rows(connection, log, raw_rows, drop_counts)
        write_key_totals(connection, log, raw_rows, table, file)
        period_stats = _compute_period_stats(connection, log, table)  # over all users, regardless of `user_fraction`
    else:
        table, period_stats = rows.select_outcome_rows(connection, log, raw_rows), None
    time_stats = compute_time_stats(connection, log, table)
    table = table.drop_columns(["hour"] if "hour" in table.column_names else [])
    row_indices, bucket_starts = sort_by_bucket(connection, table["user"], rules.user_fraction)
    drop_counts["outside the user fraction"] = len(table) - len(row_indices)
    scratch.write_table(file, table.take(row_indices), scratch.SLICE_BATCH_ROWS)
    return Chunk(file, len(raw_rows), bucket_starts, period_stats, drop_counts, time_stats)


def _compute_period_stats(connection: sql.Connection, log: LogSpec, events: pa.Table) -> pa.Table:
    """Return one row per local day with samples, or per hour if there are fewer days than `MIN_DAYS_FOR_DAILY_SPLIT`.

    The columns are `hour` (the period's start), `sample_count`, the label masks `label_union` and `label_intersection`,
    and `all_positive` (whether every sample has a positive label that is not delayed).
    """
    hour = "hour" if log.time else "0"
    for period_start in (f"floor({hour} / 24)::INTEGER * 24", hour):
        statement = f"""
            SELECT {period_start} AS hour, count(*) AS sample_count,
                   bit_or(labels) AS label_union, bit_and(labels) AS label_intersection,
                   min(labels & ~{log.delayed_label_mask}::INTEGER) > 0 AS all_positive
            FROM events WHERE is_sample GROUP BY ALL"""
        if len(period_stats := sql.run_query(connection, statement, events=events)) >= MIN_DAYS_FOR_DAILY_SPLIT:
            break
    return period_stats


def _offset_positions(table: pa.Table, offset: int) -> pa.Table:
    positions = pc.add(table["position"], pa.scalar(offset, pa.int64()))
    return table.drop_columns("position").append_column("position", positions)
