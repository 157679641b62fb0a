"""Scale, benchmark and handbook from end to end, on one real Ray instance and a real MLflow database."""

import json

import pytest

import unirank
from tests.studies.ray_support import (
    FAULTY_MODEL,
    SMALL_SETTINGS,
    DelayingCallback,
    RecordingCallback,
    read_mlflow_runs,
)
from unirank.runtime.session import open_ray_session

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module", autouse=True)
def ray_session(tmp_path_factory):
    with open_ray_session(tmp_path_factory.mktemp("ray") / "log"):
        yield


@pytest.fixture
def common_options(small_demo, tmp_path):
    return {"dataset": small_demo.directory, "home": tmp_path, "device": "cpu", "threads": 1, "seeds": 2}


def read_final_runs(home, result):
    return [
        run.data for run in read_mlflow_runs(home, result.study)[2].values() if run.data.tags["unirank.role"] == "final"
    ]


def test_scale_pauses_resumes_and_logs_its_runs(common_options, tmp_path):
    settings = SMALL_SETTINGS | {"batch_size": 256, "learning_rate": 0.003}
    sweep = {"model": "rankmixer", "axes": {"width": [8, 16], "length": [4, 8]}, "settings": settings} | common_options
    paused = unirank.scale(**sweep, time_budget=1, parallel=1, observer=DelayingCallback(1))
    assert not paused.complete
    completed = unirank.resume(paused.study, home=tmp_path)
    assert (completed.complete, [run.state for run in completed.runs]) == (True, ["finished"] * 6)
    repeated = unirank.scale(**sweep, observer=(callback := RecordingCallback()))
    assert (repeated.runs, callback.started_numbers) == (completed.runs, set())
    assert not list(tmp_path.rglob("*.pt"))
    assert repeated.report.path.exists()
    assert {fit["reliable"] for fit in repeated.to_dict()["fits"] if fit["axis"] == "width"} == {False}  # two sizes

    final_runs = read_final_runs(tmp_path, completed)
    points = [
        (run.tags.get("unirank.axis.width"), run.tags.get("unirank.axis.length"), run.params["seed"])
        for run in final_runs
    ]
    assert set(points) == {(*point, seed) for point in (("8", None), ("16", "8"), (None, "4")) for seed in "12"}
    assert all(0 < run.metrics["mean_window_events"] < int(run.params["length"]) for run in final_runs)
    assert not [name for run in final_runs for name in run.metrics if name.startswith("test")]
    assert [(info.name, info.runs) for info in unirank.list_studies(home=tmp_path)] == [
        (completed.study, {"finished": 6})
    ]


@pytest.mark.slow
def test_benchmark_evaluates_test_split_for_final_runs_only(common_options, tmp_path):
    options = {"trials": 2, "settings": SMALL_SETTINGS | {"batch_size": 256}} | common_options
    result = unirank.benchmark(models=["lr", "onetrans"], **options)
    assert set(result.frame()["model"]) == {"lr", "onetrans"}
    single_model = unirank.benchmark(models="onetrans", observer=(callback := RecordingCallback()), **options)
    assert (len(single_model.runs), callback.started_numbers) == (4, set())
    recorded = read_mlflow_runs(tmp_path, result.study)[2]
    for run in result.runs:
        metrics = recorded[run.run_id].data.metrics
        assert ("test/is_click/auc" in metrics) == ("scoring_latency_seconds" in metrics) == (run.role == "final")
    for model in ("lr", "onetrans"):
        tuning = [run for run in result.runs if (run.model, run.role) == (model, "tuning")]
        winner = max((run for run in tuning if run.state == "finished"), key=lambda run: run.objective)
        final_runs = [(run.seed, run.params) for run in result.runs if (run.model, run.role) == (model, "final")]
        assert (len(tuning), sorted(final_runs)) == (2, [(1, winner.params), (2, winner.params)])


@pytest.mark.slow
def test_handbook_continues_after_variant_fails(common_options, tmp_path):
    (tmp_path / "mine.yaml").write_text("variants: {broken: {fault: raise}, wide: {embedding_width: 8}}")
    settings = SMALL_SETTINGS | {"batch_size": 256}
    result = unirank.handbook(
        model=FAULTY_MODEL, ablations=str(tmp_path / "mine.yaml"), settings=settings, **common_options
    )
    tags = [
        (run.tags["unirank.ablation.mine"], json.loads(run.tags["unirank.base"]), run.tags["unirank.state"])
        for run in read_final_runs(tmp_path, result)
    ]
    assert sorted(tags) == sorted(
        [("base", ["mine"], "finished"), ("broken", [], "failed"), ("wide", [], "finished")] * 2
    )
