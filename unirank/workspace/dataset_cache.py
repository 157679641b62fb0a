"""The cache of prepared datasets. Each is built under a lock, in this process or on Ray, and rebuilt if corrupt."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from unirank.data.blocks import MANIFEST_FILE, Dataset
from unirank.data.checksums import CorruptDatasetError
from unirank.datasets.fingerprints import compute_fingerprint, hash_files, hash_with_versions
from unirank.datasets.pipeline.build import build_blocks, open_scratch_directory
from unirank.datasets.pipeline.runner import TaskRunner, run_in_threads
from unirank.datasets.readers.discovery import get_partitioned_name
from unirank.datasets.readers.reader import estimate_uncompressed_size, plan_file_splits
from unirank.datasets.sources.triplets.importer import import_triplets, list_triplet_files
from unirank.datasets.spec import LogSpec, PreparationRules
from unirank.display import ProgressCallback, format_size
from unirank.errors import UniRankError
from unirank.storage import Location, StorageError
from unirank.workspace.layout import Workspace

_MAX_IN_PROCESS_BYTES = 10**9  # Raw files of this size take about as long to prepare as Ray takes to start.
_MAX_LISTED_FILES = 5
# A cached dataset up to this size is verified by every command. `verify_all_files` lifts the limit.
_max_verified_bytes: ContextVar[int | None] = ContextVar("max_verified_bytes", default=2**27)

_ShareFile = Callable[[Location], Location]
"""Maps a raw file to a location from which every task can read it."""

_BuildFunction = Callable[[Location, TaskRunner, _ShareFile], object]
"""Writes blocks into the directory that is its first argument."""


class NotPreparedError(UniRankError):
    """A dry run needs a dataset that would take long to download or prepare."""


@dataclass(frozen=True)
class DatasetCache:
    """The prepared datasets under `workspace.storage`, keyed by fingerprint.

    Attributes:
        workspace: The directories, and the Ray cluster if there is one.
        callback: Receives messages and the progress of a build.
        dry_run: Whether to raise `NotPreparedError` instead of starting a long build.
    """

    workspace: Workspace
    callback: ProgressCallback
    dry_run: bool

    def prepare_log(self, log: LogSpec, rules: PreparationRules) -> Dataset:
        """Return the blocks of `log` under `rules`, building them on a miss. Invalid data raises `UniRankError`."""
        for table in rules.apply_to(log).tables.values():
            plan_file_splits(table)  # This validates the columns before the slow hashing of the files.
        fingerprint = compute_fingerprint(log, rules, self.workspace.home / "digests")

        def build_dataset(directory: Location, runner: TaskRunner, share_file: _ShareFile) -> Dataset:
            self.callback.on_message(
                f"Preparing {log.name} from {format_file_names(list(map(get_partitioned_name, log.events.files)))}."
            )
            tables = {
                role: dataclasses.replace(table, files=tuple(map(share_file, table.files)))
                for role, table in log.tables.items()
            }
            return build_blocks(log.replace_tables(tables), rules, directory, fingerprint, runner)

        return self._get_or_build(f"{log.name}-{rules.protocol}-{fingerprint}", log.files, build_dataset)

    def prepare_triplets(self, source: Location, user_fraction: float) -> Dataset:
        """Return `user_fraction` of the users in the paper's published blocks at `source`, importing them on a miss."""
        files = list_triplet_files(source)
        fingerprint = hash_with_versions(hash_files(files, self.workspace.home / "digests"), user_fraction)

        def build_dataset(directory: Location, runner: TaskRunner, share_file: _ShareFile) -> None:
            self.callback.on_message(f"Importing the published blocks in {source}.")
            with open_scratch_directory(directory):
                import_triplets(share_file(source), directory, fingerprint, runner, user_fraction)

        return self._get_or_build(f"imported-paper-{fingerprint}", files, build_dataset)

    def _get_or_build(self, name: str, raw_files: Sequence[Location], build_dataset: _BuildFunction) -> Dataset:
        directory = self.workspace.storage / "datasets" / name
        locked_path = directory.local_path or self.workspace.home / "datasets" / name
        with hold_lock(locked_path, self.callback, "Waiting for another command that is preparing the same data."):
            if dataset := self._open_cached(directory):
                return dataset
            raw_bytes = sum(map(estimate_uncompressed_size, raw_files))
            if self.dry_run and raw_bytes > _MAX_IN_PROCESS_BYTES:
                raise NotPreparedError(f"A real run would first prepare about {format_size(raw_bytes)} of raw files.")
            if raw_bytes <= _MAX_IN_PROCESS_BYTES and not self.workspace.address:
                build_dataset(directory, run_in_threads, lambda file: file)
            else:
                self._build_on_ray(directory, build_dataset)
            return Dataset.open(directory)

    def _open_cached(self, directory: Location) -> Dataset | None:
        """Return the dataset in `directory`, or None if it is absent or corrupt.

        Nothing is deleted here. The build clears a local directory under the lock. In an object store, which has no
        lock, it overwrites each file, so other machines keep reading the intact ones.
        """
        if not (directory / MANIFEST_FILE).exists():
            if (directory / "events-00000.parquet").exists():
                self.callback.on_message(f"{directory} is incomplete. Rebuilding it.")
            return None
        try:
            dataset = Dataset.open(directory)
            dataset.verify(_max_verified_bytes.get())
        except StorageError:
            raise
        except UniRankError as error:  # The fingerprint covers the format version, so another version is corruption.
            is_file_named = isinstance(error, CorruptDatasetError)
            problem = str(error).splitlines()[0] if is_file_named else f"{directory / MANIFEST_FILE} is corrupt."
            self.callback.on_message(f"{problem} Rebuilding the dataset.")
            return None
        return dataset

    def _build_on_ray(self, directory: Location, build_dataset: _BuildFunction) -> None:
        from unirank.runtime.tasks import RayTaskRunner

        upload_directory = self.workspace.storage / "raw" / f".for-{directory.name}"
        uploads: list[Location] = []

        def share_file(file: Location) -> Location:
            """Copy a local file to the storage, because other nodes may not mount this machine's disk."""
            is_shared = not file.local_path or file.text.startswith(f"{self.workspace.storage}/")
            if is_shared or self.workspace.address in (None, "local"):
                return file
            uploads.append(upload_directory / str(len(uploads)) / get_partitioned_name(file))
            file.copy_to(uploads[-1])
            return uploads[-1]

        try:
            with self.workspace.open_ray_session():
                build_dataset(directory, RayTaskRunner(self.callback), share_file)
        finally:
            upload_directory.delete()


@contextlib.contextmanager
def verify_all_files() -> Iterator[None]:
    """Make `DatasetCache` verify every file of a cached dataset within the block, whatever the dataset's size."""
    token = _max_verified_bytes.set(None)
    try:
        yield
    finally:
        _max_verified_bytes.reset(token)


def format_file_names(names: Sequence[str]) -> str:
    """Return the first five of `names`, and the number of any others."""
    omitted_count = len(names) - _MAX_LISTED_FILES
    return ", ".join(names[:_MAX_LISTED_FILES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


@contextlib.contextmanager
def hold_lock(path: Path, callback: ProgressCallback, waiting_message: str) -> Iterator[None]:
    """Hold an inter-process lock on `path`. If another process has it, send `waiting_message` to `callback`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        acquired_lock = lock.acquire(timeout=0.5)
    except Timeout:
        callback.on_message(waiting_message)
        acquired_lock = lock.acquire()
    with acquired_lock:
        yield
