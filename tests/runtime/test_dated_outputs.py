"""Dated rows, the user's headings, machines' names, float64 and blanks, in every format."""

import csv
import io
from dataclasses import replace
from datetime import datetime, timezone
from importlib.util import find_spec

import numpy as np
import pytest
from msgspec import structs

from support import assert_refused, run_cli
from tsdiff_runtime import Generator, TsdiffError, Windows, dates, merge, read_windows
from tsdiff_runtime.bundle.metadata import Channel, ConditionTable, ModelMetadata, Schema
from tsdiff_runtime.io.writers import text, write_blocks
from tsdiff_runtime.io.writers.layout import OutputLayout
from tsdiff_runtime.origin import Origin, RequestRecord

needs_tables = pytest.mark.skipif(not find_spec("pyarrow"), reason="needs the tables extra")
READABLE_SUFFIXES = [".h5", ".npz", pytest.param(".parquet", marks=needs_tables)]
SCHEMA = Schema(
    "a table",
    (Channel("meter", "kWh", heading="Meter [kWh]"), Channel("flow")),
    sample_rate=1 / 1800,
    timezone="Europe/Berlin",
    dtype="float64",
    time_heading="Stamp",
    run_headings=("Pump",),
)
VALUES = np.array([[1e9 + 0.01, 0.1], [1e9 + 0.02, np.nan], [1e9 + 0.03, -2.5]] * 2).reshape(2, 3, 2)
BEFORE_DST_END = datetime(2027, 10, 31, 0, 0, tzinfo=timezone.utc).timestamp()  # by one hour, in Berlin


def write_results(path, schema=SCHEMA, start=None, results=slice(0, 2), **labels):
    metadata = ModelMetadata(schema, 3, ConditionTable(((),), (1,)), (1.0, 1.0), {})
    timestamp, zone = (None, "") if start is None else dates.resolve_start(start, schema)
    origin = Origin.from_model(
        metadata, 7, "abc", "cpu", "batches", RequestRecord(2, start=timestamp, timezone=zone)
    )
    layout = OutputLayout(
        range(2)[results], 3, **{name: np.array(values)[results] for name, values in labels.items()}
    )
    write_blocks(path, origin, layout, [Windows(VALUES[results], {}, origin, first_index=results.start)])
    return path


def read_csv_rows(path):
    return list(csv.reader(io.StringIO(path.read_text(encoding="utf-8"))))


@pytest.mark.parametrize(
    ("time_axes", "expected"),
    [
        ([[401.0, 1], [7, 2]], ["401", "402", "403", "7", "9", "11"]),
        ([[-0.1, 0.1], [0.1, 0.1]], ["-0.1", "0", "0.1", "0.1", "0.2", "0.3"]),
    ],
)
def test_a_continued_time_column_has_the_users_heading(tmp_path, time_axes, expected):
    rows = read_csv_rows(write_results(tmp_path / "a.csv", time_axes=time_axes))
    assert [row[1] for row in rows] == ["Stamp", *expected]


@pytest.mark.parametrize("suffix", READABLE_SUFFIXES)
def test_merged_shards_keep_their_time_axes(tmp_path, suffix):
    time_axes = [[401.0, 1], [7, 2]]
    paths = [
        write_results(tmp_path / f"{index}{suffix}", results=slice(index, index + 1), time_axes=time_axes)
        for index in range(2)
    ]
    merge(paths, tmp_path / f"all{suffix}")
    assert read_windows(tmp_path / f"all{suffix}").time_axes.tolist() == time_axes


def test_csv_has_the_users_headings_and_local_dates_across_a_dst_transition(tmp_path):
    assert read_csv_rows(write_results(tmp_path / "a.csv", start="2027-10-31T02:00"))[:4] == [
        ["window", "Stamp", "Pump", "Meter [kWh]", "flow"],
        ["0", "2027-10-31T02:00:00+02:00", "0", "1000000000.01", "0.1"],
        ["0", "2027-10-31T02:30:00+02:00", "0", "1000000000.02", ""],
        ["0", "2027-10-31T02:00:00+01:00", "0", "1000000000.03", "-2.5"],
    ]


def test_integer_float64_readings_have_no_decimal_point():
    values = np.array([[0, 1, -12694, 2.5, np.nan, 1e300]])
    written = text.join_lines([text.format_floats(values)], values.shape, None, b",", b" ")
    assert written == b"0 1 -12694 2.5  1e+300 "


def test_elapsed_seconds_do_not_get_the_heading_of_the_date_column(tmp_path):
    assert [line[1] for line in read_csv_rows(write_results(tmp_path / "a.csv"))[:3]] == ["time", "0", "1800"]


@pytest.mark.parametrize(
    ("rate", "start", "second_row"),
    [
        (1 / 600, "2027-03-01", "2027-03-01T00:10:00"),
        (1 / 600, "2027-03-01T06:00:00.5Z", "2027-03-01T06:10:00.500+00:00"),
        (1000, "2027-03-01 06:00-03:30", "2027-03-01T06:00:00.001-03:30"),
        (3, datetime(2027, 3, 1, 6), "2027-03-01T06:00:00.333333"),
        (25_600, np.datetime64("2027-03-01T06:00"), "2027-03-01T06:00:00.000039062"),
    ],
)
def test_the_precision_of_dates_follows_the_sample_rate(tmp_path, rate, start, second_row):
    schema = structs.replace(SCHEMA, timezone="", sample_rate=rate)
    assert read_csv_rows(write_results(tmp_path / "a.csv", schema, start))[2][1] == second_row


@pytest.mark.parametrize("suffix", READABLE_SUFFIXES)
def test_a_merge_preserves_start_times_machines_and_values(tmp_path, suffix):
    labels = {"start_times": [BEFORE_DST_END, BEFORE_DST_END + 86_400], "machines": ["=P1", "Pümpe 2"]}
    parts = [write_results(tmp_path / f"{i}{suffix}", results=slice(i, i + 1), **labels) for i in range(2)]
    for name in (f"all{suffix}", "all.csv"):
        merge(parts, tmp_path / name)
    results = read_windows(tmp_path / f"all{suffix}")
    np.testing.assert_array_equal(results.values, VALUES)
    assert results.origin.kind == "batches"
    assert results.machines.tolist() == labels["machines"]
    assert results.times[:, 1].astype(str).tolist() == ["2027-10-31T00:30:00", "2027-11-01T00:30:00"]
    lines = read_csv_rows(tmp_path / "all.csv")
    assert lines[1][2] == "'=P1"
    assert lines[4][:3] == ["1", "2027-11-01T01:00:00+01:00", "Pümpe 2"]


@pytest.mark.parametrize(("last", "cells"), [("Hall 1, P2", ["Hall 1", "P2"]), ("a, b, c", ["a, b, c", "1"])])
def test_a_name_of_several_columns_is_split_if_all_names_have_that_many_parts(tmp_path, last, cells):
    schema = structs.replace(SCHEMA, run_headings=("Hall", "Pump"))
    assert (
        read_csv_rows(write_results(tmp_path / "a.csv", schema, machines=["Hall 1, P1", last]))[-1][2:4]
        == cells
    )


def test_parts_with_other_starts_are_refused(tmp_path):
    parts = [
        write_results(tmp_path / f"{i}.h5", start=f"2027-03-0{i + 1}", results=slice(i, i + 1))
        for i in range(2)
    ]
    with pytest.raises(TsdiffError, match=r"--start: 2027-03-02T00:00:00\+01:00 against 2027-03-01"):
        merge(parts, tmp_path / "all.h5")


def test_xarray_decodes_the_dates(tmp_path):
    xarray = pytest.importorskip("xarray")
    with xarray.open_dataset(
        write_results(tmp_path / "a.h5", start="2027-03-01T06:00"), engine="h5netcdf"
    ) as data:
        assert data.time.values[1] == np.datetime64("2027-03-01T05:30")
        assert data.time.attrs["timezone"] == "Europe/Berlin"
    path = write_results(tmp_path / "b.h5", start_times=[BEFORE_DST_END, BEFORE_DST_END + 60])
    with xarray.open_dataset(path, engine="h5netcdf") as data:
        assert data.start.values[1] == np.datetime64("2027-10-31T00:01")
        assert data.time.values[1] == 1800


@needs_tables
def test_parquet_has_zoned_timestamps_and_nulls(tmp_path):
    import pyarrow.parquet as pq

    path = write_results(tmp_path / "a.parquet", start="2027-03-01T06:00", machines=["a", "b"])
    assert pq.read_table(path)["flow"].to_pylist()[:3] == [0.1, None, -2.5]
    for frame in (pq.read_table(path).to_pandas(), read_windows(path).to_dataframe()):
        assert frame["Stamp"][1].isoformat() == "2027-03-01T06:30:00+01:00"
        assert frame["Pump"].tolist() == list("aaabbb")


def test_local_seconds_agree_with_zoneinfo():
    timestamps = BEFORE_DST_END + np.random.default_rng(0).integers(-400 * 86_400, 86_400, 300).astype(float)
    timestamps[:3] = BEFORE_DST_END + np.array([3599, 3600, 3601])
    for name in ("Europe/Berlin", "Australia/Lord_Howe", "-03:30"):
        offsets = [
            datetime.fromtimestamp(seconds, dates.get_timezone(name)).utcoffset() for seconds in timestamps
        ]
        assert (dates.to_local_seconds(timestamps, name) - timestamps).tolist() == [
            offset.total_seconds() for offset in offsets
        ]


@pytest.fixture
def dated_generator(bundle):
    """The test model, as if its rows came every minute in Berlin."""
    generator = Generator.load(bundle, "cpu")
    schema = structs.replace(generator.metadata.schema, sample_rate=1 / 60, timezone="Europe/Berlin")
    generator.engine.metadata = structs.replace(generator.metadata, schema=schema)
    return generator


def test_windows_recordings_and_streams_are_dated(dated_generator):
    request = {"start": "2027-03-01T06:00", "seed": 1}
    stream = dated_generator.stream(7, **request)
    for results in (
        dated_generator.generate(2, **request),
        dated_generator.generate(length=30, **request),
        next(stream),
    ):
        assert results.times[-1, 2] == np.datetime64("2027-03-01T05:02")
    assert next(stream).times[0, 0] == np.datetime64("2027-03-01T05:07")
    assert abs(dated_generator.generate(1, start="now").origin.start - datetime.now().timestamp()) < 3600
    assert replace(results, origin=replace(results.origin, request=RequestRecord())).times is None


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"start": "1.3.2027"}, "a date such as 2027-03-01T06:00"),
        ({"start": "2027-03-28T02:30"}, "does not exist in Europe/Berlin"),
        ({"start": "0001-01-01"}, "years 1000 to 9998"),
        ({"start": "2027-03-01", "length": 10**12}, "years 1000 to 9998"),
        ({"start": "now", "seed": 1, "shard": (0, 2)}, "differs from shard to shard"),
    ],
)
def test_an_invalid_start_is_refused(dated_generator, request_, message):
    with pytest.raises(TsdiffError, match=message):
        dated_generator.create_job(2, **request_)


def test_a_model_without_a_sample_rate_has_no_dates():
    with pytest.raises(TsdiffError, match="--sample-rate"):
        dates.resolve_start("now", structs.replace(SCHEMA, sample_rate=None))


def test_a_dash_is_stdout_and_creates_no_file(bundle, tmp_path):
    options = ("generate", "--model", bundle, "--backend", "cpu", "-n", 3, "--seed", 1, "--out", "-")
    result = run_cli(*options, cwd=tmp_path)
    assert result.returncode == 0
    assert not list(tmp_path.iterdir())
    Generator.load(bundle, "cpu").write(tmp_path / "a.csv", 3, seed=1)
    assert result.stdout == (tmp_path / "a.csv").read_text()
    assert_refused(run_cli(*options, "--json"), "stdout")
