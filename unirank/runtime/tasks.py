"""Running the stages of data preparation as Ray tasks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from unirank.datasets.sql import MEMORY_PER_THREAD_MB
from unirank.display import ProgressCallback
from unirank.errors import UniRankError


@dataclass(frozen=True)
class RayTaskRunner:
    """A `TaskRunner` that distributes tasks over the running Ray instance, and reports progress to `callback`."""

    callback: ProgressCallback

    def __call__[T](self, stage: str, tasks: Sequence[Callable[[int], T]]) -> list[T]:
        """Call each of the `tasks` of `stage` with its thread count. Return their results, or raise the first error."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        nodes = nodes or [{"CPU": 1, "memory": 0}]  # The tasks then wait for the autoscaler.
        thread_bytes = MEMORY_PER_THREAD_MB * 10**6
        max_threads = max(min(node["CPU"], node["memory"] // thread_bytes) for node in nodes)
        threads = max(int(min(sum(node["CPU"] for node in nodes) // len(tasks), max_threads)), 1)
        task_bytes = threads * thread_bytes if max_threads else None
        remote_function: Any = ray.remote(_run_task).options(num_cpus=threads, memory=task_bytes)
        result_refs = [remote_function.remote(task, threads) for task in tasks]
        pending_refs = result_refs
        self.callback.on_progress(stage, 0, len(tasks))
        while pending_refs:
            ready_refs, pending_refs = ray.wait(pending_refs)
            get_task_result(ready_refs[0])
            self.callback.on_progress(stage, len(tasks) - len(pending_refs), len(tasks))
        return ray.get(result_refs)


def get_task_result(result_ref: Any) -> Any:
    """Return `ray.get(result_ref)`. A task's `UniRankError` is re-raised without Ray's remote traceback."""
    try:
        return ray.get(result_ref)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UniRankError):
            raise error.cause from None
        raise


def _run_task[T](task: Callable[[int], T], threads: int) -> T:
    return task(threads)
