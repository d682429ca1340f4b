"""Draw a wearing unit's own offsets from the fleet's level, so that its forecast starts where it stands."""

import numpy as np

from tsdiff_runtime.bundle.metadata import ModelMetadata

RECENT_BLOCKS = 4  # of the degradation model: about a tenth of hi's decline
MAX_ROWS, BATCH_COUNT = 512, 6
NOISE_MULTIPLE = 2.0  # of its sampling variance, up to which a squared mean gives no offset


def select_offset_rows(metadata: ModelMetadata, row_count: int) -> np.ndarray:
    """Return the recent ones of `row_count` rows that offsets are drawn from: none without wear."""
    model = metadata.degradation
    span = min(row_count, max(metadata.window, RECENT_BLOCKS * model.noise.block_rows)) if model else 0
    return np.linspace(row_count - span, row_count - 1, min(span, MAX_ROWS)).round().astype(np.intp)


def draw_offsets(residuals: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return (channel,) offsets from their empirical Bayes posterior, given (row, channel) `residuals`.

    The sampling variance comes from the means of batches of rows, which allows for serial correlation.
    A channel that is NaN in all but one batch has the offset 0.
    """
    batches = np.array_split(residuals.astype(np.float64), BATCH_COUNT)
    counts = np.array([np.isfinite(batch).sum(axis=0) for batch in batches])
    means = np.array([np.nansum(batch, axis=0) for batch in batches]) / counts.clip(min=1)
    batch_counts = (counts > 0).sum(axis=0)
    mean = means.sum(axis=0) / batch_counts.clip(min=1)
    squares = np.where(counts > 0, means - mean, 0) ** 2
    variance = squares.sum(axis=0) / (batch_counts * (batch_counts - 1)).clip(min=1)
    prior_variance = np.maximum(mean**2 - NOISE_MULTIPLE * variance, 0) * (batch_counts > 1)
    gain = prior_variance / (prior_variance + variance + 1e-300)
    return (gain * mean + np.sqrt(gain * variance) * rng.standard_normal(len(mean))).astype(np.float32)
