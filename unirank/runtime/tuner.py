"""Running a stream of jobs as Ray Tune trials."""

import tempfile
from typing import Any, Protocol

from ray import tune

from unirank.processes import override_environment
from unirank.runtime._ray_compat import HEAD_NODE_RESOURCES
from unirank.runtime.jobs import Job, run_job
from unirank.runtime.resources import Placement
from unirank.runtime.trainer import run_with_trainer


class JobSource(Protocol):
    """Supplies the jobs of a study to `run_trials`."""

    def get_next_job(self) -> Job | None:
        """Return the next job to start, or None if there is none until a running job ends."""

    def on_job_end(self, trial_number: int, /) -> None:
        """Handle the end of the job of `trial_number`, whether it returned or its process died."""

    def should_cancel_pending_jobs(self) -> bool:
        """Return whether the study is over and none of its remaining jobs has started."""


def run_trials(source: JobSource, placement: Placement, *, uses_ray_train: bool) -> None:
    """Run the jobs of `source` until none is left, `placement.parallel` at a time.

    Each job runs in a nested `TorchTrainer` if `uses_ray_train`, or else directly in a reused Tune actor.
    """
    tune_environment = {
        "TUNE_DISABLE_SIGINT_HANDLER": "1",  # KeyboardInterrupt must reach the caller.
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
        "TUNE_MAX_PENDING_TRIALS_PG": str(placement.parallel),
    }
    with tempfile.TemporaryDirectory(prefix="unirank-") as temp_directory, override_environment(tune_environment):
        tune.Tuner(
            tune.with_resources(_JobTrainable, _get_trial_resources),
            tune_config=tune.TuneConfig(
                search_alg=_JobSearcher(source, placement.parallel, uses_ray_train),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                # `run_with_trainer` cancels its own wait for resources.
                stop=None if uses_ray_train else _PendingJobStopper(source),
                storage_path=temp_directory,
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()


def _get_trial_resources(config: dict[str, Any]) -> tune.PlacementGroupFactory:
    """Reserve no CPU for a trial that only waits for its nested trainer, which requests its own resources."""
    bundle = HEAD_NODE_RESOURCES if config["uses_ray_train"] else config["job"].placement.worker_resources
    return tune.PlacementGroupFactory([bundle])


class _JobTrainable(tune.Trainable):
    """Runs a whole job in one step."""

    def step(self) -> dict[str, Any]:
        (run_with_trainer if self.config["uses_ray_train"] else run_job)(self.config["job"])
        return {"done": True}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True


class _PendingJobStopper(tune.Stopper):
    """Cancels the trials that still wait for a node. Running trials pause by themselves, with a checkpoint."""

    def __init__(self, source: JobSource) -> None:
        self._source = source

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._source.should_cancel_pending_jobs()

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its stopper, but a study resumes from its journal.


class _JobSearcher(tune.search.Searcher):
    """Adapts a `JobSource` to Tune's searcher interface."""

    def __init__(self, source: JobSource, max_parallel: int, uses_ray_train: bool) -> None:
        super().__init__()
        self._source, self._max_parallel, self._uses_ray_train = source, max_parallel, uses_ray_train
        self._running_trial_numbers: dict[str, int] = {}  # by Tune's trial id

    def suggest(self, trial_id: str) -> Any:
        if len(self._running_trial_numbers) >= self._max_parallel:
            return None
        job = self._source.get_next_job()
        if job is None:
            return None if self._running_trial_numbers else self.FINISHED  # A running trial may lead to another job.
        self._running_trial_numbers[trial_id] = job.trial_number
        return {"job": job, "uses_ray_train": self._uses_ray_train}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        self._source.on_job_end(self._running_trial_numbers.pop(trial_id))

    def set_search_properties(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def save(self, checkpoint_path: str) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher, but a study resumes from its journal.
