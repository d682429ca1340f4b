"""The latent regimes of format 2, which had one state each and a dense, symmetric matrix of transitions."""

import numpy as np

from tsdiff_runtime.bundle.autoregressive import PlantMetadata


def read_state_transitions(plant: PlantMetadata) -> tuple[np.ndarray, np.ndarray]:
    """Return the (state,) regimes and the (transition, 3) source, target and count, from any format."""
    if plant.state_regimes:
        return np.array(plant.state_regimes), np.array(plant.state_transitions)
    counts = np.array(plant.regime_transitions)
    return np.arange(len(counts)), np.column_stack([*np.indices(counts.shape).reshape(2, -1), counts.ravel()])
