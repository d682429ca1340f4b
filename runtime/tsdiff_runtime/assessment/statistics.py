"""From the features of frames to one distance per window. Calibration and assessment share this code."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tsdiff_runtime.assessment.features import FrameEncoder
from tsdiff_runtime.assessment.model import STATISTIC_NAMES, FrameMixture, StatisticRanges
from tsdiff_runtime.assessment.residuals import ColumnPredictor
from tsdiff_runtime.observed import classify_regimes

MAX_STANDARDIZED = 1e4  # so that float32 squares do not overflow
IS_TWO_SIDED = np.isin(STATISTIC_NAMES, ("level", "residual_mean"))
RMS_STATISTICS = np.isin(STATISTIC_NAMES, ("residual_rms", "innovation_rms"))
# A fault also disturbs the residuals of related columns, and the one with the narrowest range is not thereby
# its cause. So attribution raises a statistic's scales to this multiple of their median over the columns.
ATTRIBUTION_SCALE_FLOOR = 2.0


class WindowStatistics(NamedTuple):
    values: np.ndarray  # (window, statistic, column); 0 where `coverage` is
    coverage: np.ndarray  # (window, statistic, column): the fraction of frames that were observed


def standardize_features(features: np.ndarray, locations: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return float32 (column, frame) for (frame, column) `features`, each frame in its nearest regime."""
    if len(locations) > 1:
        regimes = classify_regimes(features, np.full(len(features), -1), locations, scales)
        locations, scales = locations[regimes], scales[regimes]
    standardized = ((features - locations) / scales).clip(-MAX_STANDARDIZED, MAX_STANDARDIZED)
    return np.ascontiguousarray(standardized.T, np.float32)


def stack_variables(current: np.ndarray, covariates: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Return the (variable, frame) input of a `FrameMixture`."""
    return np.concatenate(
        [current, covariates.clip(-MAX_STANDARDIZED, MAX_STANDARDIZED), previous], dtype=np.float32
    )


class FrameScorer:
    """Computes the per-frame terms whose means over a window are its statistics."""

    def __init__(self, mixtures: Sequence[FrameMixture], encoder: FrameEncoder) -> None:
        self._groups, self._predictors = encoder.column_groups, []
        for mixture, group in zip(mixtures, self._groups, strict=True):
            column_count, variable_count = group.stop - group.start, mixture.means.shape[1]
            # With the previous frame, a slow shift is predicted and so invisible. Without it, noise is.
            static = ColumnPredictor(
                mixture, column_count, variable_count - column_count, encoder.window_frames
            )
            self._predictors.append((static, ColumnPredictor(mixture, column_count, variable_count)))

    def compute_terms(self, current: np.ndarray, covariates: np.ndarray, previous: np.ndarray) -> np.ndarray:
        """Return (statistic, column, frame) terms, NaN where unobserved. The arguments are (..., frame)."""
        terms = np.empty((len(STATISTIC_NAMES), *current.shape), np.float32)
        level, residual, squared_residual, squared_innovation, innovation_size, is_repeat = terms
        for group, (static, dynamic) in zip(self._groups, self._predictors, strict=True):
            variables = stack_variables(current[group], covariates, previous[group])
            residual[group] = static.compute_residuals(variables)
            innovation_size[group] = np.abs(dynamic.compute_residuals(variables))
        level[:] = current
        np.square(residual, out=squared_residual)
        np.square(innovation_size, out=squared_innovation)
        np.subtract(1, np.sign(np.abs(current - previous)), out=is_repeat)
        return terms


def summarize_windows(terms: np.ndarray, window_frames: int) -> WindowStatistics:
    """Return the statistics of consecutive windows of `terms`. The last window may be incomplete."""
    if padding := -terms.shape[-1] % window_frames:
        terms = np.concatenate([terms, np.full((*terms.shape[:2], padding), np.nan, np.float32)], axis=-1)
    windows = terms.reshape(*terms.shape[:2], -1, window_frames)
    sums = np.einsum("scwf->wsc", windows).astype(np.float64, order="C")
    counts = np.full(sums.shape, window_frames)
    is_incomplete = np.isnan(sums)
    incomplete = windows.transpose(2, 0, 1, 3)[is_incomplete]
    sums[is_incomplete], counts[is_incomplete] = np.nansum(incomplete, 1), np.isfinite(incomplete).sum(1)
    means = sums / np.maximum(counts, 1)
    means[:, RMS_STATISTICS] **= 0.5
    return WindowStatistics(means, counts / window_frames)


def compute_distances(statistics: WindowStatistics, ranges: StatisticRanges) -> np.ndarray:
    """Return each window's distance from the held-out medians: a soft maximum over statistics and columns."""
    squares = np.square(_normalize_statistics(statistics, ranges))
    return np.einsum("wsc,wsc->w", squares, squares) ** 0.25


def find_worst_columns(statistics: WindowStatistics, ranges: StatisticRanges) -> np.ndarray:
    """Return the (window,) index of the observed column that is furthest from its held-out medians."""
    upper, lower = (
        np.maximum(scales, ATTRIBUTION_SCALE_FLOOR * np.median(scales, axis=1, keepdims=True))
        for scales in (ranges.upper_scales, ranges.lower_scales)
    )
    deviations = _normalize_statistics(statistics, StatisticRanges(ranges.medians, upper, lower))
    is_observed = statistics.coverage[:, 0] > 0
    return np.where(is_observed, np.einsum("wsc,wsc->wc", deviations, deviations), -1).argmax(axis=1)


def _normalize_statistics(statistics: WindowStatistics, ranges: StatisticRanges) -> np.ndarray:
    """Return non-negative (window, statistic, column) deviations, of which 1 is a held-out extreme."""
    offsets = statistics.values - ranges.medians
    deviations = np.maximum(
        offsets / ranges.upper_scales, -offsets / ranges.lower_scales * IS_TWO_SIDED[:, None]
    )
    return deviations * np.sqrt(statistics.coverage)  # a mean of fewer frames is noisier, by at most this
