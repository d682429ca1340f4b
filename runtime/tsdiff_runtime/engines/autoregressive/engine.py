"""The autoregressive engine: diffusion samples a coarse block, and a decoder samples its rows one by one."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from tsdiff_runtime.backends.base import Backend
from tsdiff_runtime.bundle.autoregressive import CONTEXT_ROWS, LOOKAHEAD_ROWS
from tsdiff_runtime.bundle.metadata import REGIME, ModelMetadata
from tsdiff_runtime.conditions import ConditionSampler
from tsdiff_runtime.engines.autoregressive.chains import PlantSampler
from tsdiff_runtime.engines.autoregressive.cursor import AutoregressiveCursor, get_requested_column_mask
from tsdiff_runtime.engines.autoregressive.decoder.compiled import TILE_RESULTS
from tsdiff_runtime.engines.autoregressive.decoder.interface import BlockDecoder
from tsdiff_runtime.engines.autoregressive.imputation import CHUNK_ROWS
from tsdiff_runtime.engines.autoregressive.initialization import ChainInitializer
from tsdiff_runtime.engines.autoregressive.posterior import AutoregressivePosterior
from tsdiff_runtime.engines.base import Cursor, Posterior, SequenceEngine, SequencePlan, Unit, WindowPlan
from tsdiff_runtime.engines.rows import RowBlock
from tsdiff_runtime.graphs import NOISE
from tsdiff_runtime.inputs import Inputs
from tsdiff_runtime.observed import ObservedRecording
from tsdiff_runtime.origin import ResultKind
from tsdiff_runtime.workers import map_ahead, split_range

# A larger group would leave a core's cache, and a smaller one not amortize the calls for a block.
MIN_GROUP_SIZE, MAX_GROUP_SIZE, GROUP_COLUMNS = 64, 256, 2048


class AutoregressiveEngine(SequenceEngine):
    chunk_rows = CHUNK_ROWS

    def __init__(self, metadata: ModelMetadata, backend: Backend, decoder: BlockDecoder) -> None:
        super().__init__(metadata, backend)
        self._sampler = PlantSampler(metadata, self._sample_coarse, decoder)
        self._plant = self._sampler.plant

    @property
    def knows_lifetimes(self) -> bool:
        return bool(self._plant.life_durations)

    def get_group_size(self, kind: ResultKind, result_count: int, row_count: int) -> int:
        aligned = GROUP_COLUMNS // len(self._plant.columns) // TILE_RESULTS * TILE_RESULTS
        preferred = min(max(aligned, MIN_GROUP_SIZE), MAX_GROUP_SIZE)
        # With a group for every worker, a GPU samples one group's next block while the others are decoded.
        per_worker = max(self._sampler.decoder.min_group_size, -(-result_count // self.backend.workers))
        return max(1, min(preferred, per_worker, self.get_task_capacity(row_count)))

    def generate_windows(self, plan: WindowPlan) -> RowBlock:
        """A requested class holds on every row, and a requested number on the last."""
        seed, indices, conditions = plan.seed, plan.indices, plan.conditions
        initializer = ChainInitializer(
            self._sampler, seed, indices, conditions.draw_window_conditions(seed, indices)
        )
        regimes = np.full((len(indices), self.metadata.window), conditions.regime)
        class_names = [condition.name for condition in self.metadata.schema.conditions if condition.classes]
        return self._decode_windows(
            initializer, regimes, conditions.requested_names, class_names, plan.start_time, plan.timezone
        )

    def sample_windows(
        self, conditions: np.ndarray, regimes: np.ndarray | None, seed: int, first_index: int
    ) -> np.ndarray:
        def sample_group(offsets: range) -> np.ndarray:
            indices = range(first_index + offsets.start, first_index + offsets.stop)
            initializer = ChainInitializer(self._sampler, seed, indices, conditions[offsets])
            requested_names = (*self.capabilities.generated_conditions, REGIME)
            return self._decode_windows(
                initializer, None if regimes is None else regimes[offsets], requested_names
            ).values

        group_size = self.get_group_size("windows", len(conditions), self.metadata.window)
        groups = split_range(range(len(conditions)), group_size)
        with closing(map_ahead(sample_group, groups, self.backend.workers)) as results:
            return np.concatenate(list(results))

    def draw_units(self, seed: int, indices: range, conditions: np.ndarray) -> list[Unit]:
        initializer, count = ChainInitializer(self._sampler, seed, indices, conditions), len(indices)
        lifetimes = initializer.sample_lives() if self.knows_lifetimes else [None] * count
        durations = (
            initializer.sample_batch_durations().tolist() if self._plant.batch_durations else [0] * count
        )
        return [
            Unit(values, lifetime, batch_rows=duration)
            for values, lifetime, duration in zip(conditions, lifetimes, durations, strict=True)
        ]

    def infer_posterior(self, recording: ObservedRecording, prior: ConditionSampler) -> Posterior:
        return AutoregressivePosterior(self._sampler, recording, prior)

    def create_cursor(self, plan: SequencePlan, thread_count: int = 1) -> Cursor:
        """Every row depends on the previous one, so the cursor uses no threads."""
        return AutoregressiveCursor(self._sampler, plan)

    def _sample_coarse(self, inputs: Inputs) -> np.ndarray:
        """On the CPU, a call with one block takes another matrix kernel, whose rounding can change a draw.

        An even batch leaves no such call, and keeps a result independent of the size of its group.
        """
        count = len(inputs[NOISE])
        if count % 2 and self.backend.name == "cpu":
            inputs = {name: np.concatenate([array, array[-1:]]) for name, array in inputs.items()}
        return self.run_sampler(inputs)[:count]

    def _decode_windows(
        self,
        initializer: ChainInitializer,
        regimes: np.ndarray | None,
        requested_names: Sequence[str],
        constant_names: Sequence[str] = (),
        start_time: float | None = None,
        timezone: str = "",
    ) -> RowBlock:
        """Return one block per result. `regimes` is (window, row), with −1 where it is sampled.

        A requested condition is fixed on every row if it is in `constant_names`, and otherwise on the last.
        """
        metadata, conditions, fixed = self.metadata, initializer.conditions[:, None], None
        is_requested = get_requested_column_mask(self._sampler, requested_names)
        if is_requested.any():
            if regimes is not None:
                regimes = np.pad(regimes, ((0, 0), (CONTEXT_ROWS, LOOKAHEAD_ROWS)), "edge")
            row_count = CONTEXT_ROWS + metadata.window + LOOKAHEAD_ROWS
            missing = np.full((len(conditions), row_count, len(metadata.schema.channels)), np.nan)
            fixed = self._sampler.quantizer.quantize_rows(RowBlock(missing, conditions, regimes))
            fixed[..., ~is_requested] = np.nan
            for index, column in enumerate(self._plant.columns):
                if column.role == "condition" and column.name not in constant_names:
                    fixed[:, : -1 - LOOKAHEAD_ROWS, index] = fixed[:, -LOOKAHEAD_ROWS:, index] = np.nan
        if fixed is not None and start_time is None:  # a random time would often contradict the fixed values
            time_source = initializer.create_unknown_time_source()
        elif self._plant.batch_durations:
            time_source = initializer.create_batch_window_source(metadata.window)
        else:
            time_source = initializer.create_calendar_source(start_time, timezone)
        onsets = initializer.sample_window_onsets()
        chains = initializer.create_chains(lambda _: (conditions, fixed), time_source, onsets=onsets)
        return chains.read_rows(metadata.window)
