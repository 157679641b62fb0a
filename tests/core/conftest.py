import pytest

from tests.support import SCHEMA
from unirank.data.synthetic import write_random_dataset


@pytest.fixture(scope="session")
def random_dataset(tmp_path_factory):
    """Ten blocks, so that a round has two buffers. With batch_size=32, rounds end at steps 2, 4, 7, 12 and 22."""
    return write_random_dataset(tmp_path_factory.mktemp("random-dataset"), SCHEMA, blocks=10, users=2, user_events=40)
