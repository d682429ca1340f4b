"""The stored form of a plant's conditional moments: every column's location and scale on a given row.

Both are sums of terms, and a term is a table that is interpolated linearly along its axes.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Literal

from msgspec import Meta, Struct

from tsdiff_runtime.errors import check_field

MAX_AXES, MAX_TERMS = 2, 1024
MIN_LOG_SCALE, MAX_LOG_SCALE = -6.0, 4.0  # relative to a column's pooled standard deviation

# class, number: the value of the steady condition `index`. age: the rows since that condition last changed.
# drawn_class: the value of the column `index`, a class that the decoder draws on every row.
# course: the position within a batch, from 0 to 1. duration: the batch's row count.
# season, day: the local time as a fraction of the year, and of the day.
AxisSource = Literal["class", "number", "age", "drawn_class", "course", "duration", "season", "day"]
CATEGORICAL_SOURCES, TIME_SOURCES = ("class", "drawn_class"), ("course", "duration", "season", "day")

Entry = Annotated[float, Meta(gt=-1e9, lt=1e9)]


class MomentAxis(Struct, frozen=True, omit_defaults=True):
    """Beyond its knots a table is constant, unless it has only two: a straight line is extrapolated."""

    source: AxisSource
    knots: Annotated[tuple[Annotated[float, Meta(gt=-1e38, lt=1e38)], ...], Meta(min_length=2)]
    index: Annotated[int, Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        check_field(all(a < b for a, b in pairwise(self.knots)), "knots", self.knots, "ascending values")


class MomentTerm(Struct, frozen=True):
    axes: Annotated[tuple[MomentAxis, ...], Meta(max_length=MAX_AXES)]
    # A row for every combination of knots, the last axis varying fastest. It has all columns' terms of the
    # location, in their pooled standard deviations, and then those of the natural logarithm of the scale.
    table: tuple[tuple[Entry, ...], ...]

    def __post_init__(self) -> None:
        row_count = math.prod(len(axis.knots) for axis in self.axes)
        check_field(len(self.table) == row_count, "table", len(self.table), f"{row_count} rows")
        check_field(not self.is_drawn or len(self.axes) == 1, "axes", self.axes, "a drawn class alone")

    @property
    def is_drawn(self) -> bool:
        """Whether the decoder applies the term, once it has drawn the class."""
        return any(axis.source == "drawn_class" for axis in self.axes)


class MomentModel(Struct, frozen=True, omit_defaults=True):
    terms: Annotated[tuple[MomentTerm, ...], Meta(max_length=MAX_TERMS)] = ()
    # If any of `terms` uses the time, these replace them on the rows whose time is unknown.
    untimed_terms: Annotated[tuple[MomentTerm, ...], Meta(max_length=MAX_TERMS)] = ()
    # For every column, how many scales from its location a value may be drawn. Empty for no limit.
    max_residuals: tuple[Annotated[float, Meta(gt=0, le=1e9)], ...] = ()

    @property
    def uses_time(self) -> bool:
        return any(axis.source in TIME_SOURCES for axis in self.axes)

    def check_sizes(self, condition_count: int, level_counts: Sequence[int]) -> None:
        """`level_counts` has the number of classes for every column, and 0 for one that holds no class."""
        terms, width = (*self.terms, *self.untimed_terms), 2 * len(level_counts)
        widths = {len(row) for term in terms for row in term.table}
        check_field(widths <= {width}, "moments.terms[].table", widths, f"rows of {width} values")
        is_complete = len(self.max_residuals) in (0, len(level_counts))
        check_field(is_complete, "moments.max_residuals", self.max_residuals, "one for every column")
        for axis in (axis for term in terms for axis in term.axes):
            if axis.source == "drawn_class":
                is_valid = axis.index < len(level_counts) and level_counts[axis.index] == len(axis.knots)
            else:
                is_valid = axis.source in TIME_SOURCES or axis.index < condition_count
            check_field(is_valid, "moments.terms[].axes[].index", axis.index, f"that of a {axis.source}")

    @property
    def axes(self) -> list[MomentAxis]:
        return [axis for term in self.terms for axis in term.axes]
