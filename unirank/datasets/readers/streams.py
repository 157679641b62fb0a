"""Text files as streams of UTF-8 bytes: decompression, transcoding, byte ranges and line numbers."""

import codecs
import lzma
import re
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from unirank.errors import UniRankError
from unirank.storage import Location

PREFIX_BYTES = 2**20  # the size of the sample from which a file's layout is detected
ENCODING_HINT = "Save it as UTF-8, or set `encoding` in the log config, such as utf-16 or cp1252."
LINE_END_PATTERN = re.compile(rb"\r\n?|\n")
_CODEC_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_MAX_SKIPPED_MEMBER_BYTES = 2**28  # after a larger tar member, a second one is detected only by a full read


@contextmanager
def open_text(location: Location, encoding: str, offset: int = 0) -> Iterator[Any]:
    """Yield the file at `location`, which is in `encoding`, as decompressed UTF-8 bytes from `offset` on.

    Raises:
        UniRankError: The file is unreadable, has another encoding, or is an archive without exactly one file.
    """
    name = location.name.lower()
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(location.open())
            members: Iterator[Any] = iter(())
            member: Any = None
            if name.endswith(_TAR_SUFFIXES):
                tar = stack.enter_context(tarfile.open(fileobj=stream, mode="r|*"))
                members = (member for member in tar if member.isfile() and not _is_hidden(member.name))
                member = next(members, None)
                _require_one_member(location, [member.name] if member else [])
                stream = tar.extractfile(member)
            elif name.endswith(".zip"):
                archive = zipfile.ZipFile(stream)
                paths = [path for path in archive.namelist() if not (path.endswith("/") or _is_hidden(path))]
                _require_one_member(location, paths)
                stream = archive.open(paths[0])
            elif name.endswith(".xz"):
                stream = stack.enter_context(lzma.open(stream))
            elif codec := _CODEC_BY_SUFFIX.get(PurePosixPath(name).suffix):
                stream = pa.CompressedInputStream(stream, codec)
            if not _is_utf8(encoding):
                stream = stack.enter_context(closing(pa.transcoding_input_stream(stream, encoding, "utf-8")))
            if _is_seekable(location, encoding):
                stream.seek(offset)
            else:
                stream.read(offset)
            yield stream
            if member and (member.size <= _MAX_SKIPPED_MEMBER_BYTES or not stream.read(1)):
                _require_one_member(location, [member.name, *(other.name for other in members)])
    except UnicodeError as error:
        raise build_encoding_error(location, encoding) from error
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError) as error:
        raise UniRankError(f"Cannot read {location}: {str(error).splitlines()[0]}") from error


def compute_byte_ranges(
    location: Location, encoding: str, start: int, range_bytes: int
) -> list[tuple[int, int | None]]:
    """Return (start, stop) ranges of about `range_bytes` from `start` on, which end at line ends.

    The last stop is None. If the file at `location` is compressed, or `encoding` is not UTF-8, it is a single range.
    """
    starts = [start]
    if _is_seekable(location, encoding):
        with location.open() as file:
            for offset in range(start + range_bytes, file.size(), range_bytes):
                line_end = LINE_END_PATTERN.search(file.read_at(min(2**16, file.size() - offset), offset))
                if line_end and offset + line_end.end() > starts[-1]:
                    starts.append(offset + line_end.end())
    return list(zip(starts, [*starts[1:], None], strict=True))


def count_line_ends(text: bytes) -> int:
    """Return the number of LF, CRLF and CR sequences in `text`."""
    return text.count(b"\n") + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


def find_line_number(stream: Any, offset: int) -> int:
    """Return the 1-based line number of the byte at `offset` of the unread `stream`."""
    line_number, last_byte = 1, b""
    while offset > 0 and (chunk := stream.read(min(offset, PREFIX_BYTES))):
        line_number += count_line_ends(last_byte + chunk) - count_line_ends(last_byte)
        offset, last_byte = offset - len(chunk), chunk[-1:]
    return line_number


def build_encoding_error(location: Location, encoding: str) -> UniRankError:
    """Return the error for a file at `location` that cannot be decoded as `encoding`."""
    return UniRankError(f"{location} is not valid {encoding}.\n{ENCODING_HINT}")


def _is_seekable(location: Location, encoding: str) -> bool:
    """Return whether offsets in the text are file offsets, which requires uncompressed UTF-8."""
    compressed_suffixes = (*_CODEC_BY_SUFFIX, *_TAR_SUFFIXES, ".xz", ".zip")
    return _is_utf8(encoding) and not location.name.lower().endswith(compressed_suffixes)


def _is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


def _is_hidden(member_path: str) -> bool:
    return PurePosixPath(member_path).name.startswith(".")


def _require_one_member(archive: Location, paths: list[str]) -> None:
    if not paths:
        raise UniRankError(f"The archive {archive} contains no file.")
    if len(paths) > 1:
        examples = ", ".join(paths[:8]) + (", ..." if len(paths) > 8 else "")
        raise UniRankError(
            f"The archive {archive} contains several files: {examples}.\nExtract it, and list the files to read."
        )
