"""Dataset fingerprints: hashes of the raw files' contents and of how they are read, independent of their location."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import xxhash

from unirank.data.blocks import FORMAT_VERSION
from unirank.datasets.readers.discovery import select_partition_values
from unirank.datasets.readers.table_spec import RawTable
from unirank.datasets.spec import LogSpec, PreparationRules
from unirank.errors import UniRankError
from unirank.files import compute_digest
from unirank.serialization import to_stored
from unirank.storage import Location

RULES_VERSION = 2  # increment when the same files and `LogSpec` would give different samples
_LABEL_WINDOW_VERSION = 2  # likewise, but only for delayed labels under the strict protocol


def compute_fingerprint(log: LogSpec, rules: PreparationRules, cache_directory: Path) -> str:
    """Return the fingerprint of `log` prepared under `rules`. Its files are hashed as by `hash_files`."""
    file_digests = {role: _hash_table_files(table, cache_directory) for role, table in log.tables.items()}
    window_version = [_LABEL_WINDOW_VERSION] if rules.strict and log.delayed_label_mask else []
    return hash_with_versions(file_digests, to_stored(log.strip_files()), to_stored(rules), *window_version)


def hash_with_versions(*parts: object) -> str:
    """Return a digest of the JSON-like `parts`, the block format version and `RULES_VERSION`."""
    return compute_digest([FORMAT_VERSION, RULES_VERSION, *parts])


def hash_files(files: Sequence[Location], cache_directory: Path) -> list[str]:
    """Return the content digest of each of `files`.

    Hashing tens of gigabytes is slow, so a digest is cached in `cache_directory` until its file changes.

    Raises:
        UniRankError: If a file cannot be read.
    """
    with ThreadPoolExecutor() as pool:
        return list(pool.map(partial(_hash_file, cache_directory), files))


def _hash_table_files(table: RawTable, cache_directory: Path) -> list[str]:
    """Return a digest per file, which also covers the partition values that are read from its path."""
    return [
        compute_digest([digest, values]) if (values := select_partition_values(file, table.columns)) else digest
        for file, digest in zip(table.files, hash_files(table.files, cache_directory), strict=True)
    ]


def _hash_file(cache_directory: Path, file: Location) -> str:
    try:
        file_info = file.get_file_info()
        ctime_ns = file.local_path.stat().st_ctime_ns if file.local_path else None
        cache_entry = cache_directory / compute_digest([file.text, file_info.size, file_info.mtime_ns, ctime_ns])
        if cache_entry.exists() and (cached_digest := cache_entry.read_text()):
            return cached_digest
        hasher, buffer = xxhash.xxh3_128(), memoryview(bytearray(2**20))
        with file.open() as stream:
            while byte_count := stream.readinto(buffer):
                hasher.update(buffer[:byte_count])
    except OSError as error:
        raise UniRankError(f"Cannot read {file}: {error}") from error
    cache_directory.mkdir(parents=True, exist_ok=True)
    cache_entry.write_text(hasher.hexdigest())
    return hasher.hexdigest()
