"""Slices, production models, sampled negatives and single-class tasks, in the terminal summary and in MLflow."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.studies.support import assign_to_plan, build_trial, plan_search
from tests.support import build_tiny_ranker
from unirank.cli.rendering.common import print_result
from unirank.cli.rendering.runs import render_run_result
from unirank.data.blocks import get_column
from unirank.metrics.accumulator import Metrics, ProductionComparison, TaskMetrics
from unirank.studies.design.space import SearchSpace
from unirank.studies.store.journal import JournalHeader
from unirank.studies.store.mlflow_records import build_trial_record
from unirank.training.loop import fit


def build_metrics(row_count, auc):
    return Metrics(row_count, row_count // 2, auc, None, None, None, None)


SLICES = {"new_user": build_metrics(40, 0.61), "new_item": build_metrics(0, None)}
PRODUCTION = ProductionComparison(build_metrics(90, 0.71), build_metrics(90, 0.74), 10)
EVALUATION = {"click": TaskMetrics(100, 50, 0.75, None, None, 0.7, None, {}, SLICES, PRODUCTION)}


def get_mlflow_metrics(dataset, **evaluations):
    """Return the MLflow metrics, by name, of a trial with the `valid` or `test` in `evaluations`."""
    plan = plan_search(dataset, SearchSpace())
    trial = assign_to_plan(build_trial(0, []), plan, **evaluations)
    record = build_trial_record("study", JournalHeader(1, "", 0, plan.definition), trial)
    return {name: value for name, value, _ in record.metrics}


def test_summary_shows_slices_and_production_model_and_omits_logloss_with_sampled_negatives(capsys):
    details = {"precision": "bf16", "compiled": False, "dense_parameters": 1, "samples_per_second": 1, "run_id": "r"}
    result = SimpleNamespace(valid=EVALUATION, test=EVALUATION, simulated=False, negatives_drawn=True, **details)
    print_result(None, render_run_result(result), as_json=False)
    output = capsys.readouterr().out
    rows = [line.split() for line in output.splitlines()]
    assert ["click", "0.7500", "0.7500", "0.7000", "50"] in rows
    assert ["new_user", "40", "0.6100"] in rows
    assert ["click", "90", "0.7100", "0.7400", "-", "-"] in rows
    assert "With sampled negatives" in output
    assert "new_item" not in output


def test_trial_record_has_slice_and_production_metrics(small_demo):
    metrics = get_mlflow_metrics(small_demo, test=EVALUATION)
    assert {name: value for name, value in metrics.items() if name.endswith("/auc")} == {
        "test/click/auc": 0.75,
        "slices/test/click/new_user/auc": 0.61,
        "production/test/click/theirs/auc": 0.71,
        "production/test/click/ours/auc": 0.74,
    }


def test_single_class_task_is_excluded_from_mean_and_reported(small_demo):
    schema = small_demo.manifest.schema

    def read_blocks_without_likes(indices):
        for block in small_demo.read(indices):
            labels = get_column(block.events, "labels") & ~(1 << schema.task_names.index("is_like"))
            column_index = block.events.column_names.index("labels")
            yield dataclasses.replace(block, events=block.events.set_column(column_index, "labels", [labels]))

    outcome = fit(build_tiny_ranker(schema=schema, batch_size=2048), small_demo.manifest, read_blocks_without_likes)
    assert (outcome.state, outcome.valid["is_like"].auc) == ("finished", None)
    defined_aucs = [metrics.auc for metrics in outcome.valid.values() if metrics.auc is not None]
    mean_auc = get_mlflow_metrics(small_demo, valid=outcome.valid)["valid/mean_auc"]
    assert mean_auc == pytest.approx(sum(defined_aucs) / len(defined_aucs))
    lines = render_run_result(mock.Mock(valid=outcome.valid, test=outcome.valid))
    assert any(isinstance(line, str) and "one class of" in line and "is_like" in line for line in lines)
