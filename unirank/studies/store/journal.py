"""A study's durable record: a header line, then a line of JSON whenever a trial starts, saves a checkpoint or ends."""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from unirank.errors import UniRankError
from unirank.serialization import check_format_version, stored_as
from unirank.storage import Location, wrap_storage_errors
from unirank.studies.records import StudyDefinition, Trial, TrialState
from unirank.studies.store.migration import migrate_study
from unirank.tracking.homes import select_current_studies
from unirank.tracking.retry_queue import RetryQueue

FORMAT_VERSION = 1
_JOURNAL_FILE = "journal.jsonl"
_BACKUP_TIMEOUT_SECONDS = 120.0  # of retries on an object store
_MAX_STALE_LINES = 1000  # before the file is compacted; each checkpoint leaves one


class CorruptJournalError(UniRankError):
    """A journal can't be parsed."""


@dataclass(frozen=True)
class JournalHeader:
    """The first line of a journal.

    Attributes:
        train_arguments: The options of `unirank train` that select the same data, workspace and workers.
        run_options: The latest command's options that are not part of the definition, such as `trials` and `threads`.
        state: The state of the whole study.
        home_id: The home that created the study. Journals of the first release lack it, `state` and `run_options`.
    """

    format_version: int
    id: str
    created_at: float = field(metadata=stored_as("created"))
    definition: StudyDefinition
    train_arguments: tuple[str, ...] = field(default=(), metadata=stored_as("options"))
    run_options: dict[str, int | str | None] = field(default_factory=dict)
    state: TrialState | None = None
    home_id: str | None = None


_HEADER_ADAPTER, _TRIAL_ADAPTER = TypeAdapter(JournalHeader), TypeAdapter(Trial)


class Journal:
    """Reads a study's journal, and appends to it. A trial's last line supersedes its earlier ones.

    Nothing is written before the first `append`. The caller must hold the study's lock to write.

    Args:
        directory: The study's directory in the home.
        definition: An existing journal is migrated to it, and must be of the same study.
        train_arguments: See `JournalHeader`.
        run_options: See `JournalHeader`.
        fresh: Start a new journal, and keep an existing one under another name.
        home_id: Recorded as the creator of a new study.
        backup_directory: A directory in the storage, to which the journal is copied in the background.

    Raises:
        UniRankError: The existing journal is corrupt, has a newer format, or has another definition.
    """

    def __init__(
        self,
        directory: Path,
        definition: StudyDefinition,
        train_arguments: tuple[str, ...] = (),
        run_options: Mapping[str, int | str | None] | None = None,
        *,
        fresh: bool = False,
        home_id: str | None = None,
        backup_directory: Location | None = None,
    ) -> None:
        self.path = directory / _JOURNAL_FILE
        self.trials: dict[int, Trial] = {}
        study_id, created_at = uuid.uuid4().hex[:12], time.time()
        should_archive = fresh and self.path.exists()
        stored_lines = _split_lines(self.path.read_bytes()) if self.path.exists() and not fresh else []
        if stored_lines:
            stored_header, stored_trials = _parse_lines(self.path, stored_lines)
            study_id, created_at, home_id = stored_header.id, stored_header.created_at, stored_header.home_id
            should_archive = stored_header.state is None  # the first release can't resume a migrated journal
            self.trials = _migrate_trials(directory.name, stored_header.definition, stored_trials, definition)
        self._should_archive = should_archive
        self.header = JournalHeader(
            FORMAT_VERSION,
            study_id,
            created_at,
            definition,
            train_arguments,
            dict(run_options or {}),
            "running",
            home_id,
        )
        self._trial_lines = {number: _serialize_trial(trial) for number, trial in self.trials.items()}
        self._header_line = stored_lines[0] if stored_lines else b""  # as it is on disk
        self._is_header_current = False
        self._valid_length = 0  # a failed write can leave a partial line after this many bytes
        self._stale_line_count = 0
        self._backup_file = backup_directory and backup_directory / f"journal-{study_id}.jsonl"
        self.database_backup = backup_directory and get_database_backup(backup_directory, self.header)
        self._backup_queue = RetryQueue()
        self._needs_backup = bool(self.trials)  # an earlier command's backup may have failed

    def append(self, trial: Trial) -> None:
        """Write `trial` durably, and queue the backup. Raises `StorageError` if the disk can't be written."""
        line = _serialize_trial(trial)
        trial_lines = self._trial_lines | {trial.number: line}
        with wrap_storage_errors(self.path):
            if self._is_header_current and self._stale_line_count <= _MAX_STALE_LINES + len(trial_lines):
                self._append_line(line)
                self._stale_line_count += trial.number in self._trial_lines
            else:
                self._rewrite_file(trial_lines)
        self._trial_lines = trial_lines
        self._queue_backup()

    def record_state(self, state: TrialState) -> None:
        """Store the study's `state`, unless it has no trial. Raises `StorageError` if the disk can't be written."""
        self.header = dataclasses.replace(self.header, state=state)
        if self._trial_lines:
            if _serialize_header(self.header) != self._header_line:
                with wrap_storage_errors(self.path):
                    self._rewrite_file(self._trial_lines)
            self._queue_backup()

    def flush(self, *, retry: bool = True) -> None:
        """Wait for the backup, with retries on an object store if `retry`. Raises `StorageError` if it fails."""
        if self._needs_backup:
            self._queue_backup()
        is_remote = self._backup_file and not self._backup_file.local_path
        if error := self._backup_queue.drain(_BACKUP_TIMEOUT_SECONDS if retry and is_remote else 0):
            self._needs_backup = True
            raise error

    def _queue_backup(self) -> None:
        self._needs_backup = False
        if self._backup_file:
            lines = [_serialize_header(self.header), *self._trial_lines.values()]
            self._backup_queue.put("journal", functools.partial(_write_lines, self._backup_file, lines))

    def _append_line(self, line: bytes) -> None:
        with self.path.open("ab") as file:
            file.truncate(self._valid_length)
            file.write(line + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self._valid_length += len(line) + 1

    def _rewrite_file(self, trial_lines: Mapping[int, bytes]) -> None:
        """Replace the file atomically by the current header and one line per trial."""
        if self._should_archive:
            shutil.copyfile(self.path, self.path.with_name(_get_archive_name(self.header)))
            self._should_archive = False
        header_line = _serialize_header(self.header)
        content = _join_lines([header_line, *trial_lines.values()])
        Location.from_path(self.path).write_bytes(content)
        self._header_line, self._is_header_current = header_line, True
        self._valid_length, self._stale_line_count = len(content), 0


def read_journal(directory: Path) -> tuple[JournalHeader, list[Trial]] | None:
    """Return the header and trials of the study in `directory` as they are stored, or None if it has no journal.

    It needs no lock. Raises `UniRankError` if the journal is corrupt or has a newer format.
    """
    path = directory / _JOURNAL_FILE
    lines = _split_lines(path.read_bytes()) if path.exists() else []
    return _parse_lines(path, lines) if lines else None


def read_journals(
    studies_directory: Path, predicate: Callable[[StudyDefinition], bool] = lambda _: True
) -> Iterator[tuple[str, JournalHeader, list[Trial]]]:
    """Yield the name, header and trials of each readable study in `studies_directory` that satisfies `predicate`."""
    for path in sorted(studies_directory.glob(f"*/{_JOURNAL_FILE}")):
        with contextlib.suppress(UniRankError, OSError), path.open("rb") as file:
            header_line = file.readline()
            if predicate(_parse_lines(path, [header_line])[0].definition):
                yield path.parent.name, *_parse_lines(path, [header_line, *_split_lines(file.read())])


def get_database_backup(backup_directory: Location, header: JournalHeader) -> Location:
    """Return the file in `backup_directory` to which the MLflow records of the study with `header` are exported."""
    return backup_directory / f"mlflow-{header.id}.db"


def restore_latest_journal(
    directory: Path, backup_directory: Location, home_id: str | None = None, study_id: str | None = None
) -> tuple[JournalHeader, list[Trial]] | None:
    """Put the newest copy of a study's journal into `directory`. The caller must hold the study's lock.

    If several homes have created a study of this name, `directory` keeps the one that it has, or else gets the newest.

    Args:
        directory: The study's directory in the home.
        backup_directory: Its directory in the storage.
        home_id: The id of the home, whose own study takes precedence.
        study_id: Selects one of the studies of this name.

    Returns:
        The journal's header and trials, or None if no such journal is readable.
    """
    local_file, copies = _read_copies(directory, backup_directory)
    study_ids = [study_id] if study_id else [header.id for header in _select_studies(copies, home_id)]
    local_id = copies[local_file].header.id if local_file in copies else None
    study_ids = [local_id] if local_id and local_id in study_ids else study_ids[:1]
    files = [file for file, copy in copies.items() if copy.header.id in study_ids]
    if not files:
        return None
    latest_file = max(files, key=lambda file: max((trial.updated_at for trial in copies[file].trials), default=0))
    header, trials, lines = copies[latest_file]
    if latest_file != local_file:
        with wrap_storage_errors(local_file):
            if local_file.exists() and local_id != header.id:
                local_file.copy_to(local_file.parent / _get_archive_name(header))
        _write_lines(local_file, lines)
    return header, trials


def list_named_studies(directory: Path, backup_directory: Location, home_id: str | None) -> list[JournalHeader]:
    """Return the headers of the studies that a name can mean, with the arguments of `restore_latest_journal`."""
    return _select_studies(_read_copies(directory, backup_directory)[1], home_id)


class _JournalCopy(NamedTuple):
    header: JournalHeader
    trials: list[Trial]
    lines: list[bytes]


def _read_copies(directory: Path, backup_directory: Location) -> tuple[Location, dict[Location, _JournalCopy]]:
    """Return the home's journal file, and the content of each readable journal in the home and the backup."""
    local_file, copies = Location.from_path(directory / _JOURNAL_FILE), {}
    with wrap_storage_errors(backup_directory, "read"):
        backup_files = [file for file in backup_directory.list_children() if file.name.endswith(".jsonl")]
        for file in [local_file] * local_file.exists() + backup_files:
            with contextlib.suppress(CorruptJournalError):  # an intact copy replaces it
                if lines := _split_lines(file.read_bytes()):
                    copies[file] = _JournalCopy(*_parse_lines(file, lines), lines)
    return local_file, copies


def _select_studies(copies: Mapping[Location, _JournalCopy], home_id: str | None) -> list[JournalHeader]:
    headers = sorted((copy.header for copy in copies.values()), key=lambda header: -header.created_at)
    return select_current_studies(headers, lambda header: header.home_id, home_id)


def _get_archive_name(successor: JournalHeader) -> str:
    """Return a new file name for the journal that the one with the header `successor` replaces."""
    return f"journal-before-{successor.id}-{uuid.uuid4().hex[:6]}.jsonl"


def _migrate_trials(
    name: str, stored_definition: StudyDefinition, stored_trials: list[Trial], definition: StudyDefinition
) -> dict[int, Trial]:
    stored_definition, trials = migrate_study(stored_definition, stored_trials, definition.models)
    if differences := stored_definition.list_differences(definition):
        reuse_note = " (finished runs that still apply are reused)" if definition.spec.is_multi_seed else ""
        raise UniRankError(
            f"The study '{name}' exists, and differs in: {', '.join(differences)}.\nContinue it as recorded with "
            f"`unirank resume {name}`, choose another --name{reuse_note}, or replace it with --fresh."
        )
    return {trial.number: trial for trial in trials}


def _serialize_header(header: JournalHeader) -> bytes:
    return _HEADER_ADAPTER.dump_json(header, by_alias=True)


def _serialize_trial(trial: Trial) -> bytes:
    return _TRIAL_ADAPTER.dump_json(trial, by_alias=True)


def _parse_lines(path: Path | Location, lines: list[bytes]) -> tuple[JournalHeader, list[Trial]]:
    try:
        check_format_version(path, json.loads(lines[0])["format_version"], FORMAT_VERSION)
        trials = {trial.number: trial for trial in map(_TRIAL_ADAPTER.validate_json, lines[1:])}
        return _HEADER_ADAPTER.validate_json(lines[0]), list(trials.values())
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptJournalError(f"{path} is corrupt.\nStart the study from scratch with --fresh.") from error


def _write_lines(file: Location, lines: list[bytes]) -> None:
    with wrap_storage_errors(file):
        file.write_bytes(_join_lines(lines))


def _split_lines(content: bytes) -> list[bytes]:
    """Return the complete lines. A crash can leave a partial one at the end."""
    return content.split(b"\n")[:-1]


def _join_lines(lines: Iterable[bytes]) -> bytes:
    return b"\n".join([*lines, b""])
