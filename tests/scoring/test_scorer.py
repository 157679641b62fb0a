"""`Scorer` must give raw rows the scores that the same rows get in prepared blocks."""

import numpy as np
import pandas as pd
import psutil
import pytest
import torch

from tests.datasets.formats import FORMATS, build_rules, generate_rows, prepare_format
from tests.datasets.logs import DAY, OUTCOME_TAB, Row
from unirank.datasets.pipeline.build import build_blocks
from unirank.datasets.pipeline.codebook import CODEBOOK_DIRECTORY
from unirank.datasets.pipeline.splits import allocate_split_sizes
from unirank.errors import UniRankError
from unirank.scoring.scorer import Scorer
from unirank.training.evaluation import score_block
from unirank.training.ranker import Ranker
from unirank.training.recipe import Recipe

ROWS = generate_rows(260, users=5, items=14, days=4)


def build_scorer(dataset, *, use_blocks=True):
    """Return a scorer with random embeddings, large enough for every code in a history to change the score."""
    settings = {"length": 12, "precision": "float32", "embedding_width": 4}
    ranker = Ranker(Recipe.resolve("din", settings, 0), dataset.manifest.schema).eval()
    generator = torch.Generator().manual_seed(0)
    for table in ranker.embeddings.weights:
        table.copy_(torch.randn(table.shape, generator=generator) * (table != 0))
    return Scorer(ranker, dataset.directory.local_path / CODEBOOK_DIRECTORY, (lambda: dataset) if use_blocks else None)


def score_rows(scorer, events, history=None):
    return scorer.compute_scores(events, history)[1]


def score_test_split(scorer, dataset):
    blocks = [block for block in dataset.read(range(len(dataset.manifest.blocks))) if len(block.get_positions("test"))]
    logits = np.concatenate([score_block(scorer.ranker, block, "test", 64) for block in blocks])
    assert len(np.unique(logits[:, 0])) > len(logits) / 2
    return 1 / (1 + np.exp(-logits.astype(float)))


def write_events_file(log_format, directory, rows):
    write_log, build_log_spec = FORMATS[log_format]
    return build_log_spec(write_log(directory, rows)).events.files[0]


def compute_test_mask(log_format, rows):
    """Return whether each of `rows` is a test sample in `log_format`."""
    if log_format == "qk-video":
        row_counts = pd.Series([row.user for row in rows]).value_counts()
        remaining_counts = [sum(other.user == row.user for other in rows[index:]) for index, row in enumerate(rows)]
        return [
            remaining_count <= allocate_split_sizes(row_counts[row.user])[2]
            for row, remaining_count in zip(rows, remaining_counts, strict=True)
        ]
    ranked_mask = [log_format in ("kuairand", "taac-25") or row.tab != OUTCOME_TAB for row in rows]
    if log_format == "merrec":
        views = [(row.user, row.video) if is_view else None for row, is_view in zip(rows, ranked_mask, strict=True)]
        ranked_mask = [view is not None and views.index(view) == index for index, view in enumerate(views)]
    return [is_ranked and row.time >= 3 * DAY for row, is_ranked in zip(rows, ranked_mask, strict=True)]


def build_candidates(users, items, time="2022-05-06 12:00"):
    return pd.DataFrame(
        {"who": users, "what": items, "when": time, "device": "ios", "price": 1.5, "tags": "1|2", "plan": "a"}
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("custom")


@pytest.fixture(scope="module")
def dataset(directory):
    """`ROWS`, prepared as a custom log."""
    return prepare_format("custom", directory, ROWS)


@pytest.fixture(scope="module")
def raw_events(directory, dataset):
    return pd.read_csv(directory / "raw" / "events.csv")


@pytest.fixture(scope="module")
def scorer(dataset):
    return build_scorer(dataset)


@pytest.mark.usefixtures("one_block")
@pytest.mark.parametrize("protocol", ["strict", "paper"])
@pytest.mark.parametrize("log_format", FORMATS)
def test_scores_of_raw_test_rows_match_blocks(tmp_path, log_format, protocol):
    rows = [row._replace(video=row.video + 14 * (row.time // DAY)) for row in ROWS] if log_format == "merrec" else ROWS
    dataset = prepare_format(log_format, tmp_path, rows, protocol)
    scorer = build_scorer(dataset)
    test_rows = [row for row, is_test in zip(rows, compute_test_mask(log_format, rows), strict=True) if is_test]
    scores = score_rows(scorer, write_events_file(log_format, tmp_path / "test", test_rows))
    np.testing.assert_allclose(np.sort(scores, axis=0), np.sort(score_test_split(scorer, dataset), axis=0), atol=1e-6)


@pytest.mark.usefixtures("one_block")
@pytest.mark.parametrize(("log_format", "protocol"), [("custom", "strict"), ("merrec", "strict"), ("custom", "paper")])
def test_scores_of_rows_after_stored_log_match_jointly_prepared_blocks(tmp_path, log_format, protocol):
    """The test day's items are new, so that all share one code, and many of its events share a timestamp."""
    start, hour = 3 * DAY, DAY // 24
    last_day = [row._replace(video=100 + row.video, time=start + row.time // 4) for row in generate_rows(150, 4, 40, 2)]
    last_day = [
        row._replace(time=row.time // hour * hour + (log_format == "merrec" and row.tab == OUTCOME_TAB))
        for row in last_day
    ]
    rows = [row for row in ROWS if row.time < start] + sorted(last_day, key=lambda row: row.time)
    stored_count = len(rows) - 70
    stored_rows, new_rows = rows[:stored_count], rows[stored_count:]
    stored_views = {row[:3] for row in stored_rows if row.tab != OUTCOME_TAB}  # the scorer would deduplicate these
    new_rows = [row for row in new_rows if row.tab == OUTCOME_TAB or row[:3] not in stored_views]
    assert stored_rows[-1].time // hour == new_rows[0].time // hour
    rules = {"min_count": 9} if protocol == "paper" else {}
    full_dataset = prepare_format(log_format, tmp_path / "full", stored_rows + new_rows, protocol, **rules)
    scorer = build_scorer(full_dataset, use_blocks=False)
    new_file = write_events_file(log_format, tmp_path / "new", new_rows)
    scores = score_rows(scorer, new_file, history=write_events_file(log_format, tmp_path / "stored", stored_rows))
    if protocol == "strict":  # in the paper protocol, the shorter log would have another vocabulary
        short_dataset = prepare_format(log_format, tmp_path / "short", stored_rows)
        codebook_directory = short_dataset.directory.local_path / CODEBOOK_DIRECTORY
        scorer_with_blocks = Scorer(scorer.ranker, codebook_directory, lambda: short_dataset)
        np.testing.assert_allclose(score_rows(scorer_with_blocks, new_file), scores, atol=1e-6)
    test_scores = scores[compute_test_mask(log_format, stored_rows + new_rows)[stored_count:]]
    distances = np.abs(test_scores[:, None] - score_test_split(scorer, full_dataset)[None]).max(axis=2).min(axis=1)
    assert len(test_scores) > 15 and distances.max() < 1e-6


def test_histories_from_blocks_argument_and_unordered_input_are_equivalent(dataset, raw_events, scorer):
    candidates = build_candidates(["u1", "u2", "u1"], ["v3", "v3", "v5"])
    expected = score_rows(scorer, candidates)
    np.testing.assert_allclose(score_rows(scorer, candidates, history=raw_events), expected, atol=1e-6)
    unordered_scores = score_rows(scorer, pd.concat([candidates[::-1], raw_events]))
    np.testing.assert_allclose(unordered_scores[2::-1], expected, atol=1e-6)
    scorer_without_blocks = build_scorer(dataset, use_blocks=False)
    inline_scores = score_rows(scorer_without_blocks, pd.concat([raw_events, candidates]))
    np.testing.assert_allclose(inline_scores[-3:], expected, atol=1e-6)
    assert np.abs(score_rows(scorer_without_blocks, candidates) - expected).min() > 1e-6


def test_history_includes_only_earlier_labelled_rows(raw_events, scorer):
    candidate = build_candidates(["u1"], ["v3"])

    def score_with_event(clock_time, **labels):
        event = build_candidates(["u1"], ["v4"], f"2022-05-06 {clock_time}").assign(**labels)
        return score_rows(scorer, pd.concat([candidate, event]))[0].tolist()

    baseline = pytest.approx(score_rows(scorer, candidate)[0].tolist(), abs=1e-7)
    assert score_with_event("11:00") == score_with_event("11:00", event="view") == baseline
    assert score_with_event("12:00", clicked=1) == score_with_event("13:00", clicked=1) == baseline
    assert score_with_event("11:00", clicked=0) != baseline
    assert score_with_event("11:00", clicked=1) != pytest.approx(score_with_event("11:00", clicked=0))
    before_log = build_candidates(["u1"], ["v3"], "2020-01-01 12:00")
    assert score_rows(scorer, before_log) == pytest.approx(score_rows(scorer, before_log, history=raw_events[:0]))


def test_score_accepts_unknown_and_null_ids_and_side_columns_of_new_items(scorer):
    candidates = build_candidates(["new", "newer", None, "u1", "u1"], ["v3", "v3", "v3", "w", "x"])
    candidates = candidates.set_axis(list("abcde"))
    scored = scorer.score(candidates)
    assert scored[candidates.columns].equals(candidates)
    scores = scored.score_click.round(6)
    assert scores.a == scores.b == scores.c != scores.d == scores.e
    scores_with_genre = scorer.score(candidates.assign(genre=["x", "y", None, "x", None])).score_click.round(6)
    assert (scores_with_genre != scores).tolist() == [False, False, False, True, False]


def test_history_excludes_sampled_negatives(tmp_path):
    write_log, build_log_spec = FORMATS["custom"]
    rows = [Row(row.user, row.video, row.time + index * 1000) for index, row in enumerate(ROWS)]
    log = build_log_spec(write_log(tmp_path / "raw", rows, labels={}, negatives=2))
    scorer = build_scorer(build_blocks(log, build_rules("custom", "strict"), tmp_path / "blocks", ""))
    history, candidates = pd.read_csv(tmp_path / "raw" / "events.csv"), build_candidates(["u1", "u2"], ["v3", "v4"])
    assert score_rows(scorer, candidates) == pytest.approx(score_rows(scorer, candidates, history=history))


@pytest.mark.parametrize(
    ("invalidate_rows", "message"),
    [
        (lambda rows: rows.drop(columns="device"), "has no column 'device'"),
        (lambda rows: rows.assign(when=[None, "2022-05-06"]), "without a time"),
        (lambda rows: rows.assign(when="06/05/2022"), "order is ambiguous"),
        (lambda rows: rows.assign(clicked="maybe"), "'clicked' must contain 0 or 1"),
    ],
)
def test_score_rejects_invalid_rows(scorer, invalidate_rows, message):
    with pytest.raises(UniRankError, match=message):
        scorer.score(invalidate_rows(build_candidates(["u1", "u2"], ["v1", "v2"])))


def test_score_rejects_file_larger_than_memory_before_reading(scorer, tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(psutil.virtual_memory().total)  # a sparse file
    with pytest.raises(UniRankError, match=r"(?s)huge\.csv needs at least.*Split it by user"):
        scorer.score(tmp_path / "huge.csv")


def test_score_accepts_empty_input(scorer):
    assert scorer.score(build_candidates(["u1"], ["v1"])[:0]).shape == (0, 10)


def test_outcome_in_input_is_attributed_to_earlier_event(raw_events, scorer):
    view = build_candidates(["u1"], ["v4"], "2022-05-06 10:00").assign(event="view", clicked=0)
    purchase = build_candidates(["u1"], ["v4"], "2022-05-06 11:00").assign(event="purchase")
    candidate, history = build_candidates(["u1"], ["v3"]), pd.concat([raw_events, view])
    expected = pytest.approx(score_rows(scorer, candidate, history=pd.concat([history, purchase]))[0])
    assert score_rows(scorer, pd.concat([candidate, purchase]), history=history)[0] == expected
    assert score_rows(scorer, candidate, history=history)[0] != expected


def test_score_without_timestamps_is_independent_of_other_candidates(tmp_path):
    rows = generate_rows(200, users=20, items=100)
    scorer = build_scorer(prepare_format("qk-video", tmp_path, rows))
    candidates = pd.DataFrame(
        {"user_id": range(20), "item_id": 500, "video_category": 1, "gender": 0, "age": 1, "watching_times": 0}
    )
    assert score_rows(scorer, pd.concat([candidates] * 12))[:20] == pytest.approx(score_rows(scorer, candidates))


@pytest.mark.usefixtures("one_block")
def test_deduplication_without_timestamps_distinguishes_rare_items(tmp_path):
    rows = [Row(user, step if step < 10 else 100 * user + 100 + step, step) for user in range(3) for step in range(20)]
    scorer = build_scorer(prepare_format("qk-video", tmp_path, rows))
    new_rows = [Row(0, 1000 + step, 0, labels=step) for step in range(4)]
    expected = score_rows(scorer, write_events_file("qk-video", tmp_path / "all", rows + new_rows))[-4:]
    scores = score_rows(scorer, write_events_file("qk-video", tmp_path / "new", new_rows))
    assert scores == pytest.approx(expected, abs=1e-6)
