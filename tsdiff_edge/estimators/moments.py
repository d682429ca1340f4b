"""Fit every column's location and log scale as sums of terms, each shrunk as far as the evidence requires.

This is a Bayesian linear model with automatic relevance determination (MacKay, 1992). Every group of
coefficients has a prior variance for every column, which falls to 0 unless the rows support the group.
Autocorrelated rows count as fewer observations, so one recording's chance drift is not taken for an effect.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import fft, sparse

from tsdiff_runtime.bundle.moments import MomentAxis, MomentTerm
from tsdiff_runtime.engines.autoregressive.moments import Covariates, iter_table_weights

ROUND_COUNT = 3  # of alternating between the location, the scale and the autocorrelation
RELEVANCE_ITERATIONS, SCALE_ITERATIONS = 8, 8
INITIAL_VARIANCE, MIN_VARIANCE = 25.0, 1e-20  # of the prior, in pooled variances
MIN_DEGREES = 0.01  # of freedom, below which a group is pruned
# Added to a group's degrees of freedom. A single coefficient is then kept from about 2.4 standard errors.
SPARSITY = 1.0
MAX_SQUARED_RESIDUAL = 16.0  # in variances, so that a spike does not set the scale
MEAN_LOG_RESIDUAL = -0.635  # E log |z| of a standard normal z
JITTER = 1e-9  # relative to the Gram matrix's diagonal, for terms that are collinear
STORED_DECIMALS = 5


class TermPrior(NamedTuple):
    """A term's table is `basis` @ coefficients, which are independent and have one variance in a group."""

    axes: tuple[MomentAxis, ...]
    basis: np.ndarray  # (table row, coefficient)
    groups: np.ndarray  # (coefficient,) indices from 0
    column_mask: np.ndarray  # (column,): those that the term applies to
    scale_mask: np.ndarray | None = None  # (coefficient,): those that the scale has too; by default all


def fit_moment_terms(
    priors: Sequence[TermPrior],
    covariates: Covariates,
    values: np.ndarray,
    min_scales: np.ndarray,
    episode_rows: np.ndarray,
) -> tuple[MomentTerm, ...]:
    """Return the terms of the standardized (row, column) `values`, without those that are 0 throughout.

    Args:
        priors: The first is the constant.
        min_scales: (column,) standard deviations that are added to the residuals', in quadrature.
        episode_rows: (row,) lengths of the spans of unchanged classes. A span is at least one observation.
    """
    design, column_count = _Design(priors, covariates, len(values)), values.shape[1]
    tables = np.zeros((design.basis.shape[0], 2 * column_count))
    for index in np.flatnonzero(priors[0].column_mask):
        is_allowed = np.array([prior.column_mask[index] for prior in priors])[design.terms]
        coefficients = _fit_column(design, is_allowed, values[:, index], min_scales[index], episode_rows)
        tables[:, index::column_count] = design.basis @ np.transpose(coefficients)
    parts = np.split(tables.round(STORED_DECIMALS), np.cumsum([len(prior.basis) for prior in priors[:-1]]))
    return tuple(
        MomentTerm(prior.axes, tuple(map(tuple, table.tolist())))
        for prior, table in zip(priors, parts, strict=True)
        if table.any()
    )


def compute_autocorrelation_time(values: np.ndarray) -> float:
    """Return the rows per independent observation, from the autocorrelations up to the first negative."""
    spectrum = fft.rfft(values - values.mean(), size := fft.next_fast_len(2 * len(values), real=True))
    covariances = fft.irfft(np.abs(spectrum) ** 2, size)[: len(values)]
    # Neighbouring lags are paired (Geyer, 1992), so that a fast oscillation does not end the sum.
    pairs = covariances[: len(values) // 2 * 2].reshape(-1, 2).sum(axis=1)
    stop = np.argmax(np.append(pairs, -1) <= 0)
    return max(2 * float(pairs[:stop].sum()) / (covariances[0] + 1e-300) - 1, 1.0)


class _Design:
    """The design matrix: a sparse (row, table row) interpolation times a (table row, coefficient) basis."""

    def __init__(self, priors: Sequence[TermPrior], covariates: Covariates, row_count: int) -> None:
        rows, blocks = np.arange(row_count), []
        for prior in priors:
            corners = [np.broadcast_arrays(rows, *c) for c in iter_table_weights(prior.axes, covariates)]
            row_indices, table_indices, weights = np.concatenate(corners, axis=1)
            indices = row_indices.astype(np.intp), table_indices.astype(np.intp)
            blocks.append(sparse.csr_array((weights, indices), (row_count, len(prior.basis))))
        self._interpolation = sparse.hstack(blocks, "csr")
        self._transposed = self._interpolation.T.tocsr()
        self.basis = sparse.block_diag([sparse.csr_array(prior.basis) for prior in priors], "csr")
        self.terms = np.repeat(np.arange(len(priors)), [len(prior.groups) for prior in priors])
        first_groups = np.cumsum([0, *(prior.groups.max() + 1 for prior in priors)])
        self.groups = first_groups[self.terms] + np.concatenate([prior.groups for prior in priors])
        self.scale_mask = np.concatenate(
            [np.ones(len(p.groups), bool) if p.scale_mask is None else p.scale_mask for p in priors]
        )
        self.has_age = np.array([any(a.source == "age" for a in prior.axes) for prior in priors])[self.terms]

    def predict(self, coefficients: np.ndarray) -> np.ndarray:
        return self._interpolation @ (self.basis @ coefficients)

    def project(self, values: np.ndarray) -> np.ndarray:
        return self.basis.T @ (self._transposed @ values)

    def compute_gram(self, weights: np.ndarray) -> np.ndarray:
        table_gram = (self._transposed * weights) @ self._interpolation
        return self.basis.T @ (table_gram @ self.basis).toarray()


def _fit_column(
    design: _Design, is_allowed: np.ndarray, values: np.ndarray, min_scale: float, episode_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients of one column's location, and those of its log scale."""
    # The first round hardly shrinks, or the scale would absorb what the location should fit.
    weights, scale_weights = np.full(len(values), min_scale**-2), np.ones(len(values))
    for round_index in range(ROUND_COUNT):
        # A course over time could follow any drift, and would hide the autocorrelation from the first round.
        is_active = is_allowed & ~(design.has_age & (round_index == 0))
        gram, projection = design.compute_gram(weights), design.project(weights * values)
        location = _compute_covariance(gram, _infer_prior(design, is_active, gram, projection)) @ projection
        residuals = values - design.predict(location)
        squares = residuals**2 + min_scale**2
        log_scale = _fit_log_scale(design, is_active & design.scale_mask, squares, scale_weights, min_scale)
        variances = np.exp(2 * design.predict(log_scale))
        ratios = (squares / variances).clip(max=MAX_SQUARED_RESIDUAL)
        scale_weights = 4 / max(ratios.var(), 2) / episode_rows.clip(max=compute_autocorrelation_time(ratios))
        if round_index == 0:
            counts = episode_rows.clip(max=compute_autocorrelation_time(residuals / np.sqrt(variances)))
            # A fault's variance still includes its transient, which is to be judged against the normal one.
            if design.has_age.any():
                variances = variances.clip(max=np.exp(2 * log_scale[0]))
        # Rows that barely vary, as at night, get an average weight, or they would dictate the smooth terms.
        weights = 1 / (variances.clip(min=np.sqrt(variances).mean() ** 2) * counts)
    return location, log_scale


def _fit_log_scale(
    design: _Design, is_active: np.ndarray, squares: np.ndarray, weights: np.ndarray, min_scale: float
) -> np.ndarray:
    """Return the coefficients for the (row,) `squares`, by Fisher scoring from a regression of their logs."""
    initial = np.maximum(np.log(squares - min_scale**2 + 1e-300) / 2 - MEAN_LOG_RESIDUAL, np.log(min_scale))
    gram, projection = design.compute_gram(weights), design.project(weights * initial)
    covariance = _compute_covariance(gram, _infer_prior(design, is_active, gram, projection))
    coefficients = covariance @ projection
    for _ in range(SCALE_ITERATIONS):
        log_scale = design.predict(coefficients)
        ratios = (squares * np.exp(-2 * log_scale)).clip(max=MAX_SQUARED_RESIDUAL)
        step = covariance @ design.project(weights * (log_scale + (ratios - 1) / 2)) - coefficients
        coefficients = coefficients + step / max(1, np.abs(design.predict(step)).max())
    return coefficients


def _infer_prior(
    design: _Design, is_active: np.ndarray, gram: np.ndarray, projection: np.ndarray
) -> np.ndarray:
    """Return the (coefficient,) prior variances with the most evidence, given the normal equations."""
    variances = INITIAL_VARIANCE * is_active
    for _ in range(RELEVANCE_ITERATIONS):
        covariance = _compute_covariance(gram, variances)
        squares = np.bincount(design.groups, (covariance @ projection) ** 2)
        degrees = np.bincount(design.groups, (covariance * gram).sum(axis=1))
        variances = (squares * (degrees > MIN_DEGREES) / (degrees.clip(min=0) + SPARSITY))[design.groups]
        variances[0] = INITIAL_VARIANCE
    return variances


def _compute_covariance(gram: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return the coefficients' posterior covariance. Those with a prior variance of 0 stay 0."""
    active, covariance = np.flatnonzero(variances > MIN_VARIANCE), np.zeros_like(gram)
    precisions, submatrix = 1 / variances[active] + JITTER * gram.diagonal()[active], np.ix_(active, active)
    covariance[submatrix] = np.linalg.inv(gram[submatrix] + np.diag(precisions))
    return covariance
