"""Standardize readings for their regime and conditions, and project them on the wear components."""

from functools import lru_cache

import numpy as np

from tsdiff_runtime.bundle.degradation import WearProjection
from tsdiff_runtime.bundle.metadata import HI, Schema
from tsdiff_runtime.observed import classify_regimes

MAX_DEVIATIONS = 8.0  # of a standardized reading or feature, so that a glitch has a bounded effect
DIFFUSE_VARIANCE = 100.0  # of a component's prior, relative to its variance, when channels are missing
CACHED_PATTERNS = 64


def encode_features(schema: Schema, conditions: np.ndarray) -> np.ndarray:
    """Return (row, feature) values of the (row, condition) values other than hi; NaN where missing."""
    features = [np.empty((len(conditions), 0))]
    for condition, column in zip(schema.conditions, conditions.T[..., None], strict=True):
        if condition.classes:
            features.append(np.where(np.isnan(column), np.nan, column == np.arange(len(condition.classes))))
        elif condition.name != HI:
            features.append(column)
    return np.hstack(features)


class WearProjector:
    def __init__(self, projection: WearProjection, schema: Schema) -> None:
        self._schema, self._channel_indices = schema, list(projection.channel_indices)
        self._offsets, self._scales = np.array(projection.offsets), np.array(projection.scales)
        self._feature_means = np.array(projection.feature_means)
        self._feature_scales = np.array(projection.feature_scales)
        self._gains = np.reshape(projection.feature_gains, (-1, len(self._channel_indices)))
        self._weights, covariance = np.array(projection.weights), np.array(projection.covariance)
        cross = covariance @ self._weights
        explained = cross @ np.linalg.pinv(self._weights.T @ cross) @ cross.T
        self._diffuse_covariance = covariance + DIFFUSE_VARIANCE * explained
        self._get_estimator = lru_cache(CACHED_PATTERNS)(self._build_estimator)

    def standardize(
        self, values: np.ndarray, conditions: np.ndarray, regimes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the standardized (row, wear channel) readings and (row, feature) values; NaN if missing."""
        values = values[:, self._channel_indices]
        regimes = classify_regimes(values, regimes, self._offsets, self._scales).clip(min=0)
        features = (encode_features(self._schema, conditions) - self._feature_means) / self._feature_scales
        features = features.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        standardized = (values - self._offsets[regimes]) / self._scales[regimes]
        standardized -= np.where(np.isnan(features), 0, features) @ self._gains
        return standardized.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS), features

    def project(self, standardized: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (row, component) estimates from (row, wear channel) values with NaN where missing.

        The second array holds (row, component, component) square roots of their error covariances.
        """
        is_observed = np.isfinite(standardized)
        estimators = [self._get_estimator(mask.tobytes()) for mask in is_observed]
        weights, error_roots = map(np.array, zip(*estimators, strict=True))
        return (np.where(is_observed, standardized, 0)[:, None] @ weights)[:, 0], error_roots

    def _build_estimator(self, pattern: bytes) -> tuple[np.ndarray, np.ndarray]:
        """Return the (channel, component) weights for the observed channels, and their error's root."""
        is_observed, covariance = np.frombuffer(pattern, bool), self._diffuse_covariance
        if is_observed.all():
            return self._weights, np.zeros((self._weights.shape[1],) * 2)
        weights = np.zeros_like(self._weights)
        weights[is_observed] = np.linalg.lstsq(
            covariance[np.ix_(is_observed, is_observed)], covariance[is_observed] @ self._weights, rcond=None
        )[0]
        variances, axes = np.linalg.eigh((weights - self._weights).T @ covariance @ (weights - self._weights))
        return weights, axes * np.sqrt(variances.clip(min=0)) @ axes.T
