"""A wrong season, cycle, trend or time scale fails continuity by name, and other real years pass."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from tsdiff_edge import evaluate
from tsdiff_edge.data.load import load_recordings
from tsdiff_edge.evaluation import reference
from tsdiff_edge.evaluation.recording_checks import generate_replicas
from tsdiff_edge.evaluation.reference import Reference
from tsdiff_edge.evaluation.span import compare_spans
from tsdiff_edge.evaluation.verdicts.span import assess_span_errors
from tsdiff_runtime import Generator

ROW_COUNT = 8 * 365


def simulate_year(seed, season=10.0, daily=4.0, trend=0.0, correlation=0.7):
    days, noise = np.arange(ROW_COUNT) / 8, np.random.default_rng(seed).normal(size=(2, ROW_COUNT))
    weather, level = lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise)
    temp = 2 * weather - season * np.cos(2 * np.pi * days / 365) - daily * np.cos(2 * np.pi * days)
    times = pd.date_range("2021-01-01", periods=ROW_COUNT, freq="3h")
    return pd.DataFrame({"time": times, "temp": temp, "level": level + trend * days / 365})


def assess(real_table, table, is_dated=True):
    real, generated = load_recordings(real_table), load_recordings(table)
    generated = generated if is_dated else replace(generated, start_times=None)
    span = compare_spans(real, generated, Reference(real, np.ones(ROW_COUNT, bool), 8), ())
    return assess_span_errors(span.errors)


@pytest.mark.parametrize("is_dated", [True, False])
def test_another_year_passes(is_dated):
    assert assess(simulate_year(0, trend=5), simulate_year(1, trend=5), is_dated).level == "pass"


@pytest.mark.parametrize(
    ("real", "generated", "is_dated", "expected"),
    [
        ({}, {"season": 0}, True, "The season of temp is missing"),
        ({}, {"season": 0}, False, "The season of temp is missing"),
        ({}, {"daily": 0}, True, "The daily cycle of temp is missing"),
        ({"trend": -8}, {}, False, "The trend of level is missing"),
        ({}, {"trend": 8}, False, "The trend of level is not in the real data"),
        (
            {"correlation": 0.95},
            {"correlation": 0},
            True,
            "The variogram of level is too high: over 1 row it",
        ),
    ],
)
def test_a_defect_fails_by_name(real, generated, is_dated, expected):
    verdict = assess(simulate_year(0, **real), simulate_year(1, **generated), is_dated)
    assert verdict.level == "fail"
    assert expected in verdict.sentence


def test_a_year_with_its_seasons_swapped_is_not_called_real(without_networks, monkeypatch, tmp_path):
    monkeypatch.setattr(reference, "MAX_WINDOWS", 256)
    simulate_year(1, season=-10).assign(window=0).to_csv(tmp_path / "swapped.csv", index=False)
    metrics = evaluate(tmp_path / "swapped.csv", simulate_year(0))
    assert metrics["verdict"]["continuity"] == "fail"
    assert "The season of temp is out of phase" in metrics["advice"]["continuity"]
    assert metrics["verdict"]["conditioning"] == "fail"
    assert "stand in" not in " ".join(metrics["advice"].values())


def test_replicas_have_the_lengths_and_conditions_of_the_real_recordings(bundle):
    real = load_recordings("simulator").take_first(2)
    with Generator.load(bundle, "cpu") as generator:
        replicas = generate_replicas(generator, real, Reference(real, np.ones(len(real.values), bool), 20), 0)
    assert np.diff(replicas.bounds).tolist() == np.diff(real.bounds).tolist() * 4
    np.testing.assert_array_equal(replicas.conditions, np.tile(real.conditions, (4, 1)))
