import pytest
import torch

from tests import reference
from tests.models.support import build_tiny_model, measure_published_cost
from tests.support import SCHEMA, TINY_SETTINGS, assert_same_function
from unirank.errors import UniRankError
from unirank.training.checks import build_random_inputs, check_model
from unirank.training.recipe import Recipe


def test_hyformer_cost_matches_published_counts():
    cost = measure_published_cost("hyformer")
    assert (cost.nominal_dense_parameters, cost.dense_parameters) == (7_968_774, 7_968_774 - 1_053_184)
    assert (round(cost.nominal_flops / 2e6, 1), round(cost.flops / 2e6, 1)) == (221.1, 181.8)


@pytest.mark.parametrize(("query_tokens", "T", "H", "L", "depth"), [(1, 4, 8, 7, 1), (4, 2, 1, 0, 2)])
def test_hyformer_nominal_cost_matches_formula(query_tokens, T, H, L, depth):
    D = 256
    layer = (
        10 * L * D**2
        + 2 * L**2 * D
        + 2 * query_tokens * D**2
        + 2 * query_tokens * L * D
        + 4 * (query_tokens + T) * D**2
    )
    macs = L * 96 * D + 592 * D + query_tokens * (592 + D) * D + depth * layer + 6 * (D * 128 + 128 * 64 + 64)
    assert (
        measure_published_cost(
            "hyformer", query_tokens=query_tokens, tokens=T, heads=H, length=L, depth=depth
        ).nominal_flops
        == 2 * macs
    )


def compute_reference_attention(module, queries, sources, mask):
    q, Y = reference.linear(module.query, reference.norm(module.norm, queries)), reference.norm(module.norm, sources)
    dead_bias = torch.arange(Y.shape[2]).cos()
    k, v = reference.linear(module.key, Y) + dead_bias, reference.linear(module.value, Y)
    return reference.linear(module.output, reference.attention(q, k, v, module.heads, mask[:, None]))


def compute_reference_logits(model, request, target, history, mask):
    query_tokens = model.settings.query_tokens
    x = torch.cat([request, target], dim=1)
    S = reference.linear(model.embed, history)
    mean = torch.stack([rows[valid].sum(0) / max(valid.sum(), 1) for rows, valid in zip(S, mask, strict=True)])
    Z = reference.tokenize(model.tokenizer, "chunk", x, model.settings.tokens)
    Q = reference.tokenize(model.query_tokenizer, "auto", torch.cat([x, mean], dim=1), query_tokens)
    for layer in model.layers:
        S = S + compute_reference_attention(layer.encoder, S, S, mask)
        S = S + reference.feed_forward(layer.history_network, S, torch.relu)
        X = torch.cat([Q + compute_reference_attention(layer.decoder, Q, S, mask), Z], dim=1)
        X = X + reference.mix_tokens(reference.norm(layer.mix_norm, X))
        X = X[:, :query_tokens] if layer is model.layers[-1] else X
        X = X + reference.feed_forward(layer.token_network, reference.norm(layer.token_norm, X))
        Q, Z = X[:, :query_tokens], X[:, query_tokens:]
    return reference.towers(model.towers, Q.mean(1))


@pytest.mark.parametrize(
    "settings", [{}, {"query_tokens": 1, "tokens": 3, "heads": 4}, {"depth": 1, "heads": 1}, {"length": 0}], ids=str
)
def test_hyformer_matches_reference_implementation(settings):
    model = build_tiny_model("hyformer", **settings)
    assert_same_function(model, compute_reference_logits, build_random_inputs(model.layout, [6, 0, 3, 1, 6]))


def test_hyformer_passes_check_model_with_three_layers():
    check_model("hyformer", TINY_SETTINGS | {"depth": 3})


def test_hyformer_pruned_layer_is_initialized_at_unpruned_scale():
    first, last = Recipe.resolve("hyformer", TINY_SETTINGS | {"tokens": 60}, 0).build_model(SCHEMA).layers
    assert (len(first.token_network.up.weight), len(last.token_network.up.weight)) == (62, 2)
    assert last.token_network.up.weight.abs().max() <= (6 / (16 * (8 + 62))) ** 0.5


@pytest.mark.parametrize("settings", [{"heads": 3}, {"expansion": 2}], ids=str)
def test_hyformer_rejects_invalid_settings(settings):
    with pytest.raises(UniRankError, match=next(iter(settings))):
        build_tiny_model("hyformer", **settings)


def test_hyformer_scores_are_invariant_to_event_order():
    model = build_tiny_model("hyformer")
    inputs = build_random_inputs(model.layout, [6, 6])
    torch.testing.assert_close(model(inputs._replace(history=inputs.history.flip(1))), model(inputs))
