"""The decoder that runs in the compiled kernel. Numba is imported when the first one is created."""

from pathlib import Path
from typing import Any

import numpy as np

from tsdiff_runtime.bundle.autoregressive import LOOKAHEAD_ROWS
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.autoregressive.decoder.interface import BlockDecoder, DecoderInputs
from tsdiff_runtime.engines.autoregressive.decoder.tables import allocate_aligned, build_tables, pack_layers
from tsdiff_runtime.engines.autoregressive.kernel import layout
from tsdiff_runtime.engines.autoregressive.kernel.layout import LANES, Workspace, pad_to_lanes
from tsdiff_runtime.graphs import Arrays

# Results per kernel call. They share every weight that is loaded, and their states stay in a core's cache.
TILE_RESULTS = 16


class CompiledDecoder(BlockDecoder):
    min_group_size = 4  # the results that `apply_layer` takes at a time

    def __init__(self, metadata: ModelMetadata, weights: Arrays) -> None:
        """`weights` must pass `check_weights`. The kernel is compiled now, unless it is in the cache."""
        from tsdiff_runtime.engines.autoregressive.kernel.loops import decode_rows

        self._run_kernel: Any = decode_rows
        self._tables, self._layers = build_tables(metadata, weights), pack_layers(weights)
        self._column_count, self._column_width, self._trunk_width = weights["trunk_weight"].shape
        self._covariate_count = weights["covariate_gain"].shape[1]
        hidden_size = max(self._column_width, self._trunk_width)
        sizes = (
            self._tables.level_gains.shape[1],
            self._tables.step_gains.shape[1],
            weights["first_weight"].shape[1] + LANES,
            self._trunk_width + self._column_count * layout.ROW_FEATURES + layout.HISTORY_FEATURES + LANES,
            hidden_size,
            hidden_size,
            layout.LOGITS + layout.COMPONENT_LANES,
        )
        self._workspace_sizes = [pad_to_lanes(size) for size in sizes]
        zeros = np.zeros((1, LOOKAHEAD_ROWS, self._column_count), np.float32)
        covariates = np.zeros((1, LOOKAHEAD_ROWS, self._covariate_count), np.float32)
        inputs = DecoderInputs(zeros, None, zeros[None], covariates, zeros, zeros, zeros[..., 0])
        self.decode_rows(self.create_memory(1), inputs, range(0))

    @property
    def cache_path(self) -> Path | None:
        """The file with the kernel's machine code, or None if it could not be stored."""
        return self._run_kernel.stats.cache_path

    def create_memory(self, result_count: int) -> np.ndarray:
        return np.zeros((result_count, self._column_count), layout.STATE)

    def decode_rows(self, memory: np.ndarray, inputs: DecoderInputs, rows: range) -> np.ndarray:
        values = np.full((len(memory), len(rows), self._column_count), np.nan, np.float32)
        self._fill_rows(memory, inputs, rows, values, values)  # nothing is scored
        return values

    def score_rows(
        self, memory: np.ndarray, inputs: DecoderInputs, rows: range, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and their log-probabilities, by teacher forcing with `targets`.

        All three are (result, row, column), for `rows` only. A target that is NaN is sampled. Neither it nor
        an observed value has a log-probability, which is then NaN.
        """
        values = prepare_array(targets, (len(memory), len(rows), self._column_count)).copy()
        log_probabilities = np.full_like(values, np.nan)
        self._fill_rows(memory, inputs, rows, values, log_probabilities)
        return values, log_probabilities

    def _fill_rows(
        self, memory: np.ndarray, inputs: DecoderInputs, rows: range, values: np.ndarray, scores: np.ndarray
    ) -> None:
        result_count, row_count, _ = shape = len(memory), inputs.coarse.shape[1], self._column_count
        if rows.start < 0 or rows.stop + LOOKAHEAD_ROWS > row_count or memory.shape != shape[::2]:
            raise ValueError(
                f"`rows` is {rows} and `memory.shape` is {memory.shape}, expected rows from 0 to "
                f"{row_count - LOOKAHEAD_ROWS} and {self._column_count} columns"
            )
        coarse = prepare_array(inputs.coarse, shape)
        arrays = (
            memory,
            coarse,
            coarse[:, :0].copy() if inputs.observed is None else prepare_array(inputs.observed, shape),
            prepare_array(inputs.uniforms, (result_count, 2, *shape[1:])),
            prepare_array(inputs.covariates, (*shape[:2], self._covariate_count)),
            prepare_array(inputs.location, shape),
            prepare_array(inputs.scale, shape),
            prepare_array(inputs.resets, shape[:2], np.bool_),
        )
        model = self._tables, self._layers, self._trunk_width, self._column_width
        mixtures = np.zeros(1, layout.MIXTURE)
        for start in range(0, result_count, TILE_RESULTS):
            tile = slice(start, start + TILE_RESULTS)
            workspace = self._create_workspace(len(memory[tile]))
            tiles = (array[tile] for array in arrays)
            self._run_kernel(*model, workspace, mixtures, *tiles, rows.start, values[tile], scores[tile])

    def _create_workspace(self, result_count: int) -> Workspace:
        buffer, arrays = allocate_aligned(result_count * sum(self._workspace_sizes)), []
        for size in self._workspace_sizes:
            arrays.append(buffer[: result_count * size].reshape(result_count, size))
            buffer = buffer[result_count * size :]
        return Workspace(*arrays)


def prepare_array(array: np.ndarray, shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """Return `array` broadcast to `shape`, contiguous and writable, so that the kernel has one signature."""
    if array.shape == shape and array.dtype == dtype and array.flags.carray:
        return array
    prepared: np.ndarray = np.empty(shape, dtype)
    prepared[...] = array
    return prepared
