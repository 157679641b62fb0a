"""QK-Video, of Tenrec (Yuan et al., NeurIPS 2022; CC BY-NC 4.0): video feedback in row order, without timestamps."""

from unirank.datasets.readers.discovery import list_raw_files
from unirank.datasets.readers.table_spec import RawTable, build_columns
from unirank.datasets.spec import EncodingSpec, EntitySpec, Feature, Label, LogSpec, PublishedCounts
from unirank.errors import UniRankError
from unirank.storage import Location, PathOrUri

DOWNLOAD_INSTRUCTIONS = (
    "Accept the licence at https://static.qblv.qq.com/qblv/h5/algo-frontend/tenrec_dataset.html, "
    "and extract QK-video.csv from Tenrec.zip"
)
LABELS = ("click", "follow", "like", "share")

_COLUMNS = (
    *build_columns("integer", "user_id", "item_id", "watching_times", "gender", "age"),
    *build_columns("category", *LABELS),
    *build_columns("text", "video_category"),  # \N is a category here, not a null
)
_PAPER_ENCODING = EncodingSpec(null_code=1)
_USER_FEATURES = (
    Feature("gender", "gender", _PAPER_ENCODING),
    Feature("age", "age", _PAPER_ENCODING),
    # The number of times that the user watched the target video.
    Feature("watching_times", "watching_times", _PAPER_ENCODING, leaks=True),
)
_PUBLISHED_COUNTS = PublishedCounts(
    493_306_303, users=4_996_176, items=3_752_235, max_user_events=6013, raw_rows=493_458_970
)


def build_log_spec(raw_path: PathOrUri) -> LogSpec:
    """Return the `LogSpec` of `raw_path`: a file, or a directory with QK-video.csv or the smaller QB-video.csv.

    Raises:
        UniRankError: The directory is missing or contains neither file.
    """
    root = Location.from_path(raw_path)
    files = [root]
    if root.is_directory() or not root.exists():
        files = [
            file
            for prefix in ("qk", "qb")
            for file in list_raw_files(root)
            if file.name.lower().startswith(f"{prefix}-video.")
        ]
    if not files:
        raise UniRankError(f"{root} contains no QK-video.csv.\n{DOWNLOAD_INSTRUCTIONS}.")
    is_qb_video = files[0].name.lower().startswith("qb-")
    return LogSpec(
        name="qk-video-qb" if is_qb_video else "qk-video",
        events=RawTable((files[0],), _COLUMNS),
        users=EntitySpec("user_id", event_features=_USER_FEATURES),
        items=EntitySpec("item_id", event_features=(Feature("video_category", "video_category", _PAPER_ENCODING),)),
        time=None,
        labels=tuple(
            Label(name, f""""{name}" IN ('true', 'yes') OR try_cast("{name}" AS DOUBLE) > 0""") for name in LABELS
        ),
        split="per_user",
        freezes_items=True,
        published=None if is_qb_video else _PUBLISHED_COUNTS,
    )
