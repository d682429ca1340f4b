"""Convert chunks of raw cells to typed columns: numbers (float32 where that suffices), times or text."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from tsdiff_runtime.bundle.metadata import Schema
from tsdiff_runtime.data_settings import DataSettings
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables import names, numbers, timestamps
from tsdiff_runtime.io.tables.precision import needs_float64, to_float64
from tsdiff_runtime.io.tables.table import (
    AmbiguousLayoutError,
    Column,
    Table,
    build_categorical,
    check_size,
    format_numbers,
)
from tsdiff_runtime.io.tables.units import is_unit, split_prefix, split_units

CHUNK_CELL_COUNT = 1_000_000
MAX_CHUNK_ROWS = 50_000  # pandas converts text faster while a chunk fits the processor's cache
MAX_INVALID_FRACTION = 0.01  # more invalid cells mean an unknown format, and not an accident
MAX_NUMERIC_CLASSES = 32  # distinct numbers among words that can still be class names
_BOOLEANS = {"False": 0, "FALSE": 0, "false": 0, "True": 1, "TRUE": 1, "true": 1}
_NEVER_NUMBER = re.compile(r"^$|[:/a-df-zA-DF-Z]|^\d+-\d+-")
_QUANTITY = re.compile(r"([-+−]?[\d.,]*\d) ?(\D.*)")


def get_chunk_rows(column_count: int) -> int:
    return min(max(1000, CHUNK_CELL_COUNT // max(1, column_count)), MAX_CHUNK_ROWS)


def number_rows(chunks: Iterable[pd.DataFrame], first_number: int = 1) -> Iterator[pd.DataFrame]:
    """Index consecutive chunks by row number, for error messages."""
    for chunk in chunks:
        chunk.index = pd.RangeIndex(first_number, first_number := first_number + len(chunk))
        yield chunk


def parse_chunks(
    source: str,
    chunks: Iterable[pd.DataFrame],
    headings: Sequence[str],
    options: DataSettings,
    decimal: str | None,
    schema: Schema | None = None,
    units: Sequence[str] = (),
) -> Table:
    """Return the table. The chunks' columns are `headings` by position, and their index is the row number."""
    headings = _number_duplicates(headings)
    for key, count in Counter(map(names.normalize_name, headings)).items():
        if count > 1:
            raise TsdiffError(f"{source} has {count} columns named '{key}'. Rename or remove one.")
    stated_units = dict(zip(headings, units, strict=False))
    parsers = [
        ColumnParser(
            Column(name, unit=unit or stated_units.get(heading, ""), heading=heading), options, decimal
        )
        for (name, unit), heading in zip(split_units(headings), headings, strict=True)
    ]
    row_count = 0
    for chunk in filter(len, chunks):
        for parser, (_, cells) in zip(parsers, chunk.items(), strict=False):
            parser.add_chunk(cells, row_count)
        row_count += len(chunk)
        check_size(source, row_count, len(parsers))
    if not (parsers and row_count):
        raise TsdiffError(f"{source} has no rows of data.")
    arrays: dict[Column, np.ndarray | pd.Categorical] = {}
    while parsers:  # frees each parser's buffers in turn
        arrays |= parsers.pop(0).finish(source, row_count)
    table = Table.from_arrays(source, arrays, model_schema=schema)
    _apply_unit_column(table, options)
    return table


def _apply_unit_column(table: Table, options: DataSettings) -> None:
    """Give a single tag's column 'Value' the unit of measure that a column 'Unit' repeats on every row."""
    measure, value, tag = (
        next((column for column in table.columns if column.is_named_like(pattern)), None)
        for pattern in (names.MEASURE, names.VALUE, names.TAG)
    )
    if not (measure and value) or tag or options.tag_column:
        return
    selected = map(
        table.find_column, (*options.run_column, *options.conditions, *options.labels, *options.drop)
    )
    if len(units := table.get_classes(measure)) == 1 and is_unit(units[0]) and measure not in selected:
        value.unit = value.unit or units[0]
        table.remove_column(measure, "unit of measure")


def _number_duplicates(headings: Sequence[str]) -> list[str]:
    """Turn two of 'I [A]' into 'I 1 [A]' and 'I 2 [A]'."""
    totals, occurrences, numbered = Counter(headings), Counter[str](), []
    for heading in headings:
        occurrences[heading] += 1
        name, unit = split_units([heading])[0]
        stem = name if unit and heading.startswith(name) else names.strip_brackets(heading)
        numbered.append(
            f"{stem} {occurrences[heading]}{heading[len(stem) :]}" if totals[heading] > 1 else heading
        )
    return numbered


def _to_strings(cells: pd.Series) -> np.ndarray:
    """Return an object array of text, with "" for missing cells."""
    if pd.api.types.infer_dtype(values := cells.to_numpy(object), skipna=False) == "string":
        return values
    return np.array(["" if pd.isna(cell) else str(cell).removesuffix(".0") for cell in values], object)


class ColumnParser:
    """Accumulates one column. Its kind is decided at the end, from all of its cells."""

    def __init__(self, column: Column, options: DataSettings, decimal: str | None) -> None:
        def is_among(*selected: str) -> bool:
            keys = {names.normalize_name(column.name), names.normalize_name(column.heading)}
            return not keys.isdisjoint(map(names.normalize_name, selected))

        self.column, self.options, self.decimal = column, options, decimal
        self.is_id = is_among(*options.run_column, *options.labels, options.tag_column)
        self.is_id |= column.is_named_like(names.RUN, names.ID, names.LABEL, names.TAG)
        self.is_time = is_among(options.time_column) or column.is_named_like(names.MAYBE_TIME, names.TIME)
        self.is_value = is_among(options.value_column) or column.is_named_like(names.VALUE)
        self.is_exact = self.is_id or self.is_time or column.is_named_like(names.QUALITY)
        self.is_empty = True
        self.values = np.empty(0, np.float32)
        self.timestamp_parser: timestamps.TimestampParser | None = None
        self.empty_row_count = 0  # above the first timestamp
        # The cells that are not numbers or timestamps: text → (code, row number of its first occurrence).
        self.texts: dict[str, tuple[int, int]] = {}
        self.text_codes: dict[int, np.ndarray] = {}  # a chunk's first row → its codes, or -1
        self.invalid_count = 0

    def add_chunk(self, cells: pd.Series, first_row: int) -> None:
        if self.is_empty and len(sample := cells.dropna().head(50)):
            self.is_empty = False
            self._detect_timestamps(sample, first_row)
        if self.timestamp_parser:
            is_invalid = self.timestamp_parser.parse_chunk(_to_strings(cells))
            self.invalid_count += int(is_invalid.sum())
            if is_invalid.any() and not self.texts:
                self.texts[str(cells.iloc[is_invalid.argmax()])] = (0, cells.index[is_invalid.argmax()])
            return
        if cells.dtype.kind in "Mm":
            self.column.kind = "date" if cells.dtype.kind == "M" else "duration"
            if zone := getattr(cells.dtype, "tz", None):
                offset = zone.utcoffset(None)
                self.column.timezone = (
                    str(zone) if offset is None else timestamps.format_fixed_zone(offset.total_seconds())
                )
            values = timestamps.to_seconds(cells)
        else:
            is_numeric = cells.dtype.kind in "fiub"
            dtype = np.float32 if cells.dtype == np.float32 else np.float64
            values = cells.to_numpy(dtype, True, np.nan) if is_numeric else self._parse_text(cells, first_row)
            values[np.abs(values) > np.finfo(np.float32).max] = np.nan
            if np.isnan(values).all():
                values = values.astype(self.values.dtype)
            elif not (self.is_exact or needs_float64(values)):
                values = values.astype(np.float32, copy=False)
        if self.values.dtype != values.dtype:
            self.values, values = to_float64(self.values), to_float64(values)
        # Grown in place: joining a list of chunks would need twice the memory, and fragment the heap.
        self.values.resize(first_row + len(cells), refcheck=False)
        self.values[first_row:] = values

    def _detect_timestamps(self, cells: pd.Series, first_row: int) -> None:
        pattern = self.options.date_format
        if cells.dtype.kind == "O" or (cells.dtype.kind in "fiu" and pattern and self.is_time):
            sample = [text for cell in _to_strings(cells) if (text := cell.strip(" \"'"))]
            # A sensor's integers may fit a format such as %H%M.
            may_fit = self.is_time or "%y" in pattern.lower() or not all(map(numbers.is_number, sample))
            pattern = pattern if may_fit and timestamps.fits_format(sample, pattern) else ""
            if pattern or 2 * sum(map(timestamps.is_timestamp, sample)) > len(sample):
                self.timestamp_parser = timestamps.TimestampParser(sample, pattern)
                self.empty_row_count = first_row

    def _parse_text(self, cells: pd.Series, first_row: int) -> np.ndarray:
        """Return the cells' numbers, and record the other cells."""
        codes, distinct = pd.factorize(
            cells.astype(str).mask(cells.isna()) if cells.dtype == object else cells
        )
        texts = [str(cell).strip() for cell in distinct.tolist()]
        is_plain = re.compile(numbers.PLAIN_NUMBER.format(f"[{self.decimal or '.'}]")).fullmatch
        booleans = _BOOLEANS if all(text in _BOOLEANS for text in texts if text) else {}

        def parse_cell(text: str) -> float | None:
            if is_plain(text):
                return float(text.replace(",", "."))
            return (
                booleans.get(text) if _NEVER_NUMBER.search(text) else numbers.parse_number(text, self.decimal)
            )

        values = np.array([*map(parse_cell, texts), None], np.float64)
        # `factorize` numbers the cells in order of first occurrence.
        row_numbers = cells.index[
            np.searchsorted(np.maximum.accumulate(codes), np.arange(len(texts)))
        ].tolist()
        lookup = np.full(len(values), -1, np.int32)
        for index in np.flatnonzero(np.isnan(values[:-1])).tolist():
            if texts[index]:
                lookup[index] = self.texts.setdefault(texts[index], (len(self.texts), row_numbers[index]))[0]
        if lookup.max() >= 0:
            self.text_codes[first_row] = lookup.astype(np.min_scalar_type(-1 - len(self.texts)))[codes]
        return values[codes]

    def finish(self, source: str, row_count: int) -> dict[Column, np.ndarray | pd.Categorical]:
        """Return the column, and after a value column a second one with the text among its numbers."""
        column, values = self.column, self.values
        if self.timestamp_parser:
            values = self.timestamp_parser.finish(column, f"{source}, column {column.name}", self.options)
            values = (
                np.append(np.full(self.empty_row_count, np.nan), values) if self.empty_row_count else values
            )
            if self.invalid_count > max(3, MAX_INVALID_FRACTION * row_count) and not column.error:
                problem = "is not a date or time like the others. Correct it, or give the --date-format."
                column.error = TsdiffError(f"{self._locate(source, [True])} {problem}")
        elif self.texts:
            return self._resolve_texts(source)
        offset = timestamps.find_heading_offset(f"{column.heading} {column.unit}")
        if offset is not None and column.kind == "date" and not column.timezone:
            values, column.timezone = values - offset, timestamps.format_fixed_zone(offset)
        return {column: values}

    def _locate(self, source: str, is_selected: Sequence[bool] | np.ndarray) -> str:
        text, (_, row_number) = list(self.texts.items())[int(np.argmax(is_selected))]
        return f"{source}, row {row_number}, column {self.column.name}: '{text}'"

    def _resolve_texts(self, source: str) -> dict[Column, np.ndarray | pd.Categorical]:
        """Decide whether a column with text is numbers with units, classes, or numbers with missing cells."""
        column, values = self.column, self.values
        codes = np.full(len(values), -1, np.int32)
        for first_row, chunk_codes in self.text_codes.items():
            codes[first_row : first_row + len(chunk_codes)] = chunk_codes
        words = list(map(names.clean_text, self.texts))
        counts = pd.Series(codes).value_counts().reindex(range(len(words))).to_numpy()
        markers = set(map(names.normalize_name, self.options.missing))
        is_marker = np.array([names.normalize_name(word) in markers for word in words])
        is_error = is_marker | [bool(numbers.ERROR_WORD.fullmatch(word)) for word in words]
        if not self.is_id and (quantities := self._parse_quantities(words, is_error)) is not None:
            values = np.where(codes < 0, to_float64(values), quantities[codes])
            values = values if needs_float64(values) else values.astype(np.float32)
            column.invalid_cells.update(
                {words[index]: int(counts[index]) for index in np.flatnonzero(is_error)}
            )
            return {column: values}

        word_count, has_number = counts[~is_error].sum(), ~np.isnan(values)
        is_ambiguous = np.array(list(map(numbers.is_ambiguous, words)))
        # A sensor that is mostly 'Shutdown' still has many more distinct numbers than words.
        is_text = (
            word_count > has_number.sum()
            and len(pd.unique(values[has_number])) < MAX_NUMERIC_CLASSES + len(words) - 1
        )
        if (is_text or (self.is_id and word_count)) and not is_ambiguous.any() and not self.is_value:
            is_decimal = np.array([bool(re.match(r"[-+<>~$€£]? ?\d*[.,]\d", word)) for word in words])
            if (
                2 * counts[is_decimal].sum() > word_count
                and not self.is_id
                and not any(map(timestamps.is_timestamp, words[:9]))
            ):
                problem = "is not a plain number. Correct the column, or --drop it."
                column.error = TsdiffError(f"{self._locate(source, is_decimal)} {problem}")
            numeric = format_numbers(values[has_number])
            codes[has_number] = len(words) + numeric.codes.astype(np.int32)
            is_missing = is_marker | [bool(re.fullmatch(r"#\D+(0!)?", word)) for word in words]
            return {
                column: build_categorical(
                    codes, [*np.where(is_missing, "", words).tolist(), *numeric.categories]
                )
            }

        for word, count in zip(words, counts.tolist(), strict=True):
            column.invalid_cells[word] += count
        has_digit = ~is_error & [bool(re.search(r"\d", word)) for word in words]
        if is_ambiguous.any():
            cause = f"{self._locate(source, is_ambiguous)} can be a decimal or thousands."
            column.error = AmbiguousLayoutError(
                cause, "Give --decimal , or --decimal .", [{"decimal": ","}, {"decimal": "."}]
            )
        elif counts[has_digit].sum() > max(1, MAX_INVALID_FRACTION * len(values)):
            problem = "is not a number. Correct such cells, or name them with --missing."
            column.error = TsdiffError(f"{self._locate(source, has_digit)} {problem}")
        if not (self.is_value and word_count):
            return {column: values}
        states = build_categorical(codes, np.where(is_error, "", words).tolist())
        return {column: values, Column(f"{column.name} states", role="states"): states}

    def _parse_quantities(self, words: Sequence[str], is_error: np.ndarray) -> np.ndarray | None:
        """Return the number in each word if all are like '57.3 °C' in one base unit, and set that unit."""
        matches = [_QUANTITY.fullmatch(word) for word, skip in zip(words, is_error, strict=True) if not skip]
        parts = [(match[1], match[2]) for match in matches if match]
        units = {unit: split_prefix(unit) for unit in {unit for _, unit in parts}}
        bases = {base for _, base in units.values()}
        # A few whole numbers, such as 10 kW and 20 kW, are class names.
        is_measured = len(parts) > MAX_NUMERIC_CLASSES or any(re.search("[.,]", text) for text, _ in parts)
        if len(parts) < len(matches) or len(bases) != 1 or not is_measured or not all(map(is_unit, units)):
            return None
        decimal = self.decimal or numbers.infer_decimal_mark(text for text, _ in parts)
        parsed = np.array([numbers.parse_number(text, decimal) for text, _ in parts], np.float64)
        if np.isnan(parsed).any():
            return None
        quantities = np.full(len(words), np.nan)
        quantities[~is_error] = parsed * [units[unit][0] if len(units) > 1 else 1 for _, unit in parts]
        self.column.unit = bases.pop() if len(units) > 1 else next(iter(units))
        return quantities
