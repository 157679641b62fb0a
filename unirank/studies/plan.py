"""Planning a study before it starts: its definition, its trials, their placement and their estimated cost."""

import collections
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from unirank.data.blocks import Dataset, Manifest
from unirank.data.schema import SPLITS
from unirank.display import format_count, format_duration
from unirank.errors import UniRankError
from unirank.runtime.resources import Capacity, Placement, ResourceRequest, ResourceRequirements, plan_placement
from unirank.serialization import to_stored
from unirank.studies.config import MAX_TRIALS, ResourceConfig, StudyConfig
from unirank.studies.design.objective import Objective
from unirank.studies.design.space import Params
from unirank.studies.design.variants import StudyDesign, Variant
from unirank.studies.estimates import DurationEstimator, HistoryLengthDistribution
from unirank.studies.records import StudyDefinition, Trial
from unirank.studies.search.tuner import enumerate_grid, estimate_trial_count, sample_typical_params
from unirank.training.cost import Cost, measure_cost
from unirank.training.recipe import SMALL_DATA_SAMPLES
from unirank.training.version import TRAINING_VERSION

_COST_SAMPLES = 12  # search points whose cost is measured, over all variants: each measurement takes time too


@dataclass(frozen=True)
class VariantPlan:
    """The planned work of one variant.

    Attributes:
        grid: The valid points of a grid search, by settings digest.
        trial_count: The trials of its search. Hill climbing can take a few more or fewer.
        cost: The cost at its default settings.
        run_seconds: The estimated duration of a run at its default settings.
        trial_seconds: The estimated mean duration of its search's trials.
    """

    variant: Variant
    grid: dict[str, Params]
    trial_count: int
    cost: Cost
    run_seconds: float
    trial_seconds: float


@dataclass(frozen=True)
class StudyPlan:
    """A study that is ready to run.

    Attributes:
        variant_plans: The plan of each variant, by key.
        seeds: The seeds of each variant's final runs.
        uses_ray_train: Each trial is a `TorchTrainer` run, and not a call in a reused Tune actor.
        worker_memory: The estimated bytes per worker of the largest variant.
        train_arguments: The options of `unirank train` that select the same data, workspace and workers.
    """

    name: str
    definition: StudyDefinition
    dataset: Dataset
    variant_plans: dict[str, VariantPlan]
    seeds: range
    placement: Placement
    uses_ray_train: bool
    worker_memory: int
    train_arguments: tuple[str, ...]

    def __repr__(self) -> str:
        duration = format_duration(self.estimate_remaining_seconds())
        return f"<plan of {self.name}: {format_count(self.trials, 'run')}, roughly {duration}>"

    @property
    def first_variant_plan(self) -> VariantPlan:
        """The plan of the only variant of `train` and `tune`."""
        return next(iter(self.variant_plans.values()))

    @property
    def trials(self) -> int:
        """The number of tuning trials and final runs."""
        return sum(map(sum, self._count_remaining_runs().values()))

    @property
    def flops(self) -> int:
        """The estimated training FLOPs, where a backward pass counts as two forward passes."""
        run_counts = self._count_remaining_runs()
        forward_flops = sum(sum(run_counts[key]) * plan.cost.flops for key, plan in self.variant_plans.items())
        return 3 * forward_flops * self.dataset.manifest.samples("train")

    @property
    def duration_estimator(self) -> DurationEstimator:
        """The estimator for this dataset and placement."""
        return DurationEstimator(self.dataset.manifest, self.placement, self.uses_ray_train)

    @functools.cached_property
    def history_lengths(self) -> HistoryLengthDistribution:
        """The history lengths of the training samples."""
        return HistoryLengthDistribution(self.dataset)

    def estimate_remaining_seconds(self, trials: Collection[Trial] = (), elapsed: float = 0) -> float:
        """Return the estimated seconds of the runs that remain after `trials`, `elapsed` seconds after planning."""
        durations: list[float] = []
        for key, (tuning_count, final_count) in self._count_remaining_runs(trials).items():
            plan = self.variant_plans[key]
            durations += [plan.trial_seconds] * tuning_count + [plan.run_seconds] * final_count
        return self.duration_estimator.estimate_remaining_seconds(durations, trials, elapsed)

    def to_dict(self) -> dict[str, Any]:
        """Return the `plan` object of `--json`."""
        variants = to_stored(self.definition.variants)
        if self.definition.spec.is_multi_seed:
            design = {"arms": variants, "seeds": list(self.seeds)}
        else:
            design = {"defaults": variants[0]["defaults"], "space": variants[0]["space"]["dimensions"]}
        return {
            "trials": self.trials,
            "objective": str(self.definition.objective),
            **design,
            "placement": to_stored(self.placement),
            "trainer": "ray-train" if self.uses_ray_train else "actor",
            "estimated_flops": self.flops,
            "estimated_seconds": round(self.estimate_remaining_seconds()),
            "estimated_worker_memory_bytes": self.worker_memory,
        }

    def _count_remaining_runs(self, trials: Collection[Trial] = ()) -> dict[str, tuple[int, int]]:
        """Return each variant's remaining tuning trials and final runs."""
        done_counts = collections.Counter((trial.variant_key, trial.role) for trial in trials if trial.is_terminal)
        return {
            key: (
                0 if done_counts[key, "final"] else max(plan.trial_count - done_counts[key, "tuning"], 0),
                max(len(self.seeds) - done_counts[key, "final"], 0),
            )
            for key, plan in self.variant_plans.items()
        }


def build_definition(config: StudyConfig, design: StudyDesign, manifest: Manifest) -> StudyDefinition:
    """Return the definition of a new study with `config` and `design`, on the dataset of `manifest`.

    Raises `UniRankError` if the objective is invalid for that dataset.
    """
    return StudyDefinition(
        kind=config.spec.name,
        dataset=manifest.name,
        protocol=manifest.protocol,
        fingerprint=manifest.fingerprint,
        simulated=manifest.simulated,
        schema=manifest.schema,
        sample_counts={split: manifest.samples(split) for split in SPLITS},
        training_version=str(TRAINING_VERSION),
        preset=config.preset,
        objective=Objective.parse(config.objective, manifest),
        seed=config.seed,
        workers=config.resources.workers,
        variants=list(design.variants.values()),
        labels=design.labels,
        max_tuning_trials=config.trials if config.spec.is_multi_seed else None,
    )


def build_resource_request(resources: ResourceConfig) -> ResourceRequest:
    """Return the part of `resources` that the placement depends on."""
    return ResourceRequest(resources.workers, resources.threads, resources.parallel, resources.device)


def plan_study(
    name: str,
    config: StudyConfig,
    definition: StudyDefinition,
    dataset: Dataset,
    capacity: Capacity,
    location_arguments: Sequence[str] = (),
) -> StudyPlan:
    """Plan the trials of a study and their placement.

    Args:
        name: The study's name.
        config: Gives the numbers of trials and seeds, and the resources.
        definition: The study.
        dataset: Its blocks.
        capacity: The resources of this machine or cluster.
        location_arguments: The command-line options that select the data and the workspace.

    Raises:
        UniRankError: The study has too many runs, a search has no valid point, or a trial does not fit `capacity`.
    """
    manifest, objective = dataset.manifest, definition.objective
    variants = {variant.key: variant for variant in definition.variants}
    grids = {key: enumerate_grid(variant, manifest.schema, objective) for key, variant in variants.items()}
    # A variant without a search still needs one trial, unless final runs follow.
    trial_counts = {
        key: estimate_trial_count(variant, grids[key], config.trials) or int(not config.seeds)
        for key, variant in variants.items()
    }
    if (run_count := sum(trial_counts.values()) + config.seeds * len(variants)) > MAX_TRIALS:
        raise UniRankError(
            f"This study has {run_count:,} runs; the limit is {MAX_TRIALS:,}.\nLower --trials or --seeds."
        )

    recipes = {key: variant.build_recipe({}) for key, variant in variants.items()}
    costs = {key: measure_cost(recipe, manifest.schema) for key, recipe in recipes.items()}
    requirements = ResourceRequirements.from_maximum(
        [ResourceRequirements.from_cost(costs[key], manifest, recipes[key].training.batch_size) for key in variants]
    )
    # TPE learns only from trials that have ended, so at most a quarter of its trials run concurrently.
    max_parallel = sum(
        min(max(count // 4, 2), count) if variants[key].search == "tpe" else max(count, config.seeds)
        for key, count in trial_counts.items()
    )
    placement = plan_placement(build_resource_request(config.resources), capacity, requirements, max_parallel)
    uses_ray_train = (
        config.spec.is_single_run
        or config.resources.trainer == "ray-train"
        or placement.workers > 1
        or manifest.samples("train") >= SMALL_DATA_SAMPLES
    )
    estimator = DurationEstimator(manifest, placement, uses_ray_train)

    def plan_variant(key: str) -> VariantPlan:
        variant, trial_count = variants[key], trial_counts[key]
        default_seconds = estimator.estimate_run_seconds(variant.default_settings, costs[key])
        sample_count = min(max(_COST_SAMPLES // len(variants), 1), trial_count - 1)
        typical_params = sample_typical_params(variant, grids[key], objective)
        other_seconds = (
            estimator.estimate_search_trial_seconds(variant, typical_params, sample_count, trial_count)
            or default_seconds
        )
        mean_seconds = other_seconds + (default_seconds - other_seconds) / max(trial_count, 1)
        return VariantPlan(variant, grids[key], trial_count, costs[key], default_seconds, mean_seconds)

    train_arguments = [
        *location_arguments,
        "--fingerprint",
        definition.fingerprint,
        "--workers",
        str(definition.workers),
    ]
    train_arguments += ["--preset", definition.preset] if definition.preset else []
    train_arguments += [] if config.resources.device == "auto" else ["--device", config.resources.device]
    first_seed = definition.seed + 1  # a winner's score on the seed that selected it is biased upwards
    return StudyPlan(
        name=name,
        definition=definition,
        dataset=dataset,
        variant_plans={key: plan_variant(key) for key in variants},
        seeds=range(first_seed, first_seed + config.seeds),
        placement=placement,
        uses_ray_train=uses_ray_train,
        worker_memory=requirements.memory,
        train_arguments=tuple(train_arguments),
    )
