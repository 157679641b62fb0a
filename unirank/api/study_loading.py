"""Finds a recorded study in a workspace, for the functions that analyse it."""

from collections.abc import Collection

from unirank.analysis.loader import StoredStudy
from unirank.errors import UniRankError
from unirank.studies.spec import STUDY_SPECS, get_study_spec
from unirank.tracking.reader import RunReader
from unirank.workspace.layout import Workspace

SCALING_KINDS = tuple(kind for kind, spec in STUDY_SPECS.items() if spec.fits_scaling_laws)


def open_reader(workspace: Workspace) -> RunReader:
    """Return a reader of the MLflow records of `workspace`, after restoring any studies from its storage."""
    if workspace.backup_directory:
        from unirank.studies.store.recovery import restore_studies  # imports torch and Ray

        restore_studies(workspace)
    return RunReader(workspace.home, workspace.artifacts_directory)


def load_study(name_or_run_id: str, workspace: Workspace, kinds: Collection[str] = ()) -> StoredStudy:
    """Load the study with `name_or_run_id` from `workspace`.

    Raises:
        UniRankError: If there is no such study, it has no finished run, or `kinds` is given and excludes its type.
    """
    reader = open_reader(workspace)
    parent = reader.get_study(name_or_run_id)
    kind = parent.tags["kind"]
    if kinds and kind not in kinds:
        raise UniRankError(
            f"'{name_or_run_id}' is a {kind} study, but a {' or '.join(kinds)} study is required."
            "\n`unirank report` accepts every study type."
        )
    return StoredStudy.from_parent(reader, parent, is_multi_seed=get_study_spec(kind).is_multi_seed)
