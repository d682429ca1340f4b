"""The decoder of a format 2 bundle: an ONNX graph that samples one row. The names are stored in bundles."""

import numpy as np

from tsdiff_runtime.bundle.autoregressive import LOOKAHEAD_ROWS
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.autoregressive.decoder.interface import (
    BlockDecoder,
    DecoderInputs,
    count_covariates,
)
from tsdiff_runtime.engines.autoregressive.kernel.layout import COARSE_SPANS, UNIFORM_MARGIN
from tsdiff_runtime.errors import check_field
from tsdiff_runtime.graphs import Graph, RunGraph

MEMORY, NEXT_MEMORY = "memory", "next_memory"  # per column, with the last quantized value first
STEP_INPUTS = "cues"  # per column, from `_build_step_inputs`
COVARIATES = "setting"
MEMORY_SIZE, STEP_INPUT_SIZE = 24, 9
# The batch size is padded to a multiple of this. A CPU then uses the same vector instructions for every
# result, so that none depends on its position by even a rounding error, which sampling would amplify.
BATCH_ALIGNMENT = 16


def check_decoder_graph(graph: Graph, metadata: ModelMetadata) -> None:
    """Raise ValueError unless `graph` has the shapes that `metadata` implies."""
    assert metadata.plant is not None
    column_count = len(metadata.plant.columns)
    inputs = {
        MEMORY: (column_count, MEMORY_SIZE),
        STEP_INPUTS: (column_count, STEP_INPUT_SIZE),
        COVARIATES: (count_covariates(metadata),),
    }
    shapes, expected = (graph.inputs, graph.outputs), (inputs, {NEXT_MEMORY: inputs[MEMORY]})
    check_field(shapes == expected, "decoder.onnx", shapes, f"the inputs and outputs {expected}")


class GraphDecoder(BlockDecoder):
    """Every column's location and scale are constants of the graph."""

    min_group_size = BATCH_ALIGNMENT

    def __init__(self, graph: Graph, run_graph: RunGraph) -> None:
        self._memory_shape, self._run_graph = graph.inputs[MEMORY], run_graph

    def create_memory(self, result_count: int) -> np.ndarray:
        batch_size = -(-result_count // BATCH_ALIGNMENT) * BATCH_ALIGNMENT
        return np.zeros((batch_size, *self._memory_shape), np.float32)

    def decode_rows(self, memory: np.ndarray, inputs: DecoderInputs, rows: range) -> np.ndarray:
        def to_row_major(array: np.ndarray) -> np.ndarray:
            selected = array[:, rows.start : rows.stop + LOOKAHEAD_ROWS].swapaxes(0, 1)
            padded = np.zeros((len(selected), len(memory), *array.shape[2:]), np.float32)
            padded[:, : len(array)] = selected
            return padded

        step_inputs = _build_step_inputs(
            to_row_major(inputs.coarse),
            None if inputs.observed is None else to_row_major(inputs.observed),
            *map(to_row_major, inputs.uniforms.swapaxes(0, 1)),
        )
        covariates, resets = to_row_major(inputs.covariates), to_row_major(inputs.resets) > 0
        values = np.empty((len(inputs.coarse), len(rows), memory.shape[1]), np.float32)
        for row in range(len(rows)):
            memory[resets[row]] = 0
            arrays = {MEMORY: memory, STEP_INPUTS: step_inputs[row], COVARIATES: covariates[row]}
            memory[:] = self._run_graph(arrays)[NEXT_MEMORY]
            values[:, row] = memory[: len(values), :, 0]
        return values


def _build_step_inputs(
    coarse: np.ndarray, observed: np.ndarray | None, component_draws: np.ndarray, value_draws: np.ndarray
) -> np.ndarray:
    """Return (row, batch, column, input) from (row, batch, column) arrays, without their lookahead rows.

    The inputs are the means of `coarse` over `COARSE_SPANS`; the next `observed` value and its proximity,
    1 / (1 + the rows until it), or 0 and 0 if it is beyond the lookahead; the uniform draw that selects a
    mixture component; and the one for the value within it, followed by its logit.
    """
    row_count = len(coarse) - LOOKAHEAD_ROWS
    component, value = (
        draws[:row_count].clip(UNIFORM_MARGIN, 1 - UNIFORM_MARGIN) for draws in (component_draws, value_draws)
    )
    parts = [
        *(
            sum(coarse[offset : offset + row_count] for offset in range(start, stop)) / (stop - start)
            for start, stop in COARSE_SPANS
        ),
        *((0, 0) if observed is None else (part[:row_count] for part in _find_next_observed(observed))),
        *(component, value, np.log(value / (1 - value))),
    ]
    inputs = np.empty((*component.shape, STEP_INPUT_SIZE), np.float32)
    for index, part in enumerate(parts):
        inputs[..., index] = part
    return inputs


def _find_next_observed(observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = np.arange(len(observed))[:, None, None]
    next_rows = np.minimum.accumulate(np.where(np.isnan(observed), 2 * len(rows), rows)[::-1])[::-1]
    is_near = next_rows - rows <= LOOKAHEAD_ROWS
    values = np.take_along_axis(observed, next_rows.clip(max=len(rows) - 1), 0)
    return np.where(is_near, values, 0), is_near / (1 + next_rows - rows)
