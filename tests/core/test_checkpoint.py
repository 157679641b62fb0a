"""Interrupted and resumed runs, compared with uninterrupted ones."""

import contextlib
import dataclasses
import itertools
import os
import resource
import signal

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from tests.support import build_tiny_ranker, join_process_group
from unirank.errors import UniRankError
from unirank.storage import Location, StorageError
from unirank.training import checkpoint, loop
from unirank.training.checkpoint import CheckpointConfig, CheckpointTimer
from unirank.training.events import CheckpointStart, Progress, RoundEnd
from unirank.training.hardware import CPU
from unirank.training.loop import fit
from unirank.training.serialization import CorruptFileError

SETTINGS = {"batch_size": 32, "micro_batch": 7, "dropout": 0.2, "depth": 1}


@pytest.fixture(autouse=True)
def emit_progress_every_step(monkeypatch):
    monkeypatch.setattr(loop, "PROGRESS_INTERVAL_SECONDS", 1e-9)


def run_training(dataset, directory=None, pause_at=None, max_micro_batch_size=None, device=CPU, **settings):
    """Train with checkpoints in `directory` until step `pause_at`, and return the weights, outcome and events."""
    ranker, events = build_tiny_ranker(device=device, **SETTINGS | settings), []

    def record_event(event):
        events.append(event)
        return not (isinstance(event, Progress) and event.step == pause_at)

    checkpoints = directory and CheckpointConfig(Location.from_path(directory))
    outcome = fit(
        ranker,
        dataset.manifest,
        dataset.read,
        record_event,
        checkpoints=checkpoints,
        max_micro_batch_size=max_micro_batch_size,
    )
    return ranker.state_dict(), outcome, events


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": "muon", "run_length": 3},
        {"model": "unimixer"},
        pytest.param({"compile": "on"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_resume_gives_identical_weights(random_dataset, tmp_path, settings):
    expected_weights, outcome, events = run_training(random_dataset, **settings)
    segments = [run_training(random_dataset, tmp_path, step, **settings) for step in (1, 4, 15, 19, None)]
    assert [(received_events[0].steps_done, received_events[0].rounds_done) for *_, received_events in segments] == [
        (0, 0), (1, 0), (4, 1), (15, 4), (19, 4),
    ]  # fmt: skip
    torch.testing.assert_close(segments[-1][0], expected_weights, rtol=0, atol=0)
    assert segments[-1][1].worker_samples == outcome.worker_samples

    def get_round_losses(received_events):
        return [(end.round, end.valid["click"].logloss) for end in received_events if isinstance(end, RoundEnd)]

    resumed_events = [event for *_, received_events in segments for event in received_events]
    assert get_round_losses(resumed_events) == get_round_losses(events)


def test_resume_after_crash_uses_last_timed_checkpoint(random_dataset, tmp_path, monkeypatch):
    def crash_at_step_10(event):
        assert event != CheckpointStart(10)
        return True

    monkeypatch.setattr(checkpoint, "MAX_TIME_FRACTION", 1e9)
    with pytest.raises(AssertionError):
        fit(
            build_tiny_ranker(**SETTINGS),
            random_dataset.manifest,
            random_dataset.read,
            crash_at_step_10,
            checkpoints=CheckpointConfig(Location.from_path(tmp_path), 0),
        )
    (tmp_path / ".checkpoint.pt.0.partial").write_text("left by a killed writer")
    weights, _, events = run_training(random_dataset, tmp_path)
    assert events[0].steps_done == 9
    assert sorted(os.listdir(tmp_path)) == ["checkpoint.pt", "timer.pt"]  # noqa: PTH208
    torch.testing.assert_close(weights, run_training(random_dataset)[0], rtol=0, atol=0)


def test_resume_keeps_reduced_micro_batch_size(random_dataset, tmp_path):
    run_training(random_dataset, tmp_path, 3)
    assert run_training(random_dataset, tmp_path, 6, max_micro_batch_size=3)[2][0].micro_batch == 3
    assert run_training(random_dataset, tmp_path, 7)[2][0].micro_batch == 3


def run_worker(rank, dataset, directory):
    loop.PROGRESS_INTERVAL_SECONDS = 1e-9
    with join_process_group(rank, 3, directory):
        expected_weights = run_training(dataset)[0]
        run_training(dataset, directory / "checkpoints", 9)
        dist.barrier()
        torch.testing.assert_close(
            run_training(dataset, directory / "checkpoints")[0], expected_weights, rtol=0, atol=0
        )


@pytest.mark.slow
def test_resume_is_exact_with_three_workers(random_dataset, tmp_path, monkeypatch):
    """With three workers, unlike two, the summation order of an all-reduce affects its rounding."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_worker, args=(random_dataset, tmp_path), nprocs=3)


@pytest.mark.gpu
def test_resume_works_with_cuda_graph(random_dataset, tmp_path):
    options = {"device": torch.device("cuda"), "compile": "on", "micro_batch": None, "dropout": 0}
    run_training(random_dataset, tmp_path, 9, **options)
    torch.testing.assert_close(
        run_training(random_dataset, tmp_path, **options)[0],
        run_training(random_dataset, **options)[0],
        rtol=1e-3,
        atol=1e-4,
    )


@given(interval=st.floats(0, 600), gigabytes=st.floats(0.001, 20), gigabytes_per_second=st.floats(0.1, 3))
def test_timer_keeps_writes_under_five_percent(interval, gigabytes, gigabytes_per_second):
    timer, now, write_seconds, write_times = CheckpointTimer(interval, int(gigabytes * 1e9), 0), 0.0, 0.0, []
    duration = gigabytes / gigabytes_per_second
    for _ in range(3000):
        now += 10
        if timer.is_due(now, 0):
            write_times.append(now)
            now, write_seconds = now + duration, write_seconds + duration
            timer.record_write(write_times[-1], now)
            assert write_seconds < 0.05 * now
    assert len(write_times) >= 0.8 * now / (max(interval, 25 * duration) + 10 + duration) - 1


@given(
    gigabytes=st.floats(0.001, 20),
    gigabytes_per_second=st.floats(0.1, 3),
    steps=st.integers(1, 3000),
    restart_steps=st.integers(7, 3000),
)
def test_timer_keeps_writes_under_five_percent_across_restarts(gigabytes, gigabytes_per_second, steps, restart_steps):
    timer, now, write_seconds = CheckpointTimer(60, int(gigabytes * 1e9), 0), 0.0, 0.0
    for step in range(1, steps + 1):
        now += 10
        if timer.is_due(now, 10 * (steps - step)):
            timer.record_write(now, now := now + gigabytes / gigabytes_per_second)
            write_seconds += gigabytes / gigabytes_per_second
        if step % restart_steps == 0:
            state, timer = timer.state_dict(), CheckpointTimer(60, int(gigabytes * 1e9), now)
            timer.load_state_dict(state)
    assert write_seconds < 0.05 * now


def test_timer_writes_early_after_each_start_of_long_run():
    timer, hour = CheckpointTimer(60, 8 * 10**9, 0), 3600
    assert timer.is_due(60, 10 * hour) and not timer.is_due(60, hour / 4)
    timer.record_write(60, 100)
    assert not timer.is_due(1090, 10 * hour) and timer.is_due(1110, 10 * hour)
    resumed_timer = CheckpointTimer(60, 8 * 10**9, 5000)
    resumed_timer.load_state_dict(timer.state_dict())
    assert resumed_timer.is_due(5060, 10 * hour)
    # The restored timer uses the measured 40 seconds per write, not the assumed 80.
    assert not resumed_timer.is_due(5060, hour) and resumed_timer.is_due(6010, hour)


def test_resume_restores_checkpoint_seconds(random_dataset, tmp_path):
    write_seconds = run_training(random_dataset, tmp_path, 2)[1].checkpoint_seconds
    assert run_training(random_dataset, tmp_path)[1].checkpoint_seconds == write_seconds > 0
    (tmp_path / "timer.pt").write_text("corrupt")
    assert run_training(random_dataset, tmp_path)[1].state == "finished"


def test_throughput_excludes_first_step_of_each_start(random_dataset, tmp_path):
    received_events = [
        event
        for step in (3, None)
        for event in run_training(random_dataset, tmp_path, step)[2]
        if isinstance(event, Progress)
    ]
    steady_pairs = [(before, after) for before, after in itertools.pairwise(received_events) if after.step != 4]
    samples, seconds = (
        sum(getattr(after, name) - getattr(before, name) for before, after in steady_pairs)
        for name in ("samples", "seconds")
    )
    assert received_events[-1].samples_per_second == pytest.approx(samples / seconds)
    assert received_events[-1].seconds > seconds and received_events[0].samples_per_second > 0


@pytest.mark.parametrize("corruption", ["truncated", "empty", "bit flip", "code"])
def test_resume_reports_corrupt_checkpoint_path(random_dataset, tmp_path, corruption):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    weights, file = run_training(random_dataset, tmp_path, 2)[0], tmp_path / "checkpoint.pt"
    content = bytearray(file.read_bytes())
    content[content.index(max(weights.values(), key=torch.numel).numpy().tobytes()) + 99] ^= 1
    file.write_bytes({"truncated": content[:5000], "bit flip": content}.get(corruption, b""))
    if corruption == "code":
        torch.save({"format_version": 1, "weights": Payload()}, file)
    with pytest.raises(CorruptFileError, match=r"checkpoint\.pt is corrupt"):
        run_training(random_dataset, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_resume_rejects_other_run_and_newer_format(random_dataset, tmp_path):
    run_training(random_dataset, tmp_path, 2)
    other_dataset = dataclasses.replace(
        random_dataset, manifest=dataclasses.replace(random_dataset.manifest, fingerprint="other")
    )
    for dataset, settings in (
        (random_dataset, {"seed": 1}),
        (random_dataset, {"learning_rate": 0.5}),
        (other_dataset, {}),
    ):
        with pytest.raises(UniRankError, match="belongs to another run"):
            run_training(dataset, tmp_path, **settings)
    torch.save({"format_version": 2}, tmp_path / "checkpoint.pt")
    with pytest.raises(UniRankError, match="needs a newer UniRank"):
        run_training(random_dataset, tmp_path)


@contextlib.contextmanager
def limit_file_size(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("size_fraction", [0, 0.5, 0.999])
def test_failed_write_keeps_previous_checkpoint(random_dataset, tmp_path, size_fraction):
    run_training(random_dataset, tmp_path, 2)
    original = (tmp_path / "checkpoint.pt").read_bytes()
    with pytest.raises(StorageError, match="Free some space"), limit_file_size(int(size_fraction * len(original))):
        run_training(random_dataset, tmp_path, 3)
    assert [file.read_bytes() for file in tmp_path.iterdir() if file.name != "timer.pt"] == [original]
