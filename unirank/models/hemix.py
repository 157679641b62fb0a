"""HeMix: context and learned queries attend to the recent and the older history, and low-rank MLPs mix the tokens."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unirank.data.schema import Schema
from unirank.errors import UniRankError
from unirank.layers.attention import compute_attention_weights
from unirank.layers.embeddings import Inputs
from unirank.layers.feed_forward import FeedForward
from unirank.layers.layer import PreNormLayer
from unirank.layers.linear import Init, PerTokenLinear, build_learned_tokens, linear
from unirank.layers.memory_layout import average_tokens, matmul_transposed
from unirank.layers.multi_head import check_heads, merge_heads, split_heads
from unirank.layers.precision import disable_autocast
from unirank.layers.tokenizers import Projectors
from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.settings import SettingValue, setting


@dataclass(frozen=True, kw_only=True)
class HeMixSettings(ModelSettings):
    """Settings of `HeMix`."""

    recent_length: int = setting(20, "Length of the recent history segment", low=1, high=65_536)
    older_tokens: int = setting(2, "Context tokens that attend to the older history", low=1, high=256)
    recent_tokens: int = setting(2, "Context tokens that attend to the recent history", low=1, high=256)
    history_heads: int = setting(2, "Number of heads in the history attention", low=1, high=1024)
    heads: int = setting(2, "Number of token-mixing heads", low=1, high=1024)
    rank: int = setting(16, "Hidden width of each token-mixing head", low=1, high=65_536)
    expansion: int = setting(4, "Feed-forward hidden width, as a multiple of the token width", low=1, high=64)
    init: Init = setting("stack", "Initialization scheme of per-token and per-head matrices")

    def check(self) -> None:
        check_heads(self.heads, self.width)
        if self.width % self.history_heads:
            raise UniRankError(f"Setting 'history_heads' ({self.history_heads}) must divide the width ({self.width}).")
        if self.recent_length >= self.length:
            raise UniRankError(
                f"Setting 'recent_length' ({self.recent_length}) must be below 'length' ({self.length}), "
                "so that the older segment isn't empty."
            )


class SegmentAttention(nn.Module):
    """T context tokens and T learned tokens attend to one segment of the history: [B, T, D] -> [B, 2T, D].

    The event projection and the four attention projections are absorbed into two matmuls, so no key or value is
    materialized. C is I + 1: a constant input of 1 carries the event projection's bias.
    """

    def __init__(self, tokens: int, width: int, heads: int, init: Init) -> None:
        super().__init__()
        self.learned, self.heads = build_learned_tokens(tokens, width), heads
        self.query = PerTokenLinear(2 * tokens, width, width, init=init, bias=False)
        self.key, self.value, self.output = (linear(width, width, bias=False) for _ in range(3))

    def forward(self, context: Tensor, segment: Inputs, event_projection: nn.Linear) -> Tensor:
        head_shape = (self.heads, -1)
        with disable_autocast(context):
            event_weight = torch.cat([event_projection.weight, event_projection.bias[:, None]], dim=1)  # [D, C]
            # [H, d, C] each
            key, value = (
                (projection.weight @ event_weight).unflatten(0, head_shape) for projection in (self.key, self.value)
            )
            query_key_weight = torch.einsum("tihd,hdc->tihc", self.query.weight.unflatten(2, head_shape), key)
            # [T, D, H×C] each
            context_weight, learned_weight = (query_key_weight.flatten(2) / math.sqrt(key.shape[1])).chunk(2)
            learned_queries = (self.learned[:, None] @ learned_weight)[:, 0]
            value_output_weight = torch.einsum(
                "ohd,hdc->ohc", self.output.weight.unflatten(1, head_shape), value
            ).flatten(1)
        queries = torch.bmm(context.transpose(0, 1), context_weight).transpose(0, 1)  # [B, T, H×C]
        queries = torch.cat([queries, learned_queries.to(queries.dtype).expand_as(queries)], dim=1)
        events = segment.windows(F.pad(segment.events.to(queries.dtype), (0, 1), value=1.0))  # [B, L, C]
        scores = matmul_transposed(queries.unflatten(2, head_shape).flatten(1, 2), events)  # [B, 2T×H, L]
        pooled = compute_attention_weights(scores, segment.mask[:, None]) @ events
        return F.linear(pooled.view_as(queries), value_output_weight)


class HeadMixing(nn.Module):
    """A separate low-rank MLP for each head mixes that head's slice of all tokens: [B, T, D] -> [B, T, D]."""

    def __init__(self, tokens: int, width: int, heads: int, rank: int, init: Init) -> None:
        super().__init__()
        self.heads = heads
        self.down = PerTokenLinear(heads, tokens * width // heads, rank, init=init)
        self.up = PerTokenLinear(heads, rank, tokens * width // heads, init=init)

    def forward(self, x: Tensor) -> Tensor:
        slices = split_heads(x, self.heads)  # [B, H, T, d]
        return merge_heads(self.up(self.down(slices.flatten(2)).relu()).view_as(slices))


class HeMix(Model):
    """Attention over both history segments, then head-mixing layers, and task towers on the mean token."""

    settings_type = HeMixSettings
    small_data_defaults: ClassVar[dict[str, SettingValue]] = Model.small_data_defaults | {"recent_length": 10}

    def __init__(self, schema: Schema, settings: HeMixSettings) -> None:
        super().__init__(settings.layout(schema))
        layout, width, self.settings = self.layout, settings.width, settings
        context_count = settings.older_tokens + settings.recent_tokens
        self.tokenizer = Projectors(context_count, layout.request_width + layout.event_width, width)
        self.lift = linear(layout.event_width, width)  # the event projection
        self.older = SegmentAttention(settings.older_tokens, width, settings.history_heads, settings.init)
        self.recent = SegmentAttention(settings.recent_tokens, width, settings.history_heads, settings.init)
        self.layers = nn.Sequential()
        for _ in range(settings.depth):
            mixer = HeadMixing(3 * context_count, width, settings.heads, settings.rank, settings.init)
            feed_forward = FeedForward(3 * context_count, width, settings.expansion, settings.dropout, settings.init)
            self.layers.append(PreNormLayer(width, mixer, feed_forward))
        self.towers = Towers(layout.tasks, width, settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        inputs = inputs.trimmed(self.settings.recent_length + 1)
        context = self.tokenizer(torch.cat([inputs.request, inputs.target], dim=1))
        token_split, slot_split = self.settings.older_tokens, -self.settings.recent_length
        older = self.older(context[:, :token_split], inputs._replace(history=inputs.history[:, :slot_split]), self.lift)
        recent = self.recent(
            context[:, token_split:], inputs._replace(history=inputs.history[:, slot_split:]), self.lift
        )
        return self.towers(average_tokens(self.layers(torch.cat([recent, older, context], dim=1))))

    def count_saved_macs(self) -> int:
        """Return the MACs saved by weight absorption in `SegmentAttention`."""
        settings = self.settings
        width = self.settings.width
        length = self.layout.length
        event_width = self.layout.event_width
        older_tokens, recent_tokens = settings.older_tokens, settings.recent_tokens
        score_count = 2 * (older_tokens * (length - settings.recent_length) + recent_tokens * settings.recent_length)
        context_count = older_tokens + recent_tokens
        nominal_macs = width * (length * (event_width + 2 * width) + 4 * context_count * width + 2 * score_count)
        return nominal_macs - settings.history_heads * (event_width + 1) * (3 * context_count * width + 2 * score_count)
