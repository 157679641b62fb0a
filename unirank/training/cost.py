"""A model's parameters, FLOPs and activation memory, counted on the meta device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from unirank.data.schema import Schema
from unirank.layers.embeddings import Inputs, Layout
from unirank.models.base import Model
from unirank.models.registry import wrap_model_errors
from unirank.training.recipe import Recipe


@dataclass(frozen=True)
class Cost:
    """The size of a model and its cost per sample."""

    dense_parameters: int
    nominal_dense_parameters: int  # including those that the published model allocates but never reads
    embedding_parameters: int
    flops: int  # of one sample's forward pass, with a full history that shares no event with another
    nominal_flops: int  # the same, without the optimizations that leave the result unchanged
    activation_bytes: int  # that such a sample saves for the backward pass, in float32

    @property
    def optimizer_bytes(self) -> int:
        """The size of Adagrad's squared gradient sums, and of two moments of the dense weights."""
        return 4 * (self.embedding_parameters + 2 * self.dense_parameters)

    @property
    def state_bytes(self) -> int:
        """The size of the optimizer state, the weights and the dense gradients."""
        return 2 * self.optimizer_bytes

    def estimate_seconds(self, samples: float, steps: float, *, gpu: bool, threads: int) -> float:
        """Return one worker's uncompiled training time for `samples` in `steps`, on a `gpu` or on CPU `threads`.

        The throughput constants are rounded measurements from benchmarks/training.py.
        """
        if gpu:
            return max(samples * self.flops / 2.5e13, steps * 0.016)
        return (
            samples * (self.flops / 1e11 + self.activation_bytes / 2e9) + steps * self.dense_parameters / 5e8
        ) / threads + steps * 0.005


def measure_cost(recipe: Recipe, schema: Schema) -> Cost:
    """Return the cost of `recipe` on `schema`. Raises `UniRankError` if the model can't be built or traced."""
    model = recipe.build_meta_model(schema)
    flops, activation_bytes = _measure_sample_cost(recipe, model, model.layout.length)
    return Cost(
        dense_parameters=model.dense_parameters,
        nominal_dense_parameters=model.dense_parameters + model.count_dead_parameters(),
        embedding_parameters=model.layout.embedding_parameters,
        flops=flops,
        nominal_flops=flops + 2 * model.count_saved_macs(),
        activation_bytes=activation_bytes,
    )


def measure_run_activation_bytes(recipe: Recipe, schema: Schema) -> int:
    """Return the activation bytes per sample of `recipe` on `schema`, in a run of `run_length` consecutive samples.

    Each window of a run starts one event after the previous window, so they share most of their events.
    """
    model, run_length = recipe.build_meta_model(schema), recipe.training.run_length
    length = model.layout.length
    return _measure_sample_cost(recipe, model, min(math.ceil((length + run_length - 1) / run_length), length))[1]


def _measure_sample_cost(recipe: Recipe, model: Model, events_per_sample: int) -> tuple[int, int]:
    """Return FLOPs and activation bytes as the difference between two batch sizes, which excludes per-step costs."""
    with wrap_model_errors(recipe.model, "Cannot trace the shapes of"):
        base_flops, base_bytes = _trace_forward(model, 2, events_per_sample)
        flops, activation_bytes = _trace_forward(model, 3, events_per_sample)
    return flops - base_flops, activation_bytes - base_bytes


@torch.enable_grad()
def _trace_forward(model: Model, batch_size: int, events_per_sample: int) -> tuple[int, int]:
    saved_storages: dict[int, torch.UntypedStorage] = {}

    def record_storage(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        saved_storages[id(storage)] = storage
        return tensor

    with (
        sdpa_kernel(SDPBackend.MATH),  # the counter reports 0 FLOPs for fused CPU attention
        torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor),
        FlopCounterMode(display=False) as counter,
    ):
        logits = model(_build_meta_inputs(model.layout, batch_size, 1 + batch_size * events_per_sample))
    if logits.shape != (batch_size, model.layout.tasks):
        raise ValueError(f"it must return {batch_size} × {model.layout.tasks} logits here, not {tuple(logits.shape)}")
    return counter.get_total_flops(), sum(storage.nbytes() for storage in saved_storages.values())


def _build_meta_inputs(layout: Layout, batch_size: int, event_count: int) -> Inputs:
    with torch.device("meta"):
        return Inputs(
            request=torch.empty(batch_size, layout.request_width, requires_grad=True),
            target=torch.empty(batch_size, layout.event_width, requires_grad=True),
            events=torch.empty(event_count, layout.event_width, requires_grad=True),
            history=torch.empty(batch_size, layout.length, dtype=torch.long),
            actions=torch.empty(event_count, dtype=torch.long),
        )
