"""Files of tensors and primitive values. Writes are atomic, and reading a file never executes code from it."""

import pickle
import zipfile
from typing import Any

import torch

from unirank.errors import UniRankError
from unirank.serialization import check_format_version
from unirank.storage import Location, wrap_storage_errors
from unirank.training.hardware import CPU

_PARSE_ERRORS = (zipfile.BadZipFile, pickle.PickleError, RuntimeError, EOFError, LookupError, TypeError, ValueError)


class CorruptFileError(UniRankError):
    """A file is missing, or its content differs from what was written."""


def write_tensors(file: Location, format_version: int, content: dict[str, Any]) -> None:
    """Write `content` and `format_version` to `file` atomically. Raises `StorageError` if that fails."""
    with wrap_storage_errors(file), file.write_atomically() as temp_path, temp_path.open("wb") as stream:
        try:
            torch.save({"format_version": format_version, **content}, stream)
        except RuntimeError as error:  # closing an archive after a failed write raises this, which masks the OSError
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_tensors(file: Location, supported_version: int, corrupt_message: str) -> dict[str, Any]:
    """Return the content of `file`, with its tensors memory-mapped on the CPU.

    Raises:
        CorruptFileError: With `corrupt_message`, if `file` is missing, malformed or fails a checksum.
        StorageError: If the storage can't be read.
        UniRankError: If the file's format is newer than `supported_version`.
    """
    with wrap_storage_errors(file, "read"):
        try:
            with file.open_local_copy() as path:
                with zipfile.ZipFile(path) as archive:
                    if archive.testzip():  # torch writes checksums, but never verifies them
                        raise CorruptFileError(corrupt_message)
                content = torch.load(path, map_location=CPU, weights_only=True, mmap=True)
            version = int(content["format_version"])
        except (FileNotFoundError, *_PARSE_ERRORS) as error:
            raise CorruptFileError(corrupt_message) from error
    check_format_version(file, version, supported_version)
    return content
