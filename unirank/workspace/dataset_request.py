"""Resolving the `dataset` argument, in any of its forms, to prepared blocks."""

import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unirank.data.blocks import MANIFEST_FILE, Dataset, Manifest
from unirank.data.schema import SPLITS
from unirank.datasets.sources.catalog import find_source, is_built_in_dataset
from unirank.datasets.sources.custom.config import LogConfig, parse_log_config
from unirank.datasets.sources.custom.log import build_log_spec
from unirank.datasets.sources.triplets.importer import is_triplet_directory
from unirank.datasets.spec import PreparationRules
from unirank.display import ProgressCallback
from unirank.errors import UniRankError
from unirank.storage import Location, PathOrUri
from unirank.workspace.dataset_cache import DatasetCache, NotPreparedError
from unirank.workspace.layout import Workspace


@dataclass(frozen=True)
class PrepareResult:
    """The directory and manifest of prepared blocks. Every function that takes a `dataset` accepts it."""

    path: Location
    manifest: Manifest

    def to_dict(self) -> dict[str, Any]:
        """Return the summary that `unirank prepare --json` prints."""
        manifest, schema = self.manifest, self.manifest.schema
        return {
            "path": str(self.path),
            "dataset": manifest.name,
            "protocol": manifest.protocol,
            "fingerprint": manifest.fingerprint,
            "simulated": manifest.simulated,
            "users": sum(block.users for block in manifest.blocks),
            "samples": {split: manifest.samples(split) for split in SPLITS},
            "positives": {split: manifest.count_positives(split) for split in SPLITS},
            "counted": {split: manifest.count_task_rows(split) for split in SPLITS},
            "fields": {
                group: {field.name: field.size for field in getattr(schema, group)}
                for group in ("user", "context", "item")
            },
            **manifest.facts,
        }


DatasetLike = PathOrUri | Mapping[str, Any] | PrepareResult
"""A built-in dataset's name, a log description as a YAML file or a mapping, or prepared blocks."""


@dataclass
class DatasetRequest:
    """A dataset as the user specified it.

    Attributes:
        dataset: A built-in name, or the absolute location of a description or of blocks. Empty for a mapping.
        log_config: The parsed description of a custom log.
        raw: The raw files of a built-in dataset.
        rules: The fields of `PreparationRules` that the user set.
    """

    dataset: str
    log_config: LogConfig | None
    raw: Location | None
    rules: dict[str, Any]

    @classmethod
    def from_options(
        cls, dataset: DatasetLike, raw: PathOrUri | None, protocol: str | None, user_fraction: float, **rules: Any
    ) -> DatasetRequest:
        """Validate the arguments, which are those of `unirank.prepare`, without reading any data.

        Raises:
            UniRankError: `dataset` is unknown, its description or a rule is invalid, or `raw` does not apply to it.
        """
        rules |= {
            "protocol": protocol and protocol.lower(),
            "user_fraction": float(user_fraction) if user_fraction != 1 else None,
        }
        explicit_rules = {name: value for name, value in rules.items() if value is not None}
        request = cls("", None, Location.from_path(raw) if raw else None, explicit_rules)
        PreparationRules(**request.rules)  # The constructor validates them.
        dataset = dataset.path if isinstance(dataset, PrepareResult) else dataset
        if isinstance(dataset, Mapping):
            request.log_config = parse_log_config(dataset)
        elif not isinstance(dataset, str | os.PathLike | Location):
            raise UniRankError(
                f"dataset cannot be a {type(dataset).__name__}. "
                "A table needs a description, as in {'events': frame, 'user': 'user_id', ...}."
            )
        elif isinstance(dataset, str) and is_built_in_dataset(dataset):
            request.dataset = dataset
            find_source(dataset, request.raw, Location("/"))  # This validates the name and `raw`.
            return request
        elif (path := Location.from_path(dataset)).name.lower().endswith((".yaml", ".yml")):
            request.dataset, request.log_config = str(path), parse_log_config(path)
        elif (path / MANIFEST_FILE).exists() or is_triplet_directory(path):
            request.dataset = str(path)
        elif path.exists():
            raise UniRankError(
                f"--dataset {path} is not a directory of blocks.\nDescribe a custom log in a YAML file, or name a "
                "built-in dataset and pass its files as --raw."
            )
        else:
            find_source(str(dataset), None, Location("/"))  # This raises the error for an unknown name.
        if raw:
            raise UniRankError(f"--raw {raw} applies to built-in datasets only.\nA description names its own files.")
        return request

    def to_cli_arguments(self) -> list[str]:
        """Return the command-line options that select the same data."""
        options = {"--dataset": self.dataset, "--raw": self.raw}
        options |= {f"--{name.replace('_', '-')}": str(value) for name, value in self.rules.items()}
        return [argument for flag, value in options.items() if value for argument in (flag, str(value))]

    def open_dataset(
        self, workspace: Workspace, callback: ProgressCallback, *, dry_run: bool = False, fingerprint: str | None = None
    ) -> Dataset:
        """Return the blocks, downloading and preparing them in `workspace` if needed. Progress goes to `callback`.

        With `fingerprint`, the cached blocks that have it are used, whatever the raw files hold now.

        Raises:
            NotPreparedError: `dry_run` is set, and the download or the preparation would take long.
            UniRankError: The data is invalid, does not have `fingerprint`, or is already prepared and a rule was set.
        """
        if fingerprint and (dataset := workspace.find_cached_dataset(fingerprint)):
            callback.on_message(f"Using the blocks in {dataset.directory}, which --fingerprint selects.")
            return dataset
        dataset = self._open_current_dataset(workspace, callback, dry_run)
        if fingerprint not in (None, dataset.manifest.fingerprint):
            raise UniRankError(
                f"The data of {self.dataset} has changed: its fingerprint is {dataset.manifest.fingerprint}, not "
                f"{fingerprint}.\nRestore the files, or remove --fingerprint to train on the current data."
            )
        return dataset

    def _open_current_dataset(self, workspace: Workspace, callback: ProgressCallback, dry_run: bool) -> Dataset:
        cache = DatasetCache(workspace, callback, dry_run)
        if self.log_config:
            return self._open_custom_log(self.log_config, cache)
        if is_built_in_dataset(self.dataset):
            source = find_source(self.dataset, self.raw, workspace.storage / "raw")
            if dry_run and source.slow_fetch_description and source.needs_fetch:
                raise NotPreparedError(f"A real run would first {source.slow_fetch_description}, and prepare it.")
            return cache.prepare_log(source.load_log_spec(callback, workspace.home), PreparationRules(**self.rules))
        directory = Location(self.dataset)
        if (directory / MANIFEST_FILE).exists():
            dataset = Dataset.open(directory)
            protocol = dataset.manifest.protocol
            self._reject_rules(f"is already prepared, under the {protocol} protocol", protocol)
            return dataset
        self._reject_rules("contains published blocks, which follow the paper protocol", "paper", "user_fraction")
        return cache.prepare_triplets(directory, self.rules.get("user_fraction", 1.0))

    def _open_custom_log(self, config: LogConfig, cache: DatasetCache) -> Dataset:
        config_file = Location(self.dataset) if self.dataset else Location.from_path("log.yaml")
        config_rules = {name: getattr(config, name) for name in ("split_dates", "min_count", "max_vocabulary")}
        with tempfile.TemporaryDirectory(dir=cache.workspace.home) as frames_directory:
            try:
                name = config_file.name.rpartition(".")[0]
                log = build_log_spec(config, config_file.parent, name, Path(frames_directory))
                dataset = cache.prepare_log(log, PreparationRules(**config_rules | self.rules))
            except UniRankError as error:  # Hide the temporary files to which DataFrames were saved.
                error.args = (re.sub(rf"{re.escape(frames_directory)}\S*parquet", "The table", str(error)),)
                raise
        if not self.dataset:  # A command line cannot express a mapping, so it names the blocks instead.
            self.dataset, self.log_config, self.rules = str(dataset.directory), None, {}
        return dataset

    def _reject_rules(self, reason: str, protocol: str, *allowed_rules: str) -> None:
        for name, value in self.rules.items():
            if name not in allowed_rules and (name, value) != ("protocol", protocol):
                raise UniRankError(f"{self.dataset} {reason}.\n--{name.replace('_', '-')} applies to raw files only.")
