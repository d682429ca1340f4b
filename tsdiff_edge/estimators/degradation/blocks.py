"""Reduce the training rows to standardized block means along every life."""

from dataclasses import dataclass

import numpy as np

from tsdiff_edge.data.lifetimes import LifeTable, split_lives
from tsdiff_edge.data.metadata import compute_regime_moments, get_row_regimes
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.rows import compact_codes
from tsdiff_runtime.bundle.autoregressive import Matrix
from tsdiff_runtime.bundle.degradation import MAX_WEAR_CHANNELS, WearProjection
from tsdiff_runtime.prognosis.projection import MAX_DEVIATIONS, encode_features

BLOCKS_PER_DECLINE = 40
MAX_BLOCKS_PER_LIFE = 400  # of the median life
MAX_VALUES = 2**22  # with more, the rows are sampled
MIN_LIFE_BLOCKS, MAX_LIFE_BLOCKS = 4, 20_000  # of a life that is used
GAIN_PENALTY = 1e-3  # per row


@dataclass(frozen=True, eq=False)
class LifeBlocks:
    """One life. Its arrays run backwards from the failure in steps of a block, and are NaN without rows."""

    row_count: float  # the lifetime, or the rows survived if `decline_rows` is NaN
    decline_rows: float
    features: np.ndarray  # (feature,) standardized means
    remaining_rows: np.ndarray  # (block,) means
    means: np.ndarray  # (block, channel) of the standardized readings

    @property
    def is_observed(self) -> np.ndarray:
        return np.isfinite(self.remaining_rows)


@dataclass(frozen=True, eq=False)
class FleetBlocks:
    lives: list[LifeBlocks]
    block_rows: int
    projection: WearProjection  # without its covariance and weights
    row_covariance: np.ndarray  # (channel, channel) of rows about their block's mean


def to_matrix(array: np.ndarray) -> Matrix:
    return tuple(tuple(float(f"{value:.7g}") for value in row) for row in array)


def compute_fleet_blocks(
    data: Recordings, mask: np.ndarray, hi: np.ndarray, is_running: np.ndarray
) -> FleetBlocks | None:
    """Return the blocks of the rows in `mask`, or None if no life that failed has enough of them.

    All three arrays are (row,). The lives in `is_running`, and those that stay at hi 1, have no blocks.
    """
    hi = np.where(is_running, 1, hi)
    table, spans = LifeTable.from_hi(data, hi), split_lives(data, hi)
    rows = np.flatnonzero(mask)
    if (sample_size := MAX_VALUES // data.values.shape[1]) < len(rows):
        rows = np.sort(np.random.default_rng(0).choice(rows, sample_size, replace=False))
    life_indices = table.get_life_indices(rows)
    has_failed = np.isfinite(table.lifetimes)[life_indices]
    if not has_failed.any():
        return None
    median_life, median_decline = np.nanmedian([table.lifetimes, table.decline_rows], axis=1)
    block_rows = max(
        1,
        round(max(min(median_life, median_decline) / BLOCKS_PER_DECLINE, median_life / MAX_BLOCKS_PER_LIFE)),
    )
    decline_rows = np.nan_to_num(table.decline_rows)[life_indices]
    remaining_rows = hi[rows] * decline_rows / (1 - table.hi_excess[rows].astype(np.float64))
    block_numbers = ((remaining_rows + 0.5) // block_rows).astype(np.intp)
    groups = np.unique(life_indices * (block_numbers.max() + 1) + block_numbers, return_inverse=True)[1]
    standardized, features, projection = _standardize_rows(data, mask, rows, groups)
    means, row_errors = _split_group_means(standardized, groups)
    block_remaining_rows = _split_group_means(remaining_rows[:, None], groups)[0][:, 0]
    lives = []
    for index in np.unique(life_indices):
        members = np.flatnonzero(life_indices == index)
        life_features = features[members].mean(axis=0)
        if np.isfinite(table.lifetimes[index]):
            numbers, first_rows = np.unique(block_numbers[members], return_index=True)
            if len(numbers) >= MIN_LIFE_BLOCKS and numbers[-1] < MAX_LIFE_BLOCKS:
                blocks = groups[members[first_rows]]
                dense = np.full((numbers[-1] + 1, 1 + means.shape[1]), np.nan)
                dense[numbers] = np.column_stack([block_remaining_rows[blocks], means[blocks]])
                durations = table.lifetimes[index], table.decline_rows[index]
                lives.append(LifeBlocks(*durations, life_features, dense[:, 0], dense[:, 1:]))
        elif hi[rows[members]].min() >= 1:
            row_count = sum(span.stop - span.start for span in spans[index])
            lives.append(LifeBlocks(row_count, np.nan, life_features, np.empty(0), means[:0]))
    if not (means.size and any(len(life.means) for life in lives)):
        return None
    row_errors = row_errors[has_failed]
    return FleetBlocks(lives, block_rows, projection, row_errors.T @ row_errors / len(row_errors))


def _split_group_means(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (group, column) means of (row, column) `values`, and the rows' deviations from them."""
    counts = np.bincount(groups)
    means = np.reshape([np.bincount(groups, column) / counts for column in values.T], (-1, len(counts))).T
    return means, values - means[groups]


def _standardize_rows(
    data: Recordings, mask: np.ndarray, rows: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray, WearProjection]:
    """Return the (row, wear channel) readings and (row, feature) values on `rows`, and their constants."""
    offsets, scales = compute_regime_moments(data, mask)
    pooled_scales, regimes = scales.mean(axis=0), get_row_regimes(data)[rows]
    # A channel that is constant in one regime can still move there in another unit.
    scales = np.maximum(scales, 0.1 * pooled_scales + 1e-20)
    standardized = (data.values[rows] - offsets[regimes]) / scales[regimes]
    features = encode_features(data.schema, data.conditions[rows])
    feature_means, feature_scales = features.mean(axis=0), features.std(axis=0)
    feature_scales = np.where(feature_scales > 1e-20, feature_scales, 1)
    features = ((features - feature_means) / feature_scales).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
    # The gains are fitted within blocks, where they cannot be confused with wear or with a unit's offsets.
    groups = compact_codes(groups // 2) if len(groups) == groups.max() + 1 else groups
    deviations = _split_group_means(features, groups)[1]
    gram = deviations.T @ deviations + GAIN_PENALTY * len(rows) * np.eye(features.shape[1])
    gains = np.linalg.solve(gram, deviations.T @ standardized)
    standardized = (standardized - features @ gains).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
    slow_variances = _split_group_means(standardized, groups)[0].var(axis=0)
    indices = np.sort(np.argsort(-slow_variances, kind="stable")[:MAX_WEAR_CHANNELS])
    indices = indices[pooled_scales[indices] > 0]
    projection = WearProjection(
        tuple(indices.tolist()),
        tuple(map(tuple, offsets[:, indices].tolist())),
        to_matrix(scales[:, indices]),
        tuple(feature_means.tolist()),
        tuple(feature_scales.tolist()),
        to_matrix(gains[:, indices]),
        covariance=(),
        weights=(),
    )
    return standardized[:, indices], features, projection
