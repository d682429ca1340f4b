"""The result of an assessment: a row for each window, and a verdict for each machine."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tsdiff_runtime import dates
from tsdiff_runtime.assessment.verdicts import LIFE_COLUMNS, MACHINE, SCORE, TIME, MachineVerdict
from tsdiff_runtime.errors import TsdiffError, require_extra
from tsdiff_runtime.files import atomic_output, check_output
from tsdiff_runtime.io.writers import STDOUT
from tsdiff_runtime.io.writers.csv import escape_cell

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DECIMALS = {SCORE: 6} | {name: 4 if name.startswith("hi") else 1 for name in LIFE_COLUMNS}
WRITTEN_BLOCK_ROWS = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Assessment:
    """What `Generator.assess` returns. `print` shows the verdicts.

    Attributes:
        columns: (window,) arrays by heading: `machine`, `time`, `anomaly_score` and `top_channel`, and for a
            model with wear `hi`, `hi_low`, `hi_high`, `rul`, `rul_low` and `rul_high`. `time` is that of a
            window's last row: datetime64 in UTC (local time if `timezone` is ""), or else a number.
        verdicts: One for each machine, in the order of `columns`.
        notes: What the reader assumed or left out, and any limit of the calibration.
    """

    columns: dict[str, np.ndarray]
    verdicts: tuple[MachineVerdict, ...]
    notes: tuple[str, ...]
    timezone: str

    def __len__(self) -> int:
        return len(self.columns[SCORE])

    def __getitem__(self, heading: str) -> np.ndarray:
        return self.columns[heading]

    def __repr__(self) -> str:
        return "\n".join(map(str, self.verdicts))

    def to_dataframe(self) -> Any:
        """Return `columns` as a pandas DataFrame, with any dates in `timezone`."""
        import pandas as pd

        frame = pd.DataFrame(self.columns)
        if self.timezone:
            frame[TIME] = frame[TIME].dt.tz_localize("UTC").dt.tz_convert(dates.get_timezone(self.timezone))
        return frame

    def to_dict(self) -> dict[str, Any]:
        """Return the verdicts and notes as `--json` prints them."""
        machines = [
            {
                MACHINE: verdict.machine,
                "status": verdict.status,
                "verdict": str(verdict),
                "windows": verdict.window_count,
                TIME: verdict.last_time,
                "episodes": [
                    {
                        "channel": entry.channel,
                        "start": entry.start,
                        "end": entry.end,
                        "ongoing": entry.is_ongoing,
                    }
                    for entry in verdict.episodes
                ],
                **{name: round(value, DECIMALS[name]) for name, value in (verdict.life or {}).items()},
            }
            for verdict in self.verdicts
        ]
        return {"windows": len(self), "machines": machines, "notes": list(self.notes)}

    def write(self, path: str | Path, force: bool = False) -> None:
        """Write `columns` as CSV, to stdout if `path` is "-". `force` replaces an existing file."""
        check_table_destination(path := Path(path), force)
        if path == STDOUT:
            sys.stdout.buffer.writelines(self._format_csv())
            sys.stdout.buffer.flush()
            return
        with atomic_output(path, force) as partial, partial.open("wb") as file:
            file.writelines(self._format_csv())

    def plot(self) -> "Figure":
        """Return a figure of the scores, the episodes and any hi and life left. Needs the `plot` extra."""
        with require_extra("plot", "Plotting an assessment"):
            from tsdiff_runtime.plotting import plot_assessment
        return plot_assessment(self.columns, self.verdicts, self.timezone)

    def _format_csv(self) -> Iterator[bytes]:
        yield ",".join(self.columns).encode() + b"\n"
        for start in range(0, len(self), WRITTEN_BLOCK_ROWS):
            rows = slice(start, start + WRITTEN_BLOCK_ROWS)
            cells = [self._format_cells(heading, values[rows]) for heading, values in self.columns.items()]
            yield "".join(",".join(row) + "\n" for row in zip(*cells, strict=True)).encode()

    def _format_cells(self, heading: str, values: np.ndarray) -> list[str]:
        if heading == TIME:
            return format_times(values, self.timezone)
        if heading in DECIMALS:
            return [f"{value:.{DECIMALS[heading]}f}" for value in values.tolist()]
        escaped = {name: escape_cell(name) for name in set(values.tolist())}
        return [escaped[name] for name in values.tolist()]


def format_times(times: np.ndarray, timezone: str) -> list[str]:
    if times.dtype.kind == "M":
        return dates.format_iso_dates(times, timezone).astype(str).tolist()
    return [f"{time:.15g}" for time in times.tolist()]


def check_table_destination(path: Path, force: bool) -> None:
    """Raise TsdiffError unless `Assessment.write` could write `path`."""
    if path == STDOUT:
        return
    check_output(path, force)
    if path.suffix.lower() != ".csv":
        raise TsdiffError(f"{path} has the suffix '{path.suffix}', expected .csv, or - for stdout.")
