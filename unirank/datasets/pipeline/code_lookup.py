"""Per-block subsets of the codebook's large tables. If every block scanned those tables, the cost would be quadratic.

A table is sorted by the hash of its key, memory-mapped, and binary-searched for the hashes of each block's keys. A hash
collision only adds unused rows to a subset, because the block then matches on the keys themselves.
"""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from unirank.data.blocks import IntArray
from unirank.datasets import sql
from unirank.datasets.pipeline import scratch
from unirank.datasets.pipeline.assembly import BuildContext
from unirank.datasets.pipeline.codebook import Codebook, FeatureEncoder, get_entity_file_name, get_vocabulary_file_name
from unirank.storage import Location

# Break-even points: up to either limit, a scan per block costs no more than sorting and searching the table.
MAX_SCAN_BLOCKS = 8
MAX_SCAN_ROW_RATIO = 2  # the table's rows over a block's rows
BATCH_ROWS = 2**20


@dataclass(frozen=True)
class LookupTable:
    """A file of the codebook that maps keys to codes.

    Attributes:
        file_name: Its name in the codebook directory.
        key_column: The column of the samples that holds the keys to look up.
        count_table_name: The intermediate table that counts these keys.
        counts_all_keys: Whether that table has all of a block's keys, and not only those of the training split.
    """

    file_name: str
    key_column: str
    count_table_name: str
    counts_all_keys: bool = False


def find_large_tables(
    context: BuildContext, codebook: Codebook, codebook_directory: Location, event_count: int
) -> list[LookupTable]:
    """Return the tables of `codebook` for which subsets are cheaper than scans, in a log of `event_count` rows."""

    def is_large(table: LookupTable) -> bool:
        with (codebook_directory / table.file_name).open() as stream:
            return bool(pq.read_metadata(stream).num_rows > MAX_SCAN_ROW_RATIO * event_count / context.block_count)

    if context.block_count <= MAX_SCAN_BLOCKS:
        return []
    return list(filter(is_large, _list_lookup_tables(context, codebook)))


def write_block_subsets(context: BuildContext, table: LookupTable, codebook_directory: Location, threads: int) -> None:
    """Write a scratch file per block with the rows of `table`, from `codebook_directory`, that the block needs."""
    with tempfile.TemporaryDirectory(dir=context.scratch_directory.local_path) as temp_directory:
        with (
            (codebook_directory / table.file_name).open_local_copy() as path,
            sql.connect(threads, context.scratch_directory) as connection,
        ):
            sorted_table = _sort_by_key_hash(connection, path, Path(temp_directory) / "sorted.arrow")
        key_type = sorted_table.schema[0].type
        with sql.connect(threads) as connection:
            for block_index in range(context.block_count):
                # Hashes depend on the key type and the DuckDB version, so this task computes those of both sides.
                keys = pa.table({"key": pa.chunked_array(_read_keys(context, table, block_index, key_type), key_type)})
                hash_table = sql.run_query(connection, "SELECT hash(key) AS hash FROM keys", keys=keys)
                hashes = np.sort(hash_table["hash"].to_numpy())
                hashes = np.delete(hashes, np.flatnonzero(hashes[1:] == hashes[:-1]))
                subset = pa.concat_tables([_select_by_hash(batch, hashes) for batch in sorted_table.to_batches()])
                scratch.write_table(_get_subset_file(context, table, block_index), subset)


@contextmanager
def open_block_encoder(
    context: BuildContext,
    codebook: Codebook,
    codebook_directory: Location,
    block_index: int,
    large_tables: Collection[LookupTable],
    threads: int,
) -> Iterator[FeatureEncoder]:
    """Yield an encoder for block `block_index`.

    It uses the block's subsets of `large_tables`, and downloads only the other tables of a remote `codebook_directory`.
    """
    subsets = {
        table.file_name: scratch.read_table(_get_subset_file(context, table, block_index)) for table in large_tables
    }
    with (
        tempfile.TemporaryDirectory() as download_directory,
        sql.connect(threads, context.scratch_directory) as connection,
    ):
        for table in _list_lookup_tables(context, codebook):
            if not codebook_directory.local_path and table not in large_tables:
                (codebook_directory / table.file_name).copy_to(Location(download_directory) / table.file_name)
        local_directory = codebook_directory.local_path or Path(download_directory)
        yield FeatureEncoder(connection, local_directory, context.rules, codebook.edges, subsets)


def _list_lookup_tables(context: BuildContext, codebook: Codebook) -> list[LookupTable]:
    log = codebook.log
    vocabulary_tables = [
        LookupTable(get_vocabulary_file_name(feature), feature.column, context.get_count_table_name(feature))
        for feature in log.event_features
        if feature.name not in codebook.edges and feature not in log.frozen_features
    ]
    return [
        LookupTable(get_entity_file_name("users"), "user", "users", counts_all_keys=True),
        LookupTable(get_entity_file_name("items"), "item", "items", counts_all_keys=True),
        *vocabulary_tables,
    ]


def _get_subset_file(context: BuildContext, table: LookupTable, block_index: int) -> Location:
    return context.get_file(f"subset-{table.count_table_name}", block_index)


def _sort_by_key_hash(connection: sql.Connection, input_path: Path, output_path: Path) -> pa.Table:
    """Add `hash`, the hash of the first column, to a Parquet file's table. Return it sorted and memory-mapped."""
    statement = f"SELECT *, hash(#1) AS hash FROM {sql.build_parquet_scan(input_path)} ORDER BY hash"
    batches: pa.RecordBatchReader = connection.sql(statement).to_arrow_reader(BATCH_ROWS)
    with pa.ipc.new_file(str(output_path), batches.schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return scratch.read_table(Location.from_path(output_path))


def _read_keys(
    context: BuildContext, table: LookupTable, block_index: int, key_type: pa.DataType
) -> Iterator[pa.Array]:
    """Yield the keys that a block's samples and negatives look up in `table`."""
    key_columns = {table.count_table_name: "key"} if table.counts_all_keys else {"samples": table.key_column}
    if context.log.negatives:
        key_columns["negatives"] = table.key_column
    for table_name, column_name in key_columns.items():
        rows = scratch.read_table(context.get_file(table_name, block_index))
        for keys in rows[column_name].chunks if column_name in rows.column_names else ():
            yield (pc.list_flatten(keys) if pa.types.is_nested(keys.type) else keys).cast(key_type)


def _select_by_hash(batch: pa.RecordBatch, hashes: IntArray) -> pa.Table:
    """Return the rows of `batch` whose `hash` is in `hashes`. Both must be sorted, and `hashes` must be distinct."""
    row_hashes = batch["hash"].to_numpy()
    hashes = hashes[hashes.searchsorted(row_hashes[0]) : hashes.searchsorted(row_hashes[-1], "right")]
    matched_indices, row_indices = [], row_hashes.searchsorted(hashes)
    while len(row_indices):  # one more iteration for each colliding key
        is_match = row_hashes[row_indices] == hashes
        row_indices = row_indices[is_match]
        matched_indices.append(row_indices)
        has_next_row = row_indices + 1 < len(row_hashes)
        hashes, row_indices = hashes[is_match][has_next_row], row_indices[has_next_row] + 1
    return pa.table(batch.drop_columns("hash").take(np.concatenate([row_indices, *matched_indices])))
