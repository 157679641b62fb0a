"""Every use of Ray's private API. Each has a test in tests/resilience/test_ray_compat.py: run it before an upgrade.

Ray Train and Ray Data are imported inside functions, because they load slowly and many commands need neither.
"""

import contextlib
import functools
import site
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ray._common import constants as common_constants
from ray._common import utils as common_utils
from ray._private import ray_constants, services
from ray._private import utils as private_utils

from unirank.processes import override_environment

CLUSTER_CONFIG_FILE = "ray_bootstrap_config.yaml"
"""The cluster configuration that `ray up` writes to the head node's home directory."""

HEAD_NODE_RESOURCES = {common_constants.HEAD_NODE_RESOURCE_NAME: 0.001}
"""Requesting these resources pins a process to the head node, which is never preempted or scaled down."""


def detect_cpu_count() -> int:
    """Return the number of CPUs that a local Ray instance would have, within any container limit."""
    return int(private_utils.get_num_cpus(override_docker_cpu_warning=True))


def detect_memory_bytes() -> int:
    """Return the system memory that a local Ray instance would see, within any container limit."""
    return common_utils.get_system_memory()


def bind_to_loopback() -> contextlib.AbstractContextManager[None]:
    """Return a context in which this process uses the loopback address as its node's address.

    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 does so for child processes, but this process read it when it imported Ray.
    """
    return _override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False)


def suppress_metadata_probe(temp_home: Path) -> contextlib.AbstractContextManager[None]:
    """Return a context in which Ray's API server starts with the empty directory `temp_home` as its HOME.

    The server queries cloud metadata addresses unless its home directory contains a cluster configuration, so one is
    written there. All other processes keep the real HOME: workers need it for credentials and caches.
    """
    (temp_home / CLUSTER_CONFIG_FILE).write_text("provider: {type: local}\n")
    start_api_server = services.start_api_server

    def start_in_temp_home(*args: Any, **kwargs: Any) -> Any:
        with override_environment({"HOME": str(temp_home), "PYTHONUSERBASE": site.getuserbase()}):
            return start_api_server(*args, **kwargs)

    return _override_attribute(services, "start_api_server", start_in_temp_home)


def start_data_actors() -> None:
    """Start Ray Data's shared actors from the driver.

    Otherwise the statistics actor would run on the node of the first reader, which may be lost, and the first trial
    would wait for the autoscaling coordinator to start.
    """
    from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator
    from ray.data._internal.stats import get_or_create_stats_actor

    get_or_create_stats_actor()
    default_autoscaling_coordinator.get_or_create_autoscaling_coordinator()


def build_torch_trainer(train_function: Callable[[], None], **options: Any) -> Any:
    """Return a `TorchTrainer` for `train_function` and `options`, without a SIGINT handler or a dataset manager."""
    return _define_trainer_class()(train_function, **options)


def build_file_rendezvous_config(backend: str, store_path: Path) -> Any:
    """Return a `TorchConfig` whose workers join a `backend` process group through a file store at `store_path`.

    Ray's own configuration uses torch's TCP store, which listens on every interface and makes DNS queries.
    """
    return _define_file_rendezvous_class()(backend, f"file://{store_path}")


def get_health_check_failure(worker_failure: BaseException) -> BaseException | None:
    """Return the error that killed a Ray Train worker, or None if `worker_failure` is not a failed health check."""
    return getattr(worker_failure, "health_check_failure", None)


@contextlib.contextmanager
def _override_attribute(target: object, name: str, value: object) -> Iterator[None]:
    original = getattr(target, name)  # If Ray has renamed it, fail rather than start without the override.
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)


@functools.cache
def _define_trainer_class() -> type:
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback

    class JobTrainer(TorchTrainer):
        def _register_sigint_handler(self, controller: Any) -> None:
            """Register none: Ray's handler exits with status 0. Workers exit once the driver channel is closed."""

        def _create_default_callbacks(self) -> list[Any]:
            """Omit the callback that starts a process to shard datasets, since workers read their own blocks."""
            callbacks = super()._create_default_callbacks()  # type: ignore[misc]
            return [callback for callback in callbacks if not isinstance(callback, DatasetsCallback)]

    return JobTrainer


@functools.cache
def _define_file_rendezvous_class() -> type:
    from ray.train.torch.config import TorchConfig, _TorchBackend

    class FileRendezvousBackend(_TorchBackend):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            worker_group.execute(_join_process_group, backend_config.backend, backend_config.init_method)

    class FileRendezvousConfig(TorchConfig):
        @property
        def backend_cls(self) -> type[FileRendezvousBackend]:
            return FileRendezvousBackend

    return FileRendezvousConfig


def _join_process_group(backend: str, init_method: str) -> None:
    import ray.train
    from ray.train.torch.config import _setup_torch_process_group

    context = ray.train.get_context()
    _setup_torch_process_group(backend, context.get_world_rank(), context.get_world_size(), init_method)
