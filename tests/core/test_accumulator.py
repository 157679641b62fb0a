import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from unirank.distributed import DistributedContext
from unirank.metrics.accumulator import USER_GROUP_COUNT, MetricAccumulator

LOGIT = st.sampled_from([-0.0, 0.0, 1.0, -2.5]) | st.floats(-8, 8, width=32)
ROWS = st.lists(st.tuples(LOGIT, st.booleans(), st.integers(0, 5)), min_size=2, max_size=60)


def compute_metrics(logits, labels, users, **options):
    accumulator = MetricAccumulator()
    for chunk in (users < 2, users >= 2):  # two chunks, as from two blocks
        accumulator.add_rows(logits[chunk].astype(np.float32), labels[chunk], users[chunk], users[chunk] % 4)
    return accumulator.compute_metrics(DistributedContext(), **options)


def get_expected_auc(labels, logits):
    return pytest.approx(roc_auc_score(labels, logits)) if len(set(labels)) == 2 else None


@given(ROWS)
def test_metrics_match_scikit_learn(rows):
    logits, labels, users = map(np.array, zip(*rows, strict=True))
    metrics = compute_metrics(logits, labels, users, leave_one_out=True)
    probabilities = 1 / (1 + np.exp(-logits))
    assert (metrics.rows, metrics.positives) == (len(rows), labels.sum())
    assert metrics.auc == get_expected_auc(labels, logits)
    assert metrics.logloss == pytest.approx(log_loss(labels, probabilities, labels=[False, True]))

    user_masks = [users == user for user in set(users) if len(set(labels[users == user])) == 2]
    aucs = [roc_auc_score(labels[mask], logits[mask]) for mask in user_masks]
    assert metrics.user_auc == (
        pytest.approx(np.average(aucs, weights=[mask.sum() for mask in user_masks])) if user_masks else None
    )

    assert len(metrics.leave_one_out["auc"]) == USER_GROUP_COUNT
    for group in range(5):
        if (remaining := users % 4 != group).any():
            assert metrics.leave_one_out["auc"][group] == get_expected_auc(labels[remaining], logits[remaining])
            expected = log_loss(labels[remaining], probabilities[remaining], labels=[False, True])
            assert metrics.leave_one_out["logloss"][group] == pytest.approx(expected)


def test_normalised_entropy_and_calibration_match_closed_form():
    metrics = compute_metrics(np.zeros(4), np.array([True, False, False, False]), np.zeros(4, dtype=int))
    assert metrics.auc == 0.5
    assert metrics.calibration == 2.0
    assert metrics.normalised_entropy == pytest.approx(math.log(2) / -(0.25 * math.log(0.25) + 0.75 * math.log(0.75)))


def test_single_class_has_logloss_but_no_auc():
    metrics = compute_metrics(np.array([0.0, 0.0]), np.array([False, False]), np.array([0, 1]))
    assert (metrics.auc, metrics.user_auc, metrics.normalised_entropy, metrics.calibration) == (None,) * 4
    assert metrics.logloss == pytest.approx(math.log(2))


def test_extreme_logits_keep_order_and_finite_loss():
    metrics = compute_metrics(np.array([200.0, 100.0]), np.array([True, False]), np.array([0, 0]))
    assert (metrics.auc, metrics.logloss) == (1.0, 50.0)
