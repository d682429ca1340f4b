"""Describe how a data set's columns were read, for `inspect` and the start of `train`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tsdiff_edge.data.recordings import Recordings
from tsdiff_runtime.bundle.metadata import REGIME
from tsdiff_runtime.progress import format_table

MAX_PRINTED_CLASSES = 8
MAX_PRINTED_NOTES = 40


def describe_columns(data: Recordings) -> list[dict[str, Any]]:
    """Return each column's name and role, with its unit and its range or classes if it is modelled."""
    schema = data.schema
    columns: list[dict[str, Any]] = [
        {
            "name": channel.name,
            "role": "sensor",
            "unit": channel.unit,
            "range": _get_range(values, channel.blank_value),
        }
        for channel, values in zip(schema.channels, data.values.T, strict=True)
    ]
    for condition, values in zip(schema.conditions, data.conditions.T, strict=True):
        domain: dict[str, Any] = {"classes": condition.classes} if condition.classes else {}
        if not domain and len(known_values := values[~np.isnan(values)]):  # a running unit has no hi yet
            domain["range"] = _get_range(known_values)
        columns.append({"name": condition.name, "role": "condition", **domain})
    if schema.regimes:
        columns.append({"name": REGIME, "role": "regime", "classes": schema.regimes})
    return columns + [{"name": name, "role": role} for name, role in data.other_columns.items()]


def format_column_summary(columns: Sequence[Mapping[str, Any]], notes: Sequence[str]) -> str:
    """Return the output of `describe_columns` as a text table, followed by the reader's `notes`."""
    rows = [
        [column["name"], column.get("unit", ""), _format_domain(column), column["role"]] for column in columns
    ]
    lines = [f"  - {note}" for note in notes[:MAX_PRINTED_NOTES]]
    if len(notes) > MAX_PRINTED_NOTES:
        lines.append(f"  and {len(notes) - MAX_PRINTED_NOTES} more, which `inspect --json` lists.")
    return "\n".join([format_table(["column", "unit", "values", "role"], rows), *lines])


def _get_range(values: np.ndarray, blank_value: float | None = None) -> list[float]:
    """Return the minimum and maximum without `blank_value`, a placeholder that is not in the file."""
    if blank_value is not None and (is_reading := values != values.dtype.type(blank_value)).any():
        values = values[is_reading]
    return [float(str(values.min())), float(str(values.max()))]


def _format_domain(column: Mapping[str, Any]) -> str:
    if classes := column.get("classes"):
        return ", ".join(classes[:MAX_PRINTED_CLASSES]) + ", ..." * (len(classes) > MAX_PRINTED_CLASSES)
    return "{:g} to {:g}".format(*column["range"]) if "range" in column else ""
