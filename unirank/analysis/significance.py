"""Significance tests between models, with the variance from both seeds and the sampling of users."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from unirank.analysis.estimate import Estimate, FloatArray

CONFIDENCE_LEVEL = 0.95
_MAX_PRIOR_DOF = 4  # degrees of freedom; with more, one high-variance model causes false positives


@dataclass(frozen=True)
class SeedScores:
    """The scores of one model or variant over its seeds."""

    values: FloatArray  # [seeds]
    leave_one_out: FloatArray | None = None  # [seeds, user groups]: the score without each group of users
    moderated: tuple[float, float] | None = None  # (variance of the mean, degrees of freedom); see `moderate_variances`

    @property
    def seed_variance(self) -> float:
        """The variance of the mean over seeds; NaN with one seed."""
        return float(self.values.var(ddof=1)) / len(self.values) if len(self.values) > 1 else math.nan

    def estimate_mean(self, level: float = CONFIDENCE_LEVEL) -> Estimate:
        """Return the mean with Student's interval at confidence `level`, over seeds and for fixed users."""
        return _build_t_interval(float(self.values.mean()), self.seed_variance, len(self.values) - 1, level)


@dataclass(frozen=True)
class Difference:
    """The difference between two mean scores, with its test."""

    estimate: Estimate
    p_value: float  # NaN if either side has one seed
    seed_standard_error: float
    user_standard_error: float


def estimate_difference(first: SeedScores, second: SeedScores, level: float = CONFIDENCE_LEVEL) -> Difference:
    """Return the mean of `first` minus that of `second`, with its p-value and its interval at confidence `level`.

    This is Welch's t-test. If both sides have leave-one-out scores, it adds the variance of a paired jackknife over
    the groups of users.
    """
    value = float(first.values.mean() - second.values.mean())
    components = [scores.moderated or (scores.seed_variance, len(scores.values) - 1) for scores in (first, second)]
    seed_variance, user_variance = sum(variance for variance, _ in components), 0.0
    if math.isnan(seed_variance):
        return Difference(Estimate(value), math.nan, math.nan, math.nan)
    if first.leave_one_out is not None and second.leave_one_out is not None:
        user_variance = float(_compute_jackknife_variance(first.leave_one_out.mean(0) - second.leave_one_out.mean(0)))
        # The seed-by-user interaction is part of both variances, so subtract it once.
        for rows in (first.leave_one_out, second.leave_one_out):
            user_variance -= float(_compute_jackknife_variance(rows - rows.mean(0)).mean()) / (len(rows) - 1)
        user_variance = max(user_variance, 0.0)
        components.append((user_variance, first.leave_one_out.shape[1] - 1))
    total_variance = seed_variance + user_variance
    if total_variance == 0:
        return Difference(Estimate(value, value, value), float(value == 0), 0.0, 0.0)
    dof = 1 / sum((variance / total_variance) ** 2 / component_dof for variance, component_dof in components)
    p_value = float(2 * special.stdtr(dof, -abs(value) / math.sqrt(total_variance)))
    interval = _build_t_interval(value, total_variance, dof, level)
    return Difference(interval, p_value, math.sqrt(seed_variance), math.sqrt(user_variance))


def moderate_variances(scores_by_name: Mapping[str, SeedScores]) -> dict[str, SeedScores]:
    """Return `scores_by_name` with each seed variance shrunk toward the pooled one (empirical Bayes; Smyth, 2004).

    A variance from three seeds has so few degrees of freedom that, after correcting for many pairs, the tests would
    have almost no power. The more the variances differ, the weaker the shrinkage. No variance is ever lowered, and
    with fewer than four positive variances nothing changes.
    """
    eligible = {name: scores for name, scores in scores_by_name.items() if scores.seed_variance > 0}
    if len(eligible) < 4:
        return dict(scores_by_name)
    variances = np.array([scores.values.var(ddof=1) for scores in eligible.values()])
    dofs = np.array([len(scores.values) - 1 for scores in eligible.values()])
    log_variances = np.log(variances) - special.digamma(dofs / 2) + np.log(dofs / 2)
    excess_variance = log_variances.var(ddof=1) - special.polygamma(1, dofs / 2).mean()  # beyond sampling error
    prior_dof = min(len(eligible) / 2 - 1, _MAX_PRIOR_DOF)
    if excess_variance > special.polygamma(1, prior_dof / 2):
        prior_dof = optimize.brentq(lambda dof: special.polygamma(1, dof / 2) - excess_variance, 1e-4, prior_dof)
    shrunk = (prior_dof * np.average(variances, weights=dofs) + dofs * variances) / (prior_dof + dofs)
    return dict(scores_by_name) | {
        name: dataclasses.replace(
            scores, moderated=(float(variance) / len(scores.values), len(scores.values) - 1 + prior_dof)
        )
        for (name, scores), variance in zip(eligible.items(), np.maximum(shrunk, variances), strict=True)
    }


def apply_holm_correction(p_values: Sequence[float]) -> FloatArray:
    """Return `p_values` adjusted by Holm's method, which controls the family-wise error rate. NaN stays NaN."""
    adjusted = np.array(p_values, dtype=float)
    order = np.argsort(adjusted)[: np.isfinite(adjusted).sum()]
    adjusted[order] = np.minimum(np.maximum.accumulate(adjusted[order] * np.arange(len(order), 0, -1)), 1)
    return adjusted


def _compute_jackknife_variance(leave_one_out: FloatArray) -> FloatArray:
    return (leave_one_out.shape[-1] - 1) * leave_one_out.var(-1)


def _build_t_interval(value: float, variance: float, dof: float, level: float) -> Estimate:
    margin = float(special.stdtrit(dof, (1 + level) / 2)) * math.sqrt(variance)
    return Estimate(value, value - margin, value + margin)
