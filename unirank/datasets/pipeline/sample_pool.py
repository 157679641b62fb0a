"""The pool that negatives are drawn from: the items of all samples in time order, built by a distributed sample sort.

Each block is sorted into a run, the runs are cut at common splitters, and each partition merges its slices of them.
Ties are ordered by the user's hash bucket, the user and the row. A block is a range of buckets, so this equals the
order of (time, block, index in the run) for any block count, and a splitter can divide the samples of one time.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unirank.data.blocks import IntArray
from unirank.datasets import sql
from unirank.datasets.pipeline import rows, scratch
from unirank.datasets.pipeline.assembly import BuildContext
from unirank.datasets.pipeline.runner import TaskRunner
from unirank.datasets.pipeline.samples import count_samples_by_user
from unirank.datasets.pipeline.staging import HASH_BUCKET_COUNT

_QUANTILES_PER_PARTITION = 4  # of each run; a partition then exceeds the mean size by at most about a quarter


@dataclass(frozen=True)
class SamplePool:
    """The layout of the scratch tables "pool", which holds the item columns, and "pool-ranks". Both are partitioned.

    Attributes:
        slice_sizes: The number of samples by block (rows) and partition (columns).
    """

    slice_sizes: IntArray

    @property
    def partition_starts(self) -> IntArray:
        """The pool index of each partition's first sample, and then the sample count."""
        return np.concatenate([[0], self.slice_sizes.sum(0).cumsum()])


def build_sample_pool(context: BuildContext, partition_count: int, run_tasks: TaskRunner) -> SamplePool:
    """Sort the assembled samples of `context` into at most `partition_count` partitions, and return their layout."""
    block_indices = range(context.block_count)
    quantile_count = _QUANTILES_PER_PARTITION * partition_count
    tasks = [partial(_write_run, context, block_index, quantile_count) for block_index in block_indices]
    splitters = _choose_splitters(run_tasks("Sorting samples by time", tasks), partition_count)
    cuts = run_tasks("Partitioning samples", [partial(_cut_run, context, index, splitters) for index in block_indices])
    run_bounds = np.stack([bounds for bounds, _ in cuts])
    earlier_counts = np.sum([counts for _, counts in cuts], axis=0).tolist()
    merge_tasks = [
        partial(_write_partition, context, index, run_bounds[:, index : index + 2], earlier_count)
        for index, earlier_count in enumerate(earlier_counts)
    ]
    run_tasks("Merging samples by time", merge_tasks)
    scratch.delete_files(context.get_files("run"))
    return SamplePool(np.diff(run_bounds))


def read_pool_ranks(context: BuildContext, starts: IntArray, sizes: IntArray) -> pa.Table:
    """Return a block's `row_index`, `pool_index` and `earlier_count` (of strictly earlier samples), in time order.

    `starts` and `sizes` give the block's slice of each partition: the sum of the preceding blocks' rows of
    `SamplePool.slice_sizes`, and its own row.
    """
    files = [context.get_file("pool-ranks", partition_index) for partition_index in range(len(starts))]
    return scratch.read_file_slices(files, starts, starts + sizes)


def _write_run(context: BuildContext, block_index: int, quantile_count: int, threads: int) -> pa.Table:
    """Write a block's samples in pool order, and return up to `quantile_count` evenly spaced ones as splitters."""
    samples = scratch.read_table(context.get_file("samples", block_index))
    users, user_event_counts = count_samples_by_user(samples)
    tie_breakers = []
    if not context.log.has_users:  # `assign_row_user_keys` prefixed the position to the key that chose the block
        key_parts = pc.split_pattern(users, ":", max_splits=1)
        positions, users = pc.list_element(key_parts, 0).cast(pa.int64()), pc.list_element(key_parts, 1)
        tie_breakers.append(positions.to_numpy().repeat(user_event_counts))
    with sql.connect(threads) as connection:
        buckets = (rows.hash_users(connection, pa.chunked_array([users])) % HASH_BUCKET_COUNT).astype(np.uint16)
    order = np.lexsort((*tie_breakers, buckets.repeat(user_event_counts), samples["time"].to_numpy()))
    item_columns = ["item", *(feature.column for feature in context.log.items.event_features)]
    run = samples.select(["time", *item_columns]).take(order).append_column("row_index", pa.array(order))
    scratch.write_table(context.get_file("run", block_index), run, scratch.SLICE_BATCH_ROWS)
    run_indices = np.arange(0, len(run), max(math.ceil(len(run) / quantile_count), 1))
    return pa.table(
        {
            "time": run["time"].take(run_indices),
            "block_index": np.full_like(run_indices, block_index),
            "run_index": run_indices,
            "row_count": np.diff(run_indices, append=len(run)),
        }
    )


def _choose_splitters(run_quantiles: list[pa.Table], partition_count: int) -> pa.Table:
    """Return the rows of `run_quantiles` that start partitions of about equal size. The first is the first sample."""
    quantiles = pa.concat_tables(run_quantiles).sort_by("time")  # stable
    row_ends = quantiles["row_count"].to_numpy().cumsum()
    target_starts = np.arange(partition_count) * row_ends[-1] // partition_count
    return quantiles.take(np.unique(row_ends.searchsorted(target_starts, "right")))


def _cut_run(context: BuildContext, block_index: int, splitters: pa.Table, threads: int) -> tuple[IntArray, IntArray]:
    """Return the partition bounds in a block's run, and its number of samples before each splitter's time."""
    time = scratch.read_table(context.get_file("run", block_index))["time"].to_numpy()
    splitter_times, splitter_blocks = splitters["time"].to_numpy(), splitters["block_index"].to_numpy()
    earlier_counts = time.searchsorted(splitter_times)
    starts = np.select(
        [block_index < splitter_blocks, block_index > splitter_blocks],
        [time.searchsorted(splitter_times, "right"), earlier_counts],
        splitters["run_index"].to_numpy(),
    )
    return np.append(starts, len(time)), earlier_counts


def _write_partition(
    context: BuildContext, partition_index: int, run_bounds: IntArray, first_earlier_count: int, threads: int
) -> None:
    """Merge the slices `run_bounds` (start and stop by block) of the runs, and write the items and the ranks.

    `first_earlier_count` is the number of samples before the partition's first time, which may begin in a preceding
    partition. The ranks stay grouped by block, so that each block reads one slice of them.
    """
    starts, stops = run_bounds.T
    samples = scratch.read_file_slices(context.get_files("run"), starts, stops)
    order = samples["time"].to_numpy().argsort(kind="stable")
    time = samples["time"].to_numpy()[order]
    pool_indices, earlier_counts = np.empty((2, len(order)), np.int64)
    pool_indices[order] = starts.sum() + np.arange(len(order))
    earlier_counts[order] = np.where(time == time[0], first_earlier_count, starts.sum() + time.searchsorted(time))
    ranks = pa.table({"row_index": samples["row_index"], "pool_index": pool_indices, "earlier_count": earlier_counts})
    scratch.write_table(context.get_file("pool-ranks", partition_index), ranks, scratch.SLICE_BATCH_ROWS)
    items = samples.drop_columns(["time", "row_index"]).take(order)
    scratch.write_table(context.get_file("pool", partition_index), items)
