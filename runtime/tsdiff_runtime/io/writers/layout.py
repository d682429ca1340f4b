"""The shape of a whole output, and the blocks in which it is written."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tsdiff_runtime.origin import Origin, OutputSchema
from tsdiff_runtime.results import RESULT_LABELS
from tsdiff_runtime.tabular.conditions import StoredCondition, list_stored_conditions
from tsdiff_runtime.windows import Windows

BLOCK_VALUES = 2**19  # the size of a block that is read from a file or consists of padding


@dataclass(frozen=True, eq=False)
class OutputLayout:
    """The shape of an output of results: windows, long recordings, lives or batches.

    The output arrives as `Windows` blocks in file order, located by their `first_index` and `first_row`. A
    block holds either whole results, padded to its longest, or the next rows of one result. It has every
    condition: as (result, row) if it is in `per_row_conditions`, and otherwise as (result,).
    """

    indices: range  # of the results, among all results of the seed
    row_count: int  # of the longest result
    per_row_conditions: tuple[str, ...] = ()  # the regime is per-row without being listed
    lengths: np.ndarray | None = None  # (result,) row counts of lives or batches
    start_times: np.ndarray | None = None  # (result,) float64 timestamps, which override the request's start
    machines: np.ndarray | None = None  # (result,) names
    time_axes: np.ndarray | None = None  # as in `ResultArrays`

    def get_result_labels(self, results: slice) -> dict[str, Any]:
        """Return the `RESULT_LABELS` of `results`, as keywords of `Windows`."""
        labels = {name: getattr(self, name) for name in RESULT_LABELS}
        return {name: array[results] for name, array in labels.items() if array is not None}

    @property
    def valid_row_count(self) -> int:
        return len(self.indices) * self.row_count if self.lengths is None else int(self.lengths.sum())

    def list_conditions(self, schema: OutputSchema) -> list[StoredCondition]:
        return list_stored_conditions(schema, self.per_row_conditions)

    def locate_block(self, block: Windows) -> tuple[slice, slice]:
        """Return the slices of the output's results and rows that `block` fills."""
        first_result, end_row = (
            block.first_index - self.indices.start,
            block.first_row + block.values.shape[1],
        )
        return slice(first_result, first_result + len(block)), slice(block.first_row, end_row)


def validate_blocks(
    layout: OutputLayout, blocks: Iterable[Windows], progress: Callable[[float], object] | None = None
) -> Iterator[Windows]:
    """Yield `blocks` with the layout's lengths and labels. Raise ValueError unless they fill it in order."""
    next_result, next_row, written_rows, total_rows = 0, 0, 0, layout.valid_row_count
    for block in blocks:
        results, rows = layout.locate_block(block)
        lengths = None if layout.lengths is None else layout.lengths[results]
        is_next = (results.start, rows.start) == (next_result, next_row) and results.stop <= len(
            layout.indices
        )
        is_final = is_next and rows.stop >= (layout.row_count if lengths is None else lengths.max())
        if not is_next or rows.stop > layout.row_count or (len(block) > 1 and (next_row or not is_final)):
            raise ValueError(
                f"a block covers {results}, {rows}, expected one from result {next_result}, row {next_row}"
            )
        yield replace(block, lengths=lengths, **layout.get_result_labels(results))
        valid_rows = len(block) * rows.stop if lengths is None else int(np.minimum(lengths, rows.stop).sum())
        written_rows += valid_rows - next_row
        next_result, next_row = (results.stop, 0) if is_final else (next_result, rows.stop)
        if progress:
            progress(written_rows / total_rows)
    if next_result != len(layout.indices):
        raise ValueError(f"the blocks end at result {next_result}, expected {len(layout.indices)}")


def pad_blocks(layout: OutputLayout, blocks: Iterable[Windows]) -> Iterator[Windows]:
    """Yield the blocks of `validate_blocks` with padding, so that they cover the whole array in C order."""
    for block in blocks:
        if block.lengths is None:
            yield block
            continue
        start, stop = block.first_row, block.first_row + block.values.shape[1]
        max_rows = max(1, BLOCK_VALUES // block.values.shape[2])
        if layout.row_count > max_rows or stop - start < block.lengths.max():
            for index in range(len(block)):
                result = slice(index, index + 1)
                yield _slice_block(block, result, range(start, stop))
                for row in range(stop, layout.row_count, max_rows) if stop >= block.lengths[index] else ():
                    yield _slice_block(block, result, range(row, layout.row_count)[:max_rows])
        else:
            max_results = max_rows // layout.row_count
            for index in range(0, len(block), max_results):
                yield _slice_block(block, slice(index, index + max_results), range(layout.row_count))


def assemble_windows(origin: Origin, layout: OutputLayout, blocks: Iterable[Windows]) -> Windows:
    """Return `blocks` concatenated in memory."""
    shape = (len(layout.indices), layout.row_count)
    values = np.empty((*shape, len(origin.schema.channels)), origin.schema.dtype)
    conditions = {
        condition.name: np.empty(shape[: 1 + condition.is_per_row], condition.dtype)
        for condition in layout.list_conditions(origin.schema)
    }
    for block in pad_blocks(layout, validate_blocks(layout, blocks)):
        slices = layout.locate_block(block)
        values[slices] = block.values
        for name, array in conditions.items():
            array[slices[: array.ndim]] = block.conditions[name]
    labels = layout.get_result_labels(slice(None))
    return Windows(values, conditions, origin, layout.lengths, layout.indices.start, **labels)


def _slice_block(block: Windows, results: slice, rows: range) -> Windows:
    """Return `results` of a block over `rows`, which may exceed the block, padded beyond their lengths."""
    assert block.lengths is not None
    lengths = block.lengths[results]
    is_padding = np.arange(rows.start, rows.stop) >= lengths[:, None]

    def pad_array(array: np.ndarray) -> np.ndarray:
        available = array[results, rows.start - block.first_row : rows.stop - block.first_row]
        padded = np.empty((*is_padding.shape, *array.shape[2:]), array.dtype)
        padded[:, : available.shape[1]] = available
        padded[is_padding] = np.nan if array.dtype.kind == "f" else ""
        return padded

    conditions = {
        name: pad_array(array) if array.ndim == 2 else array[results]
        for name, array in block.conditions.items()
    }
    first_index = block.first_index + results.start
    return Windows(pad_array(block.values), conditions, block.origin, lengths, first_index, rows.start)
