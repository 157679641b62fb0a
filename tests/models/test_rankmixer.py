import pytest
import torch

from tests import reference
from tests.models.support import measure_published_cost
from tests.support import SCHEMA, TINY_SETTINGS, assert_same_function
from unirank.training.checks import build_random_inputs, randomize_weights
from unirank.training.recipe import Recipe


def test_rankmixer_cost_matches_published_counts():
    cost = measure_published_cost("rankmixer")
    assert (cost.dense_parameters, cost.embedding_parameters) == (3_682_822, 513_095_952)
    assert (cost.nominal_flops, cost.flops) == (2 * 8_583_552, 2 * 3_605_632)


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"tokenizer": "auto"}, 4_211_206),
        ({"tokenizer": "random"}, 3_682_822),
        ({"tokenizer": "field", "width": 128}, 8_807_942),
        ({"depth": 2, "width": 32}, 143_750),
        ({"depth": 2, "width": 512}, 9_403_910),
        ({"depth": 6}, 6_840_838),
    ],
)
def test_rankmixer_parameter_counts_match_published_variants(settings, count):
    assert measure_published_cost("rankmixer", **settings).dense_parameters == count


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tokens": 3},
        {"length": 0},
        {"tokenizer": "auto"},
        {"tokenizer": "field"},
        {"tokenizer": "random"},
        {"tokenizer": "random", "tokens": 5},
        *({"activation": name} for name in reference.ACTIVATIONS),
    ],
    ids=str,
)
def test_rankmixer_matches_reference_implementation(settings):
    recipe = Recipe.resolve("rankmixer", TINY_SETTINGS | settings, 0)
    architecture = recipe.architecture

    def compute_reference_logits(model, request, target, history, mask):
        features = torch.cat(
            [request, target, reference.target_attention(model.attention, target, history, mask)], dim=1
        )
        X = reference.tokenize(
            model.tokenizer, architecture.tokenizer, features, architecture.tokens, architecture.embedding_width
        )
        for layer in model.layers:
            X = X + reference.mix_tokens(reference.norm(layer.mixer_norm, X))
            X = X + reference.feed_forward(layer.feed_forward, reference.norm(layer.feed_forward_norm, X))
        return reference.towers(model.towers, X.mean(1))

    model = randomize_weights(recipe.build_model(SCHEMA))
    assert_same_function(model, compute_reference_logits, build_random_inputs(model.layout, [6, 0, 3, 1, 6]))
