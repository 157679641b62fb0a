import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import unirank
from unirank.models.registry import get_custom_source, resolve_model_name
from unirank.training.checks import SCHEMA
from unirank.training.loop import fit
from unirank.training.ranker import Ranker
from unirank.training.recipe import Recipe

EXAMPLE = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/own-model.md").read_text(), re.DOTALL)[1]


@pytest.fixture
def write_model_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_file(source=EXAMPLE):
        Path("my_model.py").write_text(source)
        return resolve_model_name("my_model.py:MyModel")

    return write_file


def test_documented_example_passes_check_model_and_learns(write_model_file, small_demo):
    model, manifest = write_model_file(), small_demo.manifest
    unirank.check_model("my_model.py:MyModel")
    ranker = Ranker(Recipe.resolve(model, {"batch_size": 64}, 0), manifest.schema)
    auc = fit(ranker, manifest, small_demo.read).valid["is_click"].auc
    assert auc > manifest.facts["best_auc_without_history"]["valid"]["is_click"] - 0.05


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("self.layers(features)", "self.layers(features - features.mean(0))", "other samples|no gradient"),
        ("self.attention(inputs)]", "self.attention(inputs) + inputs.windows(inputs.events).sum(1)]", "padding"),
        ("self.attention(inputs)]", "self.attention(inputs) / inputs.mask.sum(1, True)]", "not finite"),
        ("self.attention(inputs)]", "inputs.target]", "'attention.query.weight' no gradient"),
        ("self.layers(features))", "self.layers(features))[:, 0]", "B × K"),
    ],
)
def test_check_model_detects_common_mistakes(write_model_file, original, replacement, message):
    with pytest.raises(AssertionError, match=message):
        unirank.check_model(write_model_file(EXAMPLE.replace(original, replacement)))


def test_pickled_recipe_includes_model_source(write_model_file):
    recipe = Recipe.resolve(write_model_file(), {"expansion": 3}, 0)
    Path("my_model.py").unlink()
    script = "import pickle, sys, unirank.training.checks as c; "
    script += "print(pickle.load(sys.stdin.buffer).build_model(c.SCHEMA).dense_parameters)"
    worker = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(recipe), capture_output=True, check=True)
    assert int(worker.stdout) == recipe.build_model(SCHEMA).dense_parameters


def test_edited_model_file_is_reloaded(write_model_file):
    original_source = get_custom_source(write_model_file())
    model = write_model_file(EXAMPLE.replace("setting(2,", "setting(5,"))
    assert get_custom_source(model) != original_source
    assert Recipe.resolve(model, {}, 0).get_settings()["expansion"] == 5


def test_ranker_load_never_executes_stored_model_path(write_model_file, tmp_path):
    Ranker(Recipe.resolve(model := write_model_file(), {}, 0), SCHEMA).save(tmp_path / "weights.pt")
    with pytest.raises(unirank.UniRankError, match="Pass it as `model`"):
        Ranker.load(tmp_path / "weights.pt")
    assert Ranker.load(tmp_path / "weights.pt", model=model).recipe.model == model


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import torch\n1 / 0", "at line 2: ZeroDivisionError"),
        ("class MyModel: ...", "must be a subclass"),
        ("", "MyModel"),
    ],
)
def test_recipe_reports_invalid_model_file(write_model_file, source, message):
    with pytest.raises(unirank.UniRankError, match=message):
        Recipe.resolve(write_model_file(source), {}, 0)


def test_entry_point_registers_model(write_model_file, tmp_path, monkeypatch):
    write_model_file()
    (dist_info := tmp_path / "mine-1.0.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text("[unirank.models]\nMine = my_model:MyModel\n")
    monkeypatch.syspath_prepend(tmp_path)
    unirank.check_model("mine")
    assert get_custom_source("mine") == EXAMPLE
    assert "expansion" in [setting.name for setting in unirank.list_settings("mine")]


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        (
            "Towers(layout.tasks, width, settings.dropout)",
            "torch.nn.MultiheadAttention(width, 7)",
            "build .* at line 29",
        ),
        ("self.layers(features))", "self.layers(features[:, 1:]))", "shapes of .* at line 33"),
        ("self.layers(features))", "self.layers(features))[:, :1]", "must return 2 × 6 logits"),
        ("Towers(layout.tasks, width, settings.dropout)", "linear(width, layout.tasks)", "bf16 logits"),
    ],
)
def test_fit_reports_faulty_model_before_first_update(write_model_file, small_demo, original, replacement, message):
    recipe = Recipe.resolve(write_model_file(EXAMPLE.replace(original, replacement)), {"precision": "bf16"}, 0)
    with pytest.raises(unirank.UniRankError, match=message):
        fit(Ranker(recipe, small_demo.manifest.schema), small_demo.manifest, small_demo.read)


def test_recipe_rejects_setting_that_shadows_training_setting(write_model_file):
    source = EXAMPLE.replace("expansion", "clip_norm")
    with pytest.raises(unirank.UniRankError, match=r"'clip_norm' .* has the name of a training setting"):
        Recipe.resolve(write_model_file(source), {}, 0)
