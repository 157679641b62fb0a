"""One update: gradients summed over micro-batches and workers, then a single step of each optimizer."""

from collections.abc import Iterable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from unirank.data.batches import Batch
from unirank.data.synthetic import build_worst_case_batch
from unirank.distributed import DistributedContext
from unirank.layers.embeddings import RowGradient
from unirank.training.dense_optimizers import build_dense_optimizer
from unirank.training.fixed_shape import BatchPadder
from unirank.training.loss import SummedLoss
from unirank.training.ranker import Ranker
from unirank.training.sparse_adagrad import SparseAdagrad

BackwardResult = tuple[Tensor, list[RowGradient]]  # a micro-batch's loss, and its gradient of each embedding table


class Learner:
    """Owns the optimizers of a ranker. An update does not depend on how workers and micro-batches divide its rows.

    Args:
        ranker: The model and embedding tables to update in place.
        context: This worker's rank and device. With several workers, the model is wrapped in DDP.
        compiled_batch_size: If not 0, the micro-batch size to compile the model for. Smaller ones are padded.
    """

    def __init__(self, ranker: Ranker, context: DistributedContext, compiled_batch_size: int = 0) -> None:
        self.ranker, self.context, self.settings = ranker, context, ranker.recipe.training
        self.loss_module: nn.Module = SummedLoss(ranker.model, ranker.bf16)
        self.padder = BatchPadder(compiled_batch_size) if compiled_batch_size else None
        if self.padder:
            self.loss_module.compile(dynamic=False)
        if context.world_size > 1:
            self.loss_module = DistributedDataParallel(
                self.loss_module, broadcast_buffers=False, gradient_as_bucket_view=True
            )
        self.parameters = list(ranker.model.parameters())
        self.dense_optimizer = build_dense_optimizer(ranker.model, self.settings)
        learning_rate = self.settings.embedding_learning_rate
        self.sparse_optimizers = [SparseAdagrad(table, learning_rate, context) for table in ranker.embeddings.weights]

    def update(self, micro_batches: Iterable[Batch], local_row_count: int, global_row_count: int) -> Tensor:
        """Take one optimizer step, and return this worker's summed loss without synchronizing with the device.

        `micro_batches` hold this worker's `local_row_count` of the batch's `global_row_count` rows.
        """
        total_loss = torch.zeros((), device=self.context.device)
        # Dense and sparse gradients are then both averaged over workers.
        loss_scale = self.context.world_size / global_row_count
        if local_row_count == 0:  # a worker without rows must still join every collective
            dummy_batch = build_worst_case_batch(self.ranker.schema, 1, self.ranker.history_length, self.context.device)
            dummy_batch.weights.zero_()
            micro_batches, local_row_count = [dummy_batch], 1
        remaining_rows = local_row_count
        for batch in micro_batches:
            remaining_rows -= len(batch)
            total_loss += self._accumulate_gradients(
                self.padder.pad_batch(batch) if self.padder else batch, loss_scale, synchronize=remaining_rows == 0
            )
        self._step_optimizers()
        return total_loss

    def _accumulate_gradients(self, batch: Batch, loss_scale: Tensor | float, *, synchronize: bool) -> Tensor:
        module = self.loss_module
        with module.no_sync() if isinstance(module, DistributedDataParallel) and not synchronize else nullcontext():
            loss, table_gradients = self._run_backward(module, batch, loss_scale)
        self._add_table_gradients(table_gradients)
        return loss

    def _run_backward(self, loss_module: nn.Module, batch: Batch, loss_scale: Tensor | float) -> BackwardResult:
        inputs, lookups = self.ranker.embeddings(batch)
        loss = loss_module(inputs, batch.labels, batch.weights)
        (loss * loss_scale).backward()
        return loss.detach(), [lookup.compute_gradient() for lookup in lookups]

    def _add_table_gradients(self, gradients: list[RowGradient]) -> None:
        for optimizer, gradient in zip(self.sparse_optimizers, gradients, strict=True):
            optimizer.add_gradient(gradient)

    def _step_optimizers(self) -> None:
        nn.utils.clip_grad_norm_(self.parameters, self.settings.clip_norm)
        self.dense_optimizer.step()
        self.dense_optimizer.zero_grad()
        for optimizer in self.sparse_optimizers:
            optimizer.step()
