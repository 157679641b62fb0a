"""`plan`: turns a compute budget into the training command with the lowest predicted loss."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from unirank.analysis.loader import StoredStudy
from unirank.analysis.scaling.budget import Budget, parse_flops
from unirank.analysis.scaling.fitting import LOSS_NAMES, parse_loss_metric
from unirank.analysis.scaling.planner import plan_budget
from unirank.api.study_loading import SCALING_KINDS, load_study
from unirank.data.schema import Schema
from unirank.errors import UniRankError
from unirank.reporting.conclusions import format_plan_conclusion, format_plan_notes
from unirank.reporting.results import BudgetPlan
from unirank.storage import PathOrUri
from unirank.studies.train_command import format_train_command
from unirank.tracking.reader import StoredRun
from unirank.tracking.schema import decode_tags
from unirank.workspace.layout import Workspace

if TYPE_CHECKING:
    from unirank.training.recipe import Recipe


def plan(
    study: str,
    budget: str | float,
    *,
    max_flops: str | float | None = None,
    model: str | None = None,
    metric: str | None = None,
    home: PathOrUri | None = None,
    storage: PathOrUri | None = None,
) -> BudgetPlan:
    """Return the model size and sample count with the lowest predicted loss within a budget, and their command.

    Args:
        study: The name or MLflow run id of a `scale` study.
        budget: Training FLOPs, such as 3e15 or "3PFLOPs", or device time, such as "8h".
        max_flops: The maximum FLOPs of scoring one sample, such as "5M".
        model: Consider only this model of the study.
        metric: "logloss" or "auc". By default, logloss if the study recorded it.
        home: The home directory that the study ran with.
        storage: The storage that the study ran with.

    Raises:
        UniRankError: If an argument is invalid, no size is within the limits, or the study's model can't be built.
    """
    parsed_budget, metric = Budget.from_text(budget), parse_loss_metric(metric)
    flops_limit = None if max_flops is None else parse_flops(max_flops, "--max-flops")
    stored_study = load_study(study, Workspace.from_options(home, storage), SCALING_KINDS)
    metadata, rounds = stored_study.metadata, stored_study.load_rounds(model)
    metric = metric or ("logloss" if rounds["logloss"].notna().any() else "auc")
    best, by_axis = plan_budget(rounds, parsed_budget, metric, _CostCalculator(stored_study).compute_cost, flops_limit)
    nearest_run = next(run for run in stored_study.trials if run.id == best.run_id)
    is_full_epoch = best.rounds == rounds["round"].max()
    settings = _override_sizes(nearest_run, best.sizes) | ({} if is_full_epoch else {"data_rounds": best.rounds})
    return BudgetPlan(
        conclusion=format_plan_conclusion(metadata, parsed_budget, best, metric),
        facts=metadata,
        budget=parsed_budget,
        loss=LOSS_NAMES[metric],
        best=best,
        by_axis=tuple(by_axis),
        command=format_train_command(nearest_run.params["model"], stored_study.tags["train_options"], settings),
        notes=format_plan_notes(parsed_budget, best, nearest_run.tags["hardware"], is_full_epoch=is_full_epoch),
    )


class _CostCalculator:
    """Counts the parameters and FLOPs of unmeasured sizes. It imports torch on first use; measured sizes need none."""

    def __init__(self, study: StoredStudy) -> None:
        self._study = study
        self._runs = {run.id: run for run in study.trials}
        self._buildable_run_ids: set[str] = set()

    def compute_cost(self, run_id: str, sizes: Mapping[str, int]) -> tuple[int, int] | None:
        """Return the dense parameters and FLOPs of run `run_id` with other `sizes`; None if the model rejects them."""
        from unirank.training.cost import measure_cost

        schema = self._schema
        try:
            cost = measure_cost(self._build_recipe(run_id, sizes), schema)
        except UniRankError:
            self._require_buildable_model(run_id)
            return None
        return cost.dense_parameters, cost.flops

    @cached_property
    def _schema(self) -> Schema:
        return Schema.from_dict(self._study.definition["schema"])

    def _require_buildable_model(self, run_id: str) -> None:
        """Build the model at its trained size. That size is valid, so a failure means that its source has changed."""
        if run_id in self._buildable_run_ids:
            return
        try:
            self._build_recipe(run_id, {}).build_meta_model(self._schema)
        except UniRankError as error:
            cause = str(error).partition("\n")[0]
            raise UniRankError(
                f"{cause}\n`plan` builds the study's model to count the cost of other sizes, so restore its source."
            ) from error
        self._buildable_run_ids.add(run_id)

    def _build_recipe(self, run_id: str, sizes: Mapping[str, int]) -> Recipe:
        from unirank.training.recipe import Recipe

        run, metadata = self._runs[run_id], self._study.metadata
        settings, sample_count = _override_sizes(run, sizes), int(run.metrics["train_samples"])
        return Recipe.resolve(
            run.params["model"], settings, sample_count, paper=metadata.dataset if metadata.preset else None
        )


def _override_sizes(run: StoredRun, sizes: Mapping[str, int]) -> dict[str, Any]:
    """Return the explicit settings of `run` with `sizes` applied. An unchanged default size stays implicit."""
    changed_sizes = {name: value for name, value in sizes.items() if str(value) != run.params[name]}
    return decode_tags(run.tags)["chosen"] | changed_sizes
