"""Writing a study to MLflow: a parent run, and a child run for each trial."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from unirank.display import ProgressCallback, format_duration
from unirank.errors import UniRankError
from unirank.files import compute_digest
from unirank.processes import get_process_identity, has_process_exited
from unirank.storage import Location, PathOrUri
from unirank.tracking.client import connect_mlflow, get_local_database, get_redacted_uri
from unirank.tracking.reader import iter_runs
from unirank.tracking.retry_queue import RetryQueue
from unirank.tracking.sqlite import RUN_KEY_TAG, STUDY_ID_TAG, WRITTEN_AT_TAG, export_study, relocate_run_artifacts

if TYPE_CHECKING:
    from mlflow.entities import Run

FLUSH_TIMEOUT_SECONDS = 300.0  # how long a study that has ended retries an unreachable server
_DIGEST_TAG = "unirank.content"  # the digest of the last record that was written completely
_DRIVER_TAG = "unirank.driver"  # the identity of the process that wrote it


@dataclass(frozen=True)
class RunRecord:
    """The desired state of one MLflow run. Writes are idempotent, and a later record of a key updates its run."""

    key: str  # unique within the study
    name: str
    started: float  # Unix time
    status: Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]
    params: Mapping[str, object]  # immutable in MLflow, so each keeps the first value that was written
    tags: Mapping[str, object]  # a value of None deletes the tag
    metrics: Sequence[tuple[str, float, int]]  # name, value, step
    ended: float | None = None  # Unix time
    artifacts: Mapping[str, Any] = field(default_factory=dict)  # JSON content by file name


@dataclass
class _RunState:
    """What the store is known to hold for one run."""

    run_id: str
    digest: str | None = None
    tag_names: set[str] = field(default_factory=set)
    param_names: set[str] = field(default_factory=set)
    metrics: set[tuple[str, float, int]] = field(default_factory=set)  # only those that this process has sent


class Tracker:
    """Writes runs on a background thread with retries, so that a slow or unreachable server never blocks training.

    Args:
        home: The directory of the default SQLite file.
        artifacts: The root directory of the runs' artifacts.
        study_id: The study's id, which is also the key of its parent run.
        export_file: Where to export the study's rows of the default SQLite file whenever a run starts or ends.

    Raises:
        UniRankError: MLflow cannot open the store.
    """

    def __init__(self, home: Path, artifacts: PathOrUri, study_id: str, export_file: Location | None = None) -> None:
        self.uri = get_redacted_uri(home)
        self._study_id, self._export_file = study_id, export_file
        self._database, self._artifact_root = get_local_database(home), Location.from_path(artifacts)
        self._client, self._experiment_id = connect_mlflow(home, artifacts)
        self._runs: dict[str, _RunState] = {}  # by key
        self._is_synced = False  # whether `_runs` is known to match the store
        self._queue = RetryQueue()
        self._queue.put("terminate_orphans", self._terminate_orphaned_runs)

    def write_run(self, record: RunRecord) -> None:
        """Queue the creation or update of the run that `record` describes."""
        self._queue.put(record.key, partial(self._write_run, record))

    def delete_runs_except(self, keys: Collection[str]) -> None:
        """Queue the deletion of the child runs not in `keys`: abandoned attempts, which would duplicate a trial."""
        self._queue.put("delete_runs", partial(self._delete_runs_except, {self._study_id, *keys}))

    def export_run(self, run_id: str) -> None:
        """Export the study again and flush, to include what other clients added to `run_id` and its parent."""
        if self._database and self._export_file:
            for key, state in list(self._runs.items()):
                if state.run_id == run_id or key == self._study_id:
                    self._mark_written(state.run_id, state.digest or "")  # a merge takes only newer runs
            self._queue_export()
            self.flush()

    def get_run_id(self, key: str) -> str:
        """Return the MLflow run id of `key`. Before `flush`, this may raise `KeyError`."""
        return self._runs[key].run_id

    def flush(self, callback: ProgressCallback | None = None, *, retry: bool = True) -> None:
        """Wait for the queued writes.

        Args:
            callback: Receives a message if a write fails and is retried.
            retry: Whether to retry for `FLUSH_TIMEOUT_SECONDS`. The default SQLite file is never waited for.

        Raises:
            UniRankError: A write still fails.
        """
        timeout_seconds = FLUSH_TIMEOUT_SECONDS if retry and not self._database else 0
        message = f"MLflow at {self.uri} is not responding. Retrying for {format_duration(timeout_seconds)}."
        if error := self._queue.drain(timeout_seconds, partial((callback or ProgressCallback()).on_message, message)):
            if isinstance(error, UniRankError):
                raise error
            raise UniRankError(
                f"Some results did not reach MLflow at {self.uri} ({type(error).__name__})."
                "\nThey are stored in the study's journal: run the same command again to send them."
            ) from error

    def _sync_runs(self) -> None:
        if self._is_synced:
            return
        for run in iter_runs(self._client, self._experiment_id, f"tags.`{STUDY_ID_TAG}` = '{self._study_id}'"):
            state = self._runs.setdefault(run.data.tags[RUN_KEY_TAG], _RunState(run.info.run_id))
            if state.run_id == run.info.run_id:
                state.digest = run.data.tags.get(_DIGEST_TAG)
                state.tag_names, state.param_names = set(run.data.tags), set(run.data.params)
                self._relocate_artifacts(run)
            else:  # a duplicate, from a request that was retried after its response was lost
                self._client.delete_run(run.info.run_id)
        self._is_synced = True

    def _terminate_orphaned_runs(self) -> None:
        """Mark the runs of killed drivers as interrupted, since their studies may never be resumed."""
        filter_string = f"attributes.status = 'RUNNING' and tags.`{_DRIVER_TAG}` != ''"
        for run in list(iter_runs(self._client, self._experiment_id, filter_string)):
            tags = run.data.tags
            if tags[STUDY_ID_TAG] != self._study_id and has_process_exited(tags[_DRIVER_TAG]):
                self._mark_written(run.info.run_id, "", {"unirank.state": "interrupted"})
                self._client.set_terminated(run.info.run_id, "KILLED", int(float(tags[WRITTEN_AT_TAG]) * 1000))

    def _delete_runs_except(self, keys: set[str]) -> None:
        self._sync_runs()
        for key in self._runs.keys() - keys:
            self._mark_written(self._runs[key].run_id, "")
            self._client.delete_run(self._runs[key].run_id)
            del self._runs[key]
        self._queue_export()

    def _write_run(self, record: RunRecord) -> None:
        self._sync_runs()
        digest = compute_digest(asdict(record))
        state = self._runs.get(record.key) or self._create_run(record)
        if state.digest == digest and record.status != "RUNNING":
            return
        self._log_run_data(record, state)
        for file_name, content in record.artifacts.items():
            self._client.log_dict(state.run_id, content, file_name)
        if record.status == "RUNNING":
            self._client.update_run(state.run_id, record.status)
        else:
            self._client.set_terminated(state.run_id, record.status, int((record.ended or record.started) * 1000))
        self._mark_written(state.run_id, digest)  # last, so that the digest implies a complete write
        state.digest = digest
        if record.status != "RUNNING":
            self._queue_export()

    def _log_run_data(self, record: RunRecord, state: _RunState) -> None:
        """Send the new metrics, the new params and all tags of `record`."""
        from mlflow.entities import Metric, Param, RunTag

        timestamp = int(record.started * 1000)  # constant, so that MLflow deduplicates a point that is sent twice
        metrics = [Metric(name, value, timestamp, step) for name, value, step in set(record.metrics) - state.metrics]
        # MLflow rejects a new value for a param, such as the `model` of a resumed study whose model file has moved.
        params = [Param(name, str(value)) for name, value in record.params.items() if name not in state.param_names]
        tags = [RunTag(name, str(value)) for name, value in record.tags.items() if value is not None]
        self._client.log_batch(state.run_id, metrics, params, tags)
        state.metrics.update(record.metrics)
        state.param_names.update(record.params)
        state.tag_names.update(tag.key for tag in tags)
        for name in [name for name in state.tag_names if record.tags.get(name, "") is None]:
            self._client.set_tag(state.run_id, name, "")  # on a retry, deleting a missing tag would fail
            self._client.delete_tag(state.run_id, name)
            state.tag_names.remove(name)

    def _create_run(self, record: RunRecord) -> _RunState:
        tags = {RUN_KEY_TAG: record.key, STUDY_ID_TAG: self._study_id, **_build_write_tags("")}
        if record.key != self._study_id:
            tags["mlflow.parentRunId"] = self.get_run_id(self._study_id)
        self._is_synced = False  # the server may create the run even if the request fails
        run = self._client.create_run(self._experiment_id, int(record.started * 1000), tags, record.name)
        state = self._runs[record.key] = _RunState(run.info.run_id)
        self._relocate_artifacts(run)
        self._is_synced = True
        self._queue_export()
        return state

    def _relocate_artifacts(self, run: Run) -> None:
        """Use the current artifact root, where MLflow would use the one that the run or its experiment started with."""
        if self._database:
            relocate_run_artifacts(self._database, run.info.run_id, run.info.artifact_uri, self._artifact_root)

    def _mark_written(self, run_id: str, digest: str, extra_tags: dict[str, str] | None = None) -> None:
        from mlflow.entities import RunTag

        tags = _build_write_tags(digest) | (extra_tags or {})
        self._client.log_batch(run_id, tags=[RunTag(name, value) for name, value in tags.items()])

    def _queue_export(self) -> None:
        if self._database and self._export_file:
            self._queue.put("export", partial(export_study, self._database, self._study_id, self._export_file))


def _build_write_tags(digest: str) -> dict[str, str]:
    return {_DIGEST_TAG: digest, WRITTEN_AT_TAG: repr(time.time()), _DRIVER_TAG: get_process_identity()}
