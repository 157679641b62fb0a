"""The functional forms of a scaling law, and a batched robust fit.

A curve is `intercept + sum(slope * (u**-exponent - 1) / exponent)`, where u is a size divided by its geometric mean.
This reparameterizes `E + A * x**-alpha` so that it stays well conditioned for small exponents. As the exponent tends
to 0, the curve tends to the log-linear form.
"""

import itertools
from dataclasses import dataclass
from typing import Literal

import numpy as np
import numpy.typing as npt

from unirank.analysis.estimate import FloatArray

Form = Literal["flat", "log-linear", "power"]
FORMS: tuple[Form, ...] = ("flat", "log-linear", "power")  # in order of increasing complexity

_INITIAL_EXPONENTS = (0.05, 0.2, 0.45, 1.0, 2.5)
_MIN_EXPONENT = 0.01
_MAX_LOG_DECAY = 16.0  # a term may shrink by at most exp(16) over the measured range
_MAX_ITERATIONS = 300
_MULTI_START_ITERATIONS = 20  # for each initial point, before the best one is refined
_RELATIVE_TOLERANCE = 1e-7
_MAX_BATCH_ELEMENTS = 100_000
_TERM_NAMES = (("A", "alpha"), ("B", "beta"), ("C", "gamma"))


@dataclass(frozen=True)
class CurveBatch:
    """A batch of curves with the same form."""

    form: Form
    log_center: FloatArray  # [variables]: the mean log size
    theta: FloatArray  # [curves, parameters]: the intercept, then the slopes, then the exponents

    def __call__(self, sizes: FloatArray) -> FloatArray:
        """Return the losses [curves, points] at `sizes` [points, variables]."""
        return _evaluate_curves(self.form, self.theta, np.log(sizes) - self.log_center)[0]

    def compute_parameters(self) -> dict[str, FloatArray]:
        """Return each curve's parameters in the notation `E`, `E - A ln x` or `E + A x^-alpha`, a term per variable."""
        intercept, slopes, exponents = _split_theta(self.theta, len(self.log_center))
        if self.form == "flat":
            return {"E": intercept}
        if self.form == "log-linear":
            names = (name for name, _ in _TERM_NAMES)
            return {"E": intercept + slopes @ self.log_center, **dict(zip(names, slopes.T, strict=False))}
        parameters = {"E": intercept - (slopes / exponents).sum(1)}
        coefficients = slopes / exponents * np.exp(exponents * self.log_center)
        for term_names, coefficient, exponent in zip(_TERM_NAMES, coefficients.T, exponents.T, strict=False):
            parameters |= dict(zip(term_names, (coefficient, exponent), strict=True))
        return parameters


def fit_curve(
    form: Form, sizes: FloatArray, loss: FloatArray, huber_delta: float, relative_noise: FloatArray
) -> CurveBatch:
    """Return the single curve that minimizes the Huber loss of the log residuals, from a grid of initial exponents.

    Args:
        form: The functional form.
        sizes: Positive values, [points, variables].
        loss: Positive values, [points].
        huber_delta: The log residual at which the Huber loss becomes linear.
        relative_noise: The divisor of each point's residual, [points].
    """
    log_center = np.log(sizes).mean(0)
    log_sizes, variable_count = np.log(sizes) - log_center, sizes.shape[1]
    initial_thetas = []
    for exponents in itertools.product(_INITIAL_EXPONENTS, repeat=variable_count) if form == "power" else [()]:
        clipped_exponents = np.minimum(exponents, _compute_max_exponents(log_sizes)) if exponents else ()
        linear_theta = np.zeros(1 if form == "flat" else 1 + variable_count)
        _, jacobian = _evaluate_curves(
            form, np.r_[linear_theta, clipped_exponents][None], log_sizes, with_jacobian=True
        )
        design = jacobian[0, : len(linear_theta)]
        initial_thetas.append(
            np.r_[np.linalg.lstsq(design.T / loss[:, None], np.ones_like(loss))[0], clipped_exponents]
        )
    shape = (len(initial_thetas), len(loss))
    log_loss, weights = np.broadcast_to(np.log(loss), shape), np.ones(shape)
    theta, cost = _minimize_huber_loss(
        form,
        np.array(initial_thetas),
        log_sizes,
        log_loss,
        weights / relative_noise**2,
        huber_delta * relative_noise,
        _MULTI_START_ITERATIONS,
    )
    best_curve = CurveBatch(form, log_center, theta[[cost.argmin()]])
    return refit_curves(best_curve, sizes, log_loss[:1], weights[:1], huber_delta, relative_noise)


def refit_curves(
    initial_curve: CurveBatch,
    sizes: FloatArray,
    log_loss: FloatArray,
    weights: FloatArray,
    huber_delta: float,
    relative_noise: FloatArray,
) -> CurveBatch:
    """Return a curve for each row of `log_loss` and `weights` [curves, points], starting from `initial_curve`.

    The other arguments are as for `fit_curve`.
    """
    form, log_center = initial_curve.form, initial_curve.log_center
    initial_thetas, log_sizes = initial_curve.theta.repeat(len(log_loss), 0), np.log(sizes) - log_center
    weights, huber_deltas = weights / relative_noise**2, huber_delta * relative_noise
    thetas = [
        _minimize_huber_loss(form, initial_thetas[rows], log_sizes, log_loss[rows], weights[rows], huber_deltas)[0]
        for rows in np.array_split(np.arange(len(initial_thetas)), 1 + log_loss.size // _MAX_BATCH_ELEMENTS)
    ]
    return CurveBatch(form, log_center, np.concatenate(thetas))


def compute_clipped_log(loss: FloatArray) -> FloatArray:
    """Return the log of `loss`, clipped to the smallest positive float, because a fitted curve can cross zero."""
    return np.log(np.maximum(loss, np.finfo(float).tiny))


def _split_theta(theta: FloatArray, variable_count: int) -> tuple[FloatArray, FloatArray, FloatArray]:
    return theta[:, 0], theta[:, 1 : 1 + variable_count], theta[:, 1 + variable_count :]


def _compute_max_exponents(log_sizes: FloatArray) -> FloatArray:
    return np.clip(_MAX_LOG_DECAY / np.maximum(np.ptp(log_sizes, axis=0), 1e-9), _MIN_EXPONENT, 20)


def _evaluate_curves(
    form: Form, theta: FloatArray, log_sizes: FloatArray, *, with_jacobian: bool = False
) -> tuple[FloatArray, FloatArray]:
    """Return the values [curves, points] and, if `with_jacobian`, their derivatives [curves, parameters, points]."""
    intercept, slopes, exponents = _split_theta(theta, log_sizes.shape[1])
    ones = np.ones((len(theta), 1, len(log_sizes)))
    if form == "flat":
        return intercept[:, None] * ones[:, 0], ones
    slopes, exponents = slopes[..., None], exponents[..., None]
    terms = np.expm1(-exponents * log_sizes.T) / exponents if form == "power" else -log_sizes.T * ones
    values = intercept[:, None] + (slopes * terms).sum(1)
    if not with_jacobian:
        return values, ones
    derivatives = [ones, terms]
    if form == "power":
        derivatives.append(-slopes * (log_sizes.T * (terms * exponents + 1) + terms) / exponents)
    return values, np.concatenate(derivatives, axis=1)


def _minimize_huber_loss(
    form: Form,
    theta: FloatArray,
    log_sizes: FloatArray,
    log_loss: FloatArray,
    weights: FloatArray,
    huber_deltas: FloatArray,
    max_iterations: int = _MAX_ITERATIONS,
) -> tuple[FloatArray, FloatArray]:
    """Run Levenberg-Marquardt from every row of `theta` at once, and return the optimal rows and their costs.

    SciPy solves one problem per call, which is too slow for a bootstrap.
    """

    def compute_cost(candidate: FloatArray, rows: npt.NDArray[np.intp]) -> FloatArray:
        distance = np.abs(compute_clipped_log(_evaluate_curves(form, candidate, log_sizes)[0]) - log_loss[rows])
        quadratic_part = np.minimum(distance, huber_deltas)
        return (weights[rows] * quadratic_part * (distance - quadratic_part / 2)).sum(1)

    theta, active, identity = theta.copy(), np.arange(len(theta)), np.eye(theta.shape[1])
    low, high = np.full(theta.shape[1], -np.inf), np.full(theta.shape[1], np.inf)
    if form == "power":
        low[-log_sizes.shape[1] :], high[-log_sizes.shape[1] :] = _MIN_EXPONENT, _compute_max_exponents(log_sizes)
    cost, damping = compute_cost(theta, active), np.ones(len(theta))
    for _ in range(max_iterations):
        current = theta[active]
        values, jacobian = _evaluate_curves(form, current, log_sizes, with_jacobian=True)
        residual = compute_clipped_log(values) - log_loss[active]
        jacobian = jacobian / np.maximum(values, np.exp(log_loss[active]) / 100)[:, None]
        robust_weights = weights[active] * huber_deltas / np.maximum(np.abs(residual), huber_deltas)
        gradient = (jacobian @ (robust_weights * residual)[..., None])[..., 0]
        is_free = ~((current <= low) & (gradient > 0) | (current >= high) & (gradient < 0))
        jacobian *= is_free[..., None]
        # Outliers add no curvature to the Huber loss. Damping from 0 to 1 interpolates between Newton's step and the
        # more stable step of iteratively reweighted least squares; above 1, it adds a ridge term.
        curvature_factor = np.where(np.abs(residual) <= huber_deltas, 1, np.minimum(damping[active], 1)[:, None])
        hessian = (jacobian * (robust_weights * curvature_factor)[:, None]) @ jacobian.mT
        ridge = np.maximum(damping[active] - 1, 1e-10)[:, None, None]
        hessian += identity * (ridge * hessian + 1e-30)
        candidate = np.clip(current - np.linalg.solve(hessian, (gradient * is_free)[..., None])[..., 0], low, high)
        improvement = cost[active] - compute_cost(candidate, active)
        is_accepted = improvement > 0
        theta[active[is_accepted]] = candidate[is_accepted]
        cost[active[is_accepted]] -= improvement[is_accepted]
        damping[active] *= np.where(is_accepted, 0.3, 4)
        active = active[(np.abs(improvement) > _RELATIVE_TOLERANCE * cost[active] + 1e-24) & (damping[active] < 1e6)]
        if not len(active):
            break
    return theta, cost
