"""The first rows of a text file or a sheet, and what the lowest of them show about its columns."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tsdiff_runtime.io.tables.conventions import GENERIC_FORMAT, ExportFormat
from tsdiff_runtime.io.tables.names import clean_text
from tsdiff_runtime.io.tables.numbers import ERROR_WORD, is_number
from tsdiff_runtime.io.tables.timestamps import is_timestamp
from tsdiff_runtime.io.tables.units import is_unit

TOP_ROW_COUNT, BODY_ROW_COUNT = 400, 50
MIN_DATA_ROWS = 12  # consecutive data rows, below which no header is searched for
# Besides units, a units row may hold anything in brackets, or the date format.
_UNIT_LIKE = re.compile(
    r"\[.*\]|\(.*\)|[^a-z]*[%°µ²³℃].{0,6}|\w{1,4}/\w{1,4}|[a-z]+/[a-z]+|[yYdDmMhH:/. s-]{5,}|units?"
)

Row = list[str]


class Header(NamedTuple):
    headings: Row  # "" for a column without a name
    units: Row
    data_start: int  # the index of the first data row
    row_index: int | None = None  # of the names; None if there is no header
    shift: int = 0  # 1 if each header row starts with a label, and -1 if it omits the first column
    export_format: ExportFormat = GENERIC_FORMAT
    indent: int = 0  # rows with a cell in so many leading columns belong to an enclosing table

    def trim(self) -> "Header":
        """Remove the unnamed columns at the end, so that a value in them is an error."""
        width = max((index + 1 for index, name in enumerate(self.headings) if name), default=None)
        return self._replace(headings=self.headings[:width])

    def align_row(self, row: Row) -> Row:
        """Return a row above the data with each cell at the index of its column."""
        return ["", *row] if self.shift < 0 else row[self.shift :] + [""] * self.shift


def is_value(cell: str) -> bool:
    return bool(cell) and (is_number(cell) or is_timestamp(cell))


def _is_name(cell: str) -> bool:
    """A name may follow a comment sign, as in '#1' or '# time'. A spreadsheet's #N/A is in capitals."""
    return not ERROR_WORD.fullmatch(cell) or re.match(r"#($|[\s\d]|.*[a-z])", cell) is not None


def is_units_row(row: Row, columns: Sequence[int]) -> bool:
    are_units = [is_unit(row[c]) or bool(_UNIT_LIKE.fullmatch(row[c])) for c in columns if row[c]]
    return 2 * sum(are_units) >= max(1, len(are_units))


class TopRows:
    """`rows` has the non-empty rows by index, cleaned and padded to one width. `body` is taken to be data."""

    def __init__(self, raw_rows: Sequence[Sequence[str]]) -> None:
        rows = {index: cells for index, row in enumerate(raw_rows) if any(cells := [*map(clean_text, row)])}
        self.width = max(map(len, rows.values()), default=0)
        self.rows = {index: row + [""] * (self.width - len(row)) for index, row in rows.items()}
        body_indices = list(rows)[len(rows) // 2 :][-BODY_ROW_COUNT:]
        self.body = [self.rows[index] for index in body_indices]
        self.field_count = max((len(rows[index]) for index in body_indices), default=0)
        # Indices of the columns that have cells, that are mostly numbers or times, and that are times.
        self.used, self.numeric, self.dated = list[int](), list[int](), list[int]()
        for index, column in enumerate(zip(*self.body, strict=True)):
            filled = [cell for cell in column if not ERROR_WORD.fullmatch(cell)]
            values = list(filter(is_value, filled))
            if 10 * sum(map(bool, column)) > len(column):
                self.used.append(index)
            if 2 * len(values) > len(filled):
                self.numeric.append(index)
                self.dated += [index] * (not is_number(values[len(values) // 2]))
        self.used = self.used or [0]
        self.key_column = (self.dated or self.numeric or [0])[0]  # which a row of settings labels

    def is_data(self, row: Row) -> bool:
        """Return whether the row has values of its columns' kinds, and no label in the key column."""

        def fits_column(index: int) -> bool:
            return is_timestamp(row[index]) if index in self.dated else is_number(row[index])

        has_label = not (ERROR_WORD.fullmatch(row[self.key_column]) or fits_column(self.key_column))
        return not has_label and any(map(fits_column, self.numeric))

    def is_heading(self, row: Row) -> bool:
        """Return whether the row is not data, and has words above at least half of the columns."""
        words = [row[index] for index in self.used if _is_name(row[index])]
        has_unnamed_index = not row[self.used[0]]  # as pandas writes it
        is_complete = len(words) >= max(1, len(self.used) / 2, min(2, len(self.used) - has_unnamed_index))
        return is_complete and not self.is_data(row)

    def select_rows(self, start: int, stop: int) -> list[Row]:
        return [row for index, row in self.rows.items() if start <= index < stop]
