import pytest
import torch

from tests import reference
from tests.support import SCHEMA, TINY_SETTINGS, assert_same_function
from unirank.data.published import PUBLISHED_SCHEMAS
from unirank.errors import UniRankError
from unirank.training.checks import build_random_inputs, randomize_weights
from unirank.training.cost import measure_cost
from unirank.training.recipe import Recipe


def test_est_cost_matches_published_counts():
    cost = measure_cost(Recipe.resolve("est", {}, 256_000_000), PUBLISHED_SCHEMAS["kuairand"])
    assert cost.dense_parameters == cost.nominal_dense_parameters == 82_586_630
    assert cost.flops == cost.nominal_flops == pytest.approx(2 * 285.2e6, abs=1e5)


@pytest.mark.parametrize("settings", [{}, {"heads": 1, "expansion": 1}, {"depth": 1}, {"length": 0}], ids=str)
def test_est_matches_reference_implementation(settings):
    recipe = Recipe.resolve("est", TINY_SETTINGS | settings, 0)
    architecture = recipe.architecture

    def compute_reference_logits(model, request, target, history, mask):
        Z = reference.tokenize(
            model.tokenizer, "field", torch.cat([request, target], dim=1), None, architecture.embedding_width
        )
        S = reference.linear(model.event_tokens, history)
        for layer in model.layers:
            q = reference.linear(layer.query, reference.norm(layer.attention_norm, Z))
            Y = reference.norm(layer.attention_norm, S)
            A = reference.attention(
                q, reference.linear(layer.key, Y), reference.linear(layer.value, Y), architecture.heads, mask[:, None]
            )
            Z = Z + reference.linear(layer.output, A)
            Z = Z + reference.feed_forward(
                layer.field_feed_forward, reference.norm(layer.feed_forward_norm, Z), torch.relu
            )
            S = S + reference.feed_forward(
                layer.event_feed_forward, reference.norm(layer.feed_forward_norm, S), torch.relu
            )
        mean = torch.stack([rows[valid].sum(0) / max(valid.sum(), 1) for rows, valid in zip(S, mask, strict=True)])
        return reference.towers(model.towers, torch.cat([Z.flatten(1), mean], dim=1))

    model = randomize_weights(recipe.build_model(SCHEMA))
    assert_same_function(model, compute_reference_logits, build_random_inputs(model.layout, [6, 0, 3, 1, 6]))


def test_est_scores_are_invariant_to_event_order():
    model = randomize_weights(Recipe.resolve("est", TINY_SETTINGS, 0).build_model(SCHEMA))
    inputs = build_random_inputs(model.layout, [6, 6])
    torch.testing.assert_close(model(inputs._replace(history=inputs.history.flip(1))), model(inputs))


def test_est_rejects_heads_that_do_not_divide_width():
    with pytest.raises(UniRankError, match="heads"):
        Recipe.resolve("est", {"heads": 3}, 0)
