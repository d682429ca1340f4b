"""The mixture distribution of a value: sample it under the constraints, or score a given value."""

import math
from typing import Any

import numpy as np

from tsdiff_runtime.engines.autoregressive.kernel.arithmetic import clip_scalar, compute_exp
from tsdiff_runtime.engines.autoregressive.kernel.features import find_bin, wrap_step
from tsdiff_runtime.engines.autoregressive.kernel.jit import compile_function
from tsdiff_runtime.engines.autoregressive.kernel.layout import (
    BLEND_COUNT,
    COARSE_DECADES,
    COMPONENT_COUNT,
    COMPONENT_LANES,
    FIRST_BIN,
    FIRST_ROW_PENALTY,
    FORECAST_COUNT,
    LANES,
    LOG_WIDTHS,
    LOGISTIC_COUNT,
    LOGITS,
    MAX_LOG_WIDTH,
    MIN_WIDTH,
    OFFSETS,
    SHARPNESS,
    SHIFT,
    STEP_LOGISTICS,
    UNBOUNDED,
    UNIFORM_MARGIN,
)
from tsdiff_runtime.engines.autoregressive.kernel.vectors import (
    broadcast_scalar,
    find_largest_lane,
    is_equal,
    is_greater,
    load_vector,
    multiply_add,
    round_down,
    round_nearest,
    select_lanes,
    store_vector,
    sum_lanes,
    take_absolute,
    take_maximum,
    take_minimum,
)

VIOLATION_PENALTY = 100.0  # on the logit of a component whose value violates a constraint
MIN_PROBABILITY = 1e-300
RESOLUTIONS = 10.0 ** np.arange(1, 1 + COARSE_DECADES)


@compile_function
def build_mixture(column: Any, state: Any, outputs: np.ndarray, mixture: Any) -> None:
    """Fill `mixture` with the logits, centres and widths that the network's `outputs` give.

    Gains are signed squares of the outputs, so that a blend's weight can be exactly 0 over a range.
    """
    centres, widths = mixture.centres, mixture.widths
    log_widths = take_minimum(take_maximum(load_vector(outputs, LOG_WIDTHS), -MAX_LOG_WIDTH), MAX_LOG_WIDTH)
    store_vector(widths, 1, compute_exp(log_widths))
    centres[0] = state.previous
    for logistic in range(LOGISTIC_COUNT):
        root, scale = outputs[OFFSETS + logistic], state.scales[logistic]
        movement = root * (abs(root) + np.float32(1)) * scale
        for forecast in range(FORECAST_COUNT if 0 < logistic <= BLEND_COUNT else 0):
            root = outputs[forecast * BLEND_COUNT + logistic - 1]
            movement += root * abs(root) * state.forecasts[forecast]
        centres[1 + logistic] = state.anchors[logistic] + movement
        widths[1 + logistic] = widths[1 + logistic] * scale + np.float32(MIN_WIDTH)
    # A bin's penalty is the likelihood of the coarse sample under its noise, which keeps a jump near it.
    sharpness = outputs[SHARPNESS] * abs(outputs[SHARPNESS])
    target = sharpness * state.coarse[0] + column.noise * outputs[SHIFT] * (abs(outputs[SHIFT]) + 1)
    # The bins are fitted to all rows. Where the scale is below the pooled one, a wider bin is penalised too.
    inverse_scale = 1 / state.scale
    excess = np.float32(max(1 - (state.scale / column.deviation) ** 2, 0.0) / 2)
    for lane in range(0, COMPONENT_LANES, LANES):
        width = load_vector(column.bin_widths, lane) * inverse_scale
        distance = (load_vector(column.bin_centres, lane) - state.location) * (
            inverse_scale * sharpness
        ) - target
        penalty = distance * distance / multiply_add(width * width, 1 / 6, 2 * column.noise * column.noise)
        penalty = multiply_add((width - inverse_scale) * (width - inverse_scale), excess, penalty)
        store_vector(
            mixture.weights, lane, load_vector(outputs, LOGITS + lane) - select_lanes(width, penalty, 0.0)
        )
    mixture.weights[0] += state.hold_logit
    for component in range(0 if state.has_previous else 1 + STEP_LOGISTICS):
        mixture.weights[component] -= FIRST_ROW_PENALTY


@compile_function
def normalize_weights(mixture: Any) -> float:
    """Replace the logits with weights of at most 1, and return their sum."""
    largest, total = broadcast_scalar(-np.inf), broadcast_scalar(0.0)
    for lane in range(0, COMPONENT_LANES, LANES):
        largest = take_maximum(load_vector(mixture.weights, lane), largest)
    largest_logit = find_largest_lane(largest)
    for lane in range(0, COMPONENT_LANES, LANES):
        weights = compute_exp(load_vector(mixture.weights, lane) - largest_logit)
        store_vector(mixture.weights, lane, weights)
        total = total + weights
    return sum_lanes(total)


@compile_function
def sample_value(
    column: Any,
    state: Any,
    mixture: Any,
    allowed: tuple[float, float, float, float],
    component_draw: float,
    value_draw: float,
) -> float:
    """Return a draw from `mixture`, given two uniform draws and the result of `find_allowed_values`.

    A component whose value is not allowed is rejected, since clipping would put a point mass on the bound.
    """
    low, high, replaced, replacement = allowed
    value_draw = clip_scalar(value_draw, UNIFORM_MARGIN, 1 - UNIFORM_MARGIN)
    logistic_draw = math.log(np.float32(value_draw / (1 - value_draw)))
    previous = np.float64(state.previous) if state.has_previous else -UNBOUNDED
    ceiling = column.restart if previous >= column.ceiling else column.ceiling
    for lane in range(0, COMPONENT_LANES, LANES):
        candidates = select_lanes(
            load_vector(column.bin_widths, lane),
            multiply_add(
                load_vector(column.bin_spans, lane), value_draw - 0.5, load_vector(column.bin_centres, lane)
            ),
            multiply_add(
                load_vector(mixture.widths, lane), logistic_draw, load_vector(mixture.centres, lane)
            ),
        )
        rounded = round_nearest(candidates)
        for decade in range(COARSE_DECADES if column.decade_starts[0] < UNBOUNDED else 0):
            is_coarser = is_greater(take_absolute(candidates), column.decade_starts[decade] - 0.5)
            coarser = round_nearest(candidates / RESOLUTIONS[decade]) * RESOLUTIONS[decade]
            rounded = select_lanes(is_coarser, coarser, rounded)
        if column.period > 0:
            rounded = rounded - column.period * round_down((rounded + 0.25) / column.period + 0.5)
        values = take_minimum(take_maximum(rounded, low), high)
        values = select_lanes(is_greater(values, column.restart), take_maximum(values, previous), values)
        values = take_minimum(take_maximum(take_minimum(values, ceiling), column.low), column.high)
        values = select_lanes(is_greater(values, column.floor - 0.5), values, column.blank)
        values = select_lanes(
            is_equal(values, replaced) + (1.0 if replaced == np.inf else 0.0), replacement, values
        )
        store_vector(mixture.values, lane, values)
        violations = take_minimum(take_absolute(rounded - values), 1.0)
        store_vector(
            mixture.weights, lane, load_vector(mixture.weights, lane) - VIOLATION_PENALTY * violations
        )
    remaining = normalize_weights(mixture) * clip_scalar(component_draw, UNIFORM_MARGIN, 1 - UNIFORM_MARGIN)
    for component in range(COMPONENT_COUNT):
        remaining -= mixture.weights[component]
        if remaining <= 0:
            return mixture.values[component]
    return np.nan


@compile_function
def score_value(column: Any, state: Any, mixture: Any, value: float) -> float:
    """Return the log-probability of `value` under `mixture`, without the constraints, as training has it."""
    total, weights, resolution = normalize_weights(mixture), mixture.weights, 1.0
    for decade in range(COARSE_DECADES):
        if abs(value) > column.decade_starts[decade] - 0.5:
            resolution = RESOLUTIONS[decade]
    probability = np.float64(weights[0]) if value == state.previous else 0.0
    for component in range(1, FIRST_BIN):
        distance = abs(wrap_step(column, np.float64(value - mixture.centres[component])))
        inverse_width = 1.0 / mixture.widths[component]
        near = math.exp((distance - resolution / 2) * inverse_width)
        far = math.exp(-(distance + resolution / 2) * inverse_width)
        probability += (
            weights[component] * -math.expm1(-resolution * inverse_width) / ((1 + near) * (1 + far))
        )
    index = find_bin(column, value)
    width = np.float64(column.bin_widths[FIRST_BIN + index])
    if 0 < value - column.bin_starts[index] < width:
        probability += weights[FIRST_BIN + index] * clip_scalar(resolution / width, 0.0, 1.0)
    return math.log(probability / total + MIN_PROBABILITY)
