import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from unirank.data.blocks import BlockCounts
from unirank.data.sampling import ROUND_COUNT, ROUND_ENDS, Schedule


def build_schedule(row_counts, **options):
    blocks = [BlockCounts(1, count, {"train": count, "valid": 0, "test": 0}, {}) for count in row_counts]
    return Schedule(blocks, **{"seed": 0, "batch_size": 8} | options)


def list_samples(schedule, round_index, rank):
    """Return the (block, row) pairs that worker `rank` trains on in round `round_index`, in order."""
    samples = []
    for blocks in schedule.get_buffer_blocks(round_index, rank):
        rows = [(block, row) for block in blocks for row in range(schedule.blocks[block].samples["train"])]
        samples += [rows[index] for index in schedule.get_sample_order(round_index, blocks)]
    return samples


@given(st.lists(st.integers(0, 90), min_size=1, max_size=20), st.integers(1, 4), st.integers(1, 40), st.integers(1, 9))
def test_schedule_covers_every_row_once_in_even_steps(row_counts, world_size, batch_size, run_length):
    schedule = build_schedule(row_counts, world_size=world_size, batch_size=batch_size, run_length=run_length)
    samples = []
    for round_index in range(ROUND_COUNT):
        samples_by_rank = [list_samples(schedule, round_index, rank) for rank in range(world_size)]
        step_sizes = schedule.get_step_sizes(round_index)
        assert step_sizes.sum(0).tolist() == [len(rank_samples) for rank_samples in samples_by_rank]
        if len(step_sizes):
            batch_sizes = step_sizes.sum(1)
            assert 1 <= batch_sizes.min() <= batch_sizes.max() <= min(batch_size, batch_sizes.min() + 1)
        samples += [sample for rank_samples in samples_by_rank for sample in rank_samples]
        assert len(samples) == sum(int(count * ROUND_ENDS[round_index]) for count in row_counts)
    assert sorted(samples) == [(block, row) for block, count in enumerate(row_counts) for row in range(count)]


def test_round_rows_do_not_depend_on_world_size():
    one_worker, two_workers = build_schedule([70, 50, 90]), build_schedule([70, 50, 90], world_size=2)
    for round_index in range(ROUND_COUNT):
        assert sorted(list_samples(one_worker, round_index, 0)) == sorted(
            list_samples(two_workers, round_index, 0) + list_samples(two_workers, round_index, 1)
        )


def test_first_round_samples_all_blocks_and_times_uniformly():
    blocks, rows = np.array(list_samples(build_schedule([16_000] * 4), 0, 0)).T
    assert np.bincount(blocks).tolist() == [1000] * 4
    assert (np.abs(np.bincount(rows // 2000) - 500) < 80).all()
    assert len(set(blocks[:40])) == 4


def test_shuffle_keeps_runs_contiguous_and_depends_on_seed():
    rows = np.array(list_samples(build_schedule([640, 640], run_length=4), ROUND_COUNT - 1, 0))[:, 1].reshape(-1, 4)
    assert (rows - rows[:, :1] == np.arange(4)).all()
    assert (
        list_samples(build_schedule([640]), 2, 0)
        == list_samples(build_schedule([640]), 2, 0)
        != list_samples(build_schedule([640], seed=1), 2, 0)
    )
