import pytest
import torch

from tests import reference
from tests.models.support import measure_published_cost
from tests.support import SCHEMA, TINY_SETTINGS, assert_same_function, build_random_buffer, build_tiny_ranker
from unirank.errors import UniRankError
from unirank.training.checks import build_random_inputs, randomize_weights
from unirank.training.recipe import Recipe

LOCAL_ATTENTION = {"window": 2, "global_rows": 2}


def test_ultrahstu_cost_matches_published_counts():
    cost = measure_published_cost("ultrahstu")
    assert cost.dense_parameters == cost.nominal_dense_parameters == 5_908_230
    assert cost.embedding_parameters == 513_100_112
    assert (cost.nominal_flops, cost.flops) == pytest.approx((2 * 482.4e6, 2 * 346.4e6), abs=1e5)


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"depth": 1}, [102]),
        ({"uncut_layers": 1, "kept_share": 0.25, "heads": 4}, [102, 26, 26]),
        ({"uncut_layers": 3}, [102, 102, 102]),
        ({"length": 0}, [2, 2, 2]),
    ],
    ids=str,
)
def test_ultrahstu_nominal_cost_matches_formula(settings, rows):
    D = 256
    macs = (496 + 80 * (rows[0] - 1)) * D + sum(N * (28 * D * D + 2 * N * D) for N in rows) + 6 * (128 * D + 8256)
    assert measure_published_cost("ultrahstu", **settings).nominal_flops == 2 * macs


@pytest.mark.parametrize(
    ("settings", "attention_ranges", "untruncated_layers", "truncated_length"),
    [
        (LOCAL_ATTENTION | {"depth": 3}, [(2, 2), (2, 2), (1, 1)], 2, 3),
        (LOCAL_ATTENTION | {"depth": 3, "later_window": 3, "later_global_rows": 0}, [(2, 2), (3, 0), (1, 1)], 2, 3),
        (
            LOCAL_ATTENTION | {"depth": 3, "uncut_layers": 1, "kept_share": 0.9, "heads": 1},
            [(2, 2), (2, 2), (1, 1)],
            1,
            6,
        ),
        (LOCAL_ATTENTION | {"uncut_layers": 2}, [(2, 2), (1, 1)], 2, None),
        ({"window": 1, "global_rows": 0, "kept_share": 1}, [(1, 0), (1, 1)], 1, 7),
        ({"kept_share": 0.01}, [(32, 20), (16, 10)], 1, 1),
        ({"depth": 1}, [(16, 10)], 1, None),
        ({"length": 0}, [(32, 20), (16, 10)], 1, 1),
    ],
    ids=str,
)
def test_ultrahstu_matches_reference_implementation(settings, attention_ranges, untruncated_layers, truncated_length):
    recipe = Recipe.resolve("ultrahstu", TINY_SETTINGS | settings, 0)
    architecture = recipe.architecture

    def encode_sample(model, request, target, events):
        V, item_width = torch.cat([events, target[None]]), len(SCHEMA.item) * architecture.embedding_width
        rows = reference.project(model.event_projector, [V[:, :item_width] + V[:, item_width:]])[:, 0]
        X = torch.cat([reference.project(model.request_projector, [request[None]])[0], rows])
        for layer_index, (layer, (window, global_rows)) in enumerate(zip(model.layers, attention_ranges, strict=True)):
            if layer_index == untruncated_layers:
                X = torch.cat([X[:1], X[1:][-truncated_length:]])
            i, j = torch.arange(len(X))[:, None], torch.arange(len(X))
            gate, q, k, v = reference.feed_forward(layer, reference.norm(layer.input_norm, X), reference.silu).chunk(
                4, dim=1
            )
            A = reference.attention(
                q, k, v, architecture.heads, (j <= i) & ((j == 0) | (i - j < window) | (i >= len(X) - global_rows))
            )
            gated = reference.norm(layer.attention_norm, A) * reference.silu(gate)
            X = X + reference.feed_forward(layer.feed_forward, gated, reference.silu)
        return X[-1]

    def compute_reference_logits(model, request, target, history, mask):
        encoded = [encode_sample(model, request[i], target[i], history[i, mask[i]]) for i in range(5)]
        return reference.towers(model.towers, torch.stack(encoded))

    model = randomize_weights(recipe.build_model(SCHEMA))
    assert_same_function(model, compute_reference_logits, build_random_inputs(model.layout, [6, 0, 3, 1, 6]))


def test_ultrahstu_action_embedding_is_as_wide_as_item_fields():
    ranker, batch = build_tiny_ranker("ultrahstu"), build_random_buffer().gather_batch(torch.arange(29), 6)
    inputs, _ = ranker.embeddings(batch)
    actions = ranker.embeddings.weights[1]
    assert actions.shape == (9, 8)
    assert torch.equal(inputs.events[:, 8:], actions[batch.events[:, -1]])
    assert not inputs.target[:, 8:].any()


@pytest.mark.parametrize(
    "settings",
    [
        {"uncut_layers": 3},
        {"kept_share": 0},
        {"kept_share": 0.25, "uncut_layers": 2},
        {"window": 8, "depth": 1},
        {"later_global_rows": 5},
        {"heads": 3},
    ],
    ids=str,
)
def test_ultrahstu_rejects_invalid_settings(settings):
    with pytest.raises(UniRankError, match=next(iter(settings))):
        Recipe.resolve("ultrahstu", TINY_SETTINGS | settings, 0)
