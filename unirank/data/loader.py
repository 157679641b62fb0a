"""Loading one worker's training rows for a round as micro-batches, while the next buffer is prefetched."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from unirank.data.batches import Batch, Buffer
from unirank.data.blocks import BlockReader
from unirank.data.sampling import Schedule
from unirank.data.schema import Schema
from unirank.data.threads import create_single_thread_executor


def prefetch_items[T](items: Iterator[T]) -> Iterator[T]:
    """Yield `items`, producing each in a background thread while the previous one is in use. None ends the stream."""
    with create_single_thread_executor() as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item


def load_round_buffers(
    schedule: Schedule,
    round_index: int,
    rank: int,
    read_blocks: BlockReader,
    schema: Schema,
    device: torch.device,
    skip_rows: int = 0,
) -> Iterator[tuple[Buffer, Tensor]]:
    """Yield each buffer of worker `rank` in round `round_index` of `schedule`, with its rows in training order.

    The blocks, which follow `schema`, come from `read_blocks` and are moved to `device`. The first `skip_rows` rows
    are omitted, and the blocks of a buffer that is skipped entirely are not read.
    """
    groups = schedule.get_buffer_blocks(round_index, rank)
    while skip_rows and groups and skip_rows >= (row_count := len(schedule.get_sample_order(round_index, groups[0]))):
        groups, skip_rows = groups[1:], skip_rows - row_count
    blocks = read_blocks(list(itertools.chain(*groups)))
    for group in groups:
        buffer = Buffer(list(itertools.islice(blocks, len(group))), schema, device)
        yield buffer, buffer.get_training_rows(schedule.get_sample_order(round_index, group)[skip_rows:])
        skip_rows = 0


class BatchLoader:
    """Splits `buffers` into micro-batches of at most `micro_batch_size` samples with `history_length` history slots."""

    def __init__(self, buffers: Iterator[tuple[Buffer, Tensor]], history_length: int, micro_batch_size: int) -> None:
        self._buffers = prefetch_items(buffers)
        self._history_length, self._micro_batch_size = history_length, micro_batch_size
        self._remaining_rows = torch.empty(0)

    def take_rows(self, row_count: int) -> Iterator[Batch]:
        """Yield the next `row_count` rows as micro-batches, which have near-equal sizes within a buffer."""
        while row_count:
            while not len(self._remaining_rows):
                self._buffer, self._remaining_rows = next(self._buffers)
            rows, self._remaining_rows = self._remaining_rows[:row_count], self._remaining_rows[row_count:]
            row_count -= len(rows)
            for chunk in rows.tensor_split(math.ceil(len(rows) / self._micro_batch_size)):
                yield self._buffer.gather_batch(chunk, self._history_length)
