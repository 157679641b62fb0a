"""QK-Video, TAAC-25, Taobao and MerRec: their construction rules and quirks."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.datasets.formats import FORMATS, build_rules, generate_rows, prepare_format, write_taac, write_taobao
from tests.datasets.logs import DAY, HOUR, OUTCOME_TAB, Row, get_field_code, read_samples
from unirank.data.published import PUBLISHED_SCHEMAS
from unirank.data.schema import SPLITS
from unirank.datasets.pipeline.build import build_blocks
from unirank.datasets.readers import reader
from unirank.datasets.sources import taac, taobao
from unirank.datasets.spec import PublishedCounts

pytestmark = pytest.mark.usefixtures("one_block")


def summarize_schema(schema):
    groups = [[(field.name, field.slots) for field in group] for group in (schema.user, schema.context, schema.item)]
    return groups, schema.task_names, schema.actions


@pytest.mark.parametrize("name", PUBLISHED_SCHEMAS)
def test_paper_protocol_yields_published_schema_and_accounts_for_every_row(tmp_path, name):
    manifest = prepare_format(
        name, tmp_path, [*generate_rows(150, users=6), Row(7, 1, 0)], "paper", min_user_events=10
    ).manifest
    assert summarize_schema(manifest.schema) == summarize_schema(PUBLISHED_SCHEMAS[name])
    sample_count, dropped_count = sum(map(manifest.samples, SPLITS)), sum(manifest.facts["dropped"].values())
    assert sample_count + dropped_count == manifest.facts["raw_rows"] > sample_count > 0


def test_qk_video_splits_each_user_in_row_order_and_freezes_item_category(tmp_path):
    log = [Row(user, item % 6, 0, item, int(item > 11)) for item in range(14) for user in (10, 2)]
    dataset = prepare_format("qk-video", tmp_path, log + [Row(3, 9, 0)] * 9, "paper", min_user_events=None)
    samples = read_samples(dataset)[:14]
    assert [sample.split for sample in samples] == ["train"] * 11 + ["valid"] * 2 + ["test"]
    assert [sum(bit << index for index, bit in enumerate(sample.labels)) for sample in samples] == list(range(14))
    categories = [get_field_code(dataset, sample, "video_category") for sample in samples]
    assert categories[:6] == [3, 4, 4, 2, 3, 4]  # '0', '1' and '\N' are 2, 3 and 4; items 0 and 1 changed at the end
    assert dataset.manifest.facts["dropped"] == {"users with fewer than 10 events": 9}
    assert any("row order" in note for note in dataset.manifest.facts["notes"])


def test_taac_keeps_raw_values_truncates_lists_and_breaks_ties_by_item(tmp_path):
    log = [
        Row(7, 5, 0, 2),
        Row(7, 3, 0, 1),
        Row(7, 5, HOUR),
        Row(7, 4, HOUR, None),
        Row(7, 99, 2 * HOUR),
        Row(2, 3, 0, 1),
    ]
    dataset = prepare_format("taac-25", tmp_path, log, "paper")
    other_user_sample, *samples = read_samples(dataset)
    assert [sample.labels for sample in samples] == [[1, 0], [1, 1], [0, 0], [0, 0]]
    assert [get_field_code(dataset, sample, "100") for sample in samples] == [30, 50, 50, 0]
    assert [get_field_code(dataset, sample, "106") for sample in (other_user_sample, samples[0])] == [
        [1, 2, 0, 0, 0],
        [1, 2, 3, 4, 5],
    ]
    assert [get_field_code(dataset, sample, "103") for sample in (other_user_sample, samples[0])] == [
        0,
        49,
    ]  # user 2 is rare
    assert {field.name: field.size for field in dataset.manifest.schema.item}["100"] == 51
    assert dataset.manifest.facts["dropped"] == {"no action type": 1}


@pytest.mark.parametrize(
    ("name", "write_files", "build_log_spec"),
    [
        ("taac-25", lambda *arguments: write_taac(*arguments, single_file=True), taac.build_log_spec),
        ("taobao", lambda *arguments: write_taobao(*arguments, compressed=True), taobao.build_log_spec),
    ],
)
def test_alternative_file_layout_yields_same_samples(tmp_path, name, write_files, build_log_spec):
    alternative_dataset = build_blocks(
        build_log_spec(write_files(tmp_path / "other", generate_rows(80))),
        build_rules(name, "strict"),
        tmp_path / "b",
        "",
    )
    assert read_samples(alternative_dataset) == read_samples(prepare_format(name, tmp_path, generate_rows(80)))


@settings(max_examples=8)
@given(st.integers(0, 1000), st.sampled_from(["strict", "paper"]))
def test_taobao_labels_match_brute_force_reference(tmp_path_factory, seed, protocol):
    log = [
        row._replace(time=row.time // (6 * HOUR) * 6 * HOUR) for row in generate_rows(120, users=2, days=4, seed=seed)
    ]
    expected, last_time = [], max(row.time for row in log if row.tab != OUTCOME_TAB or row.video < 10)
    for impression in sorted((row for row in log if row.tab != OUTCOME_TAB), key=lambda row: (row.user, row.time)):
        is_strict_training = protocol == "strict" and impression.time < 2 * DAY
        is_complete = protocol == "paper" or impression.time + DAY <= (2 * DAY if is_strict_training else last_time)
        outcome_types = {
            row.labels % 3
            for row in log
            if (row.tab, row.user, row.video // 2) == (OUTCOME_TAB, impression.user, impression.video // 2)
            and impression.time <= row.time <= impression.time + DAY
            and (row.time < 2 * DAY or not is_strict_training)
            and impression.video < 10
        }
        labels = [impression.labels % 2, *(int(outcome_type in outcome_types) for outcome_type in range(3))]
        expected.append((labels, [True, *[is_complete] * 3]))
    samples = read_samples(prepare_format("taobao", tmp_path_factory.mktemp("taobao"), log, protocol))
    assert [(sample.labels, sample.counted) for sample in samples] == expected


def test_taobao_paper_protocol_encodes_null_rare_and_unused_values(tmp_path):
    dataset = prepare_format(
        "taobao", tmp_path, [Row(3, 10, 0), Row(3, 0, 1000), Row(3, 0, 2000), Row(50, 2, 0)], "paper"
    )
    samples = read_samples(dataset)
    assert [get_field_code(dataset, sample, "brand") for sample in samples] == [
        1,
        2,
        2,
        0,
    ]  # NULL, twice, and seen once
    assert [get_field_code(dataset, sample, "pvalue_level") for sample in samples] == [1] * 4  # empty, and no profile
    assert {field.name: field.size for field in dataset.manifest.schema.item}[
        "brand"
    ] == 2 + 4  # including unused brands


def test_merrec_keeps_first_view_and_counts_all_events_in_user_filter(tmp_path):
    log = [
        Row(1, 1, HOUR, 7),
        Row(1, 1, 0, 300),
        Row(1, 1, 2 * HOUR, 1, OUTCOME_TAB),
        Row(1, 2, 0, 0, OUTCOME_TAB),
        Row(2, 1, 0),
    ]
    dataset = prepare_format("merrec", tmp_path, log, "paper", min_user_events=4)
    [sample] = read_samples(dataset)
    assert (sample.time % 10**9, sample.labels) == (400 * 10**6, [0, 1, 0, 0, 0])
    assert dataset.manifest.facts["dropped"] == {
        "not ranked: outcomes only": 2,
        "a repeat of an item": 1,
        "users with fewer than 4 events": 1,
    }


@pytest.mark.parametrize("name", FORMATS)
def test_samples_are_independent_of_file_split_and_block_sizes(tmp_path, monkeypatch, name):
    expected = read_samples(prepare_format(name, tmp_path / "single", generate_rows(100)))
    monkeypatch.setattr(reader, "FILE_SPLIT_BYTES", 1500)
    monkeypatch.setattr(reader, "FILE_SPLIT_ROWS", 30)
    monkeypatch.setattr(reader, "_BATCH_ROWS", 20)
    monkeypatch.setattr("unirank.datasets.pipeline.scratch.SLICE_BATCH_ROWS", 7)
    monkeypatch.setattr("unirank.datasets.pipeline.build.MIN_BLOCKS", 3)
    assert sorted(read_samples(prepare_format(name, tmp_path / "split", generate_rows(100)))) == sorted(expected)


@pytest.mark.parametrize(
    ("published", "expected_note"),
    [
        (PublishedCounts(3, 2, 2, 2, 3), "The counts equal the paper's."),
        (PublishedCounts(4, 2, 2, 3), "The counts differ from the paper's: samples 3 against 4; longest 2 against 3."),
        (PublishedCounts(1000, 2, 2, 2), "This is not the full release: the paper has 1,000 samples."),
    ],
)
def test_manifest_notes_compare_counts_with_published_counts(tmp_path, published, expected_note):
    log = taobao.build_log_spec(write_taobao(tmp_path / "raw", [Row(1, 1, 0), Row(1, 2, 0), Row(2, 1, 0)]))
    dataset = build_blocks(
        dataclasses.replace(log, published=published), build_rules("", "paper"), tmp_path / "blocks", ""
    )
    assert dataset.manifest.facts["notes"][-1] == expected_note
