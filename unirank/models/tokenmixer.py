"""TokenMixer: mixes the tokens, transforms them, and inverts the mixing before the residual connection."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unirank.data.schema import Schema
from unirank.layers.attention import Activation, TargetAttention
from unirank.layers.embeddings import Inputs
from unirank.layers.feed_forward import GatedFeedForward
from unirank.layers.layer import PreNormLayer
from unirank.layers.linear import Init
from unirank.layers.memory_layout import average_tokens
from unirank.layers.mixing import TokenMixing
from unirank.layers.tokenizers import ChunkTokenizer, Projectors
from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.settings import setting


@dataclass(frozen=True, kw_only=True)
class TokenMixerSettings(ModelSettings):
    """Settings of `TokenMixer`."""

    tokens: int = setting(4, "Number of feature tokens, excluding the global token", low=1, high=1024)
    expansion: int = setting(2, "Feed-forward hidden width, as a multiple of the token width", low=1, high=64)
    activation: Activation = setting("softmax", "Activation applied to target attention scores")
    init: Init = setting("stack", "Initialization scheme of per-token matrices")


class TokenMixer(Model):
    """Target attention, a global token and feature tokens, mixing layers, and task towers on the mean token."""

    settings_type = TokenMixerSettings

    def __init__(self, schema: Schema, settings: TokenMixerSettings) -> None:
        super().__init__(settings.layout(schema))
        layout, tokens = self.layout, settings.tokens + 1
        feature_width = layout.request_width + 2 * layout.event_width
        self.attention = TargetAttention(layout.event_width, settings.width, settings.activation)
        self.global_tokenizer = Projectors(1, feature_width, settings.width)
        self.tokenizer = ChunkTokenizer(settings.tokens, feature_width, settings.width)
        # Mixing is self-inverse only if the token count divides the width. Padding channels are trained as usual.
        self.padding_channels = -settings.width % tokens
        width = settings.width + self.padding_channels
        self.layers = nn.Sequential()
        for _ in range(settings.depth):
            mixed_feed_forward, token_feed_forward = (
                GatedFeedForward(tokens, width, settings.expansion, settings.dropout, settings.init) for _ in range(2)
            )
            mixer = nn.Sequential(TokenMixing(tokens, width), mixed_feed_forward, TokenMixing(tokens, width))
            self.layers.append(PreNormLayer(width, mixer, token_feed_forward))
        self.towers = Towers(layout.tasks, width, settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        features = torch.cat([inputs.request, inputs.target, self.attention(inputs)], dim=1)
        tokens = torch.cat([self.global_tokenizer(features), self.tokenizer(features)], dim=1)
        return self.towers(average_tokens(self.layers(F.pad(tokens, (0, self.padding_channels)))))
