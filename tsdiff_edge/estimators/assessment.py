"""Fit and calibrate the model that `assess` uses. docs/method/assessment.md explains it.

Every training row is scored by a mixture that was fitted without it. That gives about ten times as many
held-out windows as the validation rows would, and leaves those as an independent check.
"""

from typing import NamedTuple

import numpy as np

from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.rows import concatenate_ranges, sample_stratified_mask
from tsdiff_edge.data.split import MIN_UNITS
from tsdiff_edge.estimators.frame_mixture import find_component_labels, fit_mixture
from tsdiff_runtime.assessment.drift import estimate_persistence
from tsdiff_runtime.assessment.features import FrameEncoder
from tsdiff_runtime.assessment.model import (
    MIN_SCALE,
    STATISTIC_NAMES,
    AssessmentModel,
    CalibratedDensity,
    FrameMixture,
    ScoreDistribution,
    StatisticRanges,
)
from tsdiff_runtime.assessment.statistics import (
    FrameScorer,
    WindowStatistics,
    compute_distances,
    stack_variables,
    standardize_features,
    summarize_windows,
)
from tsdiff_runtime.bundle.metadata import HI, ModelMetadata
from tsdiff_runtime.bundle.privacy import MAX_DISCRETE_VALUES

MIN_WINDOWS = 4  # of training rows, without overlap
MAX_WINDOWS, MAX_FEATURE_VALUES = 4096, 2**21  # larger data is sampled
MAX_SPAN_WINDOWS = 64  # in one sampled span
FOLD_COUNT, BLOCKS_PER_FOLD = 5, 2
MIN_WEARING_UNITS = 3  # from which whole lives are held out, since a model with wear assesses other units
OVERLAP = 4  # held-out windows that start within one window's length
RANGE_FOLD_COUNT, RANGE_BLOCK_WINDOWS = 8, 16
TAIL_FRACTION = 0.02  # of the windows, whose mean distance from the median is a statistic's scale
SCALE_FLOOR = 0.02
MAX_STEP = 0.3  # in standard deviations: the coarsest resolution that counts as noise
KNOT_COUNT = 96
TAIL_INDEX_FRACTION, TAIL_INDEX_RANGE = 0.05, (1.5, 8.0)


class _TrainingFrames(NamedTuple):
    current: np.ndarray  # (column, frame), standardized
    covariates: np.ndarray  # (covariate, frame)
    previous: np.ndarray  # as `current`; NaN on a span's first frame
    steps: np.ndarray  # (column,) the resolution of `current`
    folds: np.ndarray  # (frame,)
    bounds: np.ndarray  # (span + 1,) frames


def fit_assessment_model(
    data: Recordings, training_mask: np.ndarray, metadata: ModelMetadata
) -> AssessmentModel | None:
    """Return the model of the rows in `training_mask`, or None if they hold fewer than `MIN_WINDOWS`."""
    encoder = FrameEncoder(metadata)
    spans = _choose_spans(data, training_mask, encoder)
    bounds = np.cumsum([0, *((span.stop - span.start) // encoder.frame_rows for span in spans)])
    if (window_count := int((np.diff(bounds) // encoder.window_frames).sum())) < MIN_WINDOWS:
        return None
    features = np.concatenate([encoder.encode_values(data.values[span]) for span in spans])
    covariates = np.concatenate([encoder.encode_conditions(data.conditions[span]) for span in spans])
    rows = np.concatenate([encoder.select_last_rows(np.arange(span.start, span.stop)) for span in spans])
    regimes = np.zeros(len(rows), np.intp) if data.regimes is None else data.regimes[rows]
    locations, scales = _fit_standardization(features, regimes, len(data.schema.regimes) or 1)
    current = standardize_features(features, locations, scales)
    previous = np.roll(current, 1, axis=1)
    previous[:, bounds[:-1]] = np.nan
    steps = _find_steps(features.T) / scales.max(axis=0)
    frames = _TrainingFrames(current, covariates.T, previous, steps, _assign_folds(data, rows), bounds)
    marginal, persistence = _fit_density(frames._replace(covariates=frames.covariates[:0]), encoder)
    conditional, conditional_persistence = _fit_density(frames, encoder) if covariates.size else (None, 1.0)
    return AssessmentModel(
        locations, scales, marginal, conditional, window_count, max(persistence, conditional_persistence)
    )


def _choose_spans(data: Recordings, row_mask: np.ndarray, encoder: FrameEncoder) -> list[slice]:
    """Return spans of at least a window's rows: all of `row_mask`, or a sample that has every class."""
    window_rows = encoder.window_rows
    starts, stops = data.find_spans(row_mask)
    max_windows = MAX_FEATURE_VALUES // (encoder.column_count * encoder.window_frames)
    max_rows = window_rows * int(np.clip(max_windows, 4 * MIN_WINDOWS, MAX_WINDOWS))
    is_sampled = (stops - starts).sum() > max_rows
    span_rows = min(MAX_SPAN_WINDOWS * window_rows, max_rows // 16) if is_sampled else len(row_mask)
    spans = [
        slice(first, min(first + span_rows, stop))
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)
        for first in range(start, stop - window_rows + 1, span_rows)
    ]
    if not (is_sampled and spans):
        return spans
    count = len(spans) * max_rows // sum(span.stop - span.start for span in spans)
    groups = data.get_class_groups(np.array([span.stop - 1 for span in spans]))
    is_chosen = sample_stratified_mask(groups, count, 2, np.random.default_rng(0))
    return [spans[index] for index in np.flatnonzero(is_chosen)]


def _fit_standardization(
    features: np.ndarray, regimes: np.ndarray, regime_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 (regime, column) locations and scales. A constant's scale is a small part of it."""
    is_complete = np.isfinite(features).all(axis=1)
    masks = (is_complete & (regimes == regime) for regime in range(regime_count))
    members = [features[mask if mask.any() else is_complete] for mask in masks]
    locations = np.array([frames.mean(axis=0) for frames in members])
    deviations = np.array([(frames - frames[0]).std(axis=0) for frames in members])
    scales = np.where(deviations > 0, deviations, np.maximum(1e-3 * np.abs(locations), 1e-6))
    return locations.astype(np.float32), scales.clip(MIN_SCALE).astype(np.float32)


def _find_steps(columns: np.ndarray) -> np.ndarray:
    """Return the smallest difference between two values of each (column, frame) row; 0 for a constant."""
    differences = (np.diff(np.unique(values[np.isfinite(values)])) for values in columns)
    return np.array([steps.min() if len(steps) else 0.0 for steps in differences])


def _assign_folds(data: Recordings, rows: np.ndarray) -> np.ndarray:
    """Return a fold for each of the ascending `rows`: by unit where there are enough, else in long blocks.

    Every combination of classes and set-points is split, so that no fold is scored on one that is unknown.
    """
    conditions, names = data.conditions[rows], data.schema.condition_names
    is_discrete = [
        bool(condition.classes) or (condition.name != HI and len(np.unique(values)) <= MAX_DISCRETE_VALUES)
        for condition, values in zip(data.schema.conditions, conditions.T, strict=True)
    ]
    keys = np.column_stack([np.zeros(len(rows)), conditions[:, np.array(is_discrete, bool)]])
    strata = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
    units, folds = data.get_unit_indices(rows), np.empty(len(rows), np.intp)
    first_fold = 0
    for members in np.split(strata.argsort(kind="stable"), np.bincount(strata).cumsum()[:-1]):
        _, blocks, counts = np.unique(units[members], return_inverse=True, return_counts=True)
        if len(counts) < (MIN_WEARING_UNITS if HI in names else MIN_UNITS) or 2 * counts.max() > len(members):
            blocks = np.arange(len(members)) * min(FOLD_COUNT * BLOCKS_PER_FOLD, len(members)) // len(members)
        folds[members] = (first_fold + blocks) % FOLD_COUNT
        first_fold += blocks.max() + 1
    return folds


def _fit_density(frames: _TrainingFrames, encoder: FrameEncoder) -> tuple[CalibratedDensity, float]:
    """Return the density with its cross-validated calibration, and the persistence of its high scores."""
    arrays, covariate_steps = frames[:3], _find_steps(frames.covariates)
    mixtures = []
    fold_mixtures: dict[int, list[FrameMixture]] = {fold: [] for fold in np.unique(frames.folds).tolist()}
    for group in encoder.column_groups:
        variables = stack_variables(frames.current[group], frames.covariates, frames.previous[group]).T
        is_complete = np.isfinite(variables).all(axis=1)
        variables, folds = variables[is_complete], frames.folds[is_complete]
        steps = np.concatenate([frames.steps[group], covariate_steps, frames.steps[group]])
        noise_variances = np.minimum(steps, MAX_STEP) ** 2 / 12
        labels = find_component_labels(variables, noise_variances, folds == folds[len(folds) // 2])
        mixtures.append(fit_mixture(variables, labels, noise_variances))
        for fold, fitted in fold_mixtures.items():
            fitted.append(fit_mixture(variables[folds != fold], labels[folds != fold], noise_variances))
    terms = np.empty((len(STATISTIC_NAMES), *frames.current.shape), np.float32)
    for fold, fitted in fold_mixtures.items():
        is_held_out = frames.folds == fold
        terms[..., is_held_out] = FrameScorer(fitted, encoder).compute_terms(
            *(array[:, is_held_out] for array in arrays)
        )
    ranges, distribution, persistence = _calibrate_windows(terms, frames.bounds, encoder.window_frames)
    return CalibratedDensity(tuple(mixtures), ranges, distribution), persistence


def _calibrate_windows(
    terms: np.ndarray, bounds: np.ndarray, window_frames: int
) -> tuple[StatisticRanges, ScoreDistribution, float]:
    """Calibrate on `OVERLAP` shifted tilings of the held-out (statistic, column, frame) `terms`."""
    tilings, starts = [], []
    # The last tiling ends with each span, since a life's last rows are its most extreme.
    for offset in (
        *(np.arange(OVERLAP - 1) * window_frames // (OVERLAP - 1)),
        np.diff(bounds) % window_frames,
    ):
        first = bounds[:-1] + offset
        indices = concatenate_ranges(first, bounds[1:] - (bounds[1:] - first) % window_frames)
        if len(indices):
            tilings.append(summarize_windows(terms.take(indices, axis=-1), window_frames))
            starts.append(indices[::window_frames])
    statistics = WindowStatistics(*map(np.concatenate, zip(*tilings, strict=True)))
    # A window would widen the ranges that it is measured by, so those are cross-validated too.
    block_frames = min(RANGE_BLOCK_WINDOWS * window_frames, bounds[-1] // RANGE_FOLD_COUNT)
    folds, distances = (
        np.concatenate(starts) // block_frames % RANGE_FOLD_COUNT,
        np.empty(len(statistics.values)),
    )
    for is_held_out in (folds == fold for fold in np.unique(folds)):
        held_out = WindowStatistics(*(array[is_held_out] for array in statistics))
        distances[is_held_out] = compute_distances(held_out, _fit_ranges(statistics.values[~is_held_out]))
    window_count = len(starts[0])
    distribution = _fit_score_distribution(distances, window_count)
    persistence = estimate_persistence(distribution.compute_surprisals(distances[:window_count]))
    return _fit_ranges(statistics.values), distribution, persistence


def _fit_ranges(values: np.ndarray) -> StatisticRanges:
    """Describe the (window, statistic, column) `values` of held-out windows."""
    ordered, tail_count = np.sort(values, axis=0), max(2, int(TAIL_FRACTION * len(values)))
    medians = ordered[len(ordered) // 2]
    upper, lower = ordered[-tail_count:].mean(axis=0) - medians, medians - ordered[:tail_count].mean(axis=0)
    scales = (np.maximum(scale, 0) + SCALE_FLOOR for scale in (upper, lower))
    return StatisticRanges(*(array.astype(np.float32) for array in (medians, *scales)))


def _fit_score_distribution(distances: np.ndarray, independent_count: int) -> ScoreDistribution:
    """Return the empirical distribution, continued by a Pareto tail so that larger faults still rank."""
    descending = np.log(np.sort(distances)[::-1].clip(MIN_SCALE))
    ranks = np.unique(np.geomspace(1, len(distances), KNOT_COUNT).round().astype(np.intp))[::-1] - 1
    # Overlapping windows smooth the distribution, but do not make its largest value any rarer.
    probabilities = (ranks * independent_count / len(distances) + 0.5) / (independent_count + 0.5)
    tail_count = min(max(2 * OVERLAP, int(TAIL_INDEX_FRACTION * len(distances))), len(distances) - 1)
    hill_estimate = 1 / max(float(np.mean(descending[:tail_count] - descending[tail_count])), MIN_SCALE)
    return ScoreDistribution(
        descending[ranks].astype(np.float32),
        -np.log(probabilities).astype(np.float32),
        float(np.clip(hill_estimate, *TAIL_INDEX_RANGE)),
    )
