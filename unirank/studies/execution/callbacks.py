"""The callback through which a study reports its progress."""

from collections.abc import Mapping

from unirank.display import ProgressCallback
from unirank.studies.plan import StudyPlan
from unirank.studies.records import Trial


class StudyCallback(ProgressCallback):
    """Receives a study's events. This base class ignores them."""

    def on_study_planned(self, plan: StudyPlan, trials: Mapping[int, Trial]) -> None:
        """Called before the study runs `plan`, with the recorded and reused `trials` by number."""

    def on_trial_update(self, trial: Trial) -> None:
        """Called, possibly on another thread, when `trial` starts, progresses or ends."""
