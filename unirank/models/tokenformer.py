"""TokenFormer: fields, events and the target in one causal sequence, with full attention, then sliding windows."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unirank.data.schema import Schema
from unirank.errors import UniRankError
from unirank.layers.deduplication import Repeats, apply_to_valid_rows
from unirank.layers.embeddings import Inputs
from unirank.layers.feed_forward import GatedFeedForward
from unirank.layers.layer import Layer
from unirank.layers.linear import build_learned_tokens, linear
from unirank.layers.multi_head import build_causal_mask, check_heads
from unirank.layers.sequence import Span, TokenSequence, find_request_repeats
from unirank.layers.tokenizers import ChunkTokenizer, Projectors
from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.settings import setting


@dataclass(frozen=True, kw_only=True)
class TokenFormerSettings(ModelSettings):
    """Settings of `TokenFormer`."""

    heads: int = setting(2, "Number of attention heads", low=1, high=256)
    expansion: int = setting(4, "Feed-forward hidden width, as a multiple of the token width", low=1, high=64)
    full_layers: int | None = setting(
        None, "Number of full-attention layers; auto is all but the last", low=1, high=256
    )
    window: int = setting(
        16, "Sliding window of the last layer; doubles in each windowed layer below", low=2, high=65_536
    )

    def check(self) -> None:
        check_heads(self.heads, self.width)
        if self.full_layers is not None and self.full_layers > self.depth:
            raise UniRankError(f"Setting 'full_layers' ({self.full_layers}) must be at most the depth ({self.depth}).")

    def unused(self) -> dict[str, str]:
        return {} if self.compute_window_sizes() else {"window": "every layer uses full attention"}

    def compute_window_sizes(self) -> list[int]:
        """Return the window size of each sliding-window layer. These follow the full-attention layers."""
        layer_count = self.depth - (self.full_layers or max(self.depth - 1, 1))
        return [self.window * 2**layers_above for layers_above in reversed(range(layer_count))]

    def compute_layer_shapes(self, field_count: int, length: int) -> list[tuple[int, int, int]]:
        """Return each layer's query count, key count and window, for `field_count` fields and `length` slots.

        Queries and keys are the last rows of the sequence.
        """
        # Work backwards from the target's row. No sliding-window layer propagates a field row to it.
        shapes, query_count, row_count = [], 1, field_count + length + 3
        for window in reversed(self.compute_window_sizes()):
            key_count = min(query_count + window - 1, row_count - field_count)
            shapes.append((query_count, key_count, min(window, key_count)))
            query_count = key_count
        while len(shapes) < self.depth:
            shapes.append((query_count, row_count, row_count))
            query_count = row_count
        return shapes[::-1]


class TokenFormerLayer(Layer):
    """Attends to the last `key_count` rows of the sequence, and returns the last `query_count` rows."""

    def __init__(self, settings: TokenFormerSettings) -> None:
        super().__init__()
        width, self.heads = settings.width, settings.heads
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.gate = (linear(width, width, bias=False) for _ in range(4))
        self.feed_forward = GatedFeedForward(None, width, settings.expansion, settings.dropout)

    def forward(
        self, sequence: TokenSequence, valid_mask: Tensor, query_count: int, key_count: int, window: int
    ) -> TokenSequence:
        output_span = Span(0, query_count)
        normed = sequence.map_rows(self.attention_norm)
        queries = normed.select_span(output_span)
        causal_mask = build_causal_mask(query_count, key_count, valid_mask.device)
        attention_mask = causal_mask.triu(key_count - query_count - window + 1) & valid_mask[:, None, -key_count:]
        attended = queries.map_rows(self.query).compute_attention(
            normed.map_rows(self.key), normed.map_rows(self.value), self.heads, attention_mask
        )
        x = (
            sequence.select_span(output_span).gather_packed_rows()
            + attended * queries.map_rows(self.gate).gather_packed_rows().sigmoid()
        )
        residual = apply_to_valid_rows(
            lambda rows: self.feed_forward(self.feed_forward_norm(rows)),
            x,
            queries.select_packed_entries(output_span.select_rows(valid_mask)),
        )
        return queries.unpack_rows(x + residual)


class TokenFormer(Model):
    """Causal layers on [fields, separator, events, separator, target], and task towers on the target's row."""

    settings_type = TokenFormerSettings

    def __init__(self, schema: Schema, settings: TokenFormerSettings) -> None:
        super().__init__(settings.layout(schema))
        layout, width, field_count = self.layout, settings.width, len(schema.request_fields)
        self.settings = settings
        self.tokenizer = ChunkTokenizer(field_count, layout.request_width, width)
        self.event_projector, self.target_projector = (Projectors(1, layout.event_width, width) for _ in range(2))
        self.before_history, self.before_target = build_learned_tokens(1, width), build_learned_tokens(1, width)
        self.layers = nn.ModuleList(TokenFormerLayer(settings) for _ in range(settings.depth))
        self.towers = Towers(layout.tasks, width, settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        inputs = inputs.trimmed()
        repeats = find_request_repeats(inputs, self.settings.dropout * self.training)
        fields = self.tokenizer(repeats.select_unique(inputs.request))
        # Every padding slot holds the first separator, and only the one next to the oldest event is valid.
        # Distances between rows thus exclude the padding.
        history = F.pad(inputs.history, (1, 0))
        valid_mask = F.pad(inputs.mask, (fields.shape[1], 3), value=True)
        events = torch.cat([self.before_history, self.event_projector(inputs.events)[1:, 0]])
        parts: list[tuple[Tensor, Tensor | Repeats | None]] = [
            (fields, repeats),
            (events, history),
            (self.before_target, torch.zeros_like(history[:, :1])),
            (self.target_projector(inputs.target), None),
        ]
        sequence = TokenSequence.from_parts(parts, repeats)
        shapes = self.settings.compute_layer_shapes(fields.shape[1], inputs.history.shape[1])
        for layer, shape in zip(self.layers, shapes, strict=True):
            sequence = layer(sequence, valid_mask, *shape)
        return self.towers(sequence.to_dense()[:, -1])

    def count_saved_macs(self) -> int:
        """Return the MACs of the rows that can't affect the target's row, and of the separators' projections."""
        settings, field_count = self.settings, len(self.layout.schema.request_fields)
        shapes = settings.compute_layer_shapes(field_count, settings.length)
        row_count = field_count + settings.length + 3
        width = settings.width
        projection_macs, feed_forward_macs = width**2, 3 * settings.expansion * width**2
        pruned_macs = sum(
            (row_count - query_count) * (2 * projection_macs + feed_forward_macs)
            + (row_count - key_count) * 2 * projection_macs
            + (row_count**2 - query_count * key_count) * 2 * width
            for query_count, key_count, _ in shapes
        )
        # The first layer projects each separator once per batch, not once per sample.
        return pruned_macs + 2 * (4 if shapes[0][0] == row_count else 2) * projection_macs
