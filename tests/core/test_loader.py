from hypothesis import given
from hypothesis import strategies as st

from tests.support import SCHEMA
from unirank.data.loader import load_round_buffers
from unirank.data.sampling import Schedule
from unirank.training.hardware import CPU


@given(round_index=st.integers(0, 4), skip_fraction=st.floats(0, 1), run_length=st.integers(1, 5))
def test_load_round_buffers_does_not_read_skipped_buffers(random_dataset, round_index, skip_fraction, run_length):
    schedule, requested_blocks = Schedule(random_dataset.manifest.blocks, 0, 32, run_length=run_length), []

    def load_rows(skip_rows):
        buffers = load_round_buffers(
            schedule,
            round_index,
            0,
            lambda indices: requested_blocks.append(indices) or random_dataset.read(indices),
            SCHEMA,
            CPU,
            skip_rows,
        )
        return [row for _, positions in buffers for row in positions.tolist()]

    all_rows = load_rows(0)
    skip_rows = round(skip_fraction * len(all_rows))
    assert load_rows(skip_rows) == all_rows[skip_rows:]
    assert len(requested_blocks[1]) == 10 - 5 * (2 * skip_rows // len(all_rows))
