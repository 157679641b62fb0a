"""Raw file readers: value conversion, CSV dialects, compression, file splits and globs."""

import bz2
import csv
import datetime
import gzip
import io
import re
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from unirank.datasets.pipeline.runner import run_in_threads
from unirank.datasets.pipeline.staging import read_slices, stage_log
from unirank.datasets.readers import csv as csv_reader
from unirank.datasets.readers import reader
from unirank.datasets.readers.conversion import convert_column
from unirank.datasets.readers.discovery import glob_files
from unirank.datasets.readers.table_spec import Column, ParseOptions, RawTable, build_columns
from unirank.datasets.readers.text import InvalidValueError
from unirank.datasets.spec import EntitySpec, Feature, Label, LogSpec, PreparationRules
from unirank.errors import UniRankError
from unirank.storage import Location

TIMESTAMP = 1_650_722_645_000_000  # 2022-04-23 14:04:05 UTC
MIDNIGHT = TIMESTAMP - 50_645_000_000


def convert_values(kind, values, separator=None, **options):
    return convert_column(pa.array(values), Column("x", kind, separator=separator), ParseOptions(**options)).to_pylist()


@pytest.mark.parametrize(
    "value",
    [
        *(1650722645 * scale for scale in (1, 10**3, 10**6, 10**9)),
        *(1650722645.0, "1650722645", " 1650722645.000 ", 20220423140405),
        *("2022-04-23T14:04:05", "2022-04-23 14:04:05Z", "2022-04-23T16:04:05+02:00", "2022-04-23 14:04:05 UTC"),
        *("2022/4/23 2:04:05 PM", "23.04.2022 14:04:05", "23 Apr 2022 14:04:05", "APRIL 23, 2022, 2:04:05 pm"),
        *("23-Apr-22 14:04:05", "Sat, 23 Apr 2022 09:04:05 -0500", "2022-04-23t14:04:05,0z"),
        datetime.datetime(2022, 4, 23, 14, 4, 5),
        datetime.datetime(2022, 4, 23, 22, 4, 5, tzinfo=datetime.timezone(datetime.timedelta(hours=8))),
    ],
)
def test_convert_column_parses_timestamp_formats(value):
    assert convert_values("time", [value, None]) == [TIMESTAMP, None]


def test_convert_column_handles_dates_zones_date_orders_and_units():
    assert convert_values("time", ["2022-04-23", "Apr 23 2022", "20220423", "2022-04-23 12:00 AM"]) == [MIDNIGHT] * 4
    assert convert_values("time", [datetime.date(2022, 4, 23)]) == [MIDNIGHT]
    assert (
        convert_values("time", ["2022-04-23 16:04:05", "2022-04-23 14:04:05Z"], time_zone="Europe/Berlin")
        == [TIMESTAMP] * 2
    )
    assert convert_values("time", ["04/23/22"], time_format="month_first") == convert_values(
        "time", ["23/04/2022"], time_format="day_first"
    )
    assert convert_values("time", [0, 5], time_format="ms") == [0, 5000]
    assert convert_values("time", [1650722645, 1650722645000]) == [TIMESTAMP] * 2


@given(
    st.datetimes(datetime.datetime(1975, 1, 1), datetime.datetime(2200, 1, 1)),
    st.sampled_from(
        ["%d/%m/%Y %H:%M:%S.%f", "%b %d, %Y %I:%M:%S.%f %p", "%Y.%m.%d %H:%M:%S.%f", "%A, %d %B %Y %H:%M:%S.%f +0000"]
    ),
)
def test_formatted_timestamp_round_trips(timestamp, date_format):
    expected = (timestamp - datetime.datetime(1970, 1, 1)) // datetime.timedelta(microseconds=1)
    assert convert_values("time", [timestamp.strftime(date_format)], time_format="day_first") == [expected]


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        ("id", ["007", " 7 ", "7.0", "Ab", "NULL", str(2**80)], ["007", "7", "7", "Ab", None, str(2**80)]),
        ("id", ["1,000", "1 000", "1000", "1,0"], ["1000", "1000", "1000", "1,0"]),
        ("number", ["1,234", "0.5"], [1234, 0.5]),
        ("category", ["Cafe\u0301", "CAFÉ"], ["café"] * 2),
        ("id", [2.0**52, float("nan")], [str(2**52), None]),
        ("flag", ["1", "TRUE", "no", "0.0", "", "Y"], [True, True, False, False, None, True]),
        ("number", ["1,234.5", "$12", "-1e3", "n/a", ".5", "1 234 567"], [1234.5, 12, -1000, None, 0.5, 1234567]),
        ("value", ["iOS", "3.0", "12,65", "1,234,567", "TRUE"], ["ios", "3", "12,65", "1234567", "1"]),
        ("list", ["a|b", "['a', 'b']", "", "7.0,,8"], [["a", "b"], ["a", "b"], None, ["7", "8"]]),
        ("list", [[1, None, 2], [], None], [["1", "2"], None, None]),
    ],
)
def test_convert_column_normalizes_values_of_each_kind(kind, values, expected):
    assert convert_values(kind, values) == expected


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("time", 44674, "time_format"),
        ("time", "1.65072E+12", "full-precision"),
        ("time", "April 2022", "dates or timestamps"),
        ("time", "14:04", "dates or timestamps"),
        ("time", "2022-02-30", "dates or timestamps"),
        ("time", "2022-04-23 14:04 EST", "dates or timestamps"),
        ("id", "1.23457E+18", "full-precision"),
        ("id", 2.0**60, "full-precision"),
        ("number", "1,234", "decimal"),
        ("number", "4,5", "decimal"),
        ("flag", 2, "0 or 1"),
        ("integer", "1.5", "must contain integers"),
    ],
)
def test_convert_column_rejects_invalid_or_ambiguous_value(kind, value, message):
    with pytest.raises(InvalidValueError, match=message):
        convert_values(kind, [value])


def test_convert_column_infers_decimal_separator_in_semicolon_files():
    assert convert_values("number", ["1.234", "2,5", "1.234,5"], semicolon_delimited=True) == [1234, 2.5, 1234.5]
    assert convert_values("number", ["1.234", "2.5"], semicolon_delimited=True) == [1.234, 2.5]
    assert convert_values("id", ["1.000", "1"], semicolon_delimited=True) == ["1000", "1"]
    with pytest.raises(InvalidValueError, match="unambiguous"):
        convert_values("number", ["1.234", "2"], semicolon_delimited=True)


def read_table(file, kinds):
    table = RawTable((Location.from_path(file),), tuple(Column(name, kind) for name, kind in kinds.items()))
    return pa.concat_tables(reader.read_sequentially(table))


def build_zip(*contents):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for index, content in enumerate(contents):
            archive.writestr(f"{index}.csv", content)
    return buffer.getvalue()


BASELINE_CSV = b'size,name\n1.5,"a, b"\n2,c\n'
FILE_VARIANTS = {
    "decimal-commas.csv": b"SIZE;Name\r\n1,5;a, b\r\n2,0;c",
    "mixed-ends.csv": b'size,name\r\n1.5,"a, b"\n   \n,\n2,c\r',
    "old-mac.csv": BASELINE_CSV.replace(b"\n", b"\r"),
    "titled.tsv": b"\xef\xbb\xbfSize report\t\n\nsep\tnote\nsize\tname\n1.5\ta, b\n\t\n2\tc\n",
    "compressed.csv.gz": gzip.compress(BASELINE_CSV),
    "compressed.csv.bz2": bz2.compress(BASELINE_CSV),
    "compressed.zip": build_zip(BASELINE_CSV),
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variants_yield_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FILE_VARIANTS[name])
    assert read_table(tmp_path / name, {"size": "number", "name": "text"}).to_pydict() == {
        "size": [1.5, 2],
        "name": ["a, b", "c"],
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", BASELINE_CSV.decode().encode("utf-16"), "encoding"),
        ("a.csv", BASELINE_CSV.replace(b",c", b",\xe9"), "not valid utf-8"),
        ("a.csv", BASELINE_CSV + b'3,"d', "line 4 has an unclosed quote"),
        ("a.csv", BASELINE_CSV + b"\n3,d,e\n", "line 5 has 3 columns, expected 2"),
        ("a.csv.gz", gzip.compress(BASELINE_CSV)[:-12], "Cannot read"),
        ("a.zip", build_zip(BASELINE_CSV, BASELINE_CSV), "several files"),
        ("a.parquet", b"PAR1 and no more", "truncated or corrupt"),
    ],
)
def test_reader_reports_malformed_file(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UniRankError, match=message):
        read_table(tmp_path / name, {"size": "number", "name": "text"})


def stage_and_read_notes(file, directory):
    table = RawTable((Location.from_path(file),), (*build_columns("integer", "user", "item"), Column("note", "text")))
    log = LogSpec(
        "log", table, EntitySpec("user"), EntitySpec("item"), None, (Label("y", "true"),), (Feature("note", "note"),)
    )
    rows = read_slices(
        stage_log(log, PreparationRules(), Location.from_path(directory), run_in_threads).get_slices("events", 0, 1)
    ).sort_by("position")
    return rows["position"].to_pylist(), rows["value:note"].to_pylist()


@given(st.lists(st.text('x1,"\n', max_size=9), min_size=1, max_size=8), st.integers(12, 60), st.integers(3, 30))
def test_staging_preserves_quoted_newlines_at_any_split_size(tmp_path_factory, notes, split_bytes, buffer_bytes):
    # With a comma on both sides of a line end, a note can be identical to two rows with stray quotes.
    assume(not any(re.search(r",.*\n.*,", note, re.DOTALL) for note in notes))
    directory, notes = tmp_path_factory.mktemp("splits"), [f"<{note}>" for note in notes]
    with (directory / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["user", "note", "item"], *([index, note, 1] for index, note in enumerate(notes))])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "FILE_SPLIT_BYTES", split_bytes)
        patch.setattr(csv_reader, "READ_BUFFER_BYTES", buffer_bytes)
        assert stage_and_read_notes(directory / "a.csv", directory) == (list(range(len(notes))), notes)


def test_plan_file_splits_divides_single_file(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("user,item\n" + "1,2\n" * 1000)
    pq.write_table(pa.table({"user": range(1000), "item": range(1000)}), tmp_path / "a.parquet", row_group_size=50)
    monkeypatch.setattr(reader, "FILE_SPLIT_BYTES", 400)
    monkeypatch.setattr(reader, "FILE_SPLIT_ROWS", 100)
    for file in tmp_path.iterdir():
        assert (
            len(reader.plan_file_splits(RawTable((Location.from_path(file),), build_columns("id", "user", "item"))))
            == 10
        )


def test_glob_files_matches_patterns_and_directories_in_natural_order(tmp_path):
    base_directory = Location.from_path(tmp_path / "it's [here]")
    for name in ("logs/day10.csv", "logs/Day2.CSV", "logs/_SUCCESS", "logs/old/day1.csv", "a[1].csv"):
        (base_directory / name).write_bytes(b"")

    def glob_names(pattern):
        return [file.name for file in glob_files(base_directory, pattern)]

    assert glob_names("logs/*.csv") == ["Day2.CSV", "day10.csv"]
    assert glob_names("logs") == glob_names("**/day*.csv") == ["Day2.CSV", "day10.csv", "day1.csv"]
    assert glob_names("a[1].csv") == glob_names(str(base_directory / "a[1].csv")) == ["a[1].csv"]
    with pytest.raises(UniRankError, match="No file matches"):
        glob_names("log/*.csv")
