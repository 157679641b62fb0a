"""Masking of placeholder dates, such as 0001-01-01 or 1970-01-01, which programs write for an unknown time."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unirank.datasets.readers.text import drop_where

_HOUR_SECONDS, _DAY_SECONDS = 3600, 86400
_MAX_ZONE_OFFSET = 14 * _HOUR_SECONDS


def _to_seconds(time: str) -> int:
    return int(np.datetime64(time, "s").astype(np.int64))


# Outside these bounds lie the minima and maxima of date types: 0001, 1601, 1753, 1899, 1900, 1904, 2262 and 9999.
_MIN_TIME, _MAX_TIME = _to_seconds("1905-01-01"), _to_seconds("2250-01-01")
_INT32_MAXIMA = (2**31 - 1, 2**32 - 1)
# Half-open ranges of Unix seconds.
_PLACEHOLDER_RANGES = (
    (-_DAY_SECONDS, _DAY_SECONDS),  # 1969-12-31 and 1970-01-01
    (_to_seconds("2099-12-31") - _MAX_ZONE_OFFSET, _to_seconds("2100-01-01") + _MAX_ZONE_OFFSET),
    *((maximum, maximum + 1) for maximum in _INT32_MAXIMA),
)
_EXTREME_RANGES = tuple(
    (_to_seconds(date) - _MAX_ZONE_OFFSET, _to_seconds(date) + _DAY_SECONDS + _MAX_ZONE_OFFSET)
    for date in ("0001-01-01", "1753-01-01", "1899-12-30", "1900-01-01", "9999-12-31")
)
_COMPACT_DATES = (
    1_01_01,
    1753_01_01,
    1899_12_30,
    1899_12_31,
    1900_01_01,
    1969_12_31,
    1970_01_01,
    9999_12_31,
    9999_99_99,
)
_YEAR_PATTERN = "(000[01]|1601|1753|1899|1900|9999)"
_PLACEHOLDER_TEXT_PATTERN = (
    rf"(?i)^({_YEAR_PATTERN}[-/.]\d\d?[-/.]\d\d?"
    rf"|([a-z]+,? )?((\d\d?|[a-z]+)[-/., ]+){{2}}{_YEAR_PATTERN}"
    r"|(12[-/. ]31|31[-/. ]12)[-/. ]1969|0?1[-/. ]0?1[-/. ]1970|1970-01-01|00?[-/.]00?[-/.]00"
    r")([\sT,].*)?$|^[+-]?infinity$"
)


def mask_placeholder_times(times: pa.Array) -> pa.Array:
    """Return `times`, int64 microseconds since 1970 in UTC or in local time, with null for placeholder dates."""
    return _mask_ranges(times, [(-np.inf, _MIN_TIME), *_PLACEHOLDER_RANGES, (_MAX_TIME, np.inf)], 10**6)


def mask_placeholder_text(text: pa.Array) -> pa.Array:
    """Return `text` with null for placeholders that are invalid dates, or that need not follow the column's format."""
    return drop_where(text, pc.match_substring_regex(text, _PLACEHOLDER_TEXT_PATTERN))


def mask_extreme_numbers(numbers: pa.Array, units_per_second: float) -> pa.Array:
    """Return `numbers` with null for the Unix times of dates such as 9999-12-31. Small relative times are kept."""
    return _mask_ranges(numbers, list(_EXTREME_RANGES), units_per_second)


def mask_placeholder_numbers(numbers: pa.Array) -> pa.Array:
    """Return the positive `numbers`, Unix times of unknown unit or compact dates, with null for placeholders."""
    ranges: list[tuple[float, float]] = [(2.0**63 - 2048, np.inf)]  # the int64 maximum
    for scale in (1, 10**3, 10**6, 10**9):
        ranges += [
            (_MAX_TIME * scale, 10**10 * scale),
            (_EXTREME_RANGES[-1][0] * scale, _EXTREME_RANGES[-1][1] * scale),
        ]
    ranges += [(maximum, maximum + 1) for maximum in _INT32_MAXIMA]
    ranges += [(date * scale, (date + 1) * scale) for date in _COMPACT_DATES[1:] for scale in (1, 10**4, 10**6)]
    numbers = _mask_ranges(numbers, ranges, 1)
    minimum, maximum = (bound.as_py() for bound in pc.min_max(numbers).values())
    if minimum is None or minimum >= 1971_00_00_00 * 10 or maximum < 1971_00_00:
        return numbers
    # These values are placeholders only next to absolute times. Otherwise they are relative times, or real Unix times.
    offsets = [1, *(offset * scale for offset in range(900, _MAX_ZONE_OFFSET + 1, 900) for scale in (1, 1000))]
    candidates = [*offsets, *(_COMPACT_DATES[0] * 100**exponent for exponent in range(4))]
    if minimum < 1971_00_00_00 <= maximum < 2100_00_00_00:  # dates such as 2024053118
        candidates += [date * 100 for date in _COMPACT_DATES]
    if not (candidates := [candidate for candidate in candidates if minimum <= candidate <= maximum]):
        return numbers
    return drop_where(numbers, pc.is_in(numbers.cast(pa.float64(), safe=False), pa.array(candidates, pa.float64())))


def _mask_ranges(numbers: pa.Array, ranges: list[tuple[float, float]], scale: float) -> pa.Array:
    """Return `numbers` with null in the half-open `ranges`, whose bounds are first multiplied by `scale`."""
    minimum, maximum = (bound.as_py() for bound in pc.min_max(numbers).values())
    for start, stop in ranges:
        if minimum is not None and minimum < stop * scale and maximum >= start * scale:
            floats = numbers.cast(pa.float64(), safe=False)
            in_range = pc.and_(pc.greater_equal(floats, float(start * scale)), pc.less(floats, float(stop * scale)))
            numbers = drop_where(numbers, in_range)
    return numbers
