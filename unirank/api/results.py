"""What the functions that train return, and how a finished study becomes a result."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from unirank.api.prediction import log_run_model
from unirank.display import ProgressCallback
from unirank.models.registry import get_short_name
from unirank.serialization import to_stored
from unirank.settings import SettingValue
from unirank.storage import Location
from unirank.studies.execution.launch import StudyOutcome
from unirank.studies.plan import StudyPlan
from unirank.studies.records import Trial, TrialRole, TrialState
from unirank.training.evaluation import Evaluation

if TYPE_CHECKING:
    import pandas as pd

    from unirank.reporting.report import Report


@dataclass(frozen=True)
class RunResult:
    """A run that finished its epoch and was evaluated on the test split.

    Attributes:
        params: The values that the search chose.
        negatives_drawn: The negatives were sampled, so scores are not probabilities and there is no logloss.
        command: The command that reproduces the run.
    """

    run_id: str
    trial: int
    params: dict[str, SettingValue]
    settings: dict[str, SettingValue]
    objective: float | None
    valid: Evaluation = field(repr=False)
    test: Evaluation = field(repr=False)
    dense_parameters: int
    embedding_parameters: int
    samples_per_second: float
    peak_memory_bytes: int | None
    precision: str
    compiled: bool
    worker_samples: list[int]
    simulated: bool
    negatives_drawn: bool
    weights: Location
    command: str

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `--json`."""
        result: dict[str, Any] = to_stored(self) | {"weights": str(self.weights)}
        for metrics in (*result["valid"].values(), *result["test"].values()):
            del metrics["leave_one_out"]
        return result


@dataclass(frozen=True)
class TrialResult:
    """One trial of a search. The `objective` of one that did not finish is that of its last round."""

    number: int
    run_id: str
    params: dict[str, SettingValue]  # its values of the searched settings
    state: TrialState
    objective: float | None
    samples_seen: int
    worker_samples: list[int]
    trainer: str
    error: str | None


@dataclass(frozen=True)
class TuneResult:
    """A search. After a dry run it holds only the plan, which is None if the data would take long to prepare."""

    plan: StudyPlan | None
    trials: tuple[TrialResult, ...] = field(default=(), repr=False)
    best: RunResult | None = None
    tracking_uri: str | None = None

    @property
    def study(self) -> str | None:
        """The study's name."""
        return self.plan.name if self.plan else None

    @property
    def gain(self) -> float | None:
        """The winner's objective minus that of the default settings."""
        default = self.trials[0].objective if self.trials and self.trials[0].state == "finished" else None
        best = self.best.objective if self.best else None
        return None if default is None or best is None else best - default

    def frame(self) -> pd.DataFrame:
        """Return a row per trial, with a column per searched setting."""
        import pandas as pd

        rows = to_stored(self.trials)
        return pd.DataFrame(
            [{key: value for key, value in row.items() if key != "params"} | row["params"] for row in rows]
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `--json`."""
        return {
            "study": self.study,
            "plan": self.plan.to_dict() if self.plan else None,
            "trials": to_stored(list(self.trials)),
            "best": self.best.to_dict() if self.best else None,
            "gain": self.gain,
            "tracking_uri": self.tracking_uri,
        }


@dataclass(frozen=True)
class SweepRun:
    """One tuning trial or final run of a multi-seed study.

    Attributes:
        groups: Its size on each axis, or its variant in each ablation.
        params: The values that tuning chose.
        command: The command that reproduces it, and keeps the weights.
    """

    number: int
    run_id: str
    model: str
    groups: dict[str, str]
    role: TrialRole
    seed: int
    params: dict[str, SettingValue]
    state: TrialState
    objective: float | None
    samples_seen: int
    command: str
    error: str | None


@dataclass(frozen=True)
class SweepResult:
    """A multi-seed study. After a dry run it holds only the plan. It has a report once a final run has finished."""

    plan: StudyPlan | None
    runs: tuple[SweepRun, ...] = field(default=(), repr=False)
    complete: bool = False  # False if the time budget paused it
    report: Report | None = None
    tracking_uri: str | None = None

    @property
    def study(self) -> str | None:
        """The study's name."""
        return self.plan.name if self.plan else None

    def frame(self) -> pd.DataFrame:
        """Return the report's table: a row per size, model or variant."""
        import pandas as pd

        return self.report.frame() if self.report else pd.DataFrame()

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `--json`."""
        return {
            "fits": [],
            "rows": [],
            **(self.report.to_dict() if self.report else {}),
            "study": self.study,
            "complete": self.complete,
            "plan": self.plan.to_dict() if self.plan else None,
            "runs": to_stored(list(self.runs)),
            "tracking_uri": self.tracking_uri,
        }


def finalize_search(outcome: StudyOutcome) -> TuneResult:
    """Log the winner in `outcome` as an MLflow model, and return the search's result."""
    plan, store = outcome.plan, outcome.store
    if not (plan and store):
        return TuneResult(plan)
    trials = tuple(
        TrialResult(
            number=trial.number,
            run_id=store.get_run_id(trial),
            params={name: trial.settings.get(name) for name in plan.first_variant_plan.variant.space.names},
            state=trial.state,
            objective=plan.definition.objective.compute_value(trial.latest_metrics),
            samples_seen=trial.samples_seen,
            worker_samples=trial.worker_samples,
            trainer=trial.trainer,
            error=trial.error,
        )
        for trial in sorted(store.trials, key=lambda trial: trial.number)
    )
    best = _build_run_result(plan, outcome.winner, store.get_run_id(outcome.winner)) if outcome.winner else None
    if best:
        log_run_model(outcome.workspace, best.run_id, best.weights, plan.dataset)
        store.back_up_run(best.run_id)
    return TuneResult(plan, trials, best, store.tracking_uri)


def finalize_run(outcome: StudyOutcome) -> RunResult:
    """Log the single run in `outcome` as an MLflow model, and return its result."""
    result = finalize_search(outcome).best
    assert result  # a single run has no dry run and no time budget
    return result


def finalize_sweep(outcome: StudyOutcome, callback: ProgressCallback) -> SweepResult:
    """Write the report of the multi-seed study in `outcome`, notify `callback`, and return its result."""
    plan, store = outcome.plan, outcome.store
    if not (plan and store):
        return SweepResult(plan)
    definition = plan.definition
    runs = tuple(
        SweepRun(
            number=trial.number,
            run_id=store.get_run_id(trial),
            model=get_short_name(trial.model),
            groups={label.group: label.label for label in definition.get_labels(trial)},
            role=trial.role,
            seed=trial.seed,
            params=trial.params,
            state=trial.state,
            objective=definition.objective.compute_value(trial.latest_metrics),
            samples_seen=trial.samples_seen,
            command=definition.format_command(trial, plan.train_arguments),
            error=trial.error,
        )
        for trial in sorted(store.trials, key=lambda trial: trial.number)
    )
    study_report = None
    if outcome.has_succeeded:
        from unirank.api.analysis import report  # slow to import, and a dry run does not need it

        callback.on_message("Writing the report.")
        study_report = report(store.get_run_id(), home=outcome.workspace.home, storage=outcome.workspace.storage)
    return SweepResult(plan, runs, outcome.state == "finished", study_report, store.tracking_uri)


def _build_run_result(plan: StudyPlan, trial: Trial, run_id: str) -> RunResult:
    assert trial.setup and trial.progress and trial.valid and trial.test and trial.weights
    definition = plan.definition
    return RunResult(
        run_id=run_id,
        trial=trial.number,
        params=trial.params,
        settings=trial.settings,
        objective=definition.objective.compute_value(trial.valid),
        valid=trial.valid,
        test=trial.test,
        dense_parameters=trial.setup.cost.dense_parameters,
        embedding_parameters=trial.setup.cost.embedding_parameters,
        samples_per_second=trial.progress.samples_per_second,
        peak_memory_bytes=trial.peak_memory,
        precision=trial.setup.precision,
        compiled=trial.setup.compiled,
        worker_samples=trial.worker_samples,
        simulated=definition.simulated,
        negatives_drawn=definition.schema.sampled_negatives,
        weights=trial.weights,
        command=definition.format_command(trial, plan.train_arguments),
    )
