"""Fit the series model's level (a mean trajectory with random effects per unit) and its residuals."""

import math

import numpy as np
from scipy.special import chdtri

from tsdiff_edge.batches.windows import WindowSource
from tsdiff_edge.data.censoring import build_completed_life_table
from tsdiff_edge.data.metadata import get_row_regimes
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.timing import summarize_life_conditions
from tsdiff_edge.estimators.fleet import RandomEffects, fit_fleet, fit_mean_trajectory, fit_random_effects
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.design_matrix import DesignMatrix
from tsdiff_runtime.engines.gaussian.model import (
    PREDICTOR_TERMS,
    SMOOTH_TERMS,
    LevelDesign,
    build_polynomial_basis,
)

MAX_DESIGN_VALUES, MAX_DESIGN_ROWS = 2**23, 2**17
OUTLIER_PROBABILITY = 1e-3  # that a Gaussian window is excluded from the smooth terms' fit
TRIMMING_ROUNDS = 4


class LevelFit:
    def __init__(
        self,
        data: Recordings,
        training_mask: np.ndarray,
        metadata: ModelMetadata,
        source: WindowSource,
        rng: np.random.Generator,
    ) -> None:
        self._data, self._regimes, self._source, self._window = (
            data,
            get_row_regimes(data),
            source,
            metadata.window,
        )
        self._design = design = LevelDesign(metadata)
        self._condition_design = DesignMatrix(metadata)
        hi_index = design.hi_index
        self._lives = (
            None if hi_index is None else build_completed_life_table(data, data.conditions[:, hi_index])
        )
        # Every life counts as a separate unit.
        self._get_units = data.get_unit_indices if self._lives is None else self._lives.get_life_indices
        rows = np.flatnonzero(training_mask)
        row_count = min(len(rows), MAX_DESIGN_ROWS, MAX_DESIGN_VALUES // design.column_count)
        rows = rng.choice(rows, row_count, replace=False)
        rows = rows[np.lexsort((rows, self._get_units(rows)))]
        self._units, unit_indices = np.unique(self._get_units(rows), return_inverse=True)
        self.has_wear = self._lives is not None and bool(
            np.isfinite(self._lives.lifetimes[self._units]).any()
        )
        matrix, values = self._build_design_matrix(rows), source.scaled_rows[rows]
        self._mean = fit_mean_trajectory(design, matrix, values)
        self._effects = RandomEffects(
            np.zeros((0, *self._mean.shape)), np.zeros((len(self._units), 0)), np.zeros((0, 0))
        )
        if self.has_wear:
            self._effects = fit_random_effects(design, matrix, values - matrix @ self._mean, unit_indices)
        errors, regimes = self._subtract_level(rows), self._regimes[rows]
        by_regime = [errors[regimes == regime] for regime in range(len(metadata.schema.regimes) or 1)]
        self._deviations = (
            np.array([(part if len(part) > 1 else errors).std(axis=0) for part in by_regime]) + 1e-6
        )

    def get_level_arrays(self) -> dict[str, np.ndarray]:
        scaling = self._source.stages.scaling
        offset, scale = scaling.offset.numpy(), scaling.scale.numpy()
        level = np.concatenate([self._mean[None], self._effects.loadings])
        return {"offset": offset, "scale": scale, "spread": scale * self._deviations, "level": level}

    def compute_residuals(self, starts: np.ndarray) -> np.ndarray:
        """Return the standardised (window, time, channel) residuals of the training windows at `starts`."""
        rows, row_indices = np.unique(starts[:, None] + np.arange(self._window), return_inverse=True)
        chunks = np.array_split(rows, math.ceil(len(rows) * self._design.column_count / MAX_DESIGN_VALUES))
        residuals = np.concatenate(
            [self._subtract_level(chunk) / self._deviations[self._regimes[chunk]] for chunk in chunks]
        )
        return residuals.astype(np.float32)[row_indices.reshape(len(starts), -1)]

    def fit_wear_arrays(
        self, residuals: np.ndarray, starts: np.ndarray, groups: list[np.ndarray], seed: int
    ) -> dict[str, np.ndarray]:
        """Return the `SeriesModel` arrays of wear, or empty ones. `groups` index `starts` by cluster."""
        channel_count = residuals.shape[2]
        if not self.has_wear or self._lives is None:
            shapes = {
                **dict.fromkeys(("slow_variance", "fleet_weights", "life_log_factor", "life_shift"), (0,)),
                **dict.fromkeys(("decline_rows", "decline_fractions"), (0,)),
                "components": (0, channel_count, channel_count),
                "smooth_predictor": (0, SMOOTH_TERMS, SMOOTH_TERMS + PREDICTOR_TERMS),
                "fleet_centre": (0, 1),
                "fleet_covariance": (0, 1, 1),
                "cluster_centre": (0, 0),
                "cluster_whitener": (0, 0, 0),
                "lifetimes": (2, 0),
            }
            return {name: np.zeros(shape) for name, shape in shapes.items()}
        effects = self._get_effects(starts)
        design = self._condition_design.encode(
            summarize_life_conditions(self._data, self._lives)[self._units]
        )
        lifetimes, decline_rows = self._lives.lifetimes[self._units], self._lives.decline_rows[self._units]
        return {
            **_fit_smooth_terms(residuals, groups),
            "slow_variance": np.maximum(self._window * (residuals.mean(axis=1) ** 2).mean(axis=0), 1),
            "cluster_centre": np.array([effects[members].mean(axis=0) for members in groups]),
            "cluster_whitener": np.array([_fit_whitener(effects[members]) for members in groups]),
            **fit_fleet(self._effects, lifetimes, decline_rows, design, self._condition_design.groups, seed),
        }

    def _build_design_matrix(self, rows: np.ndarray) -> np.ndarray:
        data = self._data
        hi_excess = self._lives.hi_excess[rows] if self.has_wear and self._lives else np.zeros(len(rows))
        return self._design(
            data.conditions[rows], hi_excess, None if data.regimes is None else data.regimes[rows]
        )

    def _get_effects(self, rows: np.ndarray) -> np.ndarray:
        """Return (row, effect) random effects, which are 0 for units outside the fitted sample."""
        units = self._get_units(rows)
        indices = np.searchsorted(self._units, units).clip(max=len(self._units) - 1)
        return self._effects.values[indices] * (self._units[indices] == units)[:, None]

    def _subtract_level(self, rows: np.ndarray) -> np.ndarray:
        matrix = self._build_design_matrix(rows)
        errors = self._source.scaled_rows[rows] - matrix @ self._mean
        for effect, loading in zip(self._get_effects(rows).T, self._effects.loadings, strict=True):
            errors -= effect[:, None] * (matrix @ loading)
        return errors


def _fit_smooth_terms(residuals: np.ndarray, groups: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Return the distribution of a residual window's lowest polynomial terms, given the next higher ones.

    The channels are rotated into components that are uncorrelated at lags 0 and 1, so that the components
    can be sampled independently.
    """
    _, row_count, channel_count = residuals.shape

    def subsample_rows(windows: np.ndarray) -> np.ndarray:
        return windows[:, ::4].reshape(-1, channel_count)

    whitener = np.linalg.inv(_compute_covariance_root(subsample_rows(residuals)))
    differences = subsample_rows(np.diff(residuals, axis=1)) @ whitener
    rotation = np.linalg.eigh(differences.T @ differences)[1]
    mixings = np.array(
        [rotation.T @ _compute_covariance_root(subsample_rows(residuals[members])) for members in groups]
    )
    coefficients = build_polynomial_basis(row_count).T @ residuals
    terms = np.concatenate(  # (window, term, component)
        [
            coefficients[members] @ np.linalg.inv(mixing)
            for members, mixing in zip(groups, mixings, strict=True)
        ]
    )
    # With the smooth terms last, their rows of the Cholesky factor give their conditional distribution.
    factor = _compute_trimmed_cholesky(np.roll(terms, PREDICTOR_TERMS, axis=1).T)
    explained, innovation = np.split(factor[:, PREDICTOR_TERMS:], [PREDICTOR_TERMS], axis=2)
    slopes = explained @ np.linalg.inv(factor[:, :PREDICTOR_TERMS, :PREDICTOR_TERMS])
    return {"components": mixings, "smooth_predictor": np.concatenate([innovation, slopes], axis=2)}


def _compute_trimmed_cholesky(terms: np.ndarray) -> np.ndarray:
    """Return the Cholesky factors of the covariances of (component, term, window) values, without outliers.

    A few units with a step that their level cannot fit would otherwise make every generated unit drift.
    """
    is_inlier, size = np.ones_like(terms[:, :1]), terms.shape[1]
    for _ in range(TRIMMING_ROUNDS):
        moments = is_inlier * terms @ terms.swapaxes(1, 2) / is_inlier.sum(axis=2, keepdims=True)
        factor = np.linalg.cholesky(moments + 1e-6 * np.eye(size))
        distances = (np.linalg.solve(factor, terms) ** 2).sum(axis=1, keepdims=True)
        is_inlier = distances < chdtri(size, OUTLIER_PROBABILITY)
    return factor


def _compute_covariance_root(rows: np.ndarray) -> np.ndarray:
    variances, axes = np.linalg.eigh((rows.T @ rows).astype(np.float64) / len(rows))
    return axes * np.sqrt(variances.clip(1e-4)) @ axes.T


def _fit_whitener(effects: np.ndarray) -> np.ndarray:
    """A cluster holds few units, so a tenth of the fleet's variance regularises its effects' covariance."""
    centred = effects - effects.mean(axis=0)
    covariance = centred.T @ centred / len(centred) + 0.1 * np.eye(centred.shape[1])
    return np.linalg.inv(np.linalg.cholesky(covariance)).T
