"""Listing and preparing datasets. This module must not import torch, so that `unirank datasets` starts quickly."""

from collections.abc import Sequence
from dataclasses import dataclass

from unirank.datasets.sources.catalog import DATASETS
from unirank.display import ProgressCallback, parse_duration
from unirank.errors import UniRankError
from unirank.storage import PathOrUri
from unirank.workspace.dataset_cache import verify_all_files
from unirank.workspace.dataset_request import DatasetLike, DatasetRequest, PrepareResult
from unirank.workspace.layout import Workspace


@dataclass(frozen=True)
class DatasetInfo:
    """The name and a one-line description of a built-in dataset."""

    name: str
    description: str


def list_datasets() -> list[DatasetInfo]:
    """Return the built-in datasets."""
    return [DatasetInfo(name, description) for name, description in DATASETS.items()]


def prepare(
    dataset: DatasetLike,
    *,
    raw: PathOrUri | None = None,
    protocol: str | None = None,
    user_fraction: float = 1.0,
    min_user_events: int | None = None,
    min_count: int | None = None,
    max_vocabulary: int | None = None,
    split_dates: Sequence[object] | None = None,
    label_window: str | float | None = None,
    home: PathOrUri | None = None,
    storage: PathOrUri | None = None,
    address: str | None = None,
    observer: ProgressCallback | None = None,
) -> PrepareResult:
    """Build a dataset's blocks unless they are cached, and return their directory and manifest.

    Every file of existing blocks is verified. Corrupt cached blocks are rebuilt. A directory of blocks that is passed
    as `dataset` is never modified.

    Args:
        dataset: A built-in name, a log description as a YAML file or a mapping, or a directory of blocks.
        raw: The raw files of a built-in dataset. By default they are downloaded.
        protocol: "strict" (the default) or "paper".
        user_fraction: The fraction of users to keep.
        min_user_events: Users with fewer events are dropped. The default is 10, or 0 for a custom log.
        min_count: Values with fewer occurrences map to the OOV bucket. The default is 2.
        max_vocabulary: The maximum number of values per field; the most frequent are kept.
        split_dates: The first date of the validation split and of the test split. The default split is 8:1:1.
        label_window: The attribution window of delayed labels, as seconds or a duration such as "24h".
        home: The directory of records and logs. The default is UNIRANK_HOME, or else ~/.unirank.
        storage: The directory or URI of raw files and blocks. The default is `home`.
        address: The Ray cluster that runs the preparation.
        observer: Receives messages and progress.

    Raises:
        UniRankError: An argument or the data is invalid, the blocks in `dataset` are corrupt, or the download
            or the storage fails.
    """
    if split_dates is not None and len(split_dates) != 2:
        raise UniRankError(
            f"--split-dates takes two dates, the first of validation and of test, not {len(split_dates)}."
        )
    request = DatasetRequest.from_options(
        dataset,
        raw,
        protocol,
        user_fraction,
        min_user_events=min_user_events,
        min_count=min_count,
        max_vocabulary=max_vocabulary,
        split_dates=split_dates and tuple(str(date).strip() for date in split_dates),
        label_window=None if label_window is None else parse_duration(str(label_window), "--label-window"),
    )
    requested_dataset = request.dataset
    with verify_all_files():
        blocks = request.open_dataset(Workspace.from_options(home, storage, address), observer or ProgressCallback())
    if requested_dataset == str(blocks.directory):  # a directory of blocks, which bypasses the cache
        blocks.verify()
    return PrepareResult(blocks.directory, blocks.manifest)
