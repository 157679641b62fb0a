"""A worker's rank and device in a data-parallel run, and the collectives that training and evaluation use."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class DistributedContext:
    """One worker's view of the process group. Every worker must call the same collectives in the same order."""

    device: torch.device = torch.device("cpu")
    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_process_group(cls, device: torch.device) -> "DistributedContext":
        """Return the context of the default process group on `device`, or a single-worker one if there is no group."""
        return cls(device, dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls(device)

    def all_gather_rows(self, *tensors: Tensor) -> list[Tensor]:
        """Return each of `tensors` concatenated over all workers, in rank order.

        The row count may differ between workers, but must be the same for all `tensors` of one worker.
        """
        if self.world_size == 1:
            return list(tensors)
        row_counts = self.all_gather_int(len(tensors[0])).tolist()
        gathered = []
        for tensor in tensors:
            padded = tensor.new_empty(max(row_counts), *tensor.shape[1:])
            padded[: len(tensor)] = tensor
            shards = [torch.empty_like(padded) for _ in row_counts]
            dist.all_gather(shards, padded)
            gathered.append(torch.cat([shard[:count] for shard, count in zip(shards, row_counts, strict=True)]))
        return gathered

    def all_reduce_sum[Number: np.number[Any]](self, values: npt.NDArray[Number]) -> npt.NDArray[Number]:
        """Return the elementwise sum of `values` over all workers."""
        if self.world_size == 1:
            return values
        tensor = torch.tensor(values, device=self.device)
        dist.all_reduce(tensor)
        return tensor.cpu().numpy()

    def all_gather_int(self, value: int) -> npt.NDArray[np.int64]:
        """Return every worker's `value`, indexed by rank."""
        values = np.zeros(self.world_size, dtype=np.int64)
        values[self.rank] = value
        return self.all_reduce_sum(values)
