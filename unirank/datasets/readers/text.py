"""String normalization and validation, shared by the column and timestamp converters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import pyarrow as pa
import pyarrow.compute as pc

from unirank.datasets.readers.table_spec import Column
from unirank.errors import UniRankError

NULL_STRINGS = ("", "nan", "na", "n/a", "#n/a", "<na>", "nat", "null", "none", "\\n")
WHITESPACE = " \t\r\n\u00a0"


class InvalidValueError(Exception):
    """A value cannot be converted to its column's kind. The message completes the sentence "column 'x' ..."."""


def normalize_text(values: pa.Array, null_strings: Sequence[str] = NULL_STRINGS) -> pa.Array:
    """Return `values` as trimmed strings, with null for those that equal one of `null_strings` in lower case.

    An integral float is formatted as an integer if it is in the range where its type represents integers exactly.
    """
    text = pc.utf8_trim(_format_values(values), f'{WHITESPACE}"')
    return drop_where(text, pc.is_in(pc.ascii_lower(text), pa.array(null_strings)))


def trim_text(values: pa.Array) -> pa.Array:
    r"""Return `values` as strings without surrounding whitespace, with null only for an empty string and `\N`.

    Quotes are kept, unless they follow whitespace: a CSV parser does not unquote the second cell of `a, "b"`.
    """
    text = _format_values(values)
    trimmed = pc.utf8_trim(text, WHITESPACE)
    if pc.any(pc.starts_with(trimmed, '"')).as_py():
        trimmed = pc.utf8_trim(pc.replace_substring_regex(text, r'^\s+"([^"]*)"\s*$', r"\1"), WHITESPACE)
    return drop_where(trimmed, pc.is_in(trimmed, pa.array(["", "\\N"])))


def mask_null_values(values: pa.Array, null_values: Sequence[str]) -> pa.Array:
    """Return `values` with null for those that equal one of `null_values`, in the same letter case.

    Numbers match in any stored type, so "-1" matches -1, -1.0 and "-1.0". Lists and booleans are unchanged.
    """
    data_type = values.type
    if not null_values or pa.types.is_nested(data_type) or data_type in (pa.null(), pa.bool_()):
        return values
    tokens = strip_zero_fraction(trim_text(pa.array(null_values, pa.string()))).drop_null()
    if not pa.types.is_temporal(data_type):
        return drop_where(values, pc.is_in(strip_zero_fraction(trim_text(values)), tokens))
    for token in tokens:
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # the token is not a value of this type
            values = drop_where(values, pc.equal(values, token.cast(data_type)))
    return values


def strip_zero_fraction(text: pa.Array) -> pa.Array:
    """Return `text` with numbers such as 7.0 written as integers."""
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1")


def get_exact_integer_limit(float_type: pa.DataType) -> float:
    """Return the magnitude from which `float_type`, float32 or float64, cannot represent every integer."""
    return 2.0**53 if pa.types.is_float64(float_type) else 2.0**24


def _format_values(values: pa.Array) -> pa.Array:
    text = values.cast(pa.string())
    if not pa.types.is_floating(values.type):
        return text
    is_exact = pc.less(pc.abs(values), get_exact_integer_limit(values.type))
    integers = keep_where(values, pc.and_(pc.equal(pc.floor(values), values), is_exact)).cast(pa.int64())
    return keep_where(pc.coalesce(integers.cast(pa.string()), text), pc.is_finite(values))


def drop_where(values: pa.Array, mask: pa.Array) -> pa.Array:
    """Return null where `mask` is true, and `values` elsewhere."""
    return keep_where(values, pc.invert(mask)) if pc.any(mask).as_py() else values


def keep_where(values: pa.Array, mask: pa.Array) -> pa.Array:
    """Return `values` where `mask` is true, and null elsewhere."""
    return pc.if_else(mask, values, pa.scalar(None, values.type))


def reject_where(values: pa.Array, is_invalid: pa.Array, expected: str, hint: str = "") -> None:
    """Raise `InvalidValueError` for the first of `values` where `is_invalid` is true.

    The message names the value, describes the `expected` values, and has `hint` as its second line.
    """
    if len(invalid_values := values.filter(is_invalid)):
        example = str(invalid_values[0])[:40]
        raise InvalidValueError(f"must contain {expected}, but a row has '{example}'.\n{hint}".rstrip())


@contextmanager
def wrap_conversion_errors(origin: object, column: Column) -> Iterator[None]:
    """Re-raise conversion errors as a `UniRankError` that names `origin`, a file or table, and `column`."""
    try:
        yield
    except InvalidValueError as error:
        raise UniRankError(f"{origin}: column '{column.display_name}' {error}") from None
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        reason = str(error).splitlines()[0][:200]
        raise UniRankError(
            f"{origin}: column '{column.display_name}' cannot be converted to {column.kind} ({reason})."
        ) from None
