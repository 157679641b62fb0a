"""EST: one token per field, each with separate weights, cross-attends to a history that has no self-attention."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unirank.data.schema import Schema
from unirank.layers.embeddings import Inputs
from unirank.layers.feed_forward import FeedForward
from unirank.layers.layer import Layer
from unirank.layers.linear import Init, PerTokenLinear, linear
from unirank.layers.memory_layout import LayerNorm
from unirank.layers.multi_head import check_heads, compute_attention
from unirank.layers.rows import gather_rows
from unirank.layers.tokenizers import ChunkTokenizer
from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.settings import setting


@dataclass(frozen=True, kw_only=True)
class ESTSettings(ModelSettings):
    """Settings of `EST`."""

    heads: int = setting(2, "Number of attention heads", low=1, high=256)
    expansion: int = setting(4, "Feed-forward hidden width, as a multiple of the token width", low=1, high=64)
    init: Init = setting("stack", "Initialization scheme of per-token matrices")

    def check(self) -> None:
        check_heads(self.heads, self.width)


class ESTLayer(Layer):
    """Updates the field tokens [B, T, D] and the batch's unique events [E, D]."""

    def __init__(self, tokens: int, settings: ESTSettings) -> None:
        super().__init__()
        width, expansion, self.heads = settings.width, settings.expansion, settings.heads
        self.attention_norm, self.feed_forward_norm = LayerNorm(width), LayerNorm(width)
        self.query = PerTokenLinear(tokens, width, width, init=settings.init, bias=False)
        self.key, self.value = linear(width, width, bias=False), linear(width, width, bias=False)
        self.output = PerTokenLinear(tokens, width, width, init=settings.init, bias=False)
        self.field_feed_forward = FeedForward(tokens, width, expansion, init=settings.init, activation=F.relu)
        self.event_feed_forward = FeedForward(None, width, expansion, activation=F.relu)

    def forward(self, fields: Tensor, events: Tensor, history: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        query, normed = self.query(self.attention_norm(fields)), self.attention_norm(events)
        # [E, D] -> [B, L, D]
        key, value = gather_rows(self.key(normed), history), gather_rows(self.value(normed), history)
        fields = fields + self.output(compute_attention(query, key, value, self.heads, mask[:, None]))
        return (
            fields + self.field_feed_forward(self.feed_forward_norm(fields)),
            events + self.event_feed_forward(self.feed_forward_norm(events)),
        )


class EST(Model):
    """EST layers, followed by task towers on all field tokens and the mean event."""

    settings_type = ESTSettings

    def __init__(self, schema: Schema, settings: ESTSettings) -> None:
        super().__init__(settings.layout(schema))
        layout, width = self.layout, settings.width
        tokens = len(schema.request_fields + schema.event_fields)
        self.tokenizer = ChunkTokenizer(tokens, layout.request_width + layout.event_width, width)
        self.event_tokens = linear(layout.event_width, width)
        self.layers = nn.ModuleList(ESTLayer(tokens, settings) for _ in range(settings.depth))
        self.towers = Towers(layout.tasks, (tokens + 1) * width, settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        inputs = inputs.trimmed()
        fields = self.tokenizer(torch.cat([inputs.request, inputs.target], dim=1))
        events, mask = self.event_tokens(inputs.events), inputs.mask
        for layer in self.layers:
            fields, events = layer(fields, events, inputs.history, mask)
        unique_inputs, repeats = inputs.distinct_windows()
        mean_event = repeats.each(unique_inputs.mean(unique_inputs.windows(events)))
        return self.towers(torch.cat([fields.flatten(1), mean_event], dim=1))
