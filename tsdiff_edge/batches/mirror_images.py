"""Give a scarce class more variety, by reflecting its residuals about its location.

One recording of a fault holds that recording's chance drift as well as the fault. The location keeps only
what exceeds chance. A network that sees the rest in both directions cannot learn it from the class.
"""

import numpy as np

from tsdiff_edge.batches.plant_rows import PlantRows

MAX_CLASS_WINDOWS = 64  # non-overlapping ones; a class with more has variety enough
# A reflection is realistic only if the residuals and their steps are symmetric. Of the columns that are not
# codes, at least this fraction must be, or the reflection would break too many of their correlations.
MAX_SKEWNESS, MIN_SYMMETRIC_FRACTION = 1.0, 0.8
MAX_REPEAT_FRACTION = 0.1  # of the rows on one value, such as a limit, which has no mirror image


def add_mirror_images(rows: PlantRows) -> PlantRows:
    """Return `rows` followed by the reflected segments of the scarce classes. Those are off the grids."""
    plant, conditions = rows.metadata.plant, rows.metadata.schema.conditions
    assert plant is not None
    is_class = [bool(c.classes) and c.name not in plant.varying_conditions for c in conditions]
    if not any(is_class) or plant.batch_durations:
        return rows
    groups = np.unique(rows.covariates.conditions[:, is_class], axis=0, return_inverse=True)[1].ravel()
    is_continuous = np.array([c.role == "channel" and not (c.levels or c.period) for c in plant.columns])
    is_reflected = np.zeros((groups.max() + 1, len(plant.columns)), bool)
    for group in np.flatnonzero(np.bincount(groups) <= MAX_CLASS_WINDOWS * rows.metadata.window):
        is_symmetric = is_continuous & _find_symmetric_columns(rows, groups == group)
        is_reflected[group] = is_symmetric & (
            is_symmetric.sum() >= MIN_SYMMETRIC_FRACTION * len(is_symmetric)
        )
    # A segment is copied whole, and only if it has one class: a reflection would jump where that changes.
    segments = np.cumsum(rows.position == 0) - 1
    is_unsuitable = (groups != groups[rows.position == 0][segments]) | ~is_reflected[groups].any(axis=1)
    copied = np.flatnonzero(np.bincount(segments, is_unsuitable)[segments] == 0)
    extended = rows.select_rows(np.append(np.arange(len(rows)), copied))
    originals = rows.quantized[copied]
    reflections = 2 * rows.moments.location[copied] - originals
    extended.quantized[len(rows) :] = np.where(is_reflected[groups[copied]], reflections, originals)
    return extended


def _find_symmetric_columns(rows: PlantRows, mask: np.ndarray) -> np.ndarray:
    residuals, quantized = rows.standardized[mask].astype(np.float64), rows.quantized[mask]
    steps = np.diff(residuals, axis=0)[rows.position[mask][1:] > 0]
    is_symmetric = np.maximum(
        *((quantized == limit).mean(0) for limit in (quantized.min(0), quantized.max(0)))
    )
    is_symmetric = is_symmetric <= MAX_REPEAT_FRACTION
    for values in (residuals, steps) if len(steps) else ():
        centred = values - values.mean(axis=0)
        is_symmetric &= np.abs((centred**3).mean(axis=0)) <= MAX_SKEWNESS * centred.std(axis=0) ** 3
    return is_symmetric
