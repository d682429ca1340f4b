"""A real recording to forecast or impute, with the model's channels in the model's order."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True, eq=False)
class ObservedRecording:
    values: np.ndarray  # (row, channel) of the schema's dtype; NaN where missing
    conditions: np.ndarray  # (row, condition), classes by index; NaN where missing
    regimes: np.ndarray  # (row,) indices; −1 where missing
    start_time: float | None = None  # the timestamp of row 0, if dated. Rows follow at the sample rate
    timezone: str = ""  # in which the dates were written
    machine: str = ""
    # Without dates: the file's time or cycle column on row 0, and its increment per row, if it has one.
    start_position: float | None = None
    position_step: float = 1.0

    def trim_missing_tail(self) -> "ObservedRecording":
        """Return the rows up to the last one that has a reading."""
        rows = slice(int(np.flatnonzero(np.isfinite(self.values).any(axis=1))[-1]) + 1)
        return replace(
            self, values=self.values[rows], conditions=self.conditions[rows], regimes=self.regimes[rows]
        )

    def compute_end_time(self, sample_rate: float | None) -> float | None:
        """Return the timestamp of the row after the last one, or None if the rows are undated."""
        if self.start_time is None or not sample_rate:
            return None
        return self.start_time + len(self.values) / sample_rate

    def compute_next_time_axis(self) -> tuple[float, float] | None:
        """Return an undated time column's value after the last row, and its step, or None without one."""
        if self.start_position is None:
            return None
        return self.start_position + len(self.values) * self.position_step, self.position_step


def classify_regimes(
    values: np.ndarray, listed: np.ndarray, offsets: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Return the (row,) `listed` regimes, with the nearest regime where one is −1 and has readings.

    `values` is (row, channel), and `offsets` and `scales` are (regime, channel).
    """
    if len(offsets) == 1:
        return listed
    scale = scales.mean(axis=0) + 1e-3 * offsets.std(axis=0) + 1e-30
    distances = [np.nansum(np.abs(values - offset) / scale, axis=1) for offset in offsets]
    return np.where((listed < 0) & np.isfinite(values).any(axis=1), np.argmin(distances, axis=0), listed)
