"""From tables to `Recordings`. Files, DataFrames and arrays all take these steps."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from msgspec import structs

from tsdiff_edge.data.recordings import Recordings, check_condition
from tsdiff_edge.data.regimes import MAX_REGIMES, find_regimes
from tsdiff_edge.data.tables import lives, missing_values
from tsdiff_edge.data.tables.events import read_events
from tsdiff_edge.data.tables.merge import merge_tables
from tsdiff_edge.data.tables.roles import assign_roles
from tsdiff_edge.data.vibration import PRESET, WINDOWS
from tsdiff_runtime.bundle.metadata import REGIME, Channel, Condition, Schema
from tsdiff_runtime.data_settings import MIN_WINDOW, DataSettings
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables import names
from tsdiff_runtime.io.tables.precision import needs_float64, to_float64
from tsdiff_runtime.io.tables.reader import read_table
from tsdiff_runtime.io.tables.table import WINDOW_COLUMN, Column, Table, build_categorical
from tsdiff_runtime.io.tables.verification import is_time_distorted

MIN_VIBRATION_RATE, MIN_VIBRATION_WINDOW = 1000, 256  # Hz and rows, for the vibration preset
MAX_READY_CUT_WINDOW = 256  # rows; longer `window`s in a table are recordings
SHORTER_WINDOWS = (512, 256, 48, 32, 24, 16, 12, MIN_WINDOW)


def build_recordings(
    load_tables: Callable[[DataSettings], Sequence[Table]],
    source: str,
    options: DataSettings,
    model: Schema | None = None,
) -> Recordings:
    """Read the tables as recordings. With `model`, they get its channels, conditions and sample rate."""

    def load_cells(changed: DataSettings) -> Table:
        table = merge_tables(load_tables(changed), changed, model.sample_rate if model else None)
        if model:
            table.assume_date_order()
        pa.default_memory_pool().release_unused()
        return table

    if model and model.layout and model.layout.date_order:
        options = structs.replace(options, date_order=options.date_order or model.layout.date_order)
    table = read_table(load_cells, options, lambda table, changed: _select_columns(table, changed, model))
    for column in table.select_columns("sensor") if not options.channels else ():
        if column.markers and table.frame[column].isna().all() and len(table.select_columns("sensor")) > 1:
            table.remove_column(column, "left out: no values")
    channels = model.channels if model else ()
    missing_values.mark_blank_states(
        table, {c.name: c.blank_value for c in channels if c.blank_value is not None}
    )
    hi = None
    if options.events:
        hi = lives.derive_lives_from_events(table, read_events(Path(options.events), table, options), options)
    elif options.run_to_failure:
        hi = lives.derive_lives_to_failure(table, options)
    else:
        lives.fill_running_hi(table, options)
    missing_values.impute_short_gaps(table, options.max_hole)
    _sort_runs(table)
    return _suggest_window(_assemble_recordings(table, source, hi, options.timezone), table)


def _select_columns(table: Table, options: DataSettings, model: Schema | None) -> None:
    # A run that continues another inherits its renames, so its files may have the new names already.
    for old, _, new in (entry.rpartition("=") for entry in options.rename if not model):
        if not table.find_column(new) and names.normalize_name(new) not in map(
            names.normalize_name, table.other_columns
        ):
            table.require_column(old, "--rename")
    remaining = [
        c for c in table.select_columns("") if c.kind == "number" and c.is_named_like(names.REMAINING_LIFE)
    ]
    if remaining and options.run_to_failure:
        remaining[0].role = "condition"
    assign_roles(table, options, model.condition_names if model else ())
    for name in model.channel_names if model else ():  # training may have split its heading differently
        table.require_column(name, "--channel").name = name


def _sort_runs(table: Table) -> None:
    """Sort each unit's runs by date, as its files may have come in any order."""
    if table.has_dates:
        runs = table.list_runs()
        unit_indices = pd.factorize(np.array([run.unit for run, _ in runs], object))[0]
        order = np.lexsort((table.times[[rows.start for _, rows in runs]], unit_indices))
        if (np.diff(order) < 0).any():
            table.take_rows(np.r_[tuple(runs[index][1] for index in order)])


def _compute_sample_rate(table: Table) -> float | None:
    rate = 1 / table.step
    if (
        not table.time_column
        or table.time_column.kind == "number"
        or np.isclose(rate, table.sample_rate or 0, 0.02, 0)
    ):
        return table.sample_rate
    return float(f"{rate:.6g}") if rate >= 1 else 1 / float(f"{table.step:.6g}")


def _assemble_recordings(table: Table, source: str, hi: Condition | None, zone: str) -> Recordings:
    """Move the table's columns into arrays. Each column is freed as it is copied."""
    time, runs, sensors = table.time_column, table.list_runs(), table.select_columns("sensor")
    bounds = np.array([*(rows.start for _, rows in runs), len(table)])
    # Rows that skip time, as daily ones do from Friday to Monday, cannot be dated from their start.
    start_times = table.times[bounds[:-1]] if table.has_dates and not is_time_distorted(table) else None
    markers = {column.name: column.markers for column in sensors if column.markers}
    table.update_layout(
        markers=markers, step=table.step * bool(time), step_in_seconds=bool(time and time.kind != "number")
    )
    dtype = "float64" if any(needs_float64(table.get_values(column)) for column in sensors) else "float32"
    values, readings = np.empty((len(sensors), len(table)), dtype), list(map(table.get_values, sensors))
    table.keep_columns(table.select_columns("condition", "setting"))
    for index in range(len(sensors)):
        values[index] = to_float64(readings.pop(0)) if dtype == "float64" else readings.pop(0)
    values = np.ascontiguousarray(values.T)
    for run, rows in runs:
        if run.scale != 1:
            values[rows] *= run.scale

    conditions, encoded, regime_names, regimes = [], [], tuple[str, ...](), None
    for column in table.select_columns("condition"):
        if column.kind == "text":  # only the classes that some row still has
            table.set_values(
                column, build_categorical(table.frame[column].array.codes, table.get_classes(column))
            )
        classes, cells = table.get_classes(column), table.get_values(column)
        check_condition(column.name, classes, cells)
        if column.name == REGIME:
            regime_names, regimes = classes, cells
        else:
            conditions.append(
                hi
                if hi and hi.name == column.name
                else Condition(column.name, classes, heading=_get_heading(column))
            )
            encoded.append(cells)
    if settings := table.select_columns("setting"):
        regimes, found = pd.factorize(_name_regimes(table, settings, values), sort=True)
        regime_names = tuple(found.tolist())
    schema = Schema(
        source,
        tuple(Channel(c.name, c.unit, heading=_get_heading(c), blank_value=c.blank_value) for c in sensors),
        tuple(conditions),
        regime_names,
        sample_rate=_compute_sample_rate(table),
        timezone=zone or time.timezone if time and time.timezone else "",
        dtype="float64" if dtype == "float64" else "float32",
        time_heading=time.heading if time else "",
        run_headings=table.run_headings,
        layout=table.layout,
    )
    return Recordings(
        schema,
        values,
        np.stack(encoded, axis=1).astype(np.float32, copy=False)
        if encoded
        else np.empty((len(values), 0), np.float32),
        None if regimes is None else regimes.astype(np.int16),
        bounds,
        tuple(run.unit for run, _ in runs),
        other_columns=table.other_columns | {column.name: "regime setting" for column in settings},
        notes=tuple(table.notes),
        start_times=start_times,
    )


def _get_heading(column: Column) -> str:
    return "" if column.heading == column.name else column.heading


def _name_regimes(table: Table, settings: Sequence[Column], sensors: np.ndarray) -> np.ndarray:
    """Return each row's regime name."""
    if any(column.kind == "text" for column in settings):
        codes, points = pd.MultiIndex.from_arrays(list(map(table.convert_to_text, settings))).factorize()
        return np.array(list(map("_".join, points)))[codes]
    setting_names = [column.name for column in settings]
    if (regimes := find_regimes(table.frame[list(settings)].to_numpy(float), setting_names, sensors)) is None:
        raise TsdiffError(
            f"The regime columns ({', '.join(setting_names)}) do not rest at 2 to {MAX_REGIMES} "
            "operating points that move the sensors. Without data.regime_columns, they are sensors."
        )
    return regimes


def _suggest_window(data: Recordings, table: Table) -> Recordings:
    """Add the preset that suits the sample rate, and a window that the recordings can fill."""
    lengths, is_fast = np.diff(data.bounds), (data.schema.sample_rate or 0) >= MIN_VIBRATION_RATE
    default, window = WINDOWS[0] if is_fast else DataSettings().window, table.window
    is_ready_cut = table.other_columns.get(WINDOW_COLUMN) == "run" and np.ptp(lengths) == 0
    if (
        not window
        and is_ready_cut
        and MIN_WINDOW <= lengths[0] <= (WINDOWS[1] if is_fast else MAX_READY_CUT_WINDOW)
    ):
        window = int(lengths[0])
    # Most rows must lie in recordings that hold the window, and those must hold it several times over.
    fitting = (
        n
        for n in (default, *SHORTER_WINDOWS)
        if n <= default and lengths[lengths >= n].sum() >= max(0.75 * lengths.sum(), 4 * n)
    )
    window = window or next(fitting, MIN_WINDOW)
    if is_fast and window >= MIN_VIBRATION_WINDOW:
        return replace(data, preset=PRESET, window=window)
    return replace(data, window=None if window == default else window)
