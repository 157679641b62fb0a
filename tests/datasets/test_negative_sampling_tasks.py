"""The distributed negative sampler, against a row-by-row implementation and by its properties."""

import collections
import hashlib
import itertools
import pickle
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import fs

from unirank.datasets.pipeline import scratch
from unirank.datasets.pipeline.assembly import BuildContext
from unirank.datasets.pipeline.negatives import write_negatives
from unirank.datasets.pipeline.staging import HASH_BUCKET_COUNT, assign_blocks
from unirank.storage import Location

Row = collections.namedtuple("Row", "user time row_id item tags")
SCHEMA = pa.schema(
    {"user": pa.string(), "time": pa.int64(), "row_id": pa.int64(), "item": pa.string(), "tags": pa.list_(pa.int64())}
)


def generate_rows(row_count, user_count, item_count, time_count, seed=0):
    """Return random rows in time order. The item feature `tags` starts with the row's id."""
    rng = np.random.default_rng(seed)
    return [
        Row(f"u{rng.integers(user_count)}", int(time), row_id, f"i{rng.integers(item_count)}", [row_id, 7])
        for row_id, time in enumerate(np.sort(rng.integers(-5, time_count - 5, row_count)))
    ]


def hash_user(user):
    return int.from_bytes(hashlib.md5(user.encode()).digest()[:4], "little")


def run_serialized_tasks(stage, tasks):
    """Run pickled copies of `tasks` in reverse order, and the first one twice, as a cluster may."""
    results = [pickle.loads(pickle.dumps(task))(1) for task in reversed(tasks)][::-1]
    tasks[0](1)
    return results


def draw_negatives(rows, directory, negative_count, block_count):
    """Return the negatives of `rows` from `write_negatives`, as lists of (item, tags) by row id."""
    items = SimpleNamespace(event_features=[SimpleNamespace(column="tags")])
    log = SimpleNamespace(negatives=negative_count, items=items, has_users=True)
    context = BuildContext(log, None, None, block_count, Location.from_path(directory))
    blocks = [[] for _ in range(block_count)]
    for row in sorted(rows):
        blocks[assign_blocks(np.array(hash_user(row.user)), block_count)].append(row._asdict())
    for block, file in zip(blocks, context.get_files("samples"), strict=True):
        scratch.write_table(file, pa.Table.from_pylist(block, SCHEMA))
    write_negatives(context, run_serialized_tasks)
    assert len(context.scratch_directory.list_children()) == 2 * block_count  # only samples and negatives remain
    negatives = {row.row_id: [] for row in rows}
    for block, file in zip(blocks, context.get_files("negatives"), strict=True):
        table = scratch.read_table(file)
        assert table["row_index"].to_pylist() == sorted(table["row_index"].to_pylist())
        for negative in table.to_pylist():
            negatives[block[negative["row_index"]]["row_id"]].append((negative["item"], negative["tags"]))
    return negatives


def compute_splitmix64(counter):
    value = (counter + 1) * 0x9E3779B97F4A7C15 % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def draw_expected_negatives(rows, negative_count):
    pool = sorted(rows, key=lambda row: (row.time, hash_user(row.user) % HASH_BUCKET_COUNT, row.user, row.row_id))
    positives = {(row.user, row.time, row.item) for row in rows}
    negatives = {}
    for pool_index, row in enumerate(pool):
        earlier_rows = [other for other in pool if other.time < row.time]
        attempts = range(2 * negative_count + 2 if earlier_rows else 0)
        draws = (earlier_rows[compute_splitmix64(pool_index << 16 | index) % len(earlier_rows)] for index in attempts)
        accepted = ((draw.item, draw.tags) for draw in draws if (row.user, row.time, draw.item) not in positives)
        negatives[row.row_id] = list(itertools.islice(accepted, negative_count))
    return negatives


@pytest.mark.parametrize(
    ("row_count", "user_count", "item_count", "time_count", "negative_count"),
    [
        pytest.param(400, 60, 30, 10**9, 4, id="distinct times"),
        pytest.param(400, 25, 12, 3, 1, id="ties that span partitions"),
        pytest.param(200, 1, 5, 60, 2, id="one user"),
        pytest.param(60, 20, 5, 1, 1, id="one time"),
        pytest.param(60, 20, 1, 50, 1, id="one item"),
        pytest.param(1, 1, 1, 1, 1, id="one row"),
        pytest.param(50, 10, 20, 40, 100, id="maximum negative count"),
    ],
)
def test_negatives_match_row_by_row_implementation_for_any_block_count(
    tmp_path, row_count, user_count, item_count, time_count, negative_count
):
    rows = generate_rows(row_count, user_count, item_count, time_count)
    expected = draw_expected_negatives(rows, negative_count)
    for block_count in (1, 11):
        assert draw_negatives(rows, tmp_path / str(block_count), negative_count, block_count) == expected


def test_later_rows_do_not_change_earlier_negatives(tmp_path):
    rows = generate_rows(600, 80, 30, 40)
    all_negatives = draw_negatives(rows, tmp_path / "all", 2, 9)
    prefix_negatives = draw_negatives([row for row in rows if row.time < 12], tmp_path / "prefix", 2, 4)
    assert prefix_negatives.items() <= all_negatives.items()


def test_negatives_are_uniform_over_earlier_rows(tmp_path):
    rows = [Row(f"u{index % 97}", min(index, 50), index, f"i{index}", [index]) for index in range(5050)]
    negatives = draw_negatives(rows, tmp_path, 4, 12)
    counts = np.bincount([tags[0] for index in range(50, 5050) for _, tags in negatives[index]])
    assert (len(counts), counts.sum()) == (50, 20_000)
    assert 20 < ((counts - 400) ** 2 / 400).sum() < 95  # chi-squared with 49 degrees of freedom


def test_tied_times_do_not_enlarge_a_task(tmp_path, monkeypatch):
    row_counts, write_table = collections.defaultdict(list), scratch.write_table

    def record_row_count(file, table, batch_rows=None):
        row_counts[file.name.rpartition("-")[0]].append(len(table))
        return write_table(file, table, batch_rows)

    monkeypatch.setattr(scratch, "write_table", record_row_count)
    draw_negatives(generate_rows(4000, 2000, 50, 2), tmp_path, 1, 16)
    assert max(row_counts["pool"]) <= 1.3 * 4000 / 8
    assert max(row_counts["responses"]) <= 2 * max(row_counts["requests"])


def test_negatives_are_equal_with_remote_scratch_files(tmp_path, monkeypatch):
    rows = generate_rows(300, 40, 20, 30)
    monkeypatch.setattr(scratch, "SLICE_BATCH_ROWS", 16)
    directory = Location.from_path(tmp_path)
    monkeypatch.setattr(Location, "resolve_filesystem", lambda location: (fs.LocalFileSystem(), location.text))
    monkeypatch.setattr(Location, "local_path", None)
    assert draw_negatives(rows, directory, 1, 6) == draw_expected_negatives(rows, 1)
