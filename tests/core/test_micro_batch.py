import pytest

from tests.support import SCHEMA
from unirank.training import micro_batch
from unirank.training.cost import measure_cost
from unirank.training.ranker import Ranker
from unirank.training.recipe import Recipe


@pytest.mark.parametrize(("run_length", "min_ratio", "max_ratio"), [(1, 1, 1), (2, 1.5, 2), (64, 3.9, 4.1)])
def test_max_micro_batch_size_grows_with_run_length_up_to_limit(run_length, min_ratio, max_ratio):
    # Nearly all of MixFormer's activations are per event.
    recipe = Recipe.resolve("mixformer", {"run_length": run_length, "width": 64}, 10**7)
    cost = measure_cost(recipe, SCHEMA)
    unshared_size = micro_batch.CPU_ACTIVATION_BYTES // cost.activation_bytes
    size = micro_batch.find_max_micro_batch_size(Ranker(recipe, SCHEMA), cost, 10**6)
    assert min_ratio <= size / unshared_size <= max_ratio
