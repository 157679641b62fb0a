"""The block format: each event is stored once, and each user in one pair of Parquet files. See docs/data.md."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq

from unirank.data.checksums import (
    build_corruption_error,
    compute_checksum,
    compute_file_checksum,
    fits_size_limit,
    read_buffer,
    read_checksums,
    verify_by_decoding,
    verify_files,
    wrap_decoding_errors,
    wrap_read_errors,
    write_checksums,
)
from unirank.data.schema import SPLITS, Field, Schema, Split
from unirank.serialization import check_format_version, to_stored
from unirank.storage import Location, PathOrUri

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
NEVER = np.iinfo(np.int64).max  # the time of an outcome that did not happen
NEW_USER, NEW_ITEM = 1, 2  # the bits of the `novelty` column: no training sample has this user, or this item
_VERIFICATION_THREADS = 4
_CODEBOOK_DIRECTORY = "codebook"
# Datasets of the first release have no checksum files. The codebook has its own, because models hold a copy of it.
_CHECKSUM_DIRECTORY = "checksums"
_MANIFEST_CHECKSUM_FILE = "checksums/manifest.adler32"
_CODEBOOK_CHECKSUM_FILE = "files.adler32"

IntArray = npt.NDArray[np.integer[Any]]
FloatArray = npt.NDArray[np.floating[Any]]


@dataclass(frozen=True)
class BlockCounts:
    """The manifest's entry for one block."""

    users: int
    events: int
    samples: dict[Split, int]
    positives: dict[Split, list[int]]  # per task
    counted: dict[Split, list[int]] = field(default_factory=dict)  # rows per task; empty if no task is partial


@dataclass(frozen=True)
class Block:
    """A shard of users, each with their events in time order and then any sampled negatives.

    A sample is identified by its position, which is a row index of `events`.
    """

    users: pa.Table
    events: pa.Table

    @classmethod
    def build(
        cls,
        schema: Schema,
        *,
        codes: Mapping[str, IntArray],
        user_hash: IntArray,
        user_events: IntArray,
        time: IntArray,
        labels: IntArray,
        split: IntArray,
        novelty: IntArray | None = None,
        outcome_times: Mapping[str, IntArray] | None = None,
        counted: IntArray | None = None,
        weights: FloatArray | None = None,
        production_scores: Mapping[str, FloatArray] | None = None,
        history_end: IntArray | None = None,
        user_keys: pa.Array | None = None,
    ) -> "Block":
        """Return a block assembled from arrays that are sorted by user and time.

        Args:
            schema: The fields and tasks. It determines which of the optional arrays are required.
            codes: By field name, a row per user for profile fields and a row per event for the others.
            user_hash: Each user's hash.
            user_events: Each user's number of events.
            time: Each event's time, or its row number in a log without times.
            labels: Each event's label mask, with a bit per task.
            split: Each event's index into `SPLITS`.
            novelty: Each event's `NEW_USER` and `NEW_ITEM` bits; 0 by default.
            outcome_times: By name of each delayed task, each event's outcome time or `NEVER`.
            counted: Each event's mask of the tasks that are defined on it, if any task is partial.
            weights: Each event's loss weight, if the schema is weighted.
            production_scores: By task name, the production model's score for each event, or NaN.
            history_end: The exclusive end position of each event's history. By default a history contains the
                user's events with an earlier time.
            user_keys: Each user's raw id.
        """
        if history_end is None:
            history_end = find_timestamp_starts(time, user_events)
        users: dict[str, Any] = {"hash": user_hash.astype(np.int64), "events": user_events.astype(np.int32)}
        if user_keys is not None:
            users["key"] = user_keys
        events: dict[str, Any] = {
            "time": time.astype(np.int64),
            "history_end": history_end.astype(np.int32),
            "split": split.astype(np.int8),
            "novelty": np.zeros(len(time), np.int8) if novelty is None else novelty.astype(np.int8),
            "labels": _downcast_codes(labels, 2 ** len(schema.tasks)),
        }
        if any(task.partial for task in schema.tasks):
            events["counted"] = _downcast_codes(np.asarray(counted), 2 ** len(schema.tasks))
        if schema.weighted:
            events["weight"] = np.asarray(weights, np.float32)
        for task in schema.tasks:
            if task.delayed:
                events[f"outcome:{task.name}"] = (outcome_times or {})[task.name].astype(np.int64)
            if task.production:
                events[f"production:{task.name}"] = (production_scores or {})[task.name].astype(np.float32)
        return cls(
            _build_table(users, schema.profile_fields, codes),
            _build_table(events, schema.per_event_request_fields + schema.item, codes),
        )

    def get_positions(self, split: Split) -> IntArray:
        """Return the ascending positions of the samples in `split`."""
        return np.flatnonzero(get_column(self.events, "split") == SPLITS.index(split))

    def compute_counts(self, schema: Schema) -> BlockCounts:
        """Return the numbers of users and events, and per split those of samples and of positives of each task."""
        positions = {split: self.get_positions(split) for split in SPLITS}

        def count_task_bits(masks: IntArray) -> dict[Split, list[int]]:
            masks_by_split = {split: masks[rows] for split, rows in positions.items()}
            bits = [1 << bit for bit in range(len(schema.tasks))]
            return {
                split: [int(np.count_nonzero(split_masks & bit)) for bit in bits]
                for split, split_masks in masks_by_split.items()
            }

        labels, samples = get_column(self.events, "labels"), {split: len(rows) for split, rows in positions.items()}
        if "counted" not in self.events.column_names:
            return BlockCounts(len(self.users), len(self.events), samples, count_task_bits(labels))
        counted = get_column(self.events, "counted")
        return BlockCounts(
            len(self.users), len(self.events), samples, count_task_bits(labels & counted), count_task_bits(counted)
        )

    def write(self, directory: PathOrUri, index: int) -> None:
        """Write the two Parquet files of block number `index` and their checksums to `directory`, each atomically."""
        checksums = {}
        for table, file in zip((self.users, self.events), _get_block_files(directory, index), strict=True):
            with file.write_atomically() as temp_path:
                _write_parquet(table, temp_path)
                checksums[file.name] = compute_file_checksum(Location.from_path(temp_path))
        write_checksums(_get_block_checksum_file(directory, index), checksums)


BlockReader = Callable[[Sequence[int]], Iterator[Block]]
"""Yields the blocks with the given indices, unsplit and in the requested order."""


@dataclass(frozen=True)
class Manifest:
    """The metadata of a prepared dataset, which is available without reading a block."""

    name: str
    protocol: str
    fingerprint: str
    schema: Schema
    blocks: list[BlockCounts]
    simulated: bool = False
    facts: dict[str, Any] = field(default_factory=dict)  # statistics of preparation: files, split dates, dropped rows

    def samples(self, split: Split) -> int:
        """Return the number of samples in `split`."""
        return sum(block.samples[split] for block in self.blocks)

    def count_positives(self, split: Split) -> dict[str, int]:
        """Return, by task name, the number of positive samples in `split`."""
        totals = np.sum([block.positives[split] for block in self.blocks], axis=0)
        return dict(zip(self.schema.task_names, totals.tolist(), strict=True))

    def count_task_rows(self, split: Split) -> dict[str, int]:
        """Return, by task name, the number of samples in `split` on which the task is defined."""
        tasks = self.schema.task_names
        row_counts = [block.counted.get(split) or [block.samples[split]] * len(tasks) for block in self.blocks]
        return dict(zip(tasks, np.sum(row_counts, axis=0).tolist(), strict=True))

    def write(self, directory: PathOrUri) -> None:
        """Write the checksums of this manifest and of any codebook in `directory`, and then `MANIFEST_FILE`."""
        location = Location.from_path(directory)
        content = json.dumps({"format_version": FORMAT_VERSION, **to_stored(self)}, indent=1).encode()
        checksums = {MANIFEST_FILE: compute_checksum(content)}
        codebook_checksum_file = location / _CODEBOOK_DIRECTORY / _CODEBOOK_CHECKSUM_FILE
        if files := [file for file in codebook_checksum_file.parent.list_children() if _is_codebook_file(file)]:
            write_checksums(codebook_checksum_file, {file.name: compute_file_checksum(file) for file in files})
            checksums[f"{_CODEBOOK_DIRECTORY}/{_CODEBOOK_CHECKSUM_FILE}"] = compute_file_checksum(
                codebook_checksum_file
            )
        write_checksums(location / _MANIFEST_CHECKSUM_FILE, checksums)
        (location / MANIFEST_FILE).write_bytes(content)


@dataclass(frozen=True)
class Dataset:
    """A directory of prepared blocks, with its manifest."""

    directory: Location
    manifest: Manifest

    @classmethod
    def open(cls, path: PathOrUri) -> "Dataset":
        """Return the dataset in the directory `path`, after verifying its manifest and that every block exists.

        Raises:
            CorruptDatasetError: The manifest is corrupt, or a file is missing.
            UniRankError: The manifest has a newer format, or the storage fails.
        """
        directory = Location.from_path(path)
        manifest_file = directory / MANIFEST_FILE
        with wrap_read_errors(manifest_file):
            content = manifest_file.read_bytes()
            existing_files = set(directory.list_children())
            checksum_files = set((directory / _CHECKSUM_DIRECTORY).list_children())
        try:
            stored = json.loads(content)
            check_format_version(directory, stored.pop("format_version"), FORMAT_VERSION)
            verify_files(directory, directory / _MANIFEST_CHECKSUM_FILE)
            stored["schema"] = Schema.from_dict(stored["schema"])
            stored["blocks"] = [BlockCounts(**block) for block in stored["blocks"]]
            manifest = Manifest(**stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise build_corruption_error(manifest_file) from error
        indices = range(len(manifest.blocks))
        expected_files = {file for index in indices for file in _get_block_files(directory, index)}
        if checksum_files:
            expected_files |= {_get_block_checksum_file(directory, index) for index in indices}
            expected_files.add(directory / _MANIFEST_CHECKSUM_FILE)
        if missing_files := expected_files - existing_files - checksum_files:
            raise build_corruption_error(min(missing_files))
        return cls(directory, manifest)

    def verify(self, max_bytes: int | None = None) -> None:
        """Verify the files of the codebook and of the blocks. Files without checksums are verified by decoding them.

        Args:
            max_bytes: The codebook, and the blocks, are each skipped if they are larger. None sets no limit.

        Raises:
            CorruptDatasetError: A file is missing or corrupt.
            StorageError: The storage fails.
        """
        codebook_directory, indices = self.directory / _CODEBOOK_DIRECTORY, range(len(self.manifest.blocks))
        with wrap_read_errors(self.directory):
            codebook_files = codebook_directory.list_children()
            if fits_size_limit(codebook_files, max_bytes) and not verify_codebook(codebook_directory):
                for file in filter(_is_codebook_file, codebook_files):
                    verify_by_decoding(file)
            block_files = (file for index in indices for file in _get_block_files(self.directory, index))
            if fits_size_limit(block_files, max_bytes):
                with ThreadPoolExecutor(_VERIFICATION_THREADS) as pool:
                    list(pool.map(self._verify_block, indices))

    def _verify_block(self, index: int) -> None:
        checksum_file = _get_block_checksum_file(self.directory, index)
        if not verify_files(self.directory, checksum_file):
            for file in _get_block_files(self.directory, index):
                verify_by_decoding(file)

    def read(self, indices: Sequence[int]) -> Iterator[Block]:
        """Yield the blocks at `indices`. This is a `BlockReader` that calls `read_block` in this process."""
        return (read_block(self.directory, index, self.manifest.schema) for index in indices)


def read_block(directory: PathOrUri, index: int, schema: Schema, *, all_columns: bool = False) -> Block:
    """Return block number `index` of `directory`.

    Unless `all_columns` is set, it omits what training doesn't need: the raw ids, and the times if `schema` has no
    delayed task.

    Raises:
        CorruptDatasetError: One of the block's files is missing or corrupt.
        StorageError: The storage fails.
    """
    tables = []
    skipped_columns = set() if all_columns else {"key"} if schema.delayed_tasks else {"key", "time"}
    checksums = read_checksums(_get_block_checksum_file(directory, index))
    for path in _get_block_files(directory, index):
        content = read_buffer(path)
        if checksums is not None and compute_checksum(content) != checksums.get(path.name):
            raise build_corruption_error(path)
        with (
            wrap_decoding_errors(path),
            pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=checksums is None) as file,
        ):
            columns = [name for name in file.schema_arrow.names if name not in skipped_columns]
            tables.append(file.read(columns).combine_chunks())
    return Block(*tables)


def verify_codebook(directory: PathOrUri) -> bool:
    """Verify the files of the codebook in `directory`, and return whether it has checksums.

    Raises:
        CorruptDatasetError: A file is missing or corrupt.
        StorageError: The storage fails.
    """
    location = Location.from_path(directory)
    return verify_files(location, location / _CODEBOOK_CHECKSUM_FILE)


def get_arrow_column(table: pa.Table, name: str) -> pa.Array:
    """Return the column `name` of `table` as one array, which is a copy only if the column has several chunks."""
    return table[name].chunk(0) if table[name].num_chunks == 1 else table[name].combine_chunks()


def get_column(table: pa.Table, name: str) -> IntArray:
    """Return a flat NumPy view of the column `name` of `table`. A list field is flattened in row-major order."""
    values = get_arrow_column(table, name)
    return (values.flatten() if pa.types.is_fixed_size_list(values.type) else values).to_numpy()


def find_timestamp_starts(time: IntArray, user_events: IntArray) -> IntArray:
    """Return, for each event, the position of its user's first event with the same `time`.

    The events are sorted by user and time, and `user_events` holds each user's number of events.
    """
    is_start = np.ones(len(time), dtype=bool)
    is_start[1:] = time[1:] != time[:-1]
    is_start[np.cumsum(user_events) - user_events] = True
    return np.maximum.accumulate(np.arange(len(time), dtype=np.int32) * is_start)


def _write_parquet(table: pa.Table, path: Path) -> None:
    """Write `table` with encodings chosen for read speed over size, because an epoch reads each block five times."""
    columns, narrow_types = list(table.schema), (pa.int8(), pa.int16(), pa.int32())
    flat_names = [column.name for column in columns if not pa.types.is_nested(column.type)]
    encodings = {column.name: "BYTE_STREAM_SPLIT" for column in columns if column.type in narrow_types}
    encodings |= {name: "DELTA_BINARY_PACKED" for name in flat_names if name == "time"}
    leaf_names = [name if name in flat_names else f"{name}.list.element" for name in table.column_names]
    pq.write_table(
        table,
        path,
        compression={name: "lz4" if name.startswith("outcome:") else "zstd" for name in leaf_names},
        use_dictionary=False,
        column_encoding=encodings,
        write_page_checksum=True,
        write_statistics=False,
    )


def _get_block_files(directory: PathOrUri, index: int) -> tuple[Location, Location]:
    location = Location.from_path(directory)
    return location / f"users-{index:05}.parquet", location / f"events-{index:05}.parquet"


def _get_block_checksum_file(directory: PathOrUri, index: int) -> Location:
    return Location.from_path(directory) / _CHECKSUM_DIRECTORY / f"block-{index:05}.adler32"


def _is_codebook_file(file: Location) -> bool:
    return file.name.endswith((".json", ".parquet")) and not file.name.startswith(".")


def _downcast_codes(codes: IntArray, size: int) -> IntArray:
    return codes.astype(np.min_scalar_type(-size))  # signed, because torch can't index with an unsigned type


def _build_table(columns: Mapping[str, Any], fields: Sequence[Field], codes: Mapping[str, IntArray]) -> pa.Table:
    arrays = dict(columns)
    for feature in fields:
        flat_codes = _downcast_codes(codes[feature.name], feature.size).ravel()
        arrays[f"field:{feature.name}"] = (
            flat_codes if feature.slots == 1 else pa.FixedSizeListArray.from_arrays(flat_codes, feature.slots)
        )
    table = pa.table(arrays)
    # Parquet reads non-nullable columns faster.
    return table.cast(pa.schema([column.with_nullable(False) for column in table.schema]))
