"""`scale`, `benchmark` and `handbook`: studies that tune many variants, run each on several seeds, and report."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from unirank.api.results import SweepResult, finalize_sweep
from unirank.data.blocks import Manifest
from unirank.errors import UniRankError, build_unknown_name_error
from unirank.models.registry import MODELS, get_short_name, resolve_model_name
from unirank.storage import PathOrUri
from unirank.studies.config import DEFAULT_SEEDS, DEFAULT_TRIALS, StudyConfig
from unirank.studies.design.ablations import Ablation, build_handbook_design
from unirank.studies.design.scaling_grid import ScalingGrid
from unirank.studies.design.space import SearchSpace
from unirank.studies.design.variants import StudyDesign, Variant, list_setting_names
from unirank.studies.execution.callbacks import StudyCallback
from unirank.studies.execution.launch import launch_study
from unirank.training.recipe import parse_settings
from unirank.workspace.dataset_request import DatasetLike
from unirank.workspace.layout import resolve_local_path

Names = str | Sequence[str] | None
_DesignBuilder = Callable[[dict[str, Variant], Manifest], StudyDesign]  # from each model's base variant
_PAPER_SCALING_MODELS = ("onetrans", "rankmixer")


def scale(
    model: Names,
    dataset: DatasetLike,
    *,
    axes: Names | Mapping[str, Sequence[int | str] | None] = None,
    joint: bool = False,
    ladders: PathOrUri | None = None,
    seeds: int = DEFAULT_SEEDS,
    observer: StudyCallback | None = None,
    **options: Any,
) -> SweepResult:
    """Train models at a range of sizes, each with its own learning rate, and fit scaling laws.

    Args:
        model: One model or several.
        dataset: See `tune`, which also documents `observer`, `options` and the errors.
        axes: Some of width, depth and length, or a mapping from them to sizes.
        joint: Vary the axes together, and not one at a time.
        ladders: A YAML file with the sizes of each axis.
        seeds: The final runs of each size.

    Returns:
        The runs, and the report with its fits.
    """
    config = StudyConfig.from_options("scale", options, seeds=seeds)
    if not (models := _resolve_models(model, _PAPER_SCALING_MODELS if config.preset else ())):
        raise UniRankError("Name the model to sweep, as in --model rankmixer.")
    sizes = axes if isinstance(axes, Mapping) else dict.fromkeys(_to_name_list(axes))
    grid = ScalingGrid.from_options(models, sizes, joint, resolve_local_path(ladders) if ladders else None)
    return _run_sweep(config, dataset, models, grid.build_design, observer)


def benchmark(
    dataset: DatasetLike,
    models: Names = None,
    *,
    trials: int = DEFAULT_TRIALS,
    space: PathOrUri | None = None,
    seeds: int = DEFAULT_SEEDS,
    observer: StudyCallback | None = None,
    **options: Any,
) -> SweepResult:
    """Give every model the same number of tuning trials, run the winners on several seeds, and rank them.

    Args:
        dataset: See `tune`, which also documents `observer`, `options` and the errors.
        models: By default, all built-in models.
        trials: The tuning trials of each model. With 1, it keeps its default settings.
        space: One search space file for all models. By default each has its own.
        seeds: The final runs of each model.

    Returns:
        The runs, and the report with its leaderboard.
    """
    config = StudyConfig.from_options("benchmark", options, trials=trials, seeds=seeds)
    models = _resolve_models(models, list(MODELS))
    spaces = {model: SearchSpace.load(model, resolve_local_path(space) if space else None) for model in models}

    def build_design(bases: dict[str, Variant], manifest: Manifest) -> StudyDesign:
        design = StudyDesign()
        for model, base in bases.items():
            design.add_variant(base.add_search(spaces[model], "tpe", early_stop=True) if trials > 1 else base)
        return design

    return _run_sweep(config, dataset, models, build_design, observer)


def handbook(
    dataset: DatasetLike,
    model: Names = None,
    *,
    ablations: Names = None,
    seeds: int = DEFAULT_SEEDS,
    observer: StudyCallback | None = None,
    **options: Any,
) -> SweepResult:
    """Measure what each tokenizer, activation, enhancement and optimizer changes in a base model.

    Args:
        dataset: See `tune`, which also documents `observer`, `options` and the errors.
        model: The base models. By default each ablation has the paper's.
        ablations: Some of tokenizers, activations, enhancements and optimizers, or YAML files.
        seeds: The final runs of each variant.

    Returns:
        The runs, and the report with each variant's difference from its base.
    """
    config = StudyConfig.from_options("handbook", options, seeds=seeds)
    requested_models = _resolve_models(model, ())
    pairs = [
        (ablation, base_model)
        for ablation in Ablation.load_all(_to_name_list(ablations))
        for base_model in requested_models or _resolve_models(ablation.bases, ())
    ]

    def build_design(bases: dict[str, Variant], manifest: Manifest) -> StudyDesign:
        return build_handbook_design([(ablation, bases[model]) for ablation, model in pairs], manifest.schema)

    return _run_sweep(config, dataset, list(dict.fromkeys(model for _, model in pairs)), build_design, observer)


def _run_sweep(
    config: StudyConfig,
    dataset: DatasetLike,
    models: Sequence[str],
    build_design: _DesignBuilder,
    callback: StudyCallback | None,
) -> SweepResult:
    settings, callback = _split_settings_by_model(models, config.settings), callback or StudyCallback()

    def build_design_from_bases(manifest: Manifest) -> StudyDesign:
        bases = {model: Variant.from_settings(model, settings[model], manifest, config.preset) for model in models}
        return build_design(bases, manifest)

    return finalize_sweep(launch_study(config, dataset, build_design_from_bases, callback), callback)


def _to_name_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _resolve_models(names: Names, default_names: Sequence[str]) -> list[str]:
    models = list(dict.fromkeys(map(resolve_model_name, _to_name_list(names) or default_names)))
    short_names = list(map(get_short_name, models))
    if duplicates := [name for name in short_names if short_names.count(name) > 1]:
        raise UniRankError(f"Two of the models would both be listed as '{duplicates[0]}'.\nRename one's class.")
    return models


def _split_settings_by_model(models: Sequence[str], settings: Mapping[str, object]) -> dict[str, Mapping[str, object]]:
    """Give each model the settings that it has. Each setting must apply to at least one model."""
    names_by_model = {model: list_setting_names(model) for model in models}
    all_names = dict.fromkeys(name for names in names_by_model.values() for name in names)
    for name in settings.keys() - all_names:
        raise build_unknown_name_error("setting", name, all_names)
    return {
        model: parse_settings(model, {name: value for name, value in settings.items() if name in names})
        for model, names in names_by_model.items()
    }
