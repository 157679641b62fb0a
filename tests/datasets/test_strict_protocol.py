"""The two properties that define the strict protocol, for every raw format."""

import json
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.datasets.formats import FORMATS, build_rules, prepare_format, skip_window_check
from tests.datasets.logs import DAY, HOUR, OUTCOME_TAB, Row, read_samples
from unirank.data.blocks import Dataset, Manifest
from unirank.datasets.pipeline import scratch
from unirank.datasets.pipeline.build import assemble_blocks
from unirank.datasets.pipeline.codebook import CODEBOOK_DIRECTORY
from unirank.datasets.pipeline.encoding import encode_block
from unirank.datasets.pipeline.runner import run_in_threads
from unirank.datasets.pipeline.splits import allocate_split_sizes
from unirank.datasets.pipeline.staging import stage_log
from unirank.datasets.pipeline.vocabulary import fit_codebook
from unirank.storage import Location

pytestmark = pytest.mark.usefixtures("one_block")

VALID_START = 2 * DAY
TARGET_ITEM = 9  # shares its category and brand with item 8
BASE_ROWS = [Row(0, item, -HOUR, 1) for item in range(4)]  # these match the side tables, and keep one user


def build_row_strategy(earliest, latest, **size_limits):
    """Return a strategy for lists of rows. Times are coarse and ids few, to give ties, duplicates and rare values."""
    time = st.integers(-(-earliest // (8 * HOUR)), latest // (8 * HOUR)).map(lambda slot: slot * 8 * HOUR)
    return st.lists(
        st.builds(Row, st.integers(4, 5), st.integers(5, 8), time, st.integers(0, 63), st.integers(0, 2)), **size_limits
    )


def generate_target_inputs(name, logs, protocol):
    """Yield the target's inputs in each of `logs`, all encoded with the codebook of the first."""
    (write_files, build_log_spec), rules, codebook = FORMATS[name], build_rules(name, protocol), None
    with tempfile.TemporaryDirectory() as directory, skip_window_check():
        blocks_directory = Location.from_path(directory)
        for index, events in enumerate(logs):
            log = rules.apply_to(build_log_spec(write_files(Path(directory) / f"raw-{index}", events)))
            staged_log = stage_log(log, rules, blocks_directory / str(index), run_in_threads)
            context, _ = assemble_blocks(staged_log, rules, blocks_directory / str(index))
            side_files = {role: staged_log.get_files(role) for role in ("users", "items")}
            codebook = codebook or fit_codebook(context, side_files, blocks_directory / CODEBOOK_DIRECTORY, 1)[0]
            counts = encode_block(context, codebook, 0, blocks_directory, 1).counts
            samples = read_samples(Dataset(blocks_directory, Manifest(name, protocol, "", codebook.schema, [counts])))
            items = scratch.read_table(context.get_file("samples", 0))["item"].to_pylist()
            sample = samples[[str(item).lstrip("v") for item in items].index(str(TARGET_ITEM))]
            yield sample.request, sample.target, sample.history


def generate_original_and_perturbed_inputs(name, log, target, future, protocol):
    """Yield the target's inputs in `log`; then with its labels flipped, and `future` as all rows from its time on."""
    past, remaining = [row for row in log if row.time < target.time], [row for row in log if row.time >= target.time]
    flipped = target if name == "merrec" else target._replace(labels=target.labels ^ 63)  # for MerRec, it is a price
    if name == "qk-video":  # row order is time order, and the target's `watching_times` is also an outcome
        flipped = flipped._replace(tab=flipped.tab + 3)
        return generate_target_inputs(
            name, ([*BASE_ROWS, *past, target, *remaining], [*BASE_ROWS, *past, flipped, *future]), protocol
        )
    # TAAC-25 drops the test days after its last conversion. A later conversion by another user keeps the target.
    base_rows = [*BASE_ROWS, Row(0, 0, 5 * DAY, 2)] if name == "taac-25" else BASE_ROWS
    return generate_target_inputs(name, ([*base_rows, *log, target], [*base_rows, *future, *past, flipped]), protocol)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=6)
@given(
    log=build_row_strategy(0, 4 * DAY, min_size=25, max_size=40), slot=st.sampled_from([4, 2, 6, 9, 11]), data=st.data()
)
def test_strict_inputs_are_independent_of_rows_from_target_time_on(name, log, slot, data):
    target = Row(4, TARGET_ITEM, slot * 8 * HOUR, data.draw(st.integers(0, 63)))
    future = data.draw(build_row_strategy(target.time, target.time + DAY, max_size=12))
    original, perturbed = generate_original_and_perturbed_inputs(name, log, target, future, "strict")
    assert original == perturbed


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("protocol", ["strict", "paper"])
def test_only_paper_inputs_depend_on_rows_from_target_time_on(name, protocol):
    log = [Row(4, 8, 0, 1), Row(4, 7, 0, 1), Row(4, 5, HOUR, 1), Row(4, 8, 2 * HOUR, 2, OUTCOME_TAB)]
    original, perturbed = generate_original_and_perturbed_inputs(name, log, Row(4, TARGET_ITEM, HOUR, 1), [], protocol)
    assert (original == perturbed) == (protocol == "strict")


def prepare_training_state(name, log, protocol):
    """Return the training samples, schema, codebook tables and bucket edges of `log`."""
    with tempfile.TemporaryDirectory() as directory:
        dataset = prepare_format(name, Path(directory), log, protocol, min_user_events=0 if name == "custom" else 3)
        codebook_directory = dataset.directory.local_path / CODEBOOK_DIRECTORY
        codebook = {
            path.name: sorted(map(str, pq.read_table(path).to_pylist()))
            for path in codebook_directory.glob("*.parquet")
        }
        edges = json.loads((codebook_directory / "codebook.json").read_text())["edges"]
        training = [sample for sample in read_samples(dataset) if sample.split == "train"]
        return training, dataset.manifest.schema, codebook, edges


def build_logs_with_different_endings(name, training, later_rows, other_rows):
    """Return two logs with the same training period, followed by `later_rows` and by `other_rows` respectively."""
    if name != "qk-video":
        return [[*ending[::2], *BASE_ROWS, *training, *ending[1::2]] for ending in (later_rows, other_rows)]
    # The split depends on each user's row count, so both logs must have the same counts.
    log, changed_log = [*BASE_ROWS, *training, *later_rows], []
    for index, row in enumerate(log):
        earlier_count, total_count = (sum(event.user == row.user for event in events) for events in (log[:index], log))
        is_training = total_count < 3 or earlier_count < allocate_split_sizes(total_count)[0]
        changed_log.append(row if is_training else other_rows[index % len(other_rows)]._replace(user=row.user))
    return log, changed_log


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=5)
@given(
    training=build_row_strategy(0, VALID_START - 1, min_size=12, max_size=25),
    later_rows=build_row_strategy(VALID_START, 4 * DAY, min_size=8, max_size=20),
    other_rows=build_row_strategy(VALID_START, 3 * DAY, min_size=3, max_size=20),
)
def test_strict_training_data_is_independent_of_later_rows(name, training, later_rows, other_rows):
    original_log, changed_log = build_logs_with_different_endings(name, training, later_rows, other_rows)
    assert prepare_training_state(name, original_log, "strict") == prepare_training_state(name, changed_log, "strict")


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("protocol", ["strict", "paper"])
def test_only_paper_training_data_depends_on_later_rows(name, protocol):
    training = [Row(4, 5 + hour % 3, VALID_START - hour * HOUR, 1) for hour in range(8, 0, -1)]
    later_rows = [Row(4, 5, VALID_START, 1), Row(4, 5, VALID_START, 2, OUTCOME_TAB)]
    original_log, changed_log = build_logs_with_different_endings(
        name, training, later_rows, [Row(4, 11, VALID_START + HOUR, 1)] * 2
    )
    original, changed = (prepare_training_state(name, log, protocol) for log in (original_log, changed_log))
    assert (original == changed) == (protocol == "strict")
