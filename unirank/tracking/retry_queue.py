"""A background queue that retries failed tasks with exponential backoff."""

import threading
import time
from collections.abc import Callable

_MIN_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 15.0


class RetryQueue:
    """Runs tasks on one thread until each succeeds.

    Only the latest task of each key is kept, so the queue stays small however long an outage lasts.
    """

    def __init__(self) -> None:
        self._pending: dict[str, Callable[[], None]] = {}
        self._errors: dict[str, Exception] = {}
        self._condition = threading.Condition()
        self._thread: threading.Thread | None = None

    def put(self, key: str, task: Callable[[], None]) -> None:
        """Queue `task`, replacing any pending task of `key`."""
        with self._condition:
            self._pending[key] = task
            self._errors.pop(key, None)
            if not self._thread:
                self._thread = threading.Thread(target=self._run_tasks, name="unirank-retry-queue", daemon=True)
                self._thread.start()

    def drain(self, timeout_seconds: float, on_delay: Callable[[], None] = lambda: None) -> Exception | None:
        """Wait until every task has succeeded, or until the timeout, which discards the pending tasks.

        Args:
            timeout_seconds: How long to keep retrying after the first failure.
            on_delay: Called at that failure, unless `timeout_seconds` is 0.

        Returns:
            The error of a discarded task, or None if all succeeded.
        """
        with self._condition:
            self._errors.clear()
            self._condition.notify_all()  # interrupts the backoff
            self._condition.wait_for(lambda: not self._thread or self._errors)
            if self._errors and timeout_seconds:
                on_delay()
            deadline = time.monotonic() + timeout_seconds
            while self._thread and (not self._errors or time.monotonic() < deadline):
                self._condition.wait(1)
            self._pending.clear()
            return next(iter(self._errors.values()), None)

    def _run_tasks(self) -> None:
        backoff_seconds = _MIN_BACKOFF_SECONDS
        while True:
            with self._condition:
                if not self._pending:
                    self._thread = None
                    self._condition.notify_all()
                    return
                key, task = next(iter(self._pending.items()))
            try:
                task()
                error = None
            except Exception as task_error:
                error = task_error
            with self._condition:
                latest_task = self._pending.pop(key, None)
                if latest_task and (error or latest_task is not task):
                    self._pending[key] = latest_task  # at the back of the queue, so that it blocks no other task
                if error is None:
                    self._errors.pop(key, None)
                    backoff_seconds = _MIN_BACKOFF_SECONDS
                    continue
                self._errors[key] = error
                self._condition.notify_all()
                if self._pending.keys() <= self._errors.keys():  # every pending task has failed
                    self._condition.wait(backoff_seconds)
                    backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
