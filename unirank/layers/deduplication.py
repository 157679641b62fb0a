"""Exact optimizations with data-dependent shapes: deduplicating windows, and skipping padding.

They apply in eager mode only. Compiled code, CUDA graphs and meta tensors need static shapes, and compute every row.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from unirank.layers.rows import gather_rows

# Above these fractions of rows left to compute, gathering them costs more than it saves.
_MAX_UNIQUE_FRACTION = 0.9
_MAX_VALID_FRACTION = 0.75


def allows_dynamic_shapes(tensor: Tensor) -> bool:
    """Return whether shapes may depend on the values of `tensor`: not if compiled, captured or on meta."""
    if torch.compiler.is_compiling() or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _round_up_size(size: int) -> int:
    """Round `size` up to four significant bits, because matmul libraries build a kernel for each new shape."""
    step = 1 << max(size.bit_length() - 4, 0)
    return -(-size // step) * step


class Repeats(NamedTuple):
    """The duplicates among B rows, as in `torch.unique`. Without duplicates, its methods are the identity."""

    unique_index: Tensor | None = None  # [W]: the index of one row per group of duplicates
    inverse_index: Tensor | None = None  # [B]: each row's group, an index into `unique_index`

    @classmethod
    def from_rows(cls, windows: Tensor, *extra_keys: Tensor) -> "Repeats":
        """Find the rows that are equal in the event indices `windows` [B, L] and in all `extra_keys` [B, C].

        The result is empty if shapes must be static, or if there are too few duplicates to save time.
        """
        if not allows_dynamic_shapes(windows) or not windows.numel():
            return cls()
        # Sorting by a checksum makes equal rows adjacent. A collision can only leave some duplicates undetected.
        checksums = (windows * torch.arange(1, windows.shape[1] + 1, device=windows.device) ** 5).sum(1)
        order = checksums.argsort(stable=True)
        differs = order.new_zeros(len(order) - 1, dtype=torch.bool)
        for key in (windows, *extra_keys):
            sorted_key = key.detach().index_select(0, order)
            differs |= (sorted_key[1:] != sorted_key[:-1]).any(1)
        is_group_start = torch.cat([differs.new_ones(1), differs])
        unique_index = order[is_group_start]
        if (size := _round_up_size(len(unique_index))) > _MAX_UNIQUE_FRACTION * len(windows):
            return cls()
        inverse_index = torch.empty_like(order).scatter_(0, order, is_group_start.cumsum(0) - 1)
        return cls(torch.cat([unique_index, unique_index.new_zeros(size - len(unique_index))]), inverse_index)

    @property
    def has_duplicates(self) -> bool:
        """Whether any rows are deduplicated."""
        return self.unique_index is not None

    def select_unique(self, x: Tensor) -> Tensor:
        """Select one row of `x` per group of duplicates: [B, ...] -> [W, ...]."""
        return x if self.unique_index is None else _gather_samples(x, self.unique_index)

    def each(self, x: Tensor) -> Tensor:
        """Expand `x` to all rows, by copying each group's row to its members: [W, ...] -> [B, ...]."""
        return x if self.inverse_index is None else _gather_samples(x, self.inverse_index)


NO_REPEATS = Repeats()


def _gather_samples(x: Tensor, index: Tensor) -> Tensor:
    if not x.is_floating_point() or not x.numel():
        return x.index_select(0, index)
    return gather_rows(x.reshape(len(x), -1), index).view(len(index), *x.shape[1:])


def count_needed_slots(history: Tensor) -> int:
    """Return a number of trailing slots of `history` [B, L] that covers every event.

    On a GPU it is L, because counting would force a synchronization.
    """
    length = history.shape[1]
    if not (history.is_cpu and allows_dynamic_shapes(history) and history.numel()) or history[:, 0].any():
        return length
    padding_length = int((history.amax(0).cumsum(0) == 0).sum())
    return min(_round_up_size(max(length - padding_length, 1)), length)


def apply_to_valid_rows(function: Callable[[Tensor], Tensor], x: Tensor, valid_mask: Tensor) -> Tensor:
    """Apply the row-wise `function` to `x` [..., D]. The result is unspecified where `valid_mask` is false."""
    if not (x.is_cpu and allows_dynamic_shapes(x)):
        return function(x)
    size = _round_up_size(int(valid_mask.sum()))
    if not 0 < size < _MAX_VALID_FRACTION * valid_mask.numel():
        return function(x)
    index = valid_mask.flatten().argsort(descending=True, stable=True)[:size]
    y = function(x.flatten(0, -2).index_select(0, index))
    return y.new_zeros(valid_mask.numel(), y.shape[1]).index_copy_(0, index, y).unflatten(0, valid_mask.shape)
