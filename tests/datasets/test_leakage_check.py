"""The check that rejects a field that leaks a label."""

import numpy as np
import pytest

from tests.datasets.custom_logs import generate_events, generate_purchases
from unirank.errors import UniRankError

pytestmark = pytest.mark.usefixtures("one_block")

LEAKING_COLUMNS = {
    "copy": lambda events: events.clicked,
    "opposite": lambda events: np.where(events.clicked, "yes", "no"),
    "dwell": lambda events: events.clicked * events.price,
    "partial_dwell": lambda events: events.clicked * (events.price > 15) * events.price.clip(60).round(-1),
    "click_time": lambda events: events.time.astype(str).where(events.clicked == 1),
}


@pytest.mark.parametrize("name", LEAKING_COLUMNS)
def test_leakage_check_rejects_event_column_by_name(prepare, tmp_path, name):
    events = generate_events().assign(**{name: LEAKING_COLUMNS[name]})
    with pytest.raises(UniRankError, match=f"column '{name}' leaks the label 'click'"):
        prepare(events, context_fields=["device", name])
    assert [path for path in (tmp_path / "datasets").iterdir() if path.is_dir()] == []


@pytest.mark.parametrize("entity", ["user", "item"])
@pytest.mark.parametrize("key_count", [40, 600])  # with 600, most occur once and get the OOV code
def test_leakage_check_rejects_side_table_column(prepare, entity, key_count):
    events = generate_events(**{f"{entity}s": key_count}).assign(clicked=lambda rows: rows[entity] % 3 == 0)
    table = (
        events.groupby(entity).agg(clicks=("clicked", "sum")).assign(title=lambda rows: rows.index.map("t{}".format))
    )
    side_table, fields_key = {f"{entity}_table": table}, f"{entity}_fields"
    for field_list in (None, ["title", "clicks"]):
        with pytest.raises(
            UniRankError, match=f"(?s)'clicks' of `{entity}_table` leaks the label 'click'.*{fields_key}"
        ):
            prepare(events, **side_table, **{fields_key: field_list})
    # The title also determines the label, but only by identifying the key, as the id does.
    labels = {"click": {"column": "clicked", "known_after": "0s"}}  # identical within each user-item pair
    assert prepare(
        events, labels=labels, **side_table, **{fields_key: ["title", {"column": "clicks", "trusted": True}]}
    )


def test_leakage_check_accepts_side_tables_with_sampled_negatives(prepare):
    events = generate_purchases(600)
    side_tables = {"item_table": events[["item", "kind"]], "user_table": events[["user", "device"]]}
    assert prepare(events, labels=None, **side_tables).manifest.facts["drawn_negatives"] > 2000


def test_leakage_check_accepts_predictive_high_cardinality_and_trusted_fields(prepare):
    events = generate_events(4000).assign(visit_id=np.arange(4000) // 2, clicked=np.arange(4000) % 97 == 0)
    events["hint"] = events.clicked | (events.price < 20)
    assert prepare(events, context_fields=["visit_id", "hint"])
    assert prepare(events.assign(page=events.clicked), context_fields=[{"column": "page", "trusted": True}])


@pytest.mark.parametrize(("separation", "is_rejected"), [(2.0, False), (2.7, True)])  # AUCs of 0.92 and 0.97
def test_leakage_check_rejects_from_auc_threshold(prepare, separation, is_rejected):
    events = generate_events(6000)
    events["dwell"] = np.random.default_rng(1).normal(separation * events.clicked).round(4)
    if is_rejected:
        with pytest.raises(UniRankError, match=r"'dwell' leaks the label 'click': alone, it has an AUC of 0\.9[67]"):
            prepare(events, context_fields=["dwell"])
    else:
        strongest_fields = prepare(events, context_fields=["device", "dwell"]).manifest.facts["strongest_fields"]
        assert strongest_fields[0] == {"field": "dwell", "label": "click", "auc": pytest.approx(0.92, abs=0.02)}
        assert [entry["auc"] < 0.56 for entry in strongest_fields] == [False, True, True]


@pytest.mark.parametrize("rows", [20, 40, 80, 160])
def test_leakage_check_accepts_small_random_logs(prepare, rows):
    events = generate_events(rows, seed=rows)
    columns = {f"noise{size}": np.random.default_rng(size).integers(size, size=rows) for size in range(2, 22)}
    assert prepare(events.assign(**columns), context_fields=list(columns))
