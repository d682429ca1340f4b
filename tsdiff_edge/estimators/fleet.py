"""Fit a mixed-effects model of a fleet: the mean trajectory for the conditions, and how the units differ."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from tsdiff_edge.data.shrinkage import fit_shrunk_regression
from tsdiff_runtime.engines.gaussian.model import MAX_RANDOM_EFFECTS, LevelDesign

MAX_GROUPS, UNITS_PER_GROUP, MIN_GROUP_SIZE = 24, 10, 4
EM_ITERATIONS = 12
MAX_UNKNOWNS = 2048  # random effects × design columns, in the linear system of an iteration
NOISE_BLOCK_ROWS = 8
ROUGHNESS_PENALTY = 1.0  # on the squared difference of neighbouring knots, in units of one row's residual
LIFETIME_QUANTILES = 64
DECLINE_TOLERANCE = 0.01  # relative spread below which all units' hi declines over the same number of rows


@dataclass(frozen=True)
class RandomEffects:
    loadings: np.ndarray  # (effect, design column, channel)
    values: np.ndarray  # (unit, effect)
    posterior_covariance: np.ndarray  # (effect, effect), averaged over the units


def fit_mean_trajectory(design: LevelDesign, design_matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return (design column, channel) weights that predict (row, channel) `rows` from `design_matrix`."""
    gram = (design_matrix.T @ design_matrix).astype(np.float64) + _build_penalty(design, design.column_count)
    return np.linalg.solve(gram, design_matrix.T @ rows)


def fit_random_effects(
    design: LevelDesign, design_matrix: np.ndarray, residuals: np.ndarray, unit_ids: np.ndarray
) -> RandomEffects:
    """Return a factor analysis of the units' deviations from the mean trajectory.

    `residuals` is (row, channel), and the (row,) `unit_ids` ascend from 0.
    """
    size, channel_count = design.regime_column_count, residuals.shape[1]
    unit_rows = np.split(np.arange(len(unit_ids)), np.flatnonzero(np.diff(unit_ids)) + 1)
    penalty, unit_count = _build_penalty(design, size), len(unit_rows)
    max_rank = min(MAX_RANDOM_EFFECTS, MAX_UNKNOWNS // size or 1, unit_count - 1)

    def compute_cross_products(targets: np.ndarray) -> np.ndarray:
        """Return XᵀY for every unit, as (unit, design column, target)."""
        return np.array([design_matrix[rows, :size].T @ targets[rows] for rows in unit_rows], np.float64)

    def estimate_noise_root(unit_weights: np.ndarray, parameter_count: float) -> np.ndarray:
        errors = [
            residuals[rows] - design_matrix[rows, :size] @ weights
            for rows, weights in zip(unit_rows, unit_weights, strict=True)
        ]
        return _estimate_long_run_noise_root(np.concatenate(errors), parameter_count)

    grams, products = compute_cross_products(design_matrix[:, :size]), compute_cross_products(residuals)
    smoother = np.linalg.inv(grams + penalty + np.eye(size))

    def compute_principal_scores(cross_products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (unit, effect) scores of unit variance, and the singular values."""
        weighted = np.sqrt(grams.mean(axis=0).diagonal())[:, None] * (smoother @ cross_products)
        scores, singular_values, _ = np.linalg.svd(weighted.reshape(unit_count, -1), full_matrices=False)
        return scores[:, :max_rank] * np.sqrt(unit_count), singular_values

    # Parallel analysis: an effect must exceed the largest singular value that white noise gives.
    white_noise = np.random.default_rng(0).standard_normal(residuals.shape, np.float32)
    threshold = compute_principal_scores(compute_cross_products(white_noise))[1][0]
    noise_root = estimate_noise_root(smoother @ products, np.einsum("ufg,ugf->", smoother, grams))
    # A unit's separate fit misses some of its wear, so the noise is estimated again from the first effects.
    for is_last in (False, True):
        whitened = products @ np.linalg.inv(noise_root)
        scores, singular_values = compute_principal_scores(whitened)
        effects = fit_factors(
            grams, whitened, penalty, scores[:, : np.count_nonzero(singular_values > threshold)]
        )
        loadings = effects.loadings @ noise_root
        if not is_last:
            noise_root = estimate_noise_root(
                np.tensordot(effects.values, loadings, 1), effects.values.size / channel_count
            )
    return replace(effects, loadings=np.pad(loadings, ((0, 0), (0, design.column_count - size), (0, 0))))


def fit_factors(
    grams: np.ndarray, products: np.ndarray, penalty: np.ndarray, values: np.ndarray
) -> RandomEffects:
    """Run expectation-maximisation from the initial (unit, effect) `values`, for noise of variance 1."""
    (unit_count, rank), (size, channel_count) = values.shape, products.shape[1:]
    posteriors, loadings = np.zeros((unit_count, rank, rank)), np.zeros((rank, size, channel_count))
    for _ in range(EM_ITERATIONS if rank else 0):
        moments = posteriors + values[:, :, None] * values[:, None]
        system = np.tensordot(moments, grams, (0, 0)).transpose(0, 2, 1, 3).reshape(rank * size, -1)
        targets = np.tensordot(values, products, (0, 0)).reshape(rank * size, channel_count)
        loadings = np.linalg.solve(system + np.kron(np.eye(rank), penalty), targets).reshape(loadings.shape)
        loading_products = np.einsum("afc,bgc->fgab", loadings, loadings, optimize=True)
        posteriors = np.linalg.inv(np.tensordot(grams, loading_products, 2) + np.eye(rank))
        values = (posteriors @ np.tensordot(products, loadings, ((1, 2), (1, 2)))[..., None])[..., 0]
    return RandomEffects(loadings, values, posteriors.mean(axis=0))


def _estimate_long_run_noise_root(errors: np.ndarray, parameter_count: float) -> np.ndarray:
    """Return the upper Cholesky factor of the long-run covariance of (row, channel) `errors`.

    It is estimated from block means, so that a slow disturbance is not mistaken for a random effect.
    """
    row_count, channel_count = errors.shape
    block_rows = int(np.clip(row_count // max(2 * parameter_count, 4 * channel_count), 1, NOISE_BLOCK_ROWS))
    means = errors[: row_count // block_rows * block_rows].reshape(-1, block_rows, channel_count).mean(axis=1)
    covariance = block_rows * means.T @ means / max(len(means) - parameter_count, len(means) / 2)
    return np.linalg.cholesky(covariance + np.diag(1e-2 * covariance.diagonal() + 1e-8)).T


def _build_penalty(design: LevelDesign, size: int) -> np.ndarray:
    """Return the (size, size) roughness penalty. It also extends a curve flat over knots without data."""
    differences = np.diff(np.eye(design.curve_count), axis=0)
    roughness = ROUGHNESS_PENALTY * differences.T @ differences
    return np.kron(np.eye(size // design.curve_count), roughness) + 1e-3 * np.eye(size)


def fit_fleet(
    effects: RandomEffects,
    lifetimes: np.ndarray,
    decline_rows: np.ndarray,
    design: np.ndarray,
    groups: np.ndarray,
    seed: int,
) -> dict[str, np.ndarray]:
    """Return the fields of `SeriesModel` that describe the joint distribution of effects and lifetimes.

    `lifetimes` and `decline_rows`, over which hi falls from 1 to 0, are (unit,) row counts, and not finite
    where unknown. `design` is the units' (unit, term) `DesignMatrix`, and `groups` are those of its terms.
    """
    is_known = np.isfinite(lifetimes)
    log_factor, base_lifetimes = _fit_lifetime_factor(design[is_known], groups, lifetimes[is_known])
    sorted_lifetimes = np.sort(base_lifetimes)
    normal_quantiles = ndtri((np.arange(len(sorted_lifetimes)) + 0.5) / len(sorted_lifetimes))
    scores = np.zeros(len(lifetimes))
    scores[np.flatnonzero(is_known)[np.argsort(base_lifetimes)]] = normal_quantiles
    points = np.column_stack([effects.values, scores])
    weights, centres, covariances = _fit_unit_mixture(points, effects.posterior_covariance, seed)
    covariances[:, :-1, :-1] += effects.posterior_covariance
    indices = np.unique(np.linspace(0, len(sorted_lifetimes) - 1, LIFETIME_QUANTILES).round().astype(int))
    # A capped hi declines over the same number of rows in every unit, which a single unit cannot show.
    is_capped = (
        np.ptp(decline_rows[is_known]) <= DECLINE_TOLERANCE * decline_rows[is_known].min()
        and np.abs(lifetimes - 1 - decline_rows)[is_known].max() > 1.5
    )
    decline_fractions = np.minimum(decline_rows / (lifetimes - 1), 1)[is_known]
    return {
        "life_log_factor": log_factor,
        "life_shift": np.empty(0),
        "fleet_weights": weights,
        "fleet_centre": centres,
        "fleet_covariance": covariances,
        "lifetimes": np.stack([normal_quantiles[indices], sorted_lifetimes[indices]]),
        "decline_rows": np.median(decline_rows[is_known], keepdims=True).round(2)[: int(is_capped)],
        "decline_fractions": np.sort(decline_fractions.round(3))[indices],
    }


def _fit_lifetime_factor(
    design: np.ndarray, groups: np.ndarray, lifetimes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of a log factor on the lifetimes, or none, and the lifetimes without it."""
    if not np.ptp(design, axis=0).any():
        return np.empty(0), lifetimes
    weights, residuals = fit_shrunk_regression(design, groups, np.log(lifetimes))
    weights[0] -= (mean := np.log(lifetimes).mean())
    return weights, np.exp(mean + residuals).clip(min=1)


def _fit_unit_mixture(
    points: np.ndarray, posterior_covariance: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the weights, means and covariances of a Gaussian mixture with the covariance of `points`.

    One wide Gaussian would blur failure modes, and generate units more extreme than any observed. So would
    a tied covariance, because every failure mode varies along different narrow directions.
    """
    if len(points) < 2:
        return np.ones(1), points, np.eye(points.shape[1])[None]
    # A random effect's weight in the distance is the square root of its effect on the signal.
    variances, axes = np.linalg.eigh(posterior_covariance)
    labels = _cluster_units(points[:, :-1] @ axes * variances**-0.25, seed)
    # Sorted along the strongest effect, since generation picks the groups by stratified sampling.
    groups = [points[labels == label] for label in np.unique(labels)]
    groups.sort(key=lambda group: group[:, 0].mean())
    sizes, dimension = np.array([len(group) for group in groups]), points.shape[1]
    covariances = np.array([np.cov(group.T, ddof=0) + 1e-5 * np.eye(dimension) for group in groups])
    return sizes / len(points), np.array([group.mean(axis=0) for group in groups]), covariances


def _cluster_units(points: np.ndarray, seed: int) -> np.ndarray:
    """Return (unit,) k-means labels. A group so small that it would memorise its units is reassigned."""
    group_count = min(MAX_GROUPS, len(points) // UNITS_PER_GROUP)
    if group_count < 2 or not points.size:
        return np.zeros(len(points), np.intp)
    with warnings.catch_warnings(), threadpool_limits(1):
        warnings.simplefilter("ignore", ConvergenceWarning)
        distances = KMeans(group_count, n_init=4, random_state=seed % 2**32).fit_transform(points)
    while True:
        labels = distances.argmin(axis=1)
        sizes = np.bincount(labels, minlength=distances.shape[1])
        if sizes.min() >= MIN_GROUP_SIZE:
            return labels
        distances = np.delete(distances, sizes.argmin(), axis=1)
