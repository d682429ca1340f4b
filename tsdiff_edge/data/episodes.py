"""Episodes, the spans in which a class holds: which class is the normal one, and how long each lasts."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from tsdiff_edge.data.recordings import Recordings
from tsdiff_runtime.bundle.metadata import Condition
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.flags import parse_pairs
from tsdiff_runtime.onset import list_normal_names

MIN_FREQUENCY_RATIO = 2  # of the normal class's rows to those of the next most frequent class


def assign_normal_classes(data: Recordings, overrides: Sequence[str] = ()) -> tuple[Condition, ...]:
    """Return the conditions with their `normal_class`. `overrides` are entries such as "fault=ok"."""
    requested = parse_pairs("--normal", overrides)
    classes = {condition.name: condition.classes for condition in data.schema.conditions if condition.classes}
    for name, value in requested.items():
        if name not in classes:
            valid = f"Those with classes are: {', '.join(classes)}." if classes else "Name one with --label."
            raise TsdiffError(f"--normal names '{name}', which is no condition with classes. {valid}")
        if value not in classes[name]:
            raise TsdiffError(f"--normal {name} is '{value}', expected one of: {', '.join(classes[name])}.")
    return tuple(
        replace(
            condition,
            normal_class=requested.get(condition.name)
            or condition.normal_class
            or _infer_normal_class(data, index),
        )
        if condition.classes
        else condition
        for index, condition in enumerate(data.schema.conditions)
    )


def measure_longest_episodes(data: Recordings, conditions: Sequence[Condition]) -> dict[str, tuple[int, ...]]:
    """Return the row count of every class's longest episode, by the name of its condition.

    A condition is left out if it has no normal class and never changes within a recording. It is then a
    property of the machine or the product, which has no duration.
    """
    longest_rows = {}
    for index, condition in enumerate(conditions):
        if condition.classes:
            firsts, stops = data.find_episodes([index])
            if condition.normal_class or len(firsts) > len(data):
                row_counts = np.zeros(len(condition.classes), np.intp)
                np.maximum.at(row_counts, data.conditions[firsts, index].astype(np.intp), stops - firsts)
                longest_rows[condition.name] = tuple(row_counts.tolist())
    return longest_rows


def _infer_normal_class(data: Recordings, condition_index: int) -> str:
    """Return the class with a name such as "normal", or that precedes the others, or that has most rows.

    Each test narrows the candidates, if any passes it. The result is "" if several remain.
    """
    names = np.array(data.schema.conditions[condition_index].classes)
    firsts, stops = data.find_episodes([condition_index])
    classes = data.conditions[firsts, condition_index].astype(np.intp)
    is_change = ~np.isin(firsts[1:], data.bounds)
    exit_counts = np.bincount(classes[:-1][is_change], minlength=len(names))
    row_counts = np.bincount(classes, stops - firsts, len(names))
    is_candidate = np.ones(len(names), bool)
    # Most episodes of the other classes directly follow the normal one, unlike in a cycle of phases.
    precedes_others = exit_counts > (len(classes) - np.bincount(classes, minlength=len(names))) / 2
    for passes in (np.isin(names, list_normal_names(names.tolist())), precedes_others):
        if (is_candidate & passes).any():
            is_candidate &= passes
    row_counts = np.where(is_candidate, row_counts, -1)
    is_clear = row_counts.max() >= MIN_FREQUENCY_RATIO * np.sort(row_counts)[:-1].max(initial=0)
    return str(names[row_counts.argmax()]) if is_clear else ""
