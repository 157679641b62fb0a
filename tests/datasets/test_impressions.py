"""Custom logs whose rows each hold a list of shown items."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.datasets.custom_logs import generate_events
from unirank.datasets import sql
from unirank.datasets.readers.reader import read_sequentially
from unirank.datasets.sources.custom.config import parse_log_config
from unirank.datasets.sources.custom.log import build_log_spec
from unirank.errors import UniRankError
from unirank.scoring.inputs import InputFormat
from unirank.storage import Location

LIST_FORMATS = {
    "parquet": list,
    "json": json.dumps,
    "python": str,
    "numpy": lambda entries: str(np.array(entries)),
    "spaces": lambda entries: " ".join(map(str, entries)),
    "pipes": lambda entries: "|".join(map(str, entries)),
    "commas": lambda entries: ", ".join(map(str, entries)),
}


def generate_impressions(seed=0, format_id="N{}".format):
    """Return random rows with the lists `shown`, `flags`, `prices`, `positives` and `labelled`."""
    rng, rows = np.random.default_rng(seed), generate_events(60, seed=seed)[["user", "time", "device"]]
    shown = [[format_id(int(item)) for item in 2 + rng.choice(9000, rng.integers(1, 6), False)] for _ in rows.index]
    flags = [rng.integers(2, size=len(items)).tolist() for items in shown]
    pairs = [list(zip(*lists, strict=True)) for lists in zip(shown, flags, strict=True)]
    return rows.assign(
        shown=shown,
        flags=flags,
        prices=[rng.integers(1, 99, len(items)).tolist() for items in shown],
        positives=[[item for item, flag in row if flag] for row in pairs],
        labelled=[[f"{item}-{flag}" for item, flag in row] for row in pairs],
    )


def format_lists(rows, list_format):
    """Return `rows` with each list in `list_format`."""
    return rows.map(lambda cell: LIST_FORMATS[list_format](cell) if isinstance(cell, list) else cell)


@pytest.fixture
def build_spec(tmp_path):
    """Return a function that saves `rows` with its lists in `list_format`, and builds the log's spec."""

    def build_spec(rows, list_format="parquet", **keys):
        path = tmp_path / ("log.parquet" if list_format == "parquet" else "log.csv")
        rows = format_lists(rows, list_format)
        (rows.to_parquet if list_format == "parquet" else rows.to_csv)(path, index=False)
        config = parse_log_config({"events": path.name, "user": "user", "item": "shown", "time": "time"} | keys)
        return build_log_spec(config, Location.from_path(tmp_path), "log", tmp_path)

    return build_spec


def get_layout_keys(layout):
    """Return the log config keys for labels in the column `layout`."""
    keys = {"item": layout} if layout == "labelled" else {"labels": {"click": layout}}
    return keys | {"expand_impressions": True}


@pytest.mark.parametrize("layout", ["flags", "positives", "labelled"])
@pytest.mark.parametrize("list_format", LIST_FORMATS)
def test_each_layout_gives_one_row_per_shown_item(build_spec, list_format, layout):
    for seed, format_id in enumerate([int, "N{}".format, "sku-{}".format]):
        rows = generate_impressions(seed, format_id)
        log = build_spec(
            rows, list_format, item_fields=["prices"], context_fields=["device"], **get_layout_keys(layout)
        )
        table, expected = pa.concat_tables(read_sequentially(log.events)), rows.explode(["shown", "flags", "prices"])
        assert table["user_key"].to_pylist() == expected.user.astype(str).tolist()
        assert table["item_key"].to_pylist() == expected.shown.astype(str).tolist()
        assert table[log.labels[0].sql].to_pylist() == expected["flags"].astype(bool).tolist()
        assert table[log.items.event_features[0].sql].to_pylist() == expected.prices.astype(str).tolist()


def test_a_row_without_items_is_counted_as_dropped(prepare):
    rows = generate_impressions()
    rows.at[3, "shown"], rows.at[3, "flags"] = [], []
    manifest = prepare(rows, item="shown", labels={"click": "flags"}).manifest
    assert manifest.facts["raw_rows"] == rows.shown.map(len).sum() + 1


@pytest.mark.parametrize("list_format", list(LIST_FORMATS)[1:])
@pytest.mark.parametrize("format_id", [int, "N{}".format, lambda item: "abcdefghij"[item % 10] * 3])
def test_lists_as_text_need_the_setting(build_spec, list_format, format_id):
    rows = generate_impressions(format_id=format_id)
    with pytest.raises(UniRankError, match=r"(?s)'shown' holds lists.*`expand_impressions: true`"):
        build_spec(rows, list_format)
    assert build_spec(rows, list_format, expand_impressions=False).events.impressions is None


@pytest.mark.parametrize(
    "template", ["Movie {} (1995)", "Item {}", "Smith, John {}", "iPhone {0} Pro {0}GB", "1,{:03}", "shop|sku{}"]
)
def test_names_with_separators_stay_ids(build_spec, template):
    rows = generate_events(items=200)
    assert build_spec(rows.assign(shown=rows["item"].map(template.format)), "spaces").events.impressions is None


def test_quoted_entries_may_contain_the_separator(build_spec):
    rows = generate_events(4).assign(shown=[["Heat, The", "Up [3D]"]] * 4)
    table = pa.concat_tables(read_sequentially(build_spec(rows, "json", expand_impressions=True).events))
    assert table["item_key"].to_pylist() == ["Heat, The", "Up [3D]"] * 4


def test_labels_with_two_readings_need_the_setting(build_spec):
    rows = generate_events(4).assign(shown=[[0, 1]] * 4, clicked=[[1, 0]] * 4)
    with pytest.raises(UniRankError, match=r"(?s)'clicked' can be read as both.*labels: flags"):
        build_spec(rows, labels=["clicked"])
    for layout, expected in (("flags", [True, False]), ("items", [True, True])):
        log = build_spec(rows, labels=["clicked"], expand_impressions={"labels": layout})
        assert pa.concat_tables(read_sequentially(log.events))[log.labels[0].sql].to_pylist() == expected * 4
    with pytest.raises(UniRankError, match="labels: row"):
        build_spec(rows.assign(shown=[[5, 6]] * 4, clicked=[0, 1] * 2), labels=["clicked"])


@pytest.mark.parametrize(
    ("layout", "last_list", "message"),
    [("flags", [1] * 9, "one value per"), ("positives", ["N0"], "not among"), ("labelled", ["N7"], "must end in")],
)
def test_a_mismatched_list_after_the_first_rows_is_rejected(build_spec, layout, last_list, message):
    rows = pd.concat([generate_impressions()] * 20, ignore_index=True)
    rows.at[len(rows) - 1, layout] = last_list
    with pytest.raises(UniRankError, match=message):
        list(read_sequentially(build_spec(rows, **get_layout_keys(layout)).events))


@pytest.mark.parametrize("layout", ["flags", "positives", "labelled"])
@pytest.mark.parametrize("list_format", ["parquet", "spaces"])
def test_scoring_accepts_lists_and_single_items(build_spec, list_format, layout):
    rows, keys = generate_impressions(), get_layout_keys(layout)
    log = build_spec(rows, list_format, **keys)
    input_format, item_name = InputFormat(log), keys.get("item", "shown")
    expected = rows.explode(["shown", "flags"])

    def parse_input(frame):
        raw_rows = input_format.expand_rows(pa.Table.from_pandas(frame, preserve_index=False), "in", is_history=False)
        with sql.connect() as connection:
            events = input_format.parse_rows(connection, raw_rows, log.events.parse_options, "in", is_history=False)
        assert events["item"].to_pylist() == expected.shown.tolist()
        return events

    for frame in (format_lists(rows, list_format), expected):
        events = parse_input(frame[["user", "time"]].assign(**{item_name: frame.shown}))
        assert not any(events["is_sample"].to_pylist())
    single_items = expected[["user", "time"]].assign(
        **{item_name: expected.shown, "click" if layout == "labelled" else layout: expected["flags"]}
    )
    for frame in (format_lists(rows, list_format), single_items):
        assert parse_input(frame)["labels"].to_pylist() == expected["flags"].tolist()
