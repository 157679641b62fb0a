"""HiFormer: attention over field and task tokens, where each query, key and value is a low-rank map of all tokens."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unirank.data.schema import Schema
from unirank.layers.attention import Activation, TargetAttention
from unirank.layers.embeddings import Inputs
from unirank.layers.feed_forward import FeedForward
from unirank.layers.layer import Layer
from unirank.layers.linear import Init, build_learned_tokens, linear
from unirank.layers.memory_layout import LayerNorm
from unirank.layers.multi_head import check_heads, compute_attention
from unirank.layers.sequence import Span
from unirank.layers.tokenizers import ChunkTokenizer
from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.settings import SettingValue, setting


@dataclass(frozen=True, kw_only=True)
class HiFormerSettings(ModelSettings):
    """Settings of `HiFormer`."""

    heads: int = setting(2, "Number of attention heads", low=1, high=1024)
    rank: int = setting(256, "Rank of the composite query, key and value projections", low=1, high=65_536)
    expansion: int = setting(2, "Feed-forward hidden width, as a multiple of the token width", low=1, high=64)
    activation: Activation = setting("softmax", "Activation applied to target attention scores")
    init: Init = setting("stack", "Initialization scheme of per-token matrices")

    def check(self) -> None:
        check_heads(self.heads, self.width)


class CompositeLayer(Layer):
    """A pre-norm layer that returns its last `output_tokens` tokens: [B, T, D] -> [B, output_tokens, D].

    The last `constant_tokens` input tokens must be equal in all samples, and are projected once.
    """

    def __init__(self, settings: HiFormerSettings, tokens: int, output_tokens: int, constant_tokens: int) -> None:
        super().__init__()
        width, rank = settings.width, settings.rank
        self.heads, self.output_tokens, self.varying_tokens = settings.heads, output_tokens, tokens - constant_tokens
        self.attention_norm, self.feed_forward_norm = LayerNorm(width), LayerNorm(width)
        self.query_down, self.key_down, self.value_down = (linear(tokens * width, rank, bias=False) for _ in range(3))
        self.query_up, self.key_up, self.value_up = (
            linear(rank, count * width, bias=False) for count in (output_tokens, tokens, tokens)
        )
        self.feed_forward = FeedForward(
            output_tokens, width, settings.expansion, settings.dropout, settings.init, pruned_from=tokens
        )
        # Initialize the pruned query projection at the scale of the unpruned one.
        nn.init.normal_(self.query_up.weight, std=math.sqrt(2 / (rank + tokens * width)))

    def forward(self, x: Tensor) -> Tensor:
        normed, varying_width = (
            self.attention_norm(x).flatten(1),
            self.varying_tokens * x.shape[2],
        )  # [B, T, D] -> [B, T×D]
        down_weight = torch.cat([self.query_down.weight, self.key_down.weight, self.value_down.weight])
        if varying_width < normed.shape[1]:
            (varying, constant), (varying_weight, constant_weight) = (
                part.split([varying_width, normed.shape[1] - varying_width], dim=1) for part in (normed, down_weight)
            )
            reduced = F.linear(varying, varying_weight, F.linear(constant[0], constant_weight))
        else:
            reduced = F.linear(normed, down_weight)
        query, key, value = (
            up(part).unflatten(1, (-1, x.shape[2]))  # [B, T×D] -> [B, T, D]
            for up, part in zip((self.query_up, self.key_up, self.value_up), reduced.chunk(3, dim=1), strict=True)
        )
        x = Span(0, self.output_tokens).select_rows(x) + compute_attention(query, key, value, self.heads)
        return x + self.feed_forward(self.feed_forward_norm(x))


class HiFormer(Model):
    """Composite attention layers on field and task tokens. Each tower takes its task's token."""

    settings_type = HiFormerSettings
    small_data_defaults: ClassVar[dict[str, SettingValue]] = Model.small_data_defaults | {"rank": 32}

    def __init__(self, schema: Schema, settings: HiFormerSettings) -> None:
        super().__init__(settings.layout(schema))
        layout, width, tasks = self.layout, settings.width, self.layout.tasks
        feature_width = layout.request_width + 2 * layout.event_width
        self.settings, self.field_count = settings, feature_width // settings.embedding_width
        self.attention = TargetAttention(layout.event_width, width, settings.activation)
        self.tokenizer = ChunkTokenizer(self.field_count, feature_width, width)
        self.task_tokens = build_learned_tokens(tasks, width)
        self.layers = nn.Sequential()
        for index in range(settings.depth):
            tokens = self.field_count + tasks
            output_tokens = tasks if index == settings.depth - 1 else tokens  # the towers use only task tokens
            self.layers.append(
                CompositeLayer(settings, tokens, output_tokens, constant_tokens=tasks if index == 0 else 0)
            )
        self.towers = Towers(tasks, width, settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        fields = self.tokenizer(torch.cat([inputs.request, inputs.target, self.attention(inputs)], dim=1))
        return self.towers(self.layers(torch.cat([fields, self.task_tokens.expand(fields.shape[0], -1, -1)], dim=1)))

    def count_dead_parameters(self) -> int:
        """Count the last layer's query and feed-forward weights for field tokens, whose outputs are unused."""
        width = self.settings.width
        rank = self.settings.rank
        hidden_width = self.settings.expansion * self.settings.width
        return self.field_count * (rank * width + 2 * hidden_width * width + hidden_width + width)

    def count_saved_macs(self) -> int:
        """Add the MACs of the last layer's field tokens and of the first layer's constant task tokens."""
        width, rank, tasks = self.settings.width, self.settings.rank, self.layout.tasks
        pruned_macs = (
            self.field_count * width * (rank + 2 * (self.field_count + tasks) + 2 * self.settings.expansion * width)
        )
        return super().count_saved_macs() + pruned_macs + 3 * tasks * width * rank
