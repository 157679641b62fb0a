"""Verifying and rebuilding cached datasets."""

import random
import shutil
from contextvars import ContextVar

import pytest

import unirank
from tests.datasets.formats import generate_rows, write_custom_log
from tests.datasets.logs import read_samples
from tests.datasets.test_triplets import LAYOUTS, generate_layout_events, write_triplet_directory
from unirank.data.blocks import Dataset
from unirank.data.checksums import CorruptDatasetError
from unirank.display import ProgressCallback
from unirank.errors import UniRankError
from unirank.storage import Location, StorageError
from unirank.workspace import dataset_cache
from unirank.workspace.dataset_request import DatasetRequest
from unirank.workspace.layout import Workspace


class MessageRecorder(ProgressCallback):
    def __init__(self):
        self.messages = []

    def on_message(self, message):
        self.messages.append(message)


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    write_custom_log(directory / "raw", generate_rows(300))
    unirank.prepare(directory / "raw" / "log.yaml", home=directory / "home")
    return directory


@pytest.fixture
def blocks(original_directory, tmp_path):
    """The directory of a cached dataset, in a copy of its home and raw files."""
    shutil.copytree(original_directory, tmp_path, dirs_exist_ok=True)
    [manifest_path] = tmp_path.glob("home/datasets/*/manifest.json")
    return manifest_path.parent


def flip_bit(path, bit=100):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


def prepare_log(directory):
    recorder = MessageRecorder()
    unirank.prepare(directory / "raw" / "log.yaml", home=directory / "home", observer=recorder)
    return " ".join(recorder.messages)


def open_for_training(directory):
    request = DatasetRequest.from_options(directory / "raw" / "log.yaml", None, None, 1)
    return request.open_dataset(Workspace.from_options(directory / "home"), ProgressCallback())


def test_verify_detects_random_bit_flips_in_every_file(blocks):
    rng = random.Random(0)
    for path in sorted(path for path in blocks.rglob("*") if path.is_file()):
        for bit in rng.sample(range(8 * path.stat().st_size), 4):
            flip_bit(path, bit)
            try:
                Dataset.open(blocks).verify()
            except UniRankError:
                pass
            else:
                assert path.suffix == ".adler32"  # the flip changed only its whitespace
            flip_bit(path, bit)
    Dataset.open(blocks).verify()


@pytest.mark.parametrize(
    ("name", "corrupt_file"),
    [
        ("events-00002.parquet", flip_bit),
        ("codebook/items.parquet", flip_bit),
        ("manifest.json", lambda path: path.write_text(path.read_text().replace('version": 1', 'version": 3'))),
        ("manifest.json", lambda path: path.unlink()),
        ("codebook", shutil.rmtree),
    ],
)
def test_prepare_rebuilds_corrupt_cache_with_message(blocks, tmp_path, name, corrupt_file):
    expected = read_samples(Dataset.open(blocks))
    corrupt_file(blocks / name)
    assert "Rebuilding" in prepare_log(tmp_path)
    assert read_samples(Dataset.open(blocks)) == expected
    assert "Rebuilding" not in prepare_log(tmp_path)


def test_other_commands_rebuild_small_cache(blocks, tmp_path):
    flip_bit(blocks / "users-00000.parquet")
    open_for_training(tmp_path).verify()


def test_only_prepare_verifies_large_cache(blocks, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_cache, "_max_verified_bytes", ContextVar("max_verified_bytes", default=100))
    flip_bit(blocks / "users-00000.parquet")
    dataset = open_for_training(tmp_path)
    with pytest.raises(CorruptDatasetError, match="unirank prepare"):
        next(dataset.read([0]))
    prepare_log(tmp_path)
    next(dataset.read([0]))


def test_prepare_reports_and_keeps_corrupt_directory_of_blocks(blocks, tmp_path):
    copy = shutil.copytree(blocks, tmp_path / "copy")
    flip_bit(copy / "events-00001.parquet")
    expected = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
    with pytest.raises(CorruptDatasetError, match="events-00001"):
        unirank.prepare(copy, home=tmp_path / "home")
    assert {path: path.stat().st_mtime_ns for path in copy.rglob("*")} == expected


def test_storage_failure_does_not_rebuild_cache(blocks, tmp_path, monkeypatch):
    open_file = Location.open

    def fail_on_block(file):
        if file.name == "events-00001.parquet":
            raise OSError("Connection reset")
        return open_file(file)

    monkeypatch.setattr(Location, "open", fail_on_block)
    with pytest.raises(StorageError, match="Connection reset"):
        prepare_log(tmp_path)
    Dataset.open(blocks)


def test_prepare_rebuilds_corrupt_imported_blocks(tmp_path):
    layout = LAYOUTS["merrec"]
    source = write_triplet_directory(tmp_path / "source", layout, generate_layout_events(layout))
    path = unirank.prepare(source, home=tmp_path / "home").path.local_path / "events-00000.parquet"
    expected = path.read_bytes()
    flip_bit(path, 8 * len(expected) - 100)
    unirank.prepare(source, home=tmp_path / "home")
    assert path.read_bytes() == expected
