"""Fits one scaling law: preconditions, model selection on held-out sizes, and bootstrap intervals."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from unirank.analysis.estimate import Estimate, FloatArray
from unirank.analysis.scaling.curves import FORMS, CurveBatch, Form, compute_clipped_log, fit_curve, refit_curves
from unirank.analysis.scaling.points import ScalingPoints
from unirank.display import format_count

CONFIDENCE_LEVEL = 0.9  # of every interval of a scaling law
TREND_ALPHA = 0.015  # the significance level of each of the two trend tests
_INCREASE_ALPHA = 0.05  # higher, because this test only selects between two rejection reasons
_MIN_SIZES = 5  # one fewer is enough if the sizes have replicates
_MIN_RUNS = 3  # for the bootstrap, if each run contributes several points
_BOOTSTRAP_SAMPLES = 400
_MIN_RUNS_FOR_CASE_BOOTSTRAP = 40
_DEFAULT_HUBER_DELTA = 1e-3


@dataclass(frozen=True)
class HoldoutResult:
    """The prediction of the largest sizes by a form that was fitted without them. Errors are in units of the loss."""

    form: Form
    min_scale: float  # points with at least this scale were held out
    predicted: FloatArray  # [held-out points]
    error: float  # the root mean square over the group means
    noise: float  # the expected `error` from seed noise alone
    gain: float  # the loss reduction from the largest fitted size to the held-out sizes
    tolerance: float  # errors that differ by less than this count as equal

    @property
    def max_noise_error(self) -> float:
        """The largest `error` that is consistent with seed noise."""
        return 2 * self.noise + self.tolerance


@dataclass(frozen=True)
class ScalingLaw:
    """The outcome of a fit: either a curve with bootstrap samples, or the `reason` why none is reliable."""

    points: ScalingPoints
    reason: str | None = None
    holdout: HoldoutResult | None = None
    curve: CurveBatch | None = None
    bootstrap_curves: tuple[CurveBatch, ...] = ()  # the selected form, then each form with a similar hold-out error
    residual_samples: FloatArray | None = None  # [bootstrap samples]: the log residual of a new run
    has_increasing_loss: bool = False  # whether the fit was rejected because the loss increases with a variable

    def __repr__(self) -> str:
        return f"<{self.formula or f'no reliable scaling law: {self.reason}'}>"  # omits hundreds of bootstrap curves

    @property
    def reliable(self) -> bool:
        """Whether a curve was accepted. Only then are there parameters and predictions."""
        return self.curve is not None

    @property
    def form(self) -> str | None:
        """One of "log-linear", "power" and "joint" (a power law in several variables); None if unreliable."""
        if self.curve is None:
            return None
        return "joint" if self.curve.form == "power" and len(self.points.variables) > 1 else self.curve.form

    @property
    def parameters(self) -> dict[str, Estimate]:
        """Each parameter (E, A, alpha, ...) with its bootstrap interval."""
        if self.curve is None:
            return {}
        samples = self.bootstrap_curves[0].compute_parameters()
        return {
            name: Estimate(float(value[0]), *map(float, _compute_interval(samples[name])))
            for name, value in self.curve.compute_parameters().items()
        }

    @property
    def formula(self) -> str | None:
        """The right-hand side of the fitted equation; None if unreliable."""
        if self.curve is None:
            return None
        constant, *coefficients = (float(value[0]) for value in self.curve.compute_parameters().values())
        variables = self.points.variables
        if self.curve.form == "power":
            factors = zip(coefficients[::2], variables, coefficients[1::2], strict=True)
            terms = [f" + {coefficient:.4g} × {name}^-{exponent:.3f}" for coefficient, name, exponent in factors]
        else:
            terms = [f" - {slope:.4g} × ln({name})" for slope, name in zip(coefficients, variables, strict=True)]
        return ", ".join(filter(None, [f"{constant:.4f}{''.join(terms)}", self.points.condition]))

    def predict(self, sizes: FloatArray, *, one_run: bool = True) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the predicted loss and its lower and upper bounds at each row of `sizes`. Requires `reliable`.

        The bounds are for one new run if `one_run` is true, and for the mean of many runs otherwise.
        """
        assert self.curve and self.holdout and self.residual_samples is not None, "predict requires reliable=True"
        points, holdout = self.points, self.holdout
        sizes = np.asarray(sizes, dtype=float).reshape(-1, len(points.variables))
        noise_factor: FloatArray | int = 1
        if one_run:
            log_residuals = self.residual_samples[:, None] * points.compute_relative_noise(sizes)
            noise_factor = np.exp(np.clip(log_residuals, -50, 50))
        bounds = np.array([_compute_interval(curves(sizes) * noise_factor) for curves in self.bootstrap_curves])
        # Hold-out error beyond the noise is bias of the form. It accumulates with the distance of the extrapolation.
        holdout_distance = np.log(points.scale.max() / points.scale[points.scale < holdout.min_scale].max())
        distance = np.log(sizes / points.sizes.max(0)).max(1).clip(0)
        # Capped at 1 and used as a divisor, because noisier fitted sizes also contribute to the hold-out error.
        relative_noise = min(points.compute_relative_noise(points.sizes)[points.scale.argmax()], 1)
        bias = max(holdout.error - holdout.max_noise_error / relative_noise, 0) * distance / holdout_distance
        return self.curve(sizes)[0], bounds[:, 0].min(0) - bias, bounds[:, 1].max(0) + bias

    def estimate_gain(self, start: float, end: float) -> Estimate:
        """Return the loss reduction from size `start` to size `end`. Requires `reliable` and a single variable."""
        assert self.curve, "estimate_gain requires reliable=True"
        sizes = np.array([[start], [end]], dtype=float)
        bounds = np.array([_compute_interval(-np.diff(curves(sizes))[:, 0]) for curves in self.bootstrap_curves])
        return Estimate(float(-np.diff(self.curve(sizes))[0, 0]), float(bounds.min()), float(bounds.max()))

    def to_dict(self) -> dict[str, Any]:
        """Return the form, parameters and diagnostics as JSON values."""
        holdout, points = self.holdout, self.points
        return {
            "reliable": self.reliable,
            "reason": self.reason,
            "form": self.form,
            "formula": self.formula,
            "variables": list(points.variables),
            "held_at": dict(points.fixed_values),
            "parameters": {name: dataclasses.asdict(estimate) for name, estimate in self.parameters.items()},
            "level": CONFIDENCE_LEVEL,
            "holdout_error": holdout and holdout.error,
            "holdout_noise": holdout and holdout.noise,
            "holdout_gain": holdout and holdout.gain,
            "seed_noise": points.seed_noise and points.seed_noise * float(points.loss.mean()),
            "runs": len(np.unique(points.run_index)),
            "sizes": len(np.unique(points.scale)),
        }


def fit_scaling_law(points: ScalingPoints, form: Form | None = None) -> ScalingLaw:
    """Fit a scaling law to `points`, with the given `form` or else the one that hold-out validation selects.

    The result is deterministic. If the points support no scaling law, it has `reliable=False` and a `reason`.
    """
    law = _check_preconditions(points) or _select_and_fit(points, form)
    if law.reason and points.fixed_values:
        return dataclasses.replace(law, reason=f"{law.reason}, {points.condition}")
    return law


def _check_preconditions(points: ScalingPoints) -> ScalingLaw | None:
    """Return an unreliable result if `points` fail a check that needs no fitted curve, and None otherwise."""
    variables = points.variables
    points_per_run = np.unique(points.run_index, return_counts=True)[1]
    if points_per_run.max() > 1 and len(points_per_run) < _MIN_RUNS:
        return ScalingLaw(
            points,
            f"too few seeds: {len(points_per_run)} ({_MIN_RUNS} required, since the rounds of a run are correlated)",
        )
    if np.ptp(points_per_run):
        return ScalingLaw(points, "the loss is missing in some rounds of some runs")
    log_sizes = np.log(points.sizes)
    value_counts = [len(np.unique(column)) for column in log_sizes.T]
    standardized = (log_sizes - log_sizes.mean(0)) / np.maximum(log_sizes.std(0), 1e-12)
    singular_values = np.linalg.svd(standardized, compute_uv=False)
    if min(value_counts) > 2 and singular_values[-1] < 0.05 * singular_values[0]:
        return ScalingLaw(points, f"{' and '.join(variables)} are collinear, so their effects can't be separated")
    p_values = [
        points.compute_trend_p_values(index) if count > 2 else (1, 1) for index, count in enumerate(value_counts)
    ]
    for name, (p_decrease, p_increase) in zip(variables, p_values, strict=True):
        if p_increase < min(_INCREASE_ALPHA, p_decrease):
            return ScalingLaw(points, f"the loss gets worse with {name}", has_increasing_loss=True)
    if (size_count := len(np.unique(points.scale))) < _MIN_SIZES - bool(points.seed_noise):
        return ScalingLaw(
            points, f"too few sizes: {size_count} ({_MIN_SIZES} required, or {_MIN_SIZES - 1} with repeated seeds)"
        )
    for name, count, (p_decrease, _) in zip(variables, value_counts, p_values, strict=True):
        if count < 3:
            return ScalingLaw(points, f"too few sizes: {name} has {format_count(count, 'value')} (3 required)")
        if p_decrease > TREND_ALPHA:
            return ScalingLaw(points, f"the trend with {name} is not significant")
    min_groups = 2 * len(variables) + 2  # one more than the parameters of a power law
    if (group_count := int(points.group_index.max()) + 1) < min_groups:
        return ScalingLaw(points, f"too few sizes: {group_count} ({min_groups} required for {' and '.join(variables)})")
    if len(variables) == 1 and (best_size := _find_turning_point(points)) is not None:
        reason = f"the loss gets worse with {variables[0]} past {best_size:,.10g}"
        return ScalingLaw(points, reason, has_increasing_loss=True)
    return None


def _find_turning_point(points: ScalingPoints) -> float | None:
    """Return the size with the lowest loss if the largest size is significantly worse. `points` has one variable."""
    if not points.seed_noise:
        return None
    means, counts = points.compute_group_means(np.log(points.loss)), np.bincount(points.group_index)
    best_index = int(means.argmin())
    relative_noise = points.compute_group_means(points.compute_relative_noise(points.sizes))
    variances = np.square(points.seed_noise * relative_noise) / counts
    t_statistic = (means[best_index] - means[-1]) / np.sqrt(variances[best_index] + variances[-1])
    is_significant = special.stdtr(points.noise_dof, t_statistic) < TREND_ALPHA / len(means)
    return float(np.unique(points.sizes)[best_index]) if is_significant else None


def _select_and_fit(points: ScalingPoints, form: Form | None) -> ScalingLaw:
    """Select the simplest form whose hold-out error ties with the lowest, and fit it to all of `points`."""
    # 1.345 standard deviations give 95% of the efficiency of least squares.
    huber_delta = 1.345 * points.seed_noise if points.seed_noise else _DEFAULT_HUBER_DELTA
    holdouts = _evaluate_holdouts(points, huber_delta, ("flat", form) if form else FORMS)
    min_error = min(holdout.error for holdout in holdouts)
    selected = next(holdout for holdout in holdouts if holdout.error <= min_error + holdout.tolerance)
    if selected.form == "flat":
        return ScalingLaw(
            points, "the loss plateaus: a constant predicts the largest sizes as well as any trend", selected
        )
    if selected.error > max(selected.max_noise_error, selected.gain / 2):
        reason = (
            f"hold-out validation fails: the error on the largest sizes is {selected.error:.2g}, "
            f"with noise {selected.noise:.2g} and gain {selected.gain:.2g}"
        )
        return ScalingLaw(points, reason, selected)
    alternatives = [
        holdout
        for holdout in holdouts[1:]
        if holdout is not selected and holdout.error <= selected.error + 2 * selected.tolerance
    ]
    relative_noise = points.compute_relative_noise(points.sizes)
    curves = [
        fit_curve(holdout.form, points.sizes, points.loss, huber_delta, relative_noise)
        for holdout in (selected, *alternatives)
    ]
    for name, slope in zip(points.variables, curves[0].theta[0, 1:], strict=False):
        if slope <= 0:
            return ScalingLaw(points, f"the loss decreases with {name} only in a few outlier runs", selected)
    bootstrap_curves, residuals = zip(*(_run_bootstrap(points, curve, huber_delta) for curve in curves), strict=True)
    return ScalingLaw(points, None, selected, curves[0], bootstrap_curves, residuals[0])


def _evaluate_holdouts(points: ScalingPoints, huber_delta: float, forms: tuple[Form, ...]) -> list[HoldoutResult]:
    """Fit each of `forms` without the largest fifth of the sizes, and predict those sizes."""
    scales = np.unique(points.scale)
    min_scale = float(scales[-max(len(scales) // 5, 1)])
    fitted, held_out = points[points.scale < min_scale], points[points.scale >= min_scale]
    relative_noise = points.compute_relative_noise(fitted.sizes)
    # The flat form assumes that size has no effect, so it weights all sizes equally.
    curves = [
        fit_curve(form, fitted.sizes, fitted.loss, huber_delta, relative_noise ** (form != "flat")) for form in forms
    ]
    seed_noise = points.seed_noise
    if seed_noise is None:  # estimate it from the residuals of the most flexible form
        residual = np.log(fitted.loss) - compute_clipped_log(curves[-1](fitted.sizes)[0])
        seed_noise = float(np.sqrt(residual @ residual / max(len(residual) - curves[-1].theta.size, 1)))
    variance = np.square(seed_noise * points.compute_relative_noise(held_out.sizes) * held_out.loss).mean()
    # The variance is doubled, because an extrapolation is at least as noisy as the mean that it predicts.
    tolerance = float(np.sqrt(2 * variance / len(held_out.loss)))
    noise = tolerance * float(np.sqrt(held_out.group_index.max() + 1))
    clipped_sizes = np.minimum(held_out.sizes, fitted.sizes.max(0))
    holdouts = []
    for curve in curves:
        predicted = curve(held_out.sizes)[0]
        error = float(np.sqrt(np.square(held_out.compute_group_means(predicted - held_out.loss)).mean()))
        gain = float((curve(clipped_sizes)[0] - held_out.loss).mean())
        holdouts.append(HoldoutResult(curve.form, min_scale, predicted, error, noise, gain, tolerance))
    return holdouts


def _run_bootstrap(points: ScalingPoints, curve: CurveBatch, huber_delta: float) -> tuple[CurveBatch, FloatArray]:
    """Refit `curve` to resamples of whole runs. Return the curves and, for each, the log residual of a new run."""
    rng = np.random.default_rng(0)
    order = np.lexsort((points.group_index, points.run_index))
    sizes, log_loss = points.sizes[order], np.log(points.loss[order])
    run_index = np.unique(points.run_index[order], return_inverse=True)[1]
    run_count, fitted_log_loss = int(run_index[-1]) + 1, compute_clipped_log(curve(sizes)[0])
    if run_count == len(log_loss):
        dof = max(run_count - curve.theta.size, 1)
    else:  # only the parameters of the first variable are estimated between runs
        dof = max(run_count - min(curve.theta.size, len(np.unique(sizes[:, 0])), 3), 2)
    # Residuals underestimate the noise, and few runs leave it uncertain. This factor corrects both, like Student's t.
    inflation = np.sqrt(run_count / rng.chisquare(dof, (_BOOTSTRAP_SAMPLES, 1)))
    relative_noise = points.compute_relative_noise(sizes)
    residuals = ((log_loss - fitted_log_loss) / relative_noise).reshape(run_count, -1)
    if np.ptp(relative_noise):  # the noise model is itself estimated, with an intercept and a slope per variable
        residuals = residuals * np.sqrt(1 + 2 * (1 + len(points.variables)) / points.noise_dof)
    sampled_runs = rng.integers(run_count, size=(_BOOTSTRAP_SAMPLES, run_count))
    if run_count >= _MIN_RUNS_FOR_CASE_BOOTSTRAP:
        weights = np.stack([np.bincount(row, minlength=run_count) for row in sampled_runs])[:, run_index].astype(float)
        targets = np.broadcast_to(log_loss, weights.shape)
    else:  # a residual bootstrap with random signs, because resampling so few runs would drop whole sizes
        signs = rng.choice([-1, 1], (_BOOTSTRAP_SAMPLES, run_count, 1))
        sampled_residuals = (signs * residuals[sampled_runs]).reshape(_BOOTSTRAP_SAMPLES, -1)
        targets = fitted_log_loss + inflation * relative_noise * sampled_residuals
        weights = np.ones_like(targets)
    curves = refit_curves(curve, sizes, targets, weights, huber_delta, relative_noise)
    return curves, _sample_new_residuals(residuals, curve.theta.size, rng)


def _sample_new_residuals(residuals: FloatArray, parameter_count: int, rng: np.random.Generator) -> FloatArray:
    """Sample the residual of a new point from Student's t, given `residuals` [runs, points per run].

    Correlation within runs reduces the effective sample size.
    """
    points_per_run, variance = residuals.shape[1], max(float(np.square(residuals).mean()), 1e-300)
    correlation = (points_per_run * np.square(residuals.mean(1)).mean() / variance - 1) / max(points_per_run - 1, 1)
    effective_count = residuals.size / (1 + (points_per_run - 1) * max(correlation, 0) ** 2)
    dof = max(effective_count - parameter_count, 1)
    quantiles = rng.permutation(_BOOTSTRAP_SAMPLES) / _BOOTSTRAP_SAMPLES + 0.5 / _BOOTSTRAP_SAMPLES
    return np.sqrt(variance * effective_count / dof) * special.stdtrit(dof, quantiles)


def _compute_interval(samples: FloatArray) -> FloatArray:
    return np.quantile(samples, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2], axis=0)
