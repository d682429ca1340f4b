"""`evaluate` reads every format that `generate` writes."""

import numpy as np
import pandas as pd
import pytest

from tsdiff_edge import evaluate
from tsdiff_edge.data.load import load_recordings
from tsdiff_edge.data.metadata import build_metadata
from tsdiff_edge.data.rules import find_rules
from tsdiff_edge.data.rules.sample import mask_blanks
from tsdiff_edge.data.simulators.pumps import simulate_fleet
from tsdiff_edge.evaluation.text_output import read_text_output
from tsdiff_runtime import Generator, TsdiffError, Windows
from tsdiff_runtime.io.writers import write_blocks
from tsdiff_runtime.io.writers.layout import OutputLayout
from tsdiff_runtime.origin import Origin, RequestRecord
from tsdiff_runtime.windows import decode_conditions

COUNT, WINDOW = 30, 16


def simulate_plant_table(seed):
    rng, rows = np.random.default_rng(seed), 900
    running = np.arange(rows) // 50 % 3 > 0
    return pd.DataFrame(
        {
            "Zeit": pd.date_range("2025-03-14", periods=rows, freq="min"),
            "Speed [rpm]": running * rng.normal(1480, 5, rows).round(1),
            "Efficiency [%]": np.where(running, rng.normal(80, 2, rows).round(2), np.nan),
            "Energy [Wh]": 10**9 + np.cumsum(rng.integers(10, 25, rows)),
            "fault": np.where(np.arange(rows) < 450, "-low", "high"),
        }
    )


@pytest.mark.parametrize("suffix", [".csv", ".h5", ".parquet", ".npz"])
def test_blanks_large_meters_headings_and_dates_are_preserved_in_every_format(
    suffix, without_networks, tmp_path
):
    simulate_plant_table(0).to_csv(tmp_path / "real.csv", index=False)
    real, other = load_recordings(tmp_path / "real.csv"), load_recordings(simulate_plant_table(1))
    metadata = build_metadata(real, np.ones(900, bool), WINDOW, rules=find_rules(real))
    starts = np.arange(COUNT) * 29
    values = mask_blanks(other.cut(starts, WINDOW), other.schema)
    origin = Origin.from_model(metadata, 0, "", "cpu", request=RequestRecord(COUNT, start=1.8e9))
    labels = decode_conditions(other.schema, *other.labels(starts, WINDOW))
    write_blocks(
        tmp_path / f"generated{suffix}",
        origin,
        OutputLayout(range(COUNT), WINDOW),
        [Windows(values, labels, origin)],
    )

    metrics = evaluate(tmp_path / f"generated{suffix}", tmp_path / "real.csv")
    assert metrics["pairs"]["generated"] == COUNT
    assert metrics["rules"]["meter:Energy"]["rule"] == "Energy rises on every row"
    assert metrics["rules"]["tie:Efficiency,Speed"]["generated"] == 0
    assert (metrics["verdict"]["rules"], metrics["verdict"]["copying"]) == ("pass", "pass")
    assert metrics["measures"]["roughness"]["generated"]["value"] == pytest.approx(1, abs=0.3)


def test_a_table_preserves_every_window_with_its_condition(bundle, tmp_path):
    generator = Generator.load(bundle, "cpu")
    generator.write(tmp_path / "generated.csv", 12, hi=(0, 1), seed=0)
    generated = generator.generate(12, hi=(0, 1), seed=0)
    for table in (tmp_path / "generated.csv", generated.to_dataframe()):
        windows = read_text_output(table, simulate_fleet(3), None, seed=0)
        order = np.argsort(windows.conditions["hi"])[np.argsort(np.argsort(generated.conditions["hi"]))]
        np.testing.assert_array_equal(np.float32(windows.values[order]), generated.values)


def test_lives_in_csv_are_cut_at_the_window_of_the_model_that_is_named(bundle, without_networks, tmp_path):
    Generator.load(bundle, "cpu").write(tmp_path / "lives.csv", 1, lives=True, seed=0)
    metrics = evaluate(tmp_path / "lives.csv", model=bundle)
    assert metrics["window"] == 20
    assert metrics["tested_on"].endswith("held-out data")
    assert any("cut at random offsets" in note for note in metrics["notes"])


def test_cmapss_text_is_read_as_lives(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("train_FD001.txt", "generated.txt"):
        lives = [
            np.column_stack(
                [[unit] * 150, np.arange(1, 151), np.zeros((150, 3)), rng.normal(500, 1, (150, 21))]
            )
            for unit in (1, 2)
        ]
        np.savetxt(tmp_path / name, np.concatenate(lives), ["%d"] * 2 + ["%.2f"] * 24)
    windows = read_text_output(
        tmp_path / "generated.txt", load_recordings(tmp_path / "train_FD001.txt"), None, 0
    )
    assert (windows.values.shape[1:], windows.recording_count) == ((48, 14), 2)
    assert 0 <= windows.conditions["hi"].min() < windows.conditions["hi"].max() < 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a CSV file"),
        ("a,b\n1,2\n", "a column 'window'"),
        ("window;time;a\n0;0;1\n", "first heading is 'window;time;a'. A file needs commas"),
        ("window,time,a\n", "has no rows"),
        ("window,time,injected_size\n0,0,1\n", "injected faults"),
        ("window,time,a\n0,0,1\n", "no column for"),
        ("window,time,{}\n0,0,high\n", "not a number"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(text, message, tmp_path):
    real = simulate_fleet(3)
    (tmp_path / "generated.csv").write_text(text.format(real.schema.channel_names[0]))
    with pytest.raises(TsdiffError, match=message):
        evaluate(tmp_path / "generated.csv", real)
