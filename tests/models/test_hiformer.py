import math

import pytest
import torch
from torch.nn import functional as F

from tests import reference
from tests.models.support import measure_published_cost
from tests.support import SCHEMA, TINY_SETTINGS, assert_same_function
from unirank.data.published import PUBLISHED_SCHEMAS
from unirank.errors import UniRankError
from unirank.training.checks import build_random_inputs, randomize_weights
from unirank.training.recipe import Recipe


def test_hiformer_cost_matches_published_counts():
    cost = measure_published_cost("hiformer")
    assert (cost.nominal_dense_parameters, cost.dense_parameters) == (97_010_182, 82_886_918)
    assert (cost.nominal_flops, cost.flops) == (2 * 105_463_680, 2 * 84_137_088)


def test_hiformer_nominal_cost_matches_formula_with_one_layer():
    cost = measure_published_cost("hiformer", depth=1, width=32, rank=5, expansion=3)
    (fields, T, D, rank, expansion) = (43, 49, 32, 5, 3)
    attention, towers = 2 * 101 * 96 * D + 200 * D, 6 * (128 * D + 128 * 64 + 64)
    layer = 6 * T * D * rank + 2 * T * T * D + 2 * T * expansion * D * D
    assert cost.nominal_flops == 2 * (attention + fields * 16 * D + layer + towers)


@pytest.mark.parametrize(
    "settings", [{}, {"depth": 1}, {"depth": 3, "heads": 4}, {"length": 0}, {"activation": "silu"}], ids=str
)
def test_hiformer_matches_reference_implementation(settings):
    recipe = Recipe.resolve("hiformer", TINY_SETTINGS | {"rank": 5} | settings, 0)
    architecture = recipe.architecture

    def compute_reference_logits(model, request, target, history, mask):
        features = torch.cat(
            [request, target, reference.target_attention(model.attention, target, history, mask)], dim=1
        )
        fields = reference.tokenize(model.tokenizer, "field", features, None, architecture.embedding_width)
        X = torch.cat([fields, model.task_tokens.expand(len(features), -1, -1)], dim=1)
        for layer in model.layers:
            y = reference.norm(layer.attention_norm, X).flatten(1)
            # The unallocated query weights get arbitrary values.
            query_up = F.pad(layer.query_up.weight, (0, 0, y.shape[1] - len(layer.query_up.weight), 0), value=0.7)
            Q = y @ layer.query_down.weight.T @ query_up.T
            K = y @ layer.key_down.weight.T @ layer.key_up.weight.T
            V = y @ layer.value_down.weight.T @ layer.value_up.weight.T
            X = X + reference.attention(Q.view_as(X), K.view_as(X), V.view_as(X), architecture.heads)
            if layer is model.layers[-1]:
                X = X[:, fields.shape[1] :]
            X = X + reference.feed_forward(layer.feed_forward, reference.norm(layer.feed_forward_norm, X))
        return reference.towers(model.towers, X)

    model = randomize_weights(recipe.build_model(SCHEMA))
    assert_same_function(model, compute_reference_logits, build_random_inputs(model.layout, [6, 0, 3, 1, 6]))


@pytest.mark.parametrize("init", ["stack", "ordinary"])
def test_hiformer_pruned_layer_is_initialized_at_unpruned_scale(init):
    torch.manual_seed(0)
    recipe = Recipe.resolve("hiformer", {"width": 32, "init": init}, 0)
    unpruned, pruned = recipe.build_model(PUBLISHED_SCHEMAS["kuairand"]).layers
    assert unpruned.query_up.weight.std().item() == pytest.approx(math.sqrt(2 / (32 + 49 * 32)), rel=0.03)
    for name, weight in pruned.named_parameters():
        assert weight.std().item() == pytest.approx(unpruned.get_parameter(name).std().item(), rel=0.03), name


def test_hiformer_rejects_heads_that_do_not_divide_width():
    with pytest.raises(UniRankError, match="'heads'"):
        measure_published_cost("hiformer", heads=3)
