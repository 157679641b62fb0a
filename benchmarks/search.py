"""Compare the default search with a full grid search, by best validation score and by cost.

The grid has 36 points: two model settings, crossed with three learning rates. Seed noise is the standard deviation of
the grid's best point over five seeds. All studies resume, so --time-budget can split the work over several commands.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from scipy.stats import median_abs_deviation

import unirank
from unirank.studies.records import Trial
from unirank.studies.store.journal import read_journals
from unirank.workspace.layout import Workspace

LEARNING_RATES = [1e-4, 3e-4, 1e-3]
GRIDS = {
    "rankmixer": {"tokens": [2, 4, 8, 16], "expansion": [1, 2, 4], "learning_rate": LEARNING_RATES},
    "ssr": {"tokens": [2, 4, 8], "inhibition": [0.05, 0.1, 0.3, 0.5], "learning_rate": LEARNING_RATES},
}
NOISE_SEED_COUNT = 4  # in addition to the grid's seed
MAX_SAMPLE_FRACTION = 0.25  # of the grid's training samples, for a search to meet the target


class TimeBudgetExceededError(Exception):
    """The deadline passed before a study finished."""


class SearchBenchmark:
    """Runs studies on `dataset` in `home`, for at most `time_budget` seconds in total."""

    def __init__(self, dataset: str, home: Path, time_budget: float) -> None:
        self.dataset, self.home, self.deadline = dataset, home, time.monotonic() + time_budget

    def run_study(self, study_function: Callable, **options) -> list[Trial]:
        """Call `study_function` with `options`, and return the study's trials in order of completion.

        Raises:
            TimeBudgetExceededError: The deadline passed first.
        """
        if (remaining_seconds := self.deadline - time.monotonic()) <= 0:
            raise TimeBudgetExceededError
        result = study_function(
            dataset=self.dataset, home=self.home, threads=1, device="cpu", time_budget=remaining_seconds, **options
        )
        if time.monotonic() > self.deadline:
            raise TimeBudgetExceededError
        self.objective = result.plan.definition.objective
        [trials] = [trials for name, _, trials in read_journals(self.home / "studies") if name == result.study]
        return sorted(trials, key=lambda trial: trial.ended_at)

    def get_score(self, trial: Trial) -> float:
        """Return the validation objective of `trial`, or minus infinity if it did not finish."""
        return self.objective.compute_sort_key(trial.valid)

    def compare_with_grid(self, model: str, seeds: list[int]) -> Iterator[str]:
        """Run the grid of `model` and one default search per seed in `seeds`, and yield the lines of the report."""
        with tempfile.TemporaryDirectory() as directory:
            (space_path := Path(directory) / "grid.yaml").write_text(json.dumps(GRIDS[model]))
            grid_trials = self.run_study(unirank.tune, model=model, search="grid", space=space_path)
        best_trial = max(grid_trials, key=self.get_score)
        repeated_trials = self.run_study(
            unirank.benchmark, models=model, settings=best_trial.params, trials=1, seeds=NOISE_SEED_COUNT
        )
        scores = [self.get_score(trial) for trial in (best_trial, *repeated_trials)]
        grid_score, noise = scores[0], estimate_seed_noise(scores)
        grid_sample_count = sum(trial.samples_seen for trial in grid_trials)
        yield from [
            f"{model}: {len(grid_trials)} points in {sum_cpu_seconds(grid_trials):.0f} CPU s."
            f" The best is {grid_score:.4f}: {best_trial.params}.",
            f"  On other seeds: {', '.join(f'{score:.4f}' for score in scores[1:])}. Seed noise is {noise:.4f}.",
            "  seed    best  against the grid  share of samples  CPU s  CPU s to come within noise  target",
        ]
        for seed in seeds:
            trials = self.run_study(unirank.tune, model=model, seed=seed)
            best_score = max(map(self.get_score, trials))
            sample_fraction = sum(trial.samples_seen for trial in trials) / grid_sample_count
            first_match = next((trial for trial in trials if self.get_score(trial) >= grid_score - noise), None)
            seconds_to_match = f"{sum_cpu_seconds(trials, until=first_match.ended_at):.0f}" if first_match else "-"
            status = "met" if first_match and sample_fraction <= MAX_SAMPLE_FRACTION else "missed"
            yield (
                f"  {seed:4}  {best_score:.4f}  {best_score - grid_score:+16.4f}  {sample_fraction:16.1%}"
                f"  {sum_cpu_seconds(trials):5.0f}  {seconds_to_match:>26}  {status}"
            )


def estimate_seed_noise(scores: list[float]) -> float:
    """Return a robust standard deviation of `scores`. An outlier must not inflate it and so loosen the target."""
    return min(statistics.stdev(scores), float(median_abs_deviation(scores, scale="normal")))


def sum_cpu_seconds(trials: list[Trial], until: float = float("inf")) -> float:
    """Return the total wall time of single-threaded `trials` before the timestamp `until`, evaluation included.

    This equals CPU time only on an idle machine. A resumed trial counts with its training time alone.
    """
    return sum(
        trial.progress.seconds if trial.restarts else min(trial.ended_at, until) - trial.started_at
        for trial in trials
        if trial.started_at < until
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", type=Path, required=True, help="the directory that stores the studies")
    parser.add_argument("--models", nargs="+", choices=GRIDS, default=list(GRIDS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="one search is run for each")
    parser.add_argument("--dataset", default="demo")
    parser.add_argument("--time-budget", type=float, default=86_400, metavar="SECONDS")
    options = parser.parse_args()
    workspace, lines = Workspace.from_options(options.home), []
    benchmark = SearchBenchmark(options.dataset, workspace.home, options.time_budget)
    try:
        with workspace.open_ray_session():
            for model in options.models:
                for line in benchmark.compare_with_grid(model, options.seeds):
                    lines.append(line)  # one at a time, so that a timeout keeps the earlier lines
    except TimeBudgetExceededError:
        sys.exit("\n".join([*lines, f"--time-budget {options.time_budget:g} expired. Rerun the command to resume."]))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
