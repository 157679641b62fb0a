"""Small synthetic files in each dataset's documented raw format, with its quirks. No real files were available."""

import contextlib
import datetime
import gzip
import random
import tarfile
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from tests.datasets.logs import DAY, MAY_1, OUTCOME_TAB, Row, write_csv, write_kuairand_files
from unirank.datasets.pipeline.build import build_blocks
from unirank.datasets.sources import kuairand, merrec, qk_video, taac, taobao
from unirank.datasets.sources.custom import log as custom_log
from unirank.datasets.sources.custom.config import parse_log_config
from unirank.datasets.spec import PreparationRules
from unirank.storage import Location

SIDE_TABLE_IDS = range(12)
SPLIT_DATES = ("2022-05-03T00:00+08:00", "2022-05-04T00:00+08:00")


def write_qk_video(directory, rows):
    """Write `rows` in the given order, with `tab` as watching_times."""
    directory.mkdir(parents=True)
    header = "user_id,item_id,click,follow,like,share,video_category,watching_times,gender,age".split(",")  # noqa: SIM905
    lines = [
        [
            row.user,
            row.video,
            *(row.labels >> bit & 1 for bit in range(4)),
            ["0", "1", "\\N"][(row.video + row.tab) % 3],
            row.tab,
            row.user % 3,
            row.user % 8 or "",
        ]
        for row in rows
    ]
    write_csv(directory / "QK-video.csv", [header, *lines])
    return directory


def write_taac(directory, rows, single_file=False):
    """Write `rows` with `labels` modulo 3 as the action type, or null if `labels` is None."""
    sequences = {}
    for row in rows:
        action = row.labels and row.labels % 3
        event = {"item_id": row.video, "action_type": action, "timestamp": (MAY_1 + row.time) // 1000}
        sequences.setdefault(row.user, []).append(event)
    event_type = pa.struct({"item_id": pa.int64(), "action_type": pa.int32(), "timestamp": pa.int64()})
    list_values = [list(range(1, user + 1)) or None for user in SIDE_TABLE_IDS]
    tables = {
        "seq": {"user_id": pa.array(sequences, pa.int64()), "seq": pa.array(sequences.values(), pa.list_(event_type))},
        "user_feat": {"user_id": SIDE_TABLE_IDS, **dict.fromkeys(taac.USER_LIST_COLUMNS, list_values)}
        | {name: [user * 7 or None for user in SIDE_TABLE_IDS] for name in taac.USER_COLUMNS},
        "item_feat": {"item_id": SIDE_TABLE_IDS}
        | {name: [item * 10 or None for item in SIDE_TABLE_IDS] for name in taac.ITEM_COLUMNS},
    }
    for name, columns in tables.items():
        path = directory / (f"{name}.parquet" if single_file else f"{name}/part-00000-c000")
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path)
        (path.parent / "_SUCCESS").touch()
    return directory


def write_taobao(directory, rows, compressed=False):
    """Write `rows` as Taobao's tables. Ads 2k and 2k + 1 share a category and a brand. Ads 10 and 11 have no brand."""
    directory.mkdir(parents=True)

    def get_category_and_brand(ad):
        return [ad // 2, "NULL" if ad >= 10 else 500 + ad // 2]

    impressions = [
        [row.user, (MAY_1 + row.time) // 1000, row.video, f"43054{row.tab}_1007", 1 - row.labels % 2, row.labels % 2]
        for row in rows
        if row.tab != OUTCOME_TAB
    ]
    behaviours = [
        [row.user, (MAY_1 + row.time) // 1000, taobao.OUTCOMES[row.labels % 3], *get_category_and_brand(row.video)]
        for row in rows
        if row.tab == OUTCOME_TAB
    ]
    ads = [
        [ad, category, ad, ad % 3, brand, 9.5 * ad]
        for ad in SIDE_TABLE_IDS
        for category, brand in [get_category_and_brand(ad)]
    ]
    profiles = [[user, user, 1, 2, 3, user % 3 or "", 1, 0, f"{user % 4}.0"] for user in SIDE_TABLE_IDS]
    tables = {
        "raw_sample": [["user", "time_stamp", "adgroup_id", "pid", "nonclk", "clk"], *impressions],
        "ad_feature": [["adgroup_id", "cate_id", "campaign_id", "customer", "brand", "price"], *ads],
        "user_profile": [["userid", *taobao.PROFILE_COLUMNS[:-1], f"{taobao.PROFILE_COLUMNS[-1]} "], *profiles],
        "behavior_log": [
            ["user", "time_stamp", "btag", "cate", "brand"],
            [1, -2_140_000_000, "pv", 0, 500],
            *behaviours,
        ],
    }
    for name, lines in tables.items():
        write_csv(path := directory / f"{name}.csv", lines)
        if compressed and name == "ad_feature":
            (directory / f"{name}.csv.gz").write_bytes(gzip.compress(path.read_bytes()))
        elif compressed:
            with tarfile.open(directory / f"{name}.csv.tar.gz", "w:gz") as archive:
                archive.add(path, path.name)
        if compressed:
            path.unlink()
    return directory


def write_merrec(directory, rows):
    """Write `rows` with `labels` as the price of a view, and one session per user and day."""
    (directory / merrec.MONTH).mkdir(parents=True)
    event_types = [merrec.EVENT_TYPES[1 + row.labels % 5 if row.tab == OUTCOME_TAB else 0] for row in rows]
    table = pa.table(
        {
            "user_id": [row.user for row in rows],
            "stime": pa.array([(MAY_1 + row.time) * 1000 for row in rows], pa.timestamp("us")),
            "session_id": [f"{row.user}-{row.time // DAY}" for row in rows],
            "event_id": event_types,
            "item_id": [row.video for row in rows],
            "product_id": [f"{row.video}_{row.video % 2}" for row in rows],
            "price": [float(row.labels) for row in rows],
            "color": pa.array([["Red", None][row.video % 2] for row in rows], pa.string()),
            **{name: pa.array([row.video % 3 or None for row in rows], pa.float64()) for name in merrec.ATTRIBUTES},
        }
    )
    pq.write_table(table, directory / merrec.MONTH / "000000000000.parquet")
    return directory


def write_custom_log(directory, rows, **overrides):
    """Write a log with string ids, dates, a delayed and a partial label, a side table, and numeric and list fields."""
    directory.mkdir(parents=True)
    start = datetime.datetime.fromtimestamp(MAY_1 / 1000, datetime.UTC)
    events = [
        [
            f"u{row.user}",
            f"v{row.video}",
            start + datetime.timedelta(milliseconds=row.time),
            "purchase" if row.tab == OUTCOME_TAB else "view",
            row.labels & 1,
            row.labels >> 1 & 1,
            ["ios", "web", ""][row.tab],
            (row.time // 1000 + row.video) % 7 / 2,
            f"{row.video}|{row.tab}",
            "ab"[row.tab % 2],
        ]
        for row in rows
    ]
    header = ["who", "what", "when", "event", "clicked", "shared", "device", "price", "tags", "plan"]
    write_csv(directory / "events.csv", [header, *events])
    write_csv(
        directory / "items.csv",
        [["what", "genre", "year"], *([f"v{video}", "xy"[video % 2], 1990 + video] for video in SIDE_TABLE_IDS)],
    )
    config = {
        "events": "events.csv",
        "user": "who",
        "item": "what",
        "time": "when",
        "labels": {
            "click": "clicked",
            "share": {"column": "shared", "given": "click"},
            "buy": {"column": "event", "equals": "purchase", "within": "24h"},
        },
        "samples": {"column": "event", "equals": "view"},
        "context_fields": [{"column": "device", "trusted": True}],
        "user_fields": [{"column": "plan", "trusted": True}],
        "item_fields": ["genre", "year", {"column": "price", "trusted": True}, {"column": "tags", "type": "list"}],
        "item_table": "items.csv",
        "negatives": 0,
    }
    (directory / "log.yaml").write_text(yaml.safe_dump(config | overrides, sort_keys=False))
    return directory


def build_custom_log_spec(directory):
    """Return the `LogSpec` of the files that `write_custom_log` wrote."""
    return custom_log.build_log_spec(
        parse_log_config(Location.from_path(directory / "log.yaml")), Location.from_path(directory), "log", directory
    )


FORMATS = {
    "kuairand": (write_kuairand_files, kuairand.build_log_spec),
    "qk-video": (write_qk_video, qk_video.build_log_spec),
    "taac-25": (write_taac, taac.build_log_spec),
    "taobao": (write_taobao, taobao.build_log_spec),
    "merrec": (write_merrec, merrec.build_log_spec),
    "custom": (write_custom_log, build_custom_log_spec),
}


def build_rules(name, protocol, **rules):
    """Return rules for the format `name` that keep all users and split at `SPLIT_DATES`."""
    return PreparationRules(
        protocol, **{"min_user_events": 0, "split_dates": None if name == "qk-video" else SPLIT_DATES} | rules
    )


def skip_window_check():
    """Return a context in which a log is accepted although a split has no sample with a complete label window."""
    return mock.patch("unirank.datasets.pipeline.build.check_complete_windows")


def prepare_format(name, directory, rows, protocol="strict", *, check_windows=False, **rules):
    """Write `rows` in the format `name`, and return the dataset prepared from them.

    Unless `check_windows` is set, `rows` need not fill all three splits.
    """
    write_files, build_log_spec = FORMATS[name]
    log = build_log_spec(write_files(directory / "raw", rows))
    with contextlib.nullcontext() if check_windows else skip_window_check():
        return build_blocks(log, build_rules(name, protocol, **rules), directory / "blocks", "test")


def generate_rows(count, users=12, items=12, days=10, seed=0):
    """Return `count` random rows in time order, with timestamps on whole hours."""
    randrange = random.Random(seed).randrange
    rows = [
        Row(randrange(users), randrange(items), randrange(days * 24) * 3_600_000, randrange(64), randrange(3))
        for _ in range(count)
    ]
    return sorted(rows, key=lambda row: row.time)
