"""Models that the release saved give the scores that it gave, from a home at another path."""

import numpy as np
import pandas as pd
import pytest

import unirank
from tests.compatibility.support import INPUT_DIRECTORY, collect_key_paths, read_snapshot, run_command

STUDIES = read_snapshot("studies")
SCORES = read_snapshot("scores")
CANDIDATES = INPUT_DIRECTORY / "candidates.csv"
CUSTOM_MODEL = f"{INPUT_DIRECTORY}/my_model.py:MyModel"


def assert_scores_match(frame, expected_scores):
    for column, scores in expected_scores.items():
        np.testing.assert_allclose(frame[column], scores, rtol=0, atol=1e-5, err_msg=column)


@pytest.mark.parametrize("study", SCORES)
def test_predict_reproduces_released_scores(study, release_home):
    command = f"predict {STUDIES[study]['name']} --events {{inputs}}/candidates.csv --out {{home}}/scored.csv"
    model_option = " --model {inputs}/my_model.py:MyModel" if study == "custom" else ""

    output = run_command(f"{command} --device cpu --home {{home}}{model_option}", release_home)

    assert_scores_match(pd.read_csv(release_home / "scored.csv"), SCORES[study]["stored_history"])
    assert set(read_snapshot("json_keys")["predict"]) <= collect_key_paths(output)


def test_load_by_run_id_reproduces_released_scores(release_home):
    scorer = unirank.load(STUDIES["tune"]["best_run_id"], home=release_home, device="cpu")
    assert_scores_match(scorer.score(pd.read_csv(CANDIDATES)), SCORES["tune"]["stored_history"])


@pytest.mark.parametrize("study", ["tune", "custom"])
def test_mlflow_pyfunc_reproduces_released_scores(study, release_home, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow.pyfunc

    model_directory = release_home / "artifacts" / STUDIES[study]["best_run_id"] / "artifacts" / "model"
    model_config = {"device": "cpu", "model": CUSTOM_MODEL if study == "custom" else None}
    model = mlflow.pyfunc.load_model(str(model_directory), model_config=model_config)

    assert_scores_match(model.predict(pd.read_csv(CANDIDATES)), SCORES[study]["input_history"])
