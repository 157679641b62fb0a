"""Parsing of timestamps in common formats into microseconds since the Unix epoch. Ambiguous values are rejected."""

import datetime
import re

import dateutil.parser
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unirank.datasets.readers import placeholders, time_formats
from unirank.datasets.readers.dates import find_date_readings
from unirank.datasets.readers.table_spec import ParseOptions
from unirank.datasets.readers.text import drop_where, keep_where, normalize_text, reject_where

SECOND = 10**6  # in microseconds
HOUR = 3600 * SECOND
DAY = 24 * HOUR
MICROSECONDS_PER_UNIT = {"s": SECOND, "ms": 1000, "us": 1, "ns": 0.001}
DATE_ORDERS = ("day_first", "month_first")
DATETIME_PATTERN = (
    r"(?i)^(?P<date>.*?)(?:(?:T|[\s,]+|\sat\s)(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?"
    r"\s*(?P<am_pm>[ap]m)?\s*(?P<utc>z|utc|gmt)?(?:(?P<sign>[+-])(?P<zone_hours>\d\d?):?(?P<zone_minutes>\d\d)?)?)?$"
)
YEAR_LAST_DATE_PATTERN = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d\d|\d{4})")

_EPOCH = datetime.datetime(1970, 1, 1)
_NAIVE_TIMESTAMP = pa.timestamp("us")
_MIN_SECONDS, _MAX_SECONDS = 10**8, 10**10  # 1973 to 2286: in this range, a Unix time's magnitude implies its unit
_COMPACT_FORMAT_BY_DIGITS = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_SHORT_YEAR_PATTERN = r"^\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])([0-5]\d){1,2}$"  # yymmddHHMM[SS]
_PATTERN_HINT = 'Set `time_format` to their strptime pattern, such as "%y-%m-%d %H:%M".'
_NUMERIC_HINT = (
    'Set `time_format`: to a strptime pattern such as "%y%m%d%H", to excel for day numbers,'
    " or to s, ms, us or ns if it counts from another origin."
)


class DateOrderRequiredError(Exception):
    """A column has dates such as 02/04/2022, so its date order must be inferred from all its values before parsing."""


def parse_timestamps(values: pa.Array, options: ParseOptions) -> pa.Array:
    """Return `values` (timestamps, dates, numbers or strings) as int64 microseconds since the Unix epoch.

    `options` supplies the time format, and the zone of values that have none. From `value_rules_version` 2, a
    placeholder date such as 1970-01-01 or 9999-12-31 is null.

    Raises:
        InvalidValueError: A value is not a timestamp, was rounded, or has no inferable unit.
        DateOrderRequiredError: The dates need a date order in `options.time_format`.
    """
    if pa.types.is_timestamp(values.type) and values.type.tz:
        return _mask_placeholders(values.cast(pa.timestamp("us", "UTC"), safe=False).cast(pa.int64()), options)
    if pa.types.is_date32(values.type) and options.value_rules_version >= 2:  # an infinite date overflows in the cast
        values = drop_where(values, pc.greater(pc.abs(values.cast(pa.int32()).cast(pa.int64())), 10**7))
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        local_times = _mask_placeholders(values.cast(_NAIVE_TIMESTAMP, safe=False).cast(pa.int64()), options)
        return convert_from_local(local_times, options.time_zone)
    if options.time_format and time_formats.is_strptime_pattern(options.time_format):
        return parse_timestamps(time_formats.parse_with_pattern(normalize_text(values), options.time_format), options)
    if pa.types.is_integer(values.type) or pa.types.is_float64(values.type):
        return _parse_numeric_times(keep_where(values, pc.is_finite(values)), options)
    text = normalize_text(values)
    for data_type in (pa.int64(), _NAIVE_TIMESTAMP, pa.timestamp("us", "UTC")):  # Arrow's fast paths
        try:
            text.drop_null()[:10].cast(data_type)  # probe first, because a failing cast scans the whole array
            parsed = text.cast(data_type)
        except pa.ArrowInvalid:
            continue
        return parse_timestamps(parsed, options)
    if options.value_rules_version >= 2:
        text = placeholders.mask_placeholder_text(text)
    is_rounded = pc.match_substring_regex(text, r"^\d([.,]\d+)?[eE]\+?\d+$")
    reject_where(text, is_rounded, "full-precision timestamps", "A spreadsheet has rounded it: export the data again.")
    sign_pattern = "-?" if options.value_rules_version >= 2 else ""
    is_numeric = pc.match_substring_regex(text, rf"^{sign_pattern}\d+([.,]\d*)?$")
    numbers = pc.replace_substring(keep_where(text, is_numeric), ",", ".").cast(pa.float64())
    return pc.coalesce(
        _parse_numeric_times(numbers, options),
        _parse_datetime_strings(keep_where(text, pc.invert(is_numeric)), options),
    )


def convert_from_local(local_times: pa.Array, time_zone: str) -> pa.Array:
    """Return naive `local_times` in `time_zone` as microseconds since the Unix epoch.

    At a daylight-saving change, a repeated time takes its first occurrence, and a skipped time moves to the gap's end.
    """
    zoned = pc.assume_timezone(
        local_times.cast(_NAIVE_TIMESTAMP), time_zone, ambiguous="earliest", nonexistent="latest"
    )
    return zoned.cast(pa.int64())


def convert_to_local(times: pa.Array, time_zone: str) -> pa.Array:
    """Return `times`, in microseconds since the Unix epoch, as naive timestamps in `time_zone`."""
    if time_zone == "UTC":
        return times.cast(_NAIVE_TIMESTAMP)
    return pc.local_timestamp(times.cast(pa.timestamp("us", time_zone)))


def _mask_placeholders(times: pa.Array, options: ParseOptions) -> pa.Array:
    return placeholders.mask_placeholder_times(times) if options.value_rules_version >= 2 else times


def _parse_numeric_times(numbers: pa.Array, options: ParseOptions) -> pa.Array:
    """Parse Excel day numbers, Unix times or compact dates. Placeholders are masked before a unit is inferred."""
    if options.time_format == time_formats.EXCEL_FORMAT:
        return parse_timestamps(time_formats.parse_excel_days(numbers), options)
    if options.value_rules_version < 2:
        return _parse_unix_or_compact_times(numbers, options)
    if options.time_format in MICROSECONDS_PER_UNIT:
        units_per_second = SECOND / MICROSECONDS_PER_UNIT[options.time_format]
        return _parse_unix_or_compact_times(placeholders.mask_extreme_numbers(numbers, units_per_second), options)
    numbers = placeholders.mask_placeholder_numbers(keep_where(numbers, pc.greater(numbers, 0)))
    return placeholders.mask_placeholder_times(_parse_unix_or_compact_times(numbers, options))


def _reject_short_year_dates(numbers: pa.Array) -> None:
    """Reject numbers such as 2405151830, which are in the range of Unix times, if all are valid as yymmddHHMM[SS]."""
    for subset in (numbers[:64], numbers):  # probe first, because Unix times fail within a few values
        text = normalize_text(pc.unique(subset)).drop_null()
        if not pc.all(is_date := pc.match_substring_regex(text, _SHORT_YEAR_PATTERN), min_count=0).as_py():
            return
    # About 1 Unix time in 200 matches by chance, and so do its neighbors within a minute.
    if len(pc.unique(pc.utf8_slice_codeunits(text, 0, 8))) >= 3:
        reject_where(text, is_date, "unambiguous times", _NUMERIC_HINT.replace("%H", "%H%M"))


def _parse_unix_or_compact_times(numbers: pa.Array, options: ParseOptions) -> pa.Array:
    """Parse Unix times in any unit, or compact dates such as 20220423."""
    if options.time_format not in MICROSECONDS_PER_UNIT:
        numbers = keep_where(numbers, pc.greater(numbers, 0))  # loggers write 0 or -1 for an unknown time
    minimum, maximum = (bound.as_py() for bound in pc.min_max(numbers).values())
    if minimum is None:
        return numbers.cast(pa.int64())
    if options.time_format in MICROSECONDS_PER_UNIT:
        return _scale_to_microseconds(numbers, MICROSECONDS_PER_UNIT[options.time_format])
    digit_count = len(str(int(minimum)))
    compact_format = _COMPACT_FORMAT_BY_DIGITS.get(digit_count)
    if compact_format and 19 <= minimum // 10 ** (digit_count - 2) <= maximum // 10 ** (digit_count - 2) <= 20:
        local_times = pc.strptime(normalize_text(numbers), compact_format, "us", error_is_null=True)
        if local_times.null_count == numbers.null_count:
            return convert_from_local(local_times, options.time_zone)
    if options.value_rules_version >= 2:
        _reject_short_year_dates(numbers)
    times = pa.nulls(len(numbers), pa.int64())
    for scale in MICROSECONDS_PER_UNIT.values():
        lower_bound, upper_bound = _MIN_SECONDS * SECOND / scale, _MAX_SECONDS * SECOND / scale
        if lower_bound <= minimum and maximum < upper_bound:
            return _scale_to_microseconds(numbers, scale)
        if minimum < upper_bound and maximum >= lower_bound:
            floats = numbers.cast(pa.float64(), safe=False)
            in_range = pc.and_(pc.greater_equal(floats, lower_bound), pc.less(floats, upper_bound))
            times = pc.coalesce(times, _scale_to_microseconds(keep_where(numbers, in_range), scale))
    is_unparsed = pc.and_(pc.is_valid(numbers), pc.is_null(times))
    hint = "If it counts from another origin, set `time_format` to s, ms, us or ns."
    hint = _NUMERIC_HINT if options.value_rules_version >= 2 else hint
    reject_where(normalize_text(numbers), is_unparsed, "dates or Unix timestamps", hint)
    return times


def _scale_to_microseconds(numbers: pa.Array, scale: float) -> pa.Array:
    if pa.types.is_floating(numbers.type):
        return pc.round(pc.multiply(numbers, float(scale))).cast(pa.int64())
    numbers = numbers.cast(pa.int64())
    return pc.multiply_checked(numbers, int(scale)) if scale >= 1 else pc.divide(numbers, round(1 / scale))


def _parse_datetime_strings(text: pa.Array, options: ParseOptions) -> pa.Array:
    groups = pc.extract_regex(text, DATETIME_PATTERN)

    def get_group(name: str) -> pa.Array:
        return pc.struct_field(groups, name).fill_null("")

    def parse_group(name: str) -> np.ndarray:
        return pc.utf8_lpad(pc.replace_substring(get_group(name), ",", "."), 1, "0").cast(pa.float64()).to_numpy()

    def has_value(name: str, *values: str) -> np.ndarray:
        return pc.is_in(pc.ascii_lower(get_group(name)), pa.array(values)).to_numpy(zero_copy_only=False)

    dates = pc.dictionary_encode(get_group("date"))
    days = pa.array([_parse_date(date, options) for date in dates.dictionary.to_pylist()], pa.int64())
    midnight = pc.multiply(days.take(dates.indices), DAY)
    hour = parse_group("hour")
    hour = np.where(has_value("am_pm", "am", "pm"), hour % 12 + 12 * has_value("am_pm", "pm"), hour)
    is_invalid = pc.and_(pc.is_valid(text), pc.or_(pc.is_null(midnight), pa.array(hour > 24)))
    reject_where(text, is_invalid, "dates or timestamps", _PATTERN_HINT if options.value_rules_version >= 2 else "")
    time_of_day = np.rint((hour * 3600 + parse_group("minute") * 60 + parse_group("second")) * SECOND).astype(np.int64)
    local_times = _mask_placeholders(pc.add(midnight, pa.array(time_of_day)), options)
    offset_sign = np.where(has_value("sign", "-"), -1, 1)
    offset_minutes = (parse_group("zone_hours") * 60 + parse_group("zone_minutes")) * offset_sign
    utc_times = pc.subtract(local_times, pa.array(offset_minutes.astype(np.int64) * 60 * SECOND))
    is_naive = pa.array(has_value("utc", "") & has_value("sign", ""))
    return pc.if_else(is_naive, convert_from_local(local_times, options.time_zone), utc_times)


def _parse_date(date: str, options: ParseOptions) -> int | None:
    """Return the days since the Unix epoch, or None if `date` is not a complete, valid date."""
    date_order = options.time_format
    if options.value_rules_version >= 2 and (readings := find_date_readings(date)) is not None:
        if readings and date_order not in DATE_ORDERS:
            raise DateOrderRequiredError
        reading = readings.get(date_order or "")
        return None if reading is None else (reading - _EPOCH.date()).days
    if match := YEAR_LAST_DATE_PATTERN.fullmatch(date):
        if date_order not in DATE_ORDERS and match[2] != ".":  # dotted dates default to day first
            raise DateOrderRequiredError
        month, day = (match[1], match[3]) if date_order == "month_first" else (match[3], match[1])
        year = match[4] if len(match[4]) == 4 else dateutil.parser.parserinfo().convertyear(int(match[4]))
        date = f"{year}-{month}-{day}"
    try:
        if match := re.fullmatch(r"(\d{4})\D(\d\d?)\D(\d\d?)\D?", date):
            return (datetime.datetime(int(match[1]), int(match[2]), int(match[3])) - _EPOCH).days
        # dateutil fills missing components from `default`, so an incomplete date differs between two defaults.
        parsed, reparsed = (
            dateutil.parser.parse(date, ignoretz=True, default=_EPOCH + datetime.timedelta(days)) for days in (0, 425)
        )
    except ValueError, OverflowError:
        return None
    return (parsed - _EPOCH).days if parsed == reparsed and parsed.time() == datetime.time() else None
