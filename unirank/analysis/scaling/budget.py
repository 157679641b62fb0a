"""Parses and formats compute budgets."""

import contextlib
import math
import re
from dataclasses import dataclass
from typing import Literal

from unirank.analysis.units import SI_PREFIXES, format_si_number
from unirank.display import format_duration, parse_duration
from unirank.errors import UniRankError

_NUMBER_PATTERN = r"((?:\d{1,3}(?:,\d{3})+|\d[\d_]*)?\.?\d*(?:[eE][+-]?\d+)?)\s*"
_FLOPS_PATTERN = re.compile(_NUMBER_PATTERN + r"([kmgtpez]?)\s*(?:f|flops?)?", re.IGNORECASE)


@dataclass(frozen=True)
class Budget:
    """An amount of training compute, in FLOPs or in device seconds."""

    amount: float
    unit: Literal["training_flops", "device_seconds"]

    @classmethod
    def from_text(cls, text: str | float) -> Budget:
        """Parse `text` as FLOPs, such as 3e15 or 3PFLOPs, or as device time, such as 30m or "8 GPU-hours".

        Raises:
            UniRankError: If `text` is neither, or is not positive and finite.
        """
        amount, is_duration = _parse_flops_or_nan(text), False
        if math.isnan(amount) or str(text).rstrip().endswith("m"):  # "m" is minutes and "M" is a million
            with contextlib.suppress(UniRankError):
                amount = parse_duration(re.sub(r"(?i)(device|gpu|cpu)[ _-]?", "", str(text)), "--budget")
                is_duration = True
        if not 0 < amount < math.inf:
            raise UniRankError(f"--budget takes FLOPs (3e15, 3PFLOPs) or device time (30m, 8h), not '{text}'.")
        return cls(amount, "device_seconds" if is_duration else "training_flops")

    def __str__(self) -> str:
        if self.unit == "training_flops":
            return f"{format_si_number(self.amount, ' ')}FLOPs"
        return f"{format_duration(self.amount) if self.amount >= 10 else f'{self.amount:.2g} s'} of device time"


def parse_flops(text: str | float, option: str) -> float:
    """Parse `text`, such as 5e6 or 5M, as a positive FLOP count, or raise a `UniRankError` that names `option`."""
    if not 0 < (amount := _parse_flops_or_nan(text)) < math.inf:
        raise UniRankError(f"{option} takes FLOPs (5e6, 5M), not '{text}'.")
    return amount


def _parse_flops_or_nan(text: str | float) -> float:
    if not (match := _FLOPS_PATTERN.fullmatch(str(text).strip())):
        return math.nan
    power = [prefix.lower() for prefix in SI_PREFIXES].index(match[2].lower())
    try:
        return float(match[1].replace(",", "")) * 1000.0**power
    except ValueError:
        return math.nan
