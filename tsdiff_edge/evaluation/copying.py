"""Find generated windows that repeat training rows, even under noise or at another level or gain.

A small distance to the nearest training segment does not imply a copy: a smoothed window is close to all
segments, and so is any cycle of a periodic machine. A copy is much closer to one position than to any other,
which is Lowe's ratio test. The threshold is calibrated on real segments, searched for at other positions.
"""

from dataclasses import dataclass

import numpy as np

from tsdiff_edge.evaluation.features import centre_windows
from tsdiff_edge.evaluation.reference import Reference, WindowSample
from tsdiff_edge.evaluation.search import GAIN_LIMITS, RowIndex, ShapeSearch

MAX_PROBES = 400
MIN_PROBES = 48
MAX_COMPARISONS = 2**24  # probes × training rows
MIN_SEGMENT_ROWS = 8
CANDIDATE_COUNT = 4  # positions from the search, whose distances are then computed exactly
MIN_DISTANCE = 0.002  # RMS in standard deviations: the resolution of the float32 search
# A copy is nearer than a low quantile of the real segments, times a margin for unsampled ones.
RATIO_QUANTILE, RATIO_MARGIN = 0.005, 0.75
DISTANCE_QUANTILE, DISTANCE_MARGIN = 0.01, 0.8
RATIO_LIMITS = (0.1, 0.7)  # bounds on the calibrated threshold
MIN_VARYING_WINDOWS, FALLBACK_RATIO = 4, 0.25  # with fewer, the threshold is not calibrated
MIN_EXCESS_RATE_SAMPLES = 12
MAX_REAL_LEVEL_MATCH_RATE = 0.5  # if more real segments match another's level, a match is no evidence
MAX_COPIED_FRACTION = 0.05


@dataclass(frozen=True, eq=False)
class CopyResult:
    fraction: float  # of the windows that are copies
    distances: np.ndarray  # (window,) RMS to the nearest training rows, in standard deviations
    distance_ratio: float | None  # their median ÷ that of real segments from other times

    @property
    def exceeds_limit(self) -> bool:
        return self.fraction > MAX_COPIED_FRACTION


class CopyCheck:
    """Searches for whole windows and their halves, since a rolled or spliced copy keeps one half intact."""

    def __init__(self, reference: Reference, seed: int = 0) -> None:
        data, window = reference.data, reference.window
        # A duplicated recording would give equal nearest and second-nearest matches, and hide its copies.
        distinct_recordings = np.unique(
            [data.compute_digest(index) for index in range(len(data))], return_index=True
        )[1]
        row_mask = reference.training_mask & np.repeat(
            np.isin(np.arange(len(data)), distinct_recordings), np.diff(data.bounds)
        )
        row_mask = (
            row_mask if len(data.find_units_with_windows(window, row_mask)) else reference.training_mask
        )
        self._reference, self._seed = reference, seed
        self._probe_count = int(
            np.clip(MAX_COMPARISONS // np.count_nonzero(row_mask), MIN_PROBES, MAX_PROBES)
        )
        index = RowIndex(reference, row_mask)
        self._window_test, *self._half_tests = (
            _RatioTest(ShapeSearch(index, length), window, self._probe_count, seed)
            for length in dict.fromkeys([window, max(window // 2, min(window, MIN_SEGMENT_ROWS))])
        )

    def __call__(self, generated: WindowSample) -> CopyResult:
        values = generated.values[
            np.random.default_rng(self._seed).permutation(len(generated))[: self._probe_count]
        ]
        matches, real = self._window_test.find_matches(values), self._window_test.real_matches
        is_copy = self._window_test.flag_copies(matches)
        if real is not None:
            # Where real segments have near duplicates the ratio is uninformative, so test the distance too.
            is_outlier = matches.distances < DISTANCE_MARGIN * np.quantile(real.distances, DISTANCE_QUANTILE)
            is_copy |= is_outlier & (matches.ratios < min(RATIO_LIMITS[1], np.quantile(real.ratios, 0.25)))
        for test in self._half_tests:
            for half in (values[:, : test.length], values[:, -test.length :]):
                is_copy |= test.flag_copies(test.find_matches(half))
        fraction = max(float(is_copy.mean()), self._window_test.estimate_noisy_copy_fraction(matches))
        ratio = None if real is None else float(np.median(matches.distances) / np.median(real.distances))
        return CopyResult(fraction, matches.distances, ratio)

    def check_held_out(self) -> CopyResult | None:
        """Return the baseline: the result for real windows that were not trained on, if there are any."""
        starts = np.random.default_rng(self._seed).permutation(self._reference.held_out_starts)
        return self(self._reference.cut_sample(starts[: self._probe_count])) if len(starts) else None


@dataclass(frozen=True, eq=False)
class _Matches:
    """The nearest training segments. Distances are (segment,) mean squares of standardised values."""

    nearest: np.ndarray
    second_nearest: np.ndarray
    noise: np.ndarray  # (segment, channel) variance of white noise added to the nearest match
    residual_noise: np.ndarray  # the part of `nearest` that first differences attribute to white noise
    offset: np.ndarray  # the smallest squared difference in level from a candidate
    size: int  # values in a segment

    @property
    def distances(self) -> np.ndarray:
        return np.sqrt(self.nearest + MIN_DISTANCE**2)

    @property
    def ratios(self) -> np.ndarray:
        """Nearest ÷ second-nearest distance without added noise, shrunk towards 1 by its uncertainty."""
        shift = (
            MIN_DISTANCE**2
            + 2 * _compute_standard_error(self.noise, self.size)
            - np.minimum(self.noise.mean(axis=1), self.nearest)
        )
        return np.sqrt((self.nearest + shift) / (self.second_nearest + shift))


class _RatioTest:
    """The ratio test for segments of one length."""

    def __init__(self, search: ShapeSearch, window: int, probe_count: int, seed: int) -> None:
        self._search, self._seed, self.length = search, seed, search.length
        self._limit = FALLBACK_RATIO
        self.real_matches: _Matches | None = None
        # Constant segments are all alike, so calibrate on those that vary.
        size = search.get_segments(search.energy.argmin(axis=0, keepdims=True)).size
        varying = np.flatnonzero(np.isfinite(search.energy) & (search.energy > size * MIN_DISTANCE**2))
        if np.count_nonzero(np.bincount(varying // window)) > MIN_VARYING_WINDOWS:
            self._probe_positions = np.random.default_rng(seed).choice(
                varying, min(probe_count, len(varying)), replace=False
            )
            self.real_matches = self.find_matches(
                search.get_segments(self._probe_positions), self._probe_positions
            )
            self._limit = float(
                np.clip(RATIO_MARGIN * np.quantile(self.real_matches.ratios, RATIO_QUANTILE), *RATIO_LIMITS)
            )

    def flag_copies(self, matches: _Matches) -> np.ndarray:
        return matches.ratios < self._limit

    def estimate_noisy_copy_fraction(self, matches: _Matches) -> float:
        """Return a lower bound on the fraction of copies, where added noise exceeds real segments' distances.

        No single segment can then be flagged. But among segments with only one near match, all copies match
        it to within the noise, and few real segments do when given the same noise. The same test is applied
        to the levels of the near matches.
        """
        if self.real_matches is None:
            return 0.0
        # A high-variance real segment is noisier than its nearest match even without added noise.
        noise = (np.median(matches.noise, axis=0) - np.median(self.real_matches.noise, axis=0)).clip(0)
        if noise.mean() < np.median(self.real_matches.nearest):
            return 0.0
        real = self._search.get_segments(self._probe_positions)
        added_noise = np.sqrt(noise) * np.random.default_rng(self._seed).standard_normal(real.shape)
        sides = matches, self.find_matches((real + added_noise).astype(np.float32), self._probe_positions)
        error = _compute_standard_error(noise, matches.size)
        shape_matches = [
            (side.nearest - side.residual_noise < 1.5 * error)[
                side.second_nearest - side.residual_noise > 3 * error + MIN_DISTANCE**2
            ]
            for side in sides
        ]
        level_matches = [side.offset < 1.5 * noise.mean() / self.length for side in sides]
        # Where most positions have one level, as in vibration, skip the level test: any signal whose mean
        # varies less than that of white noise would count as a copy.
        if level_matches[1].mean() > MAX_REAL_LEVEL_MATCH_RATE:
            return _compute_excess_rate(*shape_matches)
        return max(_compute_excess_rate(*shape_matches), _compute_excess_rate(*level_matches))

    def find_matches(self, segments: np.ndarray, excluded_positions: np.ndarray | None = None) -> _Matches:
        """Return the matches of (segment, time, channel) values, a window away from `excluded_positions`."""
        positions, centred = (
            self._search.find_nearest(segments, CANDIDATE_COUNT, excluded_positions),
            centre_windows(segments),
        )
        squares, residual_noise, offsets = np.empty((3, *positions.shape))
        noises = np.empty((*positions.shape, segments.shape[2]))
        for rank, column in enumerate(positions.T):
            candidates = self._search.get_segments(np.maximum(column, 0))
            offsets[:, rank] = np.square((segments - candidates).mean(axis=1)).mean(axis=1)
            candidates = centre_windows(candidates)
            gains = (centred * candidates).sum(axis=1) / (np.square(candidates).sum(axis=1) + 1e-12)
            candidates *= gains.clip(*GAIN_LIMITS)[:, None]
            squares[:, rank] = np.where(column < 0, np.inf, np.square(centred - candidates).mean(axis=(1, 2)))
            # Added noise raises both the segment's noise above the candidate's, and that of their difference.
            difference_noise = _estimate_noise_variance(centred - candidates)
            noises[:, rank] = np.minimum(
                _estimate_noise_variance(centred) - _estimate_noise_variance(candidates), difference_noise
            ).clip(0)
            residual_noise[:, rank] = difference_noise.mean(axis=1)
        variances = np.square(centred).mean(axis=(1, 2))  # the distance where there is no candidate
        nearest, second_nearest = np.sort(squares, axis=1).T[:2]
        nearest = np.where(np.isinf(nearest), variances, nearest)
        second_nearest = np.maximum(nearest, np.where(np.isinf(second_nearest), variances, second_nearest))
        best = np.arange(len(segments)), squares.argmin(axis=1)
        return _Matches(
            nearest, second_nearest, noises[best], residual_noise[best], offsets.min(axis=1), centred[0].size
        )


def _compute_excess_rate(observed: np.ndarray, baseline: np.ndarray) -> float:
    """Return the rate of true values in `observed` beyond that in `baseline`, less three standard errors."""
    if min(len(observed), len(baseline)) < MIN_EXCESS_RATE_SAMPLES:
        return 0.0
    pooled = np.concatenate([observed, baseline]).mean()
    margin = 3 * np.sqrt(pooled * (1 - pooled) * (1 / len(observed) + 1 / len(baseline)))
    return float(max(0, observed.mean() - baseline.mean() - margin) / max(1 - baseline.mean(), 1e-9))


def _compute_standard_error(noise: np.ndarray, size: int) -> np.ndarray:
    """Return the standard error of a distance from which (..., channel) `noise` variances were subtracted."""
    return np.sqrt(np.square(noise).mean(axis=-1) / size)


def _estimate_noise_variance(segments: np.ndarray) -> np.ndarray:
    """Return the (segment, channel) variance of white noise that has the same first differences."""
    return np.square(np.diff(segments, axis=1)).mean(axis=1) / 2
