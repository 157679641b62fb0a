"""The import of the paper's published block triplets."""

import hashlib
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.datasets.logs import read_samples
from unirank.data.blocks import NEW_ITEM, NEW_USER, Dataset, get_column
from unirank.data.published import get_published_name
from unirank.data.schema import SPLITS
from unirank.datasets.pipeline.build import build_blocks
from unirank.datasets.pipeline.runner import run_in_threads
from unirank.datasets.pipeline.staging import assign_blocks
from unirank.datasets.readers import reader
from unirank.datasets.sources import kuairand
from unirank.datasets.sources.triplets import importer, staging
from unirank.datasets.sources.triplets.importer import import_triplets, is_triplet_directory, list_triplet_files
from unirank.datasets.spec import PreparationRules
from unirank.errors import UniRankError
from unirank.storage import Location

START_SECONDS = 1_696_190_400  # October 1, 2023 at 20:00 UTC, when it is October 2 in Beijing
CALENDAR_FIELDS = ["day_of_week", "is_weekend", "hour"]
LAYOUTS = {
    "qk-video": {
        "labels": ["click", "follow", "like", "share"],
        "actions": {"like|share": 12, "exposure": 0, "click": 1},
        "per_event": ["gender", "age", "watching_times"],
        "item": ["video_category"],
        "unit": None,
    },
    "taac-25": {
        "labels": ["is_click", "is_conversion"],
        "actions": {"click": 1, "click|conversion": 3, "exposure": 0},
        "profile": ["103", "106"],
        "context": CALENDAR_FIELDS,
        "item": ["100", "121"],
        "unit": 1,
    },
    "taobao": {
        "labels": ["is_click", "cart", "fav", "buy"],
        "actions": {"buy": 8, "cart|buy": 10, "exposure": 0, "is_click|fav": 5},
        "profile": ["cms_segid"],
        "context": ["pid", *CALENDAR_FIELDS],
        "item": ["customer_id", "brand"],
        "unit": 1,
    },
    "merrec": {
        "labels": ["Like", "Cart", "Offer", "Checkout", "Purchase"],
        "actions": {"Cart": 2, "Like|Purchase": 17, "exposure": 0},
        "context": ["session_id", *CALENDAR_FIELDS],
        "item": ["product_id"],
        "unit": 1000,
    },
}
CONSTANT_FIELDS = ("video_category", "customer_id")


def generate_layout_events(layout, user_count=6):
    """Return events as dictionaries, two per user and day. The last user occurs only in the test split."""
    generator, events = np.random.default_rng(0), []
    for user in range(1, user_count + 1):
        splits = ["test"] * 2 if user == user_count else ["train"] * (2 + user % 3) + ["valid"] * (user % 2) + ["test"]
        profile = {name: [user % 7, 2, 0, 0, 0] if name == "106" else user % 9 for name in layout.get("profile", [])}
        for position, split in enumerate(splits):
            item = int(generator.integers(1, 6 if split == "train" else 9))
            event_fields = {
                name: int(generator.integers(9)) for name in layout.get("per_event", []) + layout.get("context", [])
            }
            events.append(
                {
                    "split": split,
                    "position": position,
                    "seconds": START_SECONDS + position // 2 * 86_400,
                    "action": int(generator.integers(len(layout["actions"]))),
                    "request": {"user_id": user} | profile | event_fields,
                    "item": {"item_id": item}
                    | {name: 0 if name in CONSTANT_FIELDS else item % 3 for name in layout["item"]},
                }
            )
    return events


def get_label_bits(layout, event):
    mask = list(layout["actions"].values())[event["action"]]
    return [mask >> bit & 1 for bit in range(len(layout["labels"]))]


def write_triplet(directory, part_index, layout, events, rows):
    users = list(dict.fromkeys(row["request"]["user_id"] for row in rows))[::-1]
    sequences = [[event for event in events if event["request"]["user_id"] == user] for user in users]
    items = list({event["item"]["item_id"]: event["item"] for sequence in sequences for event in sequence}.values())
    items.insert(0, dict.fromkeys(items[0], 0))
    tables = {
        "item_info": [{"item_index": index} | item for index, item in enumerate(items)],
        "user_info": [
            {
                "user_index": index,
                "full_item_seq": [items.index(event["item"]) for event in sequence],
                "full_action_seq": [event["action"] + 1 for event in sequence],
            }
            | (
                {"full_timestamp_seq": [event["seconds"] * layout["unit"] for event in sequence]}
                if layout["unit"]
                else {}
            )
            for index, sequence in enumerate(sequences)
        ],
        "data": [
            {"user_index": users.index(row["request"]["user_id"]), "item_index": items.index(row["item"])}
            | {"seq_len": row["position"], "user_id": row["request"]["user_id"]}
            | ({"timestamp": row["seconds"]} if "106" in row["request"] else {})
            | row["request"]
            | dict(zip(layout["labels"], map(float, get_label_bits(layout, row)), strict=True))
            for row in rows
        ],
    }
    for table_name, table in tables.items():
        (directory / table_name).mkdir(parents=True, exist_ok=True)
        pq.write_table(
            pa.Table.from_pylist(table), directory / table_name / f"part-{part_index:05}.parquet", row_group_size=50
        )


def write_triplet_directory(directory, layout, events):
    for split, part_count in zip(SPLITS, (2, 1, 3), strict=True):
        for part_index in range(part_count):
            rows = [
                event
                for event in events
                if event["split"] == split and event["request"]["user_id"] % part_count == part_index
            ]
            write_triplet(directory / split, part_index, layout, events, rows)
    metadata = {
        "sample_size": {split: sum(event["split"] == split for event in events) for split in SPLITS},
        "vocab_size": dict.fromkeys(events[0]["request"] | events[0]["item"], 9) | {"user_id": 300, "timestamp": 0},
        "label": layout["labels"],
        "action_vocab": {name: code for code, name in enumerate(layout["actions"], start=1)},
        "note": "按日期划分",
    }
    (directory / "meta_data.json").write_text(json.dumps(metadata, ensure_ascii=False), encoding="utf-8")
    return directory


def import_dataset(source, directory, **options):
    import_triplets(Location.from_path(source), Location.from_path(directory), "test", run_in_threads, **options)
    return Dataset.open(directory)


def read_sorted_samples(dataset):
    return sorted(read_samples(dataset), key=lambda sample: (sample.request[0], len(sample.history)))


def read_novelty_bits(dataset):
    """Return each event's novelty bits, sorted by user and position."""
    user_novelties = []
    for block in dataset.read(range(len(dataset.manifest.blocks))):
        users = get_column(block.users, "field:user_id").repeat(get_column(block.users, "events"))
        user_novelties += zip(users.tolist(), get_column(block.events, "novelty").tolist(), strict=True)
    return [novelty for _, novelty in sorted(user_novelties, key=lambda pair: pair[0])]


@pytest.mark.parametrize(
    ("name", "changes", "first_day", "noted_fields"),
    [
        ("qk-video", {}, None, ["video_category", "watching_times"]),
        ("taac-25", {}, "2023-10-02", []),
        ("taobao", {}, "2023-10-02", ["customer_id"]),
        ("merrec", {}, "2023-10-01", []),
        ("merrec", {"unit": 1}, "2023-10-01", []),
    ],
)
def test_import_reproduces_published_samples_of_each_layout(
    tmp_path, monkeypatch, name, changes, first_day, noted_fields
):
    monkeypatch.setattr(staging, "BATCH_VALUES", 5)
    monkeypatch.setattr(reader, "FILE_SPLIT_ROWS", 7)
    layout = LAYOUTS[name] | changes
    events = generate_layout_events(layout)
    dataset = import_dataset(write_triplet_directory(tmp_path / "source", layout, events), tmp_path / "blocks")
    manifest, schema = dataset.manifest, dataset.manifest.schema

    masks = list(layout["actions"].values())
    assert schema.actions == tuple(sorted(masks))
    for index, (sample, event) in enumerate(zip(read_sorted_samples(dataset), events, strict=True)):
        history = events[index - event["position"] : index]
        assert sample.history == [
            [*past_event["item"].values(), sorted(masks).index(masks[past_event["action"]]) + 1]
            for past_event in history
        ]
        assert sample.request == np.hstack(list(event["request"].values())).tolist()
        assert (sample.split, sample.target) == (event["split"], [*event["item"].values(), 0])
        assert sample.labels == get_label_bits(layout, event)
        assert sample.time == (event["seconds"] * 10**6 if layout["unit"] else event["position"])

    trained = {event["item"]["item_id"] for event in events if event["split"] == "train"}
    assert read_novelty_bits(dataset) == [
        NEW_USER * (event["request"]["user_id"] == 6) + NEW_ITEM * (event["item"]["item_id"] not in trained)
        for event in events
    ]
    assert [field.name for field in schema.context] == layout.get("context", [])
    assert [field.name for field in schema.user if field.per_event] == layout.get("per_event", [])
    assert (get_published_name(manifest.name), manifest.protocol, len(manifest.blocks)) == (name, "paper", 8)
    assert manifest.facts["items"] == len({event["item"]["item_id"] for event in events})
    assert manifest.facts["dates"].get("train", [None])[0] == first_day
    assert [note.split("'")[1] for note in manifest.facts["notes"]] == noted_fields
    assert not (tmp_path / "blocks" / "scratch").exists()


def test_import_of_reference_blocks_equals_preparation_of_their_raw_files(test_data, tmp_path):
    log = kuairand.build_log_spec(test_data / "block-triplets" / "raw")
    prepared = build_blocks(log, PreparationRules("paper"), tmp_path / "prepared", "test")
    dataset = import_dataset(test_data / "block-triplets" / "blocks", tmp_path / "imported")
    manifest, schema = dataset.manifest, dataset.manifest.schema
    assert schema == prepared.manifest.schema
    assert [(manifest.samples(split), manifest.count_positives(split)["is_click"]) for split in SPLITS] == [
        (342, 168),
        (32, 17),
        (45, 26),
    ]
    assert (manifest.facts["items"], manifest.facts["dates"]) == (67, prepared.manifest.facts["dates"])
    assert sum(len(sample.history) for sample in read_samples(dataset)) == 6991
    assert sum(novelty & NEW_ITEM > 0 for novelty in read_novelty_bits(dataset)) == 13

    code_mapping = set()
    for prepared_sample, imported_sample in zip(
        read_sorted_samples(prepared), read_sorted_samples(dataset), strict=True
    ):
        assert (prepared_sample.split, prepared_sample.time, prepared_sample.labels) == (
            imported_sample.split,
            imported_sample.time,
            imported_sample.labels,
        )

        code_mapping |= set(zip(schema.request_fields, prepared_sample.request, imported_sample.request, strict=True))
        for events in zip(
            [prepared_sample.target, *prepared_sample.history],
            [imported_sample.target, *imported_sample.history],
            strict=True,
        ):
            code_mapping |= set(zip(schema.event_fields, *events, strict=True))
    assert len(code_mapping) == len({(field, code) for field, code, _ in code_mapping})
    assert len(code_mapping) == len({(field, code) for field, _, code in code_mapping})
    assert all((prepared_code == 0) == (imported_code == 0) for _, prepared_code, imported_code in code_mapping)


def test_import_of_unknown_dataset_adds_note(tmp_path):
    layout = LAYOUTS["merrec"] | {"labels": ["paid"], "actions": {"exposure": 0, "paid": 1}, "per_event": ["plan"]}
    manifest = import_dataset(
        write_triplet_directory(tmp_path / "source", layout, generate_layout_events(layout)), tmp_path / "blocks"
    ).manifest
    assert (manifest.name, manifest.schema.user[1].per_event) == ("imported", True)
    assert "none of the paper's datasets" in manifest.facts["notes"][0]


def test_import_user_fraction_selects_nested_whole_users_and_scales_block_count(tmp_path, monkeypatch):
    monkeypatch.setattr(importer, "EVENTS_PER_BLOCK", 40)
    events = generate_layout_events(LAYOUTS["merrec"], user_count=200)
    source, user_sets = write_triplet_directory(tmp_path / "source", LAYOUTS["merrec"], events), []
    for fraction, block_count in ((0.2, 8), (0.6, 16)):
        dataset = import_dataset(source, tmp_path / str(fraction), user_fraction=fraction)
        users = [sample.request[0] for sample in read_sorted_samples(dataset)]
        assert users == [event["request"]["user_id"] for event in events if event["request"]["user_id"] in users]
        assert len(set(users)) == pytest.approx(200 * fraction, abs=15)
        assert len(dataset.manifest.blocks) == block_count
        user_sets.append(set(users))
    assert user_sets[0] < user_sets[1]
    for index, block in enumerate(dataset.read(range(16))):
        digests = [hashlib.md5(str(user).encode()).digest() for user in get_column(block.users, "field:user_id")]
        assert get_column(block.users, "hash").tolist() == [int.from_bytes(digest[:4], "little") for digest in digests]
        assert (assign_blocks(get_column(block.users, "hash"), 16) == index).all()
    with pytest.raises(UniRankError, match="No training sample"):
        import_dataset(source, tmp_path / "none", user_fraction=1e-9)


def build_value_corruption(table, name, change):
    """Return a function that applies `change` to the first value of the column `name` in a source's `table`."""

    def corrupt(source):
        path = source / table / "part-00000.parquet"
        rows = pq.read_table(path).to_pylist()
        rows[0][name] = change(rows[0][name])
        pq.write_table(pa.Table.from_pylist(rows), path)

    return corrupt


def build_metadata_corruption(old, new):
    return lambda source: (path := source / "meta_data.json").write_bytes(path.read_bytes().replace(old, new))


def delete_triplet(source):
    for path in source.glob("test/*/part-00001.parquet"):
        path.unlink()


def duplicate_sample(source):
    table = pq.read_table(path := source / "train/data/part-00000.parquet")
    pq.write_table(table.take([0, 0, *range(2, len(table))]), path)


def drop_column(source):
    pq.write_table(pq.read_table(path := source / "valid/data/part-00000.parquet").drop_columns("hour"), path)


def write_wrong_block_manifest(source):
    blocks = {"blocks": [{"block_id": 0, "rows": 99, "users": 1, "items": 1}]}
    (source / "block_manifest.json").write_text(json.dumps(dict.fromkeys(SPLITS, blocks)))


CORRUPTIONS_BY_MESSAGE = {
    "item_info/part-00001.parquet is missing": lambda source: (source / "train/item_info/part-00001.parquet").unlink(),
    "valid holds no block": lambda source: shutil.rmtree(source / "valid"),
    "test holds 5 samples, but meta_data.json lists 7": delete_triplet,
    "meta_data.json is missing": lambda source: (source / "meta_data.json").unlink(),
    "meta_data.json cannot be read": build_metadata_corruption(b"{", b"["),
    "no entry 'action_vocab'": build_metadata_corruption(b"action_vocab", b"actions"),
    "action 'tap' is not a combination of labels": build_metadata_corruption(b'"click"', b'"tap"'),
    "no valid vocab_size for '121'": build_metadata_corruption(b'"121"', b'"122"'),
    "block_manifest.json implies 99": write_wrong_block_manifest,
    "part-00000.parquet cannot be read": lambda source: (source / "test/data/part-00000.parquet").write_text("LFS"),
    "has no column 'hour'": drop_column,
    "a duplicate or missing event": duplicate_sample,
    "not the one in 'full_item_seq'": build_value_corruption("valid/data", "item_index", lambda index: index - 1),
    "not those in 'full_action_seq'": build_value_corruption("valid/data", "is_click", lambda label: 1 - label),
    "'is_click' that is null or not an integer": build_value_corruption("valid/data", "is_click", lambda _: 0.5),
    "'hour' that is null": build_value_corruption("valid/data", "hour", lambda _: None),
    "'hour' outside 0 to 8": build_value_corruption("valid/data", "hour", lambda _: 9),
    "past the end": build_value_corruption("valid/data", "seq_len", lambda _: 50),
    "gives user 1 several values of '103'": build_value_corruption("valid/data", "103", lambda _: 8),
    "several lengths in '106'": build_value_corruption("valid/data", "106", lambda codes: codes[1:]),
    "not a Unix time": build_value_corruption("valid/user_info", "full_timestamp_seq", lambda times: [5] * len(times)),
    "sequences differ in length": build_value_corruption("valid/user_info", "full_action_seq", lambda codes: codes[1:]),
}


@pytest.mark.parametrize("message", CORRUPTIONS_BY_MESSAGE)
def test_import_reports_corruption_and_writes_no_manifest(tmp_path, message):
    source = write_triplet_directory(
        tmp_path / "source", LAYOUTS["taac-25"], generate_layout_events(LAYOUTS["taac-25"])
    )
    CORRUPTIONS_BY_MESSAGE[message](source)
    with pytest.raises(UniRankError, match=message) as raised:
        import_dataset(source, tmp_path / "blocks")
    assert len(str(raised.value).splitlines()) == 2
    assert not (tmp_path / "blocks" / "manifest.json").exists()


def test_triplet_directory_is_detected_and_its_files_are_listed(tmp_path):
    source = write_triplet_directory(tmp_path / "source", LAYOUTS["merrec"], generate_layout_events(LAYOUTS["merrec"]))
    files = {path for path in source.rglob("*") if path.is_file()}
    (source / "train" / "data" / ".DS_Store").touch()
    assert {path.local_path for path in list_triplet_files(Location.from_path(source))} == files
    paths = (source, tmp_path, source / "meta_data.json", tmp_path / "absent")
    assert [is_triplet_directory(Location.from_path(path)) for path in paths] == [True, False, False, False]
