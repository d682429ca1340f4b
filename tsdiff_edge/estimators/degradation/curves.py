"""Fit the wear components, their curves along the life, and the noise about those curves."""

from collections.abc import Sequence

import numpy as np
from msgspec import structs

from tsdiff_edge.estimators.degradation.blocks import FleetBlocks, LifeBlocks, to_matrix
from tsdiff_edge.estimators.degradation.lifetimes import fit_lifetime_prior
from tsdiff_edge.estimators.fleet import fit_factors
from tsdiff_runtime.bundle.degradation import (
    KNOT_COUNT,
    MAX_WEAR_COMPONENTS,
    MAX_WEAR_EFFECTS,
    DegradationModel,
    LifetimePrior,
    WearNoise,
)
from tsdiff_runtime.prognosis.likelihood import KNOT_OFFSET, MAX_LIFETIME_SCORE, evaluate_knot_basis

TIME_SCALE_EXPONENTS = (1.0, 0.75, 0.5, 0.25, 0.0)
EXPONENT_PENALTY = 2.0  # per unit from the default exponent, on the summed log variances of all lives
MIN_COMPONENT_VARIANCE = 1.5  # within lives, in units of the fast noise
MIN_NOISE_VARIANCE = 1e-4  # of standardized block means
CURVATURE_PENALTY = 4.0  # on second differences of the knots, in units of one block's squared error
EFFECT_PENALTY = 10.0  # a multiple of that, for the random effects' curves
LIVES_PER_EFFECT = 8
# Deviations of the effects in `_build_prior_curves`, times the number of lives plus 1.
PRIOR_EFFECTS = PRIOR_GAIN, PRIOR_SHIFT, PRIOR_WARP = 0.45, 0.12, 0.35
SLOW_FRACTIONS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)  # candidate time constants, in median lives
LAG_FRACTIONS = (0, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)
PRIOR_OFFSET_FRACTION = 0.1  # of a component's variance within lives, with the weight of one unit
PRIOR_SLOW_FRACTION = 0.02


def fit_wear_model(fleet: FleetBlocks, lives: Sequence[LifeBlocks]) -> DegradationModel:
    """Return the model of `lives`, which are all or some of the fleet's."""
    prior = fit_lifetime_prior(
        *(
            np.array([getattr(life, name) for life in lives])
            for name in ("row_count", "decline_rows", "features")
        )
    )
    lives = [life for life in lives if len(life.means)]
    weights, covariance = _fit_components(lives)
    components = [life.means[life.is_observed] @ weights for life in lives]
    fits = []
    for exponent in TIME_SCALE_EXPONENTS:
        time_scale, bases = _build_bases(lives, prior, exponent)
        mean_curve = _fit_curve(bases, components)
        errors = [values - basis @ mean_curve for basis, values in zip(bases, components, strict=True)]
        loss = np.log(np.concatenate([part - part.mean(axis=0) for part in errors]).var(axis=0) + 1e-9).sum()
        loss += (
            EXPONENT_PENALTY
            * abs(exponent - (prior.decline_slope if prior.decline_scale else 1))
            / len(lives)
        )
        fits.append((loss, exponent, time_scale, bases, mean_curve, errors))
    _, exponent, time_scale, bases, mean_curve, errors = min(fits, key=lambda fit: fit[0])
    scores = (np.log([life.row_count for life in lives]) - prior.location) / prior.scale
    unit_curves, errors = _fit_unit_curves(
        bases, errors, scores.clip(-MAX_LIFETIME_SCORE, MAX_LIFETIME_SCORE)
    )
    wear_variances = np.concatenate([part - part.mean(axis=0) for part in components]).var(axis=0)
    return DegradationModel(
        structs.replace(fleet.projection, covariance=to_matrix(covariance), weights=to_matrix(weights)),
        prior,
        max(time_scale, 1.0),
        exponent,
        tuple(map(to_matrix, [mean_curve, *unit_curves, *_build_prior_curves(mean_curve, len(lives))])),
        _fit_noise(fleet, lives, errors, weights, wear_variances),
    )


def _fit_components(lives: Sequence[LifeBlocks]) -> tuple[np.ndarray, np.ndarray]:
    """Return (channel, component) weights, and the covariance of the block means.

    The components vary most within lives, relative to their fast noise, which has variance 1.
    """
    means = [life.means[life.is_observed] for life in lives]
    floor = MIN_NOISE_VARIANCE * np.eye(means[0].shape[1])
    steps = np.concatenate([np.diff(part, 2, axis=0) for part in means])
    noise, shrinkage = _compute_second_moment(steps) / 6, len(floor) / (len(floor) + len(steps))
    noise += shrinkage * (np.diag(noise.diagonal()) - noise) + floor
    whitener = np.linalg.inv(np.linalg.cholesky(noise)).T
    centred = np.concatenate([part - part.mean(axis=0) for part in means])
    variances, axes = np.linalg.eigh(_compute_second_moment(centred @ whitener))
    count = np.clip(np.count_nonzero(variances > MIN_COMPONENT_VARIANCE), 1, MAX_WEAR_COMPONENTS)
    return whitener @ axes[:, ::-1][:, :count], _compute_second_moment(np.concatenate(means)) + floor


def _build_bases(
    lives: Sequence[LifeBlocks], prior: LifetimePrior, exponent: float
) -> tuple[float, list[np.ndarray]]:
    """Return the time scale that puts the earliest block at position 1, and every (block, knot) basis."""
    scaled = []
    for life in lives:
        log_ratio = np.log(life.row_count) - prior.location
        log_rate = np.log(life.decline_rows) - prior.decline_location - prior.decline_slope * log_ratio
        log_scale = exponent * log_ratio + log_rate * bool(prior.decline_scale)
        scaled.append(life.remaining_rows[life.is_observed] / np.exp(log_scale))
    time_scale = float(np.quantile([part.max() for part in scaled], 0.9))
    return time_scale, [evaluate_knot_basis(part / time_scale) for part in scaled]


def _build_curvature_penalty() -> np.ndarray:
    differences = np.diff(np.eye(KNOT_COUNT), 2, axis=0)
    slopes = np.diff(np.eye(KNOT_COUNT), axis=0)
    return (
        CURVATURE_PENALTY * differences.T @ differences + 1e-2 * slopes.T @ slopes + 1e-6 * np.eye(KNOT_COUNT)
    )


def _fit_curve(bases: Sequence[np.ndarray], values: Sequence[np.ndarray]) -> np.ndarray:
    basis = np.concatenate(bases)
    return np.linalg.solve(basis.T @ basis + _build_curvature_penalty(), basis.T @ np.concatenate(values))


def _fit_unit_curves(
    bases: Sequence[np.ndarray], errors: list[np.ndarray], scores: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the (1 + effect, knot, component) curves of the lifetime's score and of the random effects.

    The second result is what remains of every life's (block, component) `errors`.
    """
    rank = min(len(bases) // LIVES_PER_EFFECT, MAX_WEAR_EFFECTS - len(PRIOR_EFFECTS))
    if not rank:
        return np.zeros((1, KNOT_COUNT, errors[0].shape[1])), errors
    grams = np.array([basis.T @ basis for basis in bases])
    products = np.array([basis.T @ part for basis, part in zip(bases, errors, strict=True)])
    initial = np.linalg.svd(products.reshape(len(bases), -1), full_matrices=False)[0][:, :rank]
    effects = fit_factors(
        grams, products, EFFECT_PENALTY * _build_curvature_penalty(), initial * np.sqrt(len(bases))
    )
    slopes = scores @ effects.values / (scores @ scores + 1)
    unexplained = effects.values - np.outer(scores, slopes)
    root = np.linalg.cholesky(_compute_second_moment(unexplained) + effects.posterior_covariance)
    curves = np.tensordot(np.vstack([slopes, root.T]), effects.loadings, 1)
    fitted = np.tensordot(effects.values, effects.loadings, 1)
    return curves, [part - basis @ curve for part, basis, curve in zip(errors, bases, fitted, strict=True)]


def _build_prior_curves(mean_curve: np.ndarray, life_count: int) -> np.ndarray:
    """Return (3, knot, component) effects that a small fleet cannot show, and which shrink with its size.

    A unit's wear can be larger throughout, end earlier or later on the curve, or be ahead in mid-life.
    """
    positions = KNOT_OFFSET * np.expm1(np.linspace(0, np.log1p(1 / KNOT_OFFSET), KNOT_COUNT))
    lower, upper = (positions - 0.1).clip(0, 1), (positions + 0.1).clip(0, 1)
    slopes = (evaluate_knot_basis(upper) - evaluate_knot_basis(lower)) @ mean_curve / (upper - lower)[:, None]
    curves = [
        PRIOR_GAIN * (mean_curve - mean_curve[-1]),
        PRIOR_SHIFT * slopes,
        PRIOR_WARP * np.sin(np.pi * positions)[:, None] * slopes,
    ]
    return np.array(curves) / (life_count + 1)


def _fit_noise(
    fleet: FleetBlocks,
    lives: Sequence[LifeBlocks],
    errors: Sequence[np.ndarray],
    weights: np.ndarray,
    wear_variances: np.ndarray,
) -> WearNoise:
    """Fit the fast and slow covariances to the variogram of `errors`. The offsets have the rest."""
    life_blocks, count = np.median([len(life.means) for life in lives]), len(lives)
    dense = []
    for life, part in zip(lives, errors, strict=True):
        dense.append(np.full((len(life.means), part.shape[1]), np.nan))
        dense[-1][life.is_observed] = part
    lags, variogram = [], []
    for lag in np.unique(np.maximum(np.round(np.multiply(LAG_FRACTIONS, life_blocks)), 1)).astype(int):
        steps = np.concatenate([part[lag:] - part[:-lag] for part in dense])
        if len(steps := steps[np.isfinite(steps[:, 0])]):
            lags.append(lag)
            variogram.append(_compute_second_moment(steps) / 2)
    total = _compute_second_moment(np.concatenate(errors))
    fast, slow, slow_blocks = total, np.zeros_like(total), life_blocks
    if len(lags) > 1:
        fast, slow, slow_blocks = _fit_variogram(np.array(lags), np.array(variogram), life_blocks)
    # The fleet's mean curve absorbs 1/n of the variance between units, and its own error adds 1/n.
    inflation = (count + 1) / max(count - 1, 1)
    offset = inflation * _clip_eigenvalues(total - fast - slow, 0)
    offset += np.diag(PRIOR_OFFSET_FRACTION * wear_variances / count)
    slow = inflation * slow + np.diag(PRIOR_SLOW_FRACTION * wear_variances / count**2)
    shrinkage = len(slow) / (len(slow) + count)
    offset, slow = (matrix + shrinkage * (np.diag(matrix.diagonal()) - matrix) for matrix in (offset, slow))
    return WearNoise(
        fleet.block_rows,
        to_matrix(weights.T @ fleet.row_covariance @ weights),
        to_matrix(fast + 0.01 * np.diag(fast.diagonal() + 1)),
        to_matrix(slow),
        max(float(slow_blocks * fleet.block_rows), 1.0),
        to_matrix(offset),
    )


def _fit_variogram(
    lags: np.ndarray, variogram: np.ndarray, life_blocks: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the fast and slow covariances and the time constant in blocks, by relative least squares."""
    lag_weights, fits = 1 / (np.trace(variogram, axis1=1, axis2=2)[:, None] + 1e-9), []
    targets = variogram.reshape(len(lags), -1) * lag_weights
    for slow_blocks in np.multiply(SLOW_FRACTIONS, life_blocks):
        design = np.column_stack([np.ones(len(lags)), -np.expm1(-lags / slow_blocks)]) * lag_weights
        solution = np.linalg.lstsq(design, targets, rcond=None)[0].reshape(2, *variogram.shape[1:])
        fast, slow = _clip_eigenvalues(solution[0], 0.2), _clip_eigenvalues(solution[1], 0)
        loss = np.square(design @ np.reshape([fast, slow], (2, -1)) - targets).sum()
        fits.append((loss, fast, slow, float(slow_blocks)))
    return min(fits, key=lambda fit: fit[0])[1:]


def _compute_second_moment(rows: np.ndarray) -> np.ndarray:
    return rows.T @ rows / len(rows)


def _clip_eigenvalues(matrix: np.ndarray, minimum: float) -> np.ndarray:
    eigenvalues, axes = np.linalg.eigh(matrix)
    return axes * eigenvalues.clip(min=minimum) @ axes.T
