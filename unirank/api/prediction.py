"""`load` and `predict`: scoring new rows with a stored model."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from unirank.data.blocks import Dataset, verify_codebook
from unirank.datasets.pipeline.codebook import CODEBOOK_DIRECTORY
from unirank.errors import UniRankError
from unirank.models.registry import resolve_model_name
from unirank.scoring.bundle import open_bundle
from unirank.scoring.output import check_output_path, write_rows
from unirank.scoring.scorer import SCORE_PREFIX, Scorer
from unirank.storage import Location, PathOrUri
from unirank.tracking.client import get_local_database
from unirank.tracking.model import fetch_model, find_local_bundle, log_model
from unirank.tracking.reader import RunReader
from unirank.workspace.layout import Workspace


@dataclass(frozen=True)
class PredictResult:
    """The file that `predict` wrote."""

    path: Location
    rows: int  # the row count
    columns: list[str]  # the score columns that were added

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `--json`."""
        return {"path": str(self.path), "rows": self.rows, "columns": self.columns}


def load(
    run_id: str,
    *,
    model: str | None = None,
    device: str = "auto",
    home: PathOrUri | None = None,
    storage: PathOrUri | None = None,
) -> Scorer:
    """Load a stored model.

    Args:
        run_id: An MLflow run id, or the name of a study, which selects its best trial.
        model: `FILE.py:Class` of a custom model. It is required for one, because loading never runs stored code.
        device: `auto`, `cpu` or `gpu`.
        home: The directory of the MLflow database. The default is `UNIRANK_HOME`, or else `~/.unirank`.
        storage: The directory or URI of the blocks and artifacts. The default is `home`.

    Returns:
        A `Scorer`, whose `score` method takes raw rows.

    Raises:
        UniRankError: `run_id` is unknown or has no model, the model is corrupt, or `device` is unavailable.
    """
    workspace = Workspace.from_options(home, storage)
    download_directory = tempfile.TemporaryDirectory(prefix="unirank-")
    bundle = _find_bundle(workspace, run_id, Path(download_directory.name))
    find_dataset = functools.partial(_open_training_dataset, workspace)
    scorer = open_bundle(bundle, model and resolve_model_name(model), device, find_dataset)
    scorer.resources.enter_context(download_directory)
    return scorer


def predict(
    run_id: str, events: Any, out: PathOrUri, *, history: Any = None, score_prefix: str = SCORE_PREFIX, **options: Any
) -> PredictResult:
    """Write the rows of `events` to a file, with a `score_TASK` column per task.

    Args:
        run_id: An MLflow run id, or the name of a study, which selects its best trial.
        events: A file, a pandas DataFrame or an Arrow table, in the format of the training log.
        out: The output file: `.csv` or `.tsv`, optionally with `.gz`, or `.parquet`.
        history: Past events, in any form that `events` takes. The default is the model's training blocks.
        score_prefix: The name of a score column is this prefix followed by the task's name.
        **options: The keyword arguments of `load`.

    Returns:
        The output's path, row count and score columns.

    Raises:
        UniRankError: `out` has another suffix, the file, directory or glob of an input covers `out`, or `load` or
            `Scorer.score` fails.
    """
    output_file = Location.from_path(out)
    check_output_path(output_file, {"--events": events, "--history": history})
    scorer = load(run_id, **options)
    score_columns = scorer.get_score_columns(score_prefix)
    with scorer.resources:
        rows, scores = scorer.compute_scores(events, history, new_columns=score_columns)
    for name, task_scores in zip(score_columns, scores.T, strict=True):
        rows = rows.append_column(name, pa.array(task_scores))
    write_rows(rows, output_file)
    return PredictResult(output_file, len(rows), score_columns)


def log_run_model(workspace: Workspace, run_id: str, weights: PathOrUri, dataset: Dataset) -> None:
    """Log `weights`, trained on `dataset`, as the MLflow model of `run_id` in `workspace`, or raise `UniRankError`.

    Nothing is logged for imported blocks: they have no codebook, so their models cannot encode raw rows.
    """
    if (dataset.directory / CODEBOOK_DIRECTORY).exists():
        verify_codebook(dataset.directory / CODEBOOK_DIRECTORY)
        reader = RunReader(workspace.home, workspace.artifacts_directory)
        log_model(reader, run_id, Location.from_path(weights), dataset)


def _find_bundle(workspace: Workspace, name: str, download_directory: Path) -> Path:
    # With a separate storage, the local database may lack what other machines have recorded.
    database = None if workspace.backup_directory else get_local_database(workspace.home)
    if bundle := find_local_bundle(name, workspace.artifacts_directory, database):
        return bundle
    from unirank.studies.store.recovery import restore_studies  # slow to import, and a local bundle doesn't need it

    restore_studies(workspace)
    return fetch_model(RunReader(workspace.home, workspace.artifacts_directory), name, download_directory)


def _open_training_dataset(workspace: Workspace, recorded_path: str, fingerprint: str) -> Dataset:
    if dataset := workspace.find_dataset(Location(recorded_path), fingerprint):
        return dataset
    raise UniRankError(
        f"The training blocks, which hold the histories, are no longer in {recorded_path}."
        "\nPrepare the dataset again, or pass --history."
    )
