"""OneTrans: one causal transformer over the history and the feature tokens, which prunes old events in each layer."""

import functools
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unirank.data.schema import Schema
from unirank.layers.attention import Activation
from unirank.layers.deduplication import Repeats, apply_to_valid_rows
from unirank.layers.embeddings import Inputs
from unirank.layers.enhancements import (
    BoundaryTokens,
    EnhancedAttention,
    EnhancementSettings,
    RowNorm,
    compute_event_positions,
)
from unirank.layers.feed_forward import FeedForward
from unirank.layers.layer import Layer
from unirank.layers.linear import Init, PerTokenLinear, linear
from unirank.layers.multi_head import build_causal_mask
from unirank.layers.rows import gather_rows
from unirank.layers.tokenizers import TokenizerKind, build_tokenizer, get_unused_tokenizer_settings
from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.settings import SettingValue, setting


@dataclass(frozen=True, kw_only=True)
class OneTransSettings(EnhancementSettings, ModelSettings):
    """Settings of `OneTrans`."""

    tokenizer: TokenizerKind = setting("auto", "Method that maps fields to tokens")
    tokens: int = setting(4, "Number of feature tokens", low=1, high=1024)
    heads: int = setting(2, "Number of attention heads", low=1, high=1024)
    expansion: int = setting(4, "Feed-forward hidden width, as a multiple of the token width", low=1, high=64)
    pruning: float = setting(0.5, "Fraction of the history that each layer prunes, oldest first", low=0, high=0.99)
    activation: Activation = setting("softmax", "Activation applied to attention scores")
    init: Init = setting("stack", "Initialization scheme of per-token matrices")

    def check(self) -> None:
        self.check_attention(self.width, self.heads)

    def unused(self) -> dict[str, str]:
        multi_layer_settings = {"pruning": "no layer follows the first", "attres": "no layer follows the first"}
        return get_unused_tokenizer_settings(self.tokenizer) | (multi_layer_settings if self.depth == 1 else {})

    def compute_history_lengths(self) -> list[int]:
        """Return the history length at the input of each layer, and then at the output of the last."""
        lengths = [self.length]
        for _ in range(self.depth):
            # In floating point, 0.29 × 100 < 29.
            lengths.append(lengths[-1] - int(Fraction(str(self.pruning)) * lengths[-1]))
        return lengths


class LayerState(NamedTuple):
    """The activations between layers: N history rows, including boundary tokens, and T feature tokens.

    The history never attends to the features, so it is stored once for each of the W unique windows.
    """

    history: Tensor  # [W, N, D]; before the first layer, the unique events [E, D]
    indices: Tensor | None  # before the first layer, indices [W, N] into `history`
    features: Tensor  # [B, T, D]
    valid_mask: Tensor  # [B, N+T]
    positions: Tensor  # [B, N+T]
    scores: Tensor | None = None  # [B, H, N+T, N+T], with `attres`


class OneTransLayer(Layer):
    """Outputs the newest `output_length` history slots, or none if that is None, and all feature tokens.

    The pruned slots serve only as keys and values. The `own_` modules hold the feature tokens' per-token weights.
    """

    def __init__(self, settings: OneTransSettings, tokens: int, output_length: int | None) -> None:
        super().__init__()
        width, expansion, init, is_last = settings.width, settings.expansion, settings.init, output_length is None
        self.output_length, self.boundary_length = output_length, int(settings.spect)
        self.attention_norm = RowNorm(tokens, width, settings)
        self.query = None if is_last else linear(width, width, bias=False)
        self.key, self.value, self.output = (linear(width, width, bias=False) for _ in range(3))
        self.own_query, self.own_key, self.own_value = (
            PerTokenLinear(tokens, width, width, init=init, bias=False) for _ in range(3)
        )
        self.attention = EnhancedAttention(width, settings.heads, settings.activation, settings)
        self.gate = linear(width, width, bias=False) if settings.attgate else None
        self.feed_forward_norm = RowNorm(tokens, width, settings, has_history=not is_last)
        self.feed_forward = None if is_last else FeedForward(None, width, expansion, activation=F.relu)
        self.own_feed_forward = FeedForward(tokens, width, expansion, init=init, activation=F.relu)

    def forward(self, state: LayerState, repeats: Repeats) -> LayerState:
        history, indices, features, valid_mask, positions, scores = state
        normed_history = self.attention_norm.normalize_history(history)
        normed_features = self.attention_norm.normalize_features(features)
        prune = functools.partial(self._prune_rows, history_length=valid_mask.shape[1] - features.shape[1])

        def project_all_rows(projection: nn.Module, feature_rows: Tensor) -> Tensor:
            if indices is None:
                rows = repeats.each(projection(normed_history))
            else:
                rows = gather_rows(projection(normed_history), repeats.each(indices))
            return torch.cat([rows, feature_rows], dim=1)

        def project_output_rows(projection: nn.Module | None) -> Tensor | None:
            if projection is None or self.output_length is None:
                return None
            if indices is None:
                return projection(prune(normed_history))
            return gather_rows(projection(normed_history), prune(indices))

        key = project_all_rows(self.key, self.own_key(normed_features))
        value = project_all_rows(self.value, self.own_value(normed_features))
        attention_mask = prune(build_causal_mask(key.shape[1], key.shape[1], key.device)[None]) & valid_mask[:, None]
        previous_scores = None if scores is None else prune(scores, dim=2)
        queries = project_output_rows(self.query), self.own_query(normed_features)
        (attended_history, attended_features), scores = self.attention.forward_deduplicated(
            queries, key, value, attention_mask, (prune(positions), positions), previous_scores, repeats
        )
        features = features + self.output(
            attended_features if self.gate is None else attended_features * self.gate(normed_features).sigmoid()
        )
        features = features + self.own_feed_forward(self.feed_forward_norm.normalize_features(features))
        if self.feed_forward is None or attended_history is None:
            return state._replace(features=features)

        gate, valid_mask = project_output_rows(self.gate), prune(valid_mask)
        history = prune(history) if indices is None else gather_rows(history, prune(indices))
        history = history + self.output(attended_history if gate is None else attended_history * gate.sigmoid())
        history_mask = repeats.select_unique(valid_mask)[:, : history.shape[1]]
        history = history + apply_to_valid_rows(
            self.feed_forward, self.feed_forward_norm.normalize_history(history), history_mask
        )
        return LayerState(
            history, None, features, valid_mask, prune(positions), None if scores is None else prune(scores, dim=3)
        )

    def _prune_rows(self, x: Tensor, history_length: int, dim: int = 1) -> Tensor:
        """Remove the pruned rows from `x`, whose first `history_length` rows along `dim` are the history."""
        if self.output_length is None:
            return x.tensor_split([history_length], dim)[1]
        pruned_end = max(self.boundary_length, history_length - self.boundary_length - self.output_length)
        before, _, after = x.tensor_split([self.boundary_length, pruned_end], dim)
        return torch.cat([before, after], dim) if self.boundary_length else after


class OneTrans(Model):
    """OneTrans layers on the history and the feature tokens, followed by task towers on the latter."""

    settings_type = OneTransSettings
    small_data_defaults: ClassVar[dict[str, SettingValue]] = Model.small_data_defaults | {
        "embedding_learning_rate": 0.003
    }

    def __init__(self, schema: Schema, settings: OneTransSettings) -> None:
        super().__init__(settings.layout(schema))
        layout, width, self.settings = self.layout, settings.width, settings
        self.embed = linear(layout.event_width, width)
        self.event_norm = nn.LayerNorm(width) if settings.gnorm else nn.Identity()
        self.boundaries = BoundaryTokens(width) if settings.spect else None
        feature_width = layout.request_width + layout.event_width
        self.tokenizer, self.tokens = build_tokenizer(
            settings.tokenizer,
            settings.tokens,
            feature_width,
            settings.embedding_width,
            width,
            norm_last=settings.gnorm,
        )
        self.layers = nn.ModuleList(
            OneTransLayer(settings, self.tokens, output_length)
            for output_length in [*settings.compute_history_lengths()[1:-1], None]
        )
        self.towers = Towers(layout.tasks, self.tokens * width, settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        inputs = inputs.trimmed()
        repeats = Repeats.from_rows(inputs.history)
        embedded, indices = self.embed(inputs.events), repeats.select_unique(inputs.history)
        events = self.event_norm(embedded).to(embedded.dtype)
        padding = (0, self.tokens)  # the rows before and after the events, which are always valid and never rotated
        if self.boundaries is not None:
            (events, indices), padding = self.boundaries(events, indices), (1, 1 + self.tokens)
        features = self.tokenizer(torch.cat([inputs.request, inputs.target], dim=1))
        valid_mask = F.pad(inputs.mask, padding, value=True)
        positions = F.pad(compute_event_positions(inputs.mask), padding)
        state = LayerState(events, indices, features, valid_mask, positions)
        for layer in self.layers:
            state = layer(state, repeats)
        return self.towers(state.features.flatten(1))

    def count_dead_parameters(self) -> int:
        """Count the last layer's weights for history rows, and the QKNorm key biases that softmax cancels."""
        settings, width = self.settings, self.settings.width
        last_query_and_feed_forward = width**2 + 2 * settings.expansion * width**2 + (settings.expansion + 1) * width
        last_norms = settings.gnorm * (2 + 4 * settings.spect) * width
        key_biases = sum(
            module.dead_parameter_count for module in self.modules() if isinstance(module, EnhancedAttention)
        )
        return last_query_and_feed_forward + last_norms + key_biases

    def count_saved_macs(self) -> int:
        """Return the MACs of the pruned rows' outputs, and of projecting the boundary tokens for every sample."""
        settings, width, boundary_rows = self.settings, self.settings.width, 2 * self.settings.spect
        input_rows = [length + boundary_rows for length in settings.compute_history_lengths()]
        output_rows = [*input_rows[1:-1], 0]
        # The first layer projects every event, even those that it prunes, and the boundary tokens once per step.
        query_rows = [settings.length if settings.depth > 1 else 0, *output_rows[1:]]
        queries_and_gates = (1 + settings.attgate) * (sum(input_rows[:-1]) - sum(query_rows))
        keys_and_values = 2 * boundary_rows
        outputs = input_rows[0]
        last_feed_forward = 2 * settings.expansion * input_rows[-1]
        query_key_pairs = sum(
            (input_count - output_count) * (input_count + self.tokens)
            for input_count, output_count in zip(input_rows[:-1], output_rows, strict=True)
        )
        return (
            queries_and_gates + keys_and_values + outputs + last_feed_forward
        ) * width**2 + 2 * query_key_pairs * width
