"""The directories that a command uses, and the Ray instance that runs its jobs."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from unirank.data.blocks import MANIFEST_FILE, Dataset
from unirank.data.checksums import CorruptDatasetError
from unirank.errors import UniRankError
from unirank.storage import Location, PathOrUri, wrap_storage_errors


@dataclass(frozen=True)
class Workspace:
    """The resolved options --home, --storage and --address.

    Attributes:
        home: The directory of the MLflow database, journals and logs.
        storage: The directory or URI of raw files, blocks, checkpoints, weights, artifacts and backups of studies.
        address: The Ray cluster's address, or None for a local instance.
        log_path: This command's log file.
        cli_arguments: The command-line options that select this workspace again.
    """

    home: Path
    storage: Location
    address: str | None
    log_path: Path
    cli_arguments: tuple[str, ...]

    @classmethod
    def from_options(
        cls, home: PathOrUri | None, storage: PathOrUri | None = None, address: str | None = None
    ) -> Workspace:
        """Resolve the options, and create the local directories.

        Args:
            home: Defaults to UNIRANK_HOME, or else ~/.unirank.
            storage: Defaults to `home`.
            address: Defaults to RAY_ADDRESS.

        Raises:
            UniRankError: `home` is a URI, a directory cannot be created, or the bucket is missing or unreachable.
        """
        home_directory = resolve_local_path(home or os.environ.get("UNIRANK_HOME") or "~/.unirank")
        storage_root = Location.from_path(storage or home_directory)
        if not storage_root.local_path:
            _check_bucket(storage_root)
        for directory in filter(None, (home_directory, storage_root.local_path)):
            try:
                directory.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UniRankError(f"Cannot create the directory {directory}: {error.strerror}.") from error
        log_path = home_directory / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
        options = {"--home": home and home_directory, "--storage": storage and storage_root, "--address": address}
        arguments = tuple(argument for flag, value in options.items() if value for argument in (flag, str(value)))
        return cls(home_directory, storage_root, address or os.environ.get("RAY_ADDRESS") or None, log_path, arguments)

    @property
    def studies_directory(self) -> Path:
        """The directory with one subdirectory per study, which contains its journal."""
        return self.home / "studies"

    @property
    def backup_directory(self) -> Location | None:
        """The directory to which studies' records are copied, or None if `storage` is `home`."""
        return None if self.storage.local_path == self.home else self.storage / "studies"

    @property
    def artifacts_directory(self) -> Location:
        """The root of MLflow's artifacts."""
        return self.storage / "artifacts"

    def find_cached_dataset(self, fingerprint: str) -> Dataset | None:
        """Return the blocks with `fingerprint` in the storage's cache, or None."""
        with wrap_storage_errors(self.storage, "read"):
            directories = (self.storage / "datasets").list_children()
        matches = (self.find_dataset(path, fingerprint) for path in directories if path.name.endswith(fingerprint))
        return next(filter(None, matches), None)

    def find_dataset(self, recorded_path: Location, fingerprint: str) -> Dataset | None:
        """Return the blocks with `fingerprint` that were at `recorded_path`, also if the storage has moved.

        The result is None if they are gone, or if `Dataset.open` finds them corrupt.
        """
        for directory in (self.storage / "datasets" / recorded_path.name, recorded_path):
            if (directory / MANIFEST_FILE).exists():
                with contextlib.suppress(CorruptDatasetError):
                    dataset = Dataset.open(directory)
                    if dataset.manifest.fingerprint == fingerprint:
                        return dataset
        return None

    @contextlib.contextmanager
    def open_ray_session(self, *, dashboard: bool = False) -> Iterator[None]:
        """Provide Ray within the block: the cluster at `address`, or a local instance with an optional `dashboard`.

        Raises:
            UniRankError: The cluster is unreachable, or a node has other code or cannot use `storage`.
        """
        from unirank.runtime.nodes import check_nodes
        from unirank.runtime.session import open_ray_session

        address = None if self.address == "local" else self.address
        with open_ray_session(self.log_path, address=address, dashboard=dashboard):
            check_nodes(self.storage)
            yield

    def connect_cluster(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that connects to any cluster, whose capacity the plan needs. A local Ray starts later."""
        return self.open_ray_session() if self.address else contextlib.nullcontext()


def _check_bucket(storage: Location) -> None:
    bucket = Location("/".join(storage.text.split("/")[:3]))
    with wrap_storage_errors(storage, "reach"):
        if not (storage.exists() or bucket.exists()):
            raise UniRankError(f"The bucket {bucket} does not exist.\nCreate it, or choose another --storage.")


def resolve_local_path(path: PathOrUri) -> Path:
    """Return `path` as an absolute path, as workers have other working directories. A URI raises `UniRankError`."""
    if "://" in str(path):
        raise UniRankError(f"'{path}' is a URI, but a path on a local or shared disk is required.")
    return Path(str(path)).expanduser().resolve()
