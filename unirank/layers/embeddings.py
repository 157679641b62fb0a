"""Embedding tables, one per embedding width, that stay outside autograd and DDP."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unirank.data.batches import Batch
from unirank.data.schema import Field, Schema
from unirank.layers.deduplication import Repeats, count_needed_slots
from unirank.layers.rows import allocate_table, gather_embedding_rows, gather_rows, sum_rows_by_id

INITIAL_STD = 1e-4


@dataclass(frozen=True)
class Layout:
    """The dimensions of a model's inputs: each field's embedding width, and the history length."""

    schema: Schema
    length: int
    embedding_width: int
    id_width: int | None = None  # overrides `embedding_width` for the user id and the item id
    action_width: int | None = None  # overrides `embedding_width` for the action

    def get_field_width(self, field: Field) -> int:
        """Return the embedding width of `field`."""
        if field in (self.schema.user[0], self.schema.item[0]):
            return self.id_width or self.embedding_width
        return (self.action_width if field.name == "action" else None) or self.embedding_width

    @property
    def request_width(self) -> int:
        """U: the total embedding width of the user and context fields."""
        return sum(map(self.get_field_width, self.schema.request_fields))

    @property
    def event_width(self) -> int:
        """I: the total embedding width of the item fields and the action."""
        return sum(map(self.get_field_width, self.schema.event_fields))

    @property
    def tasks(self) -> int:
        """K: the number of tasks."""
        return len(self.schema.tasks)

    @property
    def embedding_parameters(self) -> int:
        """The number of entries in all embedding tables."""
        return sum(
            field.size * self.get_field_width(field) for field in self.schema.request_fields + self.schema.event_fields
        )


class Inputs(NamedTuple):
    """An embedded batch of B samples, with fields concatenated in schema order."""

    request: Tensor  # [B, U]: user and context
    target: Tensor  # [B, I]: its action entries are zero
    events: Tensor  # [E, I]: the batch's unique history events; row 0 is padding, and zero
    history: Tensor  # [B, L]: indices into `events`, oldest first, left-padded with 0
    actions: Tensor  # [E]: each event's action code, a 1-based index into `Schema.actions`

    @property
    def mask(self) -> Tensor:
        """[B, L]: true where a history slot holds an event, false for padding."""
        return self.history > 0

    def windows(self, per_event: Tensor) -> Tensor:
        """Gather `per_event` values into histories: [E, C] -> [B, L, C].

        Apply functions of a single event before this call, so that they run once per unique event.
        """
        return gather_rows(per_event, self.history)

    def mean(self, windows: Tensor) -> Tensor:
        """Average `windows` over valid slots: [B, L, C] -> [B, C]. An empty history gives zero."""
        return (windows * self.mask[..., None]).sum(1) / self.mask.sum(1, keepdim=True).clamp(min=1)

    def distinct_windows(self) -> tuple["Inputs", Repeats]:
        """Return the inputs of one sample per unique window, and the `Repeats` that expands results to all samples."""
        repeats = Repeats.from_rows(self.history)
        request, target, history = map(repeats.select_unique, (self.request, self.target, self.history))
        return self._replace(request=request, target=target, history=history), repeats

    def trimmed(self, min_length: int = 0, step: int = 1) -> "Inputs":
        """Return these inputs without the leading slots that are padding in every sample.

        Args:
            min_length: Minimum history length of the result.
            step: The number of dropped slots is a multiple of this.
        """
        padding_length = self.history.shape[1] - max(count_needed_slots(self.history), min_length)
        if padding_length >= step:
            return self._replace(history=self.history[:, padding_length // step * step :].contiguous())
        return self


class RowGradient(NamedTuple):
    """The sparse gradient of an embedding table: one row for each id that was looked up."""

    ids: Tensor  # unique and sorted, so the first is the padding row 0
    rows: Tensor


class Lookup(NamedTuple):
    """The ids that a batch looked up in one table, and their rows, which are autograd leaves."""

    ids: Tensor
    rows: Tensor
    max_unique_ids: int

    def compute_gradient(self) -> RowGradient:
        """Return the gradient of `rows`, summed by id. Call it after the backward pass."""
        gradient = torch.zeros_like(self.rows) if self.rows.grad is None else self.rows.grad
        return RowGradient(*sum_rows_by_id(self.ids, gradient, max_unique_ids=self.max_unique_ids))


class EmbeddingTable(nn.Module):
    """The rows of all fields of one embedding width. Code 0 of every field maps to row 0, which stays zero."""

    weight: Tensor
    request_offsets: Tensor
    event_offsets: Tensor
    request_columns: Tensor
    event_columns: Tensor

    def __init__(self, layout: Layout, width: int, device: torch.device) -> None:
        super().__init__()
        row_count = 0
        self._fields: list[tuple[str, Field]] = []
        for field_group, fields in (("request", layout.schema.request_fields), ("event", layout.schema.event_fields)):
            columns: list[int] = []
            offsets: list[int] = []
            for field, end in zip(fields, itertools.accumulate(field.slots for field in fields), strict=True):
                if layout.get_field_width(field) == width:
                    columns += range(end - field.slots, end)
                    offsets += [row_count] * field.slots
                    row_count += field.size
                    self._fields.append((field_group, field))
            # int32 ids sort faster.
            id_dtype = torch.int32 if layout.embedding_parameters // width < 2**31 else torch.int64
            self.register_buffer(
                f"{field_group}_columns", torch.tensor(columns, dtype=torch.long, device=device), False
            )
            self.register_buffer(f"{field_group}_offsets", torch.tensor(offsets, dtype=id_dtype, device=device), False)
        self.register_buffer(
            "weight", allocate_table(row_count, width, torch.get_default_dtype(), device).normal_(std=INITIAL_STD)
        )
        self.weight[0] = 0

    def forward(self, batch: Batch) -> tuple[Lookup, list[Tensor]]:
        """Return the lookup of `batch`, and this table's vectors for its request, target and events."""
        ids = [
            _compute_row_ids(batch.request, self.request_columns, self.request_offsets),
            _compute_row_ids(batch.target, self.event_columns, self.event_offsets),
            _compute_row_ids(batch.events, self.event_columns, self.event_offsets),
        ]
        lookup_counts = {"request": len(batch), "event": len(batch) + len(batch.events)}
        max_unique_ids = 1 + sum(
            min(field.size, lookup_counts[field_group] * field.slots) for field_group, field in self._fields
        )
        all_ids = torch.cat([group_ids.flatten() for group_ids in ids])
        rows = gather_embedding_rows(self.weight, all_ids).requires_grad_(torch.is_grad_enabled())
        vectors = rows.split([group_ids.numel() for group_ids in ids])
        return Lookup(all_ids, rows, max_unique_ids), [
            flat_vectors.view(*group_ids.shape, rows.shape[1])
            for flat_vectors, group_ids in zip(vectors, ids, strict=True)
        ]


def _compute_row_ids(codes: Tensor, columns: Tensor, offsets: Tensor) -> Tensor:
    if len(columns) < codes.shape[1]:
        codes = codes[:, columns]
    return torch.where(codes > 0, codes + offsets, 0)


class Embeddings(nn.Module):
    """Maps a batch of codes to a model's `Inputs`, and returns each table's `Lookup` with them."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__()
        self.layout = layout
        schema = layout.schema
        self.widths = sorted({layout.get_field_width(field) for field in schema.request_fields + schema.event_fields})
        self._tables = nn.ModuleList(EmbeddingTable(layout, width, device) for width in self.widths)

    @property
    def weights(self) -> list[Tensor]:
        """The weight of each table, in the order of `widths`."""
        return [table.get_buffer("weight") for table in self._tables]

    def forward(self, batch: Batch) -> tuple[Inputs, list[Lookup]]:
        lookups, vectors = zip(*(table(batch) for table in self._tables), strict=True)
        request, target, events = zip(*vectors, strict=True)
        schema = self.layout.schema
        inputs = Inputs(
            request=self._concatenate_fields(schema.request_fields, batch.request, request),
            target=self._concatenate_fields(schema.event_fields, batch.target, target),
            events=self._concatenate_fields(schema.event_fields, batch.events, events),
            history=batch.history,
            actions=batch.events[:, -1].long(),
        )
        return inputs, list(lookups)

    def _concatenate_fields(self, fields: Sequence[Field], codes: Tensor, vectors: Sequence[Tensor]) -> Tensor:
        """Concatenate the tables' `vectors` in the order of `fields`, averaging each list field."""
        if len(vectors) == 1 and codes.shape[1] == len(fields):
            return vectors[0].flatten(1)
        slot_offsets, field_vectors, column = dict.fromkeys(self.widths, 0), [], 0
        # Adjacent single-valued fields of equal width are copied in one slice.
        field_runs = itertools.groupby(
            fields, lambda field: (self.layout.get_field_width(field), field.slots > 1 and field.name)
        )
        for (width, is_list), field_run in field_runs:
            slot_count = sum(field.slots for field in field_run)
            slot_vectors = vectors[self.widths.index(width)].narrow(1, slot_offsets[width], slot_count)
            if is_list:
                slot_vectors = slot_vectors.sum(1) / (codes.narrow(1, column, slot_count) > 0).sum(
                    1, keepdim=True
                ).clamp(min=1)
            field_vectors.append(slot_vectors.flatten(1))
            slot_offsets[width], column = slot_offsets[width] + slot_count, column + slot_count
        return torch.cat(field_vectors, dim=1)
