"""Bins for a column's quantized values that follow its point masses, plateaus and gaps."""

import numpy as np
from scipy.special import xlogy

from tsdiff_runtime.engines.autoregressive.kernel.layout import BIN_COUNT

# A split scores the likelihood that it adds. These two terms also reward halving a bin that is full, and one
# that is wider than this many standard deviations, so that the coarse sample can choose among the bins.
BALANCE_WEIGHT, NARROW_WIDTH = 0.15, 0.4


def fit_histogram(values: np.ndarray, resolutions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return at most `BIN_COUNT` + 1 edges and the count per bin, for `values` of the given `resolutions`."""
    distinct, first_indices, counts = np.unique(values, return_index=True, return_counts=True)
    half_widths = resolutions[first_indices] / 2
    candidates = np.unique([distinct - half_widths, distinct + half_widths])
    counts_below = np.append(0.0, counts.cumsum())[np.searchsorted(distinct, candidates)]
    narrow_width = NARROW_WIDTH * max(values.std(), 1e-3)

    def score_bin(start: np.ndarray | int, stop: np.ndarray | int) -> np.ndarray:
        count, width = counts_below[stop] - counts_below[start], candidates[stop] - candidates[start]
        return (
            xlogy(count, count / width)
            - BALANCE_WEIGHT * xlogy(count, count)
            - count * np.log1p((width / narrow_width) ** 2) / 2
        )

    def find_best_split(start: int, stop: int) -> tuple[float, int, int, int]:
        if stop - start < 2:
            return -np.inf, start, stop, start
        splits = np.arange(start + 1, stop)
        gains = score_bin(start, splits) + score_bin(splits, stop) - score_bin(start, stop)
        return gains.max(), start, stop, splits[gains.argmax()]

    bins = [find_best_split(0, len(candidates) - 1)]
    while len(bins) < BIN_COUNT and max(bins)[0] > -np.inf:
        _, start, stop, split = bins.pop(bins.index(max(bins)))
        bins += [find_best_split(start, split), find_best_split(split, stop)]
    edges = [*sorted(start for _, start, _, _ in bins), len(candidates) - 1]
    return candidates[edges], np.diff(counts_below[edges])
