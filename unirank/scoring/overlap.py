"""Whether an input, which is a file, a directory or a glob, covers an output path that may not exist yet."""

import fnmatch
import os
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path

from unirank.datasets.readers.discovery import WILDCARD_PATTERN
from unirank.storage import Location

_SCHEME_ALIASES = {"gcs": "gs", "s3a": "s3", "abfss": "abfs"}

_Segments = tuple[str, ...]


def is_covered_by(output_file: Location, source: str) -> bool:
    """Return whether `output_file` is, or once written would be, one of the files that `source` selects.

    Args:
        output_file: The output, with its symbolic links resolved.
        source: A path or URI of a file or a directory, or a case-insensitive glob as in `glob_files`.

    Raises:
        UniRankError: `source` is an invalid URI.
        OSError: The object store of `source` is unreachable.
    """
    root, pattern = _split_source(source)
    if root.local_path and output_file.local_path:
        return _covers_local_path(root.local_path, pattern, output_file.local_path)
    if root.local_path or output_file.local_path:
        return False
    root_segments, output_segments = _split_uri(root), _split_uri(output_file)
    depth = len(root_segments)
    return output_segments[:depth] == root_segments and _matches_prefix(pattern, output_segments[depth:])


def _split_source(source: str) -> tuple[Location, _Segments]:
    """Return the literal directory or file that `source` starts with, and the glob segments after it."""
    if not WILDCARD_PATTERN.search(source) or Location.from_path(source).exists():
        return Location.from_path(source), ()
    root, separator, _ = WILDCARD_PATTERN.split(source)[0].rpartition("/")
    return Location.from_path(root + separator or "."), tuple(filter(None, source[len(root) :].split("/")))


def _split_uri(location: Location) -> _Segments:
    scheme, _, path = location.text.partition("://")
    return (_SCHEME_ALIASES.get(scheme.lower(), scheme.lower()), *filter(None, path.split("/")))


def _matches_prefix(pattern: _Segments, path: _Segments) -> bool:
    """Return whether `pattern` matches `path` or one of its ancestors, since a directory selects all files below it."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches_prefix(pattern[1:], path[index:]) for index in range(len(path) + 1))
    return bool(path) and _matches_name(pattern[0], path[0]) and _matches_prefix(pattern[1:], path[1:])


def _matches_name(segment: str, name: str) -> bool:
    return fnmatch.fnmatchcase(name.lower(), segment.lower())


def _covers_local_path(root: Path, pattern: _Segments, output_path: Path) -> bool:
    """Traverse what `pattern` selects under `root`, because a link at any depth can lead to `output_path`."""
    relative_paths = {
        _get_file_identity(ancestor): output_path.parts[len(ancestor.parts) :]
        for ancestor in (output_path, *output_path.parents)
    }
    pending, visited = [(root, pattern)], set()
    while pending:
        path, segments = pending.pop()
        identity = _get_file_identity(path)
        if (identity, segments) in visited:
            continue
        visited.add((identity, segments))
        if identity in relative_paths and _matches_prefix(segments, relative_paths[identity]):
            return True
        pending += _expand_first_segment(path, segments)
    return False


def _expand_first_segment(path: Path, segments: _Segments) -> Iterator[tuple[Path, _Segments]]:
    """Yield each path that the first of `segments` selects under `path`, with the segments that remain to match."""
    is_recursive = not segments or segments[0] == "**"
    if segments and is_recursive:
        yield path, segments[1:]
    with suppress(OSError):  # `path` is a file, or the reader reports it as unreadable
        for child in path.iterdir():
            if is_recursive:
                if not child.name.startswith("."):
                    yield child, segments
            elif _matches_name(segments[0], child.name):
                yield child, segments[1:]


def _get_file_identity(path: Path) -> Hashable:
    """Return a key that all links to `path` share: its device and inode, or its real path if it does not exist."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)
