from dataclasses import dataclass

import torch

from unirank.layers.attention import TargetAttention
from unirank.layers.feed_forward import FeedForward
from unirank.layers.layer import PreNormLayer
from unirank.layers.linear import linear
from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.settings import setting


@dataclass(frozen=True, kw_only=True)
class MySettings(ModelSettings):  # brings width, depth, length, embedding_width and dropout
    expansion: int = setting(2, "Feed-forward width, as a multiple of the width", low=1)


class MyModel(Model):
    settings_type = MySettings

    def __init__(self, schema, settings):
        super().__init__(settings.layout(schema))
        layout, width = self.layout, settings.width
        self.attention = TargetAttention(layout.event_width, width)
        self.layers = torch.nn.Sequential(linear(layout.request_width + 2 * layout.event_width, width))
        for _ in range(settings.depth):
            self.layers.append(PreNormLayer(width, linear(width, width), FeedForward(None, width, settings.expansion)))
        self.towers = Towers(layout.tasks, width, settings.dropout)

    def forward(self, inputs):
        features = torch.cat([inputs.request, inputs.target, self.attention(inputs)], dim=1)
        return self.towers(self.layers(features))
