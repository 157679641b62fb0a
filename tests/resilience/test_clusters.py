"""Real Ray clusters of two nodes. The second node cannot see the driver's home directory."""

import re
import shlex
import shutil

import pytest

from tests.resilience.cluster_harness import (
    FAULT_INJECTION_MODEL,
    RAY_COMMAND,
    REPOSITORY_ROOT,
    TRAINING_OPTIONS,
    UNIRANK_COMMAND,
    can_mount_tmpfs,
    find_free_port,
    is_port_open,
)

pytestmark = pytest.mark.ray


def read_documented_command(prefix, replacements):
    [line] = re.findall(rf"^ +({prefix} .*)$", (REPOSITORY_ROOT / "docs" / "clusters.md").read_text(), re.MULTILINE)
    for old, new in replacements.items():
        assert old in line
        line = line.replace(old, new)
    return shlex.split(line)


def build_report(harness, home):
    """Run the documented report command in a new `home`, and return the HTML."""
    arguments = read_documented_command("unirank report", {"BUCKET": "bucket"})
    harness.start_process(*UNIRANK_COMMAND, *arguments[1:], "--home", home, "--out", f"{home}.html").wait_for_exit()
    return (harness.directory / f"{home}.html").read_text()


def test_train_spans_two_nodes_and_matches_local_distributed_run(harness, small_demo):
    harness.start_head_node()
    harness.start_worker_node()
    arguments = [
        "train",
        "--model",
        FAULT_INJECTION_MODEL,
        "--dataset",
        small_demo.directory,
        *TRAINING_OPTIONS,
        "--workers",
        2,
        "--json",
    ]
    # Each node has one CPU, so each runs one of the two workers.
    result = harness.start_process(
        *UNIRANK_COMMAND, *arguments, "--address", harness.address, "--storage", "shared"
    ).wait_for_json()
    assert len(result["worker_samples"]) == 2 and min(result["worker_samples"]) > 0
    assert sum(result["worker_samples"]) == small_demo.manifest.samples("train")
    harness.assert_matches_uninterrupted_run(result["weights"], small_demo, workers=2)


@pytest.mark.slow
def test_documented_job_tunes_on_two_nodes_and_results_outlive_cluster(harness):
    storage, server = harness.start_s3_server(), harness.start_mlflow_server(port := find_free_port())
    nodes = [harness.start_head_node(), harness.start_worker_node()]
    server.wait_until(lambda: is_port_open(port))
    replacements = {"http://127.0.0.1:8265": harness.dashboard_url, "BUCKET": "bucket", "demo": "demo:5k"}
    small_study = [
        "--trials",
        2,
        "--set",
        "width=8",
        "--set",
        "depth=1",
        "--set",
        "length=4",
        "--set",
        "batch_size=256",
    ]
    job = harness.start_process(
        *RAY_COMMAND, *read_documented_command("ray job submit", replacements)[1:], *small_study
    ).wait_for_exit()
    assert "succeeded" in job.stdout
    for node in nodes:
        node.kill_all()

    parent, *children = harness.list_mlflow_runs(harness.directory / "laptop")
    assert [run["status"] for run in (parent, *children)] == ["FINISHED"] * 3
    assert {(child["tags"]["unirank.trainer"], child["rung_count"]) for child in children} == {("ray-train", 5)}
    [winner] = [child for child in children if "unirank.weights" in child["tags"]]
    assert winner["tags"]["unirank.blocks"].startswith(f"{storage}/datasets/")
    storage_copy = harness.copy_path(storage, harness.directory / "stored")
    assert [f"{storage}/{file.relative_to(storage_copy)}" for file in storage_copy.rglob("*.pt")] == [
        winner["tags"]["unirank.weights"]
    ]
    objective = f"{winner['metrics']['objective']:.4f}"
    assert objective in build_report(harness, "with-server")
    server.kill_all()
    del harness.env["MLFLOW_TRACKING_URI"]
    assert objective in build_report(harness, "without-server")


@pytest.mark.slow
def test_train_resumes_after_losing_worker_node_and_cluster(harness, small_demo):
    storage = harness.start_s3_server()
    blocks = harness.copy_path(small_demo.directory, f"{storage}/blocks")

    def start_training(home):
        arguments = [
            "train",
            "--model",
            FAULT_INJECTION_MODEL,
            "--dataset",
            blocks,
            *TRAINING_OPTIONS,
            "--workers",
            2,
            "--name",
            "first",
        ]
        return harness.start_process(
            *UNIRANK_COMMAND, *arguments, "--address", harness.address, "--storage", storage, "--home", home, "--json"
        )

    head, node = harness.start_head_node(), harness.start_worker_node()
    harness.block_at_update(8)
    harness.wait_for_blocked_worker(driver := start_training("users/first"), 8, rank=1).kill()
    harness.unblock_workers()
    harness.block_at_update(13)
    harness.wait_for_blocked_worker(driver, 13)
    node.kill_all()
    harness.unblock_workers()
    harness.block_at_update(30)
    node = harness.start_worker_node()
    harness.wait_for_blocked_worker(driver, 30)
    for process_tree in (driver, node, head):
        process_tree.kill_all()
    harness.unblock_workers()
    shutil.rmtree(harness.directory / "users" / "first")

    head, node = harness.start_head_node(), harness.start_worker_node()
    result = start_training("users/second").wait_for_json()
    head.kill_all()
    node.kill_all()
    first, after_worker, after_node, after_cluster = harness.read_start_updates()
    assert first == 1 and 6 < after_worker <= 8 and 11 < after_node <= 13 and 20 < after_cluster <= 30
    harness.assert_matches_uninterrupted_run(result["weights"], small_demo, workers=2)
    assert f"{result['objective']:.4f}" in build_report(harness, "laptop")
    parent, child = harness.list_mlflow_runs(harness.directory / "laptop")
    assert (parent["status"], child["status"], child["rung_count"]) == ("FINISHED", "FINISHED", 5)
    assert (child["id"], child["tags"]["unirank.restarts"]) == (result["run_id"], "3")
    assert "test_leave_one_out.json" in child["artifacts"]


@pytest.mark.slow
def test_train_waits_for_autoscaling_and_rejects_unshared_storage(harness, small_demo):
    if not can_mount_tmpfs():
        pytest.skip("needs mount namespaces")
    node_types = {"head": {"resources": {"CPU": 1}}, "worker": {"resources": {"CPU": 1}, "max_workers": 1}}
    harness.start_head_node({"available_node_types": node_types, "head_node_type": "head", "max_workers": 1})

    def start_training(storage, workers=2):
        arguments = [
            "train",
            "--model",
            FAULT_INJECTION_MODEL,
            "--dataset",
            small_demo.directory,
            *TRAINING_OPTIONS,
            "--workers",
            workers,
        ]
        return harness.start_process(
            *UNIRANK_COMMAND, *arguments, "--address", harness.address, "--storage", storage, "--json"
        )

    assert "needs 3 CPUs, but there are 2" in start_training("shared", workers=3).wait_for_exit(2).stderr
    early_driver = start_training("users/private")
    early_driver.wait_until(lambda: list(harness.directory.glob("users/private/checkpoints/*/*/witness")))
    harness.start_worker_node()
    for driver in (early_driver, start_training("users/private")):  # The second checks the node before planning.
        assert "is not shared by all nodes" in driver.wait_for_exit(2).stderr.splitlines()[-2]
    assert not list(harness.control_directory.iterdir())
    assert min(start_training("shared").wait_for_json()["worker_samples"]) > 0
