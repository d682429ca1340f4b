"""The degradation model and its filter, on simulated fleets with known remaining lives."""

import pickle
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from msgspec import structs
from scipy import stats
from scipy.signal import lfilter

from tsdiff_edge.data.metadata import build_metadata
from tsdiff_edge.data.recordings import Recording, Recordings
from tsdiff_edge.data.simulators.pumps import simulate_fleet
from tsdiff_edge.estimators.degradation import fit_degradation
from tsdiff_edge.estimators.degradation.lifetimes import fit_lifetime_prior
from tsdiff_runtime.bundle.degradation import DegradationModel
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.observed import ObservedRecording
from tsdiff_runtime.prognosis.filter import DegradationFilter
from tsdiff_runtime.prognosis.history import BinnedHistory

TRAINING_UNITS = 24


def fit_all_rows(data):
    return fit_degradation(data, np.ones(len(data.values), bool))


def filter_values(model, schema, values, first=None):
    tracker = DegradationFilter(model, schema, first)
    tracker.update(values, np.full((len(values), len(schema.conditions)), np.nan), np.full(len(values), -1))
    return tracker


def score_intervals(model, schema, lives, start, stop):
    """Return the coverage and the median width, in lifetimes, given each life from `start` to `stop`."""
    scores = []
    for values in lives:
        rows = slice(int(start * len(values)), int(stop * len(values)))
        summary = filter_values(model, schema, values[rows]).summarize()
        is_covered = summary.rul_low <= len(values) - rows.stop <= summary.rul_high
        scores.append((is_covered, (summary.rul_high - summary.rul_low) / len(values)))
    return np.mean(scores, axis=0)[0], np.median(scores, axis=0)[1]


@pytest.fixture(scope="module")
def fleet():
    """A model of some pumps, their schema, and the values of 30 other pumps."""
    data = simulate_fleet(TRAINING_UNITS + 30)
    lives = [data.values[data.rows(index)] for index in range(TRAINING_UNITS, len(data))]
    return fit_all_rows(data.take_first(TRAINING_UNITS)), data.schema, lives


@pytest.mark.parametrize(("start", "stop", "max_width"), [(0, 0.3, 0.35), (0, 0.7, 0.1), (0.6, 0.8, 0.15)])
def test_intervals_cover_the_remaining_life(fleet, start, stop, max_width):
    coverage, width = score_intervals(*fleet, start, stop)
    assert coverage >= 0.8
    assert width < max_width


def test_missing_channels_widen_the_interval(fleet):
    model, schema, lives = fleet
    partial_lives = [np.where(np.arange(6) == 4, values, np.nan) for values in lives]
    coverage, width = score_intervals(model, schema, partial_lives, 0, 0.7)
    assert coverage >= 0.8
    assert 1.5 * score_intervals(*fleet, 0, 0.7)[1] < width < 0.4


def test_without_readings_the_posterior_is_the_prior_given_survival(fleet):
    model, schema, _ = fleet
    prior, age = model.lifetime, 220
    log_lives = stats.t(prior.degrees_of_freedom, prior.location, prior.scale)
    expected = np.exp(log_lives.isf(log_lives.sf(np.log(age)) * np.array([0.5, 0.95, 0.05]))) - age
    summary = filter_values(model, schema, np.full((age, 6), np.nan)).summarize()
    np.testing.assert_allclose(summary[3:], expected, rtol=0.08)


def test_a_cycle_column_gives_the_age_of_the_first_row(fleet):
    model, schema, _ = fleet
    values = np.full((100, 6), np.nan)
    first = ObservedRecording(values, np.empty(0), np.empty(0), start_position=242.0, position_step=2.0)
    expected = filter_values(model, schema, np.full((220, 6), np.nan)).summarize().rul
    assert filter_values(model, schema, values, first).summarize().rul == pytest.approx(expected, rel=0.1)


def test_a_glitch_barely_moves_the_estimate(fleet):
    model, schema, lives = fleet
    values = lives[0][:-60].copy()
    values[50, 1] = 1e9
    assert filter_values(model, schema, values).summarize().rul == pytest.approx(60, abs=10)


def test_hi_is_estimated_along_the_history(fleet):
    model, schema, lives = fleet
    hi = filter_values(model, schema, lives[0][:-40]).estimate_hi(150)
    np.testing.assert_allclose(hi, np.minimum(np.arange(189, 39, -1) / 125, 1), atol=0.04)


def test_the_result_does_not_depend_on_the_chunks(fleet):
    model, schema, lives = fleet
    values, tracker = lives[0][:150], DegradationFilter(model, schema)
    for chunk in np.split(values, [1, 8, 8, 61, 140]):
        tracker.update(chunk, np.full((len(chunk), 1), np.nan), np.full(len(chunk), -1))
    np.testing.assert_allclose(tracker.summarize(), filter_values(model, schema, values).summarize(), 1e-3)


def test_the_history_keeps_exact_means_in_constant_memory():
    history = BinnedHistory(1, 3)
    for start in range(0, 10**5, 997):
        history.add_rows(np.arange(start, start + 997.0)[:, None])
    bins = history.get_bins()
    assert len(pickle.dumps(history)) < 2000
    assert bins.counts.sum() == history.row_count
    np.testing.assert_allclose(bins.means[:, 0], history.row_count - 1 - bins.ages)


def test_three_units_with_slow_noise_are_not_overconfident():
    rng, coverages = np.random.default_rng(0), []
    for _ in range(8):
        lives = []
        for row_count in np.exp(rng.normal(6, 0.15, 7)).astype(int):
            ages = np.linspace(0, 1, row_count)[:, None]
            drift = lfilter([0.005], [1, -0.99], rng.normal(size=(row_count, 2)), axis=0)
            noise = drift + rng.normal(0, 0.03, 2) + rng.normal(0, 0.01, drift.shape)
            lives.append(Recording(ages ** rng.uniform(2, 3) * [1, -1] + noise, {"hi": 1 - ages[:, 0]}))
        data = Recordings.join(lives[:3])
        values = [life.values for life in lives[3:]]
        coverages.append(score_intervals(fit_all_rows(data), data.schema, values, 0, 0.6)[0])
    assert np.mean(coverages) >= 0.8


def test_the_lifetime_prior_is_the_textbook_prediction_interval():
    lifetimes = np.array([400.0, 500.0, 700.0])
    prior = fit_lifetime_prior(lifetimes, lifetimes, np.empty((3, 0)))
    assert prior.degrees_of_freedom == 2
    assert prior.scale == pytest.approx(np.log(lifetimes).std(ddof=1) * np.sqrt(1 + 1 / 3))


def test_censored_lives_give_the_maximum_likelihood_lifetime():
    log_lives = np.random.default_rng(0).normal(6, 0.3, 200)
    is_censored, observed = log_lives > 6.1, np.minimum(log_lives, 6.1)
    expected, _ = stats.norm.fit(stats.CensoredData.right_censored(observed, is_censored))
    prior = fit_lifetime_prior(np.exp(observed), np.where(is_censored, np.nan, 100), np.empty((200, 0)))
    assert prior.location == pytest.approx(expected, abs=1e-3)


def test_a_listed_condition_shifts_the_lifetime():
    rng, lives = np.random.default_rng(0), []
    for duty, median in [("heavy", 100), ("light", 400)] * 5:
        hi = np.linspace(1, 0, round(median * rng.uniform(0.9, 1.1)))
        lives.append(Recording(rng.normal(size=len(hi)), {"hi": hi, "duty": duty}))
    data = Recordings.join(lives)
    model = fit_all_rows(data)
    for duty, expected in enumerate([40, 340]):
        tracker = DegradationFilter(model, data.schema)
        tracker.update(rng.normal(size=(60, 1)), np.tile([np.nan, duty], (60, 1)), np.full(60, -1))
        assert tracker.summarize().rul == pytest.approx(expected, rel=0.25)


def test_running_units_are_censored_and_their_hi_is_ignored():
    data = simulate_fleet(4)
    longest = data.units[np.diff(data.bounds).argmax()]
    model = fit_all_rows(replace(data, running_units=(longest,)))
    assert model.lifetime.degrees_of_freedom == 2
    assert model.lifetime.location > fit_all_rows(data).lifetime.location


def build_unusual_fleet(kind):
    rng, lives = np.random.default_rng(0), []
    for row_count in {"one life": [90], "shortest": [8, 9, 8], "unequal": [10, 12, 900]}.get(kind, [90, 90]):
        hi = np.linspace(1, 0.7 if kind == "unfinished" else 0, row_count)
        values = np.column_stack([1 - hi + rng.normal(0, 0.05, row_count), np.full(row_count, 5.0)])
        conditions = {"hi": hi}
        if kind == "noiseless":
            values = np.column_stack([1e9 + np.arange(row_count), 2 * hi, hi > 0.5])
        elif kind == "wide":
            values = values[:, :1] * rng.normal(size=60) + rng.normal(size=(row_count, 60))
        elif kind == "regimes":
            regimes = rng.integers(2, size=row_count)
            values, conditions = values + 100 * regimes[:, None], {"hi": hi, "regime": regimes, "load": 3.0}
        lives.append(Recording(values, conditions, str(len(lives))))
    return Recordings.join(lives)


@pytest.mark.parametrize(
    "kind", ["one life", "shortest", "unequal", "unfinished", "noiseless", "wide", "regimes"]
)
def test_an_unusual_fleet_gives_a_storable_model(kind):
    data = build_unusual_fleet(kind)
    model = msgspec.json.decode(msgspec.json.encode(fit_all_rows(data)), type=DegradationModel)
    rows = slice(data.bounds[-2], (data.bounds[-2] + data.bounds[-1]) // 2)
    summary = filter_values(model, data.schema, data.values[rows]).summarize()
    assert summary.hi_low <= data.conditions[rows.stop - 1, 0] <= summary.hi_high


def test_a_constant_hi_gives_no_model():
    assert fit_all_rows(Recordings.join([Recording(np.arange(50.0), {"hi": 0.5})])) is None


def test_stored_shapes_are_checked(fleet):
    data = simulate_fleet(2)
    metadata = build_metadata(data, np.ones(len(data.values), bool), 20)
    stored = msgspec.to_builtins(structs.replace(metadata, degradation=fleet[0]))
    stored["degradation"]["noise"]["slow"] = [[1.0] * 5]
    with pytest.raises(msgspec.ValidationError, match="degradation's slow"):
        msgspec.convert(stored, ModelMetadata)


def test_an_indefinite_covariance_is_refused(fleet):
    model, schema, lives = fleet
    noise = structs.replace(model.noise, offset=(-1e6 * np.eye(len(model.noise.fast))).tolist())
    with pytest.raises(TsdiffError, match="positive definite"):
        filter_values(structs.replace(model, noise=noise), schema, lives[0]).summarize()
