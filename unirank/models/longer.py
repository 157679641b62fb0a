"""LONGER: adjacent events are merged into group tokens, which the newest events and the feature tokens attend to."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unirank.data.schema import Schema
from unirank.errors import UniRankError
from unirank.layers.attention import compute_attention_weights
from unirank.layers.deduplication import Repeats
from unirank.layers.embeddings import Inputs
from unirank.layers.feed_forward import FeedForward
from unirank.layers.layer import Layer
from unirank.layers.linear import linear
from unirank.layers.memory_layout import matmul_transposed
from unirank.layers.multi_head import build_causal_mask, check_heads, compute_attention
from unirank.layers.precision import disable_autocast
from unirank.layers.rows import gather_rows
from unirank.layers.sequence import TokenSequence
from unirank.layers.tokenizers import Projectors
from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.settings import setting


@dataclass(frozen=True, kw_only=True)
class LONGERSettings(ModelSettings):
    """Settings of `LONGER`."""

    tokens: int = setting(4, "Number of feature tokens", low=1, high=1024)
    heads: int = setting(2, "Number of attention heads, outside the merge stage", low=1, high=1024)
    expansion: int = setting(4, "Feed-forward hidden width, as a multiple of its input width", low=1, high=64)
    group_size: int = setting(4, "Adjacent history slots that merge into one token", low=2, high=1024)
    recent_events: int = setting(10, "Newest history slots that also serve as queries", low=1, high=65_536)

    def check(self) -> None:
        check_heads(self.heads, self.width)
        if self.length % self.group_size:
            raise UniRankError(f"Setting 'group_size' ({self.group_size}) must divide the length ({self.length}).")
        if self.recent_events > self.length:
            raise UniRankError(
                f"Setting 'recent_events' ({self.recent_events}) must be at most the length ({self.length})."
            )


class GroupMerge(Layer):
    """Single-head attention within each group of N slots, then an MLP on the concatenated outputs.

    Once per step, the key matrix is absorbed into the query matrix, and the value matrix into the MLP's first layer.
    """

    def __init__(self, width: int, group_size: int, expansion: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value = (linear(width, width, bias=False) for _ in range(3))
        self.up = linear(group_size * width, expansion * group_size * width)
        self.down = linear(expansion * group_size * width, width)

    def forward(self, events: Tensor, groups: Tensor) -> Tensor:
        """Merge `events` [E, D] by the indices in `groups` [..., N], and return [..., D]."""
        width, valid_mask = events.shape[1], groups > 0
        with disable_autocast(events):
            query_key_weight = self.query.weight.T @ self.key.weight / math.sqrt(width)
            value_up_weight = (self.up.weight.unflatten(1, (-1, width)) @ self.value.weight).flatten(1)
        normed = self.norm(events).to(events.dtype)
        # [..., N, D] each
        absorbed_queries, rows = gather_rows(normed @ query_key_weight, groups), gather_rows(normed, groups)
        pooled = (
            compute_attention_weights(
                matmul_transposed(absorbed_queries, rows), valid_mask[..., None] & valid_mask[..., None, :]
            )
            @ rows
        )
        return self.down(F.linear(pooled.flatten(-2), value_up_weight, self.up.bias).relu())


class LONGERBlock(Layer):
    """x += MLP(attention) on [B, Q, D], with one norm and no output projection.

    The keys and values come from `sources`, or from `x` if that is None.
    """

    def __init__(self, width: int, heads: int, expansion: int) -> None:
        super().__init__()
        self.norm, self.heads = nn.LayerNorm(width), heads
        self.query, self.key, self.value = (linear(width, width, bias=False) for _ in range(3))
        self.feed_forward = FeedForward(None, width, expansion, activation=F.relu)

    def forward(self, x: Tensor, attention_mask: Tensor, sources: TokenSequence | None = None) -> Tensor:
        normed = self.norm(x)
        sources = TokenSequence(normed) if sources is None else sources.map_rows(self.norm)
        key, value = sources.map_rows(self.key).to_dense(), sources.map_rows(self.value).to_dense()
        return x + self.feed_forward(compute_attention(self.query(normed), key, value, self.heads, attention_mask))


class LONGER(Model):
    """Group merging, one cross-attention block and causal blocks, followed by task towers on all rows."""

    settings_type = LONGERSettings

    def __init__(self, schema: Schema, settings: LONGERSettings) -> None:
        super().__init__(settings.layout(schema))
        layout, width, self.settings = self.layout, settings.width, settings
        self.embed = linear(layout.event_width, width)
        self.tokenizer = Projectors(settings.tokens, layout.request_width + layout.event_width, width)
        self.merge = GroupMerge(width, settings.group_size, settings.expansion)
        self.cross = LONGERBlock(width, settings.heads, settings.expansion)
        self.layers = nn.ModuleList(
            LONGERBlock(width, settings.heads, settings.expansion) for _ in range(settings.depth)
        )
        self.towers = Towers(layout.tasks, (settings.recent_events + settings.tokens) * width, settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        inputs = inputs.trimmed(self.settings.recent_events, step=self.settings.group_size)
        events, features = self.embed(inputs.events), self.tokenizer(torch.cat([inputs.request, inputs.target], dim=1))

        def append_feature_mask(valid_mask: Tensor) -> Tensor:
            return F.pad(valid_mask, (0, features.shape[1]), value=True)

        groups = inputs.history.unflatten(1, (-1, self.settings.group_size))  # [B, L] -> [B, groups, group_size]
        recent = inputs.history[:, -self.settings.recent_events :]
        x, valid_mask = torch.cat([gather_rows(events, recent), features], dim=1), append_feature_mask(recent > 0)
        x = self.cross(
            x, append_feature_mask((groups > 0).any(2))[:, None], self._build_sources(events, groups, features)
        )
        attention_mask = build_causal_mask(x.shape[1], x.shape[1], x.device) & valid_mask[:, None]
        for layer in self.layers:
            x = layer(x, attention_mask)
        return self.towers((x * valid_mask[..., None]).flatten(1))

    def _build_sources(self, events: Tensor, groups: Tensor, features: Tensor) -> TokenSequence:
        """Return the merged groups followed by `features`. A group is merged once, wherever it occurs."""
        repeats = Repeats.from_rows(groups.flatten(0, 1))
        if repeats.inverse_index is None:
            return TokenSequence(torch.cat([self.merge(events, groups), features], dim=1))
        merged = self.merge(events, repeats.select_unique(groups.flatten(0, 1)))
        return TokenSequence.from_parts([(merged, repeats.inverse_index.view(groups.shape[:2])), (features, None)])

    def count_saved_macs(self) -> int:
        """Return the MACs saved by weight absorption in `GroupMerge`."""
        return 2 * self.settings.length * self.settings.width**2
