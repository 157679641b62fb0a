"""The training loop: one epoch over a dataset, in rounds. It is independent of Ray and MLflow."""

import math
import time
from dataclasses import replace
from typing import Literal

import numpy as np
import torch

from unirank.data.blocks import BlockReader, Manifest
from unirank.data.loader import BatchLoader, load_round_buffers
from unirank.data.sampling import Schedule
from unirank.data.schema import Split
from unirank.distributed import DistributedContext
from unirank.errors import UniRankError
from unirank.training import hardware
from unirank.training.checkpoint import CheckpointConfig, CheckpointManager, LoopState
from unirank.training.cost import Cost, measure_cost
from unirank.training.cuda_graph import CudaGraphLearner, can_use_cuda_graph
from unirank.training.evaluation import DivergedError, Evaluation, evaluate_blocks, get_rung_blocks
from unirank.training.events import CheckpointStart, EventListener, Outcome, Progress, RoundEnd, Setup, TrainingEvent
from unirank.training.micro_batch import find_max_micro_batch_size
from unirank.training.ranker import Ranker
from unirank.training.recipe import strip_legacy_settings
from unirank.training.step import Learner
from unirank.training.threaded_step import CONCURRENT_MICRO_BATCHES, ThreadedLearner, choose_thread_count

PROGRESS_INTERVAL_SECONDS = 1.0
_MAX_INTERVAL_GROWTH = 8  # the factor by which the steps between two `Progress` events can grow at once
_EVALUATION_MICRO_BATCH_SIZE = 16_384
# Compiling takes under a minute. It halves the training time on a GPU, but gains little on a CPU.
_MIN_SECONDS_TO_COMPILE = 75


def fit(
    ranker: Ranker,
    manifest: Manifest,
    read: BlockReader,
    listener: EventListener = lambda _: True,
    *,
    checkpoints: CheckpointConfig | None = None,
    max_micro_batch_size: int | None = None,
) -> Outcome:
    """Train for one epoch. Under `torch.distributed`, every worker calls this with the same arguments.

    It seeds torch's global RNG, for dropout.

    Args:
        ranker: The model to train in place, with the recipe that holds the settings.
        manifest: The dataset's manifest.
        read: The reader of the dataset's blocks, such as `Dataset.read`.
        listener: Receives each event on rank 0, and returns whether to continue.
        checkpoints: Where to write checkpoints. Training resumes from one that is already there.
        max_micro_batch_size: A limit on the micro-batch, in addition to the `micro_batch` setting and device memory.

    Returns:
        The outcome. A stop by `listener`, or a loss or score that is not finite, is reported in its `state`.

    Raises:
        UniRankError: If a block or the checkpoint is unusable, storage fails, the model does not fit in GPU memory, or
            compile=on is set without a C++ compiler.
    """
    hardware.retain_freed_memory()
    return _TrainingLoop(ranker, manifest, read, listener, checkpoints, max_micro_batch_size).run()


def evaluate_split(
    ranker: Ranker, manifest: Manifest, read: BlockReader, split: Split, max_micro_batch_size: int | None = None
) -> Evaluation:
    """Return the metrics of `ranker` on all of `split`, in micro-batches that fit its device.

    The other arguments are those of `fit`. Raises `DivergedError` if a score is not finite.
    """
    requested_size = max_micro_batch_size or ranker.recipe.training.micro_batch or _EVALUATION_MICRO_BATCH_SIZE
    micro_batch_size = find_max_micro_batch_size(ranker, measure_cost(ranker.recipe, manifest.schema), requested_size)
    context = DistributedContext.from_process_group(ranker.device)
    return evaluate_blocks(ranker, manifest, read, split, context, micro_batch_size=micro_batch_size)


class _StoppedError(Exception):
    """The listener stopped the run."""


class _TrainingLoop:
    """The state of one call of `fit`."""

    def __init__(
        self,
        ranker: Ranker,
        manifest: Manifest,
        read_blocks: BlockReader,
        listener: EventListener,
        checkpoints: CheckpointConfig | None,
        max_micro_batch_size: int | None,
    ) -> None:
        self.ranker, self.manifest, self.read_blocks, self.listener = ranker, manifest, read_blocks, listener
        self.context = context = DistributedContext.from_process_group(ranker.device)
        recipe, settings = ranker.recipe, ranker.recipe.training
        self.schedule = Schedule(
            manifest.blocks, recipe.seed, settings.batch_size, context.world_size, settings.run_length
        )

        cost = measure_cost(recipe, manifest.schema)
        run_identity = [strip_legacy_settings(recipe.model, recipe.get_settings()), recipe.seed, manifest.fingerprint]
        self.checkpoint_manager = (
            CheckpointManager(checkpoints, context, run_identity, cost.state_bytes) if checkpoints else None
        )
        resumed = self.checkpoint_manager.stored_state if self.checkpoint_manager else None

        self.step_sizes_by_round = [self.schedule.get_step_sizes(index) for index in range(settings.data_rounds)]
        step_sizes = np.concatenate(self.step_sizes_by_round)
        self.sample_count = int(step_sizes.sum())
        compiled = bool(context.all_gather_int(self._should_compile(cost, len(step_sizes))).all())
        local_batch_size = int(step_sizes.max(initial=1))
        limits = [
            settings.micro_batch or max(local_batch_size, _EVALUATION_MICRO_BATCH_SIZE),
            max_micro_batch_size,
            resumed and resumed.max_micro_batch_size,
        ]
        requested_size = min(limit for limit in limits if limit)
        local_max_size = find_max_micro_batch_size(ranker, cost, requested_size, cost.optimizer_bytes)
        self.max_micro_batch_size = int(context.all_gather_int(local_max_size).min())
        self.learner, micro_batch_size = _build_learner(
            ranker, context, cost, local_batch_size, self.max_micro_batch_size, compiled=compiled
        )
        self.setup = Setup(
            hardware=hardware.describe_device(context.device),
            precision="bf16" if ranker.bf16 else "float32",
            compiled=compiled,
            micro_batch=micro_batch_size,
            steps=len(step_sizes),
            cost=cost,
            steps_done=resumed.progress.step if resumed else 0,
            rounds_done=resumed.round_index if resumed else 0,
            gpu=context.device.type == "cuda",
        )
        torch.manual_seed(int(np.random.SeedSequence([recipe.seed, context.rank]).generate_state(1)[0]))  # for dropout
        self.progress = resumed.progress if resumed else Progress(step=0, samples=0, seconds=0.0, loss=0.0)
        self.worker_samples = np.array(resumed.worker_samples if resumed else [0] * context.world_size, dtype=np.int64)
        if self.checkpoint_manager and resumed:
            self.checkpoint_manager.restore(self.learner)

    def run(self) -> Outcome:
        """Train and validate the remaining rounds, and return the outcome."""
        try:
            self._emit_or_stop(self.setup)
            rung_blocks, last_round = get_rung_blocks(self.manifest), len(self.step_sizes_by_round) - 1
            for round_index in range(self.setup.rounds_done, last_round):
                self._train_round(round_index)
                self._emit_or_stop(RoundEnd(round_index, self.progress, self._validate(rung_blocks)))
            self._train_round(last_round)
            evaluation = self._validate(None)
            if len(rung_blocks) < len(self.manifest.blocks):
                rung_evaluation = self._validate(rung_blocks)
            else:
                rung_evaluation = {task: metrics.strip_details() for task, metrics in evaluation.items()}
            self._emit_or_stop(RoundEnd(last_round, self.progress, rung_evaluation))
        except _StoppedError:
            return self._build_outcome("stopped")
        except DivergedError:
            return self._build_outcome("diverged")
        return self._build_outcome("finished", evaluation)

    def _train_round(self, round_index: int) -> None:
        context, start_time = self.context, time.perf_counter()
        steps_done = self.progress.step - sum(map(len, self.step_sizes_by_round[:round_index]))
        completed_steps, remaining_steps = np.split(self.step_sizes_by_round[round_index], [steps_done])
        schema, skip_rows = self.manifest.schema, int(completed_steps[:, context.rank].sum())
        buffers = load_round_buffers(
            self.schedule, round_index, context.rank, self.read_blocks, schema, context.device, skip_rows
        )
        loader = BatchLoader(buffers, self.ranker.history_length, self.setup.micro_batch)
        steps_per_event = 1
        self.ranker.train()
        while len(remaining_steps):
            # Reading the loss synchronizes the host with the device, so it is done only once per `Progress` event.
            step_sizes, remaining_steps = remaining_steps[:steps_per_event], remaining_steps[steps_per_event:]
            loss = torch.zeros((), device=context.device)
            for step, row_counts in enumerate(step_sizes.tolist(), start=self.progress.step + 1):
                self.ranker.model.begin_update(step, self.setup.steps)
                local_row_count = row_counts[context.rank]
                loss += self.learner.update(loader.take_rows(local_row_count), local_row_count, sum(row_counts))
            mean_loss = float(context.all_reduce_sum(np.array([loss.item()]))[0] / step_sizes.sum())
            self.worker_samples += step_sizes.sum(0)
            if not math.isfinite(mean_loss):
                raise DivergedError
            seconds, start_time = time.perf_counter() - start_time, time.perf_counter()
            self._update_progress(len(step_sizes), seconds, mean_loss)
            should_continue, manager = self._emit_event(self.progress), self.checkpoint_manager
            if manager and (not should_continue or manager.is_due(self._estimate_remaining_seconds())):
                start_time += self._save_checkpoint(manager, round_index)
            if not should_continue:
                raise _StoppedError
            growth = min(PROGRESS_INTERVAL_SECONDS / seconds, _MAX_INTERVAL_GROWTH)
            steps_per_event = int(context.all_gather_int(math.ceil(len(step_sizes) * growth)).min())

    def _update_progress(self, step_count: int, seconds: float, loss: float) -> None:
        previous, samples = self.progress, int(self.worker_samples.sum())
        self.progress = replace(
            previous, step=previous.step + step_count, samples=samples, seconds=previous.seconds + seconds, loss=loss
        )
        if previous.step == self.setup.steps_done:
            self.progress = replace(
                self.progress,
                warm_up_samples=previous.warm_up_samples + samples - previous.samples,
                warm_up_seconds=previous.warm_up_seconds + seconds,
            )

    def _estimate_remaining_seconds(self) -> float:
        """Return 0 while only the warm-up has been timed, since its throughput would give a large overestimate."""
        throughput = self.progress.steady_throughput
        return (self.sample_count - self.progress.samples) / throughput if throughput else 0.0

    def _validate(self, blocks: range | None) -> Evaluation:
        return evaluate_blocks(
            self.ranker,
            self.manifest,
            self.read_blocks,
            "valid",
            self.context,
            micro_batch_size=self.max_micro_batch_size,
            blocks=blocks,
        )

    def _save_checkpoint(self, manager: CheckpointManager, round_index: int) -> float:
        """Write a checkpoint, and return the seconds that it took."""
        start_time = time.perf_counter()
        self._emit_event(CheckpointStart(self.progress.step))
        state = LoopState(round_index, self.progress, self.worker_samples.tolist(), self.max_micro_batch_size)
        manager.save(self.learner, state, start_time)
        return time.perf_counter() - start_time

    def _emit_or_stop(self, event: TrainingEvent) -> None:
        if not self._emit_event(event):
            raise _StoppedError

    def _emit_event(self, event: TrainingEvent) -> bool:
        """Pass `event` to the listener on rank 0, and return on every worker whether to continue."""
        should_continue = self.context.all_gather_int(self.context.rank > 0 or self.listener(event)).all()
        return bool(should_continue) or self.progress.step == self.setup.steps  # a complete epoch is never discarded

    def _should_compile(self, cost: Cost, step_count: int) -> bool:
        mode = self.ranker.recipe.training.compile
        if mode == "on" and not hardware.has_compiler():
            raise UniRankError("compile=on needs a C++ compiler, and none was found.\nInstall g++, or set compile=off.")
        gpu, local_samples = self.context.device.type == "cuda", self.sample_count / self.context.world_size
        seconds = cost.estimate_seconds(local_samples, step_count, gpu=gpu, threads=torch.get_num_threads())
        saves_time = gpu and seconds >= _MIN_SECONDS_TO_COMPILE and hardware.has_compiler()
        return mode == "on" or (mode == "auto" and saves_time)

    def _build_outcome(
        self, state: Literal["finished", "stopped", "diverged"], valid: Evaluation | None = None
    ) -> Outcome:
        peak_memory = int(self.context.all_gather_int(hardware.get_peak_memory(self.context.device)).max())
        seconds = self.checkpoint_manager.timer.total_write_seconds if self.checkpoint_manager else 0.0
        worker_samples = self.worker_samples.tolist()
        return Outcome(state, self.progress, worker_samples, peak_memory, valid, checkpoint_seconds=seconds)


def _build_learner(
    ranker: Ranker,
    context: DistributedContext,
    cost: Cost,
    local_batch_size: int,
    max_micro_batch_size: int,
    *,
    compiled: bool,
) -> tuple[Learner, int]:
    """Return the learner for a worker with at most `local_batch_size` rows per step, and its micro-batch size."""
    micro_batch_count = math.ceil(local_batch_size / max_micro_batch_size)
    if context.device.type == "cpu" and context.world_size == 1 and not compiled and micro_batch_count > 1:
        thread_count = choose_thread_count(ranker.recipe, torch.get_num_threads(), cost.dense_parameters)
        if thread_count > 1:
            micro_batches_per_thread = math.ceil(micro_batch_count / CONCURRENT_MICRO_BATCHES)
            micro_batch_size = math.ceil(local_batch_size / (micro_batches_per_thread * thread_count))
            return ThreadedLearner(ranker, context, thread_count), micro_batch_size
    micro_batch_size = math.ceil(local_batch_size / micro_batch_count)
    if compiled and micro_batch_count == 1 and can_use_cuda_graph(ranker, context, cost, local_batch_size):
        return CudaGraphLearner(ranker, context, micro_batch_size), micro_batch_size
    return Learner(ranker, context, micro_batch_size if compiled else 0), micro_batch_size
