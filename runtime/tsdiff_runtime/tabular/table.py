"""The columns of the long table, which has one row for every valid row of every result."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tsdiff_runtime import dates
from tsdiff_runtime.origin import Origin, get_start_timestamps
from tsdiff_runtime.results import ResultArrays
from tsdiff_runtime.tabular.conditions import deduplicate_names, list_stored_conditions

WINDOW, TIME, MACHINE = "window", "time", "machine"
STEP_DIGITS = 6  # significant digits of its step, to which a continued time column is rounded
NAME_SEPARATOR = ", "  # in a machine name that is built from several columns


class OutputColumn(NamedTuple):
    cells: np.ndarray  # broadcasts to (result, row); classes as indices
    classes: tuple[str, ...] = ()


class OutputTable:
    """The columns of one output: `window`, the time, any run columns, the channels and the conditions.

    They have the headings of the training file, so any program that loads that file loads the output too.
    `start_times`, `machines` and `time_axes` are the arrays of the whole output, where it has them.
    """

    def __init__(
        self,
        origin: Origin,
        start_times: np.ndarray | None = None,
        machines: np.ndarray | None = None,
        time_axes: np.ndarray | None = None,
    ) -> None:
        self.origin, schema = origin, origin.schema
        self._sample_rate = schema.sample_rate or 1
        starts = get_start_timestamps(origin, start_times)
        self.date_unit = None if starts is None else dates.choose_date_unit(starts, self._sample_rate)
        # Elapsed seconds under the heading of a date column would be misread without an error.
        is_own_column = self.date_unit or time_axes is not None
        time_heading = schema.time_heading if is_own_column and schema.time_heading else TIME
        self.has_integer_times = (
            not schema.sample_rate
            if time_axes is None
            else bool((time_axes == time_axes.round().clip(0, 2**53)).all())
        )
        if machines is None:
            self.run_headings = tuple(heading for heading in schema.run_headings if heading != WINDOW)
            self.name_column_count = 0  # the leading run columns, which hold machine names
        else:
            self.run_headings = schema.run_headings or (MACHINE,)
            is_splittable = (np.char.count(machines, NAME_SEPARATOR) == len(self.run_headings) - 1).all()
            self.name_column_count = len(self.run_headings) if is_splittable else 1
        self.conditions = list_stored_conditions(schema)
        data_headings = [channel.heading or channel.name for channel in schema.channels]
        data_headings += [condition.heading or condition.name for condition in self.conditions]
        self.headings = deduplicate_names([WINDOW, time_heading, *self.run_headings, *data_headings])
        time_unit = "" if is_own_column else "s" if schema.sample_rate else "rows"
        units = ["", time_unit, *[""] * len(self.run_headings), *(entry.unit for entry in schema.channels)]
        self.units = {heading: unit for heading, unit in zip(self.headings, units, strict=False) if unit}

    def iterate_columns(self, block: ResultArrays) -> Iterator[OutputColumn]:
        """Yield the columns in the order of `headings`. A run column has machine names or result indices."""
        indices, rows = block.compute_indices()
        yield OutputColumn(indices)
        if self.date_unit and (starts := get_start_timestamps(self.origin, block.start_times)) is not None:
            yield OutputColumn(dates.compute_row_dates(starts, rows, self._sample_rate, self.date_unit))
        elif block.time_axes is not None:
            times = block.time_axes[:, :1] + block.time_axes[:, 1:] * rows
            decimal_count = STEP_DIGITS - int(np.log10(block.time_axes[:, 1].min()))
            yield OutputColumn(
                times.astype(np.int64) if self.has_integer_times else times.round(decimal_count)
            )
        else:
            yield OutputColumn(rows / self._sample_rate if self.origin.schema.sample_rate else rows)
        for position in range(len(self.run_headings)):
            if position >= self.name_column_count or block.machines is None:
                yield OutputColumn(indices)
            else:
                split_count = self.name_column_count - 1
                parts = [
                    name.split(NAME_SEPARATOR, split_count)[position] for name in block.machines.tolist()
                ]
                classes, codes = np.unique(parts, return_inverse=True)
                yield OutputColumn(codes[:, None], tuple(classes.tolist()))
        values = block.values.astype(self.origin.schema.dtype, copy=False)
        for channel in range(values.shape[2]):
            yield OutputColumn(values[..., channel])
        for condition in self.conditions:
            cells = condition.encode_cells(block.conditions[condition.name])
            yield OutputColumn(cells[:, None] if cells.ndim == 1 else cells, condition.classes)
