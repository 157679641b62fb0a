"""A model together with its embedding tables, and the file that stores them."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from unirank.data.batches import Batch
from unirank.data.schema import Schema
from unirank.errors import UniRankError
from unirank.layers.embeddings import Embeddings
from unirank.models.registry import list_registered_models
from unirank.serialization import to_stored
from unirank.storage import Location, PathOrUri
from unirank.training.hardware import CPU, autocast, should_use_bf16
from unirank.training.recipe import Recipe
from unirank.training.serialization import read_tensors, write_tensors

FORMAT_VERSION = 1


class Ranker(nn.Module):
    """The model of `recipe` and its embedding tables for `schema`, on `device`.

    The initial weights depend only on the recipe's seed and the device type. The global RNG state is left unchanged.

    Raises:
        UniRankError: If the recipe's settings are invalid for `schema`.
    """

    def __init__(self, recipe: Recipe, schema: Schema, device: torch.device = CPU) -> None:
        super().__init__()
        self.recipe, self.schema, self.device = recipe, schema, device
        self.bf16 = should_use_bf16(recipe.training.precision, device)
        with _fork_seeded_rng(recipe.seed, device):
            self.model = recipe.build_model(schema).to(device)
            self.embeddings = Embeddings(self.model.layout, device)

    @property
    def history_length(self) -> int:
        """The number of history slots that the model reads."""
        return self.model.layout.length

    def forward(self, batch: Batch) -> Tensor:
        """Return the samples × tasks logits of `batch`."""
        inputs, _ = self.embeddings(batch)
        with autocast(self.device, self.bf16):
            return self.model(inputs)

    def save(self, path: PathOrUri) -> None:
        """Write the recipe, schema and weights to `path` atomically. Raises `StorageError` if that fails."""
        stored = {
            "model": self.recipe.model,
            "settings": self.recipe.get_settings(),
            "seed": self.recipe.seed,
            "schema": to_stored(self.schema),
            "weights": self.state_dict(),
        }
        write_tensors(Location.from_path(path), FORMAT_VERSION, stored)

    @classmethod
    def load(cls, path: PathOrUri, device: torch.device = CPU, *, model: str | None = None) -> "Ranker":
        """Return the ranker saved at `path`, on `device` and in evaluation mode.

        Loading never executes code that the file names, so a model from a custom source file must be given as `model`.

        Raises:
            UniRankError: If the file is missing, corrupt or of a newer format, or `model` is required but not given.
        """
        corrupt_message = f"The weights in {path} are missing or corrupt.\nTrain again with --fresh."
        stored = read_tensors(Location.from_path(path), FORMAT_VERSION, corrupt_message)
        if model is None and stored["model"] not in list_registered_models():
            raise UniRankError(f"{path} belongs to the model {stored['model']}.\nPass it as `model` to load it.")
        recipe = Recipe.from_dict(model or stored["model"], stored["settings"], stored["seed"])
        ranker = cls(recipe, Schema.from_dict(stored["schema"]), device)
        ranker.load_state_dict(stored["weights"])
        return ranker.eval()


@contextlib.contextmanager
def _fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the default generators of the CPU and of a CUDA `device`, and restore their states on exit.

    `torch.manual_seed` would also seed every other GPU, which `fork_rng` could restore only by initializing them all.
    """
    cuda_devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(cuda_devices, device_type="cuda"):
        torch.default_generator.manual_seed(int(seed))
        for cuda_device in cuda_devices:
            with torch.cuda.device(cuda_device):
                torch.cuda.manual_seed(seed)
        yield
