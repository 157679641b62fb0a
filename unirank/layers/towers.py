"""Task towers."""

from torch import Tensor, nn

from unirank.layers.linear import PerTokenLinear
from unirank.layers.precision import disable_autocast


class Towers(nn.Module):
    """One MLP per task, with widths C, 128, 64 and 1: [B, C] or [B, K, C] -> logits [B, K].

    Args:
        tasks: K.
        inputs: C.
        dropout: Dropout rate of both hidden layers.
    """

    def __init__(self, tasks: int, inputs: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.first = PerTokenLinear(tasks, inputs, 128, init="ordinary")
        self.second = PerTokenLinear(tasks, 128, 64, init="ordinary")
        self.last = PerTokenLinear(tasks, 64, 1, init="ordinary")
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = self.dropout(self.second(self.dropout(self.first(x).relu())).relu())
        with disable_autocast(x):  # bf16 logits would cause tied scores
            return self.last(x.to(self.last.weight.dtype))[..., 0]
