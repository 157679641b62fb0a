"""Scaling laws against published results and synthetic ground truth."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special

from unirank.analysis.scaling.curves import fit_curve
from unirank.analysis.scaling.fitting import fit_table
from unirank.analysis.scaling.laws import fit_scaling_law
from unirank.analysis.scaling.points import ScalingPoints

SIZES = np.geomspace(1e4, 1e7, 6)


def fit_points(sizes, loss, run_index=None, **options):
    sizes = np.reshape(sizes, (len(loss), -1)).astype(float)
    run_index = np.arange(len(loss)) if run_index is None else run_index
    return fit_scaling_law(
        ScalingPoints(("N", "D")[: sizes.shape[1]], sizes, np.asarray(loss), run_index, sizes[:, 0]), **options
    )


def compute_true_loss(size):
    return 0.45 + 0.05 * (size / 1e4) ** -0.35


def test_fit_table_reproduces_chinchilla_parameters(test_data):
    law = fit_table(pd.read_csv(test_data / "chinchilla/runs.csv"), "parameters", "loss", "tokens").law
    parameters = law.parameters
    assert law.form == "joint"
    assert [round(parameters[name].value, 3) for name in ("E", "alpha", "beta")] == [1.817, 0.347, 0.367]
    assert [parameters["A"].value, parameters["B"].value] == pytest.approx([478, 2143], rel=0.01)
    for name in ("alpha", "beta"):  # Besiroglu et al. give both a standard error of 0.02
        assert (parameters[name].high - parameters[name].low) / 3.29 == pytest.approx(0.02, abs=0.006)


@pytest.mark.parametrize("metric", ["logloss", "auc"])
def test_fit_rejects_published_rankmixer_length_sweep(test_data, metric):
    runs = pd.read_csv(test_data / "published/runs.csv").query(
        "model == 'rankmixer' and variant.str.contains('maxlen')"
    )
    law = fit_points(runs["max_len"], 1 - runs["valid_mean_auc"] if metric == "auc" else runs["valid_mean_logloss"])
    assert "gets worse with" in law.reason
    assert (law.reliable, law.form, law.parameters) == (False, None, {})


@pytest.mark.parametrize(
    ("size_count", "seed_count", "noise"),
    [
        (6, 3, 3e-4),
        pytest.param(6, 3, np.geomspace(2e-3, 1e-4, 6).repeat(3), id="small models are noisier"),
        pytest.param(5, 3, 1e-3, marks=pytest.mark.slow),
        pytest.param(8, 1, 3e-4, marks=pytest.mark.slow),
        pytest.param(12, 4, 1e-3, marks=pytest.mark.slow),
    ],
)
def test_intervals_have_nominal_coverage(size_count, seed_count, noise):
    rng, x = np.random.default_rng(1), np.geomspace(1e4, 1e7, size_count).repeat(seed_count)
    exponent_covered, prediction_covered = [], []
    for _ in range(200):
        law = fit_points(x, compute_true_loss(x) + noise * rng.standard_normal(len(x)))
        if law.form == "power":
            _, low, high = law.predict([4e7])
            exponent_covered.append(law.parameters["alpha"].low <= 0.35 <= law.parameters["alpha"].high)
            prediction_covered.append(
                low[0] <= compute_true_loss(4e7) + np.min(noise) * rng.standard_normal() <= high[0]
            )
    assert len(exponent_covered) >= 190
    assert 0.85 <= np.mean(exponent_covered) <= 0.95
    assert 0.85 <= np.mean(prediction_covered) <= 0.95


@pytest.mark.slow
def test_intervals_have_nominal_coverage_with_correlated_rounds():
    rng, covered = np.random.default_rng(2), []
    sizes = np.array([(size, 1e4 * 2**round_index) for size in SIZES for _ in range(3) for round_index in range(5)])
    run_index = np.arange(len(sizes)) // 5
    for _ in range(600):
        noise = rng.normal(0, 5e-4, 18)[run_index] + rng.normal(0, 2e-4, len(run_index))
        parameters = fit_points(
            sizes, compute_true_loss(sizes[:, 0]) + 3 * sizes[:, 1] ** -0.5 + noise, run_index
        ).parameters
        if "alpha" in parameters:
            covered.append(parameters["alpha"].low <= 0.35 <= parameters["alpha"].high)
    assert len(covered) >= 570
    assert 0.85 <= np.mean(covered) <= 0.95


@pytest.mark.parametrize(("size_count", "seed_count"), [(6, 3), (5, 1), (30, 1), (4, 2)])
@pytest.mark.parametrize(("noise_dof", "noise_decay"), [(1000, 0), (3, 0), (1000, 0.3)])
def test_fit_has_low_false_positive_rate_on_pure_noise(size_count, seed_count, noise_dof, noise_decay):
    rng, x = np.random.default_rng(3), np.geomspace(1e4, 1e7, size_count).repeat(seed_count)
    assert (
        sum(
            fit_points(x, 0.5 + 1e-3 * (x / 1e4) ** -noise_decay * rng.standard_t(noise_dof, len(x))).reliable
            for _ in range(200)
        )
        <= 10
    )


@settings(max_examples=15)
@given(st.floats(0, 2), st.floats(0.1, 1.0), st.floats(1e-3, 1e9))
def test_fit_recovers_noise_free_parameters_in_any_unit(asymptote, exponent, unit):
    parameters = fit_points(SIZES * unit, asymptote + (SIZES / 1e4) ** -exponent).parameters
    assert parameters["alpha"].value == pytest.approx(exponent, abs=1e-4)
    assert parameters["E"].value == pytest.approx(asymptote, abs=1e-4)


def test_fit_curve_matches_scipy_minimum():
    rng, x = np.random.default_rng(4), SIZES.repeat(3)
    loss = compute_true_loss(x) + 1e-3 * rng.standard_t(2, len(x))

    def compute_cost(theta):
        return special.huber(1e-3, np.log((theta[0] + theta[1] * x ** -theta[2]) / loss)).sum()

    fitted_theta = [
        value[0] for value in fit_curve("power", x[:, None], loss, 1e-3, np.ones(len(x))).compute_parameters().values()
    ]
    scipy_result = optimize.minimize(
        compute_cost, [0.45, 1.2, 0.35], method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-16}
    )
    assert compute_cost(fitted_theta) == pytest.approx(scipy_result.fun, rel=1e-6)


def test_fit_selects_log_linear_form_for_straight_line():
    rng, x = np.random.default_rng(5), SIZES.repeat(3)
    noise = 2e-4 * rng.standard_normal(len(x))
    law = fit_points(x, 0.6 - 0.004 * np.log(x) + noise)
    assert (law.form, law.parameters["A"].value) == ("log-linear", pytest.approx(0.004, abs=1e-4))


def test_fit_is_robust_to_one_outlier():
    x = np.geomspace(1e4, 1e7, 12)
    law = fit_points(x, compute_true_loss(x) + 0.01 * (np.arange(12) == 4), form="power")
    assert law.parameters["alpha"].value == pytest.approx(0.35, abs=0.02)


@pytest.mark.parametrize(
    ("means", "reason"),
    [
        ([0.5, 0.48, 0.47], "too few sizes: 3"),
        ([0.5], "too few sizes: 1"),
        ([0.5] * 6, "not significant"),
        ([0.5, 0.501, 0.502, 0.503, 0.504], "gets worse with N"),
        ([0.52, 0.5, 0.49, 0.488, 0.492, 0.493], "gets worse with N past"),
        ([0.52, 0.51, 0.505, 0.5025, 0.501, 0.47], "hold-out validation fails"),
    ],
)
def test_unreliable_fit_reports_reason(means, reason):
    loss = np.repeat(means, 3) + np.tile([-2e-4, 0, 2e-4], len(means))
    assert reason in fit_points(SIZES[: len(means)].repeat(3), loss).reason


def test_predict_widens_interval_by_holdout_bias():
    x = SIZES.repeat(3)
    law = fit_points(x, 0.45 + 0.05 * (x / 1e4) ** -0.06 + np.tile([-1e-5, 0, 1e-5], 6), form="log-linear")
    _, low, high = law.predict([4e7, 1.6e8])
    expected = 0.45 + 0.05 * np.array([4e3, 1.6e4]) ** -0.06
    assert ((low < expected) & (expected < high)).all()


def test_fit_rejects_collinear_variables():
    assert "can't be separated" in fit_points(np.column_stack([SIZES, 20 * SIZES]), compute_true_loss(SIZES)).reason


@given(st.lists(st.tuples(st.sampled_from([1, 2, 3, 5, 8, 1e9]), st.integers(1, 4), st.floats(1e-6, 1e3)), min_size=1))
def test_fit_returns_parameters_or_reason_for_any_table(rows):
    table = np.array(rows)
    for variable_count in (1, 2):
        law = fit_points(table[:, :variable_count], table[:, 2])
        assert law.reliable != bool(law.reason)
        assert all(
            np.isfinite([estimate.low, estimate.value, estimate.high]).all() for estimate in law.parameters.values()
        )
