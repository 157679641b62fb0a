"""Schedulers select a study's next trial. They depend only on the recorded trials, so a resume loses no state."""

import collections
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import override

from unirank.studies.design.space import Params
from unirank.studies.plan import StudyPlan
from unirank.studies.records import Trial, compute_run_identity, select_best_trial
from unirank.studies.search.sampler import should_stop
from unirank.studies.search.tuner import TrialRequest, VariantTuner


class TrialScheduler:
    """Schedules the single search of `plan`, whose winner keeps its weights and is evaluated on the test split.

    `reusable_studies` holds the terminal trials of other studies, for a subclass that reuses them. In each method,
    `trials` are all trials of the study so far.
    """

    keeps_weights = True

    def __init__(self, plan: StudyPlan, reusable_studies: Iterable[list[Trial]] = ()) -> None:
        self._reusable_studies = list(reusable_studies)
        self._plan, self._spec, self._objective = plan, plan.definition.spec, plan.definition.objective
        self._tuners = {
            key: VariantTuner(variant_plan.variant, variant_plan.grid, variant_plan.trial_count, plan.definition)
            for key, variant_plan in plan.variant_plans.items()
        }

    def request_trial(self, trials: Collection[Trial]) -> TrialRequest | None:
        """Return the trial that follows `trials`, or None if none can start before a running one ends."""
        [tuner] = self._tuners.values()
        request = tuner.request_trial(trials)
        return replace(request, role="final") if request and self._spec.is_single_run else request

    def reuse_trials(self, trials: Collection[Trial]) -> list[Trial]:
        """Return the trials of other studies that this one needs now, numbered to follow `trials`."""
        return []

    def should_rerun(self, trial: Trial, trials: Collection[Trial]) -> bool:
        """Return whether `trial`, from an earlier command, runs again."""
        return not trial.is_terminal

    def should_stop(self, trial: Trial, trials: Collection[Trial]) -> bool:
        """Return whether ASHA stops `trial`, which has just ended a round."""
        can_stop = trial.role == "tuning" and self._plan.variant_plans[trial.variant_key].variant.early_stop
        return can_stop and should_stop(trial, _filter_tuning_trials(trial.variant_key, trials), self._objective)

    def should_evaluate_test(self, trial: Trial) -> bool:
        """Return whether the job of `trial` evaluates the test split as soon as it has trained."""
        return trial.role == "final" and self._spec.evaluates_test

    def select_winner(self, trials: Collection[Trial]) -> Trial | None:
        """Return the one of `trials` that keeps its weights, if any."""
        return select_best_trial(trials, self._objective)

    def list_sharing_variants(self, trial: Trial) -> tuple[str, ...]:
        """Return the keys of the other variants that use the result of `trial`."""
        return ()

    def has_succeeded(self, trials: Collection[Trial]) -> bool:
        """Return whether `trials` hold a result to report."""
        return self.select_winner(trials) is not None


class MultiSeedScheduler(TrialScheduler):
    """Tunes each variant of `plan`, and then runs its best settings on several seeds."""

    keeps_weights = False  # each run's command reproduces it

    def __init__(self, plan: StudyPlan, reusable_studies: Iterable[list[Trial]] = ()) -> None:
        super().__init__(plan, reusable_studies)
        self._reusable_final_runs = {
            trial.identity: trial
            for study in self._reusable_studies
            for trial in study
            if trial.role == "final" and (trial.test or not self.should_evaluate_test(trial))
        }
        self._final_requests: dict[str, dict[str, TrialRequest]] = {}  # by key of a tuned variant, then run identity

    @override
    def request_trial(self, trials: Collection[Trial]) -> TrialRequest | None:
        # A search learns most from sequential trials, so the variant with the fewest running ones goes first.
        running_counts = collections.Counter(
            trial.variant_key for trial in trials if trial.state == "running" and trial.role == "tuning"
        )
        started_identities = {trial.identity for trial in trials if trial.role == "final"}
        for key in sorted(self._tuners, key=running_counts.__getitem__):
            if not self._is_tuned(key, trials) and (
                request := self._tuners[key].request_trial(_filter_tuning_trials(key, trials))
            ):
                return request
            for identity, request in self._get_final_requests(key, trials).items():
                if identity not in started_identities:
                    return request
        return None

    @override
    def reuse_trials(self, trials: Collection[Trial]) -> list[Trial]:
        all_trials = list(trials)
        for key, tuner in self._tuners.items():
            if not _filter_tuning_trials(key, all_trials):
                searches = (_filter_tuning_trials(key, study) for study in self._reusable_studies)
                for trial in tuner.select_reusable_trials(max(searches, key=len, default=[])):
                    all_trials.append(replace(trial, number=len(all_trials)))
        started_identities = {trial.identity for trial in all_trials if trial.role == "final"}
        for key in self._tuners:
            for identity, request in self._get_final_requests(key, all_trials).items():
                if identity not in started_identities and (run := self._reusable_final_runs.get(identity)):
                    started_identities.add(identity)
                    if not self.should_evaluate_test(run):
                        run = replace(run, test=None, scoring_latency=None)
                    all_trials.append(
                        replace(run, number=len(all_trials), variant_key=key, shared_with=(), params=request.params)
                    )
        return all_trials[len(trials) :]

    @override
    def should_rerun(self, trial: Trial, trials: Collection[Trial]) -> bool:
        # A variant's settings are final once one of its final runs has started.
        return not trial.is_terminal and (trial.role == "final" or not _has_final_runs(trial.variant_key, trials))

    @override
    def select_winner(self, trials: Collection[Trial]) -> None:
        return None

    @override
    def list_sharing_variants(self, trial: Trial) -> tuple[str, ...]:
        identity = trial.identity if trial.role == "final" else None
        keys = {key for key, requests in self._final_requests.items() if identity in requests}
        return tuple(sorted({*trial.shared_with, *keys} - {trial.variant_key}))

    @override
    def has_succeeded(self, trials: Collection[Trial]) -> bool:
        return any(trial.role == "final" and trial.state == "finished" for trial in trials)

    def _is_tuned(self, key: str, trials: Collection[Trial]) -> bool:
        return (
            key in self._final_requests
            or _has_final_runs(key, trials)
            or self._tuners[key].is_complete(_filter_tuning_trials(key, trials))
        )

    def _get_final_requests(self, key: str, trials: Collection[Trial]) -> dict[str, TrialRequest]:
        """Return a variant's final runs by identity. It has none while it is tuned, or if no tuning trial finished."""
        if key not in self._final_requests and self._is_tuned(key, trials):
            tuning_trials = _filter_tuning_trials(key, trials)
            best_trial = select_best_trial(tuning_trials, self._objective)
            if best_trial or not tuning_trials:
                self._final_requests[key] = self._build_final_requests(key, best_trial.params if best_trial else {})
        return self._final_requests.get(key, {})

    def _build_final_requests(self, key: str, params: Params) -> dict[str, TrialRequest]:
        variant = self._plan.variant_plans[key].variant
        recipes = [variant.build_recipe(params, seed) for seed in self._plan.seeds]
        return {
            compute_run_identity(variant.model, recipe.get_settings(), recipe.seed): TrialRequest(
                key, "final", params, recipe
            )
            for recipe in recipes
        }


def _filter_tuning_trials(variant_key: str, trials: Collection[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.variant_key == variant_key and trial.role == "tuning"]


def _has_final_runs(variant_key: str, trials: Collection[Trial]) -> bool:
    return any(trial.variant_key == variant_key and trial.role == "final" for trial in trials)
