"""Stage 4: encode one block's samples, and write the block."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from unirank.data.blocks import NEW_ITEM, NEW_USER, Block, BlockCounts, IntArray, find_timestamp_starts, get_column
from unirank.data.schema import SPLITS
from unirank.datasets.pipeline import rows, scratch
from unirank.datasets.pipeline.assembly import BuildContext
from unirank.datasets.pipeline.code_lookup import LookupTable, open_block_encoder
from unirank.datasets.pipeline.codebook import CODEBOOK_DIRECTORY, Codebook, FeatureEncoder, get_entity_features
from unirank.datasets.pipeline.negatives import insert_negatives
from unirank.datasets.pipeline.samples import compute_outcome_times, count_samples_by_user
from unirank.datasets.readers.text import keep_where
from unirank.datasets.spec import ITEM_ID, USER_ID
from unirank.storage import Location

MAX_COUNTED_HISTORY_LENGTH = 2000  # the histogram of history lengths is clipped here
_ID_DROPOUT_BUCKETS = 50  # the user id and the item id are each dropped in 1 of this many training events


@dataclass(frozen=True)
class EncodingStats:
    """The statistics of one written block."""

    counts: BlockCounts
    negative_count: int
    time_ranges: dict[str, tuple[int, int]]  # the first and last time of each non-empty split
    history_length_histogram: IntArray
    max_user_events: int
    new_user_sample_count: int


def encode_block(
    context: BuildContext,
    codebook: Codebook,
    block_index: int,
    dataset_directory: Location,
    threads: int,
    large_tables: Collection[LookupTable] = (),
) -> EncodingStats:
    """Encode the assembled block `block_index`, write it to `dataset_directory`, and return its statistics.

    `large_tables` are the tables of `codebook` for which `write_block_subsets` has run.
    """
    samples = scratch.read_table(context.get_file("samples", block_index))
    user_event_counts, time = count_samples_by_user(samples)[1], samples["time"].to_numpy()  # without negatives
    history_end = find_timestamp_starts(time, user_event_counts) if context.rules.strict else np.arange(len(samples))
    history_lengths = history_end - (user_event_counts.cumsum() - user_event_counts).repeat(user_event_counts)
    split_times = {split: time[samples["split"].to_numpy() == index] for index, split in enumerate(SPLITS)}
    if context.log.negatives:
        samples, history_end = insert_negatives(context, block_index, samples, user_event_counts, history_end)
    codebook_directory = dataset_directory / CODEBOOK_DIRECTORY
    with open_block_encoder(context, codebook, codebook_directory, block_index, large_tables, threads) as encoder:
        block = encode_samples(samples, codebook, encoder, history_end)
    block.write(dataset_directory, block_index)
    return EncodingStats(
        counts=block.compute_counts(codebook.schema),
        negative_count=len(samples) - len(time),
        time_ranges={split: (int(times.min()), int(times.max())) for split, times in split_times.items() if len(times)},
        history_length_histogram=np.bincount(
            history_lengths.clip(max=MAX_COUNTED_HISTORY_LENGTH), minlength=MAX_COUNTED_HISTORY_LENGTH + 1
        ),
        max_user_events=int(user_event_counts.max(initial=0)),
        new_user_sample_count=int(np.count_nonzero(get_column(block.events, "novelty") & NEW_USER)),
    )


def encode_samples(samples: pa.Table, codebook: Codebook, encoder: FeatureEncoder, history_end: IntArray) -> Block:
    """Return the block of `samples`, encoded with `codebook` through `encoder`.

    `samples` must be grouped by user, with splits and labels assigned. `history_end` is the row index at which each
    sample's history ends.
    """
    log, schema = codebook.log, codebook.schema
    user_keys, user_event_counts = count_samples_by_user(samples)
    last_user_samples = samples.take(user_event_counts.cumsum() - 1)
    codes, is_user_trained = encoder.look_up_entities(
        "users", get_entity_features(log, "users"), user_keys, last_user_samples
    )
    item_codes, is_item_trained = encoder.look_up_entities(
        "items", get_entity_features(log, "items"), samples["item"].combine_chunks(), samples
    )
    codes |= item_codes
    codes |= {
        feature.name: encoder.encode_column(feature, samples[feature.column])
        for feature in log.event_features
        if feature.name not in codes
    }

    user_hashes = rows.hash_users(encoder.connection, pa.chunked_array([user_keys]))
    time, split = samples["time"].to_numpy(), samples["split"].to_numpy()
    if schema.user[0].per_event:
        # New users and items get the OOV code, so some training events must use it, even if no id is rare.
        dropout_bucket = _hash_integers(user_hashes.repeat(user_event_counts) ^ time) % _ID_DROPOUT_BUCKETS
        dropout_bucket = np.where(split == 0, dropout_bucket, _ID_DROPOUT_BUCKETS)
        user_codes = codes[USER_ID.name].repeat(user_event_counts)
        codes[USER_ID.name] = np.where(dropout_bucket == 0, encoder.get_absent_code(USER_ID), user_codes)
        codes[ITEM_ID.name] = np.where(dropout_bucket == 1, encoder.get_absent_code(ITEM_ID), codes[ITEM_ID.name])
    block = Block.build(
        schema,
        codes=codes,
        user_hash=user_hashes,
        user_keys=user_keys,
        user_events=user_event_counts,
        time=time,
        split=split,
        history_end=history_end,
        labels=samples["labels"].to_numpy(),
        counted=samples["counted"].to_numpy(),
        novelty=(NEW_USER * ~is_user_trained).repeat(user_event_counts) + NEW_ITEM * ~is_item_trained,
        weights=samples["weight"].to_numpy() if schema.weighted else None,
        outcome_times=compute_outcome_times(samples, log),
        production_scores={
            label.name: samples[f"production:{label.name}"].to_numpy() for label in log.labels if label.production
        },
    )
    # Scoring must distinguish the items that share the OOV code. Training does not read the column `key`.
    is_oov_item = pa.array(codes[ITEM_ID.name] == encoder.get_absent_code(ITEM_ID))
    oov_item_keys = keep_where(samples["item"].combine_chunks(), is_oov_item)
    return Block(block.users, block.events.append_column("key", oov_item_keys))


def _hash_integers(values: IntArray) -> IntArray:
    """Apply Fibonacci hashing: the multiplier is 2**64 divided by the golden ratio."""
    return (values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(33)).astype(np.int64)
