"""Small schemas, inputs and assertions that several test modules share."""

import contextlib
import gc
import importlib

import numpy as np
import pytest
import torch
import torch.distributed as dist

from unirank.data.batches import Buffer
from unirank.data.synthetic import build_random_block
from unirank.training.checks import SCHEMA
from unirank.training.hardware import CPU
from unirank.training.ranker import Ranker
from unirank.training.recipe import Recipe

TINY_SETTINGS = {"width": 8, "depth": 2, "length": 6, "embedding_width": 4, "precision": "float32"}


def mark_slow_except(cases, *fast_cases):
    """Return `cases` as pytest parameters, marked slow except for `fast_cases`, which `make test` runs."""
    return [case if case in fast_cases else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def build_tiny_ranker(model="rankmixer", schema=SCHEMA, device=CPU, seed=0, **settings):
    """Return a ranker with `TINY_SETTINGS`, overridden by `settings`."""
    return Ranker(Recipe.resolve(model, TINY_SETTINGS | settings, 0, seed), schema, device)


@contextlib.contextmanager
def join_process_group(rank, world_size, directory):
    """Join a gloo group of `world_size` as `rank`, with a rendezvous file in `directory`, and release it on exit.

    The group's threads can abort the process if they outlive the interpreter.
    """
    torch.set_num_threads(1)
    importlib.import_module("torch._dynamo")  # if imported later, it would keep a reference to the group
    dist.init_process_group("gloo", init_method=(directory / "rendezvous").as_uri(), rank=rank, world_size=world_size)
    yield
    gc.collect()  # DDP also holds a reference to the group
    dist.destroy_process_group()


def build_random_buffer(schema=SCHEMA, user_events=(9, 1, 14, 5), seed=0, device=CPU):
    """Return a buffer of one random block, in which user i has `user_events[i]` events."""
    return Buffer([build_random_block(schema, np.array(user_events), seed)], schema, device)


def assert_same_function(model, reference, inputs):
    """Assert that `model(inputs)` and `reference(model, request, target, history, mask)` match, with all gradients.

    It also checks samples that repeat a window, with or without its request, and batches of only short histories.
    """
    leaves = [inputs.request, inputs.target, inputs.events, *model.parameters()]
    indices = torch.arange(len(inputs.target))
    windows, requests = 2 * (indices % 2), 2 * (indices % 2) + (indices == 4)
    repeated = inputs._replace(request=inputs.request[requests], history=inputs.history[windows])
    newest_slots = torch.arange(inputs.history.shape[1], 0, -1) <= 2
    for variant in (inputs, repeated, repeated._replace(history=repeated.history * newest_slots)):
        _assert_same_output_and_gradients(model, reference, variant, leaves)


def _assert_same_output_and_gradients(model, reference, inputs, leaves):
    actual = model(inputs)
    expected = reference(model, inputs.request, inputs.target, inputs.events[inputs.history], inputs.history > 0)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)
    output_gradient = torch.randn(actual.shape, generator=torch.Generator().manual_seed(1), dtype=actual.dtype)
    gradients = [
        list(torch.autograd.grad(output, leaves, output_gradient, retain_graph=True, materialize_grads=True))
        for output in (actual, expected)
    ]
    for gradient in gradients:
        gradient[2] = gradient[2][1:]  # the padding row is never updated
    torch.testing.assert_close(*gradients, rtol=1e-8, atol=1e-9)
