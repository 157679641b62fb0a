"""Merging users' histories from several sources, and building a block in which each candidate has its history."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unirank.data.blocks import NEVER, Block, IntArray, get_arrow_column, get_column
from unirank.data.schema import SPLITS, Schema
from unirank.datasets import sql
from unirank.datasets.pipeline.samples import set_columns
from unirank.datasets.readers.timestamps import SECOND
from unirank.datasets.spec import LogSpec

_ITEM_COLUMN = "field:item_id"


@dataclass(frozen=True)
class EncodedEvents:
    """Encoded events of the users to score, sorted by user and time.

    Attributes:
        table: The events, with the columns of a block.
        user: Each event's index into the users of the candidates.
        item: The index of the first candidate with the same raw item id, or -1. An item's code cannot identify it,
            because all rare items share one.
        position: Each event's row index in the input, or -1.
    """

    table: pa.Table
    user: IntArray
    item: IntArray
    position: IntArray

    def __len__(self) -> int:
        return len(self.user)

    def take_rows(self, indices: IntArray) -> EncodedEvents:
        """Return the events at `indices`."""
        return EncodedEvents(self.table.take(indices), self.user[indices], self.item[indices], self.position[indices])

    def replace_columns(self, columns: dict[str, IntArray]) -> EncodedEvents:
        """Return a copy with `columns` set in its table."""
        return replace(self, table=set_columns(self.table, columns))

    def get_column(self, name: str) -> IntArray:
        """Return the column `name` as an array."""
        return get_column(self.table, name)

    def build_key_table(self) -> pa.Table:
        """Return the join keys `user`, `time` and `item` of each event, and its index as `row`."""
        row_indices = np.arange(len(self))
        return pa.table({"user": self.user, "time": self.get_column("time"), "item": self.item, "row": row_indices})


@dataclass(frozen=True)
class CandidateIndex:
    """Matches the users and items of any block with those of the rows to score."""

    block: Block  # the rows to score
    item_ids: pa.Array  # the raw item id of each

    def select_events(self, block: Block, positions: IntArray | None = None) -> EncodedEvents:
        """Return the events in `block` of the candidates' users. `positions` holds each event's row in the input."""
        user_indices = _find_indices(block.users["key"], get_arrow_column(self.block.users, "key"))
        event_users = user_indices.repeat(get_column(block.users, "events"))
        rows = np.flatnonzero(event_users >= 0)
        table = block.events.take(rows)
        event_items = np.where(
            table["key"].is_valid().to_numpy(),  # blocks store the raw id of out-of-vocabulary items only
            _find_indices(table["key"], self.item_ids),
            _find_indices(table[_ITEM_COLUMN], get_arrow_column(self.block.events, _ITEM_COLUMN)),
        )
        event_positions = np.full(len(rows), -1) if positions is None else positions[rows]
        return EncodedEvents(table.drop_columns("key"), event_users[rows], event_items, event_positions)


def drop_overlapping_splits(stored: EncodedEvents, inputs: EncodedEvents, user_count: int) -> EncodedEvents:
    """Return `stored` without each user's last splits if that user's `inputs` start with the same items.

    This deduplicates a log without timestamps. `user_count` is the number of users to score.
    """
    if not len(inputs):
        return stored
    input_counts = np.bincount(inputs.user, minlength=user_count)
    keep_mask = np.ones(len(stored), bool)
    for first_split in range(len(SPLITS)):
        rows = np.flatnonzero(stored.get_column("split") >= first_split)
        users = stored.user[rows]
        offsets = np.arange(len(rows)) - users.searchsorted(users)
        input_items = inputs.item[(inputs.user.searchsorted(users) + offsets).clip(max=len(inputs) - 1)]
        is_match = (offsets < input_counts[users]) & (stored.item[rows] == input_items)
        mismatch_counts = np.bincount(users, ~is_match, user_count)
        keep_mask[rows[mismatch_counts[users] == 0]] = False
    return stored.take_rows(np.flatnonzero(keep_mask))


def attribute_outcomes(
    connection: sql.Connection, earlier: EncodedEvents, inputs: EncodedEvents, raw_inputs: pa.Table, log: LogSpec
) -> EncodedEvents:
    """Return `earlier` with the delayed labels that outcomes in `inputs` give it, within each label's window.

    Args:
        connection: Runs the join.
        earlier: The events that precede the input.
        inputs: The input's events.
        raw_inputs: The columns `labels` and `is_ranked` of `inputs`, before encoding.
        log: Defines the labels.
    """
    columns = {"labels": earlier.get_column("labels").copy()}
    min_delay = raw_inputs["is_ranked"].to_numpy() | (not log.outcomes_follow_ties)
    for bit, label in enumerate(log.labels):
        if label.window is None or not len(outcome_rows := np.flatnonzero(raw_inputs["labels"].to_numpy() >> bit & 1)):
            continue
        statement = f"""
            SELECT earlier.row, min(later.time) AS time FROM earlier JOIN later USING (user, item)
            WHERE later.time - earlier.time BETWEEN min_delay AND {round(min(label.window * SECOND, NEVER))}
            GROUP BY ALL"""
        outcomes = set_columns(inputs.build_key_table(), {"min_delay": min_delay.astype(np.int64)}).take(outcome_rows)
        matches = sql.run_query(connection, statement, earlier=earlier.build_key_table(), later=outcomes)
        rows, outcome_times = _to_arrays(matches)
        columns["labels"][rows] |= 1 << bit  # the paper protocol stores only this bit, and no outcome time
        if (name := f"outcome:{label.name}") in earlier.table.column_names:
            columns[name] = earlier.get_column(name).copy()
            np.minimum.at(columns[name], rows, outcome_times)
    return earlier.replace_columns(columns)


def merge_events(
    connection: sql.Connection, earlier: EncodedEvents, later: EncodedEvents, schema: Schema, delayed_label_mask: int
) -> EncodedEvents:
    """Return the union of `earlier` and `later`, joined on `connection` by user, time and item.

    An event that is in both has the labels of `later`. For the tasks of `schema` in `delayed_label_mask`, whose
    outcomes are separate rows, it has the bits that either has, and the earlier outcome time.
    """
    numbered = "(SELECT *, row_number() OVER (PARTITION BY user, time, item ORDER BY row) AS occurrence FROM {0}) {0}"
    statement = f"""
        SELECT coalesce(earlier.row, -1) AS earlier_row, coalesce(later.row, -1) AS later_row
        FROM {numbered.format("earlier")} FULL JOIN {numbered.format("later")} USING (user, time, item, occurrence)
        ORDER BY user, time, earlier.row NULLS LAST, later.row"""
    pairs = sql.run_query(connection, statement, earlier=earlier.build_key_table(), later=later.build_key_table())
    earlier_rows, later_rows = _to_arrays(pairs)
    source_rows = np.where(later_rows < 0, earlier_rows, len(earlier) + later_rows)
    merged = _concatenate_events([earlier, later]).take_rows(source_rows)
    # Row -1 reads the appended neutral value.
    columns = {
        name: np.minimum(merged.get_column(name), np.append(earlier.get_column(name), NEVER)[earlier_rows])
        for name in (f"outcome:{task}" for bit, task in schema.delayed_tasks.items() if delayed_label_mask >> bit & 1)
    }
    labels = merged.get_column("labels")
    delayed_labels = np.pad(earlier.get_column("labels"), (0, 1))[earlier_rows] & delayed_label_mask
    columns["labels"] = (labels | delayed_labels).astype(labels.dtype)
    return merged.replace_columns(columns)


def keep_first_per_item(events: EncodedEvents) -> EncodedEvents:
    """Return `events` with only each user's earliest event of each item among the candidates."""
    first_rows = np.unique(events.user.astype(np.int64) << 32 | events.item + 1, return_index=True)[1]
    return events.take_rows(np.union1d(first_rows, np.flatnonzero(events.item < 0)))


def build_scoring_block(
    users: pa.Table, history: EncodedEvents, candidates: EncodedEvents, *, include_ties: bool
) -> Block:
    """Return a block with each user's `history` as training rows, followed by their `candidates` as test rows.

    Args:
        users: The block's table of users.
        history: The events that may enter a history.
        candidates: The rows to score.
        include_ties: Whether a history includes events at the candidate's own time, as in the paper protocol: those
            before the candidate's row if `history` has that row, and otherwise all.
    """
    events = _concatenate_events([history, candidates])
    is_candidate = np.arange(len(events)) >= len(history)
    if include_ties:
        history_row_by_position = np.full(events.position.max() + 2, len(history))
        history_row_by_position[history.position] = np.arange(len(history))
        candidate_rows = history_row_by_position[candidates.position]
        tie_breaker = np.concatenate([2 * np.arange(len(history)) + 1, 2 * candidate_rows])
    else:
        tie_breaker = ~is_candidate
    time_order = np.lexsort((tie_breaker, events.get_column("time"), events.user))
    preceding_history_counts = np.empty(len(time_order), np.int64)
    preceding_history_counts[time_order] = np.cumsum(~is_candidate[time_order]) - ~is_candidate[time_order]
    history_end = preceding_history_counts + candidates.user.searchsorted(events.user)
    columns = {"history_end": history_end.astype(np.int32), "split": is_candidate * np.int8(SPLITS.index("test"))}
    table = set_columns(events.table, columns).take(events.user.argsort(kind="stable"))
    return Block(set_columns(users, {"events": np.bincount(events.user).astype(np.int32)}), table.combine_chunks())


def _concatenate_events(parts: Sequence[EncodedEvents]) -> EncodedEvents:
    return EncodedEvents(
        pa.concat_tables([part.table.cast(parts[0].table.schema) for part in parts]).combine_chunks(),
        np.concatenate([part.user for part in parts]),
        np.concatenate([part.item for part in parts]),
        np.concatenate([part.position for part in parts]),
    )


def _find_indices(values: pa.ChunkedArray, value_set: pa.Array) -> IntArray:
    return pc.index_in(values, value_set).fill_null(-1).to_numpy()


def _to_arrays(table: pa.Table) -> list[IntArray]:
    return [column.to_numpy() for column in table.columns]
