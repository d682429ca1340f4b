"""Which column is the time, and which others are no sensors because they follow it."""

import numpy as np
import pandas as pd
import pytest

from table_files import INDICES, ROW_COUNT, TIMES, VALUES, A, format_rows, list_channels, write_files
from tsdiff_edge.data.load import load_recordings
from tsdiff_runtime import TsdiffError


def test_elapsed_time_beside_uneven_dates_is_no_sensor():
    seconds = np.cumsum(np.random.default_rng(0).choice([2, 10, 30], ROW_COUNT))
    frame = pd.DataFrame(
        {"Test (Sec)": seconds, "a": A, "DPt Time": TIMES[0] + pd.to_timedelta(seconds, "s")}
    )
    assert list_channels(load_recordings(frame)) == ["a"]


@pytest.mark.parametrize(
    "text",
    [
        "Test (Sec),Step (Sec),a,b\n"
        + format_rows("{s},{step_time},{a},{b}", s=INDICES, step_time=INDICES % 40),
        "Time,Total,a,b\n" + format_rows("0:00:{step_time:02},{t:%X},{a},{b}", "1s", step_time=INDICES % 40),
    ],
    ids=["seconds", "durations"],
)
def test_a_time_that_restarts_at_each_step_does_not_split_the_recording(tmp_path, text):
    data = load_recordings(write_files(tmp_path, {"a.csv": text}))
    assert data.bounds.tolist() == [0, ROW_COUNT]
    assert data.schema.sample_rate == 1
    np.testing.assert_array_equal(data.values, VALUES)


def test_an_increasing_first_column_with_a_time_unit_is_the_time(tmp_path):
    elapsed = np.cumsum(np.random.default_rng(0).uniform(0.5, 1.5, ROW_COUNT)).round(3)
    text = "Tid (s),a,b\n" + format_rows("{elapsed},{a},{b}", elapsed=elapsed)
    assert list_channels(load_recordings(write_files(tmp_path, {"a.csv": text}))) == ["a", "b"]


def test_times_in_an_unknown_format_are_refused(tmp_path):
    with pytest.raises(TsdiffError, match="--date-format"):
        load_recordings(write_files(tmp_path, {"a.csv": "when,a\n" + format_rows("{t:%Y day %j %X},{a}")}))


def test_a_time_that_shares_its_cell_with_values_is_refused_with_the_cause(tmp_path):
    text = format_rows('m[mi++]="{t:%d.%m.%y %X}|{i};{a};{b}|{i};{a}"')
    with pytest.raises(TsdiffError, match=r"a time and more values in one cell.*one separator"):
        load_recordings(write_files(tmp_path, {"min_day.js": text}))
