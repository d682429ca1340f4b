import dataclasses

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tsdiff_edge import Recording, Recordings
from tsdiff_edge.data.load import load_recordings
from tsdiff_edge.data.metadata import build_metadata
from tsdiff_edge.data.regimes import find_regimes
from tsdiff_edge.data.resolution import fit_channel_resolution
from tsdiff_edge.data.split import (
    choose_training_rows,
    find_seen_rows,
    find_validation_starts,
    fingerprint_training_rows,
    hold_out_episode_ends,
)
from tsdiff_edge.data.summary import describe_columns
from tsdiff_runtime import TsdiffError
from tsdiff_runtime.bundle.metadata import Channel
from tsdiff_runtime.dates import get_month_indices


def build_ramps(lengths, **conditions):
    """Return recordings in which row r of recording i has the value 10,000 × i + r."""
    return Recordings.join(
        [
            Recording(10_000 * i + np.arange(n), {name: values[i] for name, values in conditions.items()})
            for i, n in enumerate(lengths)
        ]
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(lengths=st.lists(st.integers(1, 40), min_size=1, max_size=6), window=st.integers(2, 20))
def test_every_window_is_cut_and_none_crosses_a_recording(lengths, window):
    data = build_ramps(lengths)
    windows = data.cut(data.starts(window), window)
    assert len(windows) == sum(max(0, length - window + 1) for length in lengths)
    assert (np.diff(windows, axis=1) == 1).all()


def test_a_window_takes_the_conditions_of_its_last_row():
    data = build_ramps([10], hi=[np.linspace(0.9, 0, 10)], fault=["outer"])
    assert data.labels(np.array([2]), 4)[0][0] == pytest.approx([0.4, 0])
    assert data.schema.conditions[1].classes == ("outer",)


@pytest.mark.parametrize(
    ("recordings", "message"),
    [
        ([Recording([[1, 2], [3, np.nan]], unit="A")], "A, row 2, channel channel_2 is nan"),
        ([Recording(np.ones((5, 2))), Recording(np.ones((5, 3)))], "3 channels, and 2"),
        ([Recording([1, 2], {"hi": 0}), Recording([1, 2])], "lacks the condition 'hi'"),
        ([Recording([1, 2], {"hi": [1, 0.5, 0]})], "2 rows but 3 values"),
        ([Recording([1, 2], {"hi": 80})], "hi must lie in 0..1"),
        ([Recording([1, 2], {"fault": ["a", None]})], "missing values"),
        ([Recording(np.ones((3, 2000)))], "limit is 1024"),
    ],
)
def test_invalid_recording_error_gives_the_location(recordings, message):
    with pytest.raises(TsdiffError, match=message):
        Recordings.join(recordings)


def test_validation_is_whole_units_and_never_a_whole_class():
    data = build_ramps([30] * 20, fault=["rare", *["common"] * 19])
    for seed in range(30):
        by_unit = choose_training_rows(data, 8, 0.2, seed).reshape(20, 30)
        assert by_unit.all(axis=1).sum() == 16
        assert (~by_unit).all(axis=1).sum() == 4
        assert by_unit[0].all()


@pytest.mark.parametrize("lengths", [[5000], [3000, 2000], [45] * 9])
def test_with_few_units_validation_blocks_are_a_window_away_from_training_rows(lengths):
    data = build_ramps(lengths)
    training = choose_training_rows(data, 10, 0.1, seed=0)
    held_out = data.cut(find_validation_starts(data, training, 10), 10)
    assert len(held_out)
    assert 0.8 <= training.mean() < 0.96
    assert np.abs(np.unique(held_out)[:, None] - data.values[training, 0]).min() > 10


@pytest.mark.parametrize("is_one_recording", [False, True])
def test_with_one_episode_per_class_the_last_rows_are_held_out(is_one_recording):
    labels = np.repeat([f"fault{number}" for number in range(20)], 160)
    parts = np.split(np.arange(3200), 1 if is_one_recording else 20)
    data = Recordings.join([Recording(rows, {"fault": labels[rows]}, str(rows[0])) for rows in parts])
    training = choose_training_rows(data, 16, 0.1, seed=0)
    assert 0.08 < (~training).mean() < 0.12
    assert training.reshape(20, 160)[:, :48].all()
    assert len(find_validation_starts(data, training, 16)) > 40


def test_short_table_without_validation_block_keeps_every_class_and_its_first_rows():
    data = build_ramps([70] * 6, fault=list("abcdef"))
    training = hold_out_episode_ends(data, np.ones(420, bool), 8).reshape(6, 70)
    assert training[:, :46].all()
    assert (~training).sum() == 72


@pytest.mark.parametrize("is_one_unit", [False, True])
@pytest.mark.parametrize("lengths", [[9000, 3000, *[60] * 20], [1400] * 12])
def test_pieces_of_one_year_give_enough_validation_rows_and_keep_every_month(lengths, is_one_unit):
    row_count, year_seconds = sum(lengths), 365 * 86400
    data = build_ramps(lengths).with_schema(sample_rate=row_count / year_seconds)
    units = ("plant",) * len(lengths) if is_one_unit else data.units
    data = dataclasses.replace(data, units=units, start_times=data.bounds[:-1] / row_count * year_seconds)
    months = get_month_indices(data.get_timestamps(np.arange(row_count)))
    for seed in range(10):
        training = choose_training_rows(data, 48, 0.1, seed)
        assert 0.05 <= (~training).mean() < 0.2
        assert (np.bincount(months, training) / np.bincount(months)).min() > 0.3


def test_snapshots_of_one_unit_are_held_out_at_regular_intervals():
    data = Recordings.join([Recording(np.arange(20) + 100 * i, unit="bearing") for i in range(40)])
    held_out = ~choose_training_rows(data, 10, 0.1, seed=0).reshape(40, 20)
    assert np.flatnonzero(held_out.all(axis=1)).tolist() == [5, 15, 25, 35]
    assert held_out.sum() == 80


def test_fingerprint_finds_the_training_rows_in_reordered_data():
    data = build_ramps([400, 500, 600])
    training = choose_training_rows(data, 10, 0.2, seed=0)
    other = data.select([2, 0])
    training_values = other.values[find_seen_rows(other, fingerprint_training_rows(data, training))]
    assert set(training_values.ravel()) == set(data.values[training].ravel()) & set(other.values.ravel())


@pytest.mark.parametrize(
    ("readings", "expected"),
    [
        ([642.15, 642.17, 641.82, 643.0], Channel("x", resolution=0.01)),
        ([0.25, 1.75, 0.75, 4.25], Channel("x", resolution=0.5, origin=0.25)),
        ([0.03, 0.03], Channel("x", levels=(0.03,))),
        ([0] * 30 + [5] * 30 + [7] * 30, Channel("x", levels=(0, 5, 7))),
        (np.random.default_rng(0).normal(size=100), Channel("x")),
    ],
)
def test_resolution_is_detected(readings, expected):
    assert fit_channel_resolution(Channel("x"), np.float32(readings)) == expected


def test_large_condition_table_is_downsampled_without_losing_a_class_or_the_range():
    data = build_ramps([9000, 8], hi=[np.linspace(1, 0, 9000) ** 2, 0.5], fault=["common", "rare"])
    condition_table = build_metadata(data, np.ones(9008, bool), 8).condition_table
    rows = np.array(condition_table.rows)
    assert len(rows) < 2100
    assert 1 in rows[:, 1]
    assert rows[:, 0].min() == 0
    assert rows[:, 0].max() > 0.998
    assert np.average(rows[:, 0], weights=condition_table.counts) == pytest.approx(1 / 3, abs=0.003)


def test_regimes_are_detected_despite_jitter_and_ramps():
    rng = np.random.default_rng(0)
    speed = np.concatenate([[900] * 500, np.linspace(900, 1500, 20), [1500] * 500]) + rng.normal(size=1020)
    settings = np.transpose([speed, rng.normal(size=1020), np.repeat([0.5, 1], [300, 720])])
    regimes = find_regimes(settings, ["speed", "humidity", "load"], speed[:, None] / 100)
    assert set(regimes[:300]) == {"speed900_load0.5"}
    assert set(regimes[520:]) == {"speed1500_load1"}
    assert len(set(regimes)) == 3
    assert find_regimes(settings, ["speed", "humidity", "load"], rng.normal(size=(1020, 3))) is None


def test_dataframe_regime_columns_become_regimes_and_not_sensors():
    mode = np.tile([1, 1, 2], 30)
    frame = pd.DataFrame({"gear": mode, "torque": 10 * mode + np.random.default_rng(0).normal(size=90)})
    data = load_recordings([frame, frame[:30]], regime_columns=["gear"])
    assert data.schema.channel_names == ("torque",)
    assert data.schema.regimes == ("gear1", "gear2")
    assert np.array_equal(data.regimes, np.append(mode, mode[:30]) - 1)


@pytest.mark.parametrize("stride", [1, 7])
def test_shuffled_overlapping_windows_are_merged_with_their_conditions(stride):
    rng = np.random.default_rng(0)
    series = rng.normal(size=(3, 20 + 7 * 6, 2)).astype(np.float32)
    windows = [
        Recording(values[start : start + 20], {"age": start})
        for values in series
        for start in range(0, 43, stride)
    ]
    data = Recordings.join([windows[index] for index in rng.permutation(len(windows))])
    assert {data.values[data.rows(i)].tobytes() for i in range(len(data))} == {
        values.tobytes() for values in series
    }
    assert data.labels(np.array([0, 14, 42]), 20)[0].ravel().tolist() == [0, 14, 42]


def test_column_range_excludes_the_blank_placeholder():
    data = Recordings.join([Recording([1.04, 0.22, 2.5])], [Channel("pressure", blank_value=0.22)])
    assert describe_columns(data)[0]["range"] == [1.04, 2.5]
