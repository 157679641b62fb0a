import pytest
import torch

from tests import reference
from tests.models.support import build_tiny_model, measure_published_cost
from tests.support import assert_same_function
from unirank.errors import UniRankError
from unirank.training.checks import build_random_inputs


def test_mixformer_cost_matches_published_counts():
    cost = measure_published_cost("mixformer")
    assert (cost.nominal_dense_parameters, cost.dense_parameters) == (23_301_638, 23_301_638 - 3072)
    assert (round(cost.nominal_flops / 2e6, 1), round(cost.flops / 2e6, 1)) == (415.6, 259.8)
    assert measure_published_cost("mixformer", "taac-25").nominal_dense_parameters == 23_132_674


def test_mixformer_history_slot_costs_only_attention_and_event_macs():
    per_event = 96 * 256 + 3 * 12 * 256**2
    assert measure_published_cost("mixformer", length=101).flops - measure_published_cost("mixformer").flops == 2 * (
        per_event + 3 * 2 * 4 * 256
    )


def compute_reference_logits(model, request, target, history, mask):
    T, D = model.settings.tokens, model.settings.width
    Z = reference.tokenize(model.tokenizer, "chunk", torch.cat([request, target], dim=1), T)
    S = reference.linear(model.embed, history)
    for layer in model.layers:
        Z = Z + reference.mix_tokens(reference.norm(layer.mix_norm, Z))
        Z = Z + reference.gated_feed_forward(layer.query_network, reference.norm(layer.query_norm, Z))
        S = S + reference.gated_feed_forward(layer.event_network, reference.norm(layer.event_norm, S))
        dead_bias = torch.arange(T * D).cos()
        keys = (reference.linear(layer.key, S) + dead_bias).chunk(T, 2)
        values = reference.linear(layer.value, S).chunk(T, 2)
        Z = Z + torch.cat(
            [reference.attention(Z[:, [i]], keys[i], values[i], 1, mask[:, None]) for i in range(T)], dim=1
        )
        Z = Z + reference.gated_feed_forward(layer.output_network, reference.norm(layer.output_norm, Z))
    return reference.towers(model.towers, Z.mean(1))


@pytest.mark.parametrize("settings", [{}, {"tokens": 3}, {"tokens": 1, "depth": 1}, {"length": 0}], ids=str)
def test_mixformer_matches_reference_implementation(settings):
    model = build_tiny_model("mixformer", **settings)
    assert_same_function(model, compute_reference_logits, build_random_inputs(model.layout, [6, 0, 3, 1, 6]))


def test_mixformer_rejects_heads_setting():
    with pytest.raises(UniRankError, match="heads"):
        build_tiny_model("mixformer", heads=2)


def test_mixformer_scores_are_invariant_to_event_order():
    model = build_tiny_model("mixformer")
    inputs = build_random_inputs(model.layout, [6, 6])
    torch.testing.assert_close(model(inputs._replace(history=inputs.history.flip(1))), model(inputs))
