"""The known leaks of the reference toolkit's data. The paper protocol reproduces each, and the strict one has none."""

import numpy as np
import pytest

from tests.datasets.formats import prepare_format
from tests.datasets.logs import DAY, HOUR, OUTCOME_TAB, Row, get_action_tokens, get_field_code, read_samples
from unirank.data.blocks import get_column
from unirank.data.schema import SPLITS
from unirank.datasets.pipeline.build import build_blocks
from unirank.datasets.sources import kuairand
from unirank.datasets.spec import PreparationRules

pytestmark = [pytest.mark.usefixtures("one_block"), pytest.mark.parametrize("protocol", ["strict", "paper"])]

MINUTE, VALID_START, TEST_START = 60_000, 2 * DAY, 3 * DAY
CART, BUY = 0, 2  # Taobao's outcomes
LIKE, PURCHASE = 0, 4  # MerRec's
OOV_CODE = 1  # under the strict protocol


def select_expected(protocol, *, strict, paper):
    return strict if protocol == "strict" else paper


def test_taobao_action_token_leaks_target_label_under_paper(tmp_path, protocol):
    log = [
        Row(1, 2, 10 * HOUR),
        Row(1, 3, 10 * HOUR + 10 * MINUTE),
        Row(1, 2, 11 * HOUR, BUY, OUTCOME_TAB),
        Row(1, 5, 12 * HOUR),
    ]
    dataset = prepare_format("taobao", tmp_path, log, protocol)
    first, second, third = read_samples(dataset)
    assert first.labels == second.labels == [0, 0, 0, 1]
    assert get_action_tokens(dataset, second) == select_expected(protocol, strict=["exposure"], paper=["buy"])
    assert get_action_tokens(dataset, third) == ["buy", "buy"]


def test_taobao_label_crosses_splits_under_paper(tmp_path, protocol):
    log = [
        Row(1, 2, VALID_START - HOUR),
        Row(1, 2, VALID_START + HOUR),
        Row(1, 2, VALID_START + 2 * HOUR, CART, OUTCOME_TAB),
        Row(1, 5, TEST_START - 1000),
    ]
    dataset = prepare_format("taobao", tmp_path, log, protocol)
    training, validation, later = read_samples(dataset)
    assert [training.labels[1], validation.labels[1]] == select_expected(protocol, strict=[0, 1], paper=[1, 1])
    assert training.counted == [True, *[protocol == "paper"] * 3]
    assert get_action_tokens(dataset, later) == ["cart", "cart"]  # a token is not censored at the end of a split


def test_merrec_token_and_label_leak_test_purchase_under_paper(tmp_path, protocol):
    log = [Row(1, 1, 10 * HOUR), Row(1, 2, 11 * HOUR), Row(1, 1, TEST_START + HOUR, PURCHASE, OUTCOME_TAB)]
    dataset = prepare_format(
        "merrec", tmp_path, log, protocol, label_window=select_expected(protocol, strict=9e9, paper=None)
    )
    first, second = read_samples(dataset)
    assert get_action_tokens(dataset, second) == select_expected(protocol, strict=["exposure"], paper=["Purchase"])
    assert (first.split, first.labels[PURCHASE]) == ("train", select_expected(protocol, strict=0, paper=1))
    assert first.counted[PURCHASE] == (protocol == "paper")


def test_merrec_label_has_window_only_under_strict(tmp_path, protocol):
    log = [Row(1, 1, 0), Row(1, 2, 0), Row(1, 1, DAY, LIKE, OUTCOME_TAB), Row(1, 2, DAY + 1, LIKE, OUTCOME_TAB)]
    samples = read_samples(prepare_format("merrec", tmp_path, log, protocol))
    assert [sample.labels[LIKE] for sample in samples] == select_expected(protocol, strict=[1, 0], paper=[1, 1])


def test_merrec_labels_follow_time_order_not_row_order(tmp_path, protocol):
    log = [
        Row(1, 2, 6 * HOUR, LIKE, OUTCOME_TAB),
        Row(1, 1, 4 * HOUR),
        Row(1, 2, 5 * HOUR),
        Row(1, 1, HOUR, LIKE, OUTCOME_TAB),
    ]
    assert [sample.labels[LIKE] for sample in read_samples(prepare_format("merrec", tmp_path, log, protocol))] == [0, 1]


def test_merrec_session_code_leaks_later_events_under_paper(tmp_path, protocol):
    dataset = prepare_format(
        "merrec", tmp_path, [Row(1, 1, 0), Row(2, 2, 0), Row(2, 2, HOUR, LIKE, OUTCOME_TAB)], protocol
    )
    for field in ("session_id", "product_id"):
        codes = [get_field_code(dataset, sample, field) for sample in read_samples(dataset)]
        assert codes == select_expected(
            protocol, strict=[[], []] if field == "session_id" else [OOV_CODE] * 2, paper=[0, 1]
        )


def test_merrec_item_has_latest_price_under_paper(tmp_path, protocol):
    log = [
        Row(1, 1, 0, 60),
        Row(2, 1, TEST_START, 15),
        *(Row(3, item, 0, price) for item, price in enumerate((60, 15, 15), 2)),
    ]
    dataset = prepare_format("merrec", tmp_path, log, protocol)
    training, test, sixty, fifteen, _ = (
        get_field_code(dataset, sample, "price_bucket") for sample in read_samples(dataset)
    )
    assert sixty != fifteen
    assert (training, test) == (select_expected(protocol, strict=sixty, paper=fifteen), fifteen)


@pytest.mark.parametrize("name", ["kuairand", "taobao", "taac-25"])
def test_history_includes_simultaneous_and_duplicate_events_under_paper(tmp_path, protocol, name):
    log = [Row(1, 1, 0), Row(1, 2, HOUR, 1), Row(1, 2, HOUR, 1), Row(1, 3, HOUR), Row(1, 4, 2 * HOUR)]
    dataset = prepare_format(name, tmp_path, log, protocol)
    lengths = [len(sample.history) for sample in read_samples(dataset)]
    assert lengths == select_expected(protocol, strict=[0, 1, 1, 1, 4], paper=[0, 1, 2, 3, 4])
    assert dataset.manifest.facts["duplicate_rows"] == 1


def test_simulated_log_has_expected_history_lengths_and_untrained_codes(test_data, tmp_path, protocol):
    log = kuairand.build_log_spec(test_data / "block-triplets" / "raw")
    unfiltered_dataset = build_blocks(
        log, PreparationRules(protocol, min_user_events=0), tmp_path / "unfiltered", "test"
    )
    samples = read_samples(build_blocks(log, PreparationRules(protocol), tmp_path / "blocks", "test"))
    trained = {sample.target[0] for sample in samples if sample.split == "train"}
    untrained = [sample.target[0] for sample in samples if sample.target[0] not in trained]
    if protocol == "paper":
        assert (len(set(untrained)), len(untrained)) == (7, 13)
    else:
        assert set(untrained) == {OOV_CODE}
    block = next(unfiltered_dataset.read([0]))
    user_events = get_column(block.users, "events")
    lengths = np.array([len(sample.history) for sample in read_samples(unfiltered_dataset)])
    assert lengths[(user_events >= 10).repeat(user_events)].sum() == select_expected(protocol, strict=6738, paper=6991)


def test_vocabulary_depends_on_test_rows_under_paper(tmp_path, protocol):
    training, codes = [Row(1, 2, 0), Row(2, 4, 0), Row(2, 4, HOUR)], []
    for index, log in enumerate(([*training, Row(2, 3, TEST_START)], training)):
        dataset = prepare_format("taobao", tmp_path / str(index), log, protocol)
        codes.append(get_field_code(dataset, read_samples(dataset)[0], "cate_id"))
    assert codes == select_expected(protocol, strict=[OOV_CODE, OOV_CODE], paper=[3, 0])


def test_user_filter_depends_on_test_rows_under_paper(tmp_path, protocol):
    training = [Row(1, 2, 0), Row(2, 4, 0), Row(2, 4, HOUR)]
    with_row, without_row = (
        prepare_format("taobao", tmp_path / str(index), log, protocol, min_user_events=2).manifest.samples("train")
        for index, log in enumerate(([*training, Row(1, 3, TEST_START)], training))
    )
    assert (with_row, without_row) == select_expected(protocol, strict=(2, 2), paper=(3, 2))


def test_unseen_and_rare_items_share_oov_code_in_histories_under_strict(tmp_path, protocol):
    log = [
        Row(1, 1, 0),
        Row(1, 1, HOUR),
        Row(1, 2, 2 * HOUR),
        Row(1, 3, VALID_START),
        Row(1, 99, VALID_START + HOUR),
        Row(1, 1, TEST_START),
    ]
    last = read_samples(prepare_format("kuairand", tmp_path, log, protocol, min_user_events=1))[-1]
    assert [event[0] for event in last.history] == select_expected(
        protocol, strict=[2, 2, 1, 1, 1], paper=[1, 1, 2, 3, 4]
    )


def test_qk_video_has_watching_times_only_under_paper(tmp_path, protocol):
    dataset = prepare_format(
        "qk-video", tmp_path, [Row(1, 1, 0, 0, watch_count) for watch_count in (0, 3, 0, 3)], protocol
    )
    codes = [get_field_code(dataset, sample, "watching_times") for sample in read_samples(dataset)]
    assert codes == select_expected(protocol, strict=[[]] * 4, paper=[2, 3, 2, 3])
    assert any("postdate" in note and "final length" in note for note in dataset.manifest.facts["notes"])


def test_taac_user_filter_depends_on_test_clicks_under_paper(tmp_path, protocol):
    training = [Row(1, 1, 0, 1), Row(2, 1, 0), Row(2, 2, HOUR)]
    sample_counts = [
        prepare_format(
            "taac-25", tmp_path / str(action), [*training, Row(2, 3, TEST_START, action)], protocol
        ).manifest.samples("train")
        for action in (1, 0)
    ]
    assert sample_counts == select_expected(protocol, strict=[3, 3], paper=[3, 1])


def test_taac_drops_days_after_last_conversion_under_strict(tmp_path, protocol):
    log = [Row(1, item, day * DAY, item * (day < 10)) for day in range(12) for item in range(3)]
    manifest = prepare_format("taac-25", tmp_path, log, protocol, split_dates=None).manifest
    assert [manifest.samples(split) // 3 for split in SPLITS] == select_expected(
        protocol, strict=[8, 1, 1], paper=[8, 1, 3]
    )
    assert manifest.count_positives("test")["is_conversion"] == 1
    assert manifest.facts["dropped"] == select_expected(
        protocol, strict={"after the last 'is_conversion'": 6}, paper={}
    )


def test_taac_drops_unlabelled_days_with_explicit_split_dates(tmp_path, protocol):
    log = [Row(1, item, day * DAY, item * (day < 5)) for day in range(8) for item in range(3)]
    assert prepare_format("taac-25", tmp_path, log, protocol).manifest.samples("test") == select_expected(
        protocol, strict=6, paper=15
    )
