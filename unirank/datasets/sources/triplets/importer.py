"""Import of the paper's published block triplets. They follow the paper protocol, and keep their codes.

Each position in a user's published sequences is a sample of one split, so the samples alone determine every history.
"""

import datetime
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from unirank.data.blocks import NEW_ITEM, NEW_USER, Block, BlockCounts, IntArray, Manifest
from unirank.data.schema import SPLITS, Split
from unirank.datasets import sql
from unirank.datasets.pipeline import rows
from unirank.datasets.pipeline.build import MIN_BLOCKS
from unirank.datasets.pipeline.runner import TaskRunner
from unirank.datasets.pipeline.staging import ChunkSlice, choose_block_count, get_block_slices
from unirank.datasets.sources.triplets.metadata import (
    BLOCK_MANIFEST_FILE,
    METADATA_FILE,
    TripletDataset,
    build_corruption_error,
    find_triplets,
    read_triplet_metadata,
)
from unirank.datasets.sources.triplets.staging import read_records, stage_triplet
from unirank.errors import UniRankError
from unirank.storage import Location

EVENTS_PER_BLOCK = 1_000_000
_BEIJING_TIME_ZONE = datetime.timezone(datetime.timedelta(hours=8))


@dataclass(frozen=True)
class _BlockStats:
    counts: BlockCounts
    time_ranges: dict[Split, tuple[int, int]]  # the first and last time of each non-empty split
    code_extremes: dict[str, set[tuple[int, ...]]]  # each field's minimum and maximum: one element if it is constant


def is_triplet_directory(directory: Location) -> bool:
    """Return whether `directory` has the layout of published triplets, complete or not."""
    return (directory / METADATA_FILE).exists() or (directory / "train" / "user_info").is_directory()


def list_triplet_files(directory: Location) -> list[Location]:
    """Return every file in `directory` that the import reads. Raise `UniRankError` if a triplet is incomplete."""
    files = [file for file in (directory / METADATA_FILE, directory / BLOCK_MANIFEST_FILE) if file.exists()]
    for triplet in find_triplets(directory):
        files += (triplet.data, triplet.user_info, triplet.item_info)
    return files


def import_triplets(
    source_directory: Location,
    output_directory: Location,
    fingerprint: str,
    run_tasks: TaskRunner,
    user_fraction: float = 1.0,
) -> None:
    """Convert published triplets to blocks, and write their manifest last.

    Args:
        source_directory: The directory with `meta_data.json` and a subdirectory per split.
        output_directory: The directory of the new dataset.
        fingerprint: The fingerprint to record in the manifest.
        run_tasks: The runner of each stage's tasks.
        user_fraction: The fraction of the users to keep.

    Raises:
        UniRankError: If the files are incomplete or inconsistent, or `user_fraction` leaves no training sample.
    """
    source = read_triplet_metadata(source_directory)
    scratch_directory = output_directory / "scratch"
    block_count = choose_block_count(source.sample_count * user_fraction, EVENTS_PER_BLOCK, MIN_BLOCKS)
    staging_tasks = [
        partial(stage_triplet, source, triplet, user_fraction, scratch_directory / str(index))
        for index, triplet in enumerate(source.triplets)
    ]
    staged_triplets = run_tasks("Reading published blocks", staging_tasks)
    bitmap_files = [triplet.item_bitmap_file for triplet in staged_triplets]
    training_bitmap_file = scratch_directory / "training-items"
    [item_count] = run_tasks(
        "Finding new items", [partial(_merge_item_bitmaps, source, bitmap_files, training_bitmap_file)]
    )
    chunks = [chunk for triplet in staged_triplets for chunk in triplet.chunks]
    block_slices = [get_block_slices(chunks, block_index, block_count) for block_index in range(block_count)]
    write_tasks = [
        partial(_write_block, source, slices, training_bitmap_file, output_directory, block_index)
        for block_index, slices in enumerate(block_slices)
    ]
    block_stats = run_tasks("Writing blocks", write_tasks)
    scratch_directory.delete()
    block_counts = [stats.counts for stats in block_stats]
    if not any(counts.samples["train"] for counts in block_counts):
        raise UniRankError(
            f"No training sample of {source_directory} is left at user_fraction={user_fraction}."
            "\nIncrease --user-fraction."
        )
    facts = {
        "user_fraction": user_fraction,
        "items": item_count,
        "dates": _format_split_dates(source, block_stats),
        "notes": list(_generate_notes(source, block_stats)),
    }
    name = f"{source.published_name}-imported" if source.published_name else "imported"
    Manifest(name, "paper", fingerprint, source.schema, block_counts, facts=facts).write(output_directory)


def _merge_item_bitmaps(
    source: TripletDataset, bitmap_files: Sequence[Location], training_bitmap_file: Location, threads: int
) -> int:
    """Write the bitmap of the items with a training sample. Return the number of items with a sample in any split."""
    training_bitmap, overall_bitmap = np.zeros((2, math.ceil(source.schema.item[0].size / 8)), np.uint8)
    for triplet, file in zip(source.triplets, bitmap_files, strict=True):
        bitmap = np.frombuffer(file.read_bytes(), np.uint8)
        overall_bitmap |= bitmap
        if triplet.split == "train":
            training_bitmap |= bitmap
    training_bitmap_file.write_bytes(training_bitmap.tobytes())
    return int(np.count_nonzero(np.unpackbits(overall_bitmap)))


def _write_block(
    source: TripletDataset,
    slices: Sequence[ChunkSlice],
    training_bitmap_file: Location,
    output_directory: Location,
    block_index: int,
    threads: int,
) -> _BlockStats:
    schema = source.schema
    samples = read_records(slices, schema)
    user_ids = samples["request"]["user_id"].ravel().astype(np.int64)
    order = (user_ids << 32 | samples["position"]).argsort(kind="stable")
    samples, user_ids = samples.take(order), user_ids[order]
    user_starts = np.flatnonzero(np.diff(user_ids, prepend=-1))
    user_event_counts = np.diff(user_starts, append=len(user_ids))

    def check_rows(is_valid: IntArray, problem: str) -> None:
        if not is_valid.all():
            user_id = user_ids[is_valid.reshape(len(user_ids), -1).all(1).argmin()]
            raise build_corruption_error(source.directory, f"gives user {user_id} {problem}")

    has_expected_position = samples["position"] == np.arange(len(user_ids)) - user_starts.repeat(user_event_counts)
    has_expected_length = samples["sequence_length"] == user_event_counts.repeat(user_event_counts)
    check_rows(has_expected_position & has_expected_length, "a duplicate or missing event")
    codes = {
        name: samples[group][name].copy() for group in ("request", "item") for name in samples[group].dtype.names or ()
    }
    for field in schema.profile_fields:
        event_codes = codes[field.name]
        user_codes = codes[field.name] = event_codes[user_starts]
        check_rows(event_codes == user_codes.repeat(user_event_counts, axis=0), f"several values of '{field.name}'")

    split, time, item_ids = samples["split"].copy(), samples["time"].copy(), codes["item_id"].ravel().astype(np.int64)
    is_new_user = ~np.isin(user_ids[user_starts], user_ids[split == 0], kind="sort").repeat(user_event_counts)
    training_bitmap = np.frombuffer(training_bitmap_file.read_bytes(), np.uint8)
    is_new_item = training_bitmap[item_ids >> 3] >> (item_ids & 7) & 1 == 0
    with sql.connect(threads) as connection:
        user_hashes = rows.hash_users(connection, pa.chunked_array([user_ids[user_starts]]))
    block = Block.build(
        schema,
        codes=codes,
        user_hash=user_hashes,
        user_events=user_event_counts,
        time=time,
        labels=samples["labels"],
        split=split,
        novelty=NEW_USER * is_new_user | NEW_ITEM * is_new_item,
        history_end=np.arange(len(user_ids)),
    )
    block.write(output_directory, block_index)
    split_times = {name: time[split == index] for index, name in enumerate(SPLITS)}
    return _BlockStats(
        block.compute_counts(schema),
        {name: (int(times.min()), int(times.max())) for name, times in split_times.items() if len(times)},
        {name: {tuple(values.min(0)), tuple(values.max(0))} for name, values in codes.items() if len(values)},
    )


def _format_split_dates(source: TripletDataset, block_stats: Sequence[_BlockStats]) -> dict[Split, list[str]]:
    """Return the first and last date of each split, if the source has timestamps."""
    time_zone = datetime.UTC if source.published_name == "merrec" else _BEIJING_TIME_ZONE
    split_times = {
        split: [time for stats in block_stats for time in stats.time_ranges.get(split, ())] for split in SPLITS
    }
    return {
        split: [
            str(datetime.datetime.fromtimestamp(time // 10**6, time_zone).date()) for time in (min(times), max(times))
        ]
        for split, times in split_times.items()
        if times and source.has_timestamps
    }


def _generate_notes(source: TripletDataset, block_stats: Sequence[_BlockStats]) -> Iterator[str]:
    if source.published_name is None:
        yield "The labels match none of the paper's datasets. Dates are in Beijing time."
    field_names = [field.name for field in source.schema.request_fields + source.schema.item]
    for name in field_names:
        if len({codes for stats in block_stats for codes in stats.code_extremes.get(name, ())}) == 1:
            yield f"The field '{name}' has the same value in every sample, so a model learns nothing from it."
    if "watching_times" in field_names:
        yield "The field 'watching_times' describes the target's own outcome, so metrics will be inflated."
