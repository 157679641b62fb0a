"""`train`, `tune` and `resume`."""

from collections.abc import Sequence
from typing import Any

from unirank.api.results import RunResult, SweepResult, TuneResult, finalize_run, finalize_search, finalize_sweep
from unirank.data.blocks import Manifest
from unirank.errors import build_unknown_name_error
from unirank.models.registry import resolve_model_name
from unirank.storage import PathOrUri
from unirank.studies.config import StudyConfig, list_resume_options
from unirank.studies.design.space import SearchSpace
from unirank.studies.design.variants import StudyDesign, Variant
from unirank.studies.execution.callbacks import StudyCallback
from unirank.studies.execution.launch import StudyOutcome, launch_study
from unirank.studies.execution.resume import resume_study
from unirank.studies.search.sampler import SEARCH_METHODS
from unirank.training.recipe import parse_settings
from unirank.workspace.dataset_request import DatasetLike
from unirank.workspace.layout import resolve_local_path


def tune(
    model: str,
    dataset: DatasetLike,
    *,
    trials: int | None = None,
    search: str = "tpe",
    space: PathOrUri | None = None,
    early_stop: bool | None = None,
    observer: StudyCallback | None = None,
    **options: Any,
) -> TuneResult:
    """Search for a model's best settings, and evaluate the winner on the test split.

    The same call again resumes the study, and a larger `trials` extends it.

    Args:
        model: A registered name, or `FILE.py:Class`.
        dataset: A built-in name, a log's description as a YAML file or a mapping, or prepared blocks.
        trials: By default 20, or the whole grid.
        search: tpe, grid or random.
        space: A search space file. By default it is the model's own.
        early_stop: Stop weak trials with ASHA. By default it is on, except in a grid search.
        observer: Receives progress.
        **options: The other options of `unirank tune`, as `StudyConfig` declares them. `settings` is `--set`, and
            `time_budget` is in seconds.

    Returns:
        The trials, and the winner's metrics, weights and MLflow run.

    Raises:
        UniRankError: An option or the data is invalid, the storage fails, or no trial finishes.
    """
    model, config = resolve_model_name(model), StudyConfig.from_options("tune", options, trials=trials)
    if search not in SEARCH_METHODS:
        raise build_unknown_name_error("search", search, SEARCH_METHODS)
    search_space = SearchSpace.load(model, resolve_local_path(space) if space else None)
    early_stop = search != "grid" if early_stop is None else early_stop
    return finalize_search(_launch_search(model, dataset, config, observer, search_space, search, early_stop))


def train(model: str, dataset: DatasetLike, *, observer: StudyCallback | None = None, **options: Any) -> RunResult:
    """Train `model` on `dataset` with Ray Train, and return its validation and test metrics.

    The same call again returns the recorded result. `observer`, `options` and the errors are as for `tune`.
    """
    model, config = resolve_model_name(model), StudyConfig.from_options("train", options)
    return finalize_run(_launch_search(model, dataset, config, observer, SearchSpace()))


def resume(
    study: str,
    *,
    trials: int | None = None,
    seeds: int | None = None,
    model: str | Sequence[str] | None = None,
    observer: StudyCallback | None = None,
    **options: Any,
) -> RunResult | TuneResult | SweepResult:
    """Continue a study from its journal, under its recorded settings and data.

    Args:
        study: The study's name.
        trials: Replaces the recorded number of trials of a `tune` study.
        seeds: Replaces the recorded number of seeds of a multi-seed study.
        model: The new `FILE.py:Class` of one or several of your models, if their files have moved.
        observer: Receives progress.
        **options: `home`, `storage`, `time_budget` and `dry_run`; and `address`, `device`, `threads`, `parallel` and
            `trainer`, to replace the recorded ones.

    Returns:
        The result of the function that started the study.

    Raises:
        UniRankError: The study is unknown, its data or its model's source is not available, or no trial finishes.
    """
    for name in options.keys() - list_resume_options().keys():
        raise TypeError(f"resume() got an unexpected keyword argument '{name}'")
    options |= {"trials": trials, "seeds": seeds}
    overrides = {name: value for name, value in options.items() if value is not None and value is not False}
    callback = observer or StudyCallback()
    outcome = resume_study(study, [model] if isinstance(model, str) else model or [], overrides, callback)
    assert outcome.plan
    spec = outcome.plan.definition.spec
    if spec.is_multi_seed:
        return finalize_sweep(outcome, callback)
    return finalize_run(outcome) if spec.is_single_run else finalize_search(outcome)


def _launch_search(
    model: str,
    dataset: DatasetLike,
    config: StudyConfig,
    callback: StudyCallback | None,
    space: SearchSpace,
    search: str = "grid",
    early_stop: bool = False,
) -> StudyOutcome:
    def build_design(manifest: Manifest) -> StudyDesign:
        variant = Variant.from_settings(model, config.settings, manifest, config.preset)
        return StudyDesign().add_variant(variant.add_search(space, search, early_stop))

    parse_settings(model, config.settings)  # fail before the data is prepared, which can take long
    return launch_study(config, dataset, build_design, callback or StudyCallback())
