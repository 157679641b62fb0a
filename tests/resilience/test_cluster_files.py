"""The files in cluster/, validated offline. No test launches a cluster."""

import re
from pathlib import Path

import pytest
import yaml

from unirank.runtime.nodes import NodeResources, list_launchable_nodes
from unirank.runtime.resources import Capacity, ResourceRequest, ResourceRequirements, plan_placement

REPOSITORY_ROOT = Path(__file__).parents[2]
HEAD, WORKER = NodeResources(16, 0, 64 * 10**9), NodeResources(8, 1, 32 * 10**9)


def load_cluster_config(name):
    """Load and validate cluster/`name` as `ray up` does, before it calls the provider."""
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((REPOSITORY_ROOT / "cluster" / name).read_text()))
    validate_config(config)
    return config


@pytest.mark.parametrize("name", ["aws.yaml", "on-premises.yaml"])
def test_cluster_config_matches_ray_schema_and_opens_no_port(name):
    config = load_cluster_config(name)
    assert config["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert "security_group" not in config["provider"]
    assert not config["setup_commands"] + config["head_setup_commands"] + config["worker_setup_commands"]


def test_kuberay_job_has_valid_entrypoint_and_network_policy():
    import typer

    from unirank.cli.app import app

    job, policy = yaml.safe_load_all((REPOSITORY_ROOT / "cluster" / "kuberay-job.yaml").read_text())
    cluster, (_, command, *arguments) = job["spec"]["rayClusterSpec"], job["spec"]["entrypoint"].split()
    assert typer.main.get_group(app).commands[command].make_context(command, arguments).params["storage"][:5] == "s3://"
    assert f"\nray=={cluster['rayVersion']}\n" in (REPOSITORY_ROOT / "constraints.txt").read_text()
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    pods = [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
    for pod in (*pods, job["spec"]["submitterPodTemplate"]):
        assert pod["metadata"]["labels"] == policy["spec"]["podSelector"]["matchLabels"]


def test_dockerfile_copies_existing_files_and_cluster_files_contain_no_secret():
    copied = re.findall(r"^COPY (.+) \S+$", (REPOSITORY_ROOT / "cluster" / "Dockerfile").read_text(), re.MULTILINE)
    allowed = re.findall(
        r"^!(.+)$", (REPOSITORY_ROOT / "cluster" / "Dockerfile.dockerignore").read_text(), re.MULTILINE
    )
    assert sorted(" ".join(copied).split()) == sorted(name for name in allowed if (REPOSITORY_ROOT / name).exists())
    for file in (REPOSITORY_ROOT / "cluster").iterdir():
        assert not re.search(r"AKIA|ACCESS_KEY|AUTH_TOKEN|PASSWORD|PRIVATE KEY|0\.0\.0\.0", file.read_text())


@pytest.mark.parametrize("live_worker_count", [0, 3, 8])
def test_plan_placement_includes_launchable_nodes(live_worker_count):
    live_nodes = [HEAD, *[WORKER] * live_worker_count]
    launchable_nodes = list_launchable_nodes(load_cluster_config("aws.yaml"), live_nodes)
    assert launchable_nodes == [WORKER] * (8 - live_worker_count)
    placement = plan_placement(
        ResourceRequest(workers=2),
        Capacity.from_nodes(live_nodes + launchable_nodes),
        ResourceRequirements(10**9),
        max_parallel=20,
    )
    assert (placement.gpu, placement.parallel, placement.threads) == (True, 4, 8)


def test_list_launchable_nodes_respects_cluster_max_workers():
    assert list_launchable_nodes(load_cluster_config("aws.yaml") | {"max_workers": 5}, [HEAD, WORKER]) == [WORKER] * 4
    assert (
        list_launchable_nodes(load_cluster_config("on-premises.yaml"), [WORKER])
        == list_launchable_nodes({}, [HEAD])
        == []
    )
