"""Wrong readings, which verification must reject however they were proposed."""

import re

import numpy as np
import pandas as pd
import pytest

from table_files import (
    INDICES,
    ROW_COUNT,
    START,
    TIMES,
    VALUES,
    A,
    B,
    format_rows,
    list_channels,
    write_files,
)
from tsdiff_edge.data.load import load_recordings
from tsdiff_runtime import TsdiffError
from tsdiff_runtime.data_settings import DataSettings
from tsdiff_runtime.io.tables.frames import read_frame
from tsdiff_runtime.io.tables.header_verification import verify_header
from tsdiff_runtime.io.tables.reader import read_table
from tsdiff_runtime.io.tables.table import TableRun
from tsdiff_runtime.io.tables.top_rows import Header, TopRows


def read_as_sensors(frame, corrupt=lambda table, column: None):
    """Read the frame with every column but the time as a sensor. `corrupt` gets the last one."""

    def load_cells(options):
        table = read_frame(frame, "frame", options)
        table.runs, table.run_indices = [TableRun()], np.zeros(ROW_COUNT, np.int32)
        return table

    def assign_roles(table, options):
        for column in table.columns:
            column.role = "sensor"
        corrupt(table, column)

    return read_table(load_cells, DataSettings(), assign_roles)


def test_copies_are_refused_within_a_file_and_noted_among_files(tmp_path):
    frame = pd.DataFrame({"a": A, "b": B})
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        frame.to_excel(book, sheet_name="first", index=False)
        frame.to_excel(book, sheet_name="copy", index=False)
    with pytest.raises(TsdiffError, match=r"hold the same data.*--table"):
        load_recordings(tmp_path / "a.xlsx")
    directory = tmp_path / "files"
    directory.mkdir()
    write_files(directory, dict.fromkeys(("1.csv", "2.csv"), frame.to_csv(index=False)))
    assert "1.csv and 2.csv hold the same data" in " ".join(load_recordings(directory).notes)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda table, column: table.frame.pop(column), "b is neither used nor listed"),
        (
            lambda table, column: table.set_values(column, A),
            re.escape(f"but its cells {B.min()} to {B.max()}"),
        ),
    ],
)
def test_a_reading_that_contradicts_the_file_is_not_returned(corrupt, message):
    with pytest.raises(TsdiffError, match=message):
        read_as_sensors(pd.DataFrame({"time": TIMES, "a": A, "b": B}), corrupt)


# The rows above the data, the data, and the index of a row that is wrongly proposed as the header.
WRONG_HEADERS = {
    "data types": (",a,b\n,Counter,Analog\n", "{t},{a},{b}", 1, "may be in row 1 .* or in row 2"),
    "units": ("time,a,b\ns,V,V\n", "{i},{a},{b}", 1, "row 1 names the columns, and not row 2"),
    "keys and values": (
        "Name,a,Name,b\nPort,851,Port,851\nUnit,(None),Unit,(None)\nGain,1,Gain,1\n",
        "{i},{a},{i},{b}",
        2,
        "row 1 names the columns",
    ),
    "wide settings": (
        "#,Plot,0,Level,red,yes\n#,Rows,96\n",
        "{i},{t},{a},{b}",
        0,
        "more fields than the data",
    ),
    "settings of the same width": ("#,Plot,0,Level\n#,Rows,96\n", "{i},{t},{a},{b}", 0, "rows of settings"),
    "narrow settings": ("Kind,level\n", "{t},{a},{b}", 0, "fewer fields than the data"),
    "a date of export": ("Start time,2026-04-01\n", "{t},{a}", 0, "holds a date"),
    "numeric codes as data": ("", "12,{a},{b}", None, "unlike the rows below"),
    "names as a title": ("a,b\n", "{a},{b}", None, "may be the header"),
}


@pytest.mark.parametrize("name", WRONG_HEADERS)
def test_a_wrong_header_is_rejected(name):
    top_rows, pattern, index, message = WRONG_HEADERS[name]
    text = (top_rows or "900,7001,7002\n") + format_rows(pattern)
    top = TopRows([line.split(",") for line in text.splitlines()])
    headings = [""] * top.width if index is None else top.rows[index]
    with pytest.raises(TsdiffError, match=message):
        verify_header("a.csv", top, Header(headings, [], top_rows.count("\n"), index))


@pytest.mark.parametrize(
    "clock",
    [TIMES.minute, TIMES.hour, START + 1800 * INDICES + 3600, 0.5 * INDICES, (INDICES / 48).round(3)],
    ids=["minutes", "hours", "Unix time", "elapsed hours", "rounded days"],
)
def test_a_clock_that_is_proposed_as_a_sensor_is_left_out(clock):
    table = read_as_sensors(pd.DataFrame({"time": TIMES, "a": A, "x": clock, "mode": INDICES // 40}))
    assert [column.name for column in table.columns] == ["a", "mode"]
    assert table.other_columns["x"].startswith("left out: follows the time")


def test_minutes_beside_an_hour_are_left_out_without_a_time_column():
    minutes = 500 + INDICES // 4
    frame = pd.DataFrame({"Hour": minutes // 60, "Min": minutes % 60, "mode": INDICES // 20, "a": A})
    assert list_channels(load_recordings(frame)) == ["mode", "a"]
    assert list_channels(load_recordings(frame.assign(Min=A.round()))) == ["Min", "mode", "a"]


def test_dates_and_times_in_digits_are_no_sensors(tmp_path):
    data = load_recordings(write_files(tmp_path, {"a.txt": format_rows("{t:%Y%m%d %H%M} {a} {b}")}))
    np.testing.assert_array_equal(data.values, VALUES)


def test_text_that_differs_on_every_row_is_no_condition():
    frame = pd.DataFrame({"a": A[:20], "since": [f"0h {minute}m" for minute in range(20)]})
    assert load_recordings(frame).schema.conditions == ()


def test_units_of_measure_are_not_machines(tmp_path):
    text = "Time,Unit,Value\n" + format_rows("{t},°C,{a}\n{t},bar,{b}")
    with pytest.raises(TsdiffError, match=r"Unit holds units of measure.*--tag-column Unit"):
        load_recordings(write_files(tmp_path, {"a.csv": text}))
