"""Negative sampling for logs of positives."""

import collections

import pytest

import unirank
from tests.datasets.custom_logs import generate_purchases
from tests.datasets.logs import read_samples
from unirank.data.blocks import Dataset
from unirank.datasets.pipeline import build
from unirank.datasets.spec import STRICT_ENCODING

pytestmark = pytest.mark.usefixtures("one_block")


def test_sampled_negatives_copy_the_request_use_earlier_items_and_enter_no_history(prepare):
    events = generate_purchases()
    config = {"labels": None, "context_fields": "device", "item_fields": "kind", "min_user_events": 1}
    dataset = prepare(events, **config)
    dataset_without_negatives = prepare(
        events, **config | {"labels": {"y": {"column": "price", "above": 0}}, "negatives": 0}
    )
    assert dataset.manifest.schema.sampled_negatives
    assert "positives only" in dataset.manifest.facts["notes"][0]
    samples = read_samples(dataset)
    positives = {sample.time: sample for sample in samples if sample.labels == [1]}
    assert list(positives.values()) == read_samples(dataset_without_negatives)
    negatives = [sample for sample in samples if sample.labels == [0]]
    assert len(negatives) == dataset.manifest.facts["drawn_negatives"] == pytest.approx(4 * 3000, rel=0.01)
    first_times = {tuple(sample.target): time for time, sample in sorted(positives.items(), reverse=True)}
    for negative in negatives:
        positive = positives[negative.time]
        assert negative._replace(target=positive.target, labels=[1]) == positive
        assert negative.target != positive.target
        assert first_times[tuple(negative.target)] < negative.time
    # Code 7 is item 4.
    item_counts = collections.Counter(sample.target[0] for sample in negatives if positives[sample.time].target[0] == 7)
    assert item_counts[2] / item_counts[3] == pytest.approx(0.3 / 0.2, rel=0.2)


def test_sampled_negatives_are_deterministic_and_independent_of_later_rows(prepare):
    events, config = generate_purchases(600).assign(clicked=1), {"split_dates": ["2022-04-10", "2022-04-15"]}
    full_log_samples, truncated_log_samples = (
        [sample for sample in read_samples(prepare(log, **config)) if sample.split == "train"]
        for log in (events, events[:400])
    )
    assert full_log_samples == truncated_log_samples
    assert {tuple(sample.labels) for sample in full_log_samples} == {(0,), (1,)}


@pytest.mark.parametrize("missing_keys", [["user"], ["time"], ["user", "time"]], ids=" and ".join)
def test_negatives_are_earlier_items_in_a_log_without_users_or_times(prepare, missing_keys):
    events = generate_purchases(300).assign(item=range(300))
    dataset = prepare(events, labels=None, min_count=1, **dict.fromkeys(missing_keys))
    samples = [sample for sample in read_samples(dataset) if sample.split == "train"]
    item_times = {sample.target[0]: sample.time for sample in samples if sample.labels == [1]}
    known_item_samples = [sample for sample in samples if sample.target[0] != STRICT_ENCODING.oov_code]
    negatives = [sample for sample in known_item_samples if sample.labels == [0]]
    assert len(negatives) > 600
    # An item's code is absent from `item_times` if id dropout replaced it in its only positive.
    assert all(item_times.get(negative.target[0], -1) < negative.time for negative in negatives)


@pytest.mark.parametrize("user_column", ["user", None])
def test_negatives_of_tied_times_are_independent_of_the_block_count(tmp_path, monkeypatch, user_column):
    events = generate_purchases(300)
    config = {"events": events.assign(time=events.time.dt.floor("D")), "item": "item", "time": "time"}
    config |= {"user": user_column, "min_user_events": 1} if user_column else {}
    samples = []
    for block_count in (1, 6):
        monkeypatch.setattr(build, "MIN_BLOCKS", block_count)
        dataset = Dataset.open(unirank.prepare(config, home=tmp_path / str(block_count)).path)
        assert len(dataset.manifest.blocks) == block_count
        samples.append(sorted(read_samples(dataset)))
    assert samples[0] == samples[1]
