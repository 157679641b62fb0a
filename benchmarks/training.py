"""Throughput and peak memory with the published KuaiRand settings, on generated blocks.

Item popularity follows Zipf's law, nearly all histories are full, no two samples have the same window, and training
times include reading. It needs only the core's dependencies, unless --ray is given. The values of --parts are:

  pass           one epoch of RankMixer with 32 million items
  models         each model at each length: training, matmul utilisation, evaluation, and scoring candidates
  checkpoint     writing and restoring a checkpoint of RankMixer with 32 million items
  optimisations  OneTrans at length 1,000, with the optimisations enabled cumulatively, as in the paper's Figure 4
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import math
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import unirank
from unirank.data.batches import Buffer
from unirank.data.blocks import Dataset
from unirank.data.loader import BatchLoader, load_round_buffers
from unirank.data.published import PUBLISHED_SCHEMAS
from unirank.data.sampling import Schedule
from unirank.data.schema import Field
from unirank.data.synthetic import write_random_dataset
from unirank.models.registry import MODELS, load_model_class
from unirank.storage import Location
from unirank.training import hardware
from unirank.training.checkpoint import CheckpointConfig
from unirank.training.cost import measure_cost
from unirank.training.events import Progress, RoundEnd, Setup, TrainingEvent
from unirank.training.loop import fit
from unirank.training.micro_batch import find_max_micro_batch_size
from unirank.training.ranker import Ranker
from unirank.training.recipe import Recipe

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
PUBLISHED_ITEM_COUNT, PUBLISHED_SAMPLE_COUNT, PUBLISHED_LENGTH = 32_038_726, 256_000_000, 100
# On a CPU, initialising the large embedding table takes longer than a short run.
SHORT_RUN_ITEM_COUNT = PUBLISHED_ITEM_COUNT if ON_GPU else 7600
SHORT_RUN_SECONDS = 3.0
EVENTS_PER_BLOCK = 1_024_000
CANDIDATE_COUNT = 128

Result = dict[str, Any]


def generate_dataset(directory: Path, sample_count: int, item_count: int, length: int) -> Dataset:
    """Write random blocks to `directory`, with `sample_count` training samples whose histories fill `length` slots."""
    schema = PUBLISHED_SCHEMAS["kuairand"]
    schema = dataclasses.replace(schema, item=(Field("item_id", item_count), *schema.item[1:]))
    event_count, events_per_user = sample_count / 0.8, max(5120, 20 * length)
    block_count = max(8, math.ceil(event_count / EVENTS_PER_BLOCK))
    user_count = math.ceil(event_count / events_per_user / block_count)
    return write_random_dataset(directory, schema, blocks=block_count, users=user_count, user_events=events_per_user)


def measure_call_seconds(function: Callable[[], object], seconds: float) -> float:
    """Call `function` for about `seconds` after one warm-up call, and return the mean duration of a call."""
    end_times: list[float] = []
    while len(end_times) < 2 or end_times[-1] - end_times[0] < seconds:
        function()
        if ON_GPU:
            torch.cuda.synchronize()
        end_times.append(time.perf_counter())
    return (end_times[-1] - end_times[0]) / (len(end_times) - 1)


def measure_matmul_flops(bf16: bool) -> float:
    """Return the FLOP/s of a large square matmul, in `bf16` or else float32: the best of five measurements."""
    size = 8192 if ON_GPU else 2048
    matrix = torch.randn(size, size, device=DEVICE, dtype=torch.bfloat16 if bf16 else torch.float32)
    return 2 * size**3 / min(measure_call_seconds(lambda: matrix @ matrix, 0.03) for _ in range(5))


def measure_training(ranker: Ranker, dataset: Dataset, seconds: float) -> Result:
    """Train `ranker` on `dataset`, and return its throughput and peak memory.

    Training stops at the end of the epoch, or `seconds` after the first step, which includes any compilation.
    """
    setups: list[Setup] = []
    progress: list[Progress] = []

    def record_event(event: TrainingEvent) -> bool:
        if isinstance(event, Setup):
            setups.append(event)
        elif isinstance(event, Progress):
            progress.append(event)
        return isinstance(event, RoundEnd) or len(progress) < 2 or progress[-1].seconds - progress[0].seconds < seconds

    outcome = fit(ranker, dataset.manifest, dataset.read, record_event)
    setup, first, last = setups[0], progress[0], progress[-1]
    return {
        "precision": setup.precision,
        "compiled": setup.compiled,
        "batch_size": ranker.recipe.training.batch_size,
        "micro_batch": setup.micro_batch,
        "state": outcome.state,
        "steps": last.step,
        "samples_per_second": round(last.samples_per_second),
        "with_first_step": round(last.samples / last.seconds),
        "first_step_seconds": round(first.seconds, 1),
        "peak_memory_gb": round(outcome.peak_memory / 1e9, 2),
    }


def count_training_flops(ranker: Ranker, dataset: Dataset, row_count: int) -> float:
    """Return the training FLOPs per sample of `ranker`, on the first `row_count` samples that it reads from `dataset`.

    That is three times the matmul FLOPs of an eager forward pass, in which samples share the work on common events.
    """
    settings, manifest = ranker.recipe.training, dataset.manifest
    schedule = Schedule(manifest.blocks, ranker.recipe.seed, settings.batch_size, 1, settings.run_length)
    buffers = load_round_buffers(schedule, 0, 0, dataset.read, manifest.schema, DEVICE)
    batch = next(BatchLoader(buffers, ranker.model.layout.length, row_count).take_rows(row_count))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        ranker(batch)
    return 3 * counter.get_total_flops() / len(batch)


@torch.no_grad()
def measure_scoring(ranker: Ranker, dataset: Dataset, seconds: float) -> Result:
    """Return the throughput of `ranker`, over `seconds` each, on validation rows and on one request's candidates."""
    [block], length = dataset.read([0]), ranker.model.layout.length
    buffer, cost = Buffer([block], ranker.schema, DEVICE), measure_cost(ranker.recipe, ranker.schema)
    valid_rows = buffer.to_tensor(block.get_positions("valid"))
    batch_rows = valid_rows[: find_max_micro_batch_size(ranker, cost, len(valid_rows))]
    items = buffer.gather_batch(valid_rows[:CANDIDATE_COUNT], 0).target
    request = dataclasses.replace(buffer.gather_batch(valid_rows[:1].repeat(CANDIDATE_COUNT), length), target=items)
    ranker.eval()
    batch_seconds = measure_call_seconds(lambda: ranker(buffer.gather_batch(batch_rows, length)), seconds)
    request_seconds = measure_call_seconds(lambda: ranker(request), seconds)
    return {
        "evaluated_per_second": round(len(batch_rows) / batch_seconds),
        "candidates_per_second": round(CANDIDATE_COUNT / request_seconds),
    }


def measure_model(dataset: Dataset, recipe: Recipe, seconds: float) -> Result:
    """Build `recipe`, train it on `dataset` for `seconds`, and return its training and scoring measurements."""
    start_time = time.perf_counter()
    ranker = Ranker(recipe, dataset.manifest.schema, DEVICE)
    result: Result = {"build_seconds": round(time.perf_counter() - start_time, 1)}
    result |= measure_training(ranker, dataset, seconds)
    flops = count_training_flops(ranker, dataset, min(result["micro_batch"], 256)) * result["samples_per_second"]
    result |= {"gflops": round(flops / 1e9), "matmul_share": round(flops / measure_matmul_flops(ranker.bf16), 2)}
    return result | measure_scoring(ranker, dataset, min(seconds / 8, 1))


def measure_ray_training(dataset: Dataset, recipe: Recipe) -> Result:
    """Train `recipe` on `dataset` for one epoch through `unirank.train`, and return its throughput and peak memory."""
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as home:
        run = unirank.train(recipe.model, dataset.directory, settings=recipe.get_settings(), home=home)
    return {
        "precision": run.precision,
        "compiled": run.compiled,
        "samples_per_second": round(run.samples_per_second),
        "command_seconds": round(time.perf_counter() - start_time),
        "peak_memory_gb": round(run.peak_memory_bytes / 1e9, 2),
    }


def measure_checkpoint(dataset: Dataset, recipe: Recipe) -> Result:
    """Pause `recipe` after one step on `dataset`, and return the checkpoint's size and its write and resume times."""
    ranker = Ranker(recipe, dataset.manifest.schema, DEVICE)
    with tempfile.TemporaryDirectory() as directory:
        checkpoints = CheckpointConfig(Location.from_path(directory))
        train_while = functools.partial(fit, ranker, dataset.manifest, dataset.read, checkpoints=checkpoints)
        write_seconds = train_while(lambda event: not isinstance(event, Progress)).checkpoint_seconds
        size_bytes = sum(file.stat().st_size for file in Path(directory).rglob("*"))
        start_time = time.perf_counter()
        train_while(lambda event: not isinstance(event, Setup))  # stops before the first resumed step
        resume_seconds = time.perf_counter() - start_time
    return {
        "size_gb": round(size_bytes / 1e9, 2),
        "write_seconds": round(write_seconds, 2),
        "resume_seconds": round(resume_seconds, 2),
    }


def measure_optimisation(dataset: Dataset, recipe: Recipe, seconds: float, fused_attention: bool) -> Result:
    """Like `measure_training` for a new ranker, with torch's unfused attention unless `fused_attention` is true."""
    with contextlib.nullcontext() if fused_attention else sdpa_kernel(SDPBackend.MATH):
        return measure_training(Ranker(recipe, dataset.manifest.schema, DEVICE), dataset, seconds)


def run_in_subprocess(function: Callable[..., Any], *arguments: object) -> Any:
    """Return `function(*arguments)` from a new process, so that peak memory covers that call alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


@dataclasses.dataclass
class TrainingBenchmark:
    """The parts of the benchmark, configured by the command-line `options`. Each `run_` method yields its results."""

    options: argparse.Namespace

    def generate_cases(
        self, models: list[str], item_count: int, lengths: list[int]
    ) -> Iterator[tuple[Result, Dataset]]:
        """Yield each combination of `models`, `item_count` and `lengths` with a dataset. The options override them."""
        for case_item_count in self.options.items or [item_count]:
            for length in self.options.lengths or lengths:
                with tempfile.TemporaryDirectory() as directory:
                    dataset = generate_dataset(Path(directory), self.options.rows, case_item_count, length)
                    for model in self.options.models or models:
                        yield {"model": model, "items": case_item_count, "length": length}, dataset

    def build_recipe(self, case: Result, **settings: object) -> Recipe:
        """Return the recipe of `case` with `settings`, which `--set` overrides."""
        if "length" in load_model_class(case["model"]).settings_type.get_names():
            settings["length"] = case["length"]
        settings |= dict(assignment.split("=", 1) for assignment in self.options.set)
        return Recipe.resolve(case["model"], settings, PUBLISHED_SAMPLE_COUNT)

    def run_epoch(self) -> Iterator[Result]:
        for case, dataset in self.generate_cases(["rankmixer"], PUBLISHED_ITEM_COUNT, [PUBLISHED_LENGTH]):
            recipe = self.build_recipe(case)
            if self.options.ray:
                yield case | run_in_subprocess(measure_ray_training, dataset, recipe)
            else:
                yield case | run_in_subprocess(measure_model, dataset, recipe, self.options.seconds or math.inf)

    def run_models(self) -> Iterator[Result]:
        seconds = self.options.seconds or SHORT_RUN_SECONDS
        for case, dataset in self.generate_cases(list(MODELS), SHORT_RUN_ITEM_COUNT, [PUBLISHED_LENGTH, 1000]):
            recipe = self.build_recipe(case)
            cost, batch_size = measure_cost(recipe, dataset.manifest.schema), recipe.training.batch_size
            # With long histories the batch is halved until a step fits in `seconds`, so the optimizer's share grows.
            min_batch_size = batch_size if case["length"] <= PUBLISHED_LENGTH else 16
            estimate_seconds = functools.partial(cost.estimate_seconds, gpu=ON_GPU, threads=torch.get_num_threads())
            while batch_size > min_batch_size and estimate_seconds(batch_size, 0) > seconds:
                batch_size //= 2
            recipe = self.build_recipe(case, batch_size=batch_size, run_length=recipe.training.run_length)
            yield case | run_in_subprocess(measure_model, dataset, recipe, seconds)

    def run_checkpoint(self) -> Iterator[Result]:
        for case, dataset in self.generate_cases(["rankmixer"], PUBLISHED_ITEM_COUNT, [PUBLISHED_LENGTH]):
            yield case | run_in_subprocess(measure_checkpoint, dataset, self.build_recipe(case))

    def run_optimisations(self) -> Iterator[Result]:
        batch_size, seconds = 2048 if ON_GPU else 64, self.options.seconds or SHORT_RUN_SECONDS
        baseline = {"precision": "float32", "run_length": 1, "compile": "off"}
        # The settings that each optimisation adds, or None if this machine does not support it.
        optimisations: dict[str, dict[str, object] | None] = {
            "none": {"batch_size": batch_size, "micro_batch": batch_size, **baseline},
            "fused attention": {},
            "bf16": {"precision": "bf16"} if hardware.should_use_bf16("auto", DEVICE) else None,
            "run_length=8": {"run_length": 8},
            "activation checkpointing": {"checkpointing": True},
            "compilation": {"compile": "on"} if hardware.has_compiler() else None,
        }
        for case, dataset in self.generate_cases(["onetrans"], SHORT_RUN_ITEM_COUNT, [1000]):
            settings: dict[str, object] = {}
            for name, added_settings in optimisations.items():
                if added_settings is not None:
                    settings |= added_settings
                    recipe = self.build_recipe(case, **settings)
                    result = run_in_subprocess(measure_optimisation, dataset, recipe, seconds, name != "none")
                    yield case | {"added": name} | result


PARTS = {
    "pass": TrainingBenchmark.run_epoch,
    "models": TrainingBenchmark.run_models,
    "checkpoint": TrainingBenchmark.run_checkpoint,
    "optimisations": TrainingBenchmark.run_optimisations,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    parser.add_argument("--models", nargs="+", choices=MODELS, metavar="NAME", help="default: set by each part")
    parser.add_argument("--lengths", nargs="+", type=int, help="history lengths; default: set by each part")
    parser.add_argument("--items", nargs="+", type=int, help="rows of the item table; default: set by each part")
    parser.add_argument("--rows", type=int, default=2**22 if ON_GPU else 2**19, help="training samples per epoch")
    parser.add_argument("--seconds", type=float, help="training time limit; default: 3, or none for the part `pass`")
    parser.add_argument("--set", action="append", default=[], metavar="K=V", help="change a setting in every run")
    parser.add_argument("--ray", action="store_true", help="run the part `pass` through `unirank.train`")
    parser.add_argument("--json", action="store_true", help="print one object at the end, and the lines on stderr")
    options = parser.parse_args()

    def print_result(title: str, result: Result) -> Result:
        line = " ".join(f"{key}={value}" for key, value in result.items())
        print(f"{title}: {line}", file=sys.stderr if options.json else sys.stdout, flush=True)
        return result

    matmul_flops = run_in_subprocess(measure_matmul_flops, hardware.should_use_bf16("auto", DEVICE))
    machine = {
        "hardware": hardware.describe_device(DEVICE),
        "torch": torch.__version__,
        "matmul_gflops": round(matmul_flops / 1e9),
    }
    results: Result = {"machine": print_result("machine", machine)}
    for part in options.parts:
        results[part] = [print_result(part, result) for result in PARTS[part](TrainingBenchmark(options))]
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
