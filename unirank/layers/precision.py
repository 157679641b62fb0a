"""Disabling mixed precision locally."""

import torch
from torch import Tensor


def disable_autocast(tensor: Tensor) -> torch.autocast:
    """Return a context that disables autocast on the device of `tensor`, which may be the meta device."""
    return torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False)
