"""Generate a recording span by span: plan in order, run the sampler on any thread, and join in order.

A segment is the part of one generated window that a recording uses, and its hop is its length in rows.
A span is a run of consecutive segments.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.design_matrix import DesignMatrix
from tsdiff_runtime.draws import RandomStream, draw_values, sample_indices
from tsdiff_runtime.engines.base import Unit
from tsdiff_runtime.engines.gaussian.joins import SegmentJoiner
from tsdiff_runtime.engines.gaussian.model import LevelDesign, SeriesModel
from tsdiff_runtime.engines.gaussian.phases import PhaseState, SegmentTiming
from tsdiff_runtime.engines.gaussian.segments import NoiseRngs, SegmentDraws
from tsdiff_runtime.engines.gaussian.wear import WearRemover
from tsdiff_runtime.engines.inputs import SamplerInputEncoder
from tsdiff_runtime.engines.markov import ClusterChain, sample_regimes
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.inputs import Inputs
from tsdiff_runtime.schedules import ConditionSchedule, compute_hi_excess

GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples, modulo 1, are a low-discrepancy sequence
MAX_LOG_LIFE_FACTOR = 5.0  # bounds an extrapolated lifetime
SINGLE_THREAD_FLOPS = 2**17  # in a matrix product that BLAS does not spread over threads


@dataclass(eq=False)
class Track:
    """The state of one recording that is being generated."""

    index: int
    schedule: ConditionSchedule
    effects: np.ndarray  # (effect,)
    fixed_regimes: np.ndarray  # (1 or row,): the last one repeats, and −1 is sampled
    draws: SegmentDraws
    phase: PhaseState | None  # only if the model has operating points
    # From (row,) numbers to (row, cluster) log likelihoods, if the rows are observed.
    cluster_likelihood: Callable[[np.ndarray], np.ndarray] | None = None
    cluster: int | None = None  # of the last planned segment
    cluster_weights: np.ndarray | None = None  # under which `cluster` was drawn
    last_regimes: np.ndarray | None = None  # (window,) of the last planned rows
    tail: np.ndarray = field(default_factory=lambda: np.empty(0))  # the last joined residuals
    planned_rows: int = 0
    offsets: np.ndarray | None = None  # (channel,) of a real unit from its level, in units of the spread
    onset_row: int | None = None  # at which a segment begins


@dataclass(eq=False)
class Span:
    track: Track
    noise: NoiseRngs
    rows: range
    hops: np.ndarray  # (segment,)
    clusters: np.ndarray  # (segment,)
    regimes: np.ndarray | None  # (window + row,): one window of earlier rows comes first
    timing: SegmentTiming | None
    # Set by `SeriesSampler.sample_spans`.
    windows: np.ndarray = field(init=False)  # (segment, time, channel) residuals
    starts: np.ndarray | None = None  # (segment,) rows in the windows, where a phase determines them
    conditions: np.ndarray = field(init=False)  # (1 or row, condition)
    level: np.ndarray = field(init=False)  # (1 or row, channel), in the sampler's output units
    # Set by `SeriesSampler.join_span`.
    previous_tail: np.ndarray = field(init=False)
    residuals: np.ndarray = field(init=False)  # (row, channel)
    values: np.ndarray = field(init=False)  # (row, channel), in the sampler's output units

    @property
    def row_regimes(self) -> np.ndarray | None:
        return None if self.regimes is None else self.regimes[-len(self.rows) :]


class SeriesSampler:
    def __init__(
        self, metadata: ModelMetadata, model: SeriesModel, run_sampler: Callable[[Inputs], np.ndarray]
    ) -> None:
        self.metadata, self.model, self._run_sampler = metadata, model, run_sampler
        self.encoder, self.design = SamplerInputEncoder(metadata), LevelDesign(metadata)
        self.joiner = SegmentJoiner(model, metadata.window)
        self.phase_tracker = self.encoder.phase_tracker if metadata.operating_points else None
        self.inverse_spread = np.divide(1, model.spread, np.zeros_like(model.spread), where=model.spread > 0)
        self._cluster_chain = ClusterChain(model.transition_counts)
        self._log_determinants = np.linalg.slogdet(model.cluster_whitener)[1] if model.effect_count else 0
        self._wear_remover = WearRemover(model, metadata.window)
        self.smooth_term_count = self._wear_remover.term_count * model.has_wear
        self._has_trend = model.trend.any()

    def draw_units(self, seed: int, indices: range, conditions: np.ndarray) -> list[Unit]:
        """Return a new unit from the fleet's distribution for every row of (result, condition) values."""
        model = self.model
        if not model.has_wear:
            return list(map(Unit, conditions))
        _, decline_draws, age_draws = draw_values(seed, RandomStream.LIVES, indices, (3,)).T
        # Stratified, so that a small fleet too has every failure mode in its real proportion.
        mode_draws = (
            draw_values(seed, RandomStream.LIVES, range(1), ()) + GOLDEN_RATIO * np.array(indices)
        ) % 1
        modes = sample_indices(model.fleet_weights.cumsum(dtype=np.float64)[None], mode_draws)
        normal = draw_values(seed, RandomStream.RANDOM_EFFECTS, indices, (model.effect_count + 1, 1))
        latents = (
            model.fleet_centre[modes] + (np.linalg.cholesky(model.fleet_covariance)[modes] @ normal)[..., 0]
        )
        latents[:, -1] += self.compute_life_shifts(conditions)
        lifetimes = list(
            map(model.get_lifetime, latents[:, -1], decline_draws, self.compute_life_factors(conditions))
        )
        # A unit that is held at hi 1 has a uniform fraction of its time at the cap still to come.
        row_counts, decline_rows = np.transpose(lifetimes)
        remaining_rows = decline_rows + age_draws * np.maximum(row_counts - 1 - decline_rows, 1)
        draws = zip(
            conditions, lifetimes, compute_hi_excess(remaining_rows, decline_rows), latents, strict=True
        )
        return [
            Unit(values, lifetime, excess, effects=latent[:-1]) for values, lifetime, excess, latent in draws
        ]

    def create_track(
        self, seed: int, index: int, schedule: ConditionSchedule, regime: int, effects: np.ndarray
    ) -> Track:
        phase = PhaseState.from_seed(seed, index) if self.phase_tracker else None
        return Track(
            index, schedule, effects, np.array([regime]), SegmentDraws(self.metadata, seed, index), phase
        )

    def plan_span(self, track: Track, row_count: int) -> Span:
        """Return the track's next span. It covers `row_count` rows, unless those exceed one full span."""
        hops, noise = track.draws.take_segments(row_count, (track.onset_row or 0) - track.planned_rows)
        rows = range(track.planned_rows, track.planned_rows + int(hops.sum()))
        last_rows = rows.start + hops.cumsum() - 1
        likelihoods = (
            0 if track.cluster_likelihood is None else track.cluster_likelihood(last_rows - hops // 2)
        )
        conditions, timing = track.schedule.evaluate(last_rows)[0], None
        weights = self.compute_cluster_weights(conditions, track.effects, likelihoods)
        weights = np.broadcast_to(weights, (len(hops), weights.shape[1]))
        clusters = self._cluster_chain.sample_path(
            track.cluster, track.cluster_weights, weights, track.draws.cluster_rng
        )
        regimes = self._sample_regimes(track, rows)
        if self.phase_tracker and track.phase:
            timing = self.phase_tracker.advance_phase(track.phase, conditions, clusters, hops)
        track.cluster, track.cluster_weights, track.planned_rows = int(clusters[-1]), weights[-1], rows.stop
        return Span(track, noise, rows, hops, clusters, regimes, timing)

    def sample_spans(self, spans: Sequence[Span]) -> Sequence[Span]:
        """Generate the windows and the level of `spans` in one sampler call. Safe on any thread."""
        metadata, bounds = self.metadata, np.cumsum([0, *(len(span.hops) for span in spans)])
        slices = list(map(slice, bounds[:-1], bounds[1:]))
        noise = np.empty((bounds[-1], *metadata.window_shape), np.float32)
        smooth_noise = np.empty((bounds[-1], self.smooth_term_count, noise.shape[2]), np.float32)
        conditions = np.empty((bounds[-1], len(metadata.schema.conditions)), np.float32)
        regimes = np.empty(noise.shape[:2], np.intp) if metadata.schema.regimes else None
        for span, segments in zip(spans, slices, strict=True):
            track, ends = span.track, span.hops.cumsum()
            span.conditions, hi_excess = track.schedule.evaluate(np.arange(span.rows.start, span.rows.stop))
            span.level = self.compute_level(span.conditions, hi_excess, span.row_regimes, track.effects)
            if track.offsets is not None:
                span.level += track.offsets * select_by_regime(self.model.spread, span.row_regimes)
            span.noise.windows.standard_normal(dtype=np.float32, out=noise[segments])
            span.noise.smooth_terms.standard_normal(dtype=np.float32, out=smooth_noise[segments])
            conditions[segments] = span.conditions.take(ends - 1, axis=0, mode="clip")
            if regimes is not None and span.regimes is not None:
                regimes[segments] = span.regimes[ends[:, None] + np.arange(metadata.window)]
        clusters = np.concatenate([span.clusters for span in spans])
        phases = (
            np.vstack([span.timing.phases for span in spans if span.timing]) if self.phase_tracker else None
        )
        windows = self.generate_residuals(noise, smooth_noise, conditions, regimes, clusters, phases)
        for span, segments in zip(spans, slices, strict=True):
            span.windows = windows[segments]
            if self.phase_tracker and span.timing:
                span.starts = self.phase_tracker.select_starts(
                    span.timing, span.windows, span.hops, self.model.order
                )
        return spans

    def join_span(self, span: Span) -> Span:
        """Compute the values of a sampled span. A track's spans must be joined in order."""
        track, span.previous_tail = span.track, span.track.tail
        span.residuals = self.joiner.join_segments(
            track.tail, span.windows, span.hops, span.clusters, span.starts
        )
        track.tail = self.joiner.extend_tail(track.tail, span.residuals)
        span.values = span.residuals * select_by_regime(self.model.spread, span.row_regimes)
        span.values += span.level
        if not np.isfinite(span.values).all():
            raise TsdiffError(
                "The recording diverged to values that are not finite, so the output was discarded."
            )
        if self.phase_tracker and span.timing:
            self.phase_tracker.table.quantize_values(span.values, span.timing.points.repeat(span.hops))
        return span

    def rewind_track(self, span: Span, row: int) -> None:
        """Discard the rows from `row` on of a track's last span, which has been joined."""
        track, kept_rows = span.track, row - span.rows.start
        track.planned_rows, track.tail = (
            row,
            self.joiner.extend_tail(span.previous_tail, span.residuals[:kept_rows]),
        )
        if span.regimes is not None:
            track.last_regimes = span.regimes[kept_rows : kept_rows + self.metadata.window]
        if track.phase:
            track.phase.cycles = track.phase.cycles - (span.rows.stop - row) * track.phase.frequencies

    def generate_residuals(
        self,
        noise: np.ndarray,
        smooth_noise: np.ndarray,
        conditions: np.ndarray,
        regimes: np.ndarray | None,
        clusters: np.ndarray,
        phases: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return (window, time, channel) windows without their level, in units of `model.spread`.

        `smooth_noise` is (window, smooth term, channel) and standard normal.
        """
        encoded = self.encoder.encode_at_trained_speed(conditions, regimes)
        values = self._run_sampler(self.encoder.assemble_inputs(encoded, noise, clusters, phases))
        has_wear = self.model.has_wear
        values -= (
            select_by_regime(self.model.offset, regimes)
            if has_wear
            else self._compute_window_levels(conditions, regimes)
        )
        values *= select_by_regime(self.inverse_spread, regimes)
        if has_wear:
            self._wear_remover.remove_wear(values, regimes, clusters, smooth_noise)
        if self._has_trend:
            values -= self.model.trend[clusters]
        return values

    def compute_cluster_weights(
        self, conditions: np.ndarray, effects: np.ndarray, log_likelihoods: np.ndarray | float
    ) -> np.ndarray:
        """Return (row, cluster) probabilities for a unit with the random `effects`."""
        logits = self.encoder.compute_cluster_logits(conditions) + log_likelihoods
        if len(effects):
            whitened = (effects - self.model.cluster_centre)[:, None] @ self.model.cluster_whitener
            logits = logits + self._log_determinants - (whitened**2).sum(axis=(1, 2)) / 2
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)

    def compute_life_factors(self, conditions: np.ndarray) -> np.ndarray:
        """Return what every row of (unit, condition) values multiplies a lifetime by."""
        if not len(weights := self.model.life_log_factor):
            return np.ones(len(conditions))
        log_factors = (DesignMatrix(self.metadata).encode(conditions) * weights).sum(axis=1)
        return np.exp(log_factors.clip(-MAX_LOG_LIFE_FACTOR, MAX_LOG_LIFE_FACTOR))

    def compute_life_shifts(self, conditions: np.ndarray) -> np.ndarray:
        """Return what every row of (unit, condition) values adds to the normal score of a lifetime."""
        shift = self.model.life_shift
        return self.design.compute_factors(conditions) @ shift if len(shift) else np.zeros(len(conditions))

    def compute_level(
        self, conditions: np.ndarray, hi_excess: np.ndarray, regimes: np.ndarray | None, effects: np.ndarray
    ) -> np.ndarray:
        """Return the (1 or row, channel) level in the sampler's output units."""
        model, design = self.model, self.design(conditions, hi_excess, regimes)
        weights = model.level[0] + (model.level[1:].T @ effects.astype(np.float32)).T
        level = np.empty((len(design), weights.shape[1]), np.float32)
        step = max(1, SINGLE_THREAD_FLOPS // weights.size)  # BLAS's threads would compete with the sampler's
        for start in range(0, len(design), step):
            np.matmul(design[start : start + step], weights, out=level[start : start + step])
        return level * select_by_regime(model.scale, regimes) + select_by_regime(model.offset, regimes)

    def _compute_window_levels(self, conditions: np.ndarray, regimes: np.ndarray | None) -> np.ndarray:
        """Return the (window, 1 or time, channel) level of a model without wear."""
        row_count = 1 if regimes is None else self.metadata.window
        rows, row_regimes = conditions.repeat(row_count, axis=0), None if regimes is None else regimes.ravel()
        return self.compute_level(rows, np.zeros(len(rows)), row_regimes, np.empty(0)).reshape(
            len(conditions), row_count, -1
        )

    def _sample_regimes(self, track: Track, rows: range) -> np.ndarray | None:
        if (chain := self.metadata.regime_chain) is None:
            return None
        window, previous, rng = self.metadata.window, track.last_regimes, track.draws.regime_rng
        if previous is None:
            previous = sample_regimes(chain, None, np.full(window, track.fixed_regimes[0]), rng)
        fixed = track.fixed_regimes.take(np.arange(rows.start, rows.stop), mode="clip")
        regimes = np.concatenate([previous, sample_regimes(chain, int(previous[-1]), fixed, rng)])
        track.last_regimes = regimes[-window:]
        return regimes


def select_by_regime(table: np.ndarray, regimes: np.ndarray | None) -> np.ndarray:
    """Return the rows of a (regime, channel) table for `regimes`, or its only row."""
    return table[0] if regimes is None else table.take(regimes, axis=0)
