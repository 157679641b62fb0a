"""A variant is one model at fixed settings, with the search that chooses the rest. A study has one or many."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from unirank.data.blocks import Manifest
from unirank.data.schema import Schema
from unirank.errors import UniRankError
from unirank.files import compute_digest
from unirank.models.registry import get_custom_source, load_model_class
from unirank.serialization import stored_as, to_stored
from unirank.settings import SettingValue
from unirank.studies.design.space import Params, SearchSpace, get_builtin_spaces_directory
from unirank.training.recipe import Recipe, TrainingSettings, parse_settings

HILL_CLIMBING = "ladder"  # the stored name of the search method that tunes one ordered setting


class ModelIdentity(NamedTuple):
    """What identifies a model's behaviour. The path of a user's file is not part of it."""

    name: str  # the registered name, or the class in a user's file
    source_digest: str
    version: int


@dataclass(frozen=True)
class Variant:
    """One model configuration and its search.

    Attributes:
        model: A registered name, or `FILE.py:Class` with an absolute path.
        source_digest: The digest of a user's source code. All built-in models have the digest of an empty text.
        train_samples: The size of the training split, on which the defaults depend.
        published_dataset: The dataset whose published settings are the defaults, under `--preset paper`.
        fixed_settings: The settings that the user or the design chose.
        default_settings: Every effective setting, before any search.
        key: Equal for variants that would run the same trials, however their settings were given.
        model_version: The model's declared `version`.
        inactive_settings: The defaults of settings that have no effect unless the search changes another.
        pinned_settings: Recorded defaults that differ from current ones, in a study that an earlier release started.
    """

    model: str
    source_digest: str = field(metadata=stored_as("source"))
    train_samples: int
    published_dataset: str | None = field(metadata=stored_as("paper"))
    fixed_settings: dict[str, SettingValue] = field(metadata=stored_as("fixed"))
    default_settings: dict[str, SettingValue] = field(metadata=stored_as("defaults"))
    space: SearchSpace = field(default_factory=SearchSpace)
    search: str = "grid"
    early_stop: bool = False
    key: str = ""
    model_version: int = 1
    inactive_settings: dict[str, SettingValue] = field(default_factory=dict)
    pinned_settings: dict[str, SettingValue] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.key:
            search = [to_stored(self.space), self.search, self.early_stop]
            parts = [self.model_identity, self.train_samples, self.published_dataset, self.default_settings, search]
            object.__setattr__(self, "key", compute_digest(parts))

    @classmethod
    def from_settings(
        cls, model: str, settings: Mapping[str, object], manifest: Manifest, preset: str | None
    ) -> Variant:
        """Return a variant of `model` with fixed `settings` and no search, for the dataset of `manifest`.

        Raises `UniRankError` if the settings are invalid or don't fit the schema.
        """
        fixed_settings, train_samples = parse_settings(model, settings), manifest.samples("train")
        published_dataset = preset and manifest.name
        recipe = Recipe.resolve(model, fixed_settings, train_samples, paper=published_dataset)
        return cls(
            model=model,
            source_digest=compute_model_digest(model),
            train_samples=train_samples,
            published_dataset=published_dataset,
            fixed_settings=fixed_settings,
            default_settings=recipe.get_settings(),
            inactive_settings=get_inactive_settings(recipe),
            model_version=recipe.build_meta_model(manifest.schema).version,
        )

    @property
    def model_identity(self) -> ModelIdentity:
        """The identity of the model when the variant was defined."""
        return ModelIdentity(self.model.rpartition(":")[2], self.source_digest, self.model_version)

    def override_settings(self, overrides: Mapping[str, object], schema: Schema) -> Variant:
        """Return a copy with `overrides` fixed, and without the fixed settings that then have no effect.

        Raises `UniRankError` if the result is invalid or doesn't fit `schema`.
        """
        requested = self.fixed_settings | parse_settings(self.model, overrides)
        recipe = Recipe.resolve(self.model, {}, self.train_samples, proposed=requested, paper=self.published_dataset)
        recipe.build_meta_model(schema)
        default_settings = recipe.get_settings()
        fixed_settings = {name: value for name, value in requested.items() if name in default_settings}
        return replace(
            self,
            fixed_settings=fixed_settings,
            default_settings=default_settings,
            inactive_settings=get_inactive_settings(recipe),
            key="",
        )

    def add_search(self, space: SearchSpace, search: str, early_stop: bool = False) -> Variant:
        """Return a copy that explores the unfixed part of `space` by the method `search`, with ASHA if `early_stop`."""
        space = space.resolve(self.default_settings, self.fixed_settings)
        return replace(self, space=space, search=search, early_stop=early_stop, key="") if space.dimensions else self

    def add_learning_rate_search(self) -> Variant:
        """Return a copy that tunes the learning rate alone, by hill climbing over a list of values."""
        space = SearchSpace.load(self.model, get_builtin_spaces_directory() / "rate_ladder.yaml")
        return self.add_search(space, HILL_CLIMBING)

    def get_overrides(self, params: Params, settings: Params) -> dict[str, SettingValue]:
        """Return what `--set` must give to reproduce a trial with the search's `params` and effective `settings`."""
        pinned_settings = {name: value for name, value in self.pinned_settings.items() if name in settings}
        return pinned_settings | self.fixed_settings | params

    def build_recipe(self, params: Params, seed: int = 0) -> Recipe:
        """Return the recipe for the search's `params` and `seed`, or raise `UniRankError` if they are invalid."""
        proposed = self.pinned_settings | params
        return Recipe.resolve(
            self.model, self.fixed_settings, self.train_samples, seed, proposed, self.published_dataset
        )

    def try_build_recipe(self, params: Params, schema: Schema, seed: int = 0) -> Recipe | None:
        """Return the recipe for `params` and `seed`, or None if they are invalid or don't fit `schema`."""
        try:
            recipe = self.build_recipe(params, seed)
            recipe.build_meta_model(schema)
        except UniRankError:
            return None
        return recipe


@dataclass(frozen=True)
class VariantLabel:
    """A variant's label in one group of a study, such as "64" in the group "width". A variant can have several."""

    group: str
    label: str
    variant_key: str = field(metadata=stored_as("arm"))
    is_base: bool = field(default=False, metadata=stored_as("base"))  # the rest of the group is compared with it


@dataclass
class StudyDesign:
    """The variants that a study runs, by key, with their labels and notes on those that were skipped."""

    variants: dict[str, Variant] = field(default_factory=dict)
    labels: list[VariantLabel] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_variant(self, variant: Variant, group: str = "", label: str = "", *, is_base: bool = False) -> StudyDesign:
        """Add `variant` unless an equal one is present, give it `label` in `group`, and return this design."""
        self.variants.setdefault(variant.key, variant)
        if group:
            self.labels.append(VariantLabel(group, label, variant.key, is_base))
        return self


def compute_model_digest(model: str) -> str:
    """Return the digest of the source code of a user's `model`. A model in a file is read, but not executed."""
    return compute_digest(get_custom_source(model))


def get_inactive_settings(recipe: Recipe) -> dict[str, SettingValue]:
    """Return the values of the settings that have no effect in `recipe`."""
    return {name: getattr(recipe.architecture, name) for name in recipe.architecture.unused()}


def list_setting_names(model: str) -> list[str]:
    """Return the names of the settings of `model`, followed by those of the training settings."""
    return [*load_model_class(model).settings_type.get_names(), *TrainingSettings.get_names()]
