"""Throughput of the data loader, in samples per CPU-second, with KuaiRand's published schema.

It times one epoch. Each of the five rounds reads every block from disk again, as with a dataset that is too large to
cache in memory. Host time is everything except the gather: reading, shuffling and building buffers.
"""

import argparse
import dataclasses
import json
import tempfile
import time
from pathlib import Path

import torch

from unirank.data.blocks import Dataset
from unirank.data.loader import load_round_buffers
from unirank.data.published import PUBLISHED_SCHEMAS
from unirank.data.sampling import ROUND_COUNT, Schedule
from unirank.data.synthetic import write_random_dataset
from unirank.training import hardware
from unirank.training.recipe import Recipe

USERS_PER_BLOCK, EVENTS_PER_USER = 84, 11_855  # a million events per block, and KuaiRand-27K's mean per user
HISTORY_LENGTH, BATCH_SIZE = 100, 8192


def generate_dataset(directory: Path, block_count: int, delayed_task_count: int) -> Dataset:
    """Write `block_count` random blocks to `directory`, with delayed labels for the last `delayed_task_count` tasks."""
    schema = PUBLISHED_SCHEMAS["kuairand"]
    first_delayed = len(schema.tasks) - delayed_task_count
    tasks = tuple(dataclasses.replace(task, delayed=index >= first_delayed) for index, task in enumerate(schema.tasks))
    schema = dataclasses.replace(schema, tasks=tasks)
    return write_random_dataset(
        directory, schema, blocks=block_count, users=USERS_PER_BLOCK, user_events=EVENTS_PER_USER
    )


def measure_throughput(dataset: Dataset) -> dict[str, object]:
    """Load one epoch of `dataset`, and return the samples per CPU-second of the host work, the gather and both."""
    manifest = dataset.manifest
    settings = Recipe.resolve("rankmixer", {"batch_size": BATCH_SIZE}, manifest.samples("train")).training
    schedule = Schedule(manifest.blocks, seed=0, batch_size=BATCH_SIZE, run_length=settings.run_length)
    sample_count, gather_seconds, start_time = 0, 0.0, time.process_time()
    for round_index in range(ROUND_COUNT):
        for buffer, rows in load_round_buffers(schedule, round_index, 0, dataset.read, manifest.schema, hardware.CPU):
            gather_start_time = time.process_time()
            for batch_rows in rows.split(BATCH_SIZE):
                sample_count += len(buffer.gather_batch(batch_rows, HISTORY_LENGTH))
            gather_seconds += time.process_time() - gather_start_time
    total_seconds = time.process_time() - start_time
    durations = {"host": total_seconds - gather_seconds, "gather_on_cpu": gather_seconds, "both": total_seconds}
    throughputs = {f"{name}_samples_per_second": round(sample_count / seconds) for name, seconds in durations.items()}
    return {"samples": sample_count, "run_length": settings.run_length, **throughputs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--blocks", type=int, default=32, help="blocks of a million events; training caches up to 30")
    parser.add_argument("--delayed", nargs="+", type=int, default=[0, 3], help="how many of the six labels are delayed")
    options = parser.parse_args()
    torch.set_num_threads(1)
    hardware.retain_freed_memory()
    for delayed_task_count in options.delayed:
        with tempfile.TemporaryDirectory() as directory:
            result = measure_throughput(generate_dataset(Path(directory), options.blocks, delayed_task_count))
        print(json.dumps({"delayed_labels": delayed_task_count, **result}), flush=True)


if __name__ == "__main__":
    main()
