"""The retry policy for trials whose job ended without a result."""

from dataclasses import dataclass, field
from typing import Literal

from unirank.runtime.failures import WORKER_LOST, Failure
from unirank.studies.records import Trial

# Consecutive restarts without a new checkpoint. A process that dies more often has a deterministic fault.
MAX_RESTARTS_WITHOUT_PROGRESS = 2


@dataclass(frozen=True)
class RetryDecision:
    """What to do about a failed job."""

    action: Literal["restart", "fail", "halt"]  # "fail" ends the trial, and "halt" the whole study
    failure: Failure
    max_micro_batch_size: int | None  # the limit for the next job

    @property
    def explanation(self) -> str:
        """The description of a restart, which completes the sentence "Trial N ..."."""
        if self.failure.cause == "memory":
            return f"ran out of memory, and resumes with at most {self.max_micro_batch_size:,} samples per micro-batch"
        problem = "lost a worker" if self.failure.cause == "lost" else "could not reach the storage"
        return f"{problem}, and restarts from its last checkpoint, if any, when resources are available"


@dataclass
class RetryPolicy:
    """Tracks the failures of each trial within one command, and decides whether to restart it."""

    remote_storage: bool  # errors of an object store are often transient, unlike those of a disk
    # All by trial number:
    _failures: dict[int, Failure] = field(default_factory=dict)
    _failed_trials: set[int] = field(default_factory=set)
    _start_steps: dict[int, int] = field(default_factory=dict)
    _failures_without_progress: dict[int, int] = field(default_factory=dict)

    def record_start(self, trial_number: int, step: int) -> None:
        """Record that a job of `trial_number` starts from `step`. A later step than before counts as progress."""
        if step > self._start_steps.get(trial_number, step):
            self._failures_without_progress.pop(trial_number, None)
        self._start_steps[trial_number] = step

    def record_failure(self, trial_number: int, failure: Failure) -> None:
        """Record a `failure` that a worker of `trial_number` reports.

        When one worker fails, its peers report a lost worker, so the first other cause is the root cause.
        """
        if self._failures.get(trial_number, WORKER_LOST).cause == "lost":
            self._failures[trial_number] = failure

    def has_failed_before(self, trial_number: int) -> bool:
        """Return whether a job of `trial_number` has failed during this command."""
        return trial_number in self._failed_trials

    def decide_retry(self, trial: Trial) -> RetryDecision:
        """Return the decision for `trial`, whose job has just failed. Running out of memory halves its micro-batch."""
        self._failed_trials.add(trial.number)
        failure = self._failures.pop(trial.number, WORKER_LOST)
        if failure.cause == "memory" and trial.setup:
            micro_batch_size = min(trial.setup.micro_batch, trial.max_micro_batch_size or trial.setup.micro_batch)
            if micro_batch_size > 1:
                return RetryDecision("restart", failure, (micro_batch_size + 1) // 2)
        if failure.cause == "lost" or (failure.cause == "storage" and self.remote_storage):
            failure_count = self._failures_without_progress.get(trial.number, 0) + 1
            self._failures_without_progress[trial.number] = failure_count
            if failure_count <= MAX_RESTARTS_WITHOUT_PROGRESS:
                return RetryDecision("restart", failure, trial.max_micro_batch_size)
        return RetryDecision("halt" if failure.cause == "storage" else "fail", failure, trial.max_micro_batch_size)
