"""The Parquet writer: the long table. Needs the `tables` extra."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from tsdiff_runtime.errors import require_extra
from tsdiff_runtime.files import atomic_output
from tsdiff_runtime.io.writers.attributes import encode_origin
from tsdiff_runtime.io.writers.layout import OutputLayout
from tsdiff_runtime.origin import Origin
from tsdiff_runtime.tabular.arrow import build_arrow_schema, to_arrow_table
from tsdiff_runtime.tabular.table import OutputTable
from tsdiff_runtime.windows import Windows

with require_extra("tables", "A Parquet file"):
    import pyarrow as pa
    import pyarrow.parquet as pq

METADATA_KEY = b"tsdiff"
ROW_GROUP_BYTES = 6 * 2**20  # in memory


def write_file(
    path: Path, origin: Origin, layout: OutputLayout, blocks: Iterable[Windows], force: bool
) -> None:
    min_size = layout.valid_row_count // 8  # readings can be highly compressible
    table = OutputTable(origin, **layout.get_result_labels(slice(None)))
    attributes = {
        **encode_origin(origin),
        "units": table.units,
        "windows": (layout.indices.start, layout.indices.stop),
        "rows": layout.row_count,
        "by_row": layout.per_row_conditions,
        "lengths": None if layout.lengths is None else layout.lengths.tolist(),
        **{name: labels.tolist() for name, labels in layout.get_result_labels(slice(None)).items()},
    }
    arrow_schema = build_arrow_schema(table).with_metadata({METADATA_KEY: msgspec.json.encode(attributes)})
    with (
        atomic_output(path, force, min_size) as partial,
        partial.open("wb") as file,
        pq.ParquetWriter(file, arrow_schema) as writer,
    ):
        pending, pending_bytes = [], 0
        for block in blocks:
            pending.append(to_arrow_table(table, block, arrow_schema))
            pending_bytes += pending[-1].get_total_buffer_size()
            if pending_bytes >= ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(pending))
                pending, pending_bytes = [], 0
        if pending:
            writer.write_table(pa.concat_tables(pending))
