"""The training settings, and the recipe: a run's complete configuration apart from its dataset."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from unirank.data.published import get_published_name
from unirank.data.sampling import ROUND_COUNT
from unirank.data.schema import Schema
from unirank.errors import UniRankError, build_unknown_name_error
from unirank.layers.layer import set_checkpointing
from unirank.models.base import Model
from unirank.models.registry import get_file_source, load_model_class, register_file_source, wrap_model_errors
from unirank.settings import Settings, SettingValue, setting

SMALL_DATA_SAMPLES = 1_000_000  # with fewer training samples, the small-data defaults apply
# Few updates need a higher `learning_rate`, and rare ids overfit at the published `embedding_learning_rate`.
_SMALL_DATA_TRAINING: dict[str, SettingValue] = {"learning_rate": 1e-3, "embedding_learning_rate": 0.01}
_PAPER_TRAINING: dict[str, SettingValue] = {"batch_size": 32_768, "run_length": 1}

Optimizer = Literal["adamw", "rmsprop", "laprop", "muon", "scion", "soap"]


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(Settings):
    """The settings that every model has."""

    batch_size: int = setting(8192, "Samples per update, over all workers", low=1, high=2**24)
    optimizer: Optimizer = setting("adamw", "Optimizer of the dense weights")
    learning_rate: float = setting(1e-4, "Learning rate of the dense optimizer", low=0)
    embedding_learning_rate: float = setting(0.05, "Adagrad learning rate of the embedding tables", low=0)
    weight_decay: float = setting(0.0, "Weight decay of the dense optimizer", low=0)
    clip_norm: float = setting(10.0, "Maximum global norm of the dense gradients", low=1e-6)
    run_length: int = setting(1, "Consecutive samples that the shuffle keeps together", low=1, high=65_536)
    data_rounds: int = setting(
        ROUND_COUNT, "Rounds of the epoch to train; each one fewer halves the samples", low=1, high=ROUND_COUNT
    )
    micro_batch: int | None = setting(None, "Maximum samples in one forward pass of one worker", low=1)
    checkpointing: bool = setting(False, "Recompute each layer's activations in the backward pass, to save memory")
    precision: Literal["auto", "bf16", "float32"] = setting(
        "auto", "Matmul precision; by default bf16 if the hardware supports it"
    )
    compile: Literal["auto", "on", "off"] = setting(
        "auto", "Use torch.compile; by default if the run is long enough to save time"
    )


@dataclass(frozen=True)
class Recipe:
    """A model's name, its resolved architecture and training settings, and a seed."""

    model: str
    architecture: Settings
    training: TrainingSettings
    seed: int = 0

    @classmethod
    def resolve(
        cls,
        model: str,
        chosen: Mapping[str, object],
        train_samples: int,
        seed: int = 0,
        proposed: Mapping[str, object] | None = None,
        paper: str | None = None,
    ) -> "Recipe":
        """Return a recipe in which every setting that is not given has its default.

        Args:
            model: The model's name, or `FILE.py:Class`.
            chosen: The user's settings, which take precedence. One that would have no effect is an error.
            train_samples: The size of the training split, on which the defaults depend.
            seed: The seed of the initial weights, the sample order and dropout.
            proposed: The settings from a search. One that would have no effect is dropped.
            paper: The name of a dataset, to use the published settings for it as the defaults.

        Raises:
            UniRankError: If the model is unknown, or a setting is unknown, invalid or has no effect.
        """
        model_type = load_model_class(model)
        values: dict[str, Any] = {}
        if paper is not None:
            values |= _PAPER_TRAINING | model_type.paper_settings.get(get_published_name(paper), {})
        elif train_samples < SMALL_DATA_SAMPLES:
            values |= _SMALL_DATA_TRAINING | model_type.small_data_defaults
        values |= parse_settings(model, {**(proposed or {}), **chosen})
        training = {name: values.pop(name) for name in TrainingSettings.get_names() if name in values}
        architecture = model_type.settings_type(**values)
        for name, reason in architecture.unused().items():
            if name in chosen:
                raise UniRankError(f"Setting '{name}' would have no effect, because {reason}.")
        return cls(
            model, architecture, TrainingSettings(**_compute_batch_defaults(train_samples, training) | training), seed
        )

    @classmethod
    def from_dict(cls, model: str, settings: Mapping[str, object], seed: int) -> "Recipe":
        """Rebuild the recipe of `model` from recorded `settings` and `seed`.

        A setting that was added since takes its legacy value. Raises `UniRankError` for an unknown or invalid setting.
        """
        return cls.resolve(model, {}, 0, seed, proposed={**get_legacy_settings(model), **settings})

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a custom model's source with the settings, since a worker may not have its file."""
        return _unpickle_recipe, (self.model, get_file_source(self.model), self.get_settings(), self.seed)

    def get_settings(self) -> dict[str, SettingValue]:
        """Return the architecture and training settings that have an effect, by name."""
        return self.architecture.get_effective_values() | self.training.get_effective_values()

    def build_model(self, schema: Schema) -> Model:
        """Return a new model for `schema`, initialized from the global RNG. Raises `UniRankError` if that fails."""
        with wrap_model_errors(self.model, "Cannot build"):
            model = load_model_class(self.model).build(schema, self.architecture)
        if self.training.checkpointing and not set_checkpointing(model, True):
            raise UniRankError(f"Setting 'checkpointing' would have no effect, because {self.model} has no layers.")
        return model

    def build_meta_model(self, schema: Schema) -> Model:
        """Return `build_model(schema)` on the meta device, to count its cost or validate settings without memory."""
        with torch.device("meta"):
            return self.build_model(schema)


def _unpickle_recipe(model: str, source: str | None, settings: dict[str, SettingValue], seed: int) -> Recipe:
    register_file_source(model, source)
    return Recipe.from_dict(model, settings, seed)


def get_legacy_settings(model: str) -> dict[str, SettingValue]:
    """Return the values that reproduce the behaviour of `model` from before each newer setting was added."""
    return load_model_class(model).settings_type.get_legacy_values() | TrainingSettings.get_legacy_values()


def strip_legacy_settings(model: str, settings: Mapping[str, SettingValue]) -> dict[str, SettingValue]:
    """Return `settings` without those at their legacy values, so that adding a setting changes no stored digest."""
    legacy = get_legacy_settings(model)
    return {name: value for name, value in settings.items() if (name, value) not in legacy.items()}


def parse_settings(model: str, chosen: Mapping[str, object]) -> dict[str, SettingValue]:
    """Return the `chosen` settings of `model` with typed values. Raises `UniRankError` for an invalid name or value."""
    check_setting_names(model, chosen)
    settings_types = _get_settings_types(model)
    return {name: settings_types[name].parse_value(name, value) for name, value in chosen.items()}


def check_setting_names(model: str, names: Iterable[str]) -> None:
    """Raise `UniRankError` if one of `names` is neither a setting of `model` nor a training setting."""
    settings_types = _get_settings_types(model)
    for name in names:
        if name not in settings_types:
            raise build_unknown_name_error(f"{model} setting", name, settings_types)


def _get_settings_types(model: str) -> dict[str, type[Settings]]:
    """Return the class that declares each setting of `model`, by setting name."""
    model_settings = load_model_class(model).settings_type
    if conflicts := [name for name in model_settings.get_names() if name in TrainingSettings.get_names()]:
        raise UniRankError(f"The setting '{conflicts[0]}' of {model} has the name of a training setting.\nRename it.")
    return {
        name: settings_type
        for settings_type in (model_settings, TrainingSettings)
        for name in settings_type.get_names()
    }


def _compute_batch_defaults(train_samples: int, chosen: Mapping[str, SettingValue]) -> dict[str, Any]:
    # One epoch needs several hundred updates, so small data gets a small batch.
    batch_size = int(chosen.get("batch_size") or min(max(2 ** int(math.log2(max(train_samples, 1) / 400)), 32), 8192))
    return {
        "batch_size": batch_size,
        "run_length": min(max(batch_size // 1024, 1), 8),  # a batch still has 1,024 independent runs
    }
