"""Resuming a study from its journal alone, under its recorded settings and data."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from unirank.data.blocks import Dataset
from unirank.errors import UniRankError, build_unknown_name_error
from unirank.models.registry import load_model_class, resolve_model_name
from unirank.runtime.resources import Capacity
from unirank.storage import Location, PathOrUri
from unirank.studies.config import DEFAULT_SEEDS, StudyConfig, list_options
from unirank.studies.design.variants import ModelIdentity, compute_model_digest
from unirank.studies.execution.callbacks import StudyCallback
from unirank.studies.execution.launch import StudyOutcome, run_plan
from unirank.studies.plan import plan_study
from unirank.studies.records import StudyDefinition, Trial
from unirank.studies.store.journal import JournalHeader, list_named_studies, read_journal, read_journals
from unirank.studies.store.lookup import is_unfinished, parse_train_arguments
from unirank.studies.store.migration import migrate_study
from unirank.studies.store.recovery import restore_studies
from unirank.tracking.homes import get_home_id
from unirank.training.version import TRAINING_VERSION
from unirank.workspace.dataset_request import DatasetRequest
from unirank.workspace.layout import Workspace

_DATA_FLAGS = ("--dataset", "--raw", "--protocol", "--user-fraction")


def resume_study(
    name: str, models: Sequence[str], overrides: Mapping[str, Any], callback: StudyCallback
) -> StudyOutcome:
    """Continue a recorded study. The current defaults and search spaces have no effect on it.

    Args:
        name: The study's name, or NAME@ID if several homes have created a study of that name.
        models: The new `FILE.py:Class` of each user's model whose file has moved.
        overrides: The resumable options, `trials` and `seeds`, where they replace the recorded ones.
        callback: Receives progress.

    Raises:
        UniRankError: The study is unknown, or its data, its models or its training version are not available.
    """
    name, _, study_id = name.partition("@")
    home, storage = overrides.get("home"), overrides.get("storage")
    header, trials = _read_study(name, study_id, home, storage)
    if not storage and (storage := parse_train_arguments(header.train_arguments).get("--storage")):
        header, trials = _read_study(
            name, study_id, home, storage
        )  # another machine may have continued it in that storage
    recorded_arguments = parse_train_arguments(header.train_arguments)
    definition, _ = migrate_study(header.definition, (), _resolve_models(name, header.definition, models))
    if definition.training_version != str(TRAINING_VERSION):
        raise _build_version_error(name, "training version", definition.training_version, TRAINING_VERSION)
    config = _build_config(name, header, trials, {**overrides, "storage": storage}, callback)
    workspace = Workspace.from_options(config.storage.home, config.storage.storage, config.resources.address)
    with workspace.connect_cluster():
        capacity = Capacity.detect(callback)
        dataset = _open_recorded_dataset(name, header, trials, workspace, config, callback)
        data_arguments = [word for pair in recorded_arguments.items() if pair[0] in _DATA_FLAGS for word in pair]
        plan = plan_study(name, config, definition, dataset, capacity, [*data_arguments, *workspace.cli_arguments])
        return run_plan(config, plan, workspace, callback, header.id)


def _read_study(
    name: str, study_id: str, home: PathOrUri | None, storage: PathOrUri | None
) -> tuple[JournalHeader, list[Trial]]:
    storage_path = Location.from_path(storage).local_path if storage else None
    if storage_path and not storage_path.exists():  # a workspace would create it, and find no checkpoint there
        raise UniRankError(f"The storage {storage_path} does not exist.\nPass the study's current one as --storage.")
    workspace = Workspace.from_options(home, storage)
    directory = workspace.studies_directory / name
    if workspace.backup_directory and not study_id:
        headers = list_named_studies(directory, workspace.backup_directory / name, get_home_id(workspace.home))
        if len(headers) > 1:
            choices = ", ".join(f"{name}@{header.id}" for header in headers)
            raise UniRankError(
                f"Several homes have created a study named '{name}'.\nChoose from, newest first: {choices}."
            )
    restore_studies(workspace, name, study_id)
    is_listed = any(path.name == name for path in workspace.studies_directory.glob("*/"))
    if is_listed and (journal := read_journal(directory)):
        if study_id not in ("", journal[0].id):
            raise UniRankError(f"No study named '{name}' has the id '{study_id}'.\nOmit the id to list them.")
        return journal
    if names := [other_name for other_name, _, _ in read_journals(workspace.studies_directory)]:
        raise build_unknown_name_error("study", name, names)
    raise UniRankError(
        f"There is no study '{name}' in {workspace.home}.\nPass the --home or --storage that it ran with."
    )


def _resolve_models(name: str, definition: StudyDefinition, given_models: Sequence[str]) -> dict[ModelIdentity, str]:
    """Return the current name of each model. A file is executed only if it has the recorded content."""
    moved_models = {model.rpartition(":")[2]: model for model in given_models}
    recorded_names = [identity.name for identity in definition.models]
    for unknown_name in moved_models.keys() - recorded_names:
        raise build_unknown_name_error("model of this study", unknown_name, recorded_names)
    models = {}
    for identity, recorded_model in definition.models.items():
        remedy = f"\nThe study '{name}' needs the recorded source. Restore it, or pass --model FILE.py:{identity.name}."
        try:
            model = models[identity] = resolve_model_name(moved_models.get(identity.name, recorded_model))
        except UniRankError as error:
            raise UniRankError(str(error).splitlines()[0] + remedy) from error
        if compute_model_digest(model) != identity.source_digest:
            raise UniRankError(f"The source of {model} has changed.{remedy}")
        if (version := load_model_class(model).version) != identity.version:
            raise _build_version_error(name, f"{identity.name} version", identity.version, version)
    return models


def _build_config(
    name: str, header: JournalHeader, trials: list[Trial], overrides: Mapping[str, Any], callback: StudyCallback
) -> StudyConfig:
    definition, spec = header.definition, header.definition.spec
    count_name = "seeds" if spec.is_multi_seed else None if spec.is_single_run else "trials"
    accepted_names = {*list_options(spec), count_name}
    for option in overrides.keys() - accepted_names:
        raise UniRankError(f"--{option.replace('_', '-')} does not apply to '{name}', which is a {spec.name} study.")

    recorded_arguments = parse_train_arguments(header.train_arguments)
    recorded = {option: recorded_arguments.get(f"--{option}") for option in ("address", "device")}
    options: dict[str, Any] = recorded | (header.run_options or _infer_run_options(definition, trials)) | {**overrides}
    if not header.run_options and count_name and count_name not in overrides and is_unfinished(header, trials):
        callback.on_message(
            f"The journal does not record --{count_name}, so the study ends after the {options[count_name]} that it "
            f"implies. Pass --{count_name} N for more."
        )
    return StudyConfig.from_options(
        spec.name,
        {option: options.get(option) for option in list_options(spec)} | {"workers": definition.workers},
        trials=options["trials"] if count_name == "trials" else definition.max_tuning_trials,
        seeds=options["seeds"] if spec.is_multi_seed else 0,
    )


def _infer_run_options(definition: StudyDefinition, trials: list[Trial]) -> dict[str, int | str | None]:
    """Return the options that a journal of the first release lacks, as far as its trials show them."""
    latest_trial = max(trials, key=lambda trial: trial.updated_at, default=None)
    seed_counts = [trial.seed - definition.seed for trial in trials if trial.role == "final"]
    start_order = sorted(trials, key=lambda trial: trial.started_at)
    was_sequential = len(trials) > 1 and all(
        earlier.ended_at and earlier.ended_at <= later.started_at for earlier, later in itertools.pairwise(start_order)
    )
    return {
        "parallel": 1 if was_sequential else None,  # what a search proposes depends on which trials have ended
        "trials": max(len(trials), 1),
        "seeds": max(seed_counts, default=DEFAULT_SEEDS),
        "threads": latest_trial.threads if latest_trial else None,
        "trainer": "ray-train" if latest_trial and latest_trial.trainer == "ray-train" else None,
    }


def _open_recorded_dataset(
    name: str,
    header: JournalHeader,
    trials: list[Trial],
    workspace: Workspace,
    config: StudyConfig,
    callback: StudyCallback,
) -> Dataset:
    """Return the blocks that the study trained on. If they were deleted, prepare them again and verify them."""
    fingerprint = header.definition.fingerprint
    for blocks_directory in dict.fromkeys(trial.blocks for trial in trials if trial.blocks):
        if dataset := workspace.find_dataset(blocks_directory, fingerprint):
            return dataset
    arguments = parse_train_arguments(header.train_arguments)
    problem = f"The blocks of the study '{name}' are not in {workspace.storage}"
    remedy = "\nRestore them, or pass the --storage that holds them."
    try:
        request = DatasetRequest.from_options(
            arguments["--dataset"],
            arguments.get("--raw"),
            arguments.get("--protocol"),
            float(arguments.get("--user-fraction", 1)),
        )
        dataset = request.open_dataset(workspace, callback, dry_run=config.dry_run)
    except UniRankError as error:
        raise UniRankError(f"{problem}. {str(error).splitlines()[0]}{remedy}") from error
    if dataset.manifest.fingerprint != fingerprint:
        raise UniRankError(f"{problem}, and {arguments['--dataset']} now gives other data.{remedy}")
    return dataset


def _build_version_error(name: str, subject: str, recorded_version: object, current_version: int) -> UniRankError:
    return UniRankError(
        f"The study '{name}' has {subject} {recorded_version}, but this release has {current_version}, so their trials "
        "are not comparable.\nResume it with the release that started it, or run its command to start a new study."
    )
