"""Studies that the release recorded can be listed, analysed and rerun, with the released JSON and MLflow names."""

from pathlib import Path

import pytest

import unirank
from tests.compatibility.support import (
    collect_key_paths,
    get_pinned_command,
    read_mlflow_names,
    read_snapshot,
    run_command,
)

STUDIES = read_snapshot("studies")
JSON_KEYS = read_snapshot("json_keys")
MLFLOW_NAMES = read_snapshot("mlflow_names")
ANALYSES = read_snapshot("analyses")
STUDY_TYPES = ["train", "tune", "scale", "benchmark", "handbook"]


def assert_has_released_keys(output, snapshot_name):
    assert set(JSON_KEYS[snapshot_name]) - collect_key_paths(output) == set()


def assert_has_released_mlflow_names(home, study):
    actual_names = read_mlflow_names(home, STUDIES[study]["name"])
    for table, names in MLFLOW_NAMES[study].items():
        assert set(names) - set(actual_names[table]) == set(), table


def get_objectives(output):
    """Return the objective of each run in the output of a command that trains."""
    return [run["objective"] for run in output.get("trials") or output.get("runs") or [output]]


def test_studies_lists_released_studies(release_home):
    output = run_command("studies --home {home}", release_home)

    expected = {study["name"]: study["listing"] for study in STUDIES.values()}
    assert {row["name"]: {key: row[key] for key in ("kind", "models", "runs")} for row in output} == expected
    assert_has_released_keys(output, "studies")


@pytest.mark.parametrize("command", ["models", "models rankmixer", "datasets"])
def test_listing_has_released_json_keys(command, tmp_path):
    assert_has_released_keys(run_command(command, tmp_path), command)


@pytest.mark.parametrize("study", ["tune", "custom", "paused", "scale", "benchmark"])
def test_report_reads_released_study(study, release_home):
    output = run_command(f"report {STUDIES[study]['name']} --home {{home}}", release_home)

    assert Path(output["report"]).is_relative_to(release_home)
    assert STUDIES[study]["name"] in Path(output["report"]).read_text()
    assert_has_released_keys(output, f"report {study}")


@pytest.mark.parametrize("name", ["fit", "fit --csv"])
def test_fit_reproduces_released_laws(name, release_home):
    output = run_command(ANALYSES[name]["command"], release_home)

    for law, expected in zip(output["fits"], ANALYSES[name]["fits"], strict=True):
        assert (law["reliable"], law["form"]) == (expected["reliable"], expected["form"])
        values = {parameter: law["parameters"][parameter]["value"] for parameter in expected["parameters"]}
        assert values == pytest.approx(expected["parameters"], rel=1e-3)
    assert_has_released_keys(output, name)


def test_plan_chooses_released_size(release_home):
    output = run_command(ANALYSES["plan"]["command"], release_home)

    assert {key: output[key] for key in ANALYSES["plan"]["choice"]} == ANALYSES["plan"]["choice"]
    assert_has_released_keys(output, "plan")


def test_compare_reproduces_released_leaderboard(release_home):
    leaderboard = unirank.compare(STUDIES["benchmark"]["name"], home=release_home).frame()

    for column, values in ANALYSES["compare"].items():
        assert list(leaderboard[column]) == pytest.approx(values), column


@pytest.mark.parametrize("study", STUDY_TYPES[1:])
def test_dry_run_has_released_json_keys(study, release_home):
    output = run_command(f"{get_pinned_command(study)} --fresh --dry-run", release_home)
    assert_has_released_keys(output, f"{study} --dry-run")


@pytest.mark.parametrize("study", STUDY_TYPES)
def test_rerun_returns_released_results(study, release_home, monkeypatch):
    """Without `mlflow.db`, the command writes all MLflow runs again from the journal, under the current names."""
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("a finished study must not train again"))
    (release_home / "mlflow.db").unlink()

    output = run_command(get_pinned_command(study), release_home)

    assert get_objectives(output) == STUDIES[study]["objectives"]
    assert_has_released_keys(output, study)
    assert_has_released_mlflow_names(release_home, study)


@pytest.mark.ray
def test_new_study_has_released_json_keys_and_mlflow_names(tmp_path):
    output = run_command(STUDIES["tune"]["command"], tmp_path)

    assert_has_released_keys(output, "tune")
    assert_has_released_mlflow_names(tmp_path, "tune")
