"""The metrics that a study can optimize, and the rule that picks the best trial. It imports no torch."""

from collections.abc import Mapping

OBJECTIVE_SIGNS = {"auc": 1, "user_auc": 1, "logloss": -1, "normalised_entropy": -1}
"""For each metric that can be an objective, the factor that makes higher better."""


def select_best_trial_number(values: Mapping[int, float | None], metric: str) -> int | None:
    """Return the trial number with the best value of `metric` in `values`, or None if `values` is empty.

    The lowest number wins a tie, and a value of None ranks last.
    """
    sign = OBJECTIVE_SIGNS[metric]
    scores = {number: float("-inf") if value is None else sign * value for number, value in values.items()}
    return max(sorted(scores), key=scores.__getitem__, default=None)
