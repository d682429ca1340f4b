"""Load any supported input as `Recordings`: paths, simulator names, arrays or DataFrames."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from msgspec import structs

from tsdiff_edge.data import bearing_simulator
from tsdiff_edge.data.health import HiCap, get_hi_cap
from tsdiff_edge.data.instruments.arrays import build_array_table
from tsdiff_edge.data.instruments.containers import build_generated_table
from tsdiff_edge.data.instruments.directories import SkippedPaths
from tsdiff_edge.data.published import find_published_dataset
from tsdiff_edge.data.recordings import Recording, Recordings, select_channels
from tsdiff_edge.data.running import add_missing_hi, find_units, infer_running_hi, mark_running
from tsdiff_edge.data.simulators import plant, pumps, reactor
from tsdiff_edge.data.simulators.tones import SINGLE_TONE, THREE_TONES, format_tone_source, simulate_tones
from tsdiff_edge.data.tables.pipeline import build_recordings
from tsdiff_edge.data.tables.sources import read_paths
from tsdiff_edge.data.vibration import MAX_LISTED_SOURCES, DatasetOptions
from tsdiff_edge.keywords import with_data_keywords
from tsdiff_edge.settings import keywords_to_changes, load_settings
from tsdiff_runtime import Windows
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.data_settings import DataSettings
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables.frames import read_frame
from tsdiff_runtime.io.tables.names import format_list
from tsdiff_runtime.io.tables.table import Table
from tsdiff_runtime.schedules import find_hi_index

SIMULATOR = "simulator"
# Name → the `schema.source` of its data, and the function that generates the data for a hi cap.
SIMULATORS: dict[str, tuple[str, Callable[[HiCap], Recordings]]] = {
    SIMULATOR: (pumps.SOURCE, lambda cap: pumps.simulate_fleet(hi_cap=cap)),
    f"{SIMULATOR}:plant": (plant.SOURCE, lambda cap: plant.simulate_plant(hi_cap=cap)),
    f"{SIMULATOR}:batches": (reactor.SOURCE, lambda _: reactor.simulate_batches()),
    f"{SIMULATOR}:tone": (format_tone_source(SINGLE_TONE), lambda _: simulate_tones(SINGLE_TONE)),
    f"{SIMULATOR}:tones": (format_tone_source(THREE_TONES), lambda _: simulate_tones(THREE_TONES)),
    f"{SIMULATOR}:bearing": (bearing_simulator.SOURCE, lambda _: bearing_simulator.simulate_bearing()),
}
NO_RATE_NOTE = "The data has no sample rate, so time is counted in rows. If you know it, give --sample-rate."
RATE_TOLERANCE = 0.05  # relative; a rate that is measured from timestamps varies slightly between files


@with_data_keywords
def load_recordings(data: Any = None, **options: Any) -> Recordings:
    """Return `data` as `train` reads it.

    `data` is a path, a simulator's name, `Recordings`, `Windows`, a `Recording`, a DataFrame or an array, or
    a list of one of these types. None selects the default simulator. An array is (row, channel) or (window,
    time, channel). `options` are keys of the settings' data section, such as `channels` and `hi_cap`.
    """
    return load_with_settings(data, _parse_options(options))


def load_for_model(data: Any, metadata: ModelMetadata) -> Recordings:
    """Return `data` read with a model's data settings, channels, sample rate and definition of hi."""
    schema = metadata.schema
    options = {**schema.data_settings, "hi_cap": get_hi_cap(schema), "channels": schema.channel_names}
    loaded = load_with_settings(data, _parse_options(options), metadata)
    rate = loaded.schema.sample_rate
    if rate and schema.sample_rate and not math.isclose(rate, schema.sample_rate, rel_tol=RATE_TOLERANCE):
        raise TsdiffError(
            f"{loaded.schema.source} is sampled at {rate:g} Hz, and the model at {schema.sample_rate:g} Hz."
        )
    if not (loaded.is_running.any() and metadata.degradation):
        return loaded
    if find_hi_index(loaded.schema) is None:
        loaded = add_missing_hi(loaded, schema)
    return infer_running_hi(loaded, metadata.degradation, schema, range(len(schema.channels)))


def find_simulator_name(source: str) -> str | None:
    """Return the name of the simulator whose data has this `schema.source`, or None."""
    return next(
        (name for name, (simulator_source, _) in SIMULATORS.items() if simulator_source == source), None
    )


def load_with_settings(data: Any, options: DataSettings, metadata: ModelMetadata | None = None) -> Recordings:
    """Return `data` read with `options`. With `metadata`, it gets that model's conditions and sample rate."""
    loaded = _read_source(data, options, metadata)
    # A model's settings name the units that were running in training, which other data need not have.
    return mark_running(loaded, find_units(options.running, loaded.units, is_strict=metadata is None))


def _read_source(data: Any, options: DataSettings, metadata: ModelMetadata | None) -> Recordings:
    items: list[Any] = list(data) if isinstance(data, list | tuple) else [SIMULATOR if data is None else data]
    if items and all(isinstance(item, list | tuple) and all(map(np.isscalar, item)) for item in items):
        items = [items]  # nested lists are the rows of one table
    items = [Path(item) if isinstance(item, str | os.PathLike) else item for item in items]
    if options.events:
        events_path = _find_events_log(options.events, [item for item in items if isinstance(item, Path)])
        options = structs.replace(options, events=str(events_path))
        items = [item for item in items if not (isinstance(item, Path) and item == events_path)]
    paths = [item for item in items if isinstance(item, Path)]
    if not items:
        raise TsdiffError("There are no recordings in the data.")
    if paths and len(paths) < len(items):
        raise TsdiffError("The data mixes paths with arrays or DataFrames. Give only one of these types.")

    schema = metadata.schema if metadata else None
    # Sources with fixed columns select channels by their original names, and are renamed afterwards.
    renames = dict(entry.rpartition("=")[::2] for entry in options.rename)
    original_names = {new: old for old, new in renames.items()}
    channels = options.channels and [original_names.get(name, name) for name in options.channels]
    dataset_options = DatasetOptions(options.hi_cap, channels, encoding=options.encoding)
    if schema:
        dataset_options = replace(
            dataset_options, conditions=schema.condition_names, sample_rate=schema.sample_rate
        )

    def reject_table_options(source: str, supported: Sequence[str] = ()) -> None:
        for key in () if metadata else options.get_reading_options():
            if key not in ("rename", "running", *supported):
                raise TsdiffError(
                    f"{source} has fixed columns and times, so data.{key} does not apply to it."
                )

    if len(paths) == 1 and str(paths[0]).partition(":")[0] == SIMULATOR:
        reject_table_options("A simulator")
        return _rename_channels(
            _keep_channels(_run_simulator(str(paths[0]), options.hi_cap), channels), renames
        )
    skipped = SkippedPaths()
    if paths and (published := find_published_dataset(paths, options.encoding, skipped)):
        dataset_format, files = published
        reject_table_options(dataset_format.name, dataset_format.supported_options)
        loaded = dataset_format.read(files, dataset_options)
        if options.encoding:
            loaded = loaded.with_schema(data_settings={"encoding": options.encoding})
        return _add_notes(_rename_channels(loaded, renames), skipped.format_notes())
    if any(isinstance(item, Recording | Recordings) for item in items):
        reject_table_options("A Recording")
        recordings = [item if isinstance(item, Recording) else Recording(item) for item in items]
        loaded = data if isinstance(data, Recordings) else Recordings.join(recordings)
        return _rename_channels(_keep_channels(loaded, channels), renames)

    if paths:
        source = format_list([path.resolve().name for path in paths], MAX_LISTED_SOURCES)
    else:
        source = "DataFrames" if isinstance(items[0], pd.DataFrame) else "arrays"

    def load_tables(options: DataSettings) -> list[Table]:
        if paths:
            return read_paths(paths, options)
        return [_convert_to_table(item, number, options) for number, item in enumerate(items, 1)]

    loaded = build_recordings(load_tables, source, options, schema)
    loaded = loaded.with_schema(data_settings=options.get_reading_options())
    if paths and not loaded.schema.sample_rate:
        loaded = _add_notes(loaded, [NO_RATE_NOTE])
    # Only pre-cut windows can overlap unnoticed: they have no timestamps, or ones that restart in each.
    may_overlap = not paths or loaded.other_columns.get("window") == "run"
    return loaded.merge_overlapping() if may_overlap and not options.run_to_failure else loaded


def _parse_options(options: Mapping[str, Any]) -> DataSettings:
    return load_settings().with_changes(keywords_to_changes(options)).data


def _rename_channels(data: Recordings, renames: Mapping[str, str]) -> Recordings:
    if not renames:
        return data
    entries = [f"{old}={new}" for old, new in renames.items()]
    names = [renames.get(name, name) for name in data.schema.channel_names]
    if any(new not in names for new in renames.values()) or len(set(names)) < len(names):
        raise TsdiffError(
            f"--rename is {', '.join(entries)}, expected a channel of {data.schema.source} and an unused "
            f"name. Its channels are: {', '.join(data.schema.channel_names)}."
        )
    channels = zip(data.schema.channels, names, strict=True)
    return data.with_schema(
        channels=tuple(structs.replace(channel, name=name) for channel, name in channels),
        data_settings={**data.schema.data_settings, "rename": entries},
    )


def _add_notes(data: Recordings, notes: Sequence[str]) -> Recordings:
    return replace(data, notes=(*data.notes, *notes))


def _convert_to_table(item: Any, number: int, options: DataSettings) -> Table:
    if isinstance(item, pd.DataFrame):
        return read_frame(item, f"DataFrame {number}", options)
    if isinstance(item, Windows):
        return build_generated_table(item, f"Windows {number}")
    return build_array_table(item, f"array {number}")


def _find_events_log(name: str, data_paths: Sequence[Path]) -> Path:
    """A model stores only the log's file name, so a bare name is also searched for near `data_paths`."""
    log_path = Path(name)
    is_bare_name = log_path.name == name
    candidates = [
        path
        for path in data_paths
        if (is_bare_name and path.name == name) or path.resolve() == log_path.resolve()
    ]
    candidates.append(log_path)
    if is_bare_name:
        candidates += [directory / name for path in data_paths for directory in (path, path.parent)]
    if existing_path := next(filter(Path.is_file, candidates), None):
        return existing_path
    raise TsdiffError(
        f"The events log {name} is not found. Put it next to the data, or pass it with the data."
    )


def _run_simulator(name: str, hi_cap: HiCap) -> Recordings:
    if name not in SIMULATORS:
        raise TsdiffError(f"There is no {name}. The simulators are: {', '.join(SIMULATORS)}.")
    return SIMULATORS[name][1](hi_cap)


def _keep_channels(data: Recordings, channels: Sequence[str] | None) -> Recordings:
    available = data.schema.channel_names
    if channels is None or tuple(channels) == available:
        return data
    columns = [available.index(name) for name in select_channels(channels, available, "The data")]
    selected = data.with_schema(channels=tuple(data.schema.channels[column] for column in columns))
    return replace(selected, values=data.values[:, columns])
