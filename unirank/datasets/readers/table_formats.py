"""Table formats, whose directories also hold data files of earlier versions and of failed writes.

A Delta table is resolved to the files of its current version. The other formats are rejected.
"""

import datetime
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from unirank.errors import UniRankError
from unirank.storage import Location

DELTA_FORMAT = "a Delta table"
_EXPORT_HINT = "Export its current rows as plain Parquet files."
# The subdirectory that marks each format, and a pattern that one of its entries must match.
_MARKERS = {
    "_delta_log": (DELTA_FORMAT, ".*"),
    ".hoodie": ("a Hudi table", ".*"),
    "metadata": ("an Iceberg table", r".*\.metadata\.json(\.gz)?"),
    "_versions": ("a Lance dataset", r".*\.manifest"),
    "snapshot": ("a Paimon table", r"snapshot-\d+"),
}
_HIVE_ACID_PATTERN = re.compile(r"(delete_)?delta_\d{7,}_\d{7,}(_\w+)?")
# Reader features that don't change what the data files mean, apart from the two that are checked separately.
_SUPPORTED_FEATURES = {"timestampntz", "v2checkpoint", "vacuumprotocolcheck", "deletionvectors", "columnmapping"}


def find_table_roots(directories: Iterable[Location]) -> dict[Location, str]:
    """Return the format, as in "a Hudi table", of each table root among `directories` and their ancestors."""
    roots = {}
    for directory in dict.fromkeys(path for start in set(directories) for path in _list_ancestors(start)):
        if _HIVE_ACID_PATTERN.fullmatch(directory.name):
            roots[directory.parent] = "a Hive ACID table"
        with suppress(OSError):  # an ancestor may not be readable
            # In an object store, one listing is cheaper than one request per marker.
            names = _MARKERS if directory.local_path else [child.name for child in directory.list_children()]
            for marker, (format_name, pattern) in _MARKERS.items():
                entries = (directory / marker).list_children() if marker in names else []
                if any(re.fullmatch(pattern, entry.name) for entry in entries):
                    roots[directory] = format_name
                    break
    return roots


def list_current_files(
    root: Location, format_name: str, parse_partitions: Callable[[Location], Mapping[str, str | None]]
) -> dict[Location, int]:
    """Return the modification time of each data file in the current version of the table at `root`.

    Args:
        root: The table's directory.
        format_name: Its format, from `find_table_roots`.
        parse_partitions: Returns the partition values that are read from a file's path.

    Raises:
        UniRankError: It is not a readable Delta table, or its data files alone don't give its rows.
    """
    if format_name != DELTA_FORMAT:
        raise UniRankError(f"{root} is {format_name}, which is not supported.\n{_EXPORT_HINT}")
    import deltalake

    try:
        with tempfile.TemporaryDirectory(prefix="unirank-") as directory:
            if not root.local_path:  # only PyArrow accesses object stores, so that one configuration applies
                (root / "_delta_log").copy_to(Location(directory) / "_delta_log")
            table = deltalake.DeltaTable(root.local_path or Path(directory))
            _reject_unsupported_features(root, table)
            actions = pa.table(table.get_add_actions(flatten=False))
    except UniRankError:
        raise
    except Exception as error:  # deltalake also raises plain `Exception`
        reason = " ".join(str(error).split())[:200]
        raise UniRankError(f"Cannot read the Delta table {root}: {reason}\n{_EXPORT_HINT}") from error
    files = {}
    names = [name for name in ("path", "modification_time", "partition") if name in actions.column_names]
    for action in actions.select(names).to_pylist():
        path = unquote(action["path"])
        file = Location.from_path(path) if re.match(r"/|\w+://", path) else root / path
        path_values = parse_partitions(file)
        for name, value in (action.get("partition") or {}).items():
            if name not in path_values or not _matches_partition_value(path_values[name], value):
                raise _build_feature_error(root, f"values of the partition column '{name}' that are not in its paths")
        files[file] = action["modification_time"]
    return files


def _list_ancestors(directory: Location) -> Iterator[Location]:
    """Yield `directory` and its ancestors, up to the bucket or the file system's root."""
    yield directory
    while "/" in directory.text.split("://")[-1].strip("/"):
        yield (directory := directory.parent)


def _reject_unsupported_features(root: Location, table: Any) -> None:
    if table.metadata().configuration.get("delta.columnMapping.mode", "none").lower() != "none":
        raise _build_feature_error(root, "column mapping")
    features = {str(feature).lower(): feature for feature in table.protocol().reader_features or []}
    if unsupported := sorted(features.keys() - _SUPPORTED_FEATURES - {"timestampwithouttimezone", "varianttype"}):
        raise _build_feature_error(root, f"the reader feature {features[unsupported[0]]}")
    if "deletionvectors" in features:
        try:
            has_deletions = any(batch.num_rows for batch in table.deletion_vectors())
        except Exception as error:  # a vector's file is missing, as in the local copy of a remote log
            raise _build_feature_error(root, "deletion vectors") from error
        if has_deletions:
            raise _build_feature_error(root, "deletion vectors")


def _matches_partition_value(text: str | None, value: object) -> bool:
    """Return whether `text`, from a path, denotes the typed `value` from the Delta log."""
    if text is None or value is None:
        return not text and value in (None, "")
    with suppress(ValueError):
        if isinstance(value, datetime.datetime):
            return datetime.datetime.fromisoformat(text).replace(tzinfo=None) == value.replace(tzinfo=None)
        if isinstance(value, float):
            return abs(float(text) - value) <= 1e-6 * abs(value)
    return text == (str(value).lower() if isinstance(value, bool) else str(value))


def _build_feature_error(root: Location, feature: str) -> UniRankError:
    return UniRankError(f"The Delta table {root} has {feature}, which is not supported.\n{_EXPORT_HINT}")
