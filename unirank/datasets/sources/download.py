"""Checksum-verified downloads of raw files, from a tar archive or a Hugging Face Hub dataset."""

import os
import shutil
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

import pooch
import requests

from unirank.display import ProgressCallback, format_size
from unirank.errors import UniRankError
from unirank.files import create_directory_atomically

_ALTERNATIVES_HINT = "Pass existing files with --raw, or try --dataset demo."
_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Archive:
    """A downloadable tar archive."""

    url: str
    md5: str
    extracted_bytes: int

    @property
    def name(self) -> str:
        """The archive's file name."""
        return self.url.rpartition("/")[2]

    def download(
        self, output_directory: Path, name_filter: Callable[[str], object], callback: ProgressCallback
    ) -> None:
        """Download the archive, extract some of its files, and delete it.

        Args:
            output_directory: Receives the files. It is created atomically once all are extracted.
            name_filter: Returns a true value for each file name to extract.
            callback: Receives messages and progress.

        Raises:
            UniRankError: Disk space is insufficient, or the download or its checksum fails.
        """
        # The factor allows for the archive, which is on disk until the extraction ends.
        _check_disk_space(self.name, self.extracted_bytes * 1.3, output_directory.parent)
        callback.on_message(f"Downloading {self.url} ({format_size(self.extracted_bytes)} when extracted).")
        archive_path = output_directory.parent / self.name
        _download_file(
            self.url, f"md5:{self.md5}", archive_path, _ProgressAdapter(callback, f"Downloading {self.name}")
        )
        callback.on_message(f"Extracting {self.name}.")
        with (
            create_directory_atomically(output_directory) as temp_directory,
            tarfile.open(archive_path, "r|*") as archive,
        ):
            for member in archive:
                name = PurePosixPath(member.name).name  # directories in the archive never become paths on disk
                if member.isfile() and name_filter(name) and (source := archive.extractfile(member)):
                    with (temp_directory / name).open("wb") as target:
                        shutil.copyfileobj(source, target, 2**20)
        archive_path.unlink()


@dataclass(frozen=True)
class HubDataset:
    """Selected directories of a dataset on the Hugging Face Hub. Requests use HF_ENDPOINT and HF_TOKEN."""

    repository: str
    directories: tuple[str, ...]

    @property
    def url(self) -> str:
        """The URL of the dataset's page."""
        return f"{_get_hub_endpoint()}/datasets/{self.repository}"

    def download(self, output_directory: Path, callback: ProgressCallback) -> None:
        """Download the files, reporting progress to `callback`. An interrupted download resumes at the next call.

        `output_directory` is created atomically once all files are complete.

        Raises:
            UniRankError: Access is denied, disk space is insufficient, or a download or its checksum fails.
        """
        token = os.environ.get("HF_TOKEN")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        temp_directory = output_directory.with_name(f".{output_directory.name}.downloading")
        entries = {
            temp_directory / directory / PurePosixPath(entry["path"]).name: entry
            for directory in self.directories
            for entry in self._list_entries(directory, headers)
            if entry["type"] == "file"
        }
        total_bytes = sum(entry["size"] for entry in entries.values())
        remaining_bytes = sum(entry["size"] for path, entry in entries.items() if not path.exists())
        _check_disk_space(self.repository, remaining_bytes, output_directory.parent)
        callback.on_message(f"Downloading {len(entries)} files ({format_size(total_bytes)}) from {self.url}.")
        completed_bytes = 0
        for path, entry in entries.items():
            checksum = f"sha256:{entry['lfs']['oid']}" if "lfs" in entry else None
            _download_file(f"{self.url}/resolve/main/{quote(entry['path'])}", checksum, path, headers=headers)
            completed_bytes += entry["size"]
            callback.on_progress(f"Downloading {self.repository}", completed_bytes, total_bytes, in_bytes=True)
        temp_directory.mkdir(exist_ok=True)
        temp_directory.rename(output_directory)

    def _list_entries(self, directory: str, headers: dict[str, str]) -> Iterator[dict[str, Any]]:
        page_url: str | None = f"{_get_hub_endpoint()}/api/datasets/{self.repository}/tree/main/{directory}"
        while page_url:
            try:
                response = requests.get(page_url, headers=headers, timeout=_TIMEOUT_SECONDS)
                if response.status_code in (401, 403):
                    raise UniRankError(
                        f"Access to {self.url} is denied.\nAccept its terms and set HF_TOKEN. {_ALTERNATIVES_HINT}"
                    )
                response.raise_for_status()
                yield from response.json()
            except OSError as error:
                raise UniRankError(
                    f"Could not list {self.url} ({type(error).__name__}).\n{_ALTERNATIVES_HINT}"
                ) from error
            page_url = response.links.get("next", {}).get("url")


def _get_hub_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def _check_disk_space(download_name: str, required_bytes: float, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    if (free_bytes := shutil.disk_usage(directory).free) < required_bytes:
        raise UniRankError(
            f"{download_name} needs {format_size(required_bytes)}, but {directory} has {format_size(free_bytes)} free."
            f"\nChoose another --storage. {_ALTERNATIVES_HINT}"
        )


def _download_file(
    url: str, checksum: str | None, path: Path, progress: _ProgressAdapter | None = None, **request_options: Any
) -> None:
    """Download `url` to `path`, unless that file already exists and matches `checksum`."""
    pooch.get_logger().setLevel("ERROR")
    downloader = pooch.HTTPDownloader(progress or False, chunk_size=2**20, timeout=_TIMEOUT_SECONDS, **request_options)
    try:
        pooch.retrieve(url, checksum, path.name, path.parent, None, downloader)
    except OSError as error:
        raise UniRankError(f"Could not download {url} ({type(error).__name__}).\n{_ALTERNATIVES_HINT}") from error
    except ValueError as error:
        raise UniRankError(
            f"The download of {path.name} failed its checksum.\nTry again. {_ALTERNATIVES_HINT}"
        ) from error


@dataclass
class _ProgressAdapter:
    """Adapts a `ProgressCallback` to the tqdm-style progress bar interface of pooch."""

    callback: ProgressCallback
    stage: str
    total: int = 0  # in bytes; pooch sets it
    completed_bytes: int = 0

    def update(self, byte_count: int) -> None:
        self.completed_bytes = min(self.completed_bytes + byte_count, self.total)
        self.callback.on_progress(self.stage, self.completed_bytes, self.total, in_bytes=True)

    def reset(self) -> None:
        self.completed_bytes = 0

    def close(self) -> None:
        pass
