"""Synthetic studies with a known ground truth, written to a real MLflow store in the format of the commands."""

import dataclasses
import functools
import itertools
import json

import numpy as np

from unirank.data.published import PUBLISHED_SCHEMAS
from unirank.tracking.tracker import RunRecord, Tracker
from unirank.training.cost import measure_cost
from unirank.training.recipe import Recipe

SCHEMA = PUBLISHED_SCHEMAS["qk-video"]
SAMPLE_COUNT = 160_000
ROUND_ENDS = [SAMPLE_COUNT // 2**halvings for halvings in range(4, -1, -1)]
TASKS = ("click", "like")
BASE_SIZES = {"width": 64, "depth": 2, "length": 32}
SWEEP_SIZES = {"width": (16, 32, 64, 128, 256), "length": (8, 16, 32, 64)}
SPECIAL_NAME = "=<b>$x_1$&%\\"  # special characters of HTML, LaTeX, Matplotlib and spreadsheets


def write_study(home, name, kind, trials, models=(), labels=()):
    """Write a study to the MLflow store in `home`. Each of `trials` is (tags, params, metrics, artifacts)."""
    shared_tags = {
        "study": name,
        "dataset": "demo",
        "protocol": "strict",
        "fingerprint": "f00d",
        "simulated": True,
        "code": "c0de",
        "objective": "mean validation auc of click, like",
        "objective_metric": "auc",
        "objective_tasks": json.dumps(TASKS),
        "state": "finished",
    }
    study_id = f"{name}-{len(trials)}"
    tracker = Tracker(home, home / "artifacts", study_id)

    def write_run(key, tags, params, metrics, artifacts):
        prefixed_tags = {f"unirank.{name}": value for name, value in (shared_tags | tags).items()}
        start_time = 1e9 + len(trials)
        tracker.write_run(RunRecord(key, key, start_time, "FINISHED", params, prefixed_tags, metrics, None, artifacts))

    parent_tags = {"kind": kind, "tasks": json.dumps(TASKS), "train_options": json.dumps(["--dataset", "demo"])}
    sample_counts = [(f"{split}_samples", SAMPLE_COUNT, 0) for split in ("train", "valid", "test")]
    variants = [{"key": model, "model": model} for model in models]
    definition = {"schema": dataclasses.asdict(SCHEMA), "arms": variants, "cells": list(labels)}
    write_run(study_id, parent_tags, {}, sample_counts, {"definition.json": definition})
    for number, (tags, params, metrics, artifacts) in enumerate(trials):
        default_tags = {"kind": "trial", "trial": number, "role": "final", "hardware": "a CPU", "precision": "float32"}
        default_tags |= {"model": params["model"], "chosen": "{}", "command": "unirank train"}
        write_run(f"{study_id}/{number}", default_tags | tags, params, metrics, artifacts)
    tracker.flush()


@functools.cache
def measure_rankmixer_cost(**sizes):
    return measure_cost(Recipe.resolve("rankmixer", sizes, SAMPLE_COUNT), SCHEMA)


def compute_true_loss(parameters, samples):
    """The ground truth of the sweep: the loss decreases with width and data, and is independent of length."""
    return 0.4 + 2 * parameters**-0.4 + 3 * samples**-0.5


def build_sweep_trials(seed_count=3, noise=3e-4):
    """Return the trials of a sweep, and two outliers that a fit must ignore: a tuning run and a diverged run."""
    rng, trials = np.random.default_rng(0), []
    grid = {tuple((BASE_SIZES | {axis: size}).items()) for axis, sizes in SWEEP_SIZES.items() for size in sizes}
    for sizes, seed in itertools.product(map(dict, sorted(grid)), range(seed_count)):
        cost = measure_rankmixer_cost(**sizes)
        tags = {f"axis.{axis}": sizes[axis] for axis in SWEEP_SIZES if sizes | {axis: BASE_SIZES[axis]} == BASE_SIZES}
        tags["chosen"] = json.dumps(sizes | {"learning_rate": 0.001})
        constants = {"dense_parameters": cost.dense_parameters, "flops_per_sample": cost.flops}
        constants |= {"nominal_flops_per_sample": cost.nominal_flops, "train_samples": SAMPLE_COUNT}
        constants |= {"mean_window_events": min(sizes["length"], 20), "device_seconds": 1}
        metrics = [(name, value, 0) for name, value in constants.items()]
        for samples in ROUND_ENDS:
            loss = compute_true_loss(cost.dense_parameters, samples) + noise * rng.standard_normal()
            scores = {"click/logloss": loss + 0.1, "like/logloss": loss - 0.1, "mean_auc": 1.2 - loss}
            scores |= {"click/auc": 1.2 - loss, "like/auc": 1.2 - loss}
            scores["device_seconds"] = samples * (1e-5 + cost.flops / 1e11)
            metrics += [(f"rung/{name}", value, samples) for name, value in scores.items()]
        trials.append((tags, {"model": "rankmixer", "seed": seed, "learning_rate": 0.001, **sizes}, metrics, {}))
    tags, params, metrics, _ = trials[0]
    outlier_metrics = [(name, value / 2 if "logloss" in name else value, step) for name, value, step in metrics]
    return [
        *trials,
        (tags | {"role": "tuning"}, params, outlier_metrics, {}),
        (tags | {"state": "diverged"}, params, outlier_metrics, {}),
    ]


def build_tested_trial(rng, model, true_auc, seed, flops=1e6, **tags):
    """Return a trial with test metrics. All trials share the user-group noise, so it cancels in a difference."""
    auc = true_auc + 5e-4 * rng.standard_normal()
    leave_one_out = auc + np.random.default_rng(1).normal(0, 1e-3, 50) + rng.normal(0, 2e-5, 50)
    values = {"flops_per_sample": flops, "nominal_flops_per_sample": 2 * flops, "dense_parameters": flops / 4 + 5}
    values |= {"embedding_parameters": 1e6, "samples_per_second": 1e4, "scoring_latency_seconds": 1e-3 + flops / 1e9}
    values |= {"objective": auc + 0.01, "device_seconds": 16, "samples_seen": SAMPLE_COUNT}
    values |= {f"test/{prefix}auc": auc for prefix in ("click/", "like/", "mean_")}
    values |= {f"test/{prefix}logloss": 1.2 - auc for prefix in ("click/", "like/", "mean_")}
    values |= {"slices/test/click/new_user/rows": 123, "slices/test/click/new_user/auc": 0.6543}
    values |= {f"production/test/click/{name}/rows": 456 for name in ("ours", "theirs")}
    values |= {"production/test/click/ours/auc": 0.7654, "production/test/click/theirs/auc": 0.5432}
    metrics = [(name, value, SAMPLE_COUNT) for name, value in values.items()]
    metrics += [("rung/objective", auc + 0.01 - 0.02 * np.log2(SAMPLE_COUNT / end), end) for end in ROUND_ENDS]
    artifacts = {"test_leave_one_out.json": {task: {"auc": leave_one_out.tolist()} for task in TASKS}}
    return tags, {"model": model, "seed": seed}, metrics, artifacts


def write_example_studies(home):
    """Write the studies "sweep", "benchmark", "handbook" and "search" to the MLflow store in `home`."""
    rng = np.random.default_rng(0)
    write_study(home, "sweep", "scale", build_sweep_trials())
    _write_benchmark(home, rng)
    _write_handbook(home, rng)
    _write_search(home, rng)


def _write_benchmark(home, rng):
    models = {"large": (0.8, 9e6), "medium": (0.7997, 2e6), SPECIAL_NAME: (0.78, 5e6), "lr": (0.7, 0)}
    trials = [
        build_tested_trial(rng, name, auc, seed, flops) for name, (auc, flops) in models.items() for seed in range(3)
    ]
    trials += [
        build_tested_trial(rng, "lr", 0.99, 9, role="tuning"),
        ({"state": "diverged"}, {"model": "unstable", "seed": 1}, [], {}),
    ]
    write_study(home, "benchmark", "benchmark", trials[:1])  # an earlier study that --fresh replaced
    write_study(home, "benchmark", "benchmark", trials, [*models, "unstable", "absent"])


def _write_handbook(home, rng):
    aucs = {"relu": 0.79, "softmax": 0.8, "gelu": 0.81, "mish": 0.8}
    trials = []
    for (name, auc), seed in itertools.product(aucs.items(), range(3)):
        tags = {"base": json.dumps(["activations"] if name == "softmax" else []), "ablation.activations": name}
        trials.append(build_tested_trial(rng, "onetrans", auc, seed, **tags))
    labels = [
        {"group": "activations", "label": name, "arm": "onetrans", "base": name == "softmax"}
        for name in (*aucs, "silu")
    ]
    write_study(home, "handbook", "handbook", trials, ["onetrans"], labels)


def _write_search(home, rng):
    trials, searched = [], json.dumps(["learning_rate", "optimizer"])
    for learning_rate in rng.permutation(np.geomspace(1e-4, 1e-2, 12)):
        auc = 0.8 + np.log10(learning_rate) / 100
        tags, params, metrics, artifacts = build_tested_trial(rng, "ssr", auc, 0, searched=searched)
        params |= {"learning_rate": learning_rate, "optimizer": rng.choice(["adamw", "muon"])}
        trials.append((tags, params, metrics, artifacts))
    write_study(home, "search", "tune", trials)
