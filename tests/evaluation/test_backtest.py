"""The back-test of forecasts on held-out lives."""

from dataclasses import replace

import numpy as np
import pytest

from tsdiff_edge.data.simulators.pumps import simulate_fleet
from tsdiff_edge.evaluation.alignment import RealData
from tsdiff_edge.evaluation.backtest import find_held_out_lives, report_backtest
from tsdiff_edge.evaluation.series import SeriesReport
from tsdiff_runtime import Generator


def backtest_fleet(bundle, data, is_seen=False):
    mask, report = np.full(len(data.values), is_seen), SeriesReport()
    report_backtest(Generator.load(bundle, "cpu"), RealData(data, mask, ~mask, 0, True), 0, report)
    return report


def test_forecasts_of_the_same_fleet_are_calibrated(bundle):
    report = backtest_fleet(bundle, simulate_fleet(20, seed=9))
    assert report.verdicts["forecasts"].level == "pass"
    assert report.measures["forecast_reading_coverage"]["value"] == pytest.approx(0.9, abs=0.07)
    assert report.measures["forecast_life_error"]["value"] < 15


def test_units_that_fail_suddenly_fail_the_verdict(bundle):
    data = simulate_fleet(8, seed=9)
    # The readings are those of a life that is twice as long as hi says.
    rows = np.arange(len(data.values))
    starts = data.bounds[data.get_recording_indices(rows)]
    report = backtest_fleet(bundle, replace(data, values=data.values[(rows + starts) // 2]))
    assert report.verdicts["forecasts"].level == "fail"


def test_nothing_is_reported_without_a_held_out_life(bundle):
    assert backtest_fleet(bundle, simulate_fleet(2), is_seen=True) == SeriesReport()


def test_lives_with_a_training_row_or_without_an_end_are_not_held_out():
    data = simulate_fleet(3)
    mask = np.arange(len(data.values)) == 5
    assert find_held_out_lives(replace(data, running_units=data.units[1:2]), mask) == [data.rows(2)]
