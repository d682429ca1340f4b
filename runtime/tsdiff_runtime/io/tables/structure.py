"""Propose which columns are the time, the runs, the tags and their values, and apply that to the table."""

import numpy as np
import pandas as pd
from msgspec import structs

from tsdiff_runtime.data_settings import DataSettings
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables import names, reshaping, runs
from tsdiff_runtime.io.tables.ordering import order_rows
from tsdiff_runtime.io.tables.quality import apply_quality
from tsdiff_runtime.io.tables.table import (
    FILE_COLUMN,
    Column,
    Table,
    build_categorical,
)
from tsdiff_runtime.io.tables.time_column import localize_times, set_time_column


def rename_columns(table: Table, options: DataSettings) -> None:
    """Apply --rename to the columns that are present."""
    detected = {
        table.find_column(old): new.strip()
        for old, _, new in (entry.rpartition("=") for entry in options.rename)
    }
    for column in filter(None, detected):
        column.heading, column.name = column.heading or column.name, detected[column]
    keys = [names.normalize_name(column.name) for column in table.columns]
    for column in filter(None, detected):
        if keys.count(names.normalize_name(column.name)) > 1:
            raise TsdiffError(f"--rename gives {table.name} two columns named '{column.name}'.")


def apply_structure(table: Table, options: DataSettings, step: float | None) -> bool:
    """Set the time column and the runs, and make the table wide. Return whether it needs resampling.

    The long layout is resampled here, to `step` if that is given.
    """
    are_files_runs = FILE_COLUMN in options.run_column and not table.find_column(FILE_COLUMN)
    if are_files_runs:
        options = structs.replace(
            options, run_column=tuple(name for name in options.run_column if name != FILE_COLUMN)
        )
    set_time_column(table, options)
    needs_resampling = reshaping.join_files_side_by_side(table)
    tag, value = _propose_tag_and_value(table, options)
    apply_quality(table, options)
    ids = runs.propose_run_columns(table, options, tag)
    runs.group_runs(table, ids)
    if tag and value:
        reshaping.pivot_long_table(table, tag, value, options, step)
        rename_columns(table, options)
        # Only now can a tag, such as a batch number, be a --run-column.
        done = set(map(names.normalize_name, (*table.other_columns, *table.run_headings)))
        pending = [name for name in options.run_column if names.normalize_name(name) not in done]
        detected = (
            table.find_column(name) if table.model_schema else table.require_column(name, "--run-column")
            for name in pending
        )
        runs.group_runs(table, list(filter(None, detected)))
        return False
    for column in table.select_columns("states"):
        del table.frame[column]
    if not (table.time_column or ids) and (counter := runs.find_row_counter(table)):
        table.time_column, counter.role, table.other_columns[counter.name] = counter, "time", "time"
        table.set_values(counter, table.times.astype(np.float64))
        order_rows(table)  # now, so that a column that numbers the runs is recognised
    if not table.time_column and options.resample and not table.model_schema:
        if not table.sample_rate:
            raise TsdiffError("--resample needs a --time-column or a --sample-rate.")
        table.time_column = Column("time", "duration", role="time")
        table.set_values(table.time_column, np.arange(len(table)) / table.sample_rate)
    localize_times(table, options.timezone, table.mark_run_starts())
    return needs_resampling


def _propose_tag_and_value(table: Table, options: DataSettings) -> tuple[Column | None, Column | None]:
    """Return the long layout's tag and value columns, and give them those roles."""
    if options.tag_column == FILE_COLUMN and not table.find_column(FILE_COLUMN):
        are_stems_distinct = len({run.asset for run in table.runs}) == len(table.runs)
        stems = [run.asset if are_stems_distinct else run.unit for run in table.runs]
        table.set_values(Column(FILE_COLUMN), build_categorical(table.run_indices, stems))
    _combine_tag_columns(table)
    detected: list[Column | None] = []
    for role, name, pattern in (
        ("tag", options.tag_column, names.TAG),
        ("value", options.value_column, names.VALUE),
    ):
        candidates = [c for c in table.columns if c.role == role] + [
            c for c in table.select_columns("") if c.is_named_like(pattern)
        ]
        if role == "tag" and len(candidates) > 1 and _names_tag_ids(table, options, *candidates[:2]):
            candidates[:2] = candidates[1::-1]
        detected.append(
            table.require_column(name, f"--{role}-column") if name else next(iter(candidates), None)
        )
        for column in candidates:
            column.role = ""
    tag, value = detected
    if (options.tag_column or options.value_column) and not (tag and value and table.time_column):
        raise TsdiffError("The long layout needs a --tag-column, a --value-column and a --time-column.")
    if not (tag and value and table.is_integer(tag)):
        return None, None
    if not table.time_column:
        raise TsdiffError(
            f"{table.name} has a {tag.name} and a {value.name} on each row, but no --time-column."
        )
    tag.role, value.role = "tag", "value"
    return tag, value


def _names_tag_ids(table: Table, options: DataSettings, ids: Column, labels: Column) -> bool:
    """Return whether `labels` maps one-to-one to the numbers in `ids`, which `options` do not use."""
    selected = (*(options.channels or ()), *options.rename, *options.drop)
    if (ids.kind, labels.kind) != ("number", "text") or any(s.partition("=")[0].isdigit() for s in selected):
        return False
    pairs = table.frame[[ids, labels]].drop_duplicates()
    return bool((pairs.nunique() == len(pairs)).all())


def _combine_tag_columns(table: Table) -> None:
    """Name each tag by its field, or as measurement.field where fields repeat across measurements."""
    if len(parts := sorted(table.select_columns("tag"), key=lambda column: column.heading)) < 2:
        return
    field, measurement = parts[:2]  # _field sorts before _measurement
    codes, pairs = pd.MultiIndex.from_arrays(
        [table.convert_to_text(c) for c in (measurement, field)]
    ).factorize()
    if len(pairs) > len(table.get_classes(field)):
        words = [
            f"{first}.{second}" if len(table.get_classes(field)) > 1 else first for first, second in pairs
        ]
        table.set_values(field, build_categorical(codes, words))
    table.remove_column(measurement, "tag")
