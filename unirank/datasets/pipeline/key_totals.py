"""Counts and sums of a log's events per user and per item, for comparison with field values.

Each chunk keeps only the keys with the smallest hashes. A key that is among the smallest of the whole log is among the
smallest of every chunk that has it, so the merged totals are exact for a uniform sample of keys, in bounded memory.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from unirank.datasets import sql
from unirank.datasets.pipeline import scratch
from unirank.datasets.spec import Feature, LogSpec
from unirank.storage import Location

MAX_SAMPLED_KEYS = 50_000


@dataclass(frozen=True)
class Measure:
    """A per-row value that is aggregated by key.

    Attributes:
        sum_name: The name of its sum in messages.
        mean_name: The name of its mean in messages.
        sql: Its expression, which is null for rows that do not count.
        maximum_name: For a label, the name of its maximum in messages.
    """

    sum_name: str
    mean_name: str
    sql: str
    maximum_name: str | None = None


def get_checked_features(log: LogSpec, role: str) -> list[Feature]:
    """Return the untrusted scalar features of the side table `role` of `log`, which is "users" or "items"."""
    entity = log.users if role == "users" else log.items
    return [feature for feature in entity.table_features if not feature.trusted and feature.slots == 1]


def get_checked_event_features(log: LogSpec, role: str) -> list[Feature]:
    """Return the untrusted scalar event features of `log`, which may hold totals of `role` ("users" or "items")."""
    features = log.event_features if role == "items" or log.has_users else ()
    return [feature for feature in features if not feature.trusted and feature.slots == 1]


def get_checked_roles(log: LogSpec) -> list[str]:
    """Return those of "users" and "items" whose totals are compared with a feature of `log`."""
    return [
        role for role in ("users", "items") if get_checked_features(log, role) or get_checked_event_features(log, role)
    ]


def build_measures(log: LogSpec) -> list[Measure]:
    """Return the measures of `log`: the labels, their numeric source columns, and the rows that are not ranked."""
    measures = []
    label_names = [label.name for label in log.labels]
    for bit, label in enumerate(log.labels):
        conditions = ["true"]
        conditions += ["is_sample"] if log.samples != "true" and not label.delayed else []
        conditions += [f"counted >> {bit} & 1 = 1"] if label.given else []
        conditions += [f"labels >> {label_names.index(label.given_label)} & 1 = 1"] if label.given_label else []
        measures += [
            Measure(
                f"count of '{label.name}'",
                f"rate of '{label.name}'",
                f"if({condition}, labels >> {bit} & 1, NULL)",
                f"maximum of '{label.name}'",
            )
            for condition in conditions
        ]
    for sql_name, name in _get_source_columns(log).items():
        # The bound excludes NaN and infinity, and keeps the sum of squares finite.
        value = f"TRY_CAST({sql_name} AS DOUBLE)"
        measures.append(Measure(f"sum of '{name}'", f"mean of '{name}'", f"if(abs({value}) < 1e50, {value}, NULL)"))
    if log.samples != "true":
        measures.append(Measure("count of outcome rows", "rate of outcome rows", "(NOT is_sample)::INTEGER"))
    return measures


def write_key_totals(
    connection: sql.Connection, log: LogSpec, raw_rows: pa.Table, events: pa.Table, chunk_file: Location
) -> None:
    """Write one chunk's totals beside `chunk_file`, for each of `get_checked_roles(log)`.

    `events` is the result of `select_event_rows` for `raw_rows`, before `user_fraction` is applied.
    """
    if not (roles := get_checked_roles(log)):
        return
    for sql_name in _get_source_columns(log):
        events = events.append_column(sql_name, raw_rows[sql_name].take(events["position"]))
    aggregates = ["count(*) AS row_count", "count(*) FILTER (is_sample) AS sample_count"]
    for index, measure in enumerate(build_measures(log)):
        value = f"({measure.sql})::DOUBLE"
        aggregates += [
            f"count({value}) AS count_{index}",
            f"coalesce(sum({value}), 0) AS sum_{index}",
            f"coalesce(sum({value} * {value}), 0) AS square_sum_{index}",
        ]
    for role in roles:
        constants = [
            f"""if(min(hash({column})) FILTER (is_sample) = max(hash({column})) FILTER (is_sample),
                   coalesce((any_value({column}) FILTER (is_sample))::VARCHAR, ''), NULL) AS {column}"""
            for column in _get_constant_columns(log, role)
        ]
        key_hash = f"hash({role.removesuffix('s')})"
        statement = f"""
            SELECT {key_hash} AS key_hash, {", ".join(aggregates + constants)} FROM events
            WHERE {key_hash} IN (SELECT DISTINCT {key_hash} AS sampled FROM events ORDER BY 1 LIMIT {MAX_SAMPLED_KEYS})
            GROUP BY key_hash"""
        scratch.write_table(_get_totals_file(chunk_file, role), sql.run_query(connection, statement, events=events))


def read_key_totals(connection: sql.Connection, log: LogSpec, chunk_files: Sequence[Location], role: str) -> pa.Table:
    """Merge the totals of `role` that `write_key_totals` wrote for `chunk_files`, the event chunks of `log`.

    Returns:
        One row per sampled key: `key_hash`, `row_count`, `sample_count` and, for the measure with index N, `count_N`,
        `sum_N` and `square_sum_N`. If event features are checked, their columns and `time` hold the value that all of
        the key's samples share, as a string, or null if there is none.
    """
    columns = _get_constant_columns(log, role)
    aggregates = [f"sum(COLUMNS(* EXCLUDE ({', '.join(['key_hash', *columns])})))::DOUBLE"]
    aggregates += [
        f"if(count({column}) = count_if(sample_count > 0) AND min({column}) = max({column}), min({column}), NULL)"
        for column in columns
    ]
    statement = f"""
        SELECT key_hash, {", ".join(aggregates)}
        FROM totals GROUP BY key_hash ORDER BY key_hash LIMIT {MAX_SAMPLED_KEYS}"""
    tables: list[pa.Table] = []
    for file in chunk_files:
        tables.append(scratch.read_table(_get_totals_file(file, role)))
        totals = pa.concat_tables(tables, promote_options="permissive")
        tables = [sql.run_query(connection, statement, totals=totals).rename_columns(totals.column_names)]
    return tables[0]


def _get_constant_columns(log: LogSpec, role: str) -> list[str]:
    """Return the quoted names of the event columns that are tested for being constant per key of `role`."""
    names = [feature.column for feature in get_checked_event_features(log, role)]
    return [sql.quote_identifier(name) for name in names + (["time"] if names and log.time else [])]


def _get_totals_file(chunk_file: Location, role: str) -> Location:
    return Location(f"{chunk_file.text}.{role}-totals")


def _get_source_columns(log: LogSpec) -> dict[str, str]:
    """Return the display name, by SQL name, of each event column that a label compares with a value."""
    identifiers = {identifier for label in log.labels for identifier in re.findall(r"\w+", label.sql)}
    return {
        column.name: column.display_name
        for column in log.events.columns
        if column.name in identifiers and column.kind in ("number", "category")
    }
