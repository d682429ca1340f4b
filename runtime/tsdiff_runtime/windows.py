"""Generated results in memory."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from tsdiff_runtime import dates
from tsdiff_runtime.bundle.metadata import REGIME, Schema
from tsdiff_runtime.errors import require_extra
from tsdiff_runtime.origin import get_start_timestamps
from tsdiff_runtime.results import RESULT_LABELS, ResultArrays
from tsdiff_runtime.tabular.conditions import list_stored_conditions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WindowItem = tuple[np.ndarray, dict[str, np.ndarray]]  # one result's (time, channel) values and its labels


@dataclass(frozen=True, eq=False, repr=False)
class Windows(ResultArrays):
    """Results (windows, recordings, lives or batches), or a range of rows of one result.

    `windows[i]` returns one result's values and `labels`, so this is a data set for PyTorch's DataLoader.
    A slice returns `Windows`.

    Attributes:
        values: (window, time, channel) in the units and dtype of the data; NaN where blank.
        conditions: Arrays of shape (window,), or (window, time) for a per-row condition; classes by name.
        lengths: (window,) row counts of lives or batches. In the padding, values are NaN and classes "".
    """

    @overload
    def __getitem__(self, index: int) -> WindowItem: ...

    @overload
    def __getitem__(self, index: slice) -> "Windows": ...

    def __getitem__(self, index: int | slice) -> "WindowItem | Windows":
        if not isinstance(index, slice):
            index = operator.index(index)
            return self.values[index], {name: np.array(label[index]) for name, label in self.labels.items()}
        selected = range(len(self))[index]
        if selected.step != 1:
            raise IndexError(f"The slice has step {selected.step}, expected 1: results are consecutive.")
        arrays = {name: getattr(self, name) for name in ("values", "lengths", *RESULT_LABELS)}
        return replace(
            self,
            conditions={name: condition[index] for name, condition in self.conditions.items()},
            first_index=self.first_index + selected.start,
            **{name: array[index] for name, array in arrays.items() if array is not None},
        )

    def __iter__(self) -> Iterator[WindowItem]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"Windows(shape={self.values.shape}, conditions={list(self.conditions)}, seed={self.seed})"

    @property
    def channels(self) -> tuple[str, ...]:
        return self.origin.schema.channel_names

    @property
    def units(self) -> tuple[str, ...]:
        return tuple(channel.unit for channel in self.origin.schema.channels)

    @property
    def classes(self) -> dict[str, tuple[str, ...]]:
        """The class names of every categorical condition, in the order of the indices in `labels`."""
        conditions = list_stored_conditions(self.origin.schema)
        return {condition.name: condition.classes for condition in conditions if condition.classes}

    @cached_property
    def labels(self) -> dict[str, np.ndarray]:
        """`conditions` with classes as int64 indices, which are −1 in the padding after a life."""
        labels = dict(self.conditions)
        for name, classes in self.classes.items():
            labels[name] = np.full(self.conditions[name].shape, -1, np.int64)
            for index, class_name in enumerate(classes):
                labels[name][self.conditions[name] == class_name] = index
        return labels

    @property
    def seed(self) -> int:
        return self.origin.seed

    @property
    def times(self) -> np.ndarray | None:
        """(window, time) datetime64 in UTC, or in local time if `origin.timezone` is "". None if undated."""
        starts, sample_rate = (
            get_start_timestamps(self.origin, self.start_times),
            self.origin.schema.sample_rate,
        )
        if starts is None or not sample_rate:
            return None
        unit = dates.choose_date_unit(starts, sample_rate)
        row_dates = dates.compute_row_dates(starts, self.compute_indices()[1], sample_rate, unit)
        return np.broadcast_to(row_dates, self.values.shape[:2])

    def to_dataframe(self) -> Any:
        """Return the long table of a Parquet file as a pandas DataFrame. Needs the `tables` extra."""
        from tsdiff_runtime.tabular.arrow import to_dataframe

        return to_dataframe(self)

    def plot(self, count: int = 3, channels: Sequence[str] | None = None) -> "Figure":
        """Return a figure of the first `count` results, for `plt.show()` or `savefig`.

        `channels` may also name per-row conditions. Needs the `plot` extra.
        """
        with require_extra("plot", "Windows.plot"):
            from tsdiff_runtime.plotting import plot_results
        return plot_results(self, self.labels, self.classes, self.times, count, channels)


def decode_conditions(
    schema: Schema, conditions: np.ndarray, regimes: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Return `Windows.conditions` for (window, condition) values and (window, time) regime indices."""
    decoded = {
        condition.name: decode_classes(condition.classes, values) if condition.classes else values
        for condition, values in zip(schema.conditions, conditions.T, strict=True)
    }
    if regimes is not None:
        decoded[REGIME] = decode_classes(schema.regimes, regimes)
    return decoded


def decode_classes(classes: Sequence[str], indices: np.ndarray) -> np.ndarray:
    return np.array(classes).take(indices.astype(np.intp, copy=False))
