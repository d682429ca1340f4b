"""The examples that the decoder trains on. The runtime's kernel computes their features."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tsdiff_edge.batches.plant_rows import PlantRows
from tsdiff_edge.models.decoder.network import RowDecoder
from tsdiff_runtime.bundle.autoregressive import LOOKAHEAD_ROWS
from tsdiff_runtime.engines.autoregressive.decoder.compiled import prepare_array
from tsdiff_runtime.engines.autoregressive.decoder.tables import build_tables
from tsdiff_runtime.engines.autoregressive.kernel.layout import COARSE_SPANS, SPAN_COUNT, STATE
from tsdiff_runtime.engines.autoregressive.moments import MomentTables

# Fractions of the examples. A first row sets every level, and would otherwise be rare.
FIRST_ROW_FRACTION, EARLY_ROW_FRACTION = 0.08, 0.42
EARLY_AGE = 40  # rows since decoding began. An older example has the memory of its whole segment
OBSERVED_FRACTION = 0.15  # of the examples, in which some current or upcoming values are observed
# The sampler's errors are not white noise: they have a heavy-tailed offset, and shifts of a row or two.
# A decoder that was not trained on such errors follows every one with a jump.
OFFSET_ERROR, SHIFTED_FRACTION = 1.0, 0.15
CHECKPOINT_ROWS = 8  # between the stored memories from which an older example is replayed


class DecoderBatch(NamedTuple):
    """The fields of `layout.STATE` after an example's row, as (column, feature, batch)."""

    value: Tensor
    features: Tensor
    location: Tensor
    scale: Tensor
    coarse: Tensor
    proximity: Tensor
    previous: Tensor
    has_previous: Tensor
    hold_logit: Tensor
    history: Tensor
    age_features: Tensor
    forecasts: Tensor
    anchors: Tensor
    scales: Tensor
    covariates: Tensor  # (feature, batch)


class DecoderDataset:
    """Uses the statistics and regressions that `decoder` has now."""

    def __init__(self, decoder: RowDecoder, rows: PlantRows) -> None:
        self._rows, self._noise, self._device = rows, decoder.noise, decoder.first_weight.device
        self._tables, shape = build_tables(rows.metadata, decoder.export_weights()), rows.quantized.shape
        self._covariates = np.hstack([rows.features, rows.time_features]).astype(np.float32, order="C")
        # The kernel applies a class's effects itself, once it reaches the class's column.
        moments = (
            prepare_array(array, shape) for array in MomentTables(rows.metadata).evaluate(rows.covariates)
        )
        self._row_arrays = (
            prepare_array(rows.quantized, shape),
            self._covariates,
            *moments,
            rows.position == 0,
        )
        ahead = rows.get_neighbour_rows(np.arange(len(rows)), np.arange(1 + LOOKAHEAD_ROWS))
        self._coarse = np.stack(
            [rows.standardized[ahead[:, slice(*span)]].mean(1) for span in COARSE_SPANS], 2
        )
        # Checkpoint i is the memory after the first i + 1 intervals, and starts from the one before it.
        indices = np.arange(len(rows) // CHECKPOINT_ROWS)
        self._checkpoints = np.zeros((len(indices), shape[1]), STATE)
        first_rows = indices * CHECKPOINT_ROWS
        self._replay(
            [indices - 1, first_rows, first_rows + CHECKPOINT_ROWS - 1, 0 * indices], self._checkpoints
        )

    def sample_batch(self, rng: np.random.Generator, batch_size: int) -> DecoderBatch:
        rows, kind = rng.integers(len(self._rows), size=batch_size), rng.random(batch_size)
        is_early = kind < FIRST_ROW_FRACTION + EARLY_ROW_FRACTION
        ages = np.where(is_early, EARLY_AGE ** rng.random(batch_size), EARLY_AGE).astype(int)
        has_time = self._rows.sample_time_mask(rng, batch_size)
        lookahead = np.concatenate([self._sample_coarse(rows, rng), self._sample_observed(rows, rng)], axis=2)
        return self.build_batch(rows, ages * (kind >= FIRST_ROW_FRACTION), has_time, lookahead)

    def build_batch(
        self, rows: np.ndarray, ages: np.ndarray, has_time: np.ndarray, lookahead: np.ndarray
    ) -> DecoderBatch:
        """The arguments are those of `compute_states`."""
        states, covariates = self.compute_states(rows, ages, has_time, lookahead), self._covariates[rows]
        covariates[~has_time, self._rows.features.shape[1] :] = 0
        fields = (states[name].reshape(*states.shape, -1) for name in DecoderBatch._fields[:-1])
        tensors = (torch.from_numpy(np.moveaxis(array, 0, -1).copy()) for array in (*fields, covariates))
        return DecoderBatch(*(tensor.to(self._device) for tensor in tensors))

    def compute_states(
        self, rows: np.ndarray, ages: np.ndarray, has_time: np.ndarray, lookahead: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the (example, column) states after `rows`, as if decoding had begun `ages` rows earlier.

        Decoding never begins before a row's segment. Time features are 0 where `has_time` is False.
        `lookahead` is (example, column, input): the state's `coarse`, `observed` and `proximity`.
        """
        # The previous row is replayed too, since its prediction depends on `has_time`.
        checkpoints = np.where(ages < EARLY_AGE, -1, (rows - 1) // CHECKPOINT_ROWS - 1).clip(min=-1)
        first_rows = np.where(ages < EARLY_AGE, rows - ages, (checkpoints + 1) * CHECKPOINT_ROWS).clip(min=0)
        covariate_counts = self._rows.features.shape[1] + has_time * self._rows.time_features.shape[1]
        states = np.zeros((len(rows), len(self._tables.columns)), STATE)
        self._replay([checkpoints, first_rows, rows, covariate_counts], states, lookahead)
        return states

    def _replay(
        self, examples: list[np.ndarray], states: np.ndarray, lookahead: np.ndarray | None = None
    ) -> None:
        from tsdiff_runtime.engines.autoregressive.kernel.loops import replay_rows  # imports Numba

        tables, shape = self._tables, (*states.shape, SPAN_COUNT + 2)
        levels, steps = (
            np.zeros(gains.shape[1], np.float32) for gains in (tables.level_gains, tables.step_gains)
        )
        lookahead = prepare_array(np.zeros(1) if lookahead is None else lookahead, shape)
        arrays = *self._row_arrays, self._checkpoints, np.stack(examples, axis=1), lookahead, states
        replay_rows(tables, levels, steps, *arrays)

    def _sample_coarse(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        shifts = rng.choice([-2, -1, 1, 2], (len(rows), 1)) * (rng.random((len(rows), 1)) < SHIFTED_FRACTION)
        coarse = self._coarse[self._rows.get_neighbour_rows(rows, shifts)[:, 0]]
        normals = rng.standard_normal((*coarse.shape[:2], SPAN_COUNT + 2), np.float32)
        white, offset, log_scale = np.split(normals, [SPAN_COUNT, SPAN_COUNT + 1], 2)
        white /= np.sqrt([stop - start for start, stop in COARSE_SPANS], dtype=np.float32)
        offset *= OFFSET_ERROR * np.exp(
            0.7 * (log_scale + rng.standard_normal((len(rows), 1, 1), np.float32)) - 1
        )
        return coarse + self._noise * (white + offset)

    def _sample_observed(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        shape = len(rows), len(self._tables.columns)
        density, kind = rng.random((2, len(rows), 1))
        distance = rng.integers(1, 1 + LOOKAHEAD_ROWS, shape) * (rng.random(shape) < 0.5)
        distance *= kind >= OBSERVED_FRACTION / 2  # otherwise whole columns, as with driving inputs
        is_observed = (kind < OBSERVED_FRACTION) & (rng.random(shape) < density)
        is_observed &= distance <= self._rows.remaining[rows, None]
        values = self._rows.quantized[rows[:, None] + distance * is_observed, np.arange(shape[1])]
        return np.stack([values * is_observed, is_observed / (1 + distance)], 2).astype(np.float32)
