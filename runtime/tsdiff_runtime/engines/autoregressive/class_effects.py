"""How a class that is drawn row by row changes the location and scale of the later columns of its row."""

import numpy as np

from tsdiff_runtime.bundle.autoregressive import CONTEXT_ROWS
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.bundle.moments import MAX_LOG_SCALE, MIN_LOG_SCALE

MIN_PROLONGED_FRACTION = 0.5  # of a block's rows


class ClassEffects:
    """Attributes:
    first_levels: For the index of every class column, the row of its first level in the tables.
    offsets: (class level, column) terms of the location, in quantized units.
    scales: (class level, column) factors of the scale. Both tables apply only to later columns.
    """

    def __init__(self, metadata: ModelMetadata) -> None:
        assert metadata.plant is not None
        self._columns, self.first_levels, level_count = metadata.plant.columns, dict[int, int](), 0
        for index, column in enumerate(self._columns):
            if column.levels and column.role != "channel":
                self.first_levels[index] = level_count
                level_count += len(column.levels)
        table = np.zeros((level_count, 2 * len(self._columns)), np.float32)
        for term in metadata.plant.moments.terms:
            if term.is_drawn:
                table[self.first_levels[term.axes[0].index] :][: len(term.table)] += term.table
        offsets, log_scales = np.split(table, 2, axis=1)
        self.offsets = offsets * np.array([column.deviation for column in self._columns], np.float32)
        self.scales = np.exp(log_scales.clip(MIN_LOG_SCALE, MAX_LOG_SCALE))
        self.is_empty = not table.any()
        # (column index, level) of the classes with an effect that never lasted as long as a block's context.
        self._brief_levels = [
            (index, level)
            for index, first_level in self.first_levels.items()
            for level, row_count in enumerate(metadata.longest_episodes.get(self._columns[index].name, ()))
            if row_count < CONTEXT_ROWS and table[first_level + level :][:1].any()
        ]

    def hide_prolonged_classes(self, standardized: np.ndarray, quantized: np.ndarray) -> None:
        """Set a brief class to 0 in (result, row, column) `standardized`, if `quantized` prolongs it.

        The diffusion network has never seen that, and would return extreme residuals. The class's offsets and
        scales then apply to ordinary ones.
        """
        for index, level in self._brief_levels:
            is_prolonged = (quantized[..., index] == level).mean(axis=1) > MIN_PROLONGED_FRACTION
            standardized[is_prolonged, :, index] = 0

    def compute_effects(self, quantized: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the offsets and factors for (..., column) `quantized` rows. A NaN class has no effect."""
        offsets, factors = np.zeros(quantized.shape, np.float32), np.ones(quantized.shape, np.float32)
        for index, first_level in self.first_levels.items():
            is_known, later = ~np.isnan(quantized[..., index]), slice(index + 1, None)
            classes = quantized[is_known, index].clip(0, len(self._columns[index].levels) - 1)
            levels = first_level + classes.astype(np.intp)
            offsets[is_known, later] += self.offsets[levels, later]
            factors[is_known, later] *= self.scales[levels, later]
        return offsets, factors
