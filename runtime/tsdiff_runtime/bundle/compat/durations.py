"""The durations of format 2, which stored a table of quantiles for every combination of classes."""

from collections.abc import Sequence

import numpy as np

from tsdiff_runtime.bundle.autoregressive import DurationQuantiles


def select_stored_durations(
    durations: Sequence[DurationQuantiles], classes: np.ndarray
) -> list[DurationQuantiles]:
    """Return the entry for each row of the (result, condition) `classes`: its table, or else the first.

    A model that is trained in format 3 has only the first entry.
    """
    by_classes = {quantiles.classes: quantiles for quantiles in durations}
    return [by_classes.get(tuple(combination), durations[0]) for combination in classes.astype(int).tolist()]
