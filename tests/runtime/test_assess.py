"""`assess` on bundles: its table, verdicts, files and refusals. Nothing here imports torch."""

import json
import tracemalloc
from dataclasses import replace

import msgspec
import numpy as np
import pandas as pd
import pytest

from plants import ROW_COUNT, WINDOW, simulate_plant_table
from released.models import get_model_directory
from support import assert_refused, run_cli
from tsdiff_runtime import Generator, TsdiffError
from tsdiff_runtime.assessment.drift import compute_threshold, find_episodes
from tsdiff_runtime.assessment.model import FrameMixture, read_assessment_model
from tsdiff_runtime.assessment.residuals import ColumnPredictor
from tsdiff_runtime.bundle.manifest import ASSESSMENT, Bundle
from tsdiff_runtime.io.tables import pieces

TABLE = (
    pd.DataFrame(simulate_plant_table()).replace({"efficiency": {"": np.nan}}).astype({"efficiency": float})
)
ONSET_ROW, ONSET_DATE = 20 * 96, "2025-03-23T00:00:00"
FAULTS = {
    "offset": ("power", lambda values: values + 2),  # a twelfth of its standard deviation
    "stuck": ("temp_min", lambda values: values.iloc[0]),
    "noise": (
        "direction",
        lambda values: (values + np.random.default_rng(0).normal(0, 30, len(values))) % 360,
    ),
    "meter gain": ("energy", lambda values: values + (values - values.iloc[0]) // 5),
    "changed constant": ("firmware", lambda values: 4.3),
}


@pytest.fixture(scope="module")
def plant(plant_bundle):
    return Generator.load(plant_bundle, "cpu")


def inject_fault(kind, stop_row=None):
    table, (channel, change_values) = TABLE.copy(), FAULTS[kind]
    rows = table.index[ONSET_ROW:stop_row]
    table.loc[rows, channel] = change_values(table.loc[rows, channel])
    return table


def save_csv(table, path):
    table.to_csv(path, index=False)
    return path


def assert_same_table(assessment, expected):
    pd.testing.assert_frame_equal(assessment.to_dataframe(), expected.to_dataframe(), atol=2e-3)


@pytest.mark.parametrize("absent", [[], ["phase"], ["speed"], ["running", "efficiency"]])
def test_a_healthy_machine_matches_also_without_some_columns(plant, absent):
    assessment = plant.assess(TABLE.drop(columns=absent))
    assert str(assessment) == "The machine matches the model."
    assert np.mean(assessment["anomaly_score"] > 0.99) < 0.03
    assert not set(assessment["top_channel"]) & set(absent)


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_is_reported_with_its_channel_and_date(plant, kind):
    (verdict,) = plant.assess(inject_fault(kind)).verdicts
    (episode,) = verdict.episodes
    assert (verdict.status, episode.channel) == ("drifted", FAULTS[kind][0])
    assert abs(np.datetime64(episode.start) - np.datetime64(ONSET_DATE)) <= np.timedelta64(8, "h")


def test_a_repaired_fault_is_not_ongoing(plant):
    assert str(plant.assess(inject_fault("changed constant", ONSET_ROW + 96))) == (
        f"firmware deviated from {ONSET_DATE} to 2025-03-23T23:45:00, but no longer does."
    )


def test_windows_without_readings_are_left_out_and_a_short_one_is_scored(plant):
    times = plant.assess(TABLE[: 4 * WINDOW + 3].drop(range(WINDOW, 3 * WINDOW + 2)))["time"]
    np.testing.assert_array_equal(times, TABLE.time[[WINDOW - 1, 4 * WINDOW - 1, 4 * WINDOW + 2]])


def test_daily_files_give_the_table_of_one_file(plant, tmp_path):
    table = TABLE[:200].drop(range(90, 100))
    paths = [
        save_csv(table.loc[first:last], tmp_path / f"{first}.csv")
        for first, last in ((0, 50), (50, 99), (100, 199))
    ]
    assert_same_table(plant.assess(paths), plant.assess(table))
    with pytest.raises(TsdiffError, match="in order of time"):
        plant.assess(paths[::-1])


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)], ids=["oldest first", "newest first"])
def test_a_file_in_pieces_gives_the_table_of_the_whole(plant, tmp_path, monkeypatch, order):
    path = save_csv(TABLE.drop(range(900, 1000))[order], tmp_path / "month.csv")
    expected = plant.assess(path)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 80_000)
    assert len(list(pieces.read_observed_pieces(path, plant.metadata.schema, print))) == 3
    assert_same_table(plant.assess(path), expected)


def test_memory_does_not_grow_with_the_file(plant, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 120_000)
    peaks = []
    for month_count in (1, 3):
        months = [
            TABLE.assign(time=TABLE.time + np.timedelta64(30 * index, "D")) for index in range(month_count)
        ]
        path = save_csv(pd.concat(months), tmp_path / "long.csv")
        tracemalloc.start()
        plant.assess(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_the_command_writes_each_machines_table_and_verdict(plant_bundle, tmp_path):
    machines = [TABLE.assign(machine="=P1"), inject_fault("changed constant").assign(machine="P2")]
    path = save_csv(pd.concat(machines).sort_values("time"), tmp_path / "fleet.csv")
    arguments = "assess", path, "--model", plant_bundle, "--json", "--strict"
    result = run_cli(*arguments, cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 3
    assert not {"torch", "numba"} & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert [entry["verdict"] for entry in json.loads(result.stdout)["machines"]] == [
        "=P1: The machine matches the model.",
        f"P2: firmware has drifted since {ONSET_DATE}.",
    ]
    table = pd.read_csv(tmp_path / "assessment.csv")
    assert list(table) == ["machine", "time", "anomaly_score", "top_channel"]
    assert table.machine.value_counts().to_dict() == dict.fromkeys(("'=P1", "P2"), ROW_COUNT // WINDOW)


def test_a_model_with_wear_gives_hi_and_the_life_left(bundle):
    generator = Generator.load(bundle, "cpu")
    life = generator.generate(1, lives=True, seed=0).values[0]
    assessment = generator.assess(life)
    assert list(assessment.columns)[4:] == ["hi", "hi_low", "hi_high", "rul", "rul_low", "rul_high"]
    assert assessment["hi"][0] > 0.7
    assert assessment["hi"][-1] < 0.3
    # A window's estimate uses no later row.
    first_rows = life[: 2 * generator.metadata.window]
    assert generator.assess(first_rows)["rul"][-1] == pytest.approx(assessment["rul"][1])


def test_the_plot_names_the_drifted_channel(plant):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    figure = plant.assess(inject_fault("changed constant")).plot()
    assert [text.get_text() for text in figure.axes[0].texts] == ["firmware"]
    pyplot.close(figure)


def test_the_output_never_replaces_the_input(plant_bundle, tmp_path):
    path = save_csv(TABLE[:50], tmp_path / "day.csv")
    assert_refused(run_cli("assess", path, "--model", plant_bundle, "--out", path, "--force"), "--out")


def test_an_older_bundle_is_refused_with_the_remedy():
    generator = Generator.load(get_model_directory(2, "mixture") / "model.tsdiff", "cpu")
    with pytest.raises(TsdiffError, match="export its run directory again"):
        generator.assess(np.zeros((50, len(generator.metadata.schema.channels))))


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("covariances", np.negative),
        ("means", lambda array: array[:, 1:]),
        ("weights", lambda array: array * np.nan),
    ],
)
def test_an_invalid_assessment_model_is_refused(bundle, field, change):
    valid = Bundle.read(bundle)
    model = read_assessment_model(valid)
    (mixture,) = model.marginal.mixtures
    mixture = msgspec.structs.replace(mixture, **{field: change(getattr(mixture, field))})
    model = msgspec.structs.replace(
        model, marginal=msgspec.structs.replace(model.marginal, mixtures=(mixture,))
    )
    with pytest.raises(TsdiffError, match=f"assessment.{field}"):
        read_assessment_model(replace(valid, members={ASSESSMENT: model.to_bytes()}))


@pytest.mark.parametrize("observed", [[1, 2, 3], [1, 2]])
def test_a_residual_follows_the_mixtures_conditional_distribution(observed):
    rng = np.random.default_rng(0)
    weights, means, point = np.array([0.3, 0.7]), rng.normal(0, 0.5, (2, 4)), rng.normal(size=4)
    roots = np.eye(4) + 0.15 * rng.normal(size=(2, 4, 4))
    covariances = roots @ roots.transpose(0, 2, 1)
    # The density of variable 0 on a grid, with the unobserved variable left out of the covariances.
    grid, kept = np.linspace(-12, 12, 2001), [0, *observed]
    points, density = np.column_stack([grid, np.tile(point[observed], (len(grid), 1))]), 0
    for weight, mean, covariance in zip(
        weights, means[:, kept], covariances[:, kept][:, :, kept], strict=True
    ):
        distances = ((points - mean) @ np.linalg.inv(covariance) * (points - mean)).sum(axis=1)
        density += weight * np.exp(-distances / 2) / np.sqrt(np.linalg.det(covariance))
    expected_mean = np.average(grid, weights=density)
    deviation = np.sqrt(np.average((grid - expected_mean) ** 2, weights=density))
    mixture = FrameMixture(*(array.astype(np.float32) for array in (weights, means, covariances)))
    variables = np.where(np.isin(range(4), kept), point, np.nan).astype(np.float32)[:, None]
    residual = ColumnPredictor(mixture, 1, 4).compute_residuals(variables).item()
    assert residual == pytest.approx((point[0] - expected_mean) / deviation, abs=1e-4)


@pytest.mark.parametrize("window_count", [30, 3000])
def test_independent_scores_rarely_give_an_episode_at_any_length(window_count):
    files, threshold = (
        np.random.default_rng(0).exponential(size=(600, window_count)),
        compute_threshold(window_count, 1),
    )
    episode_rate = np.mean(
        [bool(find_episodes(scores, np.ones(window_count), threshold)) for scores in files]
    )
    assert 0 < episode_rate < 0.025
