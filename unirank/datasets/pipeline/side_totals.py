"""Detection of fields that were aggregated from the log itself, and so include validation and test rows."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unirank.datasets import sql
from unirank.datasets.pipeline import scratch
from unirank.datasets.pipeline.assembly import BuildContext
from unirank.datasets.pipeline.codebook import FINITE_NUMBER_SQL
from unirank.datasets.pipeline.key_totals import (
    build_measures,
    get_checked_event_features,
    get_checked_features,
    get_checked_roles,
    read_key_totals,
)
from unirank.datasets.pipeline.total_fit import FloatArray, Total, reproduces_maximum, reproduces_total
from unirank.datasets.spec import Feature, LogSpec
from unirank.errors import UniRankError
from unirank.storage import Location

_PRIOR_ROW_COUNTS = (0, 3, 10, 30)  # a rate may be smoothed with this many rows of the global rate
_MIN_CORRELATION = 0.5  # pairs of a column and a total below this are not fitted
_MIN_CONSTANT_SHARE = 0.95  # of the keys with several samples, for an event column to count as constant per key


def check_side_totals(
    context: BuildContext, event_files: Sequence[Location], side_files: Mapping[str, list[Location]], threads: int
) -> None:
    """Compare each untrusted field that is constant per key with the keys' counts, sums, rates and label maxima.

    Args:
        context: The build's parameters.
        event_files: The chunk files of the events, which locate the output of `write_key_totals`.
        side_files: The staged side tables, by role.
        threads: The thread count for DuckDB.

    Raises:
        UniRankError: If a column reproduces such a total. The message names all such columns of its table.
    """
    log = context.log
    for role in get_checked_roles(log):
        entity = role.removesuffix("s")
        with sql.connect(threads, context.scratch_directory) as connection:
            totals = read_key_totals(connection, log, event_files, role)
            if (files := side_files.get(role)) and (features := get_checked_features(log, role)):
                rows = _join_side_values(connection, totals, files, features)
                if total_names := _find_total_names(connection, log, rows, features):
                    raise _build_total_error(entity, total_names, f"`{entity}_table`", f"`{entity}_fields`")
            if total_names := _find_event_total_names(connection, log, totals, role):
                raise _build_total_error(entity, total_names, "the events", "the fields")


def _find_event_total_names(connection: sql.Connection, log: LogSpec, totals: pa.Table, role: str) -> dict[str, str]:
    """Return, by feature name, the total of `role` that each event feature reproduces, if it is constant per key."""
    repeated_keys = totals.filter(totals["sample_count"].to_numpy() > 1)
    if not (len(repeated_keys) and (features := get_checked_event_features(log, role))):
        return {}
    max_varying_count = (1 - _MIN_CONSTANT_SHARE) * len(repeated_keys)
    features = [feature for feature in features if repeated_keys[feature.column].null_count <= max_varying_count]
    # If a key's samples are one request, their count is the number of candidates, which is known before ranking.
    is_single_request = bool(log.time) and repeated_keys["time"].null_count <= max_varying_count
    return _find_total_names(connection, log, totals, features, includes_row_counts=not is_single_request)


def _find_total_names(
    connection: sql.Connection,
    log: LogSpec,
    rows: pa.Table,
    features: Sequence[Feature],
    *,
    includes_row_counts: bool = True,
) -> dict[str, str]:
    """Return, by feature name, the total that each of `features` reproduces.

    `rows` has each key's totals and values. Counts of events and samples are compared only if `includes_row_counts`.
    """
    if not (len(rows) and features):
        return {}
    totals = [
        (total, _standardize_values(total.values))
        for total in _generate_totals(log, rows)
        if includes_row_counts or total.row_counts is not None
    ]
    total_names = {}
    for feature in features:
        column = _parse_numbers(connection, rows[feature.column])
        scores = _standardize_values(column)
        correlations = [np.abs((scores * total_scores).sum(axis=1)).max() for _, total_scores in totals]
        for index in np.argsort(np.negative(correlations), kind="stable"):
            if correlations[index] >= _MIN_CORRELATION and reproduces_total(column, totals[index][0]):
                total_names[feature.name] = totals[index][0].name
                break
        else:
            if maximum_name := _find_maximum_name(log, rows, feature):
                total_names[feature.name] = maximum_name
    return total_names


def _find_maximum_name(log: LogSpec, rows: pa.Table, feature: Feature) -> str | None:
    """Return the name of the label maximum that `feature` reproduces over the keys in `rows`, or None."""
    encoded = pc.dictionary_encode(rows[feature.column].combine_chunks(), null_encoding="encode")
    codes = encoded.indices.to_numpy().astype(np.int64)
    for index, measure in enumerate(build_measures(log)):
        sums, counts = rows[f"sum_{index}"].to_numpy(), rows[f"count_{index}"].to_numpy()
        if measure.maximum_name and reproduces_maximum(codes, sums, counts):
            return measure.maximum_name
    return None


def _parse_numbers(connection: sql.Connection, strings: pa.ChunkedArray) -> FloatArray:
    """Return `strings` as numbers, without percent signs. Any other text gives NaN."""
    statement = f"""
        SELECT if(abs(number) < 1e50, number, 'NaN'::DOUBLE) AS number
        FROM (SELECT {FINITE_NUMBER_SQL} AS number FROM (SELECT rtrim(cell, '% ') AS value FROM cells))"""
    numbers = sql.run_query(connection, statement, cells=pa.table({"cell": strings}))["number"]
    return np.asarray(numbers.to_numpy(), np.float64)


def _join_side_values(
    connection: sql.Connection, totals: pa.Table, files: Sequence[Location], features: Sequence[Feature]
) -> pa.Table:
    """Return the rows of `totals` whose key is in the side table `files`, with each of `features` as a string."""
    columns = [sql.quote_identifier(feature.column) for feature in features]
    select_list = ", ".join(f"{column}::VARCHAR AS {column}" for column in columns)
    statement = "SELECT *, hash(key) AS key_hash FROM side_rows WHERE hash(key) IN (SELECT key_hash FROM totals)"
    side_rows = pa.concat_tables(
        sql.run_query(connection, statement, totals=totals, side_rows=scratch.read_table(file)) for file in files
    )
    statement = f"""
        SELECT totals.*, {select_list} FROM totals
        JOIN (SELECT DISTINCT ON (key) * FROM side_rows ORDER BY key, position DESC) USING (key_hash)
        ORDER BY key_hash"""
    return sql.run_query(connection, statement, totals=totals, side_rows=side_rows)


def _generate_totals(log: LogSpec, rows: pa.Table) -> Iterator[Total]:
    """Yield every count, sum and rate of the keys in `rows`, a result of `read_key_totals`."""
    row_counts, sample_counts = rows["row_count"].to_numpy(), rows["sample_count"].to_numpy()
    # Counts are Poisson, but truncated: a key without a row is not observed.
    yield Total("count of events", row_counts, row_counts - 1)
    if log.samples != "true":
        yield Total("count of samples", sample_counts, (sample_counts - 1).clip(0))
    for index, measure in enumerate(build_measures(log)):
        counts, sums, square_sums = (rows[f"{name}_{index}"].to_numpy() for name in ("count", "sum", "square_sum"))
        if not counts.any():
            continue
        mean = sums.sum() / counts.sum()
        deviations = square_sums - sums**2 / counts.clip(1)
        deviations[deviations < 1e-12 * square_sums] = 0  # cancellation error
        degrees_of_freedom = (counts - 1).clip(0)
        if degrees_of_freedom.sum() >= 30:
            pooled_variance = deviations.sum() / degrees_of_freedom.sum()
        else:
            pooled_variance = max(square_sums.sum() / counts.sum() - mean**2, 0)
        variances = counts * np.where(counts > 1, deviations / degrees_of_freedom.clip(1), pooled_variance)
        yield Total(measure.sum_name, sums, variances, counts)
        denominators = [counts] if np.array_equal(counts, sample_counts) else [counts, sample_counts]
        for denominator in denominators:
            for prior_count in _PRIOR_ROW_COUNTS:
                smoothed_counts = np.where(denominator > 0, denominator + prior_count, np.nan)
                rates = (sums + prior_count * mean) / smoothed_counts
                yield Total(
                    measure.mean_name, rates, variances / smoothed_counts**2, counts, sums / denominator.clip(1)
                )


def _standardize_values(values: FloatArray) -> FloatArray:
    """Return `values` and their ranks as centered unit vectors, whose dot products are correlations. NaN gives 0."""
    scores, is_defined = np.zeros((2, len(values))), np.isfinite(values)
    if is_defined.any():
        _, indices, counts = np.unique(values[is_defined], return_inverse=True, return_counts=True)
        defined = np.stack([values[is_defined], (counts.cumsum() - counts / 2)[indices]])
        defined -= defined.mean(axis=1, keepdims=True)
        scores[:, is_defined] = defined / np.linalg.norm(defined, axis=1, keepdims=True).clip(1e-300)
    return scores


def _build_total_error(entity: str, total_names: dict[str, str], source: str, field_list: str) -> UniRankError:
    (name, total_name), *others = total_names.items()
    other_names = ", ".join(f"'{other_name}'" for other_name, _ in others)
    return UniRankError(
        f"The column '{name}' of {source} reproduces each {entity}'s {total_name} over this log, so it leaks "
        f"the validation and test rows.{f' Other totals of this log: {other_names}.' if others else ''}"
        f"\nList {field_list} without it or, if it is known before ranking, give it `trusted: true`."
    )
