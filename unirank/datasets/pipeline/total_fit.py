"""The statistical test of whether a column reproduces a per-key total, or merely correlates with it.

A total over a log is its expectation plus sampling noise. A column from another source, such as last month's sales, can
predict the expectation at best, so its residuals are at least as large as that noise. Only a column that was computed
from the same rows has much smaller residuals.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

FloatArray = npt.NDArray[np.float64]

_MIN_KEYS = 5
_MAX_RESIDUAL_RATIO = 0.2  # of the sampling variance, and of the variance between keys
_MAX_KEY_LOSS = 2.0  # limits the influence of outliers
_MAX_P_VALUE = 1e-6
_FIT_ITERATIONS = 3
_MAX_MISMATCH_RATIO = 0.05  # of the mismatches that sampling noise would cause


@dataclass(frozen=True)
class Total:
    """A count, sum or rate, with one entry per key.

    Attributes:
        name: Its name in messages.
        values: Its values. NaN marks a key for which it is undefined.
        variances: The estimated sampling variance of each value.
        row_counts: The number of rows behind each value. None if the value is that number itself.
        unsmoothed_values: For a smoothed rate, the rate without smoothing.
    """

    name: str
    values: FloatArray
    variances: FloatArray
    row_counts: FloatArray | None = None
    unsmoothed_values: FloatArray | None = None


def reproduces_total(column: FloatArray, total: Total) -> bool:
    """Return whether `column` is an affine function of `total` or its logarithm, up to rounding and small noise.

    `column` has one entry per key of `total`, and NaN for a missing value.
    """
    is_defined = np.isfinite(column) & np.isfinite(total.values)
    if np.count_nonzero(is_defined) < _MIN_KEYS:
        return False
    # Rounding and relative noise exceed the sampling noise of frequent keys, so infrequent keys are also tested alone.
    sizes = column if total.row_counts is None else total.row_counts
    raw_values = total.values if total.unsmoothed_values is None else total.unsmoothed_values
    for max_size in np.unique(np.quantile(sizes[is_defined], [0.2, 0.5, 0.8, 1])):
        mask = is_defined & (sizes <= max_size)
        # Keys with the modal value, typically 0, match by chance.
        non_modal_count = np.count_nonzero(mask) - np.unique(raw_values[mask], return_counts=True)[1].max()
        informative_count = int(min(non_modal_count, np.count_nonzero(total.variances[mask])))
        if _test_keys(column[mask], total.values[mask], total.variances[mask], informative_count):
            return True
    return False


def reproduces_maximum(codes: npt.NDArray[np.int64], positive_counts: FloatArray, row_counts: FloatArray) -> bool:
    """Return whether one value of a column marks the keys without a positive row, more exactly than sampling allows.

    An attribute can mark keys whose rate is 0, but some other keys then lack a positive by chance. For any mixture of
    binomials, the Cauchy-Schwarz inequality bounds their number from below, given the keys with 1 and 2 positives.

    Args:
        codes: The column, with one entry per key and one code per distinct value.
        positive_counts: Each key's number of positive rows.
        row_counts: Each key's number of rows. Keys with fewer than 2 are ignored.
    """
    mask = row_counts > 1
    codes, positive_counts, row_counts = codes[mask], positive_counts[mask], row_counts[mask]
    if not (is_negative := positive_counts == 0).any():
        return False
    is_marked = codes == np.bincount(codes[is_negative]).argmax()
    mismatch_count = np.count_nonzero(is_marked != is_negative)
    # Both counts are moved by two standard deviations, in the direction that lowers the bound.
    single_weight = float(np.sqrt(0.5 - 0.5 / row_counts[~is_marked & (positive_counts == 1)]).sum())
    single_weight = max(single_weight - math.sqrt(2 * single_weight), 0)
    double_count = (math.sqrt(np.count_nonzero(~is_marked & (positive_counts == 2))) + 1) ** 2
    expected_count = min(single_weight**2 / double_count, float(is_negative.sum()))
    if not expected_count or mismatch_count > _MAX_MISMATCH_RATIO * expected_count:
        return False
    ratio = max(mismatch_count / expected_count, 1e-9)
    log_p_value = expected_count * (ratio - 1 - ratio * math.log(ratio))  # Chernoff bound for Poisson
    return bool(log_p_value < math.log(_MAX_P_VALUE))


def _test_keys(column: FloatArray, values: FloatArray, variances: FloatArray, informative_count: int) -> bool:
    """Return whether a fit of `values` to `column` has residuals significantly below the sampling `variances`."""
    if informative_count < _MIN_KEYS or not (np.ptp(column) and np.ptp(values)):
        return False
    typical_variance = float(np.median(variances[variances > 0]))
    weights = 1 / (variances + typical_variance)

    def compute_loss(predictions: FloatArray | float) -> float:
        return float(np.minimum(weights * (values - predictions) ** 2, _MAX_KEY_LOSS).sum())

    constant_loss = min(
        compute_loss(float(np.average(values, weights=weights))), compute_loss(float(np.median(values)))
    )
    # An exact match of discrete values is no more significant than their resolution allows.
    min_ratio = min(max(np.diff(np.unique(values)).min() ** 2 / 12 / typical_variance, 1e-4), 0.1)
    for predictions, rounding_errors in _generate_fits(column, values, weights):
        loss = compute_loss(predictions)
        ratio = max(loss / float(weights @ variances), min_ratio)
        log_p_value = (informative_count - 2) / 2 * (math.log(ratio) + 1 - ratio)  # Chernoff bound for chi-squared
        is_close = ratio <= _MAX_RESIDUAL_RATIO and loss <= _MAX_RESIDUAL_RATIO * constant_loss
        if is_close and log_p_value < math.log(_MAX_P_VALUE):
            return True
        residuals = values - predictions
        explains_variance = np.mean(residuals**2) <= _MAX_RESIDUAL_RATIO * values.var()
        if explains_variance and _is_within_rounding(residuals, rounding_errors, variances):
            return True
    return False


def _generate_fits(
    column: FloatArray, values: FloatArray, weights: FloatArray
) -> Iterator[tuple[FloatArray, FloatArray]]:
    """Yield the predictions of `values`, and their maximum error from rounding `column`, for each supported scale."""
    column = (column - column.mean()) / np.ptp(column)
    half_step = np.diff(np.unique(column)).min() / 2
    line, slope = _fit_line(column, values, weights)
    yield line, np.full(len(values), abs(slope) * half_step)
    for offset in (0, 1):  # log(x) and log(1 + x)
        if values.min() + offset > 0:
            line, slope = _fit_line(column, np.log(values + offset), weights * (values + offset) ** 2)
            exponentials = np.exp(line.clip(max=150))
            yield exponentials - offset, exponentials * abs(slope) * half_step


def _fit_line(column: FloatArray, targets: FloatArray, weights: FloatArray) -> tuple[FloatArray, float]:
    """Return the fitted `targets` and the slope, by iteratively reweighted least squares with a Cauchy loss."""
    line, slope, robust_weights = targets, 0.0, weights
    for _ in range(_FIT_ITERATIONS):
        centered = column - np.average(column, weights=robust_weights)
        slope = float(robust_weights @ (centered * targets) / max(robust_weights @ centered**2, 1e-300))
        line = np.average(targets, weights=robust_weights) + slope * centered
        robust_weights = weights / (1 + weights * (targets - line) ** 2 / _MAX_KEY_LOSS)
    return line, slope


def _is_within_rounding(residuals: FloatArray, rounding_errors: FloatArray, variances: FloatArray) -> bool:
    """Return whether nearly all `residuals` are within `rounding_errors`, although resampling would move many out."""
    resampled = residuals + np.sqrt(variances) * np.random.default_rng(0).standard_normal(len(residuals))
    observed_count, resampled_count = (
        int(np.count_nonzero(np.abs(errors) > 1.1 * rounding_errors)) for errors in (residuals, resampled)
    )
    return bool(resampled_count >= max(30, 0.15 * len(residuals), 10 * observed_count))
