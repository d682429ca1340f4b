"""The bundle's assessment model: a density of the training rows, and its scores on held-out rows."""

import io
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from tsdiff_runtime.assessment.features import FrameEncoder
from tsdiff_runtime.bundle.manifest import ASSESSMENT, Bundle, report_invalid_bundle
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.bundle.validation.archive import parse_float_array
from tsdiff_runtime.errors import check_field

MAX_COMPONENTS = 16
MIN_SCALE, MIN_VARIANCE = 1e-30, 1e-6
# The statistics of one column in one window. `statistics.py` defines them.
STATISTIC_NAMES = ("level", "residual_mean", "residual_rms", "innovation_rms", "innovation_size", "repeats")


class FrameMixture(Struct, frozen=True):
    """A Gaussian mixture of a frame's standardized columns, its covariates and the last frame's columns."""

    weights: np.ndarray  # (component,)
    means: np.ndarray  # (component, variable)
    covariances: np.ndarray  # (component, variable, variable)


class StatisticRanges(Struct, frozen=True):
    """(statistic, column) arrays that describe held-out windows."""

    medians: np.ndarray
    upper_scales: np.ndarray  # the mean distance of the highest values from the median
    lower_scales: np.ndarray


class ScoreDistribution(Struct, frozen=True):
    """The upper tail probability of held-out windows' distances, as knots on logarithmic axes."""

    log_distances: np.ndarray  # (knot,) ascending
    surprisals: np.ndarray  # (knot,) −log of the tail probability, ascending
    tail_index: Annotated[float, Meta(gt=0, le=100)]  # the slope beyond the last knot

    def compute_surprisals(self, distances: np.ndarray) -> np.ndarray:
        log_distances = np.log(np.maximum(distances, MIN_SCALE))
        excess = np.maximum(log_distances - self.log_distances[-1], 0)
        return np.interp(log_distances, self.log_distances, self.surprisals) + self.tail_index * excess


class CalibratedDensity(Struct, frozen=True):
    mixtures: tuple[FrameMixture, ...]  # one for each of `FrameEncoder.column_groups`
    ranges: StatisticRanges
    distribution: ScoreDistribution


class AssessmentModel(Struct, frozen=True):
    locations: np.ndarray  # (regime, column), which standardize the features
    scales: np.ndarray
    marginal: CalibratedDensity  # for rows that list no condition
    conditional: CalibratedDensity | None  # None if the model has no condition besides hi
    window_count: Annotated[int, Meta(ge=1)]  # of held-out windows, not counting overlaps
    # How much longer high scores persisted in held-out data than independent scores would.
    persistence: Annotated[float, Meta(ge=1, le=1e6)]

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self, enc_hook=_encode_array)


def read_assessment_model(bundle: Bundle) -> AssessmentModel | None:
    """Unpack and validate the bundle's assessment model. Return None if it has none."""
    if ASSESSMENT not in bundle.members:
        return None
    with report_invalid_bundle(bundle.path):
        model = msgspec.msgpack.decode(
            bundle.members[ASSESSMENT], type=AssessmentModel, dec_hook=_decode_array
        )
        _check_model(model, bundle.manifest.card)
    return model


def _encode_array(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.asarray(array, np.float32))
    return buffer.getvalue()


def _decode_array(_: type, content: Any) -> np.ndarray:
    check_field(isinstance(content, bytes), ASSESSMENT, content, "an array in the .npy format")
    return parse_float_array(content)


def _check_array(name: str, array: np.ndarray, shape: tuple[int, ...], low: float, high: float) -> None:
    check_field(array.shape == shape, f"assessment.{name}.shape", array.shape, str(shape))
    invalid = array[~((array >= np.float32(low)) & (array <= high))].tolist()
    check_field(not invalid, f"assessment.{name}", invalid, f"numbers from {low:g} to {high:g}")


def _check_model(model: AssessmentModel, metadata: ModelMetadata) -> None:
    encoder = FrameEncoder(metadata)
    shape = len(metadata.schema.regimes) or 1, encoder.column_count
    _check_array("locations", model.locations, shape, -3e38, 3e38)
    _check_array("scales", model.scales, shape, MIN_SCALE, 3e38)
    _check_density(model.marginal, encoder, 0)
    if model.conditional:
        _check_density(model.conditional, encoder, encoder.covariate_count)


def _check_density(density: CalibratedDensity, encoder: FrameEncoder, covariate_count: int) -> None:
    groups, mixtures = encoder.column_groups, density.mixtures
    check_field(len(mixtures) == len(groups), "assessment.mixtures.length", len(mixtures), str(len(groups)))
    for mixture, group in zip(mixtures, groups, strict=True):
        count = min(max(mixture.weights.size, 1), MAX_COMPONENTS)
        width = 2 * (group.stop - group.start) + covariate_count
        _check_array("weights", mixture.weights, (count,), MIN_SCALE, 1)
        _check_array("means", mixture.means, (count, width), -1e5, 1e5)
        _check_array("covariances", mixture.covariances, (count, width, width), -1e10, 1e10)
        covariances = mixture.covariances.astype(np.float64)
        is_valid = (covariances == covariances.transpose(0, 2, 1)).all()
        is_valid = is_valid and np.linalg.eigvalsh(covariances).min() >= MIN_VARIANCE
        check_field(is_valid, "assessment.covariances", covariances, "symmetric positive definite matrices")
    shape, ranges, distribution = (
        (len(STATISTIC_NAMES), encoder.column_count),
        density.ranges,
        density.distribution,
    )
    _check_array("medians", ranges.medians, shape, -1e12, 1e12)
    _check_array("upper_scales", ranges.upper_scales, shape, MIN_VARIANCE, 1e12)
    _check_array("lower_scales", ranges.lower_scales, shape, MIN_VARIANCE, 1e12)
    knot_shape = (max(distribution.surprisals.size, 1),)
    for name, low in (("log_distances", -100), ("surprisals", 0)):
        knots = getattr(distribution, name)
        _check_array(name, knots, knot_shape, low, 100)
        check_field((np.diff(knots) >= 0).all(), f"assessment.{name}", knots.tolist(), "ascending numbers")
