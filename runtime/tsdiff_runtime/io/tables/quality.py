"""Mask the readings that a quality column marks as not good."""

import re
from collections.abc import Sequence

import numpy as np

from tsdiff_runtime.data_settings import DataSettings
from tsdiff_runtime.io.tables import names
from tsdiff_runtime.io.tables.conventions import QUALITY_CODES
from tsdiff_runtime.io.tables.table import Column, Table

MAX_CODE_COUNT = 64
_GOOD = re.compile(r"good.*|ok|true|valid|gut", re.IGNORECASE)
_NOT_GOOD = re.compile(r"(bad|uncertain|questionable|invalid).*", re.IGNORECASE)
_WHOLE_ROW = re.compile(r"|data|opc( (da|hda|ua))?|row|record|signal|value|reading|sample")  # 'Data quality'


def apply_quality(table: Table, options: DataSettings) -> None:
    """Apply each quality column to the long layout's value, to its sensor, or to the whole row."""
    selected = (
        table.require_column(options.quality_column, "--quality-column") if options.quality_column else None
    )
    stored = table.model_schema.layout.quality if table.model_schema and table.model_schema.layout else {}
    values, free = (
        table.select_columns("value", "states") * bool(table.select_columns("value")),
        table.list_free_columns(options),
    )
    for column in table.select_columns(""):
        match = names.QUALITY.fullmatch(names.split_words(column.name))
        if column is not selected and not ((match or column.good_quality) and column in free):
            continue
        sensors = [other for other in table.select_columns("", "sensor") if other is not column]
        prefix = match["sensor"] if match else ""
        owners = [
            other
            for other in sensors
            if prefix and prefix in map(names.split_words, (other.name, other.heading))
        ]
        if not owners and (column.good_quality or (match and match["number"])):  # it follows its sensor
            owners = [
                other for other in table.columns[: table.columns.index(column)][-1:] if other in sensors
            ]
        column.good_quality = column.good_quality or stored.get(column.name, "")
        cells = table.frame[column].dropna().unique()
        is_coded = len(cells) <= MAX_CODE_COUNT and table.is_integer(column)
        cells = (
            list(cells) if column.kind == "text" else [f"{code:.0f}" for code in cells] if is_coded else []
        )
        convention, is_for_row = _infer_convention(cells), bool(_WHOLE_ROW.fullmatch(prefix))
        if not (column is selected or values or column.good_quality):
            # In a wide table it may be the product's quality, or a machine's status.
            is_explicit = bool(match and (match["word"] != "status" or match["suffix"]))
            is_flag = cells and (set(cells) <= {"0", "1"} or set(cells) <= {"0", "100"})
            only_verdicts = any(map(_GOOD.fullmatch, cells)) and all(
                _GOOD.fullmatch(c) or _NOT_GOOD.fullmatch(c) for c in cells
            )
            evidence = {
                "OPC DA": True,
                "Ignition": True,
                "WinCC": is_explicit,
                "OPC UA": is_explicit or owners,
            }
            if not (
                evidence.get(convention)
                or (is_flag and is_explicit and owners)
                or (only_verdicts and (owners or is_for_row))
            ):
                continue
        if values or owners or is_for_row or column is selected:  # or else its sensor is not in this table
            is_bad = _mark_bad_rows(table, column, convention)
            row = [
                c
                for c in sensors
                if c.kind == "number" and (c.role or not c.is_named_like(names.RUN, names.ID, names.QUALITY))
            ]
            for target in values or owners or row:
                table.set_values(target, table.frame[target].mask(is_bad))
            table.update_layout(quality={**table.layout.quality, column.name: column.good_quality})
            if is_bad.any():
                table.notes.append(
                    f"{column.name} marks {is_bad.sum():,} rows as not good, so they count as missing."
                )
        table.remove_column(column, "quality")


def _parse_code(cell: str) -> int | None:
    if not re.fullmatch(r"-?\d+|0x[\da-f]+", cell, re.IGNORECASE):
        return None
    return int(cell, 16 if "x" in cell.lower() else 10) & 0xFFFF_FFFF


def _infer_convention(cells: Sequence[str]) -> str:
    if any(_GOOD.fullmatch(cell) or _NOT_GOOD.fullmatch(cell) for cell in cells):
        return "words"
    codes = [code for code in map(_parse_code, cells) if code is not None]
    for name, convention in QUALITY_CODES.items() if len(codes) == len(cells) else ():
        if all(map(convention.is_valid, codes)) and any(map(convention.is_typical, codes)):
            return name
    return ""


def _mark_bad_rows(table: Table, column: Column, convention: str) -> np.ndarray:
    """Return a (row,) mask. The stored convention applies where the cells show none, as when all are 0."""
    cells = table.convert_to_text(column)
    if convention and (convention, column.good_quality) != (
        "OPC UA",
        "OPC DA",
    ):  # HDA's bad looks like UA's good
        column.good_quality = convention
    if not column.good_quality and cells.notna().any():
        # Good is 0 in OPC UA and PI, 1 as a flag, and 100 as a percentage.
        column.good_quality = table.frame[column].mode()[0]
        table.notes.append(f"The commonest {column.name}, {column.good_quality}, is assumed to mean good.")

    def is_good(cell: str) -> bool:
        if column.good_quality not in QUALITY_CODES:
            return cell == column.good_quality
        code = _parse_code(cell)
        return (
            bool(_GOOD.fullmatch(cell)) if code is None else QUALITY_CODES[column.good_quality].is_good(code)
        )

    # A word such as Bad among codes was read as a missing cell.
    words = column.invalid_cells
    is_missing_bad = any(map(_NOT_GOOD.fullmatch, words)) and not any(map(_GOOD.fullmatch, words))
    return np.where(
        cells.isna(), is_missing_bad, table.map_classes(column, map(is_good, cells.categories)) == 0
    )
