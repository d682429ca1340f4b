"""The series model on signals with known statistics. An untrained teacher is the fitted Gaussian."""

import numpy as np
import pytest
from scipy.signal import lfilter

from support import assert_one_recording
from tsdiff_edge import Recording, Recordings, load_teacher, train
from tsdiff_edge.data.datasets.cmapss import read_cmapss
from tsdiff_edge.estimators.autoregression import find_period, fit_autoregression
from tsdiff_edge.evaluation.continuity import discriminate_joins, measure_block_line, measure_drift
from tsdiff_runtime import TsdiffError
from tsdiff_runtime.engines.gaussian.joins import compute_join_rows
from tsdiff_runtime.engines.gaussian.model import APERIODIC, PERIODIC_ENVELOPE, PERIODIC_SIGNAL

POLE = 0.95


def load_untrained_teacher(data, run_directory, window):
    settings = {"training.updates": 1, "training.learning_rate": 1e-9, "training.batch": 8}
    settings["stages.recipe"] = "mixture"
    return load_teacher(
        train(data, run_directory, window=window, settings=settings, device="cpu"), backend="cpu", steps=1
    )


def simulate_ar1(shape, seed=0):
    """Return an AR(1) process of variance 1 along the first axis."""
    return lfilter(
        [np.sqrt(1 - POLE**2)], [1, -POLE], np.random.default_rng(seed).standard_normal(shape), axis=0
    )


@pytest.fixture(scope="module")
def ar1_generator(tmp_path_factory):
    """Two channels that differ by a little noise."""
    signal = simulate_ar1((40_000, 1)) + [0, 0.1] * np.random.default_rng(1).standard_normal((40_000, 2))
    return load_untrained_teacher(
        Recordings.join([Recording(signal)]), tmp_path_factory.mktemp("ar1") / "run", 32
    )


def test_an_ar1_process_keeps_its_autocorrelation_across_joins(ar1_generator):
    values = ar1_generator.generate(20, length=5000, seed=0).values
    assert values[..., 0].std() == pytest.approx(1, abs=0.12)
    assert np.mean(values[:, 30:, 0] * values[:, :-30, 0]) / values[..., 0].var() == pytest.approx(
        POLE**30, abs=0.08
    )
    joins = [compute_join_rows(ar1_generator.metadata, 0, index, 5000) for index in range(20)]
    steps = np.concatenate(
        [np.diff(rows[:, 0])[join_rows - 1] for rows, join_rows in zip(values, joins, strict=True)]
    )
    assert steps.std() == pytest.approx(np.sqrt(2 - 2 * POLE), rel=0.08)
    assert discriminate_joins(list(values), joins).accuracy < 0.55


def test_the_measures_detect_concatenated_windows(ar1_generator):
    values = ar1_generator.generate(1000, seed=0).values.reshape(10, 3200, 2)
    assert discriminate_joins(list(values), [np.arange(32, 3200, 32)] * 10).accuracy > 0.7
    assert measure_block_line(values, 32, (32, 32)) > 1.5
    first, last = values[:, :320], values[:, -320:]
    (shift, margin), *_ = measure_drift(first, last + np.float32([0, 2]))
    assert shift == pytest.approx(2 + (last - first)[..., 1].mean(), abs=1e-4)
    assert 0.05 < margin < 0.5


def test_forecasts_and_imputed_values_have_the_true_conditional_distribution(ar1_generator):
    observed = np.full((40, 2), 2, np.float32)
    forecasts = ar1_generator.generate(1500, continue_from=observed, length=10, seed=0).values[:, -1, 0]
    assert forecasts.mean() == pytest.approx(2 * POLE**10, abs=0.2)
    assert forecasts.std() == pytest.approx(np.sqrt(1 - POLE**20), rel=0.15)
    observed[15:24], observed[30:, 1] = np.nan, np.nan
    draws = ar1_generator.generate(1500, fill=observed, seed=0).values
    # The middle of a gap, 5 rows from the observed values on both sides.
    assert draws[:, 19, 0].mean() == pytest.approx(4 * POLE**5 / (1 + POLE**10), abs=0.15)
    assert draws[:, 19, 0].std() == pytest.approx(np.sqrt((1 - POLE**10) / (1 + POLE**10)), rel=0.15)
    assert np.std(draws[:, 35, 1] - 2) == pytest.approx(0.1, rel=0.3)


def test_a_model_without_wear_has_no_lives(ar1_generator):
    with pytest.raises(TsdiffError, match="--run-to-failure"):
        ar1_generator.generate(lives=True)


def test_the_autoregression_recovers_a_lag_between_two_channels():
    rng = np.random.default_rng(0)
    lead = simulate_ar1((48, 600)).T[:, 8:]
    windows = np.stack([lead[:, 1:], lead[:, :-1] + 0.1 * rng.standard_normal((600, 39))], axis=2)
    predictor, _ = fit_autoregression(windows, 4, np.inf, rng)
    np.testing.assert_allclose(predictor[-2:], [[POLE, 1], [0, 0]], atol=0.08)


def test_a_period_is_found_in_a_signal_and_in_its_envelope():
    rng = np.random.default_rng(0)
    noise, phase = (
        rng.standard_normal((64, 256, 1)),
        np.arange(256)[:, None] + rng.integers(40, size=(64, 1, 1)),
    )
    assert find_period(noise, 64) == (APERIODIC, 0)
    assert find_period(0.5 * noise + np.sin(2 * np.pi * phase / 24), 64) == (PERIODIC_SIGNAL, 24)
    assert find_period(noise * (0.1 + (phase % 40 < 8)), 64) == (PERIODIC_ENVELOPE, 40)


@pytest.mark.parametrize("subset", ["FD001", "FD002"])
def test_lives_of_engines_read_back_as_cmapss_text(cmapss, tmp_path, subset):
    real = read_cmapss([cmapss / f"train_{subset}.txt"])
    generator = load_untrained_teacher(real.select(range(40)), tmp_path / "run", 24)
    generator.write(tmp_path / "train_mine.txt", 20, lives=True, seed=0)
    lives, reloaded = generator.generate(20, lives=True, seed=0), read_cmapss([tmp_path / "train_mine.txt"])
    np.testing.assert_array_equal(reloaded.values, lives.values[np.isfinite(lives.values[..., 0])])
    np.testing.assert_allclose(
        reloaded.conditions[:, 0], lives.conditions["hi"][np.isfinite(lives.values[..., 0])], atol=1e-6
    )
    assert reloaded.schema.regimes == real.schema.regimes
    assert np.loadtxt(tmp_path / "RUL_mine.txt").shape == (20,)
    assert_one_recording(generator, rows=300, blocks=((1, 70), (100, 3)), hi=0.5)


def test_lifetimes_follow_the_class_and_a_load_between_the_trained_ones(tmp_path):
    units = [
        Recording(simulate_ar1((rows, 2), rows), {"hi": np.linspace(1, 0, rows), "duty": duty, "load": load})
        for duty, median in (("hard", 50), ("light", 120))
        for load, factor in ((1, 2), (3, 1))
        for rows in np.rint(median * factor * np.linspace(0.95, 1.05, 5)).astype(int)
    ]
    generator = load_untrained_teacher(Recordings.join(units), tmp_path / "run", 16)
    for duty, load, expected in (("hard", 3, 50), ("light", 1, 240), ("light", 2, 170)):
        lengths = generator.create_job(50, lives=True, duty=duty, load=load, seed=0).layout.lengths
        np.testing.assert_allclose(lengths, expected, rtol=0.1)


def test_hi_without_a_cap_can_be_requested_up_to_the_initial_value_of_the_class(tmp_path):
    rng = np.random.default_rng(0)
    units = [
        Recording(5 * hi[:, None] + 0.3 * rng.normal(size=(len(hi), 2)), {"hi": hi, "bought": bought})
        for bought, first in (("new", 1), ("used", 0.6))
        for hi in (np.linspace(first, 0, rows) for rows in range(40, 50))
    ]
    generator = load_untrained_teacher(Recordings.join(units), tmp_path / "run", 16)
    rows = generator.generate(50, length=30, hi=(1, 0), bought="new", seed=0).values.mean(axis=(0, 2))
    np.testing.assert_allclose(rows, np.linspace(5, 0, 30), atol=0.25)
    windows = generator.generate(200, hi=1, bought="new", seed=0)
    assert (windows.conditions["hi"] == 1).all()
    assert windows.values[:, 0].mean() == pytest.approx(5, abs=0.4)  # a life's first window
    with pytest.raises(TsdiffError, match=r"for bought=used, 0 to 0\.6\."):
        generator.generate(hi=0.7, bought="used")


def test_every_failure_mode_keeps_its_covariance_and_its_proportion_in_a_small_fleet(tmp_path):
    """One mode's units differ only in channel 1, and the other's only in channel 2."""
    rng, hi = np.random.default_rng(0), np.linspace(1, 0, 60)
    offsets = [[8 * mode, *rng.normal(size=2) * [mode, 1 - mode]] for mode in (0, 0, 1) * 20]
    units = [Recording(offset + 0.2 * rng.normal(size=(60, 3)), {"hi": hi}) for offset in offsets]
    generator = load_untrained_teacher(Recordings.join(units), tmp_path / "run", 16)
    means = generator.generate(300, lives=True, seed=0).values.mean(axis=1)
    is_second_mode = means[:, 0] > 4
    assert means[~is_second_mode, 1].std() < 0.08
    assert means[is_second_mode, 2].std() < 0.08
    np.testing.assert_allclose(means.std(axis=0), np.std(offsets, axis=0), rtol=0.2)
    assert is_second_mode.reshape(-1, 30).sum(axis=1).std() < 1.2  # 2.6 with independent draws


def test_wear_keeps_its_rate_across_the_cap_in_lives_of_any_length(tmp_path):
    rng, countdowns = np.random.default_rng(0), [np.arange(rows)[::-1] for rows in range(60, 300, 8)]
    units = [
        Recording(
            10 * np.exp(-remaining_rows / 40)[:, None] + 0.1 * rng.normal(size=(len(remaining_rows), 2)),
            {"hi": np.minimum(remaining_rows / 50, 1)},
        )
        for remaining_rows in countdowns
    ]
    lives = load_untrained_teacher(Recordings.join(units), tmp_path / "run", 16).generate(
        100, lives=True, seed=0
    )
    for values, rows in zip(lives.values, lives.lengths, strict=True):
        errors = values[:rows, 0] - 10 * np.exp(-np.arange(rows)[::-1] / 40)
        assert np.abs(np.convolve(errors, np.ones(10) / 10, "valid")).max() < 0.2


def test_units_keep_a_separate_offset_in_every_one_of_many_channels(tmp_path):
    rng, hi = np.random.default_rng(0), np.linspace(1, 0, 80)
    rows = rng.normal(size=(60, 1, 24)) + 0.3 * rng.normal(size=(60, 80, 24)) + hi[:, None]
    generator = load_untrained_teacher(
        Recordings.join([Recording(unit, {"hi": hi}) for unit in rows]), tmp_path / "run", 16
    )
    values = generator.generate(50, length=400, hi=0.5, seed=0).values
    assert values.std(axis=1).mean() == pytest.approx(0.3, rel=0.1)
    assert values.mean(axis=1).std(axis=0).mean() == pytest.approx(1, rel=0.2)


def test_every_repair_of_one_machine_begins_a_new_life(tmp_path):
    hi = np.concatenate([np.linspace(1, 0, rows) for rows in range(80, 140, 3)])
    machine = Recordings.join([Recording(simulate_ar1((len(hi), 2)), {"hi": hi})])
    lengths = (
        load_untrained_teacher(machine, tmp_path / "run", 16)
        .create_job(300, lives=True, seed=0)
        .layout.lengths
    )
    np.testing.assert_allclose(np.quantile(lengths, [0, 0.5, 1]), [80, 108, 137], atol=5)


def test_a_hi_that_only_jitters_gives_no_lifetimes(tmp_path):
    jitter = 0.5 + 0.01 * np.random.default_rng(0).standard_normal((8, 100))
    units = [Recording(simulate_ar1((100, 2), seed), {"hi": hi}) for seed, hi in enumerate(jitter)]
    assert not load_untrained_teacher(Recordings.join(units), tmp_path / "run", 16).knows_lifetimes
