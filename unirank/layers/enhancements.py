"""Seven attention enhancements for a transformer over a history followed by feature tokens. They combine freely."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unirank.errors import UniRankError
from unirank.layers.attention import Activation, compute_attention_weights
from unirank.layers.deduplication import Repeats
from unirank.layers.linear import build_learned_tokens
from unirank.layers.multi_head import check_heads, compute_attention, merge_heads, split_heads
from unirank.settings import Settings, setting

ROPE_BASE = 10_000


@dataclass(frozen=True, kw_only=True)
class EnhancementSettings(Settings):
    """One flag per enhancement."""

    spect: bool = setting(False, "Add a learned boundary token at each end of the history")
    attgate: bool = setting(False, "Apply an input-dependent sigmoid gate to the attention output")
    rope: bool = setting(False, "Apply rotary position embeddings to history queries and keys")
    qknorm: bool = setting(False, "Apply LayerNorm to each head's queries and keys")
    gnorm: bool = setting(False, "Use a separate LayerNorm per feature token, and normalize all input tokens")
    attres: bool = setting(False, "Add the previous layer's attention scores to each layer's")
    tau: bool = setting(False, "Scale each head's attention scores by a learned factor")

    def check_attention(self, width: int, heads: int) -> None:
        """Raise `UniRankError` unless `heads` divides `width` and, with `rope`, the head width is even."""
        check_heads(heads, width)
        if self.rope and width // heads % 2:
            raise UniRankError(
                f"Setting 'rope' needs an even head width, but width={width} and heads={heads} give {width // heads}."
            )


class BoundaryTokens(nn.Module):
    """SpecT: two learned tokens, one before and one after every history."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.opening, self.closing = build_learned_tokens(1, width), build_learned_tokens(1, width)

    def forward(self, events: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return `events` [E, D] and their `indices` [B, L], each with a boundary token added at both ends."""
        table = torch.cat([self.opening.to(events.dtype), events, self.closing.to(events.dtype)])
        opening_index = indices.new_zeros(indices.shape[0], 1)
        return table, torch.cat([opening_index, indices + 1, opening_index + events.shape[0] + 1], dim=1)


class TokenNorm(nn.Module):
    """LayerNorm with a separate weight and bias for each token: [B, T, D] -> [B, T, D]."""

    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(tokens, width))
        self.bias = nn.Parameter(torch.zeros(tokens, width))

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:]) * self.weight + self.bias


class RowNorm(nn.Module):
    """One LayerNorm, `shared`, for all rows of a sequence.

    With `gnorm`, the feature tokens use the per-token norm `own`, and the boundary tokens use `ends`.
    """

    def __init__(self, tokens: int, width: int, settings: EnhancementSettings, *, has_history: bool = True) -> None:
        super().__init__()
        per_token = settings.gnorm
        self.shared = nn.LayerNorm(width) if has_history or not per_token else None
        self.own = TokenNorm(tokens, width) if per_token else None
        self.ends = TokenNorm(2, width) if per_token and settings.spect and has_history else None

    def normalize_features(self, tokens: Tensor) -> Tensor:
        """Normalize the feature `tokens`, [B, T, D]."""
        norm = self.shared if self.own is None else self.own
        assert norm is not None
        return norm(tokens)

    def normalize_history(self, rows: Tensor) -> Tensor:
        """Normalize `rows`, [E, D] or [B, N, D]. With `spect`, the first and last rows are the boundary tokens."""
        assert self.shared is not None
        if self.ends is None:
            return self.shared(rows).to(rows.dtype)
        opening, closing = self.ends(torch.stack([rows[..., 0, :], rows[..., -1, :]], -2)).split(1, dim=-2)
        return torch.cat([part.to(rows.dtype) for part in (opening, self.shared(rows[..., 1:-1, :]), closing)], -2)


def compute_event_positions(mask: Tensor) -> Tensor:
    """Return the position of each valid slot of `mask` [B, L], counted from 0 at the oldest event."""
    return (mask.cumsum(1) - 1).clamp(min=0)


def apply_rope(x: Tensor, positions: Tensor) -> Tensor:
    """Rotate adjacent channel pairs of `x` [B, N, H, d] by `positions` [B, N]. Position 0 is the identity."""
    head_width = x.shape[-1]
    angle_dtype = torch.promote_types(x.dtype, torch.float32)  # bf16 can't resolve large angles
    frequencies = ROPE_BASE ** (-torch.arange(0, head_width, 2, device=x.device, dtype=angle_dtype) / head_width)
    angles = positions[:, :, None, None] * frequencies  # [B, N, 1, d/2]
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)


class EnhancedAttention(nn.Module):
    """Multi-head attention without projections, with QKNorm, RoPE, Tau and AttRes applied in that order."""

    def __init__(self, width: int, heads: int, activation: Activation, settings: EnhancementSettings) -> None:
        super().__init__()
        self.heads, self.activation, self.rope, self.attres = heads, activation, settings.rope, settings.attres
        head_width = width // heads
        # Without RoPE, the key bias shifts all scores of a query equally, so softmax cancels it.
        bias_cancels = settings.qknorm and activation == "softmax" and not settings.rope
        self.dead_parameter_count = head_width * bias_cancels
        self.query_norm = nn.LayerNorm(head_width) if settings.qknorm else nn.Identity()
        self.key_norm = nn.LayerNorm(head_width, bias=not bias_cancels) if settings.qknorm else nn.Identity()
        self.tau = nn.Parameter(torch.ones(heads)) if settings.tau else None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor,
        positions: tuple[Tensor, Tensor],
        previous_scores: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output [B, Q, D] and, with `attres`, the accumulated scores [B, H, Q, N].

        Args:
            query: [B, Q, D].
            key: [B, N, D].
            value: [B, N, D].
            attention_mask: [B, Q, N].
            positions: RoPE positions of the queries [B, Q] and of the keys [B, N].
            previous_scores: The previous layer's accumulated scores, or None.
        """
        # [B, N, D] -> [B, N, H, d]
        query, key = (x.unflatten(2, (self.heads, x.shape[2] // self.heads)) for x in (query, key))
        query, key = self.query_norm(query).to(value.dtype), self.key_norm(key).to(value.dtype)
        if self.rope:
            query, key = apply_rope(query, positions[0]), apply_rope(key, positions[1])
        if self.tau is not None:
            query = query * self.tau[:, None].to(query.dtype)
        if not self.attres:
            return compute_attention(
                query.flatten(2), key.flatten(2), value, self.heads, attention_mask, self.activation
            ), None
        scores = query.transpose(1, 2) @ key.transpose(1, 2).mT / math.sqrt(query.shape[-1])
        if previous_scores is not None:
            scores = scores + previous_scores
        weights = compute_attention_weights(scores, attention_mask[:, None], self.activation)
        return merge_heads(weights @ split_heads(value, self.heads)), scores

    def forward_deduplicated(
        self,
        queries: tuple[Tensor | None, Tensor],
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor,
        positions: tuple[Tensor, Tensor],
        previous_scores: Tensor | None,
        repeats: Repeats,
    ) -> tuple[tuple[Tensor | None, Tensor], Tensor | None]:
        """Compute `forward` with the history queries evaluated once per unique window.

        `queries` holds the history queries, [W, Q, D] or None, and the feature queries, [B, T, D]. The output is split
        in the same way. `attention_mask` must hide the feature keys from the history queries, so that any sample with
        the same window in `repeats` can supply their keys.
        """
        history_query, feature_query = queries
        if history_query is None or not repeats.has_duplicates:
            query = feature_query if history_query is None else torch.cat([history_query, feature_query], dim=1)
            attended, scores = self(query, key, value, attention_mask, positions, previous_scores)
            if history_query is None:
                return (None, attended), scores
            return attended.split([history_query.shape[1], feature_query.shape[1]], dim=1), scores

        def attend_to_rows(
            query: Tensor, rows: slice, select: Callable[[Tensor], Tensor]
        ) -> tuple[Tensor, Tensor | None]:
            previous = None if previous_scores is None else select(previous_scores[:, :, rows])
            row_positions = select(positions[0][:, rows]), select(positions[1])
            return self(query, select(key), select(value), select(attention_mask[:, rows]), row_positions, previous)

        attended, scores = attend_to_rows(history_query, slice(history_query.shape[1]), repeats.select_unique)
        feature_attended, feature_scores = attend_to_rows(
            feature_query, slice(history_query.shape[1], None), lambda x: x
        )
        if scores is None or feature_scores is None:
            return (attended, feature_attended), None
        return (attended, feature_attended), torch.cat([repeats.each(scores), feature_scores], dim=2)
