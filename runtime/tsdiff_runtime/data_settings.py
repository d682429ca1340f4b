"""The `data` section of the settings.

Every key is declared once, here. The settings, the keywords of `train` and `load_recordings`, and the
command-line options of `train` and `inspect` all follow from these fields.
"""

import codecs
import re
import zoneinfo
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tsdiff_runtime.flags import Flag

MIN_WINDOW, MAX_TRAINING_WINDOW = 8, 8192
SECONDS_PER_UNIT = {"": 1, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86_400}
_STEP_PATTERN = re.compile(rf"(\d*\.?\d+) ?({'|'.join(SECONDS_PER_UNIT)})", re.IGNORECASE)
# These keys configure training. All others say how to read a table.
_TRAINING_KEYS = ("window", "channels", "hi_cap", "validation", "add_rules", "drop_rules", "normal_classes")

Names = tuple[str, ...]


@dataclass(frozen=True)
class Check:
    """A constraint on a non-empty value: `predicate` returns false or raises if it is not `expected`."""

    predicate: Callable[[Any], object]
    expected: str


def parse_step_seconds(text: str) -> float | None:
    """Return the seconds in a step such as "10s" or "5min", or None if `text` is not a step."""
    match = _STEP_PATTERN.fullmatch(text)
    return float(match[1]) * SECONDS_PER_UNIT[match[2].lower()] if match else None


def _is_date_format(text: str) -> bool:
    example = datetime(2024, 1, 31, tzinfo=timezone.utc)
    return "%" in text and bool(datetime.strptime(example.strftime(text), text))


def _match_all(pattern: str) -> Callable[[Names], bool]:
    return lambda entries: all(re.search(pattern, entry) for entry in entries)


class DataSettings(msgspec.Struct, frozen=True):
    """docs/reference/settings.md explains the keys."""

    window: Annotated[int, Meta(ge=MIN_WINDOW, le=MAX_TRAINING_WINDOW)] = 48
    regime_columns: Names = ()
    hi_cap: Annotated[float, Meta(gt=0)] | Literal["onset"] | None = None
    validation: Annotated[float, Meta(ge=0, le=0.5)] = 0.1
    add_rules: Names = ()
    drop_rules: Names = ()

    time_column: Annotated[
        str, Flag("--time-column", "C", "Columns", "The column of timestamps or elapsed time.")
    ] = ""
    run_column: Annotated[
        Names, Flag("--run-column", "C", "Columns", "The column that names a run, batch or machine.")
    ] = ()
    conditions: Annotated[
        Names, Flag("--condition", "C", "Columns", "A column to generate for: numbers or text.")
    ] = ()
    labels: Annotated[Names, Flag("--label", "C", "Columns", "A condition whose numbers are classes.")] = ()
    channels: Annotated[
        Annotated[Names, Meta(min_length=1)] | None,
        Flag("--channel", "C", "Columns", "A sensor to keep, leaving out the others."),
    ] = None
    drop: Annotated[Names, Flag("--drop", "C", "Columns", "A column to leave out.")] = ()
    rename: Annotated[
        Names,
        Flag("--rename", "OLD=NEW", "Columns", "Another name for a column or a tag."),
        Check(_match_all(r".=\s*\S"), "entries such as TI101=oil_temp"),
    ] = ()
    units: Annotated[
        Names,
        Flag("--unit", "C=UNIT", "Columns", "A sensor's unit."),
        Check(_match_all(".="), "entries such as flow=m3/h"),
    ] = ()

    run_to_failure: Annotated[
        bool, Flag("--run-to-failure", "", "Wear", "Every run ends in failure: derive hi.")
    ] = False
    events: Annotated[
        str,
        Flag("--events", "LOG", "Wear", "A maintenance log, from which lives, hi and labels are derived."),
    ] = ""
    normal_classes: Annotated[
        Names,
        Flag("--normal", "C=CLASS", "Wear", "The class without a fault, if its name does not say so."),
        Check(_match_all(".=."), "entries such as fault=ok"),
    ] = ()
    running: Annotated[
        Names, Flag("--running", "UNIT", "Wear", "A machine that has not failed yet: infer its hi.")
    ] = ()

    missing: Annotated[
        Names, Flag("--missing", "VALUE", "Missing values", "A marker of missing values, such as -200.")
    ] = ()
    max_hole: Annotated[
        int,
        Meta(ge=0),
        Flag("--max-hole", "ROWS", "Missing values", "The longest gap that is imputed; 5 by default."),
    ] = 5
    quality_column: Annotated[
        str, Flag("--quality-column", "C", "Missing values", "The column that marks readings as good or bad.")
    ] = ""

    sample_rate: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Flag("--sample-rate", "HZ", "Time", "Rows per second, where the data does not state it."),
    ] = None
    resample: Annotated[
        str,
        Flag("--resample", "STEP", "Time", "Resample all tags to one step, such as 10s or 5min."),
        Check(parse_step_seconds, "a step such as 100ms, 10s, 5min, 1h or 1d"),
    ] = ""
    timezone: Annotated[
        str,
        Flag("--timezone", "ZONE", "Time", "Of timestamps without an offset, such as Europe/Berlin."),
        Check(
            lambda name: name in zoneinfo.available_timezones(),
            "a zone such as Europe/Berlin, America/Chicago or UTC",
        ),
    ] = ""
    date_order: Annotated[
        Literal["dmy", "mdy", "ymd"] | None,
        Flag("--date-order", "dmy|mdy|ymd", "Time", "For dates such as 01/02/24."),
    ] = None
    date_format: Annotated[
        str,
        Flag("--date-format", "FORMAT", "Time", "For other dates, such as '%Y-%j %H%M'."),
        Check(_is_date_format, "a format in the codes of strftime, such as '%d.%m.%Y %H:%M'"),
    ] = ""

    header_row: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Flag("--header-row", "N", "File layout", "The row of the column names, from 1; 0 if there is none."),
    ] = None
    decimal: Annotated[
        Literal[".", ","] | None,
        Flag("--decimal", ".|,", "File layout", "The decimal mark, for numbers such as 1,234."),
    ] = None
    encoding: Annotated[
        str,
        Flag("--encoding", "NAME", "File layout", "Of text files that are not UTF-8, such as cp1252."),
        Check(codecs.lookup, "an encoding such as cp1252 or utf-16"),
    ] = ""
    table: Annotated[str, Flag("--table", "NAME", "File layout", "The sheet, group or variable to read.")] = (
        ""
    )
    rows: Annotated[
        Literal["samples", "cycles"] | None,
        Flag("--rows", "samples|cycles", "File layout", "What a row is, where each file may be one sensor."),
    ] = None
    tag_column: Annotated[
        str, Flag("--tag-column", "C", "File layout", "In the long layout, the column of tag names.")
    ] = ""
    value_column: Annotated[
        str, Flag("--value-column", "C", "File layout", "In the long layout, the column of values.")
    ] = ""

    def __post_init__(self) -> None:
        if self.encoding:  # "UTF8" and "utf-8" are one encoding
            msgspec.structs.force_setattr(self, "encoding", codecs.lookup(self.encoding).name)

    def get_reading_options(self) -> dict[str, Any]:
        """Return the table-reading keys that differ from their defaults, as JSON values without paths."""
        options = msgspec.structs.replace(self, events=Path(self.events).name)
        return {
            field.name: list(value) if isinstance(value, tuple) else value
            for field in msgspec.structs.fields(DataSettings)
            if field.name not in _TRAINING_KEYS and (value := getattr(options, field.name)) != field.default
        }
