"""The boundaries between the training, validation and test splits."""

import dataclasses
import datetime
import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from unirank.data.blocks import NEVER, FloatArray, IntArray
from unirank.data.schema import Split
from unirank.datasets.pipeline.label_windows import HourlySamples, convert_window, find_last_valid_time
from unirank.datasets.readers.timestamps import HOUR, convert_from_local, convert_to_local
from unirank.datasets.spec import Label, LogSpec, PreparationRules
from unirank.display import format_count
from unirank.errors import UniRankError
from unirank.serialization import add_field

UNUSED_SPLIT = 3  # the split index of rows after the end of the test period
MIN_DAYS_FOR_DAILY_SPLIT = 10  # a shorter log can be split at any hour
_MIN_SPLIT_FRACTIONS = (0.5, 0.01, 0.01)  # of the samples; below these, `split="time"` splits by sample count


@dataclass(frozen=True)
class SplitBounds:
    """The starts of validation and test and the end of test: microseconds, or row numbers in a log without times."""

    valid: int = NEVER
    test: int = NEVER
    end: int = NEVER
    per_user: bool = False  # each user's rows are split 8:1:1 instead
    last_time: int = add_field(NEVER)  # the log's last valid time, if a task needs a complete window

    @property
    def ends(self) -> IntArray:
        """The exclusive end time of each split index, including `UNUSED_SPLIT`."""
        return np.array([self.valid, self.test, self.end, NEVER])

    def assign_splits(self, time: IntArray, user_event_counts: IntArray) -> IntArray:
        """Return the split index of each `time`. The rows are grouped by user, in runs of `user_event_counts`."""
        if not self.per_user:
            return self.ends[:UNUSED_SPLIT].searchsorted(time, "right").astype(np.int8)
        lengths, length_indices = np.unique(user_event_counts, return_inverse=True)
        split_sizes = np.array(
            [allocate_split_sizes(length) if length >= 3 else [length, 0, 0] for length in lengths.tolist()], int
        )
        return np.tile(np.arange(3, dtype=np.int8), len(user_event_counts)).repeat(split_sizes[length_indices].ravel())

    def find_complete_windows(self, time: IntArray, split: IntArray, horizon: float) -> npt.NDArray[np.bool_]:
        """Return whether the `horizon` seconds after each `time` end by the cutoff of its `split` index."""
        return time + convert_window(horizon) <= np.where(split == 0, self.valid, self.last_time)


def allocate_split_sizes(total: int) -> list[int]:
    """Divide `total`, at least 3, in the ratio 8:1:1 by the largest remainder method, with no size below 1."""
    weights = (8, 1, 1)
    sizes = [total * weight // 10 for weight in weights]
    for split in sorted(range(3), key=lambda split: -(total * weights[split] % 10))[: total - sum(sizes)]:
        sizes[split] += 1
    valid_size, test_size = max(sizes[1], 1), max(sizes[2], 1)
    return [total - valid_size - test_size, valid_size, test_size]


def choose_split_bounds(
    log: LogSpec,
    rules: PreparationRules,
    period_stats: pa.Table,
    raw_row_count: int,
    time_stats: pa.Table | None = None,
) -> SplitBounds:
    """Return the split bounds from `rules.split_dates` if they are set, and otherwise by the method `log.split`.

    Args:
        log: The log's specification.
        rules: The protocol and options.
        period_stats: The sample count and labels of each local day or hour that has samples.
        raw_row_count: The row count of the event table, which is split directly if the log has no times.
        time_stats: The concatenated results of `compute_time_stats`, if a task needs a complete window.

    Raises:
        UniRankError: If `split_dates` is invalid, or the log is too short for three splits with complete windows.
    """
    if log.time is None:
        if rules.split_dates:
            raise UniRankError(f"split_dates needs a time column, and {log.name} has none.\nRemove split_dates.")
        if log.split == "per_user":
            return SplitBounds(per_user=True)
        train_size, valid_size, _ = allocate_split_sizes(max(raw_row_count, 3))
        return SplitBounds(train_size, train_size + valid_size)
    time_zone = log.events.parse_options.time_zone
    if time_stats is not None and (label := log.longest_horizon_label):
        last_time = find_last_valid_time(time_stats, convert_window(label.horizon or 0))
        if rules.split_dates:
            return dataclasses.replace(_parse_split_dates(rules.split_dates, time_zone), last_time=last_time)
        return _split_complete_windows(log, label, HourlySamples.from_time_stats(time_stats), last_time)
    hours = period_stats["hour"].to_numpy().astype(np.int64)  # like `days`, in local hours since 1970
    days, day_indices = np.unique(hours // 24 * 24, return_inverse=True)
    sample_counts = period_stats["sample_count"].to_numpy()
    has_last_label = period_stats["label_union"].to_numpy() >> len(log.labels) - 1 > 0
    labelled_day_indices = np.unique(day_indices[has_last_label])
    if rules.split_dates:
        bounds = _parse_split_dates(rules.split_dates, time_zone)
        if log.split != "last_label" or not rules.strict or not len(labelled_day_indices):
            return bounds
        [end] = convert_from_local(pa.array([(days[labelled_day_indices[-1]] + 24) * HOUR]), time_zone).to_pylist()
        return SplitBounds(bounds.valid, bounds.test, max(end, bounds.test))
    if log.split == "last_label":
        daily_counts = np.bincount(day_indices, sample_counts)
        bound_hours = _split_by_last_label(log, rules, days, daily_counts, labelled_day_indices)
    else:
        bound_hours = _split_by_calendar(log, days if len(days) >= 3 else np.unique(hours), hours, sample_counts)
    return SplitBounds(*convert_from_local(pa.array([hour * HOUR for hour in bound_hours]), time_zone).to_pylist())


def format_local_time(time: int, log: LogSpec) -> str:
    """Format `time`, in microseconds since 1970, to the minute in the time zone of `log`."""
    [timestamp] = convert_to_local(pa.array([time]), log.events.parse_options.time_zone).to_pylist()
    return f"{timestamp:%Y-%m-%d %H:%M}"


def build_incomplete_window_error(log: LogSpec, bounds: SplitBounds, split: Split) -> UniRankError:
    """Return the error for a `split` of `bounds` in which no sample of `log` has a complete label window."""
    label = log.longest_horizon_label
    assert label
    cutoff, cutoff_name = (
        (bounds.valid, "the end of training") if split == "train" else (bounds.last_time, "the log's last time")
    )
    return UniRankError(
        f"No sample of the {split} split has a complete window for '{label.name}': none is {_format_horizon(label)} "
        f"before {cutoff_name}, {format_local_time(cutoff, log)}.\nSet other `split_dates`, or {_get_remedy(label)}."
    )


def _format_horizon(label: Label) -> str:
    seconds = label.horizon or 0
    if math.isinf(seconds):
        return "an unlimited time"
    unit, unit_seconds = next(
        (pair for pair in (("d", 86_400), ("h", 3600), ("min", 60)) if seconds % pair[1] == 0), ("s", 1)
    )
    return f"{seconds / unit_seconds:.10g}{unit}"


def _get_remedy(label: Label) -> str:
    return "shorten the window (`within` or --label-window)" if label.delayed else "shorten `known_after`"


def _split_complete_windows(log: LogSpec, label: Label, samples: HourlySamples, last_time: int) -> SplitBounds:
    """Split the `samples` whose window of `label` ends by `last_time`. The later ones are added to the test split.

    The calendar split is used if training gets most of the complete windows. Otherwise those are split 8:1:1, by hour.
    """
    horizon, time_zone = convert_window(label.horizon or 0), log.events.parse_options.time_zone
    complete = samples.truncate(int(samples.first_times.searchsorted(last_time - horizon, "right")))
    hour_starts = convert_from_local(pa.array(complete.hours * HOUR), time_zone).to_numpy()
    # The complete windows in training, and in the other splits, if validation starts at each hour.
    training_counts = complete.count_samples_until(hour_starts - horizon)
    later_counts = complete.counts[::-1].cumsum()[::-1]
    valid_indices = np.flatnonzero(training_counts[:-1])
    if not len(valid_indices):
        first_time, last = (format_local_time(int(time), log) for time in (samples.first_times[0], last_time))
        raise UniRankError(
            f"The log, from {first_time} to {last}, is too short for the window of '{label.name}', "
            f"{_format_horizon(label)}.\nTraining needs one complete window, and validation and test another: "
            f"use a longer log, or {_get_remedy(label)}."
        )
    bound_hours = np.array(_split_complete_days(log, samples, complete))
    bound_times = convert_from_local(pa.array(bound_hours * HOUR), time_zone).to_numpy()
    later_count = later_counts[complete.hours.searchsorted(bound_hours[0])]
    if complete.count_samples_until(bound_times - horizon)[0] < later_count:
        training_fractions = (training_counts / (training_counts + later_counts))[valid_indices]
        valid_index = valid_indices[np.abs(training_fractions - 0.8).argmin()]
        test_offset = np.abs(later_counts[valid_index + 1 :] - later_counts[valid_index] / 2).argmin()
        bound_times = hour_starts[[valid_index, valid_index + 1 + test_offset]]
    return SplitBounds(int(bound_times[0]), int(bound_times[1]), last_time=last_time)


def _split_complete_days(log: LogSpec, samples: HourlySamples, complete: HourlySamples) -> list[int]:
    """Return the hours of the calendar split of `complete`, without a last day that has under half of its `samples`."""
    days = np.unique(complete.hours // 24)
    complete_count, total_count = (part.counts[part.hours // 24 == days[-1]].sum() for part in (complete, samples))
    if len(days) > 3 and 2 * complete_count < total_count:
        complete, days = complete.truncate(int(complete.hours.searchsorted(days[-1] * 24))), days[:-1]
    return _split_by_calendar(log, days * 24 if len(days) >= 3 else complete.hours, complete.hours, complete.counts)


def _parse_split_dates(split_dates: tuple[str, str], time_zone: str) -> SplitBounds:
    try:
        timestamps = [datetime.datetime.fromisoformat(text) for text in split_dates]
    except ValueError:
        raise UniRankError(
            f"split_dates must be written as 2024-05-31 or 2024-05-31T18:00, not {', '.join(split_dates)}."
        ) from None
    valid_start, test_start = (
        round(timestamp.timestamp() * 10**6)
        if timestamp.tzinfo
        else convert_from_local(pa.array([timestamp]), time_zone)[0].as_py()
        for timestamp in timestamps
    )
    if valid_start >= test_start:
        raise UniRankError(f"Validation must begin before test, but split_dates is {', '.join(split_dates)}.")
    return SplitBounds(valid_start, test_start)


def _split_by_calendar(log: LogSpec, period_starts: IntArray, hours: IntArray, sample_counts: IntArray) -> list[int]:
    """Return the hours at which validation and test start, if the days or hours in `period_starts` are split 8:1:1."""
    if len(period_starts) < 3:
        raise UniRankError(
            f"The log covers only {format_count(len(period_starts), 'hour')}, and each of the 3 splits needs one."
            "\nCheck its time column, or set `split_dates`."
        )
    split_starts = period_starts[np.cumsum(allocate_split_sizes(len(period_starts)))[:2]]
    split_fractions = np.bincount(split_starts.searchsorted(hours, "right"), sample_counts) / sample_counts.sum()
    if log.split == "days" or (split_fractions >= _MIN_SPLIT_FRACTIONS).all():
        return split_starts.tolist()
    is_hourly = len(np.unique(hours // 24)) < MIN_DAYS_FOR_DAILY_SPLIT
    period_starts, period_indices = np.unique(hours if is_hourly else hours // 24 * 24, return_inverse=True)
    return period_starts[_find_split_indices(np.bincount(period_indices, sample_counts))].tolist()


def _split_by_last_label(
    log: LogSpec, rules: PreparationRules, days: IntArray, daily_counts: IntArray, labelled_day_indices: IntArray
) -> list[int]:
    """Return the bounds, in hours, for a log whose last label implies the others and stops before the log ends."""
    if (
        len(labelled_day_indices) < 2
        or labelled_day_indices[-1] < 2
        or (not rules.strict and labelled_day_indices[-2] == 0)
    ):
        raise UniRankError(
            f"Too few days have the label '{log.labels[-1].name}' to give each split one.\nSet --split-dates."
        )
    if not rules.strict:
        return days[labelled_day_indices[-2:]].tolist()
    last_index = labelled_day_indices[-1]
    return [*days[_find_split_indices(daily_counts[: last_index + 1])].tolist(), int(days[last_index]) + 24]


def _find_split_indices(sample_counts: IntArray | FloatArray) -> list[int]:
    """Return the indices of the two periods whose starts are nearest to 80% and 90% of the samples."""
    cumulative_counts = sample_counts.cumsum()
    total = cumulative_counts[-1]
    valid_index = 1 + int(np.abs(cumulative_counts[:-2] - 0.8 * total).argmin())
    return [valid_index, 1 + valid_index + int(np.abs(cumulative_counts[valid_index:-1] - 0.9 * total).argmin())]
