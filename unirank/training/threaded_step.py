"""Running micro-batches concurrently, one per CPU thread. On a few cores that is faster than intra-op parallelism."""

import copy
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from unirank.data.batches import Batch
from unirank.data.threads import create_single_thread_executor
from unirank.distributed import DistributedContext
from unirank.models.registry import MODELS
from unirank.training.ranker import Ranker
from unirank.training.recipe import Recipe
from unirank.training.step import BackwardResult, Learner

CONCURRENT_MICRO_BATCHES = 2  # all threads together hold as many rows as this many maximum-size micro-batches
_MAX_THREADS = 4  # they contend for the GIL
# Each replica has its own dense gradients. A model above this limit has large operators, which parallelize well.
_MAX_REPLICA_GRADIENT_ELEMENTS = 2**25


def choose_thread_count(recipe: Recipe, available_threads: int, dense_parameters: int) -> int:
    """Return the number of threads that run micro-batches on a single CPU worker: `available_threads`, or 1.

    It is 1 if `recipe` has dropout or a custom model, which may be stateful, since the result would then depend on
    thread timing. It is also 1 with many threads, or if their gradients of `dense_parameters` weights would be large.
    """
    is_deterministic = recipe.model in MODELS and not recipe.architecture.get_effective_values().get("dropout")
    replica_gradient_elements = (available_threads - 1) * dense_parameters
    is_within_limits = available_threads <= _MAX_THREADS and replica_gradient_elements <= _MAX_REPLICA_GRADIENT_ELEMENTS
    return available_threads if is_deterministic and is_within_limits else 1


class ThreadedLearner(Learner):
    """Assigns micro-batches round-robin to `thread_count` threads, and sums their gradients in a fixed order."""

    def __init__(self, ranker: Ranker, context: DistributedContext, thread_count: int) -> None:
        super().__init__(ranker, context)
        self._replicas = [_build_replica(self.loss_module) for _ in range(thread_count - 1)]
        self._executors = [create_single_thread_executor() for _ in range(thread_count)]

    def update(self, micro_batches: Iterable[Batch], local_row_count: int, global_row_count: int) -> Tensor:
        """See `Learner.update`, which runs the update if it has fewer `micro_batches` than there are threads."""
        batches, thread_count = list(micro_batches), len(self._executors)
        if len(batches) < thread_count:
            return super().update(batches, local_row_count, global_row_count)
        modules = [self.loss_module, *self._replicas]
        futures = [
            executor.submit(self._run_micro_batches, module, batches[index::thread_count], 1 / global_row_count)
            for index, (executor, module) in enumerate(zip(self._executors, modules, strict=True))
        ]
        results = [result for future in futures for result in future.result()]
        for replica in self._replicas:
            for parameter, replica_parameter in zip(self.parameters, replica.parameters(), strict=True):
                if (gradient := replica_parameter.grad) is not None:
                    parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
            replica.zero_grad()
        for _, table_gradients in results:
            self._add_table_gradients(table_gradients)
        self._step_optimizers()
        return sum((loss for loss, _ in results[1:]), results[0][0])

    def _run_micro_batches(
        self, module: nn.Module, batches: Sequence[Batch], loss_scale: float
    ) -> list[BackwardResult]:
        return [self._run_backward(module, batch, loss_scale) for batch in batches]


def _build_replica(module: nn.Module) -> nn.Module:
    """Return a copy of `module` that shares its weights and buffers, and has separate gradients."""
    memo = {id(buffer): buffer for buffer in module.buffers()}
    memo |= {id(weight): nn.Parameter(weight.detach(), weight.requires_grad) for weight in module.parameters()}
    return copy.deepcopy(module, memo).train()
