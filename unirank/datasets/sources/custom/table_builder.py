"""The columns that a log config reads from one table, with the types that its first rows imply."""

import dataclasses
from typing import Any

import pyarrow as pa

from unirank.datasets import sql
from unirank.datasets.readers.conversion import FALSE_STRINGS, TRUE_STRINGS, convert_column
from unirank.datasets.readers.discovery import parse_partition_values
from unirank.datasets.readers.impressions import ANY_SEPARATOR
from unirank.datasets.readers.reader import read_first_rows
from unirank.datasets.readers.table_spec import (
    Column,
    ColumnKind,
    ImpressionSpec,
    ParseOptions,
    RawTable,
    normalize_name,
)
from unirank.datasets.readers.text import wrap_conversion_errors
from unirank.datasets.sources.custom.config import Condition, FieldConfig, LabelConfig, LogConfig
from unirank.datasets.sources.custom.field_types import describe_unsupported_type, infer_column_kind, strip_type_suffix
from unirank.datasets.sources.custom.impression_layout import (
    ImpressionLayout,
    LabelLayout,
    has_bracketed_lists,
    infer_impression_layout,
)
from unirank.datasets.spec import Feature
from unirank.errors import UniRankError
from unirank.storage import Location

_COMPARISON_OPERATORS = {"at_least": ">=", "above": ">", "at_most": "<=", "below": "<"}


class TableBuilder:
    """Collects the columns of a `RawTable`. Their SQL names are generated, so no user-supplied name enters a query.

    Args:
        files: The table's files. Types are inferred from the first one.
        options: How the files are written.
        key_names: Columns that the table must have, which identify its header line.
    """

    def __init__(self, files: tuple[Location, ...], options: ParseOptions, *key_names: str) -> None:
        self._files, self._options = files, options
        rows = read_first_rows(files[0], [Column(name, "id") for name in key_names], options)
        self._preview = {
            name.strip(): values.combine_chunks() for name, values in zip(rows.column_names, rows.columns, strict=True)
        }
        self._partitions = parse_partition_values(files[0], self._preview)
        file_partitions = [parse_partition_values(file) for file in files]
        for name in self._partitions:
            # A partition that is constant over all files is read only if the config names it.
            values = [partitions.get(name) for partitions in file_partitions]
            if len(set(values)) > 1 and all(name in partitions for partitions in file_partitions):
                self._preview[name] = pa.array(values, pa.string())
        self._sql_names: dict[Column, str] = {}
        self._layout: ImpressionLayout | None = None
        self._impressions: ImpressionSpec | None = None
        self._item_name = ""

    @property
    def has_label_suffixes(self) -> bool:
        """Whether the item column has lists whose entries end in their labels, as in N26-1."""
        return bool(self._impressions and self._impressions.label_separator)

    def has_column(self, name: str) -> bool:
        """Return whether the first file has `name` as a stored or partition column."""
        return normalize_name(name) in map(normalize_name, [*self._preview, *self._partitions])

    def add_column(self, name: str, kind: ColumnKind, *, sql_name: str | None = None, **column_options: Any) -> str:
        """Add the column `name` as `kind`, unless it was already added that way, and return its SQL name."""
        new_sql_name = sql_name or f"column_{len(self._sql_names)}"
        return self._sql_names.setdefault(Column("", kind, (name,), **column_options), new_sql_name)

    def add_item_column(self, config: LogConfig, sql_name: str) -> None:
        """Add the item column of `config` as `sql_name`. If it holds lists, each row is expanded into their items.

        Raises:
            UniRankError: The column seems to hold lists, and needs `expand_impressions`.
        """
        self._item_name = normalize_name(config.item)
        label_names = {normalize_name(label.column) for label in config.labels.values()}
        other_label_names = label_names - {self._item_name}
        has_label_lists = any(has_bracketed_lists(self._find_preview(name)[1]) for name in other_label_names)
        with wrap_conversion_errors(self._files[0], Column(config.item, "id")):
            layout = infer_impression_layout(
                config, self._find_preview(config.item)[1], has_label_lists=has_label_lists
            )
        self.add_column(config.item, "id", sql_name=sql_name, separator=layout.separator if layout else None)
        if layout and layout.label_separator and other_label_names:
            raise UniRankError(
                f"The entries of '{config.item}' end in {layout.label_separator}0 or {layout.label_separator}1, "
                "but `labels` names another column.\nOmit `labels` if these endings are the labels. "
                "Otherwise set `expand_impressions: {labels: items}` or `{labels: flags}`."
            )
        if layout:
            self._layout, self._impressions = layout, ImpressionSpec(sql_name, (), layout.label_separator)

    def add_number_column(self, name: str) -> str:
        """Add the column `name`, with a number per row or per shown item, and return its SQL name."""
        return self.add_column(name, "number", separator=ANY_SEPARATOR if self._is_aligned(name) else None)

    def build_condition_sql(self, condition: Condition, *, required: bool = False) -> str:
        """Add the column of `condition` and return its SQL. `required` rejects nulls in a plain boolean column.

        Raises:
            UniRankError: In a log with item lists, it is unclear how a label's column refers to the items.
        """
        layout = self._infer_condition_layout(condition)

        def add_condition_column(kind: ColumnKind, *, required: bool = False) -> str:
            separator = ANY_SEPARATOR if layout == "flags" else None
            sql_name = self.add_column(condition.column, kind, required=required, separator=separator)
            if self._impressions and layout == "items" and sql_name not in self._impressions.label_columns:
                label_columns = (*self._impressions.label_columns, sql_name)
                self._impressions = dataclasses.replace(self._impressions, label_columns=label_columns)
            return sql_name

        terms = [
            f"{add_condition_column('number')} {operator} {bound!r}::DOUBLE"
            for key, operator in _COMPARISON_OPERATORS.items()
            if (bound := getattr(condition, key)) is not None
        ]
        if condition.equals:
            strings = pa.array(map(str, condition.equals))
            values = set(convert_column(strings, Column("", "category"), self._options).to_pylist())
            # 1 and true also match their synonyms, such as yes; likewise 0 and false.
            values = values.union(
                *(synonyms for synonyms in (TRUE_STRINGS, FALSE_STRINGS) if values & set(synonyms[:2]))
            )
            sql_name = add_condition_column("category")
            literals = ", ".join(sorted(map(sql.quote_literal, values - {None}))) or "NULL"
            null_clause = f" OR {sql_name} IS NULL" if None in values else ""
            terms.append(f"({sql_name} IN ({literals}){null_clause})")
        return " AND ".join(terms) or add_condition_column("flag", required=required)

    def select_default_fields(self, notes: list[str]) -> list[FieldConfig]:
        """Return a field for each column of a supported type, and append a line to `notes` for each other column."""
        fields = []
        for name, values in self._preview.items():
            if problem := describe_unsupported_type(FieldConfig(column=name), name, values):
                notes.append(f"Skipped the column '{name}' of {self._files[0].name}, because it {problem}.")
            elif name:
                fields.append(FieldConfig(column=name))
        return fields

    def build_feature(self, field: FieldConfig, *, is_item_field: bool = False) -> Feature:
        """Add the column of `field` and return its feature.

        In a log with item lists, a column with an entry per shown item gives each item its own value. Unless it
        `is_item_field`, the lists' lengths must also vary.

        Raises:
            UniRankError: The column's type is unsupported.
        """
        header_name, values = self._find_preview(field.column)
        entries = None
        if self._layout and field.type != "list" and (is_item_field or self._layout.has_varying_lengths):
            entries = self._layout.split_aligned(values)
        if entries is not None:
            header_name, values = strip_type_suffix(header_name), entries
        if problem := describe_unsupported_type(field, header_name, values):
            hint = (
                "" if pa.types.is_nested(values.type) else "\nRemove it, or give it `type: category` or `type: list`."
            )
            raise UniRankError(
                f"The column '{field.column}' {problem}, but a field must contain scalars or lists of ids.{hint}"
            )
        kind, separator = infer_column_kind(field, header_name, values)
        name = strip_type_suffix(field.column)
        if kind == "list":
            sql_name = self.add_column(field.column, kind, separator=separator)
            return Feature(name, sql_name, slots=field.keep, trusted=field.trusted)
        sql_name = self.add_column(field.column, kind, separator=None if entries is None else ANY_SEPARATOR)
        return Feature(name, sql_name, numeric=None if kind == "value" else kind == "number", trusted=field.trusted)

    def build_raw_table(self) -> RawTable:
        """Return the table with the columns added so far."""
        columns = tuple(dataclasses.replace(column, name=name) for column, name in self._sql_names.items())
        return RawTable(self._files, columns, self._options, impressions=self._impressions)

    def _find_preview(self, name: str) -> tuple[str, pa.Array]:
        """Return the header name and the first values of the column `name`. An absent column has no values."""
        matches = (entry for entry in self._preview.items() if normalize_name(entry[0]) == normalize_name(name))
        return next(matches, (name, pa.nulls(0, pa.string())))

    def _is_aligned(self, name: str) -> bool:
        return bool(self._layout and self._layout.split_aligned(self._find_preview(name)[1]) is not None)

    def _infer_condition_layout(self, condition: Condition) -> LabelLayout:
        values = self._find_preview(condition.column)[1]
        if not self._layout or not len(values):
            return "row"
        if normalize_name(condition.column) == self._item_name and self.has_label_suffixes:
            return "items"
        is_row_label = isinstance(condition, LabelConfig) and condition.within is None
        if not is_row_label and not has_bracketed_lists(values):
            return "flags" if self._is_aligned(condition.column) else "row"
        has_comparison = bool(condition.model_fields_set & {"equals", *_COMPARISON_OPERATORS})
        return self._layout.infer_label_layout(condition.column, values, has_comparison=has_comparison)
