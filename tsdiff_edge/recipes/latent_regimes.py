"""Latent regimes: kinds of day or season. A recording conditioned on them keeps their real frequencies."""

import numpy as np
import torch
from msgspec.structs import replace
from scipy.ndimage import uniform_filter1d
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from tsdiff_edge.batches.plant_rows import PlantRows
from tsdiff_edge.data.timing import compute_latent_regime_rows
from tsdiff_edge.estimators.clusters import fit_gate
from tsdiff_edge.estimators.linear import compute_matrix_power
from tsdiff_edge.estimators.regime_chain import fit_state_chain
from tsdiff_runtime.bundle.autoregressive import Matrix
from tsdiff_runtime.bundle.metadata import ModelMetadata

SAMPLE_WINDOWS = 16_000
EPOCHS_PER_SPAN = 3  # at most, in the span of one moving mean
# Means are whitened halfway, so that a rare exception to a correlation, such as a turbine that stands still
# in the wind, gets a separate regime. Without one the network generates it far too seldom.
WHITENING_EXPONENT, MIN_VARIANCE = -0.25, 0.01
MIN_DEVIATION = 0.1  # standardized, so that no single column excludes a regime


def fit_latent_regimes(
    metadata: ModelMetadata, rows: PlantRows, regime_count: int, rng: np.random.Generator
) -> ModelMetadata:
    """Return `metadata` with up to `regime_count` clusters of the moving means, or unchanged without two."""
    starts, window = rng.choice(rows.block_starts, SAMPLE_WINDOWS), metadata.window
    means = rows.compute_moving_means().round(3) if regime_count > 1 else np.zeros((len(rows), 1))
    if (regime_count := min(regime_count, len(np.unique(means[starts], axis=0)))) < 2:
        return metadata
    covariance = torch.tensor(np.atleast_2d(np.cov(means[starts].T)))
    metric = compute_matrix_power(covariance, WHITENING_EXPONENT, MIN_VARIANCE).numpy()
    with threadpool_limits(1):
        kmeans = KMeans(regime_count, n_init=2, random_state=int(rng.integers(2**31))).fit(
            means[starts] @ metric
        )
    labels, centres = kmeans.labels_, kmeans.cluster_centers_ @ np.linalg.inv(metric)
    assert metadata.plant is not None
    chain = fit_state_chain(
        kmeans.predict(means @ metric),
        means @ metric,
        [0, *np.flatnonzero(np.diff(rows.units)) + 1, len(rows)],
        window,
        compute_latent_regime_rows(metadata) // EPOCHS_PER_SPAN,
        keeps_trends=not metadata.plant.life_durations,  # the trend of a life must stop where hi does
    )
    residuals = uniform_filter1d(rows.standardized, window, 0)[starts + window // 2] - centres[labels]
    variances = [
        (residuals[labels == regime] ** 2).mean(axis=0) + MIN_DEVIATION**2 for regime in range(regime_count)
    ]
    metadata = update_plant(
        metadata,
        regime_centres=round_matrix(centres),
        regime_metric=round_matrix(metric),
        regime_deviations=round_matrix(np.sqrt(variances)),
        state_regimes=tuple(chain.regimes.tolist()),
        state_transitions=chain.list_transitions(),
    )
    features = torch.tensor(rows.features[starts + window - 1])
    return replace(metadata, clusters=fit_gate(features, torch.tensor(labels, dtype=torch.long)))


def update_plant(metadata: ModelMetadata, **changes: object) -> ModelMetadata:
    assert metadata.plant is not None
    return replace(metadata, plant=replace(metadata.plant, **changes))


def round_matrix(values: np.ndarray) -> Matrix:
    """Return `values` as the metadata stores them, to five significant digits."""
    return tuple(tuple(float(f"{value:.5g}") for value in row) for row in values.tolist())
