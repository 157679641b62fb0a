"""The private torch operator behind `window_dot`, and the Triton kernels."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

from unirank.layers.windows import window_dot

# Triton reads TRITON_INTERPRET on import, so the interpreter needs a new process.
_TRITON_SCRIPT = """
import torch
from unirank.layers import window_kernels, windows

torch.manual_seed(0)
events, vectors, weights = torch.randn(9, 96), torch.randn(3, 96), torch.randn(3, 40)
events[0] = 0
history = torch.randint(9, (3, 40))  # two tiles, the second one partial
for kernel, operator, operands in (
    (window_kernels.launch_dot, windows.window_dot, [vectors]),
    (window_kernels.launch_sum, windows.window_sum, [weights]),
    (window_kernels.launch_scatter, windows.window_scatter, [weights, vectors]),
):
    torch.testing.assert_close(kernel(events, history, *operands), operator(events, history, *operands))
"""


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_window_dot_equals_embedding_bag_weight_gradient(dtype):
    generator = torch.Generator().manual_seed(0)
    events, query = (torch.randn(row_count, 96, dtype=dtype, generator=generator) for row_count in (50, 7))
    history = torch.randint(50, (7, 11), generator=generator)
    weights = torch.ones(history.shape, dtype=dtype, requires_grad=True)
    pooled = F.embedding_bag(history, events, mode="sum", per_sample_weights=weights)
    (expected,) = torch.autograd.grad(pooled, weights, query)
    assert torch.equal(window_dot(events, history, query), expected)


@pytest.mark.slow
def test_triton_kernels_match_cpu_operators_in_interpreter():
    pytest.importorskip("triton")
    subprocess.run([sys.executable, "-c", _TRITON_SCRIPT], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
