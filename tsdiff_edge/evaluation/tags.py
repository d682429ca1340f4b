"""Compare each channel of paired windows, and rank the channels by how much they differ."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import ks_2samp

from tsdiff_edge.evaluation.features import (
    EPSILON,
    PAIR_STATISTIC_PREFIX,
    compute_discriminator_statistics,
    select_channel_pairs,
)
from tsdiff_edge.evaluation.matching import SamplePair
from tsdiff_edge.evaluation.reference import Reference

MAX_RANKED_WINDOWS = 1000
TRACE_WINDOWS, MAX_TRACE_ROWS = 3, 128
HISTOGRAM_BINS = 24


@dataclass(frozen=True)
class TagComparison:
    """Each pair of figures is (real, generated), in display units."""

    name: str
    unit: str
    level: tuple[float, float]  # the mean
    spread: tuple[float, float]  # the standard deviation
    steps: tuple[float, float]  # the RMS change from row to row
    repeats: tuple[float, float]  # the fraction of rows that equal the previous one
    partner: str | None  # the channel most correlated with this one in the real data
    correlation: tuple[float, float] | None  # with `partner`
    difference: str  # the window statistic that differs most, as a phrase that names its channels
    distance: float  # that statistic's Kolmogorov–Smirnov distance


class TagPicture(NamedTuple):
    """Polylines by side, in a unit square whose vertical axis is the reading."""

    traces: list[list[np.ndarray]]  # (point, 2) for each of a few paired windows
    histograms: list[np.ndarray]  # (point, 2)


def compare_tags(reference: Reference, pair: SamplePair) -> list[TagComparison]:
    """Return every channel's comparison, the most different first."""
    schema, sides, scale = (
        reference.data.schema,
        (pair.real.values, pair.other.values),
        reference.display_scale,
    )
    levels = [reference.to_display_units(side.mean(axis=(0, 1), dtype=np.float64)) for side in sides]
    covariances = np.array([np.atleast_2d(np.cov(side.reshape(-1, side.shape[2]).T)) for side in sides])
    deviations = np.sqrt(covariances.diagonal(axis1=1, axis2=2))
    correlations = covariances / (deviations[:, :, None] * deviations[:, None] + EPSILON)
    strengths = np.abs(correlations[0]) * (1 - np.eye(len(scale)))
    steps = [np.diff(side, axis=1) for side in sides]
    figures = np.array(
        [
            levels,
            deviations * scale,
            [np.sqrt(np.square(side).mean(axis=(0, 1), dtype=np.float64)) * scale for side in steps],
            [(side == 0).mean(axis=(0, 1)) for side in steps],
        ]
    )
    tags = []
    for index, (distance, difference) in enumerate(_find_largest_differences(pair, schema.channel_names)):
        partner, channel = int(strengths[index].argmax()), schema.channels[index]
        has_partner = strengths[index, partner] > 0
        level, spread, step, repeats = (tuple(row) for row in figures[..., index].tolist())
        tags.append(
            TagComparison(
                channel.name,
                "σ in regime" if schema.regimes else channel.unit,
                level,
                spread,
                step,
                repeats,
                schema.channel_names[partner] if has_partner else None,
                tuple(correlations[:, index, partner].tolist()) if has_partner else None,
                difference,
                distance,
            )
        )
    return sorted(tags, key=lambda tag: -tag.distance)


def _find_largest_differences(pair: SamplePair, names: tuple[str, ...]) -> list[tuple[float, str]]:
    """Return for each channel the largest distance among the discriminator's statistics, and its name."""
    values = np.concatenate([side.values[:MAX_RANKED_WINDOWS] for side in (pair.real, pair.other)])
    pairs, largest = select_channel_pairs(values), [(-1.0, "")] * len(names)
    for statistic, both in compute_discriminator_statistics(values).items():
        series = statistic.removeprefix(PAIR_STATISTIC_PREFIX)
        distances = ks_2samp(*np.split(both, 2), method="asymp").statistic if both.size else ()
        for column, distance in enumerate(distances):
            channels = [column] if series == statistic else pairs[series][column].tolist()
            phrase = f"the {statistic} of {' and '.join(names[channel] for channel in channels)}"
            for channel in channels:
                if distance > largest[channel][0]:
                    largest[channel] = float(distance), phrase
    return largest


def build_tag_pictures(pair: SamplePair) -> list[TagPicture]:
    """Return each channel's picture, with one vertical scale for both sides."""
    pictures = []
    for channel in range(pair.real.values.shape[2]):
        sides = np.array([pair.real.values[..., channel], pair.other.values[..., channel]])
        traces = sides[:, :TRACE_WINDOWS, :MAX_TRACE_ROWS]
        low, high = np.quantile(sides, [0.002, 0.998])
        low, high = min(low, traces.min()) - 1e-3, max(high, traces.max()) + 1e-3
        heights, edges = 1 - (traces - low) / (high - low), np.linspace(1, 0, HISTOGRAM_BINS + 1)
        x = (np.arange(traces.shape[1])[:, None] + np.linspace(0, 0.92, traces.shape[2])) / TRACE_WINDOWS
        counts = np.array([np.histogram(side, HISTOGRAM_BINS, (low, high))[0] for side in sides])
        pictures.append(
            TagPicture(
                [list(np.stack([x, side], axis=2)) for side in heights],
                [np.column_stack([side.repeat(2) / counts.max(), edges.repeat(2)[1:-1]]) for side in counts],
            )
        )
    return pictures
