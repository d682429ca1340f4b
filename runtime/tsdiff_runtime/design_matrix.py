"""The design matrix for durations and meter totals: one-hot classes and smoothing-spline terms."""

from collections.abc import Sequence
from itertools import combinations, product

import numpy as np

from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.inputs import CONDITION, InputEncoder

SPLINE_TERMS = 12
MAX_INTERACTION_TERMS = 64  # over all pairs of class conditions
MAX_LOG_SCALE = 60.0  # far from overflow


def evaluate_spline_basis(positions: np.ndarray, term_count: int = SPLINE_TERMS) -> np.ndarray:
    """Return (..., term) values of sin(kπx) / k² at `positions` x, and 0 outside 0..1.

    A ridge penalty on these terms equals the integral of the squared second derivative. So, beside a constant
    and a linear term, they fit a smoothing spline, which extrapolates along the line through its two ends.
    """
    orders = np.arange(1, term_count + 1)
    return np.sin(np.pi * np.clip(positions, 0, 1)[..., None] * orders) / orders**2


def interpolate_quantiles(quantiles: Sequence[float], probabilities: np.ndarray) -> np.ndarray:
    """Return the values at `probabilities` of a distribution with evenly spaced `quantiles`."""
    return np.interp(probabilities * (len(quantiles) - 1), range(len(quantiles)), quantiles)


def apply_location_scale(
    design: np.ndarray, location: Sequence[float], log_scale: Sequence[float], residuals: np.ndarray
) -> np.ndarray:
    """Return design · `location` + exp(design · `log_scale`) × `residuals`, for a (..., term) `design`.

    Weights that are left out at the end are 0. No value depends on the other rows, as one from BLAS could.
    """
    shift = (design[..., : len(location)] * location).sum(axis=-1)
    exponent = (design[..., : len(log_scale)].clip(-1, 1) * log_scale).sum(
        axis=-1
    )  # a scale is not extrapolated
    return shift + np.exp(exponent.clip(max=MAX_LOG_SCALE)) * residuals


class DesignMatrix:
    """Expands the features of `InputEncoder` into regression terms.

    The terms are the features themselves (a constant, one-hot classes, and numbers in -1..1), a spline basis
    of every number, and the products of the one-hot classes of pairs of conditions. A condition that is drawn
    row by row has no feature, so its terms are 0.

    Attributes:
        groups: (term,) indices. The terms of a group share one ridge penalty, and group 0 is the constant.
    """

    def __init__(self, metadata: ModelMetadata) -> None:
        self._encoder = encoder = InputEncoder(metadata)
        conditions, self._number_columns = metadata.schema.conditions, encoder.continuous_columns
        class_columns = [
            encoder.get_feature_index(index) + np.arange(len(condition.classes))
            for index, condition in enumerate(conditions)
            if condition.classes
        ]
        sizes = [1, *(len(condition.classes) or 1 for condition in conditions)]
        sizes += [SPLINE_TERMS] * len(self._number_columns)
        pairs: list[tuple[int, int]] = []
        for first, second in combinations(class_columns, 2):
            if len(pairs) + len(first) * len(second) <= MAX_INTERACTION_TERMS:
                pairs += product(first.tolist(), second.tolist())
                sizes.append(len(first) * len(second))
        self._pairs = np.array(pairs, np.intp).reshape(-1, 2)
        self.groups = np.repeat(np.arange(len(sizes)), sizes)

    @property
    def term_count(self) -> int:
        return len(self.groups)

    def encode(self, conditions: np.ndarray) -> np.ndarray:
        """Return the (row, term) float64 matrix of (row, condition) values."""
        return self.expand_features(self._encoder.encode(conditions, None)[CONDITION])

    def expand_features(self, features: np.ndarray) -> np.ndarray:
        """Return the (..., term) float64 matrix of (..., feature) values from `InputEncoder`."""
        features = features[..., : self._encoder.feature_count].astype(np.float64)
        splines = [evaluate_spline_basis((features[..., column] + 1) / 2) for column in self._number_columns]
        return np.concatenate([features, *splines, features[..., self._pairs].prod(axis=-1)], axis=-1)
