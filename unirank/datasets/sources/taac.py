"""TAAC-25, or TencentGR-10M (Tencent, 2025): up to 100 ad events for each of ten million users."""

from unirank.datasets.readers.discovery import list_raw_files
from unirank.datasets.readers.table_spec import Column, ParseOptions, RawTable, build_columns
from unirank.datasets.sources.download import HubDataset
from unirank.datasets.spec import CALENDAR_FEATURES, EncodingSpec, EntitySpec, Feature, Label, LogSpec, PublishedCounts
from unirank.errors import UniRankError
from unirank.storage import Location, PathOrUri

# Only these directories are read. The release also has a pickle file, which must never be loaded.
RELEASE = HubDataset("TAAC2025/TencentGR-10M", ("seq", "user_feat", "item_feat"))
USER_COLUMNS = ("103", "104", "105", "109")
USER_LIST_COLUMNS = ("106", "107", "108", "110")
ITEM_COLUMNS = ("100", "101", "102", "112", "114", "115", "116", "117", "118", "119", "120", "121", "122")

_EVENT_COLUMNS = (*build_columns("integer", "user_id", "item_id", "action_type"), Column("timestamp", "time"))
_USER_TABLE_COLUMNS = (
    *build_columns("integer", "user_id", *USER_COLUMNS),
    *build_columns("integers", *USER_LIST_COLUMNS),
)
_PUBLISHED_COUNTS = PublishedCounts(757_207_146, users=7_706_778, items=15_707_425, max_user_events=100)


def build_log_spec(raw_path: PathOrUri) -> LogSpec:
    """Return the `LogSpec` of the tables seq, user_feat and item_feat below `raw_path`.

    Each table is a directory of shards or a single file, such as seq/ or seq.parquet.

    Raises:
        UniRankError: A table is missing, or several directories have its name.
    """
    root, files = Location.from_path(raw_path), {}
    raw_files = list_raw_files(root)
    for table_name in RELEASE.directories:
        single_files = [file for file in raw_files if file.name.lower() == f"{table_name}.parquet"]
        files[table_name] = tuple(
            single_files[:1] or [file for file in raw_files if file.parent.name.lower() == table_name]
        )
        if not files[table_name]:
            raise UniRankError(
                f"{root} has neither {table_name}/ nor {table_name}.parquet.\nDownload it from {RELEASE.url}."
            )
        if len({file.parent for file in files[table_name]}) > 1:
            raise UniRankError(
                f"{root} contains several directories named {table_name}.\nChoose one release with --raw."
            )
    user_features = _build_features(USER_COLUMNS) + _build_features(USER_LIST_COLUMNS, slots=5)
    item_table = RawTable(files["item_feat"], build_columns("integer", "item_id", *ITEM_COLUMNS))
    return LogSpec(
        name="taac-25",
        events=RawTable(files["seq"], _EVENT_COLUMNS, ParseOptions(time_zone="Asia/Shanghai"), nested="seq"),
        users=EntitySpec("user_id", RawTable(files["user_feat"], _USER_TABLE_COLUMNS), user_features),
        items=EntitySpec("item_id", item_table, _build_features(ITEM_COLUMNS)),
        time="timestamp",
        labels=(Label("is_click", "action_type IN (1, 2)"), Label("is_conversion", "action_type = 2")),
        label_patterns=(0b00, 0b01, 0b11),
        context=CALENDAR_FEATURES,
        drop_conditions=(("no action type", "action_type IS NULL"),),
        split="last_label",
        ties_by_item=True,
        needs_positive=True,
        published=_PUBLISHED_COUNTS,
    )


def _build_features(names: tuple[str, ...], slots: int = 1) -> tuple[Feature, ...]:
    return tuple(Feature(name, f'"{name}"', EncodingSpec(null_code=0, verbatim=True), slots) for name in names)
