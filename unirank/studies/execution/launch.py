"""The steps that every type of study shares: open the data, plan, lock the study, and run it."""

import contextlib
import pkgutil
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from unirank.data.blocks import Manifest
from unirank.errors import UniRankError
from unirank.runtime.resources import Capacity
from unirank.studies.config import StudyConfig
from unirank.studies.design.variants import StudyDesign
from unirank.studies.execution.callbacks import StudyCallback
from unirank.studies.execution.controller import StudyController
from unirank.studies.execution.scheduler import TrialScheduler
from unirank.studies.plan import StudyPlan, build_definition, build_resource_request, plan_study
from unirank.studies.records import Trial, TrialState
from unirank.studies.store.artifacts import ArtifactStore
from unirank.studies.store.journal import CorruptJournalError, Journal, read_journal
from unirank.studies.store.lease import hold_lease
from unirank.studies.store.lookup import (
    find_reusable_trials,
    find_superseded_studies,
    get_study_name_prefix,
    resolve_study_name,
)
from unirank.studies.store.recovery import restore_studies
from unirank.studies.store.trial_store import TrialStore
from unirank.tracking.homes import create_home_id, get_home_id
from unirank.workspace.dataset_cache import NotPreparedError, hold_lock
from unirank.workspace.dataset_request import DatasetLike, DatasetRequest
from unirank.workspace.layout import Workspace


@dataclass(frozen=True)
class StudyOutcome:
    """A study after a command has run it.

    Attributes:
        plan: None after a dry run on data that would take long to prepare.
        store: None after a dry run.
        winner: The best trial of a single search.
        has_succeeded: Whether the trials hold a result to report.
    """

    workspace: Workspace
    plan: StudyPlan | None = None
    store: TrialStore | None = None
    state: TrialState = "interrupted"
    winner: Trial | None = None
    has_succeeded: bool = False


def launch_study(
    config: StudyConfig, dataset: DatasetLike, build_design: Callable[[Manifest], StudyDesign], callback: StudyCallback
) -> StudyOutcome:
    """Define a study and run it, or continue the recorded study that has the same definition.

    Args:
        config: The user's options.
        dataset: It is prepared if necessary.
        build_design: Returns the study's variants for the prepared dataset.
        callback: Receives progress.

    Raises:
        UniRankError: The options or the data are invalid, the storage fails, or no trial gives a result.
    """
    data, storage = config.data, config.storage
    dataset_request = DatasetRequest.from_options(dataset, data.raw, data.protocol, data.user_fraction)
    workspace = Workspace.from_options(storage.home, storage.storage, config.resources.address)
    with workspace.connect_cluster():
        capacity = Capacity.detect(callback)
        build_resource_request(config.resources).validate(capacity)  # before the data, which can take long
        try:
            blocks = dataset_request.open_dataset(
                workspace, callback, dry_run=config.dry_run, fingerprint=data.fingerprint
            )
        except NotPreparedError as reason:
            callback.on_message(
                f"The options are valid. {reason} After `unirank prepare`, a dry run shows the whole plan."
            )
            return StudyOutcome(workspace)
        if not blocks.manifest.samples("train"):
            raise UniRankError(f"{blocks.manifest.name} has no training samples.")
        design = build_design(blocks.manifest)
        for note in design.notes:
            callback.on_message(note)
        definition = build_definition(config, design, blocks.manifest)
        # A multi-seed study can reuse the trials of any other.
        restore_studies(
            workspace, "" if config.spec.is_multi_seed else storage.name or get_study_name_prefix(definition)
        )
        name = storage.name or resolve_study_name(definition, workspace.studies_directory)
        location_arguments = [*dataset_request.to_cli_arguments(), *workspace.cli_arguments]
        plan = plan_study(name, config, definition, blocks, capacity, location_arguments)
        if not (workspace.studies_directory / name).exists():
            _report_superseded_studies(config, plan, workspace, callback)
        return run_plan(config, plan, workspace, callback)


def run_plan(
    config: StudyConfig, plan: StudyPlan, workspace: Workspace, callback: StudyCallback, study_id: str | None = None
) -> StudyOutcome:
    """Send `plan` to `callback` and, unless `config` is a dry run, run it in `workspace` under the study's lock.

    `study_id` selects one of several studies that different homes created under the plan's name.
    Raises `UniRankError` if the journal is of another study, the storage fails, or no trial gives a result.
    """
    if config.dry_run:
        _load_journal_and_scheduler(config, plan, workspace, callback)
        return StudyOutcome(workspace, plan)
    waiting_message = "Waiting for another command that is running the same study."
    directory = workspace.studies_directory / plan.name
    with contextlib.ExitStack() as locks:
        if workspace.backup_directory:
            locks.enter_context(hold_lease(workspace.storage / "leases" / plan.name, callback))
            restore_studies(workspace, plan.name, study_id)  # the lease's previous holder may have continued it
        locks.enter_context(hold_lock(directory, callback, waiting_message))
        create_home_id(workspace.home)
        if config.storage.fresh:
            _delete_replaced_checkpoints(plan.name, workspace)
        journal, scheduler = _load_journal_and_scheduler(config, plan, workspace, callback)
        store = TrialStore(plan.name, journal, workspace, plan.dataset.directory)
        state = StudyController(plan, scheduler, store, workspace, callback).run(config.time_budget)
    if state == "failed":
        raise _build_failure_error(plan, list(store.trials), workspace)
    winner = scheduler.select_winner(store.trials)
    return StudyOutcome(workspace, plan, store, state, winner, scheduler.has_succeeded(store.trials))


def _load_journal_and_scheduler(
    config: StudyConfig, plan: StudyPlan, workspace: Workspace, callback: StudyCallback
) -> tuple[Journal, TrialScheduler]:
    """Read the journal, build the scheduler, and show the plan. Nothing is written."""
    resources, studies_directory = config.resources, workspace.studies_directory
    journal = Journal(
        studies_directory / plan.name,
        plan.definition,
        plan.train_arguments,
        run_options={
            "trials": config.trials,
            "seeds": config.seeds,
            "threads": resources.threads,
            "parallel": resources.parallel,
            "trainer": resources.trainer,
        },
        fresh=config.storage.fresh,
        home_id=get_home_id(workspace.home),
        backup_directory=workspace.backup_directory and workspace.backup_directory / plan.name,
    )
    reusable_studies: list[list[Trial]] = []
    if config.spec.is_multi_seed and not config.storage.fresh:
        reusable_studies += find_reusable_trials(plan.name, plan.definition, studies_directory, gpu=plan.placement.gpu)

    def build_scheduler() -> TrialScheduler:
        return pkgutil.resolve_name(config.spec.scheduler)(plan, reusable_studies)

    # A scheduler caches its decisions, so this preview uses its own.
    reused_trials = build_scheduler().reuse_trials(journal.trials.values())
    shortest_run_seconds = min(variant_plan.run_seconds for variant_plan in plan.variant_plans.values())
    if config.time_budget and config.time_budget < shortest_run_seconds:
        callback.on_message("--time-budget looks shorter than one trial, so the study will have to be resumed.")
    callback.on_study_planned(plan, journal.trials | {trial.number: trial for trial in reused_trials})
    return journal, build_scheduler()


def _delete_replaced_checkpoints(name: str, workspace: Workspace) -> None:
    """Delete the checkpoints of the study that --fresh replaces, unless another home may have created it."""
    with contextlib.suppress(CorruptJournalError):
        if journal := read_journal(workspace.studies_directory / name):
            header, _ = journal
            if header.home_id == get_home_id(workspace.home) or not workspace.backup_directory:
                ArtifactStore(workspace.storage, name, header.id).delete_checkpoints()


def _report_superseded_studies(
    config: StudyConfig, plan: StudyPlan, workspace: Workspace, callback: StudyCallback
) -> None:
    """Print the `resume` command of each unfinished study that this command no longer continues."""
    studies = find_superseded_studies(plan.definition, plan.train_arguments, workspace.studies_directory)
    for name, header, differences in studies:
        command = ["unirank", "resume", name, *workspace.cli_arguments]
        if not header.run_options and config.spec.is_multi_seed:
            command += ["--seeds", str(config.seeds)]
        elif not header.run_options and not config.spec.is_single_run:
            command += ["--trials", str(plan.trials)]
        callback.on_message(
            f"The unfinished study {name} differs in: {', '.join(differences)}. This command starts a new one."
            f"\nTo continue that study as it was recorded, run: {shlex.join(command)}"
        )


def _build_failure_error(plan: StudyPlan, trials: list[Trial], workspace: Workspace) -> UniRankError:
    first_failure = next(trial for trial in trials if trial.state in ("failed", "diverged"))
    noun = "final run" if plan.definition.spec.is_multi_seed else "trial"
    subject = "The run" if len(trials) == 1 else f"No {noun} finished. The first one"
    if not first_failure.error:
        return UniRankError(f"{subject} diverged.\nLower learning_rate or embedding_learning_rate.")
    details = f"\nThe details are in {workspace.log_path}." if workspace.log_path.exists() else ""
    return UniRankError(f"{subject} failed: {first_failure.error}{details}")
