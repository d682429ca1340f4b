"""Sort each run's rows by time, and give every row a distinct time."""

from collections import Counter

import numpy as np
import pandas as pd

from tsdiff_runtime.data_settings import MIN_WINDOW
from tsdiff_runtime.io.tables.runs import MAX_REPEATED_FRACTION, find_separating_columns
from tsdiff_runtime.io.tables.table import AmbiguousLayoutError, Table, mark_changes
from tsdiff_runtime.io.tables.time_column import format_time

JITTER = 0.25  # of a step
MAX_SET_BACK_SECONDS = 7200  # a larger jump backwards starts another machine's rows
SAMPLE_SIZE = 1_000_000


def compute_usual_step(steps: np.ndarray) -> float:
    """Return the lower median of the non-zero steps' sizes, which is one that occurs."""
    sizes = np.abs(steps[:: 1 + 2 * (len(steps) // (2 * SAMPLE_SIZE))])
    return (
        float(pd.Series(sizes[sizes > 0]).quantile(0.5, interpolation="lower")) if (sizes > 0).any() else 1.0
    )


def order_rows(table: Table, model_step: float | None = None) -> None:
    steps = table.compute_steps()
    if (steps < 0).sum() > 9 * (steps > 0).sum():  # newest first
        table.take_rows(np.lexsort((-np.arange(len(table)), table.run_indices)))
    if (steps <= 0).any():
        _drop_copies(table)
        if ((steps := table.compute_steps()) < 0).any():
            _sort_or_split(table, steps)
        if (is_repeat := table.compute_steps() == 0).mean() > MAX_REPEATED_FRACTION:
            _spread_repeated_times(table, is_repeat, model_step)
        else:
            first = format_time(table, table.times[is_repeat.argmax()])
            table.drop_rows(is_repeat, f"repeat an earlier row's time with other values, first {first}")
    _drop_event_rows(table, model_step)


def _drop_copies(table: Table) -> None:
    """Drop the rows that occur twice, as where two exports overlap."""
    keys = pd.DataFrame({"run": table.run_indices, "time": table.times})
    repeat_count, rows = keys.duplicated().sum(), keys.duplicated(keep=False).to_numpy()
    is_copy = np.zeros(len(table), bool)
    is_copy[rows] = pd.concat([keys["run"][rows], table.frame[rows]], axis=1, ignore_index=True).duplicated()
    # With coarse timestamps, equal rows are just a steady signal.
    if 2 * is_copy.sum() > repeat_count or repeat_count < MAX_REPEATED_FRACTION * len(table):
        table.drop_rows(is_copy, "are copies of others")


def _sort_or_split(table: Table, steps: np.ndarray) -> None:
    """Sort rows that fit between the others. Rows that do not fit follow a reset of the time."""
    half_step, is_backward = compute_usual_step(steps) / 2, steps < 0
    order = np.lexsort((table.times, table.run_indices))
    collides = (np.diff(table.times[order]) <= half_step) & ~mark_changes(table.run_indices[order])[1:]
    first = format_time(table, table.times[is_backward][0])
    problem = f"The time goes back {is_backward.sum():,} times, first to {first}."
    if collides.sum() < (np.abs(steps) <= half_step).sum() + 2 or is_backward.sum() * MIN_WINDOW > len(table):
        table.notes.append(f"{problem} The rows were sorted.")
        return table.take_rows(order)
    is_restart = steps < -(MAX_SET_BACK_SECONDS if table.has_dates else MIN_WINDOW * half_step)
    units, restart_counts = [], Counter[int]()
    for row in np.flatnonzero(is_backward | table.mark_run_starts()):
        restart_counts[index := table.run_indices[row]] += int(is_restart[row])
        units.append(
            table.runs[index].unit + f", run {restart_counts[index] + 1}" * (restart_counts[index] > 0)
        )
    hint = " If that is daylight saving, give --timezone." * table.has_dates
    table.notes.append(f"{problem} A new recording starts there.{hint}")
    table.split_runs(is_backward, units)


def _spread_repeated_times(table: Table, is_repeat: np.ndarray, model_step: float | None) -> None:
    """Give each row a distinct time where the timestamps are coarser than the rows."""
    time = table.time_column
    assert time
    tick, counts = (
        compute_usual_step(table.compute_steps()),
        np.diff(np.flatnonzero(~is_repeat), append=len(table)),
    )
    median_count, rate = int(np.median(counts)), table.sample_rate or (model_step and 1 / model_step)
    if not rate and time.kind != "number" and _is_continuous(table, counts, median_count):
        rate = table.sample_rate = median_count / tick
        table.notes.append(
            f"'{time.name}' changes once in {median_count} rows, so they are taken as {1 / rate:g} s apart."
        )
    if (
        not rate
        or time.kind == "number"
        or (len(counts) > 1 and median_count > (1 + 2 * JITTER) * rate * tick)
    ):
        alternatives: list[dict[str, object]] = []
        for key in find_separating_columns(table, table.columns)[:3]:
            others = [column for column in table.select_columns("sensor") if column is not key]
            alternatives += [
                {"tag_column": key.name, "value_column": value.name} for value in others if len(others) == 1
            ]
            alternatives.append({"run_column": (key.name,)})
        first = format_time(table, table.times[is_repeat][0])
        hint = "If they are of several machines, name their --run-column."
        raise AmbiguousLayoutError(
            f"{table.name}: '{time.name}' repeats on {is_repeat.mean():.0%} of the rows, first {first}.",
            hint + " If the timestamps are coarser than the rows, give --sample-rate." * (not rate),
            alternatives,
        )
    are_snapshots = median_count < (1 - JITTER) * rate * tick and len(counts) > 2  # each has one timestamp
    table.split_runs(table.compute_steps() > (0 if are_snapshots else 1.5 * tick))
    times = table.times.copy()
    for _, rows in table.list_runs():
        first_count = np.count_nonzero(
            times[rows] == times[rows.start]
        )  # it may begin late in its first tick
        delay = max(tick - first_count / rate, 0) if first_count < len(times[rows]) else 0
        times[rows] = times[rows.start] + delay + np.arange(len(times[rows])) / rate
    table.set_values(time, times)


def _is_continuous(table: Table, counts: np.ndarray, median_count: int) -> bool:
    """Return whether the sensors continue smoothly into the next time, unlike rows of several machines."""
    if len(counts) < MIN_WINDOW or median_count < 4 or (counts[1:-1] == median_count).mean() < 0.9:
        return False
    edges, votes = np.cumsum(counts)[:-1] - 1, []
    for column in table.select_columns("sensor"):
        values = np.nan_to_num(table.get_values(column)[:SAMPLE_SIZE].astype(np.float64))
        if (steps := np.abs(np.diff(values))).any():
            across_ticks = steps[edges[edges < len(steps)]].mean()
            votes.append(
                across_ticks
                < 2 * steps.mean()
                < np.abs(values[median_count:] - values[:-median_count]).mean()
            )
    return bool(2 * sum(votes) > len(votes))


def _drop_event_rows(table: Table, model_step: float | None) -> None:
    """Drop the empty rows that a logger writes between two samples, as when it is plugged in."""
    has_reading = table.mark_rows_with_readings()
    if has_reading.all() or not has_reading.any():
        return
    sample_times = pd.Series(table.times).where(has_reading).groupby(table.run_indices)
    distances = np.fmin(table.times - sample_times.ffill(), sample_times.bfill() - table.times).to_numpy()
    is_event = ~has_reading & (
        distances < (1 - JITTER) * (model_step or compute_usual_step(table.compute_steps()))
    )
    for values in map(table.get_values, table.select_columns("condition", "setting")):
        is_event &= np.isnan(values) | ~mark_changes(values)  # a change of state is also a report
    table.drop_rows(is_event, "between the samples hold no reading")
