"""Logging a model bundle as an MLflow model, and finding it again.

Stored MLflow models name this module and `_load_pyfunc`, so neither can be moved or renamed.
"""

from __future__ import annotations

import importlib.metadata
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unirank.data.blocks import Dataset
from unirank.datasets.pipeline.codebook import CODEBOOK_DIRECTORY, Codebook
from unirank.errors import UniRankError
from unirank.scoring.bundle import WEIGHTS_FILE, open_bundle, write_metadata
from unirank.scoring.inputs import InputFormat
from unirank.scoring.scorer import Scorer
from unirank.storage import Location
from unirank.tracking.reader import RunReader, is_run_id
from unirank.tracking.schema import TAG_PREFIX, decode_tags
from unirank.tracking.sqlite import WINNER_TAG, find_best_run_id
from unirank.training.cost import Cost

if TYPE_CHECKING:
    import pandas as pd

_MODEL_ARTIFACT = "model"
_BUNDLE_DIRECTORY = "bundle"
_BUNDLE_ARTIFACT = f"{_MODEL_ARTIFACT}/data/{_BUNDLE_DIRECTORY}"
_MODEL_URI_TAG = "unirank.model_uri"
# UniRank itself is omitted, because this project does not own that name on PyPI.
_REQUIREMENTS = ("duckdb", "numpy", "pandas", "pyarrow", "pydantic", "torch")


def log_model(reader: RunReader, run_id: str, weights: Location, dataset: Dataset) -> None:
    """Log a trained model as `runs:/RUN_ID/model` and make it its study's model, unless the run already has one.

    Args:
        reader: The connection to MLflow.
        run_id: The trial's run.
        weights: The trial's weights file.
        dataset: The training data, which must have a codebook.

    Raises:
        UniRankError: MLflow or the artifact storage fails.
    """
    client = reader.client
    with reader.wrap_errors("log the model"):
        tags = client.get_run(run_id).data.tags
        if _MODEL_URI_TAG in tags:
            return
        cost = Cost(**decode_tags({"cost": tags[f"{TAG_PREFIX}cost"]})["cost"])
        with (
            tempfile.TemporaryDirectory() as temp_directory,
            (dataset.directory / CODEBOOK_DIRECTORY).open_local_copy() as codebook_directory,
        ):
            model_directory = _save_pyfunc(Path(temp_directory), Codebook.read(codebook_directory), dataset, cost)
            client.log_artifacts(run_id, str(model_directory), _MODEL_ARTIFACT)
            client.log_artifacts(run_id, str(codebook_directory), f"{_BUNDLE_ARTIFACT}/{CODEBOOK_DIRECTORY}")
            if not _hardlink_weights(weights, reader.find_local_artifact(run_id, _BUNDLE_ARTIFACT)):
                with weights.open_local_copy() as weights_path:
                    symlink = Path(temp_directory) / WEIGHTS_FILE
                    symlink.symlink_to(weights_path)  # sets the artifact's file name without another copy
                    client.log_artifact(run_id, str(symlink), _BUNDLE_ARTIFACT)
        client.set_tag(tags["mlflow.parentRunId"], WINNER_TAG, run_id)
        client.set_tag(run_id, _MODEL_URI_TAG, f"runs:/{run_id}/{_MODEL_ARTIFACT}")


def find_local_bundle(name: str, artifact_root: Location, database: Path | None) -> Path | None:
    """Look for a bundle on the local disk without importing MLflow, which takes seconds.

    Args:
        name: A run id or a study name.
        artifact_root: The root directory of the runs' artifacts.
        database: An up-to-date MLflow SQLite file. Without one, a study name is never found.

    Returns:
        The bundle's directory, or None if `fetch_model` has to find it.
    """
    run_id = name if is_run_id(name) else database and database.exists() and find_best_run_id(database, name)
    if not run_id or not artifact_root.local_path:
        return None
    bundle = artifact_root.local_path / run_id / "artifacts" / _BUNDLE_ARTIFACT
    return bundle if (bundle / WEIGHTS_FILE).exists() else None  # the weights are written last


def fetch_model(reader: RunReader, name: str, download_directory: Path) -> Path:
    """Return the local directory of a bundle, downloading it if necessary.

    Args:
        reader: The connection to MLflow.
        name: A run id, or the name of a study, which selects its best trial.
        download_directory: Where to download a bundle that is not on the local disk.

    Raises:
        UniRankError: `name` is unknown or has no model, or the download fails.
    """
    run = reader.find_run(name) or reader.get_study(name)
    if "model_uri" not in run.tags and "winner" not in run.tags:
        raise UniRankError(
            f"{name} has no model. Only `train` and the best trial of `tune` store one, and only for raw logs."
            + (f"\nTrain it with: {run.tags['command']}" if "command" in run.tags else "")
        )
    run_id = run.tags.get("winner", run.id)
    if bundle := reader.find_local_artifact(run_id, _BUNDLE_ARTIFACT):
        return bundle
    with reader.wrap_errors(f"read the model of run {run_id}"):
        is_local = reader.client.get_run(run_id).info.artifact_uri.startswith(("/", "file:"))
        destination = None if is_local else str(download_directory)
        return Path(reader.client.download_artifacts(run_id, _BUNDLE_ARTIFACT, destination))


def _hardlink_weights(weights: Location, bundle: Path | None) -> bool:
    """Hard-link `weights` into `bundle`, and return whether that worked. Neither path is ever written again."""
    if not (weights.local_path and bundle):
        return False
    (bundle / WEIGHTS_FILE).unlink(missing_ok=True)
    try:
        (bundle / WEIGHTS_FILE).hardlink_to(weights.local_path)
    except OSError:  # another file system, or one without hard links
        return False
    return True


def _save_pyfunc(directory: Path, codebook: Codebook, dataset: Dataset, cost: Cost) -> Path:
    """Save an MLflow model under `directory`, without the weights and the codebook, and return its path."""
    from mlflow import pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, Schema

    # Required columns come last, so that they override optional ones of the same name.
    columns = sorted(InputFormat(codebook.log).table.columns, key=lambda column: not column.optional)
    is_required = {column.display_name: not column.optional for column in columns}
    # `AnyType`, because ids, timestamps and flags each have several valid representations.
    inputs = [ColSpec(AnyType(), name, required=required) for name, required in is_required.items()]
    outputs = [ColSpec("double", f"score_{task}") for task in codebook.schema.task_names]
    (directory / _BUNDLE_DIRECTORY).mkdir()
    write_metadata(directory / _BUNDLE_DIRECTORY, dataset, cost)
    with warnings.catch_warnings(action="ignore"):  # MLflow recommends an input example
        pyfunc.save_model(
            directory / _MODEL_ARTIFACT,
            loader_module=__name__,
            data_path=str(directory / _BUNDLE_DIRECTORY),
            signature=ModelSignature(Schema(list(inputs)), Schema(list(outputs))),
            pip_requirements=[
                f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in _REQUIREMENTS
            ],
            model_config={"model": None, "device": "auto"},
        )
    return directory / _MODEL_ARTIFACT


class _PyfuncModel:
    """Adapts a `Scorer` to MLflow's pyfunc interface."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer

    def predict(self, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Return the `score_TASK` columns for each row of `model_input`. `params` is ignored."""
        import pandas as pd

        _, scores = self.scorer.compute_scores(model_input)
        index = None if self.scorer.expands_rows else model_input.index
        return pd.DataFrame(scores, index=index, columns=pd.Index(self.scorer.score_columns))


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> _PyfuncModel:
    """Load the bundle at `path`. MLflow calls this function by name."""
    config = model_config or {}
    return _PyfuncModel(open_bundle(Path(path), config.get("model"), config.get("device", "auto")))
