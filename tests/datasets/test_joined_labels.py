"""The check that rejects an outcome that was joined back onto earlier rows."""

import numpy as np
import pandas as pd
import pytest

from tests.datasets.custom_logs import generate_events
from unirank.errors import UniRankError

pytestmark = pytest.mark.usefixtures("one_block")


def generate_visits(visits=1500, positive_rate=0.15, interval_seconds=40):
    """Return visits of one to three rows, which share their user, item and `ordered`, but not `clicked`."""
    rng = np.random.default_rng(3)
    rows = generate_events(visits, users=400, items=900).assign(ordered=rng.random(visits) < positive_rate)
    rows = rows.loc[rows.index.repeat(rng.integers(1, 4, visits))]
    rows["time"] += pd.to_timedelta(rows.groupby(level=0).cumcount() * interval_seconds, "s")
    return rows.assign(clicked=rng.random(len(rows)) < positive_rate).reset_index(drop=True)


@pytest.mark.parametrize("positive_rate", [0.04, 0.5, 0.9])
def test_prepare_rejects_joined_label(prepare, positive_rate):
    with pytest.raises(UniRankError, match=r"(?s)label 'ordered' is identical.*`known_after: D`"):
        prepare(generate_visits(positive_rate=positive_rate), labels=["clicked", "ordered"])


def test_prepare_rejects_joined_conditional_label(prepare):
    events = generate_visits(positive_rate=0.6).assign(ordered=lambda rows: rows.ordered & rows.clicked)
    with pytest.raises(UniRankError, match="label 'order' is identical"):
        prepare(events, labels={"click": "clicked", "order": {"column": "ordered", "given": "click"}})


@pytest.mark.parametrize("options", [{"known_after": "0s"}, {"known_after": "1d"}, {"within": "1h"}])
def test_prepare_accepts_joined_label_with_delay(prepare, options):
    assert prepare(generate_visits(), labels={"order": {"column": "ordered", **options}})


@pytest.mark.parametrize(
    "options", [{"interval_seconds": 0}, {"visits": 40}, {"positive_rate": 1}], ids=["ties", "few_pairs", "one_class"]
)
def test_prepare_accepts_identical_labels_without_evidence(prepare, options):
    assert prepare(generate_visits(**options), labels=["ordered"])


def test_prepare_accepts_independent_label_that_is_nearly_always_positive(prepare):
    assert prepare(generate_visits(positive_rate=0.99), labels=["clicked"])


@pytest.mark.parametrize(("repeat_fraction", "change_fraction"), [(0.003, 0), (0.2, 0.3)])
def test_prepare_accepts_occasionally_repeated_ratings(prepare, repeat_fraction, change_fraction):
    rng = np.random.default_rng(0)
    ratings = generate_events(15_000, users=5000, items=5000).assign(rating=rng.integers(1, 6, 15_000))
    repeats = ratings.sample(frac=repeat_fraction, random_state=0).assign(
        time=lambda rows: rows.time + pd.Timedelta("1h")
    )
    repeats["rating"] = repeats.rating.mask(
        rng.random(len(repeats)) < change_fraction, rng.integers(1, 6, len(repeats))
    )
    assert prepare(pd.concat([ratings, repeats]), labels={"liked": {"column": "rating", "at_least": 3}})
