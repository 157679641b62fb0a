"""The files of custom logs: CSV dialects, date orders and Hive partitions."""

import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest

from tests.datasets.custom_logs import generate_events
from tests.datasets.logs import read_samples
from unirank.datasets.readers.discovery import list_files
from unirank.datasets.readers.reader import read_untyped_file
from unirank.datasets.readers.table_spec import RawTable, build_columns
from unirank.errors import UniRankError
from unirank.storage import Location

pytestmark = pytest.mark.usefixtures("one_block")


def format_csv(events, date_format="%Y-%m-%d %H:%M:%S", **options):
    return events.to_csv(index=False, date_format=date_format, **options)


CSV_VARIANTS = {
    "semicolons and decimal commas": lambda events: format_csv(events, "%d.%m.%Y %H:%M", sep=";", decimal=","),
    "tabs and upper case": lambda events: format_csv(events, sep="\t").upper(),
    "day first": lambda events: format_csv(events, "%d/%m/%Y %H:%M"),
    "month first": lambda events: format_csv(events, "%m/%d/%y %I:%M %p"),
    "month names": lambda events: format_csv(events, "%b %d, %Y %H:%M"),
    "windows": lambda events: "\ufeff" + format_csv(events, lineterminator="\r\n"),
    "title and empty rows": lambda events: (
        "April export,,,,,\n\n" + format_csv(events).replace("\n1,", "\n,,,,,\n\n1,")
    ),
    "seconds and boolean strings": lambda events: format_csv(
        events.assign(time=(events.time - pd.Timestamp(0)) // pd.Timedelta("1s"), clicked=events.clicked == 1)
    ),
    "floats and quotes": lambda events: format_csv(events.astype({"user": float, "clicked": float}), quoting=1),
}


def test_file_formats_yield_identical_blocks(prepare, tmp_path):
    def read_block_bytes(events):
        directory = prepare(events, context_fields=["device", "price"]).directory
        return [file.read_bytes() for file in directory.list_children() if file.name.endswith(".parquet")]

    events = generate_events()
    expected = read_block_bytes(events)
    events.to_parquet(tmp_path / "log.parquet")
    assert len(expected) == 2
    assert read_block_bytes(tmp_path / "log.parquet") == read_block_bytes(pa.table(events)) == expected
    for name, serialize in CSV_VARIANTS.items():
        (tmp_path / "log.csv").write_bytes(serialize(events).encode())
        assert read_block_bytes(tmp_path / "log.csv") == expected, name


def test_ambiguous_date_order_is_resolved_by_time_format_or_another_file(prepare, tmp_path):
    events = generate_events()
    early, late = events[events.time.dt.day <= 12], events[events.time.dt.day > 12]
    for name, part in (("1.csv", early), ("2.csv", late)):
        (tmp_path / name).write_text(format_csv(part, "%m/%d/%Y %H:%M"))
    with pytest.raises(
        UniRankError, match=r"(?s)column 'time' has dates such as 04/\d\d/2022.*time_format.*month_first"
    ):
        prepare(tmp_path / "1.csv")
    assert read_samples(prepare(tmp_path / "1.csv", time_format="month_first")) == read_samples(prepare(early))
    assert read_samples(prepare(tmp_path / "*.csv")) == read_samples(prepare(events))


def write_partitioned(directory, table, file_format, *partition_columns):
    pyarrow.dataset.write_dataset(
        pa.table(table), directory, format=file_format, partitioning=partition_columns, partitioning_flavor="hive"
    )
    return directory


@pytest.mark.parametrize(("file_format", "date_format"), [("parquet", "%Y-%m-%d"), ("csv", "%m/%d/%Y")])
def test_hive_partition_can_be_time_label_or_field(prepare, tmp_path, file_format, date_format):
    events = generate_events().assign(time=lambda rows: rows.time.dt.floor("4D").dt.strftime(date_format))
    events = events.drop_duplicates(["user", "time"]).reset_index(drop=True)  # ties would follow the files' order
    events["device"] = events.device.map({"ios": "a/b = 100%", "Web": None})
    items = pd.DataFrame({"item": range(15), "genre": ["x", "y", "z"] * 5})
    events_directory = write_partitioned(tmp_path / "run=1" / "logs", events, file_format, "time", "clicked", "device")
    items_directory = write_partitioned(tmp_path / "run=1" / "items", items, file_format, "genre")
    dataset = prepare(events_directory, item_table=items_directory, context_fields="device")
    assert read_samples(dataset) == read_samples(prepare(events, item_table=items, context_fields="device"))
    assert [field.name for field in dataset.manifest.schema.item] == ["item_id", "genre"]


def test_renamed_partition_changes_dataset_and_stored_column_takes_precedence(prepare, tmp_path):
    directory = tmp_path / "logs" / "user=0" / "day=2022-04-01"
    directory.mkdir(parents=True)
    (directory / "part.csv").write_text(format_csv(generate_events(40)) + ",,,,,\n")
    for day in ("2022-04-01", "2022-04-02"):
        directory = directory.rename(directory.with_name(f"day={day}"))
        manifest = prepare(tmp_path / "logs", time="day", split_dates=["2022-05-01", "2022-05-02"]).manifest
        assert (manifest.facts["dates"]["train"], manifest.facts["dropped"]) == ([day, day], {})
        assert manifest.blocks[0].users == generate_events(40).user.nunique()
    generate_events(40).to_csv(tmp_path / "logs" / "unpartitioned.csv")
    with pytest.raises(UniRankError, match=r"unpartitioned\.csv has no column 'day'"):
        prepare(tmp_path / "logs", time="day")


def test_read_untyped_file_appends_only_required_partitions(tmp_path):
    directory = write_partitioned(tmp_path / "logs", {"user": [7], "day": ["x"], "run": [1]}, "csv", "run", "day")
    [file] = list_files(Location.from_path(directory))
    assert read_untyped_file(RawTable((), build_columns("id", "user", "day")), file)[0].to_pylist() == [
        {"user": "7", "day": "x"}
    ]
