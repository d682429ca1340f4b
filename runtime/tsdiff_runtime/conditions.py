"""Check the requested conditions, and draw those that the request leaves unspecified."""

import hashlib
import math
from collections.abc import Mapping, Sequence, Sized
from functools import cached_property
from typing import Any

import numpy as np

from tsdiff_runtime.bundle.metadata import HI, REGIME, Condition, ModelMetadata
from tsdiff_runtime.draws import RandomStream, draw_values, sample_indices, sample_markov_paths
from tsdiff_runtime.engines.capabilities import get_capabilities
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.inputs import InputEncoder
from tsdiff_runtime.onset import Onset, find_trained_bounds
from tsdiff_runtime.schedules import (
    ConditionSchedule,
    GroupSchedule,
    OverrideSchedule,
    RampSchedule,
    find_hi_index,
)

# Of the Gaussian kernel that weights training rows by their distance from the requested values, as a fraction
# of the trained range.
KERNEL_WIDTH = 0.02
CLASS_MISMATCH_DISTANCE = 1e9  # squared, in kernel widths
EXTRAPOLATE_HINT = "Pass --extrapolate to generate it anyway."
INJECT_HINT = "To add a fault that training never saw, use --inject; --hi then sets how far it has grown."


class ConditionSampler:
    """The conditions of one request. Unspecified ones are drawn as they occur in training with the others.

    A requested value is a class name, a number, a range as (first, last) or "first:last", an array, or None.

    Attributes:
        requested_names: The names whose value is not None.
        varying_names: The names whose value is a range or an array.
        formatted: A canonical text for every value, so that "0.20:0.8" and (0.2, 0.8) compare equal.
        classes: From a condition's index to the index of its requested class, unless that is an array.
        regime: The requested regime's index, or −1.
        hi_index: The index of the continuous condition hi, or None.
    """

    def __init__(
        self, metadata: ModelMetadata, encoder: InputEncoder, request: Mapping[str, Any], extrapolate: bool
    ) -> None:
        self._metadata, self._encoder, self._extrapolate = metadata, encoder, extrapolate
        self._request = request = {name: value for name, value in request.items() if value is not None}
        schema = metadata.schema
        _check_names(request, [*schema.condition_names, *([REGIME] if schema.regimes else [])])
        self.requested_names, self.hi_index = tuple(request), find_hi_index(schema)
        self.regime = _parse_class(REGIME, schema.regimes, request[REGIME]) if REGIME in request else -1
        self.formatted = {name: str(request[name]) for name in sorted(request)}
        # By the condition's index. A continuous condition with an array also has the array's range.
        self.classes: dict[int, int] = {}
        self._ranges: dict[int, tuple[float, float]] = {}
        self._arrays: dict[int, np.ndarray] = {}  # one value per window, or per row
        for index, condition in enumerate(schema.conditions):
            if condition.name in request:
                self._parse_value(index, condition, request[condition.name])
        ramps = [index for index, (first, last) in self._ranges.items() if first != last]
        self.varying_names = tuple(schema.condition_names[i] for i in dict.fromkeys([*ramps, *self._arrays]))
        self._requested_indices = [*{*self.classes, *self._ranges, *self._arrays}]
        self._has_unspecified = len(self._requested_indices) < len(schema.conditions)
        if self._has_unspecified or self.classes:
            self._table, self._counts = self._select_training_rows()
        for index in () if extrapolate else self._ranges:
            self._check_trained_range(index)

    def with_changes(self, changes: Mapping[str, Any]) -> "ConditionSampler":
        return ConditionSampler(
            self._metadata, self._encoder, {**self._request, **changes}, self._extrapolate
        )

    def without_request(self) -> "ConditionSampler":
        return self.with_changes(dict.fromkeys(self._request))

    def check_array_lengths(self, expected: int | None, noun: str) -> None:
        """Require `expected` values in every array, one per window or row. With None, allow no array."""
        for index, values in self._arrays.items():
            if len(values) != expected:
                name = self._metadata.schema.conditions[index].name
                reason = f"{noun} take no array" if expected is None else f"there are {expected:,} {noun}"
                raise TsdiffError(f"{name} has {len(values):,} values, and {reason}.")

    def check_constant(self) -> None:
        if self.varying_names:
            raise TsdiffError(
                f"A stream has no end for {self.varying_names[0]} to move to. "
                "Give one value, and change it as it runs."
            )

    def draw_conditions(self, seed: int, indices: range, array_slice: slice = slice(1)) -> np.ndarray:
        """Return (result, condition) float32 values, classes by index. A range is sampled uniformly.

        An array supplies its `array_slice`: by default the first row's value, for every result.
        """
        count = len(self._metadata.schema.conditions)
        values = np.zeros((len(indices), count), np.float32)
        if self._has_unspecified or self.varying_names:
            uniform = draw_values(seed, RandomStream.CONDITIONS, indices, (count + 1,))
        for index, (first, last) in self._ranges.items():
            fraction = 0 if first == last else uniform[:, index].astype(np.float64)
            values[:, index] = min(first, last) + abs(last - first) * fraction
        for index, class_index in self.classes.items():
            values[:, index] = class_index
        for index, array in self._arrays.items():
            values[:, index] = array[array_slice]
        if not self._has_unspecified:
            return values
        drawn = self._table[
            sample_indices(self._weigh_training_rows(values).cumsum(axis=1), uniform[:, count])
        ]
        drawn[:, self._requested_indices] = values[:, self._requested_indices]
        return drawn

    def draw_window_conditions(self, seed: int, indices: range) -> np.ndarray:
        """As `draw_conditions`, where an array has one value per window."""
        return self.draw_conditions(seed, indices, slice(indices.start, indices.stop))

    def draw_endpoints(
        self, seed: int, indices: range, previous: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (result, condition) values on the first and the last row of recordings.

        Unspecified conditions keep their `previous` values, if training saw those with the requested classes.
        """
        first = self.draw_conditions(seed, indices)
        if previous is not None:
            values = previous.copy()
            values[list(self.classes)] = list(self.classes.values())
            if not np.array_equal(values, previous):
                low, high = find_trained_bounds(self._metadata, values, self.classes)
                values = np.where((low <= values) & (values <= high), values, first.clip(low, high))
            first[:] = values
        last = first.copy()
        for index, endpoints in self._ranges.items():
            first[:, index], last[:, index] = endpoints
        return first, last

    def draw_regimes(self, seed: int, indices: range) -> np.ndarray | None:
        """Return (window, time) regime indices, or None if the model has no regimes."""
        chain, window = self._metadata.regime_chain, self._metadata.window
        if chain is None:
            return None
        if self.regime >= 0:
            return np.full((len(indices), window), self.regime)
        uniform = draw_values(seed, RandomStream.REGIMES, indices, (window,))
        first = sample_indices(np.cumsum([chain.probabilities], axis=1), uniform[:, 0])
        return sample_markov_paths(np.cumsum(chain.transitions, axis=1), first, uniform[:, 1:])

    def create_schedule(
        self, first: np.ndarray, last: np.ndarray, row_count: int, hi_excess: float = 0.0
    ) -> ConditionSchedule:
        """Return one recording's schedule from its endpoints. `hi_excess` applies only if hi stays at 1."""
        stays_new = self.hi_index is not None and first[self.hi_index] == last[self.hi_index] == 1
        ramp = RampSchedule(first, last, row_count, hi_excess * stays_new)
        return OverrideSchedule(ramp, self._array_table) if self._arrays else ramp

    def continue_schedule(
        self, seed: int, index: int, previous: np.ndarray, row_count: int, hi_excess: float
    ) -> ConditionSchedule:
        """Return the schedule of result `index` after a row with the (condition,) values `previous`."""
        (first,), (last,) = self.draw_endpoints(seed, range(index, index + 1), previous)
        return self.create_schedule(first, last, row_count, hi_excess)

    def group_schedules(
        self, schedules: Sequence[ConditionSchedule], onset: Onset | None = None
    ) -> GroupSchedule:
        if onset is None:
            return GroupSchedule(schedules, self.regime, self.requested_names)
        return GroupSchedule(
            [*map(onset.add_to_schedule, schedules)], self.regime, self.requested_names, onset.row
        )

    def fill_from_arrays(self, listed: np.ndarray) -> np.ndarray:
        """Return the (row, condition) values that a file lists, with the request's arrays in place of NaN."""
        return np.where(np.isnan(listed), self._array_table, listed) if self._arrays else listed

    @cached_property
    def _array_table(self) -> np.ndarray:
        """(row, condition) values; NaN for a condition without an array."""
        row_count = max(map(len, self._arrays.values()))
        table = np.full((row_count, len(self._metadata.schema.conditions)), np.nan, np.float32)
        for index, values in self._arrays.items():
            table[:, index] = values
        return table

    def _parse_value(self, index: int, condition: Condition, value: Any) -> None:
        is_sequence = isinstance(value, Sized) and np.iterable(value) and not isinstance(value, str)
        if is_sequence and len(value) > (0 if condition.classes else 2):  # two numbers are a range
            self._arrays[index] = array = _parse_array(condition, value)
            if not condition.classes:
                self._ranges[index] = parse_range(condition, (array.min(), array.max()))
            digest = hashlib.sha256((np.array(value, str) if condition.classes else array).tobytes())
            self.formatted[condition.name] = f"{len(array)} values, SHA-256 {digest.hexdigest()[:16]}"
        elif condition.classes:
            self.classes[index] = _parse_class(condition.name, condition.classes, value)
        else:
            self._ranges[index] = parse_range(condition, value)
            self.formatted[condition.name] = ":".join(dict.fromkeys(map(str, self._ranges[index])))

    def _weigh_training_rows(self, values: np.ndarray) -> np.ndarray:
        """Return (1 or result, table row) weights, by distance from the requested columns of `values`."""
        requested = values if self.varying_names else values[:1]
        distance = np.zeros((len(requested), len(self._table)))
        for index in self._ranges:
            width = KERNEL_WIDTH * self._encoder.span[index]
            distance += ((requested[:, index, None] - self._table[:, index]) / width) ** 2
        for index in self._arrays.keys() - self._ranges.keys():
            distance += CLASS_MISMATCH_DISTANCE * (requested[:, index, None] != self._table[:, index])
        return self._counts * np.exp((distance.min(axis=1, keepdims=True) - distance) / 2)

    def _select_training_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the condition table's rows that match the most requested classes, and their counts."""
        table = np.array(self._metadata.condition_table.rows, np.float32)
        mismatches = (table[:, list(self.classes)] != list(self.classes.values())).sum(axis=1)
        if mismatches.min() > 0 and not self._extrapolate:
            raise TsdiffError(f"Training never saw {self._format_classes()}. {EXTRAPOLATE_HINT}")
        is_closest = mismatches == mismatches.min()
        return table[is_closest], np.array(self._metadata.condition_table.counts)[is_closest]

    def _check_trained_range(self, index: int) -> None:
        """The range is that of the requested classes, if any: a normal bearing has no fault size."""
        metadata, low, high = (
            self._metadata,
            float(self._encoder.low[index]),
            float(self._encoder.high[index]),
        )
        if self.classes:
            low, high = float(self._table[:, index].min()), float(self._table[:, index].max())
        # The table has only the last rows of windows, and lives begin at a higher hi.
        if index == self.hi_index:
            if high > self._encoder.high[index] - KERNEL_WIDTH:
                high = max(high, get_capabilities(metadata).max_initial_hi)
            for row in metadata.initial_conditions:
                if all(row[i] == class_index for i, class_index in self.classes.items()):
                    high = max(high, row[index])
        # The message shows six digits, and a limit that is copied from it must pass.
        tolerance = 1e-5 * max(abs(low), abs(high))
        for value in self._ranges[index]:
            if not low - tolerance <= value <= high + tolerance:
                scope = f" for {self._format_classes()}" if self.classes else ""
                raise TsdiffError(
                    f"{metadata.schema.conditions[index].name}={value:g} is outside the trained range"
                    f"{scope}, {low:g} to {high:g}. {EXTRAPOLATE_HINT}"
                )

    def _format_classes(self) -> str:
        conditions = self._metadata.schema.conditions
        return " with ".join(
            f"{conditions[i].name}={conditions[i].classes[c]}" for i, c in self.classes.items()
        )


def _check_names(request: Mapping[str, Any], known_names: Sequence[str]) -> None:
    for name in request:
        if name not in known_names:
            valid = (
                f"Its conditions are: {', '.join(known_names)}." if known_names else "It is unconditional."
            )
            hint = f" {INJECT_HINT}" if name in (HI, "fault") else ""
            raise TsdiffError(f"The model has no condition '{name}'. {valid}{hint}")


def _parse_class(name: str, classes: Sequence[str], value: object) -> int:
    if str(value) not in classes:
        hint = f" {INJECT_HINT}" if name == "fault" else ""
        raise TsdiffError(f"{name} has no class '{value}'. Its classes are: {', '.join(classes)}.{hint}")
    return classes.index(str(value))


def _parse_array(condition: Condition, values: Any) -> np.ndarray:
    if condition.classes:
        return np.array(
            [_parse_class(condition.name, condition.classes, value) for value in values], np.float32
        )
    try:
        array = np.array(values, np.float32)
    except (TypeError, ValueError):
        array = np.empty((0, 0), np.float32)
    if array.ndim != 1 or not np.isfinite(array).all():
        raise TsdiffError(f"An array for {condition.name} must be one row of numbers, with none missing.")
    return array


def parse_endpoints(value: Any) -> list[float]:
    """Return the numbers in a number, a sequence or "A:B" text, or [] if any is not a number."""
    endpoints = value.split(":") if isinstance(value, str) else value if np.iterable(value) else [value]
    try:
        return [float(endpoint) for endpoint in endpoints]
    except (TypeError, ValueError):
        return []


def parse_range(condition: Condition, value: Any) -> tuple[float, float]:
    """Return (first, last) from a number, a pair or "first:last"."""
    numbers = parse_endpoints(value)
    if len(numbers) not in (1, 2) or not all(map(math.isfinite, numbers)):
        raise TsdiffError(
            f"{condition.name} takes a number such as 0.5 or a range such as 0.2:0.8, not '{value}'."
        )
    if condition.name == HI and not all(0 <= number <= 1 for number in numbers):
        raise TsdiffError(f"hi must be between 0 (failed) and 1 (as new), not {value}.")
    return numbers[0], numbers[-1]
