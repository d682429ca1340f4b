"""The reader of generated HDF5 files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from tsdiff_runtime.io.readers.base import GeneratedFile
from tsdiff_runtime.io.writers.attributes import DESCRIPTION_KEY, decode_origin
from tsdiff_runtime.io.writers.hdf5 import build_condition_paths
from tsdiff_runtime.io.writers.layout import OutputLayout
from tsdiff_runtime.tabular.conditions import StoredCondition


def has_origin(path: Path) -> bool:
    with h5py.File(path, "r") as file:
        return DESCRIPTION_KEY in file.attrs


@contextmanager
def open_file(path: Path) -> Iterator[GeneratedFile]:
    with h5py.File(path, "r") as file:
        origin = decode_origin(file.attrs, path)
        values, first_index = file["windows"], int(file["window"][0])
        datasets = {name: file[key] for name, key in build_condition_paths(origin.schema).items()}
        layout = OutputLayout(
            range(first_index, first_index + len(values)),
            values.shape[1],
            tuple(name for name, dataset in datasets.items() if dataset.ndim == 2),
            file["length"][:] if "length" in file else None,
            file["start"][:] if "start" in file else None,
            file["machine"].asstr()[:].astype(str) if "machine" in file else None,
            file["time_axis"][:] if "time_axis" in file else None,
        )

        def read_arrays(results: range, rows: range) -> tuple[np.ndarray, dict[str, np.ndarray]]:
            slices = slice(results.start, results.stop), slice(rows.start, rows.stop)
            return values[slices], {
                condition.name: _decode_condition(
                    condition, datasets[condition.name][slices[: 1 + condition.is_per_row]]
                )
                for condition in layout.list_conditions(origin.schema)
            }

        yield GeneratedFile(path, origin, layout, read_arrays)


def _decode_condition(condition: StoredCondition, values: np.ndarray) -> np.ndarray:
    if not condition.classes:
        return values
    names, indices = np.unique(values, return_inverse=True)
    return np.array([name.decode() for name in names], condition.dtype)[indices].reshape(values.shape)
