"""The headings of an assessment, and its verdict on one machine."""

from dataclasses import dataclass
from typing import Literal

MACHINE, TIME, SCORE, TOP_CHANNEL = "machine", "time", "anomaly_score", "top_channel"
LIFE_COLUMNS = ("hi", "hi_low", "hi_high", "rul", "rul_low", "rul_high")


@dataclass(frozen=True)
class Episode:
    """Consecutive windows that do not match the model. Times are written as in the `time` column."""

    channel: str  # that fits worst in them
    start: str  # the first row of the first window
    end: str  # the last row of the last window
    is_ongoing: bool
    windows: slice  # into `Assessment.columns`


@dataclass(frozen=True)
class MachineVerdict:
    machine: str  # "" if the data names none
    window_count: int
    last_time: str
    episodes: tuple[Episode, ...]
    life: dict[str, float] | None  # hi, rul and their intervals on the last row, for a model with wear
    time_label: str  # the word before a time, such as "row"; "" before a date

    @property
    def status(self) -> Literal["matches", "deviated", "drifted"]:
        """`drifted` if an episode is ongoing, `deviated` if all have ended, and else `matches`."""
        return "matches" if not self.episodes else "drifted" if self.episodes[-1].is_ongoing else "deviated"

    def __str__(self) -> str:
        prefix, text = f"{self.time_label} " * bool(self.time_label), "The machine matches the model."
        if self.episodes:
            *earlier, last = self.episodes
            text = (
                f"{last.channel} has drifted since {prefix}{last.start}."
                if last.is_ongoing
                else f"{last.channel} deviated from {prefix}{last.start} to {last.end}, but no longer does."
            )
            text += f" Earlier episodes: {len(earlier)}." * bool(earlier)
        if self.life:
            text += (
                " hi is {hi:.2f} ({hi_low:.2f} to {hi_high:.2f}). Rows of life left: {rul:,.0f} "
                "({rul_low:,.0f} to {rul_high:,.0f})."
            ).format(**self.life)
        return f"{self.machine}: " * bool(self.machine) + text
