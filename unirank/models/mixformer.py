"""MixFormer: RankMixer's feature tokens, each of which also attends to the history as one attention head."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from unirank.data.schema import Schema
from unirank.layers.embeddings import Inputs
from unirank.layers.feed_forward import GatedFeedForward
from unirank.layers.layer import Layer
from unirank.layers.linear import Init, linear
from unirank.layers.memory_layout import LayerNorm, average_tokens
from unirank.layers.mixing import TokenMixing
from unirank.layers.multi_head import compute_absorbed_attention
from unirank.layers.tokenizers import ChunkTokenizer
from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.settings import SettingValue, setting


@dataclass(frozen=True, kw_only=True)
class MixFormerSettings(ModelSettings):
    """Settings of `MixFormer`."""

    tokens: int = setting(4, "Number of feature tokens, which is also the number of attention heads", low=1, high=1024)
    expansion: int = setting(4, "Feed-forward hidden width, as a multiple of the token width", low=1, high=64)
    init: Init = setting("stack", "Initialization scheme of per-token matrices")


class MixFormerLayer(Layer):
    """Updates the feature tokens [B, T, D] and the batch's unique events [E, D]."""

    def __init__(self, settings: MixFormerSettings) -> None:
        super().__init__()
        tokens, width, expansion, dropout = settings.tokens, settings.width, settings.expansion, settings.dropout
        self.mix_norm, self.query_norm, self.event_norm, self.output_norm = (LayerNorm(width) for _ in range(4))
        self.mix = TokenMixing(tokens, width)
        self.query_network = GatedFeedForward(tokens, width, expansion, dropout, settings.init)
        self.event_network = GatedFeedForward(None, width, expansion, dropout)
        self.key = linear(width, tokens * width, bias=False)  # softmax would cancel a bias
        self.value = linear(width, tokens * width)
        self.output_network = GatedFeedForward(tokens, width, expansion, dropout, settings.init)

    def forward(self, tokens: Tensor, events: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Events don't attend to anything, so they stay deduplicated through all layers."""
        tokens = tokens + self.mix(self.mix_norm(tokens))
        tokens = tokens + self.query_network(self.query_norm(tokens))
        events = events + self.event_network(self.event_norm(events))
        query, heads = tokens.flatten(1)[:, None], tokens.shape[1]  # [B, T, D] -> [B, 1, T×D]
        history, attention_mask = inputs.windows(events), inputs.mask[:, None]
        attended = compute_absorbed_attention(
            query, history, self.key.weight, self.value.weight, heads, attention_mask, self.value.bias
        )
        tokens = tokens + attended.reshape(tokens.shape)
        return tokens + self.output_network(self.output_norm(tokens)), events


class MixFormer(Model):
    """MixFormer layers, followed by task towers on the mean token."""

    settings_type = MixFormerSettings
    paper_settings: ClassVar[dict[str, dict[str, SettingValue]]] = {"taac-25": {"tokens": 8}}

    def __init__(self, schema: Schema, settings: MixFormerSettings) -> None:
        super().__init__(settings.layout(schema))
        layout, width, self.settings = self.layout, settings.width, settings
        self.embed = linear(layout.event_width, width)
        self.tokenizer = ChunkTokenizer(settings.tokens, layout.request_width + layout.event_width, width)
        self.layers = nn.ModuleList(MixFormerLayer(settings) for _ in range(settings.depth))
        self.towers = Towers(layout.tasks, width, settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        inputs = inputs.trimmed()
        tokens, events = self.tokenizer(torch.cat([inputs.request, inputs.target], dim=1)), self.embed(inputs.events)
        for layer in self.layers:
            tokens, events = layer(tokens, events, inputs)
        return self.towers(average_tokens(tokens))

    def count_dead_parameters(self) -> int:
        """Count the key biases, which softmax cancels."""
        return self.settings.depth * self.settings.tokens * self.settings.width

    def count_saved_macs(self) -> int:
        """Return the MACs saved by absorbing the key and value projections."""
        settings = self.settings
        return settings.depth * 2 * settings.tokens * (settings.length - 1) * settings.width**2
