"""Whole-file checksums. Parquet's own checksums cover page contents, but not page headers or the footer.

A checksum file is a JSON object that maps file names to checksums. It needs no checksum of its own: any change to it
makes it unreadable, or makes a comparison fail. The algorithm is Adler-32, which takes half as long as CRC-32 and
no longer than the verification of the pages that it replaces.
"""

import itertools
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from unirank.errors import UniRankError
from unirank.storage import Location, wrap_storage_errors

_CHUNK_BYTES = 2**23
_REMEDY = "Run `unirank prepare` with the dataset and options that created it, or restore it from a copy."


class CorruptDatasetError(UniRankError):
    """A file of a prepared dataset is missing, or differs from what was written."""


def build_corruption_error(file: Location) -> CorruptDatasetError:
    """Return the error for a missing or corrupt `file` of a dataset."""
    return CorruptDatasetError(f"{file} is missing or corrupt.\n{_REMEDY}")


@contextmanager
def wrap_read_errors(file: Location) -> Iterator[None]:
    """Raise `CorruptDatasetError` if the block finds `file` missing, and `StorageError` for any other `OSError`.

    An unreachable store or a denied permission is no evidence of corruption, and must not cause a rebuild.
    """
    with wrap_storage_errors(file, "read"):
        try:
            yield
        except FileNotFoundError as error:
            raise build_corruption_error(file) from error


@contextmanager
def wrap_decoding_errors(file: Location) -> Iterator[None]:
    """Raise `CorruptDatasetError` if the block fails to decode the content of `file`, which is already in memory."""
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise build_corruption_error(file) from error


def compute_checksum(content: bytes | pa.Buffer) -> str:
    """Return the Adler-32 of `content`, as 8 hexadecimal digits."""
    return f"{zlib.adler32(content):08x}"


def compute_file_checksum(file: Location) -> str:
    """Return `compute_checksum` of the content of `file`, in bounded memory. An I/O failure raises `OSError`."""
    checksum = zlib.adler32(b"")
    with file.open() as stream:
        while chunk := stream.read_buffer(_CHUNK_BYTES):
            checksum = zlib.adler32(chunk, checksum)
    return f"{checksum:08x}"


def write_checksums(checksum_file: Location, checksums: Mapping[str, str]) -> None:
    """Write `checksums`, which are keyed by file name, to `checksum_file` atomically."""
    checksum_file.write_bytes(json.dumps(checksums, indent=1).encode())


def read_checksums(checksum_file: Location) -> dict[str, str] | None:
    """Return the checksums in `checksum_file` by file name, or None if that file does not exist.

    Raises:
        CorruptDatasetError: The file is malformed.
        StorageError: The storage fails.
    """
    with wrap_storage_errors(checksum_file, "read"):
        try:
            checksums = json.loads(checksum_file.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise build_corruption_error(checksum_file) from error
    if not isinstance(checksums, dict) or not all(name.isprintable() for name in checksums):
        raise build_corruption_error(checksum_file)
    return checksums


def verify_files(directory: Location, checksum_file: Location) -> bool:
    """Verify each file of `directory` that `checksum_file` lists, and return whether `checksum_file` exists.

    Raises:
        CorruptDatasetError: A file is missing or has another checksum.
        StorageError: The storage fails.
    """
    checksums = read_checksums(checksum_file)
    for name, expected_checksum in (checksums or {}).items():
        with wrap_read_errors(directory / name):
            if compute_file_checksum(directory / name) != expected_checksum:
                raise build_corruption_error(directory / name)
    return checksums is not None


def verify_by_decoding(file: Location) -> None:
    """Verify a JSON or Parquet `file` that has no whole-file checksum.

    Raises:
        CorruptDatasetError: The file is missing or malformed, or fails its page checksums.
        StorageError: The storage fails.
    """
    content = read_buffer(file)
    with wrap_decoding_errors(file):
        if file.name.endswith(".json"):
            json.loads(content.to_pybytes())
        else:
            for _ in pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).iter_batches():
                pass


def read_buffer(file: Location) -> pa.Buffer:
    """Return the content of a dataset's `file`. Errors are those of `wrap_read_errors`."""
    with wrap_read_errors(file), file.open() as stream:
        return stream.read_buffer()


def fits_size_limit(files: Iterable[Location], max_bytes: int | None) -> bool:
    """Return whether the total size of `files` is at most `max_bytes`. None sets no limit."""
    total_sizes = itertools.accumulate(file.get_file_info().size or 0 for file in files)
    return max_bytes is None or all(total_size <= max_bytes for total_size in total_sizes)
