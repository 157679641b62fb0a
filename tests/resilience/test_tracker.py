"""MLflow records must survive the loss of a server, a driver or a whole cluster."""

import dataclasses
import shutil
import subprocess
import sys
import threading

import pytest

from tests.scoring.support import get_modification_times
from unirank.errors import UniRankError
from unirank.storage import Location
from unirank.tracking.client import connect_mlflow
from unirank.tracking.retry_queue import RetryQueue
from unirank.tracking.sqlite import merge_study
from unirank.tracking.tracker import RunRecord, Tracker


def build_record(key, status="FINISHED", step_count=1, **overrides):
    metrics = [("loss", 1 / step, step) for step in range(1, step_count + 1)]
    record = RunRecord(key, key, 1e9, status, {"seed": 1}, {}, metrics, artifacts={"a.json": {"key": key}})
    return dataclasses.replace(record, **overrides)


def get_runs_by_name(home):
    client, experiment_id = connect_mlflow(home, home)
    return {run.info.run_name: run for run in client.search_runs([experiment_id])}


def write_runs(home, storage, *records):
    tracker = Tracker(home, storage / "artifacts", "study")
    for record in records:
        tracker.write_run(record)
    tracker.flush()
    return tracker


def test_retry_queue_retries_only_latest_task_of_each_key():
    queue, sent, has_failed, is_reachable = RetryQueue(), [], threading.Event(), threading.Event()

    def send_message(message):
        if not is_reachable.is_set():
            has_failed.set()
            raise ConnectionError
        sent.append(message)

    for key, version in [("a", 1), ("b", 1), ("a", 2), ("a", 3)]:
        queue.put(key, lambda message=(key, version): send_message(message))
    assert has_failed.wait(10)
    assert queue.drain(30, on_delay=is_reachable.set) is None
    assert sorted(sent) == [("a", 3), ("b", 1)]


def test_retry_queue_failing_task_does_not_block_others():
    queue, sent = RetryQueue(), []
    queue.put("bad", lambda: 1 / 0)
    queue.put("good", lambda: sent.append("good"))
    assert isinstance(queue.drain(0.1), ZeroDivisionError)
    assert sent == ["good"]


def test_tracker_keeps_existing_params_and_adds_new_ones(tmp_path):
    write_runs(tmp_path, tmp_path, build_record("study", "KILLED", params={"model": "/old/model.py:Net"}))
    resumed = build_record("study", "RUNNING", params={"model": "/new/model.py:Net", "seed": 1})
    tracker = write_runs(tmp_path, tmp_path, resumed)
    tracker.write_run(build_record("study", params={"model": "/new/model.py:Net", "seed": 2, "search": "tpe"}))
    tracker.flush()
    run = get_runs_by_name(tmp_path)["study"]
    assert run.data.params == {"model": "/old/model.py:Net", "seed": "1", "search": "tpe"}
    assert run.info.status == "FINISHED"


def test_connect_mlflow_clears_private_artifact_repository_cache(tmp_path):
    """Fails if MLflow removes, renames or stops using the private cache."""
    run_id = write_runs(tmp_path, tmp_path, build_record("study")).get_run_id("study")
    from mlflow.tracking._tracking_service import utils  # after `connect_mlflow` has disabled telemetry

    assert run_id in utils._artifact_repos_cache
    connect_mlflow(tmp_path, tmp_path / "artifacts")
    assert not utils._artifact_repos_cache


def test_merge_study_preserves_run_ids_and_artifacts(tmp_path):
    head, laptop = tmp_path / "head", tmp_path / "laptop"
    export_file = Location.from_path(tmp_path / "storage" / "export.db")

    def write_study(home, study_id, records, trial_keys, export_file=None):
        tracker = Tracker(home, tmp_path / "storage" / "artifacts", study_id, export_file)
        for record in records:
            tracker.write_run(record)
        tracker.delete_runs_except(trial_keys)
        tracker.flush()
        return tracker

    def merge_into_laptop():
        merge_study(laptop / "mlflow.db", connect_mlflow(laptop, laptop)[1], export_file)
        return get_runs_by_name(laptop)

    connect_mlflow(head, tmp_path / "an earlier storage")
    write_study(head, "private", [build_record("private")], [])
    write_study(laptop, "local", [build_record("local")], [])
    records = [build_record("study", "RUNNING"), build_record("first"), build_record("second", "KILLED")]
    write_study(head, "study", records, ["first", "second"], export_file)
    older_export = export_file.read_bytes()
    assert set(merge_into_laptop()) == {"local", "study", "first", "second"}

    records = [build_record("study"), build_record("retry", step_count=3)]
    tracker = write_study(head, "study", records, ["first", "retry"], export_file)
    for content in (export_file.read_bytes(), older_export):  # an older export reverts nothing
        export_file.write_bytes(content)
        runs = merge_into_laptop()
        statuses = {name: run.info.status for name, run in runs.items()}
        assert statuses == dict.fromkeys(("local", "study", "first", "retry"), "FINISHED")
    retry_id = tracker.get_run_id("retry")
    assert runs["retry"].info.run_id == retry_id
    losses = connect_mlflow(laptop, laptop)[0].get_metric_history(retry_id, "loss")
    assert [point.value for point in losses] == [1, 1 / 2, 1 / 3]
    assert len(list((tmp_path / "storage" / "artifacts" / retry_id).rglob("a.json"))) == 1

    connect_mlflow(head, head)[0].set_tag(tracker.get_run_id("first"), "added", "later")
    tracker.export_run(tracker.get_run_id("first"))
    assert merge_into_laptop()["first"].data.tags["added"] == "later"

    export_file.write_bytes(older_export[:100] + bytes(5000))
    with pytest.raises(UniRankError, match=r"Cannot import MLflow runs from .*export\.db"):
        merge_study(laptop / "mlflow.db", "1", export_file)


def test_tracker_in_copied_home_does_not_modify_original(tmp_path):
    original = tmp_path / "old 100%"
    records = [build_record("study", "KILLED"), build_record("first"), build_record("empty", "KILLED", artifacts={})]
    run_id = write_runs(original, original, *records).get_run_id("first")
    client, _ = connect_mlflow(original, original)
    client.create_registered_model("ranker")
    client.create_model_version("ranker", f"{get_runs_by_name(original)['first'].info.artifact_uri}/a.json", run_id)
    modification_times = get_modification_times(original)

    copy = shutil.copytree(original, tmp_path / "copy")
    client, experiment_id = connect_mlflow(copy, copy / "artifacts")
    assert client.get_experiment(experiment_id).artifact_location == (copy / "artifacts").as_uri()
    assert client.get_model_version_download_uri("ranker", "1").startswith(copy.as_uri())
    second_copy = shutil.copytree(original, tmp_path / "second copy")
    for home, storage in ((copy, copy), (second_copy, tmp_path / "another storage")):
        write_runs(home, storage, build_record("study"), build_record("empty"), build_record("second"))
        assert len(list(storage.rglob("a.json"))) == 4
        assert all(run.info.artifact_uri.startswith(storage.as_uri()) for run in get_runs_by_name(home).values())
    assert get_modification_times(original) == modification_times


def test_tracker_terminates_runs_of_dead_drivers_only(tmp_path):
    script = f"""
import os, pathlib
from unirank.tracking.tracker import RunRecord, Tracker
tracker = Tracker(pathlib.Path({str(tmp_path)!r}), {str(tmp_path)!r}, "dead")
tracker.write_run(RunRecord("dead", "dead", 1e9, "RUNNING", {{}}, {{}}, []))
tracker.flush()
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    for study_id in ("live", "next"):
        tracker = Tracker(tmp_path, tmp_path, study_id)
        tracker.write_run(build_record(study_id, "RUNNING"))
        tracker.flush()
    statuses = {name: run.info.status for name, run in get_runs_by_name(tmp_path).items()}
    assert statuses == {"dead": "KILLED", "live": "RUNNING", "next": "RUNNING"}
