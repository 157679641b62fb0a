"""Studies are identified by declared versions, so a change in training results must come with a new version."""

import json

import pytest

from tests.compatibility.reference_losses import (
    CASES,
    RECORD_COMMAND,
    REFERENCE_PATH,
    compute_losses,
    get_version_key,
)
from tests.compatibility.support import read_snapshot
from unirank.models.registry import load_model_class
from unirank.training.recipe import TrainingSettings

REFERENCES = json.loads(REFERENCE_PATH.read_text())
RELEASED_SETTINGS = read_snapshot("settings")


@pytest.mark.parametrize("name", CASES)
def test_losses_match_reference_of_declared_versions(name, release_datasets):
    case = CASES[name]
    version_key = get_version_key(case)
    expected_losses = REFERENCES.get(name, {}).get(version_key)
    assert expected_losses, f"'{name}' has no reference losses for {version_key}. Record them with `{RECORD_COMMAND}`."

    losses = compute_losses(case, release_datasets)

    assert losses == pytest.approx(expected_losses, rel=case.relative_tolerance), (
        f"The losses of '{name}' changed under the same versions ({version_key}). If that is intended, raise "
        f"{load_model_class(case.model).__name__}.version, or TRAINING_VERSION in unirank/training/version.py if the "
        f"change affects all models. Then record the new losses with `{RECORD_COMMAND}`."
    )


@pytest.mark.parametrize("model", RELEASED_SETTINGS)
def test_settings_added_after_release_declare_legacy_value(model):
    for settings_type in (load_model_class(model).settings_type, TrainingSettings):
        added_names = set(settings_type.get_names()) - set(RELEASED_SETTINGS[model])
        undeclared_names = sorted(added_names - set(settings_type.get_legacy_values()))
        assert not undeclared_names, (
            f"Released studies have no value for {undeclared_names} of {settings_type.__name__}. Declare the value "
            "that reproduces the released behaviour, as in setting(..., legacy=VALUE)."
        )
