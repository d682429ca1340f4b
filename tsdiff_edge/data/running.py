"""Units whose lives have not ended: find them by name, and infer their hi with a degradation model."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tsdiff_edge.data.lifetimes import split_lives
from tsdiff_edge.data.recordings import Recordings
from tsdiff_runtime.bundle.degradation import DegradationModel
from tsdiff_runtime.bundle.metadata import HI, Schema
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables.names import format_list
from tsdiff_runtime.prognosis.filter import DegradationFilter
from tsdiff_runtime.schedules import find_hi_index

_LIFE_SUFFIX = re.compile(r" life \d+$")  # of the units that an events log gives


def find_units(requested_names: Iterable[str], units: Iterable[str], is_strict: bool = False) -> list[str]:
    """Return the unit for each of `requested_names`. The name of an asset with several lives means its last.

    A name is a unit's whole name, its end ("P-7" of "pump P-7") or the stem of its file. One that matches
    no unit or several is skipped, or raises TsdiffError if `is_strict`.
    """
    units = list(dict.fromkeys(units))
    last_lives, found = {_LIFE_SUFFIX.sub("", unit): unit for unit in units}, []
    for name in requested_names:
        matches = [
            unit
            for asset, unit in last_lives.items()
            if f" {asset}".endswith(f" {name}") or re.fullmatch(rf"{re.escape(name)}\.[A-Za-z]\w*", asset)
        ]
        if name in units or len(matches) == 1:
            found.append(name if name in units else matches[0])
        elif is_strict:
            problem, candidates = ("several units", matches) if matches else ("no unit", units)
            raise TsdiffError(
                f"--running is '{name}', which names {problem}. Expected one of: "
                f"{format_list([repr(unit) for unit in candidates])}. See also --run-column."
            )
    return list(dict.fromkeys(found))


def mark_running(data: Recordings, units: Sequence[str]) -> Recordings:
    """Return `data` with `units` added to its running units, whose hi becomes NaN."""
    if not units:
        return data
    running_units = tuple(dict.fromkeys([*data.running_units, *units]))
    data_settings = {**data.schema.data_settings, "running": list(running_units)}
    data = replace(data, running_units=running_units).with_schema(data_settings=data_settings)
    if (hi_index := find_hi_index(data.schema)) is None:
        return data
    conditions = data.conditions.copy()
    lives = split_lives(data, np.nan_to_num(conditions[:, hi_index], nan=1))
    life_units = [data.units[data.get_recording_indices(np.array(spans[0].start))] for spans in lives]
    if repaired := [unit for unit in units if life_units.count(unit) > 1]:
        raise TsdiffError(
            f"--running names '{repaired[0]}', whose hi shows {life_units.count(repaired[0])} lives, "
            "expected one. Give its last life a separate name in the run column."
        )
    conditions[data.running_rows, hi_index] = np.nan
    return replace(data, conditions=conditions)


def add_missing_hi(data: Recordings, model_schema: Schema) -> Recordings:
    """Return `data`, which has no hi, with the model's condition hi and every unit marked as running."""
    definition = model_schema.conditions[model_schema.condition_names.index(HI)]
    data = replace(data, conditions=np.pad(data.conditions, ((0, 0), (0, 1)), constant_values=1))
    return mark_running(data.with_schema(conditions=(*data.schema.conditions, definition)), data.units)


def infer_running_hi(
    data: Recordings, model: DegradationModel, model_schema: Schema, channel_indices: Sequence[int]
) -> Recordings:
    """Return `data` with the posterior median hi on the rows of its running units.

    `channel_indices` holds the index in `model_schema` of every channel of `data`, or -1 to ignore it.
    """
    conditions, hi_index = data.conditions.copy(), find_hi_index(data.schema)
    rate, model_rate = data.schema.sample_rate, model_schema.sample_rate
    rate_ratio = model_rate / rate if rate and model_rate else 1.0
    for unit in sorted(set(data.running_units) & set(data.units)):
        degradation_filter, age, spans = DegradationFilter(model, model_schema), 0, []
        recordings = [index for index, name in enumerate(data.units) if name == unit]
        for recording, gap_rows in zip(recordings, _count_gap_rows(data, recordings), strict=True):
            span, skipped_rows = data.rows(recording), round(gap_rows * rate_ratio)
            row_count = max(1, round((span.stop - span.start) * rate_ratio))
            rows = np.linspace(span.start, span.stop - 1, row_count).round().astype(np.intp)
            arrays = _convert_to_model_columns(data, rows, model_schema, channel_indices)
            degradation_filter.update(
                *(
                    np.broadcast_to(missing, (skipped_rows, *array.shape[1:]))
                    for array, missing in zip(arrays, (np.nan, np.nan, -1), strict=True)
                )
            )
            degradation_filter.update(*arrays)
            spans.append((span, age + skipped_rows, age + skipped_rows + row_count - 1))
            age += skipped_rows + row_count
        hi = degradation_filter.estimate_hi(age)
        for span, first_age, last_age in spans:
            ages = np.linspace(first_age, last_age, span.stop - span.start)
            conditions[span, hi_index] = np.interp(ages, np.arange(age), hi)
    return replace(data, conditions=conditions)


def _count_gap_rows(data: Recordings, recordings: list[int]) -> np.ndarray:
    """Return the rows that are missing before each of one unit's `recordings`; 0 without timestamps."""
    if data.start_times is None or not data.schema.sample_rate:
        return np.zeros(len(recordings))
    intervals = np.diff(data.start_times[recordings]) * data.schema.sample_rate
    return np.append(0, np.nan_to_num(intervals - np.diff(data.bounds)[recordings[:-1]]).clip(min=0))


def _convert_to_model_columns(
    data: Recordings, rows: np.ndarray, model_schema: Schema, channel_indices: Sequence[int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the values, conditions and regimes of `rows` as the model orders them; NaN or -1 if unknown."""

    def recode_classes(codes: np.ndarray, classes: Sequence[str], model_classes: Sequence[str]) -> np.ndarray:
        model_codes = [model_classes.index(name) if name in model_classes else np.nan for name in classes]
        return np.array(model_codes, float)[codes.astype(np.intp)]

    values = np.full((len(rows), len(model_schema.channels)), np.nan)
    for channel, column, index in zip(
        data.schema.channels, data.values[rows].T, channel_indices, strict=True
    ):
        if index >= 0:
            blank_value = column.dtype.type(np.nan if channel.blank_value is None else channel.blank_value)
            values[:, index] = np.where(column == blank_value, np.nan, column)
    conditions = np.full((len(rows), len(model_schema.conditions)), np.nan)
    for condition, column in zip(data.schema.conditions, data.conditions[rows].T, strict=True):
        if condition.name in model_schema.condition_names:
            index = model_schema.condition_names.index(condition.name)
            model_classes = model_schema.conditions[index].classes
            conditions[:, index] = (
                recode_classes(column, condition.classes, model_classes) if condition.classes else column
            )
    regimes = np.full(len(rows), np.nan)
    if data.regimes is not None:
        regimes = recode_classes(data.regimes[rows], data.schema.regimes, model_schema.regimes)
    return values, conditions, np.nan_to_num(regimes, nan=-1).astype(np.intp)
