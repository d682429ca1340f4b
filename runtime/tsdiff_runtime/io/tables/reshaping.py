"""Reshape other layouts into a wide table, with a row per time and a column per tag."""

import re

import numpy as np
import pandas as pd

from tsdiff_runtime.data_settings import DataSettings
from tsdiff_runtime.dates import SECONDS_PER_DAY
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables import names
from tsdiff_runtime.io.tables.markers import mask_markers
from tsdiff_runtime.io.tables.precision import concatenate_readings
from tsdiff_runtime.io.tables.resampling import Reports, resample_reports
from tsdiff_runtime.io.tables.runs import MAX_REPEATED_FRACTION
from tsdiff_runtime.io.tables.table import (
    Column,
    Table,
    build_categorical,
    build_frame,
    check_size,
    mark_changes,
    to_slices,
)
from tsdiff_runtime.io.tables.time_column import (
    convert_to_seconds,
    format_time,
    holds_whole_days,
    localize_times,
)
from tsdiff_runtime.io.tables.timestamps import parse_durations
from tsdiff_runtime.io.tables.units import SECONDS_PER_UNIT, is_unit, split_units

_TIME_OF_DAY = re.compile(r"(\d\d?:\d\d(?::\d\d)?)(?: ?[-–] ?\d\d?:\d\d(?::\d\d)?)?")


def _stack_columns(
    table: Table, time: Column, times: list[np.ndarray], values: list[Column], others: list[Column]
) -> np.ndarray:
    """Stack `values` into one column, row by row, and return each row's index into `values`."""
    rows = np.repeat(np.arange(len(table)), len(values))
    stacked = concatenate_readings([table.get_values(column.check_usable()) for column in values])
    arrays = {
        time: np.transpose(times).ravel(),
        Column("value", unit=values[0].unit): stacked.reshape(len(values), -1).T.ravel(),
    }
    table.frame = build_frame(arrays | {column: table.frame[column].array[rows] for column in others})
    table.run_indices = table.run_indices[rows]
    return np.arange(len(rows)) % len(values)


def _holds_dates(table: Table, column: Column) -> bool:
    """Return whether the column holds dates, after converting Unix times and digits such as 20240131."""
    is_named = column.kind == "number" and column.is_named_like(names.MAYBE_TIME, names.CALENDAR)
    if is_named and table.frame[column].min() > 19e6:
        table.set_values(column, convert_to_seconds(table, column, is_date=True))
    return column.kind == "date"


def stack_time_value_pairs(table: Table) -> None:
    """Convert a time column beside each tag's values, as trend displays export them, to the long layout."""
    headed = [column for column in table.columns if column.heading]
    time_columns, values = headed[::2], headed[1::2]
    if len(values) < 2 or [column.kind for column in values] != ["number"] * len(time_columns):
        return
    is_paired = all(c.kind == "date" or c.is_named_like(names.MAYBE_TIME) for c in time_columns)
    # Elapsed times have one name and unit, and increase. Other durations, such as a run time, are sensors.
    stems = {(column.name.rstrip("0123456789"), column.unit) for column in time_columns}
    is_elapsed = is_paired and len(stems) == 1 and time_columns[0].unit in SECONDS_PER_UNIT
    if is_elapsed and all(table.frame[column].dropna().is_monotonic_increasing for column in time_columns):
        for column in (column for column in time_columns if column.kind == "number"):
            table.set_values(column, convert_to_seconds(table, column))
    elif not (is_paired and all(_holds_dates(table, column) for column in time_columns)):
        return
    times = [table.get_values(column.check_usable()) for column in time_columns]
    if not all(np.array_equal(times[0], other, equal_nan=True) for other in times[1:]):
        codes = _stack_columns(
            table, time_columns[0], times, values, [c for c in table.columns if c not in headed]
        )
        tags = [
            f"{c.name} [{c.unit}]" if c.heading == c.name and is_unit(c.unit) else c.heading for c in values
        ]
        table.set_values(Column("tag"), build_categorical(codes, tags))
        table.other_columns |= {column.name: "time" for column in time_columns[1:]}
        table.take_rows(table.frame.iloc[:, :2].notna().any(axis=1).to_numpy())


def stack_days(table: Table) -> None:
    """Convert a row per day, with a column per time of day, to one column."""
    slots = {
        c: match[1]
        for c in table.columns
        if (match := _TIME_OF_DAY.fullmatch(c.heading)) and c.kind == "number"
    }
    date = next((c for c in table.columns if len(slots) >= 4 and _holds_dates(table, c)), None)
    if not date or not holds_whole_days(table, date):
        return
    offsets = parse_durations(np.array(list(slots.values()), object))
    offsets += SECONDS_PER_DAY * np.cumsum(np.diff(offsets, prepend=0) < 0)  # the last may be 00:00
    others = [column for column in table.columns if column not in slots and column is not date]
    totals = [
        c
        for c in others
        if c.kind == "number" and not (c.role or c.is_named_like(names.RUN, names.ID, names.LABEL))
    ]
    table.other_columns |= {column.name: "left out: one value per day" for column in totals}
    table.notes.append(f"Each row is a day of {len(slots)} readings, which form one channel.")
    times = [table.get_values(date) + offset for offset in offsets]
    _stack_columns(table, date, times, list(slots), [column for column in others if column not in totals])


def join_files_side_by_side(table: Table) -> bool:
    """Join files that cover the same times with different sensors. Return whether their times differ."""
    sensors = [column for column in table.columns if column.absent_from]
    if not (sensors and table.time_column) or any(run.is_named for run in table.runs):
        return False
    keys = [column for column in table.columns if column not in sensors]
    presence = table.frame[sensors].notna().groupby(table.run_indices).any()
    kinds, column_sets = pd.factorize(np.array([row.tobytes() for row in presence.to_numpy()], object))
    spans = pd.Series(table.times).groupby(row_kinds := kinds[table.run_indices]).agg(["min", "max"])
    are_disjoint = (
        len(column_sets) > 1 and presence.drop_duplicates().sum().max() == 1 and presence.any(axis=1).all()
    )
    shares_sensor = any(
        column.kind == "number" and not column.is_named_like(names.RUN, names.ID, names.COUNTER)
        for column in keys
    )
    if not are_disjoint or shares_sensor or spans["min"].max() >= spans["max"].min():
        return False
    key_arrays = [
        table.times,
        *(
            table.get_values(column)
            for column in keys
            if column.kind == "text" or column.is_named_like(names.RUN, names.ID)
        ),
    ]
    # A time that repeats within one kind of file stays repeated.
    occurrence = table.frame.groupby([row_kinds, *key_arrays], dropna=False).cumcount().to_numpy()
    groups = table.frame.groupby([occurrence, *key_arrays], sort=False, dropna=False).ngroup().to_numpy()
    table.frame = table.frame.groupby(groups).first().reset_index(drop=True)
    table.runs, table.run_indices = table.runs[:1], np.zeros(len(table), np.int32)
    for column in sensors:
        column.absent_from = ""
    table.notes.append(
        f"The {len(presence)} tables hold different sensors at the same times, so they are joined."
    )
    return bool(len(table) > 1.1 * np.bincount(row_kinds).min())


def pivot_long_table(
    table: Table, tag: Column, value: Column, options: DataSettings, step: float | None
) -> None:
    """Give each tag a column, on even steps. The files of one unit share a timeline."""
    tag_names = list(table.convert_to_text(tag.check_usable()).categories)
    if not tag_names:
        raise TsdiffError(f"{table.name}: the column {tag.name} is empty, so it names no tag.")
    check_size(table.name, 0, len(tag_names), bool(options.channels))
    table.drop_rows(table.frame[tag].isna().to_numpy(), f"have no {tag.name}")
    labels, leaders, run_indices = (
        table.select_columns("condition"),
        dict[tuple, int](),
        table.run_indices.copy(),
    )
    label_values = list(map(table.get_values, labels))
    for run, rows in table.list_runs():
        key = (run.unit * run.is_named, *(str(values[rows.start]) for values in label_values))
        run_indices[rows] = leaders.setdefault(key, run_indices[rows.start])
    table.run_indices = run_indices
    table.take_rows(np.lexsort((table.frame[tag].array.codes, run_indices)))
    codes, values = table.frame[tag].array.codes, table.get_values(value.check_usable())
    starts = table.mark_run_starts() | mark_changes(codes)
    localize_times(table, options.timezone, starts)

    measure = next((c for c in table.columns if c.kind == "text" and c.is_named_like(names.MEASURE)), None)
    columns = [
        Column(name, unit=unit, heading=heading)
        for (name, unit), heading in zip(split_units(tag_names), tag_names, strict=True)
    ]
    classes: dict[Column, tuple[str, ...]] = dict.fromkeys(
        sorted(columns, key=lambda column: names.normalize_name(column.name)), ()
    )
    for states in table.select_columns("states"):  # a tag that mostly reports words is text
        state_codes = table.get_values(states)
        is_text = np.bincount(codes, ~np.isnan(state_codes)) > np.bincount(codes, ~np.isnan(values))
        values = np.where(is_text[codes], state_codes, values)
        for index in np.flatnonzero(is_text):
            columns[index].kind, classes[columns[index]] = "text", table.get_classes(states)
        del table.frame[states]
    reports: dict[int, dict[Column, Reports]] = {}
    for rows in to_slices(starts):
        column = columns[codes[rows.start]]
        reports.setdefault(table.run_indices[rows.start], {})[column] = _sort_reports(
            table, column, Reports(table.times[rows], values[rows]), options
        )
        column.unit = column.unit or (table.get_text(measure, rows.start) if measure else "")
    free = table.list_free_columns(options)
    for column in table.columns:
        if column in labels or column.is_named_like(names.LABEL) or not (column.role or column in free):
            classes[column], carried = table.get_classes(column), table.get_values(column)
            for _, rows in table.list_runs():
                times, first = np.unique(table.times[rows], return_index=True)
                reports[table.run_indices[rows.start]][column] = Reports(times, carried[rows][first])
        else:
            roles = {measure: "unit of measure", tag: "tag", value: "value"}
            table.other_columns[column.name] = roles.get(column, "left out: not a tag's value")
    if value.invalid_cells:
        table.notes.append(
            f"{value.name} holds words such as {names.format_list(list(value.invalid_cells), 3)}."
        )
    resample_reports(table, classes, reports, step, options.max_hole)


def _sort_reports(table: Table, tag: Column, reports: Reports, options: DataSettings) -> Reports:
    """Return one tag's reports sorted by time, keeping the first of those that share a time."""
    order = np.argsort(reports.times, kind="stable")
    times, values = reports.times[order], reports.values[order]
    is_first = mark_changes(times)
    if (conflicts := ~is_first & mark_changes(np.nan_to_num(values))).any():
        problem = (
            f"{tag.name} has different values for one time, first {format_time(table, times[conflicts][0])}"
        )
        if conflicts.mean() > MAX_REPEATED_FRACTION and not options.resample:
            raise TsdiffError(
                f"{table.name}: {problem}. If they are of several machines, name their --run-column. "
                "If the timestamps are coarser than the reports, --resample keeps the first at each time."
            )
        table.notes.append(f"{problem}. {conflicts.sum():,} later reports are left out.")
    values = values[is_first]
    return Reports(
        times[is_first], values if tag.kind == "text" else mask_markers(table, tag, values, options)
    )
