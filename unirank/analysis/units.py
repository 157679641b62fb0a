"""Numbers with SI prefixes, such as 12.5M."""

import math

SI_PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z")


def format_si_number(value: float, separator: str = "") -> str:
    """Return `value` with three significant digits, followed by `separator` and its SI prefix."""
    rounded = float(f"{value:.3g}")
    power = min(max(int(math.log10(abs(rounded) or 1) // 3), 0), len(SI_PREFIXES) - 1)
    return f"{rounded / 1000**power:.3g}{separator}{SI_PREFIXES[power]}"
