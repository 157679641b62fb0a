"""DuckDB connections with bounded memory, and SQL quoting."""

import glob
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from unirank.errors import UniRankError
from unirank.storage import Location

MEMORY_PER_THREAD_MB = 1200  # above this, DuckDB spills to disk

Connection = duckdb.DuckDBPyConnection


@contextmanager
def connect(
    threads: int = 1, scratch_directory: Location | None = None, *, allow_file_access: bool = False
) -> Iterator[Connection]:
    """Yield a connection to a new in-memory database.

    Args:
        threads: The thread count, which also scales the memory limit.
        scratch_directory: The directory to spill to, if it is local. Passing one enables file access.
        allow_file_access: Whether queries may access files even without `scratch_directory`.

    Raises:
        UniRankError: If a query runs out of memory or has an I/O error.
    """
    local_directory = scratch_directory.local_path if scratch_directory else None
    if local_directory:
        local_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=local_directory) as spill_directory:
        config: dict[str, str | bool | int | float | list[str]] = {
            "threads": threads,
            "memory_limit": f"{MEMORY_PER_THREAD_MB * threads}MB",
            "temp_directory": spill_directory,
            "autoinstall_known_extensions": False,
            "python_enable_replacements": False,
        }
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false")
            if not (scratch_directory or allow_file_access):
                connection.execute("SET enable_external_access = false")
            try:
                yield connection
            except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
                raise UniRankError(f"Preparation failed: {str(error).splitlines()[0]}") from error


def run_query(connection: Connection, statement: str, **tables: pa.Table) -> pa.Table:
    """Run `statement` with `tables` registered under their keywords. Return its result, or None if it has none."""
    for alias, table in tables.items():
        connection.register(alias, table)
    try:
        relation = connection.sql(statement)
        return None if relation is None else relation.to_arrow_table().combine_chunks()
    finally:
        for alias in tables:
            connection.unregister(alias)


def quote_identifier(identifier: str) -> str:
    """Return `identifier` as a quoted SQL identifier."""
    return '"' + identifier.replace('"', '""') + '"'


def quote_literal(value: object) -> str:
    """Return `str(value)` as a SQL string literal."""
    return "'" + str(value).replace("'", "''") + "'"


def build_parquet_scan(path: Path) -> str:
    """Return a table expression that reads the Parquet file `path`, escaped so that DuckDB does not glob it."""
    return f"read_parquet({quote_literal(glob.escape(str(path)))}, hive_partitioning = false)"
