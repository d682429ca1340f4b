"""Measures of whole lives: their durations, and the variance between and within units."""

from typing import NamedTuple

import numpy as np
from scipy.stats import ks_2samp

from tsdiff_edge.data.lifetimes import split_lives
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.rows import concatenate_ranges
from tsdiff_edge.evaluation.reference import Reference
from tsdiff_runtime.bundle.metadata import HI

MAX_FAILURE_HI = 0.02  # on the last row of a complete life
MIN_LIVES = 3


class LifeScores(NamedTuple):
    median_ratio: float  # lifetime ÷ real
    distance: float  # between the lifetimes' distributions (Kolmogorov and Smirnov)
    p_value: float  # of that distance, for two samples of one fleet
    between_unit_ratio: float  # the variance of the units' means ÷ real, averaged over channels
    within_unit_ratio: float  # the mean variance within a unit ÷ real
    worst_channel: int  # the index of the one whose variances differ most


def find_failed_lives(data: Recordings) -> list[np.ndarray]:
    """Return the row indices of each life that ended in failure."""
    if HI not in data.schema.condition_names:
        return []
    hi = data.conditions[:, data.schema.condition_names.index(HI)]
    lives = [
        concatenate_ranges(*np.transpose([(span.start, span.stop) for span in spans]))
        for spans in split_lives(data, hi)
        if not data.is_running[data.get_recording_indices(spans[0].start)]
    ]
    return [rows for rows in lives if hi[rows[-1]] <= MAX_FAILURE_HI < hi[rows[0]]]


def extract_real_lives(reference: Reference) -> list[np.ndarray]:
    """Return the (row, channel) standardised values of each life that ended in failure."""
    return [reference.get_standardised_rows(rows) for rows in find_failed_lives(reference.data)]


def compute_life_scores(real: list[np.ndarray], generated: list[np.ndarray]) -> LifeScores | None:
    if min(len(real), len(generated)) < MIN_LIVES:
        return None
    lengths = [np.array([len(life) for life in lives]) for lives in (real, generated)]
    real_variances, generated_variances = (
        np.array(
            [
                np.var([life.mean(axis=0) for life in lives], axis=0, ddof=1),
                np.mean([life.var(axis=0) for life in lives], axis=0),
            ]
        )
        for lives in (real, generated)
    )
    is_varying = (real_variances > 1e-9).all(axis=0)
    between, within = (
        (generated_variances[:, is_varying] / real_variances[:, is_varying]).mean(axis=1).tolist()
        if is_varying.any()
        else (1, 1)
    )
    log_errors = is_varying * np.abs(np.log((generated_variances + 1e-9) / (real_variances + 1e-9)))
    test = ks_2samp(*lengths, method="asymp")
    return LifeScores(
        float(np.median(lengths[1]) / np.median(lengths[0])),
        float(test.statistic),
        float(test.pvalue),
        between,
        within,
        int(log_errors.max(axis=0).argmax()),
    )
