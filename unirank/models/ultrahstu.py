"""UltraHSTU: gated, semi-local causal attention over events, truncated to the newest ones in the upper layers."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unirank.data.schema import Schema
from unirank.errors import UniRankError
from unirank.layers.deduplication import apply_to_valid_rows
from unirank.layers.embeddings import Inputs, Layout
from unirank.layers.feed_forward import FeedForward
from unirank.layers.layer import Layer
from unirank.layers.linear import linear
from unirank.layers.multi_head import check_heads, compute_absorbed_attention
from unirank.layers.sequence import Span, TokenSequence, find_request_repeats
from unirank.layers.tokenizers import Projectors
from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.settings import SettingValue, setting

_LOCAL_ATTENTION_SETTINGS = ("window", "global_rows", "later_window", "later_global_rows")


@dataclass(frozen=True, kw_only=True)
class UltraHSTUSettings(ModelSettings):
    """Settings of `UltraHSTU`."""

    heads: int = setting(2, "Number of attention heads", low=1, high=256)
    expansion: int = setting(4, "Hidden width of both MLPs, as a multiple of the token width", low=1, high=64)
    window: int = setting(
        32, "Local attention window, including the query and excluding the context", low=1, high=65_536
    )
    global_rows: int = setting(20, "Number of newest rows that attend to all earlier rows", low=0, high=65_536)
    later_window: int | None = setting(None, "window after the first layer; auto is the same", low=1, high=65_536)
    later_global_rows: int | None = setting(
        None, "global_rows after the first layer; auto is the same", low=0, high=65_536
    )
    uncut_layers: int | None = setting(
        None, "Layers before the sequence is truncated; auto is all but the last", low=1, high=256
    )
    kept_share: float = setting(0.5, "Fraction of the history and the target that truncation keeps", low=1e-6, high=1)

    def check(self) -> None:
        check_heads(self.heads, self.width)
        if self.untruncated_layers > self.depth:
            raise UniRankError(
                f"Setting 'uncut_layers' ({self.untruncated_layers}) must be at most the depth ({self.depth})."
            )

    def unused(self) -> dict[str, str]:
        reason = "the last layer computes only the target, which attends to every row"
        unused = dict.fromkeys(_LOCAL_ATTENTION_SETTINGS[2 * (self.depth - 1) :], reason)
        return unused | (
            {"kept_share": "no layer follows the truncation"} if self.untruncated_layers == self.depth else {}
        )

    @property
    def untruncated_layers(self) -> int:
        """The number of layers before the sequence is truncated: `uncut_layers`, with auto resolved."""
        return self.uncut_layers or max(self.depth - 1, 1)

    def get_attention_range(self, layer_index: int) -> tuple[int, int]:
        """Return the window size and the number of global rows of the layer at `layer_index`."""
        if layer_index == 0:
            return self.window, self.global_rows
        global_rows = self.global_rows if self.later_global_rows is None else self.later_global_rows
        return self.later_window or self.window, global_rows

    def layout(self, schema: Schema) -> Layout:
        """Return the layout for `schema`. The action embedding is added to the item's fields, and is as wide."""
        return Layout(schema, self.length, self.embedding_width, action_width=len(schema.item) * self.embedding_width)


class UltraHSTULayer(Layer):
    """Gated attention and a feed-forward network. It returns only the rows in `output_span`."""

    def __init__(self, settings: UltraHSTUSettings, output_span: Span, window: int, global_rows: int) -> None:
        super().__init__()
        width, hidden_width = settings.width, settings.expansion * settings.width
        self.heads, self.output_span, self.window, self.global_rows = settings.heads, output_span, window, global_rows
        self.input_norm, self.attention_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.up, self.down = linear(width, hidden_width, bias=False), linear(hidden_width, 4 * width, bias=False)
        self.dropout = nn.Dropout(settings.dropout)
        self.feed_forward = FeedForward(None, width, settings.expansion, settings.dropout, activation=F.silu)

    def forward(self, sequence: TokenSequence, valid_mask: Tensor) -> TokenSequence:
        output_span = self.output_span.clamp_length(sequence.length)
        hidden = sequence.map_rows(lambda x: self.dropout(F.silu(self.up(self.input_norm(x)))))
        gate_weight, query_weight, key_weight, value_weight = self.down.weight.chunk(4)
        output_hidden = hidden.select_span(output_span)
        gate = _project_rows(output_hidden, gate_weight).gather_packed_rows()
        query = _project_rows(output_hidden, query_weight)
        if output_span.size == 1:  # only the target, which attends to every row
            attended = compute_absorbed_attention(
                query.to_dense(), hidden.to_dense(), key_weight, value_weight, self.heads, valid_mask[:, None]
            )
        else:
            attention_mask = (
                self._build_attention_mask(output_span, valid_mask.shape[1], valid_mask.device) & valid_mask[:, None]
            )
            attended = query.compute_attention(
                _project_rows(hidden, key_weight), _project_rows(hidden, value_weight), self.heads, attention_mask
            )
        gated = self.attention_norm(attended) * F.silu(gate)
        residual = apply_to_valid_rows(
            self.feed_forward, gated, output_hidden.select_packed_entries(output_span.select_rows(valid_mask))
        )
        return output_hidden.unpack_rows(sequence.select_span(output_span).gather_packed_rows() + residual)

    def _build_attention_mask(self, output_span: Span, row_count: int, device: torch.device) -> Tensor:
        """Return the semi-local causal mask [Q, N] for the rows in `output_span`."""
        key_index = torch.arange(row_count, device=device)[None]
        query_index = output_span.select_rows(key_index).T
        is_context, is_local = key_index == 0, query_index - key_index < self.window
        is_global = query_index >= row_count - self.global_rows
        return (key_index <= query_index) & (is_context | is_local | is_global)

    def count_saved_macs(self, row_count: int) -> int:
        """Return the MACs that pruning and weight absorption save on a sequence of `row_count` rows."""
        (hidden_width, width), query_count = self.up.weight.shape, self.output_span.size
        pruned_macs = (row_count - query_count) * (4 * hidden_width * width + 2 * row_count * width)
        absorbed_macs = 2 * (row_count - 1) * hidden_width * width + 2 * row_count * (width - self.heads * hidden_width)
        return pruned_macs + (absorbed_macs if query_count == 1 else 0)


def _project_rows(hidden: TokenSequence, weight: Tensor) -> TokenSequence:
    return hidden.map_rows(lambda x: F.linear(x, weight))


class UltraHSTU(Model):
    """UltraHSTU layers on [context, events, target], followed by task towers on the target's row."""

    settings_type = UltraHSTUSettings
    paper_settings: ClassVar[dict[str, dict[str, SettingValue]]] = {
        dataset: {"heads": 1, "later_global_rows": 10} for dataset in ("qk-video", "taobao", "merrec")
    }

    def __init__(self, schema: Schema, settings: UltraHSTUSettings) -> None:
        super().__init__(settings.layout(schema))
        layout, width, self.settings = self.layout, settings.width, settings
        self.request_projector = Projectors(1, layout.request_width, width)
        self.event_projector = Projectors(1, layout.event_width // 2, width)
        full_span = Span(1, layout.length + 1)
        truncated_span = Span(1, max(1, math.floor(settings.kept_share * full_span.suffix_length)))
        self.spans = [
            full_span if layer_index < settings.untruncated_layers else truncated_span
            for layer_index in range(settings.depth)
        ]
        self.layers = nn.ModuleList(
            UltraHSTULayer(settings, output_span, *settings.get_attention_range(layer_index))
            for layer_index, output_span in enumerate([*self.spans[1:], Span(0, 1)])
        )
        self.towers = Towers(layout.tasks, width, settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        inputs = inputs.trimmed()
        repeats = find_request_repeats(inputs, self.settings.dropout * self.training)
        request = self.request_projector(repeats.select_unique(inputs.request))
        events, target = self._project_events(inputs.events), self._project_events(inputs.target)
        sequence = TokenSequence.from_parts([(request, repeats), (events, inputs.history), (target, None)], repeats)
        valid_mask = F.pad(inputs.mask, (1, 1), value=True)
        for layer, span in zip(self.layers, self.spans, strict=True):
            sequence = layer(sequence, span.clamp_length(valid_mask.shape[1]).select_rows(valid_mask))
        return self.towers(sequence.to_dense()[:, -1])

    def _project_events(self, embedded: Tensor) -> Tensor:
        item, action = embedded.chunk(2, dim=1)
        return self.event_projector(item + action)

    def count_saved_macs(self) -> int:
        """Return the MACs saved in all layers."""
        layers = (layer for layer in self.layers if isinstance(layer, UltraHSTULayer))
        return sum(layer.count_saved_macs(span.size) for layer, span in zip(layers, self.spans, strict=True))
