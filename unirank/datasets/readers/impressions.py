"""Expansion of rows that each hold a list of shown items into one row per item."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unirank.data.blocks import IntArray
from unirank.datasets.readers.table_spec import Column, RawTable
from unirank.datasets.readers.text import keep_where
from unirank.errors import UniRankError

ANY_SEPARATOR = "any"  # as a `Column.separator`: each batch's separator is inferred
# Inner brackets are allowed only in quotes, so that "(500) Days|Up (2009)" keeps its own.
_BRACKETED_PATTERN = r"""(?s)^(?:\[\s*(['"].*['"])\s*\]|[\[{(]([^\[\]{}()]*?),?[\]})])$"""
_QUOTED_PATTERN = r"""(?s)^['"].*['"]$"""
_BETWEEN_QUOTES_PATTERN = r"""['"][\s,;|]+['"]"""
_INTEGRAL_FLOAT_PATTERN = r"^(-?\d+)\.0*$"


def expand_impressions(table: RawTable, arrays: Mapping[Column, pa.Array]) -> dict[Column, pa.Array]:
    """Return `arrays`, an untyped batch of `table`, with one row per entry of its item lists.

    The label columns of `table.impressions` list the positive items, unless it has a `label_separator`. Any other
    scalar column with a `separator` holds one value per item, and the remaining columns are repeated. A row without
    items becomes one row with a null item, so that it is counted as dropped.

    Raises:
        UniRankError: A list does not match its row's items, or an entry lacks its label.
    """
    spec, null_values = table.impressions, table.parse_options.null_values
    assert spec
    item_column = next(column for column in arrays if column.name == spec.item_column)
    item_lists = split_lists(arrays[item_column], item_column.separator, null_values)
    item_counts = count_entries(item_lists)
    parent_indices = np.repeat(np.arange(len(item_counts)), np.maximum(item_counts, 1))
    has_item = item_counts[parent_indices] > 0
    items, suffixes = pc.list_flatten(item_lists), None
    if pa.types.is_string(items.type) and pc.any(pc.equal(items, "...")).as_py():
        raise UniRankError(f"The column '{item_column.display_name}' has a list that was shortened with '...'.")
    if spec.label_separator:
        items, suffixes = _split_suffixes(items, spec.label_separator, item_column)

    expanded = {}
    for column, values in arrays.items():
        has_entry = has_item
        if column == item_column:
            entries = items
        elif column.name in spec.label_columns and suffixes is not None:
            entries = suffixes
        elif column.name in spec.label_columns:
            positive_lists = split_lists(values, item_column.separator, null_values)
            entries = mark_positive_items(item_lists, positive_lists, column.display_name)
        elif column.separator and column.kind != "list":
            lists = split_lists(values, None if column.separator == ANY_SEPARATOR else column.separator, null_values)
            entries = _flatten_aligned(lists, item_counts, column)
            has_entry = count_entries(lists)[parent_indices] > 0
        else:
            expanded[column] = values.take(parent_indices)
            continue
        entries = entries.take(pa.array(np.cumsum(has_entry) - 1, mask=~has_entry))
        if column.required and not has_item.all():  # these rows are dropped, so the value is never used
            entries = pc.if_else(has_item, entries.cast(pa.string()), "0")
        expanded[column] = entries
    return expanded


def is_list_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is one of Arrow's list types."""
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def infer_separator(values: pa.Array) -> str:
    """Return the first of "|", "," and ";" that occurs in the scalars `values`, or else a space."""
    text = values.cast(pa.string())
    return next((separator for separator in "|,;" if pc.any(pc.match_substring(text, separator)).as_py()), " ")


def split_lists(values: pa.Array, separator: str | None, null_values: Sequence[str] = ()) -> pa.Array:
    """Return `values` as a list array.

    Text may be in brackets, and is split at `separator`, which is inferred if None. A space stands for any whitespace.
    An empty cell, \\N and `null_values` give a null, and empty brackets an empty list.
    """
    if is_list_type(values.type):
        return values
    text = pc.utf8_trim_whitespace(values.cast(pa.string()))
    is_null = pc.is_in(text, pa.array(["", "\\N", None, *null_values], pa.string()))
    text = pc.utf8_trim_whitespace(pc.replace_substring_regex(text, _BRACKETED_PATTERN, r"\1\2"))
    text = keep_where(text, pc.and_not(pc.not_equal(text, ""), is_null))
    separator = separator or infer_separator(text)
    if pc.all(pc.match_substring_regex(text, _QUOTED_PATTERN)).as_py():  # an entry may contain the separator
        lists = pc.split_pattern_regex(text, _BETWEEN_QUOTES_PATTERN)
    else:
        lists = pc.utf8_split_whitespace(text) if separator == " " else pc.split_pattern(text, separator)
    return pa.ListArray.from_arrays(lists.offsets, pc.utf8_trim(lists.values, " \t\r\n'\""), mask=is_null)


def mark_positive_items(item_lists: pa.Array, positive_lists: pa.Array, column_name: str) -> pa.Array:
    """Return, for each entry of `item_lists`, 1 if its row of `positive_lists` has it, and otherwise 0.

    Raises:
        UniRankError: A positive item is not among its row's items. The message names `column_name`.
    """
    items, positives = (_format_ids(pc.list_flatten(lists)) for lists in (item_lists, positive_lists))
    vocabulary = pc.unique(pa.concat_arrays([items, positives]))
    item_keys, positive_keys = (
        np.repeat(np.arange(len(lists)), count_entries(lists)) * len(vocabulary)
        + pc.index_in(ids, vocabulary).to_numpy()
        for lists, ids in ((item_lists, items), (positive_lists, positives))
    )
    is_shown = pc.is_in(pa.array(positive_keys), pa.array(item_keys))
    if len(unknown_items := positives.filter(pc.invert(is_shown)).drop_null()):
        raise UniRankError(
            f"The column '{column_name}' lists the positive item '{str(unknown_items[0])[:40]}', which is not among "
            "its row's shown items."
        )
    return pc.is_in(pa.array(item_keys), pa.array(positive_keys)).cast(pa.int8())


def count_entries(lists: pa.Array) -> IntArray:
    """Return the length of each of `lists`, which is 0 for a null."""
    return np.asarray(pc.list_value_length(lists).fill_null(0), dtype=np.int64)


def _format_ids(entries: pa.Array) -> pa.Array:
    """Return `entries` as strings in which 7 and 7.0 are equal."""
    if pa.types.is_floating(entries.type) and pc.all(pc.equal(pc.floor(entries), entries)).as_py():
        entries = entries.cast(pa.int64(), safe=False)
    return pc.replace_substring_regex(entries.cast(pa.string()), _INTEGRAL_FLOAT_PATTERN, r"\1")


def _flatten_aligned(lists: pa.Array, item_counts: IntArray, column: Column) -> pa.Array:
    entry_counts = count_entries(lists)
    if len(mismatches := np.flatnonzero((entry_counts != item_counts) & np.asarray(pc.is_valid(lists)))):
        raise UniRankError(
            f"The column '{column.display_name}' must have one value per shown item, but a row has "
            f"{entry_counts[mismatches[0]]} for {item_counts[mismatches[0]]} items."
        )
    return pc.list_flatten(lists)


def _split_suffixes(entries: pa.Array, label_separator: str, column: Column) -> tuple[pa.Array, pa.Array]:
    """Split entries such as N26-1 into the items and their labels."""
    entries = entries.cast(pa.string())
    parts = pc.extract_regex(entries, rf"^(?P<item>.+){re.escape(label_separator)}(?P<label>[01])$")
    if len(unlabelled := entries.filter(pc.is_null(parts)).drop_null()):
        raise UniRankError(
            f"Each entry of the column '{column.display_name}' must end in {label_separator}0 or {label_separator}1, "
            f"but a row has '{str(unlabelled[0])[:40]}'."
        )
    return pc.struct_field(parts, "item"), pc.struct_field(parts, "label").cast(pa.int8())
