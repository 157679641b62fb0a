"""The search of one variant: its defaults first, and then a grid, hill climbing or Optuna's proposals."""

import random
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from unirank.data.schema import Schema
from unirank.errors import UniRankError
from unirank.files import compute_digest
from unirank.studies.config import DEFAULT_TRIALS
from unirank.studies.design.objective import Objective
from unirank.studies.design.space import Params
from unirank.studies.design.variants import HILL_CLIMBING, Variant
from unirank.studies.records import StudyDefinition, Trial, TrialRole, select_best_trial
from unirank.studies.search.sampler import propose_params
from unirank.training.recipe import Recipe

_TYPICAL_HILL_CLIMBING_TRIALS = 4  # the default, its two neighbours, and often one more step


@dataclass(frozen=True)
class TrialRequest:
    """A trial that the study should start."""

    variant_key: str
    role: TrialRole
    params: Params
    recipe: Recipe


class VariantTuner:
    """Proposes the tuning trials of `variant`. In each method, `trials` are that variant's tuning trials so far.

    Args:
        variant: What is tuned.
        grid: The result of `enumerate_grid`.
        max_trials: The limit on trials. Hill climbing ignores it, and ends at a local optimum.
        definition: The study, for its objective, seed and schema.
    """

    def __init__(self, variant: Variant, grid: dict[str, Params], max_trials: int, definition: StudyDefinition) -> None:
        self._variant, self._grid, self._definition = variant, grid, definition
        self._is_hill_climbing = variant.search == HILL_CLIMBING
        self._max_trials = len(variant.space.dimensions[0].choices) if self._is_hill_climbing else max_trials
        self._is_space_exhausted = False

    def request_trial(self, trials: Collection[Trial]) -> TrialRequest | None:
        """Return the trial that follows `trials`, or None if the search is over or must wait for running ones."""
        if self._is_space_exhausted or len(trials) >= self._max_trials:
            return None
        tried_digests = {compute_digest(trial.settings) for trial in trials}
        for params in self._iter_candidates(trials, tried_digests):
            recipe = self._variant.try_build_recipe(params, self._definition.schema, self._definition.seed)
            if recipe and compute_digest(settings := recipe.get_settings()) not in tried_digests:
                effective_params = {name: value for name, value in params.items() if name in settings}
                return TrialRequest(self._variant.key, "tuning", effective_params, recipe)
        self._is_space_exhausted = not self._is_hill_climbing
        return None

    def select_reusable_trials(self, other_trials: Collection[Trial]) -> list[Trial]:
        """Return as many of another study's `other_trials` as fit the limit, which reserves one for the defaults."""
        non_default_trials = [trial for trial in other_trials if not self._has_default_settings(trial)]
        default_trials = filter(self._has_default_settings, other_trials)
        return [*default_trials, *non_default_trials[: max(self._max_trials - 1, 0)]][: self._max_trials]

    def is_complete(self, trials: Collection[Trial]) -> bool:
        """Return whether all `trials` have ended, and no other will follow."""
        if any(trial.is_pending for trial in trials):
            return False
        is_at_optimum = self._is_hill_climbing and bool(trials) and not any(self._iter_neighbours(trials))
        return is_at_optimum or self._is_space_exhausted or len(trials) >= self._max_trials

    def _has_default_settings(self, trial: Trial) -> bool:
        return trial.settings == self._variant.default_settings

    def _iter_candidates(self, trials: Collection[Trial], tried_digests: set[str]) -> Iterator[Params]:
        variant, definition = self._variant, self._definition
        if not any(map(self._has_default_settings, trials)):  # even reused trials can lack the defaults
            yield {}
        if variant.search == "grid":
            yield from (params for digest, params in self._grid.items() if digest not in tried_digests)
        elif self._is_hill_climbing:
            yield from self._iter_neighbours(trials)
        else:
            yield from propose_params(variant.space, variant.search, definition.objective, definition.seed, trials)

    def _iter_neighbours(self, trials: Collection[Trial]) -> Iterator[Params]:
        """Yield the untried neighbours of the default, then of the best value, so the best is never on a boundary."""
        [name] = self._variant.space.names
        choices: list[Any] = [value for (value,) in self._variant.space.dimensions[0].choices]
        choices.sort()
        tried_values = [trial.settings[name] for trial in trials]
        centres = [self._variant.default_settings[name]]
        if all(trial.state != "running" for trial in trials):
            best_trial = select_best_trial(trials, self._definition.objective)
            diverged_values: list[Any] = [trial.settings[name] for trial in trials if trial.state == "diverged"]
            centres += [best_trial.settings[name]] if best_trial else sorted(diverged_values)[:1]
        for index in map(choices.index, centres):
            yield from ({name: value} for value in choices[max(index - 1, 0) : index + 2] if value not in tried_values)


def enumerate_grid(variant: Variant, schema: Schema, objective: Objective) -> dict[str, Params]:
    """Return the distinct grid points of `variant` that fit `schema`, by settings digest, without its defaults.

    The result is empty for another search method. Raises `UniRankError` if any search has no valid point.
    """

    def compute_settings_digest(params: Params) -> str:
        recipe = variant.try_build_recipe(params, schema)
        return compute_digest(recipe.get_settings()) if recipe else ""

    if variant.search == HILL_CLIMBING or not variant.space.dimensions:
        return {}
    grid_points = variant.space.iter_grid_points() if variant.search == "grid" else ()
    points = {compute_settings_digest(params): params for params in grid_points}
    if not any(points or map(compute_settings_digest, propose_params(variant.space, "random", objective, 0, []))):
        raise UniRankError(f"The search space holds no combination of settings that {variant.model} accepts.")
    excluded_digests = ("", compute_digest(variant.default_settings))
    return {digest: params for digest, params in points.items() if digest not in excluded_digests}


def sample_typical_params(variant: Variant, grid: dict[str, Params], objective: Objective) -> Iterable[Params]:
    """Return a seeded sample of the params of `variant`, for cost estimates. `grid` is from `enumerate_grid`.

    Hill climbing gives none, because a learning rate does not change the cost.
    """
    if variant.search in ("grid", HILL_CLIMBING):
        return random.Random(0).sample(list(grid.values()), len(grid))
    return propose_params(variant.space, "random", objective, 0, [])


def estimate_trial_count(variant: Variant, grid: dict[str, Params], requested_trials: int | None) -> int:
    """Return the number of tuning trials of `variant`, given its `grid` and `--trials` as `requested_trials`."""
    if not variant.space.dimensions:
        return 0
    if variant.search == HILL_CLIMBING:
        return _TYPICAL_HILL_CLIMBING_TRIALS
    if variant.search == "grid":
        return min(requested_trials or len(grid) + 1, len(grid) + 1)
    return requested_trials or DEFAULT_TRIALS
