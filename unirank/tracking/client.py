"""The MLflow client for the tracking store: a SQLite file in the home directory, or `MLFLOW_TRACKING_URI`."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from filelock import FileLock

from unirank.errors import UniRankError
from unirank.storage import Location, PathOrUri
from unirank.tracking.sqlite import update_artifact_uris

if TYPE_CHECKING:
    from mlflow import MlflowClient

DEFAULT_EXPERIMENT_NAME = "unirank"
TELEMETRY_OPT_OUT = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1"}
# With MLflow's default retries and timeout, a wrong URI appears to hang.
_HTTP_DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


def get_user_tracking_uri() -> str | None:
    """Return `MLFLOW_TRACKING_URI`, or None if it is unset or empty."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def get_local_database(home: Path) -> Path | None:
    """Return the path of the SQLite file in `home`, or None if `MLFLOW_TRACKING_URI` names another store."""
    database, uri = home / "mlflow.db", get_user_tracking_uri()
    return database if not uri or Path(unquote(uri.removeprefix("sqlite:///"))).resolve() == database else None


def get_tracking_uri(home: Path) -> str:
    """Return `MLFLOW_TRACKING_URI` if it is set, else the URI of the SQLite file in `home`."""
    return get_user_tracking_uri() or f"sqlite:///{quote(str(get_local_database(home)))}"


def get_redacted_uri(home: Path) -> str:
    """Return the tracking URI for `home` without its user name and password."""
    return re.sub(r"(?<=//)[^/]*@", "", get_tracking_uri(home))


def connect_mlflow(home: Path, artifacts: PathOrUri) -> tuple[MlflowClient, str]:
    """Connect to the tracking store, and create or restore the experiment that holds all studies.

    Args:
        home: The directory of the default SQLite file.
        artifacts: The root directory for the artifacts of runs. An MLflow server uses its own.

    Returns:
        The client and the experiment id.

    Raises:
        UniRankError: MLflow cannot open the store.
    """
    os.environ.update(TELEMETRY_OPT_OUT)  # MLflow reads these on import
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"  # stdout is for results
    for variable, value in _HTTP_DEFAULTS.items():
        os.environ.setdefault(variable, value)
    import mlflow

    _clear_artifact_repository_cache()
    logging.getLogger("mlflow").setLevel(logging.CRITICAL)  # MLflow logs a traceback for each error that it raises
    experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT_NAME
    home.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(home / "mlflow.lock"):  # concurrent creation of the database or the experiment fails
            client = mlflow.MlflowClient(get_tracking_uri(home))
            if experiment := client.get_experiment_by_name(experiment_name):
                if database := get_local_database(home):
                    update_artifact_uris(database, Location.from_path(artifacts))
                if experiment.lifecycle_stage == "deleted":
                    client.restore_experiment(experiment.experiment_id)
                return client, experiment.experiment_id
            is_server = get_tracking_uri(home).startswith(("http", "databricks"))
            artifact_root = None if is_server else Location.from_path(artifacts).uri
            return client, client.create_experiment(experiment_name, artifact_root)
    except mlflow.MlflowException as error:
        hint = "Check or unset MLFLOW_TRACKING_URI." if get_user_tracking_uri() else error.message.splitlines()[0]
        raise UniRankError(f"Cannot use MLflow at {get_redacted_uri(home)} ({error.error_code}).\n{hint}") from error


def _clear_artifact_repository_cache() -> None:
    """Clear MLflow's process-wide cache of artifact directories by run id. This is the only private MLflow API in use.

    A copied home has the run ids of the original, so a cached entry would send its artifacts to the original.
    MLflow has no public way to clear the cache. If it drops the attribute, this does nothing and a test fails.
    """
    from mlflow.tracking._tracking_service import utils

    getattr(utils, "_artifact_repos_cache", {}).clear()
