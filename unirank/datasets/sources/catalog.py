"""The catalog of built-in datasets, and the source of each one's raw files."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from unirank.datasets.sources import kuairand, merrec, qk_video, taac, taobao
from unirank.datasets.spec import LogSpec
from unirank.display import ProgressCallback, format_size
from unirank.errors import UniRankError, build_unknown_name_error
from unirank.storage import Location

DATASETS = {
    "kuairand": "KuaiRand: the release in --raw, or else the 27K release, downloaded (323 million events)",
    "kuairand-27k": "KuaiRand-27K: 323 million events of 27,285 users",
    "kuairand-1k": "KuaiRand-1K: 12 million events of 1,000 users",
    "kuairand-pure": "KuaiRand-Pure: 2.6 million events on 7,583 videos",
    "qk-video": "QK-Video: 493 million video events without timestamps; manual download",
    "taac-25": "TAAC-25: 757 million ad events, downloaded",
    "taobao": "Taobao: 27 million ad impressions with delayed outcomes; manual download",
    "merrec": "MerRec: 172 million marketplace views with delayed outcomes, downloaded",
    "demo": "Simulated, with a known best AUC: 200,000 events, or any number as in demo:5m",
}
DEMO_ROWS = 200_000
DEMO_VERSION = 1  # increment it when the simulator's output changes
_DEMO_PATTERN = re.compile(r"demo(?::(\d{1,10})([km]?))?")
_DEMO_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6}
_DEMO_ROW_RANGE = range(1000, 10**9 + 1)
_COMPLETION_MARKER = ".complete"  # written last, because an object store cannot publish a directory atomically


@dataclass(frozen=True)
class DatasetSource:
    """The directory of a dataset's raw files, and how to fetch and describe them."""

    directory: Location
    build_log_spec: Callable[[Location], LogSpec]
    fetch_files: Callable[[Path, ProgressCallback], None] | None = None  # creates a local directory with the files
    slow_fetch_description: str | None = None  # a verb phrase for what `fetch_files` does, if that is slow

    @property
    def needs_fetch(self) -> bool:
        """Whether the files can be fetched and are not yet complete in `directory`."""
        marker = self.directory if self.directory.local_path else self.directory / _COMPLETION_MARKER
        return bool(self.fetch_files) and not marker.exists()

    def load_log_spec(self, callback: ProgressCallback, home: Path) -> LogSpec:
        """Fetch the files if necessary, reporting progress to `callback`, and return their `LogSpec`.

        Files for an object store are staged below `home`.

        Raises:
            UniRankError: The download fails, or files are missing.
        """
        if self.fetch_files and self.needs_fetch:
            local_directory = self.directory.local_path or home / "raw" / self.directory.name
            local_directory.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{local_directory}.lock"):
                if not (already_existed := local_directory.exists()) and self.needs_fetch:
                    self.fetch_files(local_directory, callback)
                if self.needs_fetch:
                    Location.from_path(local_directory).copy_to(self.directory)
                    (self.directory / _COMPLETION_MARKER).write_bytes(b"")
                    if not already_existed:
                        Location.from_path(local_directory).delete()
        return self.build_log_spec(self.directory)


def is_built_in_dataset(dataset: str) -> bool:
    """Return whether `dataset`, in any letter case, names a built-in dataset."""
    return dataset.lower() in DATASETS or bool(_DEMO_PATTERN.fullmatch(dataset.lower()))


def find_source(dataset: str, raw_directory: Location | None, cache_directory: Location) -> DatasetSource:
    """Return the source of a built-in dataset, without fetching anything.

    Args:
        dataset: The dataset's name.
        raw_directory: The user's copy of the raw files (`--raw`), if any.
        cache_directory: Where downloaded and simulated files are stored.

    Raises:
        UniRankError: The name is unknown, or `demo` has a `raw_directory` or an unsupported size.
    """
    name = dataset.lower()
    if not is_built_in_dataset(name):
        choices = [*DATASETS, "a YAML file that describes your log", "a directory of blocks"]
        raise build_unknown_name_error("dataset", dataset, choices)
    if match := _DEMO_PATTERN.fullmatch(name):
        if raw_directory:
            raise UniRankError("demo is simulated, so it takes no --raw.\nFor your files, use --dataset kuairand.")
        return _build_demo_source(
            int(match[1]) * _DEMO_MULTIPLIERS[match[2]] if match[1] else DEMO_ROWS, cache_directory
        )
    if name.startswith("kuairand"):
        return _build_kuairand_source(name.partition("-")[2] or None, raw_directory, cache_directory)
    build_log_spec = {"qk-video": qk_video, "taac-25": taac, "taobao": taobao, "merrec": merrec}[name].build_log_spec
    if raw_directory:
        return DatasetSource(raw_directory, build_log_spec)
    if release := {"taac-25": taac.RELEASE, "merrec": merrec.RELEASE}.get(name):
        return DatasetSource(cache_directory / name, build_log_spec, release.download, f"download {release.url}")

    def build_manual_download_spec(directory: Location) -> LogSpec:
        if not directory.exists():
            instructions = qk_video.DOWNLOAD_INSTRUCTIONS if name == "qk-video" else taobao.DOWNLOAD_INSTRUCTIONS
            raise UniRankError(
                f"{name} needs a manual download. {instructions}.\nThen pass --raw, or put the files in {directory}."
            )
        return build_log_spec(directory)

    return DatasetSource(cache_directory / name, build_manual_download_spec)


def _build_kuairand_source(
    release: str | None, raw_directory: Location | None, cache_directory: Location
) -> DatasetSource:
    if raw_directory:
        return DatasetSource(raw_directory, lambda directory: kuairand.build_log_spec(directory, release))
    archive = kuairand.RELEASES[release or "27k"]
    return DatasetSource(
        cache_directory / f"kuairand-{release or '27k'}",
        kuairand.build_log_spec,
        lambda directory, callback: archive.download(directory, kuairand.FILE_NAME_PATTERN.fullmatch, callback),
        f"download {archive.name} ({format_size(archive.extracted_bytes)} when extracted)",
    )


def _build_demo_source(row_count: int, cache_directory: Location) -> DatasetSource:
    if row_count not in _DEMO_ROW_RANGE:
        raise UniRankError(
            f"demo can have {_DEMO_ROW_RANGE[0]:,} to {_DEMO_ROW_RANGE[-1]:,} events, not {row_count:,}."
        )

    def simulate_files(directory: Path, callback: ProgressCallback) -> None:
        from unirank.datasets.sources.simulator import simulate_logs  # deferred: it imports torch, which is slow

        callback.on_message(f"Simulating {row_count:,} events.")
        simulate_logs(directory, row_count)

    description = f"simulate {row_count:,} events" if row_count > 3_000_000 else None
    directory = cache_directory / f"demo-{row_count}-v{DEMO_VERSION}"
    return DatasetSource(directory, kuairand.build_log_spec, simulate_files, description)
