"""The code that runs on a worker: training one recipe, or evaluating saved weights."""

import gc
from dataclasses import dataclass, replace
from functools import cache, partial

import ray
import torch

from unirank.data.blocks import MANIFEST_FILE, BlockReader, Dataset
from unirank.distributed import DistributedContext
from unirank.runtime.failures import Failure
from unirank.runtime.nodes import check_shared_storage
from unirank.runtime.resources import Placement
from unirank.runtime.rpc import DriverChannel
from unirank.runtime.tasks import get_task_result
from unirank.storage import Location
from unirank.training.checkpoint import CheckpointConfig
from unirank.training.evaluation import Evaluation
from unirank.training.hardware import CPU, reset_peak_memory
from unirank.training.latency import measure_scoring_latency
from unirank.training.loop import evaluate_split, fit
from unirank.training.ranker import Ranker
from unirank.training.recipe import Recipe

# A reused worker process keeps the stream of its last dataset, and thus its cached blocks.
_stream_cache: dict[tuple[Location, str], BlockReader] = {}


@dataclass(frozen=True)
class Job:
    """One attempt at a trial.

    Attributes:
        trial_number: Identifies the job's requests to the driver.
        recipe: The model, settings and seed.
        dataset: The blocks to train and evaluate on.
        placement: The resources of each worker.
        channel: Carries `(trial_number, event)` for each training event, and finally the `Outcome` or a `Failure`.
        checkpoints: The checkpoint directory and interval.
        sentinel_file: A file that the driver wrote next to the checkpoints, to verify that the storage is shared.
        weights_path: The destination of the final weights, or None to discard them.
        evaluates_test: Whether a finished job also evaluates the test split and measures the scoring latency.
        max_micro_batch_size: The limit after a larger micro-batch has run out of memory.
    """

    trial_number: int
    recipe: Recipe
    dataset: Dataset
    placement: Placement
    channel: DriverChannel
    checkpoints: CheckpointConfig
    sentinel_file: Location
    weights_path: Location | None = None
    evaluates_test: bool = False
    max_micro_batch_size: int | None = None


def run_job(job: Job) -> None:
    """Train `job` in this process, alone or as one rank of a process group, resuming from any checkpoint.

    An exception is sent to the driver as a `Failure`. It is also re-raised if the job has several workers or a GPU.
    """
    send_event = partial(job.channel.send_request, job.trial_number)
    try:
        check_shared_storage(job.sentinel_file, job.sentinel_file.parent)
        check_shared_storage(job.dataset.directory / MANIFEST_FILE, job.dataset.directory)
        device = _configure_device(job.placement)
        manifest, reader = job.dataset.manifest, _get_block_stream(job.dataset)
        _freeze_imported_objects()
        reset_peak_memory()
        ranker = Ranker(job.recipe, manifest.schema, device)
        outcome = fit(
            ranker,
            manifest,
            reader,
            send_event,
            checkpoints=job.checkpoints,
            max_micro_batch_size=job.max_micro_batch_size,
        )
        if outcome.state == "finished" and job.evaluates_test:
            test = evaluate_split(ranker, manifest, reader, "test", job.max_micro_batch_size)
            outcome = replace(outcome, test=test, scoring_latency=measure_scoring_latency(ranker, manifest, reader))
        if DistributedContext.from_process_group(device).rank == 0:
            if outcome.state == "finished" and job.weights_path:
                ranker.save(job.weights_path)
            send_event(outcome)
    except Exception as error:
        send_event(Failure.from_exception(error))
        if job.placement.workers > 1 or job.placement.gpu:
            raise  # Ray then stops the ranks that block in a collective, and does not reuse a broken CUDA context.


def evaluate_test_split(
    recipe: Recipe, weights_path: Location, dataset: Dataset, placement: Placement, max_micro_batch_size: int | None
) -> Evaluation:
    """Evaluate saved weights on the test split in a Ray task, and return the metrics of each task.

    Args:
        recipe: Names the model class.
        weights_path: The file that `Ranker.save` wrote.
        dataset: The blocks to evaluate on.
        placement: The Ray task gets one worker's resources, with a whole GPU if it uses one.
        max_micro_batch_size: The limit on samples per forward pass, if any.

    Raises:
        UniRankError: The weights or a block cannot be read.
    """
    placement = replace(placement, per_gpu=1)
    resources = placement.worker_resources
    task = ray.remote(_evaluate_on_worker).options(num_cpus=resources["CPU"], num_gpus=resources.get("GPU", 0))
    return get_task_result(task.remote(recipe, weights_path, dataset, placement, max_micro_batch_size))


def _evaluate_on_worker(
    recipe: Recipe, weights_path: Location, dataset: Dataset, placement: Placement, max_micro_batch_size: int | None
) -> Evaluation:
    ranker = Ranker.load(weights_path, _configure_device(placement), model=recipe.model)
    return evaluate_split(ranker, dataset.manifest, _get_block_stream(dataset), "test", max_micro_batch_size)


def _configure_device(placement: Placement) -> torch.device:
    torch.set_num_threads(placement.threads)
    torch.compiler.reset()  # Graphs of earlier trials would count towards the recompilation limit.
    if not placement.gpu:
        return CPU
    # Ray does not enforce fractional GPUs. Limit the trial to its fraction, minus a margin for its CUDA context.
    torch.cuda.set_per_process_memory_fraction(1.0 if placement.per_gpu == 1 else 0.8 / placement.per_gpu)
    return torch.device("cuda", torch.cuda.current_device())


@cache
def _freeze_imported_objects() -> None:
    """Exclude the existing objects from garbage collection, once. They would add 0.25 s to every full collection."""
    gc.freeze()


def _get_block_stream(dataset: Dataset) -> BlockReader:
    from unirank.runtime.streaming import BlockStream  # A study with no remaining trials need not import Ray Data.

    key = (dataset.directory, dataset.manifest.fingerprint)
    if key not in _stream_cache:
        _stream_cache.clear()
        _stream_cache[key] = BlockStream(dataset)
    return _stream_cache[key]
