"""File formats and CSV dialects: each yields the rows of the clean log, or a clear error."""

import csv
import gzip
import io
import json
import random

import pyarrow as pa
import pytest

from unirank.datasets.readers import csv as csv_reader
from unirank.datasets.readers import json_lines, reader
from unirank.datasets.readers.discovery import glob_files
from unirank.datasets.readers.table_spec import Column, ParseOptions, RawTable
from unirank.errors import UniRankError
from unirank.storage import Location

NAMES = ("user", "title", "time")
COLUMNS = (Column("user", "id"), Column("title", "text"), Column("time", "integer"))
TITLES = ("plain", "a, b", 'say "hi", ok', "two\nlines", "a::b;c|d", "back\\slash", "é\tx")


def read_rows(directory, pattern, **options):
    table = RawTable(tuple(glob_files(Location.from_path(directory), pattern)), COLUMNS, ParseOptions(**options))
    return [tuple(row.values()) for batch in reader.read_sequentially(table) for row in batch.to_pylist()]


def generate_rows(generator, titles=TITLES):
    return [(f"u{generator.randrange(9)}", generator.choice(titles), time) for time in range(generator.randint(3, 30))]


def format_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def write_workbook(path, *sheets):
    import xlsxwriter

    with xlsxwriter.Workbook(path) as workbook:
        for rows in sheets:
            sheet = workbook.add_worksheet()
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)


def format_json_lines(rows):
    return "\n".join(
        json.dumps(
            {"user": user, "title": title, "time": str(time) if time % 7 == 6 else time, "unused": {"a": [time]}}
        )
        for user, title, time in rows
    )


FORMATTERS = {
    "semicolons": lambda rows: format_csv([NAMES, *rows], delimiter=";", quoting=csv.QUOTE_ALL),
    "typed_header": lambda rows: format_csv([[f"{name}:token" for name in NAMES], *rows], delimiter="\t"),
    "no_header": lambda rows: "# a comment\n" + format_csv(rows),
    "backslashes": lambda rows: format_csv(
        [NAMES, ("u0", 'a "b" c', 0), *rows], doublequote=False, escapechar="\\", quoting=csv.QUOTE_NONNUMERIC
    ),
    "double_colons": lambda rows: format_csv([NAMES, *rows], delimiter="~", quoting=csv.QUOTE_ALL).replace("~", "::"),
    "concatenated": lambda rows: "".join(
        "\ufeffExport\n" + format_csv([NAMES, *part]) for part in (rows[:2], rows[2:])
    ),
    "json_lines": format_json_lines,
}


@pytest.mark.parametrize("name", FORMATTERS)
def test_random_log_yields_clean_rows_in_each_dialect(tmp_path, monkeypatch, name):
    for seed in range(20):
        rows = generate_rows(generator := random.Random(seed))
        for module in (csv_reader, json_lines):
            monkeypatch.setattr(module, "READ_BUFFER_BYTES", generator.choice([7, 100, 2**20]))
        file_name, compress = generator.choice([("log.txt", bytes), ("log.gz", gzip.compress)])
        (tmp_path / file_name).write_bytes(compress(FORMATTERS[name](rows).encode()))
        actual = read_rows(tmp_path, file_name, column_names=NAMES if name == "no_header" else ())
        assert actual[name == "backslashes" :] == rows


@pytest.mark.parametrize("separator", [",", "\t", "::"])
def test_stray_quotes_never_merge_rows(tmp_path, monkeypatch, separator):
    for seed in range(40):
        rows = generate_rows(generator := random.Random(seed), ("plain", "plain", '"open', 'single 12"', 'a"b'))
        monkeypatch.setattr(csv_reader, "READ_BUFFER_BYTES", generator.choice([7, 100, 2**20]))
        (tmp_path / "log").write_text("".join(separator.join(map(str, row)) + "\n" for row in [NAMES, *rows]))
        assert read_rows(tmp_path, "log") == [(user, title.strip('"'), time) for user, title, time in rows]


def test_header_takes_precedence_over_configured_columns(tmp_path):
    (tmp_path / "log").write_text("time,user,title\n1,u,a\n")
    assert read_rows(tmp_path, "log", column_names=(*NAMES, "click"), separator="::") == [("u", "a", 1)]


def test_workbook_yields_its_only_table(tmp_path):
    rows = generate_rows(random.Random(0))
    write_workbook(tmp_path / "a.xlsx", [["Notes"]], [["Report"], [], NAMES, *rows])
    assert read_rows(tmp_path, "a.xlsx") == rows
    write_workbook(tmp_path / "b.xlsx", [NAMES, *rows], [NAMES, *rows])
    with pytest.raises(UniRankError, match="several sheets"):
        read_rows(tmp_path, "b.xlsx")


def test_delta_table_yields_its_current_version(tmp_path):
    import deltalake

    for time, mode in enumerate(("append", "overwrite", "append")):
        rows = pa.table({"user": ["u", "v"], "title": ["a", "b c/%20"], "time": [time, time]})
        deltalake.write_deltalake(tmp_path / "table", rows, mode=mode, partition_by=["title"])
        if time == 1:
            deltalake.DeltaTable(tmp_path / "table").create_checkpoint()
    expected = [("u", "a", 1), ("u", "a", 2), ("v", "b c/%20", 1), ("v", "b c/%20", 2)]
    assert sorted(read_rows(tmp_path, "table")) == sorted(read_rows(tmp_path, "**/*.parquet")) == expected
    assert sorted(read_rows(tmp_path, "table/title=a")) == expected[:2]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": b"u,a,1\n"}, "`columns`"),
        ({"a.csv": b"user~title~time\nu~a~1\n"}, "`separator`"),
        ({"a.csv": b"user,title,time\nu,a,1\ntitle,user,time\na,u,1\n"}, "line 3 repeats the header"),
        ({"a.json": b'{"user": 1}\n{"user":'}, "line 2 is not a JSON object"),
        ({"a": b"Obj\x01"}, "Avro"),
        ({"a.orc": b"ORC"}, "ORC"),
        ({"data/a.parquet": b"", "metadata/v1.metadata.json": b""}, "Iceberg"),
        ({"a.parquet": b"", ".hoodie/hoodie.properties": b""}, "Hudi"),
    ],
)
def test_unreadable_input_names_its_format_or_setting(tmp_path, files, message):
    for name, content in files.items():
        (Location.from_path(tmp_path) / "input" / name).write_bytes(content)
    with pytest.raises(UniRankError, match=message):
        read_rows(tmp_path, "input")
