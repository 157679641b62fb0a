import pytest
import torch
import torch.multiprocessing

from tests.support import build_random_buffer, build_tiny_ranker
from unirank.training.loss import SummedLoss


def test_summed_loss_is_finite_with_gradient_at_extreme_logits():
    ranker = build_tiny_ranker(precision="bf16")
    last_bias = ranker.model.towers.last.bias
    last_bias.data.fill_(500)
    batch = build_random_buffer().gather_batch(torch.arange(4), 6)
    loss = SummedLoss(ranker.model, bf16=True)(ranker.embeddings(batch)[0], torch.zeros(4, 3), torch.ones(4, 3))
    loss.backward()
    assert loss.item() == pytest.approx(4 * 3 * 500, rel=0.01)
    assert last_bias.grad.flatten().tolist() == [4, 4, 4]
