"""Evaluate every column's location and scale. The networks model only the residuals about them."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.bundle.moments import (
    CATEGORICAL_SOURCES,
    MAX_LOG_SCALE,
    MIN_LOG_SCALE,
    MomentAxis,
    MomentTerm,
)
from tsdiff_runtime.dates import SECONDS_PER_DAY
from tsdiff_runtime.engines.autoregressive.class_effects import ClassEffects
from tsdiff_runtime.engines.autoregressive.quantization import Quantizer
from tsdiff_runtime.engines.autoregressive.time_features import RowTimes

SECONDS_PER_YEAR = 365.2425 * SECONDS_PER_DAY
DECISIVE_LOG_RATIO = 10.0  # of two classes' likelihoods; high, since channels are taken as independent


class Covariates(NamedTuple):
    """What the moments depend on. The arrays' leading axes broadcast against each other."""

    conditions: np.ndarray  # (..., row, condition)
    ages: np.ndarray  # (..., row, condition): rows since the class began
    times: RowTimes
    quantized: np.ndarray | None = None  # (..., row, column), for the classes that are drawn row by row

    def select_rows(self, rows: np.ndarray) -> "Covariates":
        """Return the `rows` of covariates whose arrays all have one leading axis, of the same length."""
        assert self.quantized is not None
        times = RowTimes(*(array[rows] for array in self.times))
        return Covariates(self.conditions[rows], self.ages[rows], times, self.quantized[rows])

    def get_values(self, axis: MomentAxis) -> np.ndarray:
        """Return the (..., row) coordinates along `axis`."""
        match axis.source:
            case "class" | "number":
                return self.conditions[..., axis.index]
            case "age":
                return self.ages[..., axis.index]
            case "drawn_class":
                assert self.quantized is not None
                return self.quantized[..., axis.index]
            case "course":
                return self.times.position / np.maximum(self.times.duration - 1, 1)
            case "duration":
                return self.times.duration
            case "season":
                return self.times.local_seconds / SECONDS_PER_YEAR % 1
            case "day":
                return self.times.local_seconds / SECONDS_PER_DAY % 1


class RowMoments(NamedTuple):
    """(..., row, column) float32 arrays in quantized units."""

    location: np.ndarray
    scale: np.ndarray

    def standardize(self, quantized: np.ndarray) -> np.ndarray:
        return (quantized - self.location) / self.scale


def iter_table_weights(
    axes: Sequence[MomentAxis], covariates: Covariates
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (..., row) indices into a term's table and their weights, for every corner of a cell."""
    for corner in product(*(_locate_on_axis(axis, covariates.get_values(axis)) for axis in axes)):
        indices, weights = np.zeros(1, np.intp), np.ones(1, np.float32)
        for axis, (axis_indices, axis_weights) in zip(axes, corner, strict=True):
            indices, weights = indices * len(axis.knots) + axis_indices, weights * axis_weights
        yield indices, weights


class MomentTables:
    """Without terms, the moments are the columns' pooled means and standard deviations."""

    def __init__(self, metadata: ModelMetadata) -> None:
        assert metadata.plant is not None
        model, quantizer = metadata.plant.moments, Quantizer(metadata)
        self._pooled, self.class_effects = (
            RowMoments(quantizer.mean, quantizer.deviation),
            ClassEffects(metadata),
        )
        self._terms, self._untimed_terms = map(_list_steady_tables, (model.terms, model.untimed_terms))
        self._columns, self._uses_time = quantizer.columns, model.uses_time
        self.uses_age = any(axis.source == "age" for axis in model.axes)

    def evaluate(self, covariates: Covariates) -> RowMoments:
        """Return the moments, which broadcast to all rows, before any class that is drawn row by row."""
        if not self._terms:
            return self._pooled
        (mean, deviation), is_timed = (
            self._pooled,
            covariates.times.is_known[..., None] | (not self._uses_time),
        )
        total = self._sum_terms(self._terms, covariates) if is_timed.any() else np.float32(0)
        if not is_timed.all():
            total = np.where(is_timed, total, self._sum_terms(self._untimed_terms, covariates))
        location, log_scale = np.split(np.asarray(total), 2, axis=-1)
        scale = np.exp(log_scale.clip(MIN_LOG_SCALE, MAX_LOG_SCALE))
        return RowMoments(mean + deviation * location, deviation * scale)

    def evaluate_rows(self, covariates: Covariates) -> RowMoments:
        """Return the moments of every value in `covariates.quantized`, given the classes drawn on its row."""
        quantized = covariates.quantized
        assert quantized is not None
        moments = self.add_drawn_classes(self.evaluate(covariates), quantized)
        return RowMoments(*(np.broadcast_to(array, quantized.shape) for array in moments))

    def add_drawn_classes(self, moments: RowMoments, quantized: np.ndarray) -> RowMoments:
        """Return `moments` given the classes in (..., row, column) `quantized`. NaN has no effect."""
        if self.class_effects.is_empty:
            return moments
        offsets, factors = self.class_effects.compute_effects(quantized)
        return RowMoments(moments.location + offsets, moments.scale * factors)

    def infer_drawn_classes(self, moments: RowMoments, observed: np.ndarray) -> np.ndarray:
        """Return (..., row, column) `observed` values, with the missing classes that their rows determine.

        The residuals no longer show a class that shifts the location, so the networks could not infer it.
        """
        if self.class_effects.is_empty:
            return observed
        for index in self.class_effects.first_levels:
            if not (is_missing := np.isnan(observed[..., index]) & ~np.isnan(observed).all(axis=-1)).any():
                continue
            observed, losses = observed.copy(), []
            rows = observed[is_missing]
            selected = RowMoments(*(np.broadcast_to(x, observed.shape)[is_missing] for x in moments))
            for level in range(len(self._columns[index].levels)):
                rows[:, index] = level
                candidate = self.add_drawn_classes(selected, rows)
                terms = candidate.standardize(rows) ** 2 / 2 + np.log(candidate.scale)
                losses.append(np.nansum(terms[:, index + 1 :], axis=1))
            best, second = np.sort([*losses, np.full(len(rows), np.inf)], axis=0)[:2]
            classes = np.where(second - best > DECISIVE_LOG_RATIO, np.argmin(losses, axis=0), np.nan)
            observed[..., index][is_missing] = classes
        return observed

    def _sum_terms(
        self, terms: Sequence[tuple[Sequence[MomentAxis], np.ndarray]], covariates: Covariates
    ) -> np.ndarray:
        """A matrix product's rounding would depend on a result's position in its group, so none is used."""
        total = np.zeros((1, 2 * len(self._pooled.location)), np.float32)
        for axes, table in terms:
            for indices, weights in iter_table_weights(axes, covariates):
                total = total + table.take(indices, axis=0) * weights[..., None]
        return total


def _list_steady_tables(terms: Sequence[MomentTerm]) -> list[tuple[Sequence[MomentAxis], np.ndarray]]:
    return [(term.axes, np.array(term.table, np.float32)) for term in terms if not term.is_drawn]


def _locate_on_axis(axis: MomentAxis, values: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the indices and the weights of the knots next to `values`. NaN is taken as 0."""
    knots, values = axis.knots, np.nan_to_num(values)
    if axis.source in CATEGORICAL_SOURCES:
        return [(values.astype(np.intp).clip(0, len(knots) - 1), np.ones(1, np.float32))]
    if len(knots) == 2:
        positions = (values - knots[0]) / (knots[1] - knots[0])
    else:
        positions = np.interp(values, knots, np.arange(len(knots)))
    indices = positions.astype(np.intp).clip(0, len(knots) - 2)
    fractions = (positions - indices).astype(np.float32)
    return [(indices, 1 - fractions), (indices + 1, fractions)]
