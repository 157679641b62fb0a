"""Padding batches to a static shape, so that a compiled model is not recompiled for each one."""

import dataclasses
import math

from unirank.data.batches import Batch


class BatchPadder:
    """Copies each micro-batch into static tensors of `row_count` rows. Unused rows keep old samples, with weight 0."""

    def __init__(self, row_count: int) -> None:
        self.row_count = row_count
        self.static_batch: Batch | None = None

    def pad_batch(self, batch: Batch) -> Batch:
        """Return `static_batch` filled with `batch`. It is reallocated only if it can't hold the events of `batch`."""
        tensors = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
        if self.static_batch is None or len(batch.events) > len(self.static_batch.events):
            history_length = batch.history.shape[1]
            expected_events = len(batch.events) * self.row_count / len(batch)
            # Each reallocation costs a compilation, so add a margin. Events come in windows, so the standard deviation
            # of their count is about sqrt(expected_events * history_length).
            padded_events = math.ceil(1.05 * expected_events + 2 * math.sqrt(expected_events * history_length))
            event_count = min(padded_events, 1 + self.row_count * history_length)
            sizes = dict.fromkeys(tensors, self.row_count) | {"events": event_count}
            self.static_batch = Batch(
                **{name: tensor.new_zeros(sizes[name], *tensor.shape[1:]) for name, tensor in tensors.items()}
            )
        self.static_batch.weights[len(batch) :] = 0
        for name, tensor in tensors.items():
            getattr(self.static_batch, name)[: len(tensor)] = tensor
        return self.static_batch
