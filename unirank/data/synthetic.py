"""Random blocks for any schema, for memory probes, tests and benchmarks. Their labels are independent of the inputs."""

from pathlib import Path

import numpy as np
import torch

from unirank.data.batches import Batch, Buffer
from unirank.data.blocks import NEVER, NEW_ITEM, NEW_USER, Block, Dataset, IntArray, Manifest
from unirank.data.schema import Field, Schema
from unirank.files import compute_digest

_HASH_MULTIPLIER = 2_654_435_761  # a prime, which spreads the popular ranks over the whole embedding table


def sample_zipf_ids(rng: np.random.Generator, count: int, vocabulary_size: int) -> IntArray:
    """Return `count` ids below `vocabulary_size`, sampled from `rng` with Zipf popularity."""
    return (vocabulary_size ** rng.random(count)).astype(np.int64) * _HASH_MULTIPLIER % vocabulary_size


def build_random_block(schema: Schema, user_events: IntArray, seed: int = 0) -> Block:
    """Return a block of `schema`, sampled with `seed`, where user i has `user_events[i]` events split 8:1:1 by time."""
    rng = np.random.default_rng(seed)
    event_count = int(user_events.sum())
    time = np.arange(event_count) - np.repeat(user_events.cumsum() - user_events, user_events)

    def sample_codes(field: Field, row_count: int) -> IntArray:
        return rng.integers(1 if field.slots == 1 else 0, field.size, (row_count, field.slots))

    uniform_event_fields = schema.per_event_request_fields + schema.item[1:]
    codes = {field.name: sample_codes(field, len(user_events)) for field in schema.profile_fields}
    codes |= {field.name: sample_codes(field, event_count) for field in uniform_event_fields}
    codes[schema.item[0].name] = 1 + sample_zipf_ids(rng, event_count, schema.item[0].size - 1)
    labels = rng.choice(schema.actions, event_count)
    always_counted = sum(1 << bit for bit, task in enumerate(schema.tasks) if not task.partial)
    return Block.build(
        schema,
        codes=codes,
        user_hash=rng.integers(2**32, size=len(user_events)),
        user_events=user_events,
        time=time,
        labels=labels,
        split=np.digitize(time / np.repeat(user_events, user_events), [0.8, 0.9]),
        outcome_times={
            name: np.where(labels >> bit & 1, time + rng.integers(8, size=event_count), NEVER)
            for bit, name in schema.delayed_tasks.items()
        },
        novelty=rng.integers(1 + (NEW_USER | NEW_ITEM), size=event_count),
        counted=rng.integers(2 ** len(schema.tasks), size=event_count) | always_counted,
        weights=rng.uniform(0.5, 1.5, event_count),
        production_scores={task.name: rng.random(event_count) for task in schema.tasks if task.production},
    )


def write_random_dataset(directory: Path, schema: Schema, *, blocks: int, users: int, user_events: int) -> Dataset:
    """Write a dataset of `schema` to `directory` and open it: `blocks` × `users` users with `user_events` events."""
    directory.mkdir(parents=True, exist_ok=True)
    counts = []
    for index in range(blocks):
        block = build_random_block(schema, np.full(users, user_events), seed=index)
        block.write(directory, index)
        counts.append(block.compute_counts(schema))
    Manifest("random", "strict", compute_digest([schema, counts]), schema, counts, simulated=True).write(directory)
    return Dataset.open(directory)


def build_worst_case_batch(schema: Schema, row_count: int, history_length: int, device: torch.device) -> Batch:
    """Return the most expensive batch of `row_count` samples of `schema` on `device`.

    Every history has `history_length` events, and no two histories share one.
    """
    buffer = Buffer([build_random_block(schema, np.full(row_count, history_length + 1))], schema, device)
    last_rows = torch.arange(row_count, device=device) * (history_length + 1) + history_length
    return buffer.gather_batch(last_rows, history_length)
