"""Sampling with Optuna, and early stopping."""

import itertools
import math
import statistics

import pytest
from optuna.trial import TrialState

from tests.studies.support import CLICK_AUC, build_trial, load_space
from unirank.studies.design.objective import Objective
from unirank.studies.search.sampler import propose_params, should_stop, to_optuna_trial


def test_tpe_is_deterministic_and_outperforms_random_search(tmp_path):
    space = load_space(tmp_path, "learning_rate: {low: 1e-6, high: 1, log: true}")
    log_errors = {"tpe": [], "random": []}
    for search, seed in itertools.product(log_errors, range(4)):
        trials = []
        for number in range(25):
            params = next(propose_params(space, search, CLICK_AUC, seed, trials))
            log_error = abs(math.log10(params["learning_rate"]) + 2)
            trials.append(build_trial(number, [0.9 - log_error / 10] * 5, "finished", **params))
            log_errors[search] += [log_error] if number >= 10 else []
        assert next(propose_params(space, search, CLICK_AUC, seed, trials[:20])) == trials[20].params
    assert statistics.median(log_errors["tpe"]) < statistics.median(log_errors["random"]) / 2


def test_tpe_finds_single_setting_that_improves_on_defaults(tmp_path):
    names = ["tokens", "expansion", "depth", "width", "length"]
    space = load_space(tmp_path, "\n".join(f"{name}: [1, 2, 4]" for name in names))
    defaults = dict.fromkeys(names, 2)
    optimum = defaults | {"depth": 4}
    for seed in range(4):
        points = [defaults]
        for _ in range(19):
            aucs = [0.9 - sum(point[name] != optimum[name] for name in names) / 10 for point in points]
            trials = [build_trial(index, [aucs[index]] * 5, "finished", **point) for index, point in enumerate(points)]
            proposals = propose_params(space, "tpe", CLICK_AUC, seed, trials)
            points.append(next(proposal for proposal in proposals if proposal not in points))
        assert optimum in points


def test_to_optuna_trial_marks_stopped_and_diverged_trials_as_pruned(tmp_path):
    space = load_space(tmp_path, "tokens: [2, 4]")
    stopped, diverged = (
        to_optuna_trial(build_trial(1, [0.9], state, tokens=4), space, CLICK_AUC) for state in ("stopped", "diverged")
    )
    assert (stopped.state, stopped.intermediate_values) == (TrialState.PRUNED, {0: 0.9})
    assert (diverged.state, diverged.intermediate_values) == (TrialState.PRUNED, {})


def test_should_stop_trial_below_median():
    peers = [build_trial(0, [0.6, 0.7]), build_trial(1, [0.62], "stopped"), build_trial(2, [0.7, 0.8])]
    assert should_stop(build_trial(3, [0.61]), peers, CLICK_AUC)
    assert not should_stop(build_trial(3, [0.63]), peers, CLICK_AUC)
    assert should_stop(build_trial(3, [0.63, 0.74]), peers, CLICK_AUC)
    assert should_stop(build_trial(3, [0.61]), peers, Objective("logloss", ("click",)))


def test_should_stop_exempts_defaults_early_steps_and_first_trial_at_round():
    peers = [build_trial(1, [0.9])]
    assert not should_stop(build_trial(0, [0.5]), peers, CLICK_AUC)
    assert not should_stop(build_trial(2, [0.5], step=49), peers, CLICK_AUC)
    assert not should_stop(build_trial(2, [0.5, 0.5]), peers, CLICK_AUC)


@pytest.mark.parametrize("state", ["diverged", "failed"])
def test_should_stop_ignores_diverged_and_failed_peers(state):
    peers = [build_trial(0, [0.6]), build_trial(1, [0.99], state)]
    assert not should_stop(build_trial(2, [0.61]), peers, CLICK_AUC)
