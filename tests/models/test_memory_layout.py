"""The CPU-specific code paths of the shared layers."""

import pytest
import torch

from tests import reference
from unirank.layers.feed_forward import FeedForward
from unirank.layers.layer import PreNormLayer
from unirank.layers.memory_layout import average_tokens, is_token_major
from unirank.layers.mixing import TokenMixing
from unirank.layers.multi_head import compute_attention


def test_pre_norm_layer_preserves_token_major_layout():
    x = torch.randn(4, 5, 8, requires_grad=True).transpose(0, 1)
    y = PreNormLayer(8, TokenMixing(4, 8), FeedForward(4, 8, 2))(x)
    x_gradient, y_gradient = torch.autograd.grad(average_tokens(y).square().sum(), [x, y])
    assert is_token_major(y)
    assert is_token_major(x_gradient)
    assert (
        is_token_major(y_gradient) or y_gradient.stride(1) == 0
    )  # newer torch stores a mean's gradient once for all tokens


@pytest.mark.parametrize("masked", [True, False])
def test_bf16_attention_matches_reference_implementation(masked):
    generator = torch.Generator().manual_seed(0)
    bf16_inputs = [torch.randn(3, 5, 8, generator=generator).bfloat16().requires_grad_() for _ in range(3)]
    float64_inputs = [x.detach().double().requires_grad_() for x in bf16_inputs]
    if masked:
        attention_mask = (torch.arange(5) >= torch.tensor([0, 3, 5])[:, None, None]).expand(3, 5, 5).tril()
    else:
        attention_mask = None
    results = []
    for function, inputs in ((compute_attention, bf16_inputs), (reference.attention, float64_inputs)):
        output = function(*inputs, 2, attention_mask)
        results.append([output, *torch.autograd.grad(output.sin().sum(), inputs)])
    torch.testing.assert_close(*results, rtol=0.03, atol=0.03, check_dtype=False)
    assert not masked or not any(tensor[2].any() for tensor in results[0])
