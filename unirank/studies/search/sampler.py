"""Sampling and early stopping. Both are functions of the trials so far, so a resumed study loses no state."""

import statistics
from collections.abc import Collection, Iterator

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from unirank.data.sampling import ROUND_COUNT
from unirank.studies.design.objective import Objective
from unirank.studies.design.space import Params, SearchSpace
from unirank.studies.records import Trial

SEARCH_METHODS = ("tpe", "grid", "random")
MIN_STEPS_BEFORE_STOPPING = 50  # an eighth of the shortest epoch at the default batch size
_TPE_STARTUP_TRIALS = 6  # sampled at random, before TPE has enough data
_EXPLORATION_PERIOD = 4  # one trial in this many samples every dimension; the others vary one of the best trial's
_MAX_PROPOSALS = 200  # after this many consecutive rejections, the space counts as exhausted
_MAX_TPE_PROPOSALS = 10  # TPE can keep proposing a point that was already tried, so later proposals are random


def propose_params(
    space: SearchSpace, search: str, objective: Objective, seed: int, trials: Collection[Trial]
) -> Iterator[Params]:
    """Yield a bounded number of proposals for the next trial. The caller takes the first that is new and valid.

    Args:
        space: The space to sample, with relative dimensions resolved.
        search: "tpe" for Optuna's TPE sampler. Any other value samples at random.
        objective: Ranks the trials.
        seed: The study's seed. With the same `trials`, it gives the same proposals.
        trials: The search's trials so far.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {dimension.optuna_name: dimension.build_distribution() for dimension in space.dimensions}
    study = optuna.create_study(direction="maximize")
    observed_trials = [trial for trial in trials if trial.is_terminal or trial.state == "running"]
    study.add_trials([to_optuna_trial(trial, space, objective) for trial in observed_trials])
    for attempt in range(_MAX_PROPOSALS):
        sampler_seed = int(np.random.SeedSequence([seed, len(trials), attempt]).generate_state(1)[0])
        uses_tpe = search == "tpe" and attempt < _MAX_TPE_PROPOSALS
        study.sampler = (
            optuna.samplers.TPESampler(seed=sampler_seed, n_startup_trials=_TPE_STARTUP_TRIALS)
            if uses_tpe
            else optuna.samplers.RandomSampler(sampler_seed)
        )
        optuna_params = study.ask(distributions).params
        if uses_tpe and observed_trials and len(trials) % _EXPLORATION_PERIOD:
            optuna_params |= _select_pinned_params(space, objective, observed_trials, seed, len(trials) + attempt // 3)
        yield {
            name: value
            for dimension in space.dimensions
            for name, value in dimension.decode(optuna_params[dimension.optuna_name]).items()
        }


def to_optuna_trial(trial: Trial, space: SearchSpace, objective: Objective) -> FrozenTrial:
    """Return `trial` as an Optuna trial over `space` that maximizes `objective`.

    A stopped trial is pruned at its last round. A diverged one is pruned without values, which TPE ranks last.
    """
    value = objective.compute_signed_value(trial.valid)
    rounds = () if trial.state == "diverged" else trial.rounds
    round_values = {round_end.round: objective.compute_signed_value(round_end.valid) for round_end in rounds}
    dimensions = [dimension for dimension in space.dimensions if dimension.encode(trial.settings) is not None]
    final_state = TrialState.PRUNED if value is None else TrialState.COMPLETE
    return optuna.trial.create_trial(
        state=TrialState.RUNNING if trial.state == "running" else final_state,
        value=value,
        params={dimension.optuna_name: dimension.encode(trial.settings) for dimension in dimensions},
        distributions={dimension.optuna_name: dimension.build_distribution() for dimension in dimensions},
        intermediate_values={index: value for index, value in round_values.items() if value is not None},
    )


def should_stop(trial: Trial, trials: Collection[Trial], objective: Objective) -> bool:
    """Return whether `trial` is below the median `objective` of the other `trials` at the round that it just ended.

    This is asynchronous successive halving (ASHA). It never stops the trial with the default settings.
    """
    round_end = trial.rounds[-1]
    if not trial.params or round_end.round == ROUND_COUNT - 1 or round_end.progress.step < MIN_STEPS_BEFORE_STOPPING:
        return False
    peer_values = [
        peer_value
        for peer in trials
        if peer.number != trial.number and len(peer.rounds) > round_end.round and peer.latest_metrics
        if (peer_value := objective.compute_signed_value(peer.rounds[round_end.round].valid)) is not None
    ]
    value = objective.compute_signed_value(round_end.valid)
    return value is not None and bool(peer_values) and value < statistics.median(peer_values)


def _select_pinned_params(
    space: SearchSpace, objective: Objective, trials: list[Trial], seed: int, iteration: int
) -> dict[str, object]:
    """Return the best trial's Optuna values in all dimensions but one, which cycles with `iteration`.

    Defaults are usually good, and a sample that changes every dimension at once is nearly always worse.
    """
    best_trial = max(trials, key=lambda trial: (objective.compute_sort_key(trial.valid), -trial.number))
    order = np.random.default_rng(seed).permutation(len(space.dimensions))
    varied_dimension = space.dimensions[order[(iteration - iteration // _EXPLORATION_PERIOD) % len(order)]]
    params = {
        dimension.optuna_name: dimension.encode(best_trial.settings)
        for dimension in space.dimensions
        if dimension is not varied_dimension
    }
    return {name: value for name, value in params.items() if value is not None}
