"""The reader of generated Parquet files. Needs the `tables` extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tsdiff_runtime.errors import require_extra
from tsdiff_runtime.io.readers.base import GeneratedFile
from tsdiff_runtime.io.writers.attributes import decode_origin
from tsdiff_runtime.io.writers.layout import OutputLayout
from tsdiff_runtime.io.writers.parquet import METADATA_KEY
from tsdiff_runtime.origin import OutputSchema
from tsdiff_runtime.results import RESULT_LABELS

with require_extra("tables", "A Parquet file"):
    import pyarrow.parquet as pq


def has_origin(path: Path) -> bool:
    return METADATA_KEY in (pq.read_schema(path).metadata or {})


@contextmanager
def open_file(path: Path) -> Iterator[GeneratedFile]:
    with pq.ParquetFile(path) as file:
        attributes = msgspec.json.decode(
            (file.schema_arrow.metadata or {}).get(METADATA_KEY, b"{}"), type=dict
        )
        origin = decode_origin(attributes, path)
        layout = OutputLayout(
            range(*attributes["windows"]),
            attributes["rows"],
            tuple(attributes["by_row"]),
            None if attributes["lengths"] is None else np.array(attributes["lengths"], np.int64),
            **{name: np.array(attributes[name]) for name in RESULT_LABELS if name in attributes},
        )
        if file.metadata.num_rows != layout.valid_row_count:
            raise ValueError(f"it has {file.metadata.num_rows} rows, expected {layout.valid_row_count}")
        yield GeneratedFile(path, origin, layout, _RowGroupReader(file, origin.schema, layout).read_arrays)


class _RowGroupReader:
    """Converts the long table back to arrays, with one row group in memory at a time."""

    def __init__(self, file: Any, schema: OutputSchema, layout: OutputLayout) -> None:
        self._file, self._schema, self._layout = file, schema, layout
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        self._group_starts = np.cumsum([0, *sizes])
        self._result_starts = None if layout.lengths is None else layout.lengths.cumsum() - layout.lengths
        self._cached_group, self._cached_columns = -1, [np.empty(0)]

    def read_arrays(self, results: range, rows: range) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        layout, channel_count = self._layout, len(self._schema.channels)
        result_indices = np.arange(results.start, results.stop)[:, None]
        row_indices = np.arange(rows.start, rows.stop)
        if layout.lengths is None or self._result_starts is None:
            table_rows = result_indices * layout.row_count + row_indices
            is_valid = np.ones(table_rows.shape, bool)
        else:
            table_rows = self._result_starts[result_indices] + row_indices
            is_valid = row_indices < layout.lengths[result_indices]
        values = np.full((*is_valid.shape, channel_count), np.nan, self._schema.dtype)
        conditions = {
            condition: np.full(is_valid.shape, "" if condition.classes else np.nan, condition.dtype)
            for condition in layout.list_conditions(self._schema)
        }
        targets = [
            *values.reshape(-1, channel_count).T,
            *(array.reshape(-1) for array in conditions.values()),
        ]
        target_rows, table_rows = np.flatnonzero(is_valid), table_rows[is_valid]
        bounds = np.searchsorted(table_rows, self._group_starts)
        for group in np.flatnonzero(np.diff(bounds)).tolist():
            in_group = slice(bounds[group], bounds[group + 1])
            group_rows = table_rows[in_group] - self._group_starts[group]
            for target, column in zip(targets, self._read_last_columns(group, len(targets)), strict=True):
                target[target_rows[in_group]] = column[group_rows]
        return values, {
            condition.name: array if condition.is_per_row else array[:, 0].copy()
            for condition, array in conditions.items()
        }

    def _read_last_columns(self, group: int, count: int) -> list[np.ndarray]:
        """Return the last `count` columns of a row group, which are the channels and the conditions."""
        if group != self._cached_group:
            table = self._file.read_row_group(group, use_threads=False)
            self._cached_group = group
            self._cached_columns = [column.to_numpy() for column in table.columns[-count:]]
        return self._cached_columns
