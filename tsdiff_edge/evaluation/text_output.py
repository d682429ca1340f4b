"""Read generated CSV, DataFrames and C-MAPSS text. They record no schema, so the real data supplies it."""

import os
import re
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from tsdiff_edge.data.datasets.cmapss import read_cmapss
from tsdiff_edge.data.health import get_hi_cap
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.evaluation.candidate import (
    INJECTED_FAULTS_ERROR,
    WindowSet,
    cut_padded_results,
    sample_arrays,
)
from tsdiff_edge.evaluation.lifetimes import MAX_FAILURE_HI
from tsdiff_edge.evaluation.series_sample import MAX_VALUES, SeriesSample
from tsdiff_edge.settings import load_settings
from tsdiff_runtime import TsdiffError, Windows
from tsdiff_runtime.bundle.metadata import HI, REGIME, Channel, Condition, ModelMetadata, Schema
from tsdiff_runtime.dates import resolve_start
from tsdiff_runtime.engines.capabilities import get_capabilities
from tsdiff_runtime.injection.labels import SIZE_LABEL
from tsdiff_runtime.origin import Origin, OutputSchema, RequestRecord, ResultKind
from tsdiff_runtime.tabular.table import TIME, WINDOW
from tsdiff_runtime.windows import decode_conditions

# Without the model, results are taken for recordings if they exceed both this and the real data's window.
MAX_WINDOW_ROWS = 256
MAX_PADDING_RATIO = 16  # padded rows ÷ rows; it bounds the memory that a malformed table can take


def is_text_output(generated: Any) -> bool:
    if isinstance(generated, str | os.PathLike):
        return Path(generated).suffix.lower() in (".csv", ".txt")
    return isinstance(generated, pd.DataFrame)


def read_text_output(
    generated: Any, real: Recordings, metadata: ModelMetadata | None, seed: int
) -> WindowSet:
    """Return a sample of the windows in the path or DataFrame `generated`."""
    schema = metadata.schema if metadata else real.schema
    source = "The DataFrame" if isinstance(generated, pd.DataFrame) else str(generated)
    table, is_truncated = (
        (generated, False)
        if isinstance(generated, pd.DataFrame)
        else _read_text_file(Path(generated), schema)
    )
    if WINDOW not in table:
        raise TsdiffError(
            f"{source} needs a column '{WINDOW}' that identifies its windows, and its first heading is "
            f"{str(next(iter(table), ''))[:40]!r}. A file needs commas and its original headings."
        )
    if not len(table):
        raise TsdiffError(f"{source} has no rows.")
    if SIZE_LABEL in table and SIZE_LABEL not in schema.condition_names:
        raise TsdiffError(INJECTED_FAULTS_ERROR)
    result_indices = pd.factorize(table[WINDOW].astype(str))[0]
    row_indices = pd.Series(result_indices).groupby(result_indices).cumcount().to_numpy()
    lengths = np.bincount(result_indices)
    if len(lengths) * lengths.max() > MAX_PADDING_RATIO * len(table):
        raise TsdiffError(
            f"{source} has results of {lengths.min():,} to {lengths.max():,} rows, "
            "which `generate` never writes."
        )

    def to_padded_array(column: pd.Series, classes: tuple[str, ...] = ()) -> np.ndarray:
        cells = _parse_classes(column, classes) if classes else _parse_numbers(column, source)
        array = np.full((len(lengths), lengths.max()), cells[0], cells.dtype)
        array[result_indices, row_indices] = cells
        return array

    channels = {
        channel.name: column
        for channel in schema.channels
        if (column := _find_column(table, channel)) is not None
    }
    missing = [name for name in schema.channel_names if name not in channels]
    if missing and (metadata or not channels):
        raise TsdiffError(f"{source} has no column for the real data's {', '.join(missing)}.")
    values = np.stack([to_padded_array(column) for column in channels.values()], axis=2)
    conditions = {
        condition.name: to_padded_array(column, condition.classes)
        for condition in (
            *schema.conditions,
            *([Condition(REGIME, schema.regimes)] if schema.regimes else []),
        )
        if (column := _find_column(table, condition)) is not None
    }
    window = metadata.window if metadata else real.window or load_settings().data.window
    # Conditions that vary along a result show that it is not a window.
    is_constant = all((cells == cells[:, :1]).all() for name, cells in conditions.items() if name != REGIME)
    max_window_rows = window if metadata or not is_constant else max(window, MAX_WINDOW_ROWS)
    fields = {"metadata": metadata, "channels": tuple(channels)}
    if not np.ptp(lengths) and lengths[0] <= max_window_rows:
        return sample_arrays(values, conditions, seed, **fields)
    first_cells = _find_time_column(table, schema).to_numpy(object)[row_indices == 0]
    start_times, zone = _parse_start_times(first_cells, schema)
    read_channels = tuple(channel for channel in schema.channels if channel.name in channels)
    origin = Origin(
        schema=msgspec.convert(
            msgspec.structs.replace(schema, channels=read_channels), OutputSchema, from_attributes=True
        ),
        window=window,
        seed=seed,
        model_sha256="",
        backend="",
        kind=_infer_kind(conditions, lengths, metadata),
        request=RequestRecord(timezone=zone),
    )
    results = Windows(values, conditions, origin, lengths, start_times=start_times)
    return cut_padded_results(
        values, conditions, lengths, window, seed, series=SeriesSample(results, None, is_truncated), **fields
    )


def _infer_kind(
    conditions: dict[str, np.ndarray], lengths: np.ndarray, metadata: ModelMetadata | None
) -> ResultKind:
    """Return the kind of the results with these (result, row) `conditions`, which text does not record."""
    if (hi := conditions.get(HI)) is not None and hi.dtype.kind == "f":
        last_hi = hi[np.arange(len(hi)), lengths - 1]
        if ((last_hi <= MAX_FAILURE_HI) & (hi[:, 0] > last_hi)).all():
            return "lives"
    has_batches = metadata is not None and lengths.max() <= 2 * get_capabilities(metadata).max_batch_rows
    return "batches" if has_batches and np.ptp(lengths) else "recordings"


def _find_time_column(table: pd.DataFrame, schema: Schema) -> pd.Series:
    heading = next((name for name in (schema.time_heading, TIME) if name and name in table), None)
    return pd.Series("", index=table.index) if heading is None else table[heading]


def _parse_start_times(cells: np.ndarray, schema: Schema) -> tuple[np.ndarray | None, str]:
    """Return the (result,) timestamps in `cells` and their time zone. Elapsed times give None."""
    if not (schema.sample_rate and all(re.match(r"\d{4}-\d\d-\d\d", str(cell)) for cell in cells)):
        return None, ""
    try:
        starts, zones = zip(*(resolve_start(cell, schema) for cell in cells), strict=True)
    except TsdiffError as error:
        raise TsdiffError(f"The generated table has a date that is not valid ISO 8601: {error}") from None
    return np.array(starts), zones[0]


def _read_text_file(path: Path, schema: Schema) -> tuple[pd.DataFrame, bool]:
    """Return the first rows of the file, and whether it may have more."""
    if not path.is_file():
        raise TsdiffError(f"{path} does not exist.")
    if path.suffix.lower() == ".txt":
        lives = read_cmapss([path], get_hi_cap(schema), schema.channel_names)
        # The regimes are omitted, so that every row is assigned the real data's nearest one.
        labels = decode_conditions(lives.schema, lives.conditions, None)
        table = pd.DataFrame(lives.values, columns=schema.channel_names).assign(**labels)
        return table.assign(**{WINDOW: lives.get_recording_indices(np.arange(len(table)))}), False
    max_rows = MAX_VALUES // (4 * len(schema.channels))
    try:
        table = pd.read_csv(
            path,
            dtype=str,
            keep_default_na=False,
            skipinitialspace=True,
            nrows=max_rows,
            encoding="utf-8-sig",
        )
    except ValueError as error:
        raise TsdiffError(f"{path} is not a CSV file as `generate` writes them: {error}") from None
    if len(table) == max_rows and WINDOW in table and table[WINDOW].nunique() > 1:
        return table[table[WINDOW] != table[WINDOW].iloc[-1]], True  # the last result may be truncated
    return table, len(table) == max_rows


def _find_column(table: pd.DataFrame, entry: Channel | Condition) -> pd.Series | None:
    """Return the column of `entry`. The writer escapes a reserved heading with _, and a formula with '."""
    for heading in filter(None, (entry.heading, entry.name)):
        for variant in (f"{heading}_", heading, f"'{heading}"):
            if variant in table and (variant[-1] != "_" or heading in (WINDOW, TIME, variant)):
                return table[variant]
    return None


def _parse_numbers(column: pd.Series, source: str) -> np.ndarray:
    try:
        return column.replace("", np.nan).to_numpy(np.float64)
    except (TypeError, ValueError) as error:
        raise TsdiffError(
            f"{source} has a cell under '{column.name}' that is not a number: {error}"
        ) from None


def _parse_classes(column: pd.Series, classes: tuple[str, ...]) -> np.ndarray:
    """Return the class names without the apostrophe that escapes a formula."""
    unescaped = {f"'{name}": name for name in classes if f"'{name}" not in classes}
    return column.astype(str).replace(unescaped).to_numpy(str)
