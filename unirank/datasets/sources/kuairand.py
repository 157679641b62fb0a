"""KuaiRand (Gao et al., CIKM 2022; CC BY-SA 4.0): short-video logs from Kuaishou, in three releases."""

import json
import re

from unirank.datasets.readers.discovery import list_raw_files
from unirank.datasets.readers.table_spec import Column, ColumnKind, ParseOptions, RawTable, build_columns
from unirank.datasets.sources.download import Archive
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

_BASE_URL = "https://zenodo.org/records/10439422/files"
RELEASES = {
    "pure": Archive(f"{_BASE_URL}/KuaiRand-Pure.tar.gz", "0820331067a3784d9691136f772b35a7", 194 * 10**6),
    "1k": Archive(f"{_BASE_URL}/KuaiRand-1K.tar.gz", "6b0b9c8222d67fcd4c676218edca3f1f", 4300 * 10**6),
    "27k": Archive(f"{_BASE_URL}/KuaiRand-27K.tar.gz", "3e3c799a24e2d23a4d2c757fbf9adf59", 46 * 10**9),
}
# The video statistics file is excluded because it leaks: it averages the whole month, including the test days.
FILE_NAME_PATTERN = re.compile(
    r"(?P<kind>log|user_features|video_features_basic)(_(random|standard)_\d+_\d+_to_\d+_\d+)?"
    r"_(?P<release>pure|1k|27k)(_part\d+)?\.csv",
    re.IGNORECASE,
)
SIMULATION_FILE = "simulation.json"
UTC_OFFSET_HOURS = 8
LABELS = ("is_click", "is_like", "is_follow", "is_comment", "is_forward", "long_view")

USER_COLUMNS: dict[str, ColumnKind] = {
    "user_active_degree": "text",
    "is_lowactive_period": "number",
    "is_live_streamer": "number",
    "is_video_author": "number",
    "follow_user_num_range": "text",
    "fans_user_num_range": "text",
    "friend_user_num_range": "text",
    "register_days_range": "text",
    **{f"onehot_feat{index}": "number" for index in range(18)},
}
_LOG_COLUMNS = (
    *build_columns("integer", "user_id", "video_id"),
    Column("time_ms", "time"),
    Column("tab", "integer", required=True),
    *build_columns("flag", *LABELS, required=True),
)
_USER_TABLE_COLUMNS = (Column("user_id", "integer"), *(Column(name, kind) for name, kind in USER_COLUMNS.items()))
_VIDEO_TABLE_COLUMNS = (
    Column("video_id", "integer"),
    *build_columns("text", "video_type", "tag"),
    *build_columns("number", "music_type", "video_duration"),
)
_PUBLISHED_COUNTS_27K = PublishedCounts(
    323_464_444, users=27_285, items=32_038_725, max_user_events=228_030, raw_rows=323_464_444
)
_NO_MIN_COUNT = EncodingSpec(min_count=0)
_DURATION_EDGES = (0, 3000, 7000, 15000, 30000, 60000)
_VIDEO_FEATURES = (
    Feature("video_type", "video_type", _NO_MIN_COUNT),
    Feature("primary_tag", "trim(split_part(tag, ',', 1))", _NO_MIN_COUNT),
    Feature("music_type", "music_type", _NO_MIN_COUNT),
    Feature(
        "duration_bucket",
        build_bucket_sql("video_duration", _DURATION_EDGES),
        EncodingSpec(min_count=0, value_range=(0, 6)),
    ),
)


def build_log_spec(raw_path: PathOrUri, release: str | None = None) -> LogSpec:
    """Return the `LogSpec` of a KuaiRand release, or of simulated files in its format.

    Args:
        raw_path: The directory of the files, the release directory above it, or the one that it was extracted into.
        release: "pure", "1k" or "27k". None accepts whichever release is present.

    Raises:
        UniRankError: There is no matching release or several, or a file is missing or misnamed.
    """
    root = Location.from_path(raw_path)
    files_by_release: dict[tuple[Location, str], dict[str, list[Location]]] = {}
    # Name order puts the random log first, followed by the early and the late standard log.
    for path in list_raw_files(root):
        if (match := FILE_NAME_PATTERN.fullmatch(path.name)) and release in (None, match["release"].lower()):
            files = files_by_release.setdefault((path.parent, match["release"].lower()), {})
            files.setdefault(match["kind"].lower(), []).append(path)
    if not files_by_release:
        example = f"log_standard_4_22_to_5_08_{release or 'pure'}.csv"
        raise UniRankError(f"{root} contains no KuaiRand files such as {example}.\nCheck --raw, or try --dataset demo.")
    if len(files_by_release) > 1:
        releases = ", ".join(f"{release} in {directory}" for directory, release in files_by_release)
        raise UniRankError(
            f"{root} contains several KuaiRand releases: {releases}.\nChoose one with --raw or --dataset."
        )
    [((directory, release), files)] = files_by_release.items()
    for kind in ("log", "user_features", "video_features_basic"):
        if kind not in files:
            raise UniRankError(f"{directory} lacks {'log_*' if kind == 'log' else kind}_{release}.csv.")
    _reject_skipped_logs(directory, files["log"])

    simulation_file = directory / SIMULATION_FILE
    simulated = simulation_file.exists()
    user_features = tuple(Feature(column, column, EncodingSpec(absent_code=1)) for column in USER_COLUMNS)
    return LogSpec(
        name="demo" if simulated else f"kuairand-{release}",
        events=RawTable(tuple(files["log"]), _LOG_COLUMNS, ParseOptions(time_zone="Asia/Shanghai")),
        users=EntitySpec("user_id", RawTable(tuple(files["user_features"]), _USER_TABLE_COLUMNS), user_features),
        items=EntitySpec(
            "video_id", RawTable(tuple(files["video_features_basic"]), _VIDEO_TABLE_COLUMNS), _VIDEO_FEATURES
        ),
        time="time_ms",
        labels=tuple(Label(label, label) for label in LABELS),
        context=(Feature("tab", "tab", EncodingSpec(value_range=(0, 14))), *CALENDAR_FEATURES),
        published=_PUBLISHED_COUNTS_27K if release == "27k" and not simulated else None,
        simulated=simulated,
        facts=json.loads(simulation_file.read_bytes()) if simulated else {},
    )


def _reject_skipped_logs(directory: Location, log_files: list[Location]) -> None:
    """Reject a log that is compressed, renamed or missing a part. A log may be absent entirely."""
    stems = {path.name.lower().removesuffix(".csv") for path in log_files}
    for path in directory.list_children():
        stem = path.name.lower().partition(".")[0]
        if (
            stem.startswith(("log_random", "log_standard"))
            and stem not in stems
            and not FILE_NAME_PATTERN.fullmatch(path.name)
        ):
            raise UniRankError(
                f"{path} would not be read.\nExtract it, restore its original name, or move it out of the directory."
            )
    for stem in sorted(stems):
        log_name, part_suffix, _ = stem.partition("_part")
        if part_suffix and (missing := {f"{log_name}_part1", f"{log_name}_part2"} - stems):
            raise UniRankError(f"{directory} lacks {min(missing)}.csv, a part of one of its logs.")
