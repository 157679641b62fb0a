"""The trials that `scale`, `benchmark` and `handbook` schedule, simulated with synthetic scores and without Ray."""

import dataclasses
import math
import random

import pytest

from tests.studies.support import CLICK_AUC, build_evaluation, build_plan, build_scaling_design, build_variant
from unirank.studies.design.ablations import Ablation, build_handbook_design
from unirank.studies.design.space import SearchSpace
from unirank.studies.design.variants import StudyDesign
from unirank.studies.execution.scheduler import MultiSeedScheduler
from unirank.studies.records import Trial
from unirank.studies.store.journal import Journal
from unirank.studies.store.lookup import find_reusable_trials
from unirank.training.events import Setup


def plan_simulation(dataset, design, kind="scale", seeds=2, **options):
    """Return a plan whose objective reads the metrics of `build_evaluation`."""
    plan = build_plan(dataset, design, kind, seeds=seeds, **options)
    return dataclasses.replace(plan, definition=dataclasses.replace(plan.definition, objective=CLICK_AUC))


def plan_random_search(dataset, trial_count):
    variant = build_variant(dataset, "lr").add_search(SearchSpace.load("lr"), "random")
    return plan_simulation(dataset, StudyDesign().add_variant(variant), "benchmark", trials=trial_count)


def simulate_study(plan, compute_auc=lambda _: 0.7, parallel=1, reusable_studies=()):
    """Schedule `plan` to completion, with running trials ending in random order.

    `compute_auc` maps a trial's settings to its AUC, or to None if it diverges.
    Returns all trials, and those that were trained rather than reused.
    """
    scheduler = MultiSeedScheduler(plan, reusable_studies)
    trials, trained_trials, rng = [], [], random.Random(0)
    while True:
        trials += scheduler.reuse_trials(trials)
        running_trials = [trial for trial in trials if trial.state == "running"]
        if len(running_trials) < parallel and (request := scheduler.request_trial(trials)):
            recipe, number = request.recipe, len(trials)
            fields = (request.variant_key, request.role, recipe.model, recipe.seed, request.params)
            trials.append(Trial(number, str(number), *fields, recipe.get_settings(), "actor", 1, 0.0))
            trained_trials.append(trials[-1])
        elif running_trials:
            trial = rng.choice(running_trials)
            auc = compute_auc(trial.settings)
            state, valid = ("diverged", None) if auc is None else ("finished", build_evaluation(auc))
            test = valid if scheduler.should_evaluate_test(trial) else None
            trials[trial.number] = dataclasses.replace(trial, state=state, valid=valid, test=test)
        else:
            trials = [
                dataclasses.replace(trial, shared_with=scheduler.list_sharing_variants(trial)) for trial in trials
            ]
            return trials, trained_trials


def compute_peaked_auc(settings, best_learning_rate):
    return 0.8 - abs(math.log10(settings["learning_rate"] / best_learning_rate)) / 100


def list_final_settings(trials):
    return [
        (trial.settings["width"], trial.settings["learning_rate"], trial.seed)
        for trial in trials
        if trial.role == "final"
    ]


@pytest.mark.parametrize("parallel", [1, 3, 50])
def test_scale_runs_best_learning_rate_of_each_size_on_new_seeds(small_demo, parallel):
    best_rates = {16: 0.03, 32: 0.001, 64: 0.00001}  # by width
    plan = plan_simulation(small_demo, build_scaling_design(small_demo, axes={"width": list(best_rates)}), seed=7)
    trials, _ = simulate_study(
        plan, lambda settings: compute_peaked_auc(settings, best_rates[settings["width"]]), parallel
    )
    expected = [(width, learning_rate, seed) for width, learning_rate in best_rates.items() for seed in (8, 9)]
    assert sorted(list_final_settings(trials)) == expected
    tuning_runs = [(trial.settings["width"], trial.seed) for trial in trials if trial.role == "tuning"]
    assert [tuning_runs.count((width, 7)) for width in best_rates] == [6, 3, 6]
    assert not any(trial.test for trial in trials)


def test_learning_rate_search_descends_from_diverging_rates(small_demo):
    def compute_auc(settings):
        return None if settings["width"] == 32 or settings["learning_rate"] > 5e-5 else settings["learning_rate"]

    plan = plan_simulation(small_demo, build_scaling_design(small_demo, axes={"width": [16, 32]}), seeds=1)
    trials, _ = simulate_study(plan, compute_auc)
    assert list_final_settings(trials) == [(16, 3e-5, 1)]


def test_size_shared_by_all_axes_trains_once(small_demo):
    plan = plan_simulation(small_demo, build_scaling_design(small_demo, settings={"learning_rate": 0.01}))
    trials, _ = simulate_study(plan)
    assert (len(plan.definition.labels), len(trials), plan.trials) == (15, 26, 26)
    trial_labels = [{label.group: label.label for label in plan.definition.get_labels(trial)} for trial in trials]
    shared_labels = [labels for labels in trial_labels if len(labels) > 1]
    assert shared_labels == [{"width": "64", "depth": "2", "length": "32"}] * 2


@pytest.mark.parametrize(("best_adamw_rate", "base_run_count"), [(0.001, 2), (0.01, 4)])
def test_ablations_share_base_runs_if_tuning_keeps_defaults(small_demo, best_adamw_rate, base_run_count):
    def compute_auc(settings):
        return compute_peaked_auc(settings, best_adamw_rate if settings["optimizer"] == "adamw" else 0.003)

    base = build_variant(small_demo)
    design = build_handbook_design([(ablation, base) for ablation in Ablation.load_all([])], small_demo.manifest.schema)
    assert design.notes == ["Skipped rankmixer, enhancements: Unknown rankmixer setting 'spect'."]
    plan = plan_simulation(small_demo, design, "handbook")
    trials, _ = simulate_study(plan, compute_auc, parallel=2)
    final_run_labels = [plan.definition.get_labels(trial) for trial in trials if trial.role == "final"]
    assert sum(any(label.is_base for label in labels) for labels in final_run_labels) == base_run_count
    assert all(sum(label in labels for labels in final_run_labels) == 2 for label in design.labels)
    assert all(bool(trial.test) == (trial.role == "final") for trial in trials)


def test_benchmark_with_more_models_or_trials_reuses_earlier_runs(small_demo, tmp_path):
    def run_benchmark(models, trial_count, settings=None):
        """Return the total number of trials, and the model and role of each trained one."""
        design = StudyDesign()
        for model in models:
            variant = build_variant(small_demo, model, settings)
            design.add_variant(variant.add_search(SearchSpace.load(model), "tpe", early_stop=True))
        plan = plan_simulation(small_demo, design, "benchmark", trials=trial_count)
        trials, trained_trials = simulate_study(
            plan,
            lambda settings: 0.8 - abs(settings["learning_rate"] - 1e-3),
            parallel=2,
            reusable_studies=find_reusable_trials(plan.name, plan.definition, tmp_path, gpu=False),
        )
        journal = Journal(tmp_path / plan.name, plan.definition)
        for trial in trials:
            journal.append(trial)
        return len(trials), sorted((trial.model, trial.role) for trial in trained_trials)

    assert run_benchmark(["rankmixer"], 3) == (5, [("rankmixer", "final")] * 2 + [("rankmixer", "tuning")] * 3)
    assert run_benchmark(["rankmixer", "lr"], 3) == (10, [("lr", "final")] * 2 + [("lr", "tuning")] * 3)
    assert run_benchmark(["rankmixer"], 4) == (6, [("rankmixer", "tuning")])
    assert run_benchmark(["rankmixer"], 2) == (4, [])
    assert len(run_benchmark(["rankmixer"], 2, {"dropout": 0.1})[1]) == 4


@pytest.mark.parametrize("trial_count", [2, 4, 5])
def test_reused_search_without_default_trial_trains_it_first(small_demo, trial_count):
    default_trial, *other_trials = simulate_study(plan_random_search(small_demo, 4))[0]
    plan = plan_random_search(small_demo, trial_count)
    trials, trained_trials = simulate_study(plan, reusable_studies=[other_trials])
    assert trained_trials[0].settings == default_trial.settings
    assert sum(trial.role == "tuning" for trial in trials) == trial_count


def test_find_reusable_trials_separates_cpu_and_gpu_runs(small_demo, tmp_path):
    earlier_plan, plan = plan_random_search(small_demo, 1), plan_random_search(small_demo, 2)
    journal = Journal(tmp_path / earlier_plan.name, earlier_plan.definition)
    for trial in simulate_study(earlier_plan)[0]:
        setup = Setup("", "", False, 1, 1, earlier_plan.first_variant_plan.cost, gpu=trial.number == 0)
        journal.append(dataclasses.replace(trial, setup=setup))
    for gpu, expected_numbers in ((False, [1, 2]), (True, [0])):
        reusable_trials = next(find_reusable_trials(plan.name, plan.definition, tmp_path, gpu=gpu))
        assert [trial.number for trial in reusable_trials] == expected_numbers
