"""Choosing the micro-batch size, which affects memory and speed but never the update."""

import math

import torch

from unirank.data.synthetic import build_worst_case_batch
from unirank.errors import UniRankError
from unirank.training.cost import Cost, measure_run_activation_bytes
from unirank.training.loss import SummedLoss
from unirank.training.ranker import Ranker

CPU_ACTIVATION_BYTES = 2**28  # beyond this, a CPU gains little from a larger micro-batch
# The maximum assumed memory saving from shared history events. Windows overlap less if few events are samples.
_MAX_SHARING_FACTOR = 4
_GPU_RESERVE_FRACTION = 0.15  # of the free memory, for block buffers and fragmentation


def get_cpu_activation_budget(cost: Cost) -> int:
    """Return the activation bytes that a CPU micro-batch of a model with `cost` may use.

    Each micro-batch also reads the weights and adds to their gradients, so a larger model gets a larger budget.
    """
    return max(CPU_ACTIVATION_BYTES, 16 * cost.dense_parameters, cost.activation_bytes)


def find_max_micro_batch_size(ranker: Ranker, cost: Cost, requested_size: int, reserved_bytes: int = 0) -> int:
    """Return the largest micro-batch size that fits this worker. It calls no collective and changes no weight.

    Args:
        ranker: The model. On a GPU, the size is halved until a trial backward pass of it succeeds.
        cost: Its cost, from `measure_cost`.
        requested_size: The upper limit. On a CPU, it is returned unchanged if the `micro_batch` setting is given.
        reserved_bytes: The GPU memory to leave free for later allocations.

    Raises:
        UniRankError: If not even one sample fits in GPU memory.
    """
    device = ranker.device
    if device.type != "cuda":
        if ranker.recipe.training.micro_batch:
            return requested_size
        return min(requested_size, _estimate_cpu_micro_batch_size(ranker, cost))
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    process_limit = torch.cuda.get_per_process_memory_fraction(device) * total_bytes
    available_bytes = int(min(free_bytes, process_limit - torch.cuda.memory_reserved(device)))
    reserved_bytes += int(available_bytes * _GPU_RESERVE_FRACTION)
    size = requested_size
    while size > 1 and size * cost.activation_bytes > 4 * available_bytes:  # too large even in bf16: skip the trial
        size = math.ceil(size / 2)
    while not _fits_in_gpu_memory(ranker, size, reserved_bytes):
        if size == 1:
            raise UniRankError(
                f"The model {ranker.recipe.model} does not fit in GPU memory, even with micro_batch=1."
                "\nReduce its width, depth or length."
            )
        size = math.ceil(size / 2)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return size


def _estimate_cpu_micro_batch_size(ranker: Ranker, cost: Cost) -> int:
    sample_bytes = cost.activation_bytes
    if ranker.recipe.training.run_length > 1:
        shared_bytes = measure_run_activation_bytes(ranker.recipe, ranker.schema)
        sample_bytes = max(shared_bytes, sample_bytes // _MAX_SHARING_FACTOR)
    return get_cpu_activation_budget(cost) // max(sample_bytes, 1)


def _fits_in_gpu_memory(ranker: Ranker, row_count: int, reserved_bytes: int) -> bool:
    try:
        _reservation = torch.empty(reserved_bytes, dtype=torch.uint8, device=ranker.device)
        batch = build_worst_case_batch(ranker.schema, row_count, ranker.history_length, ranker.device)
        SummedLoss(ranker.model, ranker.bf16)(ranker.embeddings(batch)[0], batch.labels, batch.weights).backward()
    except torch.OutOfMemoryError:
        return False
    finally:
        ranker.zero_grad()
    return True
