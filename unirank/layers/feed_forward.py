"""Feed-forward networks, with separate weights for each token or with shared weights."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F

from unirank.layers.linear import Init, PerTokenLinear, linear
from unirank.layers.memory_layout import apply_rowwise


def build_token_linear(
    tokens: int | None, inputs: int, outputs: int, init: Init = "stack", *, bias: bool = True, pruned_from: int = 0
) -> nn.Module:
    """Return a `PerTokenLinear` with these arguments, or a shared `nn.Linear` if `tokens` is None."""
    if tokens is None:
        return linear(inputs, outputs, bias=bias)
    return PerTokenLinear(tokens, inputs, outputs, init=init, bias=bias, pruned_from=pruned_from)


class FeedForward(nn.Module):
    """activation(x W1 + b1) W2 + b2: [B, T, D] -> [B, T, D].

    Args:
        tokens: T, for separate weights per token. With None, weights are shared and any [..., D] input is accepted.
        width: D.
        expansion: Hidden width, as a multiple of `width`.
        dropout: Dropout rate of the hidden layer.
        init: Initialization of per-token weights; see `PerTokenLinear`.
        activation: Elementwise activation of the hidden layer.
        pruned_from: Token count before pruning; see `PerTokenLinear`.
    """

    def __init__(
        self,
        tokens: int | None,
        width: int,
        expansion: int,
        dropout: float = 0.0,
        init: Init = "stack",
        activation: Callable[[Tensor], Tensor] = F.gelu,
        pruned_from: int = 0,
    ) -> None:
        super().__init__()
        self.up = build_token_linear(tokens, width, expansion * width, init, pruned_from=pruned_from)
        self.down = build_token_linear(tokens, expansion * width, width, init, pruned_from=pruned_from)
        self.activation, self.dropout = activation, nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.dropout(apply_rowwise(self.activation, self.up(x))))


class GatedFeedForward(nn.Module):
    """GEGLU, (GELU(x Wg + bg) ⊙ (x Wu + bu)) Wd, with the shapes and arguments of `FeedForward`.

    The output has a bias only if `tokens` is None.
    """

    def __init__(
        self, tokens: int | None, width: int, expansion: int, dropout: float = 0.0, init: Init = "stack"
    ) -> None:
        super().__init__()
        self.gate = build_token_linear(tokens, width, expansion * width, init)
        self.up = build_token_linear(tokens, width, expansion * width, init)
        self.down = build_token_linear(tokens, expansion * width, width, init, bias=tokens is None)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.dropout(apply_rowwise(F.gelu, self.gate(x)) * self.up(x)))
