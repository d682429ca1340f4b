"""Infer the hi of running units from the units of the same data that have failed."""

import numpy as np

from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.running import infer_running_hi
from tsdiff_edge.estimators.degradation import fit_degradation
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.schedules import find_hi_index


def infer_hi_from_failures(data: Recordings) -> Recordings:
    """Return `data` with the hi of its running units. Raise TsdiffError unless other units show the wear."""
    if not data.is_running.any():
        return data
    source = data.schema.source
    if data.is_running.all():
        raise TsdiffError(
            f"--running names every unit of {source}, so none shows the wear up to a failure. "
            "Add a unit that failed, or give --from a model of such units."
        )
    if find_hi_index(data.schema) is None:
        raise TsdiffError(
            f"--running needs lives, and {source} has no hi. "
            "If its other units end in failure, give --run-to-failure; if a log records failures, --events."
        )
    if (model := fit_degradation(data, np.ones(len(data.values), bool))) is None:
        raise TsdiffError(f"--running needs lives, and hi declines along no other unit of {source}.")
    return infer_running_hi(data, model, data.schema, range(len(data.schema.channels)))
