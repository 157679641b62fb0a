"""Real servers, Ray nodes and commands on loopback. They make no external connections, and end with the test."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from tests.support import join_process_group
from unirank.models.registry import resolve_model_name
from unirank.runtime.session import LOCAL_ENVIRONMENT
from unirank.tracking.client import TELEMETRY_OPT_OUT
from unirank.training.loop import fit
from unirank.training.ranker import Ranker
from unirank.training.recipe import Recipe

REPOSITORY_ROOT = Path(__file__).parents[2]
FAULT_INJECTION_MODEL = f"{Path(__file__).parent / 'fault_injection.py'}:FaultInjectionModel"
UNIRANK_COMMAND = [sys.executable, "-m", "unirank"]
RAY_COMMAND = [sys.executable, "-m", "ray.scripts.scripts"]
# With these settings on `small_demo`, rounds end after updates 3, 6, 11, 20 and 38.
SETTINGS = {"batch_size": 280, "length": 0, "embedding_width": 4, "precision": "float32"}
TRAINING_OPTIONS = [f"--set={name}={value}" for name, value in SETTINGS.items()] + ["--threads=1", "--device=cpu"]

# Adds a node as ray.cluster_utils does. `ray start --address` would bind it to the machine's external address.
_START_NODE_SCRIPT = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
resources = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 2 * 10**8}
network = {"gcs_address": sys.argv[1], "node_ip_address": "127.0.0.1", "dashboard_agent_listen_port": int(sys.argv[2])}
node = Node(RayParams(**resources, **network), head=False)
print("Ray runtime started")
signal.pause()
"""
_LIST_RUNS_SCRIPT = """
import json, pathlib, sys
from unirank.tracking.client import connect_mlflow
client, experiment_id = connect_mlflow(pathlib.Path(sys.argv[1]), sys.argv[1])
print(json.dumps(sorted(({
    "name": run.info.run_name, "id": run.info.run_id, "status": run.info.status, "tags": run.data.tags,
    "metrics": run.data.metrics, "rung_count": len(client.get_metric_history(run.info.run_id, "rung/objective")),
    "artifacts": [file.path for file in client.list_artifacts(run.info.run_id)],
} for run in client.search_runs([experiment_id])), key=lambda run: run["name"])))
"""
_COPY_SCRIPT = """
import sys
from unirank.storage import Location
Location.from_path(sys.argv[1]).copy_to(Location.from_path(sys.argv[2]))
print("null")
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_port_open(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def can_mount_tmpfs():
    return shutil.which("unshare") and not subprocess.run([*build_tmpfs_prefix("/mnt", "1m"), "true"]).returncode


def build_tmpfs_prefix(directory, size):
    """Return a command prefix that mounts an empty file system of `size` on `directory`, for that command only."""
    return ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={size} none "$0" && exec "$@"', directory]


def _restore_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs ignore it.


class ManagedProcess:
    """A subprocess and its descendants, which an inherited environment variable identifies."""

    def __init__(self, arguments, env, directory):
        self._marker = secrets.token_hex(8)
        self._stdout_path, self._stderr_path = (directory / f"{self._marker}.{suffix}" for suffix in ("out", "err"))
        # Ray's workers overwrite their environment with their process title, unless SPT_NOENV is set.
        env = env | {"UNIRANK_TEST_MARKER": self._marker, "SPT_NOENV": "1"}
        with self._stdout_path.open("w") as stdout, self._stderr_path.open("w") as stderr:
            self.process = subprocess.Popen(
                [*map(str, arguments)], env=env, stdout=stdout, stderr=stderr, cwd=directory, preexec_fn=_restore_sigint
            )

    @property
    def stdout(self):
        return self._stdout_path.read_text()

    @property
    def stderr(self):
        return self._stderr_path.read_text()

    def wait_until(self, condition, timeout_seconds=200):
        """Return the first truthy result of `condition()`. Fail if the process exits or the timeout expires first."""
        deadline = time.monotonic() + timeout_seconds
        while not (result := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.stdout + self.stderr
            time.sleep(0.1)
        return result

    def wait_for_exit(self, expected_status=0):
        assert self.process.wait(400) == expected_status, self.stdout + self.stderr
        return self

    def wait_for_json(self):
        """Wait for a successful exit, and return the parsed stdout."""
        return json.loads(self.wait_for_exit().stdout)

    def list_processes(self):
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("UNIRANK_TEST_MARKER") == self._marker
        ]

    def kill_all(self):
        while processes := self.list_processes():
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.05)
        self.process.wait()


class ClusterHarness:
    """Starts processes in `directory` with an isolated environment. `exit_stack` kills them when it closes."""

    def __init__(self, directory, exit_stack):
        self.directory, self._exit_stack, self.control_directory = directory, exit_stack, directory / "control"
        self.control_directory.mkdir()
        inherited = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        self.env = inherited | LOCAL_ENVIRONMENT | TELEMETRY_OPT_OUT
        self.env |= {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(REPOSITORY_ROOT),
            "OMP_NUM_THREADS": "1",
            "RAY_worker_niceness": "0",  # At the default of 15, workers starve on a busy machine.
            "HOME": self._create_user_home("driver"),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "UNIRANK_CHECKPOINT_SECONDS": "0",
            "UNIRANK_TEST_CONTROL_DIRECTORY": str(self.control_directory),
        }

    def start_process(self, *arguments, **env):
        process = ManagedProcess(arguments, self.env | env, self.directory)
        self._exit_stack.callback(process.kill_all)
        return process

    def run_script(self, script, *arguments):
        """Return the JSON that `script` prints. It runs in a subprocess, as a process keeps its first S3 endpoint."""
        return self.start_process(sys.executable, "-c", script, *arguments).wait_for_json()

    def start_s3_server(self):
        """Start an object store, and return a URI in it."""
        port = find_free_port()
        server = self.start_process(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port)
        server.wait_until(lambda: is_port_open(port))
        self.env["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
        self.run_script("import boto3; boto3.client('s3').create_bucket(Bucket='bucket'); print('null')")
        return "s3://bucket/unirank"

    def start_mlflow_server(self, port):
        options = ["--host", "127.0.0.1", "--port", port, "--workers", 1, "--artifacts-destination", "served"]
        options += ["--backend-store-uri", "sqlite:///server.db"]
        self.env["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{port}"
        return self.start_process(
            sys.executable, "-m", "mlflow", "server", *options, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"
        )

    def start_head_node(self, cluster_config=None):
        """Start a cluster with one CPU on its head, and set `address` and `dashboard_url`."""
        port, dashboard_port = find_free_port(), find_free_port()
        self.address, self.dashboard_url = f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard_port}"
        # Unix sockets need a short path. Ray also writes its address here, where other commands do not find it.
        self.env["RAY_TMPDIR"] = self._exit_stack.enter_context(
            tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)
        )
        options = ["--head", "--port", port, "--dashboard-port", dashboard_port]
        options += ["--ray-client-server-port", find_free_port(), "--dashboard-agent-listen-port", find_free_port()]
        options += ["--num-cpus", 1, "--num-gpus", 0, "--object-store-memory", 2 * 10**8, "--block"]
        options += ["--min-worker-port", 0, "--max-worker-port", 0]
        user_home = self._create_user_home(f"head-{port}", cluster_config)
        return self._start_node([*RAY_COMMAND, "start", *options], user_home)

    def start_worker_node(self):
        """Add a node with one CPU. If mount namespaces are available, it cannot see the directories under users/."""
        prefix = build_tmpfs_prefix(self.directory / "users", "64m") if can_mount_tmpfs() else []
        arguments = [*prefix, sys.executable, "-c", _START_NODE_SCRIPT, self.address, find_free_port()]
        return self._start_node(arguments, self.directory / "users")

    def _start_node(self, arguments, user_home):
        node = self.start_process(*arguments, HOME=str(user_home), PYTHONUNBUFFERED="1")
        node.wait_until(lambda: "Ray runtime started" in node.stdout)
        return node

    def _create_user_home(self, name, cluster_config=None):
        """Create a HOME with a cluster configuration, which keeps Ray's dashboard from probing cloud metadata."""
        (user_home := self.directory / "users" / name).mkdir(parents=True)
        (user_home / "ray_bootstrap_config.yaml").write_text(
            json.dumps({"provider": {"type": "local"}} | (cluster_config or {}))
        )
        return str(user_home)

    def block_at_update(self, update):
        """Make workers block before `update`. Their checkpoint is then from the first step of that round, or later."""
        (self.control_directory / f"{update}.block").touch()

    def wait_for_blocked_worker(self, driver, update, rank=0):
        """Return the worker process of `rank` once it blocks at `update`. Fail if `driver` exits first."""
        [marker_file] = driver.wait_until(lambda: list(self.control_directory.glob(f"blocked-{update}-{rank}-*")))
        marker_file.unlink()
        return psutil.Process(int(marker_file.name.rpartition("-")[2]))

    def unblock_workers(self):
        for control_file in list(self.control_directory.glob("*.block")):
            control_file.unlink()

    def read_start_updates(self):
        """Return the first update of each attempt."""
        updates = [*map(int, (self.control_directory / "updates-0").read_text().split())]
        return [update for previous, update in zip([-1, *updates], updates, strict=False) if update != previous + 1]

    def list_mlflow_runs(self, home):
        """Return a summary of each MLflow run of `home`, sorted by name."""
        return self.run_script(_LIST_RUNS_SCRIPT, home)

    def copy_path(self, source, target):
        self.run_script(_COPY_SCRIPT, source, target)
        return target

    def assert_matches_uninterrupted_run(self, weights_path, dataset, workers):
        """Assert that the saved weights are bit-identical to those of an uninterrupted epoch without Ray."""
        torch.multiprocessing.spawn(_train_reference, (workers, dataset, self.directory), nprocs=workers)
        local_path = self.copy_path(weights_path, self.directory / "actual.pt")
        actual = Ranker.load(local_path, model=resolve_model_name(FAULT_INJECTION_MODEL)).state_dict()
        torch.testing.assert_close(actual, torch.load(self.directory / "expected.pt"), rtol=0, atol=0)


def _train_reference(rank, workers, dataset, directory):
    os.environ.update(LOCAL_ENVIRONMENT)
    with join_process_group(rank, workers, directory):
        model = resolve_model_name(FAULT_INJECTION_MODEL)
        recipe = Recipe.resolve(model, SETTINGS, dataset.manifest.samples("train"))
        fit(ranker := Ranker(recipe, dataset.manifest.schema), dataset.manifest, dataset.read)
        if rank == 0:
            torch.save(ranker.state_dict(), directory / "expected.pt")
