"""Discovery of raw files on a disk or in an object store, and of the Hive partitions in their paths.

A partition directory such as date=2024-01-01 adds a constant column to every file below it.
"""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

from unirank.datasets.readers.table_formats import find_table_roots, list_current_files
from unirank.datasets.readers.table_spec import Column, normalize_name
from unirank.errors import UniRankError
from unirank.storage import Location

WILDCARD_PATTERN = re.compile(r"[*?\[]")
_IGNORED_PREFIXES = (".", "_", "~$")
_PARTITION_PATTERN = re.compile(r"([^=]+)=(.*)")
_TABLE_DATA_SUFFIXES = (".parquet", ".orc", ".avro", ".lance")
_NULL_PARTITION_VALUES = ("", "__HIVE_DEFAULT_PARTITION__")


def list_files(directory: Location, max_depth: int = 8) -> list[Location]:
    """Return the files up to `max_depth` levels below `directory`, in natural order (part2 before part10).

    Names that start with `.`, `_` or `~$` are skipped.

    Raises:
        UniRankError: A directory cannot be listed.
    """
    files = []
    for child in _list_visible_children(directory):
        if not child.is_directory():
            files.append(child)
        elif max_depth > 1:
            files += list_files(child, max_depth - 1)
    return files


def list_raw_files(raw_directory: Location, max_depth: int = 3) -> list[Location]:
    """Return `list_files` of the `--raw` directory: the root of a dataset release, or its parent.

    Raises:
        UniRankError: `raw_directory` is not a directory, or cannot be listed.
    """
    if not raw_directory.is_directory():
        hint = "Extract it and pass the directory." if raw_directory.exists() else "Check --raw."
        raise UniRankError(f"{raw_directory} is not a directory.\n{hint}")
    return _select_current_files(list_files(raw_directory, max_depth), [])


def glob_files(base_directory: Location, pattern: str) -> list[Location]:
    """Return the distinct files that `pattern` matches, in natural order.

    In a Delta table, only the files of its current version match.

    Args:
        base_directory: The directory that a relative `pattern` starts from.
        pattern: A file, a directory, or a case-insensitive glob such as logs/**/*.csv.

    Raises:
        UniRankError: No file matches, or `pattern` reaches into a table whose format is not supported.
    """
    is_absolute = "://" in pattern or pattern.startswith(("/", "~"))
    literal_path = Location.from_path(pattern if is_absolute else base_directory / pattern)
    paths = [literal_path]
    if WILDCARD_PATTERN.search(pattern) and not literal_path.exists():
        root, _, _ = WILDCARD_PATTERN.split(pattern)[0].rpartition("/")
        paths = [Location.from_path(root or "/") if is_absolute else Location.from_path(base_directory / root)]
        for segment in pattern[len(root) :].strip("/").split("/"):
            paths = [match for path in paths for match in _match_segment(path, segment)]
    files = [file for path in paths for file in (list_files(path) if path.is_directory() else [path])]
    if not files or files[0].exists():
        files = _select_current_files(files, [path for path in paths if path.is_directory()])
    if not files or not files[0].exists():
        raise UniRankError(f"No file matches {literal_path}.\nPaths in a log config are relative to its directory.")
    return list(dict.fromkeys(files))


def get_partitioned_name(file: Location) -> str:
    """Return the name of `file` prefixed by its partition directories: the part of its path that affects its rows."""
    return "/".join([*filter(_PARTITION_PATTERN.fullmatch, file.text.split("/")[:-1]), file.name])


def parse_partition_values(file: Location, stored_names: Iterable[str] = ()) -> dict[str, str | None]:
    """Return the partition values in the path of `file` by column name, except for the columns in `stored_names`.

    If two directories name the same column, the inner one takes precedence.
    """
    pairs = [directory.split("=", 1) for directory in get_partitioned_name(file).split("/")[:-1]]
    partitions = {normalize_name(unquote(name)): (unquote(name), value) for name, value in pairs}
    stored_keys = set(map(normalize_name, stored_names))
    return {
        name: None if value in _NULL_PARTITION_VALUES else unquote(value)
        for key, (name, value) in partitions.items()
        if key not in stored_keys
    }


def select_partition_values(
    file: Location, columns: Sequence[Column], stored_names: Iterable[str] = ()
) -> dict[str, str | None]:
    """Return the entries of `parse_partition_values(file, stored_names)` that match one of `columns`."""
    values = parse_partition_values(file, stored_names)
    return {name: value for name, value in values.items() if any(column.matches_name(name) for column in columns)}


def _select_current_files(files: list[Location], directories: list[Location]) -> list[Location]:
    """Return `files` without those that are not in their table's current version. `directories` matched as a whole."""
    for root, format_name in find_table_roots([*directories, *(file.parent for file in files)]).items():
        matched = dict.fromkeys(file for file in files if file.text.startswith(f"{root}/"))
        is_whole_table = any(f"{root}/".startswith(f"{directory}/") for directory in directories)
        is_data = (file.name.endswith(_TABLE_DATA_SUFFIXES) or file.name.startswith("bucket_") for file in matched)
        if not is_whole_table and not any(is_data):
            continue  # such as a CSV file that is stored in the table's directory
        write_times = list_current_files(root, format_name, parse_partition_values)
        parents = {file.parent for file in matched}
        for file in write_times.keys() - matched.keys():
            if (is_whole_table or file.parent in parents) and not file.exists():
                raise UniRankError(f"The Delta table {root} lacks its data file {file}.\nCopy the table again.")
        current = [file for file in write_times if is_whole_table or file in matched]
        if not current and matched.keys() >= set(files):
            raise UniRankError(f"No matching file is in the current version of the Delta table {root}.")
        # File names are random, so within a partition the write time gives the row order.
        current.sort(key=lambda file: (list(map(_split_digits, file.text.split("/")[:-1])), write_times[file], file))
        index = next((index for index, file in enumerate(files) if file in matched), len(files))
        files = [*files[:index], *current, *(file for file in files[index:] if file not in matched)]
    return files


def _match_segment(directory: Location, segment: str) -> Iterable[Location]:
    """Return the paths below `directory` that match one `segment` of a glob."""
    children = _list_visible_children(directory)
    if segment != "**":
        return [child for child in children if fnmatch.fnmatchcase(child.name.lower(), segment.lower())]
    return [
        directory,
        *(match for child in children if child.is_directory() for match in _match_segment(child, segment)),
    ]


def _list_visible_children(directory: Location) -> list[Location]:
    try:
        children = directory.list_children()
    except OSError as error:
        raise UniRankError(f"Cannot list {directory}: {error}") from error
    return sorted((child for child in children if not child.name.startswith(_IGNORED_PREFIXES)), key=_build_sort_key)


def _build_sort_key(path: Location) -> list[object]:
    return _split_digits(path.name)


def _split_digits(name: str) -> list[object]:
    """Return a case-insensitive key that compares runs of digits as numbers."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name.lower()))]
