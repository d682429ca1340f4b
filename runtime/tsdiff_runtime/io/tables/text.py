"""Read delimited text and sheets: propose a separator and a header, then parse the rows below it."""

import bz2
import csv
import gzip
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
from msgspec import structs

from tsdiff_runtime.bundle.metadata import Schema
from tsdiff_runtime.data_settings import DataSettings
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables import names
from tsdiff_runtime.io.tables.cells import get_chunk_rows, number_rows, parse_chunks
from tsdiff_runtime.io.tables.frames import read_json
from tsdiff_runtime.io.tables.header import count_known_headings, find_header
from tsdiff_runtime.io.tables.model_input import list_model_columns
from tsdiff_runtime.io.tables.numbers import infer_decimal_mark, is_number, parse_number
from tsdiff_runtime.io.tables.table import (
    MAX_OTHER_COLUMNS,
    WINDOW_COLUMN,
    AmbiguousLayoutError,
    Table,
    check_size,
)
from tsdiff_runtime.io.tables.timestamps import fits_format, is_timestamp
from tsdiff_runtime.io.tables.top_rows import BODY_ROW_COUNT, TOP_ROW_COUNT, Header, TopRows, is_value
from tsdiff_runtime.io.tables.units import PREFIX_FACTORS, SECONDS_PER_UNIT

WHITESPACE = r"\s+"
SEPARATORS = "\t;|,"
MAX_SUMMARY_ROWS = 8  # at the end of a table
_OPENERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".bz2": bz2.open}
_SUMMARY = re.compile(r"((grand )?totals?|sum(me)?|average|avg|mean|(min|max)(imum)?|count|std ?dev):?", re.I)
_RATE_STATEMENT = re.compile(
    r"\b(?:(?:sampl\w*|scan|log\w*)[ _]?(?:rate|freq\w*|interval|period)|fs|dt|delta[ _]?[tx])[ :=]*"
    r"(?:[(\[](?P<before>[\w/μµ]+)[)\]])?[ :=]*(?P<number>\d[\d.,]*(?:e[-+]?\d+)?) ?(?P<after>[a-zμµ/]*)",
    re.IGNORECASE,
)


def read_text(
    path: Path, options: DataSettings, schema: Schema | None = None, is_list: bool = False
) -> Table:
    """Read a text file. `is_list` is for a file such as an events log, which may hold only text."""
    open_file = _OPENERS.get(path.suffix.lower(), open)
    try:
        with path.open("rb") as file:
            start = file.read(16)
        # `generate` and `stream` write UTF-8 and decimal points, whatever the options for the training files.
        if is_generated := start.startswith((f"{WINDOW_COLUMN},".encode(), b'{"')):
            options = structs.replace(options, encoding="", header_row=None)
        encoding = "utf-8-sig" if options.encoding in ("", "utf-8") else options.encoding
        with open_file(path, "rt", encoding=encoding, newline="") as file:
            lines = list(islice(file, TOP_ROW_COUNT))
            file.seek(0)
            has_json_lines = {line.strip()[:1] + line.strip()[-1:] for line in lines[:20]} - {""} == {"{}"}
            if has_json_lines or re.search(r"\.(nd)?jsonl?\b", "".join(path.suffixes[-2:]).lower()):
                return read_json(file, path, has_json_lines and len(lines) > 1, options, schema)
            separator, top, header = propose_layout(str(path), lines, options, schema, is_list)
            row_estimate = path.stat().st_size * len(lines) / sum(map(len, lines))
            check_size(str(path), row_estimate, len(header.headings), bool(options.channels))
            body = top.select_rows(header.data_start, TOP_ROW_COUNT)
            decimal = infer_decimal_mark(islice((cell for row in body for cell in row), 4000))
            if is_generated:
                decimal = "," if any("," in cell and is_number(cell) for row in body for cell in row) else "."
            elif not schema:
                decimal = options.decimal or decimal
            elif not decimal and (schema.layout.separator if schema.layout else "") in ("", separator):
                # A model settles only what the file leaves open.
                decimal = options.decimal or (schema.layout and schema.layout.decimal) or None
            # Without times or ids, a row of empty cells is the only way to show a missing row to a model.
            keeps_empty = schema is not None and not _has_row_keys(header, body, schema, options)
            next(islice(_split_lines(file, separator), header.data_start, header.data_start), None)
            chunks = _read_chunks(file, separator, decimal, header, top, options, keeps_empty)
            table = parse_rows(str(path), chunks, header, top, options, decimal, schema, keeps_empty)
    except UnicodeError:
        encoding = options.encoding or "UTF-8"
        hint = f"Save it as {encoding}" + (
            "" if schema else ", or give its --encoding, such as cp1252 or utf-16"
        )
        raise TsdiffError(f"{path} is not {encoding} text. {hint}.") from None
    except (OSError, EOFError) as error:
        raise TsdiffError(f"{path} cannot be read: {error}") from None
    except (csv.Error, pd.errors.ParserError) as error:
        raise TsdiffError(f"{path} is not a regular table: {error}") from None
    table.update_layout(separator=separator)
    return table


def _split_lines(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if separator == WHITESPACE:
        lines, separator = (" ".join(line.split()) for line in lines), " "
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _infer_separator(lines: Sequence[str]) -> str:
    filled = [line for line in lines if line.strip()]
    body = filled[len(filled) // 2 :][-BODY_ROW_COUNT:]
    # One column of decimal commas has a heading without a comma.
    if body and all(map(is_number, body)) and "," not in filled[0] and not is_number(filled[0]):
        return ";"
    for needs_value in (True, False):  # a separator may also occur within a cell, as in 06:00:00;020
        for separator in SEPARATORS:
            rows = [row for row in _split_lines(body, separator) if len(row) > 1]
            if 2 * sum(not needs_value or any(map(is_value, row)) for row in rows) >= max(1, len(body)):
                return separator
    return WHITESPACE if 2 * sum(sum(map(is_number, line.split())) > 1 for line in body) > len(body) else ";"


def list_known_headings(options: DataSettings, schema: Schema | None = None) -> set[str]:
    """Return the normalized headings that the options or a model expect."""
    columns = list_model_columns(schema) if schema else []
    headings = [name for entry in columns for name in (entry.name, entry.heading) if name]
    renamed = [entry.rpartition("=")[0] for entry in options.rename]
    return set(map(names.normalize_name, (*headings, *(options.channels or ()), *renamed)))


def propose_layout(
    source: str, lines: Sequence[str], options: DataSettings, schema: Schema | None, is_list: bool = False
) -> tuple[str, TopRows, Header]:
    """Return the separator, the top rows and the header."""
    known, stored = list_known_headings(options, schema), schema.layout if schema else None
    separator = _infer_separator(lines)
    if stored and stored.unnamed_columns and stored.separator:
        width = max(map(len, _split_lines(lines, stored.separator)), default=0)
        separator = stored.separator if width == stored.unnamed_columns else separator

    def count_known_cells(candidate: str) -> int:
        rows = (list(map(names.clean_text, row)) for row in _split_lines(lines[:60], candidate))
        return max(
            (count_known_headings(row, known) for row in rows if not all(map(is_number, row))), default=0
        )

    if schema:  # its input may have too few values to show the separator
        separator = max(dict.fromkeys((separator, *SEPARATORS, WHITESPACE)), key=count_known_cells)
    top = TopRows(list(_split_lines(lines, separator)))
    try:
        header = find_header(source, top, None if schema else options.header_row, known, is_list)
    except AmbiguousLayoutError:
        if not stored or not (stored.unnamed_columns or options.header_row):
            raise
        # A model settles only what the file leaves open.
        header = find_header(source, top, options.header_row or 0, known, is_list)
    if header is None:
        raise TsdiffError(f"{source} has no rows of numbers.")
    return separator, top, header.trim()


def _has_row_keys(header: Header, body: Sequence[list[str]], schema: Schema, options: DataSettings) -> bool:
    """Return whether a column that the model lacks gives each row's time or run."""
    known = list_known_headings(options, schema)
    others = [name for name in header.headings if not count_known_headings([name], known)]
    is_named = any(
        names.matches(pattern, name)
        for name in others
        for pattern in (names.TIME, names.MAYBE_TIME, names.RUN)
    )
    return is_named or any(is_timestamp(cell) for row in body[:9] for cell in row)


def _read_chunks(
    file: IO[str], separator: str, decimal: str | None, header: Header, top: TopRows,
    options: DataSettings, keeps_empty: bool,
) -> Iterator[pd.DataFrame]:  # fmt: skip
    """Yield the rows, indexed by row number. Spare columns expose long rows, which pandas would cut."""
    width, dtypes = len(header.headings), {}
    for index, column in enumerate(zip(*top.select_rows(header.data_start, TOP_ROW_COUNT), strict=True)):
        sample = list(filter(None, column))[:50]
        # Dates may be all digits, whose leading zeros matter.
        if 2 * sum(map(is_timestamp, sample)) > len(sample) or fits_format(sample, options.date_format):
            dtypes[index] = "object"
        elif 2 * sum(map(is_number, sample)) < len(sample) or decimal == separator:
            dtypes[index] = "category"
    # A spreadsheet may pad any row to the widest of the top rows.
    widest = min(top.width, 2 * width + MAX_OTHER_COLUMNS)
    with pd.read_csv(
        file, sep=separator, names=range(max(width + 1, widest)), index_col=False, dtype=dtypes,
        decimal="," if decimal == "," != separator else ".", skip_blank_lines=keeps_empty and width > 1,
        skipinitialspace=True, keep_default_na=False, na_values=[""], low_memory=False,
        chunksize=get_chunk_rows(width),
    ) as chunks:  # fmt: skip
        yield from number_rows(chunks, header.data_start + 1)


def parse_rows(
    source: str, chunks: Iterable[pd.DataFrame], header: Header, top: TopRows, options: DataSettings,
    decimal: str | None, schema: Schema | None = None, keeps_empty: bool = False,
) -> Table:  # fmt: skip
    """Return the table below a header, without empty rows, comments, summaries and repeated headers."""
    export_format, skipped = header.export_format, Counter[str]()
    headings = [name or f"column_{index + 1}" for index, name in enumerate(header.headings)]
    if values := [name for name in headings if re.fullmatch(export_format.value, name, re.IGNORECASE)]:
        options = structs.replace(options, value_column=values[0])
    header_row = [] if header.row_index is None else header.align_row(top.rows[header.row_index])
    data = (_select_data_rows(source, chunk, header, header_row, keeps_empty, skipped) for chunk in chunks)
    table = parse_chunks(source, data, headings, options, decimal, schema, header.units)
    if skipped:
        cells = names.format_list(list(skipped), 4)
        table.notes.append(f"{source}: {skipped.total():,} rows are not data, and are left out: {cells}.")
    if not (has_names := any(header.headings)):
        table.notes.append(f"{source} has no header, so its columns are numbered.")
    table.update_layout(decimal=decimal or "", unnamed_columns=0 if has_names else len(headings))
    for column in table.columns if has_names else ():
        is_unnamed = re.fullmatch(r"column_\d+", column.heading) and column.heading not in header.headings
        if is_unnamed and table.frame[column].isna().all():
            del table.frame[column]
    _apply_export_format(table, header)
    if not export_format.name:
        _read_titles(table, top.select_rows(0, header.data_start), {*header_row, *header.units}, decimal)
    return table


def _select_data_rows(
    source: str,
    chunk: pd.DataFrame,
    header: Header,
    header_row: list[str],
    keeps_empty: bool,
    skipped: Counter[str],
) -> pd.DataFrame:
    """Filter one chunk. `skipped` counts the non-empty rows that are removed, by their first cell."""
    width, columns = len(header.headings), dict(chunk.items())
    texts = [index for index in range(width) if columns[index].dtype.kind == "O"]
    is_skipped = np.zeros(len(chunk), bool)
    for index in range(header.indent):
        is_skipped |= columns[index].notna().to_numpy()
    if (prefix := header.export_format.comment_prefix) and 0 in texts:
        is_skipped |= columns[0].astype(str).str.startswith(prefix, na=False).to_numpy(bool)
    for index in texts:
        for cell in columns[index].array[-MAX_SUMMARY_ROWS:].tolist():
            # A word that also occurs elsewhere in its column is a class.
            if _SUMMARY.fullmatch(names.clean_text(cell)) and (columns[index] == cell).sum() == 1:
                is_skipped |= (columns[index] == cell).to_numpy()
    if is_skipped.any():
        skipped.update(str(row.dropna().iloc[0]) for _, row in chunk[is_skipped].iterrows())
        chunk = chunk[~is_skipped]
    if not keeps_empty and all(columns[index].hasnans for index in columns if index not in texts):
        chunk = chunk.dropna(how="all")
    # Exports that were concatenated each bring a header, which must be the same.
    named = {index: cell for index, cell in enumerate(header_row) if cell and index in texts}
    if named and len(named) >= sum(map(bool, header_row)) - 1:
        match_counts = sum(chunk[index].isin(header_row).astype(int) for index in list(named)[:3])
        is_header = match_counts >= min(2, sum(map(bool, header_row)))
        for row_number, row in chunk[is_header].iterrows():
            if any(
                names.normalize_name(row[index]) != names.normalize_name(cell)
                for index, cell in named.items()
            ):
                raise TsdiffError(
                    f"{source}, row {row_number} is a header with other columns than the first. "
                    "Save each table as a separate file."
                )
        chunk = chunk[~is_header]
    spare = (chunk[index].first_valid_index() for index in chunk.columns[width:])
    if row_number := min(filter(None, spare), default=None):
        raise TsdiffError(
            f"{source}, row {row_number} has more fields than the header. Give every column a heading above "
            "its values, and quote the cells that hold the separator."
        )
    return chunk


def _apply_export_format(table: Table, header: Header) -> None:
    export_format = header.export_format
    for column in table.select_columns("") if export_format.name else ():

        def is_listed(pattern: str, heading: str = column.heading) -> bool:
            return re.fullmatch(pattern, heading, re.IGNORECASE) is not None

        if is_listed(export_format.rate_column) and (step := parse_number(column.unit, ".")):
            table.sample_rate = _round_rate(1 / step)
        if is_listed(export_format.ignored):
            table.remove_column(column, f"left out: {export_format.name}'s bookkeeping")
        elif is_listed(export_format.quality):
            column.good_quality = export_format.good_quality
        elif is_listed(export_format.tag) or is_listed(export_format.value):
            column.role = "tag" if is_listed(export_format.tag) else "value"
        elif is_listed(export_format.machine) and not column.is_named_like(names.QUALITY):
            column.may_name_machine = True


def _read_titles(table: Table, rows: list[list[str]], used_cells: set[str], decimal: str | None) -> None:
    """Take the sample rate from a row such as 'Sample rate: 2 kHz' above the data, or note those rows."""
    titles = [
        " ".join(filter(None, row))
        for row in rows
        if not all(cell in used_cells or cell.strip("[]() ") in used_cells for cell in row if cell)
    ]
    has_times = any(
        column.kind in ("date", "duration") or column.is_named_like(names.MAYBE_TIME)
        for column in table.columns
    )
    for match in filter(None, map(_RATE_STATEMENT.search, () if has_times else titles)):
        number, unit = parse_number(match["number"].rstrip(".,"), decimal), match["before"] or match["after"]
        if number and (hertz := re.fullmatch(r"([kMG]?)([Hh]z|Sa?/s|sps)", unit)):
            table.sample_rate = number * PREFIX_FACTORS.get(hertz[1], 1)
        elif number and names.normalize_name(unit) in SECONDS_PER_UNIT:
            table.sample_rate = _round_rate(1 / (number * SECONDS_PER_UNIT[names.normalize_name(unit)]))
        if table.sample_rate:
            return table.notes.append(f"{table.name} states its rate as {table.sample_rate:g} Hz.")
    if titles:
        table.notes.append(
            f"{table.name}: {len(titles):,} rows above the data are left out, first '{titles[0][:40]}'."
        )


def _round_rate(rate: float) -> float:
    return float(f"{rate:.9g}") if rate >= 1 else rate
