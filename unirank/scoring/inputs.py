"""Parsing the rows to score. They have the format of the training log, but labels are optional."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unirank.datasets import sql
from unirank.datasets.pipeline import rows
from unirank.datasets.pipeline.samples import set_columns
from unirank.datasets.readers.date_order import convert_table
from unirank.datasets.readers.table_spec import Column, ParseOptions, RawTable
from unirank.datasets.spec import EntitySpec, LogSpec
from unirank.errors import UniRankError
from unirank.scoring.impressions import expand_input_rows

_NULL_ID_BY_TYPE = {pa.int64(): -(2**63), pa.string(): ""}  # replaces a null id, and is in no vocabulary


@dataclass(frozen=True)
class InputFormat:
    """The input columns of a model that was trained on `log`."""

    log: LogSpec

    @property
    def required_columns(self) -> tuple[Column, ...]:
        """The columns of the user, the item, the time and the event features."""
        log = self.log
        feature_expressions = [feature.sql for feature in log.event_features]
        return _find_referenced_columns(log.events, [log.users.key, log.items.key, log.time, *feature_expressions])

    @property
    def label_columns(self) -> tuple[Column, ...]:
        """The columns of which a labelled row has at least one. Delayed labels count only if all labels are delayed."""
        labels = [label for label in self.log.labels if not label.delayed] or self.log.labels
        columns = tuple(
            map(self._rename_suffix_label, _find_referenced_columns(self.log.events, [label.sql for label in labels]))
        )
        return columns or (Column(labels[0].name, "flag"),)

    @property
    def table(self) -> RawTable:
        """All columns that are read. Side-table columns describe users and items that the codebook lacks."""
        columns = [*map(self._rename_suffix_label, self.log.events.columns), *self.label_columns]
        for role, entity in self._side_table_entities.items():
            columns += [
                dataclasses.replace(column, name=f"{role}:{column.name}", aliases=column.aliases or (column.name,))
                for column in _find_referenced_columns(entity.table, [feature.sql for feature in entity.table_features])
            ]
        required_columns = self.required_columns
        nullable_columns = tuple(
            dataclasses.replace(column, required=False, optional=column not in required_columns)
            for column in dict.fromkeys(columns)
        )
        return dataclasses.replace(self.log.events, columns=nullable_columns, impressions=None)

    def expand_rows(self, raw_rows: pa.Table, source: object, *, is_history: bool) -> pa.Table:
        """Return `raw_rows` with one row per shown item if the log had item lists, and otherwise unchanged.

        Args:
            raw_rows: The input, with lists of items or with one item per row.
            source: Names the input in error messages.
            is_history: Whether the input is a `history`, in which an empty label means what it meant in training.

        Raises:
            UniRankError: A required column is missing, or a list does not match its row's items.
        """
        if not self.log.events.impressions:
            return raw_rows
        indices = self.table.find_column_indices(source, raw_rows.column_names)
        label_name = self.log.labels[0].name
        return expand_input_rows(self.log.events, raw_rows, indices, label_name, is_history=is_history)

    def parse_rows(
        self,
        connection: sql.Connection,
        raw_rows: pa.Table,
        parse_options: ParseOptions,
        source: object,
        *,
        is_history: bool,
    ) -> pa.Table:
        """Convert raw rows to the pipeline's event columns.

        Args:
            connection: Evaluates the log's SQL expressions.
            raw_rows: The input, after `expand_rows` and before type conversion.
            parse_options: How the input writes its values.
            source: Names the input in error messages.
            is_history: Whether the input is a `history`, in which an empty label means what it meant in training.

        Returns:
            One row for each of `raw_rows`. `is_ranked` marks impressions, and `is_sample` the labelled ones.

        Raises:
            UniRankError: A required column or a time is missing, or a value has the wrong type.
        """
        log, typed_rows = self.log, convert_table(self._build_table_spec(raw_rows), raw_rows, parse_options, source)
        if log.time and typed_rows[log.time].null_count:
            raise UniRankError(f"{source} has a row without a time.\nGive each row the time at which it is ranked.")
        id_keys = (log.users.key, log.items.key) if log.has_users else (log.items.key,)
        ids = {key: typed_rows[key] for key in id_keys}
        has_null_id = functools.reduce(pc.or_, map(pc.is_null, ids.values()))
        typed_rows = set_columns(
            typed_rows, {key: values.fill_null(_NULL_ID_BY_TYPE[values.type]) for key, values in ids.items()}
        )

        is_labelled = pc.and_not(self._compute_labelled_mask(typed_rows, raw_rows, source, is_history), has_null_id)
        events = rows.select_event_rows(connection, self._build_unfiltered_log(), typed_rows, Counter())
        if log.negatives:  # the histories of such a log hold only positives
            is_labelled = pc.and_(is_labelled, pc.greater(events["labels"], 0))
        is_ranked = events["is_sample"]
        columns = {
            "is_ranked": is_ranked,
            "is_sample": pc.and_(is_ranked, is_labelled),
            "weight": pa.repeat(1.0, len(events)),
        }
        for role, entity in self._side_table_entities.items():
            columns |= _compute_side_features(connection, typed_rows, role, entity)
        return set_columns(events, columns)

    @property
    def _side_table_entities(self) -> dict[str, EntitySpec]:
        return {role: entity for role, entity in (("users", self.log.users), ("items", self.log.items)) if entity.table}

    def _rename_suffix_label(self, column: Column) -> Column:
        """Return `column`, under the first label's name if it is the label in entries such as N26-1."""
        spec = self.log.events.impressions
        if spec and spec.label_separator and column.name in spec.label_columns:
            return dataclasses.replace(column, aliases=(self.log.labels[0].name,))
        return column

    def _build_table_spec(self, raw_rows: pa.Table) -> RawTable:
        """Return `table` without the side-table columns that `raw_rows` lacks, whose nulls would dominate memory."""
        table, side_prefixes = self.table, tuple(f"{role}:" for role in self._side_table_entities)
        columns = tuple(
            column
            for column in table.columns
            if not column.name.startswith(side_prefixes) or any(map(column.matches_name, raw_rows.column_names))
        )
        return dataclasses.replace(table, columns=columns)

    def _build_unfiltered_log(self) -> LogSpec:
        """Return a spec that drops no row, and treats a row without an event type as an impression."""
        log = self.log
        type_columns = _find_referenced_columns(log.events, [log.samples])
        has_no_type = " AND ".join(f"{sql.quote_identifier(column.name)} IS NULL" for column in type_columns)
        samples = f"({log.samples}) OR {has_no_type or 'false'}"
        return dataclasses.replace(log, drop_conditions=(), weight=None, samples=samples)

    def _compute_labelled_mask(
        self, typed_rows: pa.Table, raw_rows: pa.Table, source: object, is_history: bool
    ) -> pa.Array:
        columns = self.label_columns
        if all(
            column.name != columns[0].name for column in self.log.events.columns
        ):  # the training log had no label column
            return pa.repeat(True, len(typed_rows)) if is_history else typed_rows[columns[0].name].fill_null(False)
        if is_history and not any(column.matches_name(name) for column in columns for name in raw_rows.column_names):
            raise UniRankError(f"{source} has no labels.\nIt needs the column '{columns[0].display_name}'.")
        if is_history and not any(column.required for column in columns):  # in this log, a null label is a negative
            return pa.repeat(True, len(typed_rows))
        return functools.reduce(pc.or_, [typed_rows[column.name].is_valid() for column in columns])


def _compute_side_features(
    connection: sql.Connection, typed_rows: pa.Table, role: str, entity: EntitySpec
) -> dict[str, pa.Array]:
    """Return the side-table features of `entity` for which `typed_rows` supplies every source column."""
    side_columns = {
        name.removeprefix(f"{role}:"): typed_rows[name]
        for name in typed_rows.column_names
        if name.startswith(f"{role}:") and typed_rows[name].null_count < len(typed_rows)
    }
    features = tuple(
        feature
        for feature in entity.table_features
        if all(column.name in side_columns for column in _find_referenced_columns(entity.table, [feature.sql]))
    )
    if not features:
        return {}
    side_table = pa.table(side_columns | {"row": np.arange(len(typed_rows))})
    values = rows.select_feature_values(connection, features, side_table)
    return dict(zip(values.column_names, values.columns, strict=True))


def _find_referenced_columns(table: RawTable | None, expressions: Iterable[str | None]) -> tuple[Column, ...]:
    """Return the columns of `table` that the SQL `expressions` name outside string literals."""
    identifiers = set(re.findall(r"\w+", re.sub(r"'[^']*'", "", " ".join(filter(None, expressions)))))
    return tuple(column for column in (table.columns if table else ()) if column.name in identifiers)
