"""One endless recording, whose conditions can change between blocks."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tsdiff_runtime.coverage import describe_long_episodes
from tsdiff_runtime.job import build_block
from tsdiff_runtime.planning import Planner
from tsdiff_runtime.schedules import OnsetSchedule
from tsdiff_runtime.windows import Windows


class RecordingStream:
    """An iterator of consecutive `Windows` blocks shaped (1, `block_rows`, channel)."""

    def __init__(self, planner: Planner, block_rows: int, log_notes: Callable[[Iterable[str]], None]) -> None:
        plan = next(planner.plan_sequences(1))
        self._planner, self._block_rows, self._next_row = planner, block_rows, 0
        self._conditions, (self._schedule,) = planner.conditions, plan.schedule.conditions
        self._onset, self._class_first_rows = planner.onset, planner.get_class_first_rows()
        self._log_notes = log_notes
        self._cursor = planner.engine.create_cursor(plan)

    def __next__(self) -> Windows:
        block = build_block(self._planner, self._cursor.read_rows(self._block_rows), 0, self._next_row)
        self._next_row += self._block_rows
        class_rows = {key: self._next_row - first_row for key, first_row in self._class_first_rows.items()}
        self._log_notes(describe_long_episodes(self._planner.engine.metadata, class_rows))
        return block

    def change(self, conditions: Mapping[str, Any]) -> None:
        """Set `conditions` from the next row on. A value of None withdraws an earlier request.

        A new class begins on that row. An onset that is still to come stays, unless its class is changed.
        """
        sampler, row, onset = self._conditions.with_changes(conditions), self._next_row, self._onset
        sampler.check_constant()
        if onset and (
            onset.row <= row
            or any(
                sampler.classes.get(index) != self._conditions.classes[index]
                for index in onset.normal_classes
            )
        ):
            onset = None
        last_row = max(row - 1, 0)
        (previous,), (hi_excess,) = self._schedule.evaluate(np.array([onset.row if onset else last_row]))
        schedule = sampler.continue_schedule(self._planner.origin.seed, 0, previous, 1, hi_excess)
        if row and not onset and any(previous[index] != value for index, value in sampler.classes.items()):
            schedule = OnsetSchedule(schedule, row, previous, previous)  # the engine may read earlier rows
        group = sampler.group_schedules([schedule], onset)
        self._conditions, self._onset, (self._schedule,) = sampler, onset, group.conditions
        self._class_first_rows = {
            key: self._class_first_rows.get(key, row) for key in sampler.classes.items()
        }
        self._cursor.set_schedule(group)
