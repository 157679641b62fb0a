"""Detection of features that leak a label, such as a copy of the label or the dwell time after a click."""

import itertools
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from unirank.data.blocks import IntArray, get_column, read_block
from unirank.data.schema import Schema
from unirank.datasets.pipeline import scratch
from unirank.datasets.pipeline.assembly import BuildContext
from unirank.datasets.pipeline.negatives import insert_negatives
from unirank.datasets.pipeline.samples import count_samples_by_user
from unirank.datasets.spec import Feature, LogSpec
from unirank.errors import UniRankError
from unirank.storage import Location

_TARGET_ROW_COUNT = 500_000  # blocks are read until they have given this many training samples
# Pairs of a single feature's AUC and the minority-class row count at which that AUC is significant.
_LEAK_THRESHOLDS = ((1.0, 8), (0.99, 15), (0.95, 30))
_REPORTED_FIELD_COUNT = 3

BoolArray = npt.NDArray[np.bool_]


def is_custom_log(log: LogSpec) -> bool:
    """Return whether `log` comes from a log config, and not from a benchmark, whose fields and labels are trusted."""
    return "columns" in log.facts


def get_feature_sources(log: LogSpec) -> dict[Feature, str | None]:
    """Return the features of `log` other than ids, each mapped to "user" or "item" if it is from that side table."""
    by_entity = {None: log.event_features, "user": log.users.table_features, "item": log.items.table_features}
    return {feature: entity for entity, features in by_entity.items() for feature in features}


def check_label_leakage(
    context: BuildContext, schema: Schema, dataset_directory: Location, threads: int
) -> list[dict[str, Any]]:
    """Evaluate each feature alone on each task of `schema`, on the training samples in `dataset_directory`.

    `threads` is unused, but a `TaskRunner` passes it.

    Returns:
        The `field`, `label` and `auc` of the three strongest features, each with its best label, in descending order.

    Raises:
        UniRankError: If an untrusted feature alone determines a label.
    """
    tables: list[pa.Table] = []
    for block_index in range(context.block_count):
        tables.append(_read_training_rows(context, schema, dataset_directory, block_index))
        if sum(map(len, tables)) >= _TARGET_ROW_COUNT:
            break
    rows = pa.concat_tables(tables).combine_chunks()
    features = get_feature_sources(context.log)
    # A title identifies an item just as its id does, so side-table features are evaluated on held-out keys.
    fit_masks = {entity: _select_half_of_keys(rows[entity]) for entity in set(features.values()) if entity}
    strongest: dict[str, dict[str, Any]] = {}
    for (feature, entity), (bit, task) in itertools.product(features.items(), enumerate(schema.tasks)):
        task_rows = get_column(rows, "counted") >> bit & 1 == 1 if task.partial else slice(None)
        codes = get_column(rows, feature.column)[task_rows]
        is_positive = get_column(rows, "labels")[task_rows] >> bit & 1 == 1
        fit_mask = fit_masks[entity][task_rows] if entity else None
        positive_counts, negative_counts = _count_classes_by_rate(codes, is_positive, fit_mask)
        if not (positive_counts.any() and negative_counts.any()):
            continue
        auc = _compute_auc(positive_counts, negative_counts)
        if feature.name not in strongest or auc > strongest[feature.name]["auc"]:
            strongest[feature.name] = {"field": feature.name, "label": task.name, "auc": auc}
        if not feature.trusted and (evidence := _find_leak_evidence(positive_counts, negative_counts)):
            source = f" of `{entity}_table`" if entity else ""
            remedy = f"List `{entity}_fields` without it" if entity else "Remove it from the fields"
            raise UniRankError(
                f"The column '{feature.name}'{source} leaks the label '{task.name}': {evidence}."
                f"\n{remedy} or, if it is known before ranking, give it `trusted: true`."
            )
    return sorted(strongest.values(), key=lambda entry: -entry["auc"])[:_REPORTED_FIELD_COUNT]


def _read_training_rows(
    context: BuildContext, schema: Schema, dataset_directory: Location, block_index: int
) -> pa.Table:
    """Return a block's training samples: labels, raw user and item ids, and each feature's first code."""
    block = read_block(dataset_directory, block_index, schema)
    samples = scratch.read_table(context.get_file("samples", block_index))
    if context.log.negatives:
        user_event_counts = count_samples_by_user(samples)[1]
        samples, _ = insert_negatives(
            context, block_index, samples, user_event_counts, np.zeros(len(samples), np.int32)
        )
    columns = {name: block.events[name] for name in ("labels", "counted") if name in block.events.column_names}
    columns |= {entity: samples[entity] for entity in ("user", "item")}
    for feature, entity in get_feature_sources(context.log).items():
        codes = get_column(block.users if entity == "user" else block.events, f"field:{feature.name}")[:: feature.slots]
        columns[feature.column] = codes.repeat(get_column(block.users, "events")) if entity == "user" else codes
    return pa.table(columns).take(block.get_positions("train"))


def _select_half_of_keys(keys: pa.ChunkedArray) -> BoolArray:
    """Return a mask of the rows whose key is in a seeded random half of the distinct `keys`."""
    dictionary_array = pc.dictionary_encode(keys.combine_chunks())
    is_selected = np.random.default_rng(0).permutation(len(dictionary_array.dictionary)) % 2 == 0
    return is_selected[dictionary_array.indices.to_numpy()]


def _compute_auc(positive_counts: IntArray, negative_counts: IntArray) -> float:
    """Return the AUC of class counts that are sorted by score. Both classes must occur."""
    concordant_pairs = float(positive_counts @ (negative_counts.cumsum() - negative_counts / 2))
    return concordant_pairs / (int(positive_counts.sum()) * int(negative_counts.sum()))


def _find_leak_evidence(positive_counts: IntArray, negative_counts: IntArray) -> str | None:
    """Describe the evidence of a leak in class counts that are sorted by positive rate, or return None."""
    positive_total, negative_total = int(positive_counts.sum()), int(negative_counts.sum())
    auc = _compute_auc(positive_counts, negative_counts)
    minority_total = min(positive_total, negative_total)
    if any(auc >= min_auc and minority_total >= min_rows for min_auc, min_rows in _LEAK_THRESHOLDS):
        return f"alone, it has an AUC of {auc:.3f}"
    separated_count = int(positive_counts[negative_counts[::-1].cumsum()[::-1] == 0].sum())  # above every negative
    if separated_count >= max(positive_total / 2, _LEAK_THRESHOLDS[-1][1]):
        p_value = (positive_total / (positive_total + negative_total)) ** separated_count
        if p_value < 1e-12:
            return f"{separated_count / positive_total:.0%} of the positives have values that no negative has"
    return None


def _count_classes_by_rate(
    codes: IntArray, is_positive: BoolArray, fit_mask: BoolArray | None
) -> tuple[IntArray, IntArray]:
    """Return the positive and negative counts of `codes`, grouped and sorted by each code's positive rate.

    The rates come from the rows in `fit_mask`, and the counts from the other rows. Without `fit_mask`, a random half is
    held out if there are enough distinct codes to overfit, and otherwise all rows serve for both.
    """
    code_count = int(codes.max(initial=0)) + 1
    can_overfit = 4 * np.count_nonzero(np.bincount(codes)) > min(is_positive.sum(), (~is_positive).sum())
    if fit_mask is None and can_overfit:
        fit_mask = np.random.default_rng(0).random(len(codes)) < 0.5
    is_fitted, is_evaluated = (np.ones(len(codes), bool),) * 2 if fit_mask is None else (fit_mask, ~fit_mask)
    fit_positives, fit_totals = (
        np.bincount(codes[mask], minlength=code_count) for mask in (is_fitted & is_positive, is_fitted)
    )
    prior = fit_positives.sum() / max(int(fit_totals.sum()), 1)
    rates = (fit_positives + 0.01 * prior) / (fit_totals + 0.01)
    rate_ranks = np.unique(rates, return_inverse=True)[1][codes]
    positive_counts, negative_counts = (
        np.bincount(rate_ranks[is_evaluated & mask], minlength=code_count) for mask in (is_positive, ~is_positive)
    )
    return positive_counts, negative_counts
