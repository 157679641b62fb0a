"""Study identity across upgrades and moved files, and `resume`. Journals are written directly, so Ray never starts."""

import dataclasses
import shlex
import shutil
from pathlib import Path

import pytest

import unirank
from tests.studies.ray_support import FAULTY_MODEL, RecordingCallback
from unirank.models.infnet import INFNet
from unirank.models.rankmixer import RankMixer
from unirank.storage import Location
from unirank.studies.records import Trial
from unirank.studies.store.journal import Journal, read_journal
from unirank.training import recipe as recipe_module


@pytest.fixture
def plan_tune(small_demo, tmp_path):
    def get_plan(model="rankmixer", dataset=small_demo.directory, **options):
        return unirank.tune(model, dataset, home=tmp_path, dry_run=True, device="cpu", **options).plan

    return get_plan


def record_study(home, plan, state="interrupted", **run_options):
    """Write the journal of `plan` with one trial at its default settings."""
    variant = plan.first_variant_plan.variant
    run_options = {"trials": 20, "seeds": 0} | run_options
    journal = Journal(home / "studies" / plan.name, plan.definition, plan.train_arguments, run_options)
    trial = Trial(0, "attempt", variant.key, "tuning", variant.model, 0, {}, variant.default_settings, "actor", 1, 0.0)
    journal.append(dataclasses.replace(trial, state=state, blocks=plan.dataset.directory))
    journal.record_state(state)


def plan_resume(home, name, **options):
    return unirank.resume(name, home=home, dry_run=True, **options).plan


def copy_model(directory, extra_source=""):
    source_file, _, class_name = FAULTY_MODEL.rpartition(":")
    directory.mkdir()
    (directory / "model.py").write_text(Path(source_file).read_text() + extra_source)
    return f"{directory / 'model.py'}:{class_name}"


def test_study_name_depends_on_declared_versions_of_its_own_model_only(plan_tune, monkeypatch):
    names = {model: plan_tune(model).name for model in ("rankmixer", "lr")}
    monkeypatch.setattr(RankMixer, "version", RankMixer.version + 1)
    assert plan_tune("rankmixer").name != names["rankmixer"]
    assert plan_tune("lr").name == names["lr"]
    monkeypatch.setattr("unirank.studies.plan.TRAINING_VERSION", 1000)
    assert plan_tune("lr").name != names["lr"]


def test_custom_model_is_identified_by_content_and_not_path(plan_tune, tmp_path):
    original, moved = copy_model(tmp_path / "original"), copy_model(tmp_path / "moved")
    edited = copy_model(tmp_path / "edited", "# An edit.\n")
    assert plan_tune(original).name == plan_tune(moved).name != plan_tune(edited).name


def test_resume_needs_recorded_source_of_custom_model(plan_tune, tmp_path):
    plan = plan_tune(copy_model(tmp_path / "original"))
    record_study(tmp_path, plan)
    shutil.rmtree(tmp_path / "original")
    with pytest.raises(unirank.UniRankError, match=r"Cannot read the model file .*\n.*--model FILE.py:FaultyModel"):
        plan_resume(tmp_path, plan.name)
    with pytest.raises(unirank.UniRankError, match="has changed"):
        plan_resume(tmp_path, plan.name, model=copy_model(tmp_path / "edited", "raise SystemExit\n"))
    moved = copy_model(tmp_path / "moved")
    assert plan_resume(tmp_path, plan.name, model=moved).first_variant_plan.variant.model == moved


def test_resume_keeps_recorded_options_unless_overridden(plan_tune, tmp_path):
    (tmp_path / "space.yaml").write_text("depth: {low: 1, high: 4}\nlearning_rate: {low: 0.001, high: 1}")
    plan = plan_tune(space=tmp_path / "space.yaml", seed=5, objective="is_like.logloss", settings={"width": 8})
    record_study(tmp_path, plan, trials=7, threads=1, parallel=1)
    (tmp_path / "space.yaml").unlink()

    resumed = plan_resume(tmp_path, plan.name)

    assert repr(resumed.definition) == repr(plan.definition)  # unlike ==, it tells a bound of 1 from 1.0
    assert resumed.train_arguments == plan.train_arguments
    assert (resumed.trials, resumed.placement.threads, resumed.placement.parallel) == (7, 1, 1)
    assert plan_resume(tmp_path, plan.name, trials=9).trials == 9


def test_changed_default_prints_resume_command_that_keeps_recorded_settings(plan_tune, tmp_path, monkeypatch):
    plan = plan_tune()
    record_study(tmp_path, plan)
    expected_settings = plan.first_variant_plan.variant.build_recipe({"tokens": 2}).get_settings()
    monkeypatch.setattr(RankMixer, "small_data_defaults", RankMixer.small_data_defaults | {"width": 32, "tokens": 8})
    callback = RecordingCallback()

    assert plan_tune(observer=callback).name != plan.name
    [message] = callback.messages
    assert "default settings" in message
    assert message.endswith(shlex.join(["unirank", "resume", plan.name, "--home", str(tmp_path)]))
    variant = plan_resume(tmp_path, plan.name).first_variant_plan.variant
    assert variant.build_recipe({"tokens": 2}).get_settings() == expected_settings
    assert variant.get_overrides({"tokens": 2}, expected_settings) == {"width": expected_settings["width"], "tokens": 2}


@pytest.mark.parametrize(
    ("state", "options"), [("finished", {}), ("interrupted", {"seed": 1}), ("interrupted", {"settings": {"depth": 1}})]
)
def test_no_resume_command_for_finished_or_unrelated_study(plan_tune, tmp_path, monkeypatch, state, options):
    record_study(tmp_path, plan_tune(), state)
    monkeypatch.setattr(RankMixer, "small_data_defaults", RankMixer.small_data_defaults | {"width": 32})
    plan_tune(observer=(callback := RecordingCallback()), **options)
    assert callback.messages == []


@pytest.mark.parametrize("new_default", [False, True])
def test_setting_missing_from_record_takes_legacy_value(plan_tune, tmp_path, monkeypatch, new_default):
    plan = plan_tune()
    record_study(tmp_path, plan)

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class UpgradedSettings(recipe_module.TrainingSettings):
        new_feature: bool = recipe_module.setting(new_default, "A setting of a later release", legacy=False)

    monkeypatch.setattr(recipe_module, "TrainingSettings", UpgradedSettings)

    resumed = plan_resume(tmp_path, plan.name)
    assert resumed.first_variant_plan.variant.build_recipe({}).training.new_feature is False
    [trial] = Journal(tmp_path / "studies" / plan.name, resumed.definition).trials.values()
    assert (trial.settings["new_feature"], trial.variant_key) == (False, resumed.first_variant_plan.variant.key)
    # The original command continues the study exactly if the new default keeps the old behaviour.
    assert (plan_tune().name == plan.name) == (not new_default)


def test_resume_keeps_recorded_default_of_setting_that_search_activates(plan_tune, tmp_path, monkeypatch):
    plan = plan_tune("infnet", settings={"depth": 1})
    record_study(tmp_path, plan)
    variant = plan.first_variant_plan.variant
    expected = variant.inactive_settings["field_hubs"]
    monkeypatch.setattr(INFNet, "small_data_defaults", INFNet.small_data_defaults | {"field_hubs": expected + 1})

    resumed_variant = plan_resume(tmp_path, plan.name).first_variant_plan.variant

    assert resumed_variant.build_recipe({}).architecture.field_hubs == expected
    assert resumed_variant.get_overrides({}, variant.default_settings) == {"depth": 1}


def test_journal_with_unknown_setting_does_not_block_other_studies(plan_tune, tmp_path):
    record_study(tmp_path, plan_tune(name="newer"))
    path = tmp_path / "studies" / "newer" / "journal.jsonl"
    path.write_text(path.read_text().replace('"defaults":{', '"defaults":{"future_setting":1,'))
    assert plan_tune().trials == 20


def test_resume_uses_options_from_newer_backup_in_recorded_storage(plan_tune, tmp_path):
    plan = plan_tune(storage=tmp_path / "storage")
    record_study(tmp_path, plan, trials=5)
    other_directory = shutil.copytree(tmp_path / "studies" / plan.name, tmp_path / "other-home" / plan.name)
    backup_directory = Location.from_path(tmp_path / "storage" / "studies" / plan.name)
    journal = Journal(
        other_directory, plan.definition, plan.train_arguments, {"trials": 9}, backup_directory=backup_directory
    )
    journal.append(dataclasses.replace(journal.trials[0], updated_at=1.0))
    journal.flush()
    assert plan_resume(tmp_path, plan.name).trials == 9


def test_resume_rejects_other_version(plan_tune, tmp_path, monkeypatch):
    record_study(tmp_path, plan := plan_tune())
    monkeypatch.setattr("unirank.studies.execution.resume.TRAINING_VERSION", 1000)
    with pytest.raises(unirank.UniRankError, match=r"training version \d+, but this release has 1000"):
        plan_resume(tmp_path, plan.name)
    monkeypatch.setattr(RankMixer, "version", 1000)
    with pytest.raises(unirank.UniRankError, match=r"rankmixer version \d+, but this release has 1000"):
        plan_resume(tmp_path, plan.name)


def test_resume_prepares_deleted_blocks_and_verifies_fingerprint(plan_tune, tmp_path, monkeypatch):
    record_study(tmp_path, plan := plan_tune(dataset="demo:5k"))
    shutil.rmtree(tmp_path / "datasets")
    assert plan_resume(tmp_path, plan.name).dataset.manifest.fingerprint == plan.definition.fingerprint
    shutil.rmtree(tmp_path / "datasets")
    monkeypatch.setattr("unirank.datasets.fingerprints.RULES_VERSION", 1000)
    with pytest.raises(unirank.UniRankError, match="demo:5k now gives other data"):
        plan_resume(tmp_path, plan.name)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("firts", {}, "Did you mean 'first'"),
        ("../studies/first", {}, "Unknown study"),
        ("first", {"seeds": 2}, "--seeds does not apply to 'first', which is a tune study"),
        ("first", {"storage": "missing-storage"}, "missing-storage does not exist"),
        ("first", {"trials": 0}, "--trials must be from 1"),
        ("first", {"model": "lr"}, "Unknown model of this study 'lr'"),
    ],
)
def test_resume_rejects_invalid_request(plan_tune, tmp_path, name, options, message):
    record_study(tmp_path, plan_tune(name="first"))
    with pytest.raises(unirank.UniRankError, match=message):
        plan_resume(tmp_path, name, **options)


def test_named_study_with_other_definition_is_left_unchanged(plan_tune, tmp_path):
    record_study(tmp_path, plan_tune(name="first"))
    journal = read_journal(tmp_path / "studies" / "first")
    with pytest.raises(unirank.UniRankError, match=r"differs in: --seed\.\n.*`unirank resume first`"):
        plan_tune(name="first", seed=3)
    assert read_journal(tmp_path / "studies" / "first") == journal
