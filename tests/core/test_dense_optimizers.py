import copy
import io
import math
import subprocess
import sys
import typing

import pytest
import torch
import torch.distributed as dist
from torch import nn

from unirank.layers.linear import PerTokenLinear
from unirank.training.dense_optimizers import build_dense_optimizer
from unirank.training.recipe import Optimizer, TrainingSettings

parametrize_optimizers = pytest.mark.parametrize("name", typing.get_args(Optimizer))
LEARNING_RATE, WEIGHT_DECAY, STEPS = 0.01, 0.5, 6


class Network(nn.Module):
    """Has each kind of parameter. The stack's dimensions differ by 1, so one gradient determines both SOAP bases."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(5, 5)
        self.tokens, self.temperature = nn.Parameter(torch.randn(3, 5)), nn.Parameter(torch.tensor(1.0))
        self.stack = PerTokenLinear(3, 5, 6, init="ordinary")
        self.last, self.score = PerTokenLinear(3, 6, 1, init="ordinary"), nn.Linear(5, 1)

    def forward(self, x):
        tokens = self.hidden(x)[:, None] * self.temperature + self.tokens
        return self.last(self.stack(tokens).tanh())[..., 0] + self.score(x)

    def split_parameters(self, select=lambda parameter: parameter.detach()):
        """Return `select` of each parameter, split into the outputs × inputs hidden matrices and then the vectors."""
        matrices = [select(self.hidden.weight), *(matrix.T for matrix in select(self.stack.weight))]
        biases = [select(self.hidden.bias), *select(self.stack.bias), *select(self.last.bias), select(self.score.bias)]
        outputs = [*select(self.last.weight)[..., 0], select(self.score.weight)[0]]
        return [*matrices, *biases, *outputs, *select(self.tokens), select(self.temperature)[None]]


def build_model_and_optimizer(name, **settings):
    torch.manual_seed(0)
    model = Network()
    values = {"optimizer": name, "learning_rate": LEARNING_RATE, "weight_decay": WEIGHT_DECAY} | settings
    return model, build_dense_optimizer(model, TrainingSettings(**values))


def run_steps(model, optimizer, steps):
    losses = []
    for step in steps:
        x = torch.randn(64, 5, generator=torch.Generator().manual_seed(step))
        loss = (model(x) - x[:, :3].sin()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def compute_ema(values, beta, bias_correction=True):
    total = sum((1 - beta) * beta**age * value for age, value in enumerate(reversed(values)))
    return total / (1 - beta ** len(values)) if bias_correction else total


def compute_rms(gradients, beta):
    return compute_ema([gradient.square() for gradient in gradients], beta).sqrt()


def orthogonalize_matrix(matrix):
    """Apply five Newton-Schulz iterations, as a polynomial of the singular values."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


# Reference implementations: each returns the direction of the latest step, given all gradients of one view.


def compute_adamw_direction(gradients):
    return compute_ema(gradients, 0.9) / (compute_rms(gradients, 0.999) + 1e-8)


def compute_rmsprop_direction(gradients):
    return gradients[-1] / (compute_rms(gradients, 0.99) + 1e-6)


def compute_laprop_direction(gradients):
    return compute_ema(
        [gradient / (compute_rms(gradients[: step + 1], 0.99) + 1e-8) for step, gradient in enumerate(gradients)], 0.9
    )


def compute_muon_direction(gradients):
    if gradients[0].dim() == 1:
        return compute_adamw_direction(gradients)
    nesterov_momentum = 0.05 * gradients[-1] + 0.95 * compute_ema(gradients, 0.95, bias_correction=False)
    return orthogonalize_matrix(nesterov_momentum) * 0.2 * math.sqrt(max(nesterov_momentum.shape))


def compute_scion_direction(gradients):
    momentum = compute_ema(gradients, 0.9, bias_correction=False)
    if momentum.dim() == 1:
        return momentum / momentum.square().mean().sqrt()
    return orthogonalize_matrix(momentum) * math.sqrt(momentum.shape[0] / momentum.shape[1])


def compute_soap_direction(gradients):
    first_gradient, *later_gradients = gradients
    if first_gradient.dim() == 1:
        return compute_ema(later_gradients, 0.9) / (compute_rms(later_gradients, 0.95) + 1e-8)
    covariances = [0.05 * first_gradient @ first_gradient.T, 0.05 * first_gradient.T @ first_gradient]
    bases = [torch.linalg.eigh(covariance).eigenvectors.flip(1) for covariance in covariances]
    second_moment = torch.zeros_like(first_gradient)
    for step, gradient in enumerate(later_gradients, 1):
        left, right = bases
        second_moment = 0.95 * second_moment + 0.05 * (left.T @ gradient @ right).square()
        rotated = left.T @ compute_ema(later_gradients[:step], 0.9) @ right / (second_moment / (1 - 0.95**step)).sqrt()
        covariances = [
            0.95 * old + 0.05 * new
            for old, new in zip(covariances, (gradient @ gradient.T, gradient.T @ gradient), strict=True)
        ]
        for axis in (0, 1) if step % 2 == 0 else ():  # one power iteration, largest eigenvalues first
            order = (bases[axis].T @ covariances[axis] @ bases[axis]).diagonal().argsort(descending=True)
            bases[axis] = torch.linalg.qr(covariances[axis] @ bases[axis][:, order]).Q
            second_moment = second_moment.index_select(axis, order)
    return left @ rotated @ right.T


REFERENCE_DIRECTIONS = {
    "adamw": compute_adamw_direction,
    "rmsprop": compute_rmsprop_direction,
    "laprop": compute_laprop_direction,
    "muon": compute_muon_direction,
    "scion": compute_scion_direction,
    "soap": compute_soap_direction,
}


@parametrize_optimizers
def test_step_matches_reference_for_each_matrix_and_vector(name):
    model, optimizer = build_model_and_optimizer(name)
    gradient_history = []
    for step in range(STEPS):
        for parameter in model.parameters():  # a new tensor each time, with gradient norms that differ between tokens
            parameter.grad = torch.randn_like(parameter)
            if parameter.shape[:1] == (3,):
                parameter.grad[1] *= 10
        gradient_history.append(model.split_parameters(lambda parameter: parameter.grad.double()))
        before = model.split_parameters(lambda parameter: parameter.detach().double())
        optimizer.step()
        for old, new, gradients in zip(
            before, model.split_parameters(), zip(*gradient_history, strict=True), strict=True
        ):
            if name == "soap" and step == 0:
                assert torch.equal(old, new.double())
                continue
            update, decay_factor = (
                LEARNING_RATE * REFERENCE_DIRECTIONS[name](gradients),
                1 - LEARNING_RATE * WEIGHT_DECAY,
            )
            expected = (old - update) * decay_factor if name in ("laprop", "soap") else old * decay_factor - update
            uses_bf16 = name in ("muon", "scion") and old.dim() == 2
            assert (new - expected).norm() <= (0.08 if uses_bf16 else 1e-3) * update.norm() + 3e-7


@pytest.mark.parametrize("name", ["muon", "scion", "soap"])
def test_stacked_weight_updates_like_separate_matrices(name):
    torch.manual_seed(0)
    stack = PerTokenLinear(3, 5, 6, init="ordinary", bias=False)
    separate = nn.ModuleList(nn.Linear(5, 6, bias=False) for _ in range(3))
    separate.load_state_dict({f"{token}.weight": matrix.T for token, matrix in enumerate(stack.weight)})
    settings = TrainingSettings(optimizer=name, learning_rate=LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    optimizers = [build_dense_optimizer(model, settings) for model in (stack, separate)]
    for _ in range(STEPS):
        stack.weight.grad = torch.randn(3, 5, 6)
        for layer, gradient in zip(separate, stack.weight.grad, strict=True):
            layer.weight.grad = gradient.T.contiguous()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(stack.weight, torch.stack([layer.weight.T for layer in separate]))


@parametrize_optimizers
@pytest.mark.parametrize("saved_step", [0, 1, 4])
def test_load_state_dict_resumes_bit_for_bit(name, saved_step):
    model, optimizer = build_model_and_optimizer(name)
    run_steps(model, optimizer, range(saved_step))
    file = io.BytesIO()
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    run_steps(model, optimizer, range(saved_step, 9))

    resumed, resumed_optimizer = build_model_and_optimizer(name)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(weights)
    resumed_optimizer.load_state_dict(state)
    run_steps(resumed, resumed_optimizer, range(saved_step, 9))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


@parametrize_optimizers
def test_step_lowers_loss_without_using_global_rng(name):
    model, _ = build_model_and_optimizer("adamw")
    random_state = torch.get_rng_state()
    losses = run_steps(
        model, build_dense_optimizer(model, TrainingSettings(optimizer=name, learning_rate=LEARNING_RATE)), range(60)
    )
    assert losses[-1] < losses[0] / 4
    assert torch.equal(torch.get_rng_state(), random_state)


@parametrize_optimizers
def test_zero_learning_rate_keeps_weights(name):
    model, optimizer = build_model_and_optimizer(name, learning_rate=0)
    before = copy.deepcopy(model.state_dict())
    run_steps(model, optimizer, range(3))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.fixture
def process_group(monkeypatch):
    """A process group of one, in which DDP still moves gradients into buckets and rebuilds them after step 1."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@parametrize_optimizers
def test_step_is_identical_with_ddp_bucket_gradients(name, process_group):
    expected_model, optimizer = build_model_and_optimizer(name)
    run_steps(expected_model, optimizer, range(STEPS))
    model, optimizer = build_model_and_optimizer(name)
    run_steps(nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), optimizer, range(STEPS))
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), rtol=0, atol=0)


@parametrize_optimizers
def test_step_supports_missing_matrices_and_gradients(name):
    model = nn.Linear(5, 1)
    weight, bias = (parameter.clone() for parameter in model.parameters())
    optimizer = build_dense_optimizer(model, TrainingSettings(optimizer=name))
    for _ in range(2):
        model.weight.grad = torch.ones(1, 5)
        optimizer.step()
    assert (model.weight < weight).all()
    assert torch.equal(model.bias, bias)


def test_torch_optimizers_do_not_import_pytorch_optimizer():
    script = (
        "import sys, torch\n"
        "from unirank.training.dense_optimizers import TrainingSettings, build_dense_optimizer\n"
        "for name in 'adamw', 'rmsprop', 'muon':\n"
        "    build_dense_optimizer(torch.nn.Linear(2, 2), TrainingSettings(optimizer=name))\n"
        "assert 'pytorch_optimizer' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
