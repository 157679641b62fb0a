"""The checks that reject a side table that matches almost no key, or that holds totals of the log itself."""

import numpy as np
import pandas as pd
import pytest

import unirank
from tests.datasets.custom_logs import BASE_CONFIG, generate_events
from unirank.datasets.pipeline import key_totals
from unirank.datasets.pipeline.total_fit import Total, reproduces_maximum, reproduces_total
from unirank.datasets.readers import reader
from unirank.errors import UniRankError

pytestmark = pytest.mark.usefixtures("one_block")

LABELS = {"click": "clicked", "liked": {"column": "rating", "at_least": 4}}


def generate_month(seed, rows=12_000, items=400):
    """Return events whose items have the same heavy-tailed popularity, click rate and mean rating for every `seed`."""
    rng, item_rng = np.random.default_rng(seed), np.random.default_rng(99)
    popularity, click_rate, quality = 1 / np.arange(1, items + 1), item_rng.beta(2, 8, items), item_rng.random(items)
    item = rng.choice(items, rows, p=popularity / popularity.sum())
    return generate_events(rows, users=300, seed=seed).assign(
        item=item,
        clicked=(rng.random(rows) < click_rate[item]).astype(int),
        rating=1 + rng.binomial(4, 0.2 + 0.7 * quality[item]),
    )


def aggregate_events(events, entity):
    """Return totals of `events` by `entity`, as they are, scaled, rounded, log-scaled and with noise."""
    groups = events.groupby(entity)
    counts, clicks, rng = groups.size(), groups.clicked.sum(), np.random.default_rng(0)
    return pd.DataFrame(
        {
            "views": counts,
            "share": counts / len(events),
            "log_views": np.log(counts).round(2),
            "noisy_views": counts * rng.normal(1, 0.03, len(counts)),
            "clicks": clicks,
            "standardized_clicks": (clicks - clicks.mean()) / clicks.std(),
            "log_clicks": np.log1p(clicks),
            "noisy_clicks": clicks + rng.normal(0, 0.2, len(counts)),
            "ctr": groups.clicked.mean().round(2),
            "ctr_percent": groups.clicked.mean().map("{:.1%}".format),
            "smoothed_ctr": (clicks + 1) / (counts + 5),
            "likes": groups.rating.agg(lambda ratings: (ratings >= 4).sum()),
            "mean_rating": groups.rating.mean().round(1),
            "rating_sum": groups.rating.sum(),
        }
    )


@pytest.mark.parametrize("entity", ["user", "item"])
def test_prepare_rejects_every_total_by_name(prepare, entity):
    events = generate_month(0)
    table = aggregate_events(events, entity)
    with pytest.raises(UniRankError, match=f"'views' of `{entity}_table` reproduces each {entity}'s count") as error:
        prepare(events, labels=LABELS, **{f"{entity}_table": table.assign(age=table.index % 60)})
    assert [name for name in [*table, "age"] if f"'{name}'" not in str(error.value)] == ["age"]


def test_prepare_rejects_listed_total_unless_trusted(prepare):
    events = generate_month(0)
    table = aggregate_events(events, "item")
    with pytest.raises(UniRankError, match=r"(?s)'mean_rating' .* mean of 'rating'.*trusted: true"):
        prepare(events, labels=LABELS, item_table=table, item_fields=["mean_rating"])
    assert prepare(events, labels=LABELS, item_table=table, item_fields=[{"column": "ctr", "trusted": True}])


@pytest.mark.parametrize("items", [6, 40, 400, 8000])
def test_prepare_accepts_totals_of_previous_month(prepare, items):
    events, previous_events = (generate_month(seed, items=items) for seed in (0, 1))
    item_table = aggregate_events(previous_events, "item").drop(columns="ctr_percent")
    item_table = item_table.reindex(range(items), fill_value=0)
    item_table = item_table.assign(price=np.arange(items) / 4, popularity=1 / np.arange(1, items + 1))
    assert prepare(events, labels=LABELS, item_table=item_table, user_table=aggregate_events(previous_events, "user"))


def test_prepare_rejects_total_with_user_fraction_and_sampled_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(key_totals, "MAX_SAMPLED_KEYS", 100)
    monkeypatch.setattr(reader, "FILE_SPLIT_ROWS", 2000)
    events = generate_month(0)
    files = [events[index::3] for index in range(3)]
    config = BASE_CONFIG | {"events": files, "item_table": aggregate_events(events, "item")[["clicks"]]}
    with pytest.raises(UniRankError, match="'clicks' of `item_table` reproduces"):
        unirank.prepare(config, home=tmp_path, user_fraction=0.1)


def test_prepare_rejects_count_of_outcome_rows(prepare):
    events = generate_month(0).assign(event=lambda rows: np.where(rows.clicked, "buy", "view"))
    table = events.groupby("item").clicked.sum().rename("sales").to_frame()
    labels = {"buy": {"column": "event", "equals": "buy", "within": "1h"}}
    with pytest.raises(UniRankError, match="'sales' of `item_table` reproduces"):
        prepare(events, labels=labels, samples={"column": "event", "equals": "view"}, item_table=table)


def test_prepare_rejects_play_count_of_positives_only_log(prepare):
    events = generate_month(0)
    with pytest.raises(UniRankError, match="'views' of `item_table` reproduces"):
        prepare(events, labels=None, item_table=aggregate_events(events, "item")[["views"]])


def generate_rare_clicks():
    """Return events with random clicks, which about a third of the users and items never have."""
    events = generate_events(8000, users=400, items=400)
    return events.assign(clicked=(np.random.default_rng(1).random(len(events)) < 0.05).astype(int))


@pytest.mark.parametrize("entity", ["user", "item"])
def test_prepare_rejects_label_maximum(prepare, entity):
    events = generate_rare_clicks()
    groups = events.assign(dwell=events.clicked * events.price**3).groupby(entity)
    maxima = groups.clicked.max()
    table = pd.DataFrame({"ever": maxima, "status": maxima.map({0: "cold", 1: "warm"}), "dwell": groups.dwell.mean()})
    with pytest.raises(UniRankError, match=r"'ever' .* maximum of 'click'.*: 'status', 'dwell'\."):
        prepare(events, **{f"{entity}_table": table.assign(age=table.index % 60)})


def test_reproduces_maximum_is_false_for_independent_attributes():
    rng = np.random.default_rng(0)
    for _ in range(1000):
        key_count = rng.choice([30, 300, 3000])
        row_counts, in_stock = 1 + rng.poisson(rng.choice([1, 5, 50]), key_count), rng.integers(2, size=key_count)
        rates = in_stock * rng.uniform(0.01, 1)
        previous_counts, counts = rng.binomial(row_counts, rates, (2, key_count))
        for codes in (in_stock, previous_counts, previous_counts.clip(max=1)):
            assert not reproduces_maximum(codes, counts.astype(float), row_counts.astype(float))


@pytest.mark.parametrize(
    ("entity", "field_list"), [("user", "user_fields"), ("item", "item_fields"), ("item", "context_fields")]
)
def test_prepare_rejects_totals_in_events(prepare, monkeypatch, entity, field_list):
    monkeypatch.setattr(reader, "FILE_SPLIT_ROWS", 2000)
    events, names = generate_month(0), ["views", "clicks", "ctr"]
    events = events.join(aggregate_events(events, entity)[names], on=entity)
    with pytest.raises(UniRankError, match=rf"'views' of the events reproduces each {entity}'s .*: 'clicks', 'ctr'\."):
        prepare(events, **{field_list: [*names, "price", "device"]})


def test_prepare_rejects_label_maximum_in_events(prepare):
    events = generate_rare_clicks()
    events["ever"] = events.groupby("user").clicked.transform("max").astype(bool)
    with pytest.raises(UniRankError, match="'ever' of the events reproduces each user's maximum of 'click'"):
        prepare(events, user_fields=["ever"])


def test_prepare_accepts_earlier_totals_in_events(prepare):
    events = generate_month(0).join(aggregate_events(generate_month(1), "item")[["views", "ctr"]], on="item")
    events["earlier_clicks"] = events.groupby("item").clicked.cumsum() - events.clicked
    assert prepare(events, item_fields=["views", "ctr", "earlier_clicks", "price"])


def test_prepare_accepts_candidate_count_of_single_request(prepare):
    events = generate_events(6000, users=300)
    groups = events.groupby("user").time
    events = events.assign(
        candidates=groups.transform("size"), time=events.time.min() + events.user * pd.Timedelta("1h")
    )
    assert prepare(events, context_fields=["candidates"])


def test_reproduces_total_is_false_for_independent_counts():
    rng = np.random.default_rng(0)
    for _ in range(300):
        rates = rng.lognormal(rng.uniform(-2, 6), rng.uniform(0, 2.5), rng.choice([5, 8, 12, 30, 100, 1000]))
        counts = rng.poisson(rates).astype(float)
        rates, counts = rates[counts > 0], counts[counts > 0]
        for column in (rates, np.log(rates), np.log10(rates).round(), rng.poisson(rates).astype(float)):
            assert not reproduces_total(column, Total("count", counts, counts - 1))


def test_reproduces_total_allows_rounding_above_sampling_noise():
    rng = np.random.default_rng(0)
    row_counts, quality = np.full(500, 1000.0), rng.uniform(2, 5, 500)
    means, previous_means = rng.normal(quality, row_counts**-0.5, (2, 500))
    total = Total("mean", means, 1 / row_counts, row_counts)
    assert reproduces_total(means.round(1), total)
    assert not reproduces_total(previous_means.round(1), total)


@pytest.mark.parametrize("entity", ["user", "item"])
@pytest.mark.parametrize(
    ("prefix", "matched_count", "hint"),
    [("K", 0, "letter case"), ("K", 1, "letter case"), ("K", 12, "letter case"), ("x", 1, "same ids")],
)
def test_prepare_rejects_mismatched_side_table(prepare, entity, prefix, matched_count, hint):
    events = generate_events(800, users=40, items=40)
    events[entity] = "k" + events[entity].astype(str)
    keys = [f"{'k' if index < matched_count else prefix}{index}" for index in range(40)]
    message = (
        rf"(?s)`{entity}_table` has no row for {40 - matched_count} of the log's 40 .*'k\d+'.*'{prefix}\d+'.*{hint}"
    )
    with pytest.raises(UniRankError, match=message):
        prepare(events, **{f"{entity}_table": pd.DataFrame({entity: keys, "group": "a"})})


def test_prepare_records_match_rates(prepare):
    tables = {f"{entity}_table": pd.DataFrame({entity: range(10, 100), "group": "a"}) for entity in ("user", "item")}
    assert prepare(generate_events(), **tables).manifest.facts["side_tables"] == {
        "user_table": {"keys": 20, "matched_keys": 10, "match_rate": 0.5},
        "item_table": {"keys": 15, "matched_keys": 5, "match_rate": 1 / 3},
    }
