"""Seeded float64 losses, stored under the declared versions of the training semantics and of each model.

`python -m tests.compatibility.reference_losses` records the cases that have no entry for their current versions.
It never replaces an entry, so a change in behaviour needs a new version.
"""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch

import unirank
from tests.compatibility.support import open_release_datasets
from unirank.models.registry import MODELS, load_model_class
from unirank.training.events import Progress, RoundEnd
from unirank.training.loop import fit
from unirank.training.ranker import Ranker
from unirank.training.recipe import Recipe
from unirank.training.version import TRAINING_VERSION

REFERENCE_PATH = Path(__file__).with_name("reference_losses.json")
RECORD_COMMAND = "python -m tests.compatibility.reference_losses"
SEED = 1
SIZE_SETTINGS = {"width": 16, "depth": 2, "length": 12, "embedding_width": 4}
TRAINING_SETTINGS = {
    "batch_size": 64,
    "data_rounds": 3,
    "optimizer": "adamw",
    "learning_rate": 0.003,
    "embedding_learning_rate": 0.05,
    "weight_decay": 0.01,
    "clip_norm": 0.2,  # low, so that clipping affects the losses
    "run_length": 1,
    "precision": "float32",  # disables autocast, so that tensors keep the default dtype
    "compile": "off",
}


@dataclass(frozen=True)
class Case:
    """One training run. Dropout is left out, because torch's masks depend on the CPU's math library."""

    model: str
    settings: dict = field(default_factory=dict)
    dataset: str = "shop"
    relative_tolerance: float = 1e-9


CASES = {model: Case(model) for model in MODELS} | {
    "rmsprop": Case("rankmixer", {"optimizer": "rmsprop"}),
    "laprop": Case("rankmixer", {"optimizer": "laprop"}),
    # These optimizers compute in bf16 or float32, whatever the dtype of the weights. Between SSE, AVX2 and AVX-512
    # kernels their losses differ by up to 5e-5, 6e-4 and 2e-3, and those of the other cases by about 1e-15.
    "muon": Case("rankmixer", {"optimizer": "muon"}, relative_tolerance=1e-3),
    "scion": Case("rankmixer", {"optimizer": "scion"}, relative_tolerance=5e-3),
    "soap": Case("rankmixer", {"optimizer": "soap"}, relative_tolerance=1e-2),
    "whole-epoch": Case("din", {"data_rounds": 5, "batch_size": 256, "run_length": 4, "micro_batch": 100}),
    "sampled-negatives": Case("din", {"batch_size": 256, "run_length": 2}, dataset="positives"),
}


def get_version_key(case):
    """Return the key of the entry that applies to `case` under the currently declared versions."""
    return f"training {TRAINING_VERSION}, {case.model} {load_model_class(case.model).version}"


def compute_losses(case, datasets):
    """Train `case` in float64 on `datasets[case.dataset]`, and return the mean training loss up to each round's end."""
    dataset = datasets[case.dataset]
    setting_names = {setting.name for setting in unirank.list_settings(case.model)}
    size_settings = {name: value for name, value in SIZE_SETTINGS.items() if name in setting_names}
    recipe = Recipe.resolve(case.model, size_settings | TRAINING_SETTINGS | case.settings, 0, SEED)
    losses, loss_sum, sample_count = [], 0.0, 0

    def record_event(event):
        # The number of updates in a Progress event depends on timing. Their sum up to a round's end does not.
        nonlocal loss_sum, sample_count
        if isinstance(event, Progress):
            loss_sum += event.loss * (event.samples - sample_count)
            sample_count = event.samples
        elif isinstance(event, RoundEnd):
            losses.append(loss_sum / sample_count)
        return True

    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # also for the initial values, whose float32 rounding depends on the CPU
    try:
        fit(Ranker(recipe, dataset.manifest.schema), dataset.manifest, dataset.read, record_event)
    finally:
        torch.set_default_dtype(previous_dtype)
    return losses


def record_missing_losses():
    """Add an entry to `reference_losses.json` for each case that has none under its current versions."""
    references = json.loads(REFERENCE_PATH.read_text())
    with tempfile.TemporaryDirectory() as directory:
        datasets = open_release_datasets(Path(directory))
        for name, case in CASES.items():
            entries, version_key = references.setdefault(name, {}), get_version_key(case)
            if version_key not in entries:
                entries[version_key] = compute_losses(case, datasets)
                print(f"Recorded {name} for {version_key}.")
    REFERENCE_PATH.write_text(json.dumps(references, indent=2) + "\n")


if __name__ == "__main__":
    record_missing_losses()
