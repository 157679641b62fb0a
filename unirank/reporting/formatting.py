"""Labels and number formats that conclusions, tables and figures share."""

import re
from collections.abc import Iterable
from typing import Any

import pandas as pd

from unirank.analysis.comparison import NOT_SIGNIFICANT, ComparisonRow
from unirank.analysis.metadata import StudyMetadata

METRIC_LABELS = {"auc": "AUC", "user_auc": "GAUC", "logloss": "logloss", "normalised_entropy": "normalised entropy"}


def format_dataset(metadata: StudyMetadata) -> str:
    """Return the name of the dataset in `metadata`, marked if the data is simulated."""
    return f"{metadata.dataset} (simulated data)" if metadata.simulated else metadata.dataset


def format_score_name(metadata: StudyMetadata, split: str) -> str:
    """Return the name of the objective in `metadata` on `split`, such as "mean test AUC" or "test AUC of click"."""
    tasks, name = metadata.objective_tasks, f"{split} {METRIC_LABELS[metadata.metric]}"
    return f"mean {name}" if len(tasks) > 1 else f"{name} of {tasks[0]}"


def format_number(value: Any, format_spec: str = ".4f") -> str:
    """Return `value` in `format_spec`, or a dash if it is None or NaN."""
    return "–" if pd.isna(value) else f"{value:{format_spec}}"


def format_verdict(row: ComparisonRow) -> str:
    """Return the label of the test outcome in `row`: "better", "worse", "not significant" or "untested"."""
    return "not significant" if row["verdict"] == NOT_SIGNIFICANT else row["verdict"] or "untested"


def format_unfinished_runs(row: ComparisonRow) -> str:
    """Return the counts of the runs of `row` without a result, such as "2 diverged, 1 failed"."""
    return ", ".join(f"{count} {state}" for state, count in row["unfinished"].items())


def format_hardware_warning(hardware: Iterable[str]) -> str:
    """Return a sentence to append to a caption if `hardware` names different devices, and "" otherwise."""
    names = sorted(set(hardware))
    return f" The timings are not comparable, because they come from {'; '.join(names)}." if len(names) > 1 else ""


def build_file_name(*components: object) -> str:
    """Join `components` into a portable file name, replacing each run of other characters by a hyphen."""
    return re.sub(r"[^A-Za-z0-9._]+", "-", "-".join(map(str, components))).strip("-.") or "unnamed"
