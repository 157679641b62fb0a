"""End to end: raw files, a search, and scores from the model of its best trial."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import unirank
from tests.datasets.formats import FORMATS, generate_rows
from tests.datasets.logs import OUTCOME_TAB
from tests.support import mark_slow_except
from unirank.errors import UniRankError
from unirank.runtime.session import open_ray_session

pytestmark = pytest.mark.ray

SMALL_SETTINGS = {"width": 16, "depth": 1, "length": 8, "precision": "float32"}
KUAIRAND_CONFIG = """
events: {raw}/log_*.csv
user: user_id
item: video_id
time: time_ms
time_zone: Asia/Shanghai
labels: [is_click, long_view]
context_fields: [tab]
user_table: {raw}/user_features_pure.csv
user_fields: [user_active_degree, follow_user_num]
item_table: {raw}/video_features_basic_pure.csv
item_fields: [author_id, video_duration, {{column: tag, type: list, keep: 3}}]
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    directory = tmp_path_factory.mktemp("home")
    with open_ray_session(directory / "ray.log"):
        yield directory


@pytest.mark.parametrize("log_format", mark_slow_except(["qk-video", "taac-25", "taobao", "merrec"], "taobao"))
def test_tune_completes_on_each_log_format(home, tmp_path, log_format):
    rows = generate_rows(700, items=300 if log_format == "merrec" else 12)
    raw = FORMATS[log_format][0](
        tmp_path / "raw", rows + [row._replace(time=row.time + 1000, tab=OUTCOME_TAB) for row in rows[::2]]
    )
    result = unirank.tune("rankmixer", log_format, raw=raw, trials=1, settings=SMALL_SETTINGS, home=home, device="cpu")
    assert [trial.state for trial in result.trials] == ["finished"]
    assert next(iter(result.best.test.values())).rows == result.plan.dataset.manifest.samples("test") > 0


@pytest.fixture(scope="module")
def search(home, test_data):
    """The result of a search on KuaiRand as a custom log, the raw events, and those of the test period."""
    raw = test_data / "kuairand-pure-sample" / "data"
    (home / "custom.yaml").write_text(KUAIRAND_CONFIG.format(raw=raw))
    result = unirank.tune("rankmixer", home / "custom.yaml", trials=2, settings=SMALL_SETTINGS, home=home, device="cpu")
    events = pd.read_csv(next(raw.glob("log_*")))
    test_start = pd.Timestamp(result.plan.dataset.manifest.facts["dates"]["test"][0], tz="Asia/Shanghai")
    return result, events, events[events.time_ms >= test_start.timestamp() * 1000]


def test_predict_in_new_process_reproduces_test_auc(home, search, tmp_path):
    result, _, test_rows = search
    test_rows.to_csv(tmp_path / "test.csv", index=False)
    arguments = ["predict", result.best.run_id, "--events", "test.csv", "--out", "scored.csv", "--home", home, "--json"]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "unirank", *arguments], cwd=tmp_path, capture_output=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.decode().splitlines()}
    assert imported & {"torch", "mlflow", "ray", "optuna"} == {"torch"}  # each takes about a second to import
    scored = pd.read_csv(tmp_path / "scored.csv")
    assert json.loads(process.stdout)["rows"] == len(test_rows) == result.best.test["is_click"].rows
    assert scored[test_rows.columns].equals(test_rows.reset_index(drop=True))
    assert result.best.test["is_click"].auc > 0.7
    for task, metrics in result.best.test.items():
        assert roc_auc_score(scored[task], scored[f"score_{task}"]) == pytest.approx(metrics.auc, abs=1e-6)


def test_registered_mlflow_model_reads_history_from_input(home, search, monkeypatch):
    import mlflow

    result, events, _ = search
    history = events[events.user_id.isin(events.user_id.unique()[:20])]
    candidates = pd.DataFrame({"user_id": history.user_id.unique(), "video_id": 7, "time_ms": 1652200000000, "tab": 1})
    monkeypatch.setenv("MLFLOW_TRACKING_URI", result.tracking_uri)
    version = mlflow.register_model(f"runs:/{result.best.run_id}/model", "ranker").version
    model = mlflow.pyfunc.load_model(f"models:/ranker/{version}")
    assert set(model.metadata.get_input_schema().required_input_names()) == set(candidates.columns)
    expected = unirank.load(result.study, home=home).score(candidates)[["score_is_click", "score_long_view"]]
    np.testing.assert_allclose(model.predict(pd.concat([history, candidates]))[-20:], expected, atol=1e-6)
    assert np.abs(model.predict(candidates) - expected).to_numpy().max() > 1e-4


def test_run_without_model_and_output_over_input_are_rejected(home, search, tmp_path):
    result = search[0]
    [other_trial] = [trial for trial in result.trials if trial.run_id != result.best.run_id]
    with pytest.raises(UniRankError, match=r"(?s)has no model.*unirank train"):
        unirank.load(other_trial.run_id, home=home)
    (tmp_path / "a.csv").touch()
    with pytest.raises(UniRankError, match="would overwrite the input"):
        unirank.predict(result.study, tmp_path / "a.csv", tmp_path / "a.csv", home=home)
