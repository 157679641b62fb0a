"""A point estimate with its interval, and the conversion of results to JSON types."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

FloatArray = npt.NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    """A value and the bounds of its interval. The bounds are NaN if the variance is unknown, as with one seed."""

    value: float
    low: float = math.nan
    high: float = math.nan

    def to_text(self, format_spec: str = ".4f") -> str:
        """Return "VALUE (LOW to HIGH)" with each number in `format_spec`, or only the value if the bounds are NaN."""
        bounds = "" if math.isnan(self.low) else f" ({self.low:{format_spec}} to {self.high:{format_spec}})"
        return f"{self.value:{format_spec}}{bounds}"


def to_json_value(value: Any) -> Any:
    """Convert `value` recursively to JSON types: NumPy scalars to Python numbers, tuples to lists, NaN to None."""
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if pd.isna(value):
        return None
    return value.item() if isinstance(value, np.generic) else value
