from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bladenet.data.windows import Windows, find_segment_starts
from tests.data.samples import make_series


def make_index_windows(seconds):
    """Return windows whose only input is the row index."""
    record = replace(make_series(rows=len(seconds)), seconds=np.array(seconds, dtype=float))
    return Windows.from_record(record, np.arange(len(seconds), dtype=np.float32)[:, None])


def test_a_gap_is_more_than_three_median_steps():
    seconds = np.array([0, 10, 20, 50, 60, 70, 101, 111], dtype=float)
    assert find_segment_starts(seconds).tolist() == [0, 0, 0, 0, 0, 0, 6, 6]
    spreadsheet_days = 45_000 + seconds / 1440
    assert find_segment_starts(spreadsheet_days).tolist() == [0, 0, 0, 0, 0, 0, 6, 6]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(3, 20), min_size=1, max_size=5), st.integers(2, 12))
def test_a_window_holds_the_latest_rows_of_its_segment(stretches, length):
    positions = [
        (number, offset) for number, rows in enumerate(stretches) for offset in range(rows)
    ]
    windows = make_index_windows([1000 * number + offset for number, offset in positions])
    batch = windows.build_batch(np.arange(len(positions)), length)[:, :, 0]
    for row, (_, offset) in enumerate(positions):
        assert batch[row].tolist() == [row - min(back, offset) for back in reversed(range(length))]


def test_a_window_never_spans_two_records():
    joined = Windows.concatenate_parts(
        [make_index_windows([0, 1, 2]), make_index_windows([3, 4, 5])]
    )
    assert joined.build_batch(np.array([4]), 4).ravel().tolist() == [0, 0, 0, 1]


def test_the_oldest_rows_are_selected_by_time_across_records():
    joined = Windows.concatenate_parts(
        [make_index_windows([5, 6, 7]), make_index_windows([1, 2, 9])]
    )
    assert joined.seconds[joined.mask_oldest_rows(0.5)].tolist() == [5, 1, 2]
    assert joined.seconds[joined.mask_oldest_rows(0.0)].tolist() == [1]
    assert joined.mask_oldest_rows(1.0).all()
