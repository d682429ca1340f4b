"""Adaptive importance sampling of a unit's remaining life, rate of wear and age at its first observed row."""

from functools import cache
from typing import NamedTuple

import numpy as np

from tsdiff_runtime.bundle.degradation import LIKELIHOOD_POWERS, DegradationModel
from tsdiff_runtime.prognosis.likelihood import LogLikelihood

ADAPTATION_ROUNDS, ADAPTATION_SIZE, GRID_CELLS = 2, 48, 12
UNIFORM_WEIGHT = 0.15  # of the previous proposal in the next, so that the posterior's tails stay covered
LATTICE_STRIDES = (0.6180339887498949, 0.4142135623730951)  # of a low-discrepancy sequence
MAX_LIFE_MULTIPLE = 10  # of the median lifetime or the history, whichever is longer
MAX_RATE_SCORE = 3.5
# The prior probability that a history's first row has an unknown age. It decays with the history's length.
MIN_UNKNOWN_START, MAX_UNKNOWN_START, UNKNOWN_START_DECAY = 0.02, 0.9, 0.1  # the last in lifetimes


class LifeSamples(NamedTuple):
    """(sample,) arrays in rows, with importance weights."""

    remaining_rows: np.ndarray  # after the history's last row
    lifetimes: np.ndarray
    decline_rows: np.ndarray  # in which hi goes from 1 to 0
    tempered_weights: np.ndarray  # (power, sample): normalized for each of `LIKELIHOOD_POWERS`
    weights: np.ndarray  # their mixture


class UnitEvidence(NamedTuple):
    row_count: int
    start_age: float  # the presumed rows of life before row 0
    features: np.ndarray  # (feature,) standardized means over the history; NaN where missing
    log_likelihood: LogLikelihood


def sample_lives(model: DegradationModel, evidence: UnitEvidence, sample_count: int) -> LifeSamples:
    """Return weighted samples of the posterior, which are a deterministic function of the arguments.

    Half of them have the presumed start, and half an unknown one. Each half's proposal is a product of
    piecewise-uniform densities on the unit cube, as in Lepage's VEGAS algorithm.
    """
    density, knots = _LifeDensity(model, evidence), np.linspace(0, 1, GRID_CELLS + 1)
    grids = np.tile(knots, (3, 2, 1))  # (axis, half, knot)
    adapted = [(0, 0), (0, 1), (2, 1)] + [(1, 0), (1, 1)] * bool(model.lifetime.decline_scale)

    def draw_samples(count: int) -> LifeSamples:
        cells, fractions = np.divmod(_build_lattice(count)[:, None] * GRID_CELLS, 1)
        lower, widths = (np.take_along_axis(a, cells.astype(np.intp), 2) for a in (grids, np.diff(grids)))
        return density.evaluate((lower + fractions * widths).reshape(3, -1), widths.prod(axis=0).ravel())

    for _ in range(ADAPTATION_ROUNDS):
        weights = draw_samples(ADAPTATION_SIZE).weights.reshape(2, -1)
        for axis, half in adapted:
            ordered = weights[half, _build_lattice(ADAPTATION_SIZE)[axis].argsort()]
            masses = np.convolve(np.sqrt(ordered + 1e-300), (1, 2, 1), "same")
            masses = np.append(0, masses / masses.sum() + UNIFORM_WEIGHT / len(masses)).cumsum()
            quantiles = np.interp(knots * masses[-1], masses, np.linspace(0, 1, len(masses)))
            grids[axis, half] = np.interp(quantiles, knots, grids[axis, half])
    return draw_samples(sample_count // 2)


@cache
def _build_lattice(count: int) -> np.ndarray:
    """Return (3, count) evenly spread points in the unit cube."""
    indices = np.arange(count) + 0.5
    return np.vstack([indices / count, np.outer(LATTICE_STRIDES, indices) % 1])


class _LifeDensity:
    """The posterior over the unit cube, whose axes are the remaining life, the rate of wear and the start."""

    def __init__(self, model: DegradationModel, evidence: UnitEvidence) -> None:
        self._model, self._evidence, prior = model, evidence, model.lifetime
        self._row_count, self._location, self._scale = max(evidence.row_count, 1), prior.location, prior.scale
        if prior.feature_weights:
            weights, is_known = np.array(prior.feature_weights), np.isfinite(evidence.features)
            self._location += float(
                np.nansum((evidence.features - prior.feature_centre) * weights).clip(-5, 5)
            )
            self._scale = prior.scale if weights[~is_known].any() else prior.residual_scale
        median = np.exp(self._location)
        self._resolution = 0.05 * min(median, np.exp(prior.decline_location))
        self._log_range = np.log1p(MAX_LIFE_MULTIPLE * max(median, self._row_count) / self._resolution)
        decay = np.exp(-self._row_count / (UNKNOWN_START_DECAY * median))
        self._unknown_start = max(MAX_UNKNOWN_START * decay, MIN_UNKNOWN_START)

    def evaluate(self, points: np.ndarray, volumes: np.ndarray) -> LifeSamples:
        """`points` is (3, sample), with the presumed start in its first half. `volumes` is (sample,)."""
        model, prior, evidence = self._model, self._model.lifetime, self._evidence
        is_presumed = np.arange(len(volumes)) < len(volumes) // 2
        rate_scores = MAX_RATE_SCORE * (2 * points[1] - 1) * bool(prior.decline_scale)
        log_rates = prior.decline_scale * rate_scores
        later_fractions = np.where(is_presumed, 1, points[2])  # of the life, from row 0 on
        # The first axis is in units of the time scale, so that the readings leave it independent of the rest.
        resolutions = self._resolution * np.exp(log_rates) / later_fractions**model.time_scale_exponent
        remaining_rows = resolutions * np.expm1(self._log_range * points[0])
        later_rows = self._row_count + remaining_rows + is_presumed * evidence.start_age
        log_lifetimes, freedom = np.log(later_rows / later_fractions), prior.degrees_of_freedom
        scores = (log_lifetimes - self._location) / self._scale
        log_prior = -(freedom + 1) / 2 * np.log1p(scores**2 / freedom) - rate_scores**2 / 2
        start_probabilities = np.where(is_presumed, 1 - self._unknown_start, self._unknown_start)
        log_prior += np.log(start_probabilities * volumes * (remaining_rows + resolutions) / later_rows)
        log_ratios = log_lifetimes - prior.location
        time_scales = model.time_scale * np.exp(model.time_scale_exponent * log_ratios + log_rates)
        log_likelihoods = evidence.log_likelihood(remaining_rows, time_scales, log_ratios / prior.scale)
        log_weights = log_prior + np.outer(LIKELIHOOD_POWERS, log_likelihoods)
        weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        return LifeSamples(
            remaining_rows,
            np.exp(log_lifetimes),
            np.exp(prior.decline_location + prior.decline_slope * log_ratios + log_rates),
            weights,
            model.power_weights @ weights / sum(model.power_weights),
        )
