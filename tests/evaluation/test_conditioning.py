"""The conditioning verdict names the condition and the channel that are wrong, and passes real data."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

from tsdiff_edge import Recording, Recordings
from tsdiff_edge.data.load import load_recordings
from tsdiff_edge.evaluation.condition_check import log_conditioning_verdict
from tsdiff_edge.evaluation.conditioning import measure_episode_errors, measure_series_errors
from tsdiff_edge.evaluation.reference import Reference
from tsdiff_edge.evaluation.verdicts.conditioning import assess_condition_errors


def draw_autoregression(rng, shape, correlation):
    noise = rng.normal(size=(shape[0] + 200, *shape[1:])) * np.sqrt(1 - correlation**2)
    return lfilter([1], [1, -correlation], noise, axis=0)[200:]


def assess(real, generated, kind="recordings"):
    mask = np.ones(len(real.values), bool)
    errors = measure_series_errors(kind, generated, Reference(real, mask, 8), mask, ())
    return assess_condition_errors(errors + measure_episode_errors(generated, real, mask, ["state"]))


def simulate_faults(seed, correlation=0.5, normal_gain=1.0, leak_level=20.0):
    """One run per class. A fault moves `flow` by many standard deviations."""
    rng, recordings = np.random.default_rng(seed), []
    for fault, level in (("normal", 0), ("leak", leak_level), ("clog", -30)):
        values = draw_autoregression(rng, (400, 8), correlation)
        values[:, 0] = level + values[:, 0] * (normal_gain if fault == "normal" else 1)
        recordings.append(Recording(values, {"fault": fault}, fault))
    return Recordings.join(recordings, ["flow", *"abcdefg"])


def simulate_batches(seed, follows_hi=True):
    rng = np.random.default_rng(seed)
    hi = rng.random(150)
    lengths = 40 + 40 * (hi if follows_hi else rng.permutation(hi)) + rng.normal(0, 2, len(hi))
    return Recordings.join(
        [
            Recording(rng.normal(size=int(n)), {"hi": h}, str(i))
            for i, (n, h) in enumerate(zip(lengths, hi, strict=True))
        ]
    )


@pytest.mark.parametrize("correlation", [0.5, 0.97])
def test_other_runs_of_an_autocorrelated_process_pass(correlation):
    levels = [
        assess(simulate_faults(seed, correlation), simulate_faults(seed + 50, correlation)).level
        for seed in range(20)
    ]
    assert levels.count("pass") >= 19


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"normal_gain": 3}, "For fault=normal, flow has a standard deviation of"),
        ({"leak_level": 17}, "For fault=leak, flow averages 1"),
    ],
)
def test_a_wrong_class_fails_by_name(change, expected):
    verdict = assess(simulate_faults(0), simulate_faults(1, **change))
    assert verdict.level == "fail"
    assert verdict.sentence.startswith("1 of 3 conditions")
    assert expected in verdict.sentence


def test_batch_durations_must_follow_hi():
    real = simulate_batches(0)
    assert assess(real, simulate_batches(1), "batches").level == "pass"
    verdict = assess(real, simulate_batches(1, follows_hi=False), "batches")
    assert verdict.level == "fail"
    assert "For hi 0 to 0.2, batches last" in verdict.sentence


def test_a_sampled_class_must_last_as_long_as_the_real_one():
    def simulate_states(seed, cleaning_rows):
        rng = np.random.default_rng(seed)
        lengths = rng.poisson([60, cleaning_rows] * 40)
        states = np.repeat(["running", "cleaning"] * 40, lengths)
        return Recordings.join([Recording(rng.normal(size=len(states)), {"state": states})])

    real = simulate_states(0, 30)
    assert assess(real, simulate_states(1, 30)).level == "pass"
    assert "For state=cleaning, an episode lasts 10 rows" in assess(real, simulate_states(1, 10.3)).sentence


def test_months_are_compared_if_the_real_data_covers_a_year():
    def simulate_year(seed, day_count=365):
        days = np.arange(4 * day_count) / 4
        values = -10 * np.cos(2 * np.pi * days / 365) + 3 * draw_autoregression(
            np.random.default_rng(seed), days.shape, 0.8
        )
        data = Recordings.join([Recording(values)], ["temp"], sample_rate=1 / 21_600)
        return replace(data, start_times=np.zeros(1))

    real, other = simulate_year(0), simulate_year(1)
    assert assess(real, other).level == "pass"
    verdict = assess(real, replace(other, values=-other.values))
    assert verdict.level == "fail"
    assert "January" in verdict.sentence
    assert assess(simulate_year(0, day_count=100), other) is None
    assert "all 9 conditions" in assess(simulate_year(0, day_count=275), other).sentence


def test_export_logs_the_verdict(bundle, caplog):
    data = load_recordings("simulator")
    with caplog.at_level("INFO"):
        log_conditioning_verdict(
            bundle, replace(data, conditions=1 - data.conditions), np.ones(len(data.values), bool)
        )
    assert "Conditioning: fail" in caplog.text
