"""The .npz writer: uncompressed NumPy arrays, without pickles."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import msgspec
import numpy as np

from tsdiff_runtime.files import atomic_output
from tsdiff_runtime.io.writers.attributes import encode_origin
from tsdiff_runtime.io.writers.layout import OutputLayout, pad_blocks
from tsdiff_runtime.origin import Origin, OutputSchema
from tsdiff_runtime.tabular.conditions import deduplicate_names, list_stored_conditions
from tsdiff_runtime.windows import Windows

RESERVED_ENTRIES = ("windows", "length", "channel", "origin")
# `OutputLayout` field → entry. The directory prefix cannot collide with a condition's entry.
LAYOUT_ENTRIES = {
    "lengths": "length",
    "start_times": "labels/start",
    "machines": "labels/machine",
    "time_axes": "labels/time_axis",
}


def write_file(
    path: Path, origin: Origin, layout: OutputLayout, blocks: Iterable[Windows], force: bool
) -> None:
    schema, conditions = origin.schema, layout.list_conditions(origin.schema)
    shape, dtype = (len(layout.indices), layout.row_count, len(schema.channels)), np.dtype(schema.dtype)
    spooled_bytes = sum(
        math.prod(shape[: 1 + condition.is_per_row]) * condition.dtype.itemsize for condition in conditions
    )
    with (
        atomic_output(path, force, math.prod(shape) * dtype.itemsize + 2 * spooled_bytes) as partial,
        zipfile.ZipFile(partial, "w") as archive,
        ExitStack() as stack,
    ):
        # A zip is written one member at a time, so the conditions are spooled to temporary files.
        spools = {
            condition: stack.enter_context(tempfile.TemporaryFile(dir=partial.parent))
            for condition in conditions
        }
        with _open_member(archive, "windows", shape, dtype) as member:
            for block in pad_blocks(layout, blocks):
                member.write(_to_buffer(block.values, dtype))
                for condition, spool in spools.items():
                    if condition.is_per_row or block.first_row == 0:
                        spool.write(_to_buffer(block.conditions[condition.name], condition.dtype))
        for (condition, spool), entry in zip(
            spools.items(), build_condition_entries(schema).values(), strict=True
        ):
            spool.seek(0)
            with _open_member(archive, entry, shape[: 1 + condition.is_per_row], condition.dtype) as member:
                shutil.copyfileobj(spool, member)
        attributes = {**encode_origin(origin), "first_window": layout.indices.start}
        entries = {"channel": schema.channel_names, "origin": msgspec.json.encode(attributes).decode()}
        entries |= {entry: getattr(layout, field) for field, entry in LAYOUT_ENTRIES.items()}
        for entry, content in entries.items():
            if content is not None:
                array = np.array(content)
                with _open_member(archive, entry, array.shape, array.dtype) as member:
                    member.write(array.tobytes())


def build_condition_entries(schema: OutputSchema) -> dict[str, str]:
    """Return the entry name of every condition. None has a path separator, in case the file is unzipped."""
    names = [condition.name for condition in list_stored_conditions(schema)]
    entries = deduplicate_names(
        (name.replace("/", "_").replace("\\", "_") for name in names), RESERVED_ENTRIES
    )
    return dict(zip(names, entries, strict=True))


@contextmanager
def _open_member(
    archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], dtype: np.dtype
) -> Iterator[IO[bytes]]:
    """Yield a new .npy member whose header is written."""
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": dtype.str, "fortran_order": False, "shape": shape}
        )
        yield member


def _to_buffer(array: np.ndarray, dtype: np.dtype) -> memoryview:
    return np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data
