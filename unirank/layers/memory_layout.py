"""Keeps operands in the memory layout that CPU kernels read, to avoid torch's implicit copies and transposes.

`PerTokenLinear` needs token-major storage: a contiguous [T, B, D] tensor behind a [B, T, D] view. These functions
preserve that layout from layer to layer.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def is_token_major(x: Tensor) -> bool:
    """Return whether `x` is a [B, T, D] view of a contiguous [T, B, D] CPU tensor."""
    return x.is_cpu and x.dim() == 3 and not x.is_contiguous() and x.transpose(0, 1).is_contiguous()


def apply_rowwise(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return `function(x)` in the memory layout of `x`. `function` must treat each row [D] independently."""
    return function(x.transpose(0, 1)).transpose(0, 1) if is_token_major(x) else function(x)


def average_tokens(x: Tensor) -> Tensor:
    """Average `x` over tokens: [B, T, D] -> [B, D]. The gradient has the memory layout of `x`."""
    return x.transpose(0, 1).mean(0) if is_token_major(x) else x.mean(1)


class LayerNorm(nn.LayerNorm):
    """An `nn.LayerNorm` that preserves a token-major layout."""

    def forward(self, input: Tensor) -> Tensor:
        return apply_rowwise(super().forward, input)


def prepare_operand(x: Tensor) -> Tensor:
    """Return the CPU tensor `x` as a batched matmul needs it: contiguous, and in the autocast dtype if enabled."""
    if torch.is_autocast_enabled("cpu") and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype("cpu"), memory_format=torch.contiguous_format)
    return x.contiguous()


def matmul_transposed(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b.mT`. The batch dimensions of `a` and `b` must be equal."""
    return _MatmulTransposed.apply(prepare_operand(a), prepare_operand(b)) if a.is_cpu else a @ b.mT


class _MatmulTransposed(torch.autograd.Function):
    """`a @ b.mT` with a contiguous gradient for `b`. torch's built-in backward returns a transposed one."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return a @ b.mT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        gradient = gradient.contiguous()
        return gradient @ b, gradient.mT @ a
