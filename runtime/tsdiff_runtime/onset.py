"""Fault onsets: the normal class up to a row, and the requested class from that row on."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tsdiff_runtime.bundle.metadata import Condition, ModelMetadata
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.schedules import ConditionSchedule, OnsetSchedule, find_hi_index

_NORMAL_NAME = r"normal|ok|okay|healthy|good|nominal|baseline|none|no|false|0+(\.0+)?|no.?fault|fault.?free"


def list_normal_names(classes: Sequence[str]) -> list[str]:
    """Return the `classes` whose name says that there is no fault."""
    return [name for name in classes if re.fullmatch(_NORMAL_NAME, name.strip(), re.IGNORECASE)]


def get_normal_class(condition: Condition) -> str:
    """Return the normal class that training chose, or else the only class that is named so, or else ""."""
    names = list_normal_names(condition.classes)
    return condition.normal_class or (names[0] if len(names) == 1 else "")


def find_trained_bounds(
    metadata: ModelMetadata, values: np.ndarray, fixed_indices: Collection[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (condition,) lower and upper bounds that training saw with the classes in `values`.

    The classes at `fixed_indices` are kept. If training never saw the combination, as few other classes as
    possible are replaced. Both bounds of a class are its index, and hi is unbounded.
    """
    table, conditions = np.array(metadata.condition_table.rows, np.float32), metadata.schema.conditions
    is_class = np.array([bool(condition.classes) for condition in conditions])
    is_fixed = np.isin(range(len(conditions)), list(fixed_indices))
    nearest = table[((table != values) @ np.where(is_fixed, len(conditions), is_class)).argmin()]
    rows = table[(table == nearest)[:, is_class].all(axis=1)]
    low, high = (np.where(is_fixed, values, bound) for bound in (rows.min(axis=0), rows.max(axis=0)))
    if (hi_index := find_hi_index(metadata.schema)) is not None:
        low[hi_index], high[hi_index] = -np.inf, np.inf
    return low, high


class Onset:
    """The row at which requested classes replace the normal ones.

    Attributes:
        normal_classes: From the index of every condition that changes to the index of its normal class.
    """

    def __init__(self, metadata: ModelMetadata, requested_classes: Mapping[int, int], row: int) -> None:
        """`requested_classes` maps the index of a condition to the index of its class."""
        self._metadata, self.row, conditions = metadata, row, metadata.schema.conditions
        if not requested_classes:
            raise TsdiffError(f"--onset needs the class that begins at row {row}. {_format_hint(conditions)}")
        normal_names = {
            index: name
            for index, class_index in requested_classes.items()
            if (name := get_normal_class(conditions[index])) != conditions[index].classes[class_index]
        }
        if not normal_names:
            raise TsdiffError(
                f"--onset needs a fault, and only normal classes are requested. {_format_hint(conditions)}"
            )
        # A product or a mould that is requested beside a fault does not change.
        selected = [index for index, name in normal_names.items() if list_normal_names([name])]
        selected = selected or [index for index, name in normal_names.items() if name]
        if not selected:
            condition = conditions[next(iter(normal_names))]
            raise TsdiffError(
                f"--onset needs the normal class of {condition.name}, which training could not tell among "
                f"{', '.join(condition.classes)}. Train with --normal {condition.name}=CLASS."
            )
        if len(selected) > 1 and not list_normal_names([normal_names[selected[0]]]):
            names = " or ".join(conditions[index].name for index in selected)
            raise TsdiffError(f"--onset is ambiguous: it could change {names}. Request only one of them.")
        self.normal_classes = {
            index: conditions[index].classes.index(normal_names[index]) for index in selected
        }

    def add_to_schedule(self, schedule: ConditionSchedule) -> OnsetSchedule:
        """Return `schedule` with the normal classes before the onset.

        Other conditions keep their values where training saw those with the normal classes. So the load
        stays, while a fault size is 0.
        """
        values = schedule.evaluate(np.array([self.row]))[0][0].copy()
        values[list(self.normal_classes)] = list(self.normal_classes.values())
        return OnsetSchedule(
            schedule, self.row, *find_trained_bounds(self._metadata, values, self.normal_classes)
        )


def _format_hint(conditions: Sequence[Condition]) -> str:
    for condition in conditions:
        if faults := [name for name in condition.classes if name != get_normal_class(condition)]:
            return f"Request one as in --condition {condition.name}={faults[0]}."
    return "The model has no fault classes; --inject adds a modelled fault, from its own start=ROW."
