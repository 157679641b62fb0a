"""Conversion of users' events to samples in time order, each with its split and its final labels."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unirank.data.blocks import NEVER, IntArray
from unirank.datasets import sql
from unirank.datasets.pipeline.label_windows import convert_window
from unirank.datasets.pipeline.rows import assign_row_user_keys
from unirank.datasets.pipeline.splits import SplitBounds
from unirank.datasets.spec import LogSpec, PreparationRules


def select_ordered_samples(
    connection: sql.Connection,
    log: LogSpec,
    events: pa.Table,
    outcomes: pa.Table | None = None,
    *,
    keep_repeats: bool = False,
) -> pa.Table:
    """Return the samples among `events`, sorted by user and time.

    Args:
        connection: The database to run the query in.
        log: The log's specification.
        events: Rows from `select_event_rows`, with each user's in file order.
        outcomes: Rows from `select_outcome_rows`. If given, `events` must have the column `subject`.
        keep_repeats: Whether to ignore `log.first_per_item`.

    Returns:
        The samples, with a column `outcome:LABEL` per delayed label that holds the time of its next outcome.
    """
    events = events if log.has_users else assign_row_user_keys(events)
    source = "events"
    tables = {"events": events if "time" in events.column_names else events.append_column("time", events["position"])}
    if outcomes is not None:
        source, tables["outcomes"] = "(FROM events UNION ALL BY NAME FROM outcomes)", outcomes
    outcome_times = [
        f"min(time) FILTER (labels & {1 << bit} > 0) OVER later_rows AS {sql.quote_identifier(f'outcome:{label.name}')}"
        for bit, label in enumerate(log.labels)
        if label.delayed
    ]
    if outcome_times:
        source = f"""(
            SELECT *, {", ".join(outcome_times)} FROM {source}
            WINDOW later_rows AS (
                PARTITION BY user, {"item" if outcomes is None else "subject"}
                ORDER BY time DESC, {"is_sample, " if log.outcomes_follow_ties else ""} position DESC
                ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING))"""
    if outcome_times or log.first_per_item:
        statement = f"FROM {source} WHERE is_sample"
        if log.first_per_item and not keep_repeats:
            statement += " QUALIFY row_number() OVER (PARTITION BY user, item ORDER BY time, position) = 1"
        samples = sql.run_query(connection, f"{statement} ORDER BY position", **tables)
    else:
        samples = filter_rows(tables["events"], events["is_sample"]).combine_chunks()
    users = pc.dictionary_encode(samples["user"].combine_chunks())
    user_ranks = pc.rank(users.dictionary).to_numpy().astype(np.min_scalar_type(len(users.dictionary)))
    tie_breakers = [samples["item"].to_numpy()] if log.ties_by_item else []
    order = np.lexsort((*tie_breakers, samples["time"].to_numpy(), user_ranks[users.indices.to_numpy()]))
    return samples.drop_columns("is_sample").take(order)


def assign_splits_and_labels(samples: pa.Table, log: LogSpec, rules: PreparationRules, bounds: SplitBounds) -> pa.Table:
    """Return the ordered `samples` with `split` from `bounds`, and with the delayed labels of `log` resolved.

    Also sets `counted`, the bit mask of the tasks that each sample counts for. A task with an incomplete window
    does not count, whatever its label: keeping the early positives alone would bias its rate.
    """
    time, labels = samples["time"].to_numpy(), samples["labels"].to_numpy()
    split = bounds.assign_splits(time, count_samples_by_user(samples)[1])
    columns = {"split": split}
    for bit, label in enumerate(log.labels):
        if label.window is not None:
            outcome_time = samples[f"outcome:{label.name}"].fill_null(NEVER).to_numpy()
            outcome_time = np.where(outcome_time <= time + convert_window(label.window), outcome_time, NEVER)
            # A strict training label reads no validation row. The time is kept, because later targets see the outcome.
            is_positive = outcome_time < np.where(rules.strict & (split == 0), bounds.valid, NEVER)
            labels = labels & ~(1 << bit) | is_positive.astype(np.int32) << bit
            columns[f"outcome:{label.name}"] = outcome_time
    task_mask = samples["counted"].to_numpy() if "counted" in samples.column_names else np.full_like(labels, -1)
    label_names = [label.name for label in log.labels]
    for bit, label in enumerate(log.labels):
        if label.given_label:
            task_mask = task_mask & ~(1 << bit) | (labels >> label_names.index(label.given_label) & 1) << bit
        if label.horizon:
            is_incomplete = ~bounds.find_complete_windows(time, split, label.horizon)
            task_mask = task_mask & ~(is_incomplete.astype(np.int32) << bit)
    return set_columns(samples, columns | {"labels": labels, "counted": task_mask & (1 << len(label_names)) - 1})


def compute_outcome_times(samples: pa.Table, log: LogSpec) -> dict[str, IntArray]:
    """Return the time after which histories show each label of `log` that is delayed or has `known_after`, by name.

    `samples` must have their labels assigned. The time is `NEVER` for a sample without the outcome.
    """
    outcome_times = {}
    for bit, label in enumerate(log.labels):
        if label.delayed:
            outcome_times[label.name] = samples[f"outcome:{label.name}"].to_numpy()
        elif label.known_after:
            known_time = samples["time"].to_numpy() + convert_window(label.known_after)
            outcome_times[label.name] = np.where(samples["labels"].to_numpy() >> bit & 1, known_time, NEVER)
    return outcome_times


def count_samples_by_user(samples: pa.Table) -> tuple[pa.Array, IntArray]:
    """Return the user ids of `samples`, which must be grouped by user, and each user's sample count."""
    runs = pc.run_end_encode(samples["user"].combine_chunks())
    return runs.values, np.diff(runs.run_ends.to_numpy(), prepend=0)


def set_columns(table: pa.Table, columns: dict[str, IntArray] | dict[str, pa.Array]) -> pa.Table:
    """Return `table` with `columns` added, replacing any of the same name."""
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def filter_rows(table: pa.Table, mask: pa.ChunkedArray) -> pa.Table:
    """Return the rows of `table` where `mask` is true, without a copy if that is all of them."""
    return table if pc.all(mask, min_count=0).as_py() else table.filter(mask)
