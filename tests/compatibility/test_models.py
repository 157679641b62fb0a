"""Each model keeps the weight keys and the settings that released files refer to."""

import pytest

import unirank
from tests.compatibility.support import get_weight_shapes, read_snapshot

WEIGHTS = read_snapshot("weights")
SETTINGS = read_snapshot("settings")


@pytest.mark.parametrize("model", WEIGHTS)
def test_weight_keys_and_shapes_match_release(model, release_datasets):
    schema, expected = release_datasets["shop"].manifest.schema, WEIGHTS[model]
    assert get_weight_shapes(model, expected["settings"], schema) == expected["shapes"]

    for assignment, changed_shapes in expected["variants"].items():
        name, value = assignment.split("=")
        shapes = {key: shape for key, shape in (expected["shapes"] | changed_shapes).items() if shape is not None}
        assert get_weight_shapes(model, expected["settings"] | {name: value}, schema) == shapes, assignment


@pytest.mark.parametrize("model", SETTINGS)
def test_released_settings_still_exist(model):
    assert set(SETTINGS[model]) <= {setting.name for setting in unirank.list_settings(model)}
