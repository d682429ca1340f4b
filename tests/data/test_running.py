"""Reading running units, inferring their hi, and completing their censored lifetimes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import CensoredData, ecdf

from support import assert_refused, run_cli
from tsdiff_edge.data.censoring import impute_censored_lifetimes
from tsdiff_edge.data.load import load_recordings
from tsdiff_edge.data.running import find_units
from tsdiff_edge.data.timing import find_lives
from tsdiff_edge.estimators.running import infer_hi_from_failures
from tsdiff_runtime import TsdiffError
from wear import simulate_wear_table

LIFETIMES = (80, 90, 100, 110, 120, 130)


def get_unit_hi(data, unit):
    return data.conditions[np.repeat(np.array(data.units) == unit, np.diff(data.bounds)), -1]


@pytest.mark.parametrize(
    ("name", "units", "expected"),
    [
        ("P-7", ["pump P-7", "pump XP-7", "pump P-70"], "pump P-7"),
        ("3", ["pump 13", "pump 3", "3.5"], "pump 3"),
        ("b", ["a.csv", "b.csv"], "b.csv"),
        ("P-7", ["P-7 life 1", "P-7 life 2", "P-8 life 1"], "P-7 life 2"),
        ("P-7 life 1", ["P-7 life 1", "P-7 life 2"], "P-7 life 1"),
    ],
)
def test_a_unit_is_found_by_its_name(name, units, expected):
    assert find_units([name], units, is_strict=True) == [expected]


def test_an_ambiguous_name_is_refused():
    with pytest.raises(TsdiffError, match=r"several units.*'a\.csv, pump 3', 'b\.csv, pump 3'"):
        find_units(["3"], ["a.csv, pump 3", "b.csv, pump 3", "b.csv, pump 4"], is_strict=True)


def test_the_hi_of_running_units_is_inferred_from_their_readings():
    table = simulate_wear_table((*LIFETIMES, 85, 125), ages={6: 70, 7: 70})
    data = load_recordings(table, run_to_failure=True, running=["P-6", "P-7"])
    assert np.array_equal(np.isnan(data.conditions[:, 0]), data.running_rows)
    inferred = infer_hi_from_failures(data)
    for unit, lifetime in (("pump P-6", 85), ("pump P-7", 125)):
        assert get_unit_hi(inferred, unit) == pytest.approx(np.linspace(1, 0, lifetime)[:70], abs=0.08)
    assert np.array_equal(inferred.conditions[~data.running_rows], data.conditions[~data.running_rows])


def test_inferred_hi_declines_across_a_gap():
    table = simulate_wear_table((*LIFETIMES, 100), ages={6: 80})
    table = table[(table.pump != "P-6") | ~table.groupby("pump").cumcount().between(20, 49)]
    data = infer_hi_from_failures(load_recordings(table, run_to_failure=True, running="P-6"))
    expected = np.delete(np.linspace(1, 0, 100)[:80], range(20, 50))
    assert get_unit_hi(data, "pump P-6") == pytest.approx(expected, abs=0.08)


def test_an_events_log_keeps_the_last_life_of_a_running_asset(tmp_path):
    table = simulate_wear_table((*LIFETIMES, 100), ages={6: 60})
    table["time"] = pd.date_range("2024-01-01", periods=len(table), freq="h")
    failure_times = table.groupby("pump").time.max()[:-1]
    pd.DataFrame({"start": failure_times, "event": "failure"}).to_csv(tmp_path / "log.csv", index=False)
    data = load_recordings(
        table.assign(pump="P-7"), run_column="pump", events=tmp_path / "log.csv", running="P-7"
    )
    assert data.running_units == ("P-7 life 7",)
    assert get_unit_hi(infer_hi_from_failures(data), "P-7 life 7")[-1] == pytest.approx(0.4, abs=0.1)


def test_a_running_unit_may_leave_a_column_hi_blank():
    table = simulate_wear_table((*LIFETIMES, 100), ages={6: 60})
    table["hi"] = np.concatenate([*(np.linspace(1, 0, rows) for rows in LIFETIMES), np.full(60, np.nan)])
    assert np.count_nonzero(load_recordings(table, running="P-6").running_rows) == 60


def test_a_running_unit_with_several_lives_is_refused():
    table = simulate_wear_table([160]).assign(hi=np.tile(np.linspace(1, 0, 80), 2))
    with pytest.raises(TsdiffError, match="whose hi shows 2 lives"):
        load_recordings(table, run_column="pump", running="P-0")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"run_to_failure": True, "running": "P-9"}, "'P-9', which names no unit.*'pump P-0', 'pump P-1'"),
        ({"run_to_failure": True, "running": ["P-0", "P-1"]}, "names every unit.*--from"),
        ({"running": "P-0"}, "--running needs lives.*--run-to-failure"),
    ],
)
def test_invalid_running_units_are_refused(options, message):
    with pytest.raises(TsdiffError, match=message):
        infer_hi_from_failures(load_recordings(simulate_wear_table([80, 90]), **options))


def test_the_command_line_repeats_the_option(tmp_path):
    simulate_wear_table([80, 90]).to_csv(path := tmp_path / "fleet.csv", index=False)
    result = run_cli("inspect", path, "--run-to-failure", "--running", "P-0", "--running", "P-1")
    assert_refused(result, "names every unit of fleet.csv")


def test_completed_lifetimes_follow_the_kaplan_meier_estimate():
    rng = np.random.default_rng(0)
    lifetimes, ages = 100 * rng.weibull(3, 600), rng.uniform(10, 200, 600)
    is_censored, observed = ages < lifetimes, np.minimum(lifetimes, ages)
    completed = impute_censored_lifetimes(
        observed + is_censored, np.where(is_censored, ages, np.nan), np.empty((600, 0))
    )
    assert (completed[is_censored] > ages[is_censored]).all()
    expected, points = ecdf(CensoredData.right_censored(observed, is_censored)).cdf, np.arange(40, 140, 10)
    assert ecdf(completed).cdf.evaluate(points) == pytest.approx(expected.evaluate(points), abs=0.03)


def test_completed_lifetimes_keep_the_effect_of_a_condition():
    rng = np.random.default_rng(0)
    loads = rng.uniform(0, 1, 200)
    lifetimes = 200 * np.exp(-loads + 0.1 * rng.normal(size=200))
    ages = np.where((loads < 0.4) & (rng.random(200) < 0.7), 30, np.nan)
    completed = impute_censored_lifetimes(np.where(ages > 0, 120, lifetimes), ages, loads[:, None])
    assert np.polyfit(loads, np.log(completed), 1)[0] == pytest.approx(-1, abs=0.1)


@pytest.mark.parametrize(("hi_cap", "decline_rows"), [(None, 124), (50, 50)])
def test_a_running_life_lasts_as_long_as_those_that_outlived_it(hi_cap, decline_rows):
    table = simulate_wear_table((*LIFETIMES, 400), ages={6: 115})
    data = load_recordings(table, run_to_failure=True, running="P-6", hi_cap=hi_cap)
    lives = find_lives(replace(data, conditions=np.nan_to_num(data.conditions, nan=1)))
    assert lives.lifetimes == pytest.approx([*LIFETIMES, 125], abs=0.5)
    assert lives.decline_rows[-1] == pytest.approx(decline_rows, abs=0.5)


def test_a_running_life_that_outlived_the_fleet_keeps_its_inferred_lifetime():
    table = simulate_wear_table((*LIFETIMES, 200), ages={6: 170})
    data = infer_hi_from_failures(load_recordings(table, run_to_failure=True, running="P-6"))
    assert find_lives(data).lifetimes[-1] == pytest.approx(200, abs=20)
