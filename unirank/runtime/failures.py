"""Classifying the error that ended a job. The cause decides whether the job is retried."""

import logging
from dataclasses import dataclass
from typing import Literal

import ray.exceptions
import torch
import torch.distributed as dist

from unirank.errors import UniRankError
from unirank.storage import StorageError
from unirank.training.serialization import CorruptFileError

logger = logging.getLogger(__name__)

FailureCause = Literal["fault", "lost", "memory", "storage", "corruption"]


@dataclass(frozen=True)
class Failure:
    """The reason why a job ended without an `Outcome`.

    Attributes:
        reason: A short message for the user.
        cause: A "lost" worker or node, exhausted "memory", a "storage" error, "corruption" of a checkpoint, or
            "fault" for any other exception.
    """

    reason: str
    cause: FailureCause = "fault"

    @classmethod
    def from_exception(cls, error: BaseException) -> Failure:
        """Log the traceback of `error`, and return its summary."""
        logger.error("The job failed.", exc_info=error)
        cause = _classify_error(error)
        if isinstance(error, UniRankError):
            return cls(str(error).strip()[:1000], cause)
        if cause == "lost":
            return WORKER_LOST
        return cls(" ".join(f"{type(error).__name__}: {error}".splitlines()[:2])[:400], cause)


WORKER_LOST = Failure("The worker process died, or its node was lost. It may have run out of memory.", "lost")


def _classify_error(error: BaseException) -> FailureCause:
    message = str(error)
    if isinstance(error, StorageError):
        return "storage"
    if isinstance(error, CorruptFileError):
        return "corruption"
    if isinstance(error, torch.OutOfMemoryError | MemoryError | ray.exceptions.OutOfMemoryError):
        return "memory"
    if isinstance(error, RuntimeError) and ("can't allocate memory" in message or "out of memory" in message):
        return "memory"  # The CPU allocator and CUDA's libraries have no exception type for it.
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in message):
        return "lost"  # Another rank has exited.
    if isinstance(error, ray.exceptions.RayError) and not isinstance(error, ray.exceptions.RayTaskError):
        return "lost"
    return "fault"
