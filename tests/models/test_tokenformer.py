import pytest
import torch

from tests import reference
from tests.models.support import measure_published_cost
from tests.support import SCHEMA, TINY_SETTINGS, assert_same_function
from unirank.errors import UniRankError
from unirank.training.checks import build_random_inputs, randomize_weights
from unirank.training.recipe import Recipe


def test_tokenformer_cost_matches_published_counts():
    cost = measure_published_cost("tokenformer")
    assert cost.dense_parameters == cost.nominal_dense_parameters == 3_604_998
    assert (cost.nominal_flops, cost.flops) == pytest.approx((2 * 452.0e6, 2 * 188.4e6), abs=1e5)


@pytest.mark.parametrize(
    "settings", [{"depth": 1}, {"full_layers": 1}, {"full_layers": 3}, {"length": 0}, {"window": 500}], ids=str
)
def test_tokenformer_nominal_cost_matches_formula(settings):
    D, depth, L = 256, settings.get("depth", 3), settings.get("length", 100)
    rows = 31 + L + 3
    macs = (496 + 96 * (L + 1)) * D + depth * rows * (16 * D * D + 2 * rows * D) + 6 * (128 * D + 8256)
    assert measure_published_cost("tokenformer", **settings).nominal_flops == 2 * macs


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({"depth": 3, "window": 4}, [None, None, 4]),
        ({"depth": 3, "full_layers": 1, "window": 2}, [None, 4, 2]),
        ({"depth": 4, "full_layers": 1, "window": 3, "heads": 4}, [None, 12, 6, 3]),
        ({"window": 16}, [None, 16]),
        ({"full_layers": 2}, [None, None]),
        ({"depth": 1}, [None]),
        ({"length": 0}, [None, 16]),
    ],
    ids=str,
)
def test_tokenformer_matches_reference_implementation(settings, windows):
    recipe = Recipe.resolve("tokenformer", TINY_SETTINGS | settings, 0)
    architecture = recipe.architecture

    def encode_sample(model, request, target, events):
        fields = reference.tokenize(model.tokenizer, "field", request[None], None, architecture.embedding_width)[0]
        events = reference.project(model.event_projector, [events])
        target = reference.project(model.target_projector, [target[None]])
        X = torch.cat([fields, model.before_history, events[:, 0], model.before_target, target[0]])
        i, j = torch.arange(len(X))[:, None], torch.arange(len(X))
        for layer, window in zip(model.layers, windows, strict=True):
            if window is None:
                attention_mask = j <= i
            else:
                attention_mask = (j <= i) & (i - j < window) & ((j >= len(fields)) | (i < len(fields)))
            Y = reference.norm(layer.attention_norm, X)
            q, k, v, gate = (
                reference.linear(projection, Y) for projection in (layer.query, layer.key, layer.value, layer.gate)
            )
            X = X + reference.attention(q, k, v, architecture.heads, attention_mask) * gate.sigmoid()
            X = X + reference.gated_feed_forward(layer.feed_forward, reference.norm(layer.feed_forward_norm, X))
        return X[-1]

    def compute_reference_logits(model, request, target, history, mask):
        encoded = [encode_sample(model, request[i], target[i], history[i, mask[i]]) for i in range(5)]
        return reference.towers(model.towers, torch.stack(encoded))

    model = randomize_weights(recipe.build_model(SCHEMA))
    assert_same_function(model, compute_reference_logits, build_random_inputs(model.layout, [6, 0, 3, 1, 6]))


@pytest.mark.parametrize(
    "settings", [{"full_layers": 0}, {"full_layers": 3}, {"window": 8, "full_layers": 2}, {"heads": 3}], ids=str
)
def test_tokenformer_rejects_invalid_settings(settings):
    with pytest.raises(UniRankError, match=next(iter(settings))):
        Recipe.resolve("tokenformer", TINY_SETTINGS | settings, 0)
