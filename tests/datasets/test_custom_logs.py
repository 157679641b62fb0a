"""Custom logs: the keys of a log config, and the errors for invalid ones."""

import collections
import datetime
import json
import uuid

import numpy as np
import pandas as pd
import pytest
import yaml

import unirank
from tests.datasets.custom_logs import BASE_CONFIG, generate_events, read_event_column
from tests.datasets.formats import generate_rows, write_custom_log
from tests.datasets.logs import get_field_code, read_samples
from unirank.data.blocks import NEW_ITEM, NEW_USER
from unirank.data.schema import SPLITS
from unirank.datasets.pipeline import build
from unirank.errors import UniRankError

pytestmark = pytest.mark.usefixtures("one_block")


def test_ids_beyond_64_bits_stay_distinct_and_all_users_are_kept(prepare):
    events = generate_events().assign(user=[2**70 + index // 2 for index in range(400)])
    assert prepare(events).manifest.blocks[0].users == 200


def test_column_names_and_values_are_not_interpreted_as_sql(prepare):
    name = "x\"; DROP TABLE 'a' -- /../é"
    events = generate_events().rename(columns={"device": name, "user": "select"}).assign(action="it's", hour=1)
    labels = {"click": "clicked", "odd": {"column": "note", "equals": "') OR true --"}}
    dataset = prepare(
        events.assign(note=["') OR TRUE --", "b"] * 200),
        user="select",
        labels=labels,
        context_fields=[name, "action", "hour"],
    )
    assert [field.name for field in dataset.manifest.schema.context][:3] == [name, "context_action", "hour"]
    assert sum(dataset.manifest.count_positives(split)["odd"] for split in SPLITS) == 200


def test_oov_buckets_are_trained_without_rare_ids(prepare):
    dataset = prepare(generate_events(2000))
    samples = read_samples(dataset)
    for field in ("user_id", "item_id"):
        oov_counts = collections.Counter(
            sample.split for sample in samples if get_field_code(dataset, sample, field) == 1
        )
        assert oov_counts == {"train": pytest.approx(1600 / 50, abs=16)}


def test_novelty_flags_mark_new_users_and_items(prepare):
    events = generate_events(users=150, items=150)
    dataset = prepare(events, split_dates=[datetime.date(2022, 4, 10), "2022-04-15 12:00"])
    training_events = events[events.time < "2022-04-10"]
    assert [dataset.manifest.samples(split) for split in ("train", "test")] == [
        len(training_events),
        (events.time >= "2022-04-15 12:00").sum(),
    ]
    ordered = events.assign(key=events.user.astype(str)).sort_values(["key", "time"])
    expected = NEW_USER * ~ordered.user.isin(training_events.user) + NEW_ITEM * ~ordered.item.isin(training_events.item)
    assert read_event_column(dataset, "novelty").tolist() == expected.tolist()


def test_numeric_fields_use_training_quantiles_and_ids_stay_categorical(prepare):
    events = generate_events(4000).assign(shop_id=np.arange(4000) % 100, rank=np.arange(4000) % 3)
    events.loc[::50, "price"] = None
    dataset = prepare(events, context_fields=["price", "shop_id", "rank"], calendar=False)
    assert [field.size for field in dataset.manifest.schema.context] == [3 + 32, 2 + 100, 3 + 3]
    prices = events.assign(key=events.user.astype(str)).sort_values(["key", "time"]).price.to_numpy()
    codes, is_training = read_event_column(dataset, "field:price"), read_event_column(dataset, "split") == 0
    assert (codes[np.isnan(prices)] == 2).all()
    assert (np.diff(codes[np.argsort(prices)][: np.isfinite(prices).sum()]) >= 0).all()
    assert np.bincount(codes[is_training])[3:] == pytest.approx(is_training.sum() * 0.98 / 32, abs=4)


def test_side_table_lists_and_vocabulary_limits_are_encoded(prepare):
    items = pd.DataFrame({"id": [0, 1, 2, 2], "tags": [["a", "b", "c"], [], ["old"], ["b"]], "device": list("xyzz")})
    events = generate_events(items=4).assign(user=0)
    dataset = prepare(events, item_table={"files": items, "key": "id"}, context_fields="device", min_user_events=1)
    tags = {
        item: get_field_code(dataset, sample, "tags")[:4]
        for item, sample in zip(events.item, read_samples(dataset), strict=True)
    }
    assert tags == {0: [2, 3, 4, 0], 1: [0] * 4, 2: [3, 0, 0, 0], 3: [0] * 4}
    assert [field.name for field in dataset.manifest.schema.item] == ["item_id", "tags", "device"]
    skewed = generate_events().assign(item=[0, 0, 0, 1, 1, 2, 0, 1] * 50)
    assert prepare(skewed, max_vocabulary=2).manifest.schema.item[0].size == 2 + 2
    assert prepare(skewed, min_count=140).manifest.schema.item[0].size == 2 + 1


def test_partial_labels_weights_and_production_scores_are_stored(prepare):
    events = generate_events().assign(user=0, rating=np.arange(400) % 5 + 1, share=np.arange(400) / 8, pctr=0.25)
    events["bought"] = np.where(events.clicked == 1, np.arange(400) % 2, np.nan)
    labels = {
        "click": "clicked",
        "buy": {"column": "bought", "given": "click", "weight": 3},
        "liked": {"column": "rating", "at_least": 4, "given": {"column": "device", "equals": "web"}},
    }
    dataset = prepare(events, labels=labels, weight="share", production_score="pctr")
    assert (
        read_event_column(dataset, "labels").tolist()
        == (events.clicked + 2 * (events.bought == 1) + 4 * (events.rating >= 4)).tolist()
    )
    assert (
        read_event_column(dataset, "counted").tolist()
        == (1 + 2 * events.clicked + 4 * (events.device == "Web")).tolist()
    )
    assert read_event_column(dataset, "weight").tolist() == events.share.tolist()
    assert set(read_event_column(dataset, "production:click")) == {0.25}
    assert dataset.manifest.facts["columns"]["production score of click"] == "pctr"
    assert [(task.weight, task.partial) for task in dataset.manifest.schema.tasks] == [(1, False), (3, True), (1, True)]


def test_log_without_time_uses_row_order(prepare):
    dataset = prepare(generate_events().assign(user=0), time=None)
    assert [dataset.manifest.samples(split) for split in SPLITS] == [320, 40, 40]
    assert [len(sample.history) for sample in read_samples(dataset)][:3] == [0, 1, 2]
    assert "row order" in dataset.manifest.facts["notes"][0]
    grouped = generate_events(users=100).sort_values("user")
    assert "split: per_user" in prepare(grouped, time=None).manifest.facts["notes"][1]


def test_single_day_log_is_split_by_hours(prepare):
    events = generate_events().assign(time=pd.Timestamp("2022-04-01") + pd.to_timedelta(np.arange(400) * 3, "min"))
    assert [prepare(events).manifest.samples(split) for split in SPLITS] == [320, 40, 40]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"item_fields": ["Clicked"]}, "'Clicked' contains the label 'click'"),
        ({"production_score": "price", "user_fields": "price"}, "'price' contains the production model's scores"),
        ({"context_fields": ["devise"]}, "has no column 'devise'"),
        ({"context_field": ["device"]}, "Did you mean 'context_fields'"),
        ({"item": None}, "lacks `item`"),
        ({"labels": {"click": "price"}}, "'price' must contain 0 or 1"),
        ({"labels": {"a/b": "clicked"}}, "Invalid label name 'a/b'"),
        ({"labels": dict.fromkeys(map(str, range(17)), "clicked")}, "up to 16 labels"),
        ({"context_fields": [f"f{index}" for index in range(501)]}, "up to 500 fields"),
        ({"labels": {"buy": {"column": "clicked", "within": "soon"}}}, "takes a duration"),
        ({"labels": {"buy": {"column": "clicked", "within": "1d"}}, "time": None}, "needs a `time` column"),
        ({"samples": {"column": "device", "equals": "tv"}}, "not matched by `samples`"),
        ({"split_dates": ["2022-04-15", "2022-04-10"]}, "before test"),
        ({"split_dates": ["2020-04-10", "2020-04-15"]}, "No sample lies in the training period"),
        ({"split_dates": ["01/04/2022", "02/04/2022"]}, "written as 2024-05-31"),
        ({"negatives": 2}, "some samples have none"),
        ({"labels": None, "production_score": "price"}, "sampled negatives"),
        ({"labels": {"click": {"column": "clicked", "given": "click"}}}, "`given` itself"),
        ({"context_fields": "vector"}, "lists of ids"),
        ({"context_fields": "stars"}, "The table: column 'stars' must contain unambiguous values"),
        ({"user": "rounded"}, "full-precision"),
        ({"time_zone": "Mars"}, "invalid `time_zone`"),
        ({"weight": "debt"}, "weight is empty or negative"),
        ({"item_table": pd.DataFrame({"item": ["x"], "size": [1]})}, "no row for 13 of the log's 13 items"),
    ],
)
def test_prepare_reports_invalid_config(prepare, overrides, message):
    with pytest.raises(UniRankError, match=message) as error:
        prepare(
            generate_events(40).assign(debt=-1, vector=[[0.5]] * 40, stars="4,5", rounded=np.float32(2**25)),
            **overrides,
        )
    assert len(str(error.value).splitlines()) <= 2


def test_prepare_accepts_active_user_but_rejects_user_above_block_limit(prepare, monkeypatch):
    events = generate_events(250_000, users=1)
    assert prepare(events).manifest.facts["most_user_events"] == 250_000
    monkeypatch.setattr(build, "MAX_BLOCK_ROWS", 1000)
    with pytest.raises(UniRankError, match="not logged in"):
        prepare(events[:2000])


def test_yaml_scalars_are_loaded_as_strings(tmp_path):
    generate_events().assign(country=["NO", "010", "false", "8"] * 100).to_csv(tmp_path / "log.csv", index=False)
    text = yaml.safe_dump(BASE_CONFIG | {"events": "log.csv"}).replace(
        "click: clicked", "north: {column: country, equals: [NO, 010]}"
    )
    (tmp_path / "My Log.yaml").write_text(text + "split_dates: [2022-04-10, 2022-04-15]\nmin_count: 3\ncalendar: no\n")
    manifest = unirank.prepare(tmp_path / "My Log.yaml", home=tmp_path).manifest
    assert (manifest.name, manifest.schema.context) == ("My-Log", ())
    assert sum(manifest.count_positives(split)["north"] for split in SPLITS) == 200


def test_prepare_command_summarizes_inferred_schema(tmp_path, capsys):
    from unirank.cli.app import app

    directory = write_custom_log(tmp_path / "raw", rows := generate_rows(300))
    with (directory / "events.csv").open("a") as file:
        file.write(",v1,2022-05-01,view,0,0,,,,\n")
    arguments = ["prepare", "--dataset", str(directory / "log.yaml"), "--home", str(tmp_path), "--json"]
    app(arguments, standalone_mode=False)
    stdout, stderr = capsys.readouterr()
    outcome_count = sum(row.tab == 2 for row in rows)
    assert json.loads(stdout)["dropped"] == {"no user": 1, "not ranked: outcomes only": outcome_count}
    assert sum(json.loads(stdout)["samples"].values()) == 300 - outcome_count
    for fragment in (
        "user = who",
        "1 rows: no user",
        f"Outcomes {outcome_count} rows",
        "device (2 values)",
        "price (numbers, 7 buckets)",
        "tags (lists of 8",
        "median",
        "Tables",
        "buy, delayed",
    ):
        assert fragment in " ".join(stderr.split())


def test_outcome_with_same_timestamp_counts_in_any_row_order(prepare):
    views = generate_events(200, users=200, items=200).assign(time=lambda rows: rows.time.dt.date, kind="view")
    overrides = {
        "labels": {"buy": {"column": "kind", "equals": "buy", "within": "1h"}},
        "samples": {"column": "kind", "equals": "view"},
    }
    events = pd.concat([views, views[::5].assign(kind="buy")])
    for ordered in (events, events[::-1]):
        assert np.count_nonzero(read_event_column(prepare(ordered, **overrides), "labels")) == 40
    assert "also ranked" in prepare(events, **overrides | {"samples": None}).manifest.facts["notes"][0]


def test_short_first_day_does_not_become_training_split(prepare):
    events = generate_events(480).assign(
        time=pd.Timestamp("2022-04-01 23:54") + pd.to_timedelta(np.arange(480) * 6, "min")
    )
    assert [prepare(events).manifest.samples(split) for split in SPLITS] == [381, 50, 49]


def test_prepare_handles_uuid_interval_list_and_zero_time_columns(prepare):
    events = generate_events().assign(
        amountPaid=lambda rows: rows.price, band=lambda rows: pd.cut(rows.price, 3), genres="a|b"
    )
    events["user"] = [uuid.UUID(int=index) for index in events.user]
    events["time"] = (events.time - pd.Timestamp(0)) // pd.Timedelta("1s") * (events.index > 0)
    manifest = prepare(events, context_fields=["amountPaid", "band", "genres"], calendar=False).manifest
    assert [(field.size, field.slots) for field in manifest.schema.context] == [(35, 1), (5, 1), (4, 8)]
    assert (manifest.blocks[0].users, manifest.facts["dropped"]) == (20, {"no time": 1})
