import dataclasses

import pytest

from unirank.training.events import Progress


def test_steady_seconds_excludes_warm_up():
    first = Progress(step=1, samples=100, seconds=5.0, loss=0, warm_up_samples=100, warm_up_seconds=5.0)
    later = dataclasses.replace(first, step=10, samples=1000, seconds=5.9)
    assert [first.steady_seconds, later.steady_seconds] == pytest.approx([5, 1])
