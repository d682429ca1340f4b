"""Condition schedules: the values of the conditions as a function of the row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from tsdiff_runtime.bundle.metadata import HI, Schema


class ConditionSchedule(Protocol):
    def evaluate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (row, condition) values and the (row,) `compute_hi_excess` at the row numbers `rows`.

        A constant schedule returns one row, however many are requested.
        """


class GroupSchedule(NamedTuple):
    """The schedules of results that are generated together."""

    conditions: Sequence[ConditionSchedule]  # one per result
    regime: int  # the requested regime's index, or −1 to sample it
    # An engine that can sample a condition row by row takes it from `conditions` only if it is named here.
    requested_names: tuple[str, ...]
    onset_row: int | None = None  # at which the classes change, so that no segment may span it


class Lifetime(NamedTuple):
    row_count: int
    decline_rows: float  # in which hi goes from 1 to 0; under a cap, this can exceed a short `row_count`


class InferredLife(NamedTuple):
    """The life of a unit that has been observed."""

    lifetime: Lifetime
    remaining_rows: float  # after the last observed row

    @property
    def hi(self) -> float:
        return min(self.remaining_rows / self.lifetime.decline_rows, 1)

    def age_history(self, base: ConditionSchedule, hi_index: int, row_count: int) -> ConditionSchedule:
        """Return `base` with this life's hi, along a recording of `row_count` observed rows."""
        return AgeingSchedule(base, hi_index, self.lifetime, self.remaining_rows + row_count - 1)


def find_hi_index(schema: Schema) -> int | None:
    """Return the index of the continuous condition hi, or None."""
    indices = (
        i for i, condition in enumerate(schema.conditions) if condition.name == HI and not condition.classes
    )
    return next(indices, None)


def compute_hi_excess(remaining_rows: np.ndarray, decline_rows: float) -> np.ndarray:
    """Return the fraction of `remaining_rows` that a unit will spend at the cap, hi = 1.

    It is 0 once hi declines. hi plus this excess crosses the cap at hi's rate of decline, for any lifetime.
    """
    return 1 - decline_rows / np.maximum(remaining_rows, decline_rows)


@dataclass(frozen=True, eq=False)
class RampSchedule:
    """Linear from the (condition,) values `first` on row 0 to `last` on row `row_count` − 1."""

    first: np.ndarray
    last: np.ndarray
    row_count: int
    hi_excess: float = 0.0

    def evaluate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if np.array_equal(self.first, self.last):
            return self.first[None], np.full(1, self.hi_excess)
        fraction = np.clip(rows / max(self.row_count - 1, 1), 0, 1)[:, None]
        first, last = self.first.astype(np.float64), self.last.astype(np.float64)
        return (first + fraction * (last - first)).astype(np.float32), np.full(len(rows), self.hi_excess)


@dataclass(frozen=True, eq=False)
class AgeingSchedule:
    """`base`, with hi declining as in `lifetime`, of which `remaining_rows` remain after row 0."""

    base: ConditionSchedule
    hi_index: int
    lifetime: Lifetime
    remaining_rows: float

    def evaluate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        base, remaining_rows = self.base.evaluate(rows)[0], self.remaining_rows - rows
        conditions = np.broadcast_to(base, (len(rows), base.shape[1])).copy()
        conditions[:, self.hi_index] = np.clip(remaining_rows / self.lifetime.decline_rows, 0, 1)
        return conditions, compute_hi_excess(remaining_rows, self.lifetime.decline_rows)


@dataclass(frozen=True, eq=False)
class OverrideSchedule:
    """`base`, overridden by the (row, condition) `values` that are not NaN. Their last row repeats."""

    base: ConditionSchedule
    values: np.ndarray

    def evaluate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        conditions, hi_excess = self.base.evaluate(rows)
        overrides = self.values[np.clip(rows, 0, len(self.values) - 1)]
        return np.where(np.isnan(overrides), conditions, overrides), np.broadcast_to(hi_excess, len(rows))


@dataclass(frozen=True, eq=False)
class OnsetSchedule:
    """`base`, clipped before `onset_row` to the (condition,) bounds `low` and `high`."""

    base: ConditionSchedule
    onset_row: int
    low: np.ndarray
    high: np.ndarray

    def evaluate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        conditions, hi_excess = self.base.evaluate(rows)
        if not (is_before := rows < self.onset_row).any():
            return conditions, hi_excess
        conditions = np.where(is_before[:, None], conditions.clip(self.low, self.high), conditions)
        return conditions, np.broadcast_to(hi_excess, len(rows))
