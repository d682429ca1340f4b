"""Predict each column of a frame from the other variables of a Gaussian mixture."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tsdiff_runtime.assessment.model import FrameMixture

BLOCK_VALUES = 2**16  # of the (component, variable, frame) arrays, so that they stay in the cache
CACHED_PATTERNS = 8
MAX_ADDED_FRACTION = 1 / 3  # of a residual's variance that missing predictors cause, for it to be comparable
MIN_LOG_WEIGHT = -30.0  # relative to the best component; lower weights would be slow subnormal numbers


class _Marginal(NamedTuple):
    """The mixture of the observed variables. The rows and columns of missing variables are 0."""

    precisions: np.ndarray  # (component, variable, variable)
    variances: np.ndarray  # (component, column, 1) of a column, given all other observed variables
    log_weights: np.ndarray  # (component, column, 1), with the normalizer of those other variables
    damping: np.ndarray  # (column, 1) factor on the residuals


class ColumnPredictor:
    """Computes leave-one-out residuals of the first `column_count` of a mixture's first `variable_count`.

    The components are weighted without the predicted column, so a faulty sensor cannot select one that
    excuses it. Missing variables are marginalized exactly.
    """

    def __init__(
        self, mixture: FrameMixture, column_count: int, variable_count: int, averaged_frames: int = 1
    ) -> None:
        """The residuals will be averaged over `averaged_frames` frames. See `_compute_marginal`."""
        self._column_count, self._averaged_frames = column_count, averaged_frames
        self._weights, self._means = mixture.weights, mixture.means[:, :variable_count, None]
        covariances = mixture.covariances[:, :variable_count, :variable_count].astype(np.float64)
        offsets = self._means - np.tensordot(self._weights, self._means, 1)
        overall = np.tensordot(
            self._weights, covariances + offsets * offsets.transpose(0, 2, 1).astype(float), 1
        )
        # The last is that of the whole mixture, which also has the ties that distinguish its components.
        self._precisions = np.linalg.inv(np.concatenate([covariances, overall[None]]))
        self._log_weights = np.log(self._weights) - np.linalg.slogdet(covariances)[1] / 2
        self._get_marginal = lru_cache(CACHED_PATTERNS)(self._compute_marginal)

    def compute_residuals(self, variables: np.ndarray) -> np.ndarray:
        """Return (column, frame) residuals in standard deviations, for float32 (variable, frame) values.

        A residual is NaN where its column is missing, or variables that predict much of it.
        """
        variables = variables[: self._means.shape[1]]
        is_missing = np.isnan(variables)
        is_incomplete = is_missing.any(axis=0)
        if not is_incomplete.any():
            return self._predict_blocks(variables, ())
        residuals = np.empty((self._column_count, variables.shape[1]), np.float32)
        frames_by_pattern: dict[tuple[int, ...], np.ndarray] = {(): np.flatnonzero(~is_incomplete)}
        frames = np.flatnonzero(is_incomplete & ~is_missing[: self._column_count].all(axis=0))
        packed = np.ascontiguousarray(np.packbits(is_missing[:, frames], axis=0).T)
        keys = packed.view(f"V{packed.shape[1]}").ravel()
        order = keys.argsort(kind="stable")
        for members in np.split(frames[order], np.unique(keys[order], return_index=True)[1])[1:]:
            frames_by_pattern[tuple(np.flatnonzero(is_missing[:, members[0]]).tolist())] = members
        filled = np.where(is_missing, np.float32(0), variables)
        for pattern, members in frames_by_pattern.items():
            residuals[:, members] = self._predict_blocks(filled.take(members, axis=1), pattern)
        residuals[is_missing[: self._column_count]] = np.nan
        return residuals

    def _predict_blocks(self, variables: np.ndarray, missing: tuple[int, ...]) -> np.ndarray:
        marginal, frame_count = self._get_marginal(missing), variables.shape[1]
        residuals = np.empty((self._column_count, frame_count), np.float32)
        block_size = max(64, BLOCK_VALUES // self._means.size)
        for start in range(0, frame_count, block_size):
            frames = slice(start, start + block_size)
            residuals[:, frames] = self._predict_block(variables[:, frames], marginal)
        return residuals * marginal.damping if missing else residuals

    def _predict_block(self, variables: np.ndarray, marginal: _Marginal) -> np.ndarray:
        centred, columns = variables - self._means, slice(self._column_count)
        if len(centred) == 1:
            return marginal.precisions[0, columns] @ centred[0] * np.sqrt(marginal.variances[0])
        gradients = marginal.precisions @ centred
        errors = gradients[:, columns] * marginal.variances  # (component, column, frame)
        weights = errors * gradients[:, columns]
        weights -= np.einsum("kvf,kvf->kf", centred, gradients)[:, None]
        weights *= 0.5
        weights += marginal.log_weights
        weights -= weights.max(axis=0)
        np.exp(np.maximum(weights, MIN_LOG_WEIGHT, out=weights), out=weights)
        totals = weights.sum(axis=0)
        means = np.einsum("kcf,kcf->cf", weights, errors) / totals
        errors -= means
        errors *= errors
        errors += marginal.variances
        return means / np.sqrt(np.einsum("kcf,kcf->cf", weights, errors) / totals)

    def _compute_marginal(self, missing: tuple[int, ...]) -> _Marginal:
        precisions, log_weights, indices = self._precisions, self._log_weights, list(missing)
        if indices:  # the Schur complement
            rows = precisions[:, indices]
            precisions = precisions - rows.transpose(0, 2, 1) @ np.linalg.solve(rows[:, :, indices], rows)
            precisions[:, indices], precisions[:, :, indices] = 0, 0
            log_weights = log_weights - np.linalg.slogdet(rows[:-1, :, indices])[1] / 2
        diagonal, complete_diagonal = (
            matrices.diagonal(axis1=1, axis2=2)[:, : self._column_count]
            for matrices in (precisions, self._precisions)
        )
        diagonal = np.where(diagonal > 0, diagonal, complete_diagonal)
        # The variance that a missing predictor adds to a residual may be slow, and not average out as the
        # calibrated part does. The damping assumes that it is constant over the averaged frames.
        added_fractions = (1 - diagonal / complete_diagonal).clip(0, 1)
        added_fraction = np.maximum(self._weights @ added_fractions[:-1], added_fractions[-1])
        damping = (1 + added_fraction * (self._averaged_frames - 1)) ** -0.5
        damping[added_fraction > MAX_ADDED_FRACTION] = np.nan
        return _Marginal(
            precisions[:-1].astype(np.float32),
            (1 / diagonal[:-1])[..., None].astype(np.float32),
            (log_weights[:, None] - np.log(diagonal[:-1]) / 2)[..., None].astype(np.float32),
            damping[:, None].astype(np.float32),
        )
