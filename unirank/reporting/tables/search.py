"""The tables of a `train` or `tune` study."""

import re

import pandas as pd

from unirank.analysis.trials import TrialAnalysis
from unirank.reporting.document import Table
from unirank.reporting.formatting import METRIC_LABELS, format_number
from unirank.tracking.schema import PRODUCTION_METRIC_NAMES

_TASK_METRICS = ("auc", "logloss", "user_auc")


def build_task_table(search: TrialAnalysis) -> Table:
    """Return the validation and test metrics of the best trial of `search`, with a row per task."""
    metadata, best_run = search.metadata, search.best_run
    columns = [(split, metric) for split in ("valid", "test") for metric in _TASK_METRICS]
    data = pd.DataFrame(
        {"task": task} | {f"{split}_{metric}": best_run.get(f"{split}/{task}/{metric}") for split, metric in columns}
        for task in metadata.tasks
    )
    rows = [
        {"Task": row["task"]}
        | {
            f"{split.title()} {METRIC_LABELS[metric]}": format_number(row[f"{split}_{metric}"])
            for split, metric in columns
        }
        for row in data.to_dict("records")
    ]
    return Table(
        "tasks",
        "Metrics by task" if len(search.runs) == 1 else "Metrics of the best trial by task",
        "The objective averages over the tasks in bold. GAUC is the mean of per-user AUCs, weighted by rows.",
        rows,
        data,
        frozenset(index for index, task in enumerate(metadata.tasks) if task in metadata.objective_tasks),
        ("Task", "Valid AUC", "Test AUC", "Test logloss"),
    )


def build_subset_tables(search: TrialAnalysis) -> list[Table]:
    """Return the test AUC of the best trial of `search` by slice and against the production model, where recorded."""
    tables = []
    if (slices := _extract_subset_metrics(search.best_run, "slices", "slice")) is not None:
        caption = "Test rows by history length, and by whether their user or item occurs in the training split."
        tables.append(Table("slices", "Slices", caption, _format_subset_rows(search, slices), slices.reset_index()))
    if (production := _extract_subset_metrics(search.best_run, "production", "model")) is not None:
        production = production.rename(index={name: role for role, name in PRODUCTION_METRIC_NAMES.items()}, level=1)
        caption = "Both models on the test rows that have a production score."
        rows = _format_subset_rows(search, production)
        tables.append(Table("production", "Candidate against production", caption, rows, production.reset_index()))
    return tables


def build_trial_table(search: TrialAnalysis) -> Table:
    """Return the trials of `search`, best first, with the settings that differ between them."""
    settings, objective_values = search.varied_settings, search.objective_values
    ranked = search.runs.assign(
        is_finished=search.runs["state"] == "finished", signed_objective=search.metadata.sign * objective_values
    ).sort_values(["is_finished", "samples_seen", "signed_objective"], ascending=False)
    rows = [
        {
            "Trial": str(run["trial"]),
            "State": run["state"],
            "Samples": format_number(run["samples_seen"], ",.0f"),
            "Objective": format_number(objective_values[index]),
            **settings.loc[index],
        }
        for index, run in ranked.iterrows()
    ]
    caption = "Best first. Trial 0 has the default settings. A stopped trial shows the objective at its last round."
    return Table("trials", "Trials", caption, rows, pd.json_normalize(search.rows), frozenset([0]))


def _extract_subset_metrics(run: pd.Series, prefix: str, subset_column: str) -> pd.DataFrame | None:
    """Return the metrics `PREFIX/test/TASK/SUBSET/METRIC` of `run`, indexed by task and subset; None without any."""
    metrics = run.filter(regex=f"^{prefix}/test/").dropna()
    if metrics.empty:
        return None
    keys = [name.removeprefix(f"{prefix}/test/").rsplit("/", 2) for name in metrics.index]
    values = pd.Series(metrics.to_numpy(float), pd.MultiIndex.from_tuples(keys, names=["task", subset_column, None]))
    return values.unstack().reindex(columns=["rows", "auc", "logloss"])


def _format_subset_rows(search: TrialAnalysis, metrics: pd.DataFrame) -> list[dict[str, str]]:
    subset_column = str(metrics.index.names[1])
    groups = sorted(metrics.groupby(subset_column), key=lambda group: [*map(int, re.findall(r"\d+", group[0]))])
    return [
        {
            subset_column.title(): re.sub(r"(?<=\d) (?=\d)", "–", subset.replace("_", " ")),
            "Rows": format_number(values["rows"].max(), ",.0f"),
        }
        | {f"{task} AUC": format_number(values["auc"].get((task, subset))) for task in search.metadata.objective_tasks}
        for subset, values in groups
    ]
