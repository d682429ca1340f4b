"""Concatenate the files' tables, with their columns matched by name."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from pathlib import PurePath
from typing import Any

import numpy as np
from scipy.signal import resample_poly

from tsdiff_runtime.data_settings import DataSettings
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables import names
from tsdiff_runtime.io.tables.markers import mask_listed_markers
from tsdiff_runtime.io.tables.precision import concatenate_readings
from tsdiff_runtime.io.tables.structure import rename_columns
from tsdiff_runtime.io.tables.table import AmbiguousLayoutError, Column, Table, TableRun, build_categorical
from tsdiff_runtime.io.tables.units import is_unit, normalize_unit

MIN_FREED_ROWS = 10_000  # deleting a column is slow, so it is done only where that frees much memory
MAX_RATE_DENOMINATOR = 1000  # of the ratio of two sample rates


def merge_tables(tables: Sequence[Table], options: DataSettings, model_rate: float | None) -> Table:
    """Return one table with a run per input. Large inputs are emptied, column by column."""
    _keep_distinguishing_brackets([column for table in tables for column in table.columns])
    _name_values_after_files(tables)
    for table in tables:
        rename_columns(table, options)
        mask_listed_markers(table, options)
        table.sample_rate = table.sample_rate or options.sample_rate
    notes = [note for table in tables for note in table.notes]
    rate = _resample_to_common_rate(tables, options, model_rate, notes)
    by_name: dict[str, dict[Table, Column]] = {}
    for table in tables:
        for column in table.columns:
            by_name.setdefault(names.normalize_name(column.name), {})[table] = column
    files = [PurePath(table.name).name for table in tables]
    if len(set(files)) < len(files):
        files = ["/".join(PurePath(table.name).parts[-2:]) for table in tables]
    if len(set(files)) < len(files):
        files = [f"{file} ({number})" for number, file in enumerate(files, 1)]
    return Table.from_arrays(
        tables[0].name if len(tables) == 1 else "The data",
        dict(_concatenate_column(parts, tables) for parts in by_name.values()),
        sample_rate=rate,
        window=tables[0].window if len({table.window for table in tables}) == 1 else None,
        notes=notes,
        other_columns={name: role for table in tables for name, role in table.other_columns.items()},
        layout=next((table.layout for table in tables if table.layout.decimal), tables[0].layout),
        runs=[
            TableRun(
                table.unit or file,
                table.unit or PurePath(table.name).stem,
                bool(table.unit),
                table.scale,
                path=table.path,
            )
            for table, file in zip(tables, files, strict=True)
        ],
        run_indices=np.repeat(np.arange(len(tables), dtype=np.int32), list(map(len, tables))),
    )


def _keep_distinguishing_brackets(columns: Sequence[Column]) -> None:
    """Treat (A) and (C) as parts of names, and not as units, where another table has (B)."""
    matches = filter(None, (names.BRACKETS.fullmatch(column.heading) for column in columns))
    stems = {match[1] for match in matches if len(match[3] or "") == 1 and not is_unit(match[3])}
    for column in columns:
        if column.name in stems and len(column.unit) == 1:
            column.name, column.unit = column.heading, ""


def _name_values_after_files(tables: Sequence[Table]) -> None:
    """Treat each file as one tag if their columns named like 'Value' are in different units."""
    values = {table: c for table in tables for c in table.columns if c.is_named_like(names.VALUE)}
    has_tags = any(column.is_named_like(names.TAG) for table in tables for column in table.columns)
    if len({normalize_unit(column.unit) for column in values.values() if column.unit}) > 1 and not has_tags:
        for table, column in values.items():
            column.name = column.heading = PurePath(table.name).stem


def _resample_to_common_rate(
    tables: Sequence[Table], options: DataSettings, model_rate: float | None, notes: list[str]
) -> float | None:
    """Downsample to the lowest rate, so that a class cannot be recognised by its rate, and return that."""
    rates = {table: table.sample_rate for table in tables if table.sample_rate}
    if not rates:
        return None
    if unrated := [table.name for table in tables if table not in rates]:
        raise TsdiffError(f"{unrated[0]} has no sample rate, and other files have. Give --sample-rate.")
    rate = min(*rates.values(), options.sample_rate or np.inf, model_rate or np.inf)
    if rate < (options.sample_rate or 0):
        raise TsdiffError(f"Some of the data is sampled at {rate:g} Hz, which is below --sample-rate.")
    faster = [table for table in tables if not np.isclose(rates[table], rate)]
    for table in faster:
        ratio = Fraction(rate / rates[table]).limit_denominator(MAX_RATE_DENOMINATOR)
        if not ratio or table.window:
            raise TsdiffError(f"{table.name} is sampled at {rates[table]:g} Hz, and others at {rate:g} Hz.")
        filtered = {}
        for column in table.select_columns("", "sensor"):
            if column.kind == "number" and not column.is_named_like(
                names.TIME, names.RUN, names.LABEL, names.COUNTER
            ):
                if np.isnan(values := table.get_values(column)).any():
                    raise TsdiffError(
                        f"{table.name}, {column.name} has missing values, so it cannot be downsampled."
                    )
                if len(np.unique(values[:100_000])) > 2:
                    filtered[column] = resample_poly(
                        values, ratio.numerator, ratio.denominator, padtype="mean"
                    )
        table.take_rows(np.arange(0, len(table) * ratio.numerator, ratio.denominator) // ratio.numerator)
        for column, values in filtered.items():
            table.set_values(column, values)
    if faster:
        notes.append(
            f"Filtered and resampled to {rate:g} Hz: {names.format_list([t.name for t in faster], 4)}."
        )
    return rate


def _concatenate_column(parts: dict[Table, Column], tables: Sequence[Table]) -> tuple[Column, Any]:
    if len(tables) == 1:
        return parts[tables[0]], tables[0].frame[parts[tables[0]]]
    filled = {table: part for table, part in parts.items() if table.frame[part].notna().any()} or parts
    first_table, column = next(iter(filled.items()))
    for attribute in ("unit", "error", "date_order", "note"):
        if stated := [value for part in parts.values() if (value := getattr(part, attribute))]:
            setattr(column, attribute, stated[0])
    if isinstance(column.error, AmbiguousLayoutError) and column.note and column.date_order:
        # One file of a series, such as that of the 13th, settles the date order of the others.
        column.error.alternatives, column.error.is_exhaustive = [{"date_order": column.date_order}], True
    kinds = {part.kind for part in filled.values()}
    may_be_text = kinds == {"number", "text"} and (
        column.role or column.is_named_like(names.RUN, names.LABEL, names.TAG)
    )
    for table, part in filled.items():
        expected, actual = (f"{'zoned ' * bool(c.timezone)}{c.kind} cells" for c in (column, part))
        if expected != actual and not may_be_text:
            column.error = column.error or TsdiffError(
                f"{column.name} holds {expected} in {first_table.name}, and {actual} in {table.name}."
            )
        if part.unit and normalize_unit(part.unit) != normalize_unit(column.unit):
            column.error = column.error or TsdiffError(
                f"{column.name} is in {part.unit} in {table.name}, but {column.unit} elsewhere. Convert it."
            )
    column.invalid_cells = sum((part.invalid_cells for part in parts.values()), Counter())
    column.absent_from = next(
        (table.name for table in tables if table not in parts and column.role != "states"), ""
    )
    arrays, words, error = [], list[str](), column.error
    for table in tables:
        if table not in parts:
            arrays.append(np.full(len(table), -1 if "text" in kinds else np.float32("nan")))
        elif "text" in kinds:
            cells = table.convert_to_text(parts[table])
            arrays.append(np.where(cells.codes < 0, -1, cells.codes.astype(np.int32) + len(words)))
            words += cells.categories.tolist()
        else:
            arrays.append(table.get_values(parts[table]))
            if len(table) > MIN_FREED_ROWS:
                del table.frame[parts[table]]
    column.error = error  # converting to text clears it
    return column, build_categorical(
        np.concatenate(arrays), words
    ) if "text" in kinds else concatenate_readings(arrays)
