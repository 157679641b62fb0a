"""Custom logs: the field types that column names, type suffixes and first rows imply."""

import pytest

from tests.datasets.custom_logs import BASE_CONFIG, generate_events
from unirank.datasets.sources.custom.config import parse_log_config
from unirank.datasets.sources.custom.field_types import is_id_name
from unirank.datasets.sources.custom.log import build_log_spec
from unirank.errors import UniRankError
from unirank.storage import Location


@pytest.fixture
def build_spec(tmp_path):
    """Return a function that builds the spec of a log whose item table has the lines `item_lines`."""
    generate_events().to_csv(tmp_path / "events.csv", index=False)

    def build_spec(*item_lines, **keys):
        (tmp_path / "items.txt").write_text("\n".join(item_lines) + "\n")
        config = parse_log_config(BASE_CONFIG | {"events": "events.csv", "item_table": "items.txt"} | keys)
        return build_log_spec(config, Location.from_path(tmp_path), "log", tmp_path)

    return build_spec


def test_names_with_an_id_ending_are_categories_unless_they_are_english_words():
    id_names = "zipcode geohash cid jobid mediaid imdbId SKU_ID b_id apikey app_version osversion uuid shop_id:token"
    other_names = "paid PAID amountPaid totalpaid is_valid bid max_bid maxbid monkey android conversion grid idle price"
    assert [name for name in id_names.split() if not is_id_name(name)] == []
    assert [name for name in other_names.split() if is_id_name(name)] == []


@pytest.mark.parametrize(
    "fields", [None, ["shop", "grid_id", "tags"], ["shop:token", "grid_id:float", "tags:token_seq"]]
)
def test_type_suffixes_decide_the_type_and_are_not_part_of_the_name(build_spec, fields):
    header = "item:token\tshop:token\tgrid_id:float\ttags:token_seq\tembedding:float_seq"
    items = build_spec(header, "1\t100\t2.5\ta b\t1 2", item_fields=fields).items
    assert [(feature.name, feature.numeric, feature.slots) for feature in items.table_features] == [
        ("shop", False, 1),
        ("grid_id", True, 1),
        ("tags", False, 8),
    ]
    assert items.table.columns[-1].separator == " "


@pytest.mark.parametrize("vector", ["[0.1, 0.2]", "[ 1. -2.5e-3]", "0.1 0.2 0.3", "0.1|0.2", "(0.5, 1)"])
def test_vectors_as_text_are_rejected_if_listed_and_otherwise_skipped(build_spec, vector):
    lines = ("item,embedding,price,tags", f'1,"{vector}","1,234.5","[3, 4]"')
    log = build_spec(*lines)
    assert [(feature.name, feature.slots) for feature in log.items.table_features] == [("price", 1), ("tags", 8)]
    assert "'embedding'" in log.facts["notes"][0]
    with pytest.raises(UniRankError, match="'embedding' holds vectors"):
        build_spec(*lines, item_fields=["embedding"])
    assert build_spec(*lines, item_fields=[{"column": "embedding", "type": "category"}]).items.table_features


def test_a_side_table_has_its_own_columns_separator_and_encoding(build_spec):
    table = {"files": "items.txt", "columns": ["item", "title", "genres"], "separator": "::", "encoding": "latin1"}
    log = build_spec("1::Up (2009)::Comedy|Drama", "2::Heat, The::Crime", item_table=table)
    assert [(feature.name, feature.slots) for feature in log.items.table_features] == [("title", 1), ("genres", 8)]
    assert (log.events.parse_options.column_names, log.events.parse_options.encoding) == ((), "utf-8")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"user": None, "user_table": "items.txt"}, "`user_table` needs a `user`"),
        ({"user": None, "min_user_events": 3}, "`min_user_events` needs a `user`"),
        ({"user": None, "time": None, "split": "per_user"}, "`split: per_user` needs a `user`"),
        ({"user": None, "labels": {"click": {"column": "clicked", "within": "1h"}}}, "`within` needs a `user`"),
        ({"time": None, "labels": {"click": {"column": "clicked", "known_after": "1h"}}}, "needs a `time`"),
        ({"labels": {"click": {"column": "clicked", "known_after": "0s", "within": "1h"}}}, "both `within` and"),
        ({"time_format": "iso"}, "invalid `time_format`"),
        ({"separator": ""}, "invalid `separator`"),
    ],
)
def test_contradictory_keys_are_rejected(build_spec, keys, message):
    with pytest.raises(UniRankError, match=message):
        build_spec("item,brand", "1,a", **keys)


def test_yaml_nulls_in_null_values_are_strings(tmp_path):
    (tmp_path / "log.yaml").write_text("events: a.csv\nitem: item\nnull_values: [NULL, ~, NA, -1]\nseparator: \\t")
    config = parse_log_config(Location.from_path(tmp_path / "log.yaml"))
    assert (config.null_values, config.separator) == (["NULL", "~", "NA", "-1"], "\t")
