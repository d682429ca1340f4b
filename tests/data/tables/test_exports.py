"""Exports whose layout is easy to misread: long, nested, split over files, or a row per day."""

import json

import numpy as np
import pandas as pd
import pytest

from support import run_cli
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
from tsdiff_edge.data.load import load_for_model, load_recordings
from tsdiff_runtime.io.tables.observed import read_observed

NESTED_RECORDS = format_rows(",,{i},{a},{b},{t}").replace("\n,,49,", "\n,2,Hold,0:08:20,3.5,\n,,49,")
TWINCAT_HEADER = (
    "Name;rig;\n\nName;a;Name;b\nData-Type;REAL32;Data-Type;REAL32\nPort;851;Port;851\n"
    "Unit;V (Voltage);Unit;(None)\nUnit Offset;0;Unit Offset;0\n\n"
)
# The text, the channels, and the step in seconds. Each holds VALUES from START.
EXPORTS = {
    "Home Assistant": (
        "entity_id,state,last_changed\n"
        + format_rows("s.a,{a},{t:%FT%XZ}")
        + format_rows("s.b,{b},{t:%FT%XZ}"),
        ["s.a", "s.b"],
        1800,
    ),
    "Ignition's tall table": (
        "path,value,quality,timestamp\n" + format_rows("[site]A,{a},Good,{t}\n[site]B,{b},Good,{t}"),
        ["[site]A", "[site]B"],
        1800,
    ),
    "Ignition's tall table in another order": (
        "value,quality,timestamp,path\n" + format_rows("{a},Good,{t},A\n{b},Good,{t},B"),
        ["A", "B"],
        1800,
    ),
    "tags under an unknown heading": (
        "when,what,value\n" + format_rows("{t},a,{a}\n{t},b,{b}"),
        ["a", "b"],
        1800,
    ),
    "backfilled quality": (
        "time,tag,value,quality\n"
        + format_rows("{t},a,{a},{q}\n{t},b,{b},192", q=np.where(INDICES < 60, 203, 192)),
        ["a", "b"],
        1800,
    ),
    "extra rows": (
        "DateTime,a,b\n"
        + format_rows(
            "{s},{a},{b}{extra}",
            s=START + 10 * INDICES,
            extra=[f"\n{START + 10 * i + 2e-4},1,1" * (i % 3 == 2) for i in INDICES.tolist()],
        ),
        ["a", "b"],
        10,
    ),
    "nested records": (
        "Cycle ID,Charged(mAh),Drawn(mAh),Yield(%),Loss(mWh),Fade(%)\n,Step ID,Step Name,Duration,Start(V),\n"
        ",,Record ID,Voltage(V),Current(mA),Clock\n1,1900.5,1880.2,98.9,80.3,0.4\n,1,Hold,0:08:20,3.5,\n"
        + NESTED_RECORDS,
        ["Voltage [V]", "Current [mA]"],
        1800,
    ),
    "start and end times": (
        "From (date);From (time);Until (date);Until (time);a;b\n"
        + format_rows("{t:%d/%m/%Y;%X};{u:%d/%m/%Y;%X};{a};{b}"),
        ["a", "b"],
        1800,
    ),
    "end and start times": (
        "Until (time);Until (date);From (time);From (date);a;b\n"
        + format_rows("{u:%X;%F};{t:%X;%F};{a};{b}"),
        ["a", "b"],
        1800,
    ),
    "FactoryTalk": (
        ";Date,Time,Millitm,Marker,a,Sts_00,b,Sts_01\n"
        + format_rows(
            "{t:%m/%d/%Y,%X},{ms},{marker},{a},,{b},",
            "250ms",
            ms=INDICES % 4 * 250,
            marker=["B", *[""] * 94, "E"],
        ),
        ["a", "b"],
        0.25,
    ),
    "unnamed milliseconds": (
        "time,part,a,b\n" + format_rows("{t:%F %X},{ms},{a},{b}", "250ms", ms=INDICES % 4 * 250),
        ["a", "b"],
        0.25,
    ),
    "Java's dates": ("t_stamp,a,b\n" + format_rows("{t:%a %b %d %X} CET {t:%Y},{a},{b}"), ["a", "b"], 1800),
    "R's row names": ('"date","a","b"\n' + format_rows('"{i}","{t}",{a},{b}'), ["a", "b"], 1800),
    "long preamble": (
        f"[Setup]\n{json.dumps([{'kind': 'charge', 'to': 'full'}] * 90)}\n[Data]\nTime,a (A),b (V)\n"
        + format_rows("{t},{a},{b}"),
        ["a [A]", "b [V]"],
        1800,
    ),
    "Studio 5000": (
        'Sample Period:,"20" ms\nStart Time:,2026/03/16,06:00:00;000\nHeader:,"Date","Time","a","b"\n'
        + format_rows("Data,{t:%Y/%m/%d,%X};{ms:03},{a},{b}", "20ms", ms=INDICES % 50 * 20),
        ["a", "b"],
        0.02,
    ),
    "JSON Lines": (
        format_rows('{{"time": "{t:%FT%X}", "a": {a}, "b": {b}, "synthetic": true}}'),
        ["a", "b"],
        1800,
    ),
    "nested JSON Lines": (
        format_rows('{{"time": "{t}", "data": {{"a": {a}, "b": {b}}}}}'),
        ["data.a", "data.b"],
        1800,
    ),
    "units in cells": (
        "Time,a,b\n"
        + format_rows("{t},{a} °C,{power}", power=[f"{b} W" if b < 4 else f"{b / 1000:.5f} kW" for b in B]),
        ["a [°C]", "b [W]"],
        1800,
    ),
    "tag ids beside tag names": (
        "TagId,TagName,Time,Value\n" + format_rows("7,a,{t},{a}\n3,b,{t},{b}"),
        ["a", "b"],
        1800,
    ),
    "LI-COR": (
        "Model:\tX\nDATAH\tNANOSECONDS\tDATE\tTIME\ta\tb\tCHK\nDATAU\tnsecs\tdate\ttime\tppm\tkPa\tCHK\n"
        + format_rows("DATA\t{code}\t{t:%F\t%X}\t{a}\t{b}\t{code}", code=INDICES**2 % 251),
        ["a [ppm]", "b [kPa]"],
        1800,
    ),
    "TwinCAT with Windows ticks": (
        TWINCAT_HEADER
        + format_rows("{ticks};{a};{ticks};{b}", ticks=(int(START) + 11_644_473_600 + INDICES) * 10**7),
        ["a [V]", "b"],
        1,
    ),
    "minutes beside hours": (
        "date,Hour,Min,a,b\n" + format_rows("{t},{t:%H,%M},{a},{b}"),
        ["a", "b"],
        1800,
    ),
    "repeated headings": ("Time,I [A],I [A]\n" + format_rows("{t},{a},{b}"), ["I 1 [A]", "I 2 [A]"], 1800),
    "a quality after each sensor": (
        "Time,a,Quality,b,Quality\n" + format_rows("{t},{a},192,{b},192"),
        ["a", "b"],
        1800,
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_training_and_filling_read_each_export(tmp_path, name):
    text, channels, step = EXPORTS[name]
    data = load_recordings(path := write_files(tmp_path, {"plant.csv": text}))
    assert list_channels(data) == channels
    assert data.schema.conditions == ()
    assert data.schema.sample_rate == 1 / step
    assert data.start_times.tolist() == [START]
    np.testing.assert_array_equal(data.values, VALUES)
    (observed,) = read_observed(path, data.schema)
    np.testing.assert_array_equal(observed.values, VALUES)


DIRECTORIES = {
    "a file per tag": {
        "a.csv": "Time,Value\n" + format_rows("{t},{a}"),
        "b.csv": "Time,Value\n" + format_rows("{t},{b}"),
    },
    "side by side": {
        "1.csv": "time,a\n" + format_rows("{t},{a}"),
        "2.csv": "time,b\n" + format_rows("{t},{b}"),
    },
}


@pytest.mark.parametrize("name", DIRECTORIES)
def test_files_with_different_tags_are_one_recording(tmp_path, get_metadata, name):
    data = load_recordings(write_files(tmp_path, DIRECTORIES[name]))
    assert list_channels(data) == ["a", "b"]
    np.testing.assert_array_equal(data.values, VALUES)
    np.testing.assert_array_equal(load_for_model(tmp_path, get_metadata(data)).values, VALUES)


def test_sheets_named_by_phase_are_channels(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        for phase, values in zip("ABC", (A, B, A + B), strict=True):
            pd.DataFrame({"Time": TIMES, f"Power ({phase})": values}).to_excel(
                book, sheet_name=phase, index=False
            )
    data = load_recordings(tmp_path / "a.xlsx")
    assert list_channels(data) == ["Power (A)", "Power (B)", "Power (C)"]
    np.testing.assert_array_equal(data.values, np.float32([A, B, A + B]).T)


def test_a_row_per_day_is_one_channel(tmp_path):
    slots = pd.date_range("2026-03-16", periods=25, freq="h").strftime("%H:%M")
    days = pd.DataFrame(A.reshape(4, 24), columns=slots[:-1] + "-" + slots[1:])
    days.index = pd.date_range("2026-03-16", periods=4, name="Day")
    days.assign(Total=days.sum(axis=1)).to_csv(tmp_path / "meter.csv")
    data = load_recordings(tmp_path / "meter.csv")
    np.testing.assert_array_equal(data.values, VALUES[:, :1])
    assert data.schema.sample_rate == 1 / 3600
    assert data.other_columns["Total"] == "left out: one value per day"


@pytest.mark.parametrize(
    ("good", "bad"), [([192, 203], [522, 257]), ([128], [24, 76])], ids=["Ignition", "WinCC"]
)
def test_makers_quality_codes_mask_only_bad_readings(good, bad):
    codes = np.resize(good, ROW_COUNT)
    codes[[5, 40]] = bad
    frame = pd.DataFrame({"time": TIMES, "a": A, "a Quality": codes, "b": B})
    schema = load_recordings(frame).schema
    assert schema.channel_names == ("a", "b")
    assert np.argwhere(np.isnan(read_observed(frame, schema)[0].values)).tolist() == [[5, 0], [40, 0]]


def test_a_model_trained_on_tag_ids_keeps_them(tmp_path, get_metadata):
    data = load_recordings(
        write_files(tmp_path, {"a.csv": "TagId,Time,Value\n" + format_rows("3,{t},{a}\n7,{t},{b}")})
    )
    text = "TagId,TagName,Time,Value\n" + format_rows("3,x,{t},{a}\n7,y,{t},{b}")
    path = write_files(tmp_path, {"a.csv": text})
    np.testing.assert_array_equal(load_for_model(path, get_metadata(data)).values, VALUES)
    np.testing.assert_array_equal(read_observed(path, data.schema)[0].values, VALUES)


@pytest.mark.parametrize("slower_step", [1, 2])
def test_each_channel_follows_the_elapsed_time_beside_it(tmp_path, slower_step):
    rows = format_rows("{fast};{a};{slow};{b}", fast=INDICES, slow=slower_step * INDICES)
    data = load_recordings(write_files(tmp_path, {"a.csv": TWINCAT_HEADER + rows}), resample="0.001s")
    assert list_channels(data) == ["a [V]", "b"]
    assert data.schema.sample_rate == 1000
    np.testing.assert_array_equal(data.values[:ROW_COUNT, 0], VALUES[:, 0])
    np.testing.assert_array_equal(data.values[:ROW_COUNT, 1], VALUES[INDICES // slower_step, 1])


def test_a_unit_column_gives_the_unit_of_the_value(tmp_path):
    path = write_files(tmp_path, {"a.csv": "Time,Unit,Value\n" + format_rows("{t},C,{a}")})
    assert list_channels(load_recordings(path)) == ["Value [C]"]
    assert load_recordings(path, run_column="Unit").units == ("Unit C",)
    write_files(tmp_path, {"b.csv": "Time,Unit,Value\n" + format_rows("{t},%RH,{b}")})
    assert list_channels(load_recordings(tmp_path)) == ["a [C]", "b [%RH]"]


def test_stacked_machines_are_separated_by_a_number_under_any_name(tmp_path):
    text = "time,Linie,a,b\n" + format_rows("{t},7,{a},{b}") + format_rows("{t},3,{b},{a}")
    data = load_recordings(write_files(tmp_path, {"a.csv": text}))
    assert list_channels(data) == ["a", "b"]
    assert data.units == ("Linie 7", "Linie 3")


@pytest.mark.parametrize("block", [1, 8])
def test_the_output_of_stream_reads_back(bundle, tmp_path, block):
    options = ["--rows", 64, "--speed", "inf", "--seed", 0, "--start", "2027-03-01T06:00", "--hi", "1:0"]
    text = run_cli("stream", "--model", bundle, *options, "--block", block).stdout
    expected = pd.DataFrame(map(json.loads, text.splitlines()))
    data = load_recordings(write_files(tmp_path, {"stream.jsonl": text}))
    assert data.schema.condition_names == ("hi",)
    assert data.schema.sample_rate == 1 / 3600
    assert data.start_times.tolist() == [pd.Timestamp("2027-03-01T06:00").timestamp()]
    assert data.values.shape == (64, 6)
    for name, values in zip(data.schema.channel_names, data.values.T, strict=True):
        np.testing.assert_array_equal(values, np.float32(np.hstack(expected[name].tolist())))
