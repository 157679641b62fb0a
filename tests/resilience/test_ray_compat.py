"""Each use of Ray's private API, checked against the installed Ray. Only the tests marked `ray` start it."""

import contextlib
import inspect
import ipaddress
import logging
import os
import pickle
import re
import site
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import ray
import torch.distributed as dist
from ray import cloudpickle
from ray._common.usage import usage_lib
from ray._private import node, ray_constants, services

import unirank
from unirank.processes import list_process_tree
from unirank.runtime import _ray_compat
from unirank.runtime.failures import Failure
from unirank.runtime.session import LOCAL_ENVIRONMENT, open_ray_session


def test_only_compat_module_imports_private_ray_names():
    private_import = re.compile(r"^\s*(from|import) ray\b.*[ .]_[a-zA-Z]|\bray(\.\w+)*\._[a-zA-Z]", re.MULTILINE)
    sources = {path.name: path.read_text() for path in Path(unirank.__file__).parent.rglob("*.py")}
    assert [name for name, source in sources.items() if private_import.search(source)] == ["_ray_compat.py"]
    assert not [name for name, source in sources.items() if "unittest" in source]


def test_detected_resources_are_within_machine_totals():
    assert 1 <= _ray_compat.detect_cpu_count() <= os.cpu_count()
    assert 0 < _ray_compat.detect_memory_bytes() <= psutil.virtual_memory().total


def test_bind_to_loopback_selects_loopback_address_and_restores_flag(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(ray._private.worker, "_global_node", None)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda address: "external")
    with _ray_compat.bind_to_loopback():
        assert ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback
    assert ray.util.get_node_ip_address() == "external"
    assert LOCAL_ENVIRONMENT[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] == "0"


def test_bind_to_loopback_fails_if_ray_removes_flag(monkeypatch):
    monkeypatch.delattr(ray_constants, "ENABLE_RAY_CLUSTER")
    with pytest.raises(AttributeError), _ray_compat.bind_to_loopback():
        pass


def test_suppress_metadata_probe_changes_home_only_for_api_server(tmp_path, monkeypatch):
    def start_api_server():
        return os.environ["HOME"], os.environ["PYTHONUSERBASE"]

    monkeypatch.setattr(services, "start_api_server", start_api_server)
    real_home = os.environ.get("HOME")
    with _ray_compat.suppress_metadata_probe(tmp_path):
        assert services.start_api_server() == (str(tmp_path), site.getuserbase())
        assert os.environ.get("HOME") == real_home
    assert services.start_api_server is start_api_server
    # The override takes effect only if Ray looks the function up in its module at each call.
    assert "services.start_api_server(" in inspect.getsource(node.Node.start_api_server)


def test_ray_skips_metadata_probe_with_temp_home_config(tmp_path, monkeypatch):
    from ray.dashboard.modules.usage_stats.usage_stats_head import UsageStatsHead

    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: "probed")
    config_path = str(tmp_path / _ray_compat.CLUSTER_CONFIG_FILE)
    assert "probed" in usage_lib.get_cluster_config_to_report(config_path).cloud_provider
    with _ray_compat.suppress_metadata_probe(tmp_path):
        assert usage_lib.get_cluster_config_to_report(config_path).cloud_provider == "local"
    assert f'"~/{_ray_compat.CLUSTER_CONFIG_FILE}"' in inspect.getsource(UsageStatsHead.run)


def test_torch_trainer_overrides_methods_that_ray_calls():
    from ray.train.torch import TorchTrainer

    trainer_class = type(_ray_compat.build_torch_trainer(lambda: None))
    base_source = inspect.getsource(TorchTrainer.__base__)
    for name in ("_register_sigint_handler", "_create_default_callbacks"):
        assert f"self.{name}(" in base_source
        override, original = (inspect.signature(vars(cls)[name]) for cls in (trainer_class, TorchTrainer.__base__))
        assert list(override.parameters) == list(original.parameters)


def test_torch_trainer_omits_only_datasets_callback():
    from ray.train.torch import TorchTrainer

    original_names, actual_names = (
        [type(callback).__name__ for callback in trainer._create_default_callbacks()]
        for trainer in (TorchTrainer(lambda: None), _ray_compat.build_torch_trainer(lambda: None))
    )
    original_names.remove("DatasetsCallback")
    assert actual_names == original_names


def test_file_rendezvous_config_joins_process_group_through_file(tmp_path, monkeypatch):
    import ray.train

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOCAL_ENVIRONMENT["GLOO_SOCKET_IFNAME"])
    context = SimpleNamespace(get_world_rank=lambda: 0, get_world_size=lambda: 1)
    monkeypatch.setattr(ray.train, "get_context", lambda: context)
    # Ray pickles the configuration for its controller.
    config = pickle.loads(cloudpickle.dumps(_ray_compat.build_file_rendezvous_config("gloo", tmp_path / "store")))
    config.backend_cls().on_start(SimpleNamespace(execute=lambda function, *args: function(*args)), config)
    try:
        assert (dist.get_backend(), dist.get_world_size()) == ("gloo", 1)
        assert (tmp_path / "store").exists()
    finally:
        dist.destroy_process_group()


def test_get_health_check_failure_unwraps_ray_error():
    from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

    cause = ray.exceptions.OutOfMemoryError("killed")
    assert _ray_compat.get_health_check_failure(WorkerHealthCheckFailedError("unhealthy", cause)) is cause
    assert _ray_compat.get_health_check_failure(cause) is None


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    """The log of a local Ray session that lasts until the end of this module."""
    path = tmp_path_factory.mktemp("logs") / "session.log"
    with open_ray_session(path):
        yield path


@pytest.mark.ray
def test_local_session_listens_on_loopback_only(log_path):
    addresses = set()
    for process in list_process_tree([psutil.Process()]):
        with contextlib.suppress(psutil.NoSuchProcess):
            addresses |= {
                connection.laddr.ip
                for connection in process.net_connections()
                if connection.status == psutil.CONN_LISTEN
            }
    assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)


@pytest.mark.ray
def test_head_node_provides_head_node_resources(log_path):
    assert _ray_compat.HEAD_NODE_RESOURCES.keys() <= ray.cluster_resources().keys()


@pytest.mark.ray
def test_start_data_actors_creates_statistics_actor_and_coordinator(log_path):
    _ray_compat.start_data_actors()
    names = " ".join(actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)).lower()
    assert "stats" in names and "coordinator" in names


@pytest.mark.ray
def test_failure_traceback_reaches_session_log_despite_root_handler(log_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.NullHandler()])
    try:
        raise ValueError("injected fault")
    except ValueError as error:
        Failure.from_exception(error)
    assert re.search(r"Traceback.*ValueError: injected fault", log_path.read_text(), re.DOTALL)
