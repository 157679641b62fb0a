import pytest
import torch

from tests import reference
from tests.models.support import measure_published_cost
from tests.support import SCHEMA, TINY_SETTINGS, assert_same_function
from unirank.data.schema import Field, Schema, Task
from unirank.errors import UniRankError
from unirank.training.checks import build_random_inputs, randomize_weights
from unirank.training.recipe import Recipe


def test_zenith_cost_matches_published_counts():
    cost = measure_published_cost("zenith")
    assert (cost.dense_parameters, cost.embedding_parameters) == (11_430_918, 1_539_208_336)
    assert (cost.nominal_flops, cost.flops) == (2 * 18_981_248, 2 * 12_369_280)


def test_zenith_tables_match_other_models_with_id_width_16():
    assert measure_published_cost("zenith", id_width=16).embedding_parameters == 513_095_952


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"id_width": 4},
        {"id_width": 2, "tokens": 5},
        {"heads": 4, "depth": 1},
        {"length": 0},
        {"activation": "relu"},
    ],
    ids=str,
)
def test_zenith_matches_reference_implementation(settings):
    recipe = Recipe.resolve("zenith", TINY_SETTINGS | {"id_width": 7} | settings, 0)
    architecture = recipe.architecture
    id_width = architecture.id_width

    def compute_reference_logits(model, request, target, history, mask):
        ids = reference.project(model.id_tokenizer, [request[:, :id_width], target[:, :id_width]])
        target, history = (torch.cat([x[..., id_width:], x[..., :id_width]], dim=-1) for x in (target, history))
        pooled = reference.target_attention(model.attention, target, history, mask)
        request_tokens = reference.tokenize(
            model.request_tokenizer, "chunk", request[:, id_width:], architecture.tokens
        )
        item_tokens = reference.tokenize(
            model.item_tokenizer, "chunk", torch.cat([target, pooled], dim=1), architecture.tokens
        )
        X = torch.cat([ids, request_tokens, item_tokens], dim=1)
        for layer in model.layers:
            Y, mixer = reference.norm(layer.mixer_norm, X), layer.mixer
            Q, K, V = (reference.linear(stack, Y) for stack in (mixer.query, mixer.key, mixer.value))
            X = X + reference.linear(mixer.output, reference.attention(Q, K, V, architecture.heads))
            X = X + reference.gated_feed_forward(layer.feed_forward, reference.norm(layer.feed_forward_norm, X))
        return reference.towers(model.towers, X.mean(1))

    model = randomize_weights(recipe.build_model(SCHEMA))
    assert_same_function(model, compute_reference_logits, build_random_inputs(model.layout, [6, 0, 3, 1, 6]))


def test_zenith_accepts_request_with_only_user_id():
    schema = Schema(user=(Field("user_id", 5),), context=(), item=(Field("item_id", 5),), tasks=(Task("click"),))
    model = Recipe.resolve("zenith", TINY_SETTINGS, 0).build_model(schema).double()
    model(build_random_inputs(model.layout, [6, 0])).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_zenith_rejects_heads_that_do_not_divide_width():
    with pytest.raises(UniRankError, match="'heads'"):
        measure_published_cost("zenith", heads=3)
