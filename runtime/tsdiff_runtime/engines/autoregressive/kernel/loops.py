"""The kernel's entry points: decode rows for a group of results, and replay real rows for training."""

from typing import Any

import numpy as np

from tsdiff_runtime.bundle.autoregressive import LOOKAHEAD_ROWS
from tsdiff_runtime.engines.autoregressive.kernel.arithmetic import apply_layer, apply_silu
from tsdiff_runtime.engines.autoregressive.kernel.constraints import find_allowed_values
from tsdiff_runtime.engines.autoregressive.kernel.features import (
    begin_value,
    compute_history,
    gather_regressors,
    predict_value,
    record_value,
)
from tsdiff_runtime.engines.autoregressive.kernel.jit import compile_entry_point, compile_inline
from tsdiff_runtime.engines.autoregressive.kernel.layout import (
    AGE_FEATURES,
    COARSE_SPANS,
    HISTORY_FEATURES,
    LANES,
    OUTPUT_COUNT,
    ROW_FEATURES,
    SPAN_COUNT,
    Tables,
    Workspace,
)
from tsdiff_runtime.engines.autoregressive.kernel.mixture import build_mixture, sample_value, score_value
from tsdiff_runtime.engines.autoregressive.kernel.vectors import clear_record, load_vector, store_vector

SPAN_BOUNDS = np.array(COARSE_SPANS)


@compile_inline
def read_lookahead(state: Any, coarse: np.ndarray, observed: np.ndarray, row: int, index: int) -> None:
    """Set the inputs of `state` from (row, column) arrays. `observed` has no rows if nothing is observed."""
    for span in range(SPAN_COUNT):
        start, stop, total = SPAN_BOUNDS[span, 0], SPAN_BOUNDS[span, 1], np.float32(0)
        for offset in range(start, stop):
            total += coarse[row + offset, index]
        state.coarse[span] = total / np.float32(stop - start)
    value, proximity = np.float32(0), 0.0
    for distance in range(LOOKAHEAD_ROWS if observed.shape[0] else -1, -1, -1):
        upcoming = observed[row + distance, index]
        if upcoming == upcoming:
            value, proximity = upcoming, 1 / (1 + distance)
    state.observed, state.proximity = value, proximity
    if proximity == 1:
        state.value, state.is_known = value, 1


@compile_inline
def copy_history(state: Any, inputs: np.ndarray, start: int) -> None:
    """Copy whole vectors, so a few values beyond the features are overwritten too."""
    for lane in range(0, HISTORY_FEATURES, LANES):
        store_vector(inputs, start + lane, load_vector(state.history, lane))


@compile_inline
def apply_block(
    weights: np.ndarray,
    offset: int,
    inputs: np.ndarray,
    input_count: int,
    workspace: Workspace,
    width: int,
    outputs: np.ndarray,
) -> int:
    """Apply a layer and a residual layer, each with a SiLU, and return the offset of the next weights."""
    hidden, residual = workspace.hidden, workspace.residual
    offset = apply_layer(weights, offset, inputs, input_count, hidden, width)
    apply_silu(hidden, width, hidden, np.float32(0), hidden)
    offset = apply_layer(weights, offset, hidden, width, residual, width)
    apply_silu(residual, width, hidden, np.float32(1), outputs)
    return offset


@compile_entry_point
def decode_rows(
    tables: Tables,
    weights: np.ndarray,
    trunk_width: int,
    column_width: int,
    workspace: Workspace,
    mixtures: np.ndarray,
    memory: np.ndarray,
    coarse: np.ndarray,
    observed: np.ndarray,
    uniforms: np.ndarray,
    covariates: np.ndarray,
    location: np.ndarray,
    scale: np.ndarray,
    resets: np.ndarray,
    first_row: int,
    values: np.ndarray,
    log_probabilities: np.ndarray,
) -> None:
    """Decode the rows of the inputs from `first_row` on, and advance the (result, column) `memory`.

    `values` and `log_probabilities` are (result, row, column). A value that is NaN is replaced by the
    observed one or by a draw. Any other value is kept, and scored unless it is observed.
    """
    result_count, row_count, column_count = values.shape
    covariate_count, mixture, column_inputs = covariates.shape[2], mixtures[0], workspace.column_inputs
    first_covariate = column_count * HISTORY_FEATURES
    # Not literals, for each of which Numba would compile another copy of the function that takes it.
    first_layer, output_count = int(np.int64(0)), int(np.int64(OUTPUT_COUNT))
    for position in range(row_count):
        row = first_row + position
        for result in range(result_count):
            states, trunk_inputs = memory[result], workspace.trunk_inputs[result]
            for index in range(column_count):
                state = states[index]
                if resets[result, row]:
                    clear_record(state)
                begin_value(state, location[result, row, index], scale[result, row, index])
                read_lookahead(state, coarse[result], observed[result], row, index)
                compute_history(tables.columns[index], state)
                copy_history(state, trunk_inputs, index * HISTORY_FEATURES)
            gather_regressors(states, workspace.step_regressors[result])
            for index in range(covariate_count):
                trunk_inputs[first_covariate + index] = covariates[result, row, index]
                workspace.level_regressors[result, index] = covariates[result, row, index]
            for index in range(AGE_FEATURES):
                trunk_inputs[first_covariate + covariate_count + index] = states[0].age_features[index]
        count = first_covariate + covariate_count + AGE_FEATURES
        offset = apply_block(
            weights, first_layer, workspace.trunk_inputs, count, workspace, trunk_width, column_inputs
        )

        for index in range(column_count):
            column, start = tables.columns[index], trunk_width + index * ROW_FEATURES
            for result in range(result_count):
                copy_history(memory[result, index], column_inputs[result], start)
            count, hidden = start + HISTORY_FEATURES, workspace.hidden
            offset = apply_block(weights, offset, column_inputs, count, workspace, column_width, hidden)
            offset = apply_layer(weights, offset, hidden, column_width, workspace.outputs, output_count)
            for result in range(result_count):
                states, state, value = memory[result], memory[result, index], values[result, position, index]
                levels, steps = workspace.level_regressors[result], workspace.step_regressors[result]
                predict_value(tables, states, index, covariate_count, levels, steps)
                if state.is_known:
                    value = state.value
                else:
                    build_mixture(column, state, workspace.outputs[result], mixture)
                    if value == value:
                        log_probabilities[result, position, index] = score_value(
                            column, state, mixture, value
                        )
                    else:
                        allowed = find_allowed_values(tables, states, index, levels)
                        draws = (
                            np.float64(uniforms[result, 0, row, index]),
                            np.float64(uniforms[result, 1, row, index]),
                        )
                        value = sample_value(column, state, mixture, allowed, draws[0], draws[1])
                values[result, position, index] = value
                record_value(tables, states, index, value, covariate_count, levels, steps)
                for feature in range(ROW_FEATURES):
                    column_inputs[result, start + feature] = state.features[feature]


@compile_entry_point
def replay_rows(
    tables: Tables,
    levels: np.ndarray,
    steps: np.ndarray,
    values: np.ndarray,
    covariates: np.ndarray,
    location: np.ndarray,
    scale: np.ndarray,
    resets: np.ndarray,
    checkpoints: np.ndarray,
    examples: np.ndarray,
    lookahead: np.ndarray,
    memory: np.ndarray,
) -> None:
    """Write to the (example, column) `memory` the states after real rows, without running the network.

    `levels` and `steps` hold the regressors. The next five arrays are indexed by row. An example is the
    index of the checkpoint to start from, or −1; its first row; its last row; and the number of leading
    covariates that are known. `lookahead` is (example, column, input): for the last row, `coarse`,
    `observed` and `proximity`.
    """
    column_count, covariate_count = values.shape[1], covariates.shape[1]
    for example in range(examples.shape[0]):
        checkpoint, first_row, last_row = examples[example, 0], examples[example, 1], examples[example, 2]
        states = memory[example]
        for index in range(column_count if checkpoint >= 0 else 0):
            states[index] = checkpoints[checkpoint, index]
        for row in range(first_row, last_row + 1):
            for index in range(column_count):
                state = states[index]
                if resets[row] or (row == first_row and checkpoint < 0):
                    clear_record(state)
                begin_value(state, location[row, index], scale[row, index])
                if row == last_row:
                    for span in range(SPAN_COUNT):
                        state.coarse[span] = lookahead[example, index, span]
                    state.observed = lookahead[example, index, SPAN_COUNT]
                    state.proximity = lookahead[example, index, SPAN_COUNT + 1]
                    compute_history(tables.columns[index], state)
            is_predicted = row >= last_row - 1  # the memory keeps only the last prediction
            if is_predicted:
                gather_regressors(states, steps)
                for index in range(covariate_count):
                    levels[index] = covariates[row, index] * (index < examples[example, 3])
            for index in range(column_count):
                if is_predicted:
                    predict_value(tables, states, index, covariate_count, levels, steps)
                record_value(tables, states, index, values[row, index], covariate_count, levels, steps)
