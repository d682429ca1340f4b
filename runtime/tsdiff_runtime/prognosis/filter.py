"""Track the posterior of one unit's hi and remaining life as its rows arrive."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tsdiff_runtime.bundle.degradation import DegradationModel
from tsdiff_runtime.bundle.metadata import Schema
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.observed import ObservedRecording
from tsdiff_runtime.prognosis.history import BinnedHistory
from tsdiff_runtime.prognosis.likelihood import WearLikelihood
from tsdiff_runtime.prognosis.projection import WearProjector
from tsdiff_runtime.prognosis.sampling import LifeSamples, UnitEvidence, sample_lives

INTERVAL_QUANTILES = (0.5, 0.05, 0.95)
SUMMARY_SAMPLES = 192
CHUNK_ROWS = 4096
MAX_START_LIVES = 1.5  # in median lifetimes. A cycle column that starts later does not count one life


class LifeSummary(NamedTuple):
    """Posterior medians and 90% intervals on a unit's last row. `rul` is the remaining life in rows."""

    hi: float
    hi_low: float
    hi_high: float
    rul: float
    rul_low: float
    rul_high: float


class DegradationFilter:
    """One unit's history, in constant memory. A hi that the rows list is ignored."""

    def __init__(
        self, model: DegradationModel, schema: Schema, first: ObservedRecording | None = None
    ) -> None:
        """The first row is presumed new, or as old as the cycle column of `first` says, which is not read.

        The readings can overrule either.
        """
        self._model, self._start_age = model, 0.0
        if first is not None and first.start_position is not None:
            age = first.start_position / first.position_step - 1
            self._start_age = age if 0 < age < MAX_START_LIVES * np.exp(model.lifetime.location) else 0.0
        self._projector = WearProjector(model.projection, schema)
        self._likelihood = WearLikelihood(model, self._projector)
        self._history = BinnedHistory(len(model.projection.channel_indices), model.noise.block_rows)
        self._feature_sums = np.zeros((2, len(model.projection.feature_means)))  # the totals and the counts

    def update(self, values: np.ndarray, conditions: np.ndarray, regimes: np.ndarray) -> None:
        """Read the next consecutive rows, whose arrays are as in `ObservedRecording`."""
        for start in range(0, len(values), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            standardized, features = self._projector.standardize(
                values[rows], conditions[rows], regimes[rows]
            )
            self._history.add_rows(standardized)
            self._feature_sums += np.nansum(features, axis=0), np.isfinite(features).sum(axis=0)

    def sample_posterior(self, sample_count: int = SUMMARY_SAMPLES) -> LifeSamples:
        totals, counts = self._feature_sums
        features = totals / np.where(counts > 0, counts, np.nan)
        with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
            log_likelihood = self._likelihood.bind_history(self._history.get_bins())
            evidence = UnitEvidence(self._history.row_count, self._start_age, features, log_likelihood)
            samples = sample_lives(self._model, evidence, sample_count)
            if np.isfinite(samples.weights).all():
                return samples
        raise TsdiffError(
            "The model's `degradation` gives no finite posterior, expected positive definite noise "
            "covariances and bounded curves. Export the model again."
        )

    def summarize(self) -> LifeSummary:
        samples = self.sample_posterior()
        hi = np.minimum(samples.remaining_rows / samples.decline_rows, 1)
        return LifeSummary(
            *compute_quantiles(hi, samples.weights).tolist(),
            *compute_quantiles(samples.remaining_rows, samples.weights).tolist(),
        )

    def estimate_hi(self, row_count: int) -> np.ndarray:
        """Return (row,) hi on the last `row_count` rows, for the median remaining life and rate of wear."""
        samples = self.sample_posterior()
        remaining_rows, decline_rows = (
            compute_quantiles(rows, samples.weights)[0]
            for rows in (samples.remaining_rows, samples.decline_rows)
        )
        return np.minimum((remaining_rows + np.arange(row_count)[::-1]) / decline_rows, 1)


def compute_quantiles(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the `INTERVAL_QUANTILES` of (sample,) `values`, whose `weights` sum to 1."""
    order = values.argsort()
    return np.interp(INTERVAL_QUANTILES, weights[order].cumsum() - weights[order] / 2, values[order])
