"""Draw the lives that a real recording can belong to, for its forecasts and imputations."""

from collections.abc import Sequence

import numpy as np

from tsdiff_runtime.bundle.degradation import DegradationModel
from tsdiff_runtime.bundle.metadata import Schema
from tsdiff_runtime.draws import sample_indices
from tsdiff_runtime.observed import ObservedRecording
from tsdiff_runtime.prognosis.filter import DegradationFilter
from tsdiff_runtime.schedules import InferredLife, Lifetime

SAMPLE_COUNT = 2048
MIN_DECLINE_DEVIATIONS = 4.0  # of a listed hi's total decline, in deviations of its steps, to give its rate
MIN_REPAIR_RISE = 0.5


class LifePosterior:
    """The degradation model's posterior, constrained by any hi that the file or the request gives."""

    def __init__(
        self, model: DegradationModel, schema: Schema, recording: ObservedRecording, listed_hi: np.ndarray
    ) -> None:
        """`listed_hi` is (row,), with NaN where unknown. Rows before a repair that it shows are ignored."""
        repairs = np.flatnonzero(np.diff(listed_hi) > MIN_REPAIR_RISE)
        rows = slice(repairs[-1] + 1 if len(repairs) else 0, None)
        tracker = DegradationFilter(model, schema, None if len(repairs) else recording)
        tracker.update(recording.values[rows], recording.conditions[rows], recording.regimes[rows])
        remaining_rows, lifetimes, decline_rows, _, weights = tracker.sample_posterior(SAMPLE_COUNT)
        ages, last_hi = lifetimes - remaining_rows, listed_hi[-1]
        if measured_rows := _measure_decline_rows(listed_hi[rows]):
            decline_rows = np.full(len(weights), measured_rows)
        if last_hi < 1:
            remaining_rows = last_hi * decline_rows
        elif last_hi >= 1:
            remaining_rows = np.maximum(remaining_rows, decline_rows)
        order = remaining_rows.argsort(kind="stable")
        self._lives = np.column_stack([ages + remaining_rows, decline_rows, remaining_rows])[order]
        self._cumulative_weights = weights[order].cumsum()[None]

    def get_quantiles(self, fractions: Sequence[float] | np.ndarray) -> list[InferredLife]:
        """Return the lives at these `fractions` of the posterior, in order of their remaining rows."""
        lives = self._lives[sample_indices(self._cumulative_weights, np.asarray(fractions))].tolist()
        return [
            InferredLife(Lifetime(max(round(row_count), 2), max(decline_rows, 1)), remaining_rows)
            for row_count, decline_rows, remaining_rows in lives
        ]


def _measure_decline_rows(hi: np.ndarray) -> float | None:
    """Return the rows in which the (row,) `hi` would go from 1 to 0, or None unless it clearly declines."""
    rows = np.flatnonzero((hi > 0) & (hi < 1))
    if len(rows) < 3:
        return None
    decline = float(hi[rows[0]] - hi[rows[-1]])
    is_clear = decline > MIN_DECLINE_DEVIATIONS * np.diff(hi[rows]).std()
    return float(rows[-1] - rows[0]) / decline if is_clear else None
