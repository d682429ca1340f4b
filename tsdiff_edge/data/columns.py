"""Fit the grid of values that a column can take, so that it can be modelled as an integer."""

import math
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

import numpy as np
from msgspec.structs import replace

from tsdiff_edge.data.resolution import MAX_UNEVEN_LEVELS
from tsdiff_edge.data.rules.sample import round_significant
from tsdiff_edge.data.shrinkage import fit_location_scale, round_weights
from tsdiff_runtime.bundle.autoregressive import QuantizedColumn
from tsdiff_runtime.bundle.metadata import Channel
from tsdiff_runtime.design_matrix import DesignMatrix
from tsdiff_runtime.engines.autoregressive.meters import find_profile_bins
from tsdiff_runtime.engines.autoregressive.quantization import dequantize_values, quantize_values
from tsdiff_runtime.rules import Angle, Codes, Function, Limits, Meter, Rule, Tie

MAX_QUANTIZED = 2**22  # float32 holds every integer up to four times this, which leaves room for open tails
MIN_ON_GRID = 0.97  # of the distinct readings; the others were interpolated, or have a stray digit
MAX_DECIMALS, SIGNIFICANT_DIGITS = 15, range(3, 7)
MIN_TOP_READINGS = 4  # in the highest decade; fewer could lack a digit by chance
MAX_TRUNCATED = 0.002  # the fraction of the readings that may lose a digit
MAX_FITTED_TOTALS = 5000
TOTAL_QUANTILES, PROFILE_BINS = 9, 168
STORED_DIGITS = 3  # of a meter's statistics, so that none is a reading
ANGLE_SECTORS = 36
MAX_LOST_CHANGES = 0.1  # of those from row to row; an even grid that loses more cannot span the readings
MAX_CODE_LEVELS = 16
POINT_MASS_FRACTION = 0.05  # of the readings on one value


def fit_column(
    channel: Channel, values: np.ndarray, follows: np.ndarray, rules: Sequence[Rule], in_batches: bool = False
) -> QuantizedColumn:
    """Return the column for (row,) float64 `values`. `follows` masks the rows that follow the previous one.

    A meter is quantized by its increments, unless its level tells when it restarts: at irregular times, or
    with every batch.
    """
    by_type = {type(rule): rule for rule in reversed(rules) if rule.channel == channel.name}
    blank = np.nan if channel.blank_value is None else channel.blank_value
    is_blank = np.isclose(values, blank, rtol=1e-6, atol=0)
    readings = values[~is_blank]
    codes, meter, angle = by_type.get(Codes), by_type.get(Meter), by_type.get(Angle)
    if is_blank.any():
        column = _fit_even_grid(channel, readings, np.ptp(readings))
        quantized = quantize_values(column, readings)
        gap = max(4, round(quantized.std()))  # wide enough to recognise a blank in the noisy coarse sample
        column = replace(column, blank=float(quantized.min() - gap), floor=float(quantized.min() - gap // 4))
    elif isinstance(codes, Codes):
        column = QuantizedColumn(channel.name, levels=codes.values)
    elif isinstance(meter, Meter) and (
        meter.restart is None or not (in_batches or meter.ceiling is not None)
    ):
        column = _fit_even_grid(channel, readings, np.diff(values)[follows[1:]].max(initial=0))
        column = replace(column, initial_totals=(0.0,))  # until `fit_initial_totals`
        if meter.restart_period:
            column = replace(column, origin=meter.base, restart_profile=(0.0,))
    elif isinstance(meter, Meter):
        column = _fit_even_grid(channel, readings, np.ptp(readings))
    elif channel.levels:
        column = QuantizedColumn(channel.name, levels=channel.levels)
    else:
        column = _fit_even_grid(channel, readings, np.ptp(readings))
        if channel.decimals is not None and _has_uneven_levels(column, readings):
            column = QuantizedColumn(channel.name, levels=tuple(np.unique(readings).tolist()))
        elif isinstance(angle, Angle):
            column = _wrap_grid(column, angle, readings)
        elif _loses_changes(column, values) and _has_only_limits(channel, rules):
            column = _fit_quantile_levels(channel, readings)
        else:
            column = _fit_significant_digits(column, readings)
    quantized = quantize_values(column, values)[follows if column.initial_totals else slice(None)]
    return replace(column, mean=float(quantized.mean()), deviation=max(float(quantized.std()), 0.05))


def fit_initial_totals(
    column: QuantizedColumn,
    meter: Meter,
    readings: np.ndarray,
    design_matrix: DesignMatrix,
    conditions: np.ndarray,
    local_seconds: np.ndarray,
) -> QuantizedColumn:
    """Return `column` with the distribution of its (row,) `readings`, given (row, condition) values."""
    totals = (readings - column.origin) / column.step
    lowest = float(math.ceil(totals.min()))
    if meter.restart_period:
        bins = find_profile_bins(meter, local_seconds, PROFILE_BINS)
        filled = np.unique(bins)
        means = np.bincount(bins, totals)[filled] / np.bincount(bins)[filled]
        profile = np.interp(np.arange(PROFILE_BINS), filled, means)
        column = replace(column, restart_profile=_round_for_storage(profile))
        rows = profile[bins] > 0.1 * profile.max()  # just after a restart, the ratio is mostly rounding
        totals, conditions, lowest = totals[rows] / profile[bins][rows], conditions[rows], 0.0
    stride = 1 + len(totals) // MAX_FITTED_TOTALS
    design = design_matrix.encode(conditions[::stride])
    fit = fit_location_scale(design, design_matrix.groups, totals[::stride], TOTAL_QUANTILES)
    floor = max(round_significant(np.quantile(totals, 0.01), STORED_DIGITS), lowest)
    return replace(
        column,
        initial_totals=_round_for_storage(fit.residuals),
        total_gains=round_weights(fit.location),
        total_log_scale=round_weights(fit.log_scale),
        floor=floor,
    )


def sort_columns(
    columns: Sequence[QuantizedColumn], quantized: np.ndarray, rules: Sequence[Rule]
) -> list[int]:
    """Return the sampling order for (row, column) `quantized` values, which puts causes first.

    Conditions and codes come first, then free readings, then those with a point mass, as at a limit. A column
    that a rule derives from others follows them.
    """
    indices = {column.name: index for index, column in enumerate(columns) if column.role == "channel"}
    causes: dict[int, set[int]] = {index: set() for index in range(len(columns))}
    for rule in rules:
        if isinstance(rule, Tie | Function | Meter) and set(rule.channels) <= indices.keys():
            effect = indices[rule.channel]
            extended = causes[effect] | {indices[name] for name in rule.channels[1:]}
            try:
                TopologicalSorter(causes | {effect: extended}).prepare()
                causes[effect] = extended
            except CycleError:
                continue

    def get_priority(index: int) -> tuple[bool, bool, bool, bool, int]:
        column, is_derived = columns[index], bool(causes[index])
        mode_count = np.unique(quantized[:, index], return_counts=True)[1].max()
        has_point_mass = bool(mode_count > POINT_MASS_FRACTION * len(quantized))
        is_code = 0 < len(column.levels) <= MAX_CODE_LEVELS
        return column.role == "channel", not is_code, has_point_mass and not is_derived, is_derived, index

    pending, order = sorted(causes, key=get_priority), list[int]()
    while pending:
        order.append(next(index for index in pending if causes[index] <= set(order)))
        pending.remove(order[-1])
    return order


def _fit_even_grid(channel: Channel, readings: np.ndarray, span: float) -> QuantizedColumn:
    """Return the coarsest even grid that holds `readings`, with at most `MAX_QUANTIZED` steps in `span`."""
    distinct, min_step = np.unique(readings), max(span / MAX_QUANTIZED, 1e-30)
    step, phase, decimals = channel.resolution, channel.origin, channel.decimals
    if decimals is None:  # otherwise the steps are those of an analogue-to-digital converter, and not decimal
        step, phase = 0.0, 0.0
        for decimals in range(MAX_DECIMALS + 1):
            scaled = distinct * 10.0**decimals
            integers = np.rint(scaled[np.abs(scaled - np.rint(scaled)) < 1e-3])
            if 10.0**-decimals < min_step or np.abs(scaled).max() > 2**52:
                break
            if len(np.unique(integers)) >= MIN_ON_GRID * len(distinct):
                multiple = int(np.gcd.reduce(np.diff(integers).astype(np.int64))) or 1
                step, phase = multiple / 10**decimals, int(integers[0]) % multiple / 10**decimals
                break
    if step < min_step:
        decimals = math.floor(-math.log10(min_step))
        step, phase = 10.0**-decimals, 0.0
    origin = phase + step * round((float(readings.mean()) - phase) / step)
    return QuantizedColumn(channel.name, step=step, origin=origin, decimals=max(decimals or 0, 0))


def _has_uneven_levels(column: QuantizedColumn, readings: np.ndarray) -> bool:
    """A converter's steps that were linearised and then rounded are only nearly even."""
    restored = dequantize_values(column, quantize_values(column, readings))
    is_on_grid = np.isclose(restored, readings, rtol=1e-9, atol=0)
    return bool(is_on_grid.mean() < MIN_ON_GRID) and len(np.unique(readings)) <= MAX_UNEVEN_LEVELS


def _loses_changes(column: QuantizedColumn, values: np.ndarray) -> bool:
    """Return whether the range leaves typical readings too few steps, as with a spike or a vacuum gauge."""
    is_coarsened = np.ptp(values) > column.step * MAX_QUANTIZED / 10
    changes, quantized_changes = np.diff(values) != 0, np.diff(quantize_values(column, values)) != 0
    return bool(
        is_coarsened and np.count_nonzero(changes & ~quantized_changes) > MAX_LOST_CHANGES * changes.sum()
    )


def _has_only_limits(channel: Channel, rules: Sequence[Rule]) -> bool:
    """Other rules need an even grid."""
    return all(isinstance(rule, Limits) for rule in rules if channel.name in rule.channels)


def _fit_quantile_levels(channel: Channel, readings: np.ndarray) -> QuantizedColumn:
    """Return levels that are dense where `readings` are, all on the sensor's grid."""
    grid = _fit_even_grid(channel, readings, 0)
    grid = replace(grid, origin=grid.origin % grid.step)
    quantiles = np.quantile(readings, np.linspace(0, 1, MAX_UNEVEN_LEVELS))
    levels = np.unique(dequantize_values(grid, quantize_values(grid, quantiles)))
    return QuantizedColumn(channel.name, levels=tuple(levels.tolist()))


def _fit_significant_digits(column: QuantizedColumn, readings: np.ndarray) -> QuantizedColumn:
    """If a logger keeps a fixed number of significant digits, use the step of its small readings."""
    distinct, counts = np.unique(np.abs(readings[readings != 0]), return_counts=True)
    decades = np.floor(np.log10(distinct) + 1e-9)
    is_top = decades == decades[-1]

    def fits_decimals(decimals: np.ndarray | int) -> np.ndarray:
        scaled = distinct * 10.0**decimals
        return (np.abs(scaled - np.rint(scaled)) < 1e-3) & (scaled > 0.5)

    for digits in SIGNIFICANT_DIGITS if is_top.sum() >= MIN_TOP_READINGS else ():
        fits = fits_decimals(digits - 1 - decades)
        if min(fits.mean(), fits[is_top].mean()) > MIN_ON_GRID:
            decimals = fewest = int(digits - 1 - decades[-1])
            most = math.floor(math.log10(2 * MAX_QUANTIZED / distinct[-1]))
            while decimals < most and counts[fits & ~fits_decimals(decimals)].sum() > MAX_TRUNCATED * len(
                readings
            ):
                decimals += 1
            if decimals == fewest or decimals < 0:
                break
            return replace(column, step=10.0**-decimals, origin=0.0, decimals=decimals, digits=digits)
    return column


def _wrap_grid(column: QuantizedColumn, angle: Angle, readings: np.ndarray) -> QuantizedColumn:
    """Put the branch cut where readings are fewest, since the coarse sample can cross it only by a jump."""
    period = math.ceil(angle.period / column.step - 1e-6)
    sector_counts = np.histogram(readings, ANGLE_SECTORS, (angle.low, angle.low + angle.period))[0]
    cut = round((sector_counts.argmin() + 0.5) / ANGLE_SECTORS * period)
    start = column.origin + column.step * math.ceil((angle.low - column.origin) / column.step - 1e-6)
    return replace(column, origin=start + column.step * (cut + period // 2), period=period, wrap_start=start)


def _round_for_storage(values: np.ndarray) -> tuple[float, ...]:
    return tuple(round_significant(value, STORED_DIGITS) for value in values)
