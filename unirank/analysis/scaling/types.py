"""The results of fitting scaling laws to a sweep."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from unirank.analysis.estimate import Estimate, to_json_value
from unirank.analysis.scaling.laws import ScalingLaw


@dataclass(frozen=True)
class ScalingFit:
    """A scaling law and the series that it was fitted to. A fit to a CSV table sets only `law` and `loss`."""

    law: ScalingLaw
    loss: str  # the name of the fitted quantity
    model: str | None = None
    axis: str | None = None
    metric: str | None = None
    task: str | None = None  # None for the mean over the objective's tasks

    def to_dict(self) -> dict[str, Any]:
        """Return the series and the scaling law as JSON values."""
        return {"model": self.model, "axis": self.axis, "loss": self.loss, "task": self.task, **self.law.to_dict()}


@dataclass(frozen=True)
class MarginalReturn:
    """The reduction in loss from one step along an axis, starting at the base size. The fields are JSON keys."""

    model: str
    axis: str
    loss: str
    start: int
    end: int
    cost_ratio: float  # the training FLOPs at `end` divided by those at `start`
    gain: Estimate
    basis: Literal["law", "measured"]  # "measured" if the axis has no reliable scaling law
    clear: bool  # whether `gain` is significant

    @property
    def per_doubling(self) -> Estimate | None:
        """The gain per doubling of the FLOPs; None if the step adds no FLOPs."""
        doublings = math.log2(self.cost_ratio)
        return Estimate(*(value / doublings for value in dataclasses.astuple(self.gain))) if doublings > 0 else None

    @property
    def efficiency(self) -> Estimate:
        """`per_doubling` as a ranking key: a step that adds no FLOPs is infinite if significant, and 0 otherwise."""
        return self.per_doubling or (Estimate(*[math.inf] * 3) if self.clear else Estimate(0, 0, 0))

    def is_more_efficient_than(self, other: MarginalReturn) -> bool:
        """Return whether the interval of `efficiency` lies entirely above that of `other`."""
        return self.efficiency.low > other.efficiency.high

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and `gain_per_doubling` as JSON values."""
        per_doubling = self.per_doubling and dataclasses.asdict(self.per_doubling)
        return to_json_value(dataclasses.asdict(self) | {"gain_per_doubling": per_doubling})
