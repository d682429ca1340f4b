"""Turn a request into plans: every result's length, condition schedule, observed values and timestamps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from tsdiff_runtime.bundle.manifest import compute_sha256
from tsdiff_runtime.bundle.metadata import HI
from tsdiff_runtime.conditions import ConditionSampler
from tsdiff_runtime.coverage import describe_long_episodes, describe_unseen_months
from tsdiff_runtime.dates import is_now, resolve_start
from tsdiff_runtime.draws import resolve_seed
from tsdiff_runtime.engines.base import Posterior, SequenceEngine, SequencePlan, Unit, WindowPlan
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.writers.layout import OutputLayout
from tsdiff_runtime.observed import ObservedRecording
from tsdiff_runtime.onset import Onset
from tsdiff_runtime.origin import Origin, RequestRecord, get_start_timestamps
from tsdiff_runtime.request import GenerationRequest
from tsdiff_runtime.schedules import AgeingSchedule, ConditionSchedule, RampSchedule
from tsdiff_runtime.workers import split_range

MAX_DRAWN_LENGTHS = 10**6  # of lives or batches, all of which are drawn before anything is written
LENGTH_GROUP_SIZE = 1024  # units that are drawn at a time for their lengths


class Planner:
    """Checks a request against a model, and plans its results in groups.

    Attributes:
        conditions: The requested conditions.
        origin: The record of the request, with the seed and the start resolved.
        layout: The shape of the whole output.
        onset: The requested onset, or None.
    """

    def __init__(
        self,
        engine: SequenceEngine,
        model_sha256: str,
        request: GenerationRequest,
        conditions: ConditionSampler,
        is_stream: bool = False,
    ) -> None:
        """A stream is one recording or forecast, with a plan that has no lengths."""
        self.engine, self._request, self.conditions, self._is_stream = engine, request, conditions, is_stream
        self._kind, self._schema = request.kind, engine.metadata.schema
        self._row_count = request.length or engine.metadata.window
        self._sources = [] if request.source is None else self._read_sources()
        self._check_request()
        self.onset = (
            None if request.onset is None else Onset(engine.metadata, conditions.classes, request.onset)
        )
        self.origin = self._create_origin(model_sha256)
        self._indices = request.select_indices(self.origin.request.count)
        self.layout = self._create_layout()
        self._check_onset_row()

    def get_class_first_rows(self) -> dict[tuple[int, int], int]:
        """Return the row at which every requested (condition index, class index) begins."""
        onset = self.onset
        return {
            (index, class_index): onset.row if onset and index in onset.normal_classes else 0
            for index, class_index in self.conditions.classes.items()
        }

    def list_notes(self) -> list[str]:
        """Return a sentence for every part of the request that the training data does not cover."""
        metadata, layout = self.engine.metadata, self.layout
        row_count = layout.row_count if layout.lengths is None else int(layout.lengths.min())
        class_rows = {key: row_count - first_row for key, first_row in self.get_class_first_rows().items()}
        notes = list(describe_long_episodes(metadata, class_rows))
        if (start_times := get_start_timestamps(self.origin, layout.start_times)) is not None:
            notes += describe_unseen_months(metadata, start_times, layout.row_count, self.origin.timezone)
        return notes

    def plan_windows(self) -> Iterator[WindowPlan]:
        origin = self.origin
        group_size = self.engine.get_group_size(self._kind, len(self._indices), self._row_count)
        for indices in split_range(self._indices, group_size):
            yield WindowPlan(origin.seed, indices, self.conditions, origin.start, origin.timezone)

    def plan_sequences(self, group_size: int) -> Iterator[SequencePlan]:
        """Yield plans of at most `group_size` results, in order. A group has at most one real recording."""
        if not self._sources:
            yield from map(self._plan_new_units, split_range(self._indices, group_size))
            return
        draw_count, start, stop = self._request.count, self._indices.start, self._indices.stop
        # A forecast's request says nothing about the conditions of its context.
        prior = self.conditions if self._kind == "filled" else self.conditions.without_request()
        for number, source in enumerate(self._sources):
            if source_indices := range(max(start, number * draw_count), min(stop, (number + 1) * draw_count)):
                posterior = self.engine.infer_posterior(source, prior)
                for indices in split_range(source_indices, group_size):
                    yield self._plan_inferred_units(indices, posterior)

    def _plan_new_units(self, indices: range) -> SequencePlan:
        units = self._draw_units(indices)
        lengths = [self._get_length(unit) for unit in units]
        if self._kind == "lives":  # a range is not a ramp here: every life keeps one value from it
            schedules = [
                self._add_ageing(RampSchedule(unit.conditions, unit.conditions, 1), unit, length)
                for unit, length in zip(units, lengths, strict=True)
            ]
        else:
            endpoints = self.conditions.draw_endpoints(self.origin.seed, indices)
            schedules = [
                self.conditions.create_schedule(first, last, length, unit.hi_excess)
                for first, last, length, unit in zip(*endpoints, lengths, units, strict=True)
            ]
        return self._create_plan(indices, units, schedules, lengths, self.origin.start)

    def _plan_inferred_units(self, indices: range, posterior: Posterior) -> SequencePlan:
        seed, source = self.origin.seed, posterior.recording
        units = posterior.draw_units(seed, indices)
        start_time = self._get_start_time(source) if self.origin.start is None else self.origin.start
        if self._kind == "filled":
            histories = [unit.history for unit in units if unit.history]
            plan = self._create_plan(indices, units, histories, [len(source.values)] * len(units), start_time)
            return replace(plan, observed=posterior)
        schedules = []
        for index, unit in zip(indices, units, strict=True):
            schedule = self.conditions.continue_schedule(
                seed, index, unit.conditions, self._row_count, unit.hi_excess
            )
            schedules.append(
                self._add_ageing(schedule, unit, unit.remaining_rows) if self._is_ageing else schedule
            )
        plan = self._create_plan(indices, units, schedules, [self._row_count] * len(units), start_time)
        return replace(plan, context=posterior)

    def _create_plan(
        self,
        indices: range,
        units: Sequence[Unit],
        schedules: Sequence[ConditionSchedule],
        lengths: Sequence[int],
        start_time: float | None,
    ) -> SequencePlan:
        return SequencePlan(
            self.origin.seed,
            indices,
            units,
            self.conditions.group_schedules(schedules, self.onset),
            None if self._is_stream else lengths,
            start_time,
            self.origin.timezone,
            is_one_batch=self._kind == "batches",
        )

    def _add_ageing(
        self, schedule: ConditionSchedule, unit: Unit, remaining_rows: float
    ) -> ConditionSchedule:
        """`remaining_rows` of the unit's life count from row 0."""
        assert self.conditions.hi_index is not None
        assert unit.lifetime is not None
        return AgeingSchedule(schedule, self.conditions.hi_index, unit.lifetime, remaining_rows - 1)

    def _draw_units(self, indices: range) -> list[Unit]:
        seed = self.origin.seed
        return self.engine.draw_units(seed, indices, self.conditions.draw_conditions(seed, indices))

    def _get_length(self, unit: Unit) -> int:
        if self._kind == "lives" and unit.lifetime:
            return unit.lifetime.row_count
        return unit.batch_rows if self._kind == "batches" else self._row_count

    def _get_start_time(self, source: ObservedRecording) -> float | None:
        """Return the timestamp of row 0 of the results of `source`. A forecast begins after it."""
        return (
            source.start_time if self._kind == "filled" else source.compute_end_time(self._schema.sample_rate)
        )

    @property
    def _is_ageing(self) -> bool:
        """Whether hi goes on declining in a forecast."""
        return self.engine.knows_lifetimes and HI not in self.conditions.requested_names

    def _read_sources(self) -> list[ObservedRecording]:
        # Imported on use, since the table readers are slow to load.
        from tsdiff_runtime.io.tables.observed import read_observed

        source = self._request.source
        if self._kind == "filled":
            return read_observed(source, self._schema, False, self.engine.capabilities.generated_conditions)
        recordings = read_observed(source, self._schema, not self._is_stream)
        return [recording.trim_missing_tail() for recording in recordings[-1 if self._is_stream else 0 :]]

    def _check_request(self) -> None:
        kind, conditions = self._kind, self.conditions
        if self._request.shard and is_now(self._request.start):
            raise TsdiffError("'now' differs from shard to shard. Give every part the same date as --start.")
        if self._is_stream:
            conditions.check_constant()
        elif kind == "windows":
            conditions.check_array_lengths(self._request.count, kind)
        elif kind in ("lives", "batches"):
            conditions.check_array_lengths(None, kind)
        else:
            for row_count in (
                {len(s.values) for s in self._sources} if kind == "filled" else [self._row_count]
            ):
                conditions.check_array_lengths(row_count, "rows")
        if kind == "batches" and not self.engine.capabilities.max_batch_rows:
            raise TsdiffError(
                "This model did not train on batches: eight or more recordings that follow one trajectory "
                "from start to end. If the data has them, name their ID column with --run-column."
            )
        if kind == "lives" and not self.engine.knows_lifetimes:
            hint = (
                "Train with --run-to-failure or --events."
                if self.conditions.hi_index is None
                else "Use --length N --hi 1:0 instead."
            )
            raise TsdiffError(
                "This model did not train on recordings along which hi falls, "
                f"so it knows no lifetimes. {hint}"
            )
        if kind == "lives" and HI in conditions.requested_names:
            raise TsdiffError("A whole life runs from new to failed, so --lives takes no --hi.")

    def _check_onset_row(self) -> None:
        lengths = self.layout.lengths
        row_count = self._row_count if lengths is None else int(lengths.min())
        if self.onset and not self._is_stream and self.onset.row >= row_count:
            limit = "the length" if lengths is None else f"the length of the shortest of the {self._kind}"
            raise TsdiffError(f"--onset is {self.onset.row:,}, expected a row below {limit}, {row_count:,}.")

    def _create_origin(self, model_sha256: str) -> Origin:
        request, sources, kind = self._request, self._sources, self._kind
        start_time, timezone = None, sources[0].timezone if sources else ""
        if request.start is not None:
            start_time, timezone = resolve_start(request.start, self._schema)
        record = RequestRecord(
            request.count * max(len(sources), 1), dict(self.conditions.formatted), {}, start_time, timezone
        )
        if self._is_stream:  # it has no layout to hold the start time of its context
            kind = "recordings"
            if sources and start_time is None:
                record = structs.replace(record, start=self._get_start_time(sources[0]))
        else:
            if kind in ("recordings", "continued"):
                record.options["length"] = str(self._row_count)
            if self.onset:
                record.options["onset"] = str(self.onset.row)
            if sources:
                record.options["source"] = compute_sha256(b"".join(s.values.tobytes() for s in sources))
        return Origin.from_model(
            self.engine.metadata,
            resolve_seed(request.seed),
            model_sha256,
            self.engine.backend.name,
            kind,
            record,
        )

    def _create_layout(self) -> OutputLayout:
        indices, sources, per_row = self._indices, self._sources, self._list_per_row_conditions()
        if self._kind in ("lives", "batches"):
            if len(indices) > MAX_DRAWN_LENGTHS:
                raise TsdiffError(
                    f"One output holds at most {MAX_DRAWN_LENGTHS:,} {self._kind}. Split them with --shard."
                )
            groups = map(self._draw_units, split_range(indices, LENGTH_GROUP_SIZE))
            lengths = np.array([self._get_length(unit) for units in groups for unit in units])
            return OutputLayout(indices, int(lengths.max()), per_row, lengths)
        layout = OutputLayout(indices, self._row_count, per_row)
        if not sources:
            return layout
        source_numbers = np.array(indices) // self._request.count
        if self._kind == "filled":
            source_lengths = np.array([len(source.values) for source in sources])
            lengths = source_lengths[source_numbers]
            layout = OutputLayout(
                indices, int(lengths.max()), per_row, lengths if np.ptp(source_lengths) else None
            )
        if any(source.machine for source in sources):
            layout = replace(
                layout, machines=np.array([source.machine for source in sources])[source_numbers]
            )
        start_times = [self._get_start_time(source) for source in sources]
        if self.origin.start is None and self._schema.sample_rate and None not in start_times:
            layout = replace(layout, start_times=np.array(start_times)[source_numbers])
        time_axes = [source.compute_next_time_axis() for source in sources]
        if self.origin.start is None and self._kind == "continued" and None not in time_axes:
            layout = replace(layout, time_axes=np.array(time_axes)[source_numbers])
        return layout

    def _list_per_row_conditions(self) -> tuple[str, ...]:
        """Return the names of the conditions that the output stores for every row."""
        schema, generated = self._schema, self.engine.capabilities.generated_conditions
        if self._is_stream or self.onset:
            return schema.condition_names
        if self._kind == "windows":  # a continuous condition is that of the window's last row
            return tuple(c.name for c in schema.conditions if c.classes and c.name in generated)
        if self._kind == "lives":
            return (HI, *generated)
        names = {*self.conditions.varying_names, *set(generated).difference(self.conditions.requested_names)}
        if self._kind == "filled":
            for listed in (source.conditions for source in self._sources):
                # One that is listed on some rows only also varies.
                varies = (listed != listed[:1]).any(axis=0) & ~np.isnan(listed).all(axis=0)
                names.update(np.compress(varies, schema.condition_names))
            if self.engine.knows_lifetimes:
                names.add(HI)
        if self._kind == "continued" and self._is_ageing:
            names.add(HI)
        return tuple(name for name in schema.condition_names if name in names)
