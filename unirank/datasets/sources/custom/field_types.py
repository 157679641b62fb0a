"""Inference of a field's type from its column's name and first rows."""

import re
from typing import Literal

import pyarrow as pa

from unirank.datasets.readers.table_spec import TYPE_SUFFIX_PATTERN, ColumnKind
from unirank.datasets.sources.custom.config import FieldConfig

_TYPE_BY_SUFFIX: dict[str, Literal["category", "number", "list"]] = {
    "token": "category",
    "float": "number",
    "token_seq": "list",
}
_WORD_BOUNDARY_PATTERN = re.compile(r"[\W_]+|(?<=[a-z0-9])(?=[A-Z])")
_ID_ENDINGS = ("id", "code", "key", "hash", "version")
# English words with such an ending. An ending such as "bid" or "aid" alone would also match jobid and mediaid.
_NON_ID_WORD_PATTERN = re.compile(
    r".*(paid|valid|liquid|fluid|solid|hybrid|android|lipid|grid(?<!mgrid)|conversion|inversion|diversion|aversion)"
    r"|(min|max|avg|mean|median|best|top|high|highest|low|lowest|first|last|win|winning|floor|over|under|out)?bid"
    r"|acid|aid|arid|avoid|humid|kid|laid|lucid|pyramid|raid|rapid|rigid|said|vivid|void|covid"
    r"|.*(monkey|donkey|turkey|hockey|jockey|whiskey)"
)
_LIST_STRING_PATTERN = re.compile(r"\S\|\S|^\s*(\[['\"].*|\[|\[\s*-?\d+([,\s]+-?\d+)*\s*)\]\s*$", re.DOTALL)
_NUMBER = r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?"
_NUMBERS = rf"\s*{_NUMBER}([,;|\s]+{_NUMBER})*,?\s*"
# The brackets must match, because (0.5, 1.5] is an interval.
_NUMBER_SEQUENCE_PATTERN = re.compile(rf"\[{_NUMBERS}\]|\({_NUMBERS}\)|\{{{_NUMBERS}\}}|{_NUMBERS}")


def strip_type_suffix(name: str) -> str:
    """Return the column name `name` without a RecBole type suffix such as `:token`."""
    return TYPE_SUFFIX_PATTERN.sub("", name)


def is_id_name(name: str) -> bool:
    """Return whether the column name `name` ends in id, code, key, hash or version, and not in a word such as paid."""
    last_word = next(filter(None, reversed(_WORD_BOUNDARY_PATTERN.split(strip_type_suffix(name)))), "").lower()
    return last_word.endswith(_ID_ENDINGS) and not _NON_ID_WORD_PATTERN.fullmatch(last_word)


def describe_unsupported_type(field: FieldConfig, header_name: str, values: pa.Array) -> str | None:
    """Return why the column of `field` cannot be a field, as in "has type struct<...>", or None if it can.

    Args:
        field: The field. Its `type` or `separator` overrides what the text of `values` looks like.
        header_name: The column's name in the file.
        values: The column's first values.
    """
    if pa.types.is_nested(values.type):
        entry_type = getattr(values.type, "value_type", pa.null())
        is_record = pa.types.is_struct(values.type) or pa.types.is_map(values.type)
        if is_record or pa.types.is_nested(entry_type) or pa.types.is_floating(entry_type):
            return f"has type {values.type}"
    elif not (field.type or field.separator):
        suffix = _get_type_suffix(header_name)
        if suffix == "float_seq" or (not suffix and _has_vectors(values)):
            return "holds vectors of numbers"
    return None


def infer_column_kind(field: FieldConfig, header_name: str, values: pa.Array) -> tuple[ColumnKind, str | None]:
    """Return the kind to read the column of `field` as, and the separator of its lists, if it is known.

    The type in `field` takes precedence over a type suffix in `header_name`, and that over the first `values`.
    """
    suffix = _get_type_suffix(header_name)
    field_type = field.type or ("list" if field.separator else _TYPE_BY_SUFFIX.get(suffix))
    if field_type == "list" or (field_type is None and _has_lists(values)):
        return "list", field.separator or (" " if suffix.endswith("_seq") else _infer_list_separator(values))
    if field_type != "number" and is_id_name(field.column):
        return "id", None
    return field_type or "value", None


def _get_type_suffix(name: str) -> str:
    return match[1].lower() if (match := TYPE_SUFFIX_PATTERN.search(name)) else ""


def get_strings(values: pa.Array) -> list[str]:
    """Return the strings among `values`, stripped of surrounding whitespace. Empty strings are kept."""
    return [value.strip() for value in values.to_pylist() if isinstance(value, str)]


def _has_lists(values: pa.Array) -> bool:
    """Return whether `values` has a list type, or over 10% of its strings look like a|b, ['a', 'b'] or [1, 2]."""
    if pa.types.is_nested(values.type):
        return True
    strings = get_strings(values)
    return 10 * sum(bool(_LIST_STRING_PATTERN.search(string)) for string in strings) > len(strings)


def _infer_list_separator(values: pa.Array) -> str | None:
    """Return a space for lists such as [1 2 3], "|" for a|b, and otherwise None, which stands for any of ",;|"."""
    strings = get_strings(values)
    if any(re.fullmatch(r"\[\s*-?\d+(\s+-?\d+)+\s*\]", string) for string in strings):
        return " "
    return "|" if any("|" in string and not string.startswith("[") for string in strings) else None


def _has_vectors(values: pa.Array) -> bool:
    """Return whether over 10% of the non-empty strings in `values` look like [0.1, 0.2] or 0.1 0.2."""
    strings = [string for string in get_strings(values) if string]
    # Without brackets, one decimal point could belong to a single number such as 1,234.5.
    vector_count = sum(
        string.count(".") >= (1 if string[0] in "[({" else 2) and bool(_NUMBER_SEQUENCE_PATTERN.fullmatch(string))
        for string in strings
    )
    return 10 * vector_count > len(strings)
