"""Optimizers of the dense weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from unirank.layers.linear import PerTokenLinear
from unirank.training.recipe import TrainingSettings

Splitter = Callable[[Tensor], Sequence[Tensor]]  # splits a parameter, or its gradient, into views


class ParameterViews:
    """The views that `splitters` make of parameters, so that an optimizer sees each matrix of a stacked weight."""

    def __init__(self, splitters: dict[Tensor, Splitter]) -> None:
        self._splitters = splitters
        self._views = {parameter: split(parameter.detach()) for parameter, split in splitters.items()}
        self.tensors = [view for views in self._views.values() for view in views]

    def copy_gradients(self) -> None:
        """Copy the parameters' gradients to the views. Call it before every step: autograd and DDP replace `grad`."""
        for parameter, views in self._views.items():
            split = self._splitters[parameter]
            # Clone, because rounding depends on a gradient's offset in DDP's bucket, which differs after a resume.
            gradients = [None] * len(views) if parameter.grad is None else split(parameter.grad.clone())
            for view, gradient in zip(views, gradients, strict=True):
                view.grad = gradient


class DenseOptimizer:
    """Combines `optimizers` that together update each parameter of `model` once, directly or through `views`."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], views: ParameterViews | None = None) -> None:
        self._parameters, self._optimizers = list(model.parameters()), optimizers
        self._views = views or ParameterViews({})

    def step(self) -> None:
        """Take one step of each optimizer."""
        self._views.copy_gradients()
        for optimizer in self._optimizers:
            optimizer.step()

    def zero_grad(self) -> None:
        """Set the gradients of the parameters and their views to None."""
        for tensor in self._parameters + self._views.tensors:
            tensor.grad = None

    @contextmanager
    def allow_capture(self) -> Iterator[None]:
        """Set `capturable` while a CUDA graph captures a step. If it stayed set, torch would warn at other steps."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        for group in groups:
            group["capturable"] = True
        yield
        for group in groups:
            group["capturable"] = False

    def state_dict(self) -> dict[str, Any]:
        """Return the state of all optimizers."""
        return {"optimizers": [optimizer.state_dict() for optimizer in self._optimizers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state` from `state_dict`."""
        for optimizer, optimizer_state in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)


def build_dense_optimizer(model: nn.Module, settings: TrainingSettings) -> DenseOptimizer:
    """Return `settings.optimizer`, with decoupled weight decay, for `model`, which must already be on its device."""
    options: dict[str, Any] = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay}
    if settings.optimizer == "adamw":
        return DenseOptimizer(model, [AdamW(model.parameters(), fused=True, **options)])
    if settings.optimizer == "rmsprop":  # torch's RMSprop has no bias correction, so its first step is 10 times larger
        return DenseOptimizer(model, [AdamW(model.parameters(), betas=(0.0, 0.99), eps=1e-6, fused=True, **options)])

    matrices, vectors = _partition_parameters(model)
    if settings.optimizer == "muon":
        views = ParameterViews(matrices)
        muon = [torch.optim.Muon(views.tensors, adjust_lr_fn="match_rms_adamw", **options)] if matrices else []
        adamw = [AdamW(list(vectors), fused=True, **options)] if vectors else []
        return DenseOptimizer(model, [*muon, *adamw], views)

    import pytorch_optimizer  # slow to import, and needed only by the optimizers below

    if settings.optimizer == "laprop":
        laprop = pytorch_optimizer.LaProp(model.parameters(), betas=(0.9, 0.99), eps=1e-8, **options)
        return DenseOptimizer(model, [laprop])
    if settings.optimizer == "scion":
        views = ParameterViews(matrices | vectors)
        # norm_type=1 chooses each norm by shape. The library's enum for it cannot be loaded with `weights_only`.
        return DenseOptimizer(model, [pytorch_optimizer.SCION(views.tensors, norm_type=1, **options)], views)
    # SOAP updates vectors elementwise, so the vectors of one parameter need not be split.
    views = ParameterViews(matrices | dict.fromkeys(vectors, _flatten_tensor))
    soap = pytorch_optimizer.SOAP(
        views.tensors, betas=(0.9, 0.95), precondition_frequency=2, max_precondition_dim=2048, **options
    )
    return DenseOptimizer(model, [soap], views)


def _partition_parameters(model: nn.Module) -> tuple[dict[Tensor, Splitter], dict[Tensor, Splitter]]:
    """Return splitters of hidden weights into [outputs, inputs] matrices, and of other parameters into vectors."""
    matrices: dict[Tensor, Splitter] = {}
    vectors: dict[Tensor, Splitter] = dict.fromkeys(model.parameters(), _split_rows)
    for module in model.modules():
        if isinstance(module, nn.Linear) and module.out_features > 1:
            matrices[module.weight] = lambda weight: [weight]
        elif isinstance(module, PerTokenLinear) and module.weight.shape[2] > 1:
            matrices[module.weight] = lambda stack: stack.mT.unbind()
        elif isinstance(module, PerTokenLinear):
            vectors[module.weight] = lambda stack: stack[..., 0].unbind()
    return matrices, {parameter: split for parameter, split in vectors.items() if parameter not in matrices}


def _split_rows(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.view(-1, tensor.shape[-1] if tensor.dim() else 1).unbind()


def _flatten_tensor(tensor: Tensor) -> Sequence[Tensor]:
    return [tensor.view(-1)]
