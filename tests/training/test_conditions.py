"""The output follows the request. The networks are barely trained, so the conditional moments must do it."""

import numpy as np
import pytest

from plants import SMALL_PLANT_SETTINGS, simulate_ar1, write_table
from tsdiff_edge import Recording, Recordings, load_teacher, train
from tsdiff_edge.batches.mirror_images import add_mirror_images
from tsdiff_edge.batches.plant_rows import PlantRows
from tsdiff_edge.data.resolution import fit_channel_resolution
from tsdiff_edge.estimators.moments import compute_autocorrelation_time
from tsdiff_edge.training.run import Run
from tsdiff_runtime.bundle.metadata import Channel

SETTINGS = SMALL_PLANT_SETTINGS | {"stages.recipe": "plant", "training.updates": 60, "data.validation": 0}
EPISODE_ROWS = 150


def compute_leak_course(ages):
    return 40 * (1 - np.exp(-ages / 15)) - 15 * (1 - np.exp(-ages / 60))


def simulate_process(rng, row_count, pressure=0.0, flow_deviation=1.0):
    channels = [
        100 + pressure + simulate_ar1(rng, 0.7, row_count),
        50 + flow_deviation * simulate_ar1(rng, 0.5, row_count),
        20 + simulate_ar1(rng, 0.95, row_count),
    ]
    return np.column_stack(channels).round(2)


@pytest.fixture(scope="module")
def fault_run(tmp_path_factory):
    """One recording of every class. No fault affects the third channel, which drifts slowly."""
    rng = np.random.default_rng(0)
    episodes = {
        "normal": simulate_process(rng, 1500),
        "leak": simulate_process(rng, EPISODE_ROWS, pressure=compute_leak_course(np.arange(EPISODE_ROWS))),
        "surge": simulate_process(rng, EPISODE_ROWS, flow_deviation=30),
    }
    recordings = [Recording(values, {"fault": name}, name) for name, values in episodes.items()]
    data = Recordings.join(recordings, ["pressure", "flow", "temperature"])
    return train(data, tmp_path_factory.mktemp("faults") / "run", settings=SETTINGS, device="cpu")


@pytest.fixture(scope="module")
def fault_generator(fault_run):
    return load_teacher(fault_run, steps=2, backend="cpu")


def load_generator(table, directory, **options):
    path = write_table(directory / "table.csv", table)
    run = train(path, directory / "run", settings=SETTINGS, device="cpu", **options)
    return load_teacher(run, steps=2, backend="cpu")


@pytest.mark.parametrize("pole", [0.0, 0.5, 0.9])
def test_the_autocorrelation_time_of_an_ar1_process_is_the_known_one(pole):
    values = simulate_ar1(np.random.default_rng(0), pole, 50_000)
    assert compute_autocorrelation_time(values) == pytest.approx((1 + pole) / (1 - pole), rel=0.15)


@pytest.mark.parametrize(("fault", "expected"), [("normal", 1), ("surge", 30)])
def test_a_class_keeps_its_spread(fault_generator, fault, expected):
    flow = fault_generator.generate(200, fault=fault, seed=0).values[..., 1]
    assert flow.std() == pytest.approx(expected, rel=0.3)


def test_a_fault_follows_its_course_from_the_onset(fault_generator):
    pressure = fault_generator.generate(32, length=200, fault="leak", onset=70, seed=0).values[..., 0]
    expected = 100 + compute_leak_course((np.arange(200) - 70).clip(min=0))
    np.testing.assert_allclose(pressure.mean(axis=0), expected, atol=3)


def test_a_stream_that_changes_to_a_fault_starts_at_its_onset(fault_generator):
    stream = fault_generator.stream(rows=100, fault="normal", seed=0)
    next(stream)
    stream.change(fault="leak")
    pressure = next(stream).values[0, :, 0]
    np.testing.assert_allclose(pressure, 100 + compute_leak_course(np.arange(100)), atol=6)


def test_a_gap_in_a_fault_is_imputed_at_its_age(fault_generator, tmp_path):
    ages = np.arange(250) - 100
    values = simulate_process(np.random.default_rng(1), 250, pressure=compute_leak_course(ages.clip(min=0)))
    table = dict(zip(("pressure", "flow", "temperature"), values.T.astype(str), strict=True))
    table["pressure"][20:25] = table["pressure"][160:220] = ""
    path = write_table(tmp_path / "gaps.csv", table | {"fault": np.where(ages < 0, "normal", "leak")})
    pressure = fault_generator.generate(16, fill=path, seed=0).values[..., 0].mean(axis=0)
    np.testing.assert_allclose(pressure[160:220], values[160:220, 0], atol=4)


def test_windows_of_a_fault_cover_its_whole_course(fault_generator):
    means = fault_generator.generate(300, fault="leak", seed=0).values[..., 0].mean(axis=1)
    assert means.min() < 117
    assert np.median(means) == pytest.approx(127, abs=2)


def test_the_chance_drift_of_one_episode_is_not_taken_for_the_fault(fault_run):
    run = Run.load(fault_run)
    rows = PlantRows.from_recordings(run.data, run.training_mask, run.metadata)
    column = [column.name for column in run.metadata.plant.columns].index("temperature")
    assert np.ptp(rows.moments.location[:, column]) < 0.5 * rows.quantized[:, column].std()

    extended = add_mirror_images(rows)
    is_scarce = extended.covariates.conditions[:, 0] != run.metadata.schema.conditions[0].classes.index(
        "normal"
    )
    assert len(extended) == len(rows) + 2 * EPISODE_ROWS
    assert extended.standardized[is_scarce, column].mean() == pytest.approx(0, abs=1e-4)


def test_a_setting_between_two_trained_ones_lands_between_them(tmp_path):
    rng, course = np.random.default_rng(0), np.minimum(np.arange(24) / 6, 1)
    holds = np.repeat(np.resize([400, 500, 600], 18), len(course))
    cavity = (holds * np.tile(course, 18) + 2 * rng.normal(size=len(holds))).round(1)
    table = {"shot": np.arange(len(holds)) // len(course), "hold": holds, "cavity": cavity}
    generator = load_generator(table, tmp_path, run_column="shot", conditions=["hold"])
    batches = generator.generate(40, batches=True, hold=450, seed=0)
    np.testing.assert_allclose([batch[10:, 0].mean() for batch in batches.values], 450, rtol=0.02)


def test_a_class_of_a_few_rows_has_its_real_strength(tmp_path):
    is_jammed = np.arange(1200) % 200 >= 197
    load = (50 + 40 * is_jammed + 3 * simulate_ar1(np.random.default_rng(0), 0.6, 1200)).round(1)
    generator = load_generator(
        {"load": load, "fault": np.where(is_jammed, "jam", "ok")}, tmp_path, conditions=["fault"]
    )
    assert generator.metadata.plant.varying_conditions == ("fault",)
    assert generator.generate(50, fault="jam", seed=0).values.mean() == pytest.approx(90, abs=4)

    unlabelled = write_table(tmp_path / "unlabelled.csv", {"load": load[150:250], "fault": [""] * 100})
    labels = generator.generate(4, fill=unlabelled, seed=0).conditions["fault"]
    assert (labels[:, 47:50] == "jam").all()
    assert (labels == "jam").sum() == 4 * 3


def test_the_season_follows_the_start(tmp_path):
    days = np.arange(4 * 365) / 4
    weather = 3 * simulate_ar1(np.random.default_rng(0), 0.8, len(days))
    table = {
        "time": np.datetime64("2025-01-01T00:00") + np.arange(len(days)) * np.timedelta64(6, "h"),
        "temperature": (12 - 11 * np.cos(2 * np.pi * (days - 15) / 365) + weather).round(1),
    }
    generator = load_generator(table, tmp_path)
    for start, expected in (("2031-01-05T00:00", 1), ("2031-07-05T00:00", 23)):
        values = generator.generate(16, length=80, start=start, seed=0).values
        assert values.mean() == pytest.approx(expected, abs=2)


def test_a_level_that_follows_wear_stays_at_the_requested_hi(tmp_path):
    lives = [np.linspace(0, 1, row_count) for row_count in (300, 340, 380, 420, 460)]
    table = {
        "filter": np.repeat(np.arange(len(lives)), [len(life) for life in lives]),
        "dp": (20 + 230 * np.concatenate(lives) ** 2).round(1),
    }
    generator = load_generator(table, tmp_path, run_column="filter", run_to_failure=True)
    values = generator.generate(2, length=1000, hi=0.5, seed=0).values
    data = Run.load(tmp_path / "run").data
    real = data.values[np.abs(data.conditions[:, 0] - 0.5) < 0.02]
    assert values.min() > real.min() - 7
    assert values.max() < real.max() + 7


def test_an_analysers_held_readings_are_not_taken_for_its_only_levels():
    readings = np.random.default_rng(0).normal(0.84, 0.05, 700).round(5).astype(np.float32)
    held = fit_channel_resolution(Channel("analyser"), readings.repeat(5), True)
    assert (held.levels, held.resolution) == ((), 1e-5)
    recurring = fit_channel_resolution(Channel("converter"), np.tile(readings, 5), True)
    assert len(recurring.levels) == len(np.unique(readings))
