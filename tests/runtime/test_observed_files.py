"""The files that `--fill` and `--continue-from` read."""

import csv

import h5py
import numpy as np
import pytest

from support import assert_refused, run_cli
from tsdiff_runtime import Generator, TsdiffError, read_windows
from tsdiff_runtime.bundle.metadata import Channel, Schema
from tsdiff_runtime.io.tables.observed import read_observed


@pytest.fixture(scope="module")
def generator(bundle):
    return Generator.load(bundle, "cpu")


def write_csv(path, names, rows, delimiter=",", preamble=(), decimal="."):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        cells = [["" if cell != cell else str(cell).replace(".", decimal) for cell in row] for row in rows]
        csv.writer(file, delimiter=delimiter).writerows([*preamble, names, *cells])
    return path


def test_imputation_is_the_same_for_every_file_layout(bundle, generator, tmp_path):
    names, incomplete = (
        list(generator.metadata.schema.channel_names),
        generator.generate(lives=True, n=1, seed=99).values[0, :60],
    )
    incomplete[20:25] = np.nan
    expected = generator.generate(2, fill=incomplete, seed=0).values
    dated_rows = [
        [f"{1 + row // 24:02}/03/2026 {row % 24}:00", *cells]
        for row, cells in enumerate(incomplete)
        if not 20 <= row < 25
    ]
    with h5py.File(tmp_path / "columns.h5", "w") as file:
        file.update(dict(zip(names, incomplete.T, strict=True)))
    paths = [
        write_csv(
            tmp_path / "german.csv",
            [n.upper() for n in names[::-1]],
            incomplete[:, ::-1],
            ";",
            [["Pump 4"]],
            ",",
        ),
        write_csv(tmp_path / "gap.csv", ["Timestamp", *(f"{name} [x]" for name in names)], dated_rows),
        tmp_path / "columns.h5",
    ]
    for path in paths:
        np.testing.assert_array_equal(generator.generate(2, fill=path, seed=0).values, expected)
    out = tmp_path / "filled.h5"
    assert (
        run_cli(
            "generate", "--model", bundle, "--fill", paths[0], "-n", 2, "--seed", 0, "--out", out
        ).returncode
        == 0
    )
    np.testing.assert_array_equal(read_windows(out).values, expected)


def test_every_recording_in_a_generated_file_is_continued(generator, tmp_path):
    for suffix in (".h5", ".csv"):
        generator.write(tmp_path / f"context{suffix}", 3, length=70, hi=(1, 0.6), seed=0)
        forecasts = generator.generate(2, continue_from=tmp_path / f"context{suffix}", length=10, seed=0)
        assert forecasts.values.shape == (6, 10, 6)
        np.testing.assert_allclose(forecasts.conditions["hi"][:, 0], 0.6, atol=0.03)


def test_a_file_of_other_channels_or_damaged_numbers_is_refused(bundle, generator, tmp_path):
    other = write_csv(tmp_path / "other.csv", ["a", "b"], [[1, 2]])
    result = run_cli("generate", "--model", bundle, "--fill", other, "--out", tmp_path / "out.h5")
    assert_refused(result, "other.csv", generator.metadata.schema.channel_names[0])
    assert not (tmp_path / "out.h5").exists()
    damaged = write_csv(
        tmp_path / "damaged.csv", generator.metadata.schema.channel_names[:1], [[1.5], ["1.2.3"]]
    )
    with pytest.raises(TsdiffError, match=r"'1\.2\.3'"):
        generator.generate(fill=damaged)


def read_channel(directory, text, channel="pump"):
    (directory / "real.csv").write_text(text)
    schema = Schema("test", (Channel(channel),), (), (), sample_rate=1 / 60)
    return read_observed(directory / "real.csv", schema)[0].values[:, 0]


@pytest.mark.parametrize(
    ("text", "channel", "expected"),
    [
        ("pump\nON\nOff\nBad\n", "pump", [1, 0, np.nan]),
        ("time,pump\n1,Shutdown\n2,5\n", "pump", [np.nan, 5]),
        ("pump,Pump_Quality,fan quality\n1,Good,Bad\n1,Bad Input,Good\n", "pump", [1, np.nan]),
        ("pump,quality\n1,192\n1,0\n2,\n", "pump", [1, np.nan, 2]),
        ("pump,status\n1,0\n2,1\n", "pump", [1, 2]),
        ("1,2\n3,\n5,6\n", "column_2", [2, np.nan, 6]),
        ("time,pump\n2026-03-01 10:00,1\n2026-03-01 10:02,2\n", "pump", [1, np.nan, 2]),
        ("time,pump\n1 Mar 2026 10:00,1\n1 Mar 2026 10:02,2\nTotal,3\n", "pump", [1, np.nan, 2]),
        ("pump\n1\n\n(2.5)\n", "pump", [1, np.nan, -2.5]),
        ("unit,pump\nA,1\n,2\n", "pump", [1, 2]),
        ("pump;fan\n1,450;a\n0,5;a\n", "pump", np.float32([1.45, 0.5])),
    ],
)
def test_every_reading_and_missing_value_is_kept(tmp_path, text, channel, expected):
    np.testing.assert_array_equal(read_channel(tmp_path, text, channel), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pump\n1\n2.5.\n", "not a plain number"),
        ('time,pump\n1,"1,450"\n2,990\n', "'1,450' can be a decimal or thousands"),
        ("time,pump\n2026-03-01 10:00:00,1\n2026-03-01 10:00:01,2\n", "every 1 s, and the model every 60 s"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, text, message):
    with pytest.raises(TsdiffError, match=message):
        read_channel(tmp_path, text)


def test_timestamps_rounded_to_seconds_insert_no_extra_rows(tmp_path):
    rows = np.r_[0:40, 50:70]
    times = np.datetime64("2026-03-01") + (rows * 1.07).astype("timedelta64[s]")
    (tmp_path / "real.csv").write_text("time,pump\n" + "".join(f"{time},1\n" for time in times))
    schema = Schema("test", (Channel("pump"),), (), (), sample_rate=1 / 1.07)
    values = read_observed(tmp_path / "real.csv", schema)[0].values[:, 0]
    np.testing.assert_array_equal(np.flatnonzero(np.isfinite(values)), rows)


def test_a_recording_without_readings_is_refused(generator):
    with pytest.raises(TsdiffError, match="without a single reading"):
        generator.generate(continue_from=np.full((9, 6), np.nan))


def test_cmapss_text_is_read_by_unit_and_cycle(tmp_path):
    fields = np.random.default_rng(0).normal(500, 1, (60, 26)).round(2)
    fields[:, 0], fields[:, 1] = np.repeat([1, 2], 30), np.tile(np.arange(1, 31), 2)
    np.savetxt(tmp_path / "test_FD001.txt", fields, "%g", newline="  \n")
    _, second = read_observed(tmp_path / "test_FD001.txt", Schema("", (Channel("s2"), Channel("s21"))))
    assert (second.machine, second.start_position) == ("2", 1)
    np.testing.assert_allclose(second.values, fields[30:, [6, 25]], rtol=1e-6)
