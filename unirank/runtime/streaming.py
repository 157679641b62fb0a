"""Streaming whole blocks to a worker through Ray Data."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from unirank.data.blocks import Block, Dataset, get_arrow_column, read_block
from unirank.data.sampling import BUFFER_BLOCKS
from unirank.data.schema import Schema
from unirank.errors import UniRankError
from unirank.runtime import _ray_compat
from unirank.storage import Location

CACHED_EVENTS = 30_000_000  # An epoch reads each block five times, so a dataset up to this size is cached in memory.
_READ_TASK_CPUS = 0.01  # With 0, Ray would start a process for every block.
_READ_CONCURRENCY = 2


class BlockStream:
    """A `BlockReader` of `dataset`, one per worker: Ray Data's automatic split cannot assign blocks to workers."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._uses_cache = sum(block.events for block in dataset.manifest.blocks) <= CACHED_EVENTS
        self._cache: dict[int, Block] = {}

    def __call__(self, indices: Sequence[int]) -> Iterator[Block]:
        """Return the blocks at `indices`, in order. A missing or corrupt block raises `UniRankError`."""
        uncached_indices = [index for index in indices if index not in self._cache]
        blocks = self._stream_blocks(uncached_indices)
        if not self._uses_cache:
            return blocks
        self._cache.update(zip(uncached_indices, blocks, strict=True))
        return (self._cache[index] for index in indices)

    def _stream_blocks(self, indices: Sequence[int]) -> Iterator[Block]:
        if not indices:
            return
        rows = ray.data.read_datasource(
            _BlockDatasource(self.dataset.directory, self.dataset.manifest.schema, indices),
            override_num_blocks=len(indices),
            num_cpus=_READ_TASK_CPUS,
            # Starting a second reader takes as long as reading a dataset that fits in the cache.
            concurrency=1 if self._uses_cache else _READ_CONCURRENCY,
        )
        rows.context.execution_options.preserve_order = True
        rows.context.enable_progress_bars = False
        for row in rows.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=BUFFER_BLOCKS // 2):
            if "error" in row.column_names:
                raise UniRankError(row["error"][0].as_py())
            yield Block(*(pa.Table.from_struct_array(row[name].chunk(0).flatten()) for name in ("users", "events")))


def start_data_actors() -> None:
    """Start Ray Data's shared actors on the driver's node. Call it on the driver, before the first job."""
    _ray_compat.start_data_actors()


class _BlockDatasource(ray.data.Datasource):
    """One read task per block. `read_parquet` would merge and split the files."""

    def __init__(self, directory: Location, schema: Schema, indices: Sequence[int]) -> None:
        super().__init__()
        self._read_functions = [partial(_read_block_as_row, directory, index, schema) for index in indices]

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ray.data.ReadTask]:
        metadata = BlockMetadata(num_rows=1, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(read_function, metadata) for read_function in self._read_functions]


def _read_block_as_row(directory: Location, index: int, schema: Schema) -> list[pa.Table]:
    """Wrap block `index` in a single row without copying it, so that Ray Data cannot split it."""
    try:
        block = read_block(directory, index, schema)
    except UniRankError as error:  # If raised here, it would reach the user inside Ray's traceback.
        return [pa.table({"error": [str(error)]})]
    row = {}
    for table_name, table in (("users", block.users), ("events", block.events)):
        columns = [get_arrow_column(table, name) for name in table.column_names]
        row[table_name] = pa.LargeListArray.from_arrays(
            [0, len(table)], pa.StructArray.from_arrays(columns, fields=list(table.schema))
        )
    return [pa.table(row)]
