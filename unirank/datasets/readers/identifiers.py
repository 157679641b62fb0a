"""Parsing of ids, categories and lists of ids from `value_rules_version` 2, under which distinct ids stay distinct."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from unirank.datasets.readers.table_spec import ParseOptions
from unirank.datasets.readers.text import (
    get_exact_integer_limit,
    keep_where,
    mask_null_values,
    reject_where,
    strip_zero_fraction,
    trim_text,
)

ROUNDED_ID_HINT = "A spreadsheet or a float type has rounded it: store ids as strings."
# 1.23457E+18 from a spreadsheet, or 1.2345678901234568E18 from the JVM. 12e45 may be a hexadecimal id.
_SCIENTIFIC_PATTERN = r"^-?\d(([.,]\d+)?[eE]\+\d+|\.\d+[eE](1[6-9]|[2-9]\d))$"
_QUOTED_ENTRY_PATTERN = r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\""""
_QUOTED_LIST_PATTERN = rf"""^[\[{{(](?:(?:[^'"]*[\s,;|])?(?:{_QUOTED_ENTRY_PATTERN}))+(?:[\s,;|][^'"]*)?[\]}})]$"""
_ENTRY_TERMINATOR = "\x1f"


def parse_ids(values: pa.Array, options: ParseOptions) -> pa.Array:
    """Return `values` as strings, changing only surrounding whitespace and a zero fraction as in 7.0.

    `options` supplies the null values, and whether a dot may be a thousands separator.

    Raises:
        InvalidValueError: A value was rounded by a spreadsheet or a float type.
    """
    values = mask_null_values(values, options.null_values)
    if pa.types.is_integer(values.type):
        return values.cast(pa.string())
    _reject_inexact_floats(values)
    text = trim_text(values)
    reject_where(text, pc.match_substring_regex(text, _SCIENTIFIC_PATTERN), "full-precision ids", ROUNDED_ID_HINT)
    if not pa.types.is_decimal(values.type):
        printed_floats = keep_where(text, pc.match_substring_regex(text, r"^-?[1-9]\d{15,}\.0+$"))
        _reject_inexact_floats(printed_floats.cast(pa.float64()))
    return _merge_zero_fractions(text, options)


def parse_categories(values: pa.Array, options: ParseOptions) -> pa.Array:
    """Return `values` as NFC-normalized lower-case strings, with false and true as 0 and 1, and 7.0 as 7.

    `options` tells whether a dot may be a thousands separator.

    Raises:
        InvalidValueError: A value is a float that is too large to represent every integer.
    """
    _reject_inexact_floats(values)
    return fold_category_text(trim_text(values), options)


def fold_category_text(text: pa.Array, options: ParseOptions) -> pa.Array:
    """Return the trimmed strings `text` normalized as `parse_categories` does with `options`."""
    text = pc.utf8_lower(pc.utf8_normalize(text, "NFC"))
    text = pc.coalesce(pa.array(["0", "1"]).take(pc.index_in(text, pa.array(["false", "true"]))), text)
    return _merge_zero_fractions(text, options)


def split_lists(values: pa.Array, separator: str | None) -> pa.Array:
    """Return the strings `values`, such as a|b, "a, b" or ['a', 'b'], as lists of unparsed entries.

    A quoted entry is never split. Without `separator`, a string that has a pipe is split only at pipes.
    """
    text = trim_text(values)
    entries = pc.replace_substring_regex(text, r"^(?:\[([^\[\]]*)\]|\{([^{}]*)\}|\(([^()]*)\))$", r"\1\2\3")
    if separator:
        entries = pc.replace_substring_regex(entries, re.escape(separator), _ENTRY_TERMINATOR)
    else:
        entries = pc.if_else(
            pc.match_substring(entries, "|"),
            pc.replace_substring(entries, "|", _ENTRY_TERMINATOR),
            pc.replace_substring_regex(entries, "[,;]", _ENTRY_TERMINATOR),
        )
    quoted_lists = keep_where(text, pc.match_substring_regex(text, _QUOTED_LIST_PATTERN))
    # Next to quoted entries, an unquoted None or null is the language's null literal.
    entry_pattern = rf"""(?:{_QUOTED_ENTRY_PATTERN}|(?:None|null|NULL|nan)\b|([^\s,;|'"][^,;|'"]*))[\s,;|]*"""
    quoted_entries = pc.replace_substring_regex(
        pc.utf8_slice_codeunits(quoted_lists, 1, -1), entry_pattern, rf"\1\2\3{_ENTRY_TERMINATOR}"
    )
    return pc.split_pattern(pc.coalesce(quoted_entries, entries), _ENTRY_TERMINATOR)


def _merge_zero_fractions(text: pa.Array, options: ParseOptions) -> pa.Array:
    stripped = strip_zero_fraction(text)
    if options.decimal == "," or (options.semicolon_delimited and options.decimal is None):  # 1.000 is not 1
        return pc.if_else(pc.match_substring_regex(text, r"^-?[1-9]\d{0,2}\.000$"), text, stripped)
    return stripped


def _reject_inexact_floats(values: pa.Array) -> None:
    if pa.types.is_floating(values.type):
        is_large = pc.greater_equal(pc.abs(values), get_exact_integer_limit(values.type))
        reject_where(values, pc.and_(is_large, pc.is_finite(values)), "full-precision ids", ROUNDED_ID_HINT)
