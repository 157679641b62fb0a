import pytest
import torch
import torch.distributed as dist

from tests.support import SCHEMA, build_random_buffer, build_tiny_ranker
from unirank.data.synthetic import write_random_dataset
from unirank.distributed import DistributedContext
from unirank.layers.windows import window_dot, window_sum
from unirank.training.checks import randomize_weights
from unirank.training.cuda_graph import CudaGraphLearner
from unirank.training.loop import evaluate_split, fit
from unirank.training.ranker import Ranker
from unirank.training.step import Learner

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


def test_update_on_gpu_matches_cpu():
    cpu_ranker, gpu_ranker = build_tiny_ranker().double(), build_tiny_ranker(device=GPU).double()
    randomize_weights(cpu_ranker.model)
    cpu_ranker.embeddings.weights[0].mul_(3000)
    gpu_ranker.load_state_dict(cpu_ranker.state_dict())
    for ranker in (cpu_ranker, gpu_ranker):
        learner, buffer = Learner(ranker, DistributedContext(ranker.device)), build_random_buffer(device=ranker.device)
        for rows in torch.arange(28, device=ranker.device).view(2, 2, 7):
            learner.update([buffer.gather_batch(chunk, 6) for chunk in rows], 14, 14)
    torch.testing.assert_close(
        gpu_ranker.state_dict(), cpu_ranker.state_dict(), rtol=1e-6, atol=1e-7, check_device=False
    )


@pytest.mark.parametrize(("length", "width"), [(0, 8), (1, 1), (100, 96), (333, 240)])
def test_window_kernels_on_gpu_match_cpu(length, width):
    torch.manual_seed(0)
    events, query, history = (
        torch.randn(50, width).double(),
        torch.randn(9, width).double(),
        torch.randint(50, (9, length)),
    )
    events[0], results = 0, []
    for device in (GPU, "cpu"):
        rows, vectors = (tensor.to(device).requires_grad_() for tensor in (events, query))
        pooled = window_sum(rows, history.to(device), window_dot(rows, history.to(device), vectors).cos())
        results.append([pooled, *torch.autograd.grad(pooled.sin().sum(), [rows, vectors])])
    torch.testing.assert_close(*results, check_device=False)


def test_cuda_graph_learner_matches_learner():
    """Covers a reallocation of the padded batch, steps of other sizes, and a step of two micro-batches."""
    rankers = [build_tiny_ranker(device=GPU).double() for _ in range(2)]
    learners = [Learner(rankers[0], DistributedContext(GPU)), CudaGraphLearner(rankers[1], DistributedContext(GPU), 8)]
    buffer = build_random_buffer(user_events=(90, 3, 80), device=GPU)
    contiguous_steps = [[torch.arange(start, start + 8)] for start in range(0, 40, 8)]
    strided_steps = [[torch.arange(start, 170, 23)] for start in range(5, 13)]
    with torch.compiler.set_stance("force_eager"):
        for step in [*contiguous_steps, *strided_steps, [torch.arange(3), torch.arange(88, 93)], *contiguous_steps]:
            batches, row_count = [buffer.gather_batch(chunk.to(GPU), 6) for chunk in step], sum(map(len, step))
            losses = [learner.update(batches, row_count, row_count).item() for learner in learners]
            assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert learners[1]._capture
    torch.testing.assert_close(*(ranker.state_dict() for ranker in rankers), rtol=1e-5, atol=1e-6)


def test_fit_reduces_micro_batch_size_to_fit_gpu_memory(tmp_path):
    dataset = write_random_dataset(tmp_path, SCHEMA, blocks=8, users=40, user_events=500)
    ranker, events = build_tiny_ranker(device=GPU, width=512, tokens=16, batch_size=32_768, precision="bf16"), []
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3e9 / torch.cuda.get_device_properties(GPU).total_memory)
    try:
        outcome = fit(ranker, dataset.manifest, dataset.read, lambda event: events.append(event) or True)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (outcome.state, outcome.progress.samples) == ("finished", 128_000)
    assert 500 < events[0].micro_batch < 16_000
    assert outcome.peak_memory < 3e9


def test_compiled_bf16_run_under_nccl_saves_weights_with_same_logloss(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dataset = write_random_dataset(tmp_path, SCHEMA, blocks=2, users=10, user_events=200)
    ranker = build_tiny_ranker(device=GPU, precision="bf16", compile="on", batch_size=128)
    dist.init_process_group("nccl", init_method=(tmp_path / "rendezvous").as_uri(), rank=0, world_size=1)
    try:
        outcome = fit(ranker, dataset.manifest, dataset.read)
    finally:
        dist.destroy_process_group()
    ranker.save(tmp_path / "weights.pt")
    reloaded_metrics = evaluate_split(
        Ranker.load(tmp_path / "weights.pt", GPU), dataset.manifest, dataset.read, "valid"
    )
    assert reloaded_metrics["click"].logloss == pytest.approx(outcome.valid["click"].logloss, abs=1e-6)


def test_ranker_is_seeded_on_gpu_without_changing_global_rng():
    weights = []
    for global_seed in (1, 2):
        torch.manual_seed(global_seed)
        rng_state = torch.cuda.get_rng_state(GPU)
        weights.append(build_tiny_ranker(device=GPU).state_dict())
        assert torch.equal(torch.cuda.get_rng_state(GPU), rng_state)
    torch.testing.assert_close(*weights, rtol=0, atol=0)
