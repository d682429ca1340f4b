"""Measure whether the level, spread and duration of generated data follow its conditions and dates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.evaluation.lifetimes import find_failed_lives
from tsdiff_edge.evaluation.reference import Reference
from tsdiff_edge.evaluation.rows import WeightedRows, sample_rows, sample_window_rows, summarise_durations
from tsdiff_edge.evaluation.strata import MIN_DEVIATION, StratumComparison, compare_strata
from tsdiff_runtime.bundle.metadata import HI

MIN_DURATION_DEVIATION = 0.05  # of the logarithm of a duration

Statistic = Literal["level", "spread", "duration"]


@dataclass(frozen=True)
class ConditionError:
    """The difference from real data of one statistic in one stratum, on the channel where it is largest."""

    source: str  # "windows", "recordings", "lives" or "batches"
    condition: str  # the stratum's label
    statistic: Statistic
    channel: str  # empty for a duration
    real: float  # the mean or the standard deviation in display units, or the geometric mean row count
    generated: float
    error: float  # a spread's ratio, at least 1; else the difference in the stratum's real deviations
    significant_error: float  # `error` after subtracting the sampling margin


def measure_window_errors(
    generated: WeightedRows, reference: Reference, real_mask: np.ndarray, meters: Sequence[str]
) -> list[ConditionError]:
    """Return the errors of flattened windows against the real windows in the (row,) `real_mask`."""
    real = sample_window_rows(reference, real_mask)
    strata = compare_strata(real, generated, reference.data.schema.conditions)
    return _measure_channel_errors("windows", strata, reference, meters)


def measure_series_errors(
    kind: str, generated: Recordings, reference: Reference, real_mask: np.ndarray, meters: Sequence[str]
) -> list[ConditionError]:
    """Return the errors of recordings, lives or batches. The totals of `meters` are not compared."""
    data, conditions = reference.data, reference.data.schema.conditions
    strata = compare_strata(
        sample_rows(data, reference, real_mask), sample_rows(generated, reference), conditions
    )
    errors = _measure_channel_errors(kind, strata, reference, meters)
    if kind == "batches":
        spans = [(part.bounds[1:] - 1, np.diff(part.bounds)) for part in (data, generated)]
    elif kind == "lives":
        lives = find_failed_lives(data)
        spans = [
            (np.array([rows[-1] for rows in lives], np.intp), np.array([len(rows) for rows in lives])),
            (generated.bounds[1:] - 1, np.diff(generated.bounds)),
        ]
    else:
        return errors
    # Every life ends at hi 0.
    indices = [index for index, entry in enumerate(conditions) if kind == "batches" or entry.name != HI]
    return errors + _measure_duration_errors(kind, (data, generated), spans, indices, real_mask)


def measure_episode_errors(
    generated: Recordings, data: Recordings, real_mask: np.ndarray, names: Sequence[str]
) -> list[ConditionError]:
    """Return the errors in how long each class lasts, for the conditions `names`, which the model samples."""
    errors, parts = [], (data, generated)
    # Episodes that are long against a recording are mostly truncated by it, so both sides omit them.
    max_rows = min(np.diff(part.bounds).max() for part in parts) / 4
    for index, condition in enumerate(data.schema.conditions):
        if condition.classes and condition.name in names:
            spans = [_find_class_episodes(part, index, max_rows) for part in parts]
            errors += _measure_duration_errors("recordings", parts, spans, [index], real_mask)
    return errors


def _find_class_episodes(data: Recordings, index: int, max_rows: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the last rows and the row counts of the complete runs of one class of the condition `index`."""
    edges = np.union1d(data.bounds, np.flatnonzero(np.diff(data.conditions[:, index])) + 1)
    is_change = ~np.isin(edges, data.bounds)
    is_selected = is_change[:-1] & is_change[1:] & (np.diff(edges) <= max_rows)
    return edges[1:][is_selected] - 1, np.diff(edges)[is_selected]


def _measure_channel_errors(
    source: str, strata: list[StratumComparison], reference: Reference, excluded: Sequence[str]
) -> list[ConditionError]:
    names, errors = reference.data.schema.channel_names, []
    channels = np.flatnonzero([name not in excluded for name in names])
    # Rounding alone can move a reading by half of the sensor's resolution.
    resolutions = np.array([channel.resolution for channel in reference.data.schema.channels])
    floor = np.maximum(MIN_DEVIATION, resolutions / 2 / reference.mean_deviation) ** 2
    for stratum in strata if len(channels) else ():
        real, generated = stratum.real, stratum.generated
        significant_shift, significant_gap = stratum.compute_significant_differences(
            2 * len(strata) * len(channels)
        )
        shift, gap = np.abs(generated.mean - real.mean), np.abs(generated.variance - real.variance)
        smaller_variance = np.minimum(real.variance, generated.variance) + floor
        tables: dict[Statistic, np.ndarray] = {
            "level": np.array(
                [
                    *(reference.to_display_units(side.mean) for side in (real, generated)),
                    *np.array([shift, significant_shift]) / np.sqrt(real.variance + floor),
                ]
            ),
            "spread": np.array(
                [
                    *(reference.display_scale * np.sqrt(side.variance) for side in (real, generated)),
                    *np.sqrt(1 + np.array([gap, significant_gap]) / smaller_variance),
                ]
            ),
        }
        for statistic, table in tables.items():
            worst = channels[np.lexsort(table[2:, channels])[-1]]
            errors.append(
                ConditionError(source, stratum.label, statistic, names[worst], *table[:, worst].tolist())
            )
    return errors


def _measure_duration_errors(
    source: str,
    parts: Sequence[Recordings],
    spans: Sequence[tuple[np.ndarray, np.ndarray]],
    condition_indices: list[int],
    real_mask: np.ndarray,
) -> list[ConditionError]:
    """`parts` are the real and the generated data, and `spans` their episodes' last rows and row counts."""
    real_durations, durations = (
        summarise_durations(part, *span, condition_indices) for part, span in zip(parts, spans, strict=True)
    )
    conditions = [parts[0].schema.conditions[index] for index in condition_indices]
    errors, strata = [], compare_strata(real_durations[real_mask[spans[0][0]]], durations, conditions)
    for stratum in strata:
        real, generated = stratum.real.mean.item(), stratum.generated.mean.item()
        deviation = np.sqrt(stratum.real.variance.item() + MIN_DURATION_DEVIATION**2)
        shifts = abs(generated - real), stratum.compute_significant_differences(len(strata))[0].item()
        figures = np.exp(real), np.exp(generated), *(shift / deviation for shift in shifts)
        errors.append(ConditionError(source, stratum.label, "duration", "", *map(float, figures)))
    return errors
