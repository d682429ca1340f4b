"""The in-memory form of all training data: recordings of unequal length, from which windows are cut."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from tsdiff_edge.data.rows import compact_codes, concatenate_ranges
from tsdiff_edge.data.stitch import find_overlap_chains
from tsdiff_runtime.bundle.metadata import HI, REGIME, Channel, Condition, Schema
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables.precision import needs_float64, to_float64
from tsdiff_runtime.io.tables.table import MAX_CHANNELS

MAX_CLASSES = 256


@dataclass(frozen=True, eq=False)
class Recording:
    """Consecutive, evenly spaced rows from one unit (one machine).

    Attributes:
        values: (row, channel) readings.
        conditions: By name, one value for the recording or one per row. Numbers are continuous, and text is
            categorical. The name "regime" is an operating mode, which is generated row by row.
        unit: The machine's name. With None, the recording is a separate unit.
    """

    values: np.ndarray
    conditions: Mapping[str, Any] = field(default_factory=dict)
    unit: str | None = None


@dataclass(frozen=True, eq=False)
class Recordings:
    """Recordings concatenated along the row axis. A window is identified by its start: its first row."""

    schema: Schema
    values: np.ndarray  # (row, channel), of schema.dtype
    conditions: np.ndarray  # (row, condition) float32, with class indices for categorical conditions
    regimes: np.ndarray | None  # (row,) indices into schema.regimes
    bounds: np.ndarray  # (recording + 1,): recording i is rows bounds[i]:bounds[i + 1]
    units: tuple[str, ...]  # the unit of each recording
    # The reader's defaults, which the user's settings override.
    preset: str = "default"
    window: int | None = None
    # From a table: the roles of the columns that are not modelled, and what was imputed, skipped or assumed.
    other_columns: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # (recording,) Unix time of the first row, if the data has timestamps. Rows follow at the sample rate.
    start_times: np.ndarray | None = None
    # The units whose lives have not ended. Their hi is NaN until it is inferred: see `data.running`.
    running_units: tuple[str, ...] = ()

    @classmethod
    def join(
        cls,
        recordings: Sequence[Recording],
        channels: Sequence[str | Channel] | None = None,
        *,
        source: str = "arrays",
        sample_rate: float | None = None,
        definitions: Sequence[Condition] = (),
    ) -> "Recordings":
        """Validate and concatenate `recordings`. If none has a unit, overlapping ones are merged.

        `channels` names the columns, `source` describes the data's origin, and `sample_rate` is in Hz.
        `definitions` describes any of the continuous conditions.
        """
        if not recordings:
            raise TsdiffError(f"There are no recordings in {source}.")
        units = tuple(
            f"#{number}" if recording.unit is None else str(recording.unit)
            for number, recording in enumerate(recordings, 1)
        )
        arrays = [
            _to_matrix(recording.values, unit) for recording, unit in zip(recordings, units, strict=True)
        ]
        schema_channels = _build_channels(channels, arrays[0].shape[1])
        for array, unit in zip(arrays, units, strict=True):
            _check_values(array, schema_channels, unit)
        is_float64 = any(needs_float64(column) for array in arrays for column in array.T)
        arrays = [
            to_float64(array) if is_float64 else array.astype(np.float32, copy=False) for array in arrays
        ]
        lengths = [len(array) for array in arrays]
        names = dict.fromkeys(name for recording in recordings for name in recording.conditions)
        encoded = {name: _encode_condition(name, recordings, lengths, units) for name in names}
        regime_names, regimes = encoded.pop(REGIME, ((), None))
        defined = {condition.name: condition for condition in definitions}
        schema_conditions = tuple(
            defined.get(name, Condition(name, classes)) for name, (classes, _) in encoded.items()
        )
        conditions = np.empty((sum(lengths), len(encoded)), np.float32)
        for index, (_, column) in enumerate(encoded.values()):
            conditions[:, index] = column
        schema = Schema(
            source,
            schema_channels,
            schema_conditions,
            regime_names,
            sample_rate,
            dtype="float64" if is_float64 else "float32",
        )
        joined = cls(schema, np.concatenate(arrays), conditions, regimes, np.cumsum([0, *lengths]), units)
        return (
            joined.merge_overlapping() if all(recording.unit is None for recording in recordings) else joined
        )

    def merge_overlapping(self) -> "Recordings":
        """Return the recordings with overlapping ones merged. This applies only if all have one length."""
        if len(self) == 1 or np.ptp(np.diff(self.bounds)):
            return self
        chains = find_overlap_chains([self.values[self.rows(index)] for index in range(len(self))])
        return self if len(chains) == len(self) else self._concatenate_chains(chains)

    def __len__(self) -> int:
        return len(self.units)

    def rows(self, recording: int) -> slice:
        """Return the slice of `values` and `conditions` for the recording with this index."""
        return slice(int(self.bounds[recording]), int(self.bounds[recording + 1]))

    def compute_digest(self, recording: int) -> str:
        """Return a hash of a recording's values, which does not depend on its file or its position."""
        values = np.ascontiguousarray(self.values[self.rows(recording)], np.float32)
        return hashlib.sha256(values.data).hexdigest()[:16]

    def to_float32(self) -> "Recordings":
        return replace(self, values=self.values.astype(np.float32, copy=False))

    def starts(self, window: int, allowed: np.ndarray | None = None) -> np.ndarray:
        """Return the starts of all `window`-row windows within one recording and within `allowed`."""
        starts, stops = self.find_spans(allowed)
        return concatenate_ranges(starts, stops - window + 1)

    def find_spans(self, row_mask: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and stop rows of the contiguous spans of `allowed` within each recording."""
        if row_mask is None:
            return self.bounds[:-1], self.bounds[1:]
        edges = np.union1d(self.bounds, np.flatnonzero(np.diff(row_mask)) + 1)
        is_selected = row_mask[edges[:-1]]
        return edges[:-1][is_selected], edges[1:][is_selected]

    def cut(self, starts: np.ndarray, window: int) -> np.ndarray:
        """Return the (window, time, channel) values of the windows of `window` rows at `starts`."""
        return cut_windows(self.values, starts, window)

    def labels(self, starts: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the (window, condition) values on the windows' last rows, and (window, time) regimes."""
        regimes = None if self.regimes is None else cut_windows(self.regimes, starts, window)
        return self.conditions[starts + window - 1], regimes

    def get_class_groups(self, rows: np.ndarray) -> np.ndarray:
        """Return a group index from 0 for each of `rows`. A group is one combination of classes."""
        groups = np.zeros(len(rows), np.int32)
        for index, condition in enumerate(self.schema.conditions):
            if condition.classes:
                codes = self.conditions[rows, index].astype(np.int32)
                groups = compact_codes(groups * len(condition.classes) + codes)
        return groups

    def find_episodes(self, condition_indices: Sequence[int] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and stop rows of the spans of one recording in which no class condition changes.

        `condition_indices` selects the conditions, by default all that have classes.
        """
        if condition_indices is None:
            condition_indices = [i for i, condition in enumerate(self.schema.conditions) if condition.classes]
        edges = self.bounds
        for column in (self.conditions[:, index] for index in condition_indices):
            edges = np.union1d(edges, np.flatnonzero(column[1:] != column[:-1]) + 1)
        return edges[:-1], edges[1:]

    def get_timestamps(self, rows: np.ndarray) -> np.ndarray:
        """Return the Unix time of each of `rows`, or NaN where it has none."""
        if self.start_times is None or not self.schema.sample_rate:
            return np.full(len(rows), np.nan)
        recordings = self.get_recording_indices(rows)
        return self.start_times[recordings] + (rows - self.bounds[recordings]) / self.schema.sample_rate

    def get_recording_indices(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.bounds[1:], rows, side="right")

    def get_unit_indices(self, rows: np.ndarray) -> np.ndarray:
        return self.unit_indices[self.get_recording_indices(rows)]

    @cached_property
    def unit_indices(self) -> np.ndarray:
        """(recording,) indices into the sorted distinct `units`."""
        return np.unique(self.units, return_inverse=True)[1].astype(np.int32)

    @cached_property
    def is_running(self) -> np.ndarray:
        """(recording,) mask of the recordings of `running_units`."""
        return np.isin(self.units, self.running_units)

    @property
    def running_rows(self) -> np.ndarray:
        """(row,) mask of the rows of `running_units`."""
        return self.is_running.repeat(np.diff(self.bounds))

    def find_units_with_windows(self, window: int, row_mask: np.ndarray | None = None) -> np.ndarray:
        """Return the indices of the units that have at least `window` consecutive rows in `row_mask`."""
        starts, stops = self.find_spans(row_mask)
        return np.unique(self.get_unit_indices(starts[stops - starts >= window]))

    def take_first(self, count: int) -> "Recordings":
        """Return the first `count` recordings, without copying their arrays."""
        return self._take_rows(slice(int(self.bounds[count])), self.bounds[: count + 1], list(range(count)))

    def select(self, recordings: Sequence[int]) -> "Recordings":
        """Return the recordings with these indices, in that order and with the same schema."""
        return self._concatenate_chains(
            [[(index, self.bounds[index + 1] - self.bounds[index])] for index in recordings]
        )

    def with_schema(self, **changes: Any) -> "Recordings":
        return replace(self, schema=msgspec.structs.replace(self.schema, **changes))

    def _concatenate_chains(self, chains: Sequence[Sequence[tuple[int, int]]]) -> "Recordings":
        """Return one recording per chain of (recording index, number of its last rows to take)."""
        stops = self.bounds[1:]
        ranges = [np.arange(stops[index] - count, stops[index]) for chain in chains for index, count in chain]
        bounds = np.cumsum([0, *(sum(count for _, count in chain) for chain in chains)])
        return self._take_rows(np.concatenate(ranges), bounds, [chain[0][0] for chain in chains])

    def _take_rows(self, rows: np.ndarray | slice, bounds: np.ndarray, recordings: list[int]) -> "Recordings":
        """Return `rows` split at `bounds`, with the units and start times of `recordings`."""
        return replace(
            self,
            values=self.values[rows],
            conditions=self.conditions[rows],
            regimes=None if self.regimes is None else self.regimes[rows],
            bounds=bounds,
            units=tuple(self.units[index] for index in recordings),
            start_times=None if self.start_times is None else self.start_times[recordings],
        )


def cut_windows(array: np.ndarray, starts: np.ndarray, window: int) -> np.ndarray:
    """Return (window, time, ...) copies of `window` rows at `starts` from a (row, ...) array."""
    return array.take(starts[:, None] + np.arange(window), axis=0)


def select_channels(requested: Sequence[str], available: Sequence[str], source: str) -> tuple[str, ...]:
    """Return `requested`, or raise if `source` lacks one of these channels."""
    if unknown := [name for name in requested if name not in available]:
        raise TsdiffError(
            f"{source} has no channel '{unknown[0]}'. Its channels are: {', '.join(available)}."
        )
    return tuple(requested)


def check_condition(name: str, classes: Sequence[str], values: np.ndarray) -> None:
    """Raise unless the condition's name, classes and (row,) values can be modelled and stored."""
    if not name or "/" in name or name == ".":
        raise TsdiffError(f"The condition name '{name}' is not a valid HDF5 name, which cannot contain '/'.")
    if len(classes) > MAX_CLASSES:
        raise TsdiffError(f"'{name}' has {len(classes)} classes, and the limit is {MAX_CLASSES}.")
    if not np.isfinite(values).all():
        raise TsdiffError(f"The condition '{name}' has infinite values.")
    if name == HI and not classes and not 0 <= values.min() <= values.max() <= 1:
        raise TsdiffError(f"hi must lie in 0..1, and its range is {values.min():g} to {values.max():g}.")


def _to_matrix(values: Any, unit: str) -> np.ndarray:
    try:
        array = np.asarray(values, np.float32 if getattr(values, "dtype", None) == np.float32 else np.float64)
    except (TypeError, ValueError) as error:
        raise TsdiffError(f"Recording {unit} is not a table of numbers: {error}") from None
    if array.ndim not in (1, 2) or array.size == 0:
        raise TsdiffError(
            f"Recording {unit} has shape {array.shape}, expected a non-empty (row, channel) array."
        )
    return array.reshape(len(array), -1)


def _build_channels(channels: Sequence[str | Channel] | None, count: int) -> tuple[Channel, ...]:
    if count > MAX_CHANNELS:
        raise TsdiffError(
            f"The data has {count} channels, and the limit is {MAX_CHANNELS}. Is it transposed?"
        )
    if channels is None:
        channels = [f"channel_{index + 1}" for index in range(count)]
    built = tuple(channel if isinstance(channel, Channel) else Channel(str(channel)) for channel in channels)
    if len({channel.name for channel in built}) < len(built):
        raise TsdiffError(f"Channel names repeat: {', '.join(channel.name for channel in built)}.")
    return built


def _check_values(values: np.ndarray, channels: Sequence[Channel], unit: str) -> None:
    if values.shape[1] != len(channels):
        raise TsdiffError(
            f"Recording {unit} has {values.shape[1]} channels, and {len(channels)} were expected."
        )
    if not (is_finite := np.abs(values) <= np.finfo(np.float32).max).all():
        row, column = np.argwhere(~is_finite)[0].tolist()
        raise TsdiffError(
            f"Recording {unit}, row {row + 1}, channel {channels[column].name} is {values[row, column]}, "
            "expected a finite number. Impute the value, or split the recording there."
        )


def _encode_condition(
    name: str, recordings: Sequence[Recording], lengths: Sequence[int], units: Sequence[str]
) -> tuple[tuple[str, ...], np.ndarray]:
    """Return a condition's classes, which are empty if it is continuous, and its (row,) values or indices."""
    arrays = []
    for recording, length, unit in zip(recordings, lengths, units, strict=True):
        if name not in recording.conditions:
            raise TsdiffError(f"Recording {unit} lacks the condition '{name}' that others have.")
        array = np.asarray(recording.conditions[name])
        if array.shape not in ((), (length,)):
            raise TsdiffError(f"Recording {unit} has {length} rows but {array.size} values of '{name}'.")
        if any(value is None or value != value for value in set(array.ravel().tolist())):
            raise TsdiffError(f"Recording {unit} has missing values of '{name}'.")
        arrays.append(array)
    classes: list[str] = []
    if name == REGIME or not all(array.dtype.kind in "fiu" for array in arrays):
        classes = np.unique(np.concatenate([np.unique(array.astype(str)) for array in arrays])).tolist()
        arrays = [np.searchsorted(classes, array.astype(str)).astype(np.int16) for array in arrays]
    values = np.concatenate(list(map(np.broadcast_to, arrays, lengths)))
    check_condition(name, classes, values)
    return tuple(classes), values
