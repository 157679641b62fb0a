"""Whole studies, on one real Ray instance and a real MLflow database."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from ray import cluster_resources, get, remote
from ray.util import placement_group, remove_placement_group

import unirank
from tests.studies.ray_support import (
    FAULTY_MODEL,
    SMALL_SETTINGS,
    DelayingCallback,
    RecordingCallback,
    read_mlflow_runs,
)
from unirank.data.blocks import Dataset
from unirank.runtime.session import open_ray_session
from unirank.runtime.streaming import BlockStream
from unirank.training.ranker import Ranker

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module", autouse=True)
def ray_session(tmp_path_factory):
    with open_ray_session(tmp_path_factory.mktemp("ray") / "log", dashboard=True):
        yield


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("a home's 100%")


@pytest.fixture
def tune(home, small_demo, tmp_path, monkeypatch):
    def run_tune(space, model="rankmixer", **options):
        monkeypatch.chdir(tmp_path)  # relative paths must mean the same under Tune
        Path("space.yaml").write_text(space)
        options = {
            "settings": SMALL_SETTINGS,
            "home": home,
            "storage": "storage",
            "device": "cpu",
            "threads": 1,
        } | options
        return unirank.tune(model, small_demo.directory, space="space.yaml", **options)

    return run_tune


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished_search(home, small_demo, tmp_path_factory):
    """The keyword arguments of a search that has run four trials, and its result."""
    directory = tmp_path_factory.mktemp("search")
    (directory / "space.yaml").write_text("learning_rate: {low: 1e-5, high: 1e-2, log: true}")
    options = {"model": "rankmixer", "dataset": small_demo.directory, "settings": SMALL_SETTINGS, "trials": 4}
    options |= {"space": directory / "space.yaml", "home": home, "storage": directory / "storage"}
    options |= {"device": "cpu", "threads": 1}
    return options, unirank.tune(**options)


def test_tune_starts_with_defaults_and_selects_best_trial(finished_search):
    _, result = finished_search
    assert result.trials[0].params == {"learning_rate": 0.001}
    assert result.best.objective == max(trial.objective for trial in result.trials if trial.state == "finished")
    assert result.gain == result.best.objective - result.trials[0].objective
    assert list(result.frame()["learning_rate"]) == [trial.params["learning_rate"] for trial in result.trials]


def test_tune_keeps_only_winner_weights(finished_search):
    options, result = finished_search
    model_weights, study_weights = sorted(options["storage"].rglob("*.pt"))
    assert study_weights == result.best.weights.local_path
    assert result.best.run_id in model_weights.parts


def test_tune_logs_one_child_run_per_trial(finished_search, home):
    _, result = finished_search
    client, parent, children = read_mlflow_runs(home, result.study)
    assert set(children) == {trial.run_id for trial in result.trials}
    assert {run.data.tags["mlflow.parentRunId"] for run in children.values()} == {parent.info.run_id}
    assert {run.info.status for run in (parent, *children.values())} == {"FINISHED"}
    assert [key for key, run in children.items() if "test/is_click/auc" in run.data.metrics] == [result.best.run_id]
    winner = children[result.best.run_id].data
    assert winner.metrics["valid/is_click/auc"] == result.best.valid["is_click"].auc
    assert (winner.params["width"], winner.tags["unirank.simulated"]) == ("16", "True")
    assert len(client.get_metric_history(result.best.run_id, "rung/objective")) == 5


def test_tune_and_resume_repeat_no_finished_trial(finished_search, home):
    (options, result), callback = finished_search, RecordingCallback()
    for repeated in (
        unirank.tune(**options, observer=callback),
        unirank.resume(result.study, home=home, observer=callback),
    ):
        assert (repeated.trials, repeated.best) == (result.trials, result.best)
    assert callback.started_numbers == set()


def test_tune_extends_copied_study_without_changing_original(finished_search, home, tmp_path):
    (options, result), callback = finished_search, RecordingCallback()
    originals = (home, options["storage"])
    original_files = [read_files(directory) for directory in originals]
    new_home, new_storage = (shutil.copytree(directory, tmp_path / directory.name) for directory in originals)
    extended = unirank.tune(**options | {"trials": 6, "home": new_home, "storage": new_storage}, observer=callback)
    assert (extended.trials[:4], callback.started_numbers) == (result.trials, {4, 5})
    assert [read_files(directory) for directory in originals] == original_files
    assert list(new_storage.glob("weights/*/*")) == [extended.best.weights.local_path]
    client, _, children = read_mlflow_runs(new_home, result.study)
    assert len(children) == 6
    assert all(f"--storage {new_storage}" in run.data.tags["unirank.command"] for run in children.values())
    assert len(client.get_metric_history(result.trials[0].run_id, "rung/objective")) == 5


@pytest.mark.slow
def test_parallel_grid_runs_every_point_once(tune):
    result = tune("tokens: [2, 4]\nexpansion: [1, 2, 3]", search="grid", settings=SMALL_SETTINGS | {"batch_size": 512})
    assert sorted(tuple(trial.params.values()) for trial in result.trials) == [
        (tokens, expansion) for tokens in (2, 4) for expansion in (1, 2, 3)
    ]
    assert {trial.state for trial in result.trials} == {"finished"}


def test_tune_continues_after_failed_diverged_and_killed_trials(tune, home):
    result = tune("fault: [raise, nan, exit]", FAULTY_MODEL, search="grid")
    assert [trial.state for trial in result.trials] == ["finished", "failed", "diverged", "failed"]
    assert result.trials[1].error == "RuntimeError: injected fault"
    assert result.best.trial == 0
    children = read_mlflow_runs(home, result.study)[2]
    assert [children[trial.run_id].info.status for trial in result.trials] == ["FINISHED", *["FAILED"] * 3]


@pytest.mark.slow
def test_tune_fails_oversized_trial_before_starting_it(tune):
    result = tune("width: [60000]", settings={"length": 4, "batch_size": 512}, search="grid")
    assert result.trials[1].state == "failed"
    assert "of memory" in result.trials[1].error


def test_asha_stops_trainer_with_two_workers(tune, small_demo):
    settings = SMALL_SETTINGS | {"batch_size": 40}
    result = tune("learning_rate: [1e-9]", search="grid", early_stop=True, workers=2, settings=settings)
    assert [(trial.state, trial.trainer) for trial in result.trials] == [
        ("finished", "ray-train"),
        ("stopped", "ray-train"),
    ]
    sample_count = small_demo.manifest.samples("train")
    assert sum(result.trials[0].worker_samples) == sample_count
    assert min(result.trials[0].worker_samples) > sample_count / 3
    assert result.trials[1].samples_seen == pytest.approx(sample_count / 4, abs=8)


def test_train_reports_error_of_one_worker_without_hanging(home, small_demo):
    with pytest.raises(unirank.UniRankError, match="The run failed: RuntimeError: injected fault"):
        unirank.train(
            FAULTY_MODEL, small_demo.directory, settings={"fault": "second_worker"}, workers=2, home=home, device="cpu"
        )


@pytest.mark.slow
def test_winner_command_reproduces_weights_on_ray_train(tune, capsys):
    from unirank.cli.app import app

    best = tune("tokens: [8]", settings=SMALL_SETTINGS | {"dropout": 0.1}, search="grid").best
    app([*shlex.split(best.command)[1:], "--json"], standalone_mode=False)
    output = capsys.readouterr().out  # it includes the output of this module's Ray instance
    reproduced, _ = json.JSONDecoder().raw_decode(output, output.index('{\n  "run_id"'))
    assert reproduced["test"] == best.to_dict()["test"]
    weights = [Ranker.load(path).state_dict() for path in (best.weights, reproduced["weights"])]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
def test_time_budget_pauses_study_and_next_call_completes_it(tune, home):
    space = "tokens: [2, 8]"
    paused = tune(space, search="grid", time_budget=3, parallel=1, observer=DelayingCallback(3))
    assert ([trial.state for trial in paused.trials], paused.best) == (["interrupted"], None)
    # With every CPU reserved, a trial waits as it would for a node.
    reservation = placement_group([{"CPU": cluster_resources()["CPU"]}])
    assert reservation.wait(60)
    try:
        for trainer in ("auto", "ray-train"):
            pending = tune(space, search="grid", time_budget=0.5, parallel=1, trainer=trainer)
            assert [trial.state for trial in pending.trials] == ["interrupted"]
    finally:
        remove_placement_group(reservation)
    completed = tune(space, search="grid")
    assert [trial.state for trial in completed.trials] == ["finished"] * 3
    assert set(read_mlflow_runs(home, completed.study)[2]) == {trial.run_id for trial in completed.trials}


def test_dry_run_plans_and_records_nothing(tune, tmp_path):
    result = tune("tokens: [2, 8]", search="grid", dry_run=True, home=tmp_path / "dry")
    assert (result.plan.trials, result.trials) == (3, ())
    assert not [*(tmp_path / "dry").rglob("*.db"), *(tmp_path / "dry").rglob("*.jsonl")]


def test_ray_preloads_worker_start_module():
    assert get(remote(lambda: "unirank.runtime.worker_start" in sys.modules).remote())


@pytest.mark.parametrize("cached_events", [0, 10**9])
def test_block_stream_yields_entire_blocks_in_order(tmp_path, monkeypatch, cached_events):
    from tests.support import SCHEMA
    from unirank.data.synthetic import write_random_dataset

    monkeypatch.setattr("unirank.runtime.streaming.CACHED_EVENTS", cached_events)
    dataset = write_random_dataset(tmp_path, SCHEMA, blocks=6, users=3, user_events=20)
    stream = BlockStream(dataset)
    for order in ([4, 0, 5, 2], [2, 1, 4]):
        assert list(stream(order)) == list(dataset.read(order))


def test_block_stream_reports_corrupt_block_path(home, small_demo, tmp_path):
    directory = shutil.copytree(small_demo.directory.local_path, tmp_path / "blocks")
    (directory / "events-00003.parquet").write_bytes(b"PAR1")
    with pytest.raises(unirank.UniRankError, match=r"events-00003\.parquet is missing or corrupt"):
        list(BlockStream(Dataset.open(directory))(range(8)))
