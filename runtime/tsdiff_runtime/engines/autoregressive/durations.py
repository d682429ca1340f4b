"""The distribution of a batch's duration or of a lifetime, given the conditions."""

from collections.abc import Sequence

import numpy as np

from tsdiff_runtime.bundle.autoregressive import DurationQuantiles
from tsdiff_runtime.bundle.compat.durations import select_stored_durations
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.design_matrix import DesignMatrix, apply_location_scale, interpolate_quantiles
from tsdiff_runtime.engines.capabilities import get_capabilities


def sample_durations(
    metadata: ModelMetadata,
    durations: Sequence[DurationQuantiles],
    conditions: np.ndarray,
    uniforms: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (result, draw) row counts at the probabilities `uniforms`, and for lives the decline rows.

    `conditions` is (result, condition). No duration lies outside the range of the training data's.
    """
    pooled = durations[0]
    if not pooled.residuals:
        entries = select_stored_durations(
            durations, conditions[:, get_capabilities(metadata).static_class_indices]
        )
        row_counts, decline_rows = np.empty((2, *uniforms.shape))
        for index, entry in enumerate(entries):
            row_counts[index] = interpolate_quantiles(entry.row_counts, uniforms[index])
            decline_rows[index] = interpolate_quantiles(entry.decay_rows or entry.row_counts, uniforms[index])
        return np.rint(row_counts).astype(np.intp), decline_rows
    design, residuals = (
        DesignMatrix(metadata).encode(conditions),
        interpolate_quantiles(pooled.residuals, uniforms),
    )
    log_rows = apply_location_scale(design[:, None], pooled.location, pooled.log_scale, residuals)
    row_counts = np.rint(_exponentiate_within(log_rows, pooled.row_counts))
    if not pooled.decay_rows:
        return row_counts.astype(np.intp), row_counts
    log_ratios = (design * pooled.decay_log_ratio).sum(axis=1, keepdims=True)
    log_decline_rows = np.log(np.interp(row_counts, pooled.row_counts, pooled.decay_rows)) + log_ratios
    return row_counts.astype(np.intp), _exponentiate_within(log_decline_rows, pooled.decay_rows).round(6)


def _exponentiate_within(logarithms: np.ndarray, quantiles: Sequence[float]) -> np.ndarray:
    return np.exp(logarithms.clip(np.log(quantiles[0]), np.log(quantiles[-1])))
