"""Migrating a recorded study to the current release, so that it resumes after an upgrade or a model file's move."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from unirank.studies.design.space import Dimension, SearchSpace
from unirank.studies.design.variants import ModelIdentity, Variant, get_inactive_settings
from unirank.studies.records import StudyDefinition, Trial
from unirank.training.recipe import Recipe, get_legacy_settings, parse_settings

# The first release recorded a digest of its source code instead of a training version.
_TRAINING_VERSIONS_BY_DIGEST = {"23e8d232f85e7ea7": "1"}


def migrate_study(
    definition: StudyDefinition, trials: Iterable[Trial], models: Mapping[ModelIdentity, str]
) -> tuple[StudyDefinition, list[Trial]]:
    """Return a recorded definition and its trials with current model names, variant keys and complete settings.

    Args:
        definition: The recorded definition.
        trials: The recorded trials.
        models: The current name of each available model, by identity. The variants of other models are unchanged
            and their trials are omitted, so a record never causes a file to be executed.
    """
    migrated_variants = {
        variant.key: _migrate_variant(variant, models[variant.model_identity])
        for variant in definition.variants
        if variant.model_identity in models
    }

    def get_key(recorded_key: str) -> str:
        return migrated_variants[recorded_key].key if recorded_key in migrated_variants else recorded_key

    def migrate_trial(trial: Trial) -> Trial:
        model = migrated_variants[trial.variant_key].model
        return replace(
            trial,
            model=model,
            settings=Recipe.from_dict(model, trial.settings, trial.seed).get_settings(),
            variant_key=get_key(trial.variant_key),
            shared_with=tuple(sorted(map(get_key, trial.shared_with))),
        )

    migrated_definition = replace(
        definition,
        training_version=_TRAINING_VERSIONS_BY_DIGEST.get(definition.training_version, definition.training_version),
        variants=[migrated_variants.get(variant.key, variant) for variant in definition.variants],
        labels=[replace(label, variant_key=get_key(label.variant_key)) for label in definition.labels],
    )
    return migrated_definition, [migrate_trial(trial) for trial in trials if trial.variant_key in migrated_variants]


def _migrate_variant(variant: Variant, model: str) -> Variant:
    recorded_defaults = Recipe.from_dict(model, variant.default_settings, 0).get_settings()
    recorded_values = get_legacy_settings(model) | variant.inactive_settings | recorded_defaults
    current_recipe = Recipe.resolve(
        model, {}, variant.train_samples, proposed=variant.fixed_settings, paper=variant.published_dataset
    )
    current_values = get_inactive_settings(current_recipe) | current_recipe.get_settings()
    return replace(
        variant,
        model=model,
        default_settings=recorded_defaults,
        pinned_settings={
            name: value for name, value in recorded_values.items() if (name, value) not in current_values.items()
        },
        space=SearchSpace(tuple(_restore_bound_types(dimension, model) for dimension in variant.space.dimensions)),
        key="",
    )


def _restore_bound_types(dimension: Dimension, model: str) -> Dimension:
    """A journal stores the bounds of a range as floats, but an integer setting needs an integer distribution."""
    if dimension.bounds is None:
        return dimension
    [name] = dimension.names
    low, high = (parse_settings(model, {name: bound})[name] for bound in dimension.bounds)
    assert isinstance(low, int | float) and isinstance(high, int | float)
    return replace(dimension, bounds=(low, high))
