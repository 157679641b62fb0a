"""`list_models`, `list_settings` and `list_studies`."""

import collections
import dataclasses
import time
from dataclasses import dataclass

from unirank.data.published import PUBLISHED_SCHEMAS
from unirank.errors import build_unknown_name_error
from unirank.models.registry import get_short_name, list_registered_models, resolve_model_name
from unirank.settings import SettingValue
from unirank.storage import PathOrUri
from unirank.studies.store.journal import read_journals
from unirank.studies.store.recovery import restore_studies
from unirank.training.cost import measure_cost
from unirank.training.recipe import SMALL_DATA_SAMPLES, Recipe
from unirank.workspace.layout import Workspace


@dataclass(frozen=True)
class ModelInfo:
    """A model's size and cost. The counts are those of `Cost`."""

    name: str
    dense_parameters: int
    nominal_dense_parameters: int
    embedding_parameters: int
    flops: int
    nominal_flops: int


@dataclass(frozen=True)
class SettingInfo:
    """A setting and its defaults."""

    name: str
    default: SettingValue
    small_data: SettingValue  # the default below a million training samples
    description: str


@dataclass(frozen=True)
class StudyInfo:
    """A recorded study."""

    name: str
    kind: str
    models: list[str]
    dataset: str
    protocol: str
    simulated: bool
    runs: dict[str, int]  # the number of trials in each state
    updated: str  # local time


def list_studies(*, home: PathOrUri | None = None, storage: PathOrUri | None = None) -> list[StudyInfo]:
    """Return the studies in `home` and `storage`, the latest last. Raises `UniRankError` if the storage fails."""
    workspace = Workspace.from_options(home, storage)
    restore_studies(workspace)
    timed_studies = []
    for name, header, trials in read_journals(workspace.studies_directory):
        definition = header.definition
        updated_at = max([header.created_at, *(trial.ended_at or trial.started_at for trial in trials)])
        info = StudyInfo(
            name=name,
            kind=definition.kind,
            models=list(dict.fromkeys(get_short_name(variant.model) for variant in definition.variants)),
            dataset=definition.dataset,
            protocol=definition.protocol,
            simulated=definition.simulated,
            runs=dict(collections.Counter(trial.state for trial in trials)),
            updated=time.strftime("%Y-%m-%d %H:%M", time.localtime(updated_at)),
        )
        timed_studies.append((updated_at, info))
    return [info for _, info in sorted(timed_studies, key=lambda pair: pair[0])]


def list_models(published: str = "kuairand") -> list[ModelInfo]:
    """Return each model's counts for the paper's schema and settings on the dataset `published`.

    It needs no data and allocates no weights. Raises `UniRankError` if the paper has no such dataset.
    """
    if (dataset := published.lower()) not in PUBLISHED_SCHEMAS:
        raise build_unknown_name_error("published dataset", published, PUBLISHED_SCHEMAS)
    count_names = [field.name for field in dataclasses.fields(ModelInfo)][1:]
    costs = {
        name: measure_cost(Recipe.resolve(name, {}, SMALL_DATA_SAMPLES, paper=dataset), PUBLISHED_SCHEMAS[dataset])
        for name in list_registered_models()
    }
    return [ModelInfo(name, *(getattr(cost, count) for count in count_names)) for name, cost in costs.items()]


def list_settings(model: str) -> list[SettingInfo]:
    """Return the settings of `model`, then the training settings. Raises `UniRankError` if it is unknown.

    The default batch size and run length also depend on the number of samples.
    """
    model = resolve_model_name(model)
    large, small = (Recipe.resolve(model, {}, sample_count) for sample_count in (10**9, SMALL_DATA_SAMPLES // 8))
    return [
        SettingInfo(name, getattr(settings, name), getattr(small_data_settings, name), settings.get_help_text(name))
        for settings, small_data_settings in (
            (large.architecture, small.architecture),
            (large.training, small.training),
        )
        for name in settings.get_names()
    ]
