"""Intermediate tables between pipeline stages, as Arrow IPC files that support partial reads.

Local files are memory-mapped. In an object store they are compressed, in record batches that are fetched individually.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from unirank.data.blocks import IntArray
from unirank.storage import Location

SLICE_BATCH_ROWS = 4096


def write_table(file: Location, table: pa.Table, batch_rows: int | None = None) -> Location:
    """Write `table` to `file` atomically, and return `file`. A remote file gets record batches of `batch_rows`."""
    options = pa.ipc.IpcWriteOptions(compression=None if file.local_path else "lz4", use_threads=False)
    with file.write_atomically() as path, pa.ipc.new_file(str(path), table.schema, options=options) as writer:
        writer.write_table(table.combine_chunks(), None if file.local_path else batch_rows)
    return file


def read_table(file: Location) -> pa.Table:
    """Return the whole table in `file`."""
    source = pa.memory_map(file.text) if file.local_path else pa.py_buffer(file.read_bytes())
    return pa.ipc.open_file(source).read_all()


def read_slice(file: Location, start: int, stop: int) -> pa.Table:
    """Return rows `start:stop` of `file`, which must have been written with `batch_rows=SLICE_BATCH_ROWS`."""
    if file.local_path:
        return read_table(file).slice(start, stop - start)
    with file.open() as stream:
        reader = pa.ipc.open_file(stream)
        batch_indices = range(start // SLICE_BATCH_ROWS, -(-stop // SLICE_BATCH_ROWS)) if stop > start else []
        table = pa.Table.from_batches(map(reader.get_batch, batch_indices), reader.schema)
    return table.slice(start % SLICE_BATCH_ROWS, stop - start) if batch_indices else table


def read_file_slices(files: Sequence[Location], starts: IntArray, stops: IntArray) -> pa.Table:
    """Return the concatenation of `read_slice` over `files`, which must share a schema, `starts` and `stops`."""
    file_indices = np.flatnonzero(stops > starts).tolist() or [0]  # an empty slice provides the schema
    return pa.concat_tables(read_slice(files[index], int(starts[index]), int(stops[index])) for index in file_indices)


def delete_files(files: Iterable[Location]) -> None:
    """Delete `files`. Call this between stages, because a task that is retried reads its inputs again."""
    for file in files:
        file.delete()


def stream_tables(files: Sequence[Location]) -> pa.RecordBatchReader:
    """Return a reader over the rows of `files`, which must share a schema. It loads one file at a time."""
    tables: Iterator[pa.Table] = map(read_table, files)
    first_table = next(tables)
    batches = (batch for table in itertools.chain([first_table], tables) for batch in table.to_batches(2**17))
    return pa.RecordBatchReader.from_batches(first_table.schema, batches)
