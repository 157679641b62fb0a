import pytest
import torch

from tests.models.support import measure_published_cost
from tests.support import SCHEMA, assert_same_function
from unirank.errors import UniRankError
from unirank.training.checks import build_random_inputs, randomize_weights
from unirank.training.recipe import Recipe


def test_lr_has_one_weight_per_value_and_task():
    cost = measure_published_cost("lr")
    assert (cost.dense_parameters, cost.embedding_parameters) == (6, 6 * 32_068_497)


def test_lr_matches_reference_implementation():
    def compute_reference_logits(model, request, target, history, mask):
        return torch.stack([request[:, k::3].sum(1) + target[:, k::3].sum(1) + model.bias[k] for k in range(3)], dim=1)

    model = randomize_weights(Recipe.resolve("lr", {}, 0).build_model(SCHEMA))
    assert model.layout.length == 0
    assert_same_function(model, compute_reference_logits, build_random_inputs(model.layout, [0, 0, 0]))


@pytest.mark.parametrize("name", ["width", "depth", "length", "embedding_width"])
def test_lr_rejects_size_settings(name):
    with pytest.raises(UniRankError, match=name):
        measure_published_cost("lr", **{name: 8})
