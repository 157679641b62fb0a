"""Triton kernels for `windows`, several times faster on a GPU than `embedding_bag`. Each program handles one sample."""

# mypy: ignore-errors
import triton
import triton.language as tl
from torch import Tensor

_TILE_SIZE = 4096  # elements of a window that a program loads at once


@triton.jit
def _compute_tile_offsets(
    history, start, LENGTH: tl.constexpr, WIDTH: tl.constexpr, BLOCK_SLOTS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
):
    """Return the offsets and mask of a tile of slots in [B, L], then those of its events in [E, C]."""
    slot, column = start + tl.arange(0, BLOCK_SLOTS), tl.arange(0, BLOCK_COLUMNS)
    slot_offsets = tl.program_id(0).to(tl.int64) * LENGTH + slot
    event = tl.load(history + slot_offsets, mask=slot < LENGTH, other=0)
    event_mask = (event[:, None] > 0) & (column[None, :] < WIDTH)
    return slot_offsets, slot < LENGTH, event[:, None] * WIDTH + column[None, :], event_mask


@triton.jit
def _compute_row_offsets(WIDTH: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    """Return the offsets and mask of this program's row in [B, C]."""
    column = tl.arange(0, BLOCK_COLUMNS)
    return tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH


@triton.jit
def _dot_kernel(
    events,
    history,
    query,
    out,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    row_offsets, row_mask = _compute_row_offsets(WIDTH, BLOCK_COLUMNS)
    vector = tl.load(query + row_offsets, mask=row_mask, other=0)
    for start in range(0, LENGTH, BLOCK_SLOTS):
        slot_offsets, slot_mask, event_offsets, event_mask = _compute_tile_offsets(
            history, start, LENGTH, WIDTH, BLOCK_SLOTS, BLOCK_COLUMNS
        )
        tl.store(
            out + slot_offsets,
            tl.sum(tl.load(events + event_offsets, mask=event_mask, other=0) * vector[None, :], 1),
            mask=slot_mask,
        )


@triton.jit
def _sum_kernel(
    events,
    history,
    weights,
    out,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    total = tl.zeros([BLOCK_SLOTS, BLOCK_COLUMNS], out.dtype.element_ty)
    for start in range(0, LENGTH, BLOCK_SLOTS):
        slot_offsets, slot_mask, event_offsets, event_mask = _compute_tile_offsets(
            history, start, LENGTH, WIDTH, BLOCK_SLOTS, BLOCK_COLUMNS
        )
        total += (
            tl.load(events + event_offsets, mask=event_mask, other=0)
            * tl.load(weights + slot_offsets, mask=slot_mask, other=0)[:, None]
        )
    row_offsets, row_mask = _compute_row_offsets(WIDTH, BLOCK_COLUMNS)
    tl.store(out + row_offsets, tl.sum(total, 0), mask=row_mask)


@triton.jit
def _scatter_kernel(
    vectors,
    history,
    weights,
    out,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    row_offsets, row_mask = _compute_row_offsets(WIDTH, BLOCK_COLUMNS)
    vector = tl.load(vectors + row_offsets, mask=row_mask, other=0)
    for start in range(0, LENGTH, BLOCK_SLOTS):
        slot_offsets, slot_mask, event_offsets, event_mask = _compute_tile_offsets(
            history, start, LENGTH, WIDTH, BLOCK_SLOTS, BLOCK_COLUMNS
        )
        weight = tl.load(weights + slot_offsets, mask=slot_mask, other=0)
        tl.atomic_add(out + event_offsets, weight[:, None] * vector[None, :], mask=event_mask, sem="relaxed")


def _launch_kernel(kernel, rows: Tensor, history: Tensor, operand: Tensor, out: Tensor) -> Tensor:
    if history.numel():
        block_columns = triton.next_power_of_2(rows.shape[1])
        sizes = (history.shape[1], rows.shape[1], max(_TILE_SIZE // block_columns, 1), block_columns)
        kernel[(len(history),)](rows.contiguous(), history.contiguous(), operand.contiguous(), out, *sizes)
    return out


def launch_dot(events: Tensor, history: Tensor, query: Tensor) -> Tensor:
    """Compute `windows.window_dot`, with the same arguments, on CUDA tensors."""
    return _launch_kernel(_dot_kernel, events, history, query, events.new_empty(history.shape))


def launch_sum(events: Tensor, history: Tensor, weights: Tensor) -> Tensor:
    """Compute `windows.window_sum`, with the same arguments, on CUDA tensors."""
    return _launch_kernel(_sum_kernel, events, history, weights, events.new_zeros(len(history), events.shape[1]))


def launch_scatter(events: Tensor, history: Tensor, weights: Tensor, vectors: Tensor) -> Tensor:
    """Compute `windows.window_scatter`, with the same arguments, on CUDA tensors."""
    return _launch_kernel(_scatter_kernel, vectors, history, weights, events.new_zeros(events.shape))
