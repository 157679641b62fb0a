"""Scoring never changes an input file or replaces an input column."""

import random
import shutil

import pandas as pd
import pytest

import unirank
from tests.datasets.formats import generate_rows, prepare_format
from tests.scoring.test_scorer import build_candidates, build_scorer
from unirank.api import prediction
from unirank.data.blocks import Dataset
from unirank.datasets.readers.discovery import glob_files
from unirank.errors import UniRankError
from unirank.scoring.output import check_output_path
from unirank.scoring.overlap import is_covered_by
from unirank.storage import Location
from unirank.tracking.model import _PyfuncModel


@pytest.fixture
def input_tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("history/may.csv", "history/2024/june.csv", "archive/old.csv", "other/linked.csv", "a[1].csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("user,item\n")
    (tmp_path / "history/archive").symlink_to(tmp_path / "archive")
    (tmp_path / "history/link.csv").symlink_to(tmp_path / "other/linked.csv")
    (tmp_path / "history/dangling.csv").symlink_to(tmp_path / "other/future.csv")
    (tmp_path / "history/2024/cycle").symlink_to(tmp_path / "history")
    (tmp_path / "alias").symlink_to(tmp_path / "history")
    (tmp_path / "hard.csv").hardlink_to(tmp_path / "history/may.csv")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return prepare_format("custom", tmp_path_factory.mktemp("log"), generate_rows(260, users=5))


@pytest.mark.parametrize(
    ("source", "out"),
    [
        ("history", "history/may.csv"),
        ("history/", "history/new/scores.parquet"),
        (".", "scores.csv"),
        ("history", "other/../alias/new.csv"),
        ("history", "archive/new.csv"),
        ("history", "other/linked.csv"),
        ("history", "other/future.csv"),
        ("history/m*.csv", "hard.csv"),
        ("history/*.CSV", "history/New.csv"),
        ("HIST*/**/*.csv", "history/a/b/new.csv"),
        ("history/20??", "history/2025/new.csv"),
        ("*/archive/*.csv", "archive/new.csv"),
        ("a[1].csv", "a[1].csv"),
        (["archive", "history/*.csv"], "history/new.csv"),
    ],
)
def test_predict_rejects_covered_output_before_loading_model(input_tree, source, out):
    for inputs in ({"events": source}, {"events": pd.DataFrame(), "history": source}):
        with pytest.raises(UniRankError, match=f"the input --{list(inputs)[-1]}"):
            unirank.predict("unknown", out=out, home="home", **inputs)


@pytest.mark.parametrize(
    ("source", "out"),
    [
        ("history", "history-scores.csv"),
        ("history", "other/new.csv"),
        ("history/may.csv", "history/new.csv"),
        ("history/*.csv", "history/new.parquet"),
        ("history/*.csv", "history/2024/new.csv"),
        ("a[1].csv", "a1.csv"),
    ],
)
def test_check_output_path_accepts_uncovered_output(input_tree, source, out):
    check_output_path(Location.from_path(out), {"--events": source})


def test_is_covered_by_compares_uris(tmp_path, monkeypatch):
    monkeypatch.setattr(Location, "exists", lambda location: False)
    output_file = Location("gs://bucket/logs/may/new.csv")
    for source in ("gs://bucket", "gcs://bucket/logs/", "gs://bucket/L*/**/*.csv", "gs://bucket/logs/may/new.csv"):
        assert is_covered_by(output_file, source)
    for source in ("gs://bucket/log", "s3://bucket/logs", "gs://bucket/logs/*.csv", str(tmp_path)):
        assert not is_covered_by(output_file, source)
    assert is_covered_by(Location.from_path(tmp_path / "new.csv"), f"file://{tmp_path}/*.csv")


def test_is_covered_by_predicts_glob_files_for_random_patterns(tmp_path):
    rng, root = random.Random(0), tmp_path / "root"
    for _ in range(200):
        root.mkdir()
        path = root.joinpath(*rng.choices(["a", "b", "ab"], k=rng.randrange(3)), rng.choice(["a.csv", "b.tsv"]))
        segments = rng.choices(["*", "**", "a", "A*", "?", "[ab]*", "*.CSV"], k=rng.randint(1, 3))
        pattern, output_file = "/".join([str(root), *segments]), Location.from_path(path)
        is_covered = is_covered_by(output_file, pattern)
        output_file.write_bytes(b"user,item\n")
        try:
            files = glob_files(Location.from_path(root), pattern)
        except UniRankError:
            files = []
        assert is_covered == (output_file in files), (pattern, path)
        shutil.rmtree(root)


@pytest.mark.parametrize("name", ["events-00000.parquet", "codebook/items.parquet"])
def test_check_output_path_rejects_file_of_prepared_dataset(dataset, name):
    with pytest.raises(UniRankError, match="inside the prepared dataset"):
        check_output_path(dataset.directory / name, {})


def test_existing_score_column_is_never_replaced(dataset, tmp_path, monkeypatch):
    scorer = build_scorer(dataset)
    candidates = build_candidates(["u1", "u2"], ["v3", "v4"]).set_axis(["a", "b"])
    expected = scorer.score(candidates)[scorer.score_columns]
    candidates["score_click"] = 7.0

    with pytest.raises(UniRankError, match=r"(?s)'score_click'.*--score-prefix"):
        scorer.score(candidates)
    scored = scorer.score(candidates, score_prefix="new_")
    assert scored[candidates.columns].equals(candidates)
    assert scored.new_click.equals(expected.score_click)
    assert _PyfuncModel(scorer).predict(candidates).equals(expected)

    monkeypatch.setattr(prediction, "load", lambda run_id: build_scorer(dataset))
    out = tmp_path / "scored.parquet"
    with pytest.raises(UniRankError, match="score_click"):
        unirank.predict("run", candidates, out)
    assert not out.exists()
    assert "new_click" in unirank.predict("run", candidates, out, score_prefix="new_").columns
    assert pd.read_parquet(out).score_click.tolist() == [7, 7]


def test_scorer_rejects_corrupt_codebook(dataset, tmp_path):
    copy = shutil.copytree(dataset.directory.local_path, tmp_path / "blocks")
    path = copy / "codebook" / "items.parquet"
    path.write_bytes(path.read_bytes().replace(b"v3", b"v4") + b" ")
    with pytest.raises(UniRankError, match=r"items\.parquet is missing or corrupt"):
        build_scorer(Dataset.open(copy))
