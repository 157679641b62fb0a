import pytest
import torch

from tests import reference
from tests.models.support import measure_published_cost
from tests.support import SCHEMA, TINY_SETTINGS, assert_same_function
from unirank.training.checks import build_random_inputs, randomize_weights
from unirank.training.recipe import Recipe


def test_din_cost_matches_formula():
    cost = measure_published_cost("din")
    unit, mlp_weights = 4 * 96 * 36 + 36, 688 * 256 + 2 * 256 * 256
    assert cost.dense_parameters == (unit + 2 * 36 + 1) + (mlp_weights + 3 * 2 * 256) + 247_302
    other_macs = 100 * 96 + mlp_weights + 6 * (256 * 128 + 128 * 64 + 64)
    assert cost.nominal_flops == 2 * (100 * unit + other_macs)
    assert cost.flops == 2 * (201 * 96 * 36 + 100 * 36 + other_macs)


@pytest.mark.parametrize("settings", [{}, {"depth": 1, "unit_width": 1}, {"length": 0}], ids=str)
def test_din_matches_reference_implementation(settings):
    def prelu(module, x):
        return torch.where(x > 0, x, module.weight * x)

    def compute_reference_logits(model, request, target, history, mask):
        unit, interest = model.interest, torch.zeros_like(target)
        for event, valid in zip(history.unbind(1), mask.unbind(1), strict=True):
            hidden = prelu(
                unit.activation,
                reference.linear(unit.hidden, torch.cat([event, target, event * target, event - target], dim=1)),
            )
            interest = interest + valid[:, None] * reference.linear(unit.output, hidden) * event
        x = torch.cat([request, target, interest], dim=1)
        for layer in model.deep:
            x = prelu(layer.activation, reference.linear(layer.linear, x))
        return reference.towers(model.towers, x)

    model = randomize_weights(Recipe.resolve("din", TINY_SETTINGS | settings, 0).build_model(SCHEMA))
    assert_same_function(model, compute_reference_logits, build_random_inputs(model.layout, [6, 0, 3, 1, 6]))
