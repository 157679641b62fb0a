import pytest
import torch

from tests import reference
from tests.models.support import measure_published_cost
from tests.support import SCHEMA, TINY_SETTINGS, assert_same_function
from unirank.errors import UniRankError
from unirank.training.checks import build_random_inputs, randomize_weights
from unirank.training.recipe import Recipe


def test_tokenmixer_cost_matches_published_counts():
    cost = measure_published_cost("tokenmixer")
    assert (cost.dense_parameters, cost.embedding_parameters) == (12_907_094, 513_095_952)
    assert (cost.nominal_flops, cost.flops) == (2 * 17_785_024, 2 * 12_807_104)


@pytest.mark.parametrize(
    "settings", [{}, {"tokens": 3}, {"tokens": 9, "depth": 1}, {"length": 0}, {"activation": "mish"}], ids=str
)
def test_tokenmixer_matches_reference_implementation(settings):
    recipe = Recipe.resolve("tokenmixer", TINY_SETTINGS | settings, 0)
    token_count = recipe.architecture.tokens

    def compute_reference_logits(model, request, target, history, mask):
        features = torch.cat(
            [request, target, reference.target_attention(model.attention, target, history, mask)], dim=1
        )
        X = torch.cat(
            [
                reference.project(model.global_tokenizer, [features]),
                reference.tokenize(model.tokenizer, "chunk", features, token_count),
            ],
            1,
        )
        while X.shape[2] % (token_count + 1):
            X = torch.cat([X, torch.zeros_like(X[..., :1])], dim=2)
        for layer in model.layers:
            X = X + reference.mix_tokens(
                reference.gated_feed_forward(layer.mixer[1], reference.mix_tokens(reference.norm(layer.mixer_norm, X)))
            )
            X = X + reference.gated_feed_forward(layer.feed_forward, reference.norm(layer.feed_forward_norm, X))
        return reference.towers(model.towers, X.mean(1))

    model = randomize_weights(recipe.build_model(SCHEMA))
    assert_same_function(model, compute_reference_logits, build_random_inputs(model.layout, [6, 0, 3, 1, 6]))


def test_tokenmixer_rejects_tokenizer_setting():
    with pytest.raises(UniRankError, match="tokenizer"):
        measure_published_cost("tokenmixer", tokenizer="auto")
