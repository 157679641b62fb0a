"""A multilayer perceptron."""

from torch import Tensor, nn

from unirank.layers.layer import Layer
from unirank.layers.linear import linear


class DenseLayer(Layer):
    """ReLU(xW + b), or PReLU with a slope per unit, followed by dropout: [B, C] -> [B, D]."""

    def __init__(self, input_width: int, width: int, dropout: float, *, prelu: bool) -> None:
        super().__init__()
        self.linear, self.dropout = linear(input_width, width), nn.Dropout(dropout)
        self.activation = nn.PReLU(width) if prelu else nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.activation(self.linear(x)))


def build_mlp(input_width: int, width: int, depth: int, dropout: float, *, prelu: bool = False) -> nn.Sequential:
    """Return `depth` dense layers that map [B, `input_width`] to [B, `width`], with `dropout` and ReLU or `prelu`."""
    return nn.Sequential(
        *(DenseLayer(size, width, dropout, prelu=prelu) for size in [input_width] + [width] * (depth - 1))
    )
