"""Stage 2: build one block's samples, filter its users, and count its feature values.

Under the strict protocol, neither the counts nor the user filter read a row from after the training period.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unirank.data.schema import SPLITS, Split
from unirank.datasets import sql
from unirank.datasets.pipeline import scratch
from unirank.datasets.pipeline.samples import assign_splits_and_labels, filter_rows, select_ordered_samples
from unirank.datasets.pipeline.splits import UNUSED_SPLIT, SplitBounds, build_incomplete_window_error
from unirank.datasets.pipeline.staging import ChunkSlice, read_slices
from unirank.datasets.spec import Feature, LogSpec, PreparationRules
from unirank.storage import Location

# This and the other drop reasons are stored in the manifest, and are keys of `--json`.
NOT_RANKED = "not ranked: outcomes only"


@dataclass(frozen=True)
class BuildContext:
    """The parameters that all stages after staging share, and the location of their scratch files."""

    log: LogSpec
    rules: PreparationRules
    bounds: SplitBounds
    block_count: int
    scratch_directory: Location

    def get_file(self, table_name: str, block_index: int) -> Location:
        """Return the scratch file of the intermediate table `table_name` for block `block_index`."""
        return self.scratch_directory / f"{table_name}-{block_index:05}.assembled.arrow"

    def get_files(self, table_name: str) -> list[Location]:
        """Return the scratch files of the intermediate table `table_name`, in block order."""
        return [self.get_file(table_name, block_index) for block_index in range(self.block_count)]

    def get_count_table_name(self, feature: Feature) -> str:
        """Return the name of the intermediate table with the value counts of the event feature `feature`."""
        return f"counts-{self.log.event_features.index(feature)}"


@dataclass(frozen=True)
class AssemblyStats:
    """The row and user counts of one assembled block."""

    training_sample_count: int
    duplicate_row_count: int
    dropped_user_count: int
    drop_counts: Counter[str]  # rows, by reason
    complete_splits: frozenset[Split] = frozenset()  # those with a sample whose label windows are all complete


def assemble_block(
    context: BuildContext,
    block_index: int,
    event_slices: list[ChunkSlice],
    outcome_slices: list[ChunkSlice],
    item_files: list[Location],
    threads: int,
) -> AssemblyStats:
    """Write the samples and value counts of block `block_index` to scratch files, and return its statistics.

    Args:
        context: The build's parameters.
        block_index: The block to assemble.
        event_slices: The block's staged events.
        outcome_slices: The block's staged outcomes, if the log has an outcome table.
        item_files: The staged item table, which maps items to the subjects of outcomes.
        threads: The thread count for DuckDB.
    """
    log, rules, events = context.log, context.rules, read_slices(event_slices)
    with sql.connect(threads, context.scratch_directory) as connection:
        duplicate_row_count = _count_duplicate_rows(connection, events)
        if outcome_slices:
            subjects = "(SELECT key AS item, arg_max_null(subject, position) AS subject FROM items GROUP BY key)"
            statement = f"FROM events LEFT JOIN {subjects} USING (item)"
            events = sql.run_query(connection, statement, events=events, items=scratch.stream_tables(item_files))
        all_samples = select_ordered_samples(
            connection, log, events, read_slices(outcome_slices) if outcome_slices else None
        )
        ranked_count = pc.sum(events["is_sample"], min_count=0).as_py()
        drop_counts = Counter(
            {NOT_RANKED: len(events) - ranked_count, "a repeat of an item": ranked_count - len(all_samples)}
        )
        all_samples = assign_splits_and_labels(all_samples, log, rules, context.bounds)
        samples = filter_rows(all_samples, pc.less(all_samples["split"], UNUSED_SPLIT))
        drop_counts[f"after the last '{log.labels[-1].name}'"] = len(all_samples) - len(samples)

        samples, dropped_users = _filter_users(connection, context, samples, events, drop_counts)
        counted_columns = ["split", *(feature.column for feature in log.event_features)]
        training_samples = filter_rows(samples.select(counted_columns), pc.equal(samples["split"], 0))
        vocabulary_rows = training_samples if rules.strict else events
        _write_counts(connection, context, block_index, vocabulary_rows, samples, dropped_users)
        if log.frozen_features:
            columns = ", ".join(sql.quote_identifier(feature.column) for feature in log.frozen_features)
            statement = f"""
                SELECT DISTINCT ON (item) item AS key, {{'time': time, 'row': position}} AS position, {columns}
                FROM samples ORDER BY item, time DESC, samples.position DESC"""
            latest_items = sql.run_query(connection, statement, samples=all_samples)
            scratch.write_table(context.get_file("latest-items", block_index), latest_items)
    samples = samples.drop_columns(["position", "subject"] if outcome_slices else "position")
    scratch.write_table(context.get_file("samples", block_index), samples)
    complete_splits = _find_complete_splits(context, samples)
    return AssemblyStats(len(training_samples), duplicate_row_count, len(dropped_users), drop_counts, complete_splits)


def check_complete_windows(context: BuildContext, assembly_stats: Sequence[AssemblyStats]) -> None:
    """Check the `assembly_stats` of all blocks against the label windows of `context.log`.

    Raises:
        UniRankError: If a task needs a complete window, and a split has no sample with one.
    """
    if context.log.longest_horizon_label:
        for split in SPLITS:
            if not any(split in stats.complete_splits for stats in assembly_stats):
                raise build_incomplete_window_error(context.log, context.bounds, split)


def _find_complete_splits(context: BuildContext, samples: pa.Table) -> frozenset[Split]:
    if not (label := context.log.longest_horizon_label):
        return frozenset()
    split = samples["split"].to_numpy()
    is_complete = context.bounds.find_complete_windows(samples["time"].to_numpy(), split, label.horizon or 0)
    return frozenset(SPLITS[index] for index in np.unique(split[is_complete]))


def _count_duplicate_rows(connection: sql.Connection, events: pa.Table) -> int:
    statement = "SELECT hash(*COLUMNS(* EXCLUDE (position))) AS hash FROM events"
    row_hashes = sql.run_query(connection, statement, events=events)["hash"].to_numpy()
    return int(np.count_nonzero(np.diff(np.sort(row_hashes)) == 0))


def _filter_users(
    connection: sql.Connection, context: BuildContext, samples: pa.Table, events: pa.Table, drop_counts: Counter[str]
) -> tuple[pa.Table, pa.Array]:
    """Return the samples of the users that pass the filters, and the other users' ids. Update `drop_counts`."""
    log, strict = context.log, context.rules.strict
    training_only = strict and not context.bounds.per_user
    row_filter, period = ("split = 0", " in the training period") if training_only else ("true", "")
    min_events = log.min_user_events
    keep_conditions = {
        f"users with fewer than {min_events} events{period}": f"count(*) FILTER ({row_filter}) >= {min_events}"
    }
    if log.needs_positive:
        keep_conditions["users without a positive label"] = "max(labels) > 0"
    dropped_users = pa.array([], samples["user"].type)
    user_rows = samples if strict else events
    for reason, condition in keep_conditions.items():
        statement = f"SELECT user FROM user_rows GROUP BY user HAVING NOT ({condition})"
        failing_users = sql.run_query(connection, statement, user_rows=user_rows)["user"]
        dropped_users = pc.unique(pa.chunked_array([dropped_users, *failing_users.chunks]))
        previous_count = len(samples)
        samples = filter_rows(samples, pc.invert(pc.is_in(samples["user"], dropped_users)))
        drop_counts[reason] = previous_count - len(samples)
    return samples, dropped_users


def _write_counts(
    connection: sql.Connection,
    context: BuildContext,
    block_index: int,
    vocabulary_rows: pa.Table,
    samples: pa.Table,
    dropped_users: pa.Array,
) -> None:
    """Write the count of each id and feature value in `vocabulary_rows`, and which ids occur in `samples`."""
    tables = {"vocabulary_rows": vocabulary_rows, "samples": samples, "dropped_users": pa.table({"key": dropped_users})}
    occurrences = "SELECT user, item, split = 0 AS is_counted, split FROM samples"
    if not context.rules.strict:
        occurrences = """SELECT user, item, false AS is_counted, split FROM samples
                         UNION ALL SELECT user, item, true, NULL FROM vocabulary_rows"""
    for role, key in (("users", "user"), ("items", "item")):
        statement = f"""
            SELECT {key} AS key, sum(is_counted::INTEGER)::BIGINT AS event_count,
                   coalesce(min(split) = 0, false) AS trained, min(split) IS NOT NULL AS has_samples,
                   {"key NOT IN (FROM dropped_users)" if role == "users" else "true"} AS passes_filter
            FROM ({occurrences}) GROUP BY {key}"""
        scratch.write_table(context.get_file(role, block_index), sql.run_query(connection, statement, **tables))
    for feature in context.log.event_features:
        column = vocabulary_rows[feature.column]
        values = column if feature.slots == 1 else pc.list_flatten(column)
        value_counts = pa.Table.from_struct_array(pc.value_counts(values)).rename_columns(["value", "event_count"])
        scratch.write_table(context.get_file(context.get_count_table_name(feature), block_index), value_counts)
