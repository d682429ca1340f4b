"""Sample as much of long recordings, lives or batches as the measures need, and cut windows from it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tsdiff_edge.evaluation.reference import compute_sample_size
from tsdiff_runtime import Generator, TsdiffError, Windows
from tsdiff_runtime.bundle.metadata import REGIME
from tsdiff_runtime.engines.capabilities import get_capabilities
from tsdiff_runtime.io.readers.base import ArrayReader, GeneratedFile

MAX_VALUES = 2**23
MIN_RECORDING_WINDOWS = 100  # read from every recording; more if there are few recordings
GENERATED_VALUES, GENERATED_RECORDINGS, GENERATED_LIVES = 2**20, 24, 200


@dataclass(frozen=True, eq=False)
class SeriesSample:
    head: Windows  # the first rows of the first results
    tenths: tuple[Windows, Windows] | None  # rows of their first and last tenths, at constant conditions
    is_truncated: bool = False  # `head` omits some results or rows

    @classmethod
    def from_file(cls, file: GeneratedFile) -> "SeriesSample":
        layout = file.layout
        template = replace(
            file.read_range(range(1), range(1)), lengths=layout.lengths, start_times=layout.start_times
        )
        return cls._read_sample(template, len(layout.indices), layout.row_count, file.read_arrays)

    @classmethod
    def from_windows(cls, windows: Windows) -> "SeriesSample":
        def read_arrays(results: range, rows: range) -> tuple[np.ndarray, dict[str, np.ndarray]]:
            index = slice(results.stop), slice(rows.start, rows.stop)
            return windows.values[index], {
                name: array[index[: array.ndim]] for name, array in windows.conditions.items()
            }

        return cls._read_sample(windows, len(windows), windows.values.shape[1], read_arrays)

    @classmethod
    def _read_sample(
        cls, template: Windows, result_count: int, row_count: int, read_arrays: ArrayReader
    ) -> "SeriesSample":
        window, channel_count = template.origin.window, len(template.channels)
        # Lives are read whole.
        min_rows = (
            row_count if template.lengths is not None else min(row_count, MIN_RECORDING_WINDOWS * window)
        )
        results = range(result_count)[: max(1, MAX_VALUES // (min_rows * channel_count))]
        head_rows = min(row_count, MAX_VALUES // (len(results) * channel_count))
        lengths = (
            None if template.lengths is None else np.minimum(template.lengths[: len(results)], head_rows)
        )

        def read_rows(rows: range) -> Windows:
            values, conditions = read_arrays(results, rows)
            return replace(
                template, values=values, conditions=conditions, lengths=lengths, first_row=rows.start
            )

        head, tenth_rows = read_rows(range(head_rows)), min(row_count // 10, head_rows // 2)
        metadata, requested = template.origin.metadata, template.origin.request.conditions
        sampled = [
            REGIME,
            *(
                name
                for name in (get_capabilities(metadata).generated_conditions if metadata else ())
                if name not in requested
            ),
        ]
        is_truncated = len(results) < result_count or head_rows < row_count
        is_constant = all(name in sampled or array.ndim == 1 for name, array in head.conditions.items())
        if template.origin.kind != "recordings" or not is_constant or not tenth_rows:
            return cls(head, None, is_truncated)
        tenths = read_rows(range(tenth_rows)), read_rows(range(row_count - tenth_rows, row_count))
        return cls(head, tenths, is_truncated)

    @property
    def lengths(self) -> np.ndarray:
        head = self.head
        return np.full(len(head), head.values.shape[1]) if head.lengths is None else head.lengths


def cut_random_windows(
    values: np.ndarray, conditions: dict[str, np.ndarray], lengths: np.ndarray, window: int, seed: int
) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]:
    """Return windows at random offsets in padded results, their conditions and (result, row) starts."""
    starts = np.argwhere(np.arange(values.shape[1]) <= lengths[:, None] - window)
    if not len(starts):
        raise TsdiffError(f"The recordings are shorter than the model's window, {window} rows.")
    # Cover the recordings at most four times, since overlapping windows add little information.
    count = min(
        compute_sample_size(window, values.shape[2]), 4 * len(starts) // window + len(values), len(starts)
    )
    starts = np.random.default_rng(seed).choice(starts, count, replace=False)
    results, rows = starts[:, :1], starts[:, 1:] + np.arange(window)
    labels = {
        name: array[results[:, 0]]
        if array.ndim == 1
        else array[results, rows][:, slice(None) if name == REGIME else -1]
        for name, array in conditions.items()
    }
    return values[results, rows], labels, starts


def generate_series_samples(generator: Generator, seed: int) -> list[SeriesSample]:
    """Return recordings at fixed conditions and, if the model supports them, whole lives or batches."""
    window, channel_count = generator.metadata.window_shape
    row_count = max(10 * window, GENERATED_VALUES // (GENERATED_RECORDINGS * max(channel_count, 4)))
    recordings = generator.generate(GENERATED_RECORDINGS, length=row_count, seed=seed)
    outputs = [recordings, generate_whole_runs(generator, seed, MAX_VALUES)]
    return [SeriesSample.from_windows(output) for output in outputs if output is not None]


def generate_whole_runs(generator: Generator, seed: int, max_values: int) -> Windows | None:
    """Return lives or batches of at most `max_values` values with padding, if the model generates either."""
    if not (generator.knows_lifetimes or get_capabilities(generator.metadata).max_batch_rows):
        return None
    request: dict[str, Any] = {"lives" if generator.knows_lifetimes else "batches": True, "seed": seed}
    max_rows = generator.create_job(GENERATED_LIVES, **request).layout.row_count
    count = min(GENERATED_LIVES, max_values // (max_rows * len(generator.metadata.schema.channels)))
    return generator.generate(count, **request) if count else None
