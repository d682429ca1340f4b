"""Check a reading against its file, with invariants that hold for every maker's format.

The checks see the cells and the result, and none of the code that proposed the layout. `header_verification`
checks the names, and this module what a column means and that the result conserves the file.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tsdiff_runtime.data_settings import MIN_WINDOW, DataSettings
from tsdiff_runtime.dates import SECONDS_PER_DAY
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables import names
from tsdiff_runtime.io.tables.table import (
    FILE_COLUMN,
    AmbiguousLayoutError,
    Column,
    Table,
    TableRun,
    mark_changes,
)
from tsdiff_runtime.io.tables.timestamps import to_datetimes
from tsdiff_runtime.io.tables.units import SECONDS_PER_UNIT, is_unit

MAX_DRIFT = 0.05  # between a recording's time span and its row count; months differ by less
SAMPLE_SIZE, CLOCK_SAMPLE_SIZE = 200_000, 20_000
_CLOCK_REASON = "left out: follows the time; --channel keeps it"
_GENERIC_VALUE = re.compile(r"amount|measurement|data|result|state|pv|y|messwert|valeur|valore?")


class SourceSummary(NamedTuple):
    """Facts about the parsed cells, taken before any layout is applied."""

    ranges: dict[Column, tuple[float, float]]  # NaN unless the column has numbers
    change_counts: dict[Column, int]  # between the first CLOCK_SAMPLE_SIZE rows

    @classmethod
    def from_table(cls, table: Table) -> "SourceSummary":
        columns = [column for column in table.columns if column.role != "states"]
        heads = {c: table.get_values(c)[:CLOCK_SAMPLE_SIZE] for c in columns if c.kind == "number"}
        change_counts = {c: int(np.count_nonzero(np.nan_to_num(np.diff(head)))) for c, head in heads.items()}
        return cls({column: _compute_range(table, column) for column in columns}, change_counts)


def _compute_range(table: Table, column: Column) -> tuple[float, float]:
    values = table.get_values(column) if column.kind == "number" else np.full(1, np.nan)
    return float(np.fmin.reduce(values)), float(np.fmax.reduce(values))


def verify_table(table: Table, source: SourceSummary) -> None:
    """Raise TsdiffError if the reading contradicts the file."""
    for column in source.ranges:
        if column not in table.frame and column.name not in table.other_columns:
            raise TsdiffError(
                f"{table.name}: the column {column.name} is neither used nor listed as left out."
            )
    # A tag's readings come from the value column.
    pooled = next(
        (limits for column, limits in source.ranges.items() if column.role == "value"), (np.nan, np.nan)
    )
    for column in table.select_columns("sensor"):
        (low, high), (found_low, found_high) = (
            source.ranges.get(column, pooled),
            _compute_range(table, column),
        )
        tolerance = 1e-6 * max(abs(low), abs(high))
        is_switch = 0 <= found_low <= found_high <= 1  # it may have been words
        if (found_low < low - tolerance or found_high > high + tolerance) and not is_switch:
            raise TsdiffError(
                f"{table.name}: {column.name} spans {found_low:g} to {found_high:g}, "
                f"but its cells {low:g} to {high:g}."
            )
    if table.time_column and (table.compute_steps() <= 0).any():
        raise TsdiffError(f"{table.name}: {table.time_column.name} does not increase within each recording.")
    if (
        table.time_column
        and not table.model_schema
        and not table.layout.off_hours
        and is_time_distorted(table)
    ):
        cause = (
            f"{table.name}: rows {table.step:g} apart do not add up to the span of {table.time_column.name}."
        )
        step = np.format_float_positional(table.step, 6, fractional=False, trim="-")
        raise AmbiguousLayoutError(cause, "Give the step with --resample.", [{"resample": step}], True)
    if not table.model_schema:
        _check_for_copies(table)


def is_time_distorted(table: Table) -> bool:
    """Return whether most of the data lies in runs whose time span does not match their row count."""
    drifts, durations = table.compute_drifts()
    return bool(
        2 * durations[np.abs(drifts) > MAX_DRIFT * durations + 2 * table.step].sum() > durations.sum()
    )


def _check_for_copies(table: Table) -> None:
    """Refuse a file whose tables hold the same data. Copies among files or named machines get a note."""
    sensors, visited = (
        list(map(table.get_values, table.select_columns("sensor"))),
        dict[bytes, tuple[TableRun, slice]](),
    )
    copies = []
    for run, rows in table.list_runs():
        sample = np.array([values[rows][:64] for values in sensors[:16]])
        first, first_rows = visited.setdefault(sample.tobytes(), (run, rows))
        if first_rows is rows or len(np.unique(sample)) < 4 * MIN_WINDOW:
            continue
        if all(np.array_equal(values[rows], values[first_rows], equal_nan=True) for values in sensors):
            copies.append(f"{first.unit} and {run.unit} hold the same data")
            if run.path and run.path == first.path and run.unit != first.unit and not run.is_named:
                raise TsdiffError(f"{copies[-1]}. Pick one with --table.")
    if copies:
        table.notes.append(f"{len(copies):,} recordings are copies: {copies[0]}.")


def verify_time_column(table: Table, options: DataSettings) -> None:
    """Raise a question if the time is digits such as 235959, or if a sensor may be the missing time."""
    if table.time_column and table.time_column.kind == "number":
        times = table.times[:SAMPLE_SIZE]
        steps, crosses_hundred = np.diff(times), np.diff(times // 100) == 1
        is_sexagesimal = crosses_hundred.any() and (times % 100 < 60).all()
        if is_sexagesimal and np.median(steps[crosses_hundred]) == np.median(steps) + 40:
            cause = (
                f"{table.name}: {table.time_column.name} skips 60 to 99, as the digits of a time of day do."
            )
            alternatives = [{"date_format": "%H%M%S" if times.max() > 2400 else "%H%M"}]
            raise AmbiguousLayoutError(cause, "Write it as 23:59:59, or --drop it.", alternatives)
    if table.time_column or table.sample_rate:
        return
    is_within_run = ~table.mark_run_starts()[1:SAMPLE_SIZE]
    for column in table.list_free_columns(options):
        if column.kind != "number" or not (column is table.columns[0] or column.unit in SECONDS_PER_UNIT):
            continue
        steps = np.diff(table.get_values(column)[:SAMPLE_SIZE].astype(np.float64))[is_within_run]
        # With equal steps it counts rows, and leaving it out distorts nothing.
        is_uneven = len(steps) >= MIN_WINDOW and np.isclose(steps, np.median(steps), 0.01, 0).mean() <= 0.9
        if is_uneven and (steps > 0).all() and column.heading and not options.channels:
            cause = f"{table.name}: {column.name} rises on every row, as a time does."
            hint = "If it is a sensor, give the --sample-rate."
            raise AmbiguousLayoutError(f"{cause} {hint}", "", [{"time_column": column.name}])


def verify_quantities(table: Table, options: DataSettings) -> None:
    """Raise a question if a column of a wide table may hold several tags, or a sensor may be an id."""
    if options.run_column or table.layout.resampled or not table.time_column:
        return
    free = [column for column in table.list_free_columns(options) if not column.is_named_like(names.COUNTER)]
    numeric = [
        c
        for c in table.select_columns("", "sensor")
        if c.kind == "number" and not c.is_named_like(names.COUNTER)
    ]
    ids = [column for column in free if column in numeric and _identifies_series(table, column)]
    if ids or (table.layout.unnamed_columns and table.has_dates):  # integers may be a tag's quality and flags
        numeric = [column for column in numeric if not table.is_integer(column)] or numeric
    value = numeric[0] if len(numeric) == 1 and numeric[0] in free else None
    for column in ids:
        alternatives = [{"tag_column": column.name, "value_column": value.name}] if value else []
        cause = f"{table.name}: each {column.name} covers the same times, so it is a tag or a machine."
        raise _build_series_question(cause, [*alternatives, {"run_column": (column.name,)}])
    if not value:
        return
    is_generic = value.is_named_like(names.VALUE, _GENERIC_VALUE)
    machine_codes, machines = pd.factorize(np.array([run.machine for run in table.runs], object))
    keys = {column.name: table.get_values(column) for column in free if column.kind == "text"}
    keys = {name: groups for name, groups in keys.items() if not _names_machine_or_class(name)}
    for heading in table.run_headings[:1]:
        if names.matches(names.MEASURE, heading) and all(map(is_unit, machines)) and is_generic:
            cause = f"{table.name}: {heading} holds units of measure, such as {machines[0]}."
            other = {"tag_column": heading} if len(machines) > 1 else {"drop": (*options.drop, heading)}
            raise _build_series_question(cause, [other, {"run_column": (heading,)}])
        if not _names_machine_or_class(heading):
            keys[heading] = machine_codes[table.run_indices]
    are_files_described = any(run.is_named for run in table.runs) or table.select_columns("condition")
    if is_generic and table.has_dates and not are_files_described:
        keys[FILE_COLUMN] = table.run_indices
    for name in (name for name, groups in keys.items() if _are_concurrent(table.times, groups)):
        if (is_disjoint := _have_disjoint_ranges(table.frame[value], keys[name])) or is_generic:
            cause = f"{table.name}: each {name} may be a tag, or a machine that measures {value.name}."
            # One channel is one quantity, so an unnamed value at unrelated levels is not several machines'.
            as_machines = [{"run_column": (name,)}] * (not (is_generic and is_disjoint))
            raise _build_series_question(
                cause, [{"tag_column": name, "value_column": value.name}, *as_machines]
            )


def _build_series_question(cause: str, alternatives: Sequence[dict[str, Any]]) -> AmbiguousLayoutError:
    return AmbiguousLayoutError(cause, "Give --tag-column or --run-column.", alternatives, is_exhaustive=True)


def _names_machine_or_class(heading: str) -> bool:
    return any(names.matches(pattern, heading) for pattern in (names.RUN, names.MACHINE, names.LABEL))


def _identifies_series(table: Table, column: Column) -> bool:
    """Return whether each integer of the column has one block of the first run's rows, over the same dates.

    Interleaved ids need no check here, as they show as repeated times.
    """
    rows = slice(np.searchsorted(table.run_indices, table.run_indices[0], side="right"))
    values = table.get_values(column)[rows]
    if not table.has_dates or not 1 < (block_count := mark_changes(values).sum()) <= len(values) / 4:
        return False
    is_blockwise = block_count == len(pd.unique(values)) and table.is_integer(column)
    return bool(is_blockwise and _are_concurrent(table.times[rows], values))


def _are_concurrent(times: np.ndarray, groups: np.ndarray) -> bool:
    """Return whether groups of rows are series over the same times, and not states that follow each other."""
    by_group = pd.Series(times).groupby(groups)
    spans = by_group.max() - by_group.min()
    steps, changes = np.diff(times), mark_changes(groups)[1:]
    if not 1 < len(spans) <= len(times) / 4 or spans.sum() <= 1.5 * np.ptp(times):
        return False
    return bool(changes.mean() > 0.5 or (steps[changes] * np.median(steps) < 0).sum() >= len(spans) / 2)


def _have_disjoint_ranges(values: pd.Series, groups: np.ndarray) -> bool:
    """Return whether some group's values lie further from the next group's than either range is wide."""
    ranges = values.groupby(groups).agg(["min", "max"]).dropna().sort_values("min")
    low, high = ranges.to_numpy(np.float64).T
    return bool((low[1:] - high[:-1] > np.maximum((high - low)[1:], (high - low)[:-1])).any())


def exclude_clocks(table: Table, source: SourceSummary) -> None:
    """Remove the sensors whose values show that they are the time, or one of its fields."""
    dates = to_datetimes(table.times[:CLOCK_SAMPLE_SIZE]) if table.has_dates else None
    fields = [] if dates is None else [dates.second, dates.minute, dates.hour, dates.day, dates.day_of_year]
    left_neighbours = {right: left for left, right in pairwise(source.ranges)}
    for column in table.select_columns("sensor"):
        values = table.get_values(column)[:CLOCK_SAMPLE_SIZE].astype(np.float64)
        if table.time_column:
            is_field = any(np.array_equal(values, field) and np.ptp(values) for field in fields)
            is_clock = is_field or _follows_time(table, values)
        else:
            left = left_neighbours.get(column)
            is_beside_time = left and table.other_columns.get(left.name) in (
                "left out: a time",
                _CLOCK_REASON,
            )
            is_clock = bool(
                left and is_beside_time and _subdivides_field(values, source.change_counts.get(left))
            )
        is_clock = is_clock or _holds_date_digits(values)
        if is_clock and len(table.select_columns("sensor")) > 1:
            table.remove_column(column, _CLOCK_REASON)


def _subdivides_field(values: np.ndarray, field_change_count: int | None) -> bool:
    """Return whether they are minutes, or times such as 2359, that restart as often as a field changes."""
    steps = np.diff(values := values[~np.isnan(values)])
    is_sexagesimal = steps.any() and np.isin(values % 100, range(60)).all() and values.max() > 2
    return bool(is_sexagesimal and (steps < 0).sum() == field_change_count)


def _holds_date_digits(values: np.ndarray) -> bool:
    """Return whether all are like 20240131. float32 rounds an odd day, so 0 and 32 are days too."""
    months = values // 100 % 100
    is_date = (values > 19e6) & (values < 21e6) & (months >= 1) & (months <= 12) & (values % 100 <= 32)
    return bool((is_date & (values % 1 == 0)).all())


def _follows_time(table: Table, values: np.ndarray) -> bool:
    """Return whether the first rows' values are the dates, or advance in proportion to the time."""
    times = table.times[: len(values)]
    if table.has_dates and np.ptp(times) and (np.abs(values - times) <= SECONDS_PER_DAY).all():
        return True
    steps = np.diff(times)
    rates = np.diff(values)[steps > 0] / steps[steps > 0]
    rates = rates[np.isfinite(rates)]
    median_rate = np.median(rates) if len(rates) > MIN_WINDOW else 0
    if not median_rate > 0:
        return False
    # Rounded values have uneven steps, but stay within a fraction of a step of a straight line.
    slope = (values[-1] - values[0]) / (np.ptp(times) or 1)
    is_straight = np.ptp(values - slope * times) < 0.2 * slope * np.median(steps)
    return bool(is_straight or np.isclose(rates, median_rate, 0.01, 0).mean() > 0.9)
