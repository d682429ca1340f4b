"""Fit the Gaussian mixture that `assess` scores frames with, by classification EM."""

import numpy as np

from tsdiff_runtime.assessment.model import MAX_COMPONENTS, FrameMixture

MAX_FIT_FRAMES = 8000
KMEANS_ITERATIONS, EM_ITERATIONS = 6, 6
FRAMES_PER_COMPONENT_VARIABLE = 12
MIN_COMPONENT_FRAMES = 16  # the mean of fewer would disclose them
POOLED_FRAMES_PER_VARIABLE = 0.25  # the weight of the pooled covariance in a component's
RIDGE_WEIGHT = 0.3  # on the pooled variances, times (variables ÷ frames)²
VARIANCE_FLOOR = 1e-5  # absolute and relative, which keeps float32 covariances positive definite
MIN_GAIN_PER_VARIABLE = 0.02  # in held-out log-likelihood, for several components to replace one


def fit_mixture(variables: np.ndarray, labels: np.ndarray, noise_variances: np.ndarray) -> FrameMixture:
    """Return one component per common label of the complete (frame, variable) values.

    `noise_variances` (variable,) is added to every component, for the sensors' resolution.
    """
    members = [variables[labels == label] for label in np.unique(labels)]
    members = [frames for frames in members if len(frames) >= MIN_COMPONENT_FRAMES] or [variables]
    counts, width = np.array(list(map(len, members))), variables.shape[1]
    means = np.array([frames.mean(axis=0, dtype=np.float64) for frames in members])
    centred = (frames - mean for frames, mean in zip(members, means, strict=True))
    scatters = np.array([frames.T @ frames for frames in centred])
    pooled, prior_count = scatters.sum(axis=0) / counts.sum(), POOLED_FRAMES_PER_VARIABLE * width
    covariances = (scatters + prior_count * pooled) / (counts + prior_count)[:, None, None]
    ridge = RIDGE_WEIGHT * (width / counts.sum()) ** 2 * pooled.diagonal()
    covariances += np.eye(width) * (VARIANCE_FLOOR * (1 + covariances) + ridge + noise_variances)
    arrays = counts / counts.sum(), means, (covariances + covariances.transpose(0, 2, 1)) / 2
    return FrameMixture(*(array.astype(np.float32) for array in arrays))


def find_component_labels(
    variables: np.ndarray, noise_variances: np.ndarray, is_held_out: np.ndarray
) -> np.ndarray:
    """Return (frame,) labels, which are 0 unless a mixture fits the `is_held_out` frames clearly better."""
    (frame_count, width), single = variables.shape, np.zeros(len(variables), np.intp)
    component_count = min(frame_count // (FRAMES_PER_COMPONENT_VARIABLE * width), MAX_COMPONENTS)
    if component_count < 2:
        return single
    rng = np.random.default_rng(0)
    indices = rng.permutation(frame_count)[:MAX_FIT_FRAMES]
    sample, is_held_out = variables[indices], is_held_out[indices]
    centres = sample[:component_count]
    for _ in range(KMEANS_ITERATIONS):
        labels = (np.square(centres).sum(axis=1) - 2 * sample @ centres.T).argmin(axis=1)
        centres = np.array([sample[labels == label].mean(axis=0) for label in np.unique(labels)])
    for _ in range(EM_ITERATIONS):
        mixture = fit_mixture(sample, labels, noise_variances)
        labels = _compute_log_densities(sample, mixture).argmax(axis=0)
    mixed, pooled = (
        _compute_log_densities(
            sample[is_held_out], fit_mixture(sample[~is_held_out], candidate[~is_held_out], noise_variances)
        ).max(axis=0)
        for candidate in (labels, single[indices])
    )
    if np.median(mixed - pooled) < MIN_GAIN_PER_VARIABLE * width:
        return single
    return _compute_log_densities(variables, mixture).argmax(axis=0)


def _compute_log_densities(variables: np.ndarray, mixture: FrameMixture) -> np.ndarray:
    """Return the (component, frame) log of a component's weight times its density, up to a constant."""
    whiteners = np.linalg.inv(np.linalg.cholesky(mixture.covariances.astype(np.float64)))
    constants = np.log(mixture.weights) + np.log(whiteners.diagonal(axis1=1, axis2=2)).sum(axis=1)
    whitened = (
        (variables - mean) @ whitener.T
        for mean, whitener in zip(mixture.means, whiteners.astype(np.float32), strict=True)
    )
    return constants[:, None] - np.array([np.einsum("fv,fv->f", frames, frames) for frames in whitened]) / 2
