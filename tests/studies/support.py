"""Builders of plans and trials, for the tests of studies that run without Ray."""

import dataclasses

from unirank.files import compute_digest
from unirank.metrics.accumulator import TaskMetrics
from unirank.runtime.resources import Capacity
from unirank.serialization import to_stored
from unirank.studies.config import StudyConfig
from unirank.studies.design.objective import Objective
from unirank.studies.design.scaling_grid import ScalingGrid
from unirank.studies.design.space import SearchSpace
from unirank.studies.design.variants import StudyDesign, Variant
from unirank.studies.plan import build_definition, plan_study
from unirank.studies.records import Trial
from unirank.training.events import Progress, RoundEnd

CLICK_AUC = Objective("auc", ("click",))
MACHINE_CAPACITY = Capacity(cpus=8, gpus=0, memory=32 * 10**9)


def build_evaluation(auc):
    """Return metrics for the single task "click", whose logloss is 1 - `auc`."""
    return {"click": TaskMetrics(10, 5, auc, 1 - auc, None, None, None)}


def build_trial(number, round_aucs, state="running", step=500, **settings):
    """Return a tuning trial with a round for each of `round_aucs`. Trial 0 has the default settings."""
    progress = Progress(step, step, 1.0, 0.5)
    return Trial(
        number=number,
        attempt_id=str(number),
        variant_key="variant",
        role="tuning",
        model="lr",
        seed=0,
        params=(settings or {"tokens": 2}) if number else {},
        settings=settings,
        trainer="actor",
        threads=1,
        started_at=0.0,
        state=state,
        rounds=[RoundEnd(index, progress, build_evaluation(auc)) for index, auc in enumerate(round_aucs)],
        valid=build_evaluation(round_aucs[-1]) if state == "finished" else None,
    )


def load_space(directory, yaml_text):
    """Write `yaml_text` to a file in `directory`, and load it as a RankMixer search space."""
    (directory / "space.yaml").write_text(yaml_text)
    return SearchSpace.load("rankmixer", directory / "space.yaml")


def build_variant(dataset, model="rankmixer", settings=None, preset=None):
    """Return a variant without a search."""
    return Variant.from_settings(model, settings or {}, dataset.manifest, preset)


def build_scaling_design(dataset, models=("rankmixer",), axes=None, joint=False, settings=None, preset=None):
    """Return the design that `scale` builds from these options."""
    bases = {model: build_variant(dataset, model, settings, preset) for model in models}
    return ScalingGrid.from_options(models, axes or {}, joint, None).build_design(bases, dataset.manifest)


def build_plan(dataset, design, kind, *, trials=None, seeds=0, **options):
    """Return the plan of a study of type `kind` on `MACHINE_CAPACITY`. It is named after its definition."""
    config = StudyConfig.from_options(kind, options, trials=trials, seeds=seeds)
    definition = build_definition(config, design, dataset.manifest)
    return plan_study(compute_digest(to_stored(definition)), config, definition, dataset, MACHINE_CAPACITY)


def plan_search(dataset, space, model="rankmixer", settings=None, search="tpe"):
    """Return the plan of a `tune` study over `space`."""
    variant = build_variant(dataset, model, settings).add_search(space, search)
    return build_plan(dataset, StudyDesign().add_variant(variant), "tune")


def assign_to_plan(trial, plan, **changes):
    """Return `trial` as a trial of the first variant of `plan` at its default settings, with `changes` applied."""
    variant = plan.first_variant_plan.variant
    fields = {"variant_key": variant.key, "model": variant.model, "settings": variant.default_settings}
    return dataclasses.replace(trial, **fields, **changes)
