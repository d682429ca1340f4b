"""The CSV writer: the long table as UTF-8 text."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tsdiff_runtime import dates
from tsdiff_runtime.files import atomic_output
from tsdiff_runtime.io.writers import text
from tsdiff_runtime.io.writers.layout import OutputLayout
from tsdiff_runtime.origin import Origin
from tsdiff_runtime.tabular.table import OutputColumn, OutputTable
from tsdiff_runtime.windows import Windows

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def write_file(
    path: Path, origin: Origin, layout: OutputLayout, blocks: Iterable[Windows], force: bool
) -> None:
    column_count = len(OutputTable(origin, **layout.get_result_labels(slice(None))).headings)
    min_size = layout.valid_row_count * 2 * column_count  # a digit and a comma for every cell
    with atomic_output(path, force, min_size) as partial, partial.open("wb") as file:
        write_stream(file, origin, layout, blocks)


def write_stream(file: BinaryIO, origin: Origin, layout: OutputLayout, blocks: Iterable[Windows]) -> None:
    table = OutputTable(origin, **layout.get_result_labels(slice(None)))
    file.write(",".join(map(escape_cell, table.headings)).encode() + b"\n")
    for block in blocks:
        index, time, *others = table.iterate_columns(block)
        times = _format_times(time.cells, origin) if block.time_axes is None else _format_column(time)
        fields = [_format_column(index), times, *map(_format_column, others)]
        file.write(
            text.join_lines(fields, block.values.shape[:2], block.compute_valid_row_mask(), b",", b"\n")
        )
    file.flush()


def _format_times(cells: np.ndarray, origin: Origin) -> text.TextField:
    if cells.dtype.kind == "M":
        return text.format_bytes(dates.format_iso_dates(cells, origin.timezone))
    if not (sample_rate := origin.schema.sample_rate):
        return text.format_integers(cells)
    # The precision is at least a millionth of the sampling interval.
    return text.format_decimals(cells, min(max(math.ceil(math.log10(sample_rate)) + 6, 3), 15))


def _format_column(column: OutputColumn) -> text.TextField:
    cells, classes = column
    if classes:
        return text.format_names([*map(escape_cell, classes), ""], cells)
    return text.format_integers(cells) if cells.dtype.kind == "i" else text.format_floats(cells)


def escape_cell(name: str) -> str:
    """Return `name` quoted for CSV, with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if name.startswith(FORMULA_PREFIXES) or name.lstrip().startswith(FORMULA_PREFIXES):
        name = f"'{name}"
    # Some spreadsheets also take a semicolon or a tab for a separator.
    return '"' + name.replace('"', '""') + '"' if set(name) & set(',;"\t\r\n') else name
