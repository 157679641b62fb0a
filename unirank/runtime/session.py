"""Starting and stopping Ray. A local instance listens on loopback only and makes no external connections."""

import contextlib
import io
import logging
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import psutil
import ray

from unirank.errors import UniRankError
from unirank.processes import kill_processes, list_process_tree, override_environment
from unirank.runtime._ray_compat import bind_to_loopback, suppress_metadata_probe
from unirank.storage import wrap_storage_errors

_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this binds Ray to loopback on every system.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "RAY_AUTH_MODE": "token",  # Otherwise any user of this machine could run code through the loopback ports.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # One per process, because Ray reads it only once.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # The delay until a trainer detects that its workers have finished.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # Saves a process per trial; a local node is never preempted.
    "RAY_preload_python_modules": "unirank.runtime.worker_start",
    "RAY_COLOR_PREFIX": "0",
}


@contextlib.contextmanager
def open_ray_session(log_path: Path, *, address: str | None = None, dashboard: bool = False) -> Iterator[None]:
    """Provide Ray within the block. If this process has already initialized Ray, use that and ignore the arguments.

    Args:
        log_path: The file that receives UniRank's log records, and the output of Ray and its workers.
        address: A cluster's HOST:PORT, or "auto". None starts a local instance, which stops with the block.
        dashboard: Whether a local instance runs Ray's dashboard.

    Raises:
        UniRankError: `address` is invalid or unreachable, or `log_path` cannot be opened.
    """
    if ray.is_initialized():
        yield
        return
    with wrap_storage_errors(log_path):
        log_path.parent.mkdir(parents=True, exist_ok=True)
        raw_file = _BestEffortFile(log_path, "a")
    with (
        io.TextIOWrapper(raw_file, "utf-8", "replace", write_through=True) as log_file,
        _redirect_output(log_file),
        _connect_cluster(address) if address else _start_local_instance(dashboard),
    ):
        yield


class _BestEffortFile(io.FileIO):
    """Ignores write errors, so that a full disk is reported by the code that writes results, not by a log line."""

    def write(self, content: Any) -> int:
        with contextlib.suppress(OSError):
            super().write(content)
        return len(content)


@contextlib.contextmanager
def _redirect_output(log_file: TextIO) -> Iterator[None]:
    """Send stdout, stderr and the log records of Ray and UniRank to `log_file`.

    Workers log to their own stderr, which Ray forwards to the driver's.
    """
    package_logger, handler = logging.getLogger("unirank"), logging.StreamHandler(log_file)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    package_logger.addHandler(handler)
    _replace_ray_log_streams([sys.stdout, sys.stderr], log_file)
    try:
        with contextlib.redirect_stdout(log_file), contextlib.redirect_stderr(log_file):
            yield
    finally:
        _replace_ray_log_streams([log_file], sys.stderr)
        package_logger.removeHandler(handler)


def _replace_ray_log_streams(old_streams: list[TextIO], new_stream: TextIO) -> None:
    # Ray's handlers keep the stream that was current when their module was imported.
    for name in [name for name in logging.root.manager.loggerDict if name.partition(".")[0] == "ray"]:
        for handler in logging.getLogger(name).handlers:
            if vars(handler).get("stream") in old_streams:
                vars(handler)["stream"] = new_stream


@contextlib.contextmanager
def _connect_cluster(address: str) -> Iterator[None]:
    if "://" in address:
        raise UniRankError(
            f"--address must be a cluster's HOST:PORT or 'auto', not '{address}'."
            "\nFrom outside the cluster, submit the command as a job: ray job submit -- unirank ..."
        )
    try:
        host, _, port = address.rpartition(":")
        if port.isdigit():  # Fail early, because Ray would retry for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address)
    except (OSError, OverflowError, ValueError, ray.exceptions.RayError) as error:
        raise UniRankError(f"Cannot use the Ray cluster at '{address}': {str(error).splitlines()[0]}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _start_local_instance(dashboard: bool) -> Iterator[None]:
    existing_children = set(psutil.Process().children())
    with (
        tempfile.TemporaryDirectory(prefix="unirank-") as temp_home,
        override_environment(LOCAL_ENVIRONMENT),
        bind_to_loopback(),
    ):
        try:
            with suppress_metadata_probe(Path(temp_home)):
                ray.init(address="local", include_dashboard=dashboard, dashboard_port=0)
            yield
        finally:
            new_children = [child for child in psutil.Process().children() if child not in existing_children]
            ray_processes = list_process_tree(new_children)
            try:
                ray.shutdown()
            finally:
                kill_processes(ray_processes)  # A busy worker can outlive the shutdown.
