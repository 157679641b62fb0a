"""Delayed tasks count only where their window is complete, and `known_after` hides a label from histories."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import unirank
from tests.datasets.custom_logs import BASE_CONFIG, read_event_column
from tests.datasets.formats import FORMATS, generate_rows, prepare_format
from tests.datasets.logs import DAY as DAY_MILLISECONDS
from tests.datasets.logs import OUTCOME_TAB, Row
from tests.scoring.test_scorer import build_scorer, score_rows, score_test_split
from unirank.data.batches import Buffer
from unirank.data.blocks import Dataset
from unirank.data.schema import SPLITS
from unirank.datasets.fingerprints import compute_fingerprint, hash_files, hash_with_versions
from unirank.datasets.pipeline.codebook import CODEBOOK_DIRECTORY, Codebook
from unirank.datasets.spec import PreparationRules
from unirank.errors import UniRankError
from unirank.serialization import to_stored
from unirank.training.hardware import CPU

pytestmark = pytest.mark.usefixtures("one_block")

START, HOUR, DAY = 1_714_521_600, 3600, 86_400  # START is 2024-05-01 in UTC; all are seconds
VIEWS_ONLY = {"samples": {"column": "kind", "equals": "view"}, "calendar": False}


def generate_purchase_log(day_count, window, row_count=6000, seed=0, resolution=1):
    """Return one view per user, with its true label `buys`, and the purchases of the first `day_count` days."""
    rng = np.random.default_rng(seed)
    views = pd.DataFrame(
        {
            "user": np.arange(row_count) + 10**6,  # equal lengths, so text order is numeric order
            "item": rng.integers(20, size=row_count),
            "time": START + rng.integers(day_count * DAY, size=row_count) // resolution * resolution,
            "kind": "view",
            "clicked": rng.integers(2, size=row_count),
            "buys": rng.random(row_count) < 0.3,
        }
    )
    purchases = views[views.buys].assign(kind="buy")
    purchases["time"] += rng.integers(window, size=len(purchases)) // resolution * resolution
    return pd.concat([views, purchases[purchases.time < START + day_count * DAY]], ignore_index=True)


def build_purchase_config(window, **labels):
    return {"labels": {"buy": {"column": "kind", "equals": "buy", "within": f"{window}s"}, **labels}} | VIEWS_ONLY


def read_task_bits(dataset, column, task):
    return read_event_column(dataset, column) >> dataset.manifest.schema.task_names.index(task) & 1 == 1


def find_expected_counted(dataset, events, horizon):
    """Return whether each sample's `horizon` is complete, with the hour of the first validation sample as cutoff."""
    time, split = read_event_column(dataset, "time") // 10**6, read_event_column(dataset, "split")
    valid_start = time[split == 1].min() // HOUR * HOUR
    return time + horizon <= np.where(split == 0, valid_start, events.time.max())


@settings(max_examples=12, deadline=None)
@given(
    day_count=st.integers(1, 14),
    window_hours=st.integers(1, 96),
    resolution=st.sampled_from([1, HOUR]),
    seed=st.integers(0, 99),
)
def test_default_splits_have_true_labels_on_complete_windows_or_log_is_refused(
    tmp_path_factory, day_count, window_hours, resolution, seed
):
    window = window_hours * HOUR
    events = generate_purchase_log(day_count, window, seed=seed, resolution=resolution)
    config = BASE_CONFIG | {"events": events} | build_purchase_config(window)
    try:
        dataset = Dataset.open(unirank.prepare(config, home=tmp_path_factory.mktemp("home")).path)
    except UniRankError as error:
        assert "too short for the window of 'buy'" in str(error)
        assert day_count * DAY < 2 * window + 4 * HOUR
        return
    is_counted = read_task_bits(dataset, "counted", "buy")
    np.testing.assert_array_equal(is_counted, find_expected_counted(dataset, events, window))
    true_labels = events.buys[events.kind == "view"].to_numpy()
    np.testing.assert_array_equal(read_task_bits(dataset, "labels", "buy")[is_counted], true_labels[is_counted])
    assert set(read_event_column(dataset, "split")[is_counted]) == {0, 1, 2}


def test_task_given_delayed_label_follows_its_window_and_other_tasks_do_not(prepare):
    events = generate_purchase_log(20, 3 * DAY)
    labels = {
        "click": "clicked",
        "review": {"column": "clicked", "given": "buy"},
        "share": {"column": "clicked", "given": "review"},
    }
    dataset = prepare(events, **build_purchase_config(3 * DAY, **labels))
    views = events[events.kind == "view"]
    is_complete = find_expected_counted(dataset, events, 3 * DAY)
    assert read_task_bits(dataset, "counted", "click").all()
    np.testing.assert_array_equal(read_task_bits(dataset, "counted", "review"), is_complete & views.buys)
    np.testing.assert_array_equal(read_task_bits(dataset, "counted", "share"), is_complete & (views.clicked == 1))
    # A review in a history would reveal the purchase before it occurs.
    assert (read_event_column(dataset, "outcome:review") // 10**6 >= views.time + 3 * DAY).all()


@pytest.mark.parametrize(
    ("split_dates", "split"),
    [
        (["2024-05-03", "2024-05-10"], "train"),
        (["2024-05-18", "2024-05-19"], "valid"),
        (["2024-05-10", "2024-05-18"], "test"),
    ],
)
def test_split_dates_that_leave_no_complete_window_are_refused(prepare, split_dates, split):
    with pytest.raises(
        UniRankError, match=f"{split} split has a complete window for 'buy': none is 3d .*\n.*split_dates"
    ):
        prepare(generate_purchase_log(20, 3 * DAY), split_dates=split_dates, **build_purchase_config(3 * DAY))


def test_outcome_rows_extend_last_valid_time_but_mistyped_year_does_not(prepare):
    events = generate_purchase_log(20, 3 * DAY)
    counted_fractions = []
    for delay in (0, 3 * DAY, 3650 * DAY):
        late_row = events[-1:].assign(user=1, time=events.time.max() + delay)
        manifest = prepare(pd.concat([events, late_row]), **build_purchase_config(3 * DAY)).manifest
        counted_fractions.append(manifest.count_task_rows("test")["buy"] / manifest.samples("test"))
    assert counted_fractions[0] == counted_fractions[2] < counted_fractions[1] == 1


def test_split_bounds_are_independent_of_user_fraction(tmp_path):
    config = BASE_CONFIG | {"events": generate_purchase_log(20, 3 * DAY)} | build_purchase_config(3 * DAY)
    paths = [unirank.prepare(config, home=tmp_path, user_fraction=fraction).path for fraction in (1, 0.1)]
    full, partial = (Codebook.read(Dataset.open(path).directory.local_path / CODEBOOK_DIRECTORY) for path in paths)
    assert full.bounds == partial.bounds


def test_sampled_negatives_count_where_their_positive_does(prepare):
    events = generate_purchase_log(20, 3 * DAY, 1500).assign(clicked=1)
    dataset = prepare(events, negatives=2, **build_purchase_config(3 * DAY, click="clicked"))
    assert not read_task_bits(dataset, "labels", "click").all()
    time, split = read_event_column(dataset, "time") // 10**6, read_event_column(dataset, "split")
    cutoffs = np.where(split == 0, time[split == 1].min() // DAY * DAY, events.time.max())
    np.testing.assert_array_equal(read_task_bits(dataset, "counted", "buy"), time + 3 * DAY <= cutoffs)


@pytest.mark.parametrize(
    ("name", "day_count", "protocol", "expected_day_counts"),
    [
        ("taobao", 8, "strict", [5, 1, 2]),
        ("taobao", 8, "paper", [6, 1, 1]),
        ("merrec", 31, "strict", [24, 3, 4]),
        ("merrec", 31, "paper", [25, 3, 3]),
    ],
)
def test_default_split_of_benchmark_has_expected_days(tmp_path, name, day_count, protocol, expected_day_counts):
    offset = 8 * HOUR * 1000 * (name == "merrec")  # MerRec's days are in UTC
    rows = [row._replace(time=row.time + offset) for row in generate_rows(3000, items=500, days=day_count)]
    if name == "taobao":  # a behaviour with an impossible time
        rows.append(Row(1, 2, 90 * DAY_MILLISECONDS, 0, OUTCOME_TAB))
    manifest = prepare_format(name, tmp_path, rows, protocol, check_windows=True, split_dates=None).manifest
    assert [len(pd.date_range(*manifest.facts["dates"][split])) for split in SPLITS] == expected_day_counts


def test_unlimited_window_is_refused_under_strict(tmp_path):
    with pytest.raises(UniRankError, match="too short for the window of 'Like', an unlimited time"):
        prepare_format("merrec", tmp_path, generate_rows(200), split_dates=None, label_window=math.inf)


@pytest.mark.parametrize("protocol", ["strict", "paper"])
@pytest.mark.parametrize("name", ["kuairand", "merrec"])
def test_window_rule_changes_only_fingerprints_of_strict_delayed_labels(tmp_path, name, protocol):
    write_files, build_log_spec = FORMATS[name]
    log, rules = build_log_spec(write_files(tmp_path / "raw", generate_rows(10))), PreparationRules(protocol)
    digests = {role: hash_files(table.files, tmp_path) for role, table in log.tables.items()}
    released_fingerprint = hash_with_versions(digests, to_stored(log.strip_files()), to_stored(rules))
    is_changed = compute_fingerprint(log, rules, tmp_path) != released_fingerprint
    assert is_changed == ((name, protocol) == ("merrec", "strict"))


def generate_joined_log(visit_count=3000):
    """Return visits of four views, a minute apart. Each visit's random outcome is joined onto all of its views."""
    rng = np.random.default_rng(0)
    visits = pd.DataFrame(
        {
            "user": rng.integers(200, size=visit_count),
            "item": rng.integers(500, size=visit_count),
            "time": START + rng.integers(20 * DAY, size=visit_count),
            "bought": rng.integers(2, size=visit_count),
        }
    )
    return pd.concat([visits.assign(time=visits.time + 60 * index) for index in range(4)], ignore_index=True)


def build_joined_config(known_after):
    return {"labels": {"bought": {"column": "bought", "known_after": known_after}}, "calendar": False}


def gather_all_samples(dataset, history_length):
    block = next(dataset.read([0]))
    return Buffer([block], dataset.manifest.schema, CPU).gather_batch(torch.arange(len(block.events)), history_length)


@pytest.mark.parametrize(("known_after", "expected_auc"), [("0s", 0.875), ("1h", 0.5)])
def test_history_has_no_signal_of_joined_label_with_known_after(prepare, known_after, expected_auc):
    dataset = prepare(generate_joined_log(), **build_joined_config(known_after))
    batch = gather_all_samples(dataset, 4)
    actions = batch.events[batch.history, -1]  # code 2 is a purchase
    is_positive = batch.labels[:, 0] == 1
    scores = (actions[:, -1] == 2).float()
    auc = 0.5 + float(scores[is_positive].mean() - scores[~is_positive].mean()) / 2  # exact for a binary score
    assert auc == pytest.approx(expected_auc, abs=0.02)
    assert (actions == 2).any()
    assert dataset.manifest.schema.tasks[0].partial == (known_after != "0s")


@pytest.mark.parametrize("protocol", ["strict", "paper"])
def test_known_after_hides_label_for_its_duration_and_keeps_own_label(tmp_path, protocol):
    rng = np.random.default_rng(0)
    events = pd.DataFrame(
        {"user": 1, "item": 1, "time": START + HOUR * np.arange(480), "bought": rng.integers(2, size=480)}
    )
    config = BASE_CONFIG | {"events": events} | build_joined_config("3h")
    dataset = Dataset.open(unirank.prepare(config, home=tmp_path, protocol=protocol).path)
    batch = gather_all_samples(dataset, 5)
    assert batch.labels[:, 0].tolist() == events.bought.tolist()
    expected_actions = [[*(1 + events.bought[row - 5 : row - 3]), 1, 1, 1] for row in range(5, 480)]
    assert batch.events[batch.history, -1][5:].tolist() == expected_actions
    expected_counted = find_expected_counted(dataset, events, 3 * HOUR) | (protocol == "paper")
    np.testing.assert_array_equal(batch.weights[:, 0] > 0, expected_counted)


def test_scoring_hides_label_with_known_after_as_blocks_do(prepare):
    events = generate_joined_log(300).assign(user=lambda rows: rows.user % 5)
    dataset = prepare(events, **build_joined_config("1h"))
    scorer = build_scorer(dataset)
    test_times = read_event_column(dataset, "time")[read_event_column(dataset, "split") == 2] // 10**6
    test_events, expected = events[events.time >= test_times.min()], np.sort(score_test_split(scorer, dataset), axis=0)
    for inputs, history in ((test_events, None), (test_events.drop(columns="bought"), events)):
        np.testing.assert_allclose(np.sort(score_rows(scorer, inputs, history), axis=0), expected, atol=1e-6)
    # The input's labels replace the stored ones of the same events.
    corrected_events = events.assign(bought=0)
    np.testing.assert_allclose(
        score_rows(scorer, corrected_events), score_rows(scorer, corrected_events, corrected_events), atol=1e-6
    )
