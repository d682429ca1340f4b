"""The Markov chain of the latent regimes. A regime has one state for every epoch in which it occurs."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tsdiff_runtime.bundle.autoregressive import PlantMetadata
from tsdiff_runtime.bundle.compat.regimes import read_state_transitions
from tsdiff_runtime.draws import sample_indices
from tsdiff_runtime.engines.markov import ClusterChain

# A regime is left by a transition that training never saw only if the conditions make it this much rarer.
MIN_PLAUSIBILITY = 0.05


class LatentRegimeChain:
    """Moves as the training data did, towards the regimes that the conditions make likely.

    Attributes:
        regimes: The (state,) regime indices.
    """

    def __init__(self, plant: PlantMetadata) -> None:
        self.regimes, self._transitions = read_state_transitions(plant)
        sources, _, counts = self._transitions.T
        visits = np.bincount(sources.astype(np.intp), counts, len(self.regimes)) + 1e-300
        self._fractions = visits / np.bincount(self.regimes, visits)[self.regimes]  # of their regime

    def sample_first_states(self, weights: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """Return (result,) states for the (result, regime) probabilities `weights`."""
        return sample_indices(self._to_state_weights(weights).cumsum(axis=1), uniforms)

    def sample_next_states(
        self,
        states: np.ndarray,
        last_weights: np.ndarray,
        weights: np.ndarray,
        rngs: Sequence[np.random.Generator],
    ) -> np.ndarray:
        """Return the (result,) states one block after `states`, which were drawn under `last_weights`."""
        last_weights, weights = map(self._to_state_weights, (last_weights, weights))
        steps = zip(states.tolist(), last_weights, weights[:, None], rngs, strict=True)
        return np.concatenate([self._chain.sample_path(*arguments) for arguments in steps])

    @cached_property
    def _chain(self) -> ClusterChain:
        """Built on use, since independent windows need no transitions."""
        counts = np.zeros((len(self.regimes), len(self.regimes)))
        counts[tuple(self._transitions[:, :2].T.astype(np.intp))] = self._transitions[:, 2]
        return ClusterChain(counts, MIN_PLAUSIBILITY)

    def _to_state_weights(self, weights: np.ndarray) -> np.ndarray:
        return weights[:, self.regimes] * self._fractions
