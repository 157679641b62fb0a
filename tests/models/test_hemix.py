import pytest
import torch

from tests import reference
from tests.models.support import measure_published_cost
from tests.support import SCHEMA, TINY_SETTINGS, assert_same_function
from unirank.errors import UniRankError
from unirank.training.checks import build_random_inputs, randomize_weights
from unirank.training.recipe import Recipe


def test_hemix_cost_matches_published_counts():
    cost = measure_published_cost("hemix")
    assert (cost.dense_parameters, cost.embedding_parameters) == (21_027_686, 513_095_952)
    assert (cost.nominal_flops, cost.flops) == (2 * 36_839_808, 2 * 20_772_800)
    assert measure_published_cost("hemix", expansion=2).dense_parameters == 11_572_070


def test_hemix_nominal_cost_matches_formula_with_unequal_segments():
    cost = measure_published_cost(
        "hemix", older_tokens=4, recent_tokens=1, recent_length=30, history_heads=4, width=32, depth=1
    )
    context_count, T, D = 5, 15, 32
    history = 100 * (96 * D + 2 * D * D) + 2 * context_count * 2 * D * D + 2 * (8 * 70 + 2 * 30) * D
    layer, towers = 2 * T * D * 16 + T * 8 * D * D, 6 * (128 * D + 128 * 64 + 64)
    assert cost.nominal_flops == 2 * (context_count * (496 + 96) * D + history + layer + towers)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"older_tokens": 3, "recent_tokens": 1, "recent_length": 5},
        {"heads": 4, "history_heads": 1, "depth": 1},
        {"heads": 1, "history_heads": 4, "recent_length": 1},
        {"width": 12},  # the event width
    ],
    ids=str,
)
def test_hemix_matches_reference_implementation(settings):
    recipe = Recipe.resolve("hemix", TINY_SETTINGS | {"recent_length": 2} | settings, 0)
    architecture = recipe.architecture
    older_tokens, split_index = architecture.older_tokens, architecture.length - architecture.recent_length

    def attend_to_segment(segment, context, projected, mask):
        Q = reference.linear(segment.query, torch.cat([context, segment.learned.expand(len(context), -1, -1)], dim=1))
        K, V = reference.linear(segment.key, projected), reference.linear(segment.value, projected)
        return reference.linear(segment.output, reference.attention(Q, K, V, architecture.history_heads, mask[:, None]))

    def mix_heads(mixer, Y):
        head_outputs = []
        for head, head_slice in enumerate(Y.chunk(architecture.heads, dim=2)):
            hidden = reference.token_linear(mixer.down, head, head_slice.flatten(1)).relu()
            head_outputs.append(reference.token_linear(mixer.up, head, hidden).view(head_slice.shape))
        return torch.cat(head_outputs, dim=2)

    def compute_reference_logits(model, request, target, history, mask):
        context = reference.tokenize(
            model.tokenizer, "auto", torch.cat([request, target], dim=1), older_tokens + architecture.recent_tokens
        )
        projected = reference.linear(model.lift, history) * mask[..., None]
        older_out = attend_to_segment(
            model.older, context[:, :older_tokens], projected[:, :split_index], mask[:, :split_index]
        )
        recent_out = attend_to_segment(
            model.recent, context[:, older_tokens:], projected[:, split_index:], mask[:, split_index:]
        )
        X = torch.cat([recent_out, older_out, context], dim=1)
        for layer in model.layers:
            X = X + mix_heads(layer.mixer, reference.norm(layer.mixer_norm, X))
            X = X + reference.feed_forward(layer.feed_forward, reference.norm(layer.feed_forward_norm, X))
        return reference.towers(model.towers, X.mean(1))

    model = randomize_weights(recipe.build_model(SCHEMA))
    assert_same_function(model, compute_reference_logits, build_random_inputs(model.layout, [6, 0, 3, 1, 2]))


@pytest.mark.parametrize(
    ("name", "value"),
    [("length", 20), ("length", 0), ("recent_length", 0), ("heads", 3), ("history_heads", 3), ("activation", "relu")],
)
def test_hemix_rejects_invalid_settings(name, value):
    with pytest.raises(UniRankError, match=f"'{name}'"):
        measure_published_cost("hemix", **{name: value})
