"""Alarm conditions are parsed safely, and their episodes equal a count with pandas."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from tsdiff_edge import evaluate
from tsdiff_edge.data.load import load_recordings
from tsdiff_edge.evaluation import comparison
from tsdiff_edge.evaluation.alarm_expressions import parse_alarm
from tsdiff_edge.evaluation.alarms import build_default_alarms, compare_alarms
from tsdiff_edge.evaluation.reference import Reference
from tsdiff_edge.evaluation.verdicts.alarms import classify_alarm
from tsdiff_runtime import TsdiffError

TEMP, FLOW, RETURN_FLOW = "Oil temp [°C]", "flow", "flow and return"


def simulate_table(seed, correlation=0.9, row_count=3000):
    noise = np.random.default_rng(seed).normal(size=(row_count, 3)) * np.sqrt(1 - correlation**2)
    values = (lfilter([1], [1, -correlation], noise, axis=0) * [5, 1, 1] + [75, 3, 3]).round(1)
    return pd.DataFrame(values, columns=[TEMP, FLOW, RETURN_FLOW]).assign(run=np.arange(row_count) // 500)


TABLE = simulate_table(0)
REAL = load_recordings(TABLE)


def measure_durations(table, is_active, delay):
    episodes = (is_active != is_active.groupby(table["run"]).shift()).cumsum()
    durations = is_active.groupby(episodes).sum()
    return durations[durations >= delay]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Oil temp > 80.1", TABLE[TEMP] > 80.1),
        ("Oil temp [°C]>=80.1 AND flow<3", (TABLE[TEMP] >= 80.1) & (TABLE[FLOW] < 3)),
        ("`Oil temp` > 85 or flow > 4 and not flow > 5", (TABLE[TEMP] > 85) | TABLE[FLOW].between(4.05, 5)),
        ("abs(flow - flow and return) > 2.05", (TABLE[FLOW] - TABLE[RETURN_FLOW]).abs() > 2.05),
        ("-1e1 < 2 * flow <= 3", TABLE[FLOW].between(-4.9, 1.5)),
    ],
)
def test_a_condition_selects_the_rows_that_pandas_does(text, expected):
    np.testing.assert_array_equal(parse_alarm(text, REAL.schema).find_active_rows(REAL), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pressure > 3", "unknown name 'pressure'. The names are: Oil temp, flow"),
        ("flow > 3 bar", "unknown name 'bar'"),
        ("flow = 3", "cannot be parsed"),
        ("flow > 3 # 4", "cannot be parsed"),
        ("", "cannot be parsed"),
        ("flow", "not a comparison"),
        ("2 > 1", "names no channel"),
        ("flow ** 9 > 1", "a term other than"),
        ("abs(flow).real > 1", "a term other than"),
        ("print(flow) > 1", "unknown name 'print'"),
        ("-" * 900 + "flow > 1", "--alarm"),
        (80, "expected up to 1000 characters"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_condition_is_refused_with_the_cause(text, message):
    with pytest.raises(TsdiffError, match=message):
        parse_alarm(text, REAL.schema)


@pytest.mark.parametrize("delay", [1, 3])
def test_the_reported_counts_equal_those_of_pandas(delay, tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "MIN_PAIRS", 10**6)  # skips the measures of windows
    tables = {"real": TABLE, "generated": simulate_table(1)}
    TABLE.to_csv(tmp_path / "real.csv", index=False)
    tables["generated"].assign(window=lambda table: table["run"]).to_csv(tmp_path / "other.csv", index=False)
    alarm = "Oil temp > 80.1 or flow < 1.5"
    metrics = evaluate(tmp_path / "other.csv", tmp_path / "real.csv", alarms=[alarm], alarm_delay=delay)
    for side, table in tables.items():
        durations = measure_durations(table, (table[TEMP] > 80.1) | (table[FLOW] < 1.5), delay)
        reported = metrics["alarms"][0][side]
        assert reported["episode_count"] == len(durations)
        assert reported["mean_duration"] == pytest.approx(durations.mean())
        assert reported["max_duration"] == durations.max()
        assert reported["rate_interval"][0] < len(durations) / 3 < reported["rate_interval"][1]
    assert metrics["verdict"]["alarms"] == "pass"


def test_a_chattering_alarm_fails_although_its_time_active_is_right():
    generated = load_recordings(simulate_table(1, correlation=0))
    (result,) = compare_alarms([parse_alarm("Oil temp > 80", REAL.schema)], 1, REAL, REAL, generated)
    assert result.generated.active_fraction == pytest.approx(result.real.active_fraction, abs=0.05)
    assert classify_alarm(result) != "pass"


def test_the_default_detector_finds_a_lost_relation_that_no_limit_shows():
    def simulate_relation(seed, noise_level):
        first, noise = np.random.default_rng(seed).normal(size=(2, 4000))
        return load_recordings(np.column_stack([first, first + noise_level * noise]))

    real = simulate_relation(0, 0.05)
    alarms = build_default_alarms(real, Reference(real, np.ones(4000, bool), 8), ())
    levels = [classify_alarm(c) for c in compare_alarms(alarms, 1, real, real, simulate_relation(1, 0.15))]
    assert levels == ["pass"] * 4 + ["fail"]


def test_a_negative_delay_is_refused():
    with pytest.raises(TsdiffError, match="--alarm-delay is -1"):
        evaluate(REAL.cut(np.arange(3), 16), REAL, alarm_delay=-1)
