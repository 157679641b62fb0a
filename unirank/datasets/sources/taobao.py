"""Taobao, or Ali_Display_Ad_Click (Alibaba): eight days of ad impressions, with the users' shopping behaviour."""

import re

from unirank.datasets.readers.discovery import list_raw_files
from unirank.datasets.readers.table_spec import Column, ParseOptions, RawTable, build_columns
from unirank.datasets.spec import (
    CALENDAR_FEATURES,
    EncodingSpec,
    EntitySpec,
    Feature,
    Label,
    LogSpec,
    OutcomeTable,
    PublishedCounts,
    build_bucket_sql,
)
from unirank.errors import UniRankError
from unirank.storage import Location, PathOrUri

DOWNLOAD_INSTRUCTIONS = (
    "Log in at https://tianchi.aliyun.com/dataset/56, "
    "and download raw_sample, ad_feature, user_profile and behavior_log"
)
PROFILE_COLUMNS = (
    "cms_segid",
    "cms_group_id",
    "final_gender_code",
    "age_level",
    "pvalue_level",
    "shopping_level",
    "occupation",
    "new_user_class_level",
)
OUTCOMES = ("cart", "fav", "buy")

# Some column names differ between the files and the publisher's page.
_USER_COLUMN = Column("user_id", "integer", ("user", "user_id", "nick"))
_CATEGORY_COLUMN = Column("cate_id", "integer", ("cate_id", "cate"))
_AD_COLUMN, _BRAND_COLUMN = build_columns("integer", "adgroup_id", "brand")
_CUSTOMER_COLUMN = Column("customer_id", "integer", ("customer", "customer_id"))
_COLUMNS_BY_TABLE = {
    "raw_sample": (
        _USER_COLUMN,
        Column("time_stamp", "time"),
        _AD_COLUMN,
        Column("pid", "text"),
        Column("clk", "number", required=True),
    ),
    "ad_feature": (
        _AD_COLUMN,
        _CATEGORY_COLUMN,
        Column("campaign_id", "integer"),
        _CUSTOMER_COLUMN,
        _BRAND_COLUMN,
        Column("price", "number"),
    ),
    "user_profile": (_USER_COLUMN, *build_columns("integer", *PROFILE_COLUMNS)),
    # Some page views have out-of-range timestamps, so this table's are read as integer seconds.
    "behavior_log": (
        _USER_COLUMN,
        Column("time_stamp", "integer"),
        Column("btag", "category"),
        _CATEGORY_COLUMN,
        _BRAND_COLUMN,
    ),
}
_PAPER_ENCODING = EncodingSpec(null_code=1, absent_code=1, keeps_unused=True)
_PRICE_EDGES = (0, 10, 30, 50, 100, 200, 500, 1000, 5000)
_AD_FEATURES = (
    *(Feature(name, name, _PAPER_ENCODING) for name in ("cate_id", "campaign_id", "customer_id", "brand")),
    Feature("price_bucket", build_bucket_sql("price", _PRICE_EDGES), _PAPER_ENCODING),
)
_LABEL_WINDOW_SECONDS = 86_400
_PUBLISHED_COUNTS = PublishedCounts(23_601_301, users=470_570, items=831_643, max_user_events=3756, raw_rows=26_557_961)


def build_log_spec(raw_path: PathOrUri) -> LogSpec:
    """Return the `LogSpec` of the four tables below `raw_path`, each NAME.csv, NAME.csv.gz or NAME.csv.tar.gz.

    Raises:
        UniRankError: A table is missing.
    """
    root, tables = Location.from_path(raw_path), {}
    # The shortest name is the uncompressed file, which is fastest to read.
    raw_files = sorted(list_raw_files(root), key=lambda file: len(file.name))
    for table_name, columns in _COLUMNS_BY_TABLE.items():
        files = [file for file in raw_files if re.fullmatch(rf"{table_name}(\.csv)?(\.tar)?(\.gz)?", file.name.lower())]
        if not files:
            raise UniRankError(f"{root} lacks {table_name}.csv.\n{DOWNLOAD_INSTRUCTIONS}.")
        tables[table_name] = RawTable((files[0],), columns, ParseOptions(time_zone="Asia/Shanghai"))
    return LogSpec(
        name="taobao",
        events=tables["raw_sample"],
        users=EntitySpec(
            "user_id", tables["user_profile"], tuple(Feature(name, name, _PAPER_ENCODING) for name in PROFILE_COLUMNS)
        ),
        items=EntitySpec("adgroup_id", tables["ad_feature"], _AD_FEATURES),
        time="time_stamp",
        labels=(
            Label("is_click", "clk > 0"),
            *(Label(name, f"btag = '{name}'", _LABEL_WINDOW_SECONDS) for name in OUTCOMES),
        ),
        context=(Feature("pid", "pid", EncodingSpec(min_count=0, null_code=1)), *CALENDAR_FEATURES[1:]),
        outcomes=OutcomeTable(tables["behavior_log"], "try(time_stamp * 1000000)", "cate_id || '/' || brand"),
        published=_PUBLISHED_COUNTS,
    )
