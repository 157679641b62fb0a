"""Multi-head attention without projections. Heads are contiguous slices of the width."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from unirank.errors import UniRankError
from unirank.layers.attention import Activation, compute_attention_weights
from unirank.layers.memory_layout import matmul_transposed


def check_heads(heads: int, width: int) -> None:
    """Raise `UniRankError` unless `heads` divides `width`."""
    if width % heads:
        raise UniRankError(f"Setting 'heads' ({heads}) must divide the width ({width}).")


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Split `x` into `heads` heads: [B, N, D] -> [B, H, N, d]."""
    return x.unflatten(2, (heads, x.shape[2] // heads)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """Concatenate the heads of `x`: [B, H, N, d] -> [B, N, D]."""
    return x.transpose(1, 2).flatten(2)


def build_causal_mask(query_count: int, key_count: int, device: torch.device) -> Tensor:
    """Return the causal mask [Q, N] for queries that are the last `query_count` of `key_count` rows.

    torch's `is_causal` aligns the queries with the first rows instead.
    """
    return torch.ones(query_count, key_count, dtype=torch.bool, device=device).tril(key_count - query_count)


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    attention_mask: Tensor | None = None,
    activation: Activation = "softmax",
    dropout: float = 0.0,
) -> Tensor:
    """Return multi-head attention, [B, Q, D]. A query whose keys are all masked gives zero.

    Args:
        query: [B, Q, D].
        key: [B, N, D].
        value: [B, N, D].
        heads: H.
        attention_mask: Broadcasts to [B, Q, N]. None masks nothing.
        activation: Converts scores to attention weights.
        dropout: Dropout rate of the attention weights.
    """
    query, key, value = (split_heads(x, heads) for x in (query, key, value))
    # In bf16 on a CPU, the fused kernel's backward pass is two to seven times slower than separate matmuls.
    if activation == "softmax" and query.is_cpu and query.dtype == torch.bfloat16:
        return _compute_unfused_attention(query, key, value, attention_mask, dropout)
    if activation != "softmax":
        scores = matmul_transposed(query, key) / math.sqrt(query.shape[-1])
        mask = scores.new_ones((), dtype=torch.bool) if attention_mask is None else attention_mask.unsqueeze(-3)
        return merge_heads(F.dropout(compute_attention_weights(scores, mask, activation), dropout) @ value)
    if attention_mask is None:
        return merge_heads(F.scaled_dot_product_attention(query, key, value, dropout_p=dropout))
    # Kernels disagree on fully masked rows, so such a row attends to all keys and is zeroed afterwards.
    has_key = attention_mask.any(-1, keepdim=True)
    mask = (attention_mask | ~has_key).unsqueeze(-3)
    return merge_heads(F.scaled_dot_product_attention(query, key, value, mask, dropout)) * has_key


def _compute_unfused_attention(
    query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, dropout: float
) -> Tensor:
    """Softmax attention on split heads. It minimizes memory traffic, and saves the scores once for backward."""
    scores = matmul_transposed(query, key) / math.sqrt(query.shape[-1])
    if attention_mask is None:
        return merge_heads(F.dropout(scores.softmax(-1), dropout) @ value)
    mask_bias = scores.new_zeros(attention_mask.shape).masked_fill_(~attention_mask, torch.finfo(scores.dtype).min / 2)
    weights = scores.add_(mask_bias.unsqueeze(-3)).softmax(-1)
    return merge_heads(F.dropout(weights, dropout) @ value) * attention_mask.any(-1, keepdim=True)


def compute_absorbed_attention(
    query: Tensor,
    tokens: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    heads: int,
    attention_mask: Tensor,
    value_bias: Tensor | None = None,
) -> Tensor:
    """Return softmax attention, [B, Q, D], with the key and value projections absorbed into the query side.

    No key or value is materialized, which is cheaper when Q is much smaller than N. There is no key bias, because
    softmax would cancel it.

    Args:
        query: [B, Q, D].
        tokens: [B, N, C], the input of both projections.
        key_weight: [D, C]. The keys are `tokens @ key_weight.T`.
        value_weight: [D, C]. The values are `tokens @ value_weight.T + value_bias`.
        heads: H.
        attention_mask: Broadcasts to [B, Q, N].
        value_bias: [D], or None.
    """
    # [D, C] -> [H, d, C]
    key_weight, value_weight = (weight.unflatten(0, (heads, -1)) for weight in (key_weight, value_weight))
    absorbed_queries = torch.einsum(
        "bqhd,hdc->bqhc", query.unflatten(2, (heads, -1)), key_weight / math.sqrt(key_weight.shape[1])
    )
    # [B, Q, H, N]
    scores = matmul_transposed(absorbed_queries.flatten(1, 2), tokens).unflatten(1, absorbed_queries.shape[1:3])
    pooled = compute_attention_weights(scores, attention_mask.unsqueeze(-2)).flatten(1, 2) @ tokens
    output = torch.einsum("bqhc,hdc->bqhd", pooled.view(absorbed_queries.shape), value_weight).flatten(2)
    return output if value_bias is None else output + value_bias * attention_mask.any(-1, keepdim=True)
