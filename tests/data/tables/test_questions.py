"""Files that allow several readings are refused, with options that were tried first."""

import shlex

import numpy as np
import pandas as pd
import pytest

from table_files import INDICES, ROW_COUNT, TIMES, VALUES, A, format_rows, list_channels, write_files
from tsdiff_edge.data.load import load_for_model, load_recordings
from tsdiff_runtime import TsdiffError
from tsdiff_runtime.io.tables.observed import read_observed


def follow_advice(path, error):
    """Return the reading for each set of options that the refusal gives."""
    readings = []
    for words in map(shlex.split, str(error).rpartition("Give ")[2].split(" or ")):
        keys = [flag[2:].replace("-", "_") for flag in words[::2]]
        values = [int(value) if value.isdigit() else value for value in words[1::2]]
        readings.append(load_recordings(path, **dict(zip(keys, values, strict=True))))
    return readings


# Two series of similar values, which may be two tags or two machines.
AMBIGUOUS = {
    "files": {
        "a.csv": "Time,Value\n" + format_rows("{t},{a}"),
        "b.csv": "Time,Value\n" + format_rows("{t},{c}", c=A[::-1]),
    },
    "text": {"a.csv": "time,source,value\n" + format_rows("{t},x,{a}\n{t},y,{c}", c=A[::-1])},
    "numbers": {
        "a.csv": "Stamp,Register,Volume,Unit\n" + format_rows("{t},1,{a},kWh\n{t},2,{c},kWh", c=A[::-1])
    },
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_an_ambiguous_layout_is_refused_with_options_that_work(tmp_path, name):
    path = write_files(tmp_path, AMBIGUOUS[name])
    with pytest.raises(TsdiffError, match=r"Give --tag-column .* or --run-column") as refusal:
        load_recordings(path)
    as_tags, as_machines = follow_advice(path, refusal.value)
    np.testing.assert_array_equal(as_tags.values, np.float32([A, A[::-1]]).T)
    np.testing.assert_array_equal(as_machines.values.ravel(), np.float32([A, A[::-1]]).ravel())


def test_tag_ids_without_a_header_are_not_one_channel(tmp_path):
    path = write_files(tmp_path, {"a.csv": format_rows("7,{t},{a},128") + format_rows("8,{t},{b},128")})
    with pytest.raises(TsdiffError, match="Give --tag-column column_1 --value-column column_3 or --run-col"):
        load_recordings(path)
    data = load_recordings(path, tag_column="column_1", value_column="column_3")
    np.testing.assert_array_equal(data.values, VALUES)


def test_resampling_is_not_advised_for_a_resampled_table(tmp_path):
    text = "time,tag,value\n" + format_rows("{t},a,{a}") + "".join(f"{t},b,4\n" for t in TIMES[-20:])
    with pytest.raises(TsdiffError, match=r"--drop 'b'\.$"):
        load_recordings(write_files(tmp_path, {"a.csv": text}))


def test_advice_that_fails_is_not_given(tmp_path):
    text = "time,line no,a,b\n" + format_rows("{t},1,{a},{b}\n{t},2,{b},{a}")
    with pytest.raises(TsdiffError, match=r"Give --run-column 'line no'$"):
        load_recordings(write_files(tmp_path, {"a.csv": text}))
    # Read with the month first, these dates have a time that the zone skips.
    text = "time,a\n" + "".join(
        f"03/{month}/2025 02:{minute:02},1.{minute}\n" for month in ("09", "10") for minute in range(30)
    )
    with pytest.raises(TsdiffError, match=r"day or the month first\. Give --date-order dmy$"):
        load_recordings(write_files(tmp_path, {"a.csv": text}), timezone="America/Chicago")


def test_two_rows_of_names_are_a_question_that_a_model_answers(tmp_path, get_metadata):
    header = ",Serial 7,Serial 7\n,a,b\n,Counter,Analog\ndd/MM/yyyy hh:mm,kWh,kW\n"
    path = write_files(tmp_path, {"a.csv": header + format_rows("{t:%d/%m/%Y %H:%M},{a},{b}")})
    with pytest.raises(TsdiffError, match=r"row 2 \(a, b\) or in row 3 \(Counter, Analog\)") as refusal:
        load_recordings(path)
    upper, lower = follow_advice(path, refusal.value)
    assert list_channels(upper) == ["a [kWh]", "b [kW]"]
    assert list_channels(lower) == ["Counter [kWh]", "Analog [kW]"]
    # A model from before --header-row has only its channels' names.
    metadata = get_metadata(lower.with_schema(data_settings={}))
    np.testing.assert_array_equal(load_for_model(path, metadata).values, VALUES)
    np.testing.assert_array_equal(read_observed(path, metadata.schema)[0].values, VALUES)


def test_a_first_row_of_codes_is_a_question(tmp_path):
    path = write_files(tmp_path, {"a.txt": "900,7001,7002\n" + format_rows("12,{a},{b}")})
    with pytest.raises(TsdiffError, match=r"Give --header-row 1 or --header-row 0$") as refusal:
        load_recordings(path)
    as_header, as_data = follow_advice(path, refusal.value)
    assert list_channels(as_header) == ["900", "7001", "7002"]
    assert len(as_data.values) == ROW_COUNT + 1
    assert len(read_observed(path, as_data.schema)[0].values) == ROW_COUNT + 1


def test_a_rising_first_column_without_a_time_unit_is_a_question(tmp_path):
    elapsed = np.cumsum(np.random.default_rng(0).uniform(0.5, 1.5, ROW_COUNT)).round(3)
    path = write_files(tmp_path, {"a.csv": "Tid (mS),a\n" + format_rows("{elapsed},{a}", elapsed=elapsed)})
    with pytest.raises(TsdiffError, match=r"--sample-rate\. Give --time-column Tid$") as refusal:
        load_recordings(path)
    assert list_channels(*follow_advice(path, refusal.value)) == ["a"]
    assert list_channels(load_recordings(path, sample_rate=1)) == ["Tid [mS]", "a"]


def test_a_single_ambiguous_date_is_a_question(tmp_path, get_metadata):
    path = write_files(tmp_path, {"a.csv": "time,a\n" + format_rows("8/4/2026 {t:%X},{a}", "1min")})
    with pytest.raises(TsdiffError, match="Give --date-order dmy or --date-order mdy") as refusal:
        load_recordings(path)
    april, august = follow_advice(path, refusal.value)
    assert april.start_times.tolist() == [pd.Timestamp("2026-04-08 06:00").timestamp()]
    assert august.start_times.tolist() == [pd.Timestamp("2026-08-04 06:00").timestamp()]
    # A model that stores no date order still reads its own training file.
    reloaded = load_for_model(path, get_metadata(april.with_schema(data_settings={}, layout=None)))
    assert "is assumed to have the day first" in " ".join(reloaded.notes)


def test_one_daily_file_settles_the_date_order_of_the_others(tmp_path):
    files = {
        f"{day}.csv": "time,a\n" + format_rows(f"8/{day}/2026 {{t:%X}},{{c}}", "1min", c=A + day)
        for day in (12, 13)
    }
    data = load_recordings(write_files(tmp_path, files))
    assert data.start_times.tolist() == [pd.Timestamp(2026, 8, day, 6).timestamp() for day in (12, 13)]


def test_a_time_of_day_in_digits_is_a_question(tmp_path):
    text = "Time,a,count\n" + format_rows("{t:%H%M%S},{a},{count}", "2s", count=101_010 + INDICES**2 % 7)
    path = write_files(tmp_path, {"a.csv": text})
    with pytest.raises(TsdiffError, match=r"skips 60 to 99.*Give --date-format %H%M%S$") as refusal:
        load_recordings(path)
    (data,) = follow_advice(path, refusal.value)
    assert data.schema.sample_rate == 0.5
    assert list_channels(data) == ["a", "count"]
