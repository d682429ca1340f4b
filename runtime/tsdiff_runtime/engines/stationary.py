"""Represent readings so that their distribution does not depend on a meter's total or an angle's origin."""

import numpy as np

from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.autoregressive.quantization import quantize_values


def to_stationary_values(metadata: ModelMetadata, values: np.ndarray) -> np.ndarray:
    """Return a float64 copy of consecutive (row, channel) `values`.

    A meter becomes its increments, which are NaN on row 0, and an angle wraps where readings are rarest.
    """
    stationary = values.astype(np.float64)
    for column in metadata.plant.columns if metadata.plant else ():
        if column.role == "channel" and (column.initial_totals or column.period):
            index = metadata.schema.channel_names.index(column.name)
            stationary[:, index] = quantize_values(column, values[:, index])
    return stationary
