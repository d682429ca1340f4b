"""Infer a unit's conditions, latent regime and remaining life from a real recording."""

import numpy as np

from tsdiff_runtime.bundle.autoregressive import CONTEXT_ROWS, PlantMetadata
from tsdiff_runtime.bundle.metadata import HI
from tsdiff_runtime.conditions import ConditionSampler
from tsdiff_runtime.draws import RandomStream, draw_values, sample_indices
from tsdiff_runtime.engines.autoregressive.chains import PlantSampler
from tsdiff_runtime.engines.autoregressive.compat import draw_prior_lives
from tsdiff_runtime.engines.autoregressive.initialization import ChainInitializer
from tsdiff_runtime.engines.base import CANDIDATE_COUNT, Posterior, Unit
from tsdiff_runtime.observed import ObservedRecording
from tsdiff_runtime.prognosis.lives import LifePosterior
from tsdiff_runtime.schedules import InferredLife, OverrideSchedule

HEAD_ROWS = 4 * CONTEXT_ROWS  # from which hi at the start of a recording is inferred


class AutoregressivePosterior(Posterior):
    """Infers what the file and the request leave open: hi from the whole file, and the rest from its end.

    Attributes:
        quantized: The (row, column) quantized values of the recording; NaN where missing.
    """

    def __init__(self, sampler: PlantSampler, recording: ObservedRecording, prior: ConditionSampler) -> None:
        self._sampler, self.recording, self._prior = sampler, recording, prior
        self._candidates = prior.draw_conditions(0, range(CANDIDATE_COUNT))
        self.quantized = sampler.quantize_observed(recording)
        self._lives, degradation = None, sampler.metadata.degradation
        if degradation and sampler.plant.life_durations and HI not in prior.requested_names:
            listed_hi = recording.conditions[:, prior.hi_index]
            self._lives = LifePosterior(degradation, sampler.metadata.schema, recording, listed_hi)
            self._candidates[:, prior.hi_index] = self._lives.get_quantiles([0.5])[0].hi

    def draw_units(self, seed: int, indices: range) -> list[Unit]:
        prior, schema, row_count = self._prior, self._sampler.metadata.schema, len(self.quantized)
        hi_index = prior.hi_index if self._sampler.plant.life_durations else None
        uniform = draw_values(seed, RandomStream.POSTERIOR, indices, ())
        last = self._sample_conditions(row_count, uniform)
        first = last.copy()
        if hi_index is not None and self._lives is None:
            head = self._sample_conditions(min(HEAD_ROWS, row_count), uniform)
            first[:, hi_index] = np.maximum(head[:, hi_index], last[:, hi_index])
        is_requested = np.isin(schema.condition_names, prior.requested_names)
        for inferred, requested in zip((first, last), prior.draw_endpoints(seed, indices), strict=True):
            np.copyto(inferred, requested, where=is_requested)
        schedules = [prior.create_schedule(*ends, row_count) for ends in zip(first, last, strict=True)]
        lives: list[InferredLife] = []
        if hi_index is not None and self._lives is None:
            lives = draw_prior_lives(ChainInitializer(self._sampler, seed, indices, last), last[:, hi_index])
        elif hi_index is not None and self._lives is not None:
            lives = self._lives.get_quantiles(draw_values(seed, RandomStream.REMAINING_LIFE, indices, ()))
            last[:, hi_index] = [life.hi for life in lives]
            schedules = [
                life.age_history(schedule, hi_index, row_count)
                for life, schedule in zip(lives, schedules, strict=True)
            ]
        units = [
            Unit(conditions, history=OverrideSchedule(schedule, self.recording.conditions))
            for conditions, schedule in zip(last, schedules, strict=True)
        ]
        for offset, life in enumerate(lives):
            units[offset] = units[offset]._replace(**life._asdict())
        return units

    def _sample_conditions(self, row_count: int, uniform: np.ndarray) -> np.ndarray:
        """Return (draw, condition) values on the last of the recording's first `row_count` rows."""
        listed = self.recording.conditions[row_count - 1]
        candidates = np.where(np.isnan(listed), self._candidates, listed).astype(np.float32)
        return _sample_posterior_conditions(self._sampler, self.quantized[:row_count], candidates, uniform)


def _sample_posterior_conditions(
    sampler: PlantSampler, quantized: np.ndarray, candidates: np.ndarray, uniforms: np.ndarray
) -> np.ndarray:
    """Return one of the (candidate, condition) values per draw in `uniforms`.

    A candidate's weight is the likelihood of the last window of the (row, column) `quantized` values.
    """
    plant, features = sampler.plant, sampler.encode_conditions(candidates).astype(np.float64)
    logits = np.zeros(len(candidates))
    if plant.likelihood_linear:
        means = _compute_means(sampler.quantizer.standardize(quantized[-sampler.metadata.window :]))
        logits = features @ (plant.likelihood_linear @ means)
        logits -= ((features @ plant.likelihood_quadratic) * features).sum(axis=1) / 2
    return candidates[sample_indices(np.exp(logits - logits.max()).cumsum()[None], uniforms)]


def infer_latent_regimes(plant: PlantMetadata, standardized: np.ndarray) -> np.ndarray:
    """Return the (result,) latent regimes of (result, row, column) values, which are NaN where missing."""
    return np.concatenate([find_nearest_regimes(plant, _compute_means(rows)[None]) for rows in standardized])


def find_nearest_regimes(plant: PlantMetadata, means: np.ndarray) -> np.ndarray:
    """Return the (row,) latent regimes with the centres nearest the standardized (row, column) `means`."""
    metric = np.array(plant.regime_metric, means.dtype)
    centres = np.array(plant.regime_centres, means.dtype) @ metric
    return ((centres**2).sum(axis=1) - 2 * means @ (metric @ centres.T)).argmin(axis=1)


def _compute_means(standardized: np.ndarray) -> np.ndarray:
    """Return the (column,) means of the observed values, and 0 for a column without any."""
    return np.nansum(standardized, axis=0, dtype=np.float64) / (~np.isnan(standardized)).sum(axis=0).clip(
        min=1
    )
