import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

for variable in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "RAY_ADDRESS", "UNIRANK_HOME"):
    os.environ.pop(variable, None)  # tests must never reach a developer's own server or cluster


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def test_data():
    """The directory that `UNIRANK_TEST_DATA` names. The test is skipped if that is unset."""
    if not os.environ.get("UNIRANK_TEST_DATA"):
        pytest.skip("UNIRANK_TEST_DATA is not set to the directory of real and reference data")
    return Path(os.environ["UNIRANK_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The `demo` dataset's blocks."""
    return build_demo_dataset(tmp_path_factory.mktemp("demo"), 200_000)


@pytest.fixture(scope="session")
def small_demo(tmp_path_factory):
    """The blocks of a simulated log with 12,000 events."""
    return build_demo_dataset(tmp_path_factory.mktemp("small-demo"), 12_000)


def build_demo_dataset(directory, row_count):
    """Simulate a KuaiRand log of `row_count` events in `directory`, and return its prepared dataset."""
    # Imported here, so that the tests of the core run where only its dependencies are installed.
    pytest.importorskip("duckdb")
    from unirank.datasets.pipeline.build import build_blocks
    from unirank.datasets.sources import kuairand, simulator
    from unirank.datasets.spec import PreparationRules

    simulator.simulate_logs(directory / "raw", row_count)
    log_spec = kuairand.build_log_spec(directory / "raw")
    return build_blocks(log_spec, PreparationRules(), directory / "blocks", f"demo-{row_count}")


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    previous_thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous_thread_count)


@pytest.fixture
def one_block(monkeypatch):
    """Prepare small logs into one block, so that samples are ordered by user and preparation is eight times faster."""
    from unirank.datasets.pipeline import build

    monkeypatch.setattr(build, "MIN_BLOCKS", 1)
