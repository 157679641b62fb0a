"""Multi-line cells that resemble rows, unsupported Delta features, and impression lists in each file format."""

import csv
import json

import pyarrow as pa
import pytest

from unirank.datasets.readers.discovery import glob_files
from unirank.datasets.readers.reader import read_sequentially
from unirank.datasets.readers.table_spec import ParseOptions, RawTable, build_columns
from unirank.datasets.sources.custom.config import parse_log_config
from unirank.datasets.sources.custom.log import build_log_spec
from unirank.errors import UniRankError
from unirank.storage import Location

ROW_COUNT = 40


def read_items(path):
    """Return the column `item` of the file at `path`."""
    table = RawTable((Location.from_path(path),), build_columns("text", "item"), ParseOptions(value_rules_version=2))
    return pa.concat_tables(read_sequentially(table))["item"].to_pylist()


def write_rows(path, rows, delimiter=","):
    """Write `rows` to `path` with RFC 4180 quoting."""
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)


def generate_rows(item_format, other_cells):
    """Return a header and `ROW_COUNT` rows of an item, a text and `other_cells`."""
    header = ["item", "text", *(f"field{index}" for index in range(len(other_cells)))]
    return [header, *([item_format.format(index), "plain", *other_cells] for index in range(ROW_COUNT))]


@pytest.mark.parametrize(
    ("item_format", "text", "other_cells", "delimiter"),
    [
        ("i{}", "12 Main St, Apt 4\nSuite 5, NY 10001", ["2.5"], ","),
        ("{}", "Bob\n12 Main St, Springfield", [], ","),
        ("{}", "Recipe\n2 eggs, beaten\n1 cup flour, sifted\n3 apples, sliced", [], ","),
        ("{}", "Good, cheap\nMade in 2020, in Spain", ["books"], ","),
        ("B0{}Z", "Nice\n100% cotton, warm", [], ","),
        ("name", "Nice\nsoft, warm\nlight, cheap", [], ","),
        ("{}", "Specifications\nUSB 3\tyes", [], "\t"),
    ],
)
def test_multi_line_cell_with_delimiters_is_one_cell(tmp_path, item_format, text, other_cells, delimiter):
    rows = generate_rows(item_format, other_cells)
    rows[20][1] = text
    write_rows(tmp_path / "log", rows, delimiter)
    assert read_items(tmp_path / "log") == [row[0] for row in rows[1:]]


@pytest.mark.parametrize("row_distance", [1, 2, 3, 20])
@pytest.mark.parametrize("other_cells", [['""'], ["", ""], ['"a,b"'], ["unknown"]])
def test_stray_quotes_do_not_merge_rows(tmp_path, other_cells, row_distance):
    rows = generate_rows("{}", ["1"] * len(other_cells))
    for row in rows[10:14]:
        row[2:] = other_cells
    rows[10][1], rows[10 + row_distance][1] = '"open', 'single 12"'
    (tmp_path / "log").write_text("".join(",".join(row) + "\n" for row in rows))
    assert read_items(tmp_path / "log") == [row[0] for row in rows[1:]]


@pytest.mark.parametrize(("text", "delimiter"), [("Features\n\tlight\n\tcheap", "\t"), ("Bob\n12, Main St", ",")])
def test_ambiguous_quote_is_rejected(tmp_path, text, delimiter):
    rows = generate_rows("{}", [])
    rows[20][1] = text
    write_rows(tmp_path / "log", rows, delimiter)
    with pytest.raises(UniRankError, match="line 21 has a quote that either"):
        read_items(tmp_path / "log")


def test_other_quoted_cells_resolve_an_ambiguous_quote(tmp_path):
    rows = generate_rows("{}", [])
    rows[5][1], rows[20][1] = "7, High St", "Bob\n12, Main St"
    write_rows(tmp_path / "log", rows)
    assert read_items(tmp_path / "log") == [row[0] for row in rows[1:]]


@pytest.mark.parametrize("feature", ["deletion vectors", "column mapping"])
def test_unsupported_delta_feature_is_rejected(tmp_path, feature):
    import deltalake

    deltalake.write_deltalake(tmp_path / "table", pa.table({"item": range(ROW_COUNT)}))
    [commit_path] = (tmp_path / "table" / "_delta_log").glob("*.json")
    actions = dict(json.loads(line).popitem() for line in commit_path.read_text().splitlines())
    if feature == "deletion vectors":
        actions["protocol"] = {"minReaderVersion": 3, "minWriterVersion": 7}
        actions["protocol"] |= dict.fromkeys(("readerFeatures", "writerFeatures"), ("deletionVectors",))
        actions["add"]["deletionVector"] = {
            "storageType": "i",
            "pathOrInlineDv": "^Bg9^0rr910000000000iXQKl0rr91000f55c8Xg0@@D72lkbi5=-{L",
            "sizeInBytes": 44,
            "cardinality": 6,
        }
    else:
        actions["protocol"] = {"minReaderVersion": 2, "minWriterVersion": 5}
        schema = json.loads(actions["metaData"]["schemaString"])
        schema["fields"][0]["metadata"] = {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": "col-1"}
        configuration = {"delta.columnMapping.mode": "name"}
        actions["metaData"] |= {"schemaString": json.dumps(schema), "configuration": configuration}
    commit_path.write_text("\n".join(json.dumps({name: action}) for name, action in actions.items()))
    with pytest.raises(UniRankError, match=f"has {feature}"):
        glob_files(Location.from_path(tmp_path), "table")


@pytest.mark.parametrize("file_name", ["log.jsonl", "log.xlsx", "log.tsv", "delta"])
def test_impressions_expand_in_each_format(tmp_path, file_name):
    import deltalake
    import xlsxwriter

    header, path = ["user", "time", "shown", "clicked"], tmp_path / file_name
    rows = [["a", 1700000000, [11, 12, 13], [12]], ["b", 1700000001, None, None], ["c", 1700000002, ["N4", 15], []]]
    text_rows = [header, *([*row[:2], *(" ".join(map(str, cell or [])) for cell in row[2:])] for row in rows)]
    if file_name == "log.jsonl":
        path.write_text("".join(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows))
    elif file_name == "log.xlsx":
        with xlsxwriter.Workbook(path) as workbook:
            sheet = workbook.add_worksheet()
            for index, row in enumerate(text_rows):
                sheet.write_row(index, 0, row)
    elif file_name == "log.tsv":
        write_rows(path, text_rows, "\t")
    else:
        typed_rows = [[*row[:2], *(cell and list(map(str, cell)) for cell in row[2:])] for row in rows]
        deltalake.write_deltalake(path, pa.table(list(zip(*typed_rows, strict=True)), header))
    keys = {"events": file_name, "user": "user", "item": "shown", "time": "time", "labels": {"click": "clicked"}}
    config = parse_log_config(keys | {"expand_impressions": True})
    log = build_log_spec(config, Location.from_path(tmp_path), "log", tmp_path)
    events = pa.concat_tables(read_sequentially(log.events))
    assert events[log.items.key].to_pylist() == ["11", "12", "13", None, "N4", "15"]
    assert events[log.events.impressions.label_columns[0]].to_pylist() == [False, True, False, False, False, False]
