"""The output of `unirank prepare`."""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from unirank.cli.rendering.common import build_key_value_table, build_table, format_dataset_summary
from unirank.data.schema import SPLITS, Field, Schema
from unirank.datasets.pipeline.assembly import NOT_RANKED
from unirank.datasets.pipeline.encoding import MAX_COUNTED_HISTORY_LENGTH
from unirank.datasets.spec import STRICT_ENCODING
from unirank.display import format_count, format_size
from unirank.workspace.dataset_cache import format_file_names
from unirank.workspace.dataset_request import PrepareResult

_EXAMPLE_EMBEDDING_WIDTH = 16


def render_prepare_result(result: PrepareResult) -> Iterator[RenderableType]:
    """Yield the input statistics, fields, splits, positive rates and notes of `result`."""
    manifest, stats = result.manifest, result.to_dict()
    schema = manifest.schema
    entries = {"Data": format_dataset_summary(manifest), "Blocks": str(result.path)}
    if "logs" in stats:
        entries |= _describe_input(stats, schema)
    has_users = stats.get("columns", {}).get("user", True)
    kept_roles = [role for role in ("users", "items") if role in stats and (role != "users" or has_users)]
    entries["Kept"] = " and ".join(f"{stats[role]:,} {role}" for role in kept_roles)
    entries |= _describe_fields(schema, stats.get("bucketed_fields", []), is_strict=manifest.protocol == "strict")
    entries |= _describe_checks(stats)
    embedding_row_count = sum(field.size for field in schema.request_fields + schema.event_fields)
    entries["Tables"] = (
        f"{embedding_row_count:,} embedding rows: {format_size(embedding_row_count * _EXAMPLE_EMBEDDING_WIDTH * 8)} "
        f"at width {_EXAMPLE_EMBEDDING_WIDTH}, with Adagrad's state"
    )
    yield build_key_value_table(entries)
    yield ""
    yield build_table(_build_split_rows(stats, schema))
    yield from (f"\n{note}" for note in stats.get("notes", []))


def _build_split_rows(stats: dict[str, Any], schema: Schema) -> list[dict[str, str]]:
    """Return each split's sample count, period and positive rate per task, with one column per split."""
    rows = [{"": "samples"} | {split: f"{stats['samples'][split]:,}" for split in SPLITS}]
    if periods := stats.get("periods") or stats.get("dates"):
        start_label = f"from ({stats['time_zone']})" if stats.get("time_zone") else "from"
        for index, label in enumerate((start_label, "to")):
            rows.append({"": label} | {split: periods.get(split, "--")[index] for split in SPLITS})
    for task in schema.tasks:
        label = ", ".join(
            [task.name] + ["delayed"] * task.delayed + ["conditional"] * (task.partial and not task.delayed)
        )
        positive_rates = {
            split: stats["positives"][split][task.name] / max(stats["counted"][split][task.name], 1) for split in SPLITS
        }
        rows.append({"": label} | {split: f"{rate:.2%}" for split, rate in positive_rates.items()})
        if task.partial:
            rows.append({"": "  counted"} | {split: f"{stats['counted'][split][task.name]:,}" for split in SPLITS})
    return rows


def _describe_input(stats: dict[str, Any], schema: Schema) -> dict[str, str]:
    lengths = stats["history_length"]
    median, p90 = (f"{lengths[key]:,}{'+' * (lengths[key] == MAX_COUNTED_HISTORY_LENGTH)}" for key in ("median", "p90"))
    dropped_counts, duplicate_count = dict(stats["dropped"]), stats["duplicate_rows"]
    outcome_count = dropped_counts.pop(NOT_RANKED, 0) if schema.delayed_tasks else 0
    entries = {
        "Read": f"{stats['raw_rows']:,} rows from {format_file_names(stats['logs'])}",
        "Columns": ", ".join(f"{role} = {name}" for role, name in stats.get("columns", {}).items() if name),
        "Outcomes": f"{outcome_count:,} rows are not ranked, and can only set delayed labels" if outcome_count else "",
        "Dropped": "\n".join(f"{count:,} rows: {reason}" for reason, count in dropped_counts.items()) or "no rows",
        "Duplicates": f"{duplicate_count:,} rows (equal in every column that is read) are kept"
        if duplicate_count
        else "",
        "Negatives": f"{stats['drawn_negatives']:,} sampled" if stats["drawn_negatives"] else "",
        "Histories": f"median {median} events, 90th percentile {p90}; longest {stats['most_user_events']:,}",
    }
    return {label: text for label, text in entries.items() if text}


def _describe_checks(stats: dict[str, Any]) -> dict[str, str]:
    """Return the side tables' match rates and the strongest fields. Older manifests have neither."""
    entries = {
        table.replace("_", " ").capitalize(): (
            f"matches {match['matched_keys']:,} of {match['keys']:,} {table.removesuffix('_table')}s "
            f"({match['match_rate']:.1%})"
        )
        for table, match in stats.get("side_tables", {}).items()
    }
    if strongest_fields := stats.get("strongest_fields"):
        entries["Strongest fields"] = ", ".join(
            f"{entry['field']} (AUC {entry['auc']:.3f} for {entry['label']})" for entry in strongest_fields
        )
    return entries


def _describe_fields(schema: Schema, bucketed_names: list[str], *, is_strict: bool) -> dict[str, str]:
    def describe_field(field: Field) -> str:
        is_numeric = field.name in bucketed_names
        type_prefix = "numbers, " if is_numeric else f"lists of {field.slots}, " if field.slots > 1 else ""
        if not is_strict:  # The reserved codes differ between fields.
            return f"{field.name} ({type_prefix}{field.size:,} codes)"
        # Exclude padding, the OOV bucket and a numeric field's null bucket.
        value_count = field.size - STRICT_ENCODING.first_code - is_numeric
        return f"{field.name} ({type_prefix}{format_count(value_count, 'bucket' if is_numeric else 'value')})"

    groups = {"User fields": schema.user, "Context fields": schema.context, "Item fields": schema.item}
    return {label: ", ".join(map(describe_field, fields)) for label, fields in groups.items() if fields}
