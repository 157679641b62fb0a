"""Atomic creation of directories, and content digests."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def create_directory_atomically(target: Path) -> Iterator[Path]:
    """Yield an empty directory that is renamed to `target` if the block succeeds. The caller excludes other writers."""
    temp_directory = target.with_name(f".{target.name}.partial")
    shutil.rmtree(temp_directory, ignore_errors=True)  # A killed writer may have left it.
    temp_directory.mkdir(parents=True)
    try:
        yield temp_directory
        temp_directory.rename(target)
    finally:
        shutil.rmtree(temp_directory, ignore_errors=True)


def compute_digest(value: object) -> str:
    """Return a stable hash of the JSON-like `value`, as 16 hexadecimal digits."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def compute_files_digest(paths: Iterable[Path]) -> str:
    """Return a hash of the contents of the files at `paths`, in that order, as 16 hexadecimal digits."""
    file_digests = []
    for path in paths:
        with path.open("rb") as file:
            file_digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return compute_digest(file_digests)
