"""Derive lives, hi and labels from an events log, or from runs that end in failure.

This precedes the removal of long gaps and uses the time column, so hi falls across a gap.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tsdiff_edge.data.health import compute_baseline_distance, compute_unit_hi, define_hi
from tsdiff_edge.data.running import find_units
from tsdiff_edge.data.tables.events import Event, classify_event
from tsdiff_runtime.bundle.metadata import HI, Condition
from tsdiff_runtime.data_settings import DataSettings
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables import names
from tsdiff_runtime.io.tables.table import Column, Table, build_categorical, mark_changes

_FAILED = re.compile(r"(.* )?(failure|failed|breakdown)( (flag|mode|type))?")
_CENSORED = re.compile(r"(.* )?censored")
_OUTCOME = re.compile(r"(.* )?(status|state|outcome|result|event|reason)")
_NEGATIVE = re.compile(r"0|n|false|none|normal|ok|healthy|running|censored|suspended|(no|not)( .*)?|")


class Life(NamedTuple):
    unit: str
    rows: np.ndarray | slice  # in order of age
    remaining: np.ndarray  # (row,) time until the life's end
    length: float
    has_failed: bool


def derive_lives_to_failure(table: Table, options: DataSettings) -> Condition | None:
    """Make each unit a life, which failed unless a column of remaining life or of outcomes says otherwise."""
    stated = next(
        (
            c
            for c in table.select_columns("condition")
            if c.kind == "number" and c.is_named_like(names.REMAINING_LIFE)
        ),
        None,
    )
    (outcome, failures), lives = _find_outcome_column(table), []
    for unit, slices in _join_consecutive_files(table, _group_rows(table, by_asset=False)).items():
        rows = slices[0] if len(slices) == 1 else np.r_[tuple(slices)]
        ages = table.times[rows] if table.time_column else None
        if ages is None or (np.diff(ages) < 0).any():  # each file restarts its time
            ages = np.arange(len(table.run_indices[rows])) * table.step
        remaining = table.get_values(stated)[rows] if stated else (ages[-1] - ages) / _get_time_unit(table)[0]
        if np.nanmin(remaining, initial=0) < 0:
            raise TsdiffError(f"{unit} has a negative life left.")
        has_failed = bool(stated) or not outcome or table.get_text(outcome, slices[-1].stop - 1) in failures
        lives.append(Life(unit, rows, remaining, float(np.nanmax(remaining, initial=0)), has_failed))
    if outcome and len(failures) <= 1:  # several are failure modes, and stay as a condition
        table.remove_column(outcome, "marks the runs that failed")
    if stated:
        table.remove_column(stated, "the life left")
    return _apply_lives(
        table, lives, np.ones(len(table), bool), options, "steps" if stated else _get_time_unit(table)[1]
    )


def _find_outcome_column(table: Table) -> tuple[Column | None, set[str]]:
    """Return the column that says how each run ended, and its classes that mean failure."""
    classes = {column: set(table.get_classes(column)) for column in table.select_columns("condition")}
    for column, words in classes.items():
        negative = {word for word in words if names.matches(_NEGATIVE, word)}
        if column.is_named_like(_CENSORED) or (column.is_named_like(_FAILED) and words):
            return column, negative if column.is_named_like(_CENSORED) else words - negative
    for column, words in classes.items():
        if column.is_named_like(_OUTCOME) and (
            failures := {w for w in words if classify_event(w) == "failure"}
        ):
            return column, failures
    return None, set()


def _join_consecutive_files(table: Table, units: dict[str, list[slice]]) -> dict[str, list[slice]]:
    """Treat files of equal length whose dates follow on without a pause as one machine's daily exports."""
    if len(units) < 3 or not table.has_dates or any(run.is_named for run in table.runs):
        return units
    first, last = np.transpose(
        sorted(table.times[[slices[0].start, slices[-1].stop - 1]].tolist() for slices in units.values())
    )
    periods = np.diff(first[1:])
    if not (np.allclose(first[1:] - last[:-1], table.step, 0.5) and np.allclose(periods, periods[0], 0.1)):
        return units
    table.notes.append(f"The {len(units)} files follow on without a pause, so they are one life.")
    return {
        next(iter(units)): sorted(
            (rows for _, rows in table.list_runs()), key=lambda rows: table.times[rows.start]
        )
    }


def derive_lives_from_events(
    table: Table, events: Sequence[Event], options: DataSettings
) -> Condition | None:
    """Split the assets into lives at failures and replacements, remove downtime, and label other events."""
    lives, is_in_service, labels = list[Life](), np.ones(len(table), bool), np.zeros(len(table), np.int32)
    classes = ["normal", *sorted({e.text for e in events if e.kind == "label" and e.end > e.start})]
    (scale, time_unit), groups = _get_time_unit(table), _group_rows(table, by_asset=True)
    if (
        len(groups) > 1
        and not any(event.asset for event in events)
        and not any(run.is_named for run in table.runs)
    ):
        groups = {"asset": [slice(0, len(table))]}
    for asset, slices in groups.items():
        rows = np.r_[tuple(slices)]
        rows = rows[np.argsort(table.times[rows], kind="stable")]
        times, count_before = table.times[rows], len(lives)
        born, first = times[0], 0
        relevant = [event for event in events if event.asset in ("", names.normalize_name(asset))]
        # The row at the exact time of a failure is the life's last.
        stops = [
            int(np.searchsorted(times, e.start, "right" if e.kind == "failure" else "left")) for e in relevant
        ]
        for event, stop in zip(relevant, stops, strict=True):
            during = rows[stop : np.searchsorted(times, event.end)]
            if event.kind != "label":
                is_in_service[during] = False
            elif event.text in classes:
                labels[during] = classes.index(event.text)
        end_of_data = Event("", times[-1], times[-1], "replacement", ""), len(rows)
        for event, stop in (*zip(relevant, stops, strict=True), end_of_data):
            if event.kind in ("failure", "replacement"):
                if is_in_service[rows[first:stop]].any():
                    name, remaining = (
                        f"{asset} life {len(lives) - count_before + 1}",
                        (event.start - times[first:stop]) / scale,
                    )
                    lives.append(
                        Life(
                            name,
                            rows[first:stop],
                            remaining,
                            (event.start - born) / scale,
                            event.kind == "failure",
                        )
                    )
                born, first = event.end, max(first, stop)
    if len(classes) > 1:
        table.set_values(
            Column("event" if table.find_column("label") else "label", role="condition"),
            build_categorical(labels, classes),
        )
    if not is_in_service.all():
        table.notes.append(f"{(~is_in_service).sum():,} rows lie in downtime, and are left out.")
    return _apply_lives(table, lives, is_in_service, options, time_unit)


def fill_running_hi(table: Table, options: DataSettings) -> None:
    """Fill the blanks of a column hi in running units, so that their rows are not removed as a gap."""
    if not (options.running and (column := table.find_column(HI)) and column.kind == "number"):
        return
    hi, units = table.get_values(column).copy(), _group_rows(table, by_asset=False)
    for unit in find_units(options.running, units):
        rows = np.r_[tuple(units[unit])]
        hi[rows] = np.nan_to_num(hi[rows], nan=np.nanmin(hi[rows], initial=1))
    table.set_values(column, hi)


def _apply_lives(
    table: Table, lives: Sequence[Life], is_kept: np.ndarray, options: DataSettings, time_unit: str
) -> Condition | None:
    """Make each life a unit. If any failed or is running, add the column hi and return its definition."""
    running_units = find_units(options.running, [life.unit for life in lives])
    life_indices, definition = np.zeros(len(table), np.int32), None
    for index, life in enumerate(lives):
        life_indices[life.rows] = index
    if running_units or any(life.has_failed for life in lives):
        if table.find_column(HI):
            raise TsdiffError(f"{table.name} has a column hi already. To derive it anew, --drop hi.")
        hi = np.full(len(table), np.nan, np.float32)
        for life in lives:
            # A running life's hi is a placeholder that keeps its rows, until `mark_running` removes it.
            hi[life.rows] = 1 if life.unit in running_units else _compute_hi(table, life, options)
        if (
            is_unknown := is_kept
            & np.isnan(hi)
            & np.array([not life.has_failed for life in lives])[life_indices]
        ).any():
            survivors = names.format_list([lives[i].unit for i in np.unique(life_indices[is_unknown])], 4)
            table.notes.append(
                f"{is_unknown.sum():,} rows have no known hi and are left out, as these did not fail: "
                f"{survivors}. --running infers their hi, and a number in data.hi_cap keeps their early rows."
            )
        table.set_values(Column(HI, role="condition"), hi)
        is_kept, definition = is_kept & ~is_unknown, define_hi(options.hi_cap, time_unit)
    elif options.run_to_failure:
        raise TsdiffError(
            f"--run-to-failure is given, but no run of {table.name} is flagged as failed on its last row."
        )
    if not is_kept.any():
        raise TsdiffError(f"Every row of {table.name} lies in downtime.")
    starts = mark_changes(life_indices) | mark_changes(is_kept) | table.mark_run_starts()
    table.split_runs(starts, [lives[index].unit for index in life_indices[starts]])
    if not is_kept.all():
        table.take_rows(is_kept)
    return definition


def _compute_hi(table: Table, life: Life, options: DataSettings) -> np.ndarray:
    cap, distances = options.hi_cap, np.zeros(len(life.remaining))
    if not life.has_failed:  # it lasted at least this long, so it was as new wherever that reaches the cap
        return np.where(life.remaining >= (cap if isinstance(cap, float) else np.inf), 1.0, np.nan)
    if not life.length:
        return distances
    if cap == "onset":
        rows = np.transpose(
            [table.get_values(column)[life.rows] for column in table.select_columns("sensor")]
        )
        if not len(complete := np.flatnonzero(~np.isnan(rows).any(axis=1))):
            return np.full(len(rows), np.nan)
        known = compute_baseline_distance(rows[complete], life.remaining[complete], life.length)
        distances = np.interp(np.arange(len(rows)), complete, known)
    return np.minimum(compute_unit_hi(life.remaining, life.length, distances, cap, life.unit), 1)


def _get_time_unit(table: Table) -> tuple[float, str]:
    """Return the unit of remaining life: its size in the time column, and its name."""
    if (time := table.time_column) is None:
        return 1.0, "rows"
    return (1.0, time.unit or time.name) if time.kind == "number" else (3600.0, "hours")


def _group_rows(table: Table, by_asset: bool) -> dict[str, list[slice]]:
    """Return the runs' rows by unit or by asset, sorted by date."""
    groups: dict[str, list[slice]] = {}
    for run, rows in table.list_runs():
        groups.setdefault(run.asset if by_asset else run.unit, []).append(rows)
    for slices in groups.values() if table.has_dates else ():
        slices.sort(key=lambda rows: table.times[rows.start])
    return groups
