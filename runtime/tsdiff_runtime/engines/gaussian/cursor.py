"""The Gaussian engine's cursors, which sample spans ahead of the rows that are read."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import cached_property

import numpy as np

from tsdiff_runtime.engines.base import Cursor, SequencePlan
from tsdiff_runtime.engines.gaussian.conditioning import GaussianConditioning
from tsdiff_runtime.engines.gaussian.posterior import GaussianPosterior
from tsdiff_runtime.engines.gaussian.sampler import SeriesSampler, Span, Track, select_by_regime
from tsdiff_runtime.engines.rows import RowBlock
from tsdiff_runtime.resolution import Rounder
from tsdiff_runtime.schedules import GroupSchedule
from tsdiff_runtime.workers import map_ahead


class GaussianCursor(Cursor):
    """`batch_size` windows go to the sampler at a time, on up to `thread_count` threads."""

    def __init__(
        self, sampler: SeriesSampler, plan: SequencePlan, rounder: Rounder, batch_size: int, thread_count: int
    ) -> None:
        self._sampler, self._plan, self._rounder = sampler, plan, rounder
        self._batch_size, self._thread_count, self._next_row = batch_size, thread_count, 0
        self._tracks = [
            sampler.create_track(plan.seed, index, schedule, plan.schedule.regime, unit.effects)
            for index, schedule, unit in zip(plan.indices, plan.schedule.conditions, plan.units, strict=True)
        ]
        for track in self._tracks:
            track.onset_row = plan.schedule.onset_row
            if isinstance(plan.context, GaussianPosterior):
                plan.context.prepare_forecast(track, plan.seed)
            elif isinstance(plan.observed, GaussianPosterior):
                plan.observed.prepare_imputation(track)
        # Every track's joined spans that have unread rows.
        self._queues: dict[Track, deque[Span]] = {track: deque() for track in self._tracks}
        self._joined_spans = self._generate_spans(plan.lengths or [])

    def read_rows(self, row_count: int) -> RowBlock:
        rows = self._read_unrounded(row_count)
        self._rounder(rows.values)
        return rows

    def set_schedule(self, schedule: GroupSchedule) -> None:
        for track, conditions in zip(self._tracks, schedule.conditions, strict=True):
            if queue := self._queues[track]:  # a stream has sampled at most one segment too many
                self._sampler.rewind_track(queue.pop(), self._next_row)
            track.schedule, track.fixed_regimes = conditions, np.array([schedule.regime])
            track.onset_row = schedule.onset_row

    def close(self) -> None:
        self._joined_spans.close()

    def _read_unrounded(self, row_count: int) -> RowBlock:
        """Return the next rows in the sampler's output units."""
        start, shape, schema = self._next_row, (len(self._tracks), row_count), self._sampler.metadata.schema
        self._next_row = stop = start + row_count
        lengths = self._plan.lengths
        if lengths is None:  # the schedule may change, so nothing is sampled beyond the rows that are read
            self._joined_spans = self._generate_spans(lengths := [stop] * len(self._tracks))
        values = np.zeros((*shape, len(schema.channels)), np.float32)
        conditions = np.zeros((*shape, len(schema.conditions)), np.float32)
        regimes = np.zeros(shape, np.intp) if schema.regimes else None
        for result, (track, length) in enumerate(zip(self._tracks, lengths, strict=True)):
            queue, row, end = self._queues[track], start, min(stop, length)
            while row < end:
                while not queue:
                    span = next(self._joined_spans)
                    self._queues[span.track].append(span)
                span = queue[0]
                next_row = min(span.rows.stop, end)
                source = slice(row - span.rows.start, next_row - span.rows.start)
                target = slice(row - start, next_row - start)
                values[result, target] = span.values[source]
                conditions[result, target] = span.conditions[source if len(span.conditions) > 1 else 0]
                if regimes is not None and span.row_regimes is not None:
                    regimes[result, target] = span.row_regimes[source]
                if (row := next_row) == span.rows.stop:
                    queue.popleft()
            if start < end < stop:  # the last row's conditions label a result
                conditions[result, end - start :] = conditions[result, end - start - 1]
        return RowBlock(values, conditions, regimes)

    def _generate_spans(self, stops: Sequence[int]) -> Generator[Span, None, None]:
        """Yield joined spans, track by track, until every track reaches its row in `stops`."""
        sample, batches = self._sampler.sample_spans, self._plan_batches(stops)
        sampled = (
            map_ahead(sample, batches, self._thread_count)
            if self._thread_count > 1
            else (sample(batch) for batch in batches)
        )
        with closing(sampled):
            for spans in sampled:
                yield from map(self._sampler.join_span, spans)

    def _plan_batches(self, stops: Sequence[int]) -> Iterator[list[Span]]:
        spans, window_count = [], 0
        for track, stop in zip(self._tracks, stops, strict=True):
            while track.planned_rows < stop:
                spans.append(self._sampler.plan_span(track, stop - track.planned_rows))
                if (window_count := window_count + len(spans[-1].hops)) >= self._batch_size:
                    yield spans
                    spans, window_count = [], 0
        if spans:
            yield spans


class ImputationCursor(GaussianCursor):
    """Generates whole recordings at the first read, and conditions them on the observed values."""

    _read_row_count = 0

    def read_rows(self, row_count: int) -> RowBlock:
        self._read_row_count += row_count
        return self._imputed_rows.slice_rows(slice(self._read_row_count - row_count, self._read_row_count))

    @cached_property
    def _imputed_rows(self) -> RowBlock:
        posterior, sampler = self._plan.observed, self._sampler
        assert isinstance(posterior, GaussianPosterior)
        values, _, regimes = rows = self._read_unrounded(len(posterior.values))
        difference = (posterior.values - values) * select_by_regime(sampler.inverse_spread, regimes)
        correction = GaussianConditioning(sampler.model).complete_difference(
            difference, lambda rows: posterior.get_cluster_log_likelihoods(rows).argmax(axis=1)
        )
        values += correction * select_by_regime(sampler.model.spread, regimes)
        observed = posterior.recording.values
        np.copyto(self._rounder(values), observed, where=np.isfinite(observed))
        return rows
