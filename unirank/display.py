"""The progress callback of long operations, and the text forms of sizes, counts and durations."""

import re

from unirank.errors import UniRankError

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


class ProgressCallback:
    """Receives messages and progress updates. This base class ignores them; the command line prints them."""

    def on_message(self, text: str) -> None:
        """Handle `text`, a message for the user."""

    def on_progress(self, stage: str, done: int, total: int, *, in_bytes: bool = False) -> None:
        """Handle an update: `done` of the `total` units of `stage` are complete. The units are bytes if `in_bytes`."""


def format_size(byte_count: float) -> str:
    """Return `byte_count` in kB, MB or GB."""
    if byte_count < 1e6:
        return f"{byte_count / 1e3:.0f} kB"
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.0f} MB"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, which gets a plural "s" unless `count` is 1."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_duration(seconds: float) -> str:
    """Return `seconds` in s, min or h."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def parse_duration(text: str, parameter_name: str) -> float:
    """Return the seconds in `text`, such as 90s, 30min, 2h or 1h30m. A bare number is in seconds.

    Raises:
        UniRankError: `text` is not a duration. The message names `parameter_name`.
    """
    unit_pattern = "(s)(?:ec(?:ond)?s?)?|(m)(?:in(?:ute)?s?)?|(h)(?:(?:ou)?rs?)?|(d)(?:ays?)?|(w)(?:eeks?)?"
    term_pattern = rf"(\d+(?:\.\d+)?)\s*(?:{unit_pattern})\s*"
    normalized = re.sub(r"^([\d.]+)$", r"\1s", text.strip().lower())
    if not re.fullmatch(f"(?:{term_pattern})+", normalized):
        raise UniRankError(f"{parameter_name} takes a duration such as 90s, 30m or 2h, not '{text}'.")
    terms = re.findall(term_pattern, normalized)
    return sum(float(number) * _SECONDS_PER_UNIT["".join(units)] for number, *units in terms)
