"""The arrays of generated results. `Windows` adds the public methods to them."""

from dataclasses import dataclass

import numpy as np

from tsdiff_runtime.origin import Origin

RESULT_LABELS = ("start_times", "machines", "time_axes")  # the optional per-result arrays


@dataclass(frozen=True, eq=False)
class ResultArrays:
    values: np.ndarray  # (result, row, channel)
    conditions: dict[str, np.ndarray]  # (result,), or (result, row) for a per-row condition
    origin: Origin
    lengths: np.ndarray | None = None  # (result,) valid rows, if the results differ in length
    first_index: int = 0  # of the first result, among all results of the seed
    first_row: int = 0
    start_times: np.ndarray | None = None  # (result,) timestamps of row 0, if they differ between results
    machines: np.ndarray | None = None  # (result,) names, if the results belong to real machines
    # (result, 2): the value on row 0 and the step of the undated time column that a forecast continues.
    time_axes: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.values)

    def compute_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the (result, 1) result indices and the (1, row) row indices."""
        result_count, row_count, _ = self.values.shape
        return (
            self.first_index + np.arange(result_count)[:, None],
            self.first_row + np.arange(row_count)[None],
        )

    def compute_valid_row_mask(self) -> np.ndarray | None:
        """Return a (result, row) mask that is False in padding, or None if the results have no padding."""
        return None if self.lengths is None else self.compute_indices()[1] < self.lengths[:, None]
