"""Fit the predictive distribution of a new unit's lifetime, from failed and right-censored lives."""

import numpy as np
from scipy.special import log_ndtr

from tsdiff_runtime.bundle.degradation import LifetimePrior

SINGLE_LIFE_SCALE = 0.3  # of the log lifetime, which one failure cannot show
MIN_SCALE, MAX_SCALE = 0.01, 5.0
CENSORING_ITERATIONS = 50
MIN_REGRESSION_LIVES = 6
RIDGE_PENALTIES = (0.01, 1.0, 10.0, 100.0)
MAX_ERROR_RATIO = 0.9  # of the leave-one-out errors with and without the features, for them to be used
MIN_DECLINE_SCALE = 0.02  # below which the decline is taken to follow from the lifetime


def fit_lifetime_prior(
    row_counts: np.ndarray, decline_rows: np.ndarray, features: np.ndarray
) -> LifetimePrior:
    """`row_counts` and `decline_rows` are (life,), the latter NaN if the life is censored at its row count.

    `features` holds the (life, feature) means of the standardized conditions.
    """
    has_failed = np.isfinite(decline_rows)
    count = int(has_failed.sum())
    log_lives, deviation = _impute_censored(np.log(row_counts), has_failed)
    location = float(log_lives.mean())
    # The predictive scale under Jeffreys' prior, from the maximum-likelihood deviation.
    scale = deviation * np.sqrt((count + 1) / (count - 1)) if count > 1 else SINGLE_LIFE_SCALE
    weights, error_ratio = _fit_feature_weights(features, log_lives - location, count)
    log_ratios, log_declines = log_lives[has_failed] - location, np.log(decline_rows[has_failed])
    # hi is either capped, or the fraction of the life or of its part after an onset.
    slope = min((1.0, 0.0), key=lambda exponent: round(np.std(log_declines - exponent * log_ratios), 3))
    errors = log_declines - slope * log_ratios
    decline_scale = errors.std() * np.sqrt((count + 1) / max(count - 1, 1))
    return LifetimePrior(
        location,
        float(np.clip(scale, MIN_SCALE, MAX_SCALE)),
        max(count - 1.0, 1.0),
        tuple(features.mean(axis=0).round(6).tolist()),
        tuple(weights.clip(-4, 4).round(6).tolist()),
        float(np.clip(scale * error_ratio, MIN_SCALE, MAX_SCALE)),
        float(errors.mean()),
        slope,
        float(min(decline_scale, MAX_SCALE) * (decline_scale > MIN_DECLINE_SCALE)),
    )


def _impute_censored(log_lives: np.ndarray, has_failed: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the expected (life,) log lifetimes and their deviation, by expectation-maximisation."""
    expected, bounds = log_lives.copy(), log_lives[~has_failed]
    location, deviation = log_lives[has_failed].mean(), max(log_lives[has_failed].std(), MIN_SCALE)
    for _ in range(CENSORING_ITERATIONS if len(bounds) else 0):
        scores = (bounds - location) / deviation
        hazards = np.exp(-(scores**2) / 2 - log_ndtr(-scores)) / np.sqrt(2 * np.pi)
        expected[~has_failed] = location + deviation * hazards
        variances = deviation**2 * np.maximum(1 + scores * hazards - hazards**2, 0)
        location = expected.mean()
        deviation = max(np.sqrt(expected.var() + variances.sum() / len(expected)), MIN_SCALE)
    return expected, float(deviation)


def _fit_feature_weights(
    features: np.ndarray, targets: np.ndarray, failure_count: int
) -> tuple[np.ndarray, float]:
    """Return ridge weights and their relative leave-one-out error, or no weights if they do not predict."""
    best, count = (np.empty(0), 1.0), len(targets)
    if failure_count < MIN_REGRESSION_LIVES or not features.size or not targets.std():
        return best
    left, singular_values, right = np.linalg.svd(features - features.mean(axis=0), full_matrices=False)
    for penalty in RIDGE_PENALTIES:
        gains = singular_values / (singular_values**2 + penalty)
        leverages = left**2 @ (gains * singular_values) + 1 / count
        errors = (targets - left @ (gains * singular_values * (targets @ left))) / (1 - leverages)
        error_ratio = np.sqrt(np.mean(errors**2)) / targets.std() * (count - 1) / count
        if error_ratio < min(best[1], MAX_ERROR_RATIO):
            best = right.T @ (gains * (targets @ left)), float(error_ratio)
    return best
