"""The degradation model, from which a running unit's remaining life is inferred.

A row's standardized readings are projected on a few wear components, which follow

    curves[0](position) + lifetime score · curves[1](position) + effects · curves[2:](position) + noise

The position is the remaining life over the unit's time scale. The effects are standard normal. The noise is
the sum of a constant offset, a slow AR(1) process and fast noise.
"""

from typing import Annotated

from msgspec import Meta, Struct

from tsdiff_runtime.bundle.autoregressive import Finite, Matrix, PositiveFinite, RowCount
from tsdiff_runtime.errors import check_field

MAX_WEAR_CHANNELS, MAX_WEAR_COMPONENTS, MAX_WEAR_EFFECTS = 32, 4, 9
KNOT_COUNT = 24
LIKELIHOOD_POWERS = (1.0, 0.5, 0.25, 0.1, 0.02)

LogRows = Annotated[float, Meta(ge=-1, le=25)]
LogDeviation = Annotated[float, Meta(ge=0, le=5)]
Exponent = Annotated[float, Meta(ge=-4, le=4)]


class WearProjection(Struct, frozen=True):
    """Maps readings to wear components. "Channel" means one of `channel_indices`."""

    channel_indices: Annotated[
        tuple[Annotated[int, Meta(ge=0)], ...], Meta(min_length=1, max_length=MAX_WEAR_CHANNELS)
    ]
    offsets: Matrix  # (regime, channel), in physical units
    scales: tuple[tuple[PositiveFinite, ...], ...]  # (regime, channel)
    # The features are the conditions other than hi, with one-hot classes.
    feature_means: tuple[Finite, ...]
    feature_scales: tuple[PositiveFinite, ...]
    feature_gains: Matrix  # (feature, channel): the effect on the standardized readings
    covariance: Matrix  # (channel, channel) of the standardized block means, for missing channels
    weights: Matrix  # (channel, component)


class LifetimePrior(Struct, frozen=True):
    """The predictive distribution of a unit's log lifetime in rows: Student's t."""

    location: LogRows
    scale: Annotated[float, Meta(ge=1e-3, le=5)]
    degrees_of_freedom: Annotated[float, Meta(ge=1, le=1e9)]
    # If the conditions predict lifetimes: the shift of `location` per feature from the lives' mean features,
    # and the scale that remains.
    feature_centre: tuple[Finite, ...]
    feature_weights: tuple[Exponent, ...]
    residual_scale: Annotated[float, Meta(ge=1e-3, le=5)]
    # The log rows in which hi declines from 1 to 0 are normal, given the log lifetime minus `location`.
    decline_location: LogRows
    decline_slope: Exponent
    decline_scale: LogDeviation


class WearNoise(Struct, frozen=True):
    """(component, component) covariances."""

    block_rows: Annotated[int, Meta(ge=1, le=10**9)]
    row: Matrix  # of single rows about their block's mean
    fast: Matrix  # of a block's mean, independent between blocks
    slow: Matrix
    slow_rows: RowCount  # the time constant of `slow`
    offset: Matrix


class DegradationModel(Struct, frozen=True):
    projection: WearProjection
    lifetime: LifetimePrior
    time_scale: RowCount  # the remaining rows at position 1, for a unit of the median lifetime
    time_scale_exponent: Exponent  # of the lifetime, in a unit's time scale
    curves: Annotated[tuple[Matrix, ...], Meta(min_length=2, max_length=2 + MAX_WEAR_EFFECTS)]  # of knots
    noise: WearNoise
    # The posterior is a mixture of those with the likelihood raised to each of `LIKELIHOOD_POWERS`.
    power_weights: tuple[Annotated[float, Meta(gt=0, le=1)], ...] = (0.2,) * len(LIKELIHOOD_POWERS)

    def check_shapes(self, channel_count: int, regime_count: int, feature_count: int) -> None:
        """Raise ValueError unless the arrays agree with one another and with these counts of the schema."""
        projection, noise, indices = self.projection, self.noise, self.projection.channel_indices
        width, rank = len(indices), len(noise.fast)
        check_field(max(indices) < channel_count, "channel_indices", indices, f"values below {channel_count}")
        check_field(1 <= rank <= MAX_WEAR_COMPONENTS, "fast", noise.fast, f"1 to {MAX_WEAR_COMPONENTS} rows")
        life_weights = self.lifetime.feature_weights
        for name, matrix, shape in (
            ("offsets", projection.offsets, (regime_count, width)),
            ("scales", projection.scales, (regime_count, width)),
            ("feature_means", [projection.feature_means], (1, feature_count)),
            ("feature_scales", [projection.feature_scales], (1, feature_count)),
            ("feature_gains", projection.feature_gains, (feature_count, width)),
            ("covariance", projection.covariance, (width, width)),
            ("weights", projection.weights, (width, rank)),
            ("power_weights", [self.power_weights], (1, len(LIKELIHOOD_POWERS))),
            ("feature_weights", [life_weights], (1, feature_count * bool(life_weights))),
            ("feature_centre", [self.lifetime.feature_centre], (1, feature_count)),
            *(("curves[]", curve, (KNOT_COUNT, rank)) for curve in self.curves),
            *((name, getattr(noise, name), (rank, rank)) for name in ("row", "fast", "slow", "offset")),
        ):
            is_valid = len(matrix) == shape[0] and all(len(row) == shape[1] for row in matrix)
            check_field(is_valid, f"degradation's {name}", matrix, f"the shape {shape}")
