"""The records that a journal stores: a study's definition, and the state of each trial."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from unirank.data.schema import Schema, Split
from unirank.files import compute_digest
from unirank.metrics.registry import select_best_trial_number
from unirank.serialization import stored_as
from unirank.settings import SettingValue
from unirank.storage import Location
from unirank.studies.design.objective import Objective
from unirank.studies.design.variants import ModelIdentity, Variant, VariantLabel
from unirank.studies.spec import StudySpec, get_study_spec
from unirank.studies.train_command import format_train_command
from unirank.training.evaluation import Evaluation
from unirank.training.events import Progress, RoundEnd, Setup
from unirank.training.recipe import Recipe

TrialState = Literal["running", "finished", "stopped", "diverged", "failed", "interrupted"]
TrialRole = Literal["tuning", "final"]


@dataclass(frozen=True)
class StudyDefinition:
    """Everything that determines a study's results.

    The number of seeds, and the number of trials of a single search, can grow, so they are not part of it.

    Attributes:
        training_version: `TRAINING_VERSION`, as text.
        max_tuning_trials: In a multi-seed study, the limit on each variant's trials before its final runs.
    """

    kind: str
    dataset: str
    protocol: str
    fingerprint: str
    simulated: bool
    schema: Schema
    sample_counts: dict[Split, int] = field(metadata=stored_as("samples"))
    training_version: str = field(metadata=stored_as("code"))
    preset: str | None
    objective: Objective
    seed: int
    workers: int
    variants: list[Variant] = field(metadata=stored_as("arms"))
    labels: list[VariantLabel] = field(metadata=stored_as("cells"))
    max_tuning_trials: int | None = field(metadata=stored_as("trials"))

    @property
    def spec(self) -> StudySpec:
        """The study's type."""
        return get_study_spec(self.kind)

    @property
    def models(self) -> dict[ModelIdentity, str]:
        """The name of each model in the study, by identity."""
        return {variant.model_identity: variant.model for variant in self.variants}

    @property
    def identity(self) -> dict[str, Any]:
        """The values that two definitions of one study have in common, under the names that error messages use."""
        variants = self.variants
        return {
            "study type": self.kind,
            "dataset": (self.dataset, self.protocol, self.fingerprint),
            "training version": self.training_version,
            "--preset": self.preset,
            "--objective": (self.objective.metric, self.objective.tasks),
            "--seed": self.seed,
            "--workers": self.workers,
            "--trials": self.max_tuning_trials,
            "model": list(self.models),
            "--set": [variant.fixed_settings for variant in variants],
            "default settings": [variant.default_settings for variant in variants],
            "search": [(variant.space, variant.search, variant.early_stop) for variant in variants],
            "design": [(label.group, label.label, label.is_base) for label in self.labels],
        }

    def list_differences(self, other: StudyDefinition) -> list[str]:
        """Return the names of the parts of the identity in which `other` differs."""
        other_identity = other.identity
        return [name for name, value in self.identity.items() if value != other_identity[name]]

    def get_variant(self, key: str) -> Variant:
        """Return the variant with `key`."""
        return next(variant for variant in self.variants if variant.key == key)

    def get_labels(self, trial: Trial) -> list[VariantLabel]:
        """Return the labels of all variants that use the result of `trial`."""
        return [label for label in self.labels if label.variant_key in (trial.variant_key, *trial.shared_with)]

    def format_command(self, trial: Trial, train_arguments: Sequence[str]) -> str:
        """Return the command that reproduces `trial`, with the data and workspace options in `train_arguments`."""
        # The thread count affects rounding.
        arguments = [*train_arguments, "--seed", str(trial.seed), "--threads", str(trial.threads)]
        return format_train_command(
            trial.model, arguments, self.get_variant(trial.variant_key).get_overrides(trial.params, trial.settings)
        )


@dataclass(frozen=True)
class Trial:
    """One training run of a study.

    Attributes:
        attempt_id: The key of its MLflow run. It changes when the trial starts again from scratch.
        variant_key: The variant that requested it.
        params: The values that the search chose. It is empty for a variant's defaults.
        shared_with: The keys of other variants whose search chose the settings of this final run.
        mean_history_length: The mean number of history events per sample, without padding.
        test: The test metrics, computed only after the settings are chosen.
        weights: Where the weights are saved if it finishes. Only a search's winner keeps them.
        max_micro_batch_size: The limit on samples per forward pass after an out-of-memory error.
        updated_at: The Unix time of the last update, which orders two copies of a journal.
    """

    number: int
    attempt_id: str = field(metadata=stored_as("attempt"))
    variant_key: str = field(metadata=stored_as("arm"))
    role: TrialRole
    model: str
    seed: int
    params: dict[str, SettingValue]
    settings: dict[str, SettingValue]
    trainer: Literal["ray-train", "actor"]
    threads: int
    started_at: float = field(metadata=stored_as("started"))
    ended_at: float | None = field(default=None, metadata=stored_as("ended"))
    state: TrialState = "running"
    shared_with: tuple[str, ...] = ()
    mean_history_length: float | None = field(default=None, metadata=stored_as("window_events"))
    setup: Setup | None = None
    progress: Progress | None = None
    curve: list[Progress] = field(default_factory=list)
    rounds: list[RoundEnd] = field(default_factory=list)
    worker_samples: list[int] = field(default_factory=list)
    peak_memory: int | None = None
    valid: Evaluation | None = None
    test: Evaluation | None = None
    scoring_latency: float | None = None
    weights: Location | None = None
    blocks: Location | None = None
    restarts: int = 0
    max_micro_batch_size: int | None = field(default=None, metadata=stored_as("most_rows"))
    checkpoint_seconds: float | None = None
    updated_at: float = field(default=0.0, metadata=stored_as("changed"))
    error: str | None = None

    @property
    def identity(self) -> str:
        """Equal for trials that give the same result, given the same data, versions and workers."""
        return compute_run_identity(self.model, self.settings, self.seed)

    @property
    def recipe(self) -> Recipe:
        """The recipe of its recorded settings."""
        return Recipe.from_dict(self.model, self.settings, self.seed)

    @property
    def is_terminal(self) -> bool:
        """Whether its result is final. Any other trial runs again when the study resumes."""
        return self.state in ("finished", "stopped", "diverged")

    @property
    def is_pending(self) -> bool:
        """Whether it is running, or was interrupted."""
        return self.state in ("running", "interrupted")

    @property
    def samples_seen(self) -> int:
        """The number of samples that it has trained on."""
        return self.progress.samples if self.progress else 0

    @property
    def latest_metrics(self) -> Evaluation | None:
        """The validation metrics of the finished epoch, or else of the last round."""
        if self.state in ("diverged", "failed"):
            return None
        return self.valid or (self.rounds[-1].valid if self.rounds else None)


def compute_run_identity(model: str, settings: dict[str, SettingValue], seed: int) -> str:
    """Return the digest of a run's `model`, `settings` and `seed`."""
    return compute_digest([model, settings, seed])


def select_best_trial(trials: Iterable[Trial], objective: Objective) -> Trial | None:
    """Return the one of `trials` that finished with the best `objective`, or None. The earliest wins a tie."""
    finished = {trial.number: trial for trial in trials if trial.state == "finished"}
    values = {number: objective.compute_value(trial.valid) for number, trial in finished.items()}
    best_number = select_best_trial_number(values, objective.metric)
    return None if best_number is None else finished[best_number]
