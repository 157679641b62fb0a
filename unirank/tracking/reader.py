"""Reading studies from MLflow, and logging their reports."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unirank.errors import UniRankError, build_unknown_name_error
from unirank.storage import Location, PathOrUri
from unirank.tracking.client import connect_mlflow, get_redacted_uri
from unirank.tracking.homes import get_home_id, select_current_studies
from unirank.tracking.schema import TAG_PREFIX

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

PAGE_SIZE = 1000  # runs per request
_PARENT_RUN_FILTER = f"tags.`{TAG_PREFIX}kind` != 'trial'"
_MAX_SUGGESTIONS = 12  # study names listed in an error


@dataclass(frozen=True)
class StoredRun:
    """An MLflow run of a study or a trial."""

    id: str
    tags: dict[str, str]  # the `unirank.*` tags, without that prefix
    params: dict[str, str]
    metrics: dict[str, float]  # each metric's value at its last step


def is_run_id(text: str) -> bool:
    """Return whether `text` has the form of an MLflow run id."""
    return bool(re.fullmatch("[0-9a-f]{32}", text))


def iter_runs(client: MlflowClient, experiment_id: str, filter_string: str) -> Iterator[Run]:
    """Yield the runs of `experiment_id` that match `filter_string`, newest first, fetching pages with `client`."""
    page_token = None
    while True:
        page = client.search_runs([experiment_id], filter_string, max_results=PAGE_SIZE, page_token=page_token)
        yield from page
        if not (page_token := page.token):
            return


class RunReader:
    """Queries the tracking store. Each method raises `UniRankError` if MLflow or the artifact storage fails.

    Args:
        home: The directory of the default SQLite file.
        artifacts: The root directory of the runs' artifacts.
    """

    def __init__(self, home: Path, artifacts: PathOrUri) -> None:
        os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        self.uri, self._home_id = get_redacted_uri(home), get_home_id(home)
        self.client, self._experiment_id = connect_mlflow(home, artifacts)
        self._local_artifact_root = Location.from_path(artifacts).local_path

    def list_studies(self) -> list[StoredRun]:
        """Return the newest parent run of each study name and creating home, newest first."""
        parents: dict[tuple[str, str | None], StoredRun] = {}
        for run in self._search_runs(_PARENT_RUN_FILTER):
            parents.setdefault((run.tags["study"], run.tags.get("home")), run)
        return list(parents.values())

    def get_study(self, name: str) -> StoredRun:
        """Return the parent run whose run id or study name is `name`. Raises `UniRankError` unless there is one."""
        parents = list(self._search_runs(_PARENT_RUN_FILTER))  # `name` is user input, so it stays out of the filter
        matches = (run for run in parents if name in (run.tags["study"], run.id))
        studies = select_current_studies(matches, lambda run: run.tags.get("home"), self._home_id)
        if len(studies) > 1:
            choices = ", ".join(f"{run.id} ({run.tags['model']} on {run.tags['dataset']})" for run in studies)
            raise UniRankError(
                f"Several homes have created a study named '{name}'.\nPass a run id instead, newest first: {choices}."
            )
        if studies:
            return studies[0]
        if not parents:
            raise UniRankError(f"There are no studies in {self.uri}.\nPass the --home that the study ran with.")
        study_names = dict.fromkeys(run.tags["study"] for run in parents)
        suggestions = sorted(study_names, key=lambda study_name: name[:4] not in study_name)[:_MAX_SUGGESTIONS]
        raise build_unknown_name_error("study", name, suggestions)

    def find_run(self, run_id: str) -> StoredRun | None:
        """Return the run with `run_id`, or None."""
        return next(self._search_runs(f"attributes.run_id = '{run_id}'"), None) if is_run_id(run_id) else None

    def list_trials(self, study: StoredRun) -> list[StoredRun]:
        """Return the child runs of the parent run `study`, ordered by trial number."""
        runs = self._search_runs(f"tags.`mlflow.parentRunId` = '{study.id}' and tags.`{TAG_PREFIX}kind` = 'trial'")
        return sorted(runs, key=lambda run: int(run.tags["trial"]))

    def get_metric_history(self, run: StoredRun, metric: str) -> dict[int, float]:
        """Return the values of `metric` in `run` by ascending step. It is empty if the run lacks the metric."""
        with self.wrap_errors(f"read {metric}"):
            points = self.client.get_metric_history(run.id, metric) if metric in run.metrics else []
        return dict(sorted((point.step, point.value) for point in points))

    def find_local_artifact(self, run_id: str, artifact_path: str = "") -> Path | None:
        """Return the local path of the artifact `artifact_path` of `run_id`, or None if it is remote or missing."""
        path = self._local_artifact_root and self._local_artifact_root / run_id / "artifacts" / artifact_path
        return path if path and path.exists() else None

    def read_json_artifact(self, run: StoredRun, artifact_path: str) -> Any:
        """Return the parsed content of the JSON artifact `artifact_path` of `run`."""
        with self.wrap_errors(f"read {artifact_path} of run {run.id}"), tempfile.TemporaryDirectory() as temp_directory:
            local_path = self.find_local_artifact(run.id, artifact_path)
            path = local_path or self.client.download_artifacts(run.id, artifact_path, temp_directory)
            return json.loads(Path(path).read_bytes())

    def log_report(self, study: StoredRun, report_directory: Path, conclusion: str) -> None:
        """Log `report_directory` as the artifact `report` of the parent run `study`, and `conclusion` as a tag."""
        with self.wrap_errors("log the report, which was written,"):
            if artifact_directory := self.find_local_artifact(study.id):
                # `copytree` would also copy the mode of a private temporary directory.
                for file in filter(Path.is_file, report_directory.rglob("*")):
                    target = artifact_directory / "report" / file.relative_to(report_directory)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, target)
            else:
                self.client.log_artifacts(study.id, str(report_directory), "report")
            self.client.set_tag(study.id, f"{TAG_PREFIX}conclusion", conclusion)

    @contextmanager
    def wrap_errors(self, action: str) -> Iterator[None]:
        """Convert MLflow and I/O errors in the block to a `UniRankError` that starts with "Cannot `action`"."""
        from mlflow import MlflowException

        try:
            yield
        except (MlflowException, OSError) as error:
            raise UniRankError(
                f"Cannot {action} with MLflow at {self.uri} ({type(error).__name__})."
                "\nCheck that the server and the study's --storage are reachable."
            ) from error

    def _search_runs(self, filter_string: str) -> Iterator[StoredRun]:
        with self.wrap_errors("search the runs"):
            for run in iter_runs(self.client, self._experiment_id, filter_string):
                tags = {
                    name.removeprefix(TAG_PREFIX): value
                    for name, value in run.data.tags.items()
                    if name.startswith(TAG_PREFIX)
                }
                yield StoredRun(run.info.run_id, tags, dict(run.data.params), dict(run.data.metrics))
