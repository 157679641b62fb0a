"""The hourly statistics that determine which samples have a complete label window, and the log's last valid time."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unirank.data.blocks import NEVER, IntArray
from unirank.datasets import sql
from unirank.datasets.readers.timestamps import DAY, HOUR, SECOND
from unirank.datasets.spec import LogSpec

# The rows after a longer gap have invalid times, if they are less than this fraction of the log.
_MAX_GAP = 365 * DAY
_MAX_OUTLIER_FRACTION = 0.01


@dataclass(frozen=True)
class HourlySamples:
    """The local hours that have samples, in ascending order."""

    hours: IntArray  # since 1970
    counts: IntArray
    first_times: IntArray  # of each hour's samples, in microseconds

    @classmethod
    def from_time_stats(cls, time_stats: pa.Table) -> HourlySamples:
        """Return the totals by hour of `time_stats`, which concatenates results of `compute_time_stats`."""
        aggregates = [("sample_count", "sum"), ("first_sample_time", "min")]
        with_samples = time_stats.filter(pc.field("sample_count") > 0)
        totals = with_samples.group_by("hour").aggregate(aggregates).sort_by("hour")
        return cls(*(totals[name].to_numpy() for name in ("hour", "sample_count_sum", "first_sample_time_min")))

    def truncate(self, hour_count: int) -> HourlySamples:
        """Return the first `hour_count` hours."""
        return HourlySamples(self.hours[:hour_count], self.counts[:hour_count], self.first_times[:hour_count])

    def count_samples_until(self, times: IntArray) -> IntArray:
        """Return, for each of `times`, the sample count of the hours whose first sample is not later."""
        return np.append(0, self.counts.cumsum())[self.first_times.searchsorted(times, "right")]


def convert_window(seconds: float) -> int:
    """Return the window `seconds` in microseconds, capped so that adding it to a time cannot overflow."""
    return round(min(seconds * SECOND, NEVER // 2))


def compute_time_stats(connection: sql.Connection, log: LogSpec, rows: pa.Table) -> pa.Table | None:
    """Return the times and counts of `rows` by hour, or None if no task of `log` needs a complete window.

    `rows` is a result of `select_event_rows` or `select_outcome_rows`. The hour is null for the latter.
    """
    if not log.longest_horizon_label:
        return None
    is_events = "hour" in rows.column_names
    hour, is_sample = ("hour", "is_sample") if is_events else ("NULL", "false")
    statement = f"""
        SELECT {hour}::BIGINT AS hour, count(*) AS row_count, max(time) AS last_time,
               count(*) FILTER ({is_sample}) AS sample_count, min(time) FILTER ({is_sample}) AS first_sample_time
        FROM staged_rows WHERE time IS NOT NULL GROUP BY {"hour" if is_events else f"time // {HOUR}"}"""
    return sql.run_query(connection, statement, staged_rows=rows)


def find_last_valid_time(time_stats: pa.Table, horizon: int) -> int:
    """Return the time of the last row in `time_stats`, whether it is a sample or an outcome, without outliers.

    One mistyped year would make every window appear complete. So this ignores a few event rows after a gap of over a
    year, and the rows of an outcome table that are more than `horizon` microseconds after the last event's hour.
    """
    is_event = time_stats["hour"].is_valid()
    event_stats = time_stats.filter(is_event).sort_by("last_time")
    times, cumulative_counts = event_stats["last_time"].to_numpy(), event_stats["row_count"].to_numpy().cumsum()
    covers_log = cumulative_counts > (1 - _MAX_OUTLIER_FRACTION) * cumulative_counts[-1]
    precedes_gap = np.append(np.diff(times) > _MAX_GAP, True)
    last_event_time = int(times[covers_log & precedes_gap][0])
    outcome_times = time_stats.filter(pc.invert(is_event))["last_time"].to_numpy()
    return int(outcome_times[outcome_times <= last_event_time + horizon + HOUR].max(initial=last_event_time))
