"""Read real rows, pass them to each machine's tracker, and collect the result."""

import os
import re
from typing import Any

import numpy as np

from tsdiff_runtime import dates
from tsdiff_runtime.assessment.drift import compute_threshold, find_episodes
from tsdiff_runtime.assessment.machine import (
    MachineTracker,
    TimedRows,
    WindowScorer,
    WindowScores,
    create_missing_rows,
)
from tsdiff_runtime.assessment.model import AssessmentModel
from tsdiff_runtime.assessment.result import Assessment, format_times
from tsdiff_runtime.assessment.verdicts import (
    LIFE_COLUMNS,
    MACHINE,
    SCORE,
    TIME,
    TOP_CHANNEL,
    Episode,
    MachineVerdict,
)
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables.observed import read_observed
from tsdiff_runtime.io.tables.pieces import UnsplittableFileError, read_observed_pieces
from tsdiff_runtime.observed import ObservedRecording
from tsdiff_runtime.progress import log

MAX_GAP_VALUES = 2**20  # a longer gap between files or pieces is a break, in which the machine does not age
MIN_RELIABLE_WINDOWS = 100  # of held-out data, to observe a score of 0.99


def assess_data(data: Any, metadata: ModelMetadata, model: AssessmentModel | None) -> Assessment:
    """Assess anything that `read_observed` takes, or a list of files in order of time."""
    if model is None:
        raise TsdiffError(
            "This model has no calibration for assess. If it was exported before assess existed, export its "
            "run directory again (tsdiff-edge export RUN --force), or train again if that is gone. "
            "Otherwise its training data had under 4 windows: add data, or train with a shorter --window."
        )
    is_list = isinstance(data, list | tuple) and all(isinstance(entry, str | os.PathLike) for entry in data)
    if is_list and not data:
        raise TsdiffError("The list of files to assess is empty.")
    sources, scorer = data if is_list else [data], WindowScorer(metadata, model)
    whole_indices: set[int] = set()  # of the sources that cannot be read in pieces
    while True:
        fleet = _FleetTracker(scorer)
        try:
            for index, source in enumerate(sources):
                fleet.read_source(source, index in whole_indices)
            return fleet.collect_result()
        except UnsplittableFileError:
            whole_indices.add(index)


class _FleetTracker:
    def __init__(self, scorer: WindowScorer) -> None:
        self._scorer, self._schema = scorer, scorer.metadata.schema
        self._trackers: list[MachineTracker] = []
        self._latest: dict[str, MachineTracker] = {}  # by machine. A reset of its time starts another tracker
        self._notes: dict[str, str] = {}  # by their text without numbers, since every piece repeats them
        self._time_label: str | None = None  # "" for dates
        self._timezone = ""

    def read_source(self, source: Any, is_read_whole: bool) -> None:
        name = str(source) if isinstance(source, str | os.PathLike) else "The data"
        pieces = (
            [read_observed(source, self._schema, report_note=self._add_note)]
            if is_read_whole
            else read_observed_pieces(source, self._schema, self._add_note)
        )
        machines_in_source: set[str] = set()
        for recordings in pieces:
            machines_in_piece: set[str] = set()
            for recording in recordings:
                rows, step = self._convert_recording(recording, name)
                machine = recording.machine
                if machine not in self._latest:
                    self._start_machine(recording)
                elif machine in machines_in_piece:
                    self._follow_break(recording, rows, step)
                elif machine in machines_in_source:
                    self._follow_piece(self._latest[machine], rows, step)
                else:
                    rows = self._follow_file(recording, rows, step, name)
                self._latest[machine].append_rows(rows, step)
                machines_in_piece.add(machine)
            machines_in_source |= machines_in_piece

    def collect_result(self) -> Assessment:
        for tracker in self._trackers:
            tracker.end_recording()
        trackers = [tracker for tracker in self._trackers if tracker.scores]
        if not trackers:
            raise TsdiffError(
                f"The data is too short to assess, expected at least {self._scorer.encoder.frame_rows} "
                "consecutive rows with readings."
            )
        parts = [part for tracker in trackers for part in tracker.scores]
        scores = WindowScores(*map(np.concatenate, zip(*parts, strict=True)))
        if not self._time_label:
            starts, ends = dates.convert_timestamps(np.stack([scores.start_times, scores.end_times]))
            scores = scores._replace(start_times=starts, end_times=ends)
        bounds = np.cumsum([0, *(sum(len(part.surprisals) for part in entry.scores) for entry in trackers)])
        columns = {
            MACHINE: np.array([tracker.name for tracker in trackers], object).repeat(np.diff(bounds)),
            TIME: scores.end_times,
            SCORE: -np.expm1(-scores.surprisals),
            TOP_CHANNEL: np.array(self._schema.channel_names, object)[scores.channels],
            **dict(zip(LIFE_COLUMNS, scores.lives.T, strict=False)),
        }
        verdicts = [
            self._build_verdict(tracker.name, scores, int(start), int(stop))
            for tracker, start, stop in zip(trackers, bounds, bounds[1:], strict=False)
        ]
        notes = list(self._notes.values())
        if (window_count := self._scorer.model.window_count) < MIN_RELIABLE_WINDOWS:
            notes.append(
                f"The scores are calibrated on only {window_count} windows, so false alarms may be more "
                "frequent than they suggest. More training data, or a shorter --window, gives more."
            )
        for note in notes:
            log.info(note)
        return Assessment(columns, tuple(verdicts), tuple(notes), self._timezone)

    def _build_verdict(self, machine: str, scores: WindowScores, start: int, stop: int) -> MachineVerdict:
        threshold = compute_threshold(len(scores.surprisals), self._scorer.model.persistence)
        episodes = []
        for span in find_episodes(scores.surprisals[start:stop], scores.coverage[start:stop], threshold):
            windows = slice(start + span.start, start + span.stop)
            channel = np.bincount(scores.channels[windows], scores.surprisals[windows]).argmax()
            times = np.array([scores.start_times[windows][0], scores.end_times[windows][-1]])
            first, last = format_times(times, self._timezone)
            episodes.append(
                Episode(self._schema.channel_names[channel], first, last, span.is_ongoing, windows)
            )
        life = dict(zip(LIFE_COLUMNS, scores.lives[stop - 1].tolist(), strict=False)) or None
        (last_time,) = format_times(scores.end_times[stop - 1 : stop], self._timezone)
        return MachineVerdict(machine, stop - start, last_time, tuple(episodes), life, self._time_label or "")

    def _add_note(self, note: str) -> None:
        note = note.replace("which will be drawn", "which cannot be assessed")
        self._notes.setdefault(re.sub(r"\d[\d,.]*", "", note), note)

    def _convert_recording(self, recording: ObservedRecording, name: str) -> tuple[TimedRows, float]:
        """Return the recording's rows, and the step of their times."""
        schema, values = self._schema, recording.values
        if recording.start_time is not None and schema.sample_rate:
            label, start, step = "", recording.start_time, 1 / schema.sample_rate
        elif recording.start_position is not None:
            label, start, step = (
                schema.time_heading or (TIME if schema.sample_rate else "cycle"),
                recording.start_position,
                recording.position_step,
            )
        else:
            tracker = self._latest.get(recording.machine)
            label, start, step = "row", tracker.next_time if tracker else 0.0, 1.0
        if self._time_label not in (None, label):
            raise TsdiffError(f"{name} has another kind of time column than the files before it.")
        self._time_label, self._timezone = label, self._timezone or recording.timezone
        for index, channel in enumerate(schema.channels):
            # Training stored a sentinel for the rows in which the machine is off and this channel is blank.
            if channel.blank_value is not None and not (is_blank := np.isnan(values[:, index])).all():
                values[is_blank & np.isfinite(values).any(axis=1), index] = channel.blank_value
        times = start + step * np.arange(len(values))
        return TimedRows(values, recording.conditions, recording.regimes, times), step

    def _start_machine(self, recording: ObservedRecording) -> None:
        self._trackers.append(MachineTracker(recording, self._scorer))
        self._latest[recording.machine] = self._trackers[-1]

    def _follow_break(self, recording: ObservedRecording, rows: TimedRows, step: float) -> None:
        """Prepare for rows after off hours, or after a reset of an undated time, which starts a new life."""
        (tracker := self._latest[recording.machine]).end_recording()
        if self._time_label and rows.times[0] < tracker.next_time - step / 2:
            self._start_machine(recording)

    def _follow_piece(self, tracker: MachineTracker, rows: TimedRows, step: float) -> None:
        gap_rows = round((rows.times[0] - tracker.next_time) / step)
        if gap_rows < 0:
            raise UnsplittableFileError  # its rows need sorting
        has_off_hours = self._schema.layout and self._schema.layout.off_hours
        if gap_rows and (has_off_hours or gap_rows * rows.values.shape[1] > MAX_GAP_VALUES):
            tracker.end_recording()
        elif gap_rows:
            tracker.append_rows(
                create_missing_rows(rows, tracker.next_time + step * np.arange(gap_rows)), step
            )

    def _follow_file(
        self, recording: ObservedRecording, rows: TimedRows, step: float, name: str
    ) -> TimedRows:
        """Prepare for a machine's first rows in another file. Return those that no earlier file had."""
        tracker = self._latest[machine := recording.machine]
        repeated_count = max(0, round((tracker.next_time - rows.times[0]) / step))
        if self._time_label == "row" or (self._time_label and repeated_count):
            self._follow_break(recording, rows, step)
            return rows
        if repeated_count >= len(rows.times):
            raise TsdiffError(
                f"{name} has no rows{f' of {machine}' * bool(machine)} after those of the earlier files. "
                "Give the files in order of time."
            )
        rows = rows.select(slice(repeated_count, None))
        self._follow_piece(tracker, rows, step)
        return rows
