"""Planning CPUs, GPUs and memory before any job starts, so that a request that cannot fit is rejected."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import ray
import torch

from unirank.data.blocks import Manifest
from unirank.data.sampling import BUFFER_BLOCKS
from unirank.display import ProgressCallback, format_count, format_size
from unirank.errors import UniRankError
from unirank.runtime._ray_compat import detect_cpu_count, detect_memory_bytes
from unirank.runtime.nodes import NodeResources, list_cluster_nodes
from unirank.training.cost import Cost
from unirank.training.micro_batch import get_cpu_activation_budget
from unirank.training.threaded_step import CONCURRENT_MICRO_BATCHES

# Each worker leaves this fraction of a CPU unreserved. Otherwise the tasks that read its blocks would never start.
READ_TASK_CPU_RESERVE = 0.1
MAX_TRIALS_PER_GPU = 4
_PROCESS_BYTES = 700 * 10**6  # Python, torch and Ray
_CUDA_PROCESS_BYTES = 2500 * 10**6  # Python, torch, Ray and CUDA's libraries
_USABLE_MEMORY_FRACTION = 0.85
_MAX_LAUNCH_BOUND_STEP_FLOPS = 10**11  # A smaller step spends most of its time launching kernels.
_ASSUMED_GPU_MEMORY = 15 * 10**9  # For a cluster, whose GPU nodes may not have started yet.
_MAX_THREADS = 16


@dataclass(frozen=True)
class Capacity:
    """The total resources of a machine or cluster.

    Attributes:
        cpus: The number of CPUs.
        gpus: The number of GPUs.
        memory: The bytes of host memory.
        gpu_memory: The bytes of one GPU, if known.
        nodes: The resources of each node. Empty means a single machine.
    """

    cpus: int
    gpus: int
    memory: int
    gpu_memory: int | None = None
    nodes: tuple[NodeResources, ...] = ()

    @classmethod
    def detect(cls, callback: ProgressCallback | None = None) -> Capacity:
        """Return the capacity of the connected cluster when fully scaled up, or else of this machine.

        `callback` receives messages about nodes that have yet to join.
        """
        gpu_count = torch.cuda.device_count()
        gpu_memory = torch.cuda.get_device_properties(0).total_memory if gpu_count else None
        if not ray.is_initialized():
            return cls(detect_cpu_count(), gpu_count, detect_memory_bytes(), gpu_memory)
        nodes = list_cluster_nodes(callback or ProgressCallback())
        return cls.from_nodes(nodes, gpu_memory if len(nodes) == 1 else None)

    @classmethod
    def from_nodes(cls, nodes: Sequence[NodeResources], gpu_memory: int | None = None) -> Capacity:
        """Return the total of `nodes`, whose GPUs have `gpu_memory` bytes each."""
        cpus, gpus, memory = map(sum, zip(*nodes, strict=True))
        return cls(cpus, gpus, memory, gpu_memory, tuple(nodes))

    def compute_memory_shares(self, threads: int, per_gpu: int) -> list[int]:
        """Return the host memory of each worker slot, in descending order.

        A node's k-th slot gets 1/k of the node's usable memory.

        Args:
            threads: The CPUs of each worker.
            per_gpu: The workers that share one GPU, or 0 if they use no GPU.
        """
        shares = []
        for cpus, gpus, memory in self.nodes or [NodeResources(self.cpus, self.gpus, self.memory)]:
            slot_count = min(cpus // threads, gpus * per_gpu) if per_gpu else cpus // threads
            shares += [int(memory * _USABLE_MEMORY_FRACTION) // count for count in range(1, slot_count + 1)]
        return sorted(shares, reverse=True)

    def count_worker_slots(self, threads: int, per_gpu: int) -> int:
        """Return how many workers fit, each within one node. See `compute_memory_shares` for the arguments."""
        return len(self.compute_memory_shares(threads, per_gpu))


@dataclass(frozen=True)
class ResourceRequest:
    """The options --workers, --threads, --parallel and --device. `plan_placement` replaces each None."""

    workers: int = 1
    threads: int | None = None
    parallel: int | None = None
    device: str = "auto"

    def validate(self, capacity: Capacity) -> None:
        """Raise `UniRankError` if an option is invalid, or if the request exceeds `capacity`."""
        counts = {"workers": self.workers, "threads": self.threads, "parallel": self.parallel}
        for option, value in counts.items():
            if value is not None and value < 1:
                raise UniRankError(f"--{option} must be at least 1, not {value}.")
        if self.device not in ("auto", "cpu", "gpu"):
            raise UniRankError(f"--device must be auto, cpu or gpu, not '{self.device}'.")
        options = " ".join(f"--{option} {value}" for option, value in counts.items() if value)
        worker_count, threads = self.workers * (self.parallel or 1), self.threads or 1
        per_gpu = (MAX_TRIALS_PER_GPU if self.workers == 1 else 1) if self.uses_gpu(capacity) else 0
        if per_gpu and worker_count > capacity.gpus * per_gpu:
            raise UniRankError(
                f"{options} needs {format_count(-(-worker_count // per_gpu), 'GPU')}, but there are {capacity.gpus}."
                "\nLower --workers or --parallel, or pass --device cpu."
            )
        if (cpu_count := worker_count * threads) > capacity.cpus:
            raise UniRankError(
                f"{options} needs {cpu_count} CPUs, but there are {capacity.cpus}."
                "\nLower --workers, --threads or --parallel."
            )
        if worker_count > (slot_count := capacity.count_worker_slots(threads, per_gpu)):
            raise UniRankError(
                f"{options} exceeds the cluster capacity of {format_count(slot_count, 'worker')}, "
                "since a worker cannot span nodes.\nLower --workers or --threads."
            )

    def uses_gpu(self, capacity: Capacity) -> bool:
        """Return whether `device` resolves to a GPU, given `capacity`."""
        return self.device == "gpu" or (self.device == "auto" and capacity.gpus > 0)


@dataclass(frozen=True)
class ResourceRequirements:
    """The estimated minimum requirements of one worker.

    Attributes:
        memory: The bytes on its device, for the training state, two block buffers and a micro-batch.
        gpu_host_memory: The additional bytes of host memory, if the device is a GPU.
        is_launch_bound: Whether a step is so small that it would leave a GPU mostly idle.
    """

    memory: int
    gpu_host_memory: int = 0
    is_launch_bound: bool = False

    @classmethod
    def from_cost(cls, cost: Cost, manifest: Manifest, batch_size: int) -> ResourceRequirements:
        """Estimate the requirements of training a model of `cost` on the blocks of `manifest` at `batch_size`."""
        event_counts = sorted(block.events for block in manifest.blocks)
        event_bytes = 8 * (2 + sum(field.slots for field in manifest.schema.context + manifest.schema.item))
        buffer_bytes = sum(event_counts[-2 * BUFFER_BLOCKS :]) * event_bytes
        activation_bytes = CONCURRENT_MICRO_BATCHES * get_cpu_activation_budget(cost)
        # Embedding tables are copied to the host for a checkpoint, and dense weights are initialized there.
        host_weight_bytes = 4 * max(cost.embedding_parameters, cost.dense_parameters)
        return cls(
            memory=_PROCESS_BYTES + cost.state_bytes + buffer_bytes + activation_bytes,
            gpu_host_memory=_CUDA_PROCESS_BYTES + buffer_bytes + host_weight_bytes,
            is_launch_bound=batch_size * cost.flops <= _MAX_LAUNCH_BOUND_STEP_FLOPS,
        )

    @classmethod
    def from_maximum(cls, requirements: Sequence[ResourceRequirements]) -> ResourceRequirements:
        """Return the smallest requirements that cover each of `requirements`."""
        memory, gpu_host_memory, is_launch_bound = zip(*map(astuple, requirements), strict=True)
        return cls(max(memory), max(gpu_host_memory), all(is_launch_bound))


@dataclass(frozen=True)
class Placement:
    """The resources assigned to trials. The field names are JSON keys.

    Attributes:
        workers: The processes of one trial.
        threads: The threads of one worker.
        gpu: Whether workers train on GPUs.
        parallel: The number of concurrent trials.
        host_memory: The bytes of host memory available to one worker.
        gpu_memory: The bytes of a whole GPU, if known.
        per_gpu: The trials that share one GPU.
    """

    workers: int
    threads: int
    gpu: bool
    parallel: int
    host_memory: int
    gpu_memory: int | None = None
    per_gpu: int = 1

    @property
    def worker_resources(self) -> dict[str, float]:
        """The Ray resources that one worker requests."""
        # Ray's resolution is 0.0001. Round down, or three thirds of a GPU might not fit.
        gpu_resources = {"GPU": 10_000 // self.per_gpu / 10_000} if self.gpu else {}
        return {"CPU": self.threads - READ_TASK_CPU_RESERVE, **gpu_resources}

    def adapt_to(self, requirements: ResourceRequirements) -> Placement:
        """Return the placement of a trial with `requirements`: a whole GPU if a fraction is too small for it.

        Raises:
            UniRankError: A worker needs more host or GPU memory than is available.
        """
        limits = [("memory", requirements.gpu_host_memory if self.gpu else requirements.memory, self.host_memory)]
        if self.gpu and self.gpu_memory:
            limits.append(("GPU memory", requirements.memory, self.gpu_memory))
        for resource, required_bytes, available_bytes in limits:
            if required_bytes > available_bytes:
                raise UniRankError(
                    f"A worker needs about {format_size(required_bytes)} of {resource}, but only "
                    f"{format_size(available_bytes)} is available."
                    "\nUse a smaller model, lower --workers or --parallel, or pass --user-fraction."
                )
        fits_fraction = _count_trials_per_gpu(requirements, self.gpu_memory) >= self.per_gpu
        return self if fits_fraction else replace(self, per_gpu=1)


def plan_placement(
    request: ResourceRequest, capacity: Capacity, requirements: ResourceRequirements, max_parallel: int
) -> Placement:
    """Return a placement with as many concurrent trials as fit, which divides the CPUs among their workers.

    Args:
        request: The user's options, which the placement follows.
        capacity: The available resources.
        requirements: The requirements of one worker.
        max_parallel: The limit on concurrent trials, unless `request.parallel` is set.

    Raises:
        UniRankError: `request` is invalid, or does not fit in `capacity`.
    """
    request.validate(capacity)
    uses_gpu, workers, min_threads = request.uses_gpu(capacity), request.workers, request.threads or 1
    # NCCL requires a separate GPU for each rank.
    may_share_gpu = uses_gpu and workers == 1 and (requirements.is_launch_bound or bool(request.parallel))
    max_per_gpu = _count_trials_per_gpu(requirements, capacity.gpu_memory) if may_share_gpu else int(uses_gpu)
    min_host_memory = requirements.gpu_host_memory if uses_gpu else requirements.memory
    slot_count = sum(share >= min_host_memory for share in capacity.compute_memory_shares(min_threads, max_per_gpu))
    parallel = request.parallel or max(min(slot_count // workers, max_parallel), 1)
    process_count = parallel * workers

    def fits(threads: int, per_gpu: int) -> bool:
        return capacity.count_worker_slots(threads, per_gpu) >= process_count

    per_gpu = next((count for count in range(int(uses_gpu), max_per_gpu + 1) if fits(min_threads, count)), None)
    if per_gpu is None:
        raise UniRankError(
            f"--parallel {parallel} exceeds the GPU memory at {format_size(requirements.memory)} per trial."
            "\nLower --parallel."
        )
    threads = request.threads or max(count for count in range(1, _MAX_THREADS + 1) if fits(count, per_gpu))
    host_memory = capacity.compute_memory_shares(threads, per_gpu)[process_count - 1]
    placement = Placement(workers, threads, uses_gpu, parallel, host_memory, capacity.gpu_memory, max(per_gpu, 1))
    return placement.adapt_to(requirements)


def _count_trials_per_gpu(requirements: ResourceRequirements, gpu_memory: int | None) -> int:
    """Allow each trial twice its minimum memory, so that its micro-batch stays efficient."""
    return min(max((gpu_memory or _ASSUMED_GPU_MEMORY) // (2 * requirements.memory), 1), MAX_TRIALS_PER_GPU)
