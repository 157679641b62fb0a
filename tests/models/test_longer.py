import pytest
import torch

from tests import reference
from tests.models.support import build_tiny_model, measure_published_cost
from tests.support import assert_same_function
from unirank.errors import UniRankError
from unirank.training.checks import build_random_inputs


def build_tiny_longer(**settings):
    return build_tiny_model("longer", **({"group_size": 3, "recent_events": 4} | settings))


def test_longer_cost_matches_published_counts():
    cost = measure_published_cost("longer")
    assert cost.nominal_dense_parameters == cost.dense_parameters == 11_772_422
    assert (round(cost.nominal_flops / 2e6, 1), round(cost.flops / 2e6, 1)) == (199.6, 186.5)


def merge_group(merge, Y, valid):
    q, k, v = (reference.linear(projection, Y) for projection in (merge.query, merge.key, merge.value))
    A = reference.attention(q, k, v, 1, valid[:, None]) * valid[..., None]
    return reference.feed_forward(merge, A.flatten(1), torch.relu)


def apply_block(module, X, sources, attention_mask):
    Y, sources = reference.norm(module.norm, X), reference.norm(module.norm, sources)
    q = reference.linear(module.query, Y)
    k = reference.linear(module.key, sources)
    v = reference.linear(module.value, sources)
    return X + reference.feed_forward(
        module.feed_forward, reference.attention(q, k, v, module.heads, attention_mask), torch.relu
    )


def compute_reference_logits(model, request, target, history, mask):
    T, group_size, recent_events = model.settings.tokens, model.settings.group_size, model.settings.recent_events
    Z = reference.tokenize(model.tokenizer, "auto", torch.cat([request, target], dim=1), T)
    S = reference.linear(model.embed, history)
    groups = list(
        zip(reference.norm(model.merge.norm, S).split(group_size, dim=1), mask.split(group_size, dim=1), strict=True)
    )
    merged = torch.stack([merge_group(model.merge, Y, valid) for Y, valid in groups], dim=1)
    feature_mask = mask.new_ones(len(mask), T)
    source_mask = torch.cat([*(valid.any(1, keepdim=True) for _, valid in groups), feature_mask], dim=1)
    X, valid = torch.cat([S[:, -recent_events:], Z], dim=1), torch.cat([mask[:, -recent_events:], feature_mask], dim=1)
    X = apply_block(model.cross, X, torch.cat([merged, Z], dim=1), source_mask[:, None])
    for layer in model.layers:
        X = apply_block(
            layer, X, X, (torch.arange(recent_events + T) <= torch.arange(recent_events + T)[:, None]) & valid[:, None]
        )
    return reference.towers(model.towers, (X * valid[..., None]).flatten(1))


@pytest.mark.parametrize(
    "settings",
    [{}, {"group_size": 2, "recent_events": 6, "heads": 4}, {"group_size": 6, "recent_events": 1, "depth": 1}],
    ids=str,
)
def test_longer_matches_reference_implementation(settings):
    model = build_tiny_longer(**settings)
    assert_same_function(model, compute_reference_logits, build_random_inputs(model.layout, [6, 0, 3, 1, 5]))


@pytest.mark.parametrize(
    "settings", [{"heads": 3}, {"group_size": 4}, {"group_size": 1}, {"recent_events": 7}, {"length": 0}], ids=str
)
def test_longer_rejects_invalid_settings(settings):
    with pytest.raises(UniRankError, match=next(iter(settings))):
        build_tiny_longer(**settings)
