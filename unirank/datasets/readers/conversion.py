"""Conversion of raw values, in the formats that people and programs write, to typed Arrow arrays."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unirank.datasets.readers import identifiers
from unirank.datasets.readers.table_spec import Column, ParseOptions
from unirank.datasets.readers.text import (
    NULL_STRINGS,
    drop_where,
    keep_where,
    mask_null_values,
    normalize_text,
    reject_where,
    trim_text,
)
from unirank.datasets.readers.timestamps import parse_timestamps

TRUE_STRINGS, FALSE_STRINGS = ["1", "true", "yes", "t", "y"], ["0", "false", "no", "f", "n"]
_NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?$"
# Numbers in which MARK must be the decimal separator, because it cannot be a thousands separator.
_UNAMBIGUOUS_DECIMAL_PATTERN = r"^-?(0[MARK]\d+|\d{4,}[MARK]\d+|[\d., ]*\d[MARK](\d\d?|\d{4,}))$"
_LIST_SEPARATOR_PATTERN = "[,;|]"
_NON_FINITE_PATTERN = r"(?i)^[+-]?(inf|infinity|nan|∞)$"
# From `value_rules_version` 2, a string of kind "value" whose numeric reading differs from its text holds both, as in
# "1,234 NUMBER=1234", or "na NUMBER=" for a missing number. The text is in lower case, so it cannot contain the marker.
NUMBER_MARKER = " NUMBER="

type _Parser = Callable[[pa.Array], pa.Array]


def convert_column(values: pa.Array, column: Column, options: ParseOptions) -> pa.Array:
    """Return `values`, of any stored type, converted to `column.kind` with `options`. Missing values are null.

    Raises:
        InvalidValueError: A value is invalid or ambiguous.
        DateOrderRequiredError: The dates need a date order in `options`.
    """
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if isinstance(values.type, pa.BaseExtensionType):  # such as UUIDs
        values = pa.array([None if value is None else str(value) for value in values.to_pylist()], pa.string())
    if pa.types.is_float16(values.type):
        values = values.cast(pa.float32())
    kind, is_integer = column.kind, pa.types.is_integer(values.type)
    if options.value_rules_version >= 2:
        if kind in ("id", "category", "value", "list"):
            return _convert_text_column(values, column, options)
        values = mask_null_values(values, options.null_values)
    if kind == "time":
        return parse_timestamps(values, options)
    if kind in ("list", "integers"):
        lists = values if pa.types.is_nested(values.type) else _split_lists(values, column.separator)
        return _parse_list_entries(lists, _parse_ids if kind == "list" else _parse_integers)
    if is_integer and kind == "integer":
        return values.cast(pa.int64())
    if is_integer and kind == "flag" and {bound.as_py() for bound in pc.min_max(values).values()} <= {0, 1}:
        return values.cast(pa.bool_())
    if kind == "number" and (is_integer or pa.types.is_float64(values.type)):
        return keep_where(values, pc.is_finite(values)).cast(pa.float64(), safe=False)
    parsers: dict[str, _Parser] = {
        "integer": _parse_integers,
        "number": lambda distinct: _parse_numbers(distinct, options),
        "flag": _parse_flags,
        "id": lambda distinct: _parse_ids(distinct, options.semicolon_delimited),
        "category": lambda distinct: _strip_zero_fraction(_fold_case(distinct)),
        "value": lambda distinct: _parse_untyped_values(distinct, options),
        "text": lambda distinct: normalize_text(distinct, null_strings=[""]),
    }
    return _parse_distinct_values(values, parsers[kind])


def _convert_text_column(values: pa.Array, column: Column, options: ParseOptions) -> pa.Array:
    """Convert a column of kind "id", "category", "value" or "list" under `value_rules_version` 2."""

    def parse_ids(distinct: pa.Array) -> pa.Array:
        return identifiers.parse_ids(distinct, options)

    def parse_categories(distinct: pa.Array) -> pa.Array:
        parse = identifiers.parse_categories if column.kind == "category" else _parse_text_and_numbers
        return parse(mask_null_values(distinct, options.null_values), options)

    if column.kind != "list":
        return _parse_distinct_values(values, parse_ids if column.kind == "id" else parse_categories)
    if not pa.types.is_nested(values.type):
        values = identifiers.split_lists(mask_null_values(values, options.null_values), column.separator)
    return _parse_list_entries(values, parse_ids)


def _parse_text_and_numbers(values: pa.Array, options: ParseOptions) -> pa.Array:
    """Return each value as a category, followed by `NUMBER_MARKER` and its numeric reading if that differs."""
    text = trim_text(values)
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return text
    is_dot_decimal = options.decimal == "." or (options.decimal is None and not options.semicolon_delimited)
    if is_dot_decimal and pc.all(pc.match_substring_regex(text, r"^-?\d+(\.\d+)?$")).as_py():  # a fast path
        return _strip_zero_fraction(text)
    text, numbers = identifiers.fold_category_text(text, options), _parse_untyped_values(values, options)
    is_missing = pc.or_(pc.is_in(text, pa.array(NULL_STRINGS)), pc.match_substring_regex(text, _NON_FINITE_PATTERN))
    is_reformatted = pc.and_(pc.not_equal(numbers, text), pc.match_substring_regex(numbers, _NUMBER_PATTERN))
    readings = pc.if_else(is_missing, "", keep_where(numbers, is_reformatted))
    return pc.coalesce(pc.binary_join_element_wise(text, readings, NUMBER_MARKER), text)


def _parse_distinct_values(values: pa.Array, parse: _Parser) -> pa.Array:
    """Return `parse(values)`, parsing each distinct value only once."""
    encoded = pc.dictionary_encode(values.cast(pa.string()) if pa.types.is_null(values.type) else values)
    return parse(encoded.dictionary).take(encoded.indices)


def _strip_zero_fraction(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0*$", r"\1")


def _fold_case(values: pa.Array) -> pa.Array:
    """Return NFKC-normalized lower-case strings, with false and true as 0 and 1."""
    text = pc.utf8_lower(pc.utf8_normalize(normalize_text(values), "NFKC"))
    return pc.coalesce(pa.array(["0", "1"]).take(pc.index_in(text, pa.array(["false", "true"]))), text)


def _parse_untyped_values(values: pa.Array, options: ParseOptions) -> pa.Array:
    """Parse a column of kind "value", which may turn out to be numeric or categorical."""
    text = _strip_zero_fraction(_normalize_numbers(_fold_case(values), options))
    if options.decimal is None and pc.all(pc.match_substring_regex(text, r"^-?\d+(,\d+)?$")).as_py():
        hint = 'Set `decimal: ","`, or give the field `type: list` or `type: category`.'
        reject_where(text, pc.match_substring(text, ","), "unambiguous values", hint)
    return text


def _strip_thousands_separators(text: pa.Array, separator: str) -> pa.Array:
    """Remove `separator`, spaces and apostrophes between groups of three digits."""
    separators = f"[{separator} '\u00a0\u202f]"
    is_grouped = pc.match_substring_regex(text, rf"^-?[1-9]\d{{0,2}}({separators}\d{{3}})+([^{separator}\d]\d+)?$")
    if not pc.any(is_grouped).as_py():
        return text
    return pc.if_else(is_grouped, pc.replace_substring_regex(text, separators, ""), text)


def _parse_ids(values: pa.Array, semicolon_delimited: bool = False) -> pa.Array:
    if pa.types.is_integer(values.type):
        return values.cast(pa.string())
    text = normalize_text(values)
    is_rounded = pc.match_substring_regex(text, r"^\d([.,]\d+)?[eE]\+\d+$")
    if pa.types.is_float32(values.type):
        is_rounded = pc.greater_equal(pc.abs(values), 2.0**24)
    reject_where(text, is_rounded, "full-precision ids", identifiers.ROUNDED_ID_HINT)
    return _strip_zero_fraction(_strip_thousands_separators(text, "." if semicolon_delimited else ","))


def _parse_integers(values: pa.Array) -> pa.Array:
    if pa.types.is_integer(values.type):
        return values.cast(pa.int64())
    text = _strip_zero_fraction(normalize_text(values))
    reject_where(text, pc.invert(pc.match_substring_regex(text, r"^-?\d{1,19}$")), "integers")
    return text.cast(pa.int64())


def _parse_flags(values: pa.Array) -> pa.Array:
    text = pc.replace_substring_regex(pc.utf8_lower(normalize_text(values)), r"^([01])[.,]0*$", r"\1")
    is_recognized = pc.is_in(text, pa.array([*TRUE_STRINGS, *FALSE_STRINGS, None]))
    reject_where(text, pc.invert(is_recognized), "0 or 1")
    return keep_where(pc.is_in(text, pa.array(TRUE_STRINGS)), pc.is_valid(text))


def _parse_numbers(values: pa.Array, options: ParseOptions) -> pa.Array:
    text = _normalize_numbers(normalize_text(values), options)
    if options.value_rules_version >= 2:  # as in a float column
        text = drop_where(text, pc.match_substring_regex(text, _NON_FINITE_PATTERN))
    numbers = keep_where(text, pc.match_substring_regex(text, _NUMBER_PATTERN)).cast(pa.float64())
    unparsed = keep_where(text, pc.is_null(numbers))
    hint = 'If its decimal separator is a comma, set `decimal: ","`.'
    reject_where(unparsed, pc.match_substring_regex(unparsed, r"\d,\d"), "numbers", hint)
    reject_where(unparsed, pc.is_valid(unparsed), "numbers")
    return numbers


def _normalize_numbers(text: pa.Array, options: ParseOptions) -> pa.Array:
    """Remove currency symbols and thousands separators, and use a decimal point. Other strings are unchanged."""

    def has_match(pattern: str) -> bool:
        return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())

    if has_match("[$€£¥]"):
        text = pc.replace_substring_regex(text, r"^(-?)[$€£¥]?\s*(-?\d[\d.,]*)\s*[$€£¥]?$", r"\1\2")
    decimal = options.decimal
    if decimal is None:
        # Locales with a decimal comma delimit CSV files with semicolons.
        candidates = ",." if options.semicolon_delimited else "."
        decimal = next(
            (mark for mark in candidates if has_match(_UNAMBIGUOUS_DECIMAL_PATTERN.replace("MARK", mark))), None
        )
        if decimal is None:
            decimal, thousands = candidates[0], "." if options.semicolon_delimited else ","
            is_ambiguous = pc.match_substring_regex(text, rf"^-?[1-9]\d{{0,2}}[{thousands}]\d{{3}}$")
            reject_where(text, is_ambiguous, "unambiguous numbers", 'Set `decimal` to "," or ".".')
    text = _strip_thousands_separators(text, "." if decimal == "," else ",")
    return text if decimal == "." else pc.replace_substring_regex(text, r"^(-?\d+),(\d+([eE][+-]?\d+)?)$", r"\1.\2")


def _split_lists(values: pa.Array, separator: str | None) -> pa.Array:
    """Split strings such as a|b, "a, b" or ['a', 'b'], after removing all quotes."""
    unquoted = pc.replace_substring_regex(normalize_text(values), r"""^[\[{(]|[\]})]$|['"]""", "")
    return pc.split_pattern_regex(unquoted, re.escape(separator) if separator else _LIST_SEPARATOR_PATTERN)


def _parse_list_entries(values: pa.Array, parse_entries: _Parser) -> pa.Array:
    """Return the lists `values` without null entries, and null for an empty list."""
    entries = _parse_distinct_values(pc.list_flatten(values), parse_entries)
    parent_indices = pc.list_parent_indices(values).filter(pc.is_valid(entries)).to_numpy()
    offsets = np.bincount(parent_indices + 1, minlength=len(values) + 1).cumsum().astype(np.int32)
    return pa.ListArray.from_arrays(offsets, entries.drop_null(), mask=pa.array(np.diff(offsets) == 0))
