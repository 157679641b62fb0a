"""Cluster nodes: the live ones, those that the autoscaler can launch, and checks of their code and storage."""

import time
import uuid
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ray
import yaml

from unirank.display import ProgressCallback, format_count
from unirank.errors import UniRankError
from unirank.files import compute_files_digest
from unirank.runtime._ray_compat import CLUSTER_CONFIG_FILE, HEAD_NODE_RESOURCES
from unirank.storage import Location, StorageError, wrap_storage_errors

_JOIN_TIMEOUT_SECONDS = 600
_MAX_PLANNED_NODES_PER_TYPE = 1000
_ASSUMED_MEMORY_PER_CPU = 4 * 10**9
_verified_nodes: set[tuple[str, Location]] = set()  # (node id, storage)


class NodeResources(NamedTuple):
    """The CPUs, GPUs and bytes of host memory of one node."""

    cpus: int
    gpus: int
    memory: int

    @classmethod
    def from_ray_resources(cls, resources: Mapping[str, float]) -> NodeResources:
        """Convert Ray's `resources` of a node. If they give no memory, assume 4 GB per CPU."""
        cpus = int(resources.get("CPU", 0))
        memory = int(resources.get("memory", 0) + resources.get("object_store_memory", 0))
        return cls(cpus, int(resources.get("GPU", 0)), memory or cpus * _ASSUMED_MEMORY_PER_CPU)


def list_cluster_nodes(callback: ProgressCallback) -> list[NodeResources]:
    """Return the live nodes and those that the autoscaler can launch, and report any wait for nodes to `callback`.

    A plan includes both, because pending work is what makes the autoscaler launch nodes.
    """
    config = ray.get(ray.remote(_read_cluster_config).options(num_cpus=0, resources=HEAD_NODE_RESOURCES).remote())
    _wait_for_static_nodes(config, callback)
    live_nodes = [NodeResources.from_ray_resources(node["Resources"]) for node in _list_live_nodes()]
    if launchable_nodes := list_launchable_nodes(config, live_nodes):
        callback.on_message(
            f"The cluster has {format_count(len(live_nodes), 'node')} and can add {len(launchable_nodes)}. "
            "Trials start as nodes join."
        )
    return live_nodes + launchable_nodes


def list_launchable_nodes(config: Mapping[str, Any], live_nodes: list[NodeResources]) -> list[NodeResources]:
    """Return the worker nodes that the cluster configuration `config` allows in addition to `live_nodes`."""
    node_types = config.get("available_node_types", {})
    head = NodeResources.from_ray_resources(node_types.get(config.get("head_node_type"), {}).get("resources", {}))
    unmatched_counts = Counter((node.cpus, node.gpus) for node in live_nodes)
    unmatched_counts[head.cpus, head.gpus] -= 1
    launchable_nodes = []
    for node_type in sorted(node_types.values(), key=lambda node_type: -node_type.get("resources", {}).get("GPU", 0)):
        node = NodeResources.from_ray_resources(node_type.get("resources", {}))
        max_count = min(node_type.get("max_workers", 0), _MAX_PLANNED_NODES_PER_TYPE) if node.cpus else 0
        live_count = min(max_count, max(unmatched_counts[node.cpus, node.gpus], 0))
        unmatched_counts[node.cpus, node.gpus] -= live_count
        launchable_nodes += [node] * (max_count - live_count)
    max_node_count = config.get("max_workers", len(launchable_nodes) + len(live_nodes)) + 1
    return launchable_nodes[: max(max_node_count - len(live_nodes), 0)]


def check_nodes(storage: Location) -> None:
    """Verify the code and the access to `storage` of every other node that has CPUs, once per node.

    Raises:
        StorageError: A node cannot read or write the driver's `storage`.
        UniRankError: A node lacks UniRank, or its source differs from the driver's.
    """
    driver_node_id = ray.get_runtime_context().get_node_id()
    nodes = [node for node in _list_live_nodes() if node["NodeID"] != driver_node_id and node["Resources"].get("CPU")]
    if not (nodes := [node for node in nodes if (node["NodeID"], storage) not in _verified_nodes]):
        return
    sentinel_file = storage / f".check-{uuid.uuid4().hex}" / "sentinel"
    with wrap_storage_errors(storage):
        sentinel_file.write_bytes(b"")
    try:
        probe = ray.remote(num_cpus=0, max_retries=0)(_probe_node)
        result_refs = [
            probe.options(label_selector=build_node_selector(node["NodeID"])).remote(sentinel_file) for node in nodes
        ]
        expected_digest = _compute_source_digest()
        for node, result_ref in zip(nodes, result_refs, strict=True):
            _check_probe_result(node["NodeManagerAddress"], result_ref, expected_digest)
            _verified_nodes.add((node["NodeID"], storage))
    finally:
        with wrap_storage_errors(storage):
            sentinel_file.parent.delete()


def build_node_selector(node_id: str) -> dict[str, str]:
    """Return the Ray label selector that matches only the node `node_id`."""
    return {"ray.io/node-id": node_id}


def check_shared_storage(file: Location, directory: Location) -> None:
    """Raise `StorageError` unless this worker sees `file`, which the driver is known to have under `directory`."""
    with wrap_storage_errors(file, "read"):
        if not file.exists():
            raise StorageError(
                f"{directory} is not shared by all nodes."
                "\nPass --storage s3://..., or a directory that every node mounts."
            )


def _wait_for_static_nodes(config: Mapping[str, Any], callback: ProgressCallback) -> None:
    """Wait for on-premises nodes: their resources are unknown until they join, and `ray up` returns before that."""
    node_types = config.get("available_node_types", {}).values()
    expected_count = 1 + sum(
        node_type.get("min_workers", 0) for node_type in node_types if not node_type.get("resources", {}).get("CPU")
    )
    deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
    if (live_count := len(_list_live_nodes())) < expected_count:
        callback.on_message(
            f"{live_count} of {expected_count} nodes have joined. "
            f"Waiting up to {_JOIN_TIMEOUT_SECONDS // 60} min for the others."
        )
    while len(_list_live_nodes()) < expected_count and time.monotonic() < deadline:
        time.sleep(1)


def _check_probe_result(address: str, result_ref: Any, expected_digest: str) -> None:
    try:
        source_digest = ray.get(result_ref, timeout=120)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UniRankError):
            raise StorageError(f"On the node {address}: {error.cause}") from None
        source_digest = None
    except ray.exceptions.RayError:
        return  # The node is shutting down. Every job checks its storage again.
    if source_digest != expected_digest:
        raise UniRankError(
            f"The node {address} lacks UniRank, or has another version.\nInstall the same version on all nodes."
        )


def _probe_node(sentinel_file: Location) -> str:
    """Read and write next to `sentinel_file`, and return the digest of this node's source."""
    check_shared_storage(sentinel_file, sentinel_file.parent.parent)
    with wrap_storage_errors(sentinel_file.parent):
        (sentinel_file.parent / uuid.uuid4().hex).write_bytes(b"")
    return _compute_source_digest()


def _compute_source_digest() -> str:
    """Hash the whole package, since nodes run data preparation as well as training."""
    return compute_files_digest(sorted(Path(__file__).parents[1].rglob("*.py")))


def _read_cluster_config() -> dict[str, Any]:
    """Read the node types that `ray up` wrote on the head, with their resources filled in. Other clusters have none."""
    path = Path.home() / CLUSTER_CONFIG_FILE
    config = yaml.safe_load(path.read_text()) if path.exists() else {}
    return {key: config[key] for key in ("available_node_types", "head_node_type", "max_workers") if key in config}


def _list_live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]
