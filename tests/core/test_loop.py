import pytest
import torch

from tests.support import build_tiny_ranker
from unirank.training import evaluation, micro_batch
from unirank.training.events import RoundEnd, Setup
from unirank.training.loop import fit
from unirank.training.ranker import Ranker
from unirank.training.recipe import Recipe


def run_training(dataset, ranker, should_continue=lambda event: True):
    events = []
    outcome = fit(ranker, dataset.manifest, dataset.read, lambda event: events.append(event) or should_continue(event))
    return outcome, events


def train_and_get_aucs(dataset, **settings):
    ranker = Ranker(Recipe.resolve("rankmixer", settings, dataset.manifest.samples("train")), dataset.manifest.schema)
    return {task: metrics.auc for task, metrics in run_training(dataset, ranker)[0].valid.items()}


def test_fit_emits_five_rounds_and_scores_every_validation_row(random_dataset):
    outcome, events = run_training(random_dataset, build_tiny_ranker(batch_size=32))
    round_ends = [event for event in events if isinstance(event, RoundEnd)]
    assert [round_end.progress.samples for round_end in round_ends] == [40, 80, 160, 320, 640]
    assert outcome.progress.step == events[0].steps == 2 + 2 + 3 + 5 + 10
    assert outcome.valid["click"].rows == 80
    assert outcome.valid["click"].auc == round_ends[-1].valid["click"].auc


def test_data_rounds_trains_prefix_of_epoch(random_dataset):
    _, full_epoch_events = run_training(random_dataset, build_tiny_ranker(batch_size=32))
    outcome, _ = run_training(random_dataset, build_tiny_ranker(batch_size=32, data_rounds=3))
    third_round_end = [event for event in full_epoch_events if isinstance(event, RoundEnd)][2]
    assert (outcome.state, outcome.progress.samples) == ("finished", 160)
    assert outcome.valid["click"].logloss == third_round_end.valid["click"].logloss


def test_round_ends_score_fixed_subset_of_large_validation_split(random_dataset, monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_RUNG_ROWS", 30)
    outcome, events = run_training(random_dataset, build_tiny_ranker())
    assert [event.valid["click"].rows for event in events if isinstance(event, RoundEnd)] == [24] * 5
    assert outcome.valid["click"].rows == 80


def test_listener_stops_run_immediately(random_dataset):
    outcome, _ = run_training(
        random_dataset, build_tiny_ranker(), lambda event: not (isinstance(event, RoundEnd) and event.round == 1)
    )
    assert (outcome.state, outcome.progress.samples, outcome.valid) == ("stopped", 80, None)


def test_listener_cannot_discard_complete_epoch(random_dataset):
    outcome, _ = run_training(random_dataset, build_tiny_ranker(), lambda event: getattr(event, "samples", 0) < 640)
    assert outcome.state == "finished"


def test_fit_reports_divergence_on_non_finite_loss(random_dataset):
    outcome, _ = run_training(random_dataset, build_tiny_ranker(learning_rate=1e30))
    assert (outcome.state, outcome.valid) == ("diverged", None)


def test_fit_reduces_micro_batch_size_without_changing_weights(random_dataset, monkeypatch, set_threads):
    set_threads(1)  # ThreadedLearner would divide the micro-batch further
    unlimited, limited = (build_tiny_ranker(batch_size=64).double() for _ in range(2))
    _, unlimited_events = run_training(random_dataset, unlimited)
    monkeypatch.setattr(micro_batch, "get_cpu_activation_budget", lambda cost: 10 * cost.activation_bytes)
    _, limited_events = run_training(random_dataset, limited)
    assert isinstance(limited_events[0], Setup)
    assert (unlimited_events[0].micro_batch, limited_events[0].micro_batch) == (64, 10)
    torch.testing.assert_close(limited.state_dict(), unlimited.state_dict(), rtol=1e-5, atol=1e-7)


def test_fit_is_deterministic_for_same_seed(random_dataset):
    rankers = [build_tiny_ranker(seed=seed, dropout=0.2, tokenizer="random") for seed in (3, 3, 4)]
    losses = [run_training(random_dataset, ranker)[0].valid["click"].logloss for ranker in rankers]
    assert losses[0] == losses[1] != losses[2]


def test_fit_reaches_best_demo_auc_only_with_history(demo):
    best_auc, auc_without_history = (
        demo.manifest.facts[key]["valid"]["is_click"] for key in ("best_auc", "best_auc_without_history")
    )
    assert best_auc > auc_without_history + 0.05
    assert best_auc - 0.015 < train_and_get_aucs(demo)["is_click"] < best_auc + 0.003
    assert train_and_get_aucs(demo, length=0)["is_click"] == pytest.approx(auc_without_history, abs=0.015)


def test_fit_learns_demo_in_bf16(small_demo):
    auc_without_history = small_demo.manifest.facts["best_auc_without_history"]["valid"]["is_click"]
    auc = train_and_get_aucs(small_demo, precision="bf16", width=16, depth=1)["is_click"]
    assert auc > auc_without_history - 0.04 > 0.6
