"""`fit`, `plan`, `compare`, `report` and `scaling_runs`, on a home that holds only MLflow records."""

import csv
import html.parser
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import unirank
from tests.analysis.synthetic_studies import (
    BASE_SIZES,
    ROUND_ENDS,
    SAMPLE_COUNT,
    SPECIAL_NAME,
    SWEEP_SIZES,
    TASKS,
    build_sweep_trials,
    build_tested_trial,
    compute_true_loss,
    measure_rankmixer_cost,
    write_example_studies,
    write_study,
)
from unirank import UniRankError
from unirank.analysis.comparison import compare_models
from unirank.analysis.scaling.budget import Budget
from unirank.analysis.scaling.fitting import fit_scaling_laws
from unirank.analysis.scaling.planner import plan_budget
from unirank.analysis.trials import TrialAnalysis
from unirank.api.study_loading import load_study
from unirank.cli.app import app
from unirank.reporting.html import check_report_destination
from unirank.tracking import reader
from unirank.tracking.model import fetch_model
from unirank.workspace.layout import Workspace

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("synthetic")
    write_example_studies(home)
    return home


def run_command(*arguments):
    """Return the parsed `--json` output of a command, and its terminal output with normalized whitespace."""
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout), " ".join(result.stderr.split())


class ParsedHtml(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def test_scaling_runs_paginates_final_runs_and_matches_documented_mlflow_query(home, monkeypatch):
    monkeypatch.setattr(reader, "PAGE_SIZE", 7)
    rounds = unirank.scaling_runs(home=home)
    assert len(rounds) == 9 * 3 * 5  # the base size lies on both axes
    expected_losses = compute_true_loss(rounds["dense_parameters"], rounds["samples"])
    np.testing.assert_allclose(rounds["logloss"], expected_losses, atol=2e-3)

    code_blocks = re.findall(r"```python\n(.*?)```", (DOCS_DIRECTORY / "scaling.md").read_text(), re.S)
    code = next(block for block in code_blocks if "search_runs" in block)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home}/mlflow.db")
    exec(code.replace("my-sweep", "sweep"), namespace := {})
    last_round = rounds.query("axis == 'width' and round == 5").sort_values("run_id")
    mlflow_runs = namespace["curve"].sort_values("run_id")
    assert list(mlflow_runs["run_id"]) == list(last_round["run_id"])
    np.testing.assert_array_equal(mlflow_runs["metrics.rung/mean_auc"], last_round["mean_auc"])


def test_fit_recovers_only_true_scaling_laws(home):
    result, output = run_command("fit", "sweep", "--home", home)
    fits = {fit["axis"]: fit for fit in result["fits"] if (fit["loss"], fit["task"]) == ("logloss", None)}
    assert {axis: fit["form"] for axis, fit in fits.items()} == {
        "width": "power",
        "length": None,
        "data": "power",
        "width+data": "joint",
    }
    for axis, name, expected in (("width", "alpha", 0.4), ("data", "alpha", 0.5), ("width+data", "beta", 0.5)):
        assert fits[axis]["parameters"][name]["value"] == pytest.approx(expected, abs=0.06)
    assert result["parameters"] == fits["width"]["parameters"]
    assert {fit["task"] for fit in result["fits"]} == {None, *TASKS}

    start, end = measure_rankmixer_cost(**BASE_SIZES), measure_rankmixer_cost(**BASE_SIZES | {"width": 128})
    gain = compute_true_loss(start.dense_parameters, 1) - compute_true_loss(end.dense_parameters, 1)
    width_step = next(step for step in result["returns"] if step["axis"] == "width")
    assert width_step["gain_per_doubling"]["value"] == pytest.approx(gain / np.log2(end.flops / start.flops), rel=0.05)
    length_step = next(step for step in result["returns"] if step["axis"] == "length")
    # The step is so cheap that even a gain below the noise could be the most efficient.
    assert not length_step["clear"] and length_step["cost_ratio"] < 1.1
    assert "width helps, but length may gain as much" in output and "simulated" in output


def test_joint_design_drops_axis_without_trend_in_fit_and_plan(home):
    study, rng = load_study("sweep", Workspace.from_options(home)), np.random.default_rng(0)
    grid = [(width, depth, length) for width in (16, 32, 64, 128) for depth in (1, 2, 4) for length in (8, 16, 32)] * 2
    rows = study.load_rounds().query("round == 5").iloc[[0] * len(grid)].reset_index(drop=True)
    rows[["width", "depth", "length"]] = grid
    flops = rows["width"] ** 2 * rows["depth"]
    rows = rows.assign(axis="joint", run_id=rows.index, flops_per_sample=flops, training_flops=flops)
    rows["logloss"] = 0.4 + 0.4 * rows["width"] ** -0.5 + 0.03 / rows["depth"] + rng.normal(0, 1e-4, len(rows))
    (fit,), _ = fit_scaling_laws(rows, axes=["joint"], metrics=["logloss"])
    assert fit.law.points.variables == ("width", "depth")

    def compute_cost(_, sizes):
        return 1, sizes["width"] ** 2 * sizes["depth"]

    best, _ = plan_budget(rows, Budget(2**17, "training_flops"), "logloss", compute_cost)
    assert (best.sizes["width"], best.sizes["depth"]) == (128, 8)  # loss 0.4391; the next best, (256, 2), has 0.4400


def test_plan_extrapolates_to_true_loss_and_prints_command(home):
    cost = measure_rankmixer_cost(**BASE_SIZES | {"width": 512})
    result, output = run_command("plan", "sweep", "--budget", 3.01 * cost.flops * SAMPLE_COUNT, "--home", home)
    assert (result["width"], result["samples"], result["flops_per_sample"]) == (512, SAMPLE_COUNT, cost.flops)
    assert result["loss"]["low"] < compute_true_loss(cost.dense_parameters, SAMPLE_COUNT) < result["loss"]["high"]
    assert result["device_seconds"] == pytest.approx(SAMPLE_COUNT * (1e-5 + cost.flops / 1e11))
    assert result["extrapolation"] > 3 and "times the largest measured size" in output
    assert {"train", "rankmixer", "demo", "width=512", "learning_rate=0.001"} <= set(shlex.split(result["command"]))


def test_plan_respects_budget_and_max_flops(home):
    plan = unirank.plan("sweep", "1s", max_flops=measure_rankmixer_cost(**BASE_SIZES).flops, home=home)
    assert plan.best.device_seconds <= 1 and plan.best.sizes["width"] <= 64
    assert f"--set data_rounds={ROUND_ENDS.index(plan.best.samples) + 1}" in plan.command
    length_candidate = next(candidate for candidate in plan.by_axis if candidate.axis == "length")
    assert length_candidate.no_law and length_candidate.sizes["length"] in SWEEP_SIZES["length"]


def test_plan_reports_missing_model_file(tmp_path):
    missing_model = {"model": f"{tmp_path}/missing.py:Custom"}
    trials = [
        (tags, params | missing_model, *rest) for tags, params, *rest in build_sweep_trials() if "axis.width" in tags
    ]
    write_study(tmp_path, "sweep", "scale", trials)
    with pytest.raises(UniRankError, match=r"(?s)missing\.py.*restore"):
        unirank.plan("sweep", 1e18, home=tmp_path)


@pytest.mark.parametrize(
    ("text", "amount", "unit"),
    [("3e15", 3e15, "flops"), ("1.5 PFLOPs", 1.5e15, "flops"), ("2E", 2e18, "flops"), ("1,000,000", 1e6, "flops"),
     ("30m", 1800, "seconds"), ("8 GPU-hours", 28_800, "seconds"), ("1h30m", 5400, "seconds")],
)  # fmt: skip
def test_budget_parses_flops_and_durations(text, amount, unit):
    budget = Budget.from_text(text)
    assert budget.amount == amount and budget.unit.endswith(unit)


@pytest.mark.parametrize(
    ("call_api", "message"),
    [
        (lambda home: unirank.report("swep' or 1=1", home=home), "Unknown study"),
        (lambda home: unirank.report("sweep", home=home, out=home / "mlflow.db" / "x"), "Cannot write"),
        (lambda home: unirank.fit("benchmark", home=home), "is a benchmark study"),
        (lambda home: unirank.fit("sweep", task="clik", home=home), "Did you mean 'click'"),
        (lambda home: unirank.fit("sweep", size="width", home=home), "--size applies to --csv"),
        (lambda home: unirank.fit(home=home), "either a study's name"),
        (lambda home: unirank.plan("sweep", "1,5h", home=home), "--budget takes"),
        (lambda home: unirank.plan("sweep", "0", home=home), "--budget takes"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(home, call_api, message):
    with pytest.raises(UniRankError, match=message):
        call_api(home)


def test_compare_recovers_true_ranks_and_ties(home):
    rows = {row["model"]: row for row in unirank.compare("benchmark", home=home).rows}
    assert {name: row["tied_with"] for name, row in rows.items() if row["tied_with"]} == {
        "large": ["medium"],
        "medium": ["large"],
    }
    assert [rows[name]["rank"] for name in (SPECIAL_NAME, "lr", "unstable")] == [3, 4, None]
    assert [rows[name]["on_frontier"] for name in ("medium", SPECIAL_NAME, "lr")] == [True, False, True]
    assert rows["lr"]["seeds"] == 3 and rows["lr"]["difference_low"] < -0.1 < rows["lr"]["difference_high"]
    assert rows["unstable"]["unfinished"] == {"diverged": 1}


@pytest.mark.parametrize("column", ["protocol", "fingerprint"])
def test_compare_models_rejects_runs_on_different_data(home, column):
    study = load_study("benchmark", Workspace.from_options(home))
    study.runs.loc[0, column] = "another"
    with pytest.raises(UniRankError, match=f"differ in {column}"):
        compare_models(study.runs, study.metadata)


@pytest.mark.parametrize(
    ("name", "conclusion", "figures"),
    [
        ("sweep", "width lowers logloss", {"laws-rankmixer", "auc-against-compute"}),
        (
            "benchmark",
            r"not significantly different from .* No result: unstable \(1 diverged\) and absent",
            {"leaderboard", "frontier", "learning-curves"},
        ),
        ("handbook", r"better with gelu .* worse with relu .* For 1 of 3 .* No result: silu", {"ablations"}),
        ("search", "the best of 12 trials of ssr", {"search", "learning-curves"}),
    ],
)
def test_report_is_built_from_mlflow_records(home, tmp_path, name, conclusion, figures):
    result, output = run_command("report", name, "--home", home)
    page, directory = ParsedHtml(result["report"]), Path(result["report"]).parent
    assert re.search(conclusion, result["conclusion"]) and "simulated" in result["conclusion"]
    assert result["conclusion"] in page.texts and result["conclusion"] in output
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert {file.name for file in directory.glob("figures/*")} == {
        f"{figure}.{suffix}" for figure in figures for suffix in ("png", "pdf")
    }
    study = load_study(name, Workspace.from_options(home))
    logged_path = study.reader.client.download_artifacts(study.parent.id, "report/report.html", str(tmp_path))
    assert Path(logged_path).read_bytes() == Path(result["report"]).read_bytes()
    if name == "search":
        assert {"new user", "123", "0.6543"} <= set(page.texts)
        assert "candidate 456 0.7654 – production 456 0.5432" in " ".join(" ".join(page.texts).split())
    if name == "benchmark":
        assert SPECIAL_NAME in page.texts and "b" not in page.tags
        with (directory / "tables/leaderboard.csv").open(encoding="utf-8") as file:
            assert [row["model"] for row in csv.DictReader(file)][2] == f"'{SPECIAL_NAME}"
        escaped_name = r"=\textless{}b\textgreater{}\$x\_1\$\&\%\textbackslash{}"
        assert escaped_name in (directory / "tables/leaderboard.tex").read_text(encoding="utf-8")


def test_report_is_written_when_mlflow_logging_fails(tmp_path):
    write_study(tmp_path, "single", "train", [build_tested_trial(np.random.default_rng(0), "ssr", 0.8, 0)])
    (next(tmp_path.glob("artifacts/*/artifacts/definition.json")).parent / "report").write_text("not a directory")
    result, output = run_command("report", "single", "--home", tmp_path)
    assert Path(result["report"]).exists() and "Cannot log the report" in output


def test_compute_importances_identifies_influential_setting(home):
    study = load_study("search", Workspace.from_options(home))
    assert TrialAnalysis(study.metadata, study.runs).compute_importances()["learning_rate"] > 0.7


def test_copied_home_uses_its_local_artifacts(tmp_path):
    old_home, new_home, rng = tmp_path / "old", tmp_path / "new", np.random.default_rng(0)
    trials = [build_tested_trial(rng, model, 0.8, seed, model_uri="x") for model in "ab" for seed in range(2)]
    write_study(old_home, "benchmark", "benchmark", trials)
    shutil.copytree(old_home, new_home)
    assert not unirank.report("benchmark", home=new_home).notes
    assert [len(list(home.glob("artifacts/*/artifacts/report/report.html"))) for home in (old_home, new_home)] == [0, 1]
    shutil.rmtree(old_home)
    assert [row["seeds"] for row in unirank.compare("benchmark", home=new_home).rows] == [2, 2]
    study = load_study("benchmark", Workspace.from_options(new_home))
    (bundle := new_home / "artifacts" / study.trials[0].id / "artifacts/model/data/bundle").mkdir(parents=True)
    assert fetch_model(study.reader, study.trials[0].id, tmp_path) == bundle


@pytest.mark.parametrize("user_file", ["report.html", "tables/sizes.csv"])
def test_report_destination_may_hold_earlier_report_but_no_user_file(tmp_path, user_file):
    report_directory, destination = tmp_path / "report", tmp_path / "out"
    for path in (report_directory / "tables" / "sizes.csv", destination / user_file):
        path.parent.mkdir(parents=True)
        path.write_text("data")
    with pytest.raises(UniRankError, match=f"would replace .*{user_file}"):
        check_report_destination(report_directory, destination, is_single_file=False)
    (destination / "report.html").write_text("<title>sweep · UniRank</title>")
    check_report_destination(report_directory, destination, is_single_file=False)


def test_report_keeps_user_page(home, tmp_path):
    (path := tmp_path / "page.html").write_text("the user's page")
    with pytest.raises(UniRankError, match="is not part of a report"):
        unirank.report("benchmark", home=home, out=path)
    assert path.read_text() == "the user's page"
