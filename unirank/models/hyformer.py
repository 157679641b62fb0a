"""HyFormer: each layer encodes the history, cross-attends to it from query tokens, and mixes those with features."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unirank.data.schema import Schema
from unirank.layers.deduplication import Repeats, apply_to_valid_rows
from unirank.layers.embeddings import Inputs
from unirank.layers.feed_forward import FeedForward
from unirank.layers.layer import Layer
from unirank.layers.linear import Init, linear
from unirank.layers.mixing import TokenMixing
from unirank.layers.multi_head import check_heads, compute_absorbed_attention, compute_attention
from unirank.layers.rows import gather_rows
from unirank.layers.tokenizers import ChunkTokenizer, Projectors
from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.settings import SettingValue, setting

EXPANSION = 2


@dataclass(frozen=True, kw_only=True)
class HyFormerSettings(ModelSettings):
    """Settings of `HyFormer`."""

    tokens: int = setting(4, "Number of feature tokens", low=1, high=1024)
    query_tokens: int = setting(2, "Global tokens that attend to the history and feed the towers", low=1, high=1024)
    heads: int = setting(2, "Number of attention heads", low=1, high=1024)
    init: Init = setting("stack", "Initialization scheme of per-token matrices")

    def check(self) -> None:
        check_heads(self.heads, self.width)


class AttentionProjections(nn.Module):
    """The norm and the projections of one attention block."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm, self.heads = nn.LayerNorm(width), heads
        self.query, self.value, self.output = (linear(width, width) for _ in range(3))
        self.key = linear(width, width, bias=False)  # softmax would cancel a bias


class Encoder(AttentionProjections):
    """Self-attention over the history: [W, L, D] -> [W, L, D]."""

    def forward(self, history: Tensor, attention_mask: Tensor, indexed_events: tuple[Tensor, Tensor] | None) -> Tensor:
        """With `indexed_events`, the unique rows of `history` and its indices into them, project each row once."""
        normed = self.norm(history if indexed_events is None else indexed_events[0]).to(history.dtype)
        projected = (projection(normed) for projection in (self.query, self.key, self.value))
        if indexed_events is None:
            query, key, value = projected
        else:
            query, key, value = (gather_rows(rows, indexed_events[1]) for rows in projected)
        return self.output(compute_attention(query, key, value, self.heads, attention_mask))


class Decoder(AttentionProjections):
    """Cross-attention from the query tokens [B, Q, D] to the history [W, L, D]. Returns [B, Q, D]."""

    def forward(self, queries: Tensor, history: Tensor, attention_mask: Tensor, repeats: Repeats) -> Tensor:
        query, normed = self.query(self.norm(queries)), self.norm(history).to(history.dtype)
        normed, attention_mask = repeats.each(normed), repeats.each(attention_mask)
        attended = compute_absorbed_attention(
            query, normed, self.key.weight, self.value.weight, self.heads, attention_mask, self.value.bias
        )
        return self.output(attended)


class HyFormerLayer(Layer):
    """Updates the history and the tokens: query tokens, then feature tokens. The last layer drops the latter."""

    def __init__(self, settings: HyFormerSettings, is_last: bool) -> None:
        super().__init__()
        width, tokens = settings.width, settings.query_tokens + settings.tokens
        self.query_tokens, self.output_tokens = settings.query_tokens, settings.query_tokens if is_last else tokens
        self.encoder, self.decoder = Encoder(width, settings.heads), Decoder(width, settings.heads)
        self.history_network = FeedForward(None, width, EXPANSION, activation=F.relu)
        self.mix_norm, self.mix = nn.LayerNorm(width), TokenMixing(tokens, width)
        self.token_norm = nn.LayerNorm(width)
        self.token_network = FeedForward(self.output_tokens, width, EXPANSION, init=settings.init, pruned_from=tokens)

    def forward(
        self,
        x: Tensor,
        history: Tensor,
        valid_mask: Tensor,
        indexed_events: tuple[Tensor, Tensor] | None,
        repeats: Repeats,
    ) -> tuple[Tensor, Tensor]:
        """`history` doesn't depend on the tokens `x` [B, T, D], so it is [W, L, D]: one per unique window."""
        history = history + self.encoder(history, valid_mask[:, None], indexed_events)
        history = history + apply_to_valid_rows(self.history_network, history, valid_mask)
        queries, features = x[:, : self.query_tokens], x[:, self.query_tokens :]
        x = torch.cat([queries + self.decoder(queries, history, valid_mask[:, None], repeats), features], dim=1)
        x = (x + self.mix(self.mix_norm(x)))[:, : self.output_tokens]
        return x + self.token_network(self.token_norm(x)), history


class HyFormer(Model):
    """HyFormer layers, followed by task towers on the mean query token."""

    settings_type = HyFormerSettings
    small_data_defaults: ClassVar[dict[str, SettingValue]] = Model.small_data_defaults | {
        "embedding_learning_rate": 0.003
    }

    def __init__(self, schema: Schema, settings: HyFormerSettings) -> None:
        super().__init__(settings.layout(schema))
        layout, width, depth, self.settings = self.layout, settings.width, settings.depth, settings
        feature_width = layout.request_width + layout.event_width
        self.embed = linear(layout.event_width, width)
        self.tokenizer = ChunkTokenizer(settings.tokens, feature_width, width)
        self.query_tokenizer = Projectors(settings.query_tokens, feature_width + width, width)
        self.layers = nn.ModuleList(HyFormerLayer(settings, is_last=index == depth - 1) for index in range(depth))
        self.towers = Towers(layout.tasks, width, settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        unique_inputs, repeats = inputs.trimmed().distinct_windows()
        features, events = torch.cat([inputs.request, inputs.target], dim=1), self.embed(inputs.events)
        history = unique_inputs.windows(events)
        mean_event = repeats.each(unique_inputs.mean(history))
        x = torch.cat([self.query_tokenizer(torch.cat([features, mean_event], dim=1)), self.tokenizer(features)], dim=1)
        for index, layer in enumerate(self.layers):
            x, history = layer(
                x, history, unique_inputs.mask, None if index else (events, unique_inputs.history), repeats
            )
        return self.towers(x.mean(1))

    def count_dead_parameters(self) -> int:
        """Count the key biases, and the last layer's feed-forward weights for feature tokens."""
        width = self.settings.width
        last_feed_forward = self.settings.tokens * (2 * EXPANSION * width**2 + (EXPANSION + 1) * width)
        return last_feed_forward + 2 * self.settings.depth * width

    def count_saved_macs(self) -> int:
        """Return the MACs saved by weight absorption in `Decoder`, and by pruning the last layer."""
        settings = self.settings
        width, length, query_tokens = settings.width, settings.length, settings.query_tokens
        absorbed_macs = (
            2 * (length - query_tokens) * width**2 - 2 * (settings.heads - 1) * query_tokens * length * width
        )
        return settings.depth * absorbed_macs + settings.tokens * 2 * EXPANSION * width**2
