"""The metadata that identifies a study's data and objective."""

from dataclasses import dataclass

import pandas as pd

from unirank.errors import UniRankError
from unirank.metrics.registry import OBJECTIVE_SIGNS

DATA_IDENTITY_COLUMNS = ("dataset", "protocol", "fingerprint")


@dataclass(frozen=True)
class StudyMetadata:
    """The study, data and objective that a result refers to."""

    study: str
    kind: str
    state: str
    dataset: str
    protocol: str
    fingerprint: str
    simulated: bool
    metric: str  # the objective's metric
    objective_tasks: tuple[str, ...]
    tasks: tuple[str, ...]
    preset: str | None = None

    @property
    def sign(self) -> int:
        """The factor, 1 or -1, that makes a higher objective value better."""
        return OBJECTIVE_SIGNS[self.metric]


def require_same_data(runs: pd.DataFrame) -> None:
    """Raise `UniRankError` if `runs` holds more than one dataset, protocol or fingerprint.

    A change of data or protocol shifts the metrics by more than a change of model does.
    """
    for column in DATA_IDENTITY_COLUMNS:
        if column in runs and len(values := runs[column].dropna().unique()) > 1:
            raise UniRankError(
                f"The runs differ in {column} ({', '.join(map(str, values[:4]))}), so they are not comparable."
                f"\nSelect the runs of one {column}."
            )
