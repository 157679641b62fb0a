"""The model bundle: a directory with the weights, the codebook, and metadata that identifies the training blocks."""

import functools
import json
from collections.abc import Callable
from pathlib import Path

import torch

from unirank.data.blocks import Dataset
from unirank.datasets.pipeline.codebook import CODEBOOK_DIRECTORY
from unirank.errors import UniRankError
from unirank.scoring.scorer import Scorer
from unirank.serialization import check_format_version, to_stored
from unirank.training.cost import Cost
from unirank.training.hardware import CPU
from unirank.training.ranker import Ranker

FORMAT_VERSION = 1
WEIGHTS_FILE = "weights.pt"
_METADATA_FILE = "model.json"


def write_metadata(directory: Path, dataset: Dataset, cost: Cost) -> None:
    """Write the metadata file of a bundle in `directory`, for a model with `cost` that was trained on `dataset`."""
    metadata = {
        "format_version": FORMAT_VERSION,
        "blocks": str(dataset.directory),
        "fingerprint": dataset.manifest.fingerprint,
        "cost": to_stored(cost),  # measuring it at load time would add a second of torch imports
    }
    (directory / _METADATA_FILE).write_text(json.dumps(metadata))


def open_bundle(
    directory: Path, model: str | None, device: str, find_dataset: Callable[[str, str], Dataset] | None = None
) -> Scorer:
    """Load a bundle as a `Scorer`.

    Args:
        directory: The bundle.
        model: `FILE.py:Class` of a custom model, or None for a built-in one.
        device: `auto`, `cpu` or `gpu`.
        find_dataset: Opens the training blocks, given their recorded path and fingerprint. Without it, histories come
            only from the scorer's input.

    Raises:
        UniRankError: The bundle is corrupt or has a newer format, or `device` is invalid or unavailable.
    """
    try:
        metadata = json.loads((directory / _METADATA_FILE).read_bytes())
        check_format_version(directory / _METADATA_FILE, metadata["format_version"], FORMAT_VERSION)
        blocks_path, fingerprint, cost = metadata["blocks"], metadata["fingerprint"], Cost(**metadata["cost"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UniRankError(
            f"The model in {directory} is incomplete or corrupt.\nTrain it again with --fresh."
        ) from error
    ranker = Ranker.load(directory / WEIGHTS_FILE, _select_device(device), model=model)
    open_dataset = functools.partial(find_dataset, blocks_path, fingerprint) if find_dataset else None
    return Scorer(ranker, directory / CODEBOOK_DIRECTORY, open_dataset, cost)


def _select_device(device: str) -> torch.device:
    if device not in ("auto", "cpu", "gpu"):
        raise UniRankError(f"--device must be auto, cpu or gpu, not '{device}'.")
    if device == "gpu" and not torch.cuda.is_available():
        raise UniRankError("--device is gpu, but no CUDA device is available.\nUse --device cpu.")
    return torch.device("cuda") if device != "cpu" and torch.cuda.is_available() else CPU
