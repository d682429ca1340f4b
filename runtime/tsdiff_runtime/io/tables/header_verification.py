"""Check a proposed header against the rows around it. No check knows a maker, or how it was proposed."""

from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables import names
from tsdiff_runtime.io.tables.numbers import parse_number
from tsdiff_runtime.io.tables.table import AmbiguousLayoutError
from tsdiff_runtime.io.tables.timestamps import is_date
from tsdiff_runtime.io.tables.top_rows import MIN_DATA_ROWS, Header, Row, TopRows, is_units_row, is_value

MAX_ALTERNATIVES = 4


def verify_header(source: str, top: TopRows, header: Header) -> None:
    """Raise TsdiffError if the header is wrong, and AmbiguousLayoutError if another row may be the header."""
    if (index := header.row_index) is None:
        return _verify_no_header(source, top, header.data_start)
    cells = header.align_row(top.rows[index])
    if problem := _find_misfit(top, cells, top.select_rows(index + 1, header.data_start)):
        raise TsdiffError(f"{source}, row {index + 1} {problem}.")
    score, rivals = _score_names(top, cells, header.headings), []
    for other_index, row in top.rows.items():
        if other_index >= header.data_start or not top.is_heading(row) or row == top.rows[index]:
            continue
        other_cells = header.align_row(row)
        is_adjoining = all(between in top.rows for between in range(other_index, index))
        if other_index < index and (not is_adjoining or _is_title(top, other_cells, header.headings)):
            continue
        if (other_score := _score_names(top, other_cells, other_cells)) > score:
            raise TsdiffError(f"{source}, row {other_index + 1} names the columns, and not row {index + 1}.")
        rivals += [other_index] * (other_score == score)
    if rivals:
        indices = sorted([*rivals, index])[-MAX_ALTERNATIVES:]
        listed = " or in ".join(_format_row(top, other_index) for other_index in indices)
        raise _build_question(f"{source}: the column names may be in {listed}.", [i + 1 for i in indices])
    are_values = {is_value(cell) for column, cell in enumerate(cells) if cell and column != top.key_column}
    if len(are_values) == 2 and not _names_time(top, cells) and index > min(top.rows):
        cause = f"{source}, {_format_row(top, index)} has both names and numbers, as a setting has."
        raise _build_question(cause, [index + 1, 0])


def _find_misfit(top: TopRows, cells: Row, rows_below: list[Row]) -> str:
    """Return why the cells cannot be the names of the data's columns, or ""."""
    if not any(cells[top.used[-1] :]):
        return "has fewer fields than the data"
    if any(map(is_date, cells)):
        return "holds a date"
    if _names_time(top, cells):
        return ""
    if any(cells[top.field_count :]):
        return "has more fields than the data"
    # In a list of settings, some row has the width of the data by chance.
    others = [row for row in rows_below if not is_units_row(row, top.numeric)]
    short_row_count = sum(2 * sum(map(bool, row)) < len(top.used) for row in others)
    is_setting = short_row_count > 1 or (others and any(map(is_value, cells)))
    return "is one of several rows of settings" if is_setting else ""


def _names_time(top: TopRows, cells: Row) -> bool:
    patterns = (names.TIME, names.MAYBE_TIME) if top.dated else (names.TIME,)
    return any(names.matches(pattern, cells[top.key_column]) for pattern in patterns)


def _score_names(top: TopRows, cells: Row, headings: Row) -> tuple[int, ...]:
    """Return a key that is greater for a row that is more like names. `headings` include their groups."""
    columns = [index for index in top.used if index != top.key_column] or top.used
    has_values = any(is_value(cells[index]) for index in columns)
    name_count = len(
        {headings[index] for index in top.used if headings[index] or index == top.key_column == 0}
    )
    are_units = is_units_row(cells, [index for index in columns if index in top.numeric])
    return any(cells[top.used[-1] :]), not are_units, not has_values, name_count


def _is_title(top: TopRows, cells: Row, headings: Row) -> bool:
    """Return whether a row above the header is a title, or names groups of columns."""
    label, end = cells[top.key_column], top.used[-1] + 1
    return (
        sum(map(bool, cells[end:])) > sum(map(bool, headings[end:]))
        or any(cells[: top.used[0]])
        or (_names_time(top, headings) and bool(label) and not names.matches(names.TIME, label))
        or all(heading.startswith(cell) for heading, cell in zip(headings, cells, strict=False))
    )


def _verify_no_header(source: str, top: TopRows, data_start: int) -> None:
    """Refuse numbered columns if words lie directly above the data, or its first row is unlike the others."""
    above = [i for i, row in top.rows.items() if i < data_start and not is_units_row(row, top.numeric)]
    if above and top.is_heading(row := top.rows[above[-1]]) and not any(map(is_value, row)):
        problem = _find_misfit(top, row, []) or "may be the header"
        raise _build_question(f"{source}, {_format_row(top, above[-1])} {problem}.", [above[-1] + 1, 0])
    first, *others = top.select_rows(data_start, max(top.rows) + 1)
    # The test on a few rows saves time in a directory of many files.
    if not top.dated and _is_outlier_row(first, others[:MIN_DATA_ROWS]) and _is_outlier_row(first, others):
        cause = f"{source}, {_format_row(top, data_start)} is unlike the rows below, so it may be the header."
        raise _build_question(cause, [data_start + 1, 0])


def _is_outlier_row(row: Row, others: list[Row]) -> bool:
    """Return whether most of its numbers lie far outside their columns' ranges, as a header's codes do."""
    outliers = []
    for cell, cells in zip(row, zip(*others, strict=True), strict=False):
        if (first := parse_number(cell, None)) is not None:
            numbers = [number for other in set(cells) if (number := parse_number(other, None)) is not None]
            low, high = min(numbers, default=first), max(numbers, default=first)
            outliers.append(max(low - first, first - high) > high - low)
    return len(others) >= MIN_DATA_ROWS and sum(outliers) > max(2, len(outliers) / 2)


def _format_row(top: TopRows, index: int) -> str:
    return f"row {index + 1} ({names.format_list(list(filter(None, top.rows[index])), 3)})"


def _build_question(cause: str, row_numbers: list[int]) -> AmbiguousLayoutError:
    hint = "Give every column a heading above its values, and quote the cells that hold the separator."
    return AmbiguousLayoutError(cause, hint, [{"header_row": number} for number in row_numbers])
