"""Expansion of the rows to score for a model that was trained on lists of shown items."""

import dataclasses
import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unirank.data.blocks import IntArray
from unirank.datasets.readers.conversion import FALSE_STRINGS, TRUE_STRINGS
from unirank.datasets.readers.impressions import count_entries, expand_impressions, is_list_type, split_lists
from unirank.datasets.readers.table_spec import Column, ImpressionSpec, RawTable
from unirank.datasets.readers.text import keep_where

_FLAG_PATTERN = rf"(?i)^\s*({'|'.join([*TRUE_STRINGS, *FALSE_STRINGS])}|[01]\.0*)?\s*$"


def expand_input_rows(
    events: RawTable, raw_rows: pa.Table, indices: Mapping[Column, int], label_name: str, *, is_history: bool
) -> pa.Table:
    """Return `raw_rows` with one row per shown item. Its label columns hold 0 or 1, or null if a row is unlabelled.

    Args:
        events: The event table of the training log.
        raw_rows: The untyped input, with lists of items or with one item per row.
        indices: The index in `raw_rows` of each column that is read.
        label_name: The name of the column to add for the labels in entries such as N26-1.
        is_history: Whether an empty list of positive items means that all items are negative, not unlabelled.

    Raises:
        UniRankError: A list does not match its row's items.
    """
    spec, null_values = events.impressions, events.parse_options.null_values
    assert spec
    arrays = [values.combine_chunks() for values in raw_rows.columns]
    columns = [Column(f"input_{index}", "text") for index in range(len(arrays))]  # these are repeated per item
    for column, index in indices.items():
        if column.name in (spec.item_column, *spec.label_columns) or (column.separator and column.kind != "list"):
            columns[index] = column
    item_index = next(index for index, column in enumerate(columns) if column.name == spec.item_column)
    item_lists = split_lists(arrays[item_index], columns[item_index].separator, null_values)
    item_counts = count_entries(item_lists)
    has_lists = is_list_type(arrays[item_index].type) or (item_counts > 1).any()
    label_indices = [index for index, column in enumerate(columns) if column.name in spec.label_columns]
    positive_indices = [
        index for index in label_indices if not spec.label_separator and (has_lists or not _is_flag(arrays[index]))
    ]
    input_spec = ImpressionSpec(spec.item_column, tuple(columns[index].name for index in positive_indices))
    expanded = expand_impressions(
        dataclasses.replace(events, impressions=input_spec), dict(zip(columns, arrays, strict=True))
    )
    results, names = list(expanded.values()), raw_rows.column_names
    parent_indices = np.repeat(np.arange(len(raw_rows)), np.maximum(item_counts, 1))
    for index in [] if is_history else positive_indices:
        is_labelled = pc.is_valid(split_lists(arrays[index], None, null_values))
        results[index] = keep_where(results[index], is_labelled.take(parent_indices))
    if spec.label_separator and not label_indices:
        # Without lists, one id that ends in -1 must not be taken for a label, so all rows form one group.
        groups = parent_indices if has_lists else np.zeros_like(parent_indices)
        results[item_index], labels = _split_optional_suffixes(results[item_index], spec.label_separator, groups)
        if labels.null_count < len(labels):
            results, names = [*results, labels], [*names, label_name]
    return pa.table(results, names)


def _is_flag(values: pa.Array) -> bool:
    if is_list_type(values.type):
        return False
    return bool(pc.all(pc.match_substring_regex(values.cast(pa.string()), _FLAG_PATTERN), min_count=0).as_py())


def _split_optional_suffixes(entries: pa.Array, label_separator: str, groups: IntArray) -> tuple[pa.Array, pa.Array]:
    """Split entries such as N26-1 into items and labels, in those `groups` in which every entry has a label."""
    entries = entries.cast(pa.string())
    parts = pc.extract_regex(entries, rf"^(?P<item>.+){re.escape(label_separator)}(?P<label>[01])$")
    lacks_label = np.asarray(pc.and_(pc.is_null(parts), pc.is_valid(entries)))
    is_labelled = pa.array(~np.isin(groups, groups[lacks_label]))
    labels = keep_where(pc.struct_field(parts, "label"), is_labelled).cast(pa.int8())
    return pc.if_else(is_labelled, pc.struct_field(parts, "item"), entries), labels
