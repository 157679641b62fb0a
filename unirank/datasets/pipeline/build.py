"""Conversion of a log to a directory of blocks, in stages whose tasks each need bounded memory."""

import dataclasses
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pyarrow as pa

from unirank.data.blocks import MANIFEST_FILE, Dataset, Manifest
from unirank.datasets.pipeline.assembly import AssemblyStats, BuildContext, assemble_block, check_complete_windows
from unirank.datasets.pipeline.code_lookup import find_large_tables, write_block_subsets
from unirank.datasets.pipeline.codebook import CODEBOOK_DIRECTORY, Codebook
from unirank.datasets.pipeline.encoding import EncodingStats, encode_block
from unirank.datasets.pipeline.joined_labels import check_joined_labels, get_checked_labels
from unirank.datasets.pipeline.key_totals import get_checked_roles
from unirank.datasets.pipeline.leakage import check_label_leakage, get_feature_sources, is_custom_log
from unirank.datasets.pipeline.negatives import choose_negative_count, write_negatives
from unirank.datasets.pipeline.runner import TaskRunner, run_in_threads
from unirank.datasets.pipeline.side_matches import check_side_matches
from unirank.datasets.pipeline.side_totals import check_side_totals
from unirank.datasets.pipeline.splits import choose_split_bounds
from unirank.datasets.pipeline.staging import StagedLog, choose_block_count, stage_log
from unirank.datasets.pipeline.stats import build_manifest_facts
from unirank.datasets.pipeline.vocabulary import fit_codebook
from unirank.datasets.spec import LogSpec, PreparationRules
from unirank.errors import UniRankError
from unirank.storage import Location, PathOrUri

MIN_BLOCKS = 8
MAX_BLOCK_ROWS = 10_000_000
_TARGET_BLOCK_ROWS = 1_250_000
_TARGET_BLOCK_VALUES = 25_000_000  # rows × values per row


def build_blocks(
    log: LogSpec,
    rules: PreparationRules,
    output_directory: PathOrUri,
    fingerprint: str,
    run_tasks: TaskRunner = run_in_threads,
) -> Dataset:
    """Write the blocks, codebook and manifest of `log` under `rules`, and return the dataset.

    Args:
        log: The raw log.
        rules: The protocol and options.
        output_directory: A directory that holds no dataset yet. If it is local, its contents are deleted first.
        fingerprint: The fingerprint to record in the manifest.
        run_tasks: The runner of each stage's tasks.

    Raises:
        UniRankError: If the log is invalid, has no training sample or leaks a label, or if a write fails.
    """
    directory = Location.from_path(output_directory)
    with open_scratch_directory(directory) as scratch_directory:
        staged_log = stage_log(rules.apply_to(log), rules, scratch_directory, run_tasks)
        context, assembly_stats = assemble_blocks(staged_log, rules, scratch_directory, run_tasks)
        for file in staged_log.get_files("events") + staged_log.get_files("outcomes"):
            file.delete()
        side_files = {role: staged_log.get_files(role) for role in ("users", "items")}
        side_matches = _check_side_tables(context, staged_log.get_files("events"), side_files, run_tasks)
        if context.log.negatives:
            write_negatives(context, run_tasks)
        [(codebook, item_count)] = run_tasks(
            "Fitting vocabularies", [partial(fit_codebook, context, side_files, directory / CODEBOOK_DIRECTORY)]
        )
        encoding_stats = _write_blocks(context, codebook, directory, staged_log.count_rows("events"), run_tasks)
        strongest_fields = _check_labels(context, codebook, directory, run_tasks)
        facts = build_manifest_facts(staged_log, assembly_stats, codebook, item_count, encoding_stats)
        facts |= {"side_tables": side_matches, "strongest_fields": strongest_fields}
        block_counts = [stats.counts for stats in encoding_stats]
        manifest = Manifest(log.name, rules.protocol, fingerprint, codebook.schema, block_counts, log.simulated, facts)
        manifest.write(directory)
    return Dataset.open(directory)


def assemble_blocks(
    staged_log: StagedLog, rules: PreparationRules, scratch_directory: Location, run_tasks: TaskRunner = run_in_threads
) -> tuple[BuildContext, list[AssemblyStats]]:
    """Choose the split bounds and block count of `staged_log`, and write each block's samples to `scratch_directory`.

    Returns:
        The context for the later stages, and each block's statistics.

    Raises:
        UniRankError: If there is no training sample under `rules`, or a block exceeds `MAX_BLOCK_ROWS`.
    """
    log = staged_log.log
    chunk_periods = [chunk.period_stats for chunk in staged_log.chunks["events"] if chunk.period_stats]
    if not chunk_periods or not staged_log.count_rows("events"):
        raise _build_no_samples_error(staged_log)
    period_stats = pa.concat_tables(chunk_periods)
    bounds = choose_split_bounds(log, rules, period_stats, staged_log.raw_row_count, staged_log.time_stats)
    log = dataclasses.replace(log, negatives=choose_negative_count(log, period_stats, bounds))
    block_count = _choose_log_block_count(log, staged_log)
    context = BuildContext(log.strip_files(), rules, bounds, block_count, scratch_directory)
    tasks = []
    for block_index in range(block_count):
        events, outcomes = (staged_log.get_slices(role, block_index, block_count) for role in ("events", "outcomes"))
        row_count = sum(chunk_slice.stop - chunk_slice.start for chunk_slice in events + outcomes)
        row_count += (log.negatives or 0) * sum(chunk_slice.stop - chunk_slice.start for chunk_slice in events)
        if row_count > MAX_BLOCK_ROWS:
            unit = "rows, including sampled negatives" if log.negatives else "rows"
            raise UniRankError(
                f"The users of one block have {row_count:,} {unit}, which exceeds the limit of {MAX_BLOCK_ROWS:,}."
                "\nCheck the user column, and drop any id that is shared by all visitors who are not logged in."
            )
        tasks.append(partial(assemble_block, context, block_index, events, outcomes, staged_log.get_files("items")))
    assembly_stats = run_tasks("Building samples", tasks)
    if not any(stats.training_sample_count for stats in assembly_stats):
        raise _build_no_training_samples_error(log, rules, assembly_stats)
    check_complete_windows(context, assembly_stats)
    return context, assembly_stats


@contextmanager
def open_scratch_directory(dataset_directory: Location) -> Iterator[Location]:
    """Yield a scratch directory inside `dataset_directory`, and clean up on exit.

    A dataset exists once its manifest does, so the caller must write that last. For a local directory the caller holds
    a lock, and incomplete output is deleted. An object store has no lock, so files there are never deleted while
    another machine may be writing the same ones.

    Raises:
        UniRankError: If the body raises `OSError`.
    """
    if dataset_directory.local_path:
        dataset_directory.delete()  # incomplete output of a killed process
    scratch_directory = dataset_directory / f"scratch-{uuid.uuid4().hex[:8]}"
    try:
        yield scratch_directory
    except OSError as error:
        raise UniRankError(
            f"Cannot write {dataset_directory}: {error}\nFree some space, or choose another --storage."
        ) from error
    finally:
        with suppress(OSError):
            if (dataset_directory / MANIFEST_FILE).exists():
                for child in dataset_directory.list_children():
                    if child.name.startswith("scratch"):
                        child.delete()
            else:
                (dataset_directory if dataset_directory.local_path else scratch_directory).delete()


def _check_side_tables(
    context: BuildContext, event_files: list[Location], side_files: dict[str, list[Location]], run_tasks: TaskRunner
) -> dict[str, dict[str, Any]]:
    """Reject a side table that matches almost no key or a field that is a total of the log, and return match rates."""
    side_matches: dict[str, dict[str, Any]] = {}
    if any(side_files.values()):
        [side_matches] = run_tasks("Matching side tables", [partial(check_side_matches, context, side_files)])
    if get_checked_roles(context.log):
        run_tasks("Checking for aggregated fields", [partial(check_side_totals, context, event_files, side_files)])
    return side_matches


def _check_labels(
    context: BuildContext, codebook: Codebook, directory: Location, run_tasks: TaskRunner
) -> list[dict[str, Any]]:
    """Reject a label that a field or the histories leak, and return the strongest fields of a custom log."""
    strongest_fields: list[dict[str, Any]] = []
    if is_custom_log(context.log) and get_feature_sources(context.log):
        task = partial(check_label_leakage, context, codebook.schema, directory)
        [strongest_fields] = run_tasks("Checking for label leakage", [task])
    if get_checked_labels(context.log):
        run_tasks("Checking for joined labels", [partial(check_joined_labels, context)])
    return strongest_fields


def _write_blocks(
    context: BuildContext, codebook: Codebook, directory: Location, event_count: int, run_tasks: TaskRunner
) -> list[EncodingStats]:
    codebook_directory = directory / CODEBOOK_DIRECTORY
    if large_tables := find_large_tables(context, codebook, codebook_directory, event_count):
        lookup_tasks = [partial(write_block_subsets, context, table, codebook_directory) for table in large_tables]
        run_tasks("Looking up codes", lookup_tasks)
    tasks = [
        partial(encode_block, context, codebook, block_index, directory, large_tables=large_tables)
        for block_index in range(context.block_count)
    ]
    return run_tasks("Writing blocks", tasks)


def _choose_log_block_count(log: LogSpec, staged_log: StagedLog) -> int:
    features = log.event_features + log.items.table_features
    values_per_row = 4 + len(log.labels) + sum(feature.slots for feature in features)
    row_count = staged_log.count_rows("events") * (1 + (log.negatives or 0)) + staged_log.count_rows("outcomes") // 2
    return choose_block_count(row_count, min(_TARGET_BLOCK_ROWS, _TARGET_BLOCK_VALUES / values_per_row), MIN_BLOCKS)


def _build_no_samples_error(staged_log: StagedLog) -> UniRankError:
    files = staged_log.log.events.files
    source = f"{files[0]}{' and the other logs' if len(files) > 1 else ''}"
    if not staged_log.raw_row_count:
        return UniRankError(f"There are no rows in {source}.")
    reasons = {reason for chunk in staged_log.chunks["events"] for reason in +chunk.drop_counts}
    return UniRankError(f"No row of {source} is a sample: {', '.join(sorted(reasons)) or 'not matched by `samples`'}.")


def _build_no_training_samples_error(
    log: LogSpec, rules: PreparationRules, assembly_stats: Sequence[AssemblyStats]
) -> UniRankError:
    if not any(stats.dropped_user_count for stats in assembly_stats):
        return UniRankError("No sample lies in the training period.\nCheck `split_dates`.")
    period = " in the training period" if rules.strict and log.split != "per_user" else ""
    return UniRankError(
        f"No user has {log.min_user_events} events{period}, so the training split is empty.\nLower --min-user-events."
    )
