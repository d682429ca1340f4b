"""The long table in Arrow, for Parquet files and DataFrames. Needs the `tables` extra."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tsdiff_runtime.errors import require_extra
from tsdiff_runtime.results import ResultArrays
from tsdiff_runtime.tabular.table import OutputTable

with require_extra("tables", "A Parquet file or a DataFrame"):
    import pyarrow as pa


def to_dataframe(results: ResultArrays) -> Any:
    table = OutputTable(results.origin, results.start_times, results.machines, results.time_axes)
    with require_extra("tables", "A DataFrame"):
        frame = to_arrow_table(table, results, build_arrow_schema(table)).to_pandas()
    frame.attrs["units"] = table.units
    return frame


def build_arrow_schema(table: OutputTable) -> Any:
    schema, text_type = table.origin.schema, pa.dictionary(pa.int32(), pa.string())
    time_type = pa.int64() if table.has_integer_times else pa.float64()
    if table.date_unit:  # Parquet has no timestamp unit of whole seconds
        time_type = pa.timestamp("ns" if table.date_unit == "ns" else "us", table.origin.timezone or None)
    types = [pa.int64(), time_type, *[text_type] * table.name_column_count]
    types += [pa.int64()] * (len(table.run_headings) - table.name_column_count)
    types += [pa.from_numpy_dtype(np.dtype(schema.dtype))] * len(schema.channels)
    types += [text_type if condition.classes else pa.float32() for condition in table.conditions]
    return pa.schema(
        pa.field(name, arrow_type, metadata={"unit": table.units[name]} if name in table.units else None)
        for name, arrow_type in zip(table.headings, types, strict=True)
    )


def to_arrow_table(table: OutputTable, block: ResultArrays, arrow_schema: Any) -> Any:
    is_valid, arrays = block.compute_valid_row_mask(), []
    for (cells, classes), arrow_type in zip(table.iterate_columns(block), arrow_schema.types, strict=True):
        if cells.dtype.kind == "M":
            cells = cells.astype(f"datetime64[{arrow_type.unit}]").view(np.int64)
        cells = np.broadcast_to(cells, block.values.shape[:2])
        flat = cells.flatten() if is_valid is None else cells[is_valid]
        if classes:
            codes = _to_numeric_array(flat.astype(np.int32), arrow_type.index_type)
            arrays.append(pa.DictionaryArray.from_arrays(codes, _to_string_array(classes)))
        else:
            arrays.append(_to_numeric_array(flat, arrow_type))
    return pa.Table.from_arrays(arrays, schema=arrow_schema)


# Both build the array from buffers, because `pa.array` imports pandas, which takes 50 MB of memory.
def _to_numeric_array(values: np.ndarray, arrow_type: Any) -> Any:
    """Return an Arrow array with null for NaN, since databases skip only nulls."""
    is_present = values == values
    bitmap = None if is_present.all() else pa.py_buffer(np.packbits(is_present, bitorder="little"))
    return pa.Array.from_buffers(arrow_type, len(values), [bitmap, pa.py_buffer(values)])


def _to_string_array(names: Sequence[str]) -> Any:
    encoded = [name.encode() for name in names]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(names), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))
