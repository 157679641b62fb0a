"""The tables of a `benchmark` or `handbook` study."""

from collections.abc import Iterable

import pandas as pd

from unirank.analysis.comparison import Comparison, ComparisonRow, get_estimate
from unirank.analysis.units import format_si_number
from unirank.reporting.document import Table
from unirank.reporting.formatting import (
    METRIC_LABELS,
    build_file_name,
    format_hardware_warning,
    format_number,
    format_score_name,
    format_unfinished_runs,
    format_verdict,
)

_SIGNIFICANCE_CAPTION = (
    "The 95% interval of a difference covers both seeds and the sampling of users, for that pair alone. "
    "The p-values and verdicts are corrected by Holm's method"
)


def build_leaderboard_table(comparison: Comparison) -> Table:
    """Return the models of `comparison` by rank, highlighting those that are tied with the best."""
    ranks = {row["model"]: row["rank"] for row in comparison.rows}
    score_heading = _capitalize(format_score_name(comparison.metadata, "test"))
    has_incomplete_tuning = any(row["completed_tuning_trials"] < row["tuning_trials"] for row in comparison.rows)
    rows = [
        {
            "#": format_number(row["rank"], "d"),
            "Model": row["model"],
            "Seeds": _format_seeds(row),
            **(
                {"Tuned": f"{row['completed_tuning_trials']} of {row['tuning_trials']}"}
                if has_incomplete_tuning
                else {}
            ),
            score_heading: "–" if row["mean"] is None else get_estimate(row).to_text(),
            "Difference from the best": _format_difference(row),
            "p": _format_p_value(row),
            "Tied with #": (
                "untested" if row["seeds"] == 1 else _format_ranges([ranks[model] for model in row["tied_with"]])
            ),
        }
        for row in comparison.rows
    ]
    caption = (
        f"The 95% interval of a mean is over seeds. {_SIGNIFICANCE_CAPTION}, over all pairs. "
        "Tied models are not significantly different."
    )
    if has_incomplete_tuning:
        caption += " Tuned counts the tuning trials that produced a score; a model with fewer had a smaller search."
    best = comparison.rows[0]
    return Table(
        "leaderboard",
        "Leaderboard",
        caption,
        rows,
        pd.json_normalize(list(comparison.rows)),
        frozenset(
            index for index, row in enumerate(comparison.rows) if row is best or row["model"] in best["tied_with"]
        ),
        ("#", "Model", "Seeds", *(["Tuned"] if has_incomplete_tuning else []), score_heading, "Tied with #"),
    )


def build_ablation_tables(comparison: Comparison) -> list[Table]:
    """Return a table per ablation of `comparison`, highlighting the variants that are significantly better."""
    score_heading = _capitalize(format_score_name(comparison.metadata, "test"))
    tables = []
    for ablation in dict.fromkeys(row["ablation"] for row in comparison.rows):
        variants = [row for row in comparison.rows if row["ablation"] == ablation]
        rows = [
            {
                "Model": row["model"],
                "Variant": row["variant"],
                "Seeds": _format_seeds(row),
                score_heading: format_number(row["mean"]),
                "Difference from base": _format_difference(row),
                "p": _format_p_value(row),
                "Verdict": "base" if row["base"] else format_verdict(row),
                "Parameters": _format_count(row["dense_parameters"]),
                "Samples/s": format_number(row["samples_per_second"], ",.0f"),
            }
            for row in variants
        ]
        tables.append(
            Table(
                build_file_name("ablation", ablation),
                _capitalize(ablation),
                f"{_SIGNIFICANCE_CAPTION}, over all variants of the study.{_format_timing_warning(variants)}",
                rows,
                pd.json_normalize(variants),
                frozenset(index for index, row in enumerate(variants) if row["verdict"] == "better"),
                ("Model", "Variant", score_heading, "Difference from base", "Verdict"),
            )
        )
    return tables


def build_cost_table(comparison: Comparison) -> Table:
    """Return the parameters, FLOPs, throughput and latency of each model of `comparison` that has a result."""
    scored = [row for row in comparison.rows if row["mean"] is not None]
    rows = [
        {
            "Model": row["model"],
            "Dense parameters": _format_count(row["dense_parameters"]),
            "Embedding parameters": _format_count(row["embedding_parameters"]),
            "FLOPs": _format_count(row["flops_per_sample"]),
            "Nominal FLOPs": _format_count(row["nominal_flops_per_sample"]),
            "Samples/s": format_number(row["samples_per_second"], ",.0f"),
            "Latency, ms": format_number(
                row["scoring_latency_seconds"] and 1000 * row["scoring_latency_seconds"], ".2f"
            ),
            "Frontier": "yes" if row["on_frontier"] else "",
        }
        for row in scored
    ]
    warning = _format_timing_warning(scored)
    caption = (
        "FLOPs are those of one sample's forward pass; nominal FLOPs include the work that exact optimizations skip. "
        "Samples/s is training throughput, and latency is the time to score 128 rows. A model is on the Pareto "
        "frontier if no better model needs as few FLOPs."
    )
    data = pd.json_normalize(list(comparison.rows))
    return Table(
        "costs",
        "Costs, timed on different hardware" if warning else "Costs",
        caption + warning,
        rows,
        data.filter(regex=r"^(model|on_frontier|.*(parameters|sample|second|seconds))$"),
        terminal_headings=("Model", "Dense parameters", "FLOPs", "Samples/s", "Latency, ms", "Frontier"),
    )


def build_settings_table(comparison: Comparison) -> Table:
    """Return the command that reproduces a final run of each model of `comparison`."""
    data = [{"model": row["model"], "command": row["command"]} for row in comparison.rows if row["command"]]
    rows = [{"Model": row["model"], "Command": row["command"]} for row in data]
    caption = "Each command retrains one seed of a model with its best settings, and saves the weights."
    return Table("settings", "Best settings", caption, rows, pd.DataFrame(data))


def build_task_table(comparison: Comparison) -> Table:
    """Return the test AUC and logloss on each task, for each row of `comparison` that has a result."""
    rows, data = [], []
    for row in comparison.rows:
        identity = {key: row[key] for key in ("ablation", "model", "variant") if key in row}
        for metric in ("auc", "logloss"):
            if row["mean"] is None or row[f"mean_{metric}"] is None:
                continue
            # The trailing space keeps a task called "Model" or "Metric" from colliding with that heading.
            values = {"mean of all tasks": row[f"mean_{metric}"]}
            values |= {f"{task} ": scores[metric] for task, scores in row["tasks"].items()}
            cells = {key.title(): label for key, label in identity.items()} | {"Metric": METRIC_LABELS[metric]}
            rows.append(cells | {heading: format_number(value) for heading, value in values.items()})
            data += [
                identity | {"metric": metric, "task": task.strip(), "value": value} for task, value in values.items()
            ]
    rows.sort(key=lambda cells: cells["Metric"])
    return Table("tasks", "Metrics by task", "Means over seeds, on the test split.", rows, pd.DataFrame(data))


def _format_timing_warning(rows: Iterable[ComparisonRow]) -> str:
    return format_hardware_warning(name for row in rows for name in row["hardware"])


def _capitalize(text: str) -> str:
    return text[:1].upper() + text[1:]  # `str.capitalize` would turn "AUC" into "auc"


def _format_count(value: float | None) -> str:
    return "–" if value is None else format_si_number(value)


def _format_seeds(row: ComparisonRow) -> str:
    unfinished = format_unfinished_runs(row)
    return f"{row['seeds']} ({unfinished})" if unfinished else str(row["seeds"])


def _format_difference(row: ComparisonRow) -> str:
    return "–" if row["difference"] is None else get_estimate(row, "difference").to_text("+.4f")


def _format_p_value(row: ComparisonRow) -> str:
    return "< 0.001" if row["p_value"] is not None and row["p_value"] < 0.001 else format_number(row["p_value"], ".3f")


def _format_ranges(ranks: list[int]) -> str:
    """Format ascending `ranks` with consecutive ones merged, such as "1–3, 5"."""
    starts, ends = ([rank for rank in ranks if rank + offset not in ranks] for offset in (-1, 1))
    return ", ".join(f"{start}–{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))
