"""Negative sampling for a log that holds only positives.

Each block draws indices into the pool of all samples, each partition of the pool looks up the items that were requested
from it, and each block then selects its negatives among them. No task holds much more data than one block.
"""

import math
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from unirank.data.blocks import NEVER, IntArray, find_timestamp_starts
from unirank.datasets.pipeline import scratch
from unirank.datasets.pipeline.assembly import BuildContext
from unirank.datasets.pipeline.runner import TaskRunner
from unirank.datasets.pipeline.sample_pool import build_sample_pool, read_pool_ranks
from unirank.datasets.pipeline.samples import count_samples_by_user, set_columns
from unirank.datasets.pipeline.splits import SplitBounds
from unirank.datasets.readers.timestamps import HOUR, convert_from_local
from unirank.datasets.spec import LogSpec
from unirank.errors import UniRankError

_DEFAULT_NEGATIVE_COUNT = 4
_ATTEMPT_BITS = 16  # of a random number's counter; the other bits hold the sample's pool index


def choose_negative_count(log: LogSpec, period_stats: pa.Table, bounds: SplitBounds) -> int:
    """Return the number of negatives per sample: `log.negatives` if it is set.

    The default is 4 if `period_stats` shows a label that is always positive before `bounds.valid`, and otherwise 0.

    Raises:
        UniRankError: If the count is not 0, and the log has a sample without a positive label, or a production score.
    """
    count = _get_default_negative_count(log, period_stats, bounds) if log.negatives is None else log.negatives
    if count and not period_stats["all_positive"].to_numpy().all():
        raise UniRankError(
            f"negatives={count} needs a log in which every sample has a label, but some samples have none."
            "\nSet `negatives: 0`, or select the positive rows with `samples`."
        )
    if count and any(label.production for label in log.labels):
        raise UniRankError("A production score cannot be evaluated on sampled negatives.\nRemove `production_score`.")
    return count


def write_negatives(context: BuildContext, run_tasks: TaskRunner) -> None:
    """Write up to `context.log.negatives` negatives per sample to each block's scratch table "negatives".

    A negative is the item, with its event features, of a uniformly random strictly earlier sample, so items are sampled
    by their popularity so far. A draw is rejected if the user had that item at that time. The draws depend only on the
    sample's index in time order, so neither later samples nor the block count can change them.

    Args:
        context: The build's parameters. The blocks must be assembled, and hold at least one sample in total.
        run_tasks: The runner of each step's tasks.
    """
    assert context.log.negatives
    block_indices = range(context.block_count)
    # The block count includes the negatives, so a partition has about as many rows as a finished block.
    pool = build_sample_pool(context, math.ceil(context.block_count / (1 + context.log.negatives)), run_tasks)
    partition_starts, rank_starts = pool.partition_starts, pool.slice_sizes.cumsum(0) - pool.slice_sizes
    partition_indices = range(len(partition_starts) - 1)
    request_tasks = [
        partial(_write_requests, context, index, partition_starts, rank_starts[index], pool.slice_sizes[index])
        for index in block_indices
    ]
    request_bounds = np.stack(run_tasks("Sampling negatives", request_tasks))
    scratch.delete_files(context.get_file("pool-ranks", index) for index in partition_indices)

    # Early partitions get the most requests, so several tasks share a partition, each for a range of blocks.
    request_counts = np.diff(request_bounds)
    requests_per_task = max(math.ceil(request_counts.sum() / context.block_count), 1)
    response_indices, response_starts = np.empty((2, *request_counts.shape), np.int64)  # by block and partition
    response_tasks: list[partial[None]] = []
    for partition_index, counts in enumerate(request_counts.T):
        starts = counts.cumsum() - counts
        first_blocks = np.unique(starts // requests_per_task, return_index=True)[1]
        for blocks in np.split(np.arange(context.block_count), first_blocks[1:]):
            response_indices[blocks, partition_index] = response_index = len(response_tasks)
            response_starts[blocks, partition_index] = starts[blocks] - starts[blocks[0]]
            bounds = request_bounds[blocks, partition_index : partition_index + 2]
            response_tasks.append(partial(_write_responses, context, response_index, partition_index, blocks, bounds))
    run_tasks("Looking up negatives", response_tasks)
    scratch.delete_files(context.get_file("pool", index) for index in partition_indices)

    selection_tasks = [
        partial(_select_negatives, context, index, response_indices[index], response_starts[index], counts)
        for index, counts in enumerate(request_counts)
    ]
    run_tasks("Selecting negatives", selection_tasks)
    scratch.delete_files(context.get_files("requests"))
    scratch.delete_files(context.get_file("responses", index) for index in range(len(response_tasks)))


def insert_negatives(
    context: BuildContext, block_index: int, samples: pa.Table, user_event_counts: IntArray, history_end: IntArray
) -> tuple[pa.Table, IntArray]:
    """Insert the negatives of block `block_index` after each user's logged events, where no history includes them.

    Args:
        context: The build's parameters.
        block_index: The block that `samples` belong to.
        samples: The block's logged samples, grouped by user.
        user_event_counts: Each user's row count in `samples`.
        history_end: The row index at which each sample's history ends.

    Returns:
        `samples` and `history_end` with the negatives inserted.
    """
    negative_items = scratch.read_table(context.get_file("negatives", block_index))
    positive_indices, labels = negative_items["row_index"].to_numpy(), context.log.labels
    unconditional_mask = sum(1 << bit for bit, label in enumerate(labels) if not (label.given or label.given_label))
    constants = {"labels": 0} | {f"outcome:{label.name}": NEVER for label in labels if label.delayed}
    overrides = {name: pa.repeat(value, len(negative_items)) for name, value in constants.items()}
    overrides["counted"] = samples["counted"].to_numpy()[positive_indices] & unconditional_mask
    overrides |= {name: negative_items[name] for name in negative_items.column_names if name != "row_index"}
    negatives = set_columns(samples.take(positive_indices), overrides).cast(samples.schema)

    user_indices = np.arange(len(user_event_counts)).repeat(user_event_counts)
    order = np.concatenate([user_indices, user_indices[positive_indices]]).argsort(kind="stable")
    history_end = history_end + user_indices[positive_indices].searchsorted(user_indices)
    history_end = np.concatenate([history_end, history_end[positive_indices]])
    return pa.concat_tables([samples, negatives]).take(order), history_end[order]


def _get_default_negative_count(log: LogSpec, period_stats: pa.Table, bounds: SplitBounds) -> int:
    if log.time:
        local_starts = pa.array(period_stats["hour"].to_numpy().astype(np.int64) * HOUR)
        period_starts = convert_from_local(local_starts, log.events.parse_options.time_zone)
        period_stats = period_stats.filter(period_starts.to_numpy() < bounds.valid)
    always_positive_mask = int(np.bitwise_and.reduce(period_stats["label_intersection"].to_numpy()))
    return _DEFAULT_NEGATIVE_COUNT if len(period_stats) and always_positive_mask & ~log.delayed_label_mask else 0


def _get_attempt_count(log: LogSpec) -> int:
    """Return the number of draws per sample, which exceeds `log.negatives` because some are rejected."""
    return 2 * (log.negatives or 0) + 2


def _write_requests(
    context: BuildContext,
    block_index: int,
    partition_starts: IntArray,
    rank_starts: IntArray,
    rank_counts: IntArray,
    threads: int,
) -> IntArray:
    """Write a block's draws from the pool, sorted by partition, and return the bounds of each partition's rows.

    The columns are `offset`, the drawn row of the partition, and `draw_index`, which is row index × attempts + attempt.
    """
    ranks = read_pool_ranks(context, rank_starts, rank_counts)
    ranks = ranks.filter(pc.greater(ranks["earlier_count"], 0))
    row_indices, pool_indices, earlier_counts = (
        ranks[name].to_numpy()[:, None] for name in ("row_index", "pool_index", "earlier_count")
    )
    attempts = np.arange(_get_attempt_count(context.log))
    drawn_indices = _draw_integers(pool_indices << _ATTEMPT_BITS | attempts, earlier_counts).ravel()
    partitions = partition_starts[1:].searchsorted(drawn_indices, "right").astype(np.uint16)
    order = partitions.argsort(kind="stable")
    draw_indices = (row_indices * len(attempts) + attempts).ravel()
    requests = {
        "offset": (drawn_indices - partition_starts[partitions]).astype(np.uint32)[order],
        "draw_index": draw_indices.astype(np.uint32)[order],
    }
    scratch.write_table(context.get_file("requests", block_index), pa.table(requests), scratch.SLICE_BATCH_ROWS)
    return np.bincount(partitions + 1, minlength=len(partition_starts)).cumsum()


def _draw_integers(counters: IntArray, stops: IntArray) -> IntArray:
    """Return the output of the SplitMix64 generator at each of `counters`, modulo `stops`."""
    values = (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(multiplier)
    values ^= values >> np.uint64(31)
    return (values % stops.astype(np.uint64)).view(np.int64)


def _write_responses(
    context: BuildContext,
    response_index: int,
    partition_index: int,
    block_indices: IntArray,
    request_bounds: IntArray,
    threads: int,
) -> None:
    """Write the rows of a pool partition that the slices `request_bounds` of the blocks' requests refer to."""
    request_files = [context.get_file("requests", block_index) for block_index in block_indices.tolist()]
    offsets = scratch.read_file_slices(request_files, request_bounds[:, 0], request_bounds[:, 1])["offset"]
    items = scratch.read_table(context.get_file("pool", partition_index)).take(offsets)
    scratch.write_table(context.get_file("responses", response_index), items, scratch.SLICE_BATCH_ROWS)


def _select_negatives(
    context: BuildContext,
    block_index: int,
    response_indices: IntArray,
    response_starts: IntArray,
    response_counts: IntArray,
    threads: int,
) -> None:
    """Write each sample's first accepted draws, with its `row_index`. The arrays have a value per partition."""
    samples = scratch.read_table(context.get_file("samples", block_index))
    response_files = [context.get_file("responses", response_index) for response_index in response_indices.tolist()]
    items = scratch.read_file_slices(response_files, response_starts, response_starts + response_counts)
    draw_indices = scratch.read_table(context.get_file("requests", block_index))["draw_index"].to_numpy()
    attempt_count = _get_attempt_count(context.log)
    is_accepted = np.zeros((len(samples), attempt_count), bool)
    is_accepted.ravel()[draw_indices] = ~_find_positive_items(samples, draw_indices // attempt_count, items["item"])
    selected_draws = np.flatnonzero(is_accepted & (is_accepted.cumsum(1, np.uint16) <= (context.log.negatives or 0)))
    item_indices = np.empty(is_accepted.size, np.uint32)
    item_indices[draw_indices] = np.arange(len(items), dtype=np.uint32)
    negatives = items.take(item_indices[selected_draws])
    negatives = negatives.append_column("row_index", pa.array(selected_draws // attempt_count))
    scratch.write_table(context.get_file("negatives", block_index), negatives)


def _find_positive_items(samples: pa.Table, row_indices: IntArray, items: pa.ChunkedArray) -> NDArray[np.bool_]:
    """Return whether each of `items` occurs in `samples` with the user and time of its row in `row_indices`."""
    time_starts = find_timestamp_starts(samples["time"].to_numpy(), count_samples_by_user(samples)[1]).astype(np.int64)
    sample_items = pc.dictionary_encode(samples["item"].combine_chunks())
    item_count = len(sample_items.dictionary)
    item_codes = pc.index_in(items, sample_items.dictionary).fill_null(item_count).to_numpy()
    positive_keys = time_starts * (item_count + 1) + sample_items.indices.to_numpy()
    keys = time_starts[row_indices] * (item_count + 1) + item_codes
    return pc.is_in(keys, pa.array(positive_keys)).to_numpy(zero_copy_only=False)
