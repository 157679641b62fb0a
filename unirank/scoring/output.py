"""Writing scored rows as CSV, TSV or Parquet."""

import json
import os
from collections.abc import Iterator, Mapping

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from unirank.data.blocks import MANIFEST_FILE
from unirank.errors import UniRankError
from unirank.scoring.overlap import is_covered_by
from unirank.storage import Location, wrap_storage_errors

_DELIMITER_BY_SUFFIX = {".csv": ",", ".csv.gz": ",", ".tsv": "\t", ".tsv.gz": "\t"}


def check_output_path(file: Location, inputs: Mapping[str, object]) -> None:
    """Check that the scores can be written to `file` without changing an input.

    Args:
        file: The output file.
        inputs: By option name, a file, a directory, a glob or a list of them. In-memory tables are ignored.

    Raises:
        UniRankError: `file` has an unsupported suffix, is a directory, is covered by one of `inputs` whether or not it
            exists, or is among prepared blocks.
    """
    if not file.name.lower().endswith((".parquet", *_DELIMITER_BY_SUFFIX)):
        raise UniRankError(f"--out must end in .parquet, {', '.join(_DELIMITER_BY_SUFFIX)}; {file.name} does not.")
    with wrap_storage_errors(file):
        for option, sources in inputs.items():
            for source in _iterate_paths(sources):
                if is_covered_by(file, source):
                    effect = "overwrite" if file.exists() else "become part of"
                    raise UniRankError(
                        f"--out {file} would {effect} the input {option} {source}.\nChoose a path outside that input."
                    )
        if file.is_directory():
            raise UniRankError(f"--out {file} is a directory.\nChoose another name.")
        directory = file.parent.parent if file.parent.name == "codebook" else file.parent
        if all((directory / name).exists() for name in (MANIFEST_FILE, "users-00000.parquet")):
            raise UniRankError(f"--out {file} is inside the prepared dataset {directory}.\nChoose a path outside it.")


def write_rows(rows: pa.Table, file: Location) -> None:
    """Write `rows` to `file` atomically, in the format of its suffix, or raise `StorageError`."""
    file_name = file.name.lower()
    with wrap_storage_errors(file), file.write_atomically() as temp_path:
        if file_name.endswith(".parquet"):
            pq.write_table(rows, temp_path)
            return
        [delimiter] = [delimiter for suffix, delimiter in _DELIMITER_BY_SUFFIX.items() if file_name.endswith(suffix)]
        flat_rows = pa.table([_encode_nested_as_json(column) for column in rows.columns], rows.column_names)
        with pa.output_stream(str(temp_path), compression="gzip" if file_name.endswith(".gz") else None) as stream:
            pyarrow.csv.write_csv(flat_rows, stream, pyarrow.csv.WriteOptions(delimiter=delimiter))


def _iterate_paths(source: object) -> Iterator[str]:
    if isinstance(source, list | tuple):
        for item in source:
            yield from _iterate_paths(item)
    elif isinstance(source, str | Location):
        yield str(source)
    elif isinstance(source, os.PathLike):
        yield os.fsdecode(source)


def _encode_nested_as_json(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not pa.types.is_nested(column.type):
        return column
    texts = [None if value is None else json.dumps(value, default=str) for value in column.to_pylist()]
    return pa.array(texts, pa.string())
