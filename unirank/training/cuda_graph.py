"""Replaying a whole update as one CUDA graph. Otherwise kernel launches dominate the step time of a small model."""

from collections.abc import Iterable

import torch
from torch import Tensor

from unirank.data.batches import Batch
from unirank.distributed import DistributedContext
from unirank.training.cost import Cost
from unirank.training.ranker import Ranker
from unirank.training.step import Learner

_WARM_UP_STEPS = 2  # they compile, tune kernels and create the optimizer's state, none of which can be captured
_MAX_MEMORY_FRACTION = 1 / 8  # of free memory; a graph has a private memory pool, so only a small step is captured


def can_use_cuda_graph(ranker: Ranker, context: DistributedContext, cost: Cost, row_count: int) -> bool:
    """Return whether an update of `ranker` on `row_count` rows can be captured.

    That needs a single GPU worker in `context`, a capturable optimizer, and small activations according to `cost`.
    """
    return (
        context.device.type == "cuda"
        and context.world_size == 1
        and ranker.recipe.training.optimizer in ("adamw", "rmsprop")  # the others synchronize with the host
        and cost.activation_bytes * row_count <= _MAX_MEMORY_FRACTION * torch.cuda.mem_get_info(context.device)[0]
    )


class CudaGraphLearner(Learner):
    """Captures an update of one micro-batch and replays it on new data. Larger updates fall back to `Learner`."""

    def __init__(self, ranker: Ranker, context: DistributedContext, compiled_batch_size: int) -> None:
        super().__init__(ranker, context, compiled_batch_size)
        self._loss_scale = torch.zeros((), device=context.device)
        self._static_batch: Batch | None = None
        self._static_batch_steps = 0
        self._capture: tuple[torch.cuda.CUDAGraph, Tensor] | None = None  # the graph and its static loss

    def update(self, micro_batches: Iterable[Batch], local_row_count: int, global_row_count: int) -> Tensor:
        """See `Learner.update`. When the padded batch is reallocated, the warm-up and the capture are repeated."""
        batches = list(micro_batches)
        if len(batches) > 1:
            return super().update(batches, local_row_count, global_row_count)
        assert self.padder
        batch = self.padder.pad_batch(batches[0])
        self._loss_scale.fill_(1 / global_row_count)
        if batch is not self._static_batch:
            self._static_batch, self._static_batch_steps, self._capture = batch, 0, None
        self._static_batch_steps += 1
        if self._static_batch_steps <= _WARM_UP_STEPS:
            return self._run_step(batch)
        if self._capture is None:
            graph = torch.cuda.CUDAGraph()
            # The thread that prefetches the next buffer may use the device during the capture.
            with self.dense_optimizer.allow_capture(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._capture = graph, self._run_step(batch)
        graph, static_loss = self._capture
        graph.replay()
        return static_loss.clone()

    def _run_step(self, batch: Batch) -> Tensor:
        loss = self._accumulate_gradients(batch, self._loss_scale, synchronize=True)
        self._step_optimizers()
        return loss
