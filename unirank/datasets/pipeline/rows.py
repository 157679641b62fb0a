"""Projection of typed raw rows to the pipeline's columns. All SQL expressions of a `LogSpec` are evaluated here."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unirank.data.blocks import IntArray
from unirank.datasets import sql
from unirank.datasets.pipeline.codebook import FINITE_NUMBER_SQL, MISSING_NUMBER_SQL
from unirank.datasets.readers.timestamps import HOUR, convert_to_local
from unirank.datasets.spec import Feature, LogSpec
from unirank.errors import UniRankError

HASH_RANGE = 2**32


def select_event_rows(
    connection: sql.Connection, log: LogSpec, raw_rows: pa.Table, drop_counts: Counter[str]
) -> pa.Table:
    """Project `raw_rows` of the event table of `log`, and add the dropped rows to `drop_counts` by reason.

    Returns:
        The remaining rows, with `position`, their index in `raw_rows`. In `labels`, the bit of a delayed label marks
        its outcome row. If `log` has no user id, `user` is a hash of the row, which only selects its block.

    Raises:
        UniRankError: If a sample's weight is null or negative.
    """
    user_key = log.users.key if log.has_users else _build_row_hash_sql(log)
    expressions = {"user": user_key, "item": log.items.key, "is_sample": f"coalesce({log.samples}, false)"}
    expressions["labels"] = _build_mask_sql(
        "false" if label.delayed and log.outcomes else label.sql for label in log.labels
    )
    if any(label.given for label in log.labels):
        expressions["counted"] = _build_mask_sql(label.given or "true" for label in log.labels)
    expressions |= {
        f"production:{label.name}": f"{label.production}::FLOAT" for label in log.labels if label.production
    }
    expressions |= {"weight": f"{log.weight}::FLOAT"} if log.weight else {}
    # The drop reasons are stored in the manifest, and are keys of `--json`.
    drop_conditions = {"no user": f"{user_key} IS NULL"} if log.has_users else {}
    drop_conditions["no item"] = f"{log.items.key} IS NULL"
    if log.time:
        local_time = convert_to_local(raw_rows[log.time], log.events.parse_options.time_zone)
        raw_rows = raw_rows.append_column("local_time", local_time)
        expressions["time"] = sql.quote_identifier(log.time)
        expressions["hour"] = f"floor(epoch_us(local_time) / {HOUR})::INTEGER"
        drop_conditions["no time"] = f"{expressions['time']} IS NULL"
    expressions |= _build_feature_expressions(log.event_features)
    rows = _select_rows(connection, raw_rows, expressions, drop_conditions | dict(log.drop_conditions), drop_counts)
    if log.weight and not (pc.min(rows["weight"].filter(rows["is_sample"]).fill_null(-1)).as_py() or 0) >= 0:
        raise UniRankError("A sample's weight is empty or negative.\nGive each sample a weight of 0 or more.")
    return rows


def assign_row_user_keys(events: pa.Table) -> pa.Table:
    """Return `events` of a log without a user id with a distinct `user` for each `position`, so histories are empty."""
    keys = pc.binary_join_element_wise(events["position"].cast(pa.string()), events["user"], ":")
    return events.set_column(events.column_names.index("user"), "user", keys)


def select_outcome_rows(connection: sql.Connection, log: LogSpec, raw_rows: pa.Table) -> pa.Table:
    """Return `user`, `subject`, `time`, `labels` and `position` of the outcome rows in `raw_rows` that set a label."""
    assert log.outcomes
    labels = _build_mask_sql(label.sql if label.delayed else "false" for label in log.labels)
    expressions = {"user": log.users.key, "subject": log.outcomes.subject, "time": log.outcomes.time, "labels": labels}
    sets_no_label = f"{labels} = 0 OR {log.users.key} IS NULL OR ({log.outcomes.subject}) IS NULL"
    return _select_rows(connection, raw_rows, expressions, {"sets no label": sets_no_label}, Counter())


def select_side_rows(connection: sql.Connection, log: LogSpec, role: str, raw_rows: pa.Table) -> pa.Table:
    """Return `key`, the feature values and `position` of the `raw_rows` of the side table `role` that have a key."""
    entity = log.users if role == "users" else log.items
    expressions = {"key": entity.key} | _build_feature_expressions(entity.table_features)
    if role == "items" and log.outcomes:
        expressions["subject"] = log.outcomes.subject
    return _select_rows(connection, raw_rows, expressions, {"no key": f"{entity.key} IS NULL"}, Counter())


def select_feature_values(connection: sql.Connection, features: tuple[Feature, ...], raw_rows: pa.Table) -> pa.Table:
    """Return a column for each of `features`, evaluated on all of `raw_rows`."""
    expressions = _build_feature_expressions(features)
    return _select_rows(connection, raw_rows, expressions, {"never": "false"}, Counter()).drop_columns("position")


def hash_users(connection: sql.Connection, users: pa.ChunkedArray) -> IntArray:
    """Return the low 32 bits of the MD5 of each id in `users`, as text. DuckDB's `hash` varies between versions."""
    dictionary_array = pc.dictionary_encode(users.combine_chunks())
    statement = f"SELECT (md5_number(key::VARCHAR) & {HASH_RANGE - 1})::BIGINT AS hash FROM users"
    hashes = sql.run_query(connection, statement, users=pa.table({"key": dictionary_array.dictionary}))["hash"]
    return hashes.take(dictionary_array.indices).to_numpy()


def _select_rows(
    connection: sql.Connection,
    raw_rows: pa.Table,
    expressions: dict[str, str],
    drop_conditions: dict[str, str],
    drop_counts: Counter[str],
) -> pa.Table:
    """Evaluate `expressions`, add `position`, and drop each row for the first of `drop_conditions` that it meets."""
    cases = " ".join(f"WHEN {condition} THEN {code}" for code, condition in enumerate(drop_conditions.values(), 1))
    select_list = ", ".join(f"{expression} AS {sql.quote_identifier(name)}" for name, expression in expressions.items())
    statement = f"SELECT {select_list}, (CASE {cases} ELSE 0 END)::TINYINT AS reason FROM raw"
    rows = sql.run_query(connection, statement, raw=raw_rows)
    reason_codes = rows["reason"].to_numpy()
    rows = rows.drop_columns("reason").append_column("position", pa.array(np.arange(len(rows), dtype=np.int32)))
    if not reason_codes.any():
        return rows
    reason_counts = np.bincount(reason_codes, minlength=len(drop_conditions) + 1)[1:].tolist()
    drop_counts.update(dict(zip(drop_conditions, reason_counts, strict=True)))
    return rows.filter(reason_codes == 0)


def _build_row_hash_sql(log: LogSpec) -> str:
    """Return a hash of a row's item, time and features. It depends on neither the labels nor the file's chunking."""
    terms = [log.items.key, *([sql.quote_identifier(log.time)] if log.time else [])]
    # Files spell numbers differently, as in 2.5 and 2.50.
    canonical_sql = f"CASE WHEN NOT {MISSING_NUMBER_SQL} THEN coalesce(({FINITE_NUMBER_SQL})::VARCHAR, value) END"
    terms += [
        re.sub(r"\bvalue\b", f"({feature.sql})", canonical_sql) if feature.numeric is None else feature.sql
        for feature in log.event_features
    ]
    return f"left(md5(concat_ws('|', {', '.join(f'({term})::VARCHAR' for term in terms)})), 12)"


def _build_mask_sql(conditions: Iterable[str]) -> str:
    terms = [f"coalesce({condition}, false)::INTEGER * {1 << bit}" for bit, condition in enumerate(conditions)]
    return f"({' + '.join(terms)})"


def _build_feature_expressions(features: tuple[Feature, ...]) -> dict[str, str]:
    return {
        feature.column: feature.sql if feature.slots == 1 else f"({feature.sql})[1:{feature.slots}]"
        for feature in features
    }
