"""Scoring with models of logs that have impression lists, or no user id."""

import numpy as np
import pytest

import unirank
from tests.datasets.custom_logs import BASE_CONFIG, generate_events
from tests.datasets.test_impressions import format_lists, generate_impressions, get_layout_keys
from tests.scoring.test_scorer import build_scorer, score_test_split
from unirank.data.blocks import Dataset


def test_a_model_without_users_scores_rows_as_in_its_blocks(tmp_path):
    events = generate_events().drop(columns="user")
    config = {key: value for key, value in BASE_CONFIG.items() if key != "user"}
    dataset = Dataset.open(
        unirank.prepare(config | {"events": events, "context_fields": ["price"]}, home=tmp_path).path
    )
    scorer, test_rows = build_scorer(dataset), events.tail(dataset.manifest.samples("test"))
    expected = np.sort(score_test_split(scorer, dataset)[:, 0])
    for rows, history in ((test_rows, None), (test_rows.drop(columns="clicked"), None), (test_rows, events)):
        np.testing.assert_allclose(np.sort(scorer.score(rows, history).score_click), expected, atol=1e-6)


@pytest.mark.parametrize("layout", ["positives", "labelled"])
def test_impression_lists_are_scored_as_in_their_blocks(tmp_path, layout):
    impressions = generate_impressions(format_id=lambda item: f"N{item % 30}")
    keys = get_layout_keys(layout)
    rows = format_lists(impressions, "spaces")[["user", "time", layout, *([] if "item" in keys else ["shown"])]]
    config = {"events": rows, "user": "user", "item": "shown", "time": "time"} | keys
    dataset = Dataset.open(unirank.prepare(config, home=tmp_path).path)
    scorer = build_scorer(dataset, use_blocks=False)
    scored = scorer.score(rows, history=rows)  # only a history reads an empty cell as no positives
    assert scored[config["item"]].tolist() == impressions.shown.explode().tolist()
    expected = np.sort(score_test_split(scorer, dataset)[:, 0])
    np.testing.assert_allclose(np.sort(scored.score_click.tail(len(expected))), expected, atol=1e-6)
