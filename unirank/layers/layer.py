"""The base class of a model's repeated blocks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from unirank.layers.memory_layout import LayerNorm


class Layer(nn.Module):
    """A module whose activations are recomputed in the backward pass when the `checkpointing` setting is on."""

    checkpointed = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.checkpointed and torch.is_grad_enabled():
            return checkpoint(super().__call__, *args, use_reentrant=False, **kwargs)
        return super().__call__(*args, **kwargs)


def set_checkpointing(model: nn.Module, enabled: bool) -> bool:
    """Set activation checkpointing of every `Layer` in `model` to `enabled`, and return whether there is any."""
    layers = [module for module in model.modules() if isinstance(module, Layer)]
    for layer in layers:
        layer.checkpointed = enabled
    return bool(layers)


class PreNormLayer(Layer):
    """A pre-norm residual block on [..., `width`]: x += mixer(LN(x)), then x += feed_forward(LN(x))."""

    def __init__(self, width: int, mixer: nn.Module, feed_forward: nn.Module) -> None:
        super().__init__()
        self.mixer_norm, self.mixer = LayerNorm(width), mixer
        self.feed_forward_norm, self.feed_forward = LayerNorm(width), feed_forward

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mixer(self.mixer_norm(x))
        return x + self.feed_forward(self.feed_forward_norm(x))
