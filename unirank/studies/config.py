"""`StudyConfig`: the one declaration of the options that the training commands and their Python functions share.

The command line derives its flags from the fields, so this module must import quickly.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from unirank.errors import UniRankError, build_unknown_name_error
from unirank.studies.spec import StudySpec, get_study_spec

DEFAULT_TRIALS = 20
DEFAULT_SEEDS = 3
MAX_TRIALS = 10_000
MAX_SEEDS = 100
PRESETS = ("paper",)
TRAINERS = ("auto", "ray-train")
_STUDY_NAME_PATTERN = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


@dataclass(frozen=True)
class OptionInfo:
    """How an option appears on the command line, and which commands take it.

    Attributes:
        panel: The section of `--help`.
        help: The help text.
        cli_type: The type that the command line parses.
        metavar: The placeholder for the value.
        flag: The flag, if it is not derived from the option's name.
        is_multi_run_only: Whether `train`, which is a single run, rejects the option.
        is_resume_option: Whether `resume` accepts the option.
    """

    panel: str
    help: str
    cli_type: Any = str
    metavar: str | None = None
    flag: str | None = None
    is_multi_run_only: bool = False
    is_resume_option: bool = False


def _declare_option(default: Any, panel: str, help_text: str, **details: Any) -> Any:
    return field(default_factory=lambda: default, metadata={"option": OptionInfo(panel, help_text, **details)})


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """How the dataset is prepared."""

    raw: str | PathLike[str] | None = _declare_option(
        None, "Data", "Raw files that you already have, instead of a download.", metavar="DIR"
    )
    protocol: str | None = _declare_option(None, "Data", "strict (leak-free, the default) or paper.", metavar="NAME")
    user_fraction: float = _declare_option(
        1.0, "Data", "Keep this fraction of the users, for a smaller dataset.", cli_type=float, metavar="F"
    )
    fingerprint: str | None = _declare_option(
        None, "Data", "Use the data with this fingerprint, or fail if it has changed.", metavar="HASH"
    )


@dataclass(frozen=True, kw_only=True)
class ResourceConfig:
    """Where trials run. None leaves a choice to the study's plan."""

    workers: int = _declare_option(
        1, "Resources", "Data-parallel workers per run. Default: 1.", cli_type=int, metavar="N"
    )
    threads: int | None = _declare_option(
        None,
        "Resources",
        "CPU threads per worker. Default: divided equally.",
        cli_type=int,
        metavar="N",
        is_resume_option=True,
    )
    device: str = _declare_option(
        "auto", "Resources", "cpu or gpu. Default: gpu if there is one.", metavar="KIND", is_resume_option=True
    )
    address: str | None = _declare_option(
        None, "Resources", "A Ray cluster. Default: RAY_ADDRESS, or this machine.", is_resume_option=True
    )
    parallel: int | None = _declare_option(
        None,
        "Resources",
        "Concurrent runs. Default: as many as fit.",
        cli_type=int,
        metavar="N",
        is_multi_run_only=True,
        is_resume_option=True,
    )
    trainer: str = _declare_option(
        "auto",
        "Resources",
        "ray-train: use a TorchTrainer even on small data.",
        is_multi_run_only=True,
        is_resume_option=True,
    )

    def __post_init__(self) -> None:
        if self.trainer not in TRAINERS:
            raise build_unknown_name_error("trainer", self.trainer, TRAINERS)


@dataclass(frozen=True, kw_only=True)
class StorageConfig:
    """Where the study is recorded."""

    name: str | None = _declare_option(None, "Records", "The study's name. Default: derived from its definition.")
    fresh: bool = _declare_option(
        False, "Records", "Start from scratch instead of resuming.", cli_type=bool, flag="--fresh"
    )
    home: str | PathLike[str] | None = _declare_option(
        None, "Records", "Default: UNIRANK_HOME, or ~/.unirank.", metavar="DIR", is_resume_option=True
    )
    storage: str | PathLike[str] | None = _declare_option(
        None,
        "Records",
        "For blocks, checkpoints, weights and a backup of the records. Default: the home.",
        metavar="DIR|URI",
        is_resume_option=True,
    )

    def __post_init__(self) -> None:
        if self.name is not None and not _STUDY_NAME_PATTERN.fullmatch(self.name):
            raise UniRankError(f"--name must have up to 100 letters, digits, '.', '_' and '-', not '{self.name}'.")


_GROUPS: dict[str, type] = {"data": DataConfig, "resources": ResourceConfig, "storage": StorageConfig}


@dataclass(frozen=True, kw_only=True)
class StudyConfig:
    """What the user requested of a study, validated as far as is possible without the data.

    Attributes:
        spec: The study's type.
        trials: The trials of each variant's search, or None for the search's default.
        seeds: The final runs of each variant. It is 0 unless the study is multi-seed.
    """

    spec: StudySpec
    trials: int | None = None
    seeds: int = 0
    data: DataConfig = field(default_factory=DataConfig)
    resources: ResourceConfig = field(default_factory=ResourceConfig)
    storage: StorageConfig = field(default_factory=StorageConfig)

    settings: Mapping[str, object] = _declare_option(
        {}, "Model", "Fix a setting, as in width=128. Repeatable.", cli_type=list[str], metavar="K=V", flag="--set"
    )
    preset: str | None = _declare_option(None, "Model", "paper: start from the published settings.", metavar="NAME")
    seed: int = _declare_option(
        0, "Model", "Seeds the weights, the order of the data and the search. Default: 0.", cli_type=int
    )
    objective: str = _declare_option(
        "auc", "Study", "What tuning optimizes: METRIC, TASK or TASK.METRIC. Default: mean auc.", is_multi_run_only=True
    )
    time_budget: float | None = _declare_option(  # seconds
        None,
        "Study",
        "Pause after this long, as in 30m.",
        metavar="TIME",
        is_multi_run_only=True,
        is_resume_option=True,
    )
    dry_run: bool = _declare_option(
        False,
        "Study",
        "Validate everything and show the plan.",
        cli_type=bool,
        flag="--dry-run",
        is_multi_run_only=True,
        is_resume_option=True,
    )

    @classmethod
    def from_options(
        cls, kind: str, options: Mapping[str, Any], *, trials: int | None = None, seeds: int = 0
    ) -> StudyConfig:
        """Build the config of a study of type `kind` from flat keyword `options`. None selects an option's default.

        Raises:
            TypeError: This type of study takes no option of that name.
            UniRankError: A value is invalid.
        """
        spec = get_study_spec(kind)
        for name in options.keys() - list_options(spec).keys():
            raise TypeError(f"{kind}() got an unexpected keyword argument '{name}'")

        def select_values(group: type) -> dict[str, Any]:
            return {name: options[name] for name, _ in _iter_options(group) if options.get(name) is not None}

        groups = {name: group(**select_values(group)) for name, group in _GROUPS.items()}
        return cls(spec=spec, trials=trials, seeds=seeds, **groups, **select_values(cls))

    def __post_init__(self) -> None:
        if self.preset not in (None, *PRESETS):
            raise build_unknown_name_error("preset", self.preset, PRESETS)
        if self.trials is not None and not 1 <= self.trials <= MAX_TRIALS:
            raise UniRankError(f"--trials must be from 1 to {MAX_TRIALS:,}, not {self.trials}.")
        if self.spec.is_multi_seed and not 1 <= self.seeds <= MAX_SEEDS:
            raise UniRankError(f"--seeds is the number of seeds, from 1 to {MAX_SEEDS}, not {self.seeds}.")
        if not 0 <= self.seed < 2**63:
            raise UniRankError(f"--seed must be from 0 to 2**63 - 1, not {self.seed}.")
        if self.time_budget is not None and not self.time_budget > 0:
            raise UniRankError(f"--time-budget must be above zero, not {self.time_budget}.")


def list_options(spec: StudySpec | None = None) -> dict[str, OptionInfo]:
    """Return the options that a study of type `spec` takes, by keyword. Without `spec`, return all of them."""
    return {
        name: info
        for group in (StudyConfig, *_GROUPS.values())
        for name, info in _iter_options(group)
        if not (info.is_multi_run_only and spec and spec.is_single_run)
    }


def list_resume_options() -> dict[str, OptionInfo]:
    """Return the options that `resume` takes, by keyword."""
    return {name: info for name, info in list_options().items() if info.is_resume_option}


def _iter_options(group: type) -> Iterator[tuple[str, OptionInfo]]:
    for group_field in dataclasses.fields(group):
        if "option" in group_field.metadata:
            yield group_field.name, group_field.metadata["option"]
