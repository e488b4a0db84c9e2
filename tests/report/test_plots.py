import re

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bladenet.report import plots
from bladenet.report.plots import CANVAS_SIZE, build_number_axis

IDENTITY_AXIS = build_number_axis(0, CANVAS_SIZE, "", integer_ticks=True)


@given(st.floats(0, 1e6), st.floats(1, 1e9), st.booleans())
def test_an_axis_holds_its_range_and_a_few_distinct_ticks(low, span, whole):
    axis = build_number_axis(low, low + span, "", integer_ticks=whole)
    assert axis.low <= low + 1e-6 and axis.high >= low + span - 1e-6
    assert 1 <= len({words for _, words in axis.labels}) == len(axis.labels) <= 7
    assert all(0 <= position <= 100 for position, _ in axis.labels)


def test_a_line_skips_nan_and_breaks_at_gaps():
    path = plots.draw_line(
        IDENTITY_AXIS, IDENTITY_AXIS, [0, 10, 20, 500, 510], [0, np.nan, 100, 200, 5000], 50
    )
    assert path == "M0 1000 20 900h0M500 800 510 0h0"
    assert (
        plots.draw_line(IDENTITY_AXIS, IDENTITY_AXIS, [1], [np.nan])
        == plots.draw_dots(IDENTITY_AXIS, IDENTITY_AXIS, [1], [np.nan])
        == ""
    )


def test_years_of_rows_make_short_paths_that_keep_a_single_alarm():
    rows = 10 * 365 * 144
    xs, ys = np.arange(rows), np.random.default_rng(0).uniform(0, CANVAS_SIZE, rows)
    x = build_number_axis(0, rows, "", integer_ticks=True)
    for path in (
        plots.draw_line(x, IDENTITY_AXIS, xs, ys),
        plots.draw_dots(x, IDENTITY_AXIS, xs, ys),
        plots.draw_spans(x, xs, 1),
    ):
        assert 0 < len(path) < 15_000
    lefts = re.findall(r"M(\d+)", plots.draw_spans(x, [rows // 2, rows - 1], 1))
    assert lefts == ["500", "997"]
