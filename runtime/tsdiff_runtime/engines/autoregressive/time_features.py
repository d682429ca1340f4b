"""The networks' time features: the time of day and of the week, or the position within a batch.

The first feature is 1, and in a batch the last ones are its mean trajectory. All are 0 at an unknown time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tsdiff_runtime.bundle.autoregressive import PlantMetadata
from tsdiff_runtime.dates import SECONDS_PER_DAY, to_local_seconds

SECONDS_PER_HOUR, SECONDS_PER_WEEK = 3600, 7 * SECONDS_PER_DAY
DAILY_FREQUENCIES = np.array([1, 2, 3, 6, 12]) / SECONDS_PER_DAY  # Hz
WEEKLY_FREQUENCIES = np.array([1, 2, 3]) / SECONDS_PER_WEEK
# Half-waves over the length of the current batch, and over that of the longest real batch.
RELATIVE_HARMONICS, ABSOLUTE_HARMONICS = np.array([1, 2, 4, 8]), np.array([1, 3, 6, 12])
EDGE_DECAY_ROWS = np.array([1, 4])  # time constants of the features that mark a batch's start and end


class RowTimes(NamedTuple):
    """(..., row) arrays, which are NaN where the time is unknown or is not of that kind."""

    local_seconds: np.ndarray = np.full(1, np.nan)
    position: np.ndarray = np.full(1, np.nan)  # in rows from the start of a batch
    duration: np.ndarray = np.full(1, np.nan)  # of that batch, in rows

    @property
    def is_known(self) -> np.ndarray:
        return ~(np.isnan(self.local_seconds) & np.isnan(self.position))


# (row,) indices → (result, row, feature) features, and the (result, row) times.
TimeFeatureSource = Callable[[np.ndarray], tuple[np.ndarray, RowTimes]]


def count_time_features(plant: PlantMetadata) -> int:
    if plant.batch_durations:
        pair_count = len(RELATIVE_HARMONICS) + len(ABSOLUTE_HARMONICS) + len(EDGE_DECAY_ROWS)
        return 1 + 2 * (pair_count + len(plant.columns) * bool(plant.mean_trajectory))
    return 1 + 2 * len(_get_frequencies(plant))


def compute_calendar_features(plant: PlantMetadata, local_seconds: np.ndarray) -> np.ndarray:
    """Return (..., feature) features of the local time, which is NaN where it is unknown."""
    angles = (local_seconds % SECONDS_PER_WEEK)[..., None] * (2 * np.pi * _get_frequencies(plant))
    return np.nan_to_num(_encode_angles(angles) * ~np.isnan(local_seconds)[..., None], copy=False)


def compute_batch_features(
    plant: PlantMetadata, trajectory: np.ndarray, position: np.ndarray, duration: np.ndarray
) -> np.ndarray:
    """Return (..., feature) features of row `position` in a batch of `duration` rows.

    `trajectory` is `plant.mean_trajectory` as an array.
    """
    relative, absolute = position / duration, position / plant.batch_durations[0].row_counts[-1]
    phases = [relative[..., None] * RELATIVE_HARMONICS, absolute[..., None] * ABSOLUTE_HARMONICS]
    features = [_encode_angles(np.pi * np.concatenate(phases, -1))]
    features += [np.exp(-rows[..., None] / EDGE_DECAY_ROWS) for rows in (position, duration - 1 - position)]
    if len(trajectory):
        current, previous = (
            _interpolate_trajectory(trajectory, (position + shift) / duration) for shift in (0.5, -0.5)
        )
        features += [2 * (current - previous), current]
    return np.concatenate(features, -1, dtype=np.float32)


@dataclass(frozen=True, eq=False)
class CalendarTimeSource:
    """A `TimeFeatureSource` of evenly spaced timestamps."""

    plant: PlantMetadata
    start_times: np.ndarray  # (result,) timestamps of row 0, in seconds
    sample_rate: float
    timezone: str
    is_dated: bool  # False if `start_times` were sampled

    def get_local_seconds(self, rows: np.ndarray) -> np.ndarray:
        return to_local_seconds(self.start_times[:, None] + rows / self.sample_rate, self.timezone)

    def __call__(self, rows: np.ndarray) -> tuple[np.ndarray, RowTimes]:
        seconds = self.get_local_seconds(rows)
        return compute_calendar_features(self.plant, seconds), RowTimes(seconds)


class BatchTimeSource:
    """A `TimeFeatureSource` of consecutive batches. It must be called with ascending rows."""

    def __init__(
        self,
        plant: PlantMetadata,
        position: np.ndarray,
        duration: np.ndarray,
        sample_durations: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        """Row 0 is at the (result,) `position` in a batch of `duration` rows.

        `sample_durations` maps the (result,) first rows of the next batches to their row counts.
        """
        self._plant, self._sample_durations = plant, sample_durations
        self._trajectory = np.array(plant.mean_trajectory, np.float32)
        # (result, batch). Rows before the first batch only warm the decoder up, so they reuse its duration.
        self._first_rows = -position[:, None] + duration[:, None] * np.arange(-1, 2)

    def __call__(self, rows: np.ndarray) -> tuple[np.ndarray, RowTimes]:
        while self._first_rows[:, -1].min() <= rows[-1]:
            next_first_rows = self._first_rows[:, -1] + self._sample_durations(self._first_rows[:, -1])
            self._first_rows = np.column_stack([self._first_rows, next_first_rows])
        while self._first_rows[:, 2].max() <= rows[0]:
            self._first_rows = self._first_rows[:, 1:]
        batch = (self._first_rows[:, None, 1:] <= rows[:, None]).sum(axis=2)
        start, stop = (np.take_along_axis(self._first_rows, batch + offset, 1) for offset in (0, 1))
        times = RowTimes(position=rows - start, duration=stop - start)
        return compute_batch_features(
            self._plant, self._trajectory, times.position.clip(min=0), times.duration
        ), times


def _interpolate_trajectory(trajectory: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return (..., column) values at `fractions` of a batch. Every point is the centre of an equal part."""
    positions = (fractions * len(trajectory) - 0.5).clip(0, len(trajectory) - 1)
    indices = positions.astype(np.intp)
    left, right = (trajectory.take(indices + offset, axis=0, mode="clip") for offset in (0, 1))
    return left + (positions - indices).astype(np.float32)[..., None] * (right - left)


def _get_frequencies(plant: PlantMetadata) -> np.ndarray:
    count = {0: 0, 24: len(DAILY_FREQUENCIES)}.get(len(plant.start_hour_fractions))
    return np.concatenate([DAILY_FREQUENCIES, WEEKLY_FREQUENCIES])[:count]


def _encode_angles(angles: np.ndarray) -> np.ndarray:
    angles = angles.astype(np.float32)
    return np.concatenate([np.ones((*angles.shape[:-1], 1), np.float32), np.sin(angles), np.cos(angles)], -1)
