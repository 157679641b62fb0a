import pytest
import torch

from tests import reference
from tests.models.support import measure_published_cost
from tests.support import SCHEMA, TINY_SETTINGS, assert_same_function
from unirank.errors import UniRankError
from unirank.training.checks import build_random_inputs, randomize_weights
from unirank.training.recipe import Recipe


def test_ssr_cost_matches_published_counts():
    cost = measure_published_cost("ssr")
    assert (cost.dense_parameters, cost.embedding_parameters) == (3_950_658, 513_095_952)
    assert (cost.nominal_flops, cost.flops) == (2 * 8_849_792, 2 * 3_871_872)


@pytest.mark.parametrize(
    "settings",
    [{}, {"inhibition": 0}, {"tokens": 1, "rounds": 1, "depth": 1}, {"length": 0}, {"activation": "sigmoid"}],
    ids=str,
)
def test_ssr_matches_reference_implementation(settings):
    recipe = Recipe.resolve("ssr", TINY_SETTINGS | settings, 0)

    def compute_reference_logits(model, request, target, history, mask):
        x = torch.cat([request, target, reference.target_attention(model.attention, target, history, mask)], dim=1)
        for layer in model.layers:
            views = []
            for i, y in enumerate(
                reference.project(layer.projectors, [x] * recipe.architecture.tokens).relu().unbind(1)
            ):
                for rate in layer.rates[i]:
                    y = (y - rate * y.mean(1, keepdim=True)).relu()
                views.append(
                    reference.norm(layer.norm, reference.gelu(reference.token_linear(layer.fuse, i, layer.gain[i] * y)))
                )
            x = torch.cat(views, dim=1)
        return reference.towers(model.towers, sum(views) / len(views))

    model = randomize_weights(recipe.build_model(SCHEMA))
    assert_same_function(model, compute_reference_logits, build_random_inputs(model.layout, [6, 0, 3, 1, 6]))


def test_ssr_negative_inhibition_rate_activates_every_channel():
    torch.manual_seed(0)
    layer, x = Recipe.resolve("ssr", {}, 0).build_model(SCHEMA).layers[1], torch.randn(32, 4, 64)
    assert (layer.compute_sparse_views(x) == 0).float().mean().item() == pytest.approx(0.6, abs=0.03)
    layer.rates.detach()[:, -1] = -0.01
    assert (layer.compute_sparse_views(x) > 0).all()


def test_ssr_rejects_expansion_setting():
    with pytest.raises(UniRankError, match="expansion"):
        measure_published_cost("ssr", expansion=2)
