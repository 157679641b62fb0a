"""UniRank: tune and compare unified ranking models under one leak-free protocol."""

import importlib
from typing import TYPE_CHECKING

from unirank.errors import UniRankError as UniRankError

if TYPE_CHECKING:
    from unirank.api.analysis import compare as compare
    from unirank.api.analysis import fit as fit
    from unirank.api.analysis import report as report
    from unirank.api.analysis import scaling_runs as scaling_runs
    from unirank.api.data import list_datasets as list_datasets
    from unirank.api.data import prepare as prepare
    from unirank.api.listings import list_models as list_models
    from unirank.api.listings import list_settings as list_settings
    from unirank.api.listings import list_studies as list_studies
    from unirank.api.planning import plan as plan
    from unirank.api.prediction import load as load
    from unirank.api.prediction import predict as predict
    from unirank.api.results import RunResult as RunResult
    from unirank.api.results import SweepResult as SweepResult
    from unirank.api.results import TuneResult as TuneResult
    from unirank.api.sweeps import benchmark as benchmark
    from unirank.api.sweeps import handbook as handbook
    from unirank.api.sweeps import scale as scale
    from unirank.api.training import resume as resume
    from unirank.api.training import train as train
    from unirank.api.training import tune as tune
    from unirank.scoring.scorer import Scorer as Scorer
    from unirank.training.checks import check_model as check_model
    from unirank.workspace.dataset_request import PrepareResult as PrepareResult

# Loaded on first use: `--help` must be quick, and the core must import without Ray.
_DEFINING_MODULES = {
    "PrepareResult": "workspace.dataset_request",
    "RunResult": "api.results",
    "Scorer": "scoring.scorer",
    "SweepResult": "api.results",
    "TuneResult": "api.results",
    "benchmark": "api.sweeps",
    "check_model": "training.checks",
    "compare": "api.analysis",
    "fit": "api.analysis",
    "handbook": "api.sweeps",
    "list_datasets": "api.data",
    "list_models": "api.listings",
    "list_settings": "api.listings",
    "list_studies": "api.listings",
    "load": "api.prediction",
    "plan": "api.planning",
    "predict": "api.prediction",
    "prepare": "api.data",
    "report": "api.analysis",
    "resume": "api.training",
    "scale": "api.sweeps",
    "scaling_runs": "api.analysis",
    "train": "api.training",
    "tune": "api.training",
}
__all__ = ["UniRankError", *_DEFINING_MODULES]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("unirank")
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'unirank' has no attribute '{name}'")
    return getattr(importlib.import_module(f"unirank.{_DEFINING_MODULES[name]}"), name)
