"""Built-in datasets give the fingerprints and blocks that the release gave, and its custom logs still prepare."""

from pathlib import Path

import pytest

from tests.compatibility.support import (
    collect_key_paths,
    find_dataset_directory,
    hash_parquet_files,
    read_snapshot,
    run_command,
)

DATASETS = read_snapshot("datasets")


@pytest.mark.parametrize("name", ["demo", "demo-paper"])
def test_prepare_reproduces_released_dataset(name, tmp_path):
    expected = DATASETS[name]
    output = run_command(expected["command"], tmp_path)

    assert output["fingerprint"] == expected["fingerprint"]
    assert hash_parquet_files(Path(output["path"])) == expected["parquet_hashes"]
    assert set(expected["json_keys"]) <= collect_key_paths(output)


@pytest.mark.parametrize("name", ["shop", "positives"])
def test_custom_log_gets_new_fingerprint_and_released_blocks_stay_intact(name, release_home):
    """The release could misread a custom log, so its blocks must not pass for those of the current readers."""
    expected = DATASETS[name]
    released_directory = find_dataset_directory(release_home, expected["fingerprint"])

    output = run_command(expected["command"], release_home)
    released = run_command(f"prepare --dataset {released_directory} --home {{home}}", release_home)

    assert output["fingerprint"] != released["fingerprint"] == expected["fingerprint"]
    assert hash_parquet_files(released_directory) == expected["parquet_hashes"]
    assert set(expected["json_keys"]) <= collect_key_paths(output) & collect_key_paths(released)
    for key in ("raw_rows", "users", "items", "fields", "periods"):
        assert output[key] == released[key], key
