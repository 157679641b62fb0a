"""The schema and row counts of a directory of published block triplets, from its JSON files and Parquet footers."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from unirank.data.published import PUBLISHED_SCHEMAS
from unirank.data.schema import SPLITS, Field, Schema, Split, Task
from unirank.errors import UniRankError
from unirank.storage import Location

METADATA_FILE = "meta_data.json"
BLOCK_MANIFEST_FILE = "block_manifest.json"
TIMESTAMP_COLUMN = "full_timestamp_seq"
_TABLE_NAMES = ("data", "user_info", "item_info")
_NON_FEATURE_COLUMNS = ("user_index", "item_index", "seq_len", "timestamp")
# The files do not record which fields are context fields.
_CONTEXT_FIELDS = ("tab", "pid", "session_id", "day_of_week", "is_weekend", "hour")
_DATASETS_WITH_PROFILES = ("kuairand", "taac-25", "taobao")  # the other datasets' user fields are per event
_MAX_VOCABULARY_SIZE = 2**31
_READ_BUFFER_BYTES = 2**20


@dataclass(frozen=True)
class Triplet:
    """The three Parquet files of one published block: its samples, its users' sequences and its items."""

    split: Split
    data: Location
    user_info: Location
    item_info: Location


@dataclass(frozen=True)
class TripletDataset:
    """The metadata of a directory of triplets."""

    directory: Location
    published_name: str | None  # the paper's name for the dataset, if the labels match one of its five
    schema: Schema
    action_label_masks: dict[int, int]  # by published action code
    has_timestamps: bool
    triplets: list[Triplet]
    sample_count: int


def build_corruption_error(path: Location, problem: str) -> UniRankError:
    """Return the error for a corrupt or incomplete `path`. `problem` is the predicate of its first sentence."""
    return UniRankError(f"{path} {problem}.\nDownload the published blocks again, or prepare the raw files.")


@contextmanager
def open_parquet(path: Location, required_columns: Sequence[str] = ()) -> Iterator[pq.ParquetFile]:
    """Open the Parquet file `path` for buffered reads, whose memory does not depend on the size of its row groups.

    Raises:
        UniRankError: If the file cannot be read, or lacks one of `required_columns`.
    """
    try:
        with path.open() as stream, pq.ParquetFile(stream, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False) as file:
            for name in required_columns:
                if name not in file.schema_arrow.names:
                    raise build_corruption_error(path, f"has no column '{name}'")
            yield file
    except (OSError, pa.ArrowException) as error:
        raise build_corruption_error(path, f"cannot be read ({str(error).splitlines()[0]})") from error


def find_triplets(directory: Location) -> list[Triplet]:
    """Return the triplets in `directory`, ordered by split and file name.

    Raises:
        UniRankError: If a split has no triplet, or a triplet lacks a file.
    """
    triplets = []
    for split in SPLITS:
        table_directories = [directory / split / table_name for table_name in _TABLE_NAMES]
        file_name_sets = [
            {path.name for path in table_directory.list_children() if _is_part_file(path.name)}
            for table_directory in table_directories
        ]
        if not any(file_name_sets):
            raise build_corruption_error(directory / split, "holds no block")
        for file_name in sorted(set.union(*file_name_sets)):
            paths = [table_directory / file_name for table_directory in table_directories]
            for path, file_names in zip(paths, file_name_sets, strict=True):
                if file_name not in file_names:
                    raise build_corruption_error(path, "is missing, so its triplet is incomplete")
            triplets.append(Triplet(split, *paths))
    return triplets


def read_triplet_metadata(directory: Location) -> TripletDataset:
    """Return the schema and files of the triplets in `directory`.

    Raises:
        UniRankError: If a file is missing or corrupt, or its row count differs from the published one.
    """
    triplets = find_triplets(directory)
    row_counts = {triplet: [_read_row_count(getattr(triplet, name)) for name in _TABLE_NAMES] for triplet in triplets}
    sample_counts = {triplet: counts[0] for triplet, counts in row_counts.items()}
    if (directory / BLOCK_MANIFEST_FILE).exists():
        _check_block_manifest(directory / BLOCK_MANIFEST_FILE, row_counts)
    with _open_json(directory / METADATA_FILE) as metadata:
        for split in SPLITS:
            actual_count = sum(count for triplet, count in sample_counts.items() if triplet.split == split)
            if actual_count != (expected_count := int(metadata["sample_size"][split])):
                raise build_corruption_error(
                    directory / split, f"holds {actual_count:,} samples, but {METADATA_FILE} lists {expected_count:,}"
                )
        labels = [str(label) for label in metadata["label"]]
        vocabulary_sizes = {name: int(size) for name, size in metadata["vocab_size"].items()}
        label_masks = {int(code): _parse_action(action, labels) for action, code in metadata["action_vocab"].items()}
        if not label_masks or not 0 < min(label_masks) <= max(label_masks) < 2**17:
            raise ValueError("its action codes are out of range")
    published_name = next(
        (name for name, schema in PUBLISHED_SCHEMAS.items() if set(schema.task_names) == set(labels)), None
    )
    largest_triplet = max(triplets, key=lambda triplet: sample_counts[triplet])
    with open_parquet(largest_triplet.user_info) as file:
        has_timestamps = TIMESTAMP_COLUMN in file.schema_arrow.names
    has_profiles = published_name in _DATASETS_WITH_PROFILES
    schema = _infer_schema(
        largest_triplet, labels, vocabulary_sizes, set(label_masks.values()), has_profiles=has_profiles
    )
    sample_count = sum(sample_counts.values())
    return TripletDataset(directory, published_name, schema, label_masks, has_timestamps, triplets, sample_count)


def _is_part_file(file_name: str) -> bool:
    return file_name.startswith("part-") and file_name.endswith(".parquet")


def _read_row_count(path: Location) -> int:
    with open_parquet(path) as file:
        return file.metadata.num_rows


@contextmanager
def _open_json(path: Location) -> Iterator[dict[str, Any]]:
    """Yield the parsed content of `path`. Errors in the body are also reported as corruption of that file."""
    try:
        yield json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise build_corruption_error(path, "is missing") from error
    except KeyError as error:
        raise build_corruption_error(path, f"has no entry {error}") from error
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise build_corruption_error(path, f"cannot be read ({error})") from error


def _check_block_manifest(path: Location, row_counts: Mapping[Triplet, list[int]]) -> None:
    """Compare `row_counts` with the block manifest. Its paths are ignored, because they are the publisher's."""
    with _open_json(path) as manifest:
        listed_counts = {
            (split, f"part-{block['block_id']:05}.parquet"): [block["rows"], block["users"], block["items"] + 1]
            for split in SPLITS
            for block in manifest[split]["blocks"]
        }
    for triplet, actual_counts in row_counts.items():
        expected_counts = listed_counts.get((triplet.split, triplet.data.name), actual_counts)
        for table_name, actual, expected in zip(_TABLE_NAMES, actual_counts, expected_counts, strict=True):
            if actual != expected:
                raise build_corruption_error(
                    getattr(triplet, table_name), f"has {actual:,} rows, but {BLOCK_MANIFEST_FILE} implies {expected}"
                )


def _parse_action(action: str, labels: Sequence[str]) -> int:
    """Return the label mask of an `action` name such as "click|like"."""
    masks = {name: 1 << bit for bit, label in enumerate(labels) for name in (label.removeprefix("is_"), label)}
    names = set() if action == "exposure" else set(action.split("|"))
    if not names <= masks.keys():
        raise ValueError(f"the action '{action}' is not a combination of labels")
    return sum({masks[name] for name in names})


def _infer_schema(
    triplet: Triplet, labels: Sequence[str], sizes: Mapping[str, int], label_patterns: set[int], *, has_profiles: bool
) -> Schema:
    request_slots = _read_slot_counts(triplet.data, "user_id", {*_NON_FEATURE_COLUMNS, *labels})
    item_slots = _read_slot_counts(triplet.item_info, "item_id", set(_NON_FEATURE_COLUMNS))
    for name in request_slots | item_slots:
        if not 0 < sizes.get(name, 0) <= _MAX_VOCABULARY_SIZE:
            metadata_path = triplet.data.parent.parent.parent / METADATA_FILE
            raise build_corruption_error(metadata_path, f"has no valid vocab_size for '{name}'")
    return Schema(
        user=tuple(
            Field(name, sizes[name], slots, per_event=name != "user_id" and not has_profiles)
            for name, slots in request_slots.items()
            if name not in _CONTEXT_FIELDS
        ),
        context=tuple(
            Field(name, sizes[name], slots) for name, slots in request_slots.items() if name in _CONTEXT_FIELDS
        ),
        item=tuple(Field(name, sizes[name], slots) for name, slots in item_slots.items()),
        tasks=tuple(map(Task, labels)),
        label_patterns=() if len(label_patterns) == 2 ** len(labels) else tuple(sorted(label_patterns)),
    )


def _read_slot_counts(path: Location, id_field: str, excluded_columns: set[str]) -> dict[str, int]:
    """Return the fields of `path`, starting with `id_field`, each with its number of codes in the first row."""
    with open_parquet(path, [id_field]) as file:
        rows = [batch.to_pylist()[0] for batch in itertools.islice(file.iter_batches(1), 1)]
    if not rows:
        raise build_corruption_error(path, "is empty")
    slot_counts = {name: max(len(value), 1) if isinstance(value, list) else 1 for name, value in rows[0].items()}
    return {id_field: 1} | {name: count for name, count in slot_counts.items() if name not in excluded_columns}
