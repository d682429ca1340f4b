"""Measures of continuous recordings: detectable joins, drift, and spectral lines at the block rate."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter
from scipy.signal import welch

from tsdiff_edge.evaluation.discriminators import (
    DiscriminatorScore,
    discriminate_with_cnn,
    discriminate_with_trees,
)
from tsdiff_edge.evaluation.features import EPSILON, compute_window_statistics
from tsdiff_edge.evaluation.reference import WindowSample, compute_sample_size

MIN_SEGMENT_ROWS = 4
JOIN_GROUPS = 20
MIN_RECORDINGS = 5  # fewer cannot separate drift from a slow signal's random variation
SEGMENT_WINDOWS, MIN_SEGMENTS = 8, 40
NEIGHBOUR_BINS = 9


def discriminate_joins(
    recordings: Sequence[np.ndarray], joins: Sequence[np.ndarray], seed: int = 0
) -> DiscriminatorScore | None:
    """Return the better of two discriminators' scores at separating segments centred on a join from others.

    `recordings` are (row, channel) standardised values, and `joins` the rows of each at which a window
    starts.
    """
    segments = [
        (values, start, stop)
        for values, join_rows in zip(recordings, joins, strict=True)
        for start, stop in pairwise(join_rows)
    ]
    half_rows = min((stop - start for _, start, stop in segments), default=0) // 2
    if 2 * half_rows < MIN_SEGMENT_ROWS:
        return None
    sample_size = compute_sample_size(2 * half_rows, recordings[0].shape[1])
    segments = segments[:: -(-len(segments) // sample_size)]
    groups = np.arange(len(segments)) * JOIN_GROUPS // len(segments)
    # Alternate between the join before and after a segment, or a trend would leak the class.
    centre_rows = [
        ((start + stop) // 2, (start, stop)[index % 2]) for index, (_, start, stop) in enumerate(segments)
    ]
    complete_indices = [i for i, (values, _, stop) in enumerate(segments) if stop + half_rows <= len(values)]
    without_join, with_join = (
        WindowSample(
            np.array(
                [
                    segments[i][0][centre_rows[i][side] - half_rows : centre_rows[i][side] + half_rows]
                    for i in complete_indices
                ]
            ),
            np.empty((len(complete_indices), 0)),
            None,
            groups[complete_indices],
        )
        for side in (0, 1)
    )
    scores = [
        discriminate_with_trees(without_join, with_join, seed, _compute_join_statistics),
        discriminate_with_cnn(without_join, with_join, seed),
    ]
    return max(filter(None, scores), key=lambda score: score.accuracy, default=None)


def _compute_join_statistics(values: np.ndarray) -> dict[str, np.ndarray]:
    """Return the window statistics, their change between the halves, and the size of the middle step."""
    half = values.shape[1] // 2
    before, after = compute_window_statistics(values[:, :half]), compute_window_statistics(values[:, half:])
    statistics = compute_window_statistics(values) | {
        f"change in {name}": np.abs(after[name] - before[name]) for name in before
    }
    steps = np.abs(np.diff(values, axis=1))
    return statistics | {"middle step": steps[:, half - 1] / (steps.mean(axis=1) + EPSILON)}


class Drift(NamedTuple):
    """The worst channel's change from the first tenth to the last, as (value, two standard errors)."""

    mean_shift: tuple[float, float]  # in standard deviations of the real data
    deviation_change: tuple[float, float]  # relative to the standard deviation
    worst_channel: int  # of the larger of the two


def measure_drift(first: np.ndarray, last: np.ndarray) -> Drift | None:
    """Return the drift between the (recording, row, channel) standardised values of the two tenths."""
    if len(first) < MIN_RECORDINGS:
        return None
    centre = np.concatenate([first, last], axis=1).mean(axis=(0, 1), dtype=np.float64)
    before, after = (((part - centre) ** 2).mean(axis=1) for part in (first, last))
    changes = (
        last.mean(axis=1) - first.mean(axis=1),
        (after - before) / (before.mean(axis=0) + after.mean(axis=0) + EPSILON),
    )

    sizes = np.abs(np.mean(changes, axis=1))
    margins = 2 * np.std(changes, axis=1, ddof=1) / np.sqrt(len(first))
    channels = (sizes - margins).argmax(axis=1)
    shift, change = (
        (float(sizes[i, channel]), float(margins[i, channel])) for i, channel in enumerate(channels)
    )
    return Drift(shift, change, int(channels[(sizes - margins).max(axis=1).argmax()]))


def measure_block_line(recordings: np.ndarray, window: int, hops: tuple[int, int]) -> float | None:
    """Return the highest spectral line at a possible join rate, in dB above the neighbouring bins.

    The mean spectra of (recording, row, channel) values and of their absolute differences are searched.
    """
    length = SEGMENT_WINDOWS * window
    if len(recordings) * (2 * (recordings.shape[1] // length) - 1) < MIN_SEGMENTS:
        return None
    heights = []
    for values in (recordings, np.abs(np.diff(recordings, axis=1, prepend=recordings[:, :1]))):
        rates, power = welch(values, nperseg=length, axis=1)
        decibels = 10 * np.log10(power.mean(axis=0) + EPSILON**2)
        is_join_rate = (rates >= 1 / window - 0.5 / length) & (rates <= 1 / hops[0] + 0.5 / length)
        heights.append(
            (decibels - median_filter(decibels, (NEIGHBOUR_BINS, 1), mode="nearest"))[is_join_rate].max()
        )
    return float(max(heights))
