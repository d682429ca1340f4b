"""Generate or convert the rows that are compared with the real rows."""

from dataclasses import replace

import numpy as np

from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.timing import get_local_times
from tsdiff_edge.evaluation.alignment import encode_labels
from tsdiff_edge.evaluation.candidate import find_unexpected_nans
from tsdiff_edge.evaluation.reference import Reference, WindowSample
from tsdiff_edge.evaluation.rows import WeightedRows, flatten_windows, get_months, get_timestamps
from tsdiff_edge.evaluation.strata import assign_strata, covers_year
from tsdiff_runtime import Generator, TsdiffError, Windows
from tsdiff_runtime.bundle.metadata import REGIME
from tsdiff_runtime.dates import format_timestamp, to_local_seconds
from tsdiff_runtime.origin import Origin, get_start_timestamps

WINDOWS_PER_STRATUM = 100
MAX_CANDIDATES = 200_000
DATES_PER_MONTH, WINDOWS_PER_DATE = 4, 6


def generate_stratified_rows(
    generator: Generator, reference: Reference, real_mask: np.ndarray, seed: int
) -> WeightedRows | None:
    """Return rows of windows for real conditions, equally many per class or band. None without conditions."""
    data, rng = reference.data, np.random.default_rng(seed)
    if not data.schema.conditions:
        return None
    starts = data.starts(reference.window, real_mask)
    starts = starts if len(starts) <= MAX_CANDIDATES else rng.choice(starts, MAX_CANDIDATES)
    weights, stratum_count = np.zeros(len(starts)), 0
    for condition, values in zip(
        data.schema.conditions, data.conditions[starts + reference.window - 1].T, strict=True
    ):
        strata = assign_strata(condition, values, values)[1]
        weights += 1 / np.bincount(strata)[strata]
        stratum_count = max(stratum_count, len(np.unique(strata)))
    count = min(WINDOWS_PER_STRATUM * stratum_count, reference.sample_size // 2)
    conditions, regimes = data.labels(rng.choice(starts, count, p=weights / weights.sum()), reference.window)
    values = reference.standardise_values(generator.sample_windows(conditions, regimes, seed), regimes)
    return flatten_windows(WindowSample(values, conditions, regimes, np.arange(count)), data)


def covers_strata(windows: WindowSample, data: Recordings) -> bool:
    """Return whether `windows` has half of WINDOWS_PER_STRATUM in every class and band of `data`."""
    for index, condition in enumerate(data.schema.conditions):
        labels, real, other = assign_strata(
            condition, data.conditions[:, index], windows.conditions[:, index]
        )
        if np.bincount(other, minlength=len(labels))[np.unique(real)].min() < WINDOWS_PER_STRATUM / 2:
            return False
    return True


def generate_monthly_rows(
    generator: Generator, reference: Reference, real_mask: np.ndarray, seed: int
) -> WeightedRows | None:
    """Return rows of windows at real dates in every month. None unless those cover most of a year."""
    data, rng = reference.data, np.random.default_rng(seed)
    starts = data.starts(reference.window, real_mask)
    times = get_local_times(data, starts := rng.choice(starts, min(len(starts), MAX_CANDIDATES)))
    if (timestamps := get_timestamps(data, starts)) is None or not covers_year(times):
        return None
    months = get_months(times)
    dates = np.concatenate([timestamps[months == month][:DATES_PER_MONTH] for month in np.unique(months)])
    samples, sample_times = [], []
    for index, date in enumerate(dates):
        start = format_timestamp(date, data.schema.timezone)
        windows = generator.generate(WINDOWS_PER_DATE, start=start, seed=seed + index)
        labels = {
            name: array if name == REGIME or array.ndim == 1 else array[:, -1]
            for name, array in windows.conditions.items()
        }
        conditions, regimes = encode_labels(labels, data.schema, len(windows), "The generated data")
        values = reference.standardise_values(windows.values, regimes)
        samples.append(
            WindowSample(values, conditions, regimes, np.arange(len(values)) + index * len(values))
        )
        sample_times.append(compute_window_times(windows.origin, len(windows)))
    return flatten_windows(WindowSample.concatenate(samples), data, np.concatenate(sample_times))


def compute_window_times(origin: Origin, window_count: int) -> np.ndarray:
    """Return the (window, time) local seconds of generated windows; NaN if they are undated."""
    times = np.full(origin.window, np.nan)
    if origin.start is not None and (rate := origin.schema.sample_rate):
        times = to_local_seconds(origin.start + np.arange(origin.window) / rate, origin.timezone)
    return np.tile(times, (window_count, 1))


def convert_to_recordings(results: Windows, reference: Reference) -> Recordings:
    """Return generated recordings, lives or batches without their padding, in the real data's schema."""
    schema, shape = reference.data.schema, results.values.shape[:2]
    is_valid = results.compute_valid_row_mask()
    is_valid = np.ones(shape, bool) if is_valid is None else is_valid
    labels = {
        name: np.broadcast_to(array.reshape(len(array), -1), shape)[is_valid]
        for name, array in results.conditions.items()
    }
    values = results.values[is_valid]
    if missing_count := int(find_unexpected_nans(values[:, None], schema).sum()):
        raise TsdiffError(f"{missing_count:,} generated rows hold NaN, in a channel that is never blank.")
    conditions, regimes = encode_labels(labels, schema, len(values), "The generated data")
    if schema.regimes and regimes is None:
        regimes = reference.find_nearest_regimes(values)
    starts = get_start_timestamps(results.origin, results.start_times)
    recordings = replace(
        reference.data,
        values=values,
        conditions=conditions,
        regimes=regimes,
        bounds=np.cumsum([0, *is_valid.sum(axis=1)]),
        units=tuple(f"{index:09}" for index in range(len(results))),
        start_times=None if starts is None else np.resize(starts, len(results)),
    )
    return recordings.with_schema(timezone=results.origin.timezone)
