"""Row-sparse Adagrad, the optimizer of the embedding tables."""

import torch
from torch import Tensor

from unirank.distributed import DistributedContext
from unirank.layers.embeddings import RowGradient
from unirank.layers.rows import allocate_table, gather_embedding_rows, sum_rows_by_id

ADAGRAD_EPSILON = 1e-10


class SparseAdagrad:
    """Adagrad on `table` that updates, and exchanges between the workers of `context`, only the rows that were read.

    It equals dense Adagrad exactly, because each row's gradient is summed over all micro-batches and workers before it
    is squared.
    """

    def __init__(self, table: Tensor, learning_rate: float, context: DistributedContext) -> None:
        self.table, self.learning_rate, self.context = table, learning_rate, context
        self.squared_gradient_sums = allocate_table(len(table), table.shape[1], table.dtype, table.device).zero_()
        self._pending: list[RowGradient] = []

    def add_gradient(self, gradient: RowGradient) -> None:
        """Accumulate one micro-batch's `gradient` for the next `step`."""
        self._pending.append(gradient)

    def step(self) -> None:
        """Apply the accumulated gradients, averaged over workers as DDP does for dense weights. It is a collective."""
        ids, gradient = self._pending[0]
        if len(self._pending) > 1:
            ids, gradient = sum_rows_by_id(*(torch.cat(tensors) for tensors in zip(*self._pending, strict=True)))
        self._pending.clear()
        if self.context.world_size > 1:
            ids, gradient = sum_rows_by_id(*self.context.all_gather_rows(ids, gradient / self.context.world_size))
        ids, gradient = ids[1:].long(), gradient[1:]  # the padding row stays zero
        squared_sums = gather_embedding_rows(self.squared_gradient_sums, ids).addcmul_(gradient, gradient)
        self.squared_gradient_sums.index_copy_(0, ids, squared_sums)
        rows = gather_embedding_rows(self.table, ids)
        rows.addcdiv_(gradient, squared_sums.sqrt_().add_(ADAGRAD_EPSILON), value=-self.learning_rate)
        self.table.index_copy_(0, ids, rows)
