"""Properties of every registered model."""

import csv

import pytest
import torch

import unirank
from tests.conftest import build_demo_dataset
from tests.models.support import (
    ablate_history,
    assert_learned_from_history,
    get_history_free_auc,
    get_small_settings,
    parametrize_models,
    train_and_get_auc,
)
from tests.support import mark_slow_except
from unirank.data.published import PUBLISHED_SCHEMAS
from unirank.models.registry import MODELS
from unirank.training.checks import SCHEMA, build_random_inputs, check_model, randomize_weights
from unirank.training.cost import measure_cost
from unirank.training.ranker import Ranker
from unirank.training.recipe import Recipe

HISTORY_MODELS = [name for name in MODELS if name != "lr"]
# These learn the history effect from 40,000 rows. Several others need the 200,000 rows of `demo`.
FAST_CONVERGING_MODELS = ("rankmixer", "onetrans", "din")
# These models have weights per history slot, or derive a pruning schedule from the length.
LENGTH_DEPENDENT_MODELS = ("unimixer", "onetrans", "ultrahstu")


@parametrize_models
def test_model_passes_check_model(model):
    check_model(model, get_small_settings(model))


@pytest.mark.parametrize("model", mark_slow_except(MODELS, "onetrans"))
def test_compiled_model_matches_eager(model):
    check_model(model, get_small_settings(model), compiled=True)


@pytest.mark.parametrize("model", [name for name in HISTORY_MODELS if name not in LENGTH_DEPENDENT_MODELS])
def test_scores_are_invariant_to_padding_length(model):
    short, long = (
        Recipe.resolve(model, get_small_settings(model, length=length), 0).build_model(SCHEMA).eval()
        for length in (32, 48)
    )
    long.double().load_state_dict(randomize_weights(short).state_dict())
    inputs = build_random_inputs(short.layout, [32, 0, 13, 1])
    padded = inputs._replace(history=torch.nn.functional.pad(inputs.history, (16, 0)))
    torch.testing.assert_close(long(padded), short(inputs))


@pytest.fixture(scope="module")
def medium_demo(tmp_path_factory):
    """A simulated dataset with enough validation rows for an AUC that varies little with the seed."""
    return build_demo_dataset(tmp_path_factory.mktemp("medium-demo"), 40_000)


def build_demo_ranker(model, dataset):
    settings = get_small_settings(model, width=32, embedding_width=8) | {"batch_size": 128}
    return Ranker(Recipe.resolve(model, settings, 0), dataset.manifest.schema)


@pytest.mark.parametrize("model", mark_slow_except(HISTORY_MODELS, *FAST_CONVERGING_MODELS))
def test_model_learns_demo_from_history(model, request):
    dataset = request.getfixturevalue("medium_demo" if model in FAST_CONVERGING_MODELS else "demo")
    ranker = build_demo_ranker(model, dataset)
    assert_learned_from_history(ranker, train_and_get_auc(ranker, dataset), dataset)


@pytest.mark.parametrize("model", ["lr", "din"])
def test_history_blind_model_learns_demo_but_fails_history_check(model, medium_demo):
    ranker = build_demo_ranker(model, medium_demo)
    ablate_history(ranker.model)
    auc, oracle_auc = train_and_get_auc(ranker, medium_demo), get_history_free_auc(medium_demo)
    assert auc > oracle_auc - 0.05 > 0.6
    with pytest.raises(AssertionError, match="must exceed the history-free oracle"):
        assert_learned_from_history(ranker, auc, medium_demo)


def test_history_check_fails_by_ablation_if_blind_model_exceeds_oracle(medium_demo, monkeypatch):
    ranker = build_demo_ranker("lr", medium_demo)
    auc = train_and_get_auc(ranker, medium_demo)
    monkeypatch.setattr("tests.models.support.get_history_free_auc", lambda dataset: auc - 0.001)
    with pytest.raises(AssertionError, match="with the history ablated"):
        assert_learned_from_history(ranker, auc, medium_demo)


def parse_variant_settings(row):
    """Return the settings in which the published run in `row` differs from the main run."""
    kind, _, value = row["variant"].partition("_")
    if kind == "main":
        return {}
    sizes = {"width": row["token_dim"], "depth": row["num_layers"], "length": row["max_len"]}
    return sizes if kind == "scaling" else sizes | {kind.removeprefix("attention"): value or True}


@pytest.mark.parametrize("model", [name for name in MODELS if name not in ("lr", "din", "dcnv2")])
def test_parameter_counts_match_every_published_log(model, test_data):
    with (test_data / "published" / "runs.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["model"] == model]
    assert sum(row["variant"] == "main" for row in rows) == 5
    for row in rows:
        recipe = Recipe.resolve(model, parse_variant_settings(row), 0, paper=row["dataset"])
        cost = measure_cost(recipe, PUBLISHED_SCHEMAS[row["dataset"]])
        expected = int(row["dense_params"]), int(row["embedding_params"])
        assert (cost.nominal_dense_parameters, cost.embedding_parameters) == expected, row
        assert recipe.training.batch_size == int(row["gpus"]) * int(row["batch_size"]) * int(row["accumulation"])


def test_list_models_counts_parameters_for_published_dataset():
    models_by_name = {model.name: model for model in unirank.list_models("taac-25")}
    assert list(models_by_name) == list(MODELS)
    assert (models_by_name["unimixer"].dense_parameters, models_by_name["zenith"].embedding_parameters) == (
        689_106,
        1_293_008_576,
    )


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("tokenmixer", {"tokenizer": "auto"}, "Unknown tokenmixer setting 'tokenizer'"),
        ("lr", {"width": 8}, "Unknown lr setting 'width'"),
        ("lr", {"checkpointing": True}, "has no layers"),
        ("rankmixer", {"tokenizer": "field", "tokens": 4}, "'tokens' would have no effect"),
    ],
)
def test_recipe_rejects_unused_setting(model, settings, message):
    with pytest.raises(unirank.UniRankError, match=message):
        Recipe.resolve(model, settings, 0).build_meta_model(SCHEMA)
