"""The readings of a date whose year is not evidently first, such as 02.04.2022, 24/05/15 or 24-May-15."""

import datetime
import re

import dateutil.parser

YEAR_FIRST = "year_first"  # never inferred, and not a value of `time_format`: such dates need a strptime pattern
_PARSER_INFO = dateutil.parser.parserinfo()
_ORDERED_DATE_PATTERN = re.compile(r"(\d\d?) (\d\d?|[a-z]+) (\d\d?|\d{4})")
_UNSEPARATED_DATE_PATTERN = re.compile(r"(?!(?:19|20)\d\d[01]\d{3})(\d\d)(\d\d)(\d\d|\d{4})")  # except 20240531


def find_date_readings(date: str) -> dict[str, datetime.date] | None:
    """Return the valid readings of `date` by date order, or None if its meaning does not depend on a date order.

    The orders are "day_first", "month_first" and `YEAR_FIRST`. Separators and weekday names are ignored.
    """
    if match := _UNSEPARATED_DATE_PATTERN.fullmatch(date):
        date = " ".join(match.groups())
    tokens = [token for token in re.findall(r"\d+|[a-z]+", date.lower()) if _is_date_component(token)]
    if not (match := _ORDERED_DATE_PATTERN.fullmatch(" ".join(tokens))):
        return None
    first, middle, last = match.groups()
    if named_month := _PARSER_INFO.month(middle):
        if len(last) == 4 or len(first) == 1:
            return None
        month = str(named_month)
        components = {"day_first": (last, month, first), "month_first": (last, month, first)}
        components[YEAR_FIRST] = (first, month, last)
    elif middle.isdigit():
        components = {"day_first": (last, middle, first), "month_first": (last, first, middle)}
        components[YEAR_FIRST] = (first, middle, last)
    else:
        return None
    return {order: reading for order, parts in components.items() if (reading := _build_date(*parts))}


def _is_date_component(token: str) -> bool:
    return not _PARSER_INFO.jump(token) and _PARSER_INFO.weekday(token) is None


def _build_date(year: str, month: str, day: str) -> datetime.date | None:
    if len(year) == 1 or len(day) > 2:
        return None
    # The POSIX pivot, as in strptime, does not depend on the current year.
    century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000
    try:
        return datetime.date(century + int(year), int(month), int(day))
    except ValueError:
        return None
