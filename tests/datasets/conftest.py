import pytest

import unirank
from tests.datasets.custom_logs import BASE_CONFIG
from unirank.data.blocks import Dataset


@pytest.fixture
def prepare(tmp_path):
    """A function that prepares `events` with `BASE_CONFIG` and overrides of its keys. None removes a key."""

    def prepare_custom_log(events, **overrides):
        config = {
            name: value for name, value in (BASE_CONFIG | {"events": events} | overrides).items() if value is not None
        }
        return Dataset.open(unirank.prepare(config, home=tmp_path).path)

    return prepare_custom_log
