"""Token mixing: a fixed permutation that gives each token one slice of every token."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from unirank.layers.memory_layout import is_token_major


class TokenMixing(nn.Module):
    """Parameter-free token mixing: [B, T, D] -> [B, T, D]. It is its own inverse only if T divides D."""

    source: Tensor | None

    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()
        indices = np.arange(tokens * width).reshape(tokens, width)
        slice_width = math.ceil(width / tokens)
        source = np.concatenate(
            [indices[:, start : start + slice_width].ravel() for start in range(0, width, slice_width)]
        )
        self.register_buffer("source", torch.tensor(source) if width % tokens else None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.source is None and is_token_major(x):
            return x.transpose(0, 1).unflatten(2, (x.shape[1], -1)).transpose(0, 2).flatten(2).transpose(0, 1)
        if self.source is None:
            return x.unflatten(2, (x.shape[1], -1)).transpose(1, 2).flatten(2)
        return x.flatten(1).index_select(1, self.source).view(x.shape)
