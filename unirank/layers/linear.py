"""Linear layers with the benchmark's initialization: shared ones, and ones with separate weights for each token."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from unirank.layers.memory_layout import prepare_operand

Init = Literal["stack", "ordinary"]


def linear(inputs: int, outputs: int, *, bias: bool = True) -> nn.Linear:
    """Return an `nn.Linear(inputs, outputs, bias)` with Xavier normal weights and a zero bias."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.xavier_normal_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class PerTokenLinear(nn.Module):
    """A separate linear map for each token: [B, T, C] -> [B, T, O]. An input [B, C] is broadcast to all tokens.

    Args:
        tokens: T.
        inputs: C.
        outputs: O.
        init: `ordinary` is Xavier normal for each matrix. `stack` is Xavier uniform on the stacked [T, C, O] weight,
            which is about 13 times smaller. The published results depend on it.
        bias: Whether each token has a bias.
        pruned_from: The token count before pruning, if any. The `stack` scale falls with the token count, so a pruned
            layer is initialized at the scale of the unpruned one.
    """

    def __init__(
        self, tokens: int, inputs: int, outputs: int, *, init: Init, bias: bool = True, pruned_from: int = 0
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(tokens, inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(tokens, outputs)) if bias else None
        if init == "stack":
            bound = math.sqrt(6 / (outputs * (inputs + (pruned_from or tokens))))
            nn.init.uniform_(self.weight, -bound, bound)
        else:
            nn.init.normal_(self.weight, std=math.sqrt(2 / (inputs + outputs)))

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu:
            return self._forward_on_cpu(x)
        token_major = x.expand(len(self.weight), -1, -1) if x.dim() == 2 else x.transpose(0, 1)
        y = torch.bmm(token_major, self.weight)
        if self.bias is not None:
            y = y + self.bias[:, None].to(y.dtype)
        return y.transpose(0, 1)

    def _forward_on_cpu(self, x: Tensor) -> Tensor:
        """CPU kernels need contiguous operands, so copy `x` once and not once per matmul and per token."""
        if x.dim() == 2:
            concatenated_weight = prepare_operand(self.weight.transpose(0, 1)).flatten(1)  # [C, T×O]
            if self.bias is None:
                y = x @ concatenated_weight
            else:
                y = torch.addmm(self.bias.flatten(), x, concatenated_weight)
            return y.unflatten(1, (len(self.weight), -1))
        x = prepare_operand(x.transpose(0, 1))
        y = torch.bmm(x, self.weight) if self.bias is None else torch.baddbmm(self.bias[:, None], x, self.weight)
        return y.transpose(0, 1)


def build_learned_tokens(count: int, width: int) -> nn.Parameter:
    """Return a [`count`, `width`] parameter, uniform on ±√(6 / (width × (count + 1)))."""
    bound = math.sqrt(6 / (width * (count + 1)))
    return nn.Parameter(torch.empty(count, width).uniform_(-bound, bound))
