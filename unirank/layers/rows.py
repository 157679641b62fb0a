"""Gathering table rows, and the sum by id that is its gradient."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


def allocate_table(row_count: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialized [`row_count`, `width`] tensor of `dtype` on `device`.

    On a CPU, NumPy allocates it: unlike torch, it requests huge pages from Linux, which speed up random row access.
    """
    if device.type == "cpu":
        return torch.from_numpy(np.empty((row_count, width * dtype.itemsize), np.uint8)).view(dtype)
    return torch.empty(row_count, width, dtype=dtype, device=device)


def gather_rows(table: Tensor, index: Tensor) -> Tensor:
    """Return `table[index]` for a 2-D `table`, using the fastest kernels. It is deterministic on a CPU."""
    if table.is_cuda:
        return F.embedding(index, table)
    return table.index_select(0, index.flatten()).view(*index.shape, table.shape[1])


def gather_embedding_rows(table: Tensor, index: Tensor) -> Tensor:
    """Return `table[index]` for a narrow `table` and a 1-D `index`, outside autograd and compiled code."""
    if table.is_cuda:  # a row gather uses a thread block per row; at width 16, an elementwise one is far faster
        return table[index.long()[:, None], torch.arange(table.shape[1], device=table.device)]
    return table.index_select(0, index)


def sum_rows_by_id(ids: Tensor, rows: Tensor, *, max_unique_ids: int | None = None) -> tuple[Tensor, Tensor]:
    """Return the sorted unique `ids`, and the deterministic sum of `rows` for each.

    Shapes must be static during CUDA graph capture, so both results are then zero-padded to `max_unique_ids`.
    """
    if ids.is_cpu:  # one sort gives both results, in half the time of `unique` and `index_add`
        sorted_ids, order = ids.sort(stable=True)
        unique_ids, counts = sorted_ids.unique_consecutive(return_counts=True)
        return unique_ids, F.embedding_bag(order, rows, counts.cumsum(0) - counts, mode="sum")
    if max_unique_ids and torch.cuda.is_current_stream_capturing():
        sorted_ids, order = ids.sort()
        rank = (sorted_ids.diff(prepend=sorted_ids[:1]) > 0).cumsum(0)
        unique_ids = ids.new_zeros(max_unique_ids).scatter_(0, rank, sorted_ids)
        inverse_index = torch.empty_like(rank).scatter_(0, order, rank)
    else:
        unique_ids, inverse_index = ids.unique(return_inverse=True)
    return unique_ids, torch.ops.aten.embedding_dense_backward(rows, inverse_index, len(unique_ids), -1, False)
