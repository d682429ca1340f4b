"""A unit's whole history in constant memory: sums over bins of rows, which are narrower towards the end."""

from typing import NamedTuple

import numpy as np

BINS_PER_LEVEL, LEVEL_COUNT = 12, 3  # every level's bins are half as wide as the previous level's


class BinnedRows(NamedTuple):
    """The bins with at least one observed value, oldest first."""

    means: np.ndarray  # (bin, column); NaN where a column has no value
    counts: np.ndarray  # (bin,) observed rows, averaged over the columns that have any
    ages: np.ndarray  # (bin,) rows from the observed rows' mean position to the history's last row


class BinnedHistory:
    """The bins' edges depend only on `row_count`, so nothing depends on how many rows are added at a time."""

    def __init__(self, column_count: int, block_rows: int) -> None:
        """Every edge except the last is a multiple of `block_rows`."""
        self.row_count, self._block_rows, self._edges = 0, block_rows, np.zeros(1, np.int64)
        # Per column: the sum of the values, their count, and the sum of their row numbers.
        self._sums = np.zeros((0, 3, column_count))

    def add_rows(self, values: np.ndarray) -> None:
        """Append (row, column) `values`, with NaN where missing."""
        if not len(values):
            return
        is_observed, rows = np.isfinite(values), self.row_count + np.arange(len(values))
        row_sums = np.stack([np.where(is_observed, values, 0), is_observed, is_observed * rows[:, None]], 1)
        self.row_count += len(values)
        starts, self._edges = np.concatenate([self._edges[:-1], rows]), self._compute_edges()
        self._sums = np.add.reduceat(
            np.concatenate([self._sums, row_sums]), starts.searchsorted(self._edges[:-1])
        )

    def get_bins(self) -> BinnedRows:
        totals, counts, row_totals = self._sums[self._sums[:, 1].any(axis=1)].swapaxes(0, 1)
        return BinnedRows(
            totals / np.where(counts > 0, counts, np.nan),
            counts.sum(axis=1) / (counts > 0).sum(axis=1),
            self.row_count - 1 - row_totals.sum(axis=1) / counts.sum(axis=1),
        )

    def _compute_edges(self) -> np.ndarray:
        """Return the ascending edges. Those below any earlier `row_count` were edges at that time too."""
        block_count = self.row_count // self._block_rows
        top_level = (block_count // (BINS_PER_LEVEL + 1)).bit_length()
        edges = {
            self._block_rows * (max((block_count >> level) - offset, 0) << level)
            for level in range(max(top_level - LEVEL_COUNT + 1, 0), top_level + 1)
            for offset in range(BINS_PER_LEVEL + 1)
        }
        return np.array(sorted(edges | {self.row_count}))
