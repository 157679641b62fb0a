"""Storing models in MLflow and finding them again, without Ray."""

import dataclasses
import json
import shutil

import pandas as pd
import pytest
import torch

import unirank
from tests.scoring.support import get_modification_times
from tests.support import build_tiny_ranker
from unirank.api.prediction import log_run_model
from unirank.data.blocks import Dataset
from unirank.tracking.tracker import RunRecord, Tracker
from unirank.training.cost import measure_cost
from unirank.workspace.layout import Workspace

CANDIDATES = pd.DataFrame({"user_id": 3, "video_id": range(5), "time_ms": 1652200000000, "tab": 1})


@pytest.fixture(scope="module")
def search(tmp_path_factory, small_demo):
    """A home whose study has had two best trials in succession, and their run ids."""
    workspace = Workspace.from_options(tmp_path_factory.mktemp("home"))
    small_demo.directory.copy_to(blocks_directory := workspace.storage / "datasets" / "demo")
    tracker, run_ids = Tracker(workspace.home, workspace.artifacts_directory, "id"), []
    tracker.write_run(RunRecord("id", "s", 1e9, "FINISHED", {}, {"unirank.kind": "tune", "unirank.study": "s"}, []))
    for number in range(2):
        ranker = build_tiny_ranker(schema=small_demo.manifest.schema, seed=number)
        cost = json.dumps(dataclasses.asdict(measure_cost(ranker.recipe, ranker.schema)))
        tags = {"unirank.kind": "trial", "unirank.study": "s", "unirank.trial": number, "unirank.cost": cost}
        tracker.write_run(RunRecord(str(number), "trial", 1e9, "FINISHED", {}, tags, []))
        tracker.flush()
        run_ids.append(run_id := tracker.get_run_id(str(number)))
        ranker.save(weights := workspace.storage / "weights.pt")
        log_run_model(workspace, run_id, weights, Dataset.open(blocks_directory))
    return workspace.home, run_ids


def test_log_run_model_hardlinks_weights_and_keeps_previous_model(search):
    home, run_ids = search
    weights_files = {file.relative_to(home).parts[1]: file for file in home.glob("artifacts/**/*.pt")}
    assert set(weights_files) == set(run_ids)
    assert weights_files[run_ids[1]].samefile(home / "weights.pt")
    scores = [tuple(unirank.load(run_id, home=home).score(CANDIDATES).score_is_click) for run_id in weights_files]
    assert len(set(scores)) == 2


def test_load_preserves_global_rng_state(search):
    home, run_ids = search
    rng_state = torch.get_rng_state()
    unirank.load(run_ids[0], home=home)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_load_from_copied_home_uses_only_copied_files(search, tmp_path):
    home, run_ids = search
    expected, copy = unirank.load(run_ids[1], home=home).score(CANDIDATES), shutil.copytree(home, tmp_path / "copy")
    modification_times = get_modification_times(home)
    assert unirank.load("s", home=copy).score(CANDIDATES).equals(expected)
    assert get_modification_times(home) == modification_times
    for file in copy.glob("datasets/*/events-*"):
        file.write_bytes(b"")
    with pytest.raises(unirank.UniRankError, match=f"{copy}.* corrupt"):
        unirank.load("s", home=copy).score(CANDIDATES)
