"""The study that the release paused continues from its checkpoint, by `resume` or by its original command."""

import pytest

import unirank
from tests.compatibility.support import INPUT_DIRECTORY, get_pinned_command, read_snapshot, run_command
from unirank.models.din import DIN
from unirank.studies.store.journal import read_journal

STUDIES = read_snapshot("studies")
PAUSED_NAME = STUDIES["paused"]["name"]


@pytest.mark.ray
def test_resume_finishes_paused_study_with_released_results(release_home):
    expected = read_snapshot("resumed")

    output = run_command(f"resume {PAUSED_NAME} --trials 3 --home {{home}}", release_home)

    for trial, expected_trial in zip(output["trials"], expected["trials"].values(), strict=True):
        assert (trial["state"], trial["params"]) == (expected_trial["state"], expected_trial["params"])
        assert trial["objective"] == pytest.approx(expected_trial["objective"], abs=2e-3)  # rounding differs by CPU
    assert output["best"]["trial"] == expected["best"]["trial"]
    header, trials = read_journal(release_home / "studies" / PAUSED_NAME)
    assert (header.state, [trial.setup.steps_done for trial in trials]) == ("finished", [0, 36, 0])


def test_resume_without_count_plans_only_started_trials(release_home, capsys):
    output = run_command(f"resume {PAUSED_NAME} --dry-run --home {{home}}", release_home)

    assert (output["plan"]["trials"], output["plan"]["placement"]["parallel"]) == (2, 1)
    assert "does not record --trials" in capsys.readouterr().err


def test_original_command_finds_paused_study(release_home):
    assert run_command(f"{get_pinned_command('paused')} --dry-run", release_home)["study"] == PAUSED_NAME


def test_original_command_prints_resume_command_after_default_changes(release_home, monkeypatch, capsys):
    monkeypatch.setattr(DIN, "small_data_defaults", DIN.small_data_defaults | {"weight_decay": 0.5})

    assert run_command(f"{get_pinned_command('paused')} --dry-run", release_home)["study"] != PAUSED_NAME
    assert f"unirank resume {PAUSED_NAME} --home {release_home} --trials 3" in capsys.readouterr().err


def test_original_command_prints_resume_command_when_log_is_read_differently(release_home, capsys):
    assert run_command(f"{STUDIES['paused']['command']} --dry-run", release_home)["study"] != PAUSED_NAME
    assert f"unirank resume {PAUSED_NAME} --home {release_home} --trials 3" in capsys.readouterr().err


def test_moved_custom_model_keeps_released_study(release_home, monkeypatch):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("a finished study must not train again"))
    study, model = STUDIES["custom"], f"{INPUT_DIRECTORY / 'my_model.py'}:MyModel"

    assert [run_command(get_pinned_command("custom"), release_home)["objective"]] == study["objectives"]
    assert [unirank.resume(study["name"], model=model, home=release_home).objective] == study["objectives"]


def test_resume_of_finished_sweep_trains_nothing(release_home, monkeypatch):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("a finished study must not train again"))

    result = unirank.resume(STUDIES["benchmark"]["name"], home=release_home)

    assert (result.complete, [run.objective for run in result.runs]) == (True, STUDIES["benchmark"]["objectives"])


def test_new_sweep_reuses_released_runs(release_home, monkeypatch):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("all runs are in the released study"))
    command = get_pinned_command("benchmark").replace("--name benchmarked --models lr,din", "--models din")

    objectives = [run["objective"] for run in run_command(command, release_home)["runs"]]

    assert len(objectives) == 4
    assert set(objectives) < set(STUDIES["benchmark"]["objectives"])
