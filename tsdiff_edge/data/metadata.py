"""Summarize the training rows into a model's metadata."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pandas as pd

from tsdiff_edge.data.episodes import assign_normal_classes, measure_longest_episodes
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.resolution import fit_channel_resolution
from tsdiff_edge.data.rows import compute_masked_moments, sample_stratified_mask, split_row_blocks
from tsdiff_edge.data.split import fingerprint_training_rows
from tsdiff_edge.data.timing import list_months
from tsdiff_runtime.bundle.metadata import HI, ConditionTable, HiLevel, ModelMetadata, RegimeChain
from tsdiff_runtime.bundle.privacy import anonymize_metadata
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.rules import Rule

MAX_CONDITION_ROWS = 2048
MAX_COUNTED_ROWS = 2**18  # with more windows, the condition table is estimated from a sample
HI_LEVELS = (1.0, 0.75, 0.5, 0.25, 0.0)
HI_LEVEL_TOLERANCE = 0.05
MIN_HI_LEVEL_ROWS = 5  # the mean and standard deviation of two rows would disclose those rows


def build_metadata(
    data: Recordings,
    training_mask: np.ndarray,
    window: int,
    speed_condition: str | None = None,
    detect_non_decimal_grids: bool = False,
    rules: tuple[Rule, ...] = (),
    dropped_rules: tuple[str, ...] = (),
    normal_classes: tuple[str, ...] = (),
) -> ModelMetadata:
    """Return the anonymized metadata of the rows in the (row,) `training_mask`, for windows of `window` rows.

    `speed_condition` is kept only if it names a continuous condition that varies.
    `detect_non_decimal_grids` is passed to `fit_channel_resolution`, and `normal_classes` to
    `assign_normal_classes`.
    """
    channels = tuple(
        fit_channel_resolution(channel, data.values[:, index][training_mask], detect_non_decimal_grids)
        for index, channel in enumerate(data.schema.channels)
    )
    if all(len(channel.levels) == 1 for channel in channels):
        raise TsdiffError(f"Every channel of {data.schema.source} is constant, so there is nothing to learn.")
    means, deviations = compute_regime_moments(data, training_mask)
    regime_fractions = (
        np.bincount(get_row_regimes(data)[training_mask], minlength=len(means)) / training_mask.sum()
    )
    speed_names = (
        condition.name
        for condition, values in zip(data.schema.conditions, data.conditions.T, strict=True)
        if condition.name == speed_condition and not condition.classes and np.ptp(values)
    )
    conditions = assign_normal_classes(data, normal_classes)
    metadata = ModelMetadata(
        schema=data.with_schema(channels=channels, conditions=conditions).schema,
        window=window,
        condition_table=_build_condition_table(data, data.starts(window, training_mask) + window - 1),
        channel_deviations=tuple(np.sqrt(regime_fractions @ deviations**2).tolist()),
        training_spans=fingerprint_training_rows(data, training_mask),
        speed_condition=next(speed_names, ""),
        regime_chain=_fit_regime_chain(data, training_mask, regime_fractions),
        hi_levels=compute_hi_levels(data, training_mask),
        rules=rules,
        dropped_rules=dropped_rules,
        longest_episodes=measure_longest_episodes(data, conditions),
        trained_months=list_months(data),
    )
    return anonymize_metadata(metadata)


def get_row_regimes(data: Recordings) -> np.ndarray:
    """Return (row,) regime indices, which are all 0 for data without regimes."""
    return np.zeros(len(data.values), np.int16) if data.regimes is None else data.regimes


def iter_regime_masks(data: Recordings, row_mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `row_mask` restricted to each regime, or unrestricted for a regime that has no row in it."""
    for index in range(len(data.schema.regimes) or 1):
        regime_mask = row_mask & (get_row_regimes(data) == index)
        yield regime_mask if regime_mask.any() else row_mask


def compute_regime_moments(data: Recordings, row_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (regime, channel) means and standard deviations of the rows in `row_mask`."""
    moments = (compute_masked_moments(data.values, mask) for mask in iter_regime_masks(data, row_mask))
    means, deviations = zip(*moments, strict=True)
    return np.array(means), np.array(deviations)


def compute_hi_levels(data: Recordings, row_mask: np.ndarray) -> tuple[HiLevel, ...]:
    """Return the channels' means and standard deviations near each of HI_LEVELS, in the commonest regime."""
    if HI not in data.schema.condition_names:
        return ()
    hi = data.conditions[:, data.schema.condition_names.index(HI)]
    regimes = get_row_regimes(data)
    row_mask = row_mask & (regimes == np.bincount(regimes[row_mask]).argmax())
    levels = []
    for level in HI_LEVELS:
        level_mask = row_mask & (np.abs(hi - level) <= HI_LEVEL_TOLERANCE)
        if np.count_nonzero(level_mask) >= MIN_HI_LEVEL_ROWS:
            means, deviations = compute_masked_moments(data.values, level_mask)
            levels.append(HiLevel(level, tuple(means.tolist()), tuple(deviations.tolist())))
    return tuple(levels)


def _build_condition_table(data: Recordings, last_rows: np.ndarray) -> ConditionTable:
    """Return the joint distribution of the conditions on the windows' `last_rows`."""
    if not data.schema.conditions:
        return ConditionTable(((),), (len(last_rows),))
    conditions, counts = _count_distinct_conditions(data, last_rows)
    if len(conditions) > MAX_CONDITION_ROWS:
        is_categorical = [bool(condition.classes) for condition in data.schema.conditions]
        conditions, counts = _downsample_conditions(conditions, counts, is_categorical)
    return ConditionTable(
        tuple(tuple(float(str(value)) for value in row) for row in conditions), tuple(counts.tolist())
    )


def _count_distinct_conditions(data: Recordings, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct (entry, condition) values on `rows`, and their (entry,) counts."""
    if len(rows) <= MAX_COUNTED_ROWS:
        return np.unique(data.conditions[rows], axis=0, return_counts=True)
    groups = data.get_class_groups(rows)
    is_sampled = sample_stratified_mask(
        groups, MAX_COUNTED_ROWS, MAX_CONDITION_ROWS // 16, np.random.default_rng(0)
    )
    for block in split_row_blocks(len(rows)):  # each group's extremes set the range that can be requested
        grouped = pd.DataFrame(data.conditions[rows[block]]).groupby(groups[block])
        is_sampled[block][np.ravel([grouped.idxmin(), grouped.idxmax()])] = True
    weights = (np.bincount(groups) / np.bincount(groups[is_sampled]))[groups[is_sampled]]
    distinct, inverse = np.unique(data.conditions[rows[is_sampled]], axis=0, return_inverse=True)
    return distinct, np.bincount(inverse.ravel(), weights)


def _downsample_conditions(
    conditions: np.ndarray, counts: np.ndarray, is_categorical: list[bool]
) -> tuple[np.ndarray, np.ndarray]:
    """Return about MAX_CONDITION_ROWS equally weighted entries, plus the extremes of every class group."""
    groups = np.unique(conditions * is_categorical, axis=0, return_inverse=True)[1].ravel()
    order = np.argsort(groups, kind="stable")
    conditions, counts, groups = conditions[order], counts[order], groups[order]
    bins = (np.cumsum(counts) - counts) * MAX_CONDITION_ROWS // counts.sum()
    retained_indices = np.flatnonzero(np.diff(bins, prepend=-1) > 0)
    for start, stop in pairwise([*np.flatnonzero(np.diff(groups, prepend=-1)), len(groups)]):
        members = conditions[start:stop]
        retained_indices = np.union1d(
            retained_indices, start + np.array([0, *members.argmin(axis=0), *members.argmax(axis=0)])
        )
    return conditions[retained_indices], np.add.reduceat(counts, retained_indices)


def _fit_regime_chain(
    data: Recordings, training_mask: np.ndarray, fractions: np.ndarray
) -> RegimeChain | None:
    """Return the Markov chain of the regimes, whose (regime,) stationary `fractions` are given."""
    if data.regimes is None:
        return None
    starts = data.starts(2, training_mask)
    counts = np.zeros((len(fractions), len(fractions)))
    np.add.at(counts, (data.regimes[starts], data.regimes[starts + 1]), 1)
    counts[counts.sum(axis=1) == 0] = fractions  # a regime that occurs only on a recording's last row
    transitions = counts / counts.sum(axis=1, keepdims=True)
    return RegimeChain(tuple(fractions.tolist()), tuple(map(tuple, transitions.tolist())))
