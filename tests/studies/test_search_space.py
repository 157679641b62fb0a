"""Parsing search spaces, and enumerating their grids."""

import dataclasses

import pytest

from tests.studies.support import CLICK_AUC, load_space, plan_search
from tests.support import mark_slow_except
from unirank.errors import UniRankError
from unirank.models.registry import MODELS
from unirank.studies.design.space import SearchSpace
from unirank.studies.search.sampler import propose_params


@pytest.mark.parametrize(
    ("yaml_text", "message"),
    [
        ("tokenz: [2]", "Did you mean 'tokens'"),
        ("tokens: [2, many]", "'tokens' must be an integer"),
        ("tokens: []", "empty list"),
        ("tokens: [[2]]", "must be 1 scalar"),
        ("tokens: [2]\ntokens: [4]", "'tokens' is given twice"),
        ("tokens: [2]\n'tokens, width': [[4, 8]]", "'tokens' is given twice"),
        ("learning_rate: {low: 1, high: 0.1}", "'low' below 'high'"),
        ("learning_rate: {low: 0, high: 1, log: true}", "above 0"),
        ("learning_rate: {min: 0, high: 1}", "Unknown key"),
        ("tokenizer: {low: auto, high: chunk}", "two numbers"),
        ("width: {times: [0]}", "positive numbers"),
        ("tokens: [2", "space.yaml"),
        ("- tokens", "maps settings to values"),
    ],
)
def test_load_rejects_invalid_space(tmp_path, yaml_text, message):
    with pytest.raises(UniRankError, match=message):
        load_space(tmp_path, yaml_text)


def test_grid_has_each_distinct_valid_model_once(tmp_path, small_demo):
    space = load_space(
        tmp_path,
        "tokenizer: [chunk, field, random]\ntokens: [4, 50]\nwidth: {times: [1, 2], grid: [1]}\n"
        "learning_rate: {low: 1e-4, high: 1, grid: [1e-3]}\n'depth, expansion': [[2, 2]]\ndropout: [0, 0.5]",
    )
    plan = plan_search(small_demo, space, settings={"dropout": 0}, search="grid")
    points = [(point["tokenizer"], point["tokens"]) for point in plan.first_variant_plan.grid.values()]
    # `chunk` with 4 tokens is the default trial, `field` ignores `tokens`, and `random` can't make 50 from 43 fields.
    assert points == [("chunk", 50), ("field", 50), ("random", 4)]
    assert plan.trials == 4


@pytest.mark.parametrize("search", ["tpe", "grid"])
def test_plan_rejects_space_without_valid_point(tmp_path, small_demo, search):
    with pytest.raises(UniRankError, match="no combination"):
        plan_search(small_demo, load_space(tmp_path, "width: [63, 65]"), "onetrans", search=search)


def test_grid_rejects_range_without_grid_values(tmp_path, small_demo):
    with pytest.raises(UniRankError, match="A grid needs values for 'dropout'"):
        plan_search(small_demo, load_space(tmp_path, "dropout: {low: 0, high: 0.5}"), search="grid")


@pytest.mark.parametrize("model", mark_slow_except(MODELS, "rankmixer", "ultrahstu"))
def test_every_choice_of_builtin_space_occurs_in_valid_trial(model, small_demo):
    large_manifest = dataclasses.replace(small_demo.manifest, blocks=small_demo.manifest.blocks * 200)
    dataset = dataclasses.replace(small_demo, manifest=large_manifest)
    variant = plan_search(dataset, SearchSpace.load(model), model).first_variant_plan.variant
    assert next(variant.space.iter_grid_points())
    uncovered = {(dimension.names, choice) for dimension in variant.space.dimensions for choice in dimension.choices}
    for params in propose_params(variant.space, "random", CLICK_AUC, 0, []):
        proposed = {(names, choice) for names, choice in uncovered if tuple(params[name] for name in names) == choice}
        if proposed and (recipe := variant.try_build_recipe(params, large_manifest.schema)):
            uncovered -= {(names, choice) for names, choice in proposed if names[0] in recipe.get_settings()}
        if not uncovered:
            break
    assert not uncovered
