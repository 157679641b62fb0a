import math

import pytest
import torch

from tests import reference
from tests.models.support import measure_published_cost
from tests.support import SCHEMA, TINY_SETTINGS, assert_same_function, build_tiny_ranker
from unirank.errors import UniRankError
from unirank.models.unimixer import UniMixer, UniMixerSettings, apply_sinkhorn
from unirank.training.checks import build_random_inputs, randomize_weights
from unirank.training.ranker import Ranker
from unirank.training.recipe import Recipe


def apply_reference_sinkhorn(matrix, temperature, rounds, epsilon=0.0):
    matrix = (matrix + matrix.T) / (2 * temperature)
    matrix = (matrix - matrix.max()).exp()
    for _ in range(rounds):
        matrix = matrix / (matrix.sum(1, keepdim=True) + epsilon)
        matrix = matrix / (matrix.sum(0, keepdim=True) + epsilon)
    return matrix


def test_unimixer_cost_matches_published_counts():
    cost = measure_published_cost("unimixer")
    assert (cost.dense_parameters, cost.embedding_parameters) == (8_974_902, 513_095_952)
    assert cost.nominal_flops == cost.flops == 2 * 8_962_432


@pytest.mark.parametrize(("length", "count"), [(32, 7_303_734), (256, 12_808_758)])
def test_unimixer_parameter_count_depends_on_length(length, count):
    assert measure_published_cost("unimixer", length=length).dense_parameters == count


@pytest.mark.parametrize(
    "settings",
    [{}, {"tokens": 7, "rank": 2, "rounds": 1}, {"length": 0}, {"tokens": 1, "bases": 1, "depth": 1}],
    ids=str,
)
def test_unimixer_matches_reference_implementation(settings):
    recipe = Recipe.resolve("unimixer", TINY_SETTINGS | {"end_temperature": 0.3} | settings, 0)
    architecture = recipe.architecture
    T = architecture.tokens

    def apply_mixing(mixer, V):
        blends = [
            sum(coefficient * basis for coefficient, basis in zip(row.softmax(0), mixer.bases.weight, strict=True))
            for row in mixer.blend
        ]
        channel_mixing = [apply_reference_sinkhorn(matrix, 0.3, architecture.rounds) for matrix in blends]
        token_mixing = apply_reference_sinkhorn(
            mixer.left @ mixer.right / math.sqrt(architecture.rank), 0.3, architecture.rounds
        )
        return torch.stack(
            [sum(token_mixing[i, j] * (V[:, j] @ channel_mixing[j]) for j in range(T)) for i in range(T)], dim=1
        )

    def compute_reference_logits(model, request, target, history, mask):
        X = Y = reference.tokenize(
            model.tokenizer, "chunk", torch.cat([request, *(history * mask[..., None]).unbind(1), target], dim=1), T
        )
        for layer in model.layers:
            for function, weights, before, after in (
                (apply_mixing, layer.mixer, layer.before_mixer, layer.after_mixer),
                (reference.gated_feed_forward, layer.feed_forward, layer.before_feed_forward, layer.after_feed_forward),
            ):
                residual = function(weights, X + reference.norm(before, Y))
                X, Y = reference.norm(after, X + residual), Y + residual
        return reference.towers(model.towers, (X + reference.norm(model.norm, Y)).flatten(1))

    model = randomize_weights(recipe.build_model(SCHEMA))
    model.begin_update(10, 10)
    assert_same_function(model, compute_reference_logits, build_random_inputs(model.layout, [6, 0, 3, 1, 6]))


def test_unimixer_sinkhorn_matches_published_form_without_underflow():
    scores = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    small_scores = scores.double() / 10
    torch.testing.assert_close(
        apply_sinkhorn(small_scores, 1.0, 5), apply_reference_sinkhorn(small_scores, 1.0, 5, 1e-6), rtol=1e-5, atol=0
    )
    assert apply_reference_sinkhorn(3 * scores, 0.05, 5, 1e-6).sum(0).min() < 0.01
    torch.testing.assert_close(apply_sinkhorn(3 * scores, 0.05, 5).sum(0), torch.ones(64))


@pytest.mark.parametrize(
    ("dataset", "updates", "temperature"),
    [
        ("qk-video", 12_038, 0.48),
        ("kuairand", 7814, 0.68),
        ("taac-25", 17_884, 0.2),
        ("taobao", 540, 1),
        ("merrec", 4405, 0.84),
    ],
)
def test_unimixer_published_schedule_ends_at_expected_temperature(dataset, updates, temperature):
    settings = UniMixerSettings(**UniMixer.paper_settings[dataset])
    assert settings.compute_temperature(updates, updates) == pytest.approx(temperature, abs=0.005)


@pytest.mark.parametrize(
    ("curve", "after_a_quarter"),
    [("linear", 0.7625), ("cosine", 0.05 + 0.95 * (1 + math.sqrt(0.5)) / 2), ("geometric", 0.05**0.25)],
)
@pytest.mark.parametrize("updates", [100, 70_000])
def test_unimixer_default_schedule_scales_with_total_updates(curve, after_a_quarter, updates):
    settings = UniMixerSettings(anneal_curve=curve)
    temperatures = [settings.compute_temperature(updates * percent // 100, updates) for percent in (1, 10, 30, 90, 100)]
    assert temperatures == pytest.approx([1, 1, after_a_quarter, 0.05, 0.05])


def test_unimixer_zero_anneal_updates_give_step_schedule():
    settings = UniMixerSettings(hold_updates=3, anneal_updates=0)
    assert [settings.compute_temperature(update, 9) for update in (3, 4)] == pytest.approx([1, 0.05])


@pytest.mark.parametrize("overrides", [{"anneal_updates": 100}, {"end_temperature": 1}], ids=str)
def test_unimixer_rejects_unused_schedule_setting(overrides):
    with pytest.raises(UniRankError, match="'anneal_fraction' would have no effect"):
        measure_published_cost("unimixer", anneal_fraction=0.5, **overrides)


def test_unimixer_saves_latest_temperature(tmp_path):
    ranker = build_tiny_ranker("unimixer")
    ranker.model.begin_update(50, 100)
    ranker.save(tmp_path / "weights.pt")
    assert Ranker.load(tmp_path / "weights.pt").model.temperature.item() == pytest.approx(0.525)


def test_unimixer_caches_mixing_matrices_until_state_changes(monkeypatch):
    model = randomize_weights(Recipe.resolve("unimixer", TINY_SETTINGS | {"depth": 1}, 0).build_model(SCHEMA))
    inputs, calls = build_random_inputs(model.layout, [6, 2]), []
    monkeypatch.setattr(
        "unirank.models.unimixer.apply_sinkhorn", lambda *args: calls.append(1) or apply_sinkhorn(*args)
    )
    for change_state in (
        lambda: None,
        lambda: model.begin_update(9, 10),
        lambda: model.layers[0].mixer.left.data.mul_(2),
    ):
        change_state()
        expected = model(inputs)
        calls.clear()
        with torch.no_grad():
            assert all(torch.equal(model(inputs), expected) for _ in range(3))
        assert len(calls) == 2
