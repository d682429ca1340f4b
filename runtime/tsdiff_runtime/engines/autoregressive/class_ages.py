"""Count the rows since every class began, so that a fault follows its course from its onset."""

import numpy as np


def find_onsets(rows: np.ndarray, conditions: np.ndarray, first_onsets: np.ndarray) -> np.ndarray:
    """Return the (..., row, condition) rows on which the values in `conditions` began.

    `rows` numbers the rows of `conditions`, and `first_onsets` broadcasts to the result on the first.
    """
    has_changed = np.diff(conditions, axis=-2, prepend=conditions[..., :1, :]) != 0
    return np.maximum.accumulate(np.where(has_changed, rows[:, None], first_onsets), axis=-2)


class ClassAgeCounter:
    """The ages of a group of results, whose schedule may be replaced at any row."""

    def __init__(self, first_onsets: np.ndarray) -> None:
        """`first_onsets` holds the (result, condition) rows on which the first classes began."""
        self._rows, self._onsets = np.zeros(0, np.intp), first_onsets[:, None]
        self._conditions = np.empty(0)

    def count_ages(self, rows: np.ndarray, conditions: np.ndarray, first_row: int) -> np.ndarray:
        """Return the ages on the consecutive `rows`, for (result, 1 or row, condition) values.

        The rows before `first_row` keep the classes that the last call gave them.
        """
        conditions = np.broadcast_to(conditions, (len(self._onsets), len(rows), conditions.shape[2]))
        first_onsets, earlier = self._onsets[:, :1], int(first_row - rows[0])
        history = conditions[:, earlier, None]
        if len(self._rows):
            last = int(first_row - 1 - self._rows[0])
            first_onsets, history = self._onsets[:, last, None], self._conditions[:, last, None]
        self._rows = np.append(rows[0] - 1, rows)
        self._conditions = np.hstack([history.repeat(earlier + 1, axis=1), conditions[:, earlier:]])
        self._onsets = find_onsets(self._rows, self._conditions, first_onsets)
        return (rows[:, None] - self._onsets[:, 1:]).clip(min=0)
