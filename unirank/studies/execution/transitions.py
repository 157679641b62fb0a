"""The state transitions of a trial. They are pure: the caller supplies the time, and persists the result."""

from dataclasses import replace

from unirank.studies.records import Trial, TrialState
from unirank.training.events import Outcome, Progress, RoundEnd, Setup, TrainingEvent

MAX_CURVE_POINTS = 100


def apply_event(trial: Trial, event: TrainingEvent) -> Trial:
    """Return the running `trial` after `event` from its training loop."""
    match event:
        case Setup():  # drop the progress after the checkpoint, which the job reports again
            curve = [point for point in trial.curve if point.step <= event.steps_done]
            progress = curve[-1] if curve else None
            return replace(trial, setup=event, curve=curve, progress=progress, rounds=trial.rounds[: event.rounds_done])
        case Progress():
            min_spacing = trial.setup.steps / MAX_CURVE_POINTS if trial.setup else 0
            extends_curve = not trial.curve or event.step - trial.curve[-1].step >= min_spacing
            return replace(trial, progress=event, curve=[*trial.curve, event] if extends_curve else trial.curve)
        case RoundEnd():
            return replace(trial, rounds=[*trial.rounds, event])
    return trial


def apply_outcome(trial: Trial, outcome: Outcome, now: float, *, is_pruned: bool) -> Trial:
    """Return `trial` after it ended with `outcome` at the time `now`.

    A trial that ended early has the state "stopped" if `is_pruned`, and otherwise "interrupted".
    """
    return replace(
        end_trial(trial, "interrupted" if outcome.state == "stopped" and not is_pruned else outcome.state, now),
        progress=outcome.progress,
        worker_samples=outcome.worker_samples,
        peak_memory=outcome.peak_memory,
        valid=outcome.valid,
        test=outcome.test,
        scoring_latency=outcome.scoring_latency,
        checkpoint_seconds=outcome.checkpoint_seconds,
    )


def end_trial(trial: Trial, state: TrialState, now: float, error: str | None = None) -> Trial:
    """Return `trial` in the end `state` at the time `now`, with the message `error` if it failed."""
    return replace(trial, state=state, ended_at=now, error=error)


def restart_trial(trial: Trial, new_attempt: Trial) -> Trial:
    """Return `trial` running again with its history, on the threads and trainer of `new_attempt`."""
    # An MLflow run can't change its `threads` parameter.
    attempt_id = trial.attempt_id if new_attempt.threads == trial.threads else new_attempt.attempt_id
    return replace(
        trial,
        state="running",
        ended_at=None,
        error=None,
        restarts=trial.restarts + 1,
        attempt_id=attempt_id,
        threads=new_attempt.threads,
        trainer=new_attempt.trainer,
    )
