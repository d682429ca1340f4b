"""Count alarm episodes and their durations in real and generated recordings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import beta, gamma, norm

from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.rows import split_row_blocks
from tsdiff_edge.data.rules.sample import mask_blanks
from tsdiff_edge.evaluation.alarm_expressions import Alarm
from tsdiff_edge.evaluation.estimates import compute_variance_of_mean
from tsdiff_edge.evaluation.reference import Reference
from tsdiff_edge.evaluation.rows import draw_row_indices, sample_rows, standardise_rows
from tsdiff_edge.evaluation.strata import BLOCK_COUNTS
from tsdiff_runtime.io.tables.precision import to_float64

DEFAULT_QUANTILE = 0.01
DEFAULT_DELAY = 3  # rows, for the default alarms
EXPLAINED_VARIANCE = 0.95  # by the principal components that the detector keeps
DETECTOR_NAME = "PCA residual (SPE) above its real 99% quantile"
MIN_DURATION_EPISODES = 5
RATE_ROWS = 1000


@dataclass(frozen=True)
class EpisodeStatistics:
    """Durations are the rows for which the condition holds, and None without episodes. Intervals are 95%."""

    row_count: int
    episode_count: int
    rate: float  # episodes per RATE_ROWS rows
    rate_interval: tuple[float, float]
    active_fraction: float  # of the rows, that lie in an episode
    mean_duration: float | None
    duration_interval: tuple[float, float] | None  # of the mean, from MIN_DURATION_EPISODES episodes
    median_duration: float | None
    max_duration: int | None


@dataclass(frozen=True)
class AlarmComparison:
    alarm: str
    delay: int
    real: EpisodeStatistics
    matched_real: EpisodeStatistics | None  # only the generated classes, bands and months, if those are fewer
    generated: EpisodeStatistics | None
    # Factors of at least 1 between generated and matched real, after subtracting the sampling error.
    rate_error: float = 1.0
    duration_error: float = 1.0


def build_default_alarms(real: Recordings, reference: Reference, meters: Sequence[str]) -> list[Alarm]:
    """Return limits at the real quantiles of each channel but `meters`, and a PCA residual detector."""
    names = real.schema.channel_names
    channels = [index for index, name in enumerate(names) if name not in meters]
    values, alarms = mask_blanks(real.values[draw_row_indices(real)], real.schema), []

    def build_limit(channel: int, sign: str, limit: np.ndarray) -> Alarm:
        compare = np.less if sign == "<" else np.greater

        def find_active_rows(data: Recordings) -> np.ndarray:
            column = data.values[:, channel].astype(limit.dtype, copy=False)
            blank_value = data.schema.channels[channel].blank_value
            return compare(column, limit) & (blank_value is None or column != blank_value)

        return Alarm(f"{names[channel]} {sign} {to_float64(limit).item():.10g}", find_active_rows)

    for channel in channels:
        if len(readings := np.sort(values[~np.isnan(values[:, channel]), channel])):
            rank = int(DEFAULT_QUANTILE * len(readings))
            alarms += [
                build_limit(channel, "<", readings[[rank]]),
                build_limit(channel, ">", readings[[-1 - rank]]),
            ]
    return alarms + ([_build_detector(real, reference, channels)] if channels[1:] else [])


def _build_detector(real: Recordings, reference: Reference, channels: list[int]) -> Alarm:
    rows = sample_rows(real, reference).values[:, channels]
    mean = rows.mean(axis=0, dtype=np.float64)
    variances, axes = np.linalg.eigh(np.cov(rows.T))
    residual_count = np.searchsorted(variances.cumsum(), (1 - EXPLAINED_VARIANCE) * variances.sum())

    def compute_residuals(values: np.ndarray) -> np.ndarray:
        return np.square((values - mean) @ axes[:, : max(1, residual_count)]).sum(axis=1)

    # An exact linear relation leaves only rounding errors, which are no anomaly.
    limit = max(np.quantile(compute_residuals(rows), 1 - DEFAULT_QUANTILE), 1e-8)
    return Alarm(
        DETECTOR_NAME,
        lambda data: np.concatenate(
            [
                compute_residuals(standardise_rows(data, reference, block)[:, channels]) > limit
                for block in split_row_blocks(*data.values.shape)
            ]
        ),
    )


def compare_alarms(
    alarms: Sequence[Alarm],
    delay: int,
    real: Recordings,
    matched: Recordings | None,
    generated: Recordings | None,
) -> list[AlarmComparison]:
    """Return each alarm's episodes. `matched` are the rows of `real` under the generated conditions."""
    comparisons, tail = [], 0.025 / max(len(alarms), 1)
    for alarm in alarms:
        all_real = baseline = _Episodes(alarm, real, delay)
        if matched is not None and len(matched.values) < len(real.values):
            baseline = _Episodes(alarm, matched, delay)
        if generated is None:
            comparisons.append(AlarmComparison(alarm.name, delay, all_real.summarise(), None, None))
            continue
        sides = baseline, _Episodes(alarm, generated, delay)
        comparisons.append(
            AlarmComparison(
                alarm.name,
                delay,
                all_real.summarise(),
                None if baseline is all_real else baseline.summarise(),
                sides[1].summarise(),
                _bound_rate_ratio(*sides, tail),
                _bound_duration_ratio(*sides, tail),
            )
        )
    return comparisons


def find_episodes(is_active: np.ndarray, bounds: np.ndarray, delay: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first rows and the row counts of the runs of at least `delay` active rows in a recording."""
    edges = np.union1d(bounds, np.flatnonzero(np.diff(is_active)) + 1)
    starts, durations = edges[:-1], np.diff(edges)
    is_episode = is_active[starts] & (durations >= delay)
    return starts[is_episode], durations[is_episode]


class _Episodes:
    def __init__(self, alarm: Alarm, data: Recordings, delay: int) -> None:
        self.row_count = len(data.values)
        starts, self.durations = find_episodes(alarm.find_active_rows(data), data.bounds, delay)
        self._blocks = [starts * count // self.row_count for count in BLOCK_COUNTS]
        counts = [np.bincount(b, minlength=n) for b, n in zip(self._blocks, BLOCK_COUNTS, strict=True)]
        # Episodes come in bursts, so their count varies by this multiple of a Poisson count's variance.
        self.dispersion = max(1.0, *(c.var(ddof=1) / c.mean() if len(starts) else 1.0 for c in counts))

    def compute_rate_interval(self) -> tuple[float, float]:
        """Return Garwood's 95% interval for the overdispersed count, per RATE_ROWS rows."""
        count, scale = len(self.durations) / self.dispersion, self.dispersion * RATE_ROWS / self.row_count
        return float(scale * gamma.ppf(0.025, count) if count else 0), float(
            scale * gamma.isf(0.025, count + 1)
        )

    def compute_duration_error(self) -> float:
        """Return the relative standard error of the mean duration. It needs an episode."""
        count, mean = len(self.durations), self.durations.mean()
        variance = max(compute_variance_of_mean(self.durations, g) for g in (np.arange(count), *self._blocks))
        # Durations are skewed, so a few of them understate the variance: assume at least geometric ones.
        variance = max(variance, (mean - self.durations.min()) ** 2 * self.dispersion / count)
        return float(np.sqrt(variance) / mean)

    def compute_duration_interval(self) -> tuple[float, float] | None:
        if len(self.durations) < MIN_DURATION_EPISODES:
            return None
        mean, factor = self.durations.mean(), np.exp(norm.isf(0.025) * self.compute_duration_error())
        return float(mean / factor), float(mean * factor)

    def summarise(self) -> EpisodeStatistics:
        durations, count = self.durations, len(self.durations)
        return EpisodeStatistics(
            self.row_count,
            count,
            RATE_ROWS * count / self.row_count,
            self.compute_rate_interval(),
            float(durations.sum() / self.row_count),
            float(durations.mean()) if count else None,
            self.compute_duration_interval(),
            float(np.median(durations)) if count else None,
            int(durations.max()) if count else None,
        )


def _bound_rate_ratio(first: _Episodes, second: _Episodes, tail: float) -> float:
    """Return the Clopper–Pearson lower bound on the higher rate ÷ the lower, or 1 if that is less."""
    low, high = sorted((first, second), key=lambda side: len(side.durations) / side.row_count)
    if not len(high.durations):
        return 1.0
    # A side with few episodes cannot show how they cluster, so both get the larger dispersion.
    dispersion = max(low.dispersion, high.dispersion)
    fraction = beta.ppf(tail, len(high.durations) / dispersion, len(low.durations) / dispersion + 1)
    return max(1.0, float(fraction / (1 - fraction) * low.row_count / high.row_count))


def _bound_duration_ratio(first: _Episodes, second: _Episodes, tail: float) -> float:
    """Return a lower bound on the longer mean duration ÷ the shorter, or 1 if that is less."""
    if min(len(first.durations), len(second.durations)) < MIN_DURATION_EPISODES:
        return 1.0
    margin = norm.isf(tail) * np.hypot(first.compute_duration_error(), second.compute_duration_error())
    return max(1.0, float(np.exp(abs(np.log(first.durations.mean() / second.durations.mean())) - margin)))
