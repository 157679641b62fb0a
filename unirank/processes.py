"""Identifying processes, setting their environment, and killing process trees."""

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping, Sequence

import psutil


def get_process_identity() -> str:
    """Return this process's host name, PID and creation time, which are unique across machines and PID reuse."""
    process = psutil.Process()
    return f"{socket.gethostname()} {process.pid} {process.create_time():.0f}"


def has_process_exited(identity: str) -> bool:
    """Return whether the process with `identity` (see `get_process_identity`) is known to have exited.

    The result is False for a process on another host.
    """
    host, pid, create_time = identity.rsplit(" ", 2)
    if host != socket.gethostname():
        return False
    try:
        process = psutil.Process(int(pid))
        return abs(process.create_time() - float(create_time)) > 5 or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def list_process_tree(roots: Sequence[psutil.Process]) -> list[psutil.Process]:
    """Return the processes `roots` and all their descendants."""
    processes = list(roots)
    for root in roots:
        with contextlib.suppress(psutil.Error):
            processes += root.children(recursive=True)
    return processes


def kill_processes(processes: Sequence[psutil.Process]) -> None:
    """Kill each of `processes`, skipping those that have exited or are inaccessible."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


@contextlib.contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set the environment `variables` within the block. Restore only those, since other threads read the rest."""
    original_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in original_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
