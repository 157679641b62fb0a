"""The match rate of each side table: the fraction of the log's users or items that have a row in it."""

from collections.abc import Mapping
from typing import Any

from unirank.datasets import sql
from unirank.datasets.pipeline import scratch
from unirank.datasets.pipeline.assembly import BuildContext
from unirank.datasets.pipeline.leakage import is_custom_log
from unirank.errors import UniRankError
from unirank.storage import Location

_MAX_MISMATCH_RATE = 0.05  # a table that matches at most this fraction of the keys is rejected


def check_side_matches(
    context: BuildContext, side_files: Mapping[str, list[Location]], threads: int
) -> dict[str, dict[str, Any]]:
    """Match the keys of the assembled samples of `context` against the staged `side_files`, by role.

    Returns:
        For `user_table` and `item_table`, if present: the number of `keys` in the samples, the number of
        `matched_keys`, and their ratio `match_rate`.

    Raises:
        UniRankError: If a side table of a custom log matches almost no key, or under half because of letter case.
    """
    matches = {}
    for role, files in side_files.items():
        if not files:
            continue
        with sql.connect(threads, context.scratch_directory) as connection:
            connection.execute("SET preserve_insertion_order = false")
            connection.register("block_counts", scratch.stream_tables(context.get_files(role)))
            connection.register("side_rows", scratch.stream_tables(files))
            connection.execute("""
                CREATE TABLE side_keys AS SELECT key FROM side_rows;
                CREATE TABLE key_counts AS
                SELECT key, sum(event_count)::BIGINT AS event_count FROM block_counts WHERE has_samples GROUP BY key""")
            counts_query = "SELECT count(*), coalesce(sum(event_count), 0) FROM key_counts"
            [(key_count, event_count)] = connection.execute(counts_query).fetchall()
            [(matched_count, matched_event_count)] = connection.execute(
                f"{counts_query} SEMI JOIN side_keys USING (key)"
            ).fetchall()
            if is_custom_log(context.log) and 2 * matched_count < key_count:
                # A table of only the most frequent keys is useful if they account for most training samples.
                is_unused = matched_count <= _MAX_MISMATCH_RATE * key_count and 2 * matched_event_count < event_count
                _reject_mismatch(connection, role, key_count, matched_count, is_unused=is_unused)
        matches[f"{role.removesuffix('s')}_table"] = {
            "keys": key_count,
            "matched_keys": matched_count,
            "match_rate": matched_count / max(key_count, 1),
        }
    return matches


def _reject_mismatch(
    connection: sql.Connection, role: str, key_count: int, matched_count: int, *, is_unused: bool
) -> None:
    """Raise `UniRankError` if the side table `is_unused`, or if most unmatched keys differ only in letter case."""
    unmatched_keys = "(SELECT key::VARCHAR AS log_key FROM key_counts ANTI JOIN side_keys USING (key))"
    [(case_count, log_key, side_key)] = connection.execute(f"""
        SELECT count(DISTINCT log_key), min(log_key), arg_min(key, log_key)
        FROM {unmatched_keys} JOIN side_keys ON lower(log_key) = lower(key::VARCHAR)""").fetchall()
    unmatched_count, entity = key_count - matched_count, role.removesuffix("s")
    if 2 * case_count > unmatched_count:
        remedy = "The ids differ in letter case: use the same case in both."
    elif is_unused:
        [(log_key,)] = connection.execute(f"SELECT min(log_key) FROM {unmatched_keys}").fetchall()
        [(side_key,)] = connection.execute("SELECT min(key) FROM side_keys ANTI JOIN key_counts USING (key)").fetchall()
        remedy = f"Check that both use the same ids and that `key` names the id column, or remove `{entity}_table`."
    else:
        return
    side_example = "" if side_key is None else f", and the table has {str(side_key)[:60]!r}"
    raise UniRankError(
        f"`{entity}_table` has no row for {unmatched_count:,} of the log's {key_count:,} {role}: "
        f"for example, the log has {log_key[:60]!r}{side_example}.\n{remedy}"
    )
