"""The classification of failures, and the retry policy."""

import dataclasses

import pytest
import ray.exceptions
import torch

from tests.studies.support import build_trial
from unirank.runtime.failures import WORKER_LOST, Failure
from unirank.storage import StorageError
from unirank.studies.execution.retry import RetryPolicy
from unirank.training.events import Setup

OUT_OF_MEMORY = Failure("", "memory")


def simulate_failures(jobs, *, remote_storage=False):
    """Return the action and the micro-batch limit after each job: a start step, and its workers' failures."""
    policy, trial, decisions = RetryPolicy(remote_storage), build_trial(0, []), []
    for start_step, failures in jobs:
        policy.record_start(trial.number, start_step)
        for failure in failures:
            policy.record_failure(trial.number, failure)
        setup = Setup("", "", False, trial.max_micro_batch_size or 5, 100, None)
        decision = policy.decide_retry(dataclasses.replace(trial, setup=setup))
        decisions.append((decision.action, decision.max_micro_batch_size))
        trial = dataclasses.replace(trial, max_micro_batch_size=decision.max_micro_batch_size)
    return decisions


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), "memory"),
        (ray.exceptions.OutOfMemoryError("Task was killed due to the node running low on memory."), "memory"),
        (torch.distributed.DistBackendError("NCCL error: remote process exited"), "lost"),
        (ray.exceptions.WorkerCrashedError(), "lost"),
        (StorageError("Cannot write"), "storage"),
        (ValueError("out of memory, in a message from the model's code"), "fault"),
    ],
)
def test_failure_from_exception_classifies_cause(error, cause):
    assert Failure.from_exception(error).cause == cause


def test_retry_policy_restarts_while_trial_makes_progress():
    decisions = simulate_failures([(step, []) for step in (0, 0, 5, 9, 12, 12, 12)])
    assert [action for action, _ in decisions] == ["restart"] * 6 + ["fail"]


def test_retry_policy_halves_micro_batch_to_one_regardless_of_report_order():
    failures_by_job = [[OUT_OF_MEMORY, WORKER_LOST], [WORKER_LOST, OUT_OF_MEMORY], [], [OUT_OF_MEMORY], [OUT_OF_MEMORY]]
    decisions = simulate_failures([(0, failures) for failures in failures_by_job])
    assert decisions == [*[("restart", size) for size in (3, 2, 2, 1)], ("fail", 1)]


def test_retry_policy_fails_trial_on_fault_among_lost_workers():
    assert simulate_failures([(0, [WORKER_LOST, Failure("a bug"), WORKER_LOST])]) == [("fail", None)]


@pytest.mark.parametrize(("remote_storage", "actions"), [(False, ["halt"]), (True, ["restart", "restart", "halt"])])
def test_retry_policy_retries_storage_errors_only_on_object_store(remote_storage, actions):
    decisions = simulate_failures([(0, [Failure("", "storage")])] * len(actions), remote_storage=remote_storage)
    assert [action for action, _ in decisions] == actions
