"""Find the columns that name a machine or a batch, and group the rows by them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from tsdiff_runtime.data_settings import MIN_WINDOW, DataSettings
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables import names
from tsdiff_runtime.io.tables.table import WINDOW_COLUMN, Column, Table, mark_changes
from tsdiff_runtime.io.tables.time_column import is_misnamed_sensor

MAX_REPEATED_FRACTION = 0.3  # of rows that repeat a time; more means several machines, or coarse timestamps
SAMPLE_SIZE = 200_000


def propose_run_columns(table: Table, options: DataSettings, tag: Column | None) -> list[Column]:
    """Return the columns in --run-column, or else those whose names and values are like ids."""
    run_columns = table.select_columns("run")
    if options.run_column:  # in the long layout one may be a tag, which is not yet a column
        named = [
            table.find_column(name) if tag else table.require_column(name, "--run-column")
            for name in options.run_column
        ]
        return list(dict.fromkeys([*filter(None, named), *run_columns]))
    free = table.list_free_columns(options)
    for column in free if tag else ():
        if column.may_name_machine and tag and 1 < table.frame[column].nunique() * MIN_WINDOW <= len(table):
            keys = table.frame[[tag, column]].drop_duplicates()
            run_columns += [column] * bool(keys[tag].duplicated().any())
    ids = [
        column
        for column in free
        if (column.is_named_like(names.RUN, names.ID) or _numbers_machines(table, column))
        and not (
            column.is_named_like(names.LABEL) or column in run_columns or is_misnamed_sensor(table, column)
        )
        and not (tag and column.is_named_like(names.MEASURE, names.TAG))
        and _holds_ids(table, column)
    ]
    run_ids = [column for column in ids if column.is_named_like(names.RUN)] or ids[:1]
    if len(run_ids) > 1 and options.run_to_failure:
        raise TsdiffError(
            f"{table.name}: {run_ids[0].name} or {run_ids[1].name} may identify the lives. Give --run-column."
        )
    candidates = [c for c in table.select_columns("") if c.kind == "text" or c.is_named_like(names.MACHINE)]
    return run_columns + run_ids or find_separating_columns(table, candidates, tag)[:1]


def _numbers_machines(table: Table, column: Column) -> bool:
    """Return whether a column such as pump is 1, then 2, then 3. A state or a speed has zeros, or recurs."""
    if column.kind != "number" or not column.is_named_like(names.MACHINE):
        return False
    values = table.get_values(column)
    levels = values[mark_changes(values)]
    return len(levels) > 1 and levels[0] > 0 and bool((np.diff(levels) == 1).all())


def _holds_ids(table: Table, column: Column) -> bool:
    if (
        column.error
        or column.absent_from
        or column.kind in ("date", "duration")
        or not table.is_integer(column)
    ):
        return False
    values, name = pd.Series(table.get_values(column)).dropna(), names.split_words(column.name)
    count, steps = values.nunique(), np.diff(values)
    is_switch = name in ("run", "engine", "window") and count == 2 and np.count_nonzero(steps) > 1
    is_wear = name == "life" and (steps < 0).sum() > (steps > 0).sum()
    return 0 < 2 * count <= len(table) and not is_switch and not is_wear


def find_separating_columns(
    table: Table, candidates: Sequence[Column], tag: Column | None = None
) -> list[Column]:
    """Return the candidates that distinguish the rows of one time, best first."""

    def compute_repeated_fraction(*columns: Column | None) -> float:
        keys = [table.run_indices, table.times, *map(table.get_values, filter(None, (tag, *columns)))]
        return pd.DataFrame({index: key[:SAMPLE_SIZE] for index, key in enumerate(keys)}).duplicated().mean()

    if (
        not (table.time_column and candidates)
        or (repeated := compute_repeated_fraction()) < MAX_REPEATED_FRACTION
    ):
        return []
    remaining = {
        column: compute_repeated_fraction(column)
        for column in candidates
        if table.is_integer(column) and table.frame[column].nunique() * MIN_WINDOW <= len(table)
    }
    # A machine's times may also repeat, as in the autumn hour.
    return sorted(
        (column for column in remaining if remaining[column] < repeated / 4), key=remaining.__getitem__
    )


def find_row_counter(table: Table) -> Column | None:
    """Return a column that counts rows and restarts, which marks the runs of a table without times."""
    for column in table.select_columns(""):
        values = table.get_values(column)
        if column.kind == "number" and values[0] in (0, 1) and not column.is_named_like(names.CALENDAR):
            is_reset = np.diff(values) != 1
            restarts = (
                0 < is_reset.sum() * MIN_WINDOW < len(table) and (values[1:][is_reset] == values[0]).all()
            )
            if (
                restarts and values[:-1][is_reset].min() < values.max()
            ):  # a fixed period numbers packets or days
                return column
    return None


def group_runs(table: Table, columns: Sequence[Column]) -> None:
    """Make one run per file and combination of ids, with its rows contiguous and in their order."""
    if not columns:
        return
    groups = table.run_indices
    for column in columns:
        ids = table.convert_to_text(column.check_usable())
        if ids.categories.empty:
            raise TsdiffError(f"{table.name}: the column {column.name} is empty, so it names no run.")
        if missing_count := ids.isna().sum():  # an id that is written once, as in merged cells
            table.set_values(column, ids := table.frame[column].ffill().bfill().array)
            table.notes.append(
                f"{missing_count:,} rows have no {column.name}, and take that of the row above."
            )
        groups = pd.factorize(groups * np.int64(len(ids.categories)) + ids.codes)[0]
    starts = mark_changes(groups)
    # Without times, an id that returns after other rows starts a new run, unless the rows alternate.
    if starts.sum() > groups.max() + 1 and (table.time_column or starts.sum() * MIN_WINDOW > len(groups)):
        table.take_rows(order := np.argsort(groups, kind="stable"))
        starts = mark_changes(groups[order])
    asset = next((column for column in columns if column.is_named_like(names.ASSET)), columns[0])
    # Dates put the ids of all files on one timeline. Otherwise each file numbers its runs separately.
    are_ids_shared = len(table.runs) == 1 or table.has_dates
    machine_columns, runs = [column for column in columns if column.name != WINDOW_COLUMN], []
    for index, *cells in zip(
        table.run_indices[starts], *(table.frame[column][starts] for column in columns), strict=True
    ):
        run, texts = table.runs[index], dict(zip(columns, cells, strict=True))
        unit = ", ".join(f"{column.name} {text}" for column, text in texts.items())
        unit = unit if are_ids_shared and not run.is_named else f"{run.unit}, {unit}"
        machine = ", ".join(filter(None, [run.machine, *map(texts.get, machine_columns)]))
        runs.append(
            replace(
                run,
                unit=unit,
                asset=run.asset if run.is_named else texts[asset],
                is_named=True,
                machine=machine,
            )
        )
    table.runs, table.run_indices = runs, np.cumsum(starts, dtype=np.int32) - 1
    for column in columns:
        table.remove_column(column, "run")
    table.run_headings += tuple(column.heading for column in machine_columns if column.heading)
