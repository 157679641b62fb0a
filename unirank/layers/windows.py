"""Custom operators on history windows that index the unique events in place and never materialize [B, L, C].

`events` is [E, C], with a zero row 0 for padding that gets no gradient. `history` is [B, L] indices into `events`. The
gradients of `window_dot` and `window_sum` are computed with these same operators.
"""

import importlib.util
import os
import shutil
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.flop_counter import register_flop_formula


@torch.library.custom_op("unirank::window_dot", mutates_args=())
def window_dot(events: Tensor, history: Tensor, query: Tensor) -> Tensor:
    """Return the dot product of each slot's event with its sample's row of `query` [B, C], as [B, L]."""
    return _compute_embedding_bag_weight_gradient(events, history, query)


@torch.library.custom_op("unirank::window_sum", mutates_args=())
def window_sum(events: Tensor, history: Tensor, weights: Tensor) -> Tensor:
    """Return the sum of each sample's events, weighted by `weights` [B, L], as [B, C]."""
    index, offsets = history.flatten(), _compute_window_offsets(history)
    return F.embedding_bag(index, events.detach(), offsets, mode="sum", per_sample_weights=weights.detach().flatten())


@torch.library.custom_op("unirank::window_scatter", mutates_args=())
def window_scatter(events: Tensor, history: Tensor, weights: Tensor, vectors: Tensor) -> Tensor:
    """Return [E, C]: each slot adds its entry of `weights` times its sample's row of `vectors` to its event."""
    sorted_events, slot_order = history.flatten().int().sort(stable=True)
    if history.is_cpu:  # `bincount` is ten times faster on a CPU, but would synchronize a GPU
        counts = sorted_events.bincount(minlength=len(events))
        offsets = counts.cumsum(0) - counts
    else:
        offsets = torch.searchsorted(sorted_events, torch.arange(len(events), dtype=torch.int32, device=history.device))
    slot_weights = weights.detach().flatten().index_select(0, slot_order) * (sorted_events > 0)
    sample_indices = _compute_sample_indices(history).index_select(0, slot_order)
    return F.embedding_bag(
        sample_indices, vectors.detach().contiguous(), offsets, mode="sum", per_sample_weights=slot_weights
    )


def _compute_embedding_bag_weight_gradient(events: Tensor, history: Tensor, output_gradient: Tensor) -> Tensor:
    """Return the gradient of `F.embedding_bag` with respect to `per_sample_weights`, [B, L].

    This calls a private torch operator, which has a kernel on every device. Autograd reaches the same operator only
    after a forward pass that isn't needed here, and a gather followed by `bmm` materializes [B, L, C] and rounds
    differently. `tests/models/test_windows.py` checks the operator against autograd.
    """
    gradient = torch.ops.aten._embedding_bag_per_sample_weights_backward(
        output_gradient.contiguous(),
        events.contiguous(),
        history.flatten(),
        _compute_window_offsets(history),
        _compute_sample_indices(history),
        0,  # mode="sum"
    )
    return gradient.view(history.shape)


def _compute_window_offsets(history: Tensor) -> Tensor:
    return torch.arange(len(history), device=history.device) * history.shape[1]


def _compute_sample_indices(history: Tensor) -> Tensor:
    return torch.arange(len(history), device=history.device)[:, None].expand_as(history).contiguous().view(-1)


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _compute_dot_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
    events, history, query = ctx.saved_tensors
    return window_scatter(events, history, gradient, query), None, window_sum(events, history, gradient)


def _compute_sum_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
    events, history, weights = ctx.saved_tensors
    return window_scatter(events, history, weights, gradient), None, window_dot(events, history, gradient)


window_dot.register_autograd(_compute_dot_gradients, setup_context=_save_inputs)
window_sum.register_autograd(_compute_sum_gradients, setup_context=_save_inputs)
window_dot.register_fake(lambda events, history, query: events.new_empty(history.shape))
window_sum.register_fake(lambda events, history, weights: events.new_empty(history.shape[0], events.shape[1]))
window_scatter.register_fake(lambda events, history, weights, vectors: events.new_empty(events.shape))

if importlib.util.find_spec("triton") and shutil.which(os.environ.get("CC", "gcc")):  # Triton builds its launcher in C
    from unirank.layers import window_kernels

    window_dot.register_kernel("cuda")(window_kernels.launch_dot)
    window_sum.register_kernel("cuda")(window_kernels.launch_sum)
    window_scatter.register_kernel("cuda")(window_kernels.launch_scatter)


@register_flop_formula([torch.ops.unirank.window_dot, torch.ops.unirank.window_sum])
def _count_flops(events_shape: torch.Size, history_shape: torch.Size, *shapes: torch.Size, **kwargs: Any) -> int:
    return 2 * history_shape.numel() * events_shape[1]
