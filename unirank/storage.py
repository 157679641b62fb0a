"""Files and directories on a disk or in an object store."""

import errno
import functools
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from unirank.errors import UniRankError


class StorageError(UniRankError):
    """A disk is full, or an object store is unreachable. Every other trial would fail in the same way."""


@dataclass(frozen=True, order=True)
class Location:
    """An absolute path, or a URI such as s3://bucket/key. Its methods raise `OSError` for I/O failures."""

    text: str

    @classmethod
    def from_path(cls, path: "PathOrUri") -> "Location":
        """Return the location of `path`. A local path is made absolute, as workers have other working directories.

        Raises:
            UniRankError: `path` is a URI with a query string or credentials.
        """
        text = str(path) if isinstance(path, Location) else os.fspath(path)
        if "://" not in text or text.startswith("file://"):
            return cls(str(Path(text.removeprefix("file://")).expanduser().resolve()))
        if "?" in text or "@" in text.split("/")[2]:
            raise UniRankError(
                "A URI is recorded with the results, so it must not contain a query string or credentials."
                "\nSet them in the environment, as in AWS_ENDPOINT_URL and AWS_ACCESS_KEY_ID."
            )
        return cls(text.rstrip("/"))

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.text.rstrip('/')}/{name}")

    @property
    def local_path(self) -> Path | None:
        """The path on the local disk, or None for a URI."""
        return None if "://" in self.text else Path(self.text)

    @property
    def name(self) -> str:
        """The last path component."""
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        """The directory that contains this location."""
        return Location(self.text.rpartition("/")[0] or "/")

    @property
    def uri(self) -> str:
        """The URI, with the scheme file:// for a local path."""
        return self.local_path.as_uri() if self.local_path else self.text

    def resolve_filesystem(self) -> tuple[fs.FileSystem, str]:
        """Return the PyArrow file system and the path within it. Raise `UniRankError` for an unsupported URI."""
        if self.local_path:
            return fs.LocalFileSystem(), self.text
        scheme, _, path = self.text.partition("://")
        bucket, _, key = path.partition("/")
        filesystem, root = _open_filesystem(f"{scheme}://{bucket}")
        return filesystem, f"{root}/{key}".rstrip("/")

    def get_file_info(self) -> fs.FileInfo:
        """Return the type, size and modification time."""
        filesystem, path = self.resolve_filesystem()
        return filesystem.get_file_info(path)

    def exists(self) -> bool:
        """Return whether a file or directory exists here."""
        return self.get_file_info().type != fs.FileType.NotFound

    def is_directory(self) -> bool:
        """Return whether a directory exists here."""
        return self.get_file_info().type == fs.FileType.Directory

    def list_children(self) -> list["Location"]:
        """Return the directory's entries, sorted by name, or an empty list if this is not a directory."""
        filesystem, path = self.resolve_filesystem()
        entries = filesystem.get_file_info(fs.FileSelector(path)) if self.is_directory() else []
        return sorted(self / entry.base_name for entry in entries)

    def open(self) -> pa.NativeFile:
        """Return the file, opened for seekable binary reading."""
        filesystem, path = self.resolve_filesystem()
        return filesystem.open_input_file(path)

    def read_bytes(self) -> bytes:
        """Return the file's content."""
        with self.open() as file:
            return file.read()

    def write_bytes(self, content: bytes) -> None:
        """Replace the file with `content`, atomically."""
        with self.write_atomically() as path:
            path.write_bytes(content)

    @contextmanager
    def open_local_copy(self) -> Iterator[Path]:
        """Yield a local path of this file or directory: the original if it is local, or else a temporary copy."""
        if self.local_path:
            yield self.local_path
            return
        with tempfile.TemporaryDirectory(prefix="unirank-") as directory:
            self.copy_to(Location(directory) / self.name)
            yield Path(directory) / self.name

    @contextmanager
    def write_atomically(self) -> Iterator[Path]:
        """Yield a temporary local path. If the block succeeds, the file written there atomically replaces this one."""
        directory = self.local_path.parent if self.local_path else Path(tempfile.gettempdir())
        directory.mkdir(parents=True, exist_ok=True)
        temp_path = directory / f".{self.name}.{uuid.uuid4().hex[:8]}.partial"
        try:
            yield temp_path
            if self.local_path:
                with temp_path.open("rb") as file:
                    os.fsync(file.fileno())  # Otherwise a power failure could leave an empty file under the new name.
                temp_path.replace(self.local_path)
            else:
                Location(str(temp_path)).copy_to(self)
        finally:
            temp_path.unlink(missing_ok=True)

    def copy_to(self, target: "Location") -> None:
        """Copy this file, or this directory recursively, to `target`."""
        if self.is_directory():
            for child in self.list_children():
                child.copy_to(target / child.name)
            return
        if target.local_path:
            target.local_path.parent.mkdir(parents=True, exist_ok=True)
        filesystem, path = self.resolve_filesystem()
        target_filesystem, target_path = target.resolve_filesystem()
        fs.copy_files(path, target_path, source_filesystem=filesystem, destination_filesystem=target_filesystem)

    def delete(self) -> None:
        """Delete this file, or this directory recursively, if it exists."""
        filesystem, path = self.resolve_filesystem()
        with suppress(FileNotFoundError):
            if not self.is_directory():
                filesystem.delete_file(path)
            elif self.local_path:
                shutil.rmtree(self.local_path)
            else:
                filesystem.delete_dir(path)


PathOrUri = str | os.PathLike[str] | Location


@contextmanager
def wrap_storage_errors(path: PathOrUri, action: str = "write") -> Iterator[None]:
    """Convert an `OSError` in the block to a `StorageError` that names the failed `action`, `path` and the remedy."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        reason = os.strerror(error.errno) if error.errno else " ".join(str(error).split())[:200].rstrip(".")
        remedy = "Free some space" if is_full else "Check the storage and its credentials"
        raise StorageError(
            f"Cannot {action} {path}: {reason}.\n{remedy}, and run the same command again. Earlier results are intact."
        ) from error


@functools.cache
def _open_filesystem(root_uri: str) -> tuple[fs.FileSystem, str]:
    try:
        return fs.FileSystem.from_uri(root_uri)
    except (pa.ArrowException, OSError) as error:
        raise UniRankError(f"Cannot use {root_uri}: {str(error).splitlines()[0]}") from error
