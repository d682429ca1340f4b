"""Infer `strftime` formats from sample cells, and parse dates and times with pandas, as seconds."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tsdiff_runtime.data_settings import DataSettings
from tsdiff_runtime.dates import SECONDS_PER_DAY
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables.table import AmbiguousLayoutError, Column

# A group with a one-letter name is that strftime code. `first` and `second` are day and month, in any order.
_MONTH = r"(?P<b>jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_WEEKDAY, _YEAR = r"(?:[a-z]+,?\s+)?", r"(?P<Y>\d{4}|\d\d)"
_FRACTION = r"(?:[.,:;](?P<f>\d+))?"
_HALF = r"(?:\s*(?P<half>[ap])\.?m\.?)?"
_TIME = rf"(?P<H>\d\d?)(?:(?P<colon>[:.-]?)(?P<M>\d\d?)(?:(?P=colon)(?P<S>\d\d?){_FRACTION})?)?{_HALF}"
_OFFSET = r"(?P<z>(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?)?)"
_ZONE = rf"\s*{_OFFSET}(?: [a-z]{{1,4}}[tcz])?"  # a name such as CET has no certain offset, so it is ignored
_DATES = (
    r"(?P<Y>\d{4})[-/. ](?P<m>\d\d?)[-/. ](?P<d>\d\d?)",
    r"(?P<Y>\d{4})(?P<m>\d\d)(?P<d>\d\d)(?=[ t_-]\d)",
    rf"(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.]{_YEAR}",
    r"(?P<first>\d\d?) (?P<second>\d\d?) (?P<Y>\d{4})",
    rf"{_WEEKDAY}(?P<d>\d\d?)\.?[- /]?{_MONTH}[- /]?{_YEAR}",
    rf"{_WEEKDAY}{_MONTH}[-\s]+(?P<d>\d\d?),?[- ]{_YEAR}",
    rf"(?P<Y>\d{{4}})[- /]{_MONTH}[- /](?P<d>\d\d?)",
)
_DATE_TIMES = [rf"{date}(?:(?:,?\s+|[t_,:-]| - ){_TIME})?{_ZONE}" for date in _DATES]
_DATE_TIMES.append(rf"{_WEEKDAY}{_MONTH}\s+(?P<d>\d\d?) {_TIME}{_ZONE} (?P<Y>\d{{4}})")  # Java and Unix
_QUOTED = r"""(?i)^[\s="']*{}[\s"']*$"""
_PATTERNS = [re.compile(_QUOTED.format(pattern)) for pattern in _DATE_TIMES]
_DURATION = re.compile(_QUOTED.format(rf"(?P<H>\d{{1,6}}):(?P<M>\d\d)(?::(?P<S>\d\d){_FRACTION})?{_HALF}"))
_HEADING_OFFSET = re.compile(rf"(?<![a-z])(?=(?:utc|gmt)(?![a-z]))...\s?{_OFFSET}", re.IGNORECASE)
_ORDERS = {
    "dmy": "dmy",
    "mdy": "mdy",
    "ymd": "ymd",
    "hms": "HMS",
}  # the codes of 01.02.03; the last is a time
EPOCH = np.datetime64(0, "s")
SAMPLE_SIZE, MAX_FORMATS = 12, 200


class DateFormat(NamedTuple):
    pattern: str
    shift: float = 0.0  # seconds to add, for literal text such as "PM"
    utc_offset: float | None = None


def is_timestamp(cell: str) -> bool:
    return is_date(cell) or _DURATION.match(cell) is not None


def is_date(cell: str) -> bool:
    return _match_date(cell) is not None


def _match_date(cell: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.match(cell) for pattern in _PATTERNS)), None)


def to_seconds(times: Any) -> np.ndarray:
    """Return float seconds for a Series or Index of dates or durations. Zoned dates are in UTC."""
    if times.dtype.kind == "m":
        return times.to_numpy() / np.timedelta64(1, "s")
    dates = pd.DatetimeIndex(times)
    return ((dates.tz_convert(None) if dates.tz else dates).to_numpy() - EPOCH) / np.timedelta64(1, "s")


def to_datetimes(seconds: np.ndarray) -> pd.DatetimeIndex:
    """Return naive dates, rounded down to whole seconds."""
    return pd.DatetimeIndex(np.floor(np.nan_to_num(seconds)).astype(np.int64).astype("datetime64[s]"))


def parse_dates(cells: Any, pattern: str) -> np.ndarray:
    """Return seconds, or NaN where a cell does not fit. Without a year, they count from 1 January."""
    if not re.search("%[YyGcx]", pattern):
        return parse_dates("2000 " + np.array(cells, object), f"%Y {pattern}") - 946_684_800
    if parts := re.fullmatch(r"(%[dm]\S*%[Yy],?) (%[HI].*)", pattern):
        # pandas is fast only for ISO 8601. So the few distinct dates are parsed apart from their times.
        split_cells = [cell.partition(" ") for cell in cells]
        date_codes, dates = pd.factorize(np.array([cell[0] for cell in split_cells], object))
        time_codes, times = pd.factorize(np.array([cell[2] for cell in split_cells], object))
        time_seconds = parse_dates("1970-01-01 " + times, f"%Y-%m-%d {parts[2]}")
        return parse_dates(dates, parts[1])[date_codes] + time_seconds[time_codes]
    cells = pd.Index(cells, dtype=object)
    return to_seconds(pd.to_datetime(cells, format=pattern, errors="coerce", utc=True, cache=False))


def fits_format(cells: Sequence[str], pattern: str) -> bool:
    return bool(pattern and len(cells)) and np.isfinite(parse_dates(cells, pattern)).mean() > 0.5


def format_fixed_zone(offset: float) -> str:
    """Return the name of a zone that is `offset` seconds ahead of UTC. IANA's have the opposite sign."""
    hours, minutes = divmod(abs(round(offset / 60)), 60)
    if minutes or hours > 12:
        return f"{'-' if offset < 0 else '+'}{min(hours, 23):02}:{minutes:02}"
    return f"Etc/GMT{'+' if offset < 0 else '-'}{hours}" if hours else "UTC"


def _get_offset(match: re.Match[str]) -> int:
    return int(f"{match['sign'] or ''}1") * (
        3600 * int(match["hours"] or 0) + 60 * int(match["minutes"] or 0)
    )


def find_heading_offset(heading: str) -> int | None:
    """Return the seconds ahead of UTC for a heading such as 'Date Time, GMT+01:00'."""
    return _get_offset(match) if (match := _HEADING_OFFSET.search(heading)) else None


def infer_format(cell: str, order: str) -> DateFormat | None:
    """Return the format of a date. `order` applies if the date is three numbers with the year last."""
    if not (match := _match_date(cell)):
        return None
    groups = {name: text for name, text in match.groupdict().items() if text}
    codes = {name: name for name in groups if len(name) == 1}
    codes["Y"] = "Y" if len(groups["Y"]) == 4 else "y"
    if "first" in groups:
        if order in ("ymd", "hms") and (codes["Y"] == "Y" or (order == "hms" and "H" in groups)):
            return None
        first, second, last = list(_ORDERS[order])
        codes |= {"first": first, "second": second, "Y": codes["Y"] if last == "y" else last}
    shift, offset = 0, _get_offset(match) if "z" in groups else None
    if "half" in groups and 1 <= int(groups["H"]) <= 12:
        codes["H"], shift = "I", 12 * 3600 * (groups["half"].lower() == "p")
    elif groups.get("H") == "24":
        shift = SECONDS_PER_DAY
        del codes["H"]
    if offset is not None and not re.fullmatch(r"Z|[-+]\d\d:?\d\d", groups["z"]):  # the forms that %z takes
        shift -= offset
        del codes["z"]
    for name in sorted(codes, key=match.start, reverse=True):
        cell = f"{cell[: match.start(name)]}%{codes[name]}{cell[match.end(name) :]}"
    return DateFormat(cell, shift, offset)


def parse_durations(cells: np.ndarray) -> np.ndarray:
    """Return the seconds in cells such as 8:30, 100:00:00.5 or 8:30 PM."""
    codes, distinct = pd.factorize(cells)
    fields = pd.Series(distinct, dtype=object).str.extract(_DURATION)
    hours, minutes, seconds = (fields[name].astype(float).to_numpy() for name in "HMS")
    is_afternoon = fields["half"].isin(["p", "P"])
    hours = np.where(fields["half"].notna() & (hours <= 12), hours % 12 + 12 * is_afternoon, hours)
    fractions = [float(f".{digits}") if isinstance(digits, str) else 0 for digits in fields["f"]]
    totals = 3600 * hours + 60 * minutes + np.nan_to_num(seconds) + fractions
    return np.where((minutes >= 60) | (seconds > 60), np.nan, totals)[codes]


class TimestampParser:
    """Parses one column in chunks, in every date order that its cells have not yet ruled out."""

    def __init__(self, sample: Sequence[str], date_format: str) -> None:
        self.date_format = date_format
        dates = [] if date_format else list(filter(None, map(_match_date, sample)))
        self.is_duration = not re.search("%[YyGcx]", date_format) and 2 * len(dates) < len(sample)
        self.example = next((match for match in dates if "first" in match.re.groupindex), None)
        self.chunks = {order: list[np.ndarray]() for order in (_ORDERS if self.example else ["dmy"])}
        self.formats: set[DateFormat] = set()
        self.has_mixed_orders = False

    def parse_chunk(self, cells: np.ndarray) -> np.ndarray:
        """Parse an object array of text, and return a mask of the cells that fit no format."""
        parsed = {order: self._parse_in_order(cells, order) for order in self.chunks}
        counts = {order: np.isfinite(seconds).sum() for order, seconds in parsed.items()}
        if {"dmy", "mdy"} <= parsed.keys():
            difference = np.isnan(parsed["dmy"]).astype(int) - np.isnan(parsed["mdy"])
            self.has_mixed_orders |= np.ptp(difference) == 2
        # One mistyped date must not select a rare order, so that needs a margin.
        required = max(counts.get("dmy", 0), counts.get("mdy", 0))
        required = max(counts.values()) if max(counts.values()) > 1.1 * required + 1 else required
        self.chunks = {
            order: [*self.chunks[order], parsed[order]] for order in parsed if counts[order] >= required
        }
        is_invalid = np.isnan(parsed[next(iter(self.chunks))])
        is_invalid[is_invalid] = cells[is_invalid] != ""
        return is_invalid

    def _parse_in_order(self, cells: np.ndarray, order: str) -> np.ndarray:
        if self.date_format:
            self.formats.add(DateFormat(self.date_format, utc_offset=0 if "%z" in self.date_format else None))
            return parse_dates([cell.strip(" \"'") for cell in cells], self.date_format)
        if self.is_duration:
            return parse_durations(cells)
        seconds, pending, tried = np.full(len(cells), np.nan), np.flatnonzero(cells), set[DateFormat]()
        while len(tried) < MAX_FORMATS:
            sample = cells[pending[:: 1 + len(pending) // SAMPLE_SIZE]]
            formats = dict.fromkeys(infer_format(cell, order) for cell in sample)
            if not (untried := [entry for entry in formats if entry and entry not in tried]):
                break
            for entry in untried:
                seconds[pending] = parse_dates(cells[pending], entry.pattern) + entry.shift
                pending = pending[np.isnan(seconds[pending])]
            tried.update(untried)
        self.formats |= tried
        return seconds

    def finish(self, column: Column, location: str, options: DataSettings) -> np.ndarray:
        """Return the seconds of all chunks, and set the column's kind, zone, date order and error."""
        parsed = {order: np.concatenate(self.chunks.pop(order)) for order in list(self.chunks)}
        order = self._choose_order(parsed, column, location, options) if self.example else "dmy"
        column.kind = "duration" if self.is_duration or order == "hms" else "date"
        column.date_format = self.date_format
        if offsets := [entry.utc_offset for entry in self.formats if entry.utc_offset is not None]:
            column.timezone = format_fixed_zone(min(offsets))
            if any(entry.utc_offset is None and re.search("%[HI]", entry.pattern) for entry in self.formats):
                column.error = TsdiffError(f"{location}: only some times have a UTC offset. Use one format.")
        if self.has_mixed_orders:
            column.error = TsdiffError(f"{location}: some dates have the day first and others the month.")
        return parsed[order]

    def _choose_order(
        self, parsed: dict[str, np.ndarray], column: Column, location: str, options: DataSettings
    ) -> str:
        """Return the date order. The cells take precedence over --date-order."""
        assert self.example
        example, first_order = self.example.string.strip(), next(iter(parsed))
        seconds = parsed.get("ymd", parsed[first_order])
        days = to_datetimes(pd.unique(seconds[~np.isnan(seconds)] // SECONDS_PER_DAY) * SECONDS_PER_DAY)
        # In 24-01-15 08:00, the field that changes daily is not the year. In monthly rows it is.
        is_daily = days.day.nunique() > days.year.nunique() and len(days) > 2 * days.month.nunique()
        if options.date_order in parsed:
            order = str(options.date_order)
        elif "ymd" in parsed and self.example["H"] and is_daily and not options.date_order:
            order = "ymd"
        elif not {"dmy", "mdy"} <= parsed.keys() or self.example.string[self.example.end("first")] == ".":
            order = first_order  # dotted dates have the day first everywhere
        elif np.array_equal(parsed["dmy"], parsed["mdy"], equal_nan=True):
            return "dmy"
        else:
            cause = f"{location}: '{example}' can have the day or the month first."
            alternatives = [{"date_order": "dmy"}, {"date_order": "mdy"}]
            column.error = AmbiguousLayoutError(cause, "Give --date-order dmy or mdy.", alternatives)
            # For `Table.assume_date_order`: swapping day and month would spread the rows over a longer time.
            order = min(("dmy", "mdy"), key=lambda name: np.nanmax(parsed[name]) - np.nanmin(parsed[name]))
            column.note = f"'{example}' is assumed to have the {'day' if order == 'dmy' else 'month'} first."
            return order
        column.date_order = "" if order == "hms" else order
        return order
