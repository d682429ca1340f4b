"""Choose the terms of a plant's conditional moments, and fit them."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import combinations, product

import numpy as np
from msgspec import structs

from tsdiff_edge.batches.plant_rows import PlantRows
from tsdiff_edge.estimators.moments import TermPrior, fit_moment_terms
from tsdiff_edge.recipes.latent_regimes import update_plant
from tsdiff_runtime.bundle.moments import TIME_SOURCES, AxisSource, MomentAxis, MomentModel, MomentTerm
from tsdiff_runtime.dates import SECONDS_PER_DAY
from tsdiff_runtime.design_matrix import evaluate_spline_basis
from tsdiff_runtime.engines.autoregressive.moments import SECONDS_PER_YEAR, Covariates, MomentTables
from tsdiff_runtime.engines.autoregressive.quantization import Quantizer
from tsdiff_runtime.engines.autoregressive.time_features import RowTimes

NUMBER_KNOTS, AGE_KNOTS, COURSE_KNOTS, SEASON_KNOTS, DAY_KNOTS = 13, 15, 96, 24, 48
DAY_PROFILES = 3
SEASON_HARMONICS = 2  # more would replay the weather of the training year
MIN_SEASON_PARTS = 18  # of the year's SEASON_KNOTS parts, that must have rows
MIN_SEASON_GAIN = 0.05  # nats per reading of some column: about a tenth of its variance
MIN_COURSE_BATCHES = 6  # the mean of fewer is nearly a copy
PRODUCT_COEFFICIENTS = 160  # at most, in the product of a batch's course and a condition
# Fitting takes time in proportion to columns × coefficients³. Terms beyond either limit are left out.
MAX_FIT_COST, MAX_TABLE_VALUES = 2e9, 2**18
MIN_SCALE_FRACTION, MIN_SCALE_STEPS = 0.005, 0.5  # of the pooled standard deviation; in quantized units
RESIDUAL_MARGIN, MIN_RESIDUAL_LIMIT = 1.15, 3.0  # times the largest real residual; in scales


def fit_moments(rows: PlantRows) -> MomentModel:
    """Return the moments of `rows`, which have no terms if there are no conditions and no seasons."""
    if not (model := _fit_terms(rows)).terms:
        return model
    tables = MomentTables(update_plant(rows.metadata, moments=model))
    residuals = [
        np.abs(tables.evaluate_rows(covariates).standardize(rows.quantized)).max(axis=0)
        for covariates in (rows.covariates, rows.covariates._replace(times=RowTimes()))
    ]
    limits = np.maximum(RESIDUAL_MARGIN * np.maximum(*residuals, dtype=np.float64), MIN_RESIDUAL_LIMIT)
    return structs.replace(model, max_residuals=tuple(limits.round(1).tolist()))


def _fit_terms(rows: PlantRows) -> MomentModel:
    quantizer = Quantizer(rows.metadata)
    values = (rows.quantized - quantizer.mean).astype(np.float64) / quantizer.deviation
    is_channel = np.array([column.role == "channel" and not column.period for column in quantizer.columns])
    priors = _select_within_limits(
        list(_TermChooser(rows, values, is_channel).iter_priors()), len(is_channel)
    )
    min_scales = (MIN_SCALE_STEPS / quantizer.deviation).clip(MIN_SCALE_FRACTION, 1)
    episode_rows, is_timed = rows.count_episode_rows(), rows.covariates.times.is_known

    def fit_terms(excluded: Collection[str], is_used: np.ndarray) -> tuple[MomentTerm, ...]:
        selected = [prior for prior in priors if not any(axis.source in excluded for axis in prior.axes)]
        if len(selected) < 2:
            return ()
        covariates = rows.covariates.select_rows(is_used)
        terms = fit_moment_terms(selected, covariates, values[is_used], min_scales, episode_rows[is_used])
        return terms if any(term.axes for term in terms) else ()

    def compute_losses(terms: tuple[MomentTerm, ...]) -> np.ndarray:
        """Return the (column,) mean Gaussian negative log-likelihoods of the timed rows, up to a constant."""
        moments = replace(
            rows, metadata=update_plant(rows.metadata, moments=MomentModel(terms, terms))
        ).moments
        return (np.log(moments.scale) + moments.standardize(rows.quantized) ** 2 / 2)[is_timed].mean(axis=0)

    untimed_terms = fit_terms(TIME_SOURCES, np.ones(len(rows), bool))
    sources = {axis.source for prior in priors for axis in prior.axes}
    if "season" in sources:
        gains = compute_losses(untimed_terms) - compute_losses(fit_terms(["day"], is_timed))
        if gains.max() < MIN_SEASON_GAIN:
            return MomentModel(untimed_terms)
    model = MomentModel(fit_terms((), is_timed) if sources & {*TIME_SOURCES} else (), untimed_terms)
    return model if model.uses_time else MomentModel(untimed_terms)


class _TermChooser:
    def __init__(self, rows: PlantRows, values: np.ndarray, is_channel: np.ndarray) -> None:
        self._rows, self._values, self._is_channel = rows, values, is_channel
        self._covariates: Covariates = rows.covariates

    def iter_priors(self) -> Iterator[TermPrior]:
        """Yield the constant, and then the other terms from the most important to the least."""
        metadata = self._rows.metadata
        assert metadata.plant is not None
        steady = [
            (index, condition)
            for index, condition in enumerate(metadata.schema.conditions)
            if condition.name not in metadata.plant.varying_conditions
            and np.ptp(self._covariates.conditions[:, index])
        ]
        classes = [self._build_class("class", i, len(c.classes)) for i, c in steady if c.classes]
        lines = [self._build_line("number", index) for index, condition in steady if not condition.classes]
        splines = [spline for line in lines if (spline := self._build_spline(line.axes[0].index))]
        drawn = [
            self._build_drawn_class(index, len(column.levels))
            for index, column in enumerate(metadata.plant.columns)
            if column.role != "channel" and len(column.levels) > 1
        ]
        yield TermPrior((), np.ones((1, 1)), np.zeros(1, np.intp), self._is_channel)
        yield from (*classes, *lines, *(prior for prior in drawn if prior.column_mask.any()), *splines)

        # A random time of day, or position in a batch, would often contradict a requested state.
        has_states = any(column.role != "channel" for column in metadata.plant.columns)
        if self._spans_year():
            season = self._build_cycle("season", SEASON_KNOTS, SEASON_HARMONICS)
            yield season
            knot_count = min(DAY_KNOTS, round(SECONDS_PER_DAY * (metadata.schema.sample_rate or 0)))
            if knot_count > 2 and not has_states:
                day = self._build_day(knot_count)
                yield from (day, _multiply(season, day))
        elif steady and not has_states and (self._covariates.times.position == 0).sum() >= MIN_COURSE_BATCHES:
            course = self._build_course(COURSE_KNOTS)
            duration = [self._build_line("duration")] if np.ptp(self._covariates.times.duration) else []
            yield from (course, *duration)
            for factor in (*lines, *duration, *classes, *splines):
                yield _multiply(factor, self._build_course(PRODUCT_COEFFICIENTS // len(factor.groups)))
        for prior in classes:
            if (age := self._build_age(prior.axes[0].index)) is not None:
                yield _multiply(prior, age)
        for first, second in (*product(classes, lines), *combinations(classes, 2), *combinations(lines, 2)):
            yield _multiply(first, second)

    def _build_class(self, source: AxisSource, index: int, class_count: int) -> TermPrior:
        """Every class is a change to the normal one, or else to the most frequent, with its own variance."""
        axis = MomentAxis(source, tuple(map(float, range(class_count))), index)
        reference = self._get_normal_class(index) if source == "class" else None
        if reference is None:
            reference = int(np.bincount(self._covariates.get_values(axis).astype(np.intp)).argmax())
        basis = np.delete(np.eye(class_count), reference, axis=1)
        return TermPrior((axis,), basis, np.arange(class_count - 1), self._is_channel)

    def _build_drawn_class(self, index: int, class_count: int) -> TermPrior:
        """The term applies only to the columns that jump when the class changes.

        One that follows with a lag, such as a temperature, would have the jump in its residual instead.
        """
        prior, levels = self._build_class("drawn_class", index, class_count), self._rows.quantized[:, index]
        levels = levels.astype(np.intp)
        one_hot = np.eye(class_count)[levels]
        means = one_hot.T @ self._values / one_hot.sum(axis=0).clip(min=1)[:, None]
        changes = np.flatnonzero((np.diff(levels) != 0) & (self._rows.position[1:] > 0)) + 1
        steps = self._values[changes] - self._values[changes - 1]
        residuals = steps - (means[levels[changes]] - means[levels[changes - 1]])
        return prior._replace(column_mask=self._is_channel & ((residuals**2).sum(0) < (steps**2).sum(0) / 2))

    def _build_line(self, source: AxisSource, index: int = 0) -> TermPrior:
        values = self._covariates.get_values(MomentAxis(source, (0, 1), index))
        axis = MomentAxis(source, (float(values.min()), float(values.max())), index)
        return TermPrior((axis,), np.array([[-1.0], [1.0]]), np.zeros(1, np.intp), self._is_channel)

    def _build_spline(self, index: int) -> TermPrior | None:
        """Knots lie at a setting's levels, or are denser towards the ends, where wear is steepest."""
        knots = np.unique(self._covariates.conditions[:, index]).astype(np.float64)
        if len(knots) > NUMBER_KNOTS:
            knots = knots[0] + np.ptp(knots) * (1 - np.cos(np.linspace(0, np.pi, NUMBER_KNOTS))) / 2
        if len(knots) < 3:
            return None
        basis = evaluate_spline_basis(np.linspace(0, 1, len(knots)), len(knots) - 2)
        axis = MomentAxis("number", tuple(knots.tolist()), index)
        return TermPrior((axis,), basis, np.zeros(len(knots) - 2, np.intp), self._is_channel)

    def _build_age(self, index: int) -> TermPrior | None:
        """Return a random walk from a fault's onset, with knots that are denser near it."""
        if (normal_class := self._get_normal_class(index)) is None:
            return None
        is_fault = self._covariates.conditions[:, index] != normal_class
        if (max_age := self._covariates.ages[is_fault, index].max()) < AGE_KNOTS:
            return None
        exponent = math.log(max_age / 2) / math.log(AGE_KNOTS - 1)
        knots = np.unique((max_age * np.linspace(0, 1, AGE_KNOTS) ** max(exponent, 1)).round())
        orders = np.arange(len(knots) - 1) + 0.5
        basis = np.sin(np.pi * np.outer(np.linspace(0, 1, len(knots)), orders)) / orders
        axis = MomentAxis("age", tuple(knots.tolist()), index)
        # The scale only rises or falls. With more freedom it would trace the swings of a single episode.
        return TermPrior((axis,), basis, np.zeros(len(orders), np.intp), self._is_channel, orders < 1)

    def _build_course(self, max_knots: int) -> TermPrior:
        """Return a random walk from the start of a batch to its end."""
        knot_count = max(int(min(np.median(self._covariates.times.duration), max_knots, COURSE_KNOTS)), 3)
        knots, orders = np.linspace(0, 1, knot_count), np.arange(1, knot_count)
        axis = MomentAxis("course", tuple(knots.tolist()))
        basis = np.cos(np.pi * np.outer(knots, orders)) / orders
        return TermPrior((axis,), basis, np.zeros(len(orders), np.intp), self._is_channel)

    def _build_cycle(self, source: AxisSource, knot_count: int, harmonic_count: int) -> TermPrior:
        knots, orders = np.linspace(0, 1, knot_count + 1), np.arange(1, harmonic_count + 1).repeat(2)
        phases = 2 * np.pi * np.outer(knots, orders) + np.pi / 2 * (np.arange(len(orders)) % 2)
        axis = MomentAxis(source, tuple(knots.tolist()))
        return TermPrior((axis,), np.cos(phases) / orders, orders - 1, self._is_channel)

    def _build_day(self, knot_count: int) -> TermPrior:
        """Return a periodic random walk, and the columns' main daily profiles of the standard deviation.

        A season mostly changes a column at the hours when it varies, and leaves the night alone.
        """
        cycle = self._build_cycle("day", knot_count, knot_count // 2)
        fractions = self._covariates.get_values(cycle.axes[0])
        is_timed = ~np.isnan(fractions)
        knots, values = np.rint(fractions[is_timed] * knot_count) % knot_count, self._values[is_timed]
        deviations = np.zeros((knot_count, values.shape[1]))
        for knot in np.unique(knots):
            deviations[int(knot)] = values[knots == knot].std(axis=0)
        left, singular_values, _ = np.linalg.svd(deviations, full_matrices=False)
        profiles = (left * singular_values)[[*range(knot_count), 0], :DAY_PROFILES]
        groups = np.append(0 * cycle.groups, 1 + np.arange(profiles.shape[1]))
        return cycle._replace(basis=np.hstack([cycle.basis, profiles]), groups=groups)

    def _get_normal_class(self, index: int) -> int | None:
        condition = self._rows.metadata.schema.conditions[index]
        return condition.classes.index(condition.normal_class) if condition.normal_class else None

    def _spans_year(self) -> bool:
        seconds = self._covariates.times.local_seconds
        parts = seconds[~np.isnan(seconds)] / SECONDS_PER_YEAR % 1 * SEASON_KNOTS // 1
        return len(np.unique(parts)) >= MIN_SEASON_PARTS


def _multiply(first: TermPrior, second: TermPrior) -> TermPrior:
    """Return the tensor product of two terms with one axis each."""
    groups = (first.groups[:, None] * (second.groups.max() + 1) + second.groups).ravel()
    scale_mask = None if second.scale_mask is None else np.tile(second.scale_mask, len(first.groups))
    basis = np.kron(first.basis, second.basis)
    return TermPrior((*first.axes, *second.axes), basis, groups, first.column_mask, scale_mask)


def _select_within_limits(priors: list[TermPrior], column_count: int) -> list[TermPrior]:
    selected, size = [], np.zeros(2)
    limits = MAX_TABLE_VALUES / (2 * column_count), (MAX_FIT_COST / column_count) ** (1 / 3)
    for prior in priors:
        if (size + prior.basis.shape <= limits).all():
            selected.append(prior)
            size += prior.basis.shape
    return selected
