"""Detection of an outcome that was joined back onto earlier rows, from where histories would reveal it too early."""

import math
from collections import Counter

from unirank.datasets import sql
from unirank.datasets.pipeline import scratch
from unirank.datasets.pipeline.assembly import BuildContext
from unirank.datasets.pipeline.leakage import is_custom_log
from unirank.datasets.spec import Label, LogSpec
from unirank.errors import UniRankError

_TARGET_ROW_COUNT = 2_000_000  # blocks are read until they have given this many samples
_MAX_MIXED_FRACTION = 0.05  # of the repeated pairs that have a positive
_MIN_PAIR_COUNT = 20
_MIN_REPEATED_FRACTION = 0.01  # of the positives; fewer cannot affect a metric
_MAX_P_VALUE = 1e-6


def get_checked_labels(log: LogSpec) -> dict[int, Label]:
    """Return the labels of `log`, by bit, that histories show from their row's time on. Benchmarks have none."""
    if not (is_custom_log(log) and log.has_users):
        return {}
    return {bit: label for bit, label in enumerate(log.labels) if not label.delayed and label.known_after is None}


def check_joined_labels(context: BuildContext, threads: int) -> None:
    """Check the labels of the assembled samples of `context`, with `threads` DuckDB threads.

    A user-item pair is repeated if it has samples at two or more distinct times. Blocks partition users by hash, so the
    first blocks are a uniform sample of whole pairs.

    Raises:
        UniRankError: If a two-class label is identical within nearly all repeated pairs that have a positive.
    """
    labels = get_checked_labels(context.log)
    label_counts = {bit: Counter[str]() for bit in labels}
    row_count = 0
    with sql.connect(threads, context.scratch_directory) as connection:
        for file in context.get_files("samples"):
            samples = scratch.read_table(file).select(["user", "item", "time", "labels", "counted"])
            for bit, counts in label_counts.items():
                counts.update(sql.run_query(connection, _build_counts_sql(bit), samples=samples).to_pylist()[0])
            if (row_count := row_count + len(samples)) >= _TARGET_ROW_COUNT:
                break
    for bit, counts in label_counts.items():
        if _is_joined(counts):
            requirement = "" if context.log.time else " (which needs `time`)"
            raise UniRankError(
                f"The label '{labels[bit].name}' is identical within {counts['pairs'] - counts['mixed_pairs']:,} of "
                f"{counts['pairs']:,} repeated user-item pairs that have a positive, so it appears to be a later "
                "outcome joined onto earlier rows, which histories would leak."
                f"\nGive it `known_after: D`{requirement}, where D is the longest delay of the outcome, such as 7d; "
                "or `known_after: 0s` if it is known at the row's time."
            )


def _build_counts_sql(bit: int) -> str:
    """Return a query for the row and pair counts of the label `bit`, over the samples that count for its task."""
    return f"""
        WITH pairs AS (
            SELECT count(*) AS row_count, sum(labels >> {bit} & 1) AS positive_count,
                   positive_count > 0 AND min(time) < max(time) AS is_repeated
            FROM samples WHERE counted >> {bit} & 1 = 1 GROUP BY user, item)
        SELECT coalesce(sum(row_count), 0)::BIGINT AS samples,
               coalesce(sum(positive_count), 0)::BIGINT AS positives,
               coalesce(sum(positive_count) FILTER (is_repeated), 0)::BIGINT AS repeated_positives,
               count(*) FILTER (is_repeated) AS pairs,
               count(*) FILTER (is_repeated AND positive_count < row_count) AS mixed_pairs
        FROM pairs"""


def _is_joined(counts: Counter[str]) -> bool:
    """Return whether `counts`, from `_build_counts_sql`, has far fewer mixed pairs than independent labels give."""
    if counts["pairs"] < _MIN_PAIR_COUNT or counts["positives"] == counts["samples"]:
        return False
    if counts["repeated_positives"] < _MIN_REPEATED_FRACTION * counts["positives"]:
        return False
    positive_rate = counts["positives"] / counts["samples"]
    expected = 1 - positive_rate / (2 - positive_rate)  # for pairs of two rows; longer ones are mixed more often
    observed = counts["mixed_pairs"] / counts["pairs"]
    if observed > min(_MAX_MIXED_FRACTION, expected / 5):
        return False
    divergence = (1 - observed) * math.log((1 - observed) / (1 - expected))
    divergence += observed * math.log(observed / expected) if observed else 0
    return counts["pairs"] * divergence > -math.log(_MAX_P_VALUE)  # Chernoff bound for the binomial distribution
