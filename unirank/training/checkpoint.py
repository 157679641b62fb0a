"""Checkpoints from which a run resumes bit for bit, and the timing of their writes."""

import contextlib
import copy
import io
import time
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from unirank.data.batches import Batch
from unirank.distributed import DistributedContext
from unirank.files import compute_digest
from unirank.serialization import stored_as, to_stored
from unirank.storage import Location, wrap_storage_errors
from unirank.training.events import Progress
from unirank.training.serialization import CorruptFileError, read_tensors, write_tensors
from unirank.training.step import Learner

FORMAT_VERSION = 1
DEFAULT_INTERVAL = 60.0  # seconds
MAX_TIME_FRACTION = 0.04  # the limit on a write's duration, as a fraction of the time since the previous write
# Early writes may exceed that fraction of the whole run by this factor, which stays under 5% if the run ends early.
_BUDGET_FACTOR = 1.15
_ASSUMED_BYTES_PER_SECOND = 10**8  # until a write has been timed


@dataclass(frozen=True)
class CheckpointConfig:
    """Where one run keeps its latest checkpoint, and how often it writes one."""

    directory: Location  # every worker must be able to read it
    interval: float = DEFAULT_INTERVAL  # the minimum seconds between two writes

    @property
    def file(self) -> Location:
        """The checkpoint file."""
        return self.directory / "checkpoint.pt"

    @property
    def timer_file(self) -> Location:
        """The timer's state, in a separate file because a checkpoint can't contain the duration of its own write."""
        return self.directory / "timer.pt"


@dataclass(frozen=True)
class LoopState:
    """The position in an epoch. The sample order follows from the seed, so this determines the remaining batches."""

    round_index: int = field(metadata=stored_as("round"))
    progress: Progress
    worker_samples: list[int]
    max_micro_batch_size: int = field(metadata=stored_as("capacity"))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "LoopState":
        """Return the state that `to_stored` converted to `stored`."""
        return cls(stored["round"], Progress(**stored["progress"]), stored["worker_samples"], stored["capacity"])


class CheckpointTimer:
    """Schedules a write every `interval` seconds, or less often if writing would exceed `MAX_TIME_FRACTION`.

    The first write after a start waits only for `interval`, if the time budget of the whole run allows it. Until a
    write is timed, its duration is estimated from `state_bytes`. Times such as `now` are in seconds on one clock.
    """

    def __init__(self, interval: float, state_bytes: int, now: float) -> None:
        self._interval, self._start_time, self._last_write_time, self._has_written = interval, now, now, False
        self._write_seconds = state_bytes / _ASSUMED_BYTES_PER_SECOND
        self.total_write_seconds = 0.0

    def is_due(self, now: float, remaining_seconds: float) -> bool:
        """Return whether to write at `now`, if the rest of the run is expected to take `remaining_seconds`."""
        budget = MAX_TIME_FRACTION * _BUDGET_FACTOR * (now - self._start_time + remaining_seconds)
        spare_seconds = budget - self.total_write_seconds - self._write_seconds
        # Early writes after restarts must not consume the budget of the remaining regular writes.
        can_write_early = not self._has_written and (
            not self.total_write_seconds or spare_seconds >= MAX_TIME_FRACTION * remaining_seconds
        )
        elapsed = now - self._last_write_time
        is_amortized = self._write_seconds <= MAX_TIME_FRACTION * elapsed
        return elapsed >= self._interval and spare_seconds >= 0 and (can_write_early or is_amortized)

    def record_write(self, start_time: float, end_time: float) -> None:
        """Record a write that lasted from `start_time` to `end_time`."""
        self._last_write_time, self._write_seconds, self._has_written = end_time, end_time - start_time, True
        self.total_write_seconds += self._write_seconds

    def state_dict(self) -> dict[str, float]:
        """Return the durations as of the last write."""
        elapsed = self._last_write_time - self._start_time
        return {"write": self._write_seconds, "spent": self.total_write_seconds, "elapsed": elapsed}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Continue from a `state` that `state_dict` returned before a restart."""
        self._write_seconds, self.total_write_seconds = state["write"], state["spent"]
        self._start_time = self._last_write_time - state["elapsed"]


class CheckpointManager:
    """Saves and restores one run. Every worker makes the same calls, and rank 0 writes.

    Args:
        config: The directory and the interval. An existing checkpoint is read at once.
        context: This worker's rank and device.
        run_identity: JSON-like data that distinguishes this run. The checkpoint holds its digest.
        state_bytes: The estimated size of a checkpoint.

    Raises:
        CorruptFileError: If the existing checkpoint is corrupt, or has another `run_identity` or number of workers.
    """

    def __init__(
        self, config: CheckpointConfig, context: DistributedContext, run_identity: object, state_bytes: int
    ) -> None:
        self._file, self._timer_file, self._context = config.file, config.timer_file, context
        self._run_digest = compute_digest([run_identity, context.world_size])
        self.timer = CheckpointTimer(config.interval, state_bytes, time.perf_counter())
        self._stored: dict[str, Any] = {}
        with wrap_storage_errors(self._file, "read"):
            existing_files = config.directory.list_children()
            for file in existing_files:
                if context.rank == 0 and file.name.endswith(".partial"):
                    file.delete()  # the temporary file of a writer that was killed
        if context.all_gather_int(self._file in existing_files)[0]:
            remedy = "\nOnce it is deleted, the same command restarts this run from step 0."
            self._stored = read_tensors(self._file, FORMAT_VERSION, f"The checkpoint {self._file} is corrupt.{remedy}")
            if self._stored.get("run") != self._run_digest:
                raise CorruptFileError(f"The checkpoint {self._file} belongs to another run.{remedy}")
            if self._timer_file in existing_files:
                with contextlib.suppress(CorruptFileError):  # it affects only the timing of the next write
                    self.timer.load_state_dict(read_tensors(self._timer_file, FORMAT_VERSION, ""))

    @property
    def stored_state(self) -> LoopState | None:
        """The loop state of the checkpoint that was read, until `restore` is called. None without a checkpoint."""
        stored = self._stored.get("position")
        return LoopState.from_dict(stored) if stored else None

    def is_due(self, remaining_seconds: float) -> bool:
        """Return on every worker whether rank 0's timer is due, with `remaining_seconds` of training left."""
        return bool(self._context.all_gather_int(self.timer.is_due(time.perf_counter(), remaining_seconds))[0])

    def save(self, learner: Learner, state: LoopState, start_time: float) -> None:
        """Write `learner` and `state`, and time the write from the `time.perf_counter` value `start_time`.

        Weights and optimizer states are the same on all workers, so they are stored once.
        """
        local_bytes = _serialize_state(_get_local_state(learner)).to(self._context.device)
        byte_counts = self._context.all_gather_int(len(local_bytes)).tolist()
        [gathered_bytes] = self._context.all_gather_rows(local_bytes)
        if self._context.rank == 0:
            content = {
                "run": self._run_digest,
                "position": to_stored(state),
                "weights": learner.ranker.state_dict(),
                "dense": learner.dense_optimizer.state_dict(),
                "squares": [optimizer.squared_gradient_sums for optimizer in learner.sparse_optimizers],
                "workers": gathered_bytes.split(byte_counts),
            }
            write_tensors(self._file, FORMAT_VERSION, content)
        self.timer.record_write(start_time, time.perf_counter())
        if self._context.rank == 0:
            write_tensors(self._timer_file, FORMAT_VERSION, self.timer.state_dict())

    def restore(self, learner: Learner) -> None:
        """Load the checkpoint into `learner` and torch's global RNG.

        Call it before the first update, so that a CUDA graph captures the restored optimizer's tensors.
        """
        stored, self._stored, device = self._stored, {}, self._context.device
        local_bytes = stored["workers"][self._context.rank].numpy().tobytes()
        local_state = torch.load(io.BytesIO(local_bytes), device, weights_only=True)
        if learner.padder and local_state["padded"] and local_state["padded_rows"] == learner.padder.row_count:
            learner.padder.static_batch = Batch(**local_state["padded"])
        if self._context.world_size > 1:
            # DDP rebuilds its buckets after the first update, which changes the summation order of the all-reduce.
            learner.update([], 0, 1)
        learner.ranker.load_state_dict(stored["weights"])
        # Without a copy, the optimizer would keep the file memory-mapped.
        learner.dense_optimizer.load_state_dict(copy.deepcopy(stored["dense"]))
        for optimizer, squared_sums in zip(learner.sparse_optimizers, stored["squares"], strict=True):
            optimizer.squared_gradient_sums.copy_(squared_sums)
        torch.set_rng_state(local_state["random"].cpu())
        if device.type == "cuda" and local_state["cuda_random"] is not None:
            torch.cuda.set_rng_state(local_state["cuda_random"].cpu(), device)


def _get_local_state(learner: Learner) -> dict[str, Any]:
    """Return the state that differs between workers: the RNGs, and the padded batch, whose size affects rounding."""
    device, batch = learner.context.device, learner.padder.static_batch if learner.padder else None
    return {
        "random": torch.get_rng_state(),
        "cuda_random": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "padded": {member.name: getattr(batch, member.name) for member in fields(batch)} if batch else None,
        "padded_rows": learner.padder.row_count if learner.padder else 0,
    }


def _serialize_state(state: dict[str, Any]) -> Tensor:
    torch.save(state, stream := io.BytesIO())
    return torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)
