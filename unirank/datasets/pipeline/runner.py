"""The interface through which pipeline stages run their tasks, and its local implementation."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

_MAX_THREADS = 4  # each task uses up to about 1 GB of memory


class TaskRunner(Protocol):
    """An executor of the independent tasks of one stage."""

    def __call__[T](self, stage: str, tasks: Sequence[Callable[[int], T]]) -> list[T]:
        """Call each of `tasks` with its thread count, and return the results in order. `stage` labels the progress."""


def run_in_threads[T](stage: str, tasks: Sequence[Callable[[int], T]]) -> list[T]:
    """Run `tasks` as a `TaskRunner`, without Ray. Threads suffice, because Arrow and DuckDB release the GIL."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        return list(pool.map(lambda task: task(1), tasks))
