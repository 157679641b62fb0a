import dataclasses

import pytest
import torch

from tests import reference
from tests.models.support import measure_published_cost
from tests.support import SCHEMA, TINY_SETTINGS, assert_same_function, build_random_buffer, build_tiny_ranker
from unirank.errors import UniRankError
from unirank.training.checks import build_random_inputs, randomize_weights
from unirank.training.recipe import Recipe

GROUPS = ("fields", "history", "tasks")
FEW_PATTERNS = dataclasses.replace(SCHEMA, label_patterns=(0b011, 0b000, 0b101))


def test_infnet_flops_match_published_model():
    cost = measure_published_cost("infnet")
    assert (cost.nominal_flops, cost.flops) == pytest.approx((2 * 111.4e6, 2 * 47.5e6), abs=1e5)


@pytest.mark.parametrize(
    ("dataset", "dead_count"),
    {
        "qk-video": 3_678_464,
        "kuairand": 4_202_752,
        "taac-25": 3_154_176,
        "taobao": 3_678_464,
        "merrec": 3_940_608,
    }.items(),
)
def test_infnet_dead_parameter_count_matches_for_each_dataset(dataset, dead_count):
    cost = measure_published_cost("infnet", dataset)
    assert cost.nominal_dense_parameters - cost.dense_parameters == dead_count


@pytest.mark.parametrize("settings", [{"depth": 1}, {"length": 5, "field_hubs": 40, "shared_hubs": 0}], ids=str)
def test_infnet_nominal_cost_matches_formula(settings):
    architecture = Recipe.resolve("infnet", settings, 256_000_000).architecture
    D, expansion, depth, L, K, fields, event = 256, 4, architecture.depth, architecture.length, 6, 37, 96
    hubs, tokens = architecture.field_hubs + 2 * K + architecture.shared_hubs, fields + L + K
    inputs = (K + 1) * (event + 1) + fields * 19 + architecture.field_hubs * 595 + K + architecture.shared_hubs
    layer = 18 * D * D + 18 * D + (hubs + 6) * expansion * D * D + 3 * (expansion + 4) * D
    layer_macs = (2 * tokens + 4 * hubs + (hubs + 6) * expansion) * D * D + 2 * hubs * tokens * D
    macs = ((K + 1) * L * event + (1 + architecture.field_hubs) * 592) * D + depth * layer_macs + K * (128 * D + 8256)
    cost = measure_published_cost("infnet", **settings)
    assert (cost.nominal_dense_parameters, cost.nominal_flops) == (inputs * D + depth * layer + 247_302, 2 * macs)


@pytest.mark.parametrize("schema", [SCHEMA, FEW_PATTERNS], ids=["all patterns", "few patterns"])
@pytest.mark.parametrize(
    "settings", [{}, {"depth": 3, "length": 14}, {"depth": 1}, {"shared_hubs": 0}, {"length": 0}], ids=str
)
def test_infnet_matches_reference_implementation(settings, schema):
    recipe = Recipe.resolve("infnet", TINY_SETTINGS | settings, 0)
    architecture, model = recipe.architecture, randomize_weights(recipe.build_model(schema))
    inputs = build_random_inputs(model.layout, [architecture.length, 0, 3, 1, 6])

    def compute_history_hub(task, history, mask):
        event = (history[:, :, None] == inputs.events).all(3).int().argmax(2)
        patterns = torch.tensor([0, *schema.actions])[inputs.actions[event]]
        rows = reference.token_linear(model.history_hubs.project, task, history)
        positive_mask = mask & (patterns & 2**task > 0)
        return torch.stack(
            [
                sample_rows[sample_mask].sum(0) / max(sample_mask.sum(), 1)
                for sample_rows, sample_mask in zip(rows, positive_mask, strict=True)
            ]
        )

    def compute_reference_logits(model, request, target, history, mask):
        x = torch.cat([request, target], dim=1)
        tokens = {
            "fields": reference.tokenize(model.tokenizer, "field", x, None, architecture.embedding_width),
            "history": reference.linear(model.event_tokens, history),
            "tasks": model.task_tokens.repeat(len(x), 1, 1),
        }
        hubs = {"tasks": tokens["tasks"]}
        if architecture.shared_hubs:
            hubs["tasks"] = torch.cat([tokens["tasks"], model.shared_hubs.repeat(len(x), 1, 1)], dim=1)
        if architecture.depth > 1:
            hubs["fields"] = reference.tokenize(model.field_hubs, "auto", x, architecture.field_hubs)
            hubs["history"] = torch.stack([compute_history_hub(task, history, mask) for task in range(3)], dim=1)
        for layer in model.layers:
            keys = {
                source: reference.linear(layer.sources[source].key, tokens[source]) + 0.3 for source in GROUPS
            }  # any key bias cancels
            values = {source: reference.linear(layer.sources[source].value, tokens[source]) for source in GROUPS}
            for group, update in layer.updates.items():
                q = reference.linear(layer.queries[group], hubs[group])
                attended = [
                    reference.attention(
                        q,
                        keys[source],
                        values[source],
                        1,
                        mask[:, None] if source == "history" else None,
                    )
                    for source in GROUPS
                ]
                hubs[group] = reference.norm(
                    update.hub_norm, hubs[group] + reference.linear(update.fuse, torch.cat(attended, dim=2))
                )
                modulation = reference.feed_forward(update, hubs[group].flatten(1), torch.relu)[:, None]
                alpha, beta = modulation[..., : architecture.width], modulation[..., architecture.width :]
                tokens[group] = reference.norm(update.token_norm, tokens[group] * (1 + alpha.sigmoid()) + beta)
        return reference.towers(model.towers, tokens["tasks"])

    assert_same_function(model, compute_reference_logits, inputs)


def test_infnet_history_hubs_pool_by_batch_labels():
    ranker, batch = build_tiny_ranker("infnet"), build_random_buffer().gather_batch(torch.arange(29), 6)
    inputs, _ = ranker.embeddings(batch)
    patterns = (batch.events[batch.history, -1] - 1).clamp(min=0)
    has_positive = torch.stack([(patterns & 2**task > 0).any(1) for task in range(3)], dim=1)
    assert torch.equal(ranker.model.history_hubs(inputs).any(2), has_positive)


def test_infnet_scores_are_invariant_to_event_order():
    model = randomize_weights(Recipe.resolve("infnet", TINY_SETTINGS, 0).build_model(SCHEMA))
    inputs = build_random_inputs(model.layout, [6, 6])
    torch.testing.assert_close(model(inputs._replace(history=inputs.history.flip(1))), model(inputs))


def test_infnet_rejects_field_hubs_with_one_layer():
    with pytest.raises(UniRankError, match="field_hubs"):
        Recipe.resolve("infnet", {"depth": 1, "field_hubs": 2}, 0)
