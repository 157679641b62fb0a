"""Batches, gathered by index from blocks held on the training device."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from unirank.data.blocks import Block, IntArray, get_column
from unirank.data.schema import Field, Schema, Split
from unirank.data.windows import WindowUnion

# Blocks are views of immutable Arrow memory, and are only ever read.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)

# Scoring stores no activations, so this many rows that repeat a window fit in the memory of one training row.
_REPEATS_PER_ROW = 8


@dataclass(frozen=True)
class Batch:
    """Integer codes for B samples and K tasks. A field has one column per slot. Checkpoints store the field names."""

    request: Tensor  # B × user and context slots
    target: Tensor  # B × event slots, with action 0
    events: Tensor  # E × event slots: the distinct history events; row 0 is padding
    history: Tensor  # B × L indices into `events`, oldest first, padded on the left with 0
    labels: Tensor  # B × K
    weights: Tensor  # B × K: the loss weight of each label

    def __len__(self) -> int:
        return len(self.labels)


def get_reading_order(block: Block, schema: Schema, split: Split) -> IntArray:
    """Return the event positions of `split` in `block`, ordered so that adjacent samples share most of their history.

    A user's sampled negatives are stored after the real events. If `schema` has them, each is placed next to its
    positive; otherwise a run of consecutive rows would contain only one class.
    """
    positions = block.get_positions(split)
    if schema.sampled_negatives:
        return positions[get_column(block.events, "history_end")[positions].argsort(kind="stable")]
    return positions


class Buffer:
    """The concatenated columns of `blocks` on `device`. A row is an index into the concatenated events."""

    def __init__(self, blocks: Sequence[Block], schema: Schema, device: torch.device) -> None:
        self.schema, self.device = schema, device
        users, events = [block.users for block in blocks], [block.events for block in blocks]
        self._offsets = np.cumsum([0, *map(len, events)])[:-1].tolist()
        self._blocks = blocks

        self._profile_codes = self._load_codes(users, schema.profile_fields)
        self._per_event_request_codes = self._load_codes(events, schema.per_event_request_fields)
        self._request_columns = self._find_column_permutation(
            schema.profile_fields + schema.per_event_request_fields, schema.request_fields
        )
        self._item_codes = self._load_codes(events, schema.item)
        tables_and_offsets = zip(events, self._offsets, strict=True)
        self._history_end = torch.cat(
            [self._load_column([table], "history_end") + offset for table, offset in tables_and_offsets]
        )
        event_counts = self._load_column(users, "events")
        self._user_end = event_counts.cumsum(0)
        self._user_start = self._user_end - event_counts

        self._label_masks = self._load_column(events, "labels")
        self._task_bits = torch.arange(len(schema.tasks), device=device)
        self._action_by_mask = torch.zeros(2 ** len(schema.tasks), dtype=torch.int32, device=device)
        self._action_by_mask[list(schema.actions)] = torch.arange(1, len(schema.actions) + 1, device=device).int()
        self._outcome_times = {
            bit: self._load_column(events, f"outcome:{name}") for bit, name in schema.delayed_tasks.items()
        }
        self._times = self._load_column(events, "time") if self._outcome_times else None

        self._task_weights = torch.tensor([float(task.weight) for task in schema.tasks], device=device)
        self._row_weights = self._load_column(events, "weight") if schema.weighted else None
        has_partial_task = any(task.partial for task in schema.tasks)
        self._counted_masks = self._load_column(events, "counted") if has_partial_task else None

    def get_training_rows(self, order: IntArray) -> Tensor:
        """Return the rows that `order` selects. It indexes the blocks' training samples, in reading order."""
        blocks_and_offsets = zip(self._blocks, self._offsets, strict=True)
        rows = [get_reading_order(block, self.schema, "train") + offset for block, offset in blocks_and_offsets]
        return self.to_tensor(np.concatenate(rows)[order])

    def to_tensor(self, values: IntArray) -> Tensor:
        """Return `values` as a tensor on this buffer's device."""
        return torch.from_numpy(values).to(self.device)

    def split_for_scoring(self, rows: Tensor, micro_batch_size: int) -> Sequence[Tensor]:
        """Split `rows` into chunks of `micro_batch_size`.

        On a CPU, a chunk is larger where consecutive rows have the same window, which a batch computes only once.
        """
        if not rows.is_cpu or not len(rows):  # GPU batches are already large, and limited by memory
            return rows.split(micro_batch_size)
        ends = self._history_end[rows]
        costs = torch.where(ends.diff(prepend=ends[:1] - 1) == 0, 1, _REPEATS_PER_ROW)
        chunk_indices = (costs.cumsum(0) - costs) // (micro_batch_size * _REPEATS_PER_ROW)
        return rows.split(chunk_indices.unique_consecutive(return_counts=True)[1].tolist())

    def gather_batch(self, rows: Tensor, history_length: int) -> Batch:
        """Return the samples at `rows`, each with its latest `history_length` earlier events."""
        users = torch.searchsorted(self._user_end, rows, right=True)
        ends = self._history_end[rows].long()
        times = None if self._times is None else self._times[rows]
        windows = WindowUnion(ends, (ends - self._user_start[users]).clamp(max=history_length), history_length, times)
        positions, history = windows.positions, windows.build_history()
        if times is None or not len(positions):
            label_masks = self._label_masks.index_select(0, positions).long()
        else:
            positions, label_masks = self._resolve_delayed_labels(times, windows, history)
        actions = self._action_by_mask.index_select(0, label_masks)
        events = torch.cat([self._item_codes.index_select(0, positions), actions[:, None]], dim=1)
        request = torch.cat(
            [self._profile_codes.index_select(0, users), self._per_event_request_codes.index_select(0, rows)], dim=1
        )
        return Batch(
            request=request if self._request_columns is None else request[:, self._request_columns],
            target=torch.nn.functional.pad(self._item_codes.index_select(0, rows), (0, 1)),
            events=torch.nn.functional.pad(events, (0, 0, 1, 0)),
            history=history,
            labels=self._unpack_task_bits(self._label_masks[rows]).float(),
            weights=self._compute_loss_weights(rows),
        )

    def _unpack_task_bits(self, masks: Tensor) -> Tensor:
        return masks[:, None] >> self._task_bits & 1

    def _compute_loss_weights(self, rows: Tensor) -> Tensor:
        weights = self._task_weights.repeat(len(rows), 1)
        if self._row_weights is not None:
            weights *= self._row_weights[rows, None]
        if self._counted_masks is not None:
            weights *= self._unpack_task_bits(self._counted_masks[rows])
        return weights

    def _resolve_delayed_labels(self, times: Tensor, windows: WindowUnion, history: Tensor) -> tuple[Tensor, Tensor]:
        """Return the positions and point-in-time label masks of the history events, for samples at `times`.

        An event gets the labels that were known at the time of the first window that contains it. The few events with
        an outcome before their last window get a copy for each later mask, and `history` is updated in place to
        index those copies.
        """
        positions, times = windows.positions, times[windows.order]
        first_windows, last_windows = windows.first_windows, windows.find_last_windows()
        first_masks, last_masks = self._get_label_masks_at(
            positions, times.index_select(0, first_windows), times.index_select(0, last_windows)
        )
        changing = (first_masks != last_masks).nonzero().flatten()
        events, ranks = windows.list_later_windows(changing, first_windows[changing], last_windows[changing])
        [later_masks] = self._get_label_masks_at(positions[events], times[ranks])
        changed = (later_masks != first_masks[events]).nonzero().flatten()
        events, ranks, mask_count = events[changed], ranks[changed], len(self._action_by_mask)
        copy_keys, copy_indices = (events * mask_count + later_masks[changed]).unique_consecutive(return_inverse=True)
        history[windows.find_slots(events, ranks)] = 1 + len(positions) + copy_indices
        copy_positions, copy_masks = positions[copy_keys // mask_count], copy_keys % mask_count
        return torch.cat([positions, copy_positions]), torch.cat([first_masks, copy_masks])

    def _get_label_masks_at(self, positions: Tensor, *query_times: Tensor) -> list[Tensor]:
        """Return the label masks of the events at `positions`, as known at each of `query_times`."""
        delayed_bits = sum(1 << bit for bit in self._outcome_times)
        immediate_masks = self._label_masks.index_select(0, positions).int() & ~delayed_bits
        outcome_times = {bit: times.index_select(0, positions) for bit, times in self._outcome_times.items()}
        return [
            sum(((times < query_time).int() << bit for bit, times in outcome_times.items()), immediate_masks)
            for query_time in query_times
        ]

    def _load_column(self, tables: Sequence[pa.Table], name: str) -> Tensor:
        return torch.cat([self.to_tensor(get_column(table, name)) for table in tables])

    def _load_codes(self, tables: Sequence[pa.Table], fields: Sequence[Field]) -> Tensor:
        # Columns are transferred in their narrow stored dtype, and cast to int32 on the device.
        slot_counts = [field.slots for field in fields]
        codes = torch.empty(sum(map(len, tables)), sum(slot_counts), dtype=torch.int32, device=self.device)
        for field, field_codes in zip(fields, codes.split(slot_counts or 1, dim=1), strict=False):
            field_codes.copy_(self._load_column(tables, f"field:{field.name}").view(-1, field.slots))
        return codes

    def _find_column_permutation(self, stored: Sequence[Field], requested: Sequence[Field]) -> Tensor | None:
        """Return the column of each slot of `requested` among those of `stored`, or None if the orders are equal."""
        if stored == requested:
            return None
        starts = dict(zip(stored, itertools.accumulate((field.slots for field in stored), initial=0), strict=False))
        return self.to_tensor(np.concatenate([starts[field] + np.arange(field.slots) for field in requested]))
