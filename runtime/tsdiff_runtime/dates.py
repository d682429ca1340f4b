"""Dates of rows.

A timestamp is seconds since 1970 in UTC. Without a time zone, it is the local time read as UTC.
"""

import re
from datetime import datetime, timedelta, timezone, tzinfo

import numpy as np

from tsdiff_runtime.bundle.metadata import Schema
from tsdiff_runtime.errors import TsdiffError

SECONDS_PER_DAY = 86_400
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# Above this rate a microsecond is more than a thousandth of the step between rows.
MAX_MICROSECOND_SAMPLE_RATE = 1000
# The years that `datetime` can format, and those that fit in datetime64[ns].
YEAR_RANGE, NANOSECOND_YEAR_RANGE = (1000, 9998), (1678, 2261)

StartTime = str | datetime | np.datetime64


def get_timezone(name: str) -> tzinfo:
    """Return the zone for an IANA name, a fixed offset such as "+01:00", or UTC for ""."""
    if not name:
        return timezone.utc
    if match := re.fullmatch(r"([+-])([01]\d|2[0-3]):([0-5]\d)", name):
        return timezone(int(f"{match[1]}1") * timedelta(hours=int(match[2]), minutes=int(match[3])))
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        raise TsdiffError(
            f"This machine does not know the time zone '{name}'. Run: pip install tzdata"
        ) from None


def is_now(start: StartTime | None) -> bool:
    return isinstance(start, str) and start.strip().lower() == "now"


def resolve_start(start: StartTime, schema: Schema) -> tuple[float, str]:
    """Return the timestamp of the first row, and the time zone in which rows are dated.

    That is the schema's zone or, if it has none, any UTC offset in `start`.
    """
    if not schema.sample_rate:
        raise TsdiffError(
            "This model's data had no sample rate, so its rows cannot be dated. "
            "Train on data with a time column, or with --sample-rate."
        )
    date, zone = _parse_start(start, schema.timezone), schema.timezone
    if date.tzinfo is None and zone:
        local = date.replace(tzinfo=get_timezone(zone))
        if datetime.fromtimestamp(local.timestamp(), local.tzinfo).replace(tzinfo=None) != date:
            raise TsdiffError(
                f"--start {date.isoformat()} does not exist in {zone}: a change of the UTC offset skips it."
            )
        date = local
    elif not zone and date.tzinfo:
        zone = _format_utc_offset(_get_utc_offset(date))
    return (date if date.tzinfo else date.replace(tzinfo=timezone.utc)).timestamp(), zone


def to_local_seconds(timestamps: np.ndarray, zone: str) -> np.ndarray:
    """Return local times as seconds since 1970, so that `% SECONDS_PER_DAY` is the time of day."""
    return timestamps + _compute_utc_offsets(timestamps, zone)


def choose_date_unit(starts: np.ndarray, rate: float) -> str:
    """Return the coarsest datetime64 unit for rows at `rate` Hz from the timestamps `starts`."""
    microseconds = _to_microseconds(starts)
    for unit in ("s", "ms", "us"):
        step = TICKS_PER_SECOND[unit] / rate
        if (
            abs(step / max(round(step), 1) - 1) < 1e-12
            and not (microseconds % (10**6 // TICKS_PER_SECOND[unit])).any()
        ):
            return unit
    return "ns" if rate > MAX_MICROSECOND_SAMPLE_RATE else "us"


def compute_row_dates(starts: np.ndarray, rows: np.ndarray, rate: float, unit: str) -> np.ndarray:
    """Return (result, row) datetime64. It counts integer ticks: float64 timestamps resolve only 0.2 µs."""
    first = _to_microseconds(starts).astype("datetime64[us]").astype(f"datetime64[{unit}]")
    return first[:, None] + np.rint(rows * (TICKS_PER_SECOND[unit] / rate)).astype(f"timedelta64[{unit}]")


def convert_timestamps(timestamps: np.ndarray) -> np.ndarray:
    """Return datetime64 in the coarsest unit that holds all `timestamps` to the microsecond."""
    unit = choose_date_unit(timestamps, 1)
    return _to_microseconds(timestamps).astype("datetime64[us]").astype(f"datetime64[{unit}]")


def check_date_range(starts: np.ndarray, row_count: int, rate: float) -> None:
    """Raise TsdiffError if the date of any row is outside the representable years."""
    first, last = NANOSECOND_YEAR_RANGE if choose_date_unit(starts, rate) == "ns" else YEAR_RANGE
    earliest, latest = (datetime(year, 1, 1, tzinfo=timezone.utc).timestamp() for year in (first, last + 1))
    if not (starts.min() >= earliest and starts.max() + row_count / rate < latest):
        raise TsdiffError(f"Dated rows must lie in the years {first} to {last}. Change --start or --length.")


def format_iso_dates(dates: np.ndarray, zone: str) -> np.ndarray:
    """Return ISO 8601 as ASCII bytes: the local time, and its UTC offset if there is a zone."""
    if not zone:
        return dates.astype("S")
    offsets = _compute_utc_offsets(dates.astype("datetime64[s]").astype(np.int64), zone)
    unique_offsets, indices = np.unique(offsets, return_inverse=True)
    suffixes = np.array([_format_utc_offset(offset) for offset in unique_offsets.tolist()], "S")
    return np.char.add(
        (dates + offsets.astype("timedelta64[s]")).astype("S"), suffixes[indices].reshape(dates.shape)
    )


def format_timestamp(timestamp: float, zone: str) -> str:
    return format_iso_dates(convert_timestamps(np.array([timestamp])), zone).item().decode()


def _parse_start(start: StartTime, zone: str) -> datetime:
    if is_now(start):
        return datetime.now(get_timezone(zone) if zone else None).replace(microsecond=0)
    text = start.isoformat() if isinstance(start, datetime) else str(start).strip()
    try:
        # Before Python 3.11, `fromisoformat` rejects Z, and needs exactly three or six decimals.
        normalized = re.sub(r"\.(\d+)", lambda match: f".{match[1]:0<6.6}", re.sub("[Zz]$", "+00:00", text))
        parsed = datetime.fromisoformat(normalized)
    except ValueError:
        raise TsdiffError(
            f"--start is '{start}', expected 'now', or a date such as 2027-03-01T06:00 or 2027-03-01T06:00Z."
        ) from None
    if not YEAR_RANGE[0] <= parsed.year <= YEAR_RANGE[1]:
        raise TsdiffError(
            f"--start must lie in the years {YEAR_RANGE[0]} to {YEAR_RANGE[1]}, not {parsed.year}."
        )
    return parsed


def _to_microseconds(timestamps: np.ndarray) -> np.ndarray:
    return np.rint(timestamps * 1e6).astype(np.int64)


def _get_utc_offset(date: datetime) -> int:
    """Return seconds, rounded to whole minutes as ISO 8601 requires."""
    return 60 * round((date.utcoffset() or timedelta()).total_seconds() / 60)


def _format_utc_offset(seconds: int) -> str:
    return f"{'-' if seconds < 0 else '+'}{abs(seconds) // 3600:02}:{abs(seconds) // 60 % 60:02}"


def _compute_utc_offsets(timestamps: np.ndarray, name: str) -> np.ndarray:
    """Return offsets in seconds, looked up per day, and per minute only on days with a transition."""
    zone = get_timezone(name)

    def look_up_offsets(steps: np.ndarray, seconds: int) -> np.ndarray:
        unique_steps, indices = np.unique(steps, return_inverse=True)
        offsets = [
            _get_utc_offset(datetime.fromtimestamp(step * seconds, zone)) for step in unique_steps.tolist()
        ]
        return np.array(offsets, np.int64)[indices].reshape(steps.shape)

    days = timestamps // SECONDS_PER_DAY
    offsets = look_up_offsets(days, SECONDS_PER_DAY)
    has_transition = offsets != look_up_offsets(days + 1, SECONDS_PER_DAY)
    offsets[has_transition] = look_up_offsets(timestamps[has_transition] // 60, 60)
    return offsets


def get_month_indices(seconds: np.ndarray) -> np.ndarray:
    """Return the month of each time in seconds since 1970, with January as 0."""
    return np.floor(seconds).astype("datetime64[s]").astype("datetime64[M]").astype(np.intp) % 12
