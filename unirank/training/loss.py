"""The training loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unirank.errors import UniRankError
from unirank.layers.embeddings import Inputs
from unirank.models.base import Model
from unirank.training.hardware import autocast


class SummedLoss(nn.Module):
    """Runs `model`, under bf16 autocast if `bf16`, and computes its loss. Compilation and DDP wrap this module."""

    def __init__(self, model: Model, bf16: bool) -> None:
        super().__init__()
        self.model, self.bf16 = model, bf16

    def forward(self, inputs: Inputs, labels: Tensor, weights: Tensor) -> Tensor:
        """Return the binary cross-entropy of `inputs` against `labels`, times `weights`, summed over samples and tasks.

        Raises:
            UniRankError: If the model returns bf16 logits.
        """
        with autocast(labels.device, self.bf16):
            logits = self.model(inputs)
        if logits.dtype == torch.bfloat16:
            raise UniRankError(
                "The model returns bf16 logits, whose rounding makes scores tie."
                "\nEnd the model with Towers, or run its last layer under unirank.layers.precision.disable_autocast."
            )
        return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype), weights, reduction="sum")
