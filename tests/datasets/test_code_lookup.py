"""Per-block subsets of the codebook's large tables."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.datasets.formats import FORMATS, build_rules, generate_rows
from unirank.datasets.pipeline import build, code_lookup
from unirank.datasets.pipeline.runner import run_in_threads


@pytest.mark.parametrize(
    ("name", "protocol", "config"),
    [("custom", "strict", {"labels": {}, "negatives": 2}), ("merrec", "paper", {})],
    ids=["negatives from other blocks", "frozen item fields"],
)
def test_build_blocks_gives_identical_bytes_with_and_without_subsets(tmp_path, monkeypatch, name, protocol, config):
    write_files, build_log_spec = FORMATS[name]
    log, stages = build_log_spec(write_files(tmp_path / "raw", generate_rows(150, items=40), **config)), []

    def run_and_record(stage, tasks):
        stages.append(stage)
        return run_in_threads(stage, tasks)

    def build_block_files(directory):
        build.build_blocks(log, build_rules(name, protocol), directory, "test", run_and_record)
        return {file.name: file.read_bytes() for file in directory.glob("*.parquet")}

    monkeypatch.setattr(build, "MIN_BLOCKS", 3)
    expected_files = build_block_files(tmp_path / "scanned")
    assert (len(expected_files), "Looking up codes" in stages) == (6, False)
    for constant, value in {"MAX_SCAN_BLOCKS": 0, "MAX_SCAN_ROW_RATIO": 0, "BATCH_ROWS": 7}.items():
        monkeypatch.setattr(code_lookup, constant, value)
    assert build_block_files(tmp_path / "searched") == expected_files
    assert "Looking up codes" in stages


@given(st.lists(st.integers(0, 9), min_size=1), st.sets(st.integers(0, 9)))
def test_select_by_hash_keeps_all_colliding_keys(row_hashes, requested_hashes):
    batch = pa.record_batch({"key": range(len(row_hashes)), "hash": pa.array(sorted(row_hashes), pa.uint64())})
    matches = code_lookup._select_by_hash(batch, np.array(sorted(requested_hashes), np.uint64))
    assert sorted(matches["key"].to_pylist()) == [
        key for key, value in enumerate(sorted(row_hashes)) if value in requested_hashes
    ]
