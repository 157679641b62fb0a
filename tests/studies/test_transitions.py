"""The pure state transitions of a trial."""

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unirank.studies.execution.transitions import MAX_CURVE_POINTS, apply_event, apply_outcome
from unirank.studies.records import Trial
from unirank.training.events import Outcome, Progress, RoundEnd, Setup

NEW_TRIAL = Trial(0, "attempt", "variant", "tuning", "lr", 0, {}, {}, "actor", 1, 0.0)
STEPS_PER_ROUND = 70


def build_events(step_count, first_step, last_step):
    """Return the events of a job that resumes after `first_step` and is killed after `last_step`."""
    rounds_done = first_step // STEPS_PER_ROUND
    events = [Setup("cpu", "float32", False, 1, step_count, None, steps_done=first_step, rounds_done=rounds_done)]
    for step in range(first_step + 1, last_step + 1):
        events.append(progress := Progress(step, step, float(step), 0.5))
        if step % STEPS_PER_ROUND == 0:
            events.append(RoundEnd(step // STEPS_PER_ROUND - 1, progress, {}))
    return events


@given(st.lists(st.integers(0, 350), min_size=3, max_size=3, unique=True).map(sorted))
def test_resumed_trial_has_history_of_uninterrupted_trial(steps):
    checkpoint_step, crash_step, step_count = steps
    events = build_events(step_count, 0, crash_step) + build_events(step_count, checkpoint_step, step_count)

    resumed = functools.reduce(apply_event, events, NEW_TRIAL)

    expected = functools.reduce(apply_event, build_events(step_count, 0, step_count), NEW_TRIAL)
    assert (resumed.curve, resumed.rounds, resumed.progress) == (expected.curve, expected.rounds, expected.progress)
    assert [round_end.round for round_end in resumed.rounds] == list(range(step_count // STEPS_PER_ROUND))
    assert 1 <= len(resumed.curve) <= MAX_CURVE_POINTS


@pytest.mark.parametrize(
    ("loop_state", "is_pruned", "expected_state"),
    [("stopped", True, "stopped"), ("stopped", False, "interrupted"), ("finished", True, "finished")],
)
def test_apply_outcome_distinguishes_pruning_from_pausing(loop_state, is_pruned, expected_state):
    trial = apply_outcome(NEW_TRIAL, Outcome(loop_state, Progress(3, 96, 1.0, 0.5), [96], 0), 7.0, is_pruned=is_pruned)
    assert (trial.state, trial.ended_at, trial.samples_seen) == (expected_state, 7.0, 96)
