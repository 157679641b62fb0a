"""What `unirank.fit`, `unirank.compare` and `unirank.plan` return: statistics together with their conclusion."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import pandas as pd

from unirank.analysis import significance
from unirank.analysis.comparison import ComparisonRow
from unirank.analysis.estimate import to_json_value
from unirank.analysis.metadata import StudyMetadata
from unirank.analysis.scaling import laws
from unirank.analysis.scaling.budget import Budget
from unirank.analysis.scaling.planner import PlanCandidate
from unirank.analysis.scaling.types import MarginalReturn, ScalingFit
from unirank.reporting.formatting import format_score_name


@dataclass(frozen=True)
class FitResult:
    """The result of `unirank.fit`."""

    conclusion: str
    fits: tuple[ScalingFit, ...]
    returns: tuple[MarginalReturn, ...] = ()  # the most efficient first, within each model and loss
    facts: StudyMetadata | None = None  # None for a CSV table

    def frame(self) -> pd.DataFrame:
        """Return a row per fit."""
        return pd.json_normalize([fit.to_dict() for fit in self.fits])

    def to_dict(self) -> dict[str, Any]:
        """Return the `--json` output. The keys of the first fit are repeated at the top level."""
        study = {"study": self.facts.study, "simulated": self.facts.simulated} if self.facts else {}
        return {
            **study,
            **self.fits[0].to_dict(),
            "conclusion": self.conclusion,
            "fits": [fit.to_dict() for fit in self.fits],
            "returns": [step.to_dict() for step in self.returns],
        }


@dataclass(frozen=True)
class ComparisonResult:
    """The result of `unirank.compare`."""

    conclusion: str
    facts: StudyMetadata
    rows: tuple[ComparisonRow, ...]  # "mean" is None for a model or variant without a finished run
    pairs: tuple[ComparisonRow, ...]  # leaderboards only: the test of every pair of models

    def frame(self) -> pd.DataFrame:
        """Return a row per model or variant."""
        return pd.json_normalize(list(self.rows))

    def to_dict(self) -> dict[str, Any]:
        """Return the comparison as JSON values."""
        return {
            **{key: getattr(self.facts, key) for key in ("study", "dataset", "protocol", "fingerprint", "simulated")},
            "score": format_score_name(self.facts, "test"),
            "level": significance.CONFIDENCE_LEVEL,
            "conclusion": self.conclusion,
            "rows": list(self.rows),
            "pairs": list(self.pairs),
        }


@dataclass(frozen=True)
class BudgetPlan:
    """The result of `unirank.plan`."""

    conclusion: str
    facts: StudyMetadata
    budget: Budget
    loss: str  # the name of the predicted quantity
    best: PlanCandidate
    by_axis: tuple[PlanCandidate, ...]  # the best candidate of each model and axis
    command: str  # trains `best`
    notes: tuple[str, ...]

    def frame(self) -> pd.DataFrame:
        """Return a row per candidate in `by_axis`."""
        return pd.json_normalize([candidate.to_dict() for candidate in self.by_axis])

    def to_dict(self) -> dict[str, Any]:
        """Return the `--json` output, with the keys of `best` at the top level."""
        return to_json_value(
            {
                "study": self.facts.study,
                "simulated": self.facts.simulated,
                "budget": dataclasses.asdict(self.budget),
                **self.best.to_dict(),
                "loss_name": self.loss,
                "level": laws.CONFIDENCE_LEVEL,
                "command": self.command,
                "conclusion": self.conclusion,
                "notes": self.notes,
                "by_axis": [candidate.to_dict() for candidate in self.by_axis],
            }
        )
