"""Estimates of a study's duration and of its history lengths."""

import dataclasses

import pytest

from tests.studies.support import build_plan, build_variant, plan_search
from unirank.data.batches import Buffer
from unirank.studies.design.space import Dimension, SearchSpace
from unirank.studies.design.variants import StudyDesign
from unirank.studies.estimates import HistoryLengthDistribution
from unirank.studies.records import Trial
from unirank.training.events import Setup
from unirank.training.hardware import CPU


def test_search_estimate_uses_searched_sizes(small_demo):
    search_plan = plan_search(small_demo, SearchSpace((Dimension(("width",), ((256,), (512,))),)), search="grid")

    def estimate_single_run(width):
        design = StudyDesign().add_variant(build_variant(small_demo, settings={"width": width}))
        plan = build_plan(small_demo, design, "tune", threads=search_plan.placement.threads)
        return plan.first_variant_plan.run_seconds

    expected_seconds = sum(map(estimate_single_run, (64, 256, 512)))
    assert search_plan.trials * search_plan.first_variant_plan.trial_seconds == pytest.approx(expected_seconds)


def test_startup_time_counts_once_and_is_excluded_from_calibration(small_demo):
    design = StudyDesign().add_variant(build_variant(small_demo))
    plan = build_plan(small_demo, design, "benchmark", seeds=6, parallel=1)
    variant, run_seconds = plan.first_variant_plan.variant, plan.first_variant_plan.run_seconds
    trial_fields = (
        variant.key,
        "final",
        variant.model,
        1,
        {},
        variant.default_settings,
        "actor",
        plan.placement.threads,
    )
    setup = Setup("cpu", "float32", False, 32, 100, plan.first_variant_plan.cost)
    cold_trial = Trial(0, "0", *trial_fields, started_at=0, ended_at=100, state="finished", setup=setup)
    warm_trial = dataclasses.replace(cold_trial, number=1, started_at=100, ended_at=100 + 2 * run_seconds)

    assert plan.estimate_remaining_seconds() > 6 * run_seconds + 10
    assert plan.estimate_remaining_seconds([cold_trial], elapsed=100) == pytest.approx(5 * run_seconds)
    assert plan.estimate_remaining_seconds([cold_trial, warm_trial], elapsed=200) == pytest.approx(4 * 2 * run_seconds)
    assert plan.estimate_remaining_seconds([warm_trial] * 6) == 0


def test_mean_history_length_matches_batches(small_demo):
    lengths = []
    for block in small_demo.read(range(len(small_demo.manifest.blocks))):
        buffer = Buffer([block], small_demo.manifest.schema, CPU)
        batch = buffer.gather_batch(buffer.to_tensor(block.get_positions("train")), 12)
        lengths += (batch.history > 0).sum(1).tolist()
    assert HistoryLengthDistribution(small_demo).compute_mean_length(12) == pytest.approx(sum(lengths) / len(lengths))
