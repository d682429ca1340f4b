"""Empirical Bayes regression on a `DesignMatrix`: every group of terms is shrunk by its own evidence."""

from typing import NamedTuple

import numpy as np

EVIDENCE_ITERATIONS, SCALE_ITERATIONS = 30, 6
MIN_PENALTY, MAX_PENALTY = 1e-7, 1e9
MAX_SCALE_RATIO = 5  # of a residual to its scale, which limits the influence of an outlier on that scale


class LocationScaleFit(NamedTuple):
    """A target is design · `location` + exp(design · `log_scale`) × one of `residuals`."""

    location: np.ndarray  # (term,)
    log_scale: np.ndarray  # (term,)
    residuals: np.ndarray  # evenly spaced quantiles, at the geometric mean of the scales


def fit_shrunk_regression(
    design: np.ndarray, groups: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (term,) ridge coefficients, and (observation,) residuals that are corrected for leverage.

    The penalty of each of the (term,) `groups` maximizes the marginal likelihood, by MacKay's updates. Term 0
    is the constant, which has none.
    """
    is_used = np.ptp(design, axis=0) > 0
    centre, mean = design[:, is_used].mean(axis=0), targets.mean()
    matrix, centred = design[:, is_used] - centre, targets - mean
    gram, products = matrix.T @ matrix, matrix.T @ centred
    labels, penalties = np.unique(groups[is_used], return_inverse=True)[1], np.ones(len(gram))
    for _ in range(EVIDENCE_ITERATIONS):
        inverse = np.linalg.inv(gram + np.diag(penalties))
        slopes = inverse @ products
        residuals = centred - matrix @ slopes
        degrees = (1 - penalties * inverse.diagonal()).clip(min=1e-12)  # of freedom, that every term uses
        variance = residuals @ residuals / max(len(targets) - 1 - degrees.sum(), 1e-9) + 1e-24
        penalties = variance * np.bincount(labels, degrees) / (np.bincount(labels, slopes**2) + 1e-48)
        penalties = penalties.clip(MIN_PENALTY, MAX_PENALTY)[labels]
    coefficients = np.zeros(design.shape[1])
    coefficients[is_used], coefficients[0] = slopes, mean - centre @ slopes
    leverages = 1 / len(targets) + (matrix @ inverse * matrix).sum(axis=1)
    return coefficients, residuals / np.sqrt((1 - leverages).clip(min=1e-6))


def fit_location_scale(
    design: np.ndarray, groups: np.ndarray, targets: np.ndarray, quantile_count: int
) -> LocationScaleFit:
    """Return the location and the scale of the (observation,) `targets`, both as shrunk regressions.

    The scale is a gamma regression of the absolute residuals, by iteratively reweighted least squares. The
    location is not weighted by it in turn, since a class that lost weight would be shrunk and lose more.
    """
    location, residuals = fit_shrunk_regression(design, groups, targets)
    log_scale = np.zeros(design.shape[1])
    if (mean_scale := np.abs(residuals).mean()) > 0:
        log_scale[0] = np.log(mean_scale)
        for _ in range(SCALE_ITERATIONS):
            ratios = (np.abs(residuals) / np.exp(design @ log_scale)).clip(max=MAX_SCALE_RATIO)
            log_scale = fit_shrunk_regression(design, groups, design @ log_scale + ratios - 1)[0]
    log_scale[0] -= (design @ log_scale).mean()
    scales = np.exp(design @ log_scale)
    order = np.argsort(residuals / scales)
    # Weighted by their scale, since a class without any spread says nothing about the distribution's shape.
    probabilities = (scales[order].cumsum() - scales[order] / 2) / scales.sum()
    # Without the extremes, to which interpolation would give too much weight.
    levels = (np.arange(quantile_count) + 0.5) / quantile_count
    return LocationScaleFit(
        location, log_scale, np.interp(levels, probabilities, (residuals / scales)[order])
    )


def round_weights(weights: np.ndarray) -> tuple[float, ...]:
    """Return `weights` as the metadata stores them, to seven significant digits."""
    return tuple(float(f"{weight:.7g}") for weight in weights.tolist())
