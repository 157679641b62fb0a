"""In-memory tables that callers pass to the Python API."""

import uuid
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from unirank.errors import UniRankError
from unirank.storage import Location


def convert_to_arrow(frame: Any) -> pa.Table:
    """Return `frame`, a pandas DataFrame or an Arrow stream provider, as a table. A named index becomes a column.

    Raises:
        UniRankError: `frame` has another type.
    """
    import pandas as pd

    if not isinstance(frame, pd.DataFrame):
        if not hasattr(frame, "__arrow_c_stream__"):
            raise UniRankError(
                f"A table must be a path, a pandas DataFrame or an Arrow table, not {type(frame).__name__}."
            )
        return pa.table(frame)
    if index_names := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(index_names)
    return pa.table([_convert_series(series) for _, series in frame.items()], names=list(map(str, frame.columns)))


def save_dataframe(frame: Any, directory: Path) -> Location:
    """Write `frame` to a new Parquet file below `directory`, where read tasks can open it, and return the file.

    Raises:
        UniRankError: `convert_to_arrow` does not accept `frame`.
    """
    file = directory / uuid.uuid4().hex[:8] / "table.parquet"
    file.parent.mkdir(parents=True)
    pq.write_table(convert_to_arrow(frame), file, row_group_size=2**18)
    return Location.from_path(file)


def _convert_series(series: Any) -> pa.Array:
    """Return a pandas Series as an Arrow array, falling back to strings if it has no built-in Arrow type."""
    try:
        array = pa.array(series, from_pandas=True)
    except pa.ArrowException, OverflowError:  # mixed types, or integers of more than 64 bits
        pass
    else:
        value_type = getattr(array.type, "value_type", array.type)
        if not isinstance(value_type, pa.ExtensionType):  # such as the intervals of pd.cut
            return array
    return pa.array(series.astype(object).map(str, na_action="ignore"), pa.string(), from_pandas=True)
