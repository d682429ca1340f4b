"""Measure the time structure of plant recordings: a weekly or daily timetable, batches, or lives."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tsdiff_edge.data.censoring import build_completed_life_table
from tsdiff_edge.data.lifetimes import LifeTable
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.shrinkage import fit_location_scale, fit_shrunk_regression, round_weights
from tsdiff_runtime.bundle.autoregressive import LATENT_REGIME_WINDOWS, DurationQuantiles
from tsdiff_runtime.bundle.metadata import HI, ModelMetadata
from tsdiff_runtime.dates import SECONDS_PER_DAY, get_month_indices, to_local_seconds
from tsdiff_runtime.design_matrix import DesignMatrix
from tsdiff_runtime.engines.capabilities import get_capabilities

QUANTILE_COUNT = 33
MAX_FITTED_DURATIONS = 20_000
TRAJECTORY_POINTS, MAX_TRAJECTORY_RECORDINGS = 12, 400


class TimeStructure(NamedTuple):
    timetable_hours: int = 0  # the timetable's period: 24, 168, or 0 for no timetable
    has_batches: bool = False


def get_local_times(data: Recordings, rows: np.ndarray) -> np.ndarray:
    """Return the local time of each of `rows` in seconds since 1970, or NaN where it has no timestamp."""
    times = data.get_timestamps(rows)
    if (is_known := ~np.isnan(times)).any():
        times[is_known] = to_local_seconds(times[is_known], data.schema.timezone)
    return times


def list_months(data: Recordings) -> tuple[int, ...]:
    """Return the months of the year that have dated rows, with January as 0."""
    times = get_local_times(data, np.arange(0, len(data.values), 1 + len(data.values) // 2**16))
    return tuple(np.unique(get_month_indices(times[~np.isnan(times)])).tolist())


def compute_hour_fractions(data: Recordings, starts: np.ndarray, period_hours: int) -> tuple[float, ...]:
    """Return the fraction of the `starts` rows in each local hour of a period of `period_hours`."""
    times = get_local_times(data, starts) if period_hours else np.empty(0)
    hours = (times[~np.isnan(times)] // 3600 % max(period_hours, 1)).astype(np.intp)
    return tuple((np.bincount(hours, minlength=period_hours) / max(len(hours), 1)).round(6).tolist())


def compute_trajectory_fractions(data: Recordings) -> np.ndarray:
    """Return the (channel,) fraction of within-recording variance that the mean trajectory explains.

    Recordings are compared at TRAJECTORY_POINTS equal fractions of their length.
    """
    lengths = np.diff(data.bounds)
    selected = np.flatnonzero(lengths >= TRAJECTORY_POINTS)[:: 1 + len(data) // MAX_TRAJECTORY_RECORDINGS]
    if len(selected) < 2:
        return np.zeros(data.values.shape[1])
    positions = (np.arange(TRAJECTORY_POINTS) + 0.5) / TRAJECTORY_POINTS
    trajectories = data.values[
        (data.bounds[selected, None] + lengths[selected, None] * positions).astype(np.intp)
    ]
    trajectories = trajectories - trajectories.mean(axis=1, keepdims=True, dtype=np.float64)
    residual_variance = trajectories.var(axis=0, ddof=1).sum(axis=0)
    total_variance = (trajectories**2).mean(axis=0).sum(axis=0)
    return 1 - (residual_variance + 1e-30) / (total_variance + 1e-30)


def find_lives(data: Recordings) -> LifeTable | None:
    """Return the lives, or None unless hi is continuous and declines in at least one of them."""
    for condition, values in zip(data.schema.conditions, data.conditions.T, strict=True):
        if condition.name == HI and not condition.classes:
            lives = build_completed_life_table(data, values)
            return lives if np.isfinite(lives.lifetimes).any() else None
    return None


def fit_batch_durations(data: Recordings, metadata: ModelMetadata) -> tuple[DurationQuantiles, ...]:
    """Return the distribution of the recordings' lengths, given their conditions."""
    conditions = _summarize_conditions(data, data.bounds[1:], np.arange(len(data)))
    return (_fit_durations(DesignMatrix(metadata), conditions, np.diff(data.bounds)),)


def fit_life_durations(data: Recordings, metadata: ModelMetadata) -> tuple[DurationQuantiles, ...]:
    """Return the distribution of the lifetimes given the conditions other than hi, or () without lives."""
    if (lives := find_lives(data)) is None:
        return ()
    is_known = np.isfinite(lives.lifetimes)
    conditions = summarize_life_conditions(data, lives)[is_known]
    return (
        _fit_durations(
            DesignMatrix(metadata), conditions, lives.lifetimes[is_known], lives.decline_rows[is_known]
        ),
    )


def summarize_life_conditions(data: Recordings, lives: LifeTable) -> np.ndarray:
    """Return the (life, condition) values on which a lifetime depends. hi is 1 in all."""
    conditions = _summarize_conditions(data, *lives.spans)
    conditions[:, data.schema.condition_names.index(HI)] = 1
    return conditions


def _summarize_conditions(data: Recordings, stops: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Return (owner, condition) values: the means of numbers, and the classes on the last row.

    Consecutive spans end at the rows `stops`, and each belongs to one of `owners`, such as a batch or a life.
    """
    firsts, last_rows = np.append(0, stops[:-1]), np.zeros(owners.max() + 1, np.intp)
    last_rows[owners] = stops - 1
    conditions = data.conditions[last_rows]
    for index, condition in enumerate(data.schema.conditions):
        if not condition.classes:
            sums = np.add.reduceat(data.conditions[: stops[-1], index], firsts, dtype=np.float64)
            conditions[:, index] = np.bincount(owners, sums) / np.bincount(owners, stops - firsts)
    return conditions


def _fit_durations(
    design_matrix: DesignMatrix,
    conditions: np.ndarray,
    durations: np.ndarray,
    decline_rows: np.ndarray | None = None,
) -> DurationQuantiles:
    """`conditions` is (item, condition). `durations` and `decline_rows` are (item,), in rows."""
    probabilities = np.linspace(0, 1, QUANTILE_COUNT)

    def compute_quantiles(values: np.ndarray) -> tuple[float, ...]:
        return tuple(np.quantile(values, probabilities).clip(min=2).round(2).tolist())

    pooled = DurationQuantiles(
        (), compute_quantiles(durations), () if decline_rows is None else compute_quantiles(decline_rows)
    )
    stride = 1 + len(durations) // MAX_FITTED_DURATIONS
    design, groups = design_matrix.encode(conditions[::stride]), design_matrix.groups
    if not (np.ptp(design, axis=0).any() and np.ptp(durations)):
        return pooled
    fit = fit_location_scale(design, groups, np.log(durations[::stride]), QUANTILE_COUNT)
    decay_log_ratio = np.empty(0)
    if decline_rows is not None:
        log_ratios = np.log(decline_rows / np.interp(durations, pooled.row_counts, pooled.decay_rows))
        decay_log_ratio = fit_shrunk_regression(design, groups, log_ratios[::stride])[0]
    return replace(
        pooled,
        residuals=round_weights(fit.residuals),
        location=round_weights(fit.location),
        log_scale=round_weights(fit.log_scale),
        decay_log_ratio=round_weights(decay_log_ratio),
    )


def compute_latent_regime_rows(metadata: ModelMetadata) -> int:
    """Return the rows over which a latent regime is measured. With a timetable, that is at least a day."""
    day_rows = (
        SECONDS_PER_DAY
        * (metadata.schema.sample_rate or 0)
        * bool(get_capabilities(metadata).timetable_hours)
    )
    return max(LATENT_REGIME_WINDOWS * metadata.window, round(day_rows))
