"""Fit the directed Markov chain of the latent regimes.

A state is a regime within an epoch, which is a part of one unit's timeline. With regimes alone, one that
occurs at all times, such as a standstill, would lead from winter to summer, or back to the top of a decline.
A state also holds the previous regime, since a moving mean tends to go on in the same direction.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from tsdiff_edge.data.rows import compact_codes
from tsdiff_runtime.bundle.autoregressive import MAX_STATES

MAX_UNIT_EPOCHS = 24
MAX_EPOCHS = 32  # of all units; beyond that, similar ones are merged
MAX_WRAP_DISTANCE = 4.0  # from a timeline's end to its start, in median distances between consecutive epochs
# A trend is a rank correlation of the epochs' means with time, or a fraction of changes in one direction.
MIN_TREND_CORRELATION, MIN_TREND_FRACTION = 0.75, 0.8


class StateChain(NamedTuple):
    regimes: np.ndarray  # (state,), ascending
    counts: np.ndarray  # (from, to) transitions

    def list_transitions(self) -> tuple[tuple[int, int, float], ...]:
        """Return the (source, target, count) of every transition that occurs."""
        return tuple((i, j, float(self.counts[i, j])) for i, j in np.argwhere(self.counts).tolist())


def fit_state_chain(
    labels: np.ndarray,
    means: np.ndarray,
    bounds: Sequence[int],
    step: int,
    min_epoch_rows: int,
    keeps_trends: bool = True,
) -> StateChain:
    """Return the chain of the (row,) regime `labels`, which moves `step` rows at a time.

    `means` are the (row, axis) values that were clustered, and `bounds` delimit the units' timelines. A
    timeline's end leads back to its start, so that the stationary distribution is the real one, unless that
    would reverse a trend and `keeps_trends` is set.
    """
    timelines = [
        np.array_split(np.arange(start, stop), np.clip((stop - start) // min_epoch_rows, 1, MAX_UNIT_EPOCHS))
        for start, stop in pairwise(bounds)
    ]
    states = _assign_states(labels, _merge_epochs([rows for epochs in timelines for rows in epochs], labels))
    regimes = labels[np.unique(states, return_index=True)[1]]
    counts = np.zeros((len(regimes), len(regimes)))
    for epochs in timelines:
        rows = np.concatenate(epochs)
        lag = min(step, len(rows))
        course = np.array([means[epoch].mean(axis=0) for epoch in epochs])
        returns = [epochs[index][:lag] for index in _choose_return_path(course, keeps_trends)]
        path = states[np.concatenate([rows, *returns])]
        np.add.at(counts, (path[:-lag], path[lag:]), 1)
    return StateChain(regimes, counts)


def _assign_states(labels: np.ndarray, epoch_labels: np.ndarray) -> np.ndarray:
    """Return (row,) states, ordered by regime. If too many result, they omit the previous one."""
    firsts = np.flatnonzero(np.diff(labels, prepend=-1))
    previous = np.repeat(labels[(firsts - 1).clip(min=0)], np.diff(firsts, append=len(labels)))
    codes = labels.astype(np.intp) * (epoch_labels.max() + 1) + epoch_labels
    states = compact_codes(codes * (labels.max() + 1) + previous)
    return states if states.max() < MAX_STATES else compact_codes(codes)


def _merge_epochs(epochs: Sequence[np.ndarray], labels: np.ndarray) -> np.ndarray:
    """Return (row,) epoch labels. If there are too many `epochs`, those with similar regimes share one."""
    regime_count, lengths = labels.max() + 1, [len(rows) for rows in epochs]
    max_count, groups = min(MAX_EPOCHS, MAX_STATES // regime_count), np.arange(len(epochs))
    if len(epochs) > max_count:
        histograms = np.array(
            [np.bincount(labels[rows], minlength=regime_count) / len(rows) for rows in epochs]
        )
        distinct, groups = np.unique(np.sqrt(histograms), axis=0, return_inverse=True)
        if len(distinct) > max_count:
            with threadpool_limits(1):
                groups = KMeans(max_count, n_init=1, random_state=0).fit_predict(distinct)[groups]
    return np.repeat(groups, lengths)


def _choose_return_path(course: np.ndarray, keeps_trends: bool) -> Sequence[int]:
    """Return the epochs whose starts follow a timeline's end, given the (epoch, axis) means `course`."""
    distances, net_change, last = (
        np.linalg.norm(np.diff(course, axis=0), axis=1),
        course[-1] - course[0],
        len(course) - 1,
    )
    if not last or np.linalg.norm(net_change) <= MAX_WRAP_DISTANCE * np.median(distances):
        return [0]
    ranks = rankdata(course @ net_change)
    has_trend = (
        np.corrcoef(ranks, np.arange(len(course)))[0, 1] >= MIN_TREND_CORRELATION
        or np.mean(np.diff(ranks) > 0) >= MIN_TREND_FRACTION
    )
    if not (has_trend and keeps_trends):
        return range(last, -1, -1)  # back one epoch at a time, without a jump
    # A trend stays among the epochs that differ from its last one by no more than noise.
    noise = np.median(np.linalg.norm(np.diff(course, 2, axis=0), axis=1))
    return [int(np.argmax(np.linalg.norm(course - course[-1], axis=1) <= noise))]
