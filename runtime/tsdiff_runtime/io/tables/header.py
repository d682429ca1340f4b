"""Propose the header of a text file or a sheet from its top rows."""

import re
from collections import Counter
from collections.abc import Collection
from itertools import zip_longest

from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables import names
from tsdiff_runtime.io.tables.conventions import EXPORT_FORMATS, ExportFormat
from tsdiff_runtime.io.tables.header_verification import verify_header
from tsdiff_runtime.io.tables.numbers import ERROR_WORD, SWITCH_WORDS
from tsdiff_runtime.io.tables.table import AmbiguousLayoutError
from tsdiff_runtime.io.tables.top_rows import (
    MIN_DATA_ROWS,
    TOP_ROW_COUNT,
    Header,
    Row,
    TopRows,
    is_units_row,
    is_value,
)
from tsdiff_runtime.io.tables.units import split_units

_UNITS_LABEL = re.compile(r"(vertical |eng(ineering)? )?units?:?", re.IGNORECASE)
_FILE_NAME = re.compile(r".*\w\.[a-z]\w{1,6}", re.IGNORECASE)


def find_header(
    source: str, top: TopRows, header_row: int | None, known: Collection[str], is_list: bool
) -> Header | None:
    """Return the header in `header_row`, a maker's, the one with `known` names, or else a verified one.

    `known` holds normalized headings. `is_list` is for a file such as an events log, which may be all text.
    """
    is_list = is_list or any(  # a manifest
        len(set(filter(_FILE_NAME.fullmatch, cells))) == len(cells) for cells in zip(*top.body, strict=True)
    )
    header, start = _match_export_format(top), _find_data_start(top)
    if header_row and not is_list and (not header or header.row_index != header_row - 1):
        if header_row - 1 not in top.rows:
            raise TsdiffError(f"{source}: --header-row {header_row} is empty, or below row {TOP_ROW_COUNT}.")
        return _build_header(top, header_row - 1)
    if header:
        return header
    if header_row == 0 and not is_list:
        return None if start is None else _build_numbered_header(top, start)
    # The row nearest to the data is tried first.
    indices = [i for i in reversed(top.rows) if i < (start or 0) and top.is_heading(top.rows[i])]
    proposals = [_build_header(top, index, start) for index in indices]
    if named := [*proposals, *_propose_known_header(top, known)] if known else []:
        best = max(named, key=lambda proposal: count_known_headings(proposal.headings, known))
        if count_known_headings(best.headings, known):
            return best
    if start is None:
        first = next((index for index, row in top.rows.items() if top.is_heading(row)), None)
        return Header(top.rows[first], [], first + 1, first) if is_list and first is not None else None
    cells = list(filter(None, top.rows[start]))
    if (
        not proposals and len(cells) > 1 and cells == list(map(str, range(len(cells))))
    ):  # as pandas numbers them
        return Header(top.rows[start], [], start + 1, start)
    for header in proposals:
        try:
            verify_header(source, top, header)
        except AmbiguousLayoutError:
            if not is_list:  # --header-row is for the data, so it cannot settle a list
                raise
        except TsdiffError:
            continue
        return header
    verify_header(source, top, header := _build_numbered_header(top, start))
    return header


def _build_numbered_header(top: TopRows, start: int) -> Header:
    """Rows of settings may be wider than the data, which ends at its last cell if they are."""
    rows = top.select_rows(start, TOP_ROW_COUNT)
    width = max(index + 1 for row in rows for index, cell in enumerate(row) if cell) if start else top.width
    return Header([""] * width, [], start)


def _find_data_start(top: TopRows) -> int | None:
    """Return the first data row below the last new heading. Rows of settings may look like data."""
    start, data_row_count = None, 0
    for index, row in top.rows.items():
        if top.is_data(row):
            start, data_row_count = start if data_row_count else index, data_row_count + 1
        elif data_row_count and top.is_heading(row) and row not in top.select_rows(0, start or 0):
            data_row_count *= any(map(is_value, row))  # a damaged row of data is not a heading
        if data_row_count == MIN_DATA_ROWS:
            break
    return start


def _match_export_format(top: TopRows) -> Header | None:
    """Return the header of a maker's format, if a signature matches."""
    indices = list(top.rows)[:40]
    text = "\n".join(",".join(top.rows[index]) for index in indices)
    for entry in EXPORT_FORMATS:
        match = re.search(f"^(?:{entry.signature})", text, re.IGNORECASE | re.MULTILINE)
        below = indices[text.count("\n", 0, match.start()) + entry.header_offset :] if match else []
        if not below:
            continue
        if entry.has_side_settings:
            return _read_side_settings(top, entry)
        if entry.has_key_value_header:
            return _read_key_value_header(top, below[0], entry)
        header = _build_header(top, below[0])._replace(export_format=entry)
        if entry.has_units and below[1:]:
            start = next((index for index in below[2:] if any(map(is_value, top.rows[index]))), below[1] + 1)
            header = Header(top.rows[below[0]], top.rows[below[1]], start, below[0], export_format=entry)
        if entry.starts_with_seconds:
            channels = [f"CH{name}" if name.isdigit() else name for name in header.headings[1:]]
            units = ["" if unit == "Value" else unit for unit in header.units[1:]]
            return header._replace(headings=["time", *channels], units=["s", *units])
        return header
    return None


def _read_side_settings(top: TopRows, export_format: ExportFormat) -> Header:
    headings, units = [f"_{index + 1}" for index in range(top.width)], [""] * top.width
    headings[3], units[3] = "time", "s"
    for first in range(0, top.width - 4, 6):
        settings = {row[first]: row[first + 1] for row in top.rows.values()}
        headings[first + 4] = settings.get("Source") or f"CH{first // 6 + 1}"
        units[first + 4] = settings.get("Vertical Units", "")
    return Header(headings, units, 0, export_format=export_format)


def _read_key_value_header(top: TopRows, name_index: int, export_format: ExportFormat) -> Header:
    start = next((i for i, row in top.rows.items() if i > name_index and is_value(row[0])), max(top.rows) + 1)
    settings = {row[0]: row[1::2] for row in top.select_rows(name_index, start)}
    headings, units = [], []
    for name, unit in zip_longest(top.rows[name_index][1::2], settings.get("Unit", []), fillvalue=""):
        headings += ["time", name] if name else []
        units += ["ms", unit.partition("(")[0].strip()]  # as in 'V (Voltage)' and '(None)'
    return Header(headings, units, start, name_index, export_format=export_format)


def _propose_known_header(top: TopRows, known: Collection[str]) -> list[Header]:
    """Return the row with most `known` names, if any. A model's input may have too few values to show it."""
    counts = {
        index: count_known_headings(row, known)
        for index, row in list(top.rows.items())[:60]
        if not any(is_value(cell) and names.normalize_name(cell) not in known for cell in row)
    }
    if not any(counts.values()):
        return []
    index = max(counts, key=counts.__getitem__)
    row, below = top.rows[index], top.rows.get(index + 1, [""] * top.width)
    columns = [column for column, cell in enumerate(row) if count_known_headings([cell], known)]
    is_data = any(is_value(cell) or names.normalize_name(cell) in SWITCH_WORDS for cell in below)
    has_units = is_units_row(below, columns) and not is_data
    return [Header(row, _clean_units(below) if has_units else [], index + 1 + has_units, index)]


def count_known_headings(headings: Row, known: Collection[str]) -> int:
    return sum(
        any(names.normalize_name(variant) in known for variant in (heading, name, names.strip_brackets(name)))
        for heading, (name, _) in zip(headings, split_units(headings), strict=True)
    )


def _clean_units(row: Row) -> Row:
    return [unit.strip("[]() ").removeprefix("-") for unit in row]


def _build_header(top: TopRows, index: int, start: int | None = None) -> Header:
    """Return the header in a row, with the units and groups around it, and each name above its values."""
    row, below = top.rows[index], [other for other in top.rows if other > index]
    start = start or next((other for other in below if top.is_data(top.rows[other])), index + 1)
    for other in (other for other in reversed(below) if other < start):
        if not _is_damaged_data(top, top.rows[other]):
            break
        start = start if is_units_row(top.rows[other], top.numeric) else other
    named, above = [column for column, cell in enumerate(row) if cell], top.select_rows(0, index)
    others = above + top.select_rows(index + 1, start)
    header = Header(row, [], start, index)
    if named[-1] == top.used[-1] + 1 and _has_row_labels(top, row, others):
        header = header._replace(shift=1)
    elif named[0] == 0 and named[-1] == top.used[-1] - 1 and _has_row_names(top, row):
        header = header._replace(shift=-1)
    labelled = (["", *other[1:]] for other in others if _UNITS_LABEL.fullmatch(other[0]))
    unlabelled = (
        other for other in others[len(above) :] if is_units_row(header.align_row(other), top.numeric)
    )
    units = _clean_units(header.align_row([*labelled, *unlabelled, []][0]))
    if header.shift:
        return header._replace(
            headings=["row", *row] if header.shift < 0 else header.align_row(row), units=units
        )
    headings, counts, group, upper_row = [], Counter(row), "", above[-1] if above else []
    upper_count = sum(map(bool, upper_row))
    if upper_count < len(named) and all(upper_row[: max(2, upper_count)]):  # a title, or split at spaces
        upper_row = []
    for name, upper_cell in zip_longest(row, upper_row, fillvalue=""):
        # A group's name stands above its first column only, and distinguishes equal names.
        group = upper_cell or group
        headings.append(f"{group} {name}".strip() if name and counts[name] > 1 else name)
    is_nested = named[0] <= top.used[0] and any(sum(map(bool, r)) > 2 and any(r[: named[0]]) for r in above)
    headings = row if len(set(headings)) == len(counts) else headings
    return header._replace(headings=headings, units=units, indent=named[0] * is_nested)


def _is_damaged_data(top: TopRows, row: Row) -> bool:
    """Return whether the row has only error words, or numbers beside one word such as 'Shutdown'."""
    cells = [row[column] for column in top.numeric if not ERROR_WORD.fullmatch(row[column])]
    has_one_word = len(cells) > 1 and all(map(is_value, cells[1:])) and not any(row[top.used[-1] + 1 :])
    return not cells or (has_one_word and not top.dated)


def _has_row_labels(top: TopRows, header_row: Row, other_rows: list[Row]) -> bool:
    """Return whether each header row starts with a label, such as 'Unit', that the data rows lack."""
    if 0 in top.dated or names.matches(names.MAYBE_TIME, header_row[0]):
        return names.matches(names.TIME, header_row[1]) and 1 not in top.dated
    width = top.used[-1] + 2
    is_comment = header_row[0] == "#" and top.field_count < width and not top.dated
    return (
        is_comment
        or header_row[0].endswith(":")
        or any(
            _UNITS_LABEL.fullmatch(row[0]) or (not is_value(row[0]) and all(map(is_value, row[1:width])))
            for row in other_rows
            if all(row[:width])
        )
    )


def _has_row_names(top: TopRows, header_row: Row) -> bool:
    """Return whether the first column numbers the rows and has no heading, as R's write.table writes it."""
    numbers = [int(row[0]) for row in top.body if row[0].isdecimal() and row[top.used[-1]]]
    is_counter = len(numbers) == len(top.body) > 2 and numbers == sorted(set(numbers))
    is_misaligned = any(names.matches(names.MAYBE_TIME, header_row[index - 1]) for index in top.dated)
    patterns = (names.MAYBE_TIME, names.TIME, names.COUNTER, names.ID)
    is_named = any(names.matches(pattern, header_row[0]) for pattern in patterns)
    is_unnamed = not (is_named or any(map(is_value, header_row)))
    return is_counter and (is_misaligned or (is_unnamed and numbers[-1] - numbers[0] == len(numbers) - 1))
