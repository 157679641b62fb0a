import copy

import pytest
import torch

from tests.models.support import get_small_settings, parametrize_models
from tests.support import SCHEMA, build_random_buffer
from unirank.distributed import DistributedContext
from unirank.layers.embeddings import Inputs
from unirank.training.checks import build_random_inputs, randomize_weights
from unirank.training.ranker import Ranker
from unirank.training.recipe import Recipe
from unirank.training.step import Learner

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


@parametrize_models
def test_gpu_scores_and_gradients_match_cpu(model):
    cpu_network = randomize_weights(Recipe.resolve(model, get_small_settings(model, width=32), 0).build_model(SCHEMA))
    length = cpu_network.layout.length
    inputs = build_random_inputs(cpu_network.layout, [length, 0, length // 2, 1])
    gpu_inputs = Inputs._make(
        tensor.to(GPU, torch.float32 if tensor.is_floating_point() else None) for tensor in inputs
    )
    results = []
    for network, batch in ((cpu_network, inputs), (copy.deepcopy(cpu_network).to(GPU, torch.float32), gpu_inputs)):
        logits = network(batch)
        results.append([logits, *torch.autograd.grad(logits.sin().sum(), list(network.parameters()))])
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-4, check_device=False, check_dtype=False)


@parametrize_models
def test_bf16_training_lowers_the_loss(model):
    ranker = Ranker(Recipe.resolve(model, get_small_settings(model, width=32) | {"precision": "bf16"}, 0), SCHEMA, GPU)
    learner = Learner(ranker, DistributedContext(GPU))
    batch = build_random_buffer(device=GPU).gather_batch(torch.arange(29, device=GPU), ranker.model.layout.length)
    losses = [learner.update([batch], 29, 29).item() for _ in range(40)]
    assert losses[-1] < 0.9 * losses[0]
