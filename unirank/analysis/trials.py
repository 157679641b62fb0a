"""The trials of a hyperparameter search: the best trial and the importance of each setting."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from unirank.analysis.estimate import to_json_value
from unirank.analysis.metadata import StudyMetadata
from unirank.errors import UniRankError
from unirank.metrics.registry import select_best_trial_number

MIN_IMPORTANCE_TRIALS = 8


@dataclass(frozen=True)
class TrialAnalysis:
    """The trials of a `tune` study, or the single trial of a `train` study.

    Raises:
        UniRankError: If no trial has finished.
    """

    metadata: StudyMetadata
    runs: pd.DataFrame  # a row per trial, ordered by trial number

    def __post_init__(self) -> None:
        if self.finished_runs.empty:
            raise UniRankError(f"Study '{self.metadata.study}' has no finished run.\nRun `unirank resume`.")

    @property
    def finished_runs(self) -> pd.DataFrame:
        """The runs that finished with an objective value."""
        return self.runs[(self.runs["state"] == "finished") & self.runs["objective"].notna()]

    @cached_property
    def best_run(self) -> pd.Series:
        """The finished run with the best objective value. The earliest wins a tie."""
        runs = self.finished_runs
        best_number = select_best_trial_number(
            dict(zip(runs["trial"], runs["objective"], strict=True)), self.metadata.metric
        )
        return runs[runs["trial"] == best_number].iloc[0]

    @property
    def objective_values(self) -> pd.Series:
        """The objective value of each trial; for a trial that stopped early, the value at its last round."""
        return self.runs["objective"].fillna(self.runs.get("rung/objective", self.runs["objective"]))

    @property
    def varied_settings(self) -> pd.DataFrame:
        """The searched settings that differ between trials, as strings. "–" marks a setting that a trial lacks."""
        settings = pd.DataFrame(list(self.runs["settings"]), self.runs.index).reindex(columns=self.best_run["searched"])
        return settings.loc[:, settings.nunique() > 1].fillna("–")

    @property
    def rows(self) -> list[dict[str, Any]]:
        """A JSON row per trial."""
        table = self.runs.reindex(columns=["trial", "run_id", "state", "samples_seen", "dense_parameters"])
        rows = table.assign(objective=self.objective_values).to_dict("records")
        return to_json_value([row | {"params": params} for row, params in zip(rows, self.runs["chosen"], strict=True)])

    def compute_importances(self) -> dict[str, float]:
        """Return the importance of each setting, from Optuna's PED-ANOVA on the ranks of the trials.

        A trial that stopped early ranks below those that trained longer. The result is empty with fewer than
        `MIN_IMPORTANCE_TRIALS` scored trials, or fewer than two varied settings.
        """
        import optuna

        scored = self.runs.assign(signed_objective=self.metadata.sign * self.objective_values)
        scored = scored[scored["signed_objective"].notna() & scored["state"].isin(["finished", "stopped"])]
        scored = scored.sort_values(["samples_seen", "signed_objective"])
        settings = self.varied_settings.loc[scored.index]
        settings = settings.loc[:, settings.nunique() > 1]
        if len(scored) < MIN_IMPORTANCE_TRIALS or settings.shape[1] < 2:
            return {}
        distributions: dict[str, optuna.distributions.BaseDistribution] = {}
        for name in list(settings):
            numbers = pd.to_numeric(settings[name], errors="coerce")
            if numbers.notna().all():  # ranks make logarithmic and linear ranges comparable
                settings[name] = numbers.rank(method="dense").astype(int)
                distributions[name] = optuna.distributions.IntDistribution(1, int(settings[name].max()))
            else:
                distributions[name] = optuna.distributions.CategoricalDistribution(sorted(set(settings[name])))
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(direction="maximize")
        for rank, params in enumerate(settings.to_dict("records")):
            study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=rank))
        with warnings.catch_warnings(action="ignore"):
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.3)
            importances = optuna.importance.get_param_importances(study, evaluator=evaluator)
        return {name: float(importance) for name, importance in importances.items()}
