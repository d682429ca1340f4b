"""Infer a unit's conditions, random effects, lifetime and clusters from a real recording."""

import numpy as np

from tsdiff_runtime.bundle.metadata import HI
from tsdiff_runtime.conditions import ConditionSampler
from tsdiff_runtime.draws import RandomStream, create_rng, sample_index, sample_indices
from tsdiff_runtime.engines.base import CANDIDATE_COUNT, Posterior, Unit
from tsdiff_runtime.engines.gaussian.compat import propose_prior_lives
from tsdiff_runtime.engines.gaussian.model import compute_summaries
from tsdiff_runtime.engines.gaussian.sampler import SeriesSampler, Track, select_by_regime
from tsdiff_runtime.engines.markov import sample_regimes
from tsdiff_runtime.observed import ObservedRecording, classify_regimes
from tsdiff_runtime.prognosis.lives import LifePosterior
from tsdiff_runtime.prognosis.offsets import draw_offsets, select_offset_rows
from tsdiff_runtime.schedules import ConditionSchedule, InferredLife, OverrideSchedule, RampSchedule

WEAR_ROWS = 256  # evenly spaced over the recording, to which the random effects are fitted
LIFE_COUNT = 128  # evenly spaced quantiles of the remaining life's posterior
RECENT_TILES = 4
SUMMARY_WEIGHT = 0.5  # tempers the likelihood, since the channels are correlated


class GaussianPosterior(Posterior):
    """Importance weights over candidate schedules, with the random effects integrated out.

    With wear, the candidates' lives come from the degradation model's posterior.

    Attributes:
        values: The recording's (row, channel) values in the sampler's output units; NaN where missing.
    """

    def __init__(
        self,
        sampler: SeriesSampler,
        recording: ObservedRecording,
        values: np.ndarray,
        prior: ConditionSampler,
    ) -> None:
        self._sampler, self._model, self.recording, self.values = sampler, sampler.model, recording, values
        self._window, self._listed = sampler.metadata.window, prior.fill_from_arrays(recording.conditions)
        # (row,); −1 where nothing is observed
        self._regimes = classify_regimes(values, recording.regimes, self._model.offset, self._model.scale)
        self._regime_indices = np.maximum(self._regimes, 0) if sampler.metadata.schema.regimes else None
        self._tile_likelihoods = self._compute_tile_likelihoods()
        # (candidate, 2, condition): the values on the first and the last row.
        endpoints = np.stack(prior.draw_endpoints(0, range(CANDIDATE_COUNT)), axis=1)
        endpoints = np.where(np.isnan(self._listed[-1]), endpoints, self._listed[-1])
        if self._model.has_wear:
            self._weigh_lives(endpoints, HI in prior.requested_names)
        else:
            self._weigh_conditions(endpoints)

    def draw_units(self, seed: int, indices: range) -> list[Unit]:
        return [self._draw_unit(create_rng(seed, RandomStream.POSTERIOR, index)) for index in indices]

    def get_cluster_log_likelihoods(self, rows: np.ndarray) -> np.ndarray:
        """Return the (row, cluster) log likelihoods of the tiles that contain `rows`."""
        last_tile = len(self._tile_likelihoods) - 1
        return self._tile_likelihoods[
            last_tile - ((len(self.values) - 1 - rows) // self._window).clip(0, last_tile)
        ]

    def prepare_imputation(self, track: Track) -> None:
        """Make a new track follow the recording's regimes and clusters."""
        track.fixed_regimes = np.append(self._regimes, -1)
        track.cluster_likelihood = self.get_cluster_log_likelihoods

    def prepare_forecast(self, track: Track, seed: int) -> None:
        """Give a new track the offsets, residuals, cluster, phases and regimes of the last real rows."""
        sampler, rng = self._sampler, create_rng(seed, RandomStream.POSTERIOR, track.index)
        unit = self._draw_unit(rng)  # the same unit as in `draw_units`
        track.tail, conditions = self._compute_tail(unit), unit.conditions[None]
        if unit.history and len(rows := select_offset_rows(sampler.metadata, len(self.values))):
            track.offsets = draw_offsets(self._compute_residuals(rows, unit.history, unit.effects), rng)
            track.tail -= track.offsets
        weights = sampler.compute_cluster_weights(conditions, unit.effects, self._tile_likelihoods[-1:])
        track.cluster = int(sample_indices(weights.cumsum(axis=1), rng.random(1))[0])
        track.cluster_weights = sampler.compute_cluster_weights(conditions, unit.effects, 0)[0]
        if sampler.phase_tracker and track.phase:
            sampler.phase_tracker.lock_to_context(
                track.phase, self.values[-self._window :], unit.conditions, track.cluster
            )
        if chain := sampler.metadata.regime_chain:
            fixed = np.concatenate([np.full(self._window, -1), self._regimes])[-self._window :]
            track.last_regimes = sample_regimes(chain, None, fixed, rng)

    def _draw_unit(self, rng: np.random.Generator) -> Unit:
        weights = np.exp(self._log_weights - self._log_weights.max())  # (candidate, fleet mode)
        candidate, mode = divmod(sample_index(weights.ravel(), rng.random()), weights.shape[1])
        history = self._schedules[candidate]
        (conditions,), (hi_excess,) = history.evaluate(np.array([len(self.values) - 1]))
        if not self._model.has_wear:
            return Unit(conditions, history=history)
        root = np.linalg.cholesky(self._effect_covariances[candidate, mode])
        effects = self._effect_means[candidate, mode] + root @ rng.standard_normal(len(root))
        return Unit(
            conditions,
            self._lives[candidate].lifetime,
            hi_excess,
            effects=effects,
            history=history,
            remaining_rows=self._lives[candidate].remaining_rows,
        )

    def _compute_tail(self, unit: Unit) -> np.ndarray:
        """Return the last residuals that a join reads, interpolated over gaps. An absent channel is NaN."""
        assert unit.history is not None
        count = self._sampler.joiner.tail_rows
        rows = np.arange(max(0, len(self.values) - count - self._window), len(self.values))
        residuals = self._compute_residuals(rows, unit.history, unit.effects)
        tail = np.full((count, residuals.shape[1]), np.nan, np.float32)
        for channel, column in enumerate(residuals.T):
            if len(known := np.flatnonzero(np.isfinite(column))):
                tail[:, channel] = np.interp(np.arange(len(rows) - count, len(rows)), known, column[known])
        return tail

    def _get_regimes(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self._regime_indices is None else self._regime_indices[rows]

    def _compute_residuals(
        self, rows: np.ndarray, schedule: ConditionSchedule, effects: np.ndarray
    ) -> np.ndarray:
        regimes = self._get_regimes(rows)
        level = self._sampler.compute_level(*schedule.evaluate(rows), regimes, effects)
        return (self.values[rows] - level) * select_by_regime(self._sampler.inverse_spread, regimes)

    def _compute_tile_likelihoods(self) -> np.ndarray:
        """Return (tile, cluster) log likelihoods. Tiles are one window long, aligned to the last row."""
        model, window = self._model, self._window
        scale, offset = (
            select_by_regime(table, self._regime_indices) for table in (model.scale, model.offset)
        )
        scaled = (self.values - offset) / np.where(scale > 0, scale, np.nan)
        padded = np.pad(scaled, ((-len(scaled) % window, 0), (0, 0)), constant_values=np.nan)
        tiles = padded.reshape(-1, window, scaled.shape[1])
        summaries, known_fractions = compute_summaries(tiles), np.isfinite(tiles).mean(axis=1, keepdims=True)
        likelihoods = []
        for mean, deviation in zip(*model.summaries, strict=True):
            # Student's t, so that one outlying channel cannot dominate the others.
            losses = 2.5 * np.log1p(((summaries - mean) / deviation) ** 2 / 4) + np.log(deviation)
            likelihoods.append(-np.nansum(known_fractions * losses, axis=(1, 2)))
        # A tile that is mostly missing takes the likelihoods of the nearest well-observed one.
        coverage = known_fractions.mean(axis=(1, 2))
        observed = np.flatnonzero(coverage >= coverage.max() / 2)
        nearest = observed[
            np.interp(np.arange(len(tiles)), observed, np.arange(len(observed))).round().astype(int)
        ]
        return SUMMARY_WEIGHT * np.transpose(likelihoods)[nearest]

    def _weigh_conditions(self, endpoints: np.ndarray) -> None:
        """Without wear, weigh every distinct candidate by the last tiles' clusters and level."""
        endpoints, counts = (
            np.unique(endpoints, axis=0, return_counts=True)
            if endpoints.size
            else (endpoints[:1], np.ones(1))
        )
        self._schedules: list[ConditionSchedule] = [
            OverrideSchedule(RampSchedule(first, last, len(self.values)), self._listed)
            for first, last in endpoints
        ]
        log_prior = np.log(self._sampler.compute_cluster_weights(endpoints[:, 1], np.empty(0), 0) + 1e-300)
        recent_tiles = self._tile_likelihoods[-RECENT_TILES:]
        log_weights = np.log(counts) + sum(
            np.logaddexp.reduce(log_prior + tile, axis=1) for tile in recent_tiles
        )
        rows = np.arange(len(self.values))[-self._window :]
        for index, schedule in enumerate(self._schedules):
            residuals = self._compute_residuals(rows, schedule, np.empty(0))
            means = np.nansum(residuals, axis=0) / np.maximum(np.isfinite(residuals).sum(axis=0), 1)
            log_weights[index] -= 2.5 * np.log1p(means**2 / 4).sum()
        self._log_weights = log_weights[:, None]

    def _weigh_lives(self, endpoints: np.ndarray, is_hi_requested: bool) -> None:
        """Give every candidate a life, and weigh it in every mode of the fleet."""
        sampler, row_count, hi_index = self._sampler, len(self.values), self._sampler.design.hi_index
        first_hi, last_hi = endpoints[0, :, hi_index]
        # A requested range gives hi on every row, and a single value only on the last.
        if is_hi_requested and first_hi != last_hi:
            self._listed = self._listed.copy()
            self._listed[:, hi_index] = np.linspace(first_hi, last_hi, row_count)
        listed_hi = self._listed[:, hi_index].copy()
        rows = np.flatnonzero(np.isfinite(self.values).any(axis=1))
        rows = rows[np.unique(np.linspace(0, len(rows) - 1, WEAR_ROWS).astype(int))]
        if (degradation := sampler.metadata.degradation) is None:
            is_hi_known = is_hi_requested or not np.isnan(listed_hi[-1])
            lives, scores, log_weights = propose_prior_lives(
                sampler, endpoints[:, 1], listed_hi, is_hi_known, rows
            )
            self._log_weights = log_weights[:, None] + self._set_lives(endpoints, lives, rows, scores)
            return
        if is_hi_requested:
            listed_hi[-1] = last_hi
        posterior = LifePosterior(degradation, sampler.metadata.schema, self.recording, listed_hi)
        assert hi_index is not None
        if np.ptp(np.delete(endpoints, hi_index, axis=2), axis=0).any():  # other conditions are unknown
            lives = posterior.get_quantiles([0.5]) * len(endpoints)
            log_weights = np.logaddexp.reduce(self._set_lives(endpoints, lives, rows), axis=1)
            cumulative = np.exp(log_weights - log_weights.max()).cumsum()[None]
            endpoints = endpoints[sample_indices(cumulative, np.random.default_rng(0).random(LIFE_COUNT))]
        lives = posterior.get_quantiles((np.arange(LIFE_COUNT) + 0.5) / LIFE_COUNT)
        # The lives are draws from their posterior already, so the likelihood chooses only among the modes.
        log_weights = self._set_lives(endpoints[:LIFE_COUNT], lives, rows)
        self._log_weights = log_weights - np.logaddexp.reduce(log_weights, axis=1, keepdims=True)

    def _set_lives(
        self,
        endpoints: np.ndarray,
        lives: list[InferredLife],
        rows: np.ndarray,
        scores: np.ndarray | None = None,
    ) -> np.ndarray:
        """Make `lives` the candidates, and return the (candidate, mode) log likelihoods of `rows`.

        `scores` are the (candidate,) normal scores of the lifetimes, by default from the fleet's quantiles.
        """
        row_count, hi_index = len(self.values), self._sampler.design.hi_index
        assert hi_index is not None
        self._lives = lives
        self._schedules = [
            OverrideSchedule(
                life.age_history(RampSchedule(first, last, row_count), hi_index, row_count), self._listed
            )
            for (first, last), life in zip(endpoints, lives, strict=True)
        ]
        if scores is None:
            factors = self._sampler.compute_life_factors(endpoints[:, 1])
            scores = np.interp(
                [life.lifetime.row_count for life in lives] / factors, *self._model.lifetimes[::-1]
            )
            scores -= self._sampler.compute_life_shifts(endpoints[:, 1])
        moments = np.array([self._compute_moments(schedule, rows) for schedule in self._schedules])
        return self._integrate_effects(moments, scores)

    def _compute_moments(self, schedule: ConditionSchedule, rows: np.ndarray) -> np.ndarray:
        """Return the weighted (1 + effect)² Gram matrix of the fleet mean's error and the loadings."""
        model, regimes = self._model, self._get_regimes(rows)
        weights = select_by_regime(self._sampler.inverse_spread, regimes) / np.sqrt(model.slow_variance)
        design = self._sampler.design(*schedule.evaluate(rows), regimes)
        terms = design @ model.level * select_by_regime(model.scale, regimes)
        terms[0] = self.values[rows] - select_by_regime(model.offset, regimes) - terms[0]
        terms = np.where(np.isnan(terms[0]), 0, terms * weights).reshape(len(terms), -1).astype(np.float64)
        return terms @ terms.T

    def _integrate_effects(self, moments: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Store the effects' Gaussian posterior, and return (candidate, mode) log marginal likelihoods."""
        covariance, centre = self._model.fleet_covariance.astype(np.float64), self._model.fleet_centre
        # The prior of the random effects, given the lifetime's score: (candidate, mode, effect).
        score_variance, slope = covariance[:, -1, -1], covariance[:, :-1, -1] / covariance[:, -1:, -1]
        score_offsets = scores[:, None] - centre[:, -1]
        prior_means = centre[:, :-1] + score_offsets[..., None] * slope
        prior_covariance = covariance[:, :-1, :-1] - slope[:, :, None] * covariance[:, None, -1, :-1]
        gram, projections = moments[:, None, 1:, 1:], moments[:, None, 1:, 0]
        gradient = projections - (gram @ prior_means[..., None])[..., 0]
        self._effect_covariances = np.linalg.inv(np.linalg.inv(prior_covariance) + gram)
        shifts = (self._effect_covariances @ gradient[..., None])[..., 0]
        self._effect_means = prior_means + shifts
        deviance = (
            moments[:, :1, 0]
            - (prior_means * (projections + gradient)).sum(axis=2)
            - (gradient * shifts).sum(axis=2)
        )
        deviance += np.linalg.slogdet(prior_covariance)[1] - np.linalg.slogdet(self._effect_covariances)[1]
        deviance += score_offsets**2 / score_variance + np.log(score_variance)
        return np.log(self._model.fleet_weights) - deviance / 2
