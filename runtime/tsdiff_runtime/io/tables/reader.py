"""`read_table`, the one reader for training, evaluation and the device.

It proposes a layout (`header`, `structure`), applies it, and verifies the result (`verification`). A step
that finds several layouts plausible raises `AmbiguousLayoutError`, and each is then tried on the whole file.
"""

import shlex
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import structs

from tsdiff_runtime.data_settings import DataSettings, parse_step_seconds
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables import gaps, markers, model_input, reshaping
from tsdiff_runtime.io.tables.ordering import order_rows
from tsdiff_runtime.io.tables.resampling import resample_rows
from tsdiff_runtime.io.tables.structure import apply_structure
from tsdiff_runtime.io.tables.table import AmbiguousLayoutError, Table
from tsdiff_runtime.io.tables.verification import (
    SourceSummary,
    exclude_clocks,
    verify_quantities,
    verify_table,
    verify_time_column,
)

Changes = dict[str, Any]  # to the options


def read_table(
    load_cells: Callable[[DataSettings], Table],
    options: DataSettings,
    assign_roles: Callable[[Table, DataSettings], None],
) -> Table:
    """Return a verified wide table whose rows, within each run, are `table.step` apart. NaN is missing.

    `load_cells` returns the parsed files, and is called again for each layout that is tried.
    `assign_roles` leaves only the columns to model, with their roles.
    """

    def read_with(changes: Changes) -> Table:
        changed = structs.replace(options, **changes)
        return _apply_and_verify(load_cells(changed), changed, assign_roles)

    def list_passing(error: AmbiguousLayoutError, base_changes: Changes) -> list[Changes]:
        passing = []
        for changes in (
            base_changes | other for other in error.alternatives if other.keys().isdisjoint(base_changes)
        ):
            with suppress(TsdiffError):
                try:
                    read_with(changes)
                    passing.append(changes)
                except AmbiguousLayoutError as next_error:
                    passing += list_passing(next_error, changes)
        return passing

    try:
        return read_with({})
    except AmbiguousLayoutError as error:
        question = error.with_traceback(None)  # which would keep the first reading in memory
    if not (passing := list_passing(question, {})):
        raise question
    if len(passing) > 1 or not question.is_exhaustive:
        raise TsdiffError(f"{question.cause} Give {' or '.join(map(_format_options, passing))}")
    table = read_with(passing[0])
    table.notes.append(
        f"{question.cause} It is read with {_format_options(passing[0])}, the only reading that fits."
    )
    return table


def _format_options(changes: Changes) -> str:
    return " ".join(
        f"--{key.replace('_', '-')} {shlex.quote(str(value[-1] if isinstance(value, tuple) else value))}"
        for key, value in changes.items()
    )


def _apply_and_verify(
    table: Table, options: DataSettings, assign_roles: Callable[[Table, DataSettings], None]
) -> Table:
    if not options.time_column:
        reshaping.stack_time_value_pairs(table)
    reshaping.stack_days(table)
    source, step = SourceSummary.from_table(table), parse_step_seconds(options.resample)
    if schema := table.model_schema:
        table.assume_date_order()
        options, step = (
            model_input.adapt_options(table, schema, options),
            (schema.layout and schema.layout.step) or step,
        )
    needs_resampling = apply_structure(table, options, step)
    if not schema:
        verify_time_column(table, options)
        verify_quantities(table, options)
    assign_roles(table, options)
    if not (schema or options.channels):
        exclude_clocks(table, source)
    if not (is_pivoted := table.layout.resampled):
        markers.mask_detected_markers(table, options)
    if table.time_column and schema:
        step = model_input.get_model_step(table, schema)
        order_rows(table, step)
        if is_pivoted:
            gaps.rejoin_runs(table)
        if not gaps.open_all_gaps(table, step, len(schema.channels)):
            resample_rows(table, step, options.max_hole)
            gaps.rejoin_runs(table)
            gaps.open_all_gaps(table, step, len(schema.channels))
    elif table.time_column and not is_pivoted:
        order_rows(table)
        if step or needs_resampling or not gaps.measure_step(table):
            resample_rows(table, step, options.max_hole)
        else:
            gaps.open_short_gaps(table, options.max_hole)
    verify_table(table, source)
    return table
