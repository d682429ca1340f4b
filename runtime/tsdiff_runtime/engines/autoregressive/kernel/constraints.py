"""Evaluate the constraint tables: the values that a column may take, given the rest of its row."""

from typing import Any

import numpy as np

from tsdiff_runtime.engines.autoregressive.kernel.arithmetic import clip_index, clip_scalar
from tsdiff_runtime.engines.autoregressive.kernel.jit import compile_function, compile_inline
from tsdiff_runtime.engines.autoregressive.kernel.layout import (
    BOUND,
    COVARIATE,
    CURRENT_ROW,
    CURVE,
    DETERMINED,
    PREVIOUS_ROW,
    SUM,
    TIE,
    UNBOUNDED,
    Tables,
)

GRID_MARGIN = 0.05  # of a quantization step, within which two physical values count as equal


@compile_function
def count_below(constants: np.ndarray, first: int, count: int, value: float, includes_equal: bool) -> int:
    """Return how many of the `count` ascending constants from `first` on lie below `value`."""
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        if constants[first + middle] < value or (includes_equal and constants[first + middle] == value):
            low = middle + 1
        else:
            high = middle
    return low


@compile_function
def read_term(
    term: Any, columns: np.ndarray, constants: np.ndarray, states: np.ndarray, covariates: np.ndarray
) -> float:
    """Return a covariate, or a column's physical value."""
    if term.source == COVARIATE:
        return np.float64(covariates[term.index])
    column, state = columns[term.index], states[term.index]
    value = np.float64(state.value if term.source == CURRENT_ROW else state.previous)
    if column.level_count:
        return constants[column.first_level + clip_index(value, column.level_count)]
    return column.origin + column.step * value


@compile_function
def evaluate_formula(
    constraint: Any,
    terms: np.ndarray,
    columns: np.ndarray,
    constants: np.ndarray,
    states: np.ndarray,
    covariates: np.ndarray,
) -> float:
    result = constraint.constant
    for index in range(constraint.first_term, constraint.stop_term):
        value, weight = read_term(terms[index], columns, constants, states, covariates), terms[index].weight
        if constraint.form == SUM:
            result += weight * value
        elif constraint.form == CURVE:
            first, count = constraint.first_knot, constraint.knot_count
            knot = first + clip_index(count_below(constants, first, count, value, False) - 1.0, count - 1)
            fraction = clip_scalar(
                (value - constants[knot]) / (constants[knot + 1] - constants[knot]), 0.0, 1.0
            )
            result += (1 - fraction) * constants[knot + count] + fraction * constants[knot + count + 1]
        else:
            for _ in range(int(abs(weight))):
                result *= value if weight > 0 else value / (value * value + 1e-30)
    return result


@compile_inline
def is_applicable(tables: Tables, constraint: Any, states: np.ndarray, covariates: np.ndarray) -> bool:
    """Return whether the row is of a class that obeys `constraint`, and a bound's terms are known."""
    for index in range(constraint.first_term, constraint.stop_term if constraint.kind == BOUND else 0):
        term = tables.terms[index]
        if not (
            states[term.index].has_previous if term.source == PREVIOUS_ROW else states[term.index].is_known
        ):
            return False
    is_named = False
    for index in range(constraint.stop_term, constraint.stop_test):
        term = tables.terms[index]
        if read_term(term, tables.columns, tables.constants, states, covariates) == term.weight:
            is_named = True
    return is_named == (constraint.is_only_class != 0)


@compile_inline
def quantize_bound(column: Any, constraint: Any, constants: np.ndarray, physical: float) -> float:
    """Return the lowest value above `physical`, or for an upper bound the highest below it."""
    sign, is_strict = constraint.sign, constraint.is_strict != 0
    if column.level_count:
        count = count_below(
            constants, column.first_level, column.level_count, physical, is_strict == (sign > 0)
        )
        return np.float64(count - (sign < 0))
    equal = sign * (physical - column.origin) / column.step
    return sign * (np.floor(equal + GRID_MARGIN) + 1 if is_strict else np.ceil(equal - GRID_MARGIN))


@compile_inline
def find_allowed_values(
    tables: Tables, states: np.ndarray, index: int, covariates: np.ndarray
) -> tuple[float, float, float, float]:
    """Return the lowest and highest value of column `index`, and a value that a tie replaces with another.

    Later constraints take priority. The limit on a step comes first: without it, a small error in the coarse
    sample could send a value to another machine's level and back. The range about the location follows,
    since the histogram's bins are pooled over all conditions, and one can be wider than a whole class.
    """
    column, state = tables.columns[index], states[index]
    low: float = np.float64(column.low)
    high: float = np.float64(column.high)
    previous = np.float64(state.previous)
    replaced = replacement = np.nan
    if state.has_previous:
        low, high = (
            clip_scalar(previous - column.max_step, low, high),
            clip_scalar(previous + column.max_step, low, high),
        )
    if column.max_residual > 0:  # a real machine that is further from its location may stay there
        residual = max(column.max_residual, abs(state.standardized))
        if state.proximity > 0:
            residual = max(residual, abs(state.observed - state.location) / state.scale)
        bottom = np.float64(np.rint(state.location - residual * state.scale))
        top = np.float64(np.rint(state.location + residual * state.scale))
        low, high = clip_scalar(low, bottom, top), clip_scalar(high, bottom, top)
    for position in range(column.first_constraint, column.stop_constraint):
        constraint, lowest, highest = tables.constraints[position], -UNBOUNDED, UNBOUNDED
        if not is_applicable(tables, constraint, states, covariates):
            continue
        if constraint.kind == DETERMINED:
            lowest = np.rint(state.predicted - constraint.tolerance)
            highest = np.rint(state.predicted + constraint.tolerance)
        else:
            result = evaluate_formula(
                constraint, tables.terms, tables.columns, tables.constants, states, covariates
            )
            if constraint.kind == TIE:  # while it is off, every value is replaced
                is_off = abs(result) <= constraint.tolerance
                replaced = np.inf if is_off else constraint.off
                replacement = constraint.off if is_off else constraint.on
                continue
            bound = quantize_bound(
                column, constraint, tables.constants, result - constraint.sign * constraint.tolerance
            )
            lowest, highest = (bound, highest) if constraint.sign > 0 else (lowest, bound)
        low, high = clip_scalar(low, lowest, highest), clip_scalar(high, lowest, highest)
    return low, high, replaced, replacement
