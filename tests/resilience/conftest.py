import contextlib

import pytest

from tests.resilience.cluster_harness import ClusterHarness


@pytest.fixture
def harness(tmp_path):
    with contextlib.ExitStack() as exit_stack:
        yield ClusterHarness(tmp_path, exit_stack)
