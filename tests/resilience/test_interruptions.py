"""Studies on one machine whose workers, driver, disk or server fail."""

import json
import signal

import pytest

from tests.resilience.cluster_harness import (
    FAULT_INJECTION_MODEL,
    TRAINING_OPTIONS,
    UNIRANK_COMMAND,
    build_tmpfs_prefix,
    can_mount_tmpfs,
    find_free_port,
    is_port_open,
)

pytestmark = pytest.mark.ray


def build_command(command, dataset, *options):
    return [
        *UNIRANK_COMMAND,
        command,
        "--model",
        FAULT_INJECTION_MODEL,
        "--dataset",
        dataset.directory,
        *TRAINING_OPTIONS,
        "--json",
        *options,
    ]


def build_tune_command(harness, dataset, *options):
    (harness.directory / "space.yaml").write_text("learning_rate: {low: 1e-5, high: 1e-1, log: true}")
    return build_command("tune", dataset, "--space", "space.yaml", "--parallel", 1, *options)


def test_tune_resumes_after_killed_worker_and_killed_driver(harness, small_demo):
    arguments = build_tune_command(harness, small_demo, "--trials", 1, "--name", "first", "--home", "home")
    harness.block_at_update(13)
    driver = harness.start_process(*arguments)
    harness.wait_for_blocked_worker(driver, 13).kill()
    harness.unblock_workers()
    harness.block_at_update(30)
    worker = harness.wait_for_blocked_worker(driver, 30)
    driver.process.kill()
    harness.start_process("sleep", 60).wait_until(lambda: worker not in driver.list_processes())
    harness.unblock_workers()

    resume_arguments = ["resume", "first", "--home", "home", "--json"]
    result = harness.start_process(*UNIRANK_COMMAND, *resume_arguments).wait_for_json()
    first, after_worker, after_driver = harness.read_start_updates()
    assert first == 1 and 11 < after_worker <= 13 and 20 < after_driver <= 30
    harness.assert_matches_uninterrupted_run(result["best"]["weights"], small_demo, workers=1)
    parent, child = harness.list_mlflow_runs(harness.directory / "home")
    assert (parent["status"], child["status"], child["rung_count"]) == ("FINISHED", "FINISHED", 5)
    assert (child["tags"]["unirank.restarts"], child["tags"]["unirank.weights"]) == ("2", result["best"]["weights"])
    assert child["tags"]["unirank.blocks"] == str(small_demo.directory)
    assert not list((harness.directory / "home" / "checkpoints").iterdir())


@pytest.mark.slow
def test_resumed_search_proposes_and_stops_like_uninterrupted_search(harness, small_demo):
    def start_search(home):
        arguments = build_tune_command(harness, small_demo, "--trials", 10, "--home", home)
        return harness.start_process(*(argument for argument in arguments if "batch" not in str(argument)))

    def summarize_trials(result):
        return [
            (trial["params"], trial["state"], trial["objective"], trial["samples_seen"]) for trial in result["trials"]
        ]

    expected = summarize_trials(start_search("uninterrupted").wait_for_json())
    assert "stopped" in [state for _, state, *_ in expected[7:]]
    driver = start_search("home")
    driver.wait_until(
        lambda: any('"number":7' in path.read_text() for path in harness.directory.glob("home/*/*/journal.jsonl"))
    )
    driver.process.kill()
    driver.kill_all()
    assert summarize_trials(start_search("home").wait_for_json()) == expected
    assert [run["status"] for run in harness.list_mlflow_runs(harness.directory / "home")] == ["FINISHED"] * 11


@pytest.mark.slow
def test_out_of_memory_on_one_rank_halves_micro_batch_and_logs_traceback(harness, small_demo):
    (harness.control_directory / "15.oom").write_text("1")
    driver = harness.start_process(*build_command("train", small_demo, "--workers", 2, "--home", "home"))
    result = driver.wait_for_json()
    assert "ran out of memory" in driver.stderr
    [log_path] = harness.directory.glob("home/logs/*.log")
    assert all(text in log_path.read_text() for text in ("The job failed.", "Traceback", "in begin_update"))
    assert sum(result["worker_samples"]) == small_demo.manifest.samples("train")
    assert 11 < harness.read_start_updates()[1] <= 15
    _, child = harness.list_mlflow_runs(harness.directory / "home")
    assert (child["status"], child["tags"]["unirank.restarts"]) == ("FINISHED", "1")
    assert 280 / 8 < int(child["tags"]["unirank.micro_batch"]) < 280 / 3


@pytest.mark.slow
def test_training_continues_while_mlflow_server_is_down(harness, small_demo):
    server = harness.start_mlflow_server(port := find_free_port())
    server.wait_until(lambda: is_port_open(port))
    harness.block_at_update(5)
    driver = harness.start_process(*build_tune_command(harness, small_demo, "--trials", 3, "--home", "home"))
    harness.wait_for_blocked_worker(driver, 5)
    server.kill_all()
    harness.unblock_workers()
    driver.wait_until(lambda: "is not responding" in driver.stderr)
    assert driver.stderr.count(" finished at 100%") == 3
    harness.start_mlflow_server(port)
    result = driver.wait_for_json()
    parent, *children = harness.list_mlflow_runs(harness.directory / "home")
    assert [child["id"] for child in children] == [trial["run_id"] for trial in result["trials"]]
    assert (
        {(child["status"], child["rung_count"]) for child in children} == {(parent["status"], 5)} == {("FINISHED", 5)}
    )


@pytest.mark.slow
def test_corrupt_checkpoint_after_sigint_fails_once_and_then_restarts(harness, small_demo):
    arguments = build_command("train", small_demo, "--home", "home")
    harness.block_at_update(13)
    harness.wait_for_blocked_worker(driver := harness.start_process(*arguments), 13)
    driver.process.send_signal(signal.SIGINT)
    assert "Traceback" not in driver.wait_for_exit(130).stderr
    assert "unirank resume " in driver.stderr and f"--home {harness.directory / 'home'}" in driver.stderr
    harness.unblock_workers()
    [checkpoint] = harness.directory.rglob("checkpoint.pt")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-500])
    failed_driver = harness.start_process(*arguments).wait_for_exit(2)
    assert "checkpoint.pt is corrupt" in failed_driver.stderr.splitlines()[-2]
    assert "Traceback" not in failed_driver.stderr
    harness.assert_matches_uninterrupted_run(
        harness.start_process(*arguments).wait_for_json()["weights"], small_demo, workers=1
    )


@pytest.mark.slow
def test_full_disk_stops_study_and_preserves_earlier_results(harness, small_demo):
    if not can_mount_tmpfs():
        pytest.skip("needs mount namespaces")
    (harness.directory / "disk").mkdir()
    mount_process = harness.start_process(*build_tmpfs_prefix("disk", "20m"), "sh", "-c", "echo mounted; sleep 600")
    mount_process.wait_until(lambda: mount_process.stdout)
    nsenter_prefix = [
        "nsenter",
        "--target",
        mount_process.process.pid,
        "--user",
        "--mount",
        "--preserve-credentials",
        "--wd",
    ]

    def start_tuning(trial_count):
        return harness.start_process(
            *nsenter_prefix, *build_tune_command(harness, small_demo, "--trials", trial_count, "--home", "disk/home")
        )

    first_result = start_tuning(1).wait_for_json()
    harness.block_at_update(5)
    harness.wait_for_blocked_worker(driver := start_tuning(3), 5)
    harness.start_process(*nsenter_prefix, "dd", "if=/dev/zero", "of=disk/filler", "bs=4k").wait_for_exit(1)
    harness.unblock_workers()
    *_, cause, remedy = driver.wait_for_exit(2).stderr.splitlines()
    assert cause.endswith("No space left on device.") and remedy.startswith("Free some space")
    assert "Traceback" not in driver.stderr
    assert start_tuning(3).wait_for_exit(2).stderr.splitlines()[-1].startswith("Free some space")

    harness.start_process(*nsenter_prefix, "rm", "disk/filler").wait_for_exit()
    result = start_tuning(3).wait_for_json()
    assert json.dumps(result["trials"][0]) == json.dumps(first_result["trials"][0])
    assert [trial["state"] for trial in result["trials"]] == ["finished"] * 3
