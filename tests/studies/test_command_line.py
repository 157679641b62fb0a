"""The commands as users run them, each in a process of its own."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
import zipfile
from pathlib import Path

import psutil
import pytest

from unirank.display import parse_duration

ROOT = Path(__file__).parents[2]
UNIRANK = [sys.executable, "-m", "unirank"]
SMALL_OPTIONS = ["--model", "rankmixer", "--dataset", "demo:5k", "--set", "width=16", "--device", "cpu"]


def run_command(*arguments, **options):
    return subprocess.run([*map(str, arguments)], capture_output=True, text=True, **options)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout_seconds=180):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


@contextlib.contextmanager
def start_command(*arguments):
    """A command in its own process group, and a function that lists its surviving descendants."""
    marker = uuid.uuid4().hex
    # Ray's workers overwrite their environment with their title, unless SPT_NOENV is set.
    env = os.environ | {"UNIRANK_TEST_MARK": marker, "SPT_NOENV": "1"}
    # As in a terminal: a shell makes the jobs that it runs in the background ignore Ctrl-C.
    as_foreground = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    process = subprocess.Popen([*map(str, arguments)], env=env, stderr=subprocess.PIPE, text=True, **as_foreground)

    def list_processes():
        return [
            member for member in psutil.process_iter(["environ"]) if marker in (member.info["environ"] or {}).values()
        ]

    try:
        yield process, list_processes
    finally:
        for member in list_processes():
            member.kill()
        process.communicate()


def test_help_loads_no_heavy_library():
    result = run_command(sys.executable, "-X", "importtime", ROOT / "experiments" / "tune.py", "--help")
    assert "--time-budget" in result.stdout
    assert not re.search(r"\| +(torch|ray|mlflow|numpy|pandas|optuna)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("argument", "expected_output"), [("--version", r"^unirank \d+\.\d+"), ("datasets", "kuairand-pure")]
)
def test_quick_command_loads_no_torch(argument, expected_output):
    result = run_command(sys.executable, "-X", "importtime", "-m", "unirank", argument)
    assert re.search(expected_output, result.stdout)
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "rankmixr", "--dataset", "demo"], "Did you mean 'rankmixer'"),
        (["--model", "rankmixer", "--dataset", "kuairnd"], "Did you mean 'kuairand'"),
        ([*SMALL_OPTIONS, "--set", "dpeth=2"], "Did you mean 'depth'"),
        ([*SMALL_OPTIONS, "--workers", "9999"], "needs 9999 CPUs"),
        ([*SMALL_OPTIONS, "--time-budget", "soon"], "a duration such as"),
        (["--model", "rankmixer", "--dataset", "kuairand", "--raw", "nowhere"], "nowhere is not a directory"),
    ],
)
def test_invalid_option_gives_short_error_before_any_work(tmp_path, arguments, message):
    result = run_command(*UNIRANK, "tune", *arguments, "--home", tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert len(result.stderr.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("1.5h", 5400), ("1h 30m", 5400), ("10 Minutes", 600)])
def test_parse_duration_accepts_units(text, seconds):
    assert parse_duration(text, "--time-budget") == seconds


def test_dry_run_never_downloads(tmp_path):
    script = "import socket, sys; socket.socket.connect = socket.getaddrinfo = None; import unirank.__main__"
    arguments = ["tune", "--model", "rankmixer", "--dataset", "kuairand", "--dry-run", "--home", tmp_path]
    result = run_command(sys.executable, "-c", script, *arguments)
    assert result.returncode == 0
    assert "would first download KuaiRand-27K.tar.gz (46.0 GB when extracted)" in result.stderr


@pytest.mark.ray
@pytest.mark.slow
def test_concurrent_commands_on_new_home_prepare_once(tmp_path):
    command = [*UNIRANK, "tune", *SMALL_OPTIONS, "--trials", "1", "--home", "home", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
    outputs = [process.communicate() for process in [subprocess.Popen(command, **pipes) for _ in range(2)]]
    first, second = (json.loads(stdout) for stdout, _ in outputs)
    assert first["best"] == second["best"]
    assert {"run_id", "params", "state", "objective", "samples_seen"} <= first["trials"][0].keys()
    assert {"run_id", "dense_parameters", "samples_per_second", "valid", "test"} <= first["best"].keys()
    stderr_text = "".join(stderr for _, stderr in outputs)
    assert stderr_text.count("Preparing demo") == 1
    assert not re.search("INFO|WARNING|pid=", stderr_text)

    prepared = json.loads(
        run_command(*UNIRANK, "prepare", "--dataset", "demo:5k", "--home", tmp_path / "home", "--json").stdout
    )
    assert (prepared["protocol"], prepared["users"], sum(prepared["samples"].values())) == ("strict", 125, 5000)
    assert prepared["positives"]["valid"]["is_click"] == first["best"]["valid"]["is_click"]["positives"]


@pytest.mark.ray
@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_study_resumes_on_tracking_server(tmp_path):
    arguments = [*UNIRANK, "tune", *SMALL_OPTIONS, "--home", tmp_path / "home"]
    with start_command(*arguments, "--trials", "500") as (process, list_processes):
        wait_until(lambda: any('"finished"' in path.read_text() for path in tmp_path.rglob("journal.jsonl")))
        assert len(list_processes()) > 5
        os.killpg(process.pid, signal.SIGINT)
        stderr_text = process.communicate(timeout=60)[1]
        wait_until(lambda: not list_processes(), timeout_seconds=2)
    assert process.returncode == 130
    assert "Traceback" not in stderr_text

    port = find_free_port()
    with start_command(*UNIRANK, "ui", "--port", port, "--home", tmp_path / "server") as (server, list_processes):
        assert f"http://127.0.0.1:{port}" in server.stderr.readline()
        uri = f"http://127.0.0.1:{port}"
        resumed = run_command(*arguments, "--trials", "1", "--json", env=os.environ | {"MLFLOW_TRACKING_URI": uri})
        assert resumed.returncode == 0, resumed.stderr
        result = json.loads(resumed.stdout)
        assert {trial["state"] for trial in result["trials"]} <= {"finished", "stopped"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{uri}/api/2.0/mlflow/runs/get?run_id={result['best']['run_id']}") as response:
            assert json.load(response)["run"]["info"]["status"] == "FINISHED"
        listening = [
            connection.laddr.ip
            for member in list_processes()
            for connection in member.net_connections()
            if connection.status == "LISTEN"
        ]
        assert set(listening) == {"127.0.0.1"}
        server.send_signal(signal.SIGINT)
        wait_until(lambda: server.poll() is not None and not list_processes(), timeout_seconds=20)


@pytest.mark.ray
def test_local_run_binds_and_connects_to_loopback_only(tmp_path):
    """In a network namespace that has an outside address, from which nothing can leave."""
    if not (shutil.which("strace") and shutil.which("ip")) or run_command("unshare", "-rn", "true").returncode:
        pytest.skip("needs strace, ip and network namespaces")
    network = 'ip link set lo up && ip addr add 192.0.2.1/32 dev lo && ip route add default dev lo && exec "$@"'
    trace = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=bind,connect", "-o", tmp_path / "trace"]
    search = [*UNIRANK, "tune", *SMALL_OPTIONS, "--trials", "1", "--workers", "2", "--home", tmp_path / "home"]
    result = run_command("unshare", "-rn", "sh", "-c", network, "sh", *trace, *search)
    assert result.returncode == 0, result.stderr
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text())
    assert len(addresses) > 50
    assert set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_wheel_works_outside_checkout(tmp_path, small_demo):
    assert (
        run_command(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT).returncode == 0
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    script = "import unirank, sys; assert 'site' in unirank.__file__.split('/'); import unirank.__main__"
    arguments = [
        "tune",
        "--model",
        "rankmixer",
        "--dataset",
        small_demo.directory,
        "--dry-run",
        "--json",
        "--home",
        "home",
    ]
    result = run_command(
        sys.executable, "-c", script, *arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    )
    assert json.loads(result.stdout)["plan"]["trials"] == 20
