"""The events that the training loop emits, and the outcome that it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from unirank.training.cost import Cost
from unirank.training.evaluation import Evaluation


@dataclass(frozen=True)
class Setup:
    """The execution settings chosen for this hardware. It is emitted before the first step."""

    hardware: str
    precision: str
    compiled: bool
    micro_batch: int
    steps: int
    cost: Cost
    steps_done: int = 0  # in the checkpoint that the run resumes from
    rounds_done: int = 0  # in that checkpoint
    gpu: bool = False


@dataclass(frozen=True)
class Progress:
    """The cumulative counters of a run. It is emitted about once a second."""

    step: int
    samples: int
    seconds: float  # of loading and training, without evaluation
    loss: float  # summed over tasks and averaged over the samples since the previous event
    warm_up_samples: int = 0  # of the first step after each start, which loads and compiles
    warm_up_seconds: float = 0.0  # of those first steps

    @property
    def samples_per_second(self) -> float:
        """The steady throughput, or the overall throughput if only warm-up steps have run."""
        return self.steady_throughput or (self.samples / self.seconds if self.seconds else 0.0)

    @property
    def steady_seconds(self) -> float:
        """`samples` divided by `steady_throughput`: the training time without loading and compilation overhead."""
        return self.samples / self.steady_throughput if self.steady_throughput else self.seconds

    @property
    def steady_throughput(self) -> float | None:
        """Samples per second without the warm-up, or None until there are such samples."""
        samples, seconds = self.samples - self.warm_up_samples, self.seconds - self.warm_up_seconds
        return samples / seconds if samples and seconds > 0 else None


@dataclass(frozen=True)
class RoundEnd:
    """The validation metrics at the end of a round."""

    round: int
    progress: Progress
    valid: Evaluation  # on the same subset of users in every round


@dataclass(frozen=True)
class CheckpointStart:
    """A checkpoint is about to be written. A run that resumes from it does not repeat the earlier events."""

    step: int


@dataclass(frozen=True)
class Outcome:
    """The result of `fit`."""

    state: Literal["finished", "stopped", "diverged"]
    progress: Progress
    worker_samples: list[int]  # by rank
    peak_memory: int  # bytes, the maximum over workers
    valid: Evaluation | None = None  # on the whole split, if the epoch finished
    test: Evaluation | None = None  # measured only on request
    scoring_latency: float | None = None  # seconds, measured only on request
    checkpoint_seconds: float = 0.0


TrainingEvent = Setup | Progress | RoundEnd | CheckpointStart
EventListener = Callable[[TrainingEvent], bool]
"""Receives each event, on rank 0 only, and returns whether to continue training.

False for a `RoundEnd` stops the run without a checkpoint. False for a `Progress` pauses it with a checkpoint.
"""
