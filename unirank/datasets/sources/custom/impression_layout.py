"""Inference of whether a log's item column holds lists of shown items, and of how other columns refer to them."""

import re
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from unirank.datasets.readers.conversion import FALSE_STRINGS, TRUE_STRINGS
from unirank.datasets.readers.impressions import (
    count_entries,
    infer_separator,
    is_list_type,
    mark_positive_items,
    split_lists,
)
from unirank.datasets.sources.custom.config import ImpressionConfig, LogConfig
from unirank.datasets.sources.custom.field_types import get_strings
from unirank.errors import UniRankError

type LabelLayout = Literal["items", "flags", "row"]

_LABEL_SEPARATORS = "-:_"
_GROUPED_NUMBER_PATTERN = re.compile(r"\d{1,3}([, ]\d{3}){1,2}|\d{1,2}([, ]\d{3})+")  # an id such as 1,234


@dataclass(frozen=True)
class ImpressionLayout:
    """The item lists of a log's first rows.

    Attributes:
        item_lists: The lists.
        separator: The text between their entries. None if they are stored as lists.
        label_separator: The text between an item and its label, if entries such as N26-1 have labels.
        label_layout: How label columns refer to the items, if the log config says so.
        null_values: The further strings that mean an empty list.
    """

    item_lists: pa.Array
    separator: str | None
    label_separator: str | None
    label_layout: LabelLayout | None
    null_values: tuple[str, ...]

    @property
    def has_varying_lengths(self) -> bool:
        """Whether the item lists differ in length, so that a column's lengths cannot match theirs by chance."""
        return len(set(count_entries(self.item_lists))) > 1

    def split_aligned(self, values: pa.Array) -> pa.Array | None:
        """Return the entries of `values` if each of its non-null rows has one per shown item, and otherwise None."""
        is_text = pa.types.is_string(values.type) or pa.types.is_large_string(values.type)
        if len(values) != len(self.item_lists) or not (is_text or is_list_type(values.type)):
            return None
        lists = split_lists(values, None, self.null_values)
        is_valid = pc.is_valid(lists).to_numpy(zero_copy_only=False)
        entry_counts, item_counts = count_entries(lists)[is_valid], count_entries(self.item_lists)[is_valid]
        is_scalar = not is_list_type(values.type) and not (entry_counts > 1).any()
        return None if is_scalar or (entry_counts != item_counts).any() else pc.list_flatten(lists)

    def infer_label_layout(self, name: str, values: pa.Array, *, has_comparison: bool) -> LabelLayout:
        """Return how the label column `name`, whose first rows are `values`, refers to the shown items.

        Returns:
            "items" if it lists the positive items, "flags" if it has a value per item, and "row" if its value applies
            to all of them. With `has_comparison`, the values per item need not be 0 or 1.

        Raises:
            UniRankError: No layout or more than one fits, and the log config names none.
        """
        if self.label_layout:
            return self.label_layout
        entries = self.split_aligned(values)
        fits_flags = entries is not None and (has_comparison or _has_only_flags(entries))
        fits_items = self._lists_shown_items(values) and not (fits_flags and has_comparison)
        is_scalar_flag = not pa.types.is_nested(values.type) and _has_only_flags(values)
        if fits_flags != fits_items and not (fits_items and is_scalar_flag):
            return "flags" if fits_flags else "items"
        if not fits_items and is_scalar_flag and not (count_entries(self.item_lists) > 1).any():
            return "row"
        readings = "both its row's positive items and" if fits_items else "neither its row's positive items nor"
        raise UniRankError(
            f"The label column '{name}' can be read as {readings} 0/1 flags."
            "\nSet `expand_impressions: {labels: items}`, `{labels: flags}` or, for one value per row, `{labels: row}`."
        )

    def _lists_shown_items(self, values: pa.Array) -> bool:
        if len(values) != len(self.item_lists):  # a partition column
            return False
        try:
            mark_positive_items(self.item_lists, split_lists(values, self.separator, self.null_values), "")
        except UniRankError, pa.ArrowException:
            return False
        return True


def infer_impression_layout(config: LogConfig, items: pa.Array, *, has_label_lists: bool) -> ImpressionLayout | None:
    """Return the layout of the item column, whose first rows are `items`, or None if it holds single ids.

    Args:
        config: The log config.
        items: The untyped values of the item column.
        has_label_lists: Whether a label column holds lists too, which confirms that text in brackets is a list.

    Raises:
        UniRankError: The column seems to hold lists as text, and `expand_impressions` is not set; or the setting
            contradicts the column.
    """
    settings, is_list = config.expand_impressions, is_list_type(items.type)
    if settings is False:
        if is_list:
            raise UniRankError(f"The item column '{config.item}' holds lists, so `expand_impressions` cannot be false.")
        return None
    if settings is None and not is_list and not (has_label_lists and has_bracketed_lists(items)):
        if example := _find_list_example(items):
            raise UniRankError(
                f"The item column '{config.item}' holds lists, such as '{example[:40]}'."
                "\nSet `expand_impressions: true` for one sample per listed item, or `false` if each cell is one id."
            )
        return None
    settings = settings or ImpressionConfig()
    separator = settings.separator or (None if is_list else infer_separator(items))
    null_values = tuple(config.null_values)
    item_lists = split_lists(items, separator, null_values)
    entries = pc.list_flatten(item_lists)
    if pa.types.is_nested(entries.type):
        raise UniRankError(f"The item column '{config.item}' has type {items.type}, but its lists must contain ids.")
    label_separator = _find_label_separator(entries) if settings.labels in (None, "suffix") else None
    if settings.labels == "suffix" and not label_separator:
        raise UniRankError(
            f"`expand_impressions: {{labels: suffix}}` needs entries such as N26-1 in the column '{config.item}'."
        )
    label_layout = None if settings.labels == "suffix" else settings.labels
    return ImpressionLayout(item_lists, separator, label_separator, label_layout, null_values)


def has_bracketed_lists(values: pa.Array) -> bool:
    """Return whether `values` has a list type, or most of its non-empty strings are in square brackets."""
    strings = list(filter(None, get_strings(values)))
    return is_list_type(values.type) or 2 * sum(text[0] + text[-1] == "[]" for text in strings) > len(strings)


def _has_only_flags(values: pa.Array) -> bool:
    flags = {re.sub(r"\.0*$", "", str(value).strip().lower()) for value in values.drop_null().to_pylist()} - {""}
    return bool(flags) and flags <= {*TRUE_STRINGS, *FALSE_STRINGS}


def _find_label_separator(entries: pa.Array) -> str | None:
    """Return the separator if nearly all of `entries` end in it and 0 or 1. Reading rejects the exceptions."""
    strings = list(filter(None, get_strings(entries)))
    for separator in _LABEL_SEPARATORS:
        if 10 * sum(text.endswith((f"{separator}0", f"{separator}1")) for text in strings) > 9 * len(strings):
            return separator
    return None


def _find_list_example(items: pa.Array) -> str | None:
    """Return a cell of `items` if they look like lists as text, and not like names with spaces or commas."""
    cells = list(dict.fromkeys(filter(None, get_strings(items))))
    if not cells:
        return None
    if has_bracketed_lists(items):
        return cells[0]
    for separator in "|,; ":
        lists = {cell: [entry.strip("'\" (){}") for entry in cell.split(separator) if entry.strip()] for cell in cells}
        long_lists = {cell: entries for cell, entries in lists.items() if len(entries) > 1}
        id_lists = [cell for cell, entries in long_lists.items() if _is_id_list(cell, entries)]
        if 2 * len(id_lists) > len(long_lists) and 20 * len(id_lists) > len(cells):
            return id_lists[0]
        # The words of names keep their position, whereas an item that is later in one list is first in another.
        first_entries = {entries[0] for entries in lists.values() if entries}
        later_entries = {entry for entries in long_lists.values() for entry in entries[1:] if entry != entries[0]}
        if len(later_entries) >= 5 and 2 * len(later_entries & first_entries) > len(later_entries):
            return next(iter(long_lists))
    return None


def _is_id_list(cell: str, entries: list[str]) -> bool:
    """Return whether `entries` all have a digit, and either the same pattern or, like hashes, the same length."""
    if _GROUPED_NUMBER_PATTERN.fullmatch(cell) or not all(re.search(r"\d", entry) for entry in entries):
        return False
    lengths = set(map(len, entries))
    return len({re.sub(r"\d+", "0", entry) for entry in entries}) == 1 or (len(lengths) == 1 and min(lengths) >= 8)
