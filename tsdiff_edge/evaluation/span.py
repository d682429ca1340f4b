"""Compare recordings over their whole length: calendar profiles, the trend and the variogram."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.rows import concatenate_ranges
from tsdiff_edge.evaluation.reference import Reference
from tsdiff_edge.evaluation.rows import (
    WeightedRows,
    get_hours,
    get_months,
    get_weekdays,
    limit_rows,
    sample_rows,
    standardise_rows,
    take_rows,
)
from tsdiff_edge.evaluation.strata import (
    MIN_DEVIATION,
    MIN_MONTHS,
    MIN_ROWS,
    MIN_STANDARD_ERRORS,
    StratumComparison,
    compute_moments,
    covers_year,
    match_weights,
)
from tsdiff_runtime.dates import SECONDS_PER_DAY

DAILY, WEEKLY, SEASON, TREND, VARIOGRAM = "daily cycle", "weekly cycle", "season", "trend", "variogram"
SECONDS_PER_MONTH = 30 * SECONDS_PER_DAY
MIN_CYCLES = 3  # days or weeks of rows on each side, for their profile
PROFILE_STANDARD_ERRORS = 2.0  # fewer than for one stratum, since a profile's error is a mean over its bins
TREND_STANDARD_ERRORS = 4.0  # more, since a slow cycle resembles a trend over part of its period
TREND_BLOCKS, MIN_TREND_ROWS = 8, 32
MAX_TREND_RECORDINGS, MAX_TREND_ROWS = 400, 4096
LAG_RATIO = 4
SCORED_LAGS_PER_RECORDING = 8  # a longer lag is plotted, but has too few independent pairs to be scored
MAX_VARIOGRAM_VALUES = 2**18


@dataclass(frozen=True)
class SpanError:
    """The difference from real data in one feature of one channel."""

    feature: str
    channel: str
    # In display units: a profile's range, the change over `row_count` rows, or the mean change at that lag.
    real: float
    generated: float
    error: float  # a variogram's ratio, at least 1; else in real standard deviations
    significant_error: float  # `error` after subtracting the sampling margin
    row_count: int = 0


@dataclass(frozen=True, eq=False)
class Curves:
    positions: np.ndarray  # (point,) hours, weekdays, months or lags
    real: np.ndarray  # (point, channel), standardised
    generated: np.ndarray


@dataclass(frozen=True, eq=False)
class SpanComparison:
    errors: list[SpanError] = field(default_factory=list)
    curves: dict[str, Curves] = field(default_factory=dict)  # by feature
    # Channels whose real level follows a season or a trend, so that generated ones should drift too.
    drifting_channels: set[str] = field(default_factory=set)

    def add_errors(self, feature: str, names: Sequence[str], *columns: np.ndarray) -> None:
        """`columns` are (channel,) values of the remaining fields of `SpanError`."""
        for name, *cells in zip(names, *(column.tolist() for column in columns), strict=True):
            self.errors.append(SpanError(feature, name, *cells))


def compare_spans(
    real: Recordings, generated: Recordings, reference: Reference, meters: Sequence[str]
) -> SpanComparison:
    """Return the comparison of every feature that both sides are long enough for, except on `meters`."""
    comparison = SpanComparison()
    _compare_profiles(real, generated, reference, comparison)
    _compare_undated_seasons(real, generated, reference, comparison)
    _compare_trends(real, generated, reference, comparison)
    _compare_variograms(real, generated, reference, comparison)
    return replace(comparison, errors=[error for error in comparison.errors if error.channel not in meters])


def _compare_profiles(
    real: Recordings, generated: Recordings, reference: Reference, comparison: SpanComparison
) -> None:
    if real.start_times is None or generated.start_times is None or not (rate := real.schema.sample_rate):
        return
    sides = sample_rows(real, reference), sample_rows(generated, reference)
    if not all(side.is_dated for side in sides):
        return
    day_count = min(len(data.values) for data in (real, generated)) / rate / SECONDS_PER_DAY
    features = [
        (DAILY, get_hours, day_count >= MIN_CYCLES),
        (WEEKLY, get_weekdays, day_count >= 7 * MIN_CYCLES),
        (SEASON, get_months, all(covers_year(side.times) for side in sides)),
    ]
    sides, names = match_weights(*sides, real.schema.conditions), real.schema.channel_names
    for feature, get_bins, is_covered in features:
        if not is_covered:
            continue
        rows = sides if feature == SEASON else [_remove_season(side) for side in sides]
        bins = [np.where(side.weights > 0, get_bins(side.times), -1) for side in sides]
        positions = [i for i in range(24) if all((side_bins == i).sum() >= MIN_ROWS for side_bins in bins)]
        if len(positions) < 2:
            continue
        strata = [
            StratumComparison(
                "", *(compute_moments(side[b == i]) for side, b in zip(rows, bins, strict=True))
            )
            for i in positions
        ]
        means = np.array([[stratum.real.mean, stratum.generated.mean] for stratum in strata]).swapaxes(0, 1)
        comparison.curves[feature] = Curves(np.array(positions), *means)
        errors = (means[1] - means[0]).std(axis=0)
        noise = np.sqrt(
            np.mean([stratum.compute_squared_errors().sum(axis=0)[0] for stratum in strata], axis=0)
        )
        deviation = np.maximum(rows[0].values.std(axis=0), MIN_DEVIATION)
        errors, margins = errors / deviation, PROFILE_STANDARD_ERRORS * noise / deviation
        ranges = np.ptp(means, axis=1) * reference.display_scale
        comparison.add_errors(feature, names, *ranges, errors, (errors - margins).clip(0))
        if feature == SEASON:
            comparison.drifting_channels.update(np.compress(means[0].std(axis=0) > noise, names).tolist())


def _remove_season(rows: WeightedRows) -> WeightedRows:
    """Return `rows` with one mean in all months, so that the season is not taken for sampling error."""
    values, months = rows.values.copy(), get_months(rows.times)
    for month in np.unique(months):
        values[months == month] -= rows.values[months == month].mean(axis=0)
    return replace(rows, values=values + rows.values.mean(axis=0))


def _compare_undated_seasons(
    real: Recordings, generated: Recordings, reference: Reference, comparison: SpanComparison
) -> None:
    """Compare the size of the season, since recordings without dates may start in any month."""
    if real.start_times is None or generated.start_times is not None or not (rate := real.schema.sample_rate):
        return
    real_rows, lengths = sample_rows(real, reference), np.diff(generated.bounds)
    yearly_indices = np.flatnonzero(lengths / rate >= MIN_MONTHS * SECONDS_PER_MONTH).tolist()
    if not (yearly_indices and covers_year(real_rows.times)):
        return
    dated = replace(generated.select(yearly_indices), start_times=np.zeros(len(yearly_indices)))
    rows = sample_rows(dated, reference)
    real_moments, *moments = (
        [
            compute_moments(side[get_months(side.times) == month])
            for month in np.unique(get_months(side.times))
        ]
        for side in (real_rows, *(rows[rows.groups == group] for group in np.unique(rows.groups)))
    )
    real_means, *means = (np.array([month.mean for month in side]) for side in (real_moments, *moments))
    errors = np.abs(real_means.std(axis=0) - np.mean([side.std(axis=0) for side in means], axis=0))
    noise = np.sqrt(2 * np.mean([month.mean_error for month in real_moments], axis=0))
    ranges = np.array([np.ptp(real_means, axis=0), np.mean([np.ptp(side, axis=0) for side in means], axis=0)])
    names, significant_errors = real.schema.channel_names, (errors - PROFILE_STANDARD_ERRORS * noise).clip(0)
    comparison.add_errors(SEASON, names, *ranges * reference.display_scale, errors, significant_errors)
    comparison.drifting_channels.update(np.compress(real_means.std(axis=0) > noise, names).tolist())


def _compare_trends(
    real: Recordings, generated: Recordings, reference: Reference, comparison: SpanComparison
) -> None:
    real_rows = _get_typical_length(real)
    row_count = min(real_rows, _get_typical_length(generated))
    if row_count < MIN_TREND_ROWS:
        return
    # A longer generated recording would dilute a transient at its start.
    (real_slope, real_error), (slope, error) = (
        _fit_slope(data, reference, np.diff(real.bounds).max()) for data in (real, generated)
    )
    if len(generated) < TREND_BLOCKS:
        error = np.maximum(error, real_error)
    difference, names = row_count * np.abs(slope - real_slope), real.schema.channel_names
    margin = row_count * TREND_STANDARD_ERRORS * np.sqrt(real_error + error)
    changes = row_count * np.array([real_slope, slope]) * reference.display_scale
    row_counts = np.full(len(names), row_count)
    comparison.add_errors(TREND, names, *changes, difference, (difference - margin).clip(0), row_counts)
    has_trend = np.abs(real_slope) > MIN_STANDARD_ERRORS * np.sqrt(real_error)
    comparison.drifting_channels.update(np.compress(has_trend, names).tolist())


def _fit_slope(data: Recordings, reference: Reference, max_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (channel,) mean slope per row in the first `max_rows` rows, and its variance."""
    lengths, rng = np.minimum(np.diff(data.bounds), max_rows), np.random.default_rng(0)
    selected = np.flatnonzero(lengths >= MIN_TREND_ROWS)
    selected = selected[:: 1 + len(selected) // MAX_TREND_RECORDINGS]
    positions, lengths = np.linspace(-0.5, 0.5, 2 * TREND_BLOCKS + 1)[1::2], lengths[selected]
    means = np.empty((len(selected), TREND_BLOCKS, data.values.shape[1]))
    for index, (start, length) in enumerate(zip(data.bounds[selected], lengths, strict=True)):
        offsets = np.sort(rng.choice(length, min(length, MAX_TREND_ROWS), replace=False))
        blocks = np.array_split(standardise_rows(data, reference, start + offsets), TREND_BLOCKS)
        means[index] = [block.mean(axis=0) for block in blocks]
    changes = positions @ means / (positions @ positions)  # (recording, channel), from start to end
    residuals = means - means.mean(axis=1, keepdims=True) - positions[:, None] * changes[:, None]
    within = np.square(residuals).sum(axis=(0, 1)) / (TREND_BLOCKS - 2) / (positions @ positions)
    slope = changes.sum(axis=0) / lengths.sum()
    between = (
        np.square(changes - lengths[:, None] * slope).sum(axis=0) * len(lengths) / max(len(lengths) - 1, 1)
    )
    return slope, np.maximum(within, between) / lengths.sum() ** 2


def _compare_variograms(
    real: Recordings, generated: Recordings, reference: Reference, comparison: SpanComparison
) -> None:
    length, names = min(map(_get_typical_length, (real, generated))), real.schema.channel_names
    lags = [lag for power in range(16) if 2 * (lag := LAG_RATIO**power) <= length]
    strata = {}
    for lag in lags:
        real_changes, generated_changes = (
            _sample_changes(data, reference, lag) for data in (real, generated)
        )
        sides = match_weights(real_changes, generated_changes, real.schema.conditions)
        if all(np.count_nonzero(side.weights) >= MIN_ROWS for side in sides):
            strata[lag] = StratumComparison("", *(compute_moments(side[side.weights > 0]) for side in sides))
    scored_lags = np.array([lag for lag in strata if SCORED_LAGS_PER_RECORDING * lag <= length])
    if not len(scored_lags):
        return
    means = np.array([[stratum.real.mean, stratum.generated.mean] for stratum in strata.values()]).swapaxes(
        0, 1
    )
    comparison.curves[VARIOGRAM] = Curves(np.array(list(strata)), *means)
    means, test_count = means[:, : len(scored_lags)], len(scored_lags) * len(names)
    gaps = [strata[lag].compute_significant_differences(test_count)[0] for lag in scored_lags]
    ratios = 1 + np.array([np.abs(means[1] - means[0]), gaps]) / (means.min(axis=0) + MIN_DEVIATION)
    worst, channels = np.lexsort(ratios, axis=0)[-1], np.arange(len(names))
    values = means[:, worst, channels] * reference.display_scale
    comparison.add_errors(VARIOGRAM, names, *values, *ratios[:, worst, channels], scored_lags[worst])


def _sample_changes(data: Recordings, reference: Reference, lag: int) -> WeightedRows:
    """Return a sample of the absolute changes over `lag` rows, with the labels of their first rows."""
    rows = concatenate_ranges(data.bounds[:-1], data.bounds[1:] - lag)
    rows = limit_rows(rows, MAX_VARIOGRAM_VALUES // data.values.shape[1])
    sample = take_rows(data, reference, rows)
    return replace(sample, values=np.abs(standardise_rows(data, reference, rows + lag) - sample.values))


def _get_typical_length(data: Recordings) -> int:
    """Return the median over rows of the length of their recording."""
    lengths = np.sort(np.diff(data.bounds))
    return int(lengths[np.searchsorted(lengths.cumsum(), lengths.sum() / 2)])
