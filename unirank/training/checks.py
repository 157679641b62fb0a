"""Checks that every ranking model must pass, whether built-in or custom."""

from collections.abc import Mapping

import torch
from torch import Tensor

from unirank.data.schema import Field, Schema, Task
from unirank.layers.embeddings import Inputs, Layout
from unirank.layers.layer import set_checkpointing
from unirank.models.base import Model
from unirank.models.registry import resolve_model_name
from unirank.training.recipe import Recipe

SCHEMA = Schema(
    user=(Field("user_id", 12), Field("age", 4), Field("interests", 6, slots=3)),
    context=(Field("hour", 5),),
    item=(Field("item_id", 30), Field("genre", 4)),
    tasks=(Task("click"), Task("like"), Task("buy", delayed=True)),
)
_EVENT_COUNT = 12


def check_model(model: str, settings: Mapping[str, object] | None = None, *, compiled: bool = False) -> None:
    """Check that a model with random weights has all of these properties.

    - It returns one finite logit per task, also for an empty history, and in float32 under bf16.
    - A score depends neither on the other samples, nor on the padding values, nor on how events are shared.
    - Every parameter gets a finite, non-zero gradient.
    - Activation checkpointing changes neither scores nor gradients.

    Args:
        model: The model's name, or `FILE.py:Class`.
        settings: Settings that override the defaults.
        compiled: Whether to check too that `torch.compile` changes neither scores nor gradients.

    Raises:
        AssertionError: If a property does not hold.
        UniRankError: If `model` or `settings` is invalid.
    """
    network = randomize_weights(Recipe.resolve(resolve_model_name(model), settings or {}, 0).build_model(SCHEMA)).eval()
    length = network.layout.length
    inputs = build_random_inputs(network.layout, [length, 0, length // 2, 1, length, length - 1] * 3)
    logits, gradients = _run_backward(network, inputs)
    expected_shape = (len(inputs.target), len(SCHEMA.tasks))
    _assert_true(logits.shape == expected_shape, f"must return B × K logits, not {logits.shape}")
    _assert_true(logits.isfinite().all(), "gives a score that is not finite; check that it handles an empty history")
    for name, gradient in gradients.items():
        _assert_true(gradient.isfinite().all(), f"gives '{name}' a gradient that is not finite")
        _assert_true(gradient.abs().max() > 1e-13, f"gives '{name}' no gradient; remove unused parameters")

    for row in range(4):
        sample = inputs._replace(
            request=inputs.request[[row]], target=inputs.target[[row]], history=inputs.history[[row]]
        )
        _assert_close(network(sample)[0], logits[row], "lets a score depend on the other samples of its batch")
    noisy_padding = inputs._replace(events=torch.cat([torch.randn_like(inputs.events[:1]), inputs.events[1:]]))
    _assert_close(network(noisy_padding), logits, "lets padding affect a score; use `inputs.mask`")
    history = torch.arange(1, inputs.history.numel() + 1).view_as(inputs.history) * inputs.mask
    indices = torch.nn.functional.pad(inputs.history.flatten(), (1, 0))
    unshared = inputs._replace(events=inputs.events[indices], actions=inputs.actions[indices], history=history)
    _assert_close(network(unshared), logits, "lets a score depend on which samples share an event")

    set_checkpointing(network, True)
    _assert_close(_run_backward(network, inputs), (logits, gradients), "changes under activation checkpointing")
    set_checkpointing(network, False)

    float32_inputs = Inputs._make(tensor.float() if tensor.is_floating_point() else tensor for tensor in inputs)
    network.float()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        autocast_logits = network(float32_inputs)
    _assert_true(autocast_logits.dtype == torch.float32, "must return float32 logits under bf16, or scores will tie")
    autocast_logits.sum().backward()
    if compiled:
        torch.compiler.reset()
        eager_result = _run_backward(network, float32_inputs)
        network.compile(fullgraph=True)
        _assert_close(_run_backward(network, float32_inputs), eager_result, "changes when compiled", tolerance=2e-3)


def randomize_weights(model: Model, seed: int = 0) -> Model:
    """Convert `model` to float64, add noise from `seed` to every weight in place, and return it.

    Initial weights are often zero, one or very small, which would hide errors.
    """
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.double().parameters():
            noise = torch.randn(parameter.shape, generator=generator, dtype=torch.float64)
            parameter.add_(noise * 0.5 / max(parameter.shape[-2:], default=1) ** 0.5)
    return model


def build_random_inputs(layout: Layout, history_lengths: list[int], seed: int = 0) -> Inputs:
    """Return float64 inputs for `layout`, sampled with `seed`, whose histories have `history_lengths` and overlap."""
    generator, batch_size = torch.Generator().manual_seed(seed), len(history_lengths)
    shapes = [(batch_size, layout.request_width), (batch_size, layout.event_width), (_EVENT_COUNT, layout.event_width)]
    request, target, events = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes)
    events[0] = 0
    mask = torch.arange(layout.length - 1, -1, -1) < torch.tensor(history_lengths)[:, None]
    history = torch.randint(1, _EVENT_COUNT, mask.shape, generator=generator) * mask
    actions = torch.arange(_EVENT_COUNT) % len(layout.schema.actions) + (torch.arange(_EVENT_COUNT) > 0)
    return Inputs(request.requires_grad_(), target.requires_grad_(), events.requires_grad_(), history, actions)


def _run_backward(network: Model, inputs: Inputs) -> tuple[Tensor, dict[str, Tensor]]:
    logits = network(inputs)
    output_gradient = torch.arange(logits.numel()).cos().view_as(logits).to(logits.dtype)
    parameters = dict(network.named_parameters())
    gradients = torch.autograd.grad(logits, list(parameters.values()), output_gradient, materialize_grads=True)
    return logits, dict(zip(parameters, gradients, strict=True))


def _assert_true(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(f"The model {message}.")


def _assert_close(actual: object, expected: object, message: str, tolerance: float = 1e-8) -> None:
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, msg=lambda details: f"The model {message}.\n{details}"
    )
