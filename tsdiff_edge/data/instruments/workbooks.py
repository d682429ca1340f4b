"""Excel and OpenDocument workbooks."""

import warnings
from datetime import timedelta
from pathlib import Path

import pandas as pd
from python_calamine import CalamineError

from tsdiff_runtime.data_settings import DataSettings
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables import text
from tsdiff_runtime.io.tables.header import find_header
from tsdiff_runtime.io.tables.names import format_list, normalize_name
from tsdiff_runtime.io.tables.numbers import infer_decimal_mark, is_ambiguous
from tsdiff_runtime.io.tables.table import Table, check_size
from tsdiff_runtime.io.tables.top_rows import TOP_ROW_COUNT, TopRows


def read_workbook(path: Path, options: DataSettings, is_list: bool = False) -> list[Table]:
    """Return a table for every sheet that holds numbers, or for the one in `options.table`."""
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.filterwarnings("ignore", ".*load_merged_cells")  # pandas cannot pass this argument
            workbook = pd.ExcelFile(file, "calamine")
            selected = [
                name
                for name in workbook.sheet_names
                if normalize_name(options.table) in ("", normalize_name(name))
            ]
            if not selected:
                raise TsdiffError(
                    f"{path} has no sheet '{options.table}'. There are: {format_list(workbook.sheet_names)}."
                )
            sheets = pd.read_excel(workbook, selected, header=None, dtype=object, na_filter=False)
    except CalamineError as error:
        raise TsdiffError(f"{path} is damaged, or is not a workbook ({error}).") from None
    tables, min_row_count = {}, min(text.MAX_SUMMARY_ROWS, max(map(len, sheets.values())))
    known = text.list_known_headings(options)
    for name, sheet in sheets.items():
        source, cells = f"{path}, sheet {name}", sheet.map(_format_cell)
        top = TopRows(cells.head(TOP_ROW_COUNT).to_numpy().tolist())
        # A few rows beside a real table are a cover sheet.
        header = len(sheet) >= min_row_count and find_header(source, top, options.header_row, known, is_list)
        if header and header.data_start < len(sheet):
            check_size(source, len(sheet), len(header.headings), bool(options.channels))
            raw_cells = sheet.iloc[header.data_start :].head(TOP_ROW_COUNT).to_numpy().flat
            decimal = options.decimal or infer_decimal_mark(
                cell for cell in raw_cells if isinstance(cell, str)
            )
            body = cells.mask(cells == "").set_axis(cells.index + 1).iloc[header.data_start :]
            tables[name] = text.parse_rows(source, [body], header.trim(), top, options, decimal)
    if not tables:
        raise TsdiffError(f"{path} has no rows of numbers.")
    first_table = next(iter(tables.values()))
    first_table.name = str(path) if len(tables) == 1 else first_table.name
    if skipped := [name for name, sheet in sheets.items() if len(sheet) and name not in tables]:
        first_table.notes.append(f"{path.name}: no table of data in the sheets {format_list(skipped)}.")
    return list(tables.values())


def _format_cell(cell: object) -> str:
    if isinstance(cell, timedelta):  # which would be written as '1 day, 2:00:00'
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    text = str(cell).strip()
    return f"{text}0" if isinstance(cell, float) and is_ambiguous(text) else text  # 1.2340 is not thousands
