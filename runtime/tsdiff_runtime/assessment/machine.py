"""Score one machine's rows as they are read, holding no more than a block of them."""

from typing import NamedTuple

import numpy as np

from tsdiff_runtime.assessment.features import FrameEncoder
from tsdiff_runtime.assessment.model import AssessmentModel
from tsdiff_runtime.assessment.statistics import (
    FrameScorer,
    compute_distances,
    find_worst_columns,
    standardize_features,
    summarize_windows,
)
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.observed import ObservedRecording
from tsdiff_runtime.prognosis.filter import DegradationFilter

BLOCK_VALUES = 2**16  # readings that are scored at a time
CONTEXT_FRAMES = 2  # before a block: the previous frame, and one more for a meter's increment in it
LIFE_REFRESH_GROWTH = 0.03  # of the history, after which hi and the life left are inferred again


class TimedRows(NamedTuple):
    """Consecutive rows, whose arrays are as in `ObservedRecording`."""

    values: np.ndarray
    conditions: np.ndarray
    regimes: np.ndarray
    times: np.ndarray  # (row,) timestamps, values of the file's time column, or row indices

    def select(self, rows: slice) -> "TimedRows":
        return TimedRows(*(array[rows] for array in self))


class WindowScores(NamedTuple):
    """(window, ...) arrays."""

    start_times: np.ndarray  # of the first row
    end_times: np.ndarray  # of the last row
    surprisals: np.ndarray
    channels: np.ndarray  # the index of the one that fits worst
    coverage: np.ndarray  # the fraction of rows that the best observed channel has
    lives: np.ndarray  # (window, 0 or 6): the fields of `LifeSummary`


class WindowScorer:
    """Scores blocks of rows for any machine."""

    def __init__(self, metadata: ModelMetadata, model: AssessmentModel) -> None:
        self.metadata, self.model, self.encoder = metadata, model, FrameEncoder(metadata)
        self.context_rows = CONTEXT_FRAMES * self.encoder.frame_rows
        self._scorers: dict[bool, FrameScorer] = {}

    def score_rows(self, rows: TimedRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the surprisals, channels and coverage of the windows after the first `context_rows`."""
        model, encoder = self.model, self.encoder
        features = standardize_features(encoder.encode_values(rows.values), model.locations, model.scales)
        covariates = encoder.encode_conditions(rows.conditions[self.context_rows :]).T
        density = model.conditional if model.conditional and np.isfinite(covariates).any() else model.marginal
        if (is_conditional := density is model.conditional) not in self._scorers:
            self._scorers[is_conditional] = FrameScorer(density.mixtures, encoder)
        terms = self._scorers[is_conditional].compute_terms(
            features[:, CONTEXT_FRAMES:],
            covariates if is_conditional else covariates[:0],
            features[:, CONTEXT_FRAMES - 1 : -1],
        )
        statistics = summarize_windows(terms, encoder.window_frames)
        return (
            density.distribution.compute_surprisals(compute_distances(statistics, density.ranges)),
            find_worst_columns(statistics, density.ranges) // encoder.columns_per_channel,
            statistics.coverage.max(axis=(1, 2)),
        )


class MachineTracker:
    """One machine's history. Windows are counted from its first row, and from each break."""

    def __init__(self, first_recording: ObservedRecording, scorer: WindowScorer) -> None:
        self.name, self._scorer, metadata = first_recording.machine, scorer, scorer.metadata
        self._life = None
        if metadata.degradation:
            self._life = _LifeTracker(
                DegradationFilter(metadata.degradation, metadata.schema, first_recording)
            )
        self._pending: TimedRows | None = None  # the context, and then the rows of an incomplete window
        self.scores: list[WindowScores] = []
        self.next_time = 0.0  # of the row after the last one

    def append_rows(self, rows: TimedRows, step: float) -> None:
        """Score every window that `rows` complete. They directly follow the earlier ones, `step` apart."""
        window_rows, context_rows = self._scorer.encoder.window_rows, self._scorer.context_rows
        block_rows = window_rows * max(1, BLOCK_VALUES // (window_rows * rows.values.shape[1]))
        for start in range(0, len(rows.values), block_rows):
            pending = self._pending or create_missing_rows(rows, np.zeros(context_rows))
            block = rows.select(slice(start, start + block_rows))
            joined = TimedRows(*map(np.concatenate, zip(pending, block, strict=True)))
            whole_rows = (len(joined.values) - context_rows) // window_rows * window_rows
            self._score_rows(joined.select(slice(context_rows + whole_rows)))
            self._pending = TimedRows(*(array[whole_rows:].copy() for array in joined))
        self.next_time = rows.times[-1] + step

    def end_recording(self) -> None:
        """Score the incomplete window. Later rows do not directly follow it."""
        if self._pending:
            self._score_rows(self._pending)
        self._pending = None
        if self._life and self.scores:
            self.scores[-1].lives[-1] = self._life.get_summary(0)

    def _score_rows(self, rows: TimedRows) -> None:
        encoder, body = self._scorer.encoder, rows.select(slice(self._scorer.context_rows, None))
        if len(body.values) < encoder.frame_rows:
            return
        surprisals, channels, coverage = self._scorer.score_rows(rows)
        starts = np.arange(len(surprisals)) * encoder.window_rows
        stops = np.append(starts[1:], len(body.values))
        lives = self._life.summarize_windows(body, stops) if self._life else np.empty((len(starts), 0))
        arrays = body.times[starts], body.times[stops - 1], surprisals, channels, coverage, lives
        if (is_observed := coverage > 0).any():
            self.scores.append(WindowScores(*(array[is_observed] for array in arrays)))


class _LifeTracker:
    """Summarizes a machine's posterior, which costs as much as scoring thousands of rows, only when due."""

    def __init__(self, degradation_filter: DegradationFilter) -> None:
        self._filter, self._row_count, self._summarized_count = degradation_filter, 0, 0
        self._summary: tuple[float, ...] = ()

    def summarize_windows(self, rows: TimedRows, stops: np.ndarray) -> np.ndarray:
        """Read `rows`, and return the (window, field) summaries of the history up to each of `stops`."""
        summaries, start = [], 0
        for stop in stops.tolist():
            if stop == stops[-1] or self._is_due(stop - start, LIFE_REFRESH_GROWTH):
                self._filter.update(*rows.select(slice(start, stop))[:3])
                self._row_count, start = self._row_count + stop - start, stop
            summaries.append(self.get_summary(LIFE_REFRESH_GROWTH))
        return np.array(summaries)

    def get_summary(self, max_growth: float) -> tuple[float, ...]:
        """Return the last `LifeSummary`, or a new one if the history has grown by over `max_growth` since."""
        if self._is_due(0, max_growth):
            self._summary, self._summarized_count = self._filter.summarize(), self._row_count
        return self._summary

    def _is_due(self, unread_count: int, max_growth: float) -> bool:
        return self._row_count + unread_count > (1 + max_growth) * self._summarized_count


def create_missing_rows(template: TimedRows, times: np.ndarray) -> TimedRows:
    """Return rows without any value at `times`, with the columns and dtypes of `template`."""
    values, conditions = (
        np.full((len(times), array.shape[1]), np.nan, array.dtype) for array in template[:2]
    )
    return TimedRows(values, conditions, np.full(len(times), -1), times)
