"""The values of `time_format`, and the parsers of those that fix a format: strptime patterns and Excel day numbers."""

import datetime
import re

import pyarrow as pa
import pyarrow.compute as pc

from unirank.datasets.readers.placeholders import mask_placeholder_text
from unirank.datasets.readers.text import InvalidValueError, drop_where, reject_where

EXCEL_FORMAT = "excel"
_NAMED_FORMATS = ("s", "ms", "us", "ns", "day_first", "month_first", EXCEL_FORMAT)
_EXCEL_UNIX_EPOCH_DAY, _EXCEL_END_DAY = 25569, 2958466  # 1970-01-01 and 10000-01-01
_DIRECTIVE_ALIASES = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M", "%D": "%m/%d/%y", "%e": "%d", "%h": "%b"}
_DIRECTIVE_WIDTHS = {"%Y": 4, "%y": 2, "%m": 2, "%d": 2, "%j": 3, "%H": 2, "%M": 2, "%S": 2}
_DIRECTIVE_PATTERN = re.compile("%[-#:]?(.)")


def validate_time_format(time_format: str) -> str:
    """Return `time_format` if it is a time unit, a date order, "excel", or a strptime pattern with a year.

    Raises:
        ValueError: It is none of these.
    """
    if time_format in _NAMED_FORMATS:
        return time_format
    if not is_strptime_pattern(time_format):
        raise ValueError(f"'{time_format}' is not {', '.join(_NAMED_FORMATS)} or a strptime pattern such as %y%m%d%H")
    pattern = _expand_aliases(time_format)
    if not {"Y", "y", "G", "c", "x"} & set(_DIRECTIVE_PATTERN.findall(pattern)):
        raise ValueError(f"the pattern '{time_format}' has no year (%Y or %y)")
    try:
        datetime.datetime.strptime(datetime.datetime(2001, 2, 3, tzinfo=datetime.UTC).strftime(pattern), pattern)
    except ValueError, re.PatternError:
        raise ValueError(f"the pattern '{time_format}' has an unknown or repeated directive") from None
    return time_format


def is_strptime_pattern(time_format: str | None) -> bool:
    """Return whether `time_format` is a strptime pattern, as opposed to a named format or None."""
    return "%" in (time_format or "")


def parse_with_pattern(text: pa.Array, time_format: str) -> pa.Array:
    """Return `text` as timestamps, which are naive unless the strptime pattern `time_format` has %z or %Z.

    Raises:
        InvalidValueError: The pattern is invalid, or a string neither matches it nor is a placeholder.
    """
    import pandas as pd  # Arrow's strptime lacks %f, and accepts February 30

    try:
        pattern = _expand_aliases(validate_time_format(time_format))
    except ValueError as error:
        raise InvalidValueError(f"cannot be parsed with `time_format`: {error}.") from None
    encoded = pc.dictionary_encode(text)
    strings = mask_placeholder_text(encoded.dictionary)
    strings = drop_where(strings, pc.match_substring_regex(strings, r"^(0+|-1|00010101\d*|9999(1231|9999)\d*)$"))
    expected = f"times in the `time_format` {time_format}"
    reject_where(strings, pc.is_in(strings, pa.array(["now", "today"])), expected)  # pandas accepts these
    tokens = re.findall("%.|.", pattern)
    if all(token in _DIRECTIVE_WIDTHS for token in tokens):  # an integer column has lost its leading zeros
        strings = pc.utf8_lpad(strings, sum(_DIRECTIVE_WIDTHS[token] for token in tokens), "0")
    parsed = pd.to_datetime(strings.to_numpy(zero_copy_only=False), format=pattern, errors="coerce", utc=True)
    times = pa.array(parsed).cast(pa.timestamp("us", "UTC"), safe=False)
    reject_where(encoded.dictionary, pc.and_(pc.is_valid(strings), pc.is_null(times)), expected)
    has_zone = "%z" in tokens or "%Z" in tokens
    return (times if has_zone else times.cast(pa.timestamp("us"))).take(encoded.indices)


def parse_excel_days(numbers: pa.Array) -> pa.Array:
    """Return `numbers`, days since 1899-12-30 with fractions, as naive timestamps.

    Times are rounded to milliseconds, or to seconds if no number has the 8 decimals that milliseconds need.

    Raises:
        InvalidValueError: A number is too large for a day number.
    """
    days = numbers.cast(pa.float64(), safe=False)
    reject_where(numbers, pc.greater(days, _EXCEL_END_DAY), "Excel day numbers", "Correct or remove `time_format`.")
    days = drop_where(days, pc.or_(pc.less(days, 1), pc.greater_equal(days, _EXCEL_END_DAY - 1)))
    scaled_days = pc.multiply(days, 1e7)
    has_milliseconds = pc.any(pc.greater(pc.abs(pc.subtract(scaled_days, pc.round(scaled_days))), 1e-3)).as_py()
    unit, units_per_day = ("ms", 86400e3) if has_milliseconds else ("s", 86400.0)
    counts = pc.round(pc.multiply(pc.subtract(days, _EXCEL_UNIX_EPOCH_DAY), units_per_day))
    return counts.cast(pa.int64()).cast(pa.timestamp(unit))


def _expand_aliases(pattern: str) -> str:
    """Replace the directives that only some C libraries have, such as %F and %-d, with portable ones."""
    return _DIRECTIVE_PATTERN.sub(lambda match: _DIRECTIVE_ALIASES.get(f"%{match[1]}", f"%{match[1]}"), pattern)
