"""Attention weights, and target attention over a history."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unirank.layers.embeddings import Inputs
from unirank.layers.linear import linear
from unirank.layers.precision import disable_autocast
from unirank.layers.windows import window_dot, window_sum

Activation = Literal["softmax", "none", "relu", "softplus", "silu", "gelu", "sigmoid", "mish"]

_POINTWISE_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda scores: scores,
    "relu": F.relu,
    "softplus": F.softplus,
    "silu": F.silu,
    "gelu": F.gelu,
    "sigmoid": torch.sigmoid,
    "mish": F.mish,
}


def compute_attention_weights(scores: Tensor, attention_mask: Tensor, activation: Activation = "softmax") -> Tensor:
    """Return `activation` of `scores` over the last axis, and zero where `attention_mask` is false.

    A fully masked row is all zero.
    """
    if activation == "softmax":
        # A finite minimum, because a row of -inf gives NaN.
        return scores.masked_fill(~attention_mask, torch.finfo(scores.dtype).min).softmax(-1) * attention_mask
    return _POINTWISE_ACTIVATIONS[activation](scores) * attention_mask


class TargetAttention(nn.Module):
    """Single-head attention with the target as the query and its history as the keys: `Inputs` -> [B, I].

    The four projections are absorbed into two [I, I] matrices, so no key or value is materialized. An empty history
    gives zero.

    Args:
        event_width: I.
        inner_width: Width of the queries, keys and values.
        activation: Converts scores to attention weights.
    """

    def __init__(self, event_width: int, inner_width: int, activation: Activation = "softmax") -> None:
        super().__init__()
        self.query = linear(event_width, inner_width, bias=False)
        self.key = linear(event_width, inner_width, bias=False)
        self.value = linear(event_width, inner_width, bias=False)
        self.output = linear(inner_width, event_width, bias=False)
        self.scale = 1 / math.sqrt(inner_width)
        self.activation = activation

    def forward(self, inputs: Inputs) -> Tensor:
        inputs = inputs.trimmed()
        with disable_autocast(inputs.target):
            absorbed_query = inputs.target @ (self.query.weight.T @ self.key.weight * self.scale)
            scores = window_dot(inputs.events, inputs.history, absorbed_query)
            pooled = window_sum(
                inputs.events, inputs.history, compute_attention_weights(scores, inputs.mask, self.activation)
            )
            return pooled @ (self.output.weight @ self.value.weight).T

    def count_saved_macs(self, length: int) -> int:
        """Return the MACs per sample that weight absorption saves on a history of `length` events."""
        inner_width, event_width = self.query.weight.shape
        return (
            2 * (length + 1) * event_width * inner_width
            + 2 * length * inner_width
            - (2 * event_width**2 + 2 * length * event_width)
        )
