"""Inference of the date order of dates such as 02/04/2022, from all values of their column."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from unirank.datasets.readers.dates import YEAR_FIRST, find_date_readings
from unirank.datasets.readers.placeholders import mask_placeholder_text
from unirank.datasets.readers.reader import convert_columns, read_sequentially
from unirank.datasets.readers.table_spec import Column, ParseOptions, RawTable
from unirank.datasets.readers.text import InvalidValueError, mask_null_values, normalize_text, wrap_conversion_errors
from unirank.datasets.readers.timestamps import (
    DATE_ORDERS,
    DATETIME_PATTERN,
    YEAR_LAST_DATE_PATTERN,
    DateOrderRequiredError,
)

_ORDER_PAIRS = list(itertools.combinations((*DATE_ORDERS, YEAR_FIRST), 2))


@dataclass(frozen=True)
class DateOrderEvidence:
    """What a set of dates implies about their date order. `|` merges the evidence of two sets."""

    counterexamples: dict[str, str]  # for each excluded date order, a date that is invalid in it
    # For each pair of date orders, a date that they read differently.
    ambiguous_dates: dict[tuple[str, str], str] = field(default_factory=dict)

    @classmethod
    def from_values(cls, values: pa.Array, options: ParseOptions) -> DateOrderEvidence:
        """Return the evidence in the timestamp strings `values`, under the value rules of `options`."""
        counterexamples: dict[str, str] = {}
        ambiguous_dates: dict[tuple[str, str], str] = {}
        find_readings = find_date_readings if options.value_rules_version >= 2 else _find_year_last_readings
        if options.value_rules_version >= 2:
            values = mask_placeholder_text(mask_null_values(values, options.null_values))
        dates = pc.unique(pc.struct_field(pc.extract_regex(values, DATETIME_PATTERN), "date"))
        for date in dates.drop_null().to_pylist():
            readings = find_readings(date)
            if readings is None or (not readings and options.value_rules_version >= 2):  # parsing rejects invalid dates
                continue
            counterexamples |= {order: date for order in (*DATE_ORDERS, YEAR_FIRST) if order not in readings}
            ambiguous_dates |= {pair: date for pair in _ORDER_PAIRS if readings.get(pair[0]) != readings.get(pair[1])}
        return cls(counterexamples, ambiguous_dates)

    def __or__(self, other: DateOrderEvidence) -> DateOrderEvidence:
        return DateOrderEvidence(
            self.counterexamples | other.counterexamples, other.ambiguous_dates | self.ambiguous_dates
        )

    @property
    def candidates(self) -> list[str]:
        """The date orders that no date excludes."""
        return [order for order in (*DATE_ORDERS, YEAR_FIRST) if order not in self.counterexamples]

    def infer_order(self) -> str:
        """Return the date order that fits the evidence.

        Raises:
            InvalidValueError: No order fits, several fit and give different dates, or the year may be first.
        """
        candidates = self.candidates
        if not candidates:
            examples = " and ".join(dict.fromkeys(self.counterexamples[order] for order in DATE_ORDERS))
            raise InvalidValueError(f"mixes dates such as {examples}.\nUse one date format.")
        conflicts = {pair: date for pair, date in self.ambiguous_dates.items() if set(pair) <= set(candidates)}
        year_first_dates = [date for pair, date in conflicts.items() if YEAR_FIRST in pair]
        if year_first_dates or candidates == [YEAR_FIRST]:
            date = (year_first_dates or [self.counterexamples[DATE_ORDERS[0]]])[0]
            raise InvalidValueError(
                f"has dates such as {date}, whose two-digit year could come first."
                '\nSet `time_format` to a strptime pattern such as "%y/%m/%d %H:%M", or to day_first or month_first.'
            )
        if conflicts:
            raise InvalidValueError(
                f"has dates such as {next(iter(conflicts.values()))}, whose day and month order is ambiguous."
                "\nWrite them as 2022-04-30, or set `time_format` to day_first or month_first in the log config."
            )
        return candidates[0]


def convert_table(table: RawTable, rows: pa.Table, options: ParseOptions, origin: object) -> pa.Table:
    """Return the typed columns of `table`, converted from the in-memory `rows` with `options`.

    If the dates need a date order, it is inferred from `rows`.

    Raises:
        UniRankError: A column is absent, or a value is invalid or ambiguous. The message names `origin`.
    """
    indices = table.find_column_indices(origin, rows.column_names)
    arrays = {column: rows.column(index).combine_chunks() for column, index in indices.items()}
    try:
        return convert_columns(table, arrays, options, origin)
    except DateOrderRequiredError:
        time_column = _get_time_column(table)
        evidence = DateOrderEvidence.from_values(normalize_text(arrays[time_column]), options)
        return convert_columns(table, arrays, _apply_date_order(options, evidence, origin, time_column), origin)


def infer_date_order(
    table: RawTable,
    run_tasks: Callable[[str, Sequence[Callable[[int], DateOrderEvidence]]], list[DateOrderEvidence]],
) -> RawTable:
    """Return `table` with `time_format` set to the date order of its files.

    `run_tasks` is a pipeline task runner, which receives one task per file.

    Raises:
        UniRankError: The dates are ambiguous, or mix both orders.
    """
    time_column = _get_time_column(table)
    text_column = dataclasses.replace(time_column, name="time", aliases=(time_column.display_name,), kind="text")
    # The id columns identify the header line when the time is a partition column.
    id_columns = [column for column in table.columns if column.kind == "id"]
    file_tables = [
        dataclasses.replace(table, files=(file,), columns=(text_column, *id_columns)) for file in table.files
    ]
    tasks = [functools.partial(_collect_evidence, file_table) for file_table in file_tables]
    evidence = functools.reduce(operator.or_, run_tasks("Reading dates", tasks))
    options = _apply_date_order(table.parse_options, evidence, table.files[0], time_column)
    return dataclasses.replace(table, parse_options=options)


def _find_year_last_readings(date: str) -> dict[str, int] | None:
    """Return the month of `date` by date order under `value_rules_version` 1, or None if it needs no date order."""
    if not (match := YEAR_LAST_DATE_PATTERN.fullmatch(date)):
        return None
    months = (int(match[3]), int(match[1]))
    return {order: month for order, month in zip(DATE_ORDERS, months, strict=True) if month <= 12}


def _get_time_column(table: RawTable) -> Column:
    [time_column] = [column for column in table.columns if column.kind == "time"]
    return time_column


def _apply_date_order(
    options: ParseOptions, evidence: DateOrderEvidence, origin: object, time_column: Column
) -> ParseOptions:
    with wrap_conversion_errors(origin, time_column):
        return dataclasses.replace(options, time_format=evidence.infer_order())


def _collect_evidence(table: RawTable, thread_count: int) -> DateOrderEvidence:
    """Scan until one date order remains. Later dates that contradict it are rejected when they are parsed."""
    evidence = DateOrderEvidence({})
    for rows in read_sequentially(table):
        evidence |= DateOrderEvidence.from_values(rows["time"].combine_chunks(), table.parse_options)
        if len(evidence.candidates) <= 1:
            break
    return evidence
