"""KuaiRand: parity with the reference toolkit, file discovery, malformed logs and fingerprints."""

import json
import shutil

import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.datasets.logs import DAY, HOUR, LOG_FILE_NAME, Row, prepare_kuairand, read_samples, write_kuairand_files
from unirank.data.schema import SPLITS
from unirank.datasets.fingerprints import compute_fingerprint
from unirank.datasets.pipeline.build import build_blocks
from unirank.datasets.pipeline.runner import run_in_threads
from unirank.datasets.pipeline.splits import allocate_split_sizes
from unirank.datasets.sources import kuairand
from unirank.datasets.spec import PreparationRules
from unirank.errors import UniRankError

EVENTS = [Row(user, (user + day) % 6, day * DAY + user, day * 7 % 64) for user in range(3) for day in range(10)]


def build_dataset(raw_directory, directory, protocol="strict", **rules):
    return build_blocks(kuairand.build_log_spec(raw_directory), PreparationRules(protocol, **rules), directory, "test")


def test_real_sample_counts_match_reference_toolkit(test_data, tmp_path):
    manifest = build_dataset(test_data / "kuairand-pure-sample", tmp_path / "blocks", "paper").manifest
    assert [manifest.samples(split) for split in SPLITS] == [125_772, 18_519, 10_435]
    assert sum(block.users for block in manifest.blocks) == 8571
    [log] = (test_data / "kuairand-pure-sample").glob("data/log_*")
    rows = pd.read_csv(log, usecols=["user_id", "video_id", "time_ms", "tab", *kuairand.LABELS])
    assert (manifest.facts["raw_rows"], manifest.facts["duplicate_rows"]) == (228_329, rows.duplicated().sum())
    assert manifest.facts["dates"]["train"] == ["2022-04-24", "2022-05-05"]


def test_paper_samples_match_reference_toolkit_up_to_code_permutation(test_data, tmp_path):
    directory = test_data / "block-triplets"
    dataset = build_dataset(directory / "raw", tmp_path / "blocks", "paper")
    schema, metadata = dataset.manifest.schema, json.loads((directory / "blocks" / "meta_data.json").read_text())
    assert all(
        field.size == metadata["vocab_size"][field.name] for field in schema.request_fields + schema.event_fields
    )

    reference_samples = []
    for path in directory.glob("blocks/*/data/*.parquet"):
        users, items = (
            pq.read_table(path.parents[1] / table_name / path.name).to_pylist()
            for table_name in ("user_info", "item_info")
        )
        items = {item["item_index"]: [item[field.name] for field in schema.item] for item in items}
        for row in pq.read_table(path).to_pylist():
            [user] = [user for user in users if user["user_index"] == row["user_index"]]
            events = [
                [*items[item], action]
                for item, action in zip(user["full_item_seq"], user["full_action_seq"], strict=True)
            ]
            request, labels = (
                [row[field.name] for field in schema.request_fields],
                [row[task] for task in schema.task_names],
            )
            reference_samples.append(
                (path.parents[1].name, request, [*items[row["item_index"]], 0], events[: row["seq_len"]], labels)
            )
    reference_samples.sort(key=lambda sample: (sample[1][0], len(sample[3])))
    actual_samples = sorted(read_samples(dataset), key=lambda sample: (sample.request[0], len(sample.history)))

    assert len(actual_samples) == 419
    code_pairs = set()
    for sample, (split, request, target, history, labels) in zip(actual_samples, reference_samples, strict=True):
        assert (sample.split, sample.labels) == (split, labels)
        code_pairs |= set(zip(schema.request_fields, sample.request, request, strict=True))
        for event, reference_event in zip([sample.target, *sample.history], [target, *history], strict=True):
            code_pairs |= set(zip(schema.event_fields, event, reference_event, strict=True))
    assert (
        len(code_pairs)
        == len({(field, code) for field, code, _ in code_pairs})
        == len({(field, reference_code) for field, _, reference_code in code_pairs})
    )
    assert all((code == 0) == (reference_code == 0) for _, code, reference_code in code_pairs)


@pytest.mark.parametrize(
    ("unit_count", "expected_sizes"),
    [
        (3, [1, 1, 1]),
        (8, [6, 1, 1]),
        (14, [11, 2, 1]),
        (16, [13, 2, 1]),
        (17, [13, 2, 2]),
        (31, [25, 3, 3]),
        (32, [26, 3, 3]),
    ],
)
def test_allocate_split_sizes_matches_expected_sizes(unit_count, expected_sizes):
    assert allocate_split_sizes(unit_count) == expected_sizes


@given(st.integers(3, 10_000))
def test_allocate_split_sizes_uses_every_unit_and_leaves_no_split_empty(unit_count):
    assert sum(allocate_split_sizes(unit_count)) == unit_count
    assert min(allocate_split_sizes(unit_count)) >= 1


def test_splits_and_calendar_fields_use_beijing_time(tmp_path):
    before_midnight, after_midnight = read_samples(
        prepare_kuairand(tmp_path, [Row(1, 1, 2 * DAY - 1)] * 2 + [Row(1, 1, 2 * DAY)] * 2, "paper")
    )[1:3]
    assert (before_midnight.split, before_midnight.request[-3:]) == ("train", [1, 1, 24])  # Monday, May 2, 23:59
    assert (after_midnight.split, after_midnight.request[-3:]) == ("valid", [2, 1, 1])


def test_user_fraction_selects_nested_subsets_of_complete_users(tmp_path):
    raw_directory = write_kuairand_files(
        tmp_path / "raw", [Row(user, 1, day * DAY + user) for user in range(200) for day in range(3)], 200
    )
    datasets = [
        build_dataset(raw_directory, tmp_path / str(fraction), user_fraction=fraction, min_user_events=0)
        for fraction in (0.2, 0.6)
    ]
    smaller_subset, larger_subset = ({sample.time for sample in read_samples(dataset)} for dataset in datasets)
    assert smaller_subset < larger_subset
    assert (
        len(smaller_subset) == 3 * len({time // 1000 % HOUR for time in smaller_subset}) == pytest.approx(120, abs=40)
    )


CSV_VARIANTS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "upper case and spaces": lambda text: text.upper().replace(",", ", "),
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "title": lambda text: "Export of May\n\n" + text,
    "padded title": lambda text: "Export" + "," * 9 + "\n" + text,
    "empty rows": lambda text: text.replace("\n1,", "\n\n" + "," * 9 + "\n1,") + "\n\n",
    "boolean strings and decimals": lambda text: text.replace(",0,1\n", ",FALSE,1.0\n"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_yield_same_samples(tmp_path, variant):
    baseline_directory, variant_directory = (
        write_kuairand_files(tmp_path / "clean", EVENTS),
        write_kuairand_files(tmp_path / "it's [other]*", EVENTS),
    )
    (variant_directory / LOG_FILE_NAME).write_bytes(
        CSV_VARIANTS[variant]((baseline_directory / LOG_FILE_NAME).read_text()).encode()
    )
    assert (variant_directory / LOG_FILE_NAME).read_bytes() != (baseline_directory / LOG_FILE_NAME).read_bytes()
    expected = read_samples(build_dataset(baseline_directory, tmp_path / "a", min_user_events=0))
    assert read_samples(build_dataset(variant_directory, tmp_path / "b's [1]", min_user_events=0)) == expected
    assert len(expected) == len(EVENTS)


@pytest.mark.parametrize(
    ("corrupt_text", "message"),
    [
        (lambda text: text[:-8], "line 31 has 7 columns, expected 10"),
        (lambda text: text[:-2], "column 'tab' has a missing value"),
        (lambda text: text.replace("is_like", "liked"), "has no column 'is_like'"),
        (lambda text: text.replace("is_like", "is_click"), "more than one column 'is_click'"),
        (lambda text: text.replace("1651334400000", "1.65133E+12"), "'time_ms' must contain full-precision timestamps"),
        (lambda text: text.replace("1651334400000", "165133"), "'time_ms' must contain dates or Unix timestamps"),
        (lambda text: text.replace(",0,1\n", ",2,1\n"), "'long_view' must contain 0 or 1, but a row has '2'"),
        (lambda text: "", "has no header"),
        (lambda text: text.splitlines()[0], "no rows in"),
        (lambda text: "\n".join(text.splitlines()[:3]), "covers only 2 hour"),
        (lambda text: "\n".join(text.splitlines()[:6]), "No user has 10 events"),
    ],
)
def test_build_blocks_reports_malformed_log_and_leaves_no_output(tmp_path, corrupt_text, message):
    raw_directory = write_kuairand_files(tmp_path / "raw", EVENTS)
    (raw_directory / LOG_FILE_NAME).write_text(corrupt_text((raw_directory / LOG_FILE_NAME).read_text()))
    with pytest.raises(UniRankError, match=message) as error:
        build_dataset(raw_directory, tmp_path / "blocks")
    assert len(str(error.value).splitlines()) <= 2
    assert [path.name for path in tmp_path.iterdir()] == ["raw"]


def test_interrupted_build_blocks_leaves_no_output(tmp_path):
    def interrupt_last_stage(stage, tasks):
        results = run_in_threads(stage, tasks)
        if stage == "Writing blocks":
            raise KeyboardInterrupt
        return results

    log = kuairand.build_log_spec(write_kuairand_files(tmp_path / "raw", EVENTS))
    with pytest.raises(KeyboardInterrupt):
        build_blocks(log, PreparationRules(min_user_events=0), tmp_path / "blocks", "test", interrupt_last_stage)
    assert [path.name for path in tmp_path.iterdir()] == ["raw"]


def test_fingerprint_depends_on_contents_and_rules_but_not_paths(tmp_path):
    def get_fingerprint(raw_directory, **rules):
        return compute_fingerprint(
            kuairand.build_log_spec(raw_directory), PreparationRules(**rules), tmp_path / "cache"
        )

    raw_directory = write_kuairand_files(tmp_path / "raw", EVENTS)
    original = get_fingerprint(raw_directory)
    assert get_fingerprint(shutil.copytree(raw_directory, tmp_path / "copy")) == original
    assert (
        len(
            {
                original,
                get_fingerprint(raw_directory, protocol="paper"),
                get_fingerprint(raw_directory, user_fraction=0.5),
            }
        )
        == 3
    )
    (raw_directory / LOG_FILE_NAME).write_text((raw_directory / LOG_FILE_NAME).read_text().replace(",1\n", ",2\n"))
    assert get_fingerprint(raw_directory) != original


def test_build_log_spec_finds_release_or_reports_why_not(tmp_path):
    data_directory = write_kuairand_files(tmp_path / "KuaiRand-Pure" / "data", EVENTS)
    (data_directory / "video_features_statistic_pure.csv").write_text("never read")
    assert [
        len(kuairand.build_log_spec(raw_directory).files)
        for raw_directory in (tmp_path, data_directory.parent, data_directory)
    ] == [3, 3, 3]
    with pytest.raises(UniRankError, match="no KuaiRand files such as log_standard_4_22_to_5_08_1k"):
        kuairand.build_log_spec(data_directory, "1k")
    shutil.copy(data_directory / LOG_FILE_NAME, data_directory / LOG_FILE_NAME.replace("pure", "1k"))
    with pytest.raises(UniRankError, match="several KuaiRand releases"):
        kuairand.build_log_spec(data_directory)
    with pytest.raises(UniRankError, match=r"lacks user_features_1k\.csv"):
        kuairand.build_log_spec(data_directory, "1k")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("log_random_4_22_to_5_08_pure.csv.gz", "would not be read"),
        ("log_random_4_22_to_5_08_pure (1).csv", "would not be read"),
        ("log_standard_4_08_to_4_21_pure_part2.csv", "lacks log_standard_4_08_to_4_21_pure_part1"),
    ],
)
def test_build_log_spec_rejects_misnamed_or_incomplete_log(tmp_path, name, message):
    raw_directory = write_kuairand_files(tmp_path / "raw", EVENTS)
    shutil.copy(raw_directory / LOG_FILE_NAME, raw_directory / name)
    with pytest.raises(UniRankError, match=message):
        kuairand.build_log_spec(raw_directory)


def test_build_blocks_rejects_side_table_without_matching_keys(tmp_path):
    video_file = write_kuairand_files(tmp_path / "raw", EVENTS) / "video_features_basic_pure.csv"
    video_file.write_text(video_file.read_text().splitlines()[0])
    with pytest.raises(UniRankError, match="no row for any of the log's items"):
        build_dataset(video_file.parent, tmp_path / "blocks", min_user_events=0)
