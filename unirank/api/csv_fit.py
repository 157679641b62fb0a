"""`fit --csv`: reads and validates a table of runs, and fits a scaling law to it."""

import fnmatch
import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa

from unirank.analysis.metadata import DATA_IDENTITY_COLUMNS, require_same_data
from unirank.analysis.scaling.curves import Form
from unirank.analysis.scaling.fitting import fit_table
from unirank.analysis.scaling.types import ScalingFit
from unirank.datasets.readers.discovery import glob_files
from unirank.datasets.readers.reader import read_sequentially
from unirank.datasets.readers.table_spec import Column, ParseOptions, RawTable, build_columns
from unirank.display import ProgressCallback
from unirank.errors import UniRankError
from unirank.storage import Location, PathOrUri

_MAX_ROWS = 20_000


def fit_csv(
    path: PathOrUri,
    size_column: str,
    loss_column: str,
    data_column: str | None,
    filters: Mapping[str, object],
    metric: str | None,
    form: Form | None,
    decimal_mark: str | None,
    callback: ProgressCallback,
) -> ScalingFit:
    """Fit a scaling law to the table at `path`, treating each row as an independent run.

    Args:
        path: A delimited text, JSON Lines, Excel or Parquet file, or a directory of such files.
        size_column: The column of model sizes.
        loss_column: The column of losses or AUCs.
        data_column: The column of sample counts, for a joint scaling law.
        filters: Case-insensitive glob patterns by column. Only rows that match all are fitted.
        metric: "auc" to fit 1 − `loss_column`, "logloss" to fit it as it is, or None to infer that from its name.
        form: The functional form, or None to select it by hold-out validation.
        decimal_mark: "." or ",", or None to detect it.
        callback: Receives a message if rows are skipped.

    Raises:
        UniRankError: If the table can't be read, has no usable row or too many, mixes data, or has an invalid value.
    """
    numeric_columns = [size_column, loss_column, *([data_column] if data_column else [])]
    if len({*numeric_columns, *filters}) < len(numeric_columns) + len(filters):
        raise UniRankError("--size, --data, --loss and --where must name different columns.")
    table = _filter_rows(_read_table(path, numeric_columns, list(filters), decimal_mark), filters)
    is_finite = np.isfinite(table[numeric_columns]).all(axis=1)
    if not is_finite.any():
        raise UniRankError(f"No row of {path} has a finite number in each of {', '.join(numeric_columns)}.")
    if not is_finite.all():
        callback.on_message(
            f"Skipped {(~is_finite).sum():,} of {len(table):,} rows with a missing or non-finite value."
        )
    table = table[is_finite]
    require_same_data(table)
    if len(table) > _MAX_ROWS:
        raise UniRankError(
            f"{path} has {len(table):,} rows to fit, and the limit is {_MAX_ROWS:,}.\nKeep only each run's last row."
        )
    is_auc = metric == "auc" if metric else _is_auc_column(loss_column)
    for name in numeric_columns:
        upper_bound = 1 if is_auc and name == loss_column else np.inf
        if len(invalid := table[name][(table[name] <= 0) | (table[name] >= upper_bound)]):
            rule = "an AUC lies between 0 and 1" if upper_bound == 1 else "a scaling law requires positive values"
            raise UniRankError(
                f"{path}: '{name}' is {invalid.iloc[0]:g} in data row {invalid.index[0] + 1}, but {rule}."
            )
    if is_auc:
        auc_column, loss_column = loss_column, f"1 − {loss_column}"
        table = table.assign(**{loss_column: 1 - table[auc_column]})
    return fit_table(table, size_column, loss_column, data_column, form)


def _read_table(
    path: PathOrUri, numeric_columns: list[str], text_columns: list[str], decimal_mark: str | None
) -> pd.DataFrame:
    if decimal_mark not in (None, ".", ","):
        raise UniRankError(f"--decimal takes '.' or ',', not '{decimal_mark}'.")
    required = (*build_columns("number", *numeric_columns), *build_columns("text", *text_columns))
    optional = (
        Column(name, "text", optional=True)
        for name in DATA_IDENTITY_COLUMNS
        if not any(column.matches_name(name) for column in required)
    )
    location = Location.from_path(path)
    files = glob_files(location, str(location)) if location.is_directory() else [location]
    raw_table = RawTable(tuple(files), (*required, *optional), ParseOptions(decimal=decimal_mark))
    chunks = list(read_sequentially(raw_table))
    if not sum(map(len, chunks)):
        raise UniRankError(f"{path} has no rows.")
    return pa.concat_tables(chunks).to_pandas()


def _filter_rows(table: pd.DataFrame, filters: Mapping[str, object]) -> pd.DataFrame:
    for name, pattern in filters.items():
        values = table[name].fillna("")
        table = table[[fnmatch.fnmatchcase(value.lower(), str(pattern).lower()) for value in values]]
        if table.empty:
            raise UniRankError(
                f"No row has {name}={pattern}.\nThe column's values include: {', '.join(values.unique()[:8])}."
            )
    return table


def _is_auc_column(name: str) -> bool:
    """Return whether `name` denotes an AUC, such as "valid_auc", and not a loss derived from one, such as "1-auc"."""
    tokens = re.findall(r"[a-z]+|1\s*[-−]", name.lower())
    mentions_auc = any(token.endswith(("auc", "auroc")) for token in tokens)
    return mentions_auc and not any(token in ("minus", "loss", "error", "gap") or token[0] == "1" for token in tokens)
