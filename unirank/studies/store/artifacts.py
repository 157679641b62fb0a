"""A study's checkpoints and weights. Embedding tables take gigabytes, so each file is deleted once it is unused."""

import math
import os
from collections.abc import Collection

from unirank.errors import UniRankError
from unirank.storage import Location, wrap_storage_errors
from unirank.studies.records import Trial
from unirank.training.checkpoint import DEFAULT_INTERVAL, CheckpointConfig

_INTERVAL_VARIABLE = "UNIRANK_CHECKPOINT_SECONDS"


class ArtifactStore:
    """Locates and deletes a study's checkpoints and weights. Methods that access them may raise `StorageError`.

    Args:
        storage: The root of the storage.
        study_name: The study's name.
        study_id: Distinguishes the study from others of that name, which `--fresh` replaced or another home created.

    Attributes:
        sentinel_file: Written by `initialize`. A worker that cannot see it does not share the storage.

    Raises:
        UniRankError: `UNIRANK_CHECKPOINT_SECONDS` is not a non-negative number.
    """

    def __init__(self, storage: Location, study_name: str, study_id: str) -> None:
        self._storage, self._checkpoint_interval = storage, _read_checkpoint_interval()
        self._checkpoints_directory = storage / "checkpoints" / study_name / study_id
        self._weights_directory = storage / "weights" / f"{study_name}-{study_id}"
        self.sentinel_file = self._checkpoints_directory / "witness"

    def initialize(self) -> None:
        """Write the sentinel file."""
        with wrap_storage_errors(self._storage):
            self.sentinel_file.write_bytes(b"")

    def delete_checkpoints(self) -> None:
        """Delete all checkpoints of this study. Those of another home's study of the same name stay."""
        with wrap_storage_errors(self._storage):
            self._checkpoints_directory.delete()
            if not self._checkpoints_directory.parent.list_children():
                self._checkpoints_directory.parent.delete()

    def get_weights_path(self, trial_number: int) -> Location:
        """Return where the trial `trial_number` writes its final weights."""
        return self._weights_directory / f"trial-{trial_number}.pt"

    def find_weights(self, trial: Trial) -> Location | None:
        """Return the weights path of `trial` in the current storage if it exists, else `trial.weights`.

        They differ if the storage was moved or copied after the journal recorded the path.
        """
        path = self.get_weights_path(trial.number)
        with wrap_storage_errors(self._storage, "read"):
            return path if trial.weights not in (None, path) and path.exists() else trial.weights

    def get_checkpoint_config(self, trial_number: int) -> CheckpointConfig:
        """Return the checkpoint directory and interval of the trial `trial_number`."""
        return CheckpointConfig(self._checkpoints_directory / f"trial-{trial_number}", self._checkpoint_interval)

    def has_checkpoint(self, trial_number: int) -> bool:
        """Return whether the trial `trial_number` has a checkpoint file."""
        with wrap_storage_errors(self._storage, "read"):
            return self.get_checkpoint_config(trial_number).file.exists()

    def delete_file(self, file: Location) -> None:
        """Delete `file` if it exists."""
        with wrap_storage_errors(self._storage):
            file.delete()

    def delete_unused_files(
        self, trials: Collection[Trial], max_failed_checkpoints: int, *, closing: bool = False
    ) -> None:
        """Delete the checkpoints that no trial can resume from.

        Args:
            trials: All trials of the study. Running and interrupted ones keep their checkpoints.
            max_failed_checkpoints: How many of the most recently failed trials keep theirs.
            closing: Whether the command is ending. Then the weights that no trial refers to are deleted too, and so
                is the checkpoint directory if it holds no checkpoint.
        """
        failed = sorted((trial for trial in trials if trial.state == "failed"), key=lambda trial: trial.ended_at or 0)
        resumable = [trial for trial in trials if trial.is_pending]
        resumable += failed[-max_failed_checkpoints:]
        with wrap_storage_errors(self._storage):
            if closing:
                resumable = [trial for trial in resumable if self.has_checkpoint(trial.number)]
                _delete_children_except(self._weights_directory, [trial.weights for trial in trials if trial.weights])
                if not resumable:
                    self.delete_checkpoints()
            directories = [self.get_checkpoint_config(trial.number).directory for trial in resumable]
            _delete_children_except(self._checkpoints_directory, [self.sentinel_file, *directories])


def _delete_children_except(directory: Location, paths_to_keep: Collection[Location]) -> None:
    for child in set(directory.list_children()).difference(paths_to_keep):
        child.delete()


def _read_checkpoint_interval() -> float:
    value = os.environ.get(_INTERVAL_VARIABLE) or DEFAULT_INTERVAL
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise UniRankError(f"{_INTERVAL_VARIABLE} must be a number of seconds, at least 0, not '{value}'.")
    return seconds
