"""The significance tests between models, on scores with a known ground truth."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from unirank.analysis.significance import SeedScores, apply_holm_correction, estimate_difference, moderate_variances
from unirank.distributed import DistributedContext
from unirank.metrics.accumulator import USER_GROUP_COUNT, MetricAccumulator
from unirank.training.hardware import CPU


def simulate_scores(rng, group_means, seed_count, *, gain=0.0, seed_std=1e-3, model_user_std=0.0, seed_user_std=0.0):
    """Return scores that are means over user groups, with seed, model-by-user and seed-by-user noise."""
    scores = group_means + gain + rng.normal(0, seed_std, (seed_count, 1))
    scores = scores + np.sqrt(USER_GROUP_COUNT) * rng.normal(0, model_user_std, USER_GROUP_COUNT)
    scores = scores + np.sqrt(USER_GROUP_COUNT) * rng.normal(0, seed_user_std, scores.shape)
    return SeedScores(scores.mean(1), (scores.sum(1, keepdims=True) - scores) / (USER_GROUP_COUNT - 1))


def measure_rejection_rate(seed_count, gain=0.0, repeats=4000, **noise):
    rng, rejection_count = np.random.default_rng(0), 0
    for _ in range(repeats):
        group_means = rng.normal(0.8, 0.05, USER_GROUP_COUNT)
        first = simulate_scores(rng, group_means, seed_count, gain=gain, **noise)
        second = simulate_scores(rng, group_means, seed_count, **noise)
        rejection_count += estimate_difference(first, second).p_value < 0.05
    return rejection_count / repeats


@pytest.mark.parametrize("seed_count", [3, 5])
@pytest.mark.parametrize(
    "noise", [{}, {"seed_std": 0, "seed_user_std": 1e-3}, {"model_user_std": 2e-3, "seed_user_std": 1e-3}], ids=str
)
def test_estimate_difference_has_nominal_false_positive_rate(seed_count, noise):
    assert 0.03 <= measure_rejection_rate(seed_count, **noise) <= 0.065


def test_estimate_difference_detects_true_difference():
    assert measure_rejection_rate(3, gain=0.005, repeats=300, seed_user_std=5e-4) > 0.9


@pytest.mark.slow
def test_estimate_difference_is_calibrated_on_computed_aucs():
    rng, context = np.random.default_rng(0), DistributedContext.from_process_group(CPU)
    users = np.arange(4000) // 8

    def simulate_aucs(logits, labels, noise_std):
        results = []
        for _ in range(3):
            accumulator = MetricAccumulator()
            noise = rng.normal(0, noise_std, 500)[users] + rng.normal(0, noise_std, len(users))
            accumulator.add_rows(logits + noise, labels, users, users % USER_GROUP_COUNT)
            results.append(accumulator.compute_metrics(context, leave_one_out=True))
        leave_one_out = np.array([metrics.leave_one_out["auc"] for metrics in results])
        return SeedScores(np.array([metrics.auc for metrics in results]), leave_one_out)

    false_positives, true_positives = [], []
    for _ in range(3000):
        logits = rng.normal(0, 1, 500)[users] + rng.normal(0, 1, len(users))
        labels = rng.random(len(users)) < 1 / (1 + np.exp(-logits))
        reference = simulate_aucs(logits, labels, 0.2)
        false_positives.append(estimate_difference(reference, simulate_aucs(logits, labels, 0.2)).p_value < 0.05)
        true_positives.append(estimate_difference(reference, simulate_aucs(logits, labels, 0.5)).p_value < 0.05)
    assert 0.025 <= np.mean(false_positives) <= 0.07
    assert np.mean(true_positives) > 0.9


@pytest.mark.parametrize(
    ("model_count", "max_std", "repeats"),
    [(6, 1, 400), *(pytest.param(*case, 2000, marks=pytest.mark.slow) for case in [(4, 1), (8, 5), (15, 1), (15, 5)])],
)
def test_moderated_tests_control_family_wise_error_rate(model_count, max_std, repeats):
    rng, false_positives, true_positives = np.random.default_rng(0), [], []
    for _ in range(repeats):
        scores = {str(index): SeedScores(rng.normal(0, 1 if index else max_std, 3)) for index in range(model_count)}
        *equal_models, best_model = moderate_variances(scores | {"best": SeedScores(rng.normal(8, 1, 3))}).values()
        pairs = [*itertools.combinations(equal_models, 2), *((best_model, model) for model in equal_models)]
        is_significant = apply_holm_correction([estimate_difference(*pair).p_value for pair in pairs]) < 0.05
        false_positives.append(is_significant[:-model_count].any())
        true_positives.append(is_significant[-1])
    assert np.mean(false_positives) <= 0.05
    assert np.mean(true_positives) >= 0.7


def test_estimate_difference_equals_welch_test_without_leave_one_out():
    first, second = np.array([0.81, 0.812, 0.815]), np.array([0.805, 0.809, 0.806, 0.8])
    actual = estimate_difference(SeedScores(first), SeedScores(second))
    expected = stats.ttest_ind(first, second, equal_var=False)
    assert actual.p_value == pytest.approx(expected.pvalue)
    assert (actual.estimate.low, actual.estimate.high) == pytest.approx(tuple(expected.confidence_interval()))


def test_estimate_difference_has_no_p_value_with_one_seed():
    assert np.isnan(estimate_difference(SeedScores(np.array([0.9])), SeedScores(np.array([0.5, 0.501]))).p_value)


@given(st.lists(st.floats(0, 1), max_size=12))
def test_apply_holm_correction_matches_step_down_procedure(p_values):
    rejected = set()
    for step, index in enumerate(np.argsort(p_values)):
        if p_values[index] * (len(p_values) - step) >= 0.05:
            break
        rejected.add(index)
    assert set(np.flatnonzero(apply_holm_correction([*p_values, np.nan]) < 0.05)) == rejected
