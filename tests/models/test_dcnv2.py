import pytest
import torch

from tests import reference
from tests.models.support import measure_published_cost
from tests.support import SCHEMA, TINY_SETTINGS, assert_same_function
from unirank.training.checks import build_random_inputs, randomize_weights
from unirank.training.recipe import Recipe


@pytest.mark.parametrize(
    ("settings", "cross_weights", "tower_input_width"),
    [({}, 688 * 688, 688 + 256), ({"rank": 32, "structure": "stacked"}, 2 * 688 * 32, 256)],
)
def test_dcnv2_cost_matches_formula(settings, cross_weights, tower_input_width):
    cost, mlp_weights = measure_published_cost("dcnv2", **settings), 688 * 256 + 2 * 256 * 256
    assert cost.dense_parameters == 3 * (cross_weights + 688) + mlp_weights + 3 * 256 + 6 * (
        128 * tower_input_width + 8449
    )
    assert (
        cost.nominal_flops
        == cost.flops
        == 2 * (100 * 96 + 3 * cross_weights + mlp_weights + 6 * (128 * tower_input_width + 128 * 64 + 64))
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rank": 3},
        {"structure": "stacked"},
        {"structure": "stacked", "rank": 3, "depth": 1, "cross_depth": 1},
        {"length": 0},
    ],
    ids=str,
)
def test_dcnv2_matches_reference_implementation(settings):
    recipe = Recipe.resolve("dcnv2", TINY_SETTINGS | settings, 0)
    stacked = recipe.architecture.structure == "stacked"

    def compute_reference_logits(model, request, target, history, mask):
        means = [events[valid].sum(0) / max(valid.sum(), 1) for events, valid in zip(history, mask, strict=True)]
        x = x0 = torch.cat([request, target, torch.stack(means)], dim=1)
        for layer in model.crosses:
            W = layer.up.weight @ layer.down.weight if recipe.architecture.rank else layer.up.weight
            x = x0 * (x @ W.T + layer.up.bias) + x
        hidden = x if stacked else x0
        for layer in model.deep:
            hidden = reference.linear(layer.linear, hidden).relu()
        return reference.towers(model.towers, hidden if stacked else torch.cat([x, hidden], dim=1))

    model = randomize_weights(recipe.build_model(SCHEMA))
    assert_same_function(model, compute_reference_logits, build_random_inputs(model.layout, [6, 0, 3, 1, 6]))
