"""The statistics and notes of a preparation, which the manifest stores as `facts` and `prepare` prints."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unirank.data.schema import SPLITS
from unirank.datasets.pipeline.assembly import AssemblyStats
from unirank.datasets.pipeline.codebook import Codebook
from unirank.datasets.pipeline.encoding import EncodingStats
from unirank.datasets.pipeline.splits import format_local_time
from unirank.datasets.pipeline.staging import StagedLog
from unirank.datasets.readers.discovery import get_partitioned_name
from unirank.datasets.spec import LogSpec, PreparationRules, PublishedCounts
from unirank.serialization import to_stored


def build_manifest_facts(
    staged_log: StagedLog,
    assembly_stats: Sequence[AssemblyStats],
    codebook: Codebook,
    item_count: int,
    encoding_stats: Sequence[EncodingStats],
) -> dict[str, Any]:
    """Aggregate the results of all stages into the manifest's `facts`, whose keys are also keys of `--json`."""
    log, rules = codebook.log, codebook.rules
    drop_counts = sum((chunk.drop_counts for chunk in staged_log.chunks["events"]), Counter[str]())
    drop_counts = sum((stats.drop_counts for stats in assembly_stats), drop_counts)
    cumulative_counts = np.sum([stats.history_length_histogram for stats in encoding_stats], axis=0).cumsum()
    split_times = {
        split: [time for stats in encoding_stats for time in stats.time_ranges.get(split, ())] for split in SPLITS
    }
    periods = {
        split: [format_local_time(time, log) for time in (min(times), max(times))]
        for split, times in split_times.items()
        if times and log.time
    }
    facts = {
        "logs": list(map(get_partitioned_name, staged_log.log.events.files)),
        "user_fraction": rules.user_fraction,
        "min_user_events": log.min_user_events,
        "raw_rows": staged_log.raw_row_count,
        "dropped": dict(drop_counts),
        "dropped_users": sum(stats.dropped_user_count for stats in assembly_stats),
        "duplicate_rows": sum(stats.duplicate_row_count for stats in assembly_stats),
        "drawn_negatives": sum(stats.negative_count for stats in encoding_stats),
        "items": item_count,
        "time_zone": log.events.parse_options.time_zone if log.time else None,
        "periods": periods,
        "dates": {split: [timestamp[:10] for timestamp in period] for split, period in periods.items()},
        "history_length": {
            name: int(cumulative_counts.searchsorted(quantile * cumulative_counts[-1]))
            for name, quantile in (("median", 0.5), ("p90", 0.9))
        },
        "most_user_events": max(stats.max_user_events for stats in encoding_stats),
        "bucketed_fields": list(codebook.edges),
        **log.facts,
    }
    facts["notes"] = [
        *log.facts.get("notes", ()),
        *_generate_sample_notes(log, encoding_stats),
        *_generate_ranked_outcome_notes(log, staged_log),
    ]
    if log.published and rules.user_fraction == 1:
        facts["notes"].append(_format_paper_comparison(log.published, rules, facts, encoding_stats))
    return facts


def _generate_sample_notes(log: LogSpec, encoding_stats: Sequence[EncodingStats]) -> Iterator[str]:
    sample_counts = {split: sum(stats.counts.samples[split] for stats in encoding_stats) for split in SPLITS}
    new_user_sample_count = sum(stats.new_user_sample_count for stats in encoding_stats)
    if log.time is None:
        yield "There is no time column, so row order is taken as time order."
    if log.split == "per_user":
        yield (
            "Each user's rows are split 8:1:1: one user's training rows can postdate another's test rows, "
            "and the split boundaries depend on the user's final length."
        )
    elif log.has_users and new_user_sample_count > 0.9 * (sample_counts["valid"] + sample_counts["test"]):
        remedy = "" if log.time else " If the rows are grouped by user, set `split: per_user`."
        yield f"Nearly all validation and test samples are of users with no training sample.{remedy}"
    if log.negatives:
        yield (
            f"The log holds positives only. Each got up to {log.negatives} negatives, sampled by popularity from the "
            "items seen before it, so scores are not probabilities: logloss and calibration are omitted."
        )
    yield from (f"The {split} split is empty." for split in SPLITS if not sample_counts[split])
    for bit, label in enumerate(log.labels):
        if not any(stats.counts.positives["train"][bit] for stats in encoding_stats):
            may_be_delayed = log.samples != "true" and not label.delayed
            remedy = " If it is logged as a separate, later row, give it `within`." if may_be_delayed else ""
            yield f"No training sample has the label '{label.name}'.{remedy}"


def _generate_ranked_outcome_notes(log: LogSpec, staged_log: StagedLog) -> Iterator[str]:
    """Yield a note for each delayed label whose outcome rows are also samples."""
    label_masks = [
        mask
        for chunk in staged_log.chunks["events"]
        if chunk.period_stats
        for mask in chunk.period_stats["label_union"].unique().to_pylist()
    ]
    for bit, label in enumerate(log.labels):
        if label.delayed and any(mask >> bit & 1 for mask in label_masks):
            yield (
                f"Rows that are outcomes of '{label.name}' are also ranked, and label only earlier rows. "
                "Exclude them with `samples`; or, if the label is in the ranked row itself, remove `within`."
            )


def _format_paper_comparison(
    published: PublishedCounts, rules: PreparationRules, facts: dict[str, Any], encoding_stats: Sequence[EncodingStats]
) -> str:
    actual = PublishedCounts(
        samples=sum(stats.counts.events for stats in encoding_stats),
        users=sum(stats.counts.users for stats in encoding_stats),
        items=facts["items"],
        max_user_events=facts["most_user_events"],
        raw_rows=facts["raw_rows"],
    )
    if facts["raw_rows"] < published.samples / 2:
        return f"This is not the full release: the paper has {published.samples:,} samples."
    expected_counts = to_stored(published)
    differences = [
        f"{key.replace('_', ' ')} {count:,} against {expected_counts[key]:,}"
        for key, count in to_stored(actual).items()
        if expected_counts[key] not in (None, count)
    ]
    if not differences:
        return "The counts equal the paper's."
    cause = " The strict protocol selects other rows, so only the raw rows should agree." if rules.strict else ""
    return f"The counts differ from the paper's: {'; '.join(differences)}.{cause}"
