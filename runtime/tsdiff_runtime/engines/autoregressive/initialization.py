"""The initial state of every result: its random generator, its time, its meters and its lifetime."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tsdiff_runtime.design_matrix import DesignMatrix
from tsdiff_runtime.draws import RandomStream, create_rng, draw_values, sample_indices
from tsdiff_runtime.engines.autoregressive.chains import ChainBatch, PlantSampler, RowSchedule
from tsdiff_runtime.engines.autoregressive.class_ages import ClassAgeCounter
from tsdiff_runtime.engines.autoregressive.durations import sample_durations
from tsdiff_runtime.engines.autoregressive.meters import MeterIntegrator
from tsdiff_runtime.engines.autoregressive.time_features import (
    SECONDS_PER_HOUR,
    BatchTimeSource,
    CalendarTimeSource,
    RowTimes,
    TimeFeatureSource,
    count_time_features,
)
from tsdiff_runtime.schedules import Lifetime

R2_STRIDES = (0.7548776662466927, 0.5698402909980532)  # of Roberts' low-discrepancy sequence
DURATION_POINTS = 256  # quantiles of the batch durations that are weighted by their number of windows
TIMETABLE_CYCLES = 364  # days or weeks among which an undated result lies, for meters with a longer period


@dataclass(frozen=True, eq=False)
class ChainInitializer:
    sampler: PlantSampler
    seed: int
    indices: range
    conditions: np.ndarray  # (result, condition), on the first row

    @cached_property
    def _uniforms(self) -> dict[str, np.ndarray]:
        names = ("minute", "duration", "position", "totals")
        draws = draw_values(self.seed, RandomStream.LIVES, self.indices, (len(names),))
        return dict(zip(names, draws.T, strict=True))

    @cached_property
    def _quasi_uniforms(self) -> np.ndarray:
        """(2, result) draws for the hour and the latent regime, evenly spread over any range of results.

        With independent draws, a few dozen recordings would often miss a season.
        """
        offsets = create_rng(self.seed, RandomStream.CLUSTERS).random((2, 1))
        return (offsets + np.outer(R2_STRIDES, self.indices)) % 1

    def create_chains(
        self,
        schedule: RowSchedule,
        time_source: TimeFeatureSource,
        first_row: int = 0,
        onsets: np.ndarray | int = 0,
    ) -> ChainBatch:
        """`onsets` broadcasts to the (result, condition) rows on which the first classes began."""
        rngs = [create_rng(self.seed, RandomStream.SERIES_NOISE, index) for index in self.indices]
        design = DesignMatrix(self.sampler.metadata).encode(schedule(np.array([0]))[0][:, 0])
        # A meter that restarts by the calendar needs a time even if the networks are given none.
        calendar = time_source if isinstance(time_source, CalendarTimeSource) else self._sample_calendar()
        integrator = MeterIntegrator(
            self.sampler.meters,
            calendar.get_local_seconds,
            calendar.is_dated,
            self._uniforms["totals"],
            design,
        )
        ages = ClassAgeCounter(np.broadcast_to(onsets, self.conditions.shape))
        return ChainBatch(
            self.sampler, rngs, schedule, time_source, ages, integrator, self._quasi_uniforms[1], first_row
        )

    def sample_window_onsets(self) -> np.ndarray:
        """Return (result, condition) rows before row 0, so that windows lie anywhere in an episode."""
        metadata, start_counts = self.sampler.metadata, np.zeros(self.conditions.shape)
        for name, row_counts in metadata.longest_episodes.items() if self.sampler.moments.uses_age else ():
            index = metadata.schema.condition_names.index(name)
            classes = self.conditions[:, index].astype(np.intp)
            start_counts[:, index] = np.take(row_counts, classes) - metadata.window + 1
        return -(self._uniforms["duration"][:, None] * start_counts.clip(min=0)).astype(np.intp)

    def sample_batch_durations(self, conditions: np.ndarray | None = None) -> np.ndarray:
        """Return the (result,) row counts of the first batch, by default for the results' own conditions."""
        return self._sample_batch_rows(self._uniforms["duration"][:, None], conditions)[:, 0]

    def sample_lives(self) -> list[Lifetime]:
        metadata, durations = self.sampler.metadata, self.sampler.plant.life_durations
        draws = sample_durations(metadata, durations, self.conditions, self._uniforms["duration"][:, None])
        return list(map(Lifetime, *(values[:, 0].tolist() for values in draws)))

    def sample_plateau_fractions(self) -> np.ndarray:
        """Return the (result,) fractions of its time at hi 1 that remain to a unit observed at hi 1."""
        return self._uniforms["position"]

    def create_unknown_time_source(self) -> TimeFeatureSource:
        """Return a source of zeros. A model without time features has only the first, which stays 1."""
        result_count, feature_count = len(self.indices), count_time_features(self.sampler.plant)
        return lambda rows: (
            np.full((result_count, len(rows), feature_count), feature_count == 1, np.float32),
            RowTimes(),
        )

    def create_calendar_source(self, start: float | None, timezone: str) -> TimeFeatureSource:
        """Return a source with row 0 at the timestamp `start`, or else at a time when real windows start."""
        plant, rate = self.sampler.plant, self.sampler.metadata.schema.sample_rate
        if plant.batch_durations or not rate:
            return self.create_unknown_time_source()
        if start is None:
            return self._sample_calendar()
        return CalendarTimeSource(plant, np.full(len(self.indices), start), rate, timezone, is_dated=True)

    def create_batch_source(
        self,
        position: np.ndarray | int = 0,
        duration: np.ndarray | None = None,
        get_conditions: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> TimeFeatureSource:
        """Return a source with row 0 at `position` in a batch of `duration` rows, sampled by default.

        `get_conditions` maps the (result,) first rows of later batches to their (result, condition) values.
        """
        rngs = [create_rng(self.seed, RandomStream.HOPS, index) for index in self.indices]

        def sample_next_durations(first_rows: np.ndarray) -> np.ndarray:
            uniforms = np.array([rng.random(1) for rng in rngs])
            return self._sample_batch_rows(uniforms, get_conditions(first_rows) if get_conditions else None)[
                :, 0
            ]

        duration = self.sample_batch_durations() if duration is None else duration
        return BatchTimeSource(
            self.sampler.plant, np.broadcast_to(position, duration.shape), duration, sample_next_durations
        )

    def create_batch_window_source(self, window: int) -> TimeFeatureSource:
        """Return a source at a uniformly chosen window of the real batches, of which a long one has more."""
        result_count = len(self.indices)
        row_counts = self._sample_batch_rows(np.tile(np.linspace(0, 1, DURATION_POINTS), (result_count, 1)))
        window_counts = (row_counts - window + 1).clip(min=1e-6)
        selected = sample_indices(window_counts.cumsum(axis=1), self._uniforms["duration"])
        duration = row_counts[np.arange(result_count), selected]
        position = self._uniforms["position"] * (duration - window + 1).clip(min=1)
        return self.create_batch_source(position.astype(np.intp), duration)

    def _sample_calendar(self) -> CalendarTimeSource:
        plant, rate = self.sampler.plant, self.sampler.metadata.schema.sample_rate or 1.0
        fractions = plant.start_hour_fractions or (1.0,) * 24
        hours = sample_indices(np.cumsum([fractions], axis=1), self._quasi_uniforms[0])
        seconds = (hours + self._uniforms["minute"]) * SECONDS_PER_HOUR * rate // 1 / rate
        cycles = (self._uniforms["position"] * TIMETABLE_CYCLES).astype(np.int64)
        return CalendarTimeSource(
            plant, seconds + cycles * len(fractions) * SECONDS_PER_HOUR, rate, "", False
        )

    def _sample_batch_rows(self, uniforms: np.ndarray, conditions: np.ndarray | None = None) -> np.ndarray:
        """Return the (result, draw) durations at the probabilities `uniforms`."""
        metadata, durations = self.sampler.metadata, self.sampler.plant.batch_durations
        return sample_durations(
            metadata, durations, self.conditions if conditions is None else conditions, uniforms
        )[0]
