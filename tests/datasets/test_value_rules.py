"""Missing values, ids and times under `value_rules_version` 2, and logs without a user id."""

import datetime
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import unirank
from unirank.data.blocks import Dataset, get_column, read_block
from unirank.datasets.readers import reader
from unirank.datasets.readers.date_order import convert_table
from unirank.datasets.readers.table_spec import Column, ParseOptions, RawTable
from unirank.datasets.readers.time_formats import validate_time_format
from unirank.errors import UniRankError

EPOCH = datetime.datetime(1970, 1, 1)
TIME = datetime.datetime(2023, 6, 17, 14)
DATETIME_LISTS = st.lists(
    st.datetimes(datetime.datetime(2000, 1, 1), datetime.datetime(2037, 1, 1)), min_size=1, max_size=5
)
quick_settings = settings(max_examples=30, deadline=None, derandomize=True)


def convert_values(kind, values, list_separator=None, version=2, **options):
    table = RawTable((), (Column("x", kind, separator=list_separator),))
    parse_options = ParseOptions(value_rules_version=version, **options)
    return convert_table(table, pa.table({"x": values}), parse_options, "input")["x"].to_pylist()


def to_microseconds(time):
    return (time - EPOCH) // datetime.timedelta(microseconds=1)


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        ("id", ["NA", "null", "Nan", "", " \\N", "?"], ["NA", "null", "Nan", None, None, None]),
        ("id", ["7", "7.0", " 7.00", ' "7"', "7.", "07", '7"'], ["7", "7", "7", "7", "7.", "07", '7"']),
        ("id", [-1, 1], [None, "1"]),
        ("category", ["None", "N/A", "-1.0", "x\u00b2", "E\u0301"], ["none", "n/a", None, "x\u00b2", "\u00e9"]),
        ("list", ["NA|?|\\N", "?", "it's|1,234", "(a)|(b)"], [["NA"], None, ["it's", "1,234"], ["(a)", "(b)"]]),
        ("list", ["['1,234', None, \"it's\"]", "['a' 'b']", "[7.0, 8]"], [["1,234", "it's"], ["a", "b"], ["7", "8"]]),
        ("list", [["None", "?", ""], []], [["None"], None]),
        ("number", ["NA", "?", "-inf", "-1", "2"], [None, None, None, None, 2]),
        ("number", [-1.0, 2.0], [None, 2]),
        ("flag", ["None", "?", "1"], [None, None, True]),
        ("time", ["NaT", "?", TIME.isoformat()], [None, None, to_microseconds(TIME)]),
    ],
)
def test_only_listed_tokens_are_missing_in_text_columns(kind, values, expected):
    assert convert_values(kind, values, null_values=("?", "-1")) == expected


def test_version_1_keeps_its_rules():
    assert convert_values("id", ["NA", "1,234"], version=1) == [None, "1234"]
    assert convert_values("time", ["1970-01-01", "02.01.1970"], version=1) == [0, 86400 * 10**6]


@pytest.mark.parametrize("kind", ["id", "category", "value"])
@pytest.mark.parametrize("semicolon_delimited", [False, True])
def test_distinct_codes_stay_distinct(kind, semicolon_delimited):
    codes = ["1234", "1,234", "1.234", "1 234", "1'234", "$1234", "1.1", "1.10", "\uff11", "1", "a", '"a"', "na", "inf"]
    assert len(set(convert_values(kind, codes, semicolon_delimited=semicolon_delimited)) - {None}) == len(codes)


@quick_settings
@given(st.lists(st.from_regex(r"""[1-9aNA,'"é]([0-9aNA,.' ]{0,5}[1-9aNA"])?""", fullmatch=True), min_size=1))
def test_ids_are_unchanged(ids):
    assert convert_values("id", ids) == ids
    assert convert_values("list", ["|".join(ids)], "|") == [ids]
    ids = [identifier for identifier in ids if '"' not in identifier]
    assert convert_values("list", [json.dumps(ids, ensure_ascii=False), repr(ids)]) == [ids or None] * 2


@pytest.mark.parametrize("value", [2.0**53, -(2.0**60), "-1.2E+18", "1.2345678901234568E18", "9007199254740996.0"])
def test_rounded_ids_are_rejected(value):
    with pytest.raises(UniRankError, match="full-precision"):
        convert_values("id", [value])


@pytest.mark.parametrize("time_zone", ["UTC", "America/Los_Angeles"])
@pytest.mark.parametrize(
    ("value", "placeholders", "time_format"),
    [
        ("2023-06-17 14:00:00", ["0001-01-01", "1753-01-01", "1969-12-31 16:00:00", "9999-12-31 23:59:59"], None),
        ("2023-06-17 14:00", ["0000-00-00 00:00:00", "1899-12-30", "1970-01-01T08:00+08:00", "infinity", "-1"], None),
        ("17.06.2023 14:00", ["12/31/9999", "1.1.1900 00:00", "00.00.0000", "Jan 1, 0001", "01.01.1970"], None),
        (TIME, [datetime.datetime.min, datetime.datetime.max, EPOCH, datetime.datetime(1900, 1, 1)], None),
        (20230617140000, [0, 10101000000, 19000101000000, 19700101000000, 99991231235959], None),
        (2023061714, [1010100, 1753010100, 1899123000, 1970010100, 9999123123], None),
        ("17|06|2023 14", ["01|01|1900 00", "31|12|9999 23", "0000-00-00", "01|01|0001 00"], "%d|%m|%Y %H"),
        (45094.583333, [0.0, 1.0, 25569.0, 2958465.99999], "excel"),
    ],
)
def test_placeholder_dates_are_null(value, placeholders, time_format, time_zone):
    [expected] = convert_values("time", [TIME], time_zone=time_zone)
    times = convert_values("time", [value, *placeholders], time_format=time_format, time_zone=time_zone)
    assert times == [expected] + [None] * len(placeholders)


def test_placeholder_unix_times_are_null_but_relative_times_are_kept():
    placeholders = [0, 1, 28800, -2208988800, 2**31 - 1, 253402300799, 253402300799999, 2**63 - 1]
    assert convert_values("time", [1687010400, *placeholders]) == [to_microseconds(TIME)] + [None] * len(placeholders)
    assert convert_values("time", [0, 1, 3600, 253402300799], time_format="s") == [0, 10**6, 3600 * 10**6, None]


@pytest.mark.parametrize(
    "values",
    [
        *([f"03{separator}04{separator}2023 10:00"] for separator in ("/", ".", "-", " ", "_", ". ")),
        *(["Mon 03/04/2023"], ["03.04.2023."], ["03042023 10:00"], ["230617 10:00"]),
        *(["23/06/17", "23/06/30"], ["23.06.17"], ["98-06-17"], ["23-Jun-17"]),
        *([23061714], [45094.5], [2306171400, 2306171500, 2306181400], [230617140000, 230618140000, 230619140000]),
    ],
)
def test_ambiguous_times_require_time_format(values):
    with pytest.raises(UniRankError, match="time_format"):
        convert_values("time", values)


@quick_settings
@given(
    DATETIME_LISTS,
    st.sampled_from(["%d_%m_%Y", "%m_%d_%Y", "%Y_%m_%d", "%y_%m_%d", "%d_%m_%y", "%m_%d_%y", "%y_%b_%d", "%d_%b_%y"]),
    st.sampled_from("/.- "),
)
def test_inferred_date_order_is_correct_or_rejected(times, date_pattern, separator):
    pattern = f"{date_pattern.replace('_', separator)} %H:%M:%S.%f"
    strings, expected = [time.strftime(pattern) for time in times], list(map(to_microseconds, times))
    assert convert_values("time", strings, time_format=pattern) == expected
    try:
        result = convert_values("time", strings)
    except UniRankError as error:
        result = str(error)
    assert result == expected or "time_format" in result


@quick_settings
@given(DATETIME_LISTS, st.integers(-12, 14))
def test_patterns_and_excel_days_round_trip(times, offset_hours):
    times = [time.replace(microsecond=0) for time in times]
    expected = list(map(to_microseconds, times))
    integers = [int(time.strftime("%y%m%d%H%M%S")) for time in times]
    assert convert_values("time", integers, time_format="%y%m%d%H%M%S") == expected
    zone = datetime.timezone(datetime.timedelta(hours=offset_hours))
    strings = [time.replace(tzinfo=datetime.UTC).astimezone(zone).strftime("%d/%b/%Y:%H:%M:%S %z") for time in times]
    assert convert_values("time", strings, time_format="%d/%b/%Y:%T %z", time_zone="Asia/Tokyo") == expected
    days = [(time - datetime.datetime(1899, 12, 30)) / datetime.timedelta(1) for time in times]
    for values in (days, [f"{day:.5f}" for day in days], [f"{day:.10f}".replace(".", ",") for day in days]):
        assert convert_values("time", values, time_format="excel") == expected


@pytest.mark.parametrize("value", ["23-02-30", "now", "2023"])
def test_pattern_rejects_mismatch(value):
    with pytest.raises(UniRankError, match="%y-%m-%d"):
        convert_values("time", [value], time_format="%y-%m-%d")


@pytest.mark.parametrize("time_format", ["days", "%H:%M", "%Y-%Q", "%Y%Y"])
def test_validate_time_format_rejects_invalid_format(time_format):
    with pytest.raises(ValueError, match=time_format):
        validate_time_format(time_format)


def build_events(row_count=400):
    generator = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "user": generator.integers(100, size=row_count),
            "item": generator.integers(5, size=row_count),
            "time": 1_700_000_000 + 86400 * (np.arange(row_count) // 20),
            "click": generator.integers(2, size=row_count),
        }
    )


def read_blocks(dataset):
    manifest = dataset.manifest
    return [read_block(dataset.directory, index, manifest.schema) for index in range(len(manifest.blocks))]


def test_inferred_type_decides_whether_na_is_missing(tmp_path):
    events = build_events().assign(
        amount=np.resize(["1,000.5", "2", "NA", "inf", ""], 400), region=np.resize(["NA", "EU", "None", ""], 400)
    )
    events.loc[:2, "time"] = 253402300799
    config = {"events": events, "user": "user", "item": "item", "time": "time", "labels": ["click"]}
    dataset = Dataset.open(unirank.prepare(config | {"context_fields": ["amount", "region"]}, home=tmp_path).path)
    assert dataset.manifest.facts["dropped"] == {"no time": 3}
    encoded = pa.concat_tables(block.events for block in read_blocks(dataset))
    assert set(get_column(encoded, "field:amount")) == {2, 3, 4}  # missing, and two buckets
    assert len(set(get_column(encoded, "field:region"))) == 4


@pytest.mark.parametrize("protocol", ["strict", "paper"])
@pytest.mark.parametrize("time", ["time", None])
def test_log_without_user_has_empty_histories_in_any_format(tmp_path, monkeypatch, time, protocol):
    events = build_events().drop(columns="user").assign(price=np.resize([2.5, 3, np.nan, 4.25, 5, 6, 7], 400))
    events.to_parquet(tmp_path / "log.parquet", row_group_size=70)
    events.to_csv(tmp_path / "log.csv", index=False, float_format="%.2f", na_rep="NA")
    monkeypatch.setattr(reader, "FILE_SPLIT_ROWS", 70)
    config = {"item": "item", "time": time, "labels": ["click"], "context_fields": ["price"]}
    blocks_by_file = []
    for name in ("log.parquet", "log.csv"):
        dataset = Dataset.open(
            unirank.prepare(config | {"events": str(tmp_path / name)}, protocol=protocol, home=tmp_path).path
        )
        blocks_by_file.append(read_blocks(dataset))
        assert dataset.manifest.schema.user[0].size <= 2  # only the reserved codes
    assert sum(len(block.users) for block in blocks_by_file[0]) == 400
    for parquet_block, csv_block in zip(*blocks_by_file, strict=True):
        assert parquet_block.events.equals(csv_block.events)
        assert len(csv_block.events) < 150
        assert get_column(csv_block.events, "history_end").tolist() == list(range(len(csv_block.events)))
