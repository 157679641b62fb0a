"""Helpers shared by the model tests."""

import pytest
import torch

from tests.support import SCHEMA, TINY_SETTINGS
from unirank.data.published import PUBLISHED_SCHEMAS
from unirank.models.registry import MODELS, load_model_class
from unirank.training.checks import randomize_weights
from unirank.training.cost import measure_cost
from unirank.training.loop import evaluate_split, fit
from unirank.training.recipe import Recipe

MIN_ABLATION_AUC_DROP = 0.01

parametrize_models = pytest.mark.parametrize("model", MODELS)


def get_small_settings(model, **overrides):
    """Return small sizes and `overrides`, without the settings that `model` doesn't have."""
    names = load_model_class(model).settings_type.get_names()
    return {name: value for name, value in ({"width": 16, "embedding_width": 4} | overrides).items() if name in names}


def build_tiny_model(model, **settings):
    """Return `model` with `TINY_SETTINGS`, `settings` and random float64 weights."""
    return randomize_weights(Recipe.resolve(model, TINY_SETTINGS | settings, 0).build_model(SCHEMA))


def measure_published_cost(model, dataset="kuairand", **settings):
    """Return the cost of `model` with `settings` and large-data defaults, on the published schema of `dataset`."""
    return measure_cost(Recipe.resolve(model, settings, 256_000_000), PUBLISHED_SCHEMAS[dataset])


def ablate_history(model):
    """Make `model` see every history as empty."""

    def clear_history(module, args):
        (inputs,) = args
        return (inputs._replace(history=torch.zeros_like(inputs.history)),)

    model.register_forward_pre_hook(clear_history)


def get_history_free_auc(dataset):
    """Return the validation AUC for clicks of the simulator's true logits without their history term."""
    return dataset.manifest.facts["best_auc_without_history"]["valid"]["is_click"]


def train_and_get_auc(ranker, dataset):
    """Train `ranker` for one epoch of `dataset`, and return its validation AUC for clicks."""
    return fit(ranker, dataset.manifest, dataset.read).valid["is_click"].auc


def assert_learned_from_history(ranker, auc, dataset):
    """Assert that the trained `ranker` owes its validation `auc` on the simulated `dataset` to the history.

    `auc` must exceed the history-free oracle's. Sampling noise could let a history-blind model do that, so `auc` must
    also drop when the history is ablated, which changes no score of such a model. `ranker` is left ablated.
    """
    ablate_history(ranker.model)
    ablated_auc = evaluate_split(ranker, dataset.manifest, dataset.read, "valid")["is_click"].auc
    oracle_auc = get_history_free_auc(dataset)
    print(f"{ranker.recipe.model}: AUC {auc:.4f}, ablated {ablated_auc:.4f}, history-free oracle {oracle_auc:.4f}")
    assert auc > oracle_auc > 0.65, f"AUC {auc:.4f} must exceed the history-free oracle's {oracle_auc:.4f}"
    assert auc - ablated_auc > MIN_ABLATION_AUC_DROP, f"AUC {auc:.4f} is {ablated_auc:.4f} with the history ablated"
