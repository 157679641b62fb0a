import pytest

from tests.compatibility.support import open_release_datasets, unpack_home


@pytest.fixture
def release_home(tmp_path):
    """A private copy of the home that the release wrote. `release_v1/README.md` describes its studies."""
    return unpack_home(tmp_path)


@pytest.fixture(scope="session")
def release_datasets(tmp_path_factory):
    """The release's blocks of `log.yaml` and `positives.yaml`, by the names `shop` and `positives`. Read-only."""
    return open_release_datasets(tmp_path_factory.mktemp("release"))
