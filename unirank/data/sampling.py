"""The sample order of one epoch: five rounds, each ending on a uniform sample of all users' training rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unirank.data.blocks import BlockCounts, IntArray

ROUND_ENDS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1.0)  # the fraction of the epoch that is complete after each round
ROUND_COUNT = len(ROUND_ENDS)
BUFFER_BLOCKS = 8  # the blocks that are shuffled together; each holds about a million events at most

_ROUND_STREAM, _BLOCK_STREAM, _BUFFER_STREAM = range(3)  # independent random streams, one for each shuffle


def shard_blocks(row_counts: Sequence[int], world_size: int) -> list[list[int]]:
    """Return the block indices of each of `world_size` workers, balanced by `row_counts`, omitting empty blocks."""
    shards: list[list[int]] = [[] for _ in range(world_size)]
    shard_sizes = np.zeros(world_size, dtype=np.int64)
    for block in sorted(np.flatnonzero(row_counts).tolist(), key=lambda block: -row_counts[block]):
        rank = int(shard_sizes.argmin())
        shards[rank].append(block)
        shard_sizes[rank] += row_counts[block]
    return [sorted(shard) for shard in shards]


@dataclass(frozen=True)
class Schedule:
    """The assignment of training rows to rounds, steps and workers.

    It depends only on the manifest's counts and these fields, so every worker computes it without communication.
    """

    blocks: Sequence[BlockCounts]
    seed: int
    batch_size: int  # global, over all workers
    world_size: int = 1
    run_length: int = 1  # the consecutive samples that the shuffles keep together

    def get_step_sizes(self, round_index: int) -> IntArray:
        """Return the row counts of round `round_index` as a steps × workers array.

        The rows are spread evenly over the steps, so there is no small last batch with a noisy gradient.
        """
        worker_rows = np.array(
            [sum(len(self._get_round_range(block, round_index)) for block in shard) for shard in self._get_shards()]
        )
        step_count = math.ceil(worker_rows.sum() / self.batch_size)
        # Assign remainder rows round-robin, continuing from one worker to the next, so step sizes differ by at most 1.
        offsets = np.concatenate([[0], worker_rows.cumsum()])
        return np.diff((offsets + np.arange(step_count)[::-1, None]) // max(step_count, 1), axis=1)

    @property
    def step_count(self) -> int:
        """The number of optimizer steps in all rounds."""
        return sum(len(self.get_step_sizes(round_index)) for round_index in range(ROUND_COUNT))

    def get_buffer_blocks(self, round_index: int, rank: int) -> list[list[int]]:
        """Return the block indices of each buffer of worker `rank` in round `round_index`, in loading order."""
        shard = self._create_rng(_BLOCK_STREAM, round_index, rank).permutation(self._get_shards()[rank])
        if not len(shard):
            return []
        return [group.tolist() for group in np.array_split(shard, math.ceil(len(shard) / BUFFER_BLOCKS))]

    def get_sample_order(self, round_index: int, blocks: Sequence[int]) -> IntArray:
        """Return the shuffled samples of round `round_index`, as indices into the joined training rows of `blocks`."""
        block_samples, is_run_start, offset = [], [], 0
        for block in blocks:
            row_count, round_range = self.blocks[block].samples["train"], self._get_round_range(block, round_index)
            rng = self._create_rng(_ROUND_STREAM, block)
            indices = _shuffle_runs(np.arange(0, row_count, self.run_length), row_count, rng)
            indices = indices[round_range.start : round_range.stop]
            is_run_start.append(np.diff(indices // self.run_length, prepend=-1) != 0)
            block_samples.append(indices + offset)
            offset += row_count
        run_starts, samples = np.flatnonzero(np.concatenate(is_run_start)), np.concatenate(block_samples)
        rng = self._create_rng(_BUFFER_STREAM, round_index, blocks[0])
        return samples[_shuffle_runs(run_starts, len(samples), rng)]

    def _get_shards(self) -> list[list[int]]:
        return shard_blocks([block.samples["train"] for block in self.blocks], self.world_size)

    def _get_round_range(self, block: int, round_index: int) -> range:
        row_count = self.blocks[block].samples["train"]
        return range(int(row_count * (0, *ROUND_ENDS)[round_index]), int(row_count * ROUND_ENDS[round_index]))

    def _create_rng(self, stream: int, *keys: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream, *keys])


def _shuffle_runs(run_starts: IntArray, row_count: int, rng: np.random.Generator) -> IntArray:
    """Return a permutation of `range(row_count)` in which the runs that begin at `run_starts` stay contiguous."""
    order = rng.permutation(len(run_starts))
    lengths = np.diff(run_starts, append=row_count)[order]
    return np.arange(row_count) + np.repeat(run_starts[order] - (lengths.cumsum() - lengths), lengths)
