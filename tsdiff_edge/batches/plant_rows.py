"""A plant's rows as its two networks train on them: quantized, with conditions, time and latent regimes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.ndimage import uniform_filter1d

from tsdiff_edge.batches.batch import Batch
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.rows import concatenate_ranges
from tsdiff_edge.data.timing import compute_latent_regime_rows, get_local_times
from tsdiff_runtime.bundle.autoregressive import (
    CONTEXT_ROWS,
    LOOKAHEAD_ROWS,
    PlantMetadata,
)
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.autoregressive.chains import MAX_STANDARDIZED, uses_regime_input
from tsdiff_runtime.engines.autoregressive.moments import Covariates, MomentTables, RowMoments
from tsdiff_runtime.engines.autoregressive.posterior import find_nearest_regimes
from tsdiff_runtime.engines.autoregressive.quantization import Quantizer, quantize_values
from tsdiff_runtime.engines.autoregressive.time_features import (
    RowTimes,
    compute_batch_features,
    compute_calendar_features,
)
from tsdiff_runtime.engines.rows import RowBlock
from tsdiff_runtime.inputs import CONDITION, InputEncoder
from tsdiff_runtime.io.tables.precision import to_float64

MAX_READINGS = 2**21  # that training samples from, which bounds its memory
SEGMENT_WINDOWS = 32  # the length of the segments in which more data is subsampled

# Fractions of the training blocks, so that every kind of request occurs.
CONTEXT_FRACTION = 0.5  # the context rows are observed
# Observed are: some whole columns; everything but a gap; the conditions.
COLUMNS_FRACTION, GAP_FRACTION, CONDITIONS_FRACTION = 0.12, 0.06, 0.06
UNKNOWN_TIME_FRACTION = 0.08
CONTEXT_NOISE = 0.1  # relative to the coarse sample's, so that the context cannot identify a training window


def sample_segments(data: Recordings, mask: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the stop rows of the spans in `mask`, or of a sample with every class."""
    firsts, stops = data.find_spans(mask)
    max_rows, segment_rows = MAX_READINGS // data.values.shape[1], SEGMENT_WINDOWS * window
    if (lengths := stops - firsts).sum() <= max_rows:
        return firsts, stops
    counts = np.maximum(lengths // segment_rows, 1)  # of segments per span
    spans, offsets = np.repeat(np.arange(len(counts)), counts), concatenate_ranges(0 * counts, counts)
    firsts, stops = (firsts[spans] + lengths[spans] * n // counts[spans] for n in (offsets, offsets + 1))
    order = np.random.default_rng(0).permutation(len(firsts))
    cumulative_rows = np.cumsum((stops - firsts)[order])
    is_kept = cumulative_rows <= max(max_rows, 4 * segment_rows)
    groups = data.get_class_groups(concatenate_ranges(firsts[order], stops[order]))
    first_occurrences = [np.argmax(groups == group) for group in range(groups.max() + 1)]
    is_kept[np.searchsorted(cumulative_rows, first_occurrences, "right")] = True
    return firsts[np.sort(order[is_kept])], stops[np.sort(order[is_kept])]


def quantize_rows(
    data: Recordings, rows: np.ndarray, follows: np.ndarray, quantizer: Quantizer
) -> np.ndarray:
    """Return the (..., column) quantized values of (...) `rows`.

    `follows` is False on a first row. A meter has no increment there, and gets that of the next row.
    """
    regimes = None if data.regimes is None else data.regimes[rows]
    quantized = quantizer.quantize_rows(
        RowBlock(to_float64(data.values[rows]), data.conditions[rows], regimes)
    )
    later_rows = (rows + ~follows).clip(max=len(data.values) - 1)
    is_alone = data.get_recording_indices(later_rows - 1) != data.get_recording_indices(later_rows)
    for index, (column, channel) in enumerate(zip(quantizer.columns, quantizer.source_indices, strict=True)):
        if column.initial_totals:
            pairs = to_float64(data.values[later_rows[..., None] + np.array([-1, 0]), channel])
            quantized[..., index] = np.where(
                is_alone, round(column.mean), quantize_values(column, pairs)[..., 1]
            )
    return quantized


def read_covariates(
    data: Recordings, rows: np.ndarray, follows: np.ndarray, metadata: ModelMetadata
) -> Covariates:
    """Return the covariates and the quantized values of (row,) `rows`. A recording begins with an onset."""
    assert metadata.plant is not None
    ages, unknown = np.zeros((len(rows), len(data.schema.conditions)), np.float32), np.full(len(rows), np.nan)
    for index, condition in enumerate(data.schema.conditions):
        if condition.classes:
            onsets = np.union1d(data.bounds, np.flatnonzero(np.diff(data.conditions[:, index])) + 1)
            ages[:, index] = rows - onsets[np.searchsorted(onsets, rows, "right") - 1]
    if metadata.plant.batch_durations:
        batches = data.get_recording_indices(rows)
        times = RowTimes(unknown, rows - data.bounds[batches], np.diff(data.bounds)[batches])
    else:
        times = RowTimes(get_local_times(data, rows), unknown, unknown)
    quantized = quantize_rows(data, rows, follows, Quantizer(metadata))
    return Covariates(data.conditions[rows], ages, times, quantized)


@dataclass(eq=False)
class PlantRows:
    """Concatenated segments of the training rows. Arrays are (row, ...)."""

    metadata: ModelMetadata
    position: np.ndarray  # within the segment
    remaining: np.ndarray  # rows after this one in the segment
    features: np.ndarray  # of the steady conditions
    units: np.ndarray  # indices
    covariates: Covariates

    @classmethod
    def from_recordings(cls, data: Recordings, mask: np.ndarray, metadata: ModelMetadata) -> "PlantRows":
        firsts, stops = sample_segments(data, mask, metadata.window)
        rows = concatenate_ranges(firsts, stops)
        position, remaining = rows - firsts.repeat(stops - firsts), stops.repeat(stops - firsts) - 1 - rows
        covariates = read_covariates(data, rows, position > 0, metadata)
        features = InputEncoder(metadata).encode(covariates.conditions, None)[CONDITION]
        return cls(metadata, position, remaining, features, data.get_unit_indices(rows), covariates)

    def select_rows(self, rows: np.ndarray) -> "PlantRows":
        """Return a copy with the indices `rows`, which must make up whole segments."""
        arrays = self.position[rows], self.remaining[rows], self.features[rows], self.units[rows]
        return PlantRows(self.metadata, *arrays, self.covariates.select_rows(rows))

    def __len__(self) -> int:
        return len(self.quantized)

    @property
    def _plant(self) -> PlantMetadata:
        assert self.metadata.plant is not None
        return self.metadata.plant

    @property
    def quantized(self) -> np.ndarray:
        assert self.covariates.quantized is not None
        return self.covariates.quantized

    @cached_property
    def time_features(self) -> np.ndarray:
        plant, times = self._plant, self.covariates.times
        if plant.batch_durations:
            trajectory = np.array(plant.mean_trajectory, np.float32)
            return compute_batch_features(plant, trajectory, times.position, times.duration)
        seconds = times.local_seconds if plant.start_hour_fractions else np.zeros(len(self))
        return compute_calendar_features(plant, seconds)

    @cached_property
    def moments(self) -> RowMoments:
        return MomentTables(self.metadata).evaluate_rows(self.covariates)

    @cached_property
    def standardized(self) -> np.ndarray:
        return self._standardize(self.moments)

    @cached_property
    def _untimed_standardized(self) -> np.ndarray:
        moments = MomentTables(self.metadata).evaluate_rows(self.covariates._replace(times=RowTimes()))
        return self._standardize(moments)

    def _standardize(self, moments: RowMoments) -> np.ndarray:
        """Held-out rows beyond the training rows' limits are clipped, or they would dominate a loss."""
        limits = np.array(self._plant.moments.max_residuals or np.inf, np.float32)
        return moments.standardize(self.quantized).clip(-limits, limits)

    def count_episode_rows(self) -> np.ndarray:
        """Return the (row,) lengths of the spans in which no class changes, within a segment."""
        is_class = [column.role != "channel" and bool(column.levels) for column in self._plant.columns]
        has_classes = [bool(condition.classes) for condition in self.metadata.schema.conditions]
        classes = np.hstack([self.quantized[:, is_class], self.covariates.conditions[:, has_classes]])
        episodes = np.cumsum((self.position == 0) | np.diff(classes, axis=0, prepend=0).any(axis=1))
        return np.bincount(episodes)[episodes]

    @cached_property
    def block_starts(self) -> np.ndarray:
        """The rows at which a block can start. One batch continues into the next."""
        return np.flatnonzero(
            self.remaining >= (0 if self._plant.batch_durations else self.metadata.window - 1)
        )

    @cached_property
    def latent_regimes(self) -> np.ndarray:
        if not self.metadata.clusters:
            return np.zeros(len(self), np.intp)
        return find_nearest_regimes(self._plant, self.compute_moving_means())

    def list_class_masks(self) -> list[np.ndarray]:
        """Return a (row,) mask for every class of a condition, and for every regime, that has rows."""
        masks = [feature == 1 for feature in self.features.T if np.isin(feature, (0, 1)).all()]
        for values, column in zip(self.quantized.T, self._plant.columns, strict=True):
            masks += [values == index for index in range(len(column.levels) * (column.role != "channel"))]
        return [mask for mask in masks if mask.any()]

    def get_neighbour_rows(self, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return (row, offset) indices. Beyond a segment's ends, its first or last row is repeated."""
        if self._plant.batch_durations:
            return (rows[:, None] + offsets) % len(self)
        return rows[:, None] + offsets.clip(-self.position[rows, None], self.remaining[rows, None])

    def compute_moving_means(self) -> np.ndarray:
        """Return (row, column) centred moving means of the standardized values."""
        segments = np.split(self.standardized, np.flatnonzero(self.position == 0)[1:])
        row_count = compute_latent_regime_rows(self.metadata)
        return np.concatenate([uniform_filter1d(segment, row_count, 0) for segment in segments])

    def sample_blocks(self, rng: np.random.Generator, count: int, device: torch.device) -> Batch:
        return self.build_blocks(rng.choice(self.block_starts, count), rng, device)

    def build_blocks(self, starts: np.ndarray, rng: np.random.Generator, device: torch.device) -> Batch:
        """Return the standardized blocks at `starts`, with context and lookahead rows, and random masks."""
        count, window = len(starts), self.metadata.window
        rows = self.get_neighbour_rows(starts, np.arange(-CONTEXT_ROWS, window + LOOKAHEAD_ROWS))
        values = self.standardized[rows]
        mask = self._sample_masks(rng, *values.shape)
        noise = rng.standard_normal(values[:, :CONTEXT_ROWS].shape, np.float32)
        has_time = self.sample_time_mask(rng, count)
        if self._plant.moments.uses_time:
            values[~has_time] = self._untimed_standardized[rows[~has_time]]
        observed = values.clip(-MAX_STANDARDIZED, MAX_STANDARDIZED)
        observed[:, :CONTEXT_ROWS] += CONTEXT_NOISE * self._plant.noise * noise
        regime_count = len(self.metadata.clusters)
        regimes = np.eye(regime_count or 1, regime_count)[self.latent_regimes[starts]]
        # If a batch ends within the block, the conditions are still those of that batch.
        last_rows = starts + np.minimum(self.remaining[starts], window - 1)
        condition = np.hstack([self.features[last_rows], regimes * uses_regime_input(mask)])
        time_features = self.time_features[rows] * has_time[:, None, None]
        arrays = values, condition, time_features, observed * mask, mask
        tensors = [torch.tensor(array, dtype=torch.float32, device=device) for array in arrays]
        return Batch(tensors[0], tensors[1], None, None, *tensors[2:])

    def sample_time_mask(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return the (example,) mask of the examples that keep their time features."""
        return rng.random(count) >= UNKNOWN_TIME_FRACTION * (self.time_features.shape[1] > 1)

    def _sample_masks(
        self, rng: np.random.Generator, count: int, row_count: int, column_count: int
    ) -> np.ndarray:
        """Return (block, row, column) masks of the observed values."""
        rows, is_condition = np.arange(row_count)[:, None], [c.role != "channel" for c in self._plant.columns]
        context, kind, density, start, length = rng.random((5, count, 1, 1))
        columns = rng.random((count, 1, column_count)) < density
        gap_rows = (rows >= start * row_count) & (rows < (start + 2 * length**2) * row_count)
        gap = gap_rows & (columns | (density < 0.3))
        # A condition is requested on every row, or matched on a window's last.
        conditions = is_condition & ((start < 0.5) | (rows == row_count - 1 - LOOKAHEAD_ROWS))
        kinds = np.searchsorted(np.cumsum([COLUMNS_FRACTION, GAP_FRACTION, CONDITIONS_FRACTION]), kind)
        mask = np.choose(kinds, [columns, ~gap & (rows >= CONTEXT_ROWS), conditions, False])
        return (mask | ((rows < CONTEXT_ROWS) & (context < CONTEXT_FRACTION))).astype(bool)
