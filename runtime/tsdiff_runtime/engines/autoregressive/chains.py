"""A batch of recordings that grow a block at a time, every block conditioned on the rows before it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tsdiff_runtime.bundle.autoregressive import CONTEXT_ROWS, LOOKAHEAD_ROWS
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.autoregressive.class_ages import ClassAgeCounter
from tsdiff_runtime.engines.autoregressive.decoder.interface import BlockDecoder, DecoderInputs
from tsdiff_runtime.engines.autoregressive.meter_imputation import estimate_last_totals, quantize_observed
from tsdiff_runtime.engines.autoregressive.meters import MeterIntegrator, list_meters
from tsdiff_runtime.engines.autoregressive.moments import Covariates, MomentTables, RowMoments
from tsdiff_runtime.engines.autoregressive.quantization import Quantizer
from tsdiff_runtime.engines.autoregressive.regime_chain import LatentRegimeChain
from tsdiff_runtime.engines.autoregressive.rule_repair import RuleRepairer
from tsdiff_runtime.engines.autoregressive.time_features import RowTimes, TimeFeatureSource
from tsdiff_runtime.engines.rows import RowBlock
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.graphs import NOISE
from tsdiff_runtime.inputs import CONDITION, KNOWN, MASK, TIMING, InputEncoder, Inputs
from tsdiff_runtime.observed import ObservedRecording

MAX_STANDARDIZED = 8.0  # standard deviations; observed values are clipped to this for the diffusion sampler
SPAN_VALUES = 2**16  # for which the inputs that follow from a row's number are prepared in one pass

# (row,) indices → (result, 1 or row, condition) values, and (result, row, column) observed quantized values
# with NaN where missing, or None if nothing is observed.
RowSchedule = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray | None]]


def uses_regime_input(mask: np.ndarray) -> np.ndarray:
    """Return a (block, 1) mask for the (block, row, column) `mask` of observed values.

    It is False for blocks that impute a gap: the observed values on both sides replace the latent regime.
    """
    return (mask[:, CONTEXT_ROWS:] == mask[:, -1:]).reshape(len(mask), -1).all(axis=1, keepdims=True)


class PlantSampler:
    """The graphs and tables that all requests to one model share."""

    def __init__(
        self, metadata: ModelMetadata, sample_coarse: Callable[[Inputs], np.ndarray], decoder: BlockDecoder
    ) -> None:
        assert metadata.plant is not None
        self.metadata, self.plant = metadata, metadata.plant
        self.sample_coarse, self.decoder = sample_coarse, decoder
        self.encoder, self.quantizer = InputEncoder(metadata), Quantizer(metadata)
        self.moments = MomentTables(metadata)
        self.meters = list_meters(metadata, self.quantizer)
        self.repairer = RuleRepairer(metadata, self.quantizer)
        self.regime_chain = LatentRegimeChain(metadata.plant) if metadata.clusters else None

    def encode_conditions(self, conditions: np.ndarray) -> np.ndarray:
        """Return (..., feature) network inputs for (..., condition) values."""
        flat = conditions.reshape(int(np.prod(conditions.shape[:-1])), conditions.shape[-1])
        return self.encoder.encode(flat, None)[CONDITION].reshape(*conditions.shape[:-1], -1)

    def quantize_observed(self, source: ObservedRecording) -> np.ndarray:
        """Return the (row, column) quantized values of `source`, NaN where they have to be sampled."""
        rows = RowBlock(source.values, source.conditions, source.regimes)
        return quantize_observed(self.quantizer, self.meters, rows)


class _ScheduledRows(NamedTuple):
    """The (result, row, ...) inputs that do not depend on generated values."""

    conditions: np.ndarray
    observed: np.ndarray | None
    covariates: np.ndarray
    location: np.ndarray
    scale: np.ndarray
    resets: np.ndarray


class _BlockInputs(NamedTuple):
    """The decoder's inputs for one block, with its context rows."""

    first_row: int  # the index of the first row after the context
    conditions: np.ndarray  # (result, row, condition)
    is_missing: np.ndarray  # (result, row, column)
    decoder_inputs: DecoderInputs


@dataclass(eq=False)
class ChainBatch:
    sampler: PlantSampler
    rngs: Sequence[np.random.Generator]  # one per result
    schedule: RowSchedule
    time_source: TimeFeatureSource
    age_counter: ClassAgeCounter
    integrator: MeterIntegrator
    regime_uniforms: np.ndarray  # (result,) draws for the first latent regime
    next_row: int = 0  # negative while a real context is being read
    latent_regimes: np.ndarray | None = None  # (result,) for the first block, if they were inferred

    def __post_init__(self) -> None:
        self._memory = self.sampler.decoder.create_memory(len(self.rngs))
        self._context: np.ndarray | None = (
            None  # (result, CONTEXT_ROWS, column): the last values, standardized
        )
        self._regime_states = np.empty(0, np.intp)  # (result,)
        self._regime_weights: np.ndarray | None = None  # (result, regime), for the last block's conditions
        self._block: _BlockInputs | None = None
        self.offsets = np.zeros(1, np.float32)  # of a real unit's location: (result, 1, column), quantized

    def read_rows(self, row_count: int) -> RowBlock:
        """Return the next `row_count` rows. No value depends on how many rows are read at a time."""
        window, stop, parts = self.sampler.metadata.window, self.next_row + row_count, []
        scheduled_blocks = self._iter_scheduled_blocks(stop)
        while self.next_row < stop:
            if self._block is None or self.next_row == self._block.first_row + window:
                self._block = self._sample_block(next(scheduled_blocks))
            block = self._block
            if self._context is None:
                self._context = self._standardize_last(
                    block, self._decode(block, range(CONTEXT_ROWS)), CONTEXT_ROWS
                )
            first = CONTEXT_ROWS + self.next_row - block.first_row
            last = CONTEXT_ROWS + min(stop - block.first_row, window)
            quantized = self._decode(block, range(first, last))
            parts.append((quantized, block.conditions[:, first:last], block.is_missing[:, first:last]))
            self._context = np.hstack([self._context, self._standardize_last(block, quantized, last)])[
                :, -CONTEXT_ROWS:
            ]
            self.next_row += last - first
        return self._finish_rows(*map(np.hstack, zip(*parts, strict=True)))

    def skip_observed_rows(self, row_count: int) -> RowBlock:
        """Return `row_count` fully observed rows without inference, and reset the decoder state."""
        rows = self.next_row + np.arange(row_count)
        conditions, observed = self.schedule(rows)
        assert observed is not None
        if self.sampler.moments.uses_age:
            self.age_counter.count_ages(rows, conditions, self.next_row)
        self.next_row += row_count
        self._memory, self._context, self._block = np.zeros_like(self._memory), None, None
        return self._finish_rows(observed, conditions, np.isnan(observed))

    def read_context(self, context: ObservedRecording) -> None:
        """Run the decoder up to row 0 through the end of `context`, and continue its meters from there."""
        decoded = self.read_rows(-self.next_row)
        rows, integrator = RowBlock(context.values, context.conditions, context.regimes), self.integrator
        for meter, totals in zip(integrator.meters, integrator.totals, strict=True):
            estimates = estimate_last_totals(meter, rows, decoded, integrator.local_time)
            np.copyto(totals, estimates, where=~np.isnan(estimates))

    def set_schedule(self, schedule: RowSchedule) -> None:
        """Follow `schedule` from the next row on."""
        self.schedule, self._block = schedule, None

    def _finish_rows(self, quantized: np.ndarray, conditions: np.ndarray, is_missing: np.ndarray) -> RowBlock:
        """Return the physical values of the rows before `next_row`, with every enforced rule applied."""
        quantizer = self.sampler.quantizer
        block = quantizer.dequantize_rows(quantized, conditions)
        is_free, columns = np.zeros(block.values.shape, bool), list(quantizer.channel_columns.values())
        is_free[..., np.take(quantizer.source_indices, columns)] = is_missing[..., columns]
        self.sampler.repairer.repair_rows(block, is_free)
        self.integrator.integrate_rows(block, quantized, self.next_row - quantized.shape[1])
        return block

    def _iter_scheduled_blocks(self, stop: int) -> Iterator[_ScheduledRows]:
        """Yield the inputs for the blocks from `next_row` to `stop`, with their context and lookahead rows.

        For a few results NumPy's cost is per call, so a span of several blocks is prepared at a time.
        """
        window, column_count = self.sampler.metadata.window, len(self.sampler.plant.columns)
        max_blocks = max(1, SPAN_VALUES // (len(self.rngs) * window * column_count))
        while True:
            offsets = range(0, stop - self.next_row, window)[:max_blocks]
            span = self._schedule_rows(
                self.next_row + np.arange(-CONTEXT_ROWS, offsets[-1] + window + LOOKAHEAD_ROWS)
            )
            for offset in offsets:
                rows = slice(offset, offset + CONTEXT_ROWS + window + LOOKAHEAD_ROWS)
                yield _ScheduledRows._make(None if array is None else array[:, rows] for array in span)

    def _schedule_rows(self, rows: np.ndarray) -> _ScheduledRows:
        sampler, shape = self.sampler, (len(self.rngs), len(rows), len(self.sampler.plant.columns))
        (conditions, observed), (time_features, times) = self.schedule(rows), self.time_source(rows)
        location, scale = (np.broadcast_to(x, shape) for x in self._evaluate_moments(rows, conditions, times))
        conditions = np.broadcast_to(conditions, (*shape[:2], conditions.shape[2]))
        covariates = np.concatenate([sampler.encode_conditions(conditions), time_features], axis=2)
        resets = np.broadcast_to(times.position == 0, shape[:2])
        return _ScheduledRows(conditions, observed, covariates, location, scale, resets)

    def _sample_block(self, scheduled: _ScheduledRows) -> _BlockInputs:
        """Run the diffusion sampler for the block that starts at `next_row`."""
        conditions, observed, covariates, location, scale, resets = scheduled
        sampler, result_count, shape, moments = (
            self.sampler,
            len(self.rngs),
            location.shape,
            RowMoments(location, scale),
        )
        feature_count = sampler.encoder.feature_count
        features, time_features = covariates[..., :feature_count], covariates[..., feature_count:]
        normals, uniforms = np.empty((2, result_count, 2, *shape[1:]), np.float32)
        for rng, normal, uniform in zip(self.rngs, normals, uniforms, strict=True):
            rng.standard_normal(dtype=np.float32, out=normal)
            rng.random(dtype=np.float32, out=uniform)

        if observed is None:
            known = np.full(shape, np.nan, np.float32)
        else:
            observed = sampler.moments.infer_drawn_classes(moments, observed)
            known = sampler.moments.add_drawn_classes(moments, observed).standardize(observed)
        if self._context is not None:
            known[:, :CONTEXT_ROWS] = self._context
        mask, last_row = ~np.isnan(known), -1 - LOOKAHEAD_ROWS
        known = np.where(mask, known.clip(-MAX_STANDARDIZED, MAX_STANDARDIZED), np.float32(0))
        if observed is not None:
            sampler.moments.class_effects.hide_prolonged_classes(known, observed)
        regimes = self._sample_regimes(conditions[:, last_row], known, mask) * uses_regime_input(mask)
        inputs = {
            NOISE: np.ascontiguousarray(normals[:, 0]),
            CONDITION: np.concatenate([features[:, last_row], regimes], axis=1),
            TIMING: np.ascontiguousarray(time_features),
            KNOWN: known,
            MASK: mask.astype(np.float32),
        }
        coarse = sampler.sample_coarse(inputs) + np.float32(sampler.plant.noise) * normals[:, 1]
        decoder_inputs = DecoderInputs(coarse, observed, uniforms, covariates, *moments, resets)
        return _BlockInputs(self.next_row, conditions, ~mask, decoder_inputs)

    def _evaluate_moments(self, rows: np.ndarray, conditions: np.ndarray, times: RowTimes) -> RowMoments:
        tables = self.sampler.moments
        ages = self.age_counter.count_ages(rows, conditions, self.next_row) if tables.uses_age else conditions
        location, scale = tables.evaluate(Covariates(conditions, ages, times))
        return RowMoments(location + self.offsets, scale)

    def _standardize_last(self, block: _BlockInputs, quantized: np.ndarray, stop: int) -> np.ndarray:
        """Standardize the last `CONTEXT_ROWS` of `quantized`, which ends before row `stop` of `block`.

        They keep this block's moments, so the residuals stay continuous if the next has other conditions.
        """
        quantized, inputs = quantized[:, -CONTEXT_ROWS:], block.decoder_inputs
        rows = slice(stop - quantized.shape[1], stop)
        moments = RowMoments(inputs.location[:, rows], inputs.scale[:, rows])
        return self.sampler.moments.add_drawn_classes(moments, quantized).standardize(quantized)

    def _sample_regimes(self, conditions: np.ndarray, known: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return the next one-hot (result, regime), given the conditions and the fully observed columns."""
        chain, plant = self.sampler.regime_chain, self.sampler.plant
        if chain is None:
            return np.empty((len(conditions), 0), np.float32)
        logits = self.sampler.encoder.compute_cluster_logits(conditions)
        is_observed = np.asarray(mask[:, CONTEXT_ROWS:].all(axis=1))
        if is_observed.any():
            means, deviations = known[:, CONTEXT_ROWS:-LOOKAHEAD_ROWS].mean(axis=1), plant.regime_deviations
            scores = (means[:, None] - np.array(plant.regime_centres)) / deviations
            logits = logits - ((scores**2 / 2 + np.log(deviations)) * is_observed[:, None]).sum(axis=2)
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        one_hot = np.eye(weights.shape[1], dtype=np.float32)
        if self._regime_weights is None:
            first_weights = weights if self.latent_regimes is None else one_hot[self.latent_regimes]
            self._regime_states = chain.sample_first_states(first_weights, self.regime_uniforms)
        else:
            self._regime_states = chain.sample_next_states(
                self._regime_states, self._regime_weights, weights, self.rngs
            )
        self._regime_weights = weights
        return one_hot[chain.regimes[self._regime_states]]

    def _decode(self, block: _BlockInputs, rows: range) -> np.ndarray:
        """Return the (result, row, column) quantized values of `rows` of `block`."""
        quantized = self.sampler.decoder.decode_rows(self._memory, block.decoder_inputs, rows)
        if not np.isfinite(quantized).all():
            raise TsdiffError("The decoder returned NaN or infinite values, so the output was discarded.")
        return quantized
