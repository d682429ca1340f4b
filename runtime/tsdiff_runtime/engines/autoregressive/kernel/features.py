"""A column's memory, and the features and forecasts that follow from it. Training runs the same code."""

import math
from typing import Any

import numpy as np

from tsdiff_runtime.engines.autoregressive.kernel.arithmetic import (
    clip_index,
    clip_scalar,
    compute_dot,
    compute_log,
)
from tsdiff_runtime.engines.autoregressive.kernel.constraints import evaluate_formula
from tsdiff_runtime.engines.autoregressive.kernel.jit import compile_function, compile_inline
from tsdiff_runtime.engines.autoregressive.kernel.layout import (
    AGE_DECAYS,
    AGE_FEATURES,
    BIN_COUNT,
    COARSE_SPANS,
    COLUMN_REGRESSORS,
    FIRST_BIN,
    HOLD_ROWS,
    LAG_COUNT,
    LANES,
    MEAN_DECAYS,
    RANK_FEATURES,
    ROW_FEATURES,
    SHARED_REGRESSORS,
    SPAN_COUNT,
    STEP_FEATURES,
    STEP_KNOTS,
    STEP_LOGISTICS,
    UNBOUNDED,
    VALUE_FEATURES,
    Tables,
)
from tsdiff_runtime.engines.autoregressive.kernel.vectors import (
    copy_sign,
    is_greater,
    load_vector,
    store_vector,
    sum_lanes,
    take_absolute,
)

MAX_FEATURE = 5.0  # standard deviations
MIN_AVERAGE = 1e-12  # a smaller moving average is flushed to 0, before it decays to a slow denormal number
COARSE_SCALE = 0.1  # of the logistic at the coarse sample, in standard deviations
SPAN_WEIGHTS = np.array([0.5, 0.2, 0.2, 0.1])  # in one estimate of the current row
SPAN_PRECISIONS = np.sqrt([stop - start for start, stop in COARSE_SPANS])
DECAYS = np.array(AGE_DECAYS)
AVERAGE_COUNT = len(MEAN_DECAYS)


@compile_inline
def wrap_step(column: Any, step: float) -> float:
    """Return a `step` between angles within half a period of 0. Other columns' steps are unchanged."""
    if column.period > 0:
        return step - column.period * np.floor((step + 0.25) / column.period + 0.5)
    return step


@compile_inline
def begin_value(state: Any, location: float, scale: float) -> None:
    """Move `state` to the next row."""
    state.previous, state.has_previous, state.is_known = state.value, state.ages[0], 0
    # The previous value on this row's scale, assuming that no drawn class changes.
    expected_scale = scale * (1 + state.class_excess)
    state.restandardized = (state.value - (location + state.class_offset)) / expected_scale
    state.location, state.scale, state.class_offset, state.class_excess = location, scale, 0, 0


@compile_function
def compute_history(column: Any, state: Any) -> None:
    """Compute all that depends only on the previous rows, and on `coarse`, `observed` and `proximity`."""
    history, steps, averages, has_previous = state.history, state.steps, state.averages, state.has_previous
    step_to_observed = wrap_step(column, np.float64(state.observed - state.previous)) * state.proximity
    per_step, coarse_level = has_previous / column.median_step, 0.0
    for feature in range(ROW_FEATURES):
        history[feature] = state.features[feature]
    history[9], history[14] = steps[1] != 0, state.proximity
    history[10], history[11] = averages[0, 1], averages[0, 2]
    history[12], history[13] = averages[1, 1], averages[1, 2]
    # Features 15 to 23 are drifts and distances, on a signed logarithmic scale.
    history[15], history[16] = steps[1] * per_step, steps[2] * per_step
    history[17], history[18] = 2 * averages[0, 0] * per_step, 4 * averages[1, 0] * per_step
    for span in range(SPAN_COUNT):
        precision = SPAN_PRECISIONS[span] * (has_previous / column.noise)
        # The first distance includes a jump of the location. The others show the residual's trend.
        previous = state.standardized if span else state.restandardized
        history[19 + span] = (state.coarse[span] - previous) * precision
        coarse_level += SPAN_WEIGHTS[span] * state.coarse[span]
    history[23] = step_to_observed * per_step
    drifts = load_vector(history, 15)
    store_vector(history, 15, copy_sign(compute_log(1.0 + take_absolute(drifts)), drifts))
    history[24] = 0.3 * math.log(np.float32(abs(steps[0] - steps[1]) / column.median_step + 0.003))
    history[25] = clip_scalar(coarse_level, -MAX_FEATURE, MAX_FEATURE)
    observed_level = (state.observed - state.location) / state.scale * state.proximity
    history[26] = clip_scalar(np.float64(observed_level), -MAX_FEATURE, MAX_FEATURE)

    for feature in range(AGE_FEATURES):
        state.age_features[feature] = 1 - state.ages[feature]
    state.shared_regressors[0], state.shared_regressors[1] = steps[0], state.centred
    for average in range(AVERAGE_COUNT):
        state.shared_regressors[2 + average] = averages[average, 0]
    hold_logits = column.hold_logits[1 if state.has_changed else 0]
    state.hold_logit = hold_logits[clip_index(np.float64(state.hold_rows), HOLD_ROWS)] * has_previous
    per_column = state.column_regressors
    per_column[0], per_column[1], per_column[2] = steps[1], averages[0, 0], averages[1, 0]
    per_column[3], per_column[4] = state.predicted - state.previous, has_previous
    state.forecasts[0], state.forecasts[3] = steps[0], step_to_observed
    # Along a historian's linear interpolation the steps differ only by rounding, which their mean removes.
    mean_step = np.float64(steps[0])
    for lag in range(1, LAG_COUNT):
        mean_step += clip_scalar(np.float64(steps[lag] - steps[0]), -1.0, 1.0) * (1 / LAG_COUNT)
    for logistic in range(STEP_LOGISTICS):
        state.anchors[logistic], state.scales[logistic] = state.previous, column.step_scales[logistic]
    state.anchors[0] = state.previous + mean_step


@compile_inline
def gather_regressors(states: np.ndarray, step_regressors: np.ndarray) -> None:
    """Copy the shared regressors of all (column,) `states`, after `compute_history`."""
    for kind in range(SHARED_REGRESSORS):
        for index in range(states.shape[0]):
            step_regressors[kind * states.shape[0] + index] = states[index].shared_regressors[kind]


@compile_inline
def predict_value(
    tables: Tables,
    states: np.ndarray,
    index: int,
    covariate_count: int,
    level_regressors: np.ndarray,
    step_regressors: np.ndarray,
) -> None:
    """Compute the forecasts of column `index` that depend on the earlier columns of its row."""
    column, state = tables.columns[index], states[index]
    if column.formula < 0:
        count = covariate_count + index * VALUE_FEATURES
        level = compute_dot(tables.level_gains[index], level_regressors, count)
        predicted: float = np.float64(state.location + state.scale * level)
    else:
        constraint = tables.constraints[column.formula]
        physical = evaluate_formula(
            constraint, tables.terms, tables.columns, tables.constants, states, level_regressors
        )
        predicted = clip_scalar((physical - column.origin) / column.step, -UNBOUNDED, UNBOUNDED)
    change = predicted - state.predicted
    state.column_regressors[COLUMN_REGRESSORS - 1] = change
    count = SHARED_REGRESSORS * states.shape[0] + index
    regression = compute_dot(tables.step_gains[index], step_regressors, count)
    for regressor in range(COLUMN_REGRESSORS):
        regression += column.column_gains[regressor] * state.column_regressors[regressor]
    state.predicted, state.forecasts[1], state.forecasts[2] = predicted, regression, change
    state.anchors[STEP_LOGISTICS], state.scales[STEP_LOGISTICS] = predicted, column.median_residual
    state.anchors[STEP_LOGISTICS + 1] = state.location + state.scale * state.coarse[0]
    state.scales[STEP_LOGISTICS + 1] = COARSE_SCALE * state.scale


@compile_inline
def find_bin(column: Any, value: float) -> int:
    """Return the last bin that starts below `value`, or the first bin."""
    is_above = is_greater(value, load_vector(column.bin_starts, 0))
    return clip_index(
        sum_lanes(is_above + is_greater(value, load_vector(column.bin_starts, LANES))) - 1.0, BIN_COUNT
    )


@compile_function
def advance_memory(column: Any, state: Any, value: float) -> None:
    """Encode the current row's `value`, and add it to the memory."""
    features, step = (
        state.features,
        wrap_step(column, np.float64(value - state.previous)) * state.has_previous,
    )
    state.value, state.is_known, state.centred = value, 1, value - state.location
    state.standardized = state.centred / state.scale
    features[0] = clip_scalar(np.float64(state.standardized), -MAX_FEATURE, MAX_FEATURE)
    knot = find_bin(column, value)
    distance, width = value - column.bin_starts[knot], column.bin_widths[FIRST_BIN + knot]
    fraction = np.float32(clip_scalar(np.float64(distance / width), 0.0, 1.0) if width > 0 else 0.0)
    for feature in range(RANK_FEATURES):
        left, right = column.rank_features[knot, feature], column.rank_features[knot + 1, feature]
        features[1 + feature] = left + fraction * (right - left)
    size = abs(step)
    knot = clip_index(sum_lanes(is_greater(size, load_vector(column.step_knots, 0))) - 1.0, STEP_KNOTS - 1)
    start, stop = column.step_knots[knot], column.step_knots[knot + 1]
    fraction = np.float32(clip_scalar((size - start) / (stop - start), 0.0, 1.0))
    for feature in range(STEP_FEATURES):
        left, right = column.step_features[knot, feature], column.step_features[knot + 1, feature]
        features[VALUE_FEATURES + feature] = left + fraction * (right - left)
    features[VALUE_FEATURES] = math.copysign(features[VALUE_FEATURES], np.float32(step))

    for lag in range(LAG_COUNT - 1, 0, -1):
        state.steps[lag] = state.steps[lag - 1]
    state.steps[0] = step
    if step:
        state.hold_rows, state.has_changed = 0, 1
    else:
        state.hold_rows += state.has_previous
    for average in range(AVERAGE_COUNT):
        decay = DECAYS[1 + average]
        for feature in range(STEP_FEATURES):
            latest = np.float64(features[VALUE_FEATURES + feature]) if feature else step
            mean = decay * state.averages[average, feature] + (1 - decay) * latest
            state.averages[average, feature] = mean if abs(mean) > MIN_AVERAGE else 0.0
    for feature in range(AGE_FEATURES):
        state.ages[feature] = DECAYS[feature] * state.ages[feature] + (1 - DECAYS[feature])


@compile_inline
def record_value(
    tables: Tables,
    states: np.ndarray,
    index: int,
    value: float,
    covariate_count: int,
    level_regressors: np.ndarray,
    step_regressors: np.ndarray,
) -> None:
    """Give column `index` its `value`, and pass it on to the later columns of the row."""
    column, state, column_count = tables.columns[index], states[index], states.shape[0]
    advance_memory(column, state, value)
    for feature in range(VALUE_FEATURES):
        level_regressors[covariate_count + index * VALUE_FEATURES + feature] = state.features[feature]
    step_regressors[SHARED_REGRESSORS * column_count + index] = state.steps[0]
    if column.first_class >= 0:
        level = column.first_class + clip_index(np.float64(value), column.level_count)
        for later in range(index + 1, column_count):
            other, offset, factor = (
                states[later],
                tables.class_offsets[level, later],
                tables.class_scales[level, later],
            )
            other.location, other.class_offset = other.location + offset, other.class_offset + offset
            other.scale, other.class_excess = other.scale * factor, (1 + other.class_excess) * factor - 1
