"""Elementary functions and dense layers on vectors."""

import math

import numpy as np

from tsdiff_runtime.engines.autoregressive.kernel.jit import compile_function, compile_inline
from tsdiff_runtime.engines.autoregressive.kernel.layout import LANES
from tsdiff_runtime.engines.autoregressive.kernel.vectors import (
    Vector,
    broadcast_scalar,
    compute_power_of_two,
    extract_exponent,
    load_scalar,
    load_vector,
    multiply_add,
    round_nearest,
    store_vector,
    sum_lanes,
    take_maximum,
    take_minimum,
)

LOG_2 = math.log(2)
MAX_EXPONENT = 40.0  # of e. Its negative gives numbers whose products are not denormal, which would be slow


@compile_inline
def clip_index(index: float, count: int) -> int:
    """Return `index` within 0..count − 1. NaN gives 0."""
    if not index > 0:
        return 0
    return int(index) if index < count else count - 1


@compile_inline
def clip_scalar(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value


@compile_inline
def compute_exp(x: Vector) -> Vector:
    """Return e^x by a Taylor series, for `x` clipped to ±`MAX_EXPONENT`."""
    x = take_minimum(take_maximum(x, -MAX_EXPONENT), MAX_EXPONENT)
    exponent = round_nearest(x * (1 / LOG_2))
    rest = multiply_add(exponent, -LOG_2, x)
    series = multiply_add(multiply_add(multiply_add(rest, 1 / 720, 1 / 120), rest, 1 / 24), rest, 1 / 6)
    series = multiply_add(multiply_add(multiply_add(series, rest, 0.5), rest, 1.0), rest, 1.0)
    return series * compute_power_of_two(exponent)


@compile_inline
def compute_log(x: Vector) -> Vector:
    """Return the logarithm of a positive `x`, by the series of the inverse hyperbolic tangent."""
    exponent = extract_exponent(x)
    mantissa = x * compute_power_of_two(0.0 - exponent)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = multiply_add(multiply_add(multiply_add(square, 2 / 7, 2 / 5), square, 2 / 3), square, 2.0)
    return multiply_add(exponent, LOG_2, series * ratio)


@compile_inline
def compute_dot(gains: np.ndarray, regressors: np.ndarray, count: int) -> float:
    """Return the dot product of the first `count` values. `gains` must be 0 from there to a whole vector."""
    total = broadcast_scalar(0.0)
    for index in range(0, count, LANES):
        total = multiply_add(load_vector(gains, index), load_vector(regressors, index), total)
    return sum_lanes(total)


@compile_function
def apply_silu(
    inputs: np.ndarray, count: int, base: np.ndarray, base_gain: np.float32, outputs: np.ndarray
) -> None:
    """Write `base_gain` × `base` + SiLU(`inputs`) to the first `count` values of every (result, unit) row."""
    for result in range(inputs.shape[0]):
        for unit in range(0, count, LANES):
            x = load_vector(inputs, result * inputs.shape[1] + unit)
            kept = load_vector(base, result * base.shape[1] + unit)
            activation = x / (1.0 + compute_exp(0.0 - x))
            store_vector(outputs, result * outputs.shape[1] + unit, multiply_add(kept, base_gain, activation))


@compile_function
def apply_layer(
    weights: np.ndarray, offset: int, inputs: np.ndarray, input_count: int, outputs: np.ndarray, count: int
) -> int:
    """Write `count` outputs of the dense layer at `offset` for every result, and return the next offset.

    A layer is a sequence of panels, each a bias and a weight per input for `LANES` outputs. Every output is
    summed in the order of its inputs, so it is the same to the last bit however many results there are.
    """
    result_count, input_stride, output_stride = inputs.shape[0], inputs.shape[1], outputs.shape[1]
    panel_count, panel_size = (count + LANES - 1) // LANES, (1 + input_count) * LANES
    tiled_count = result_count - result_count % 4
    # Four results share every weight that is loaded.
    for panel in range(panel_count if tiled_count else 0):
        start = offset + panel * panel_size
        for result in range(0, tiled_count, 4):
            sum0 = sum1 = sum2 = sum3 = load_vector(weights, start)
            for index in range(input_count):
                weight, source = (
                    load_vector(weights, start + (1 + index) * LANES),
                    result * input_stride + index,
                )
                sum0 = multiply_add(weight, load_scalar(inputs, source), sum0)
                sum1 = multiply_add(weight, load_scalar(inputs, source + input_stride), sum1)
                sum2 = multiply_add(weight, load_scalar(inputs, source + 2 * input_stride), sum2)
                sum3 = multiply_add(weight, load_scalar(inputs, source + 3 * input_stride), sum3)
            target = result * output_stride + panel * LANES
            store_vector(outputs, target, sum0)
            store_vector(outputs, target + output_stride, sum1)
            store_vector(outputs, target + 2 * output_stride, sum2)
            store_vector(outputs, target + 3 * output_stride, sum3)
    # A single result takes three panels at a time, which hides the latency of a sum. The last may repeat.
    for result in range(tiled_count, result_count):
        for panel0 in range(0, panel_count, 3):
            panel1, panel2 = panel0 + (panel0 + 1 < panel_count), panel0 + 2 * (panel0 + 2 < panel_count)
            start0, start1 = offset + panel0 * panel_size, offset + panel1 * panel_size
            start2 = offset + panel2 * panel_size
            sum0, sum1 = load_vector(weights, start0), load_vector(weights, start1)
            sum2 = load_vector(weights, start2)
            for index in range(input_count):
                value, row = load_scalar(inputs, result * input_stride + index), (1 + index) * LANES
                sum0 = multiply_add(load_vector(weights, start0 + row), value, sum0)
                sum1 = multiply_add(load_vector(weights, start1 + row), value, sum1)
                sum2 = multiply_add(load_vector(weights, start2 + row), value, sum2)
            store_vector(outputs, result * output_stride + panel0 * LANES, sum0)
            store_vector(outputs, result * output_stride + panel1 * LANES, sum1)
            store_vector(outputs, result * output_stride + panel2 * LANES, sum2)
    return offset + panel_count * panel_size
