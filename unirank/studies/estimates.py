"""Estimates for planning a study: its duration, and the lengths of its samples' histories."""

import itertools
import statistics
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from unirank.data.blocks import Dataset, Manifest, get_column
from unirank.data.sampling import ROUND_ENDS
from unirank.errors import UniRankError
from unirank.runtime.resources import Placement
from unirank.studies.design.space import Params
from unirank.studies.design.variants import Variant
from unirank.studies.records import Trial
from unirank.training.cost import Cost, measure_cost

# These overheads were measured on the CPU machine of docs/performance.md.
_RAY_STARTUP_SECONDS = 5
_ACTOR_STARTUP_SECONDS = 9  # imports and the first read; later trials reuse the actor
_RAY_TRAIN_STARTUP_SECONDS = 15  # per trial
_ACTOR_REUSE_SECONDS = 1  # per trial

_CALIBRATION_TRIAL_COUNT = 20  # the most recent trials calibrate the estimates
_PRUNED_EPOCH_FRACTION = 5 / 16  # the mean, if half of the trials stop at each of 1/8, 1/4 and 1/2 of the epoch
_UNPRUNED_TRIAL_COUNT = 2  # the first trials have too few others to be compared with
_MIN_HISTORY_SAMPLES = 1_000_000


@dataclass(frozen=True)
class DurationEstimator:
    """Estimates wall-clock times for the dataset of `manifest` on the resources of `placement`."""

    manifest: Manifest
    placement: Placement
    uses_ray_train: bool  # each trial starts its own Ray Train workers, rather than reusing an actor

    def estimate_run_seconds(self, settings: Mapping[str, Any], cost: Cost, epoch_fraction: float = 1) -> float:
        """Return the duration of a run with `settings` and `cost` that completes `epoch_fraction` of its epoch."""
        placement = self.placement
        train_samples = self.manifest.samples("train") * ROUND_ENDS[settings["data_rounds"] - 1]
        # Evaluation is cheaper than training, so the validation samples count only once.
        samples_per_worker = (train_samples + self.manifest.samples("valid")) / placement.workers
        step_count = train_samples / settings["batch_size"]
        seconds = cost.estimate_seconds(samples_per_worker, step_count, gpu=placement.gpu, threads=placement.threads)
        return (_RAY_TRAIN_STARTUP_SECONDS if self.uses_ray_train else _ACTOR_REUSE_SECONDS) + epoch_fraction * seconds

    def estimate_search_trial_seconds(
        self, variant: Variant, points: Iterable[Params], point_count: int, trial_count: int
    ) -> float | None:
        """Estimate the mean duration of a search's trials, whose models are often larger than the default one.

        Args:
            variant: The variant to tune.
            points: Typical points of its search space.
            point_count: How many valid points to average over.
            trial_count: The number of trials in the search, which determines the fraction that can stop early.

        Returns:
            Seconds, or None if no point is valid or the model fails at one of them.
        """
        schema = self.manifest.schema
        unpruned_fraction = _UNPRUNED_TRIAL_COUNT / max(trial_count, _UNPRUNED_TRIAL_COUNT) if variant.early_stop else 1
        epoch_fraction = unpruned_fraction + (1 - unpruned_fraction) * _PRUNED_EPOCH_FRACTION
        valid_recipes = filter(None, (variant.try_build_recipe(point, schema) for point in points))
        try:
            durations = [
                self.estimate_run_seconds(recipe.get_settings(), measure_cost(recipe, schema), epoch_fraction)
                for recipe in itertools.islice(valid_recipes, max(point_count, 0))
            ]
        except UniRankError:  # a model that fails at some settings must not abort the planning
            return None
        return statistics.fmean(durations) if durations else None

    def estimate_remaining_seconds(
        self, run_durations: Collection[float], ended_trials: Collection[Trial], elapsed_seconds: float
    ) -> float:
        """Return the time until the remaining runs have ended.

        Args:
            run_durations: The estimated seconds of each remaining run.
            ended_trials: The trials so far, whose actual durations calibrate the estimates.
            elapsed_seconds: The time since planning, which counts against the start-up overhead.
        """
        if not run_durations:
            return 0
        startup_seconds = _RAY_STARTUP_SECONDS + (0 if self.uses_ray_train else _ACTOR_STARTUP_SECONDS)
        makespan = max(sum(run_durations) / self.placement.parallel, *run_durations)
        return max(startup_seconds - elapsed_seconds, 0) + self._compute_calibration_factor(ended_trials) * makespan

    def _compute_calibration_factor(self, trials: Collection[Trial]) -> float:
        """Return the actual over the estimated time of finished `trials`, except those that waited for an actor."""
        first_end = min((trial.ended_at for trial in trials if trial.ended_at), default=0)
        min_started_at = 0 if self.uses_ray_train else first_end
        comparable = [trial for trial in trials if trial.threads == self.placement.threads and not trial.restarts]
        durations = [
            (trial.ended_at - trial.started_at, self.estimate_run_seconds(trial.settings, trial.setup.cost))
            for trial in comparable[-_CALIBRATION_TRIAL_COUNT:]
            if trial.state == "finished" and trial.setup and trial.ended_at and trial.started_at >= min_started_at
        ]
        if not durations:
            return 1
        return sum(actual for actual, _ in durations) / sum(estimated for _, estimated in durations)


class HistoryLengthDistribution:
    """The history lengths of the training samples of `dataset`, beyond which a larger `length` adds nothing.

    They are counted on the first blocks, which are a random sample of the users.
    """

    def __init__(self, dataset: Dataset) -> None:
        cumulative_samples = np.cumsum([block.samples["train"] for block in dataset.manifest.blocks])
        block_count = min(int(cumulative_samples.searchsorted(_MIN_HISTORY_SAMPLES)) + 1, len(cumulative_samples))
        lengths = []
        for block in dataset.read(range(block_count)):
            event_counts = get_column(block.users, "events")
            history_starts = np.repeat(np.cumsum(event_counts) - event_counts, event_counts)
            lengths.append((get_column(block.events, "history_end") - history_starts)[block.get_positions("train")])
        self._lengths, self._counts = np.unique(np.concatenate(lengths), return_counts=True)

    def compute_mean_length(self, length: int) -> float:
        """Return the mean number of events, without padding, in histories that are truncated to `length`."""
        return float(np.average(np.minimum(self._lengths, length), weights=self._counts))
