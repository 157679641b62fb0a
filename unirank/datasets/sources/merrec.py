"""MerRec (Li et al., 2024; CC BY-NC 4.0): a month of views, likes and purchases on the Mercari marketplace."""

import dataclasses
import math
import re

from unirank.datasets.readers.discovery import list_raw_files
from unirank.datasets.readers.table_spec import Column, RawTable, build_columns
from unirank.datasets.sources.download import HubDataset
from unirank.datasets.spec import (
    CALENDAR_FEATURES,
    EncodingSpec,
    EntitySpec,
    Feature,
    Label,
    LogSpec,
    PublishedCounts,
    build_bucket_sql,
)
from unirank.errors import UniRankError
from unirank.storage import Location, PathOrUri

MONTH = "20231001"
RELEASE = HubDataset("mercari-us/merrec", (MONTH,))
EVENT_TYPES = ("item_view", "item_like", "item_add_to_cart_tap", "offer_make", "buy_start", "buy_comp")
LABELS = ("Like", "Cart", "Offer", "Checkout", "Purchase")
ATTRIBUTES = ("c0_id", "c1_id", "c2_id", "brand_id", "item_condition_id", "size_id", "shipper_id")

_COLUMNS = (
    *build_columns("integer", "user_id", "item_id", *ATTRIBUTES),
    *build_columns("id", "session_id", "product_id", "color"),
    Column("stime", "time"),
    Column("event_id", "category"),
    Column("price", "number"),
)
_PAPER_ENCODING = EncodingSpec(null_code=0)
_PRICE_EDGES = (0, 5, 10, 20, 50, 100, 200, 500, 1000)
_ITEM_FEATURES = (
    Feature("product_id", "product_id", _PAPER_ENCODING),
    Feature("price_bucket", build_bucket_sql("price", _PRICE_EDGES), _PAPER_ENCODING),
    *(Feature(name, name, _PAPER_ENCODING) for name in (*ATTRIBUTES, "color")),
)
_LABEL_WINDOW_SECONDS = 86_400
_PUBLISHED_COUNTS = PublishedCounts(172_304_959, users=1_697_072, items=42_577_610, max_user_events=26_576)


def build_log_spec(raw_path: PathOrUri) -> LogSpec:
    """Return the `LogSpec` of one month: the Parquet shards in `raw_path`, or else October's shards below it.

    Raises:
        UniRankError: There are no such shards.
    """
    root = Location.from_path(raw_path)
    shards = [file for file in list_raw_files(root) if file.name.lower().endswith(".parquet")]
    shards = [file for file in shards if file.parent == root] or [file for file in shards if file.parent.name == MONTH]
    if not shards:
        raise UniRankError(
            f"{root} contains no Parquet shards, directly or in {MONTH}/.\nDownload them from {RELEASE.url}."
        )
    is_other_month = re.fullmatch(r"2023\d{4}", month := shards[0].parent.name) and month != MONTH
    type_conditions = [f"event_id IN ('{name}', '{index}')" for index, name in enumerate(EVENT_TYPES)]
    return LogSpec(
        name=f"merrec-{month}" if is_other_month else "merrec",
        events=RawTable(tuple(shards), _COLUMNS),
        users=EntitySpec("user_id"),
        items=EntitySpec("item_id", event_features=_ITEM_FEATURES),
        time="stime",
        labels=tuple(
            Label(name, condition, _LABEL_WINDOW_SECONDS, math.inf)
            for name, condition in zip(LABELS, type_conditions[1:], strict=True)
        ),
        context=(
            # A session id that reaches `min_count` reveals that the session has more events.
            Feature("session_id", "session_id", _PAPER_ENCODING, leaks=True),
            *(dataclasses.replace(feature, paper_encoding=_PAPER_ENCODING) for feature in CALENDAR_FEATURES),
        ),
        samples=type_conditions[0],
        drop_conditions=(("an unknown event type", f"NOT coalesce({' OR '.join(type_conditions)}, false)"),),
        first_per_item=True,
        freezes_items=True,
        published=None if is_other_month else _PUBLISHED_COUNTS,
    )
