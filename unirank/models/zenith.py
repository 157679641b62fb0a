"""Zenith: wide user and item id embeddings as separate tokens, and attention with per-token projections."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unirank.data.schema import Schema
from unirank.layers.attention import Activation, TargetAttention
from unirank.layers.embeddings import Inputs, Layout
from unirank.layers.feed_forward import GatedFeedForward
from unirank.layers.layer import PreNormLayer
from unirank.layers.linear import Init, PerTokenLinear, linear
from unirank.layers.memory_layout import average_tokens
from unirank.layers.multi_head import check_heads, compute_attention
from unirank.layers.tokenizers import ChunkTokenizer, Projectors
from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.settings import setting


@dataclass(frozen=True, kw_only=True)
class ZenithSettings(ModelSettings):
    """Settings of `Zenith`."""

    id_width: int = setting(48, "Embedding width of the user id and the item id", low=1, high=4096)
    tokens: int = setting(2, "Number of request tokens, and also of target-and-history tokens", low=1, high=512)
    heads: int = setting(2, "Number of attention heads", low=1, high=1024)
    expansion: int = setting(2, "Feed-forward hidden width, as a multiple of the token width", low=1, high=64)
    activation: Activation = setting("softmax", "Activation applied to target attention scores")
    init: Init = setting("stack", "Initialization scheme of per-token matrices")

    def check(self) -> None:
        check_heads(self.heads, self.width)

    def layout(self, schema: Schema) -> Layout:
        """Return the layout for `schema`, with `id_width` for the user id and the item id."""
        return Layout(schema, self.length, self.embedding_width, self.id_width)


class PerTokenAttention(nn.Module):
    """Self-attention on [B, T, D] with per-token query, key and value matrices, and a shared output matrix."""

    def __init__(self, tokens: int, width: int, heads: int, init: Init) -> None:
        super().__init__()
        self.query, self.key, self.value = (
            PerTokenLinear(tokens, width, width, init=init, bias=False) for _ in range(3)
        )
        self.output, self.heads = linear(width, width, bias=False), heads

    def forward(self, x: Tensor) -> Tensor:
        return self.output(compute_attention(self.query(x), self.key(x), self.value(x), self.heads))


class Zenith(Model):
    """Id, request and item tokens, per-token attention layers, and task towers on the mean token."""

    settings_type = ZenithSettings

    def __init__(self, schema: Schema, settings: ZenithSettings) -> None:
        super().__init__(settings.layout(schema))
        layout, width, tokens = self.layout, settings.width, 2 + 2 * settings.tokens
        self.id_width = settings.id_width
        self.attention = TargetAttention(layout.event_width, width, settings.activation)
        self.id_tokenizer = Projectors(2, self.id_width, width)
        self.request_tokenizer = ChunkTokenizer(settings.tokens, layout.request_width - self.id_width, width)
        self.item_tokenizer = ChunkTokenizer(settings.tokens, 2 * layout.event_width, width)
        self.layers = nn.Sequential()
        for _ in range(settings.depth):
            attention = PerTokenAttention(tokens, width, settings.heads, settings.init)
            feed_forward = GatedFeedForward(tokens, width, settings.expansion, settings.dropout, settings.init)
            self.layers.append(PreNormLayer(width, attention, feed_forward))
        self.towers = Towers(layout.tasks, width, settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        ids = torch.stack([inputs.request[:, : self.id_width], inputs.target[:, : self.id_width]], dim=1)
        # Move the item id to the end of each event. Its position determines which chunk contains it.
        target, events = (x.roll(-self.id_width, dims=1) for x in (inputs.target, inputs.events))
        pooled = self.attention(inputs._replace(target=target, events=events))
        tokens = [
            self.id_tokenizer(ids),
            self.request_tokenizer(inputs.request[:, self.id_width :]),
            self.item_tokenizer(torch.cat([target, pooled], dim=1)),
        ]
        return self.towers(average_tokens(self.layers(torch.cat(tokens, dim=1))))
