"""DIN: a small MLP weights each history event by its relevance to the target, and a deep MLP takes the weighted sum.

PReLU replaces the paper's Dice, whose batch statistics would make a score depend on the other samples.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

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
class DINSettings(ModelSettings):
    """Settings of `DIN`."""

    width: int = setting(256, "Hidden width of the MLP", low=1, high=65_536)
    unit_width: int = setting(36, "Hidden width of the local activation unit", low=1, high=4096)


class LocalActivation(Layer):
    """`Inputs` -> [B, I]: the sum of the events s with the unnormalized weights MLP([s, t, s ⊙ t, s - t])."""

    def __init__(self, event_width: int, width: int) -> None:
        super().__init__()
        self.hidden, self.activation, self.output = linear(4 * event_width, width), nn.PReLU(width), linear(width, 1)

    def forward(self, inputs: Inputs) -> Tensor:
        inputs = inputs.trimmed()
        # Only s ⊙ t depends on both the event s and the target t. The other terms are computed once per s or t.
        event_weight, target_weight, product_weight, difference_weight = self.hidden.weight.chunk(4, dim=1)
        per_event = F.linear(inputs.events, event_weight + difference_weight)
        per_target = F.linear(inputs.target, target_weight - difference_weight, self.hidden.bias)
        events, target = inputs.events.to(per_event.dtype), inputs.target.to(per_event.dtype)
        per_pair = F.linear(inputs.windows(events) * target[:, None], product_weight)
        hidden = per_pair + inputs.windows(per_event) + per_target[:, None]
        weights = self.output(self.activation(hidden.flatten(0, 1))).view_as(inputs.history)  # [B, L]
        return window_sum(inputs.events, inputs.history, weights.to(inputs.events.dtype) * inputs.mask)


class DIN(Model):
    """A PReLU MLP on [request, target, weighted sum of events], followed by the task towers."""

    settings_type = DINSettings

    def __init__(self, schema: Schema, settings: DINSettings) -> None:
        super().__init__(settings.layout(schema))
        layout = self.layout
        self.interest = LocalActivation(layout.event_width, settings.unit_width)
        feature_width = layout.request_width + 2 * layout.event_width
        self.deep = build_mlp(feature_width, settings.width, settings.depth, settings.dropout, prelu=True)
        self.towers = Towers(layout.tasks, settings.width, settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        return self.towers(self.deep(torch.cat([inputs.request, inputs.target, self.interest(inputs)], dim=1)))

    def count_saved_macs(self) -> int:
        """Return the MACs saved by applying the event and target terms of the activation unit separately."""
        return (2 * self.layout.length - 1) * self.layout.event_width * self.interest.hidden.out_features
