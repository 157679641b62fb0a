import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support import SCHEMA, build_random_buffer, build_tiny_ranker
from unirank.errors import UniRankError
from unirank.layers.embeddings import Embeddings
from unirank.training.loop import fit
from unirank.training.ranker import Ranker


def test_load_gives_same_scores_in_new_process(random_dataset, tmp_path):
    ranker = build_tiny_ranker(tokenizer="random", dropout=0.3)
    fit(ranker, random_dataset.manifest, random_dataset.read)
    ranker.save(tmp_path / "weights.pt")
    script = f"""
import pathlib, sys, numpy, torch
from tests.support import build_random_buffer
from unirank.training.cost import measure_cost
from unirank.training.loop import fit
from unirank.training.ranker import Ranker
ranker = Ranker.load(pathlib.Path({str(tmp_path / "weights.pt")!r}))
batch = build_random_buffer().gather_batch(torch.arange(29), 6)
numpy.save({str(tmp_path / "scores")!r}, ranker(batch).detach().numpy())
assert not {{"ray", "mlflow", "optuna", "duckdb"}} & set(sys.modules), "the core must not import these packages"
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    expected = ranker.eval()(build_random_buffer().gather_batch(torch.arange(29), 6)).detach().numpy()
    np.testing.assert_array_equal(np.load(tmp_path / "scores.npy"), expected)


def test_load_reports_corrupt_path(tmp_path):
    path = tmp_path / "weights.pt"
    build_tiny_ranker().save(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(UniRankError, match=r"weights\.pt are missing or corrupt"):
        Ranker.load(path)


def test_ranker_equals_globally_seeded_model_and_keeps_global_rng_state():
    torch.manual_seed(1)
    rng_state = torch.get_rng_state()
    ranker = build_tiny_ranker(seed=7, tokenizer="random")
    assert torch.equal(torch.get_rng_state(), rng_state)

    torch.manual_seed(7)
    model = ranker.recipe.build_model(SCHEMA)
    embeddings = Embeddings(model.layout, ranker.device)
    torch.testing.assert_close(ranker.model.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(ranker.embeddings.weights, embeddings.weights, rtol=0, atol=0)
