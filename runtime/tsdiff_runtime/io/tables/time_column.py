"""Choose the time column, and convert it to seconds where its unit is known."""

import re

import numpy as np
import pandas as pd

from tsdiff_runtime.data_settings import DataSettings
from tsdiff_runtime.dates import SECONDS_PER_DAY, to_local_seconds
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables import names
from tsdiff_runtime.io.tables.table import Column, Table, mark_changes, to_slices
from tsdiff_runtime.io.tables.timestamps import parse_dates, to_datetimes, to_seconds
from tsdiff_runtime.io.tables.units import SECONDS_PER_UNIT

UNIX_RANGE = (6e8, 2.6e9)  # 1989 to 2052, in seconds
SERIAL_EPOCHS = (25_569, 719_529)  # 1970 as a day number of Excel and of MATLAB
FILETIME_EPOCH = 11_644_473_600  # seconds from 1601, where Windows starts to count ticks of 100 ns, to 1970
DIGIT_FORMATS = {1: "%Y%m%d", 10**4: "%Y%m%d%H%M", 10**6: "%Y%m%d%H%M%S"}  # by the factor on YYYYMMDD
SAMPLE_SIZE = 100_000
_TIMESTAMP_NAME = re.compile(r"(.* )?(date|(date ?)?time( ?stamp)?)( .*)?")
_END_NAME = re.compile(r"(.* )?(end|until|to|stop|bis)( .*)?")
_MILLISECOND_NAME = re.compile(r"millitm|milli ?sec(ond)?s?|millis")


def set_time_column(table: Table, options: DataSettings) -> None:
    """Set `table.time_column` if there is one, and drop the rows without a time."""
    free = table.list_free_columns(options)
    time = (
        table.require_column(options.time_column, "--time-column")
        if options.time_column
        else _propose_time_column(table, free)
    )
    if (
        options.date_format
        and not table.model_schema
        and not any(column.date_format for column in table.columns)
    ):
        problem = f"--date-format '{options.date_format}' fits no column of {table.name}."
        if time is None or time.kind != "date":
            raise TsdiffError(problem + (f" {time.name} has '{table.get_text(time, 0)}'." if time else ""))
        table.notes.append(problem)
    if time is None:
        return
    if time.check_usable().kind == "text" and (glued := re.search(r":\d\d([|;\t])", table.get_text(time, 0))):
        raise TsdiffError(
            f"{table.name}: {time.name} holds a time and more values in one cell, '{glued.string}'. Save the "
            f"file with one separator in place of '{glued[1]}' and the other, and only values on each row."
        )
    if time.kind == "text":
        raise TsdiffError(
            f"{table.name}: {time.name} holds text such as '{table.get_classes(time)[0]}', and not times. "
            "If they are times, give their --date-format, such as '%d.%m.%Y %H:%M'."
        )
    if time.absent_from:
        raise TsdiffError(f"{time.absent_from} has no column '{time.name}', the time column of other files.")
    table.time_column, time.role, table.other_columns[time.name] = time, "time", "time"
    if time.kind == "number":
        table.set_values(time, convert_to_seconds(table, time))
    _add_time_parts(table, time, [column for column in free if column is not time])
    table.update_layout(date_order=time.date_order)
    table.notes += filter(None, [time.note])
    if (is_missing := np.isnan(table.times)).mean() > 0.5:
        raise TsdiffError(f"{table.name}: {time.name} is empty on most rows. Fill it, or --drop it.")
    table.drop_rows(is_missing, f"have no readable {time.name}")


def format_time(table: Table, value: float) -> str:
    return str(pd.Timestamp(round(value * 1000), unit="ms")) if table.has_dates else f"{value:g}"


def _propose_time_column(table: Table, free: list[Column]) -> Column | None:
    samples = {column: table.get_values(column)[:SAMPLE_SIZE] for column in free}
    # Of several, the one that changes most often wins: a batch's start time is not the time column.
    change_rates = {column: mark_changes(values).mean() for column, values in samples.items()}
    timed = [column for column in free if column.kind in ("date", "duration")]
    if len({column.kind for column in timed}) == 2 or any(change_rates[column] > 0.5 for column in timed):
        starts = [column for column in timed if not column.is_named_like(_END_NAME)]
        timed = starts if 2 * len(starts) == len(timed) else timed  # intervals are dated by their start
        best = max(timed, key=lambda column: (column.kind == "date", change_rates[column]))
        return _prefer_cumulative_time(best, samples)
    for column in free:  # times in an unknown format must not pass for remarks
        if len(classes := table.get_classes(column)) > min(32, len(table) / 2):
            pattern = (
                r"(\D*\d){6}" if column.is_named_like(_TIMESTAMP_NAME) else r"(?=(\D*\d){6}).{0,30}\d:\d\d"
            )
            if column.is_named_like(names.TIME) or all(re.match(pattern, text) for text in classes[:9]):
                return column
    numeric = [column for column in free if column.kind == "number" and np.nan_to_num(samples[column]).any()]
    timed += [c for c in numeric if c.is_named_like(names.TIME) and not is_misnamed_sensor(table, c)]
    for column in numeric:
        steps = np.diff(values := samples[column])
        # A unit identifies the time in any language. It is case-sensitive here: mS is a conductance.
        has_time_unit = column is table.columns[0] and column.unit in SECONDS_PER_UNIT
        is_candidate = column.is_named_like(names.MAYBE_TIME) or UNIX_RANGE[0] < values[0] < UNIX_RANGE[1]
        if (has_time_unit or is_candidate) and (steps > 0).sum() > 0.9 * len(steps):
            is_steady = np.isclose(steps, _compute_typical_step(values), 0.25, 0).mean() > 0.8
            if is_steady or has_time_unit or column.is_named_like(names.ELAPSED):
                timed.append(column)
    changing = [column for column in timed if mark_changes(table.get_values(column)).sum() > len(table.runs)]
    if not changing:
        return None
    return _prefer_cumulative_time(max(changing, key=lambda column: round(change_rates[column], 1)), samples)


def _prefer_cumulative_time(time: Column, samples: dict[Column, np.ndarray]) -> Column:
    """Return `time`, or a column with the same steps that restarts less often, such as a total test time."""
    if time.kind != "duration" and names.normalize_name(time.unit) not in SECONDS_PER_UNIT:
        return time
    steps = np.diff(samples[time])
    for column, values in samples.items():
        if (column.kind, column.unit) == (time.kind, time.unit):
            other_steps = np.diff(values)
            has_fewer_restarts = (other_steps < 0).sum() < (steps < 0).sum()
            if has_fewer_restarts and np.isclose(other_steps, steps, 0.01, 0).mean() > 0.8:
                return column
    return time


def is_misnamed_sensor(table: Table, column: Column) -> bool:
    """Return whether it is a sensor named like an id or a time: the gas NO, the current Id, a Cycle time."""
    if column.kind != "number" or names.split_words(column.name) not in ("no", "id", "cycle"):
        return False
    steps = np.diff(values := table.get_values(column)[:SAMPLE_SIZE])
    fluctuates = min((steps > 0).sum(), (steps < 0).sum()) > 0.1 * len(steps)
    # Ids and cycles may also come in any order, but they are non-negative integers.
    return bool(fluctuates and (column.name == "NO" or not table.is_integer(column) or (values < 0).any()))


def _compute_typical_step(values: np.ndarray) -> float:
    steps = np.abs(np.diff(values[:SAMPLE_SIZE]))
    return float(np.median(steps[steps > 0])) if (steps > 0).any() else 0.0


def convert_to_seconds(table: Table, column: Column, is_date: bool = False) -> np.ndarray:
    """Return a numeric column as dates or seconds if it shows its unit, and update `column.kind`."""
    values = table.get_values(column).astype(np.float64, copy=False)
    level, step = pd.Series(values).dropna().head(SAMPLE_SIZE).median(), _compute_typical_step(values)
    words = names.split_words(column.name).split() or [""]
    is_date = is_date or "date" in words[0] or "date" in words
    column.kind = "date"
    for factor, pattern in DIGIT_FORMATS.items():
        if 19e6 < level / factor < 21e6 and (is_date or factor > 1) and table.is_integer(column):
            seconds = parse_dates(np.nan_to_num(values).astype(np.int64).astype(str), pattern)
            if is_date or np.isfinite(seconds).mean() > 0.9:
                return seconds
    for factor, epoch in ((1, 0), (10**3, 0), (10**6, 0), (10**9, 0), (10**7, FILETIME_EPOCH)):
        if UNIX_RANGE[0] < level / factor - epoch < UNIX_RANGE[1]:
            column.timezone = "UTC"
            return values / factor - epoch if epoch else values / factor
    # A step such as 1/1440 is a minute in days. One such as 0.01 is more likely in seconds.
    is_in_days = is_date or (step < 1 and abs(step * 1e4 - round(step * 1e4)) > 0.01)
    for epoch in SERIAL_EPOCHS if is_in_days and not column.unit else ():
        if UNIX_RANGE[0] < (level - epoch) * SECONDS_PER_DAY < UNIX_RANGE[1]:
            return np.round((values - epoch) * SECONDS_PER_DAY, 0 if step * SECONDS_PER_DAY > 0.9 else 3)
    unit = SECONDS_PER_UNIT.get(names.normalize_name(column.unit)) or SECONDS_PER_UNIT.get(words[-1])
    if not unit and 0 < step < 1 and not table.sample_rate:
        table.notes.append(f"{column.name} is assumed to be in seconds. If it is not, give --sample-rate.")
        unit = 1.0
    column.kind, column.seconds_per_unit = "duration" if unit else "number", unit or 1.0
    return values * column.seconds_per_unit


def holds_whole_days(table: Table, column: Column) -> bool:
    dates = table.frame[column].dropna().to_numpy()
    return not (
        (to_local_seconds(dates, column.timezone) if column.timezone else dates) % SECONDS_PER_DAY
    ).any()


def _add_time_parts(table: Table, time: Column, free: list[Column]) -> None:
    """Join a date, a time of day and milliseconds. A time of day alone continues past midnight."""

    def count_backward_steps(column: Column) -> int:
        """With the wrong partner, such as an interval's end date, the time goes back at midnight."""
        steps = np.diff(table.times[:SAMPLE_SIZE] + table.get_values(column)[:SAMPLE_SIZE])
        return min((steps < 0).sum(), (steps > 0).sum())

    partners = [column for column in free if {column.kind, time.kind} == {"date", "duration"}]
    other = min(partners, key=lambda c: (count_backward_steps(c), c.is_named_like(_END_NAME)), default=None)
    if other and holds_whole_days(table, date := time if time.kind == "date" else other):
        table.set_values(time, table.times + table.get_values(other.check_usable()))
        time.kind, time.heading, time.timezone = "date", date.heading, date.timezone
        time.date_order, time.note = date.date_order, date.note
        table.remove_column(other, "time")
    elif time.kind == "duration" and 0.9 * SECONDS_PER_DAY < np.nanmax(table.times) < SECONDS_PER_DAY:
        is_midnight = np.diff(table.times, prepend=0) < -0.9 * SECONDS_PER_DAY
        if (table.times[is_midnight] < 0.1 * SECONDS_PER_DAY).all():
            table.set_values(time, table.times + SECONDS_PER_DAY * np.cumsum(is_midnight))
    for column in free if time.kind != "number" else ():
        if column.kind == "number" and _holds_milliseconds(table, column):
            table.set_values(time, table.times + table.get_values(column).astype(np.float64) / 1000)
            return table.remove_column(column, "time")


def _holds_milliseconds(table: Table, column: Column) -> bool:
    """Return whether it holds integers below 1000 that, by name or by effect, refine whole seconds."""
    times, values = table.times[:SAMPLE_SIZE], table.get_values(column)[:SAMPLE_SIZE]
    is_repeat = np.diff(times) == 0
    is_named = column.is_named_like(_MILLISECOND_NAME)
    if (
        not (is_named or is_repeat.sum() > 0.3 * len(times))
        or np.nansum(times % 1)
        or not ((values >= 0) & (values < 1000) & (values % 1 == 0)).all()
    ):
        return False
    steps = np.diff(times + values / 1000)
    return is_named or bool(
        np.isclose(steps, np.median(steps), 0.25, 0).mean() > 0.9 and np.median(steps) > 0
    )


def convert_to_utc(
    local: np.ndarray, zone: str, starts: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return UTC seconds, and a mask of the times that the zone skips, which keep the earlier offset.

    In each series that `starts` begins, the row order resolves the hour that repeats in autumn.
    """
    is_first = np.ones(len(local), bool)
    for rows in to_slices(starts) if starts is not None else ():
        order = slice(None, None, -1 if local[rows.start] > local[rows.stop - 1] else 1)
        times = local[rows][order]
        is_first[rows][order][1:] = times[1:] > np.maximum.accumulate(times)[:-1]
    naive = to_datetimes(local)
    offsets = to_seconds(naive) - to_seconds(naive.tz_localize(zone, ambiguous=is_first, nonexistent="NaT"))
    if (is_skipped := np.isnan(offsets)).any():
        day_before = local[is_skipped] - SECONDS_PER_DAY
        offsets[is_skipped] = to_local_seconds(day_before, zone) - day_before
    return local - offsets, is_skipped


def localize_times(table: Table, zone: str, starts: np.ndarray) -> None:
    time = table.time_column
    if not (zone and time and table.has_dates) or time.timezone:
        return
    utc, is_skipped = convert_to_utc(table.times, zone, starts)
    if is_skipped.any() and _compute_typical_step(table.times) <= 3600:
        raise TsdiffError(
            f"{table.name} has a row at {format_time(table, table.times[is_skipped][0])}, a time that {zone} "
            "skips. If the logger keeps one time all year, leave --timezone out."
        )
    table.set_values(time, utc)
    time.timezone = zone
