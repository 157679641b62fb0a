"""Finding the recorded studies that a command continues, would leave unfinished, or can reuse trials of."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from unirank.errors import UniRankError
from unirank.files import compute_digest
from unirank.models.registry import get_short_name
from unirank.serialization import to_stored
from unirank.studies.records import StudyDefinition, Trial
from unirank.studies.store.journal import JournalHeader, read_journals
from unirank.studies.store.migration import migrate_study

_NAME_DIGEST_LENGTH = 6
_REUSE_FIELDS = ("fingerprint", "training_version", "workers", "seed", "objective")


def get_study_name_prefix(definition: StudyDefinition) -> str:
    """Return the start of the default name of the study with `definition`."""
    subject = definition.kind if definition.spec.is_multi_seed else get_short_name(definition.variants[0].model)
    return f"{subject}-{definition.dataset}-"


def resolve_study_name(definition: StudyDefinition, studies_directory: Path) -> str:
    """Return the default name of the study with `definition`.

    It is that of an equal study in `studies_directory`, which another release may have named, or else a new one.
    """
    prefix = get_study_name_prefix(definition)
    name_pattern = re.compile(f"{re.escape(prefix)}[0-9a-f]{{{_NAME_DIGEST_LENGTH}}}")

    def is_equal(recorded: StudyDefinition) -> bool:
        return recorded.fingerprint == definition.fingerprint and not definition.list_differences(
            migrate_study(recorded, (), definition.models)[0]
        )

    creation_times = {
        name: header.created_at
        for name, header, _ in read_journals(studies_directory, is_equal)
        if name_pattern.fullmatch(name)
    }
    new_name = prefix + compute_digest(to_stored(definition.identity))[:_NAME_DIGEST_LENGTH]
    return max(creation_times, key=creation_times.__getitem__, default=new_name)


def find_superseded_studies(
    definition: StudyDefinition, train_arguments: Sequence[str], studies_directory: Path
) -> Iterator[tuple[str, JournalHeader, list[str]]]:
    """Yield the name, header and differences of each unfinished study that this command began under other defaults.

    Only studies that can be resumed are included.

    Args:
        definition: The study that the command defines under the current defaults.
        train_arguments: The command's data options. Fingerprints can't be compared, as preparation has defaults too.
        studies_directory: The home's studies.
    """
    user_choices, user_fraction = _get_user_choices(definition), _get_user_fraction(train_arguments)
    for name, header, recorded, trials in _read_migrated_studies(
        studies_directory, definition, lambda recorded: _get_user_choices(recorded) == user_choices
    ):
        if (
            is_unfinished(header, trials)
            and _get_user_fraction(header.train_arguments) == user_fraction
            and (differences := recorded.list_differences(definition))
            and recorded.training_version == definition.training_version
            and recorded.models.keys() <= definition.models.keys()  # the default models of `benchmark` can grow
        ):
            yield name, header, differences


def find_reusable_trials(
    name: str, definition: StudyDefinition, studies_directory: Path, *, gpu: bool
) -> Iterator[list[Trial]]:
    """Yield, for each other multi-seed study, the terminal trials whose results the study `name` would reproduce.

    Trials are reused only on the same kind of device, `gpu` or not: precision differs, and so does the measured speed.
    """
    for other_name, _, other, trials in _read_migrated_studies(
        studies_directory,
        definition,
        lambda other: other.fingerprint == definition.fingerprint and other.spec.is_multi_seed,
    ):
        if other_name != name and all(getattr(other, key) == getattr(definition, key) for key in _REUSE_FIELDS):
            yield [trial for trial in trials if trial.is_terminal and bool(trial.setup and trial.setup.gpu) == gpu]


def is_unfinished(header: JournalHeader, trials: Sequence[Trial]) -> bool:
    """Return whether the study with `header` and `trials` was stopped before its end."""
    return header.state in ("running", "interrupted") if header.state else any(trial.is_pending for trial in trials)


def parse_train_arguments(train_arguments: Sequence[str]) -> dict[str, str]:
    """Return the value of each flag in a header's `train_arguments`."""
    return dict(zip(train_arguments[::2], train_arguments[1::2], strict=True))


def _read_migrated_studies(
    studies_directory: Path, definition: StudyDefinition, predicate: Callable[[StudyDefinition], bool]
) -> Iterator[tuple[str, JournalHeader, StudyDefinition, list[Trial]]]:
    """Yield the name, header, migrated definition and migrated trials of each study that satisfies `predicate`."""
    for name, header, trials in read_journals(studies_directory, predicate):
        with contextlib.suppress(UniRankError):  # a newer release can record settings that this one lacks
            yield name, header, *migrate_study(header.definition, trials, definition.models)


def _get_user_fraction(train_arguments: Sequence[str]) -> str | None:
    return parse_train_arguments(train_arguments).get("--user-fraction")


def _get_user_choices(definition: StudyDefinition) -> list[object]:
    """Return the parts of a definition that come from the command, and that no default affects."""
    first_variant, *other_variants = definition.variants
    common_settings = {
        name: value
        for name, value in first_variant.fixed_settings.items()
        if all((name, value) in variant.fixed_settings.items() for variant in other_variants)
    }
    return [
        definition.kind,
        definition.dataset,
        definition.protocol,
        definition.preset,
        definition.objective.metric,
        definition.seed,
        definition.workers,
        common_settings,
    ]
