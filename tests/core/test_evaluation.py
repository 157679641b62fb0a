import dataclasses

import numpy as np
import pytest
import torch
from pydantic import TypeAdapter
from sklearn.metrics import log_loss, roc_auc_score

from tests.support import SCHEMA, build_tiny_ranker
from unirank.data.batches import Buffer
from unirank.data.blocks import Block
from unirank.data.schema import Field, Schema, Task
from unirank.data.synthetic import build_random_block
from unirank.distributed import DistributedContext
from unirank.training.checks import randomize_weights
from unirank.training.evaluation import Evaluation, SplitEvaluator, score_block
from unirank.training.hardware import CPU

TASKS = (Task("click", weight=3), Task("buy", partial=True, production=True))
WEIGHTED_SCHEMA = Schema((Field("user_id", 2),), (), (Field("item_id", 2),), TASKS, weighted=True)
USER_EVENTS = np.array([130, 1, 12, 3, 101, 1, 1, 40, 2, 2, 11, 10])


@pytest.fixture
def event_log():
    """A record array with a row per event."""
    rng, event_count = np.random.default_rng(0), USER_EVENTS.sum()
    rows = {
        "user": np.repeat(np.arange(len(USER_EVENTS)), USER_EVENTS),
        "history_length": np.concatenate([np.arange(events) for events in USER_EVENTS]),
        "split": rng.choice(3, event_count, p=[0.1, 0.8, 0.1]),
        "novelty": rng.integers(4, size=event_count),
        "click": rng.random(event_count) < 0.7,
        "buy": rng.random(event_count) < 0.3,
        "logit": rng.normal(size=event_count).round(1).astype(np.float32),
        "production": rng.choice([0, 0.125, 0.25, 0.75, 1, np.nan], event_count).astype(np.float32),
    }
    return np.rec.fromarrays(list(rows.values()), names=list(rows))


def evaluate_log(event_log, schema=WEIGHTED_SCHEMA, detailed=True):
    evaluator = SplitEvaluator(schema, detailed=detailed)
    for users in (np.arange(4), np.arange(4, len(USER_EVENTS))):
        rows = event_log[np.isin(event_log.user, users)]
        block = Block.build(
            schema,
            codes={"user_id": np.ones(len(users)), "item_id": np.ones(len(rows))},
            user_hash=users,
            user_events=USER_EVENTS[users],
            time=rows.history_length,
            labels=rows.click + 2 * rows.buy,
            split=rows.split,
            novelty=rows.novelty,
            counted=1 + 2 * rows.click,
            weights=1 + rows.user,
            production_scores={"buy": rows.production},
        )
        evaluator.add_block(block, "valid", rows.logit[rows.split == 1, None].repeat(2, axis=1))
    return evaluator.compute_evaluation(DistributedContext())


def assert_matches_reference(metrics, rows, task, production=False):
    labels, scores = rows[task], rows.production if production else 1 / (1 + np.exp(-rows.logit.astype(float)))
    # GAUC covers only the users with both classes.
    user_masks = [mask for user in set(rows.user) if len(set(labels[mask := rows.user == user])) == 2]
    user_aucs = [roc_auc_score(labels[mask], scores[mask]) for mask in user_masks]
    expected = {
        "rows": len(rows),
        "positives": labels.sum(),
        "auc": roc_auc_score(labels, scores),
        "logloss": log_loss(labels, scores),
        "normalised_entropy": log_loss(labels, scores) / log_loss(labels, np.full(len(rows), labels.mean())),
        "user_auc": np.average(user_aucs, weights=[mask.sum() for mask in user_masks]) if user_masks else None,
        "calibration": scores.sum() / labels.sum(),
    }
    assert {name: getattr(metrics, name) for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("task", ["click", "buy"])
def test_evaluator_matches_scikit_learn_per_task_and_slice(event_log, task):
    metrics, rows = (
        evaluate_log(event_log)[task],
        event_log[(event_log.split == 1) & (event_log.click | (task == "click"))],
    )
    assert_matches_reference(metrics, rows, task)
    slices = {
        "new_user": np.isin(rows.novelty, [1, 3]),
        "returning_user": np.isin(rows.novelty, [0, 2]),
        "new_item": rows.novelty >= 2,
        "known_item": rows.novelty < 2,
        "history_0": rows.history_length == 0,
        "history_1_9": (rows.history_length >= 1) & (rows.history_length <= 9),
        "history_10_99": (rows.history_length >= 10) & (rows.history_length <= 99),
        "history_100_plus": rows.history_length >= 100,
    }
    assert list(metrics.slices) == list(slices)
    for name, mask in slices.items():
        assert_matches_reference(metrics.slices[name], rows[mask], task)


def test_production_comparison_uses_only_scored_rows(event_log):
    evaluation, rows = evaluate_log(event_log), event_log[(event_log.split == 1) & event_log.click]
    production, is_scored = evaluation["buy"].production, ~np.isnan(rows.production)
    assert production.unscored_rows == (~is_scored).sum() > 0
    assert_matches_reference(production.theirs, rows[is_scored], "buy", production=True)
    assert_matches_reference(production.ours, rows[is_scored], "buy")
    assert evaluation["click"].production is None
    adapter = TypeAdapter(Evaluation)
    assert adapter.validate_json(adapter.dump_json(evaluation)) == evaluation


def test_production_scores_outside_unit_interval_get_only_ranking_metrics(event_log):
    before = evaluate_log(event_log)["buy"].production
    event_log.production *= 1.01
    after = evaluate_log(event_log)["buy"].production
    assert after.theirs == dataclasses.replace(before.theirs, logloss=None, normalised_entropy=None, calibration=None)
    assert after.ours == before.ours


def test_task_without_counted_rows_has_no_metrics(event_log):
    event_log.click = False
    metrics = evaluate_log(event_log)["buy"]
    for subset in (metrics, metrics.production.theirs, *metrics.slices.values()):
        assert dataclasses.astuple(subset)[:7] == (0, 0, None, None, None, None, None)


def test_sampled_negatives_get_only_ranking_metrics(event_log):
    unsampled, sampled = (
        evaluate_log(event_log, dataclasses.replace(WEIGHTED_SCHEMA, sampled_negatives=is_sampled))["buy"]
        for is_sampled in (False, True)
    )
    assert (sampled.auc, sampled.user_auc, sampled.leave_one_out["auc"]) == (
        unsampled.auc,
        unsampled.user_auc,
        unsampled.leave_one_out["auc"],
    )
    assert set(sampled.leave_one_out["logloss"]) == {None}
    for subset in (sampled, sampled.production.theirs, sampled.production.ours, *sampled.slices.values()):
        assert (subset.logloss, subset.normalised_entropy, subset.calibration) == (None, None, None)


def test_evaluator_omits_details_unless_detailed(event_log):
    assert evaluate_log(event_log, detailed=False) == {
        task: metrics.strip_details() for task, metrics in evaluate_log(event_log).items()
    }


def test_score_block_returns_stored_order_with_sampled_negatives():
    schema = dataclasses.replace(SCHEMA, sampled_negatives=True)
    block = build_random_block(schema, np.array([12]))
    ends = np.array([0, 1, 2, 3, 0, 0, 1, 1, 2, 2, 3, 3], np.int32)
    events = block.events.drop_columns(["history_end", "time"])
    block = Block(block.users, events.append_column("history_end", [ends]).append_column("time", [3 * ends]))
    ranker = build_tiny_ranker(schema=schema).double().eval()
    randomize_weights(ranker.model)
    with torch.no_grad():
        expected = ranker(Buffer([block], schema, CPU).gather_batch(torch.arange(10), 6))
    assert score_block(ranker, block, "train", 4) == pytest.approx(expected.numpy(), rel=1e-9)
