"""INFNet: a few hub tokens aggregate fields, history and tasks, and each group's hubs then modulate its tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unirank.data.schema import Schema
from unirank.layers.embeddings import Inputs
from unirank.layers.layer import Layer
from unirank.layers.linear import PerTokenLinear, build_learned_tokens, linear
from unirank.layers.multi_head import compute_absorbed_attention, compute_attention
from unirank.layers.tokenizers import ChunkTokenizer, Projectors
from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.settings import setting

TokenGroups = dict[str, Tensor]  # tokens or hubs [B, N, D], keyed by "fields", "history" and "tasks"


@dataclass(frozen=True, kw_only=True)
class INFNetSettings(ModelSettings):
    """Settings of `INFNet`."""

    field_hubs: int = setting(4, "Number of hub tokens for the fields", low=1, high=1024)
    shared_hubs: int = setting(2, "Number of task hubs in addition to one per task", low=0, high=1024)
    expansion: int = setting(4, "Broadcast MLP's hidden width, as a multiple of the token width", low=1, high=64)

    def unused(self) -> dict[str, str]:
        return {"field_hubs": "the last layer updates only the task hubs"} if self.depth == 1 else {}


class GroupAttention(nn.Module):
    """Single-head attention from hubs [B, Q, D] to one group's tokens [B, N, D], absorbed when Q < N."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.key, self.value = linear(width, width, bias=False), linear(width, width)

    def forward(self, query: Tensor, tokens: Tensor, mask: Tensor | None) -> Tensor:
        attention_mask = None if mask is None else mask[:, None]
        if query.shape[1] >= tokens.shape[1]:
            return compute_attention(query, self.key(tokens), self.value(tokens), 1, attention_mask)
        attention_mask = tokens.new_ones(1, 1, dtype=torch.bool) if attention_mask is None else attention_mask
        return compute_absorbed_attention(
            query, tokens, self.key.weight, self.value.weight, 1, attention_mask, self.value.bias
        )


class GroupUpdate(nn.Module):
    """Adds the `aggregated` values to one group's hubs, then applies one scale and shift to all of its tokens."""

    def __init__(self, hub_count: int, width: int, expansion: int) -> None:
        super().__init__()
        self.fuse = linear(3 * width, width)
        self.up, self.down = linear(hub_count * width, expansion * width), linear(expansion * width, 2 * width)
        self.hub_norm, self.token_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, tokens: Tensor, hubs: Tensor, aggregated: Tensor) -> tuple[Tensor, Tensor]:
        hubs = self.hub_norm(hubs + self.fuse(aggregated))
        scale, shift = self.down(self.up(hubs.flatten(1)).relu())[:, None].chunk(2, dim=2)  # [B, 1, D] each
        # Under autocast, LayerNorm returns float32, which would double the history's memory.
        return self.token_norm(tokens * (1 + scale.sigmoid()) + shift).to(tokens.dtype), hubs


class INFNetLayer(Layer):
    """Attends to the tokens of all groups, and updates and returns only the groups in `hub_counts`."""

    def __init__(self, hub_counts: dict[str, int], width: int, expansion: int) -> None:
        super().__init__()
        self.hub_counts = list(hub_counts.values())
        self.sources = nn.ModuleDict({group: GroupAttention(width) for group in ("fields", "history", "tasks")})
        self.queries = nn.ModuleDict({group: linear(width, width) for group in hub_counts})
        self.updates = nn.ModuleDict(
            {group: GroupUpdate(count, width, expansion) for group, count in hub_counts.items()}
        )

    def forward(self, tokens: TokenGroups, hubs: TokenGroups, mask: Tensor) -> tuple[TokenGroups, TokenGroups]:
        query = torch.cat([projection(hubs[group]) for group, projection in self.queries.items()], dim=1)
        attended = [
            source(query, tokens[group], mask if group == "history" else None) for group, source in self.sources.items()
        ]
        aggregated = torch.cat(attended, dim=2).split(self.hub_counts, dim=1)  # [B, hubs, 3D] for each group
        new_tokens, new_hubs = {}, {}
        for (group, update), group_aggregated in zip(self.updates.items(), aggregated, strict=True):
            new_tokens[group], new_hubs[group] = update(tokens[group], hubs[group], group_aggregated)
        return new_tokens, new_hubs


class HistoryHubs(nn.Module):
    """`Inputs` -> [B, K, D]: for each task, the mean projection of the events with a positive label, or zero."""

    labels: Tensor

    def __init__(self, schema: Schema, event_width: int, width: int) -> None:
        super().__init__()
        tasks = len(schema.tasks)
        labels = [[float(label_mask >> task & 1) for task in range(tasks)] for label_mask in (0, *schema.actions)]
        self.register_buffer("labels", torch.tensor(labels), persistent=False)
        self.project = PerTokenLinear(tasks, event_width, width, init="ordinary")

    def forward(self, inputs: Inputs) -> Tensor:
        inputs, repeats = inputs.distinct_windows()
        positive = inputs.windows(self.labels[inputs.actions]).mT  # [B, K, L]
        positive_count = positive.sum(2, keepdim=True)
        return repeats.each(
            self.project(positive @ inputs.windows(inputs.events) / positive_count.clamp(min=1)) * (positive_count > 0)
        )


class INFNet(Model):
    """INFNet layers on three token groups. Each tower takes its task's token."""

    settings_type = INFNetSettings

    def __init__(self, schema: Schema, settings: INFNetSettings) -> None:
        super().__init__(settings.layout(schema))
        layout, width, tasks = self.layout, settings.width, len(schema.tasks)
        self.settings, self.field_count = settings, len(schema.request_fields + schema.event_fields)
        self.feature_width = layout.request_width + layout.event_width
        self.tokenizer = ChunkTokenizer(self.field_count, self.feature_width, width)
        self.event_tokens = linear(layout.event_width, width)
        self.task_tokens = build_learned_tokens(tasks, width)
        self.shared_hubs = build_learned_tokens(settings.shared_hubs, width) if settings.shared_hubs else None
        # The towers use only the task group, so the last layer needs no other hubs.
        self.field_hubs = Projectors(settings.field_hubs, self.feature_width, width) if settings.depth > 1 else None
        self.history_hubs = HistoryHubs(schema, layout.event_width, width) if settings.depth > 1 else None
        last_hub_counts = {"tasks": tasks + settings.shared_hubs}
        layer_hub_counts = [{"fields": settings.field_hubs, "history": tasks} | last_hub_counts] * (
            settings.depth - 1
        ) + [last_hub_counts]
        self.layers = nn.ModuleList(INFNetLayer(counts, width, settings.expansion) for counts in layer_hub_counts)
        self.towers = Towers(tasks, width, settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        inputs, features = inputs.trimmed(), torch.cat([inputs.request, inputs.target], dim=1)
        task_hubs = self.task_tokens if self.shared_hubs is None else torch.cat([self.task_tokens, self.shared_hubs])
        tokens = {
            "fields": self.tokenizer(features),
            "history": inputs.windows(self.event_tokens(inputs.events)),
            "tasks": self.task_tokens.expand(features.shape[0], -1, -1),
        }
        hubs = {"tasks": task_hubs.expand(features.shape[0], -1, -1)}
        if self.field_hubs is not None and self.history_hubs is not None:
            hubs |= {"fields": self.field_hubs(features), "history": self.history_hubs(inputs)}
        for layer in self.layers:
            tokens, hubs = layer(tokens, hubs, inputs.mask)
        return self.towers(tokens["tasks"])

    def count_dead_parameters(self) -> int:
        """Count the key biases, and the weights of field and history hubs whose outputs are unused."""
        settings, tasks = self.settings, self.layout.tasks
        width, hidden_width = settings.width, settings.expansion * settings.width
        last_updates = (
            8 * width**2 + 16 * width + (settings.field_hubs + tasks + 4) * hidden_width * width + 2 * hidden_width
        )
        first_hubs = (settings.field_hubs * (self.feature_width + 3) + tasks * (self.layout.event_width + 1)) * width
        key_biases = 3 * settings.depth * width
        return last_updates + key_biases + (first_hubs if settings.depth == 1 else 0)

    def count_saved_macs(self) -> int:
        """Return the MACs saved by pruning the last layer, by weight absorption and by pooling before projecting."""
        settings = self.settings
        tasks = self.layout.tasks
        length = self.layout.length
        event_width = self.layout.event_width
        width, task_hubs, pruned_hubs = settings.width, tasks + settings.shared_hubs, settings.field_hubs + tasks
        macs_per_hub = 4 * width**2 + 2 * (self.field_count + length + tasks) * width
        last_updates = pruned_hubs * macs_per_hub + (pruned_hubs + 4) * settings.expansion * width**2
        query_counts = [task_hubs + pruned_hubs] * (settings.depth - 1) + [task_hubs]
        absorbed_macs = sum(
            2 * max(key_count - query_count, 0) * width**2
            for query_count in query_counts
            for key_count in (self.field_count, length)
        )
        first_hubs = tasks * length * event_width * width
        if settings.depth == 1:
            return last_updates + absorbed_macs + first_hubs + settings.field_hubs * self.feature_width * width
        return last_updates + absorbed_macs + first_hubs - tasks * event_width * (width + length)
