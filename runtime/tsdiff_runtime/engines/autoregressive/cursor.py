"""The autoregressive engine's cursor: a batch of chains, with the values that a plan fixes."""

from collections.abc import Sequence

import numpy as np

from tsdiff_runtime.bundle.autoregressive import LATENT_REGIME_WINDOWS
from tsdiff_runtime.draws import RandomStream, create_rng
from tsdiff_runtime.engines.autoregressive.chains import ChainBatch, PlantSampler, RowSchedule
from tsdiff_runtime.engines.autoregressive.class_ages import find_onsets
from tsdiff_runtime.engines.autoregressive.imputation import GapImputer
from tsdiff_runtime.engines.autoregressive.initialization import ChainInitializer
from tsdiff_runtime.engines.autoregressive.moments import Covariates
from tsdiff_runtime.engines.autoregressive.posterior import AutoregressivePosterior, infer_latent_regimes
from tsdiff_runtime.engines.autoregressive.time_features import RowTimes, TimeFeatureSource
from tsdiff_runtime.engines.base import Cursor, SequencePlan
from tsdiff_runtime.engines.rows import RowBlock
from tsdiff_runtime.prognosis.offsets import draw_offsets, select_offset_rows
from tsdiff_runtime.schedules import GroupSchedule


class AutoregressiveCursor(Cursor):
    """Rows are decoded only as they are read, so a new schedule has nothing to undo."""

    def __init__(self, sampler: PlantSampler, plan: SequencePlan) -> None:
        self._sampler, self._plan, self._batch_durations = sampler, plan, sampler.plant.batch_durations
        conditions = np.array([unit.conditions for unit in plan.units])
        self._initializer = ChainInitializer(sampler, plan.seed, plan.indices, conditions)
        self._imputer, self._schedule = None, plan.schedule
        if isinstance(plan.context, AutoregressivePosterior):
            self._chains = self._start_forecast(plan.context)
        elif isinstance(plan.observed, AutoregressivePosterior):
            self._chains = self._start_imputation(plan.observed)
            self._imputer = GapImputer(self._chains, plan.observed.recording, plan.observed.quantized)
        else:
            self._chains = self._start_new_units()

    def read_rows(self, row_count: int) -> RowBlock:
        return (self._imputer or self._chains).read_rows(row_count)

    def set_schedule(self, schedule: GroupSchedule) -> None:
        self._schedule = schedule
        self._chains.set_schedule(build_row_schedule(self._sampler, schedule))

    def _get_conditions(self, rows: np.ndarray) -> np.ndarray:
        """Return the (result, condition) values on one of the (result,) `rows` for every result."""
        pairs = zip(self._schedule.conditions, rows[:, None], strict=True)
        return np.concatenate([schedule.evaluate(row)[0] for schedule, row in pairs])

    def _sample_first_durations(self) -> np.ndarray:
        """Return the (result,) row counts of the batches at row 0. A whole batch has the planned length."""
        first_rows = np.zeros(len(self._plan.indices), np.intp)
        conditions = None if self._plan.is_one_batch else self._get_conditions(first_rows)
        return self._initializer.sample_batch_durations(conditions)

    def _start_new_units(self) -> ChainBatch:
        plan, initializer = self._plan, self._initializer
        # A random time of day, or position in a batch, would often contradict a requested state.
        has_fixed_state = get_requested_column_mask(self._sampler, plan.schedule.requested_names).any()
        if has_fixed_state and not plan.is_one_batch and (self._batch_durations or plan.start_time is None):
            time_source = initializer.create_unknown_time_source()
        elif self._batch_durations:
            time_source = initializer.create_batch_source(
                0, self._sample_first_durations(), self._get_conditions
            )
        else:
            time_source = initializer.create_calendar_source(plan.start_time, plan.timezone)
        return initializer.create_chains(build_row_schedule(self._sampler, plan.schedule), time_source)

    def _start_forecast(self, context: AutoregressivePosterior) -> ChainBatch:
        """Return chains whose decoder has read the context's last window. Its rows have negative numbers."""
        sampler, initializer, row_count = self._sampler, self._initializer, len(context.quantized)
        if self._batch_durations:  # the context is assumed to begin with a batch
            position = row_count * (row_count < self._batch_durations[0].row_counts[-1])
            time_source = initializer.create_batch_source(
                position, self._sample_first_durations().clip(min=position), self._get_conditions
            )
        else:
            time_source = self._create_observed_time_source()
        schedule = build_row_schedule(sampler, self._plan.schedule, context.quantized, -row_count)
        warmup_rows = min(row_count, sampler.metadata.window)
        # A class is assumed to begin with the context, unless the file lists an earlier one.
        listed = np.nan_to_num(context.recording.conditions, nan=-1)
        onsets = find_onsets(np.arange(-row_count, 0), listed, np.array(-row_count))
        chains = initializer.create_chains(schedule, time_source, -warmup_rows, onsets[-warmup_rows])
        if len(rows := select_offset_rows(sampler.metadata, row_count)):
            ages, times = (rows - row_count)[:, None] - onsets[rows], time_source(rows - row_count)[1]
            chains.offsets = self._draw_offsets(rows, context.quantized[rows], ages, times)
        if sampler.regime_chain:
            rows = np.arange(-min(row_count, LATENT_REGIME_WINDOWS * sampler.metadata.window), 0)
            conditions, observed = schedule(rows)
            assert observed is not None
            covariates = Covariates(conditions, rows[:, None] - onsets[rows], time_source(rows)[1], observed)
            standardized = sampler.moments.evaluate_rows(covariates).standardize(observed - chains.offsets)
            chains.latent_regimes = infer_latent_regimes(sampler.plant, standardized)
        chains.read_context(context.recording)
        return chains

    def _draw_offsets(
        self, rows: np.ndarray, observed: np.ndarray, ages: np.ndarray, times: RowTimes
    ) -> np.ndarray:
        """Return (result, 1, column) quantized offsets, from `observed` on the context's `rows`."""
        plan, histories = self._plan, [unit.history for unit in self._plan.units if unit.history]
        conditions = np.stack([history.evaluate(rows)[0] for history in histories])
        observed = np.broadcast_to(observed, (len(histories), *observed.shape))
        moments = self._sampler.moments.evaluate_rows(Covariates(conditions, ages, times, observed))
        offsets = [
            draw_offsets(residuals, create_rng(plan.seed, RandomStream.POSTERIOR, index, 1))
            for index, residuals in zip(plan.indices, observed - moments.location, strict=True)
        ]
        is_continuous = [
            column.role == "channel" and not column.levels for column in self._sampler.plant.columns
        ]
        return np.array(offsets)[:, None] * np.array(is_continuous)

    def _start_imputation(self, observed: AutoregressivePosterior) -> ChainBatch:
        row_count, durations = len(observed.quantized), self._batch_durations
        if durations and durations[0].row_counts[0] <= row_count <= durations[0].row_counts[-1]:
            time_source = self._initializer.create_batch_source(
                0, np.full(len(self._plan.indices), row_count)
            )
        else:
            time_source = self._create_observed_time_source()
        schedule = build_row_schedule(self._sampler, self._plan.schedule, observed.quantized)
        return self._initializer.create_chains(schedule, time_source)

    def _create_observed_time_source(self) -> TimeFeatureSource:
        """Real rows without dates get no random time, which they might contradict."""
        if self._plan.start_time is None:
            return self._initializer.create_unknown_time_source()
        return self._initializer.create_calendar_source(self._plan.start_time, self._plan.timezone)


def get_requested_column_mask(sampler: PlantSampler, requested_names: Sequence[str]) -> np.ndarray:
    """Return the (column,) mask of the conditions and the regime that are in `requested_names`."""
    return np.array(
        [column.role != "channel" and column.name in requested_names for column in sampler.plant.columns]
    )


def build_row_schedule(
    sampler: PlantSampler, group: GroupSchedule, observed: np.ndarray | None = None, first_row: int = 0
) -> RowSchedule:
    """Return a schedule that fixes the `observed` values, and the requested conditions elsewhere.

    `observed` holds (row, column) quantized values from `first_row` on, with NaN where missing. A request
    does not apply to the missing values of a forecast's context, whose rows are negative.
    """
    is_requested = get_requested_column_mask(sampler, group.requested_names)
    channel_count = len(sampler.metadata.schema.channels)

    def evaluate(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        conditions = np.stack(
            np.broadcast_arrays(*(schedule.evaluate(rows)[0] for schedule in group.conditions))
        )
        if observed is None and not is_requested.any():
            return conditions, None
        missing = np.full((len(conditions), len(rows), channel_count), np.nan)
        fixed = sampler.quantizer.quantize_rows(RowBlock(missing, conditions, np.array(group.regime)))
        fixed[..., ~is_requested] = np.nan
        if observed is not None:
            in_range = (rows >= first_row) & (rows < first_row + len(observed))
            values = observed[rows[in_range] - first_row]
            follows_request = np.isnan(values) & (rows[in_range, None] >= 0)
            fixed[:, in_range] = np.where(follows_request, fixed[:, in_range], values)
        return conditions, fixed

    return evaluate
