"""The measurements that a scaling law is fitted to, with their noise model and trend tests."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import numpy.typing as npt
from scipy import special

from unirank.analysis.estimate import FloatArray

IndexArray = npt.NDArray[np.intp]
_HETEROSCEDASTICITY_ALPHA = 0.01  # the significance level at which the noise is modelled as a function of size
_MIN_RELATIVE_VARIANCE = 1e-3
_MIN_NOISE = 1e-7  # avoids a special case for noise-free data


@dataclass(frozen=True)
class ScalingPoints:
    """Losses measured at several sizes. Points with equal sizes are replicates, and form a group."""

    variables: tuple[str, ...]
    sizes: FloatArray  # [points, variables], positive
    loss: FloatArray  # [points], positive
    run_index: IndexArray  # [points]; the points of one run are correlated
    scale: FloatArray  # [points]; the points with the largest scale are held out
    fixed_values: tuple[tuple[str, float], ...] = ()  # variables that increase the loss, each at its best value

    def __getitem__(self, mask: npt.NDArray[np.bool_]) -> ScalingPoints:
        return replace(
            self, sizes=self.sizes[mask], loss=self.loss[mask], run_index=self.run_index[mask], scale=self.scale[mask]
        )

    def select_variables(self, columns: list[int]) -> ScalingPoints:
        """Return the same points with only the variables at the indices `columns`."""
        variables = tuple(self.variables[column] for column in columns)
        return replace(self, variables=variables, sizes=self.sizes[:, columns])

    def fix_at_best_value(self, column: int) -> ScalingPoints:
        """Return the points at the value of variable `column` with the lowest loss, adjusted for other variables."""
        values, value_index = np.unique(self.sizes[:, column], return_inverse=True)
        design = np.column_stack([np.eye(len(values))[value_index], np.log(np.delete(self.sizes, column, 1))])
        best_index = int(np.linalg.lstsq(design, np.log(self.loss))[0][: len(values)].argmin())
        fixed_values = (*self.fixed_values, (self.variables[column], float(values[best_index])))
        return replace(self[value_index == best_index], fixed_values=fixed_values)

    @property
    def condition(self) -> str | None:
        """The qualifier that `fixed_values` adds to a formula or a rejection reason; None if nothing is fixed."""
        values = " and ".join(f"{name} at {value:,.10g}" for name, value in self.fixed_values)
        return f"with {values} (fixed at the best value, since larger values increase the loss)" if values else None

    @cached_property
    def group_index(self) -> IndexArray:
        """The index of each point's group, in ascending order of size."""
        return np.unique(self.sizes, axis=0, return_inverse=True)[1].ravel()

    @property
    def noise_dof(self) -> int:
        """The degrees of freedom of `seed_noise`."""
        return len(self.loss) - int(self.group_index.max()) - 1

    def compute_group_means(self, values: FloatArray) -> FloatArray:
        """Return the mean of `values` [points] in each group."""
        return np.bincount(self.group_index, values) / np.bincount(self.group_index)

    @cached_property
    def seed_noise(self) -> float | None:
        """The pooled standard deviation of the log of the loss between replicates; None if there is no variation."""
        noise = np.sqrt(self._squared_deviations.sum() / max(self.noise_dof, 1))
        return float(noise) if noise > _MIN_NOISE else None

    def compute_relative_noise(self, sizes: FloatArray) -> FloatArray:
        """Return the noise at each row of `sizes` divided by `seed_noise`. `sizes` is clipped to the measured range."""
        log_sizes = np.log(np.clip(sizes, self.sizes.min(0), self.sizes.max(0))) - np.log(self.sizes).mean(0)
        variance = np.exp(np.column_stack([np.ones(len(log_sizes)), log_sizes]) @ self._noise_coefficients)
        return np.sqrt(np.maximum(variance, _MIN_RELATIVE_VARIANCE))

    @property
    def _squared_deviations(self) -> FloatArray:
        log_loss = np.log(self.loss)
        return np.square(log_loss - self.compute_group_means(log_loss)[self.group_index])

    @cached_property
    def _noise_coefficients(self) -> FloatArray:
        """The gamma regression of each group's variance on its log sizes, or zeros if that is not significant.

        Small models and early rounds are often much noisier than the rest.
        """
        log_sizes = np.log(self.sizes) - np.log(self.sizes).mean(0)
        dofs, zeros = np.bincount(self.group_index) - 1, np.zeros(1 + len(self.variables))
        if self.seed_noise is None or np.count_nonzero(dofs) <= len(zeros):
            return zeros
        sums_of_squares = np.bincount(self.group_index, self._squared_deviations) / self.seed_noise**2
        variances = np.maximum(sums_of_squares / np.maximum(dofs, 1), _MIN_RELATIVE_VARIANCE)
        design = np.column_stack([np.ones(len(variances)), *map(self.compute_group_means, log_sizes.T)])
        solver, coefficients = np.linalg.pinv(design * np.sqrt(dofs)[:, None]) * np.sqrt(dofs), zeros
        for _ in range(50):  # Fisher scoring with step size 0.5
            coefficients = coefficients + solver @ np.minimum(variances * np.exp(-design @ coefficients) - 1, 4) / 2
        likelihood_ratio = dofs @ (variances - design @ coefficients - variances * np.exp(-design @ coefficients))
        p_value = special.chdtrc(len(self.variables), max(likelihood_ratio, 0))
        return coefficients if p_value < _HETEROSCEDASTICITY_ALPHA else zeros

    def compute_trend_p_values(self, column: int) -> tuple[float, float]:
        """Return the one-sided p-values that the loss decreases, and that it increases, with variable `column`.

        Each is the smaller p-value of two tests: a regression, which has more power, and Kendall's rank correlation,
        which is robust to outliers and curvature.
        """
        log_sizes, log_loss = np.log(self.sizes), np.log(self.loss)
        _, first_points, run_index = np.unique(self.run_index, return_index=True, return_inverse=True)
        noise, dof = self.seed_noise, self.noise_dof
        is_constant_within_runs = (log_sizes[first_points, column][run_index] == log_sizes[:, column]).all()
        if len(first_points) < len(run_index) and is_constant_within_runs:  # each run is one observation
            counts = np.bincount(run_index)
            log_sizes = np.stack([np.bincount(run_index, values) / counts for values in log_sizes.T], axis=1)
            log_loss, noise = np.bincount(run_index, log_loss) / counts, None
        covariates = np.column_stack([np.ones(len(log_loss)), np.delete(log_sizes, column, 1)])
        targets = np.column_stack([log_sizes[:, column], log_loss])
        solution, _, rank, _ = np.linalg.lstsq(covariates, targets, rcond=1e-9)
        x, y = (targets - covariates @ solution).T
        slope = x @ y / max(x @ x, 1e-300)
        if noise is None:
            dof = len(log_loss) - int(rank) - 1
            noise = max(float(np.sqrt(np.square(y - slope * x).sum() / max(dof, 1))), _MIN_NOISE)
        if dof < 1:
            return 1.0, 1.0
        t_statistic = slope * np.sqrt(x @ x) / noise
        p_decrease, p_increase = _compute_kendall_p_values(log_sizes[:, column], y + slope * (log_sizes[:, column] - x))
        return (
            min(float(special.stdtr(dof, t_statistic)), p_decrease),
            min(float(special.stdtr(dof, -t_statistic)), p_increase),
        )


def _compute_kendall_p_values(x: FloatArray, y: FloatArray) -> tuple[float, float]:
    from scipy.stats import kendalltau  # slow to import

    tau, p_value = kendalltau(x.round(9), y.round(12))
    return (1.0, 1.0) if np.isnan(p_value) else (p_value / 2, 1.0) if tau < 0 else (1.0, p_value / 2)
