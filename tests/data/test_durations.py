"""Durations, lifetimes and a meter's initial total follow the conditions."""

import numpy as np
import pytest

from released.models import get_model_directory
from tsdiff_edge.data.columns import fit_initial_totals
from tsdiff_edge.data.metadata import build_metadata
from tsdiff_edge.data.recordings import Recording, Recordings
from tsdiff_edge.data.timing import fit_batch_durations, fit_life_durations
from tsdiff_runtime.bundle.autoregressive import DurationQuantiles, QuantizedColumn
from tsdiff_runtime.bundle.manifest import Bundle
from tsdiff_runtime.design_matrix import DesignMatrix, apply_location_scale
from tsdiff_runtime.engines.autoregressive.durations import sample_durations
from tsdiff_runtime.engines.autoregressive.time_features import BatchTimeSource
from tsdiff_runtime.rules import Meter

PROBABILITIES = (np.arange(200) + 0.5) / 200


def join_recordings(lengths, conditions):
    pairs = enumerate(zip(lengths, conditions, strict=True))
    data = Recordings.join([Recording(np.arange(length), values, str(i)) for i, (length, values) in pairs])
    return data, build_metadata(data, np.ones(len(data.values), bool), 8)


def fit_sampler(fit, lengths, conditions):
    """Return a function from condition values to evenly spaced quantiles of the rows and the decline rows."""
    data, metadata = join_recordings(np.rint(lengths).astype(int), conditions)
    durations = fit(data, metadata)
    return lambda *values: sample_durations(metadata, durations, np.float32([values]), PROBABILITIES[None])


@pytest.mark.parametrize("hi", [0.05, 0.5, 0.9])
def test_a_batch_follows_a_curved_dependence_on_hi_in_its_mean_and_spread(hi):
    def get_moments(hi):
        return 240 - 120 * np.exp(-5 * hi), 2 + 8 * (1 - hi)

    rng = np.random.default_rng(0)
    trained = rng.random(400)
    sample = fit_sampler(fit_batch_durations, rng.normal(*get_moments(trained)), [{"hi": x} for x in trained])
    assert sample(hi)[0].mean() == pytest.approx(get_moments(hi)[0], rel=0.02)
    assert sample(hi)[0].std() == pytest.approx(get_moments(hi)[1], rel=0.3)


def test_a_setting_between_two_trained_ones_gives_a_duration_between_them():
    settings = np.repeat([400, 500, 600], 10)
    lengths = np.random.default_rng(0).normal(settings / 4, 1)
    rows = fit_sampler(fit_batch_durations, lengths, [{"hold": x} for x in settings])(450)[0]
    assert np.abs(rows - 112.5).max() < 4


def test_a_scarce_class_is_shrunk_unless_classes_really_differ():
    conditions = [{"product": name} for name in np.repeat(list("abcdez"), [30] * 5 + [1])]
    noise = np.append(np.random.default_rng(0).normal(0, 5, 150), 10)
    assert fit_sampler(fit_batch_durations, 100 + noise, conditions)(5)[0].mean() < 103
    differences = np.repeat([0, 40, -30, 80, 20, 50], [30] * 5 + [1])
    assert fit_sampler(fit_batch_durations, 100 + noise + differences, conditions)(5)[0].mean() > 150


def test_durations_that_the_classes_determine_stay_exact():
    conditions = [{"line": line, "product": product} for line in "ab" for product in "xy"] * 4
    sample = fit_sampler(fit_batch_durations, [50, 90, 80, 60] * 4, conditions)
    assert [set(sample(*classes)[0][0]) for classes in np.ndindex(2, 2)] == [{50}, {90}, {80}, {60}]


def test_a_class_of_fixed_duration_stays_tight_beside_a_variable_one():
    lengths = [100] * 30 + list(np.random.default_rng(0).normal(150, 20, 30))
    sample = fit_sampler(fit_batch_durations, lengths, [{"product": name} for name in "a" * 30 + "b" * 30])
    assert np.abs(sample(0)[0] - 100).max() <= 1
    assert sample(1)[0].std() == pytest.approx(np.std(lengths[30:]), rel=0.2)


def test_extrapolation_stays_within_the_trained_durations():
    sample = fit_sampler(fit_batch_durations, range(20, 120, 10), [{"load": x} for x in range(10)])
    assert [set(sample(load)[0][0]) for load in (-1e6, 1e6)] == [{20}, {110}]


@pytest.mark.parametrize("cap", [None, 60])
def test_a_lifetime_follows_the_load_and_hi_declines_as_in_training(cap):
    loads = np.repeat([1, 2, 3], 8)
    lengths = np.rint(np.random.default_rng(0).normal(800 / 2**loads, 3)).astype(int)
    conditions = [
        {"hi": np.minimum(np.arange(length)[::-1] / (cap or length - 1), 1), "load": load}
        for length, load in zip(lengths, loads, strict=True)
    ]
    rows, decline_rows = fit_sampler(fit_life_durations, lengths, conditions)(0.3, 1.5)
    assert rows.mean() == pytest.approx(283, rel=0.03)
    assert rows.std() < 8
    np.testing.assert_allclose(decline_rows, cap or rows - 1, atol=0.5)


def test_a_table_of_format_2_serves_its_class():
    metadata = join_recordings([20] * 3, [{"product": name} for name in "abc"])[1]
    tables = (DurationQuantiles((), (10, 90)), DurationQuantiles((1,), (70, 80)))
    rows = sample_durations(metadata, tables, np.float32([[0], [1]]), np.full((2, 1), 0.5))[0]
    assert rows.tolist() == [[50], [75]]


def test_every_batch_of_a_recording_is_drawn_for_its_first_row():
    plant = Bundle.read(get_model_directory(2, "batches") / "model.tsdiff").manifest.card.plant
    source = BatchTimeSource(plant, np.array([0]), np.array([10]), lambda first_rows: first_rows)
    assert np.flatnonzero(source(np.arange(100))[1].position == 0).tolist() == [0, 10, 20, 40, 80]


def test_a_meters_initial_total_follows_wear_in_its_mean_and_spread():
    lengths = np.arange(200, 400, 10)
    data, metadata = join_recordings(lengths, [{"hi": np.linspace(1, 0, length)} for length in lengths])
    design_matrix, times = DesignMatrix(metadata), np.full(len(data.values), np.nan)
    column = fit_initial_totals(
        QuantizedColumn("hours"), Meter("hours"), data.values[:, 0], design_matrix, data.conditions, times
    )
    for hi in (0.1, 0.5, 0.9):
        design, quantiles = design_matrix.encode(np.float32([[hi]])), np.array(column.initial_totals)
        totals = apply_location_scale(design, column.total_gains, column.total_log_scale, quantiles)
        assert totals.mean() == pytest.approx((1 - hi) * 306, rel=0.05)
        assert totals.std() == pytest.approx((1 - hi) * 57, rel=0.25)
