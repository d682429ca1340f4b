"""The statistics of every column that are fitted before training."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tsdiff_edge.models.decoder.histogram import fit_histogram
from tsdiff_edge.models.decoder.holds import fit_hold_logits
from tsdiff_runtime.bundle.autoregressive import QuantizedColumn
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.autoregressive.decoder.tables import compute_decade_starts
from tsdiff_runtime.engines.autoregressive.kernel.layout import BIN_COUNT, HOLD_ROWS, LOG_ZERO, RANK_FEATURES
from tsdiff_runtime.rules import Function, Limits, Meter, Rule

RANK_HARMONICS = (1, 2, 3, 5, 8)  # half-waves over a column's range of ranks
# An open tail may extend as far beyond the extreme reading as that lies beyond `TAIL_QUANTILE`. If that is
# less than `SATURATION_STEPS` median steps, the column saturates, and is cut off at `SATURATION_QUANTILE`.
TAIL_QUANTILE, SATURATION_STEPS, SATURATION_QUANTILE = 0.998, 0.25, 0.9995
MAX_STEP_RATIO = 1.5  # to the largest real step


class ColumnStatistics(nn.Module):
    """Buffers are (column, 1, 1) or (column, bin, 1), in quantized units."""

    deviation: Tensor
    median_step: Tensor
    max_step: Tensor  # that may be sampled
    max_level_step: Tensor  # the same in physical units, for a column with levels
    median_residual: Tensor  # about the predicted value
    low: Tensor
    high: Tensor
    period: Tensor  # of an angle, and otherwise 0
    decade_starts: Tensor  # (column, decade, 1): the magnitudes from which the resolution is 10, 100, ...
    bin_start: Tensor
    bin_width: Tensor
    bin_log_probability: Tensor
    rank_features: (
        Tensor  # (column, bin edge, feature): cosines of the rank, which separate even narrow plateaus
    )
    hold_logits: Tensor  # (column, 2, hold row), from `fit_hold_logits`

    def __init__(self, metadata: ModelMetadata) -> None:
        super().__init__()
        assert metadata.plant is not None
        columns = metadata.plant.columns
        self.columns, column_count = columns, len(columns)
        self._has_angles, self._has_digits = any(c.period for c in columns), any(c.digits for c in columns)
        from_metadata = {
            "deviation": [[column.deviation] for column in columns],
            "period": [[column.period] for column in columns],
            "decade_starts": compute_decade_starts(metadata).tolist(),
        }
        for name, values in from_metadata.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32)[..., None], persistent=False)
        for name in ("median_step", "max_step", "max_level_step", "median_residual", "low", "high"):
            self.register_buffer(name, torch.ones(column_count, 1, 1))
        for name, value in (("bin_start", 1.0), ("bin_width", 1.0), ("bin_log_probability", LOG_ZERO)):
            self.register_buffer(name, torch.full((column_count, BIN_COUNT, 1), value))
        self.register_buffer("rank_features", torch.zeros(column_count, BIN_COUNT + 1, RANK_FEATURES))
        self.register_buffer("hold_logits", torch.zeros(column_count, 2, HOLD_ROWS))

    def fit(
        self, values: Tensor, follows: Tensor, rules: Sequence[Rule], class_masks: Sequence[np.ndarray]
    ) -> None:
        """Fit to (column, 1, row) `values`.

        `follows` masks the rows that follow the previous one, and `class_masks` the rows of every class.
        """
        all_steps = self.wrap(values.diff(dim=2)).abs()[:, 0, follows[1:]]
        resolutions = self.get_resolution(values).expand_as(values)
        for index, column in enumerate(self.columns):
            samples, steps = values[index, 0].double().numpy(), all_steps[index][all_steps[index] > 0]
            edges, counts = fit_histogram(samples, resolutions[index, 0].double().numpy())
            self.median_step[index] = steps.median() if len(steps) else 1
            self.max_step[index] = column.period or (
                (MAX_STEP_RATIO * steps.max()).ceil() if len(steps) else 0
            )
            if column.levels:
                level_steps = np.diff(np.take(column.levels, samples.astype(np.intp)))[follows[1:]]
                self.max_level_step[index] = MAX_STEP_RATIO * abs(level_steps).max(initial=0)
            self.low[index], self.high[index] = _fit_range(
                column, samples, float(self.median_step[index]), rules, class_masks
            )
            self.bin_start[index], bins = edges[-1], slice(len(counts))
            self.bin_start[index, bins, 0] = torch.tensor(edges[:-1])
            self.bin_width[index, bins, 0] = torch.tensor(np.diff(edges))
            self.bin_log_probability[index, bins, 0] = torch.tensor(np.log((counts + 1e-3) / counts.sum()))
            self.hold_logits[index] = torch.tensor(fit_hold_logits(samples, follows.numpy()))
            # Half by readings and half by bins, so that a rare level has a distinct rank too.
            ranks = np.append(0, (counts / counts.sum() + 1 / len(counts)).cumsum() / 2)
            ranks = np.pad(ranks, (0, BIN_COUNT - len(counts)), "edge")
            self.rank_features[index] = torch.tensor(np.cos(np.pi * np.outer(ranks, RANK_HARMONICS)))

    def wrap(self, values: Tensor) -> Tensor:
        """Return angles, or steps between angles, within half a period of 0. Other columns are unchanged."""
        if not self._has_angles:
            return values
        return values - self.period * ((values.detach() + 0.25) / self.period.clamp(min=1) + 0.5).floor()

    def get_resolution(self, values: Tensor) -> Tensor:
        """Return the distance between representable values at `values`."""
        resolution = values.new_ones(1)
        if self._has_digits:
            magnitude = values.abs()
            for decade, start in enumerate(self.decade_starts.split(1, dim=-2)):
                resolution = resolution + 9 * 10**decade * (magnitude > start - 0.5).float()
        return resolution


def _fit_upper_bound(values: np.ndarray, median_step: float, class_masks: Sequence[np.ndarray]) -> float:
    """A wide logistic exceeds a saturation level, such as a rated power, far more often than readings do."""
    tail_length = values.max() - np.quantile(values, TAIL_QUANTILE)
    if tail_length > SATURATION_STEPS * median_step:
        return float(values.max() + tail_length)
    # What is an outlier among all the rows may be typical of a rare class.
    groups = [values, *(values[mask] for mask in class_masks)]
    return max(float(np.quantile(group, SATURATION_QUANTILE, method="higher")) for group in groups)


def _fit_range(
    column: QuantizedColumn,
    values: np.ndarray,
    median_step: float,
    rules: Sequence[Rule],
    class_masks: Sequence[np.ndarray],
) -> tuple[float, float]:
    """Return the lowest and highest value to sample. An open tail gets a margin, since faults are peaks."""
    if column.levels or column.period:
        first = -(column.period // 2)
        return first, first + (len(column.levels) or column.period) - 1
    minimum, maximum = values.min(), values.max()
    if column.role != "channel":  # a condition stays within what can be requested
        return minimum, maximum
    low, high = (sign * _fit_upper_bound(sign * values, median_step, class_masks) for sign in (-1, 1))
    rules = [rule for rule in rules if rule.channel == column.name]
    if any((isinstance(r, Meter) and r.rate) or (isinstance(r, Function) and not r.knots) for r in rules):
        low, high = low - (maximum - minimum), high + (maximum - minimum)  # its formula keeps it in range
    rules = [rule for rule in rules if not rule.is_scoped]
    if column.initial_totals:
        min_increments = [int(rule.strict) for rule in rules if isinstance(rule, Meter)]
        return max([math.floor(low), min(minimum, 0), *min_increments]), math.ceil(high)
    # A reading that never changed its sign keeps it.
    zero = -column.origin / column.step
    low = max(low, zero) if minimum >= zero - 0.5 else low
    high = min(high, zero) if maximum <= zero + 0.5 else high
    for rule in rules:
        if isinstance(rule, Limits):
            low = low if rule.low is None else max(low, (rule.low - column.origin) / column.step)
            high = high if rule.high is None else min(high, (rule.high - column.origin) / column.step)
    return math.ceil(low - 0.01) if column.blank is None else column.blank, math.floor(high + 0.01)
