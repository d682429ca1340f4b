"""Find sustained runs of high anomaly scores, with Page's CUSUM test on their surprisals.

A window's surprisal is −log(1 − score). For a machine that matches the model it is exponential with mean 1.
"""

import math
from typing import NamedTuple

import numpy as np

FALSE_ALARM_PROBABILITY = 0.01  # of any episode in one assessment, whatever its length
ALLOWANCE = 3.0  # the surprisal above which a window adds to the sum: a score of 0.95
DECAY_RATE = 0.94  # of an excursion's peak for independent windows: the root of exp(−ALLOWANCE θ) = 1 − θ
MIN_WINDOWS = 20  # for the threshold, so that a short file is not judged on a lower one
RECOVERY_DROP = 8.0  # of the sum, about four ordinary windows, after which an episode is no longer ongoing


class WindowSpan(NamedTuple):
    start: int
    stop: int
    is_ongoing: bool  # at the last window


def compute_threshold(window_count: int, persistence: float) -> float:
    """Return the level that the sum exceeds in `window_count` windows with `FALSE_ALARM_PROBABILITY`."""
    excursion_count = max(window_count, MIN_WINDOWS) * math.exp(-ALLOWANCE)
    return persistence * math.log(excursion_count / FALSE_ALARM_PROBABILITY) / DECAY_RATE


def estimate_persistence(surprisals: np.ndarray) -> float:
    """Return the highest sum over consecutive held-out windows, relative to that of independent windows."""
    sums = np.cumsum(np.append(0, surprisals - ALLOWANCE))
    peak = (sums - np.minimum.accumulate(sums)).max()
    expected_peak = (math.log1p(len(surprisals) * math.exp(-ALLOWANCE)) + np.euler_gamma) / DECAY_RATE
    return max(1.0, float(peak / expected_peak))


def find_episodes(surprisals: np.ndarray, coverage: np.ndarray, threshold: float) -> list[WindowSpan]:
    """Return the spans of one machine's windows in which the sum rose from 0 to `threshold` and stayed.

    `coverage` is the observed fraction of each window. A mostly missing one is little evidence of recovery.
    """
    increments = surprisals - ALLOWANCE
    spans, total, start, stop = [], 0.0, 0, 0
    for index, increment in enumerate(np.where(increments > 0, increments, increments * coverage).tolist()):
        total += increment
        if total >= threshold:  # capped, or a long episode would hide its own end
            total, stop = threshold, index + 1
        elif total <= 0:
            if stop > start:
                spans.append(WindowSpan(start, stop, False))
            total, start = 0.0, index + 1
    if stop > start:
        is_ongoing = total > threshold - RECOVERY_DROP
        spans.append(WindowSpan(start, len(surprisals) if is_ongoing else stop, is_ongoing))
    return spans
