"""Meters: running totals that are summed from the decoder's output, so that their rules always hold.

The decoder samples a meter's increments or, if it restarts at irregular times, its level. Totals and
increments in this module are float64 multiples of the column's step, counted from its origin.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tsdiff_runtime.bundle.autoregressive import QuantizedColumn
from tsdiff_runtime.bundle.metadata import ModelMetadata, Schema
from tsdiff_runtime.dates import SECONDS_PER_DAY
from tsdiff_runtime.design_matrix import apply_location_scale
from tsdiff_runtime.engines.autoregressive.quantization import Quantizer, dequantize_values, quantize_values
from tsdiff_runtime.engines.enforcement import is_enforced
from tsdiff_runtime.engines.rows import RowBlock
from tsdiff_runtime.rule_scope import find_applicable_rows
from tsdiff_runtime.rules import Meter, RestartPeriod

PERIOD_DAYS: dict[RestartPeriod, int] = {"day": 1, "week": 7, "month": 31}
STEP_FRACTIONS = 1024  # increments are multiples of 1 / this, so that their sum is exact in any order
MIN_RESTART_DROP = 0.2  # standard deviations of a sampled level; a smaller decrease is sampling noise

# (row,) indices → (result, row) local time, in seconds since 1970.
LocalTimeSource = Callable[[np.ndarray], np.ndarray]


def split_periods(period: RestartPeriod, local_seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the period that holds each of `local_seconds`, and the seconds since its start."""
    seconds = np.rint(local_seconds).astype(np.int64)
    if period != "month":
        return np.divmod(seconds, PERIOD_DAYS[period] * SECONDS_PER_DAY)
    months = seconds.astype("datetime64[s]").astype("datetime64[M]")
    return months.astype(np.int64), seconds - months.astype("datetime64[s]").astype(np.int64)


def count_restarts(rule: Meter, local_seconds: np.ndarray) -> np.ndarray:
    """Return the number of calendar restarts from 1970 up to and including each of `local_seconds`."""
    assert rule.restart_period is not None
    periods, offsets = split_periods(rule.restart_period, local_seconds)
    return periods * len(rule.restart_offsets) + np.searchsorted(rule.restart_offsets, offsets, "right")


def find_profile_bins(rule: Meter, local_seconds: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the bin of each of `local_seconds`, among equal parts of the period from its first restart."""
    assert rule.restart_period is not None
    offsets = split_periods(rule.restart_period, local_seconds - rule.restart_offsets[0])[1]
    return offsets * bin_count // (PERIOD_DAYS[rule.restart_period] * SECONDS_PER_DAY)


class IncrementBounds(NamedTuple):
    """What the rules that apply to a row say of its increment. Arrays are (..., row)."""

    predicted: np.ndarray  # from the rate; NaN without one
    tolerance: np.ndarray  # about `predicted`
    minimum: np.ndarray  # −inf if no rule applies


@dataclass(frozen=True, eq=False)
class MeterChannel:
    schema: Schema
    column: QuantizedColumn
    column_index: int
    channel_index: int
    rules: Sequence[Meter]  # the first describes the restarts; the others are specific to classes

    @property
    def rule(self) -> Meter:
        return self.rules[0]

    def to_steps(self, readings: np.ndarray | float) -> np.ndarray:
        return quantize_values(replace(self.column, initial_totals=()), np.asarray(readings))

    def to_readings(self, totals: np.ndarray) -> np.ndarray:
        return dequantize_values(self.column, np.floor(totals + 0.5))

    def compute_bounds(self, rows: RowBlock, previous_values: np.ndarray | None = None) -> IncrementBounds:
        """Return the bounds on every row. `previous_values` is the (..., channel) row before the first."""
        shape = rows.values.shape[:-1]
        bounds = IncrementBounds(np.full(shape, np.nan), np.zeros(shape), np.full(shape, -np.inf))
        for rule in self.rules:
            applies = find_applicable_rows(rule, self.schema, rows.conditions, rows.regimes)
            bounds.minimum[applies] = rule.strict
            if rule.rate:
                index = self.schema.channel_names.index(rule.rate)
                rate = np.roll(rows.values[..., index].astype(np.float64), rule.lag, axis=-1)
                rate[..., : rule.lag] = (
                    np.nan if previous_values is None else previous_values[..., index, None]
                )
                # A meter with a tolerance below one step has no rounding remainder to carry between rows.
                fractions = STEP_FRACTIONS if rule.tolerance > self.column.step else 1
                predicted = np.rint(rate * (rule.factor / self.column.step * fractions)) / fractions
                np.copyto(bounds.predicted, predicted, where=applies)
                bounds.tolerance[applies] = rule.tolerance / self.column.step
        return bounds

    def find_calendar_restarts(self, local_time: LocalTimeSource, rows: range) -> np.ndarray:
        """Return the (result, row) mask of the `rows` on which the calendar restarts the meter."""
        return np.diff(count_restarts(self.rule, local_time(np.arange(rows.start - 1, rows.stop)))) > 0


def list_meters(metadata: ModelMetadata, quantizer: Quantizer) -> list[MeterChannel]:
    meters = []
    for name, index in quantizer.channel_columns.items():
        column = quantizer.columns[index]
        rules = [rule for rule in metadata.rules if isinstance(rule, Meter) and rule.channel == name]
        if rules and (column.initial_totals or is_enforced(rules[0], metadata)):
            meters.append(
                MeterChannel(metadata.schema, column, index, quantizer.source_indices[index], rules)
            )
    return meters


class MeterIntegrator:
    """The totals of a batch of results. Rows must be integrated in order."""

    def __init__(
        self,
        meters: Sequence[MeterChannel],
        local_time: LocalTimeSource,
        is_dated: bool,
        uniforms: np.ndarray,
        design: np.ndarray,
    ) -> None:
        """Sample the totals before row 0, for the (result, term) `DesignMatrix` of the conditions.

        One of the (result,) `uniforms` serves all the meters of a result, since they age together.
        `is_dated` is False if `local_time` was sampled, because the rows have no timestamps.
        """
        self.meters, self.local_time, self.is_dated = meters, local_time, is_dated
        # (meter, result). NaN for a sampled level, which starts from its first sample.
        self.totals = np.full((len(meters), len(uniforms)), np.nan)
        self._previous_levels = self.totals.copy()
        self._previous_values: np.ndarray | None = None  # (result, channel)
        for meter, totals in zip(meters, self.totals, strict=True):
            if quantiles := (column := meter.column).initial_totals:
                residuals = np.interp(uniforms, np.linspace(0, 1, len(quantiles)), quantiles)
                totals[:] = apply_location_scale(
                    design, column.total_gains, column.total_log_scale, residuals
                )
                totals[:] = totals.clip(min=column.floor)
                if (profile := column.restart_profile) and meter.rule.restart_period:
                    seconds = local_time(np.array([-1]))[:, 0]
                    totals *= np.take(profile, find_profile_bins(meter.rule, seconds, len(profile)))
        self.totals = self.totals.round()

    def integrate_rows(self, block: RowBlock, quantized: np.ndarray, first_row: int) -> None:
        """Write the totals into `block`, which was dequantized from (result, row, column) `quantized`."""
        for meter, totals, previous_levels in zip(
            self.meters, self.totals, self._previous_levels, strict=True
        ):
            rule, sampled = meter.rule, quantized[..., meter.column_index].astype(np.float64)
            predicted, tolerance, minimum = meter.compute_bounds(block, self._previous_values)
            restart_totals = np.full(sampled.shape, np.inf)  # where the meter may restart: its total then
            if meter.column.initial_totals:
                increments = np.where(np.abs(sampled - predicted) > tolerance, predicted.round(), sampled)
                increments = np.maximum(increments, minimum)
            else:
                differences = np.nan_to_num(np.diff(sampled, prepend=previous_levels[:, None]))
                increments = np.maximum(np.where(np.isnan(predicted), differences, predicted), minimum)
                is_restart = differences < -MIN_RESTART_DROP * meter.column.deviation
                restart_totals[is_restart] = sampled[is_restart]
                np.copyto(totals, sampled[:, 0] - increments[:, 0], where=np.isnan(totals))
                previous_levels[:] = sampled[:, -1]
            if rule.restart is None:
                running = totals[:, None] + increments.cumsum(axis=1)
            else:
                running = self._sum_with_restarts(meter, totals, increments, restart_totals, first_row)
            totals[:] = running[:, -1]
            block.values[..., meter.channel_index] = meter.to_readings(running)
        self._previous_values = block.values[:, -1].copy()

    def _sum_with_restarts(
        self,
        meter: MeterChannel,
        totals: np.ndarray,
        increments: np.ndarray,
        restart_totals: np.ndarray,
        first_row: int,
    ) -> np.ndarray:
        """Return (result, row) running totals from the (result,) `totals` before `first_row`."""
        rule, running = meter.rule, np.empty_like(increments)
        assert rule.restart is not None
        highest_restart = meter.to_steps(rule.restart)
        highest_restart -= meter.to_readings(highest_restart) > rule.restart
        from_base = np.minimum(meter.to_steps(rule.base) + increments, highest_restart)
        if rule.restart_period:
            rows = range(first_row, first_row + increments.shape[1])
            restart_totals = np.where(meter.find_calendar_restarts(self.local_time, rows), from_base, np.inf)
        else:
            np.minimum(restart_totals, highest_restart, out=restart_totals, where=restart_totals < np.inf)
        ceiling = np.inf if rule.ceiling is None else meter.to_steps(rule.ceiling)
        for row in range(increments.shape[1]):
            continued = totals + increments[:, row]
            restarted = np.where(continued > ceiling, from_base[:, row], restart_totals[:, row])
            # A restart that would not lower the reading would look like a wrong increment.
            totals = running[:, row] = np.where(restarted <= totals - 1, restarted, continued)
        return running
