"""Whole-file checksums of blocks and manifests."""

import random
import shutil

import pytest

from tests.support import SCHEMA
from unirank.data.blocks import Dataset
from unirank.data.checksums import CorruptDatasetError
from unirank.data.synthetic import write_random_dataset
from unirank.errors import UniRankError


@pytest.fixture
def dataset(tmp_path):
    return write_random_dataset(tmp_path, SCHEMA, blocks=2, users=3, user_events=20)


def read_dataset(directory):
    dataset = Dataset.open(directory)
    return dataset.manifest, list(dataset.read(range(len(dataset.manifest.blocks))))


def test_random_bit_flips_give_error_or_identical_data(dataset, tmp_path):
    expected, rng = read_dataset(tmp_path), random.Random(0)
    for path in sorted(path for path in tmp_path.rglob("*") if path.is_file()):
        original = path.read_bytes()
        for _ in range(60):
            content = bytearray(original)
            for bit in rng.sample(range(8 * len(content)), rng.choice([1, 1, 2, 5])):
                content[bit // 8] ^= 1 << bit % 8
            path.write_bytes(content)
            try:
                actual = read_dataset(tmp_path)
            except UniRankError:
                continue
            assert path.suffix == ".adler32"
            assert actual == expected
        path.write_bytes(original)


def test_read_rejects_file_of_another_block(dataset, tmp_path):
    shutil.copy(tmp_path / "events-00001.parquet", tmp_path / "events-00000.parquet")
    with pytest.raises(CorruptDatasetError, match=r"(?s)events-00000\.parquet.*unirank prepare"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("name", ["users-00001.parquet", "checksums/block-00001.adler32", "checksums/manifest.adler32"])
def test_open_reports_missing_file(dataset, tmp_path, name):
    (tmp_path / name).unlink()
    with pytest.raises(CorruptDatasetError, match=name):
        Dataset.open(tmp_path)


def test_dataset_without_checksum_files_opens_and_uses_page_checksums(dataset, tmp_path):
    expected = read_dataset(tmp_path)
    shutil.rmtree(tmp_path / "checksums")
    assert read_dataset(tmp_path) == expected
    dataset.verify()
    path = tmp_path / "events-00001.parquet"
    path.write_bytes(path.read_bytes()[:60] + bytes(20) + path.read_bytes()[80:])
    dataset.verify(max_bytes=100)
    for read_files in (dataset.verify, lambda: read_dataset(tmp_path)):
        with pytest.raises(CorruptDatasetError, match="events-00001"):
            read_files()
