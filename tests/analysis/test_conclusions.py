"""Conclusions and tables claim only what was tested, and name what was not."""

import dataclasses
import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from unirank.analysis.comparison import VariantLabel, compare_models, compare_variants
from unirank.analysis.metadata import StudyMetadata
from unirank.analysis.scaling.budget import Budget
from unirank.analysis.scaling.fitting import fit_scaling_laws
from unirank.analysis.scaling.planner import plan_budget
from unirank.reporting.conclusions import (
    format_ablation_conclusion,
    format_leaderboard_conclusion,
    format_scaling_conclusion,
)
from unirank.reporting.document import ReportContent, Table
from unirank.reporting.html import write_report
from unirank.reporting.results import FitResult
from unirank.reporting.tables.comparison import (
    build_ablation_tables,
    build_cost_table,
    build_leaderboard_table,
    build_task_table,
)

METADATA = StudyMetadata("s", "benchmark", "finished", "d", "strict", "f", False, "auc", ("click",), ("click",))
HANDBOOK_METADATA = dataclasses.replace(METADATA, kind="handbook")
WIDTHS = (8, 16, 32, 64, 128)
HIGH_AUCS, LOW_AUCS = [0.81, 0.8102, 0.8101], [0.8, 0.8005, 0.7995]


def count_flops(width, depth, length):
    return 100 * width**2 * depth + 50 * length * width


def build_rounds(compute_loss, sizes_by_axis, seed_count=3, round_numbers=(5,)):
    """`sizes_by_axis` holds (width, depth, length) tuples. `compute_loss` takes those three and the round number."""
    rows = []
    for axis, grid in sizes_by_axis.items():
        for sizes, seed, round_number in itertools.product(grid, range(seed_count), round_numbers):
            noise, flops = np.random.default_rng([*sizes, seed, round_number]).normal(0, 3e-4), count_flops(*sizes)
            row = dict(zip(("width", "depth", "length"), sizes, strict=True)) | {"model": "m", "axis": axis}
            row |= {"run_id": f"{sizes}{seed}", "round": round_number, "samples": 2**round_number, "device_seconds": 1}
            row |= {"dense_parameters": sizes[0] ** 2 * sizes[1], "flops_per_sample": flops, "training_flops": flops}
            rows.append(row | {"mean_window_events": sizes[2], "logloss": compute_loss(*sizes, round_number) + noise})
    return pd.DataFrame(rows)


def fit_axes(rounds, *axes):
    fits, returns = fit_scaling_laws(rounds, axes=axes)
    return FitResult(format_scaling_conclusion(METADATA, fits, returns), fits, returns, METADATA)


def build_runs(model, outcomes, flops=1, **tags):
    """Return a run for each of `outcomes`, which is an AUC or the state of a run without one."""
    shared = {"model": model, "role": "final", "flops_per_sample": flops, "leave_one_out": None, "chosen": {}}
    shared |= {"command": "", "hardware": "a CPU", "test/mean_auc": 0.8, **tags}
    return [
        shared | ({"state": outcome} if isinstance(outcome, str) else {"state": "finished", "test/click/auc": outcome})
        for outcome in outcomes
    ]


def build_ablation_comparison(ablations):
    runs = build_runs("m", LOW_AUCS, **{f"ablation.{name}": "base" for name in ablations})
    for name in ablations:
        runs += build_runs("m", np.add(LOW_AUCS, 0.0013), **{f"ablation.{name}": "new"})
    labels = [VariantLabel(name, "m", variant, variant == "base") for name in ablations for variant in ("base", "new")]
    return compare_variants(pd.DataFrame(runs), HANDBOOK_METADATA, labels)


@pytest.mark.parametrize("seed_count", [1, 3])
def test_axis_without_scaling_law_is_ranked_by_measured_gain(seed_count):
    depth_losses = {1: 0.06, 2: 0.03, 3: 0, 4: 0, 6: 0}
    grids = {"width": [(width, 2, 32) for width in WIDTHS], "depth": [(64, depth, 32) for depth in depth_losses]}
    rounds = build_rounds(
        lambda width, depth, *_: 0.4 - 0.003 * np.log2(width) + depth_losses[depth], grids, seed_count
    )
    result = fit_axes(rounds, "width", "depth")
    assert [(step.axis, step.basis) for step in result.returns] == [("depth", "measured"), ("width", "law")]
    if seed_count == 1:
        assert "depth may gain as much or more" in result.conclusion
        assert result.to_dict()["returns"][0]["gain"]["low"] is None
        return
    assert "depth has the largest gain per FLOP" in result.conclusion and "as measured" in result.conclusion
    losses = (rounds.query(f"axis == 'depth' and depth == {depth}")["logloss"] for depth in (2, 3))
    expected_interval = tuple(stats.ttest_ind(*losses, equal_var=False).confidence_interval(0.9))
    assert dataclasses.astuple(result.returns[0].gain)[1:] == pytest.approx(expected_interval)


@pytest.mark.parametrize("seed_count", [1, 2, 3])
def test_data_axis_does_not_count_rounds_as_independent_runs(seed_count):
    rounds = build_rounds(lambda *sizes: 0.5 - 0.01 * sizes[-1], {"data": [(8, 1, 8)]}, seed_count, range(1, 6))
    result = fit_axes(rounds, "data")
    gain = result.returns[0].gain
    assert result.fits[0].law.reliable == (seed_count == 3) and np.isnan(gain.low) == (seed_count == 1)
    if seed_count == 2:
        paired_test = stats.ttest_rel(*(rounds["logloss"][rounds["round"] == number] for number in (4, 5)))
        assert (gain.low, gain.high) == pytest.approx(tuple(paired_test.confidence_interval(0.9)))


def test_axis_that_increases_loss_is_fixed_at_best_value():
    def compute_loss(width, _, length, *__):
        return 0.45 - 0.01 * np.log2(width) + 0.004 * np.log2(length / 4)

    def compute_cost(run_id, sizes):
        return 1, count_flops(sizes["width"], 2, rounds["length"][rounds["run_id"] == run_id].iloc[0])

    rounds = build_rounds(compute_loss, {"joint": list(itertools.product(WIDTHS, [2], (4, 8, 16, 32)))})
    result = fit_axes(rounds, "joint")
    assert "length at 4" in result.conclusion and result.to_dict()["seed_noise"] < 6e-4
    best, _ = plan_budget(rounds, Budget(1e9, "training_flops"), "logloss", compute_cost)
    assert (best.sizes["width"], best.sizes["length"]) == (512, 4) and "length at 4" in best.condition
    assert best.loss.value == pytest.approx(compute_loss(512, 2, 4), abs=1e-3)


def test_scaling_conclusion_states_both_losses_only_if_they_disagree():
    rounds = build_rounds(
        lambda width, *_: 0.4 + 0.005 * np.log2(width), {"width": [(width, 2, 32) for width in WIDTHS]}
    )
    text = fit_axes(rounds.assign(auc=rounds["logloss"] + 0.3), "width").conclusion
    assert "lowers 1 − AUC" in text and "logloss has no reliable scaling law" in text and "gets worse" in text
    assert "differ" not in fit_axes(rounds.assign(auc=1.2 - rounds["logloss"]), "width").conclusion


def test_leaderboard_conclusion_names_untested_models():
    runs = build_runs("a", [*HIGH_AUCS, "diverged"], 9) + build_runs("b", LOW_AUCS, 5)
    runs += build_runs("c", [0.5]) + build_runs("d", ["failed"] * 3)
    comparison = compare_models(pd.DataFrame(runs), dataclasses.replace(METADATA, state="interrupted"), list("abcde"))
    text = format_leaderboard_conclusion(comparison)
    assert not any(row["tied_with"] for row in comparison.rows) and "cheapest" not in text
    for phrase in ("other tested model", "a (1 diverged)", "c (0.5000)", "d (3 failed)", "e (no final run", "partial"):
        assert phrase in text


def test_leaderboard_conclusion_does_not_recommend_single_seed_model():
    runs = build_runs("a", HIGH_AUCS, 9) + build_runs("b", HIGH_AUCS, 5) + build_runs("c", [0.9])
    text = format_leaderboard_conclusion(compare_models(pd.DataFrame(runs), METADATA))
    assert "a leads the tested models" in text and "b is the cheapest" in text and "c (0.9000)" in text


def test_tables_show_unequal_tuning_and_unequal_hardware():
    runs = build_runs("a", HIGH_AUCS) + build_runs("a", [0.8, "stopped"], role="tuning")
    equal = compare_models(pd.DataFrame(runs), METADATA)
    assert "Tuned" not in build_leaderboard_table(equal).headings and build_cost_table(equal).title == "Costs"
    runs += build_runs("b", LOW_AUCS, hardware="a GPU") + build_runs("b", [0.8, "failed"], role="tuning")
    unequal = compare_models(pd.DataFrame(runs), METADATA)
    assert [row["Tuned"] for row in build_leaderboard_table(unequal).rows] == ["2 of 2", "1 of 2"]
    cost_table = build_cost_table(unequal)
    assert "different hardware" in cost_table.title and "a CPU; a GPU" in cost_table.caption


def test_compare_variants_corrects_across_all_ablations():
    uncorrected_p_value = stats.ttest_ind(LOW_AUCS, np.add(LOW_AUCS, 0.0013), equal_var=False).pvalue
    assert "significantly better" in format_ablation_conclusion(build_ablation_comparison("a"))
    comparison = build_ablation_comparison("abcde")
    assert comparison.rows[1]["p_value"] == pytest.approx(5 * uncorrected_p_value)
    assert "none of 5 variants" in format_ablation_conclusion(comparison)


def test_write_report_deduplicates_table_file_names(tmp_path):
    comparison = build_ablation_comparison(["tasks", "a b", "A-b"])
    content = ReportContent("", [*build_ablation_tables(comparison), build_task_table(comparison)], [], ())
    write_report(tmp_path, HANDBOOK_METADATA, content, {})
    names = {file.stem for file in tmp_path.glob("tables/*.csv")}
    assert names == {"tasks", "ablation-tasks", "ablation-a-b", "ablation-A-b-2"}


def test_to_latex_escapes_shell_command():
    text = Table("t", "t", "c", [{"Command": "train --set 'x=-1'"}], pd.DataFrame()).to_latex("")
    assert r"train -{}-set \textquotesingle{}x=-1\textquotesingle{}" in text
