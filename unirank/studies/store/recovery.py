"""Restoring into this home the records that other machines backed up in the storage."""

import dataclasses

from filelock import FileLock, Timeout

from unirank.storage import Location, wrap_storage_errors
from unirank.studies.records import Trial
from unirank.studies.store.journal import JournalHeader, get_database_backup, restore_latest_journal
from unirank.studies.store.mlflow_records import build_all_records
from unirank.tracking.client import connect_mlflow, get_local_database
from unirank.tracking.homes import get_home_id
from unirank.tracking.sqlite import merge_study
from unirank.tracking.tracker import Tracker
from unirank.workspace.layout import Workspace


def restore_studies(workspace: Workspace, name_prefix: str = "", study_id: str | None = None) -> None:
    """Update the home of `workspace` from the backup of each study whose name starts with `name_prefix`.

    Records that are newer in the home are kept. `study_id` selects one of several studies that are named exactly
    `name_prefix`. Raises `StorageError` if the storage can't be read.
    """
    if not workspace.backup_directory:
        return
    with wrap_storage_errors(workspace.backup_directory, "read"):
        backups = workspace.backup_directory.list_children()
    for backup in backups:
        if backup.name.startswith(name_prefix) and not backup.name.startswith("."):
            workspace.studies_directory.mkdir(exist_ok=True)
            try:
                with FileLock(workspace.studies_directory / f".{backup.name}.lock", timeout=0):
                    _restore_study(workspace, backup, study_id if backup.name == name_prefix else None)
            except Timeout:
                continue  # the study is running in this home, so no backup is newer


def _restore_study(workspace: Workspace, backup: Location, study_id: str | None) -> None:
    journal = restore_latest_journal(
        workspace.studies_directory / backup.name, backup, get_home_id(workspace.home), study_id
    )
    if not (database := get_local_database(workspace.home)):
        return
    with wrap_storage_errors(backup, "read"):
        exports = [file for file in backup.list_children() if file.name.endswith(".db")]
    for export in exports:
        merge_study(database, connect_mlflow(workspace.home, workspace.artifacts_directory)[1], export)
    if journal and get_database_backup(backup, journal[0]) not in exports:
        _replay_journal(workspace, backup.name, *journal)


def _replay_journal(workspace: Workspace, name: str, header: JournalHeader, trials: list[Trial]) -> None:
    """Rebuild the MLflow runs of a study that logged to another tracking server."""
    trials = [dataclasses.replace(trial, state="interrupted") if trial.is_pending else trial for trial in trials]
    has_pending_trials = any(trial.is_pending for trial in trials)
    tracker = Tracker(workspace.home, workspace.artifacts_directory, header.id)
    for record in build_all_records(name, header, "interrupted" if has_pending_trials else "finished", trials):
        tracker.write_run(record)
    tracker.delete_runs_except([trial.attempt_id for trial in trials])
    tracker.flush()
