"""RankMixer: parameter-free token mixing between per-token feed-forward networks."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unirank.data.schema import Schema
from unirank.layers.attention import Activation, TargetAttention
from unirank.layers.embeddings import Inputs
from unirank.layers.feed_forward import FeedForward
from unirank.layers.layer import PreNormLayer
from unirank.layers.linear import Init
from unirank.layers.memory_layout import average_tokens
from unirank.layers.mixing import TokenMixing
from unirank.layers.tokenizers import TokenizerKind, build_tokenizer, get_unused_tokenizer_settings
from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.settings import setting


@dataclass(frozen=True, kw_only=True)
class RankMixerSettings(ModelSettings):
    """Settings of `RankMixer`."""

    tokenizer: TokenizerKind = setting("chunk", "Method that maps fields to tokens")
    tokens: int = setting(4, "Number of feature tokens", low=1, high=1024)
    expansion: int = setting(2, "Feed-forward hidden width, as a multiple of the token width", low=1, high=64)
    activation: Activation = setting("softmax", "Activation applied to attention scores")
    init: Init = setting("stack", "Initialization scheme of per-token matrices")

    def unused(self) -> dict[str, str]:
        return get_unused_tokenizer_settings(self.tokenizer)


class RankMixer(Model):
    """Target attention, a tokenizer and token-mixing layers, followed by task towers on the mean token."""

    settings_type = RankMixerSettings

    def __init__(self, schema: Schema, settings: RankMixerSettings) -> None:
        super().__init__(settings.layout(schema))
        layout, width = self.layout, settings.width
        self.attention = TargetAttention(layout.event_width, width, settings.activation)
        feature_width = layout.request_width + 2 * layout.event_width
        self.tokenizer, tokens = build_tokenizer(
            settings.tokenizer, settings.tokens, feature_width, settings.embedding_width, width
        )
        self.layers = nn.Sequential()
        for _ in range(settings.depth):
            feed_forward = FeedForward(tokens, width, settings.expansion, settings.dropout, settings.init)
            self.layers.append(PreNormLayer(width, TokenMixing(tokens, width), feed_forward))
        self.towers = Towers(layout.tasks, width, settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        features = torch.cat([inputs.request, inputs.target, self.attention(inputs)], dim=1)
        return self.towers(average_tokens(self.layers(self.tokenizer(features))))
