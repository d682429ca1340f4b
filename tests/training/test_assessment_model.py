"""The calibration of `assess`, on fresh draws from known processes."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from tsdiff_edge.data.metadata import build_metadata
from tsdiff_edge.data.recordings import Recording, Recordings
from tsdiff_edge.estimators.assessment import fit_assessment_model
from tsdiff_runtime import TsdiffError
from tsdiff_runtime.assessment.assessor import assess_data


def fit_assessor(recordings, window):
    data = Recordings.join(recordings)
    is_training = np.ones(len(data.values), bool)
    metadata = build_metadata(data, is_training, window)
    model = fit_assessment_model(data, is_training, metadata)
    return lambda source: assess_data(source, metadata, model)


def simulate_process(seed, row_count, channel_count=3, pole=0.9):
    """Return channels that follow one slow signal, each with its own noise."""
    rng = np.random.default_rng(seed)
    signal = lfilter([np.sqrt(1 - pole**2)], [1, -pole], rng.normal(size=row_count))
    return signal[:, None] + 0.1 * rng.normal(size=(row_count, channel_count))


def test_scores_of_new_rows_are_uniform():
    scores = fit_assessor([Recording(simulate_process(0, 30_000))], 16)(simulate_process(1, 60_000))[
        "anomaly_score"
    ]
    assert np.mean(scores > 0.5) == pytest.approx(0.5, abs=0.04)
    assert 0.005 < np.mean(scores > 0.99) < 0.02


def test_slow_variation_is_not_reported_as_drift():
    assess = fit_assessor([Recording(simulate_process(0, 40_000, pole=0.998))], 8)
    assessment = assess(np.stack([simulate_process(seed, 8000, pole=0.998) for seed in range(1, 6)]))
    assert {verdict.status for verdict in assessment.verdicts} == {"matches"}


def test_a_broken_tie_is_found_in_a_table_wider_than_one_mixture():
    assess, values = (
        fit_assessor([Recording(simulate_process(0, 2000, 130))], 16),
        simulate_process(1, 320, 130),
    )
    values[160:, 100] = simulate_process(2, 160, 1)[:, 0]
    assert str(assess(values)) == "channel_101 has drifted since row 160."


def test_a_listed_class_is_held_against_the_readings():
    recordings = [
        Recording(simulate_process(seed, 3000) + np.array([seed, 0, 0]), {"state": state})
        for seed, state in enumerate(("normal", "leak"))
    ]
    assess = fit_assessor(recordings, 16)
    leaking = pd.DataFrame(
        simulate_process(2, 320) + np.array([1, 0, 0]), columns=[f"channel_{n}" for n in "123"]
    )
    assert assess(leaking).verdicts[0].status == "matches"
    assert assess(leaking.assign(state="leak")).verdicts[0].status == "matches"
    assert str(assess(leaking.assign(state="normal"))) == "channel_1 has drifted since row 0."


def test_a_weak_tone_is_found_in_vibration():
    rng, window = np.random.default_rng(0), 512
    healthy, values = (
        lfilter([1], [1, -0.9], rng.normal(size=(count * window, 2)), axis=0) for count in (200, 20)
    )
    values[10 * window :, 1] += 0.5 * np.sin(2 * np.arange(10 * window))  # 2% of the channel's power
    assert str(fit_assessor([Recording(healthy)], window)(values)) == "channel_2 has drifted since row 5120."


def test_too_few_rows_give_no_calibration():
    assess = fit_assessor([Recording(simulate_process(0, 60))], 16)
    with pytest.raises(TsdiffError, match="shorter --window"):
        assess(simulate_process(1, 60))


@pytest.mark.parametrize("window", [2, 8])
def test_the_fewest_rows_give_finite_scores_and_a_note(window):
    assessment = fit_assessor([Recording(simulate_process(0, 4 * window))], window)(simulate_process(1, 60))
    assert np.isfinite(assessment["anomaly_score"]).all()
    assert "only 4 windows" in assessment.notes[-1]
