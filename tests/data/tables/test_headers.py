"""Which row names the columns, among titles, settings, labels and units."""

import numpy as np
import pytest

from table_files import START, VALUES, format_rows, list_channels, write_files
from tsdiff_edge.data.load import load_recordings
from tsdiff_runtime import TsdiffError
from tsdiff_runtime.io.tables.observed import read_observed


def test_header_rows_with_labels_name_the_columns_to_their_right(tmp_path):
    header = "Title:\tgear\nLegend\tX\tY\nOn/Off\tON\tON\nVolts/Unit\t1\t1\n\t\nData\t\n"
    data = load_recordings(write_files(tmp_path, {"a.txt": header + format_rows("{a}\t{b}\t")}))
    assert list_channels(data) == ["X", "Y"]
    np.testing.assert_array_equal(data.values, VALUES)


def test_header_row_names_the_header(tmp_path):
    path = write_files(
        tmp_path, {"a.csv": "Pump 7\ntime,a,b\nstamp,inlet,outlet\n" + format_rows("{t},{a},{b}")}
    )
    data = load_recordings(path, header_row=2)
    assert list_channels(data) == ["a", "b"]
    np.testing.assert_array_equal(read_observed(path, data.schema)[0].values, VALUES)
    with pytest.raises(TsdiffError, match="--header-row 500 is empty"):
        load_recordings(path, header_row=500)


@pytest.mark.parametrize(
    ("preamble", "pattern"),
    [
        (
            "#\tPlot\t0\tLevel\tred\tyes\n#\tPlot\t1\tFlow\tblue\tyes\n#\tRows\t96\n",
            "{i}\t{t}\t{a}\t{b}",
        ),
        ("[Input]\nKind =level\nSpan =10 m\n[Rows]\n96\n", "{t}   {a}   {b}"),
    ],
    ids=["wider than the data", "narrower than the data"],
)
def test_rows_of_settings_are_not_a_header(tmp_path, preamble, pattern):
    data = load_recordings(write_files(tmp_path, {"a.txt": preamble + format_rows(pattern)}))
    assert list_channels(data) == ["column_3", "column_4"]
    assert data.start_times.tolist() == [START]
    np.testing.assert_array_equal(data.values, VALUES)


def test_empty_brackets_leave_no_space_in_a_name(tmp_path):
    text = "time,a (),b\n" + format_rows("{t},{a},{b}")
    assert list_channels(load_recordings(write_files(tmp_path, {"a.csv": text}))) == ["a", "b"]


@pytest.mark.parametrize(
    ("top_rows", "pattern", "expected"),
    [
        ("Operator,QA\ntime,T\n", "{t},{a}", ["T"]),
        (",a,b\nTime,°C,bar\n", "{t},{a},{b}", ["a [°C]", "b [bar]"]),
        ("Time,a,b\ns,mm,mm\n", "{i},{a},{b}", ["a [mm]", "b [mm]"]),
        (",P1,P2\ntime,Temp,Temp\n", "{t},{a},{b}", ["P1 Temp", "P2 Temp"]),
        ("time,101,102\n", "{i},{a},{b}", ["101", "102"]),
        ("# Written by the rig in hall two\n# a b\n", "{a} {b}", ["a", "b"]),
        ("no,time,#1(V),#2(V)\n", "{i},{t},{a},{b}", ["#1 [V]", "#2 [V]"]),
        ("       Hi  Low\nDate Time Temp Temp\n", "{t} {a} {b}", ["Temp 1", "Temp 2"]),
        ('time,"Temp, °F","Temp, °F"\n', "{t},{a},{b}", ["Temp 1 [°F]", "Temp 2 [°F]"]),
        ("Details,,Values\na,time,b\n", "{a},{t},{b}", ["a", "b"]),
        ("Site,North\n\na,b\n", "{a},{b}", ["a", "b"]),
        ("Setting,1\n" * 300 + "time,a,b\n", "{t},{a},{b}", ["a", "b"]),
    ],
)
def test_the_only_row_that_fits_is_the_header(tmp_path, top_rows, pattern, expected):
    data = load_recordings(write_files(tmp_path, {"a.txt": top_rows + format_rows(pattern)}))
    assert list_channels(data) == expected
    np.testing.assert_array_equal(data.values, VALUES[:, : len(expected)])


def test_a_word_in_the_first_row_of_data_is_a_missing_value(tmp_path):
    data = load_recordings(write_files(tmp_path, {"a.csv": "a,b\nShutdown,4.5\n" + format_rows("{a},{b}")}))
    assert data.values[0, 1] == 4.5
