"""Fine-tuning on running units, whose hi the old model infers.

A running unit's level cannot show a difference of scale between machines, since it is also what shows the
unit's wear. So a channel is taken to have the old machines' scale, unless it is far outside their range.
"""

import numpy as np
from msgspec.structs import replace
from scipy.stats import t as student_t

from tsdiff_edge.data.metadata import compute_regime_moments, get_row_regimes
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.running import infer_running_hi
from tsdiff_edge.estimators.degradation import fit_degradation
from tsdiff_edge.finetuning.alignment import pair_channels, restrict_to_schema
from tsdiff_edge.finetuning.parent import ParentModel
from tsdiff_edge.finetuning.resampling import compute_rate_ratio
from tsdiff_runtime.bundle.degradation import DegradationModel
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.progress import log

# In standard deviations of the surrogates: how far a median may lie outside their range, and the largest
# standard deviation, for a channel to have their scale.
RANGE_MARGIN, MAX_DEVIATION_RATIO = 1.0, 4.0
MAX_SURVIVAL_SCALES = 1.0  # beyond a unit's age, since the prior of a small fleet has very heavy tails


def find_rescaled_channels(data: Recordings, surrogates: Recordings) -> np.ndarray:
    """Return a (channel,) mask of the channels of `data` that are not on the scale of `surrogates`."""
    surrogates = restrict_to_schema(surrogates, data.schema)
    means, deviations = compute_regime_moments(surrogates, np.ones(len(surrogates.values), bool))
    deviations = np.maximum(deviations, 1e-6 * np.abs(means) + 1e-12)
    real, generated = (
        (part.values - means[regimes]) / deviations[regimes]
        for part, regimes in ((data, get_row_regimes(data)), (surrogates, get_row_regimes(surrogates)))
    )
    medians = np.median(real, axis=0)
    excess = np.maximum(generated.min(axis=0) - medians, medians - generated.max(axis=0))
    return (excess > RANGE_MARGIN) | (real.std(axis=0) > MAX_DEVIATION_RATIO)


def infer_hi_from_parent(
    data: Recordings, parent: ParentModel, surrogates: Recordings, is_rescaled: np.ndarray
) -> Recordings:
    """Return `data` with its running units' hi, from the channels outside the mask `is_rescaled`."""
    schema = parent.metadata.schema
    # A model of format 1 or 2 has no degradation model, but the lives that it generates give one.
    model = parent.metadata.degradation or fit_degradation(surrogates, np.ones(len(surrogates.values), bool))
    if model is None:
        raise TsdiffError(f"The lives of {parent.path} are too short to infer the hi of a running unit.")
    if is_rescaled.any() and data.is_running.all():
        log.warning(
            f"The readings of {', '.join(np.compress(is_rescaled, data.schema.channel_names))} are outside "
            f"the range of {parent.path}. They are taken to have another scale, and do not count towards hi."
        )
    channel_indices = np.where(is_rescaled, -1, pair_channels(data.schema, schema))
    return infer_running_hi(data, model, schema, channel_indices.tolist())


def inherit_degradation(metadata: ModelMetadata, parent: ModelMetadata, data: Recordings) -> ModelMetadata:
    """Return `metadata` with the parent's degradation model, if it applies to the same columns and rate.

    `data` has only running units, so a new fit would know failures only from the surrogates.
    """
    new, old = metadata.schema, parent.schema
    new_columns, old_columns = (
        (schema.channel_names, [(condition.name, condition.classes) for condition in schema.conditions])
        for schema in (new, old)
    )
    if parent.degradation is None or new_columns != old_columns or compute_rate_ratio(new, old) != 1:
        return metadata
    ages = np.bincount(data.unit_indices, np.diff(data.bounds))
    return replace(metadata, degradation=_add_survivors(parent.degradation, ages))


def _add_survivors(model: DegradationModel, ages: np.ndarray) -> DegradationModel:
    """Return `model` with its mean log lifetime updated by units that have survived (unit,) `ages` rows.

    Each unit in turn counts as one more life, of the median lifetime among those that exceed its age.
    """
    prior, location = model.lifetime, model.lifetime.location
    for log_age in np.sort(np.log(ages))[::-1]:
        distribution = student_t(prior.degrees_of_freedom, location, prior.scale)
        max_log_lifetime = max(log_age, location) + MAX_SURVIVAL_SCALES * prior.scale
        log_lifetime = min(distribution.isf(distribution.sf(log_age) / 2), max_log_lifetime)
        location += (log_lifetime - location) / (prior.degrees_of_freedom + 2)
    return replace(model, lifetime=replace(prior, location=float(location)))
