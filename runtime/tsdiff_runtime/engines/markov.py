"""The Markov chains along a recording: the cluster of every segment, and the regime of every row."""

import numpy as np

from tsdiff_runtime.bundle.metadata import RegimeChain
from tsdiff_runtime.draws import sample_index, sample_markov_paths, sample_next_state

PSEUDOCOUNT = 1e-6  # of a transition that training never saw, for when the conditions leave no other


class ClusterChain:
    """A Markov chain with the training transitions, and a stationary distribution set by the conditions."""

    def __init__(self, transition_counts: np.ndarray, min_plausibility: float = np.inf) -> None:
        """`transition_counts` is (from, to). If it is not symmetric, a path keeps its direction.

        New weights force a transition that training never saw only out of a cluster whose weight is below
        `min_plausibility` times its frequency.
        """
        self._is_transition, self._min_plausibility = transition_counts > 0, min_plausibility
        self._visits = transition_counts.sum(axis=1) + PSEUDOCOUNT
        self._affinity = (
            transition_counts / self._visits[:, None] / self._visits * self._visits.sum() + PSEUDOCOUNT
        )
        # The extra last column proposes to stay, which is all that a cluster without transitions can do.
        self._proposals = np.column_stack([transition_counts.cumsum(axis=1), self._visits]).tolist()

    def sample_path(
        self,
        cluster: int | None,
        last_weights: np.ndarray | None,
        weights: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Return a cluster for every row of the (step, cluster) probabilities `weights`.

        The path follows `cluster`, which was drawn under `last_weights`. Both are None at the first step.
        """
        last_weights = weights[0] if last_weights is None else last_weights
        if cluster is None:
            cluster = sample_index(last_weights, rng.random())
        previous = np.vstack([last_weights, weights[:-1]])
        has_changed = (previous != weights).any(axis=1).tolist()
        target, path, cluster_count = weights / self._visits, [], len(self._visits)
        for step, (stay, jump, propose, accept) in enumerate(rng.random((len(weights), 4)).tolist()):
            # New weights move as few recordings as possible, and to neighbouring clusters where they can.
            if has_changed[step] and stay * previous[step, cluster] >= weights[step, cluster]:
                gain = np.maximum(weights[step] - previous[step], 0)
                if target[step, cluster] * self._visits.sum() >= self._min_plausibility:
                    gain *= self._is_transition[cluster]
                cluster = sample_index(gain * self._affinity[cluster], jump) if gain.any() else cluster
            else:  # a Metropolis step
                proposal = sample_next_state(self._proposals, cluster, propose)
                if (
                    cluster != proposal < cluster_count
                    and accept * target[step, cluster] < target[step, proposal]
                ):
                    cluster = proposal
            path.append(cluster)
        return np.array(path)


def sample_regimes(
    chain: RegimeChain, previous: int | None, fixed: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return (row,) regimes after a row in `previous`. `fixed` has an index per row, or −1 to sample it."""
    if fixed.min(initial=0) >= 0:
        return fixed
    # The last row holds the initial distribution.
    cumulative = np.cumsum([*chain.transitions, chain.probabilities], axis=1)
    uniform = np.where(fixed < 0, rng.random(len(fixed)), -1 - fixed)
    return sample_markov_paths(cumulative, np.array([-1 if previous is None else previous]), uniform[None])[
        0, 1:
    ]
