"""Real and generated rows with their conditions and dates, for the measures that are not per window."""

from dataclasses import dataclass, replace

import numpy as np

from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.rows import concatenate_ranges
from tsdiff_edge.data.timing import get_local_times
from tsdiff_edge.evaluation.reference import MAX_VALUES, Reference, WindowSample
from tsdiff_runtime.dates import SECONDS_PER_DAY


@dataclass(frozen=True, eq=False)
class WeightedRows:
    """Rows in the order of time within each recording."""

    values: np.ndarray  # (row, channel), standardised within each regime
    conditions: np.ndarray  # (row, condition), classes by index
    times: np.ndarray  # (row,) local time in seconds since 1970; NaN where undated
    groups: np.ndarray  # (row,) index of the real unit or of the generated result
    weights: np.ndarray  # (row,)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, selection: np.ndarray) -> "WeightedRows":
        return WeightedRows(**{name: array[selection] for name, array in vars(self).items()})

    @property
    def is_dated(self) -> bool:
        return bool(len(self)) and not np.isnan(self.times).any()


def get_months(times: np.ndarray) -> np.ndarray:
    """Return month indices, from 0 for January, of local `times` in seconds since 1970."""
    return times.astype("datetime64[s]").astype("datetime64[M]").astype(np.intp) % 12


def get_weekdays(times: np.ndarray) -> np.ndarray:
    """Return weekday indices, from 0 for Monday. 1 January 1970 was a Thursday."""
    return ((times // SECONDS_PER_DAY + 3) % 7).astype(np.intp)


def get_hours(times: np.ndarray) -> np.ndarray:
    return (times // 3600 % 24).astype(np.intp)


def sample_rows(data: Recordings, reference: Reference, row_mask: np.ndarray | None = None) -> WeightedRows:
    return take_rows(data, reference, draw_row_indices(data, row_mask))


def sample_window_rows(reference: Reference, row_mask: np.ndarray) -> WeightedRows:
    """Return the real rows in `row_mask`, each weighted by how often `flatten_windows` would yield it."""
    data, window = reference.data, reference.window
    starts, rows = data.starts(window, row_mask), draw_row_indices(data, row_mask)
    latest_starts = rows - window + count_labelled_rows(data, window)
    counts = np.searchsorted(starts, latest_starts, "right") - np.searchsorted(starts, rows - window + 1)
    return replace(take_rows(data, reference, rows), weights=counts.astype(np.float64))[counts > 0]


def flatten_windows(windows: WindowSample, data: Recordings, times: np.ndarray | None = None) -> WeightedRows:
    """Return the rows to which the windows' labels apply. `times` are (window, time) local seconds."""
    order = np.argsort(windows.groups, kind="stable")
    row_count = count_labelled_rows(data, windows.values.shape[1])
    values = windows.values[order, -row_count:].reshape(-1, windows.values.shape[2])
    return WeightedRows(
        values,
        windows.conditions[order].repeat(row_count, axis=0),
        np.full(len(values), np.nan) if times is None else times[order, -row_count:].ravel(),
        windows.groups[order].repeat(row_count),
        np.ones(len(values)),
    )


def count_labelled_rows(data: Recordings, window: int) -> int:
    """Return `window` if no condition changes within a recording, else 1: a label is the last row's."""
    low, high = (extreme.reduceat(data.conditions, data.bounds[:-1]) for extreme in (np.minimum, np.maximum))
    return window if (low == high).all() else 1


def summarise_durations(
    data: Recordings, last_rows: np.ndarray, row_counts: np.ndarray, condition_indices: list[int]
) -> WeightedRows:
    """Return an undated row per episode, with its log row count as the value and its last row's labels."""
    return WeightedRows(
        np.log(row_counts)[:, None],
        data.conditions[last_rows][:, condition_indices],
        np.full(len(last_rows), np.nan),
        data.get_unit_indices(last_rows),
        np.ones(len(last_rows)),
    )


def select_spans(data: Recordings, starts: np.ndarray, stops: np.ndarray) -> Recordings:
    """Return the rows from each of `starts` to its stop as a recording, with its unit and its date."""
    rows, recordings = concatenate_ranges(starts, stops), data.get_recording_indices(starts)
    return replace(
        data,
        values=data.values[rows],
        conditions=data.conditions[rows],
        regimes=None if data.regimes is None else data.regimes[rows],
        bounds=np.cumsum([0, *(stops - starts)]),
        units=tuple(data.units[index] for index in recordings),
        start_times=get_timestamps(data, starts),
    )


def get_timestamps(data: Recordings, rows: np.ndarray) -> np.ndarray | None:
    """Return the Unix time of each of `rows`, or None if `data` is undated."""
    if data.start_times is None or not data.schema.sample_rate:
        return None
    recordings = data.get_recording_indices(rows)
    return data.start_times[recordings] + (rows - data.bounds[recordings]) / data.schema.sample_rate


def draw_row_indices(data: Recordings, row_mask: np.ndarray | None = None) -> np.ndarray:
    """Return the ascending rows in `row_mask`, or a random subset of about MAX_VALUES values."""
    return limit_rows(concatenate_ranges(*data.find_spans(row_mask)), MAX_VALUES // data.values.shape[1])


def limit_rows(rows: np.ndarray, max_rows: int) -> np.ndarray:
    if len(rows) <= max_rows:
        return rows
    # A fixed stride would alias with periodic signals.
    return rows[np.unique(np.random.default_rng(0).integers(len(rows), size=max_rows))]


def standardise_rows(data: Recordings, reference: Reference, rows: np.ndarray | slice) -> np.ndarray:
    """Return the (row, channel) values of `data` at `rows`, on the scale of `reference`."""
    return reference.standardise_values(
        data.values[rows], None if data.regimes is None else data.regimes[rows]
    )


def take_rows(data: Recordings, reference: Reference, rows: np.ndarray) -> WeightedRows:
    return WeightedRows(
        standardise_rows(data, reference, rows),
        data.conditions[rows],
        get_local_times(data, rows),
        data.get_unit_indices(rows),
        np.ones(len(rows)),
    )
