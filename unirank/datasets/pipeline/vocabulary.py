"""Stage 3: sum the blocks' value counts, fit every vocabulary, and write the codebook."""

import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from unirank.data.schema import Field, Schema
from unirank.datasets import sql
from unirank.datasets.pipeline import scratch
from unirank.datasets.pipeline.assembly import BuildContext
from unirank.datasets.pipeline.codebook import (
    FINITE_NUMBER_SQL,
    MISSING_NUMBER_SQL,
    Codebook,
    FeatureEncoder,
    get_entity_features,
    get_entity_file_name,
    get_vocabulary_file_name,
)
from unirank.datasets.spec import ITEM_ID, USER_ID, Feature
from unirank.errors import UniRankError
from unirank.storage import Location

QUANTILE_BUCKET_COUNT = 32
_MIN_NUMERIC_FRACTION = 0.95  # of a numeric feature's values; the rest, such as "?", are out of vocabulary
_ENCODING_BATCH_ROWS = 2**21
_MAX_CODE = 2**31 - 2


def fit_codebook(
    context: BuildContext, side_files: dict[str, list[Location]], output_directory: Location, threads: int
) -> tuple[Codebook, int]:
    """Fit the codebook to the assembled blocks and the staged `side_files`, by role. Write it to `output_directory`.

    Returns:
        The codebook, and the number of distinct items in the samples.

    Raises:
        UniRankError: If a side table shares no key with the log.
    """
    log = context.log
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        sql.connect(threads, context.scratch_directory) as connection,
    ):
        connection.execute("SET preserve_insertion_order = false")
        encoder = FeatureEncoder(connection.cursor(), Path(temp_directory), context.rules, {})
        fitter = _VocabularyFitter(context, encoder, connection)
        for feature in log.event_features:
            count_files = context.get_files(context.get_count_table_name(feature))
            connection.register("block_counts", scratch.stream_tables(count_files))
            fitter.fit_vocabulary(feature, "FROM block_counts")
        fitter.fit_entity("users", side_files["users"])
        item_files = context.get_files("latest-items") if log.frozen_features else side_files["items"]
        item_count = fitter.fit_entity("items", item_files)
        codebook = Codebook(log.strip_files(), context.rules, context.bounds, fitter.build_schema(), encoder.edges)
        codebook.write(Path(temp_directory))
        Location(temp_directory).copy_to(output_directory)
    return codebook, item_count


class _VocabularyFitter:
    """Writes vocabularies to the directory of `encoder`, and adds bucket edges to its `edges`."""

    def __init__(self, context: BuildContext, encoder: FeatureEncoder, connection: sql.Connection) -> None:
        self.context, self.encoder, self.connection = context, encoder, connection
        self.field_sizes: dict[str, int] = {}

    def build_schema(self) -> Schema:
        """Return the dataset's schema. Every feature must have been fitted."""
        log, strict = self.context.log, self.context.rules.strict

        def build_fields(*features: Feature, per_event: bool = False) -> tuple[Field, ...]:
            return tuple(
                Field(feature.name, self.field_sizes[feature.name], feature.slots, per_event) for feature in features
            )

        return Schema(
            user=build_fields(USER_ID, per_event=strict and log.keeps_new_users)
            + build_fields(*log.users.table_features)
            + build_fields(*log.users.event_features, per_event=True),
            context=build_fields(*log.context),
            item=build_fields(ITEM_ID, *log.items.table_features, *log.items.event_features),
            tasks=tuple(label.build_task(strict=strict) for label in log.labels),
            label_patterns=log.label_patterns,
            weighted=bool(log.weight),
            sampled_negatives=bool(log.negatives),
        )

    def fit_entity(self, role: str, side_files: list[Location]) -> int:
        """Fit the id of `role` and the features in `side_files`, and write each key's codes.

        Returns:
            The number of keys that occur in a sample.
        """
        connection, log = self.connection, self.context.log
        id_feature, *features = get_entity_features(log, role)
        has_ids = role != "users" or log.has_users  # generated user keys get no code, so all are out of vocabulary
        connection.register("block_counts", scratch.stream_tables(self.context.get_files(role)))
        connection.execute(f"""
            CREATE OR REPLACE TABLE key_counts AS
            SELECT key, sum(event_count)::BIGINT AS event_count, bool_or(trained) AS trained,
                   bool_or(has_samples) AS has_samples, bool_or(passes_filter) AS passes_filter
            FROM block_counts WHERE {has_ids} GROUP BY key""")
        id_counts = "SELECT key, event_count FROM key_counts WHERE passes_filter AND event_count > 0"
        self.fit_vocabulary(id_feature, id_counts)
        self._load_side_table(role, side_files)
        for feature in features:
            if feature not in log.frozen_features:
                column = sql.quote_identifier(feature.column)
                values = column if feature.slots == 1 else f"unnest({column})"
                counts = f"SELECT {values}, coalesce(event_count, 0) FROM side_table LEFT JOIN key_counts USING (key)"
                self.fit_vocabulary(feature, counts)

        id_vocabulary = sql.build_parquet_scan(self.encoder.directory / get_vocabulary_file_name(id_feature))
        batches: pa.RecordBatchReader = connection.sql(f"""
            SELECT key, coalesce(trained, false) AS trained,
                   coalesce(code, {self.encoder.get_absent_code(id_feature)}) AS code,
                   position IS NOT NULL AS has_side_row, side_table.* EXCLUDE (key)
            FROM (FROM key_counts WHERE event_count > 0) FULL JOIN side_table USING (key)
            LEFT JOIN {id_vocabulary} ON value = key""").to_arrow_reader(_ENCODING_BATCH_ROWS)
        schema = self._encode_entities(batches.schema.empty_table(), id_feature, features).schema
        path = self.encoder.directory / get_entity_file_name(role)
        with pq.ParquetWriter(path, schema, compression="zstd") as writer:
            for batch in batches:
                writer.write_table(self._encode_entities(pa.table(batch), id_feature, features))
        return int(connection.execute("SELECT count(*) FROM key_counts WHERE has_samples").fetchall()[0][0])

    def fit_vocabulary(self, feature: Feature, counts_query: str) -> None:
        """Assign codes to the values of `feature` in sorted order or, if it is numeric, compute its bucket edges.

        `counts_query` selects pairs of a value and an event count, in which values may repeat.
        """
        encoding = self.context.rules.get_encoding(feature)
        self.connection.execute(f"""
            CREATE OR REPLACE TABLE value_counts AS
            SELECT value, sum(event_count)::BIGINT AS event_count
            FROM ({counts_query}) AS partial_counts(value, event_count) GROUP BY value""")
        if feature.numeric or (feature.numeric is None and self._has_numeric_values()):
            edges = self.encoder.edges[feature.name] = self._compute_bucket_edges()
            self.field_sizes[feature.name] = encoding.first_code + len(edges) + 2  # includes a code for null
            return
        frequency_filter = f"(event_count >= {encoding.min_count} OR {encoding.keeps_unused} AND event_count = 0)"
        values = f"FROM value_counts WHERE {frequency_filter} AND (value IS NOT NULL OR {encoding.null_code is None})"
        code = f"row_number() OVER (ORDER BY value) + {encoding.first_code - 1}"
        if encoding.value_range:
            code = f"value + {encoding.first_code - encoding.value_range[0]}"
            values += f" AND value BETWEEN {encoding.value_range[0]} AND {encoding.value_range[1]}"
        elif encoding.verbatim:
            code = "value"
            values += f" AND value BETWEEN 1 AND {_MAX_CODE}"
        if encoding.max_vocabulary:
            values += f" ORDER BY event_count DESC, value LIMIT {encoding.max_vocabulary}"
        path = self.encoder.directory / get_vocabulary_file_name(feature)
        vocabulary = f"SELECT value, ({code})::INTEGER AS code FROM ({values})"
        self.connection.execute(f"COPY ({vocabulary}) TO {sql.quote_literal(path)} (FORMAT parquet, COMPRESSION zstd)")
        [(max_code,)] = self.connection.execute(f"SELECT max(code) FROM {sql.build_parquet_scan(path)}").fetchall()
        if encoding.value_range:
            max_code = encoding.first_code + encoding.value_range[1] - encoding.value_range[0]
        self.field_sizes[feature.name] = max((max_code or 0) + 1, encoding.first_code)

    def _load_side_table(self, role: str, files: list[Location]) -> None:
        """Create the table `side_table` from `files`, with the last row of each key."""
        connection = self.connection
        if not files and role not in self.context.log.tables:
            connection.execute(
                "CREATE OR REPLACE TABLE side_table AS SELECT key, 0 AS position FROM key_counts LIMIT 0"
            )
            return
        if files:
            connection.register("staged_rows", scratch.stream_tables(files))
            connection.execute("""
                CREATE OR REPLACE TABLE side_table AS FROM staged_rows;
                DELETE FROM side_table USING (
                    SELECT key, max(position) AS last_position FROM side_table GROUP BY key HAVING count(*) > 1
                ) AS duplicates WHERE side_table.key = duplicates.key AND position < last_position""")
        if not files or not connection.execute("FROM side_table SEMI JOIN key_counts USING (key) LIMIT 1").fetchall():
            raise UniRankError(
                f"The table of {role} has no row for any of the log's {role}.\nCheck that both use the same ids."
            )

    def _encode_entities(self, rows: pa.Table, id_feature: Feature, features: list[Feature]) -> pa.Table:
        """Return `rows` with the columns of the stored entity file: `key`, `trained` and each feature's codes."""
        columns = {"key": rows["key"], "trained": rows["trained"], id_feature.column: rows["code"]}
        for feature in features:
            codes = self.encoder.encode_column(feature, rows[feature.column])
            codes[~rows["has_side_row"].to_numpy()] = self.encoder.get_absent_code(feature)
            is_list = feature.slots > 1
            columns[feature.column] = (
                pa.FixedSizeListArray.from_arrays(codes.ravel(), feature.slots) if is_list else codes
            )
        return pa.table(columns)

    def _has_numeric_values(self) -> bool:
        [(numeric_fraction,)] = self.connection.execute(f"""
            SELECT sum(event_count) FILTER (({FINITE_NUMBER_SQL}) IS NOT NULL) / sum(event_count)
            FROM value_counts WHERE NOT {MISSING_NUMBER_SQL}""").fetchall()
        return bool(numeric_fraction and numeric_fraction >= _MIN_NUMERIC_FRACTION)

    def _compute_bucket_edges(self) -> list[float]:
        """Return the inclusive upper edges of all buckets but the last.

        Buckets hold equal numbers of events, or one value each if there are at most `QUANTILE_BUCKET_COUNT` values.
        """
        edge_rows = self.connection.execute(f"""
            WITH numbers AS (
                SELECT {FINITE_NUMBER_SQL} AS number, sum(event_count) AS weight FROM value_counts
                WHERE number IS NOT NULL AND event_count > 0 GROUP BY number),
            buckets AS (
                SELECT number, CASE WHEN count(*) OVER () <= {QUANTILE_BUCKET_COUNT} THEN number
                    ELSE floor((sum(weight) OVER (ORDER BY number) - weight / 2) / sum(weight) OVER ()
                               * {QUANTILE_BUCKET_COUNT})
                    END AS bucket
                FROM numbers)
            SELECT max(number) AS edge FROM buckets GROUP BY bucket ORDER BY edge""").fetchall()
        return [edge for (edge,) in edge_rows[:-1]]
