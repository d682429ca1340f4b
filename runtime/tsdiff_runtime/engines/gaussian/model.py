"""The series model, which joins windows into recordings. docs/method/mixture.md explains it.

    row = offset[regime] + scale[regime] · level(conditions, random effects) + spread[regime] · residual

The level holds the wear and a unit's random effects, for any condition schedule. The residual is stationary,
and is cut from generated windows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np

from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.design_matrix import DesignMatrix
from tsdiff_runtime.inputs import CONDITION, InputEncoder
from tsdiff_runtime.schedules import Lifetime, find_hi_index

SPLINE_COUNT = 11  # in a curve along a unit's position, which is hi plus its excess, from 0 to 2
KNOT_OFFSET = 0.3  # knots are evenly spaced in log(position + this), since wear accelerates towards failure
MAX_RANDOM_EFFECTS = 96  # units can differ by an offset in every channel
SMOOTH_TERMS = 3  # a window's mean, slope and curvature, which hold its wear
PREDICTOR_TERMS = 4  # the polynomials of the next degrees, from which the smooth terms are predicted
PHYSICAL_ARRAYS = ("offset", "scale", "spread")  # all other arrays are in scaled units
SUMMARY_COUNT = 3  # statistics per channel in `compute_summaries`
APERIODIC, PERIODIC_SIGNAL, PERIODIC_ENVELOPE = range(3)


@dataclass(frozen=True, eq=False)
class SeriesModel:
    """The names of the fields are stored keys."""

    offset: np.ndarray  # (regime, channel)
    scale: np.ndarray
    spread: np.ndarray
    level: np.ndarray  # (1 + effect, design column, channel): the fleet's mean, then every effect's loading
    # The residual in every cluster, as an autoregression on its last `order` rows, oldest first.
    predictor: np.ndarray  # (cluster, order × channel, channel)
    whitener: np.ndarray  # (cluster, channel, channel), for the innovation
    trend: np.ndarray  # (cluster, 1 or time, channel): the windows' mean, whose slope must not accumulate
    periodicity: np.ndarray  # (cluster,): APERIODIC, or what a join keeps in phase
    period: np.ndarray  # (cluster,) rows
    transition_counts: np.ndarray  # (cluster, cluster), symmetric
    summaries: np.ndarray  # (2, cluster, summary, channel): mean and deviation of `compute_summaries`
    # The rest is empty unless hi declines within recordings.
    components: np.ndarray  # (cluster, component, channel): mixes uncorrelated series into the residual
    # (component, smooth term, smooth + predictor term): the smooth terms, from noise and the predictor terms.
    smooth_predictor: np.ndarray
    slow_variance: np.ndarray  # (channel,) long-run variance of the residual
    # The random effects followed by the lifetime's normal score, as a Gaussian mixture over the fleet.
    fleet_weights: np.ndarray  # (mode,)
    fleet_centre: np.ndarray  # (mode, effect + 1)
    fleet_covariance: np.ndarray  # (mode, effect + 1, effect + 1)
    cluster_centre: np.ndarray  # (cluster, effect): the random effects of a cluster's windows
    cluster_whitener: np.ndarray  # (cluster, effect, effect)
    lifetimes: np.ndarray  # (2, quantile): normal scores, and lifetimes in rows
    decline_rows: np.ndarray  # (0 or 1,): the rows in which hi goes from 1 to 0, if equal for all units
    decline_fractions: np.ndarray  # (quantile,): otherwise, those rows as a fraction of the lifetime
    # (0 or term,): the regression on the `DesignMatrix` of the logarithm of a factor on `lifetimes`.
    life_log_factor: np.ndarray
    life_shift: np.ndarray  # only in formats 1 and 2: (0 or factor,) weights on the lifetime's score

    @property
    def order(self) -> int:
        return self.predictor.shape[1] // self.predictor.shape[2]

    @property
    def effect_count(self) -> int:
        return len(self.level) - 1

    @property
    def has_wear(self) -> bool:
        return bool(len(self.fleet_weights))

    def get_lifetime(self, score: float, decline_quantile: float, factor: float = 1.0) -> Lifetime:
        """Return the lifetime with the normal `score` in the fleet, times its conditions' `factor`."""
        row_count = max(2, round(factor * np.interp(score, *self.lifetimes)))
        if len(self.decline_rows):
            return Lifetime(row_count, float(self.decline_rows[0]))
        quantiles = np.linspace(0, 1, len(self.decline_fractions))
        return Lifetime(
            row_count,
            max(np.interp(decline_quantile, quantiles, self.decline_fractions) * (row_count - 1), 1),
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {field.name: np.asarray(getattr(self, field.name), np.float32) for field in fields(self)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], metadata: ModelMetadata) -> "SeriesModel":
        """Raise KeyError or ValueError unless `arrays` are consistent with `metadata` and one another."""
        model = cls(**{field.name: np.asarray(arrays[field.name], np.float32) for field in fields(cls)})
        for name, shape in model._get_expected_shapes(metadata).items():
            array, limit = getattr(model, name), 1e38 if name in PHYSICAL_ARRAYS else 1e12
            if array.shape != shape:
                raise ValueError(f"the series model's `{name}` has the shape {array.shape}, expected {shape}")
            if not (np.abs(array) < limit).all():
                raise ValueError(
                    f"the series model's `{name}` is out of range, expected magnitudes below {limit:g}"
                )
        max_period = metadata.window - metadata.hop_range[1] - model.order
        if not 0 <= model.period.min() <= model.period.max() <= max_period:
            raise ValueError(
                f"the series model's `period` is {model.period}, expected 0 to {max_period} rows"
            )
        if (
            (model.transition_counts < 0).any()
            or (model.lifetimes[1] < 1).any()
            or (model.fleet_weights <= 0).any()
        ):
            raise ValueError(
                "the series model's `transition_counts`, `lifetimes` or `fleet_weights` are not positive"
            )
        if (np.linalg.eigvalsh(model.fleet_covariance) <= 0).any():
            raise ValueError("the series model's `fleet_covariance` is not positive definite")
        return model

    def _get_expected_shapes(self, metadata: ModelMetadata) -> dict[str, tuple[int, ...]]:
        channels, clusters, design = (
            len(metadata.schema.channels),
            len(metadata.clusters) or 1,
            LevelDesign(metadata),
        )
        if self.level.ndim != 3 or self.predictor.shape[2:] != (channels,) or self.fleet_weights.ndim != 1:
            raise ValueError("the series model's `level`, `predictor` or `fleet_weights` has the wrong axes")
        modes, effects, wear_clusters = len(self.fleet_weights), self.effect_count, clusters * self.has_wear
        if effects not in range(MAX_RANDOM_EFFECTS + 1):
            raise ValueError(
                f"the series model has {effects} random effects, expected 0 to {MAX_RANDOM_EFFECTS}"
            )
        return {
            **dict.fromkeys(PHYSICAL_ARRAYS, (len(metadata.schema.regimes) or 1, channels)),
            "level": (effects + 1, design.column_count, channels),
            "predictor": (clusters, self.order * channels, channels),
            "whitener": (clusters, channels, channels),
            "trend": (clusters, metadata.window if self.trend.size > clusters * channels else 1, channels),
            "periodicity": (clusters,),
            "period": (clusters,),
            "transition_counts": (clusters, clusters),
            "summaries": (2, clusters, SUMMARY_COUNT, channels),
            "components": (wear_clusters, channels, channels),
            "smooth_predictor": (channels * self.has_wear, SMOOTH_TERMS, SMOOTH_TERMS + PREDICTOR_TERMS),
            "slow_variance": (channels * self.has_wear,),
            "fleet_weights": (modes,),
            "fleet_centre": (modes, effects + 1),
            "fleet_covariance": (modes, effects + 1, effects + 1),
            "cluster_centre": (wear_clusters, effects),
            "cluster_whitener": (wear_clusters, effects, effects),
            "lifetimes": (2, max(self.lifetimes.size // 2, self.has_wear)),
            "life_log_factor": (DesignMatrix(metadata).term_count * bool(self.life_log_factor.size),),
            "life_shift": (design.factor_count * bool(self.life_shift.size),),
            "decline_rows": (min(self.decline_rows.size, 1),),
            "decline_fractions": (max(self.decline_fractions.size, self.has_wear),),
        }


class LevelDesign:
    """The level's design matrix: splines of the position, for every regime and then every other feature."""

    def __init__(self, metadata: ModelMetadata) -> None:
        self._encoder, self.hi_index = InputEncoder(metadata), find_hi_index(metadata.schema)
        skipped = (0, None if self.hi_index is None else self._encoder.get_feature_index(self.hi_index))
        self._other_features = [index for index in range(self._encoder.feature_count) if index not in skipped]
        self._one_hot_regimes = np.eye(len(metadata.schema.regimes) or 1, dtype=np.float32)
        self.curve_count = 1 if self.hi_index is None else SPLINE_COUNT
        self.regime_column_count = self.curve_count * len(self._one_hot_regimes)
        self.column_count = self.regime_column_count + self.curve_count * len(self._other_features)
        self.factor_count = 1 + len(self._other_features)

    def compute_factors(self, conditions: np.ndarray) -> np.ndarray:
        """Return (row, factor): a constant, and the features of every condition except hi."""
        return self._encoder.encode(conditions, None)[CONDITION][:, [0, *self._other_features]]

    def __call__(
        self, conditions: np.ndarray, hi_excess: np.ndarray, regimes: np.ndarray | None
    ) -> np.ndarray:
        """Return (row, column) from (1 or row, condition) values, their `hi_excess` and (row,) regimes."""
        curves = np.ones((len(conditions), 1), np.float32)
        if self.hi_index is not None:
            hi = conditions[:, self.hi_index]
            curves = evaluate_splines(hi + hi_excess * (hi >= 1))  # a listed hi can contradict the unit's age
        if self.column_count == self.curve_count:
            return curves
        one_hot = self._one_hot_regimes[np.zeros(len(conditions), np.intp) if regimes is None else regimes]
        others = self.compute_factors(conditions)[:, 1:]
        factors = np.hstack([one_hot, np.broadcast_to(others, (len(one_hot), others.shape[1]))])
        return (factors[:, :, None] * curves[:, None]).reshape(len(factors), -1)


def evaluate_splines(position: np.ndarray) -> np.ndarray:
    """Return (row, spline) quadratic B-splines. A kink in the level would reveal the unit's age."""
    fraction = np.log1p(position.clip(0, 2) / KNOT_OFFSET) / np.log1p(2 / KNOT_OFFSET)
    knot_position = (0.5 + (SPLINE_COUNT - 2) * fraction).astype(np.float32)
    distance = np.abs(knot_position - np.arange(SPLINE_COUNT, dtype=np.float32)[:, None])
    return (np.maximum(1.5 - distance, 0) ** 2 / 2 - 1.5 * np.maximum(0.5 - distance, 0) ** 2).T


def compute_summaries(windows: np.ndarray) -> np.ndarray:
    """Return (window, summary, channel): the mean, log variance and log mean squared difference.

    NaN in the (window, row, channel) values is skipped. A channel with fewer than two values gives NaN.
    """

    def compute_mean(values: np.ndarray) -> np.ndarray:
        count = np.isfinite(values).sum(axis=1)
        return np.nansum(values, axis=1) / np.where(count > 1, count, np.nan)

    mean = compute_mean(windows)
    powers = compute_mean((windows - mean[:, None]) ** 2), compute_mean(np.diff(windows, axis=1) ** 2)
    return np.stack([mean, *np.log(np.add(powers, 1e-8))], axis=1)


def build_polynomial_basis(row_count: int) -> np.ndarray:
    """Return orthonormal (row, smooth + predictor term) polynomials."""
    return np.linalg.qr(
        np.vander(np.linspace(-1, 1, row_count), SMOOTH_TERMS + PREDICTOR_TERMS, increasing=True)
    )[0]
