"""The MLflow web UI, served on the loopback interface."""

import os
import socket
import subprocess
import sys
import time
import webbrowser
from pathlib import Path

import psutil

from unirank.display import ProgressCallback
from unirank.errors import UniRankError
from unirank.processes import kill_processes, list_process_tree
from unirank.tracking.client import TELEMETRY_OPT_OUT, connect_mlflow, get_redacted_uri, get_tracking_uri

_HOST = "127.0.0.1"


def serve_ui(home: Path, port: int, callback: ProgressCallback) -> None:
    """Serve the UI until interrupted. If the tracking store is already an HTTP server, only report its URL.

    Args:
        home: The directory of the default SQLite file and the server's log.
        port: The TCP port to listen on.
        callback: Receives the URL.

    Raises:
        UniRankError: `port` is in use, or the server exits.
    """
    if get_tracking_uri(home).startswith("http"):
        callback.on_message(f"Your studies are on your MLflow server: {get_redacted_uri(home)}")
        _open_browser(get_redacted_uri(home))
        return
    if _is_port_listening(port):
        raise UniRankError(f"Port {port} is in use.\nChoose another with --port.")
    artifact_root, log_path = home / "artifacts", home / "ui.log"
    _, experiment_id = connect_mlflow(home, artifact_root)
    command = [sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port), "--workers", "1"]
    command += ["--no-serve-artifacts", "--default-artifact-root", artifact_root.as_uri()]
    environment = os.environ | TELEMETRY_OPT_OUT
    # As an argument, the URI would expose a database password in the process list.
    environment |= {"MLFLOW_BACKEND_STORE_URI": get_tracking_uri(home), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with log_path.open("w") as log_file:
        server = psutil.Popen(command, env=environment, stdout=log_file, stderr=subprocess.STDOUT)
    try:
        while server.poll() is None and not _is_port_listening(port):
            time.sleep(0.2)
        if server.poll() is None:
            url = f"http://{_HOST}:{port}/#/experiments/{experiment_id}/runs"
            callback.on_message(f"MLflow is at {url}. Ctrl-C stops it.")
            _open_browser(url)
        exit_code = server.wait()
        raise UniRankError(f"The MLflow server exited with code {exit_code}.\nSee {log_path} for the cause.")
    finally:
        kill_processes(list_process_tree([server]))


def _is_port_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


def _open_browser(url: str) -> None:
    if sys.stdout.isatty() and (sys.platform == "darwin" or os.environ.get("DISPLAY")):
        webbrowser.open(url)
