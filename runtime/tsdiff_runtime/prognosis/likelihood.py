"""The likelihood of a binned history, with the unit's offsets, effects and noise integrated out."""

from collections.abc import Callable

import numpy as np

from tsdiff_runtime.bundle.degradation import KNOT_COUNT, DegradationModel
from tsdiff_runtime.prognosis.history import BinnedRows
from tsdiff_runtime.prognosis.projection import WearProjector

KNOT_OFFSET = 0.5  # knots are evenly spaced in log(position + this), since wear accelerates towards failure
TABLE_SIZE = 4096  # evenly spaced positions at which the curves are tabulated
NOISE_DEGREES_OF_FREEDOM = 4.0  # of the multivariate t: a unit may be noisier than the fleet
MAX_LIFETIME_SCORE = 2.5  # beyond which the curves' dependence on the lifetime is not extrapolated

# (candidate,) remaining rows, time scales and lifetime scores → (candidate,) log likelihoods.
LogLikelihood = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def evaluate_knot_basis(positions: np.ndarray) -> np.ndarray:
    """Return (position, knot) linear interpolation weights. Curves are constant beyond position 1."""
    fractions = np.log1p(positions.clip(0, 1) / KNOT_OFFSET) / np.log1p(1 / KNOT_OFFSET)
    return np.maximum(1 - np.abs(fractions[:, None] * (KNOT_COUNT - 1) - np.arange(KNOT_COUNT)), 0)


class WearLikelihood:
    def __init__(self, model: DegradationModel, projector: WearProjector) -> None:
        self._projector, self._noise = projector, model.noise
        table = evaluate_knot_basis(np.linspace(0, 1, TABLE_SIZE)) @ np.array(model.curves)
        self._table = table.astype(np.float32)  # (curve, position, component)
        self._covariances = np.array(
            [model.noise.offset, model.noise.slow, model.noise.fast, model.noise.row]
        )

    def bind_history(self, bins: BinnedRows) -> LogLikelihood:
        """Return the log likelihood function of the standardized readings in `bins`."""
        if not len(bins.ages):
            return lambda remaining_rows, *_: np.zeros(len(remaining_rows))
        components, error_roots = self._projector.project(bins.means)
        root = np.linalg.cholesky(self._build_covariance(bins, error_roots))
        whitener, observed = np.linalg.inv(root).T.astype(np.float32), components.astype(np.float32)

        def evaluate(remaining_rows: np.ndarray, time_scales: np.ndarray, scores: np.ndarray) -> np.ndarray:
            positions = np.minimum((remaining_rows[:, None] + bins.ages) / time_scales[:, None], 1)
            curves = self._table.take((positions * (TABLE_SIZE - 1) + 0.5).astype(np.intp), axis=1)
            curves[1] *= -scores.clip(-MAX_LIFETIME_SCORE, MAX_LIFETIME_SCORE)[:, None, None]
            curves[1] += observed - curves[0]
            whitened = curves[1:].reshape(-1, observed.size) @ whitener
            # The residual comes last, so the factor's last pivot is its Mahalanobis distance.
            terms = whitened.reshape(-1, len(scores), observed.size)[::-1].swapaxes(0, 1).astype(np.float64)
            gram = terms @ terms.swapaxes(1, 2) + np.eye(terms.shape[1])
            log_pivots = np.log(np.linalg.cholesky(gram).diagonal(axis1=1, axis2=2))
            distances, freedom = np.expm1(2 * log_pivots[:, -1]), NOISE_DEGREES_OF_FREEDOM
            return -log_pivots[:, :-1].sum(axis=1) - (freedom + observed.size) / 2 * np.log1p(
                distances / freedom
            )

        return evaluate

    def _build_covariance(self, bins: BinnedRows, error_roots: np.ndarray) -> np.ndarray:
        """Return the noise's (bin × component)² covariance."""
        block_fractions = bins.counts / self._noise.block_rows
        kernels = [
            np.ones((len(bins.ages),) * 2),
            np.exp(-np.abs(bins.ages[:, None] - bins.ages) / self._noise.slow_rows),
            np.diag(1 / block_fractions),
            # A cycle that a block averages out remains in fewer rows.
            np.diag(np.maximum(1 - block_fractions, 0) ** 2),
        ]
        covariance = np.tensordot(kernels, self._covariances, (0, 0))
        if error_roots.any():  # a missing channel's error is partly persistent, and partly independent
            kernel = 1 + np.eye(len(error_roots))
            covariance += kernel[..., None, None] * (error_roots[:, None] @ error_roots)
        size = error_roots.shape[0] * error_roots.shape[1]
        return covariance.swapaxes(1, 2).reshape(size, size)
