"""Compare the moments of real and generated rows by class, band of a numeric condition and month."""

import calendar
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import coo_array
from scipy.stats import norm

from tsdiff_edge.evaluation.rows import WeightedRows, get_hours, get_months, get_weekdays
from tsdiff_runtime.bundle.metadata import HI, Condition
from tsdiff_runtime.dates import SECONDS_PER_DAY

BAND_COUNT = 5
MAX_SET_POINTS = 8  # a numeric condition with at most this many values has one stratum for each
CELL_COUNT = 64  # bins over all numeric conditions together, within which rows count as equally conditioned
MIN_ROWS = 5  # per stratum and side
MIN_MONTHS = 9  # with fewer, a season cannot be told from a drift
MIN_MONTH_DAYS = 10  # fewer show a spell of weather, not the month
BLOCK_COUNTS = (3, 8)  # long blocks for slow signals, and more of them for a steadier estimate
MIN_GROUPS = 10  # fewer generated results cannot estimate their own sampling error
MIN_STANDARD_ERRORS = 3.0
MIN_DEVIATION = 0.02  # of a channel's overall standard deviation; it bounds ratios for constant channels


@dataclass(frozen=True, eq=False)
class Moments:
    """(channel,) weighted moments of a sample, and their squared standard errors."""

    mean: np.ndarray
    variance: np.ndarray
    mean_error: np.ndarray
    variance_error: np.ndarray
    row_count: int
    group_count: int


@dataclass(frozen=True, eq=False)
class StratumComparison:
    label: str  # such as "fault=leak", "hi 0.2 to 0.4" or "January"
    real: Moments
    generated: Moments

    def compute_squared_errors(self) -> np.ndarray:
        """Return (side, moment, channel) squared standard errors: real then generated, mean then variance."""
        real, generated = self.real, self.generated
        errors = np.array([[side.mean_error, side.variance_error] for side in (real, generated)])
        if generated.group_count < MIN_GROUPS:
            # Assume the real rows' autocorrelation. One row's error bounds that of any sample.
            scaled = errors[0] * max(1, real.row_count / generated.row_count)
            errors[1] = np.maximum(errors[1], np.minimum(scaled, [real.variance, 2 * real.variance**2]))
        return errors

    def compute_significant_differences(self, test_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the (channel,) absolute differences of the mean and the variance that exceed chance.

        The margins hold for `test_count` comparisons at once, at the 5% level (Bonferroni).
        """
        real, generated = self.real, self.generated
        real_errors, errors = self.compute_squared_errors()
        factor = max(MIN_STANDARD_ERRORS, float(norm.isf(0.025 / test_count)))
        differences = np.abs([generated.mean - real.mean, generated.variance - real.variance])
        shift, gap = (differences - factor * np.sqrt(errors + real_errors)).clip(0)
        if generated.group_count >= MIN_GROUPS:
            # Outliers inflate their own standard error, so a variance's lower bound is taken in logarithms.
            lower_bound = generated.variance * np.exp(
                -factor * np.sqrt(errors[1]) / (generated.variance + 1e-30)
            )
            gap = np.maximum(gap, lower_bound - real.variance - factor * np.sqrt(real.variance_error))
        return shift, gap


def covers_year(times: np.ndarray) -> bool:
    """Return whether all (row,) local `times` are known, and fall in most months of the year."""
    return not np.isnan(times).any() and len(np.unique(get_months(times))) >= MIN_MONTHS


def compare_strata(
    real: WeightedRows, generated: WeightedRows, conditions: Sequence[Condition]
) -> list[StratumComparison]:
    """Return the moments in each stratum that has MIN_ROWS rows on both sides."""
    if min(len(real), len(generated)) < MIN_ROWS:
        return []
    factors = [
        assign_strata(condition, real.conditions[:, index], generated.conditions[:, index])
        for index, condition in enumerate(conditions)
    ]
    if generated.is_dated and covers_year(real.times):
        factors.append(
            (list(calendar.month_name)[1:], _get_covered_months(real.times), get_months(generated.times))
        )
    if not factors:
        return []
    is_numeric = np.array([not condition.classes for condition in conditions], bool)
    real, generated = match_weights(real, generated, conditions)
    return [
        StratumComparison(
            label, *map(compute_moments, _remove_trend(real[in_real], generated[in_generated], is_numeric))
        )
        for labels, real_strata, generated_strata in factors
        for index, label in enumerate(labels)
        if (in_real := (real_strata == index) & (real.weights > 0)).sum() >= MIN_ROWS
        and (in_generated := (generated_strata == index) & (generated.weights > 0)).sum() >= MIN_ROWS
    ]


def _get_covered_months(times: np.ndarray) -> np.ndarray:
    """Return the (row,) month indices, with -1 for a month in which `times` has under MIN_MONTH_DAYS days."""
    months = get_months(times)
    day_counts = np.bincount(months[np.unique(times // SECONDS_PER_DAY, return_index=True)[1]], minlength=12)
    return np.where(day_counts[months] >= MIN_MONTH_DAYS, months, -1)


def _remove_trend(real: WeightedRows, generated: WeightedRows, is_numeric: np.ndarray) -> list[WeightedRows]:
    """Return both samples less the real linear trend in the numeric conditions, which is not spread."""
    if not is_numeric.any():
        return [real, generated]
    centre = np.average(real.conditions[:, is_numeric], axis=0, weights=real.weights)
    span = np.ptp(real.conditions[:, is_numeric], axis=0)
    inputs = [
        (side.conditions[:, is_numeric] - centre) / np.where(span, span, np.inf) for side in (real, generated)
    ]
    weighted = inputs[0].T * real.weights
    slopes = np.linalg.lstsq(weighted @ inputs[0], weighted @ real.values, rcond=1e-6)[0]
    return [
        replace(side, values=side.values - x @ slopes)
        for side, x in zip((real, generated), inputs, strict=True)
    ]


def assign_strata(
    condition: Condition, real: np.ndarray, other: np.ndarray
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the labels of a condition's strata, and the stratum indices of (row,) `real` and `other`."""
    if condition.classes:
        labels = [f"{condition.name}={name}" for name in condition.classes]
        return labels, real.astype(np.intp), other.astype(np.intp)
    if len(values := np.unique(real)) <= MAX_SET_POINTS:
        labels, edges = [f"{condition.name}={value:g}" for value in values], (values[1:] + values[:-1]) / 2
    else:
        low, high = (0, 1) if condition.name == HI else (values[0], values[-1])
        limits = np.linspace(low, high, BAND_COUNT + 1)
        labels = [f"{condition.name} {limits[i]:.4g} to {limits[i + 1]:.4g}" for i in range(BAND_COUNT)]
        edges = limits[1:-1]
    return labels, np.searchsorted(edges, real), np.searchsorted(edges, other)


def match_weights(
    real: WeightedRows, generated: WeightedRows, conditions: Sequence[Condition]
) -> tuple[WeightedRows, WeightedRows]:
    """Return both samples, with `real` weighted to the generated distribution of conditions and dates.

    A row whose conditions do not occur on the other side gets the weight 0.
    """
    for cells in _list_cell_partitions(real, generated, conditions):
        real_cells, generated_cells = np.split(cells, [len(real)])
        real_totals = np.bincount(real_cells, real.weights, cells.max() + 1)
        weights = generated.weights * (real_totals[generated_cells] > 0)
        if weights.sum() >= generated.weights.sum() / 2:
            break
    ratios = np.bincount(generated_cells, weights, len(real_totals)) / np.where(real_totals, real_totals, 1)
    return replace(real, weights=real.weights * ratios[real_cells]), replace(generated, weights=weights)


def _list_cell_partitions(
    real: WeightedRows, generated: WeightedRows, conditions: Sequence[Condition]
) -> Iterator[np.ndarray]:
    """Yield cell indices for the rows of both samples: by conditions and date, then by conditions only."""
    cells = np.zeros(len(real) + len(generated), np.intp)
    numeric_count = sum(not condition.classes for condition in conditions)
    for index, condition in enumerate(conditions):
        codes = np.concatenate([real.conditions[:, index], generated.conditions[:, index]])
        if not condition.classes:
            real_values = real.conditions[:, index]
            span = np.ptp(real_values) or abs(real_values[0]) or 1
            codes = np.rint((codes - real_values.min()) / span * CELL_COUNT ** (1 / numeric_count))
        cells = _refine_cells(cells, codes)
    if real.is_dated and generated.is_dated:
        times = np.concatenate([real.times, generated.times])
        months = get_months(times) * covers_year(real.times)
        yield _refine_cells(cells, 48 * months + 24 * (get_weekdays(times) >= 5) + get_hours(times))
    yield cells


def _refine_cells(cells: np.ndarray, keys: np.ndarray) -> np.ndarray:
    distinct, codes = np.unique(keys, return_inverse=True)
    return np.unique(cells * len(distinct) + codes, return_inverse=True)[1]


def compute_moments(sample: WeightedRows) -> Moments:
    """Return the moments, with the largest of three errors: for independent rows, groups and time blocks."""
    weights = sample.weights / sample.weights.sum()
    mean = weights @ sample.values
    centred = sample.values - mean
    variance = weights @ centred**2
    influences = np.hstack([centred, centred**2 - variance])
    errors = (weights @ weights) * np.concatenate([variance, 2 * variance**2])
    groups = np.unique(sample.groups, return_inverse=True)[1]
    positions = np.cumsum(weights) - weights / 2
    for clusters in (groups, *((positions * count).astype(np.intp) for count in BLOCK_COUNTS)):
        if (count := len(np.unique(clusters))) > 1:
            totals = coo_array((weights, (clusters, np.arange(len(sample))))) @ influences
            errors = np.maximum(errors, (totals**2).sum(axis=0) * count / (count - 1))
    mean_error, variance_error = np.split(errors, 2)
    return Moments(mean, variance, mean_error, variance_error, len(sample), int(groups.max()) + 1)
