"""The placement of workers, the validation of a cluster's address, and the memory that evaluation holds."""

import socket
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.studies.support import MACHINE_CAPACITY
from tests.support import SCHEMA, build_tiny_ranker
from unirank.data.batches import Buffer
from unirank.data.synthetic import write_random_dataset
from unirank.errors import UniRankError
from unirank.runtime.nodes import NodeResources
from unirank.runtime.resources import Capacity, ResourceRequest, ResourceRequirements, plan_placement
from unirank.runtime.session import open_ray_session
from unirank.training.loop import evaluate_split

GB = 10**9
GPU_MACHINE = Capacity(32, 4, 100 * GB)
CPU_CLUSTER = Capacity(32, 0, 100 * GB, nodes=(NodeResources(8, 0, 10 * GB),) * 4)
GPU_CLUSTER = Capacity(24, 4, 100 * GB, nodes=(NodeResources(8, 0, 10 * GB), *[NodeResources(4, 1, 10 * GB)] * 4))
LAUNCH_BOUND = ResourceRequirements(GB, 3 * GB, is_launch_bound=True)


@pytest.mark.parametrize(
    ("resource_request", "capacity", "memory", "expected"),
    [
        (ResourceRequest(), MACHINE_CAPACITY, GB, (5, 1, False)),
        (ResourceRequest(workers=2), MACHINE_CAPACITY, GB, (4, 1, False)),
        (ResourceRequest(), MACHINE_CAPACITY, 12 * GB, (2, 4, False)),
        (ResourceRequest(workers=2), GPU_MACHINE, GB, (2, 8, True)),
        (ResourceRequest(parallel=2), CPU_CLUSTER, GB, (2, 8, False)),
        (ResourceRequest(), GPU_CLUSTER, GB, (4, 4, True)),
        (ResourceRequest(device="cpu", parallel=1, threads=3), GPU_MACHINE, GB, (1, 3, False)),
    ],
)
def test_plan_placement_fits_capacity_and_reserves_cpu_for_reading(resource_request, capacity, memory, expected):
    placement = plan_placement(resource_request, capacity, ResourceRequirements(memory), max_parallel=5)
    assert (placement.parallel, placement.threads, placement.gpu) == expected
    assert placement.parallel * placement.workers * placement.worker_resources["CPU"] < capacity.cpus


@pytest.mark.parametrize(
    ("resource_request", "memory", "message"),
    [
        (ResourceRequest(workers=9), 1, "needs 9 CPUs, but there are 8"),
        (ResourceRequest(workers=2, threads=2, parallel=3), 1, "needs 12 CPUs"),
        (ResourceRequest(device="gpu"), 1, "needs 1 GPU"),
        (ResourceRequest(workers=0), 1, "at least 1"),
        (ResourceRequest(workers=4), 10 * GB, "needs about 10.0 GB"),
    ],
)
def test_plan_placement_rejects_infeasible_request(resource_request, memory, message):
    with pytest.raises(UniRankError, match=message):
        plan_placement(resource_request, MACHINE_CAPACITY, ResourceRequirements(memory), 4)


@pytest.mark.parametrize(
    ("resource_request", "requirements", "max_parallel", "expected"),
    [
        (ResourceRequest(), LAUNCH_BOUND, 20, (8, 0.25)),
        (ResourceRequest(), LAUNCH_BOUND, 5, (5, 0.3333)),
        (ResourceRequest(), LAUNCH_BOUND, 2, (2, 1)),
        (ResourceRequest(), ResourceRequirements(10 * GB, 3 * GB, is_launch_bound=True), 20, (4, 0.5)),
        (ResourceRequest(), ResourceRequirements(GB, 3 * GB), 20, (2, 1)),
        (ResourceRequest(parallel=4), ResourceRequirements(GB, 3 * GB), 20, (4, 0.5)),
        (ResourceRequest(workers=2), LAUNCH_BOUND, 20, (1, 1)),
        # The host memory fits only one trial.
        (ResourceRequest(), ResourceRequirements(GB, 30 * GB, is_launch_bound=True), 20, (1, 1)),
    ],
)
def test_plan_placement_shares_gpu_between_small_trials(resource_request, requirements, max_parallel, expected):
    capacity = Capacity(16, 2, 64 * GB, gpu_memory=40 * GB)
    placement = plan_placement(resource_request, capacity, requirements, max_parallel)
    assert (placement.parallel, placement.worker_resources["GPU"]) == expected
    assert placement.adapt_to(ResourceRequirements(30 * GB, GB)).worker_resources["GPU"] == 1
    for excessive_requirements, message in (
        (ResourceRequirements(41 * GB, GB), "GPU memory"),
        (ResourceRequirements(GB, 60 * GB), "of memory"),
    ):
        with pytest.raises(UniRankError, match=message):
            placement.adapt_to(excessive_requirements)


@given(
    nodes=st.lists(
        st.builds(NodeResources, st.integers(1, 32), st.integers(0, 4), st.integers(8 * GB, 200 * GB)), min_size=1
    ),
    workers=st.integers(1, 3),
    requirements=st.builds(ResourceRequirements, st.integers(GB, 9 * GB), st.integers(GB, 9 * GB), st.booleans()),
)
def test_every_planned_worker_fits_on_node_with_cpu_left_for_reading(nodes, workers, requirements):
    try:
        placement = plan_placement(ResourceRequest(workers), Capacity.from_nodes(nodes), requirements, 30)
    except UniRankError:
        return
    worker_cpus, worker_gpus = placement.worker_resources["CPU"], placement.worker_resources.get("GPU", 0)
    worker_memory = requirements.gpu_host_memory if placement.gpu else requirements.memory
    slot_count = 0
    for cpus, gpus, memory in nodes:
        while cpus > worker_cpus and gpus >= worker_gpus and memory >= worker_memory:
            cpus, gpus, memory = cpus - worker_cpus, gpus - worker_gpus, memory - worker_memory
            slot_count += 1
    assert slot_count >= placement.parallel * workers


@pytest.mark.parametrize(
    ("address", "message"),
    [("http://127.0.0.1:{port}", "ray job submit"), ("127.0.0.1:{port}", "Cannot use the Ray cluster")],
)
def test_open_ray_session_rejects_invalid_address_immediately(tmp_path, address, message):
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))  # without listening, so that connections are refused
        with (
            pytest.raises(UniRankError, match=message),
            open_ray_session(tmp_path / "log", address=address.format(port=reserved_socket.getsockname()[1])),
        ):
            pass


def test_evaluate_split_holds_one_block_on_device(tmp_path, monkeypatch):
    dataset = write_random_dataset(tmp_path, SCHEMA, blocks=40, users=2, user_events=80)
    live_buffers, live_blocks, observations = weakref.WeakSet(), weakref.WeakValueDictionary(), []
    original_gather_batch = Buffer.gather_batch

    def read_blocks(indices):
        for block in dataset.read(indices):
            live_blocks[id(block)] = block
            yield block

    def gather_batch(buffer, rows, *arguments):
        live_buffers.add(buffer)
        observations.append((len(live_buffers), len(live_blocks), len(rows)))
        return original_gather_batch(buffer, rows, *arguments)

    monkeypatch.setattr(Buffer, "gather_batch", gather_batch)
    evaluation = evaluate_split(build_tiny_ranker(micro_batch=5), dataset.manifest, read_blocks, "test")
    assert evaluation["click"].rows == 40 * 16
    max_buffer_count, max_block_count, max_batch_size = map(max, zip(*observations, strict=True))
    assert (max_buffer_count, max_batch_size) == (1, 5)
    assert max_block_count <= 2
