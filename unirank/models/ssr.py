"""SSR: parallel views of the features, each sparsified by iterative inhibition among its channels and then fused."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unirank.data.schema import Schema
from unirank.layers.attention import Activation, TargetAttention
from unirank.layers.embeddings import Inputs
from unirank.layers.layer import Layer
from unirank.layers.linear import PerTokenLinear
from unirank.layers.memory_layout import LayerNorm, apply_rowwise, average_tokens
from unirank.layers.tokenizers import Projectors
from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.settings import setting


@dataclass(frozen=True, kw_only=True)
class SSRSettings(ModelSettings):
    """Settings of `SSR`."""

    tokens: int = setting(4, "Number of parallel views of each layer's input", low=1, high=1024)
    rounds: int = setting(5, "Number of inhibition iterations in a view", low=1, high=100)
    inhibition: float = setting(0.1, "Initial fraction of the channel mean that an iteration subtracts", low=0, high=1)
    activation: Activation = setting("softmax", "Activation applied to target attention scores")


class SparseViews(Layer):
    """One layer of T views, each of the whole input: [B, C] or [B, T, D] -> [B, T, D]."""

    def __init__(self, input_width: int, settings: SSRSettings) -> None:
        super().__init__()
        views, width = settings.tokens, settings.width
        self.projectors = Projectors(views, input_width, width)
        self.rates = nn.Parameter(torch.full((views, settings.rounds), settings.inhibition))
        self.gain = nn.Parameter(torch.ones(views, width))
        self.fuse = PerTokenLinear(views, width, width, init="ordinary")
        self.dropout, self.norm = nn.Dropout(settings.dropout), LayerNorm(width)

    def compute_sparse_views(self, x: Tensor) -> Tensor:
        """Return the views of `x` after inhibition, [B, T, D].

        An inhibition rate can become negative, so a single cumulative threshold would not be exact.
        """
        y = self.projectors(x.flatten(1)).relu()
        for inhibition_rate in (self.rates / y.shape[2]).split(1, dim=1):
            y = (y - inhibition_rate * y.sum(2, keepdim=True)).relu_()
        return y

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.dropout(apply_rowwise(F.gelu, self.fuse(self.compute_sparse_views(x) * self.gain))))


class SSR(Model):
    """Target attention and layers of sparse views, followed by task towers on the mean view."""

    settings_type = SSRSettings

    def __init__(self, schema: Schema, settings: SSRSettings) -> None:
        super().__init__(settings.layout(schema))
        layout, width = self.layout, settings.width
        self.attention = TargetAttention(layout.event_width, width, settings.activation)
        self.layers = nn.Sequential(SparseViews(layout.request_width + 2 * layout.event_width, settings))
        self.layers.extend(SparseViews(settings.tokens * width, settings) for _ in range(settings.depth - 1))
        self.towers = Towers(layout.tasks, width, settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        features = torch.cat([inputs.request, inputs.target, self.attention(inputs)], dim=1)
        return self.towers(average_tokens(self.layers(features)))
