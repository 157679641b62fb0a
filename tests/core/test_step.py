import copy
import dataclasses

import pytest
import torch
import torch.multiprocessing
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from tests.support import SCHEMA, build_random_buffer, build_tiny_ranker, join_process_group
from unirank.data.blocks import Dataset
from unirank.data.schema import Task
from unirank.data.synthetic import write_random_dataset
from unirank.distributed import DistributedContext
from unirank.layers.embeddings import Inputs
from unirank.training.checks import randomize_weights
from unirank.training.evaluation import evaluate_blocks
from unirank.training.hardware import CPU
from unirank.training.loop import fit
from unirank.training.step import Learner
from unirank.training.threaded_step import ThreadedLearner

TASKS = (Task("click", weight=2, production=True), Task("like"), Task("buy", delayed=True, weight=0.5, partial=True))
WEIGHTED_SCHEMA = dataclasses.replace(SCHEMA, tasks=TASKS, weighted=True)
SETTINGS = {"learning_rate": 0.01, "embedding_learning_rate": 0.05, "weight_decay": 0.1, "clip_norm": 0.5}
# For each step and worker, the rows of its micro-batches. They share users, items and history events.
STEPS = [
    [[[3, 12], [4, 20, 27], [13]], [[5, 14], [21, 0], [28, 15, 22]]],
    [[[6], [16, 7], [23, 9]], [[17, 8, 24], [25], [18, 1]]],
    [[[2, 10], [11], [19, 26]], []],
]


def build_initial_ranker():
    ranker = build_tiny_ranker(schema=WEIGHTED_SCHEMA, **SETTINGS).double()
    randomize_weights(ranker.model)
    ranker.embeddings.weights[0].mul_(3000)
    return ranker


def train_with_reference():
    """Return the weights after `STEPS` with one worker, whole batches, a dense table and torch's optimizers."""
    ranker, buffer = build_initial_ranker(), build_random_buffer(WEIGHTED_SCHEMA)
    table = ranker.embeddings.weights[0].requires_grad_()
    dense_optimizer = torch.optim.AdamW(ranker.model.parameters(), lr=0.01, weight_decay=0.1)
    sparse_optimizer = torch.optim.Adagrad([table], lr=0.05, eps=1e-10)

    def embed_codes(codes, fields, offset):
        vectors = []
        for field, slots in zip(fields, codes.split([field.slots for field in fields], dim=1), strict=True):
            mask = (slots > 0)[..., None]
            vectors.append((table[slots + offset] * mask).sum(1) / mask.sum(1).clamp(min=1))
            offset += field.size
        return torch.cat(vectors, dim=1)

    first_event_row = sum(field.size for field in SCHEMA.request_fields)
    for step in STEPS:
        batch = buffer.gather_batch(
            torch.tensor([row for worker_chunks in step for rows in worker_chunks for row in rows]), 6
        )
        target, events = (
            embed_codes(codes, SCHEMA.event_fields, first_event_row) for codes in (batch.target, batch.events)
        )
        logits = ranker.model(
            Inputs(embed_codes(batch.request, SCHEMA.request_fields, 0), target, events, batch.history, None)
        )
        losses = F.binary_cross_entropy_with_logits(logits, batch.labels.double(), reduction="none")
        (losses * batch.weights).mean(0).sum().backward()
        assert torch.nn.utils.clip_grad_norm_(ranker.model.parameters(), 0.5) > 0.5
        for optimizer in (dense_optimizer, sparse_optimizer):
            optimizer.step()
            optimizer.zero_grad()
    return ranker.state_dict()


def train_with_learner(context, compiled_batch_size=0, thread_count=1):
    ranker, buffer = build_initial_ranker(), build_random_buffer(WEIGHTED_SCHEMA)
    learner = (
        ThreadedLearner(ranker, context, thread_count)
        if thread_count > 1
        else Learner(ranker, context, compiled_batch_size)
    )
    for step in STEPS:
        global_chunks = [rows for worker_chunks in step for rows in worker_chunks]
        local_chunks = step[context.rank] if context.world_size > 1 else global_chunks
        batches = [buffer.gather_batch(torch.tensor(rows), 6) for rows in local_chunks]
        learner.update(batches, sum(map(len, local_chunks)), sum(map(len, global_chunks)))
    return ranker.state_dict()


def run_worker(rank, directory):
    with join_process_group(rank, 2, directory):
        context, results = DistributedContext.from_process_group(CPU), {}
        results["weights"] = train_with_learner(context)
        for name in ("three-blocks", "one-block"):
            dataset = Dataset.open(directory / name)
            results[f"metrics of {name}"] = evaluate_blocks(
                build_initial_ranker(), dataset.manifest, dataset.read, "test", context, micro_batch_size=7
            )
            ranker = build_tiny_ranker(schema=WEIGHTED_SCHEMA, batch_size=16, micro_batch=5)
            results[f"fit on {name}"] = fit(ranker, dataset.manifest, dataset.read), ranker.state_dict()
        torch.save(results, directory / f"{rank}.pt")


@pytest.fixture(scope="module")
def two_worker_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two-workers")
    write_random_dataset(directory / "three-blocks", WEIGHTED_SCHEMA, blocks=3, users=4, user_events=40)
    write_random_dataset(directory / "one-block", WEIGHTED_SCHEMA, blocks=1, users=4, user_events=40)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.spawn(run_worker, args=(directory,), nprocs=2)
    return directory, [torch.load(directory / f"{rank}.pt", weights_only=False) for rank in range(2)]


def test_micro_batches_match_dense_adagrad():
    weights = train_with_learner(DistributedContext())
    torch.testing.assert_close(weights, train_with_reference(), rtol=1e-7, atol=1e-9)
    assert all(not torch.equal(weights[name], initial) for name, initial in build_initial_ranker().state_dict().items())


@pytest.mark.parametrize("thread_count", [2, 4])  # 4 exceeds the last step's number of micro-batches
def test_threaded_learner_matches_dense_adagrad_deterministically(thread_count):
    weights = train_with_learner(DistributedContext(), thread_count=thread_count)
    torch.testing.assert_close(weights, train_with_reference(), rtol=1e-7, atol=1e-9)
    torch.testing.assert_close(
        weights, train_with_learner(DistributedContext(), thread_count=thread_count), rtol=0, atol=0
    )


def test_two_workers_match_dense_adagrad(two_worker_results):
    first, second = (results["weights"] for results in two_worker_results[1])
    torch.testing.assert_close(first, train_with_reference(), rtol=1e-7, atol=1e-9)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "worker_samples"), [("three-blocks", [256, 128]), ("one-block", [128, 0])])
def test_uneven_shards_neither_hang_nor_drop_rows(two_worker_results, name, worker_samples):
    (outcome, weights), (_, other_weights) = (results[f"fit on {name}"] for results in two_worker_results[1])
    assert (outcome.state, outcome.worker_samples) == ("finished", worker_samples)
    assert outcome.valid["click"].rows == sum(worker_samples) // 8
    torch.testing.assert_close(weights, other_weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["three-blocks", "one-block"])
def test_metrics_do_not_depend_on_world_size_or_micro_batch_size(two_worker_results, name):
    directory, results = two_worker_results
    dataset = Dataset.open(directory / name)
    evaluation = evaluate_blocks(
        build_initial_ranker(), dataset.manifest, dataset.read, "test", DistributedContext(), micro_batch_size=1000
    )
    assert (
        evaluation["click"].production.ours.rows
        == evaluation["click"].slices["history_10_99"].rows
        > evaluation["buy"].rows
    )
    for task, expected in evaluation.items():
        for actual in (result[f"metrics of {name}"][task] for result in results):
            assert tree_leaves(dataclasses.asdict(actual)) == pytest.approx(
                tree_leaves(dataclasses.asdict(expected)), abs=1e-6
            )


def test_padding_does_not_change_update():
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(
            train_with_learner(DistributedContext(), compiled_batch_size=4),
            train_with_reference(),
            rtol=1e-7,
            atol=1e-9,
        )


def test_compiled_updates_match_eager_without_recompiling():
    torch.compiler.reset()
    eager = build_tiny_ranker()
    compiled, buffer = copy.deepcopy(eager), build_random_buffer(user_events=(40, 60, 50))
    learners = [Learner(eager, DistributedContext()), Learner(compiled, DistributedContext(), compiled_batch_size=63)]
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (torch.arange(20, 60), torch.arange(70, 133), torch.arange(3), torch.arange(140, 150)):
            losses = [learner.update([buffer.gather_batch(rows, 6)], len(rows), len(rows)) for learner in learners]
            torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
