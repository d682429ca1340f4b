"""The real data as a reference: it defines the scale of every window, and the groups of dependent windows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tsdiff_edge.data.metadata import compute_regime_moments
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.rows import split_row_blocks
from tsdiff_edge.data.rules.sample import get_blank_sentinels
from tsdiff_edge.data.split import MIN_UNITS, find_validation_starts

MAX_WINDOWS = 3000
MIN_WINDOWS = 256
MAX_VALUES = 2**22  # per sample, so that long windows cost no more than short ones
TIME_BLOCKS = 40
VALIDATION_GROUP_STRIDE = 8
# In standard deviations. A larger value is certainly wrong, and its fourth power must fit in float32.
MAX_DEVIATIONS = 1e4
MAX_MAGNITUDE = 1e30


@dataclass(frozen=True, eq=False)
class WindowSample:
    """Standardised windows with their labels: the input of every measure."""

    values: np.ndarray  # (window, time, channel) float32, standardised within each regime
    conditions: np.ndarray  # (window, condition), classes by index
    regimes: np.ndarray | None  # (window, time)
    groups: np.ndarray  # (window,) indices; a group is one unit or one block of time
    starts: np.ndarray | None = None  # (window,) first rows in the real data, of these or of their partners

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, selection: np.ndarray | slice) -> "WindowSample":
        regimes, starts = (
            None if array is None else array[selection] for array in (self.regimes, self.starts)
        )
        return WindowSample(
            self.values[selection], self.conditions[selection], regimes, self.groups[selection], starts
        )

    @property
    def group_count(self) -> int:
        return len(np.unique(self.groups))

    @classmethod
    def concatenate(cls, parts: Sequence["WindowSample"]) -> "WindowSample":
        regimes = [part.regimes for part in parts if part.regimes is not None]
        return cls(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.conditions for part in parts]),
            np.concatenate(regimes) if regimes else None,
            np.concatenate([part.groups for part in parts]),
        )


def build_validation_mask(groups: np.ndarray) -> np.ndarray:
    """Return a (window,) mask of every eighth group, on which a network's best epoch is selected."""
    return np.unique(groups, return_inverse=True)[1] % VALIDATION_GROUP_STRIDE == VALIDATION_GROUP_STRIDE - 1


def compute_sample_size(row_count: int, channel_count: int) -> int:
    """Return the number of windows to sample, for windows of `row_count` × `channel_count` values."""
    return int(np.clip(MAX_VALUES // (row_count * channel_count), MIN_WINDOWS, MAX_WINDOWS))


class Reference:
    """Real recordings, the (row,) mask of the generator's training rows, and the window length in rows."""

    def __init__(self, data: Recordings, training_mask: np.ndarray, window: int) -> None:
        self.data, self.training_mask, self.window = data, training_mask, window
        self.training_starts = data.starts(window, training_mask)
        self.held_out_starts = find_validation_starts(data, training_mask, window)
        self.by_unit = len(data.find_units_with_windows(window, training_mask)) >= MIN_UNITS
        self.sample_size = compute_sample_size(window, data.values.shape[1])
        self._time_block_rows = max(3 * window, len(data.values) // TIME_BLOCKS)
        mean, deviation = compute_regime_moments(data, training_mask)
        # A constant channel is not scaled.
        self._mean, self._deviation = np.array(
            [mean, np.where(deviation > 0, deviation, 1)], data.values.dtype
        )
        self._blank_sentinels = get_blank_sentinels(data.schema).astype(data.values.dtype)

    def draw_starts(self, seed: int, count: int | None = None) -> np.ndarray:
        """Return the first rows of up to `count` training windows, shuffled. No window spans two groups."""
        starts, data = self.training_starts, self.data
        parts = [starts[part] for part in split_row_blocks(len(starts))]
        single_group_starts = starts[
            np.concatenate(
                [self._get_groups(p, data) == self._get_groups(p + self.window - 1, data) for p in parts]
            )
        ]
        np.random.default_rng(seed).shuffle(single_group_starts)
        return single_group_starts[: count or self.sample_size].copy()

    def cut_sample(self, starts: np.ndarray, data: Recordings | None = None) -> WindowSample:
        """Return the windows at `starts` of the reference's recordings or, on the same scale, of `data`."""
        data = data or self.data
        conditions, regimes = data.labels(starts, self.window)
        values = self.standardise_values(data.cut(starts, self.window), regimes)
        return WindowSample(values, conditions, regimes, self._get_groups(starts, data), starts)

    def build_paired_sample(self, real: WindowSample, values: np.ndarray) -> WindowSample:
        """Return physical `values`, generated for the labels of `real` in order, as a standardised sample."""
        return replace(real, values=self.standardise_values(values, real.regimes))

    def cut_last_windows(self, test: Recordings) -> WindowSample:
        """Return each recording's last window, padded with its first row if short: the C-MAPSS protocol."""
        rows = np.maximum(test.bounds[1:, None] + np.arange(-self.window, 0), test.bounds[:-1, None])
        regimes = None if test.regimes is None else test.regimes[rows]
        values = self.standardise_values(test.values[rows], regimes)
        return WindowSample(values, test.conditions[rows[:, -1]], regimes, np.arange(len(test)))

    def standardise_values(self, values: np.ndarray, regimes: np.ndarray | None) -> np.ndarray:
        """Return (..., channel) physical `values` standardised per regime, so regime changes cancel."""
        # Use the real data's dtype, or a discriminator would separate equal readings by their last bit.
        values = np.clip(values, -MAX_MAGNITUDE, MAX_MAGNITUDE).astype(self._mean.dtype, copy=False)
        if not np.isnan(self._blank_sentinels).all():
            values = np.where(np.isnan(values), self._blank_sentinels, values)
        regime = 0 if regimes is None else regimes
        scaled = (values - self._mean[regime]) / self._deviation[regime]
        return np.clip(scaled, -MAX_DEVIATIONS, MAX_DEVIATIONS).astype(np.float32, copy=False)

    def get_standardised_rows(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the (..., channel) standardised values of the reference's rows at `row_indices`."""
        regimes = self.data.regimes
        return self.standardise_values(
            self.data.values[row_indices], None if regimes is None else regimes[row_indices]
        )

    def to_physical(self, values: np.ndarray, regimes: np.ndarray | None) -> np.ndarray:
        regime = 0 if regimes is None else regimes
        return values * self._deviation[regime] + self._mean[regime]

    def to_display_units(self, values: np.ndarray) -> np.ndarray:
        """Return standardised `values` in physical units, unless regime changes would dominate a plot."""
        return values if self.data.schema.regimes else self.to_physical(values, None)

    @property
    def mean_deviation(self) -> np.ndarray:
        """(channel,) physical standard deviations, averaged over the regimes."""
        return self._deviation.mean(axis=0)

    @property
    def display_scale(self) -> np.ndarray:
        """(channel,) size of one standard deviation in the units of `to_display_units`."""
        return np.ones_like(self.mean_deviation) if self.data.schema.regimes else self.mean_deviation

    def find_nearest_regimes(self, values: np.ndarray) -> np.ndarray:
        """Return the (window, time) nearest regimes of (window, time, channel) physical `values`."""
        scale = self.mean_deviation
        return np.argmin([np.nansum(np.abs((values - mean) / scale), axis=-1) for mean in self._mean], axis=0)

    def _get_groups(self, rows: np.ndarray, data: Recordings) -> np.ndarray:
        if self.by_unit:
            return data.get_unit_indices(rows)
        recording = data.get_recording_indices(rows)
        blocks_before = np.cumsum([0, *(np.diff(data.bounds) // self._time_block_rows + 1)])
        return blocks_before[recording] + (rows - data.bounds[recording]) // self._time_block_rows
