"""A DataFrame with the metadata that reading adds to it."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from msgspec import structs

from tsdiff_runtime.bundle.metadata import Schema, TableLayout
from tsdiff_runtime.data_settings import DataSettings
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables.names import format_list, matches, normalize_name, strip_brackets

MAX_CHANNELS = 1024
MAX_OTHER_COLUMNS = 64  # times, ids and conditions
MAX_VALUE_COUNT = 2_000_000_000  # rows × columns
WINDOW_COLUMN = "window"  # numbers the results in a generated table
FILE_COLUMN = "file"  # as --tag-column or --run-column, it means the files' names if no column has this name

# Text is categorical. Dates and durations are float64 seconds, and dates count from 1970.
Kind = Literal["number", "text", "date", "duration"]
# "metadata" describes a whole file. "states" is the text among the values of the long layout.
Role = Literal[
    "", "time", "sensor", "condition", "label", "setting", "run", "metadata", "tag", "value", "states"
]


class AmbiguousLayoutError(TsdiffError):
    """The file allows several readings. `read_table` tries the `alternatives`, which are changes to options.

    `hint` is the advice if none passes. With `is_exhaustive`, a single one that passes is used.
    """

    def __init__(
        self, cause: str, hint: str, alternatives: Sequence[dict[str, Any]], is_exhaustive: bool = False
    ) -> None:
        super().__init__(f"{cause} {hint}")
        self.cause, self.alternatives, self.is_exhaustive = cause, alternatives, is_exhaustive


@dataclass(eq=False)
class Column:
    """The label of a column in `Table.frame`."""

    name: str
    kind: Kind = "number"
    unit: str = ""
    role: Role = ""
    heading: str = ""  # as in the file, with its unit
    timezone: str = ""  # if set, the dates are in UTC and were written in this zone
    seconds_per_unit: float = 1.0  # of the unit that a duration was written in
    date_order: str = ""  # such as "dmy", where the dates could have had another
    date_format: str = ""  # --date-format, if that parsed the column
    note: str = ""  # the date order that is assumed if `error` cannot be put to the user
    error: TsdiffError | None = None  # raised only if the column is used
    absent_from: str = ""  # a file that lacks the column
    invalid_cells: Counter[str] = field(default_factory=Counter)  # text among numbers, read as missing
    good_quality: str = ""  # of a quality column: a key of QUALITY_CODES, or the one cell that means good
    may_name_machine: bool = False  # a maker's format allows it as a run column
    markers: tuple[float, ...] = ()  # numbers that mean no reading
    blank_value: float | None = None  # the placeholder where a machine state leaves the sensor blank

    def check_usable(self) -> "Column":
        if self.error:
            raise self.error
        return self

    def is_named_like(self, *patterns: re.Pattern[str]) -> bool:
        return any(matches(pattern, self.name) for pattern in patterns)


@dataclass(frozen=True)
class TableRun:
    """The rows that one file holds of one unit."""

    unit: str = ""
    asset: str = ""  # its name in an events log
    is_named: bool = False  # whether a column or a manifest names the unit, and not just the file
    scale: float = 1.0
    machine: str = ""  # its cells in the run columns
    path: str = ""


@dataclass(eq=False)
class Table:
    name: str
    frame: pd.DataFrame  # labelled by `Column`, with NaN for missing values
    sample_rate: float | None = None  # Hz
    unit: str = ""  # from a manifest
    scale: float = 1.0  # from a manifest: the factor for the sensors' values
    path: str = ""  # of the file, which may hold several tables
    window: int | None = None  # the length of ready-cut windows
    notes: list[str] = field(default_factory=list)  # what was imputed, excluded or assumed
    other_columns: dict[str, str] = field(default_factory=dict)  # removed column → its role, or the reason
    layout: TableLayout = TableLayout()  # noqa: RUF009
    model_schema: Schema | None = None  # set if the table is the input of a trained model
    runs: list[TableRun] = field(default_factory=list)
    run_indices: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))  # (row,), into `runs`
    run_headings: tuple[str, ...] = ()
    time_column: Column | None = None
    step: float = 1.0  # between rows, in the time column's unit

    @classmethod
    def from_arrays(cls, name: str, arrays: Mapping[Column, Any], **metadata: Any) -> "Table":
        return cls(name, build_frame(arrays), **metadata)

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def columns(self) -> list[Column]:
        """All but the time column."""
        return [column for column in self.frame.columns if column.role != "time"]

    @property
    def times(self) -> np.ndarray:
        return self.frame[self.time_column].to_numpy()

    @property
    def has_dates(self) -> bool:
        return self.time_column is not None and self.time_column.kind == "date"

    def select_columns(self, *roles: Role) -> list[Column]:
        return [column for column in self.frame.columns if column.role in roles]

    def find_column(self, name: str) -> Column | None:
        """Return the column with this name or heading, in any letter case, with or without its brackets."""

        def get_key(text: str) -> str:
            return normalize_name(text).replace(" ", "")

        key = get_key(name)
        for column in self.columns:
            stem, unit = get_key(column.name), get_key(column.unit)
            if key in (stem, f"{stem}[{unit}]", f"{stem}({unit})", get_key(column.heading) or stem):
                return column
        similar = [column for column in self.columns if get_key(strip_brackets(column.name)) == key]
        return similar[0] if len(similar) == 1 else None

    def require_column(self, name: str, option: str) -> Column:
        if (column := self.find_column(name)) is None:
            available = format_list([column.name for column in self.columns], 40)
            raise TsdiffError(f"{self.name} has no column '{name}' for {option}. There are: {available}.")
        return column

    def list_free_columns(self, options: DataSettings) -> list[Column]:
        """Return the columns without a role that no option names as a sensor, a condition or to drop."""
        selected = (*(options.channels or ()), *options.conditions, *options.labels, *options.regime_columns)
        taken = set(map(self.find_column, (*selected, *options.drop)))
        return [column for column in self.select_columns("") if column not in taken]

    def assume_date_order(self) -> None:
        """Accept ambiguous dates in a model's input, for which no command takes --date-order."""
        for column in self.columns:
            if column.note and isinstance(column.error, AmbiguousLayoutError):
                column.error = None

    def get_values(self, column: Column) -> np.ndarray:
        """Return read-only (row,) floats. Text gives indices into its classes."""
        values = self.frame[column].array
        if column.kind != "text":
            return np.asarray(values)
        return np.where(values.codes < 0, np.float32("nan"), values.codes.astype(np.float32))

    def get_classes(self, column: Column) -> tuple[str, ...]:
        return tuple(self.frame[column].array.categories) if column.kind == "text" else ()

    def get_text(self, column: Column, row: int) -> str:
        cell = self.convert_to_text(column)[row]
        return cell if isinstance(cell, str) else ""

    def set_values(self, column: Column, values: Any) -> None:
        """Replace or append a column."""
        if column in self.frame:
            self.frame[column] = build_frame({column: values})[column]
        else:  # inserting would copy the values, and warn about fragmentation
            self.frame = build_frame({**dict(self.frame.items()), column: values})

    def add_constant(self, name: str, value: float | str, role: Role) -> None:
        if isinstance(value, str):
            self.set_values(
                Column(name, role=role), pd.Categorical.from_codes(np.zeros(len(self), np.int8), [value])
            )
        else:
            self.set_values(Column(name, role=role), np.broadcast_to(np.float32(value), len(self)))

    def convert_to_text(self, column: Column) -> pd.Categorical:
        """Turn numbers into class names in place, and return the column."""
        if column.kind != "text":
            self.set_values(column, format_numbers(self.get_values(column)))
            column.error = None
        return self.frame[column].array

    def map_classes(self, column: Column, numbers: Iterable[float], dtype: Any = np.float32) -> np.ndarray:
        """Return each row's entry of `numbers`, which has one per class, or NaN."""
        return np.array([*numbers, np.nan], dtype)[self.frame[column].array.codes]

    def is_integer(self, column: Column) -> bool:
        values = self.get_values(column)
        return not any((np.nan_to_num(part) % 1).any() for part in (values[:1000], values))

    def remove_column(self, column: Column, role: str) -> None:
        del self.frame[column]
        self.other_columns[column.name] = role

    def keep_columns(self, columns: Iterable[Column]) -> None:
        """Keep these columns, in this order. In a wide frame, that is far faster than deleting the others."""
        self.frame = build_frame({column: self.frame[column] for column in columns})

    def take_rows(self, rows: np.ndarray) -> None:
        """Keep the rows in an index array or a mask."""
        self.frame = self.frame.iloc[rows]
        self.frame.index = pd.RangeIndex(len(self.frame))
        self.run_indices = self.run_indices[rows] if self.runs else self.run_indices

    def drop_rows(self, mask: np.ndarray, reason: str) -> None:
        """Remove rows, with a note that counts them."""
        if mask.any():
            self.notes.append(f"{mask.sum():,} rows {reason}, and are left out.")
            self.take_rows(~mask)

    def update_layout(self, **changes: Any) -> None:
        self.layout = structs.replace(self.layout, **changes)

    def mark_rows_with_readings(self) -> np.ndarray:
        is_empty = np.ones(len(self), bool)
        for column in self.select_columns("sensor"):
            if not (is_empty := is_empty & np.isnan(self.get_values(column))).any():
                break
        return ~is_empty

    def mark_run_starts(self) -> np.ndarray:
        return mark_changes(self.run_indices)

    def compute_steps(self) -> np.ndarray:
        """Return the (row,) time since the previous row, which is NaN at the start of a run."""
        steps = np.diff(self.times, prepend=np.nan)
        steps[self.mark_run_starts()] = np.nan
        return steps

    def compute_drifts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each run's time span less its nominal duration at `step`, and that duration."""
        first = np.flatnonzero(self.mark_run_starts())
        last = np.append(first[1:], len(self)) - 1
        durations = (last - first) * self.step
        return self.times[last] - self.times[first] - durations, durations

    def list_runs(self) -> list[tuple[TableRun, slice]]:
        return [(self.runs[self.run_indices[rows.start]], rows) for rows in to_slices(self.mark_run_starts())]

    def split_runs(self, starts: np.ndarray, units: Sequence[str] | None = None) -> None:
        """Start a new run at each row of a mask. `units` renames all resulting runs."""
        starts = starts | self.mark_run_starts()
        runs = [self.runs[index] for index in self.run_indices[starts]]
        if units is not None:
            runs = [replace(run, unit=unit, is_named=True) for unit, run in zip(units, runs, strict=True)]
        self.runs, self.run_indices = runs, np.cumsum(starts, dtype=np.int32) - 1


def build_frame(arrays: Mapping[Column, Any]) -> pd.DataFrame:
    """Return a frame that shares the arrays' memory, and update each column's kind to match its dtype."""
    for column, values in arrays.items():
        is_text = isinstance(values.dtype, pd.CategoricalDtype)
        column.kind = "text" if is_text else "number" if column.kind == "text" else column.kind
    return pd.DataFrame(dict(arrays), copy=False)


def mark_changes(values: np.ndarray) -> np.ndarray:
    """Return a (row,) mask of the first row, and of those that differ from the previous row."""
    return np.concatenate([np.ones(min(1, len(values)), bool), values[1:] != values[:-1]])


def to_slices(starts: np.ndarray) -> list[slice]:
    edges = [*np.flatnonzero(starts).tolist(), len(starts)]
    return list(map(slice, edges[:-1], edges[1:]))


def build_categorical(codes: np.ndarray, words: Sequence[str]) -> pd.Categorical:
    """Return sorted classes from indices into `words`, or -1. Case variants become the commonest one."""
    counts = pd.Series(codes).value_counts().sort_index().drop(-1, errors="ignore").sort_values(kind="stable")
    spellings = {normalize_name(words[code]): words[code] for code in counts.index}
    classes = sorted(filter(None, spellings.values()))
    indices = {normalize_name(word): index for index, word in enumerate(classes)}
    lookup = np.array([*(indices.get(normalize_name(word), -1) for word in words), -1], np.int32)
    return pd.Categorical.from_codes(lookup[codes], pd.Index(classes, dtype=object))


def restore_classes(values: np.ndarray, classes: Sequence[str]) -> np.ndarray | pd.Categorical:
    """Invert `Table.get_values`. Without classes, the values are numbers."""
    return build_categorical(np.nan_to_num(values, nan=-1).astype(np.int32), classes) if classes else values


def format_numbers(values: np.ndarray) -> pd.Categorical:
    """Return the numbers as classes, in numeric order."""
    codes, numbers = pd.factorize(values, sort=True, size_hint=1024)
    classes = [np.format_float_positional(number, trim="-") for number in numbers]
    return pd.Categorical.from_codes(codes, pd.Index(classes, dtype=object))


def check_size(name: str, row_count: float, column_count: int, has_selection: bool = True) -> None:
    """Refuse a table that is too large. With a channel selection, the other columns are not limited."""
    if not has_selection and column_count > MAX_CHANNELS + MAX_OTHER_COLUMNS:
        raise TsdiffError(
            f"{name} has {column_count:,} columns, and the limit is {MAX_CHANNELS} channels. Pick some with "
            "--channel. If each row is a window, save an array shaped (window, time, channel)."
        )
    if row_count * column_count > MAX_VALUE_COUNT:
        raise TsdiffError(
            f"{name} has about {row_count:,.0f} rows of {column_count} columns, and the limit is "
            f"{MAX_VALUE_COUNT:,} values. Use a part of it, or a longer --resample step."
        )
