"""Find the step between rows, and insert an empty row for each one that is missing."""

import numpy as np

from tsdiff_runtime.data_settings import MIN_WINDOW
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables import off_hours
from tsdiff_runtime.io.tables.ordering import JITTER, compute_usual_step
from tsdiff_runtime.io.tables.table import Table, mark_changes
from tsdiff_runtime.io.tables.time_column import format_time

MIN_EVEN_FRACTION = 0.6  # of steps within the jitter of the usual one; fewer require resampling
STEP_TOLERANCE = 0.1  # between a file's usual step and a multiple of the model's
MAX_INPUT_VALUES = 2**25  # in the input of a model


def check_input_size(value_count: float, name: object) -> None:
    if value_count > MAX_INPUT_VALUES:
        raise TsdiffError(
            f"{name} holds over {MAX_INPUT_VALUES:,} values. Cut out the part to fill in or continue."
        )


def measure_step(table: Table) -> bool:
    """Set `table.step`, and return whether the rows keep to it."""
    steps = table.compute_steps()
    step = table.step = compute_usual_step(steps)
    deviations = np.abs(steps - step)
    even_count, step_count = (deviations <= JITTER * step).sum(), np.isfinite(steps).sum()
    if not even_count:
        return True
    # A few late rows do not change a step that is written exactly. Jitter and rounding need the mean.
    close = steps[deviations < step / 2]
    if not ((close == step).mean() > 0.9 and abs(close.mean() / step - 1) < 0.002 and step % 1 == 0):
        table.step = float(f"{close.mean():.9g}")
    for run, rows in table.list_runs() if even_count < 0.98 * step_count and len(table.runs) > 1 else ():
        if (
            len(steps[rows]) > 4 * MIN_WINDOW + 1
            and abs((median := np.median(steps[rows][1:])) / table.step - 1) > JITTER
        ):
            raise TsdiffError(
                f"{run.unit} has a step of {median:g}, and other runs {table.step:g}. Give --resample."
            )
    ratios = steps[deviations > JITTER * step] / step
    on_grid_count = even_count + (np.abs(ratios - np.rint(ratios)) <= JITTER).sum()
    return bool(even_count >= MIN_EVEN_FRACTION * step_count and on_grid_count >= 0.9 * step_count)


def open_short_gaps(table: Table, max_gap_rows: int) -> None:
    """For training: insert the rows of short gaps, and end the run at long ones."""
    _drop_empty_off_hours(table)
    if _drop_extra_rows(table):
        measure_step(table)
    steps = table.compute_steps()
    ends, continues = off_hours.find_pauses(table, table.times, steps, table.step, table.step)
    slots = np.nan_to_num(np.rint(steps / table.step, out=steps), nan=1, copy=False)
    doubles = np.flatnonzero(slots == 2)
    # Rows 1.06 s apart, stamped in whole seconds, skip a second at regular intervals with no row missing.
    if len(doubles) > max(8, 0.01 * len(table)) and table.step == 1 and _is_in_seconds(table):
        low, median, high = np.quantile(np.diff(doubles), (0.25, 0.5, 0.75))
        if high - low < 0.5 * median:
            slots[doubles], table.step = 1, 1 + len(doubles) / len(table)
            table.notes.append("The times are rounded to seconds. The rows are taken as evenly spaced.")
    is_long = slots > max_gap_rows + 1
    table.update_layout(off_hours=bool((ends | continues).any()))
    if (is_pause := (ends | continues) & ~is_long).any():
        table.notes.append(off_hours.NOTE.format(is_pause.sum()))
    if is_long.any():
        first = format_time(table, table.times[is_long.argmax() - 1])
        table.notes.append(f"{is_long.sum():,} long gaps end a recording, the first after {first}.")
    table.split_runs(is_long | ends)
    slots[is_long | is_pause] = 1
    if gap_count := np.count_nonzero(slots > 1):
        table.notes.append(
            f"{gap_count:,} short gaps get their {(slots[slots > 1] - 1).sum():,.0f} missing rows."
        )
        _insert_rows(table, slots)


def open_all_gaps(table: Table, model_step: float | None, channel_count: int) -> bool:
    """For a model's input: insert every missing row. Return False if it must be resampled, as in training."""
    steps, layout = table.compute_steps(), table.model_schema.layout if table.model_schema else None
    if not len(known := steps[~np.isnan(steps)]):
        return True
    median_interval = float(np.median(known[known < 1.5 * np.quantile(known, 0.25)]))  # of rows without a gap
    table.step = step = model_step or median_interval
    if step < 2 * np.median(known) and not (layout and layout.resampled) and _drop_extra_rows(table):
        return open_all_gaps(table, model_step, channel_count)
    slots = np.maximum(np.nan_to_num(np.rint(steps / step), nan=1), 1)
    is_off_grid = np.abs(steps / step - slots) > JITTER
    # Rows every 1.07 s, stamped in whole seconds, are sometimes 2 s apart with none missing.
    if (
        step > 1
        and abs(step - round(step)) >= 0.01
        and not (known % 1).any()
        and abs(median_interval - step) < 1
    ):
        slots[steps < step + 1] = 1
    elif (
        is_off_grid.sum() > 0.1 * len(known)
        or abs(median_interval / step / max(round(median_interval / step), 1) - 1) > STEP_TOLERANCE
    ):
        if layout and layout.resampled:
            return False
        unit = " s" * _is_in_seconds(table)
        summary = (
            f"uneven steps, such as {steps[is_off_grid.argmax()]:g}"
            if np.isclose(median_interval, step, STEP_TOLERANCE)
            else f"a row every {median_interval:g}"
        )
        raise TsdiffError(
            f"{table.name} has {summary}{unit}, and the model every {step:g}{unit}. Resample it."
        )
    ends, _ = off_hours.find_pauses(table, table.times, steps, step, step, bool(layout and layout.off_hours))
    if ends.any():
        table.notes.append(off_hours.NOTE.format(ends.sum()))
        table.split_runs(ends)
        slots[ends] = 1
    check_input_size(slots.sum() * channel_count, f"{table.name}, with its gaps,")
    _insert_rows(table, slots)
    if table.has_dates and (drift := np.abs(table.compute_drifts()[0]).max()) > step:
        table.notes.append(
            f"The results' rows are {step:g} s apart, which moves dates by up to {drift:.0f} s."
        )
    return True


def rejoin_runs(table: Table) -> None:
    """Undo the splits that resampling made at long silences, where the later rows stay on the grid."""
    starts = np.flatnonzero(table.mark_run_starts())
    runs = [table.runs[index] for index in table.run_indices[starts]]
    slots = (table.times[starts] - table.times[starts - 1]) / table.step
    is_new = mark_changes(np.array(runs)) | (slots <= 0.5) | (np.abs(slots - np.rint(slots)) > JITTER)
    table.runs = [run for run, keep in zip(runs, is_new, strict=True) if keep]
    table.run_indices = np.repeat(np.cumsum(is_new, dtype=np.int32) - 1, np.diff(starts, append=len(table)))


def _drop_extra_rows(table: Table) -> bool:
    """Drop the rows that closely follow another, which would stretch the time. Return whether any did."""
    is_extra = table.compute_steps() < JITTER * table.step
    table.drop_rows(is_extra, f"follow another by less than {JITTER:g} of the step")
    return bool(is_extra.any())


def _is_in_seconds(table: Table) -> bool:
    return table.time_column is not None and table.time_column.kind != "number"


def _insert_rows(table: Table, slots: np.ndarray) -> None:
    """Insert `slots[row] - 1` empty rows before each row."""
    assert table.time_column
    counts = np.maximum(slots, 1).astype(np.int64)
    positions = np.cumsum(counts) - 1
    times = (
        np.repeat(table.times, counts) - (np.repeat(positions, counts) - np.arange(counts.sum())) * table.step
    )
    table.frame.index = positions
    table.frame, table.run_indices = (
        table.frame.reindex(range(len(times))),
        np.repeat(table.run_indices, counts),
    )
    table.set_values(table.time_column, times)


def _drop_empty_off_hours(table: Table) -> None:
    """Drop dated rows without readings, such as a sheet may have for every Saturday and Sunday."""
    has_reading = table.mark_rows_with_readings()
    if has_reading.any() and not has_reading.all():
        times = table.times[has_reading]
        steps = np.where(mark_changes(table.run_indices[has_reading]), np.nan, np.diff(times, prepend=np.nan))
        if np.any(off_hours.find_pauses(table, times, steps, table.step, table.step)):
            table.drop_rows(~has_reading, "in off hours hold no reading")
