"""Decide which columns are sensors, which are conditions, and which are left out."""

import re
from collections.abc import Sequence

import numpy as np

from tsdiff_edge.data.recordings import MAX_CLASSES, check_condition
from tsdiff_runtime.bundle.metadata import HI, REGIME
from tsdiff_runtime.data_settings import MIN_WINDOW, DataSettings
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables import names
from tsdiff_runtime.io.tables.markers import is_known_code
from tsdiff_runtime.io.tables.numbers import SWITCH_PAIRS
from tsdiff_runtime.io.tables.table import MAX_CHANNELS, WINDOW_COLUMN, Column, Role, Table, mark_changes
from tsdiff_runtime.io.tables.time_column import is_misnamed_sensor
from tsdiff_runtime.io.tables.verification import SAMPLE_SIZE

MAX_INFERRED_CLASSES = 32
_OPERATING_POINT = re.compile(r"rpm|speed|load|severity")


def assign_roles(table: Table, options: DataSettings, model_conditions: Sequence[str]) -> None:
    """Give each column a role, or remove it. `model_conditions` are kept even where they are constant."""
    for name in options.drop:
        if table.find_column(name) or not (model_conditions or options.channels):
            table.remove_column(table.require_column(name, "--drop"), "left out: --drop")
    requests: list[tuple[Sequence[str], str, Role]] = [
        (options.channels or (), "--channel", "sensor"),
        (options.conditions, "--condition", "condition"),
        (options.labels, "--label", "label"),
        (options.regime_columns, "data.regime_columns", "setting"),
    ]
    requested: dict[Column, str] = {}
    for column_names, option, role in requests:
        for column in (table.require_column(name, option) for name in column_names):
            if requested.setdefault(column, option) != option:
                raise TsdiffError(f"{column.name} is named by both {requested[column]} and {option}.")
            column.role = role
    channels = [column for column in requested if column.role == "sensor"]
    for column in filter(None, map(table.find_column, model_conditions)):
        column.role, requested[column] = "condition" if column.role in ("", "metadata") else column.role, ""
    kept = [*channels, *table.select_columns("time")]
    for column in table.columns:
        if names.normalize_name(column.name) in (HI, REGIME) and column.role != "sensor":
            column.name = names.normalize_name(column.name)
        if column not in requested and (reason := _infer_role(table, column, options)):
            table.other_columns[column.name] = f"left out: {reason}"
        else:
            _convert_for_role(table, column)
            kept.append(column)
    table.keep_columns(kept)
    if not (sensor_count := len(table.select_columns("sensor"))):
        reasons = names.format_list([f"{name} ({role})" for name, role in table.other_columns.items()])
        raise TsdiffError(
            f"{table.name} has no column to use as a sensor. Besides conditions it has: {reasons}."
        )
    if sensor_count > MAX_CHANNELS:
        raise TsdiffError(f"{table.name} has {sensor_count} channels, and the limit is {MAX_CHANNELS}.")
    for name, _, unit in (entry.partition("=") for entry in options.units):
        table.require_column(name, "--unit").unit = unit.strip()


def _infer_role(table: Table, column: Column, options: DataSettings) -> str:
    """Set the column's role, or return why it has none."""
    if column.role == "sensor":
        return "not among the channels" if options.channels else ""
    values = table.get_values(column)
    if np.isnan(values).all() and not column.error:
        return "no values"
    is_label, is_constant = _is_label(table, column), np.fmin.reduce(values) == np.fmax.reduce(values)
    if column.role == "metadata" and not (
        is_label or (column.is_named_like(_OPERATING_POINT) and not is_constant)
    ):
        return "describes a file; --condition takes it"
    if (is_required := is_label or column.name in (HI, REGIME)) or (column.role and column.kind == "number"):
        column.role = "condition"
        return "always the same" if is_constant and not is_required else ""
    if reason := _find_exclusion_reason(table, column):
        return reason
    if column.kind == "text" and not column.error and not _convert_switch(table, column):
        classes = table.get_classes(column)
        if is_constant:
            return f"always '{classes[0]}'"
        if len(classes) > (MAX_CLASSES if column.role else min(MAX_INFERRED_CLASSES, len(table) - 1)):
            return f"text with {len(classes):,} different values"
        column.role = "condition"
    elif options.channels:
        return "not among the channels"
    else:  # `generate` writes a condition as one value per window
        is_generated = table.other_columns.get(WINDOW_COLUMN) == "run" and not is_constant
        column.role = (
            "condition"
            if is_generated and not (mark_changes(values) & ~table.mark_run_starts()).any()
            else "sensor"
        )
    return ""


def _convert_switch(table: Table, column: Column) -> bool:
    """Convert words such as on and off to 1 and 0, if the column has no others."""
    words = list(map(names.normalize_name, table.get_classes(column)))
    if pair := next((pair for pair in SWITCH_PAIRS if words and set(words) <= set(pair)), None):
        table.set_values(column, table.map_classes(column, map(pair.index, words)))
    return pair is not None


def _is_label(table: Table, column: Column) -> bool:
    is_named, words = column.is_named_like(names.LABEL), names.split_words(column.name)
    if column.kind != "number" or not (is_named or words.endswith("flag")):
        return is_named and column.kind == "text"
    # Classes last for many rows, but so does a set-point named like 'Speed target'.
    is_lasting = mark_changes(table.get_values(column)).mean() < 0.2 and "target" not in words
    has_few_values = table.frame[column].nunique(dropna=False) <= (
        MAX_CLASSES if is_lasting else MAX_INFERRED_CLASSES
    )
    # A flag that is −999 on unlabelled rows is not a switch.
    return (
        has_few_values
        and table.is_integer(column)
        and (is_named or is_known_code(min(table.frame[column].min(), 0)))
    )


def _find_exclusion_reason(table: Table, column: Column) -> str:
    if column.kind in ("date", "duration"):
        return "a time"
    if is_misnamed_sensor(table, column):
        return ""
    if column.is_named_like(names.REMARK) and table.is_integer(column):
        return "a remark or marker"
    if column.is_named_like(names.REMAINING_LIFE):
        return "the life left; --run-to-failure makes hi of it"
    if column.kind == "text" or column.error:
        return ""
    if column.is_named_like(names.TIME) or (
        column.is_named_like(names.CALENDAR) and table.is_integer(column)
    ):
        return "a time"
    if column.is_named_like(names.ID, names.COUNTER) and table.is_integer(column):
        return "an id"
    all_steps = np.diff(table.get_values(column)[:SAMPLE_SIZE].astype(np.float64))
    is_within_run = ~mark_changes(table.run_indices[:SAMPLE_SIZE])[1:]
    if len(steps := all_steps[is_within_run & ~np.isnan(all_steps)]) <= MIN_WINDOW:
        return ""
    step = np.median(steps)
    if (step > 0 or step == -1) and np.isclose(steps, step, 0.01, 0).mean() > 0.9:
        return "counts rows or time; --channel keeps it"
    if not steps.any() and (~is_within_run).sum() > 1 and (all_steps[~is_within_run] == 1).all():
        return "numbers the runs"
    return ""


def _convert_for_role(table: Table, column: Column) -> None:
    """Check that the column can have its role, and convert it to the kind that the role needs."""
    column.check_usable()
    if column.role == "label" or (
        column.role == "condition" and (column.name == REGIME or _is_label(table, column))
    ):
        table.convert_to_text(column)
        column.role = "condition"
    if (
        column.kind == "text"
        and (column.role == "sensor" or column.name == HI)
        and not _convert_switch(table, column)
    ):
        raise TsdiffError(
            f"{table.name}: {column.name} holds text such as '{table.get_classes(column)[0]}', "
            "where numbers are needed."
        )
    if column.kind in ("date", "duration"):
        raise TsdiffError(f"{table.name}: {column.name} holds times, so it can only be the --time-column.")
    if column.absent_from and column.kind == "number":
        raise TsdiffError(
            f"{column.absent_from} has no column '{column.name}', which others have. Leave it out, or the "
            f"column with --drop '{column.name}'. In a workbook or a nested file, --table picks one part."
        )
    if column.role == "condition":
        column.name = column.name.replace("/", "_")  # it becomes an HDF5 name
        check_condition(column.name, table.get_classes(column), np.zeros(1))
