"""Fit the degradation model, which `tsdiff_runtime.bundle.degradation` defines. No network is needed."""

import numpy as np
from msgspec import structs

from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.estimators.degradation.blocks import compute_fleet_blocks
from tsdiff_edge.estimators.degradation.calibration import fit_power_weights
from tsdiff_edge.estimators.degradation.curves import fit_wear_model
from tsdiff_runtime.bundle.degradation import DegradationModel
from tsdiff_runtime.schedules import find_hi_index


def fit_degradation(data: Recordings, mask: np.ndarray) -> DegradationModel | None:
    """Return the model of the rows in the (row,) `mask`, or None unless hi declines along a life in them.

    The hi of `data.running_units` is ignored, and their lives are right-censored.
    """
    if (hi_index := find_hi_index(data.schema)) is None:
        return None
    fleet = compute_fleet_blocks(data, mask, data.conditions[:, hi_index], data.running_rows)
    if fleet is None:
        return None
    return structs.replace(
        fit_wear_model(fleet, fleet.lives), power_weights=fit_power_weights(fleet, data.schema)
    )
