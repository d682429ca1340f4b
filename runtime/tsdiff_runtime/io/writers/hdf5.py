"""The HDF5 writer: arrays with named axes."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from tsdiff_runtime import dates
from tsdiff_runtime.files import atomic_output
from tsdiff_runtime.io.writers.attributes import encode_origin
from tsdiff_runtime.io.writers.layout import BLOCK_VALUES, OutputLayout, pad_blocks
from tsdiff_runtime.origin import Origin, OutputSchema, get_start_timestamps
from tsdiff_runtime.tabular.conditions import StoredCondition, deduplicate_names, list_stored_conditions
from tsdiff_runtime.windows import Windows
from tsdiff_runtime.workers import split_range

STRING_DTYPE = h5py.string_dtype()
# Upper bounds on the bytes that a variable-length string and a dataset take on disk beyond their content.
STRING_OVERHEAD_BYTES, HEADER_BYTES = 48, 8192


def write_file(
    path: Path, origin: Origin, layout: OutputLayout, blocks: Iterable[Windows], force: bool
) -> None:
    size = _estimate_file_size(origin, layout)
    with atomic_output(path, force, size) as partial, _create_file(partial, size) as file:
        file.attrs.update(encode_origin(origin))
        values, conditions = _create_datasets(file, origin, layout)
        for block in pad_blocks(layout, blocks):
            slices = layout.locate_block(block)
            values.write_direct(np.ascontiguousarray(block.values), dest_sel=slices)
            for condition, dataset in conditions.items():
                cells = np.ascontiguousarray(_encode_condition(condition, block.conditions[condition.name]))
                dataset.write_direct(cells, dest_sel=slices[: 1 + condition.is_per_row])


def build_condition_paths(schema: OutputSchema) -> dict[str, str]:
    """Return the dataset path of every condition. A slash, as in "flow m3/h", would create a group."""
    names = [condition.name for condition in list_stored_conditions(schema)]
    safe_names = deduplicate_names((name.replace("/", "_") for name in names), taken=("", "."))
    return {name: f"conditions/{safe_name}" for name, safe_name in zip(names, safe_names, strict=True)}


@contextmanager
def _create_file(partial: Path, size: int) -> Iterator[h5py.File]:
    """Yield a new file with `size` bytes preallocated, because a failed write can crash the HDF5 library."""
    _preallocate_file(partial, HEADER_BYTES)  # h5py truncates the file, but writing its header must not fail
    file = h5py.File(partial, "w", locking=False)
    try:
        try:
            _preallocate_file(partial, size)
            yield file
            file.flush()
            used_bytes = file.id.get_filesize()
        finally:
            file.close()
    except RuntimeError as error:
        # After a failed write, closing fails too, with a RuntimeError that hides the original error.
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    os.truncate(partial, min(used_bytes, partial.stat().st_size))


def _preallocate_file(partial: Path, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        partial.touch()
        with partial.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, size)


def _create_datasets(
    file: h5py.File, origin: Origin, layout: OutputLayout
) -> tuple[h5py.Dataset, dict[StoredCondition, h5py.Dataset]]:
    """Return the empty datasets /windows and /conditions/*, with their dimension scales attached."""
    schema, scales = origin.schema, _create_scales(file, origin, layout)
    shape = (len(layout.indices), layout.row_count, len(schema.channels))

    def create_dataset(name: str, rank: int, dtype: object) -> h5py.Dataset:
        dataset = file.create_dataset(name, shape[:rank], dtype)
        for axis, (label, scale) in zip(dataset.dims, scales.items(), strict=False):
            axis.attach_scale(scale)
            axis.label = label
        return dataset

    if layout.lengths is not None:
        create_dataset("length", 1, np.int64)[:] = layout.lengths
    if layout.start_times is not None:
        create_dataset("start", 1, np.float64)[:] = layout.start_times
        _set_epoch(file["start"], 0, origin.timezone)
    if layout.time_axes is not None:
        file["time_axis"] = layout.time_axes
    if layout.machines is not None:
        create_dataset("machine", 1, STRING_DTYPE)[:] = layout.machines.astype(object)
    file.create_group("conditions")
    conditions, paths = {}, build_condition_paths(schema)
    for condition in layout.list_conditions(schema):
        dataset = create_dataset(paths[condition.name], 1 + condition.is_per_row, _choose_dtype(condition))
        if condition.definition:
            dataset.attrs["definition"] = condition.definition
        conditions[condition] = dataset
    return create_dataset("windows", 3, schema.dtype), conditions


def _create_scales(file: h5py.File, origin: Origin, layout: OutputLayout) -> dict[str, h5py.Dataset]:
    """Return the filled dimension scales /window, /time and /channel by name."""
    schema = origin.schema
    scales = {
        "window": file.create_dataset("window", (len(layout.indices),), np.int64),
        "time": file.create_dataset("time", (layout.row_count,), np.float64),
        "channel": file.create_dataset("channel", data=schema.channel_names, dtype=STRING_DTYPE),
    }
    for chunk in split_range(range(len(layout.indices)), BLOCK_VALUES):
        scales["window"][chunk.start : chunk.stop] = np.arange(chunk.start, chunk.stop) + layout.indices.start
    for rows in split_range(range(layout.row_count), BLOCK_VALUES):
        scales["time"][rows.start : rows.stop] = np.arange(rows.start, rows.stop) / (schema.sample_rate or 1)
    starts = get_start_timestamps(origin, layout.start_times)
    if starts is not None and (starts == starts[0]).all():
        _set_epoch(scales["time"], starts[0], origin.timezone)
    else:
        scales["time"].attrs["units"] = "s" if schema.sample_rate else "rows"
    scales["channel"].attrs.create("units", [channel.unit for channel in schema.channels], dtype=STRING_DTYPE)
    for name, scale in scales.items():
        scale.make_scale(name)
    return scales


def _set_epoch(seconds: h5py.Dataset, timestamp: float, timezone: str) -> None:
    """Set the CF attributes with which xarray and netCDF tools convert `seconds` to dates."""
    seconds.attrs["units"] = f"seconds since {dates.format_timestamp(timestamp, timezone and '+00:00')}"
    seconds.attrs["calendar"] = "proleptic_gregorian"
    if timezone:
        seconds.attrs["timezone"] = timezone


def _choose_dtype(condition: StoredCondition) -> np.dtype:
    if not condition.classes:
        return np.dtype(np.float32)
    # Fixed width: a variable-length string for every row would take longer to write than the readings.
    max_length = max(len(name.encode()) for name in condition.classes)
    return h5py.string_dtype(length=max(1, max_length)) if condition.is_per_row else STRING_DTYPE


def _encode_condition(condition: StoredCondition, values: np.ndarray) -> np.ndarray:
    """Return `values` with class names as UTF-8."""
    if not condition.classes:
        return values
    names = np.array([name.encode() for name in (*condition.classes, "")], _choose_dtype(condition))
    codes = condition.encode_classes(values)
    # One class for all rows of a result: repeating bytes is faster than indexing NumPy strings.
    if codes.ndim == 2 and not codes.strides[1]:
        rows = b"".join(name.tobytes() * codes.shape[1] for name in names.take(codes[:, :1]))
        return np.frombuffer(rows, names.dtype).reshape(codes.shape)
    return names.take(codes)


def _estimate_file_size(origin: Origin, layout: OutputLayout) -> int:
    """Return an upper bound in bytes."""
    schema, conditions = origin.schema, layout.list_conditions(origin.schema)
    result_bytes = 40 + np.dtype(schema.dtype).itemsize * layout.row_count * len(schema.channels)
    if layout.machines is not None:
        result_bytes += STRING_OVERHEAD_BYTES + layout.machines.itemsize
    for condition in conditions:
        if condition.classes and not condition.is_per_row:
            result_bytes += STRING_OVERHEAD_BYTES + max(len(name.encode()) for name in condition.classes)
        else:
            result_bytes += _choose_dtype(condition).itemsize * (
                layout.row_count if condition.is_per_row else 1
            )
    attribute_bytes = sum(len(str(value).encode()) for value in encode_origin(origin).values())
    header_bytes = 2 * attribute_bytes + HEADER_BYTES * (11 + len(conditions))
    return len(layout.indices) * result_bytes + 8 * layout.row_count + header_bytes
