"""DCN V2: explicit feature crosses, stacked with or parallel to an MLP. The history is mean-pooled."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from unirank.data.schema import Schema
from unirank.layers.embeddings import Inputs
from unirank.layers.layer import Layer
from unirank.layers.linear import linear
from unirank.layers.mlp import build_mlp
from unirank.layers.towers import Towers
from unirank.layers.windows import window_sum
from unirank.models.base import Model, ModelSettings
from unirank.settings import setting


@dataclass(frozen=True, kw_only=True)
class DCNv2Settings(ModelSettings):
    """Settings of `DCNv2`."""

    width: int = setting(256, "Hidden width of the MLP", low=1, high=65_536)
    depth: int = setting(3, "Number of MLP layers", low=1, high=256)
    cross_depth: int = setting(3, "Number of cross layers", low=1, high=256)
    rank: int | None = setting(None, "Rank of a cross layer's matrix; none is full rank", low=1, high=65_536)
    structure: Literal["stacked", "parallel"] = setting("parallel", "MLP after, or parallel to, the cross layers")


class CrossLayer(Layer):
    """features ⊙ (xW + b) + x on [B, C], which raises the polynomial degree of `x` by one."""

    def __init__(self, width: int, rank: int | None) -> None:
        super().__init__()
        self.down = nn.Identity() if rank is None else linear(width, rank, bias=False)
        self.up = linear(rank or width, width)

    def forward(self, features: Tensor, x: Tensor) -> Tensor:
        return features * self.up(self.down(x)) + x


class DCNv2(Model):
    """Cross layers and an MLP on [request, target, mean event], followed by the task towers."""

    settings_type = DCNv2Settings

    def __init__(self, schema: Schema, settings: DCNv2Settings) -> None:
        super().__init__(settings.layout(schema))
        layout, self.stacked = self.layout, settings.structure == "stacked"
        feature_width = layout.request_width + 2 * layout.event_width
        self.crosses = nn.ModuleList(CrossLayer(feature_width, settings.rank) for _ in range(settings.cross_depth))
        self.deep = build_mlp(feature_width, settings.width, settings.depth, settings.dropout)
        self.towers = Towers(layout.tasks, settings.width + (0 if self.stacked else feature_width), settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        unique_inputs, repeats = inputs.trimmed().distinct_windows()
        valid_mask = unique_inputs.mask.to(inputs.events.dtype)
        mean_event = repeats.each(
            window_sum(inputs.events, unique_inputs.history, valid_mask / valid_mask.sum(1, keepdim=True).clamp(min=1))
        )
        crossed = features = torch.cat([inputs.request, inputs.target, mean_event], dim=1)
        for layer in self.crosses:
            crossed = layer(features, crossed)
        return self.towers(self.deep(crossed) if self.stacked else torch.cat([crossed, self.deep(features)], dim=1))
