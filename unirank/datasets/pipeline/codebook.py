"""The stored codebook, and the encoder that maps raw values to codes when blocks are written and rows are scored."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import ConfigDict, TypeAdapter

from unirank.data.blocks import FORMAT_VERSION, IntArray
from unirank.data.schema import Schema
from unirank.datasets import sql
from unirank.datasets.pipeline.splits import SplitBounds
from unirank.datasets.readers.conversion import NUMBER_MARKER
from unirank.datasets.spec import ITEM_ID, USER_ID, EncodingSpec, Feature, LogSpec, PreparationRules
from unirank.errors import UniRankError
from unirank.serialization import check_format_version

CODEBOOK_DIRECTORY = "codebook"  # relative to the dataset directory
_NUMBER_SQL = (
    f"coalesce(try_cast(value AS DOUBLE), try_cast(split_part(value::VARCHAR, '{NUMBER_MARKER}', 2) AS DOUBLE))"
)
FINITE_NUMBER_SQL = f"CASE WHEN isfinite({_NUMBER_SQL}) THEN {_NUMBER_SQL} END"
MISSING_NUMBER_SQL = f"(value IS NULL OR ends_with(value::VARCHAR, '{NUMBER_MARKER}'))"
_CODEBOOK_FILE = "codebook.json"


@dataclass(frozen=True)
class Codebook:
    """How a log was read and encoded. Its directory also holds the vocabularies and the user and item codes."""

    __pydantic_config__ = ConfigDict(ser_json_inf_nan="constants")

    log: LogSpec
    rules: PreparationRules
    bounds: SplitBounds
    schema: Schema
    edges: dict[str, list[float]]  # the bucket edges of each numeric feature
    format_version: int = FORMAT_VERSION

    def write(self, directory: Path) -> None:
        """Write `codebook.json` to `directory`, with every field under its stored key."""
        (directory / _CODEBOOK_FILE).write_bytes(TypeAdapter(Codebook).dump_json(self, indent=1, by_alias=True))

    @classmethod
    def read(cls, directory: Path) -> Codebook:
        """Return the codebook stored in `directory`.

        Raises:
            UniRankError: If `codebook.json` is missing or corrupt, or has a newer format version.
        """
        path = directory / _CODEBOOK_FILE
        try:
            content = json.loads(path.read_bytes())
            check_format_version(path, content["format_version"], FORMAT_VERSION)
            return TypeAdapter(cls).validate_python(content)
        except (OSError, ValueError, KeyError) as error:
            raise UniRankError(f"{path} is missing or corrupt.\nPrepare the dataset again.") from error


def get_vocabulary_file_name(feature: Feature) -> str:
    """Return the name of the codebook file that maps each `value` of `feature` to its `code`."""
    return f"vocabulary-{quote(feature.name, safe='')}.parquet"


def get_entity_file_name(role: str) -> str:
    """Return the name of the codebook file with the codes of each key of `role`, which is "users" or "items"."""
    return f"{role}.parquet"


def get_entity_features(log: LogSpec, role: str) -> tuple[Feature, ...]:
    """Return the features of `log` whose codes are stored per key of `role`, starting with the id."""
    if role == "users":
        return (USER_ID, *log.users.table_features)
    return (ITEM_ID, *log.items.table_features, *log.frozen_features)


@dataclass(frozen=True)
class FeatureEncoder:
    """Encodes values with the files of a codebook. Each distinct value is looked up once.

    Attributes:
        connection: A database with file access.
        directory: The local directory of the codebook's files.
        rules: The rules that the codebook was fitted under.
        edges: The bucket edges of each numeric feature.
        subsets: Tables to use instead of some files, by file name. Each holds all rows that will be looked up.
    """

    connection: sql.Connection
    directory: Path
    rules: PreparationRules
    edges: dict[str, list[float]]
    subsets: Mapping[str, pa.Table] = field(default_factory=dict)

    def encode_column(self, feature: Feature, column: pa.ChunkedArray) -> IntArray:
        """Return the codes of `column`, with shape (rows,) or, if `feature` is a list, (rows, slots)."""
        values = column.combine_chunks()
        if feature.slots == 1:
            return self._encode_values(feature, values)
        row_indices = pc.list_parent_indices(values).to_numpy()
        slot_indices = np.arange(len(row_indices)) - row_indices.searchsorted(row_indices)
        codes = np.zeros((len(values), feature.slots), np.int32)
        codes[row_indices, slot_indices] = self._encode_values(feature, pc.list_flatten(values))
        return codes

    def get_absent_code(self, feature: Feature) -> int:
        """Return the code of `feature` for a user or item that is not in the codebook."""
        encoding = self.rules.get_encoding(feature)
        if feature in (USER_ID, ITEM_ID):
            return encoding.oov_code
        return encoding.absent_code if feature.slots == 1 else 0

    def look_up_entities(
        self, role: str, features: tuple[Feature, ...], keys: pa.Array, rows: pa.Table
    ) -> tuple[dict[str, IntArray], IntArray]:
        """Look up the stored codes of users or items.

        Args:
            role: "users" or "items".
            features: The features to look up.
            keys: The raw ids.
            rows: One row per key. Any feature values in it are encoded for the keys that the codebook lacks.

        Returns:
            The codes by feature name, and whether each key occurs in a training sample.
        """
        matches, match_indices = self._find_stored_rows(get_entity_file_name(role), keys)
        codes = {}
        for feature in features:
            column = matches[feature.column].combine_chunks()
            is_list = feature.slots > 1
            stored_codes = column.flatten().to_numpy().reshape(-1, feature.slots) if is_list else column.to_numpy()
            absent_codes = np.full((1, *stored_codes.shape[1:]), self.get_absent_code(feature), np.int32)
            codes[feature.name] = np.concatenate([stored_codes, absent_codes])[match_indices]
            if feature.column in rows.column_names:
                values = rows[feature.column]
                new_indices = np.flatnonzero((match_indices == len(matches)) & values.is_valid().to_numpy())
                if len(new_indices):
                    codes[feature.name][new_indices] = self.encode_column(feature, values.take(new_indices))
        return codes, np.append(matches["trained"].to_numpy(), False)[match_indices]

    def _encode_values(self, feature: Feature, values: pa.Array) -> IntArray:
        encoding = self.rules.get_encoding(feature)
        if feature.name in self.edges:
            return self._encode_numbers(self.edges[feature.name], encoding, values)
        matches, match_indices = self._find_stored_rows(get_vocabulary_file_name(feature), values)
        codes = np.append(matches["code"].to_numpy(), np.int32(encoding.oov_code))[match_indices]
        if encoding.null_code is not None:
            codes[values.is_null().to_numpy(zero_copy_only=False)] = encoding.null_code
        return codes

    def _encode_numbers(self, edges: list[float], encoding: EncodingSpec, values: pa.Array) -> IntArray:
        """Return bucket codes. A missing number gets `encoding.first_code`, and other non-numbers the OOV code."""
        dictionary_array = pc.dictionary_encode(values, null_encoding="encode")
        distinct_values = dictionary_array.dictionary
        statement = f"SELECT value_index, {FINITE_NUMBER_SQL} AS number FROM distinct_values WHERE number IS NOT NULL"
        numbers = sql.run_query(self.connection, statement, distinct_values=_enumerate_values(distinct_values))
        bucket_indices = np.searchsorted(edges, numbers["number"].to_numpy())
        codes = np.full(len(distinct_values), encoding.oov_code, np.int32)
        codes[numbers["value_index"].to_numpy()] = encoding.first_code + 1 + bucket_indices
        is_text = pa.types.is_string(distinct_values.type)
        is_missing = pc.ends_with(distinct_values, NUMBER_MARKER) if is_text else distinct_values.is_null()
        codes[is_missing.fill_null(True).to_numpy(zero_copy_only=False)] = encoding.first_code
        return codes[dictionary_array.indices.to_numpy()]

    def _find_stored_rows(self, file_name: str, keys: pa.Array) -> tuple[pa.Table, IntArray]:
        """Return the rows of `file_name` that match `keys`, and each key's row index, or the row count if absent."""
        if file_name in self.subsets:
            matches = self.subsets[file_name]
            return matches, pc.index_in(keys, matches.column(0)).fill_null(len(matches)).to_numpy()
        dictionary_array = pc.dictionary_encode(keys, null_encoding="encode")
        distinct_keys = dictionary_array.dictionary
        statement = f"""
            SELECT value_index, stored_rows.* EXCLUDE (key) FROM distinct_keys
            JOIN {sql.build_parquet_scan(self.directory / file_name)} AS stored_rows(key)
            ON key IS NOT DISTINCT FROM value"""
        matches = sql.run_query(self.connection, statement, distinct_keys=_enumerate_values(distinct_keys))
        match_indices = np.full(len(distinct_keys), len(matches), np.int32)
        match_indices[matches["value_index"].to_numpy()] = np.arange(len(matches))
        return matches, match_indices[dictionary_array.indices.to_numpy()]


def _enumerate_values(values: pa.Array) -> pa.Table:
    return pa.table({"value": values, "value_index": np.arange(len(values))})
