import numpy as np
import pytest

from tests.support import SCHEMA
from unirank.data.blocks import Dataset, get_column, read_block
from unirank.data.synthetic import build_random_block, write_random_dataset
from unirank.errors import UniRankError


def test_read_block_round_trips_with_narrow_dtypes(tmp_path):
    block = build_random_block(SCHEMA, np.array([5, 7]))
    block.write(tmp_path, 3)
    loaded = read_block(tmp_path, 3, SCHEMA)
    assert loaded.users.equals(block.users)
    assert loaded.events.equals(block.events)
    assert get_column(loaded.events, "field:genre").dtype == np.int8


@pytest.mark.parametrize("corrupt", [lambda data: data[:-9], lambda data: data[:60] + bytes(20) + data[80:]])
def test_read_block_reports_corrupt_path(tmp_path, corrupt):
    dataset = write_random_dataset(tmp_path, SCHEMA, blocks=1, users=3, user_events=50)
    path = tmp_path / "events-00000.parquet"
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(UniRankError, match=r"events-00000\.parquet is missing or corrupt"):
        next(dataset.read([0]))


def test_dataset_open_rejects_newer_format(tmp_path):
    write_random_dataset(tmp_path, SCHEMA, blocks=1, users=1, user_events=5)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(UniRankError, match="newer UniRank"):
        Dataset.open(tmp_path)
