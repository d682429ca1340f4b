"""Read the file, DataFrame or array that a model is given to fill in or continue."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from msgspec import structs

from tsdiff_runtime.bundle.metadata import REGIME, Schema
from tsdiff_runtime.data_settings import DataSettings
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.generated import is_generated, read_windows
from tsdiff_runtime.io.tables import markers, model_input, names
from tsdiff_runtime.io.tables.frames import read_frame
from tsdiff_runtime.io.tables.gaps import check_input_size
from tsdiff_runtime.io.tables.precision import to_float64
from tsdiff_runtime.io.tables.reader import read_table
from tsdiff_runtime.io.tables.structure import rename_columns
from tsdiff_runtime.io.tables.table import WINDOW_COLUMN, Column, Table, TableRun
from tsdiff_runtime.io.tables.text import read_text
from tsdiff_runtime.io.writers import cmapss
from tsdiff_runtime.observed import ObservedRecording
from tsdiff_runtime.origin import get_start_timestamps
from tsdiff_runtime.progress import log
from tsdiff_runtime.windows import Windows

_TRAINING_ONLY_SUFFIX = re.compile(r"\.(xls[xmb]?|ods|mat|npy|wav|tdms|mf4|mdf|nc|zip)")


def read_observed(
    source: Any,
    schema: Schema,
    latest: bool = False,
    drawn: Sequence[str] = (),
    report_note: Callable[[str], object] = log.info,
) -> list[ObservedRecording]:
    """Return the recordings in a file, a DataFrame, `Windows`, or a ([recording,] row, channel) array.

    A machine has several where its time was set back or skips off hours, and `latest` keeps only its last.
    The `drawn` conditions keep their missing values, as channels do. Others are interpolated.
    """
    if isinstance(source, ObservedRecording):
        return [source]
    options = model_input.build_options(schema)
    if isinstance(source, str | os.PathLike):
        source = _open_file(Path(source), schema, options)
    if isinstance(source, Windows):
        options = structs.replace(options, missing=(markers.KEEP_ALL,))
    try:
        table = read_table(
            lambda changed: _load_cells(source, schema, changed),
            options,
            lambda table, changed: model_input.select_model_columns(table, schema, changed, drawn),
        )
    except TsdiffError as error:  # its advice names options that only training has
        sentences = re.split(r"(?<=\.) (?=[A-Z])", str(error))
        if (cause := [text for text in sentences if not re.search(" --[a-z]", text)]) in ([], sentences):
            raise
        raise TsdiffError(" ".join([*cause, "Save it as the training files were saved."])) from None
    recordings = _split_recordings(table, schema, latest and not isinstance(source, Windows), drawn)
    for note in table.notes:
        report_note(re.sub(r" [^.]*(?<!\w)--[a-z].*", "", note))
    return _add_window_metadata(recordings, source, schema) if isinstance(source, Windows) else recordings


def _load_cells(source: Any, schema: Schema, options: DataSettings) -> Table:
    if isinstance(source, Path):
        table = read_text(source, options, schema)
        _name_cmapss_columns(table, schema)
    elif isinstance(source, Windows):
        table = _stack_recordings(source.values, source.channels, source.conditions, source.lengths)
    elif isinstance(source, Table):
        table = source
    elif isinstance(source, pd.DataFrame):
        table = read_frame(source, "The data", options, schema)
    else:
        table = _stack_recordings(source, schema.channel_names, {}, None)
    check_input_size(table.frame.size, table.name)
    table.model_schema, table.sample_rate = schema, table.sample_rate or options.sample_rate
    table.runs, table.run_indices = [TableRun()], np.zeros(len(table), np.int32)
    markers.mask_listed_markers(table, options)
    rename_columns(table, options)
    return table


def _name_cmapss_columns(table: Table, schema: Schema) -> None:
    """Give the columns of NASA's text files, which have no header, the names that such a model has."""
    is_cmapss_model = set(schema.channel_names) <= set(cmapss.COLUMNS)
    if is_cmapss_model and table.layout.unnamed_columns and len(table.columns) == len(cmapss.COLUMNS):
        for column, name in zip(table.columns, cmapss.COLUMNS, strict=True):
            column.name = column.heading = name
        table.notes[:] = [note for note in table.notes if "no header" not in note]


def _split_recordings(
    table: Table, schema: Schema, latest: bool, drawn: Sequence[str]
) -> list[ObservedRecording]:
    columns = {column.name: column for column in table.columns}
    values = np.full((len(table), len(schema.channels)), np.nan, schema.dtype)
    for index, name in enumerate(schema.channel_names):
        if name in columns:
            readings = table.get_values(columns[name])
            values[:, index] = to_float64(readings) if schema.dtype == "float64" else readings
    conditions = np.full((len(table), len(schema.conditions)), np.nan, np.float32)
    for index, condition in enumerate(schema.conditions):
        if condition.name in columns:
            conditions[:, index] = _encode_condition(table, columns[condition.name], condition.classes)
    regimes = np.full(len(table), -1, np.intp)
    if schema.regimes and REGIME in columns:
        regimes[:] = np.nan_to_num(_encode_condition(table, columns[REGIME], schema.regimes), nan=-1)
    time = table.time_column if table.has_dates and schema.sample_rate else None
    zone = schema.timezone or time.timezone if time and time.timezone else ""
    recordings, is_drawn = [], np.isin(np.array(schema.condition_names, str), drawn)
    for run, rows in (
        {run.unit: (run, rows) for run, rows in table.list_runs()}.values() if latest else table.list_runs()
    ):
        if not (np.isfinite(values[rows]).any() or np.isfinite(conditions[rows, is_drawn]).any()):
            machine = f" of {run.machine}" * bool(run.machine)
            raise TsdiffError(
                f"{table.name} holds a recording{machine} without a single reading of the model's channels."
            )
        for cells, condition in zip(conditions[rows].T, schema.conditions, strict=True):
            if condition.name not in drawn and len(known := np.flatnonzero(np.isfinite(cells))):
                positions = np.arange(len(cells))  # a class takes the nearest cell, and a number a line
                nearest = known[np.interp(positions, known, np.arange(len(known))).round().astype(int)]
                cells[:] = cells[nearest] if condition.classes else np.interp(positions, known, cells[known])
        start_time = float(table.times[rows.start]) if time else None
        recording = ObservedRecording(
            values[rows], conditions[rows], regimes[rows], start_time, zone, run.machine
        )
        if table.time_column and not table.has_dates:
            unit = table.time_column.seconds_per_unit
            position, step = float(table.times[rows.start]) / unit, table.step / unit or 1.0
            recording = replace(recording, start_position=position, position_step=step)
        recordings.append(recording)
    return recordings


def _encode_condition(table: Table, column: Column, classes: Sequence[str]) -> np.ndarray:
    """Return a condition's (row,) numbers, or indices into the model's classes. An empty cell is NaN."""
    if not classes:
        model_input.convert_to_numbers(table, column)
        return table.get_values(column)
    # A class may be in another letter case, or a number or a switch in another spelling: 1.0 or True for 1.
    indices: dict[object, float] = {"nan": np.nan}
    for get_key in (model_input.parse_state, names.normalize_name, str):
        indices |= {key: index for index, key in enumerate(map(get_key, classes)) if key == key}
    class_indices = []
    for word in table.convert_to_text(column.check_usable()).categories:
        keys = [
            key for key in (word, names.normalize_name(word), model_input.parse_state(word)) if key in indices
        ]
        if not keys:
            raise TsdiffError(
                f"{table.name}: {column.name} has no class '{word}'. Its classes are: {', '.join(classes)}."
            )
        class_indices.append(indices[keys[0]])
    return table.map_classes(column, class_indices)


def _open_file(path: Path, schema: Schema, options: DataSettings) -> Path | Table | Windows:
    """Return the content of a binary file, or the path of a text file."""
    if not path.is_file():
        raise TsdiffError(f"{path} is a directory." if path.is_dir() else f"{path} does not exist.")
    if h5py.is_hdf5(path):
        return _read_hdf5(path, schema, options)
    if _TRAINING_ONLY_SUFFIX.fullmatch(path.suffix.lower()):
        raise TsdiffError(
            f"{path} is neither text nor HDF5. Only training reads other formats, so save it as CSV."
        )
    is_binary = path.suffix.lower() in (".npz", ".parquet")
    check_input_size(path.stat().st_size // (4 if is_binary else 16), path)
    return read_windows(path) if is_binary else path


def _read_hdf5(path: Path, schema: Schema, options: DataSettings) -> Table | Windows:
    with h5py.File(path, "r") as file:
        nodes = {**file, **file.get("conditions", {})}
        datasets = {name: node for name, node in nodes.items() if isinstance(node, h5py.Dataset)}
        check_input_size(max((node.size or 0 for node in datasets.values()), default=0), path)
        if is_generated(path):
            return read_windows(path)
        arrays = {
            name: np.asarray(node.asstr()[()] if h5py.check_string_dtype(node.dtype) else node[()])
            for name, node in datasets.items()
        }
    if "windows" in arrays:
        labels = {name: arrays[name] for name in (*schema.condition_names, REGIME) if name in arrays}
        channels = arrays["channel"].tolist() if "channel" in arrays else schema.channel_names
        return _stack_recordings(arrays["windows"], channels, labels, arrays.get("length"), str(path))
    known = set(map(names.normalize_name, schema.channel_names))
    shapes = {array.shape for name, array in arrays.items() if names.normalize_name(name) in known}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 1:
        raise TsdiffError(
            f"{path} needs /windows, or one dataset of the same length named after each channel."
        )
    return read_frame(
        pd.DataFrame({name: array for name, array in arrays.items() if array.shape == shape}),
        str(path),
        options,
        schema,
    )


def _add_window_metadata(
    recordings: list[ObservedRecording], windows: Windows, schema: Schema
) -> list[ObservedRecording]:
    if windows.machines is not None:
        recordings = [
            replace(entry, machine=str(name))
            for entry, name in zip(recordings, windows.machines, strict=True)
        ]
    if (
        starts := get_start_timestamps(windows.origin, windows.start_times)
    ) is None or not schema.sample_rate:
        return recordings
    starts = np.broadcast_to(starts + windows.first_row / schema.sample_rate, len(recordings)).tolist()
    return [
        replace(entry, start_time=start, timezone=windows.origin.timezone)
        for entry, start in zip(recordings, starts, strict=True)
    ]


def _stack_recordings(
    values: Any,
    channels: Sequence[str],
    labels: Mapping[str, np.ndarray],
    lengths: np.ndarray | None,
    name: str = "The data",
) -> Table:
    """Return an array's recordings as the table that `generate` would write."""
    values = np.asarray(values)
    values = values[:, None] if values.ndim == 1 else values
    if (
        values.dtype.kind not in "fiu"
        or values.ndim not in (2, 3)
        or values.shape[-1] != len(channels)
        or not values.size
    ):
        raise TsdiffError(
            f"{name} must be numbers shaped (row, {len(channels)}) or (recording, row, {len(channels)}), "
            f"not {values.dtype} shaped {values.shape}."
        )
    check_input_size(values.size, name)
    values = values.reshape(-1, *values.shape[-2:])
    count, row_count = shape = values.shape[:2]
    is_valid = np.arange(row_count) < (np.full(count, row_count) if lengths is None else lengths)[:, None]
    arrays = {
        Column(WINDOW_COLUMN, role="run", heading=WINDOW_COLUMN): np.nonzero(is_valid)[0].astype(np.float64)
    }
    arrays |= zip(
        map(Column, channels), np.where(np.isfinite(values), values, np.nan)[is_valid].T, strict=True
    )
    for label, array in labels.items():
        if array.shape not in (shape[:1], shape):
            raise TsdiffError(f"{name}: {label} is shaped {array.shape}, and the values {values.shape}.")
        cells = pd.DataFrame({label: np.broadcast_to(array.reshape(count, -1), shape)[is_valid]})
        arrays |= read_frame(cells, name, DataSettings(labels=(label,))).frame.items()
    return Table.from_arrays(name, arrays)
