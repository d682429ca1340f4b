"""Select the generated recordings that stand for the real ones, and compare their span and their alarms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.timing import get_local_times
from tsdiff_edge.evaluation.alarm_expressions import Alarm
from tsdiff_edge.evaluation.alarms import DEFAULT_DELAY, AlarmComparison, build_default_alarms, compare_alarms
from tsdiff_edge.evaluation.candidate import Candidate
from tsdiff_edge.evaluation.comparison import is_comparable
from tsdiff_edge.evaluation.generated_rows import convert_to_recordings
from tsdiff_edge.evaluation.reference import Reference
from tsdiff_edge.evaluation.rows import draw_row_indices, get_months, select_spans
from tsdiff_edge.evaluation.series_sample import SeriesSample
from tsdiff_edge.evaluation.span import SpanComparison, compare_spans
from tsdiff_edge.evaluation.strata import assign_strata, covers_year
from tsdiff_runtime import Generator
from tsdiff_runtime.dates import format_timestamp
from tsdiff_runtime.engines.capabilities import get_capabilities
from tsdiff_runtime.windows import decode_conditions

REPLICA_VALUES = 2**19
MAX_REPLICAS = 4  # of each real recording
MAX_SEGMENTS = 48


@dataclass(frozen=True, eq=False)
class RecordingChecks:
    kind: str  # of the generated results
    real: Recordings  # under the generated classes, bands and months
    generated: Recordings | None  # None for plain windows
    span: SpanComparison | None  # None where the generated recordings are expected to differ from real ones
    alarms: list[AlarmComparison]


def check_recordings(
    candidate: Candidate,
    samples: Sequence[SeriesSample],
    real: Recordings,
    reference: Reference,
    meters: Sequence[str],
    alarms: Sequence[Alarm],
    alarm_delay: int | None,
    seed: int,
) -> RecordingChecks:
    """Return the comparisons with `real`. Without `alarms`, the default ones are counted in recordings."""
    delay = (1 if alarms else DEFAULT_DELAY) if alarm_delay is None else alarm_delay
    if not samples:
        return RecordingChecks("windows", real, None, None, compare_alarms(alarms, delay, real, None, None))
    head = samples[-1].head
    kind, is_alike = head.origin.kind, is_comparable(head.origin.kind, real)
    if isinstance(candidate, Generator) and kind == "recordings":
        generated, is_alike = generate_replicas(candidate, real, reference, seed), True
    else:
        generated = convert_to_recordings(head, reference)
    matched = _select_matching_rows(real, generated)
    meters = () if kind in ("lives", "batches") else meters
    span = compare_spans(matched, generated, reference, meters) if is_alike and matched else None
    if span and kind in ("lives", "batches"):  # their course gives recordings at fixed conditions no drift
        span.drifting_channels.clear()
    alarms = alarms or build_default_alarms(matched or real, reference, meters)
    comparisons = compare_alarms(alarms, delay, real, matched, generated)
    return RecordingChecks(kind, matched or real, generated, span, comparisons)


def generate_replicas(generator: Generator, real: Recordings, reference: Reference, seed: int) -> Recordings:
    """Return generated recordings with the lengths, dates and conditions of the real ones.

    Of more than REPLICA_VALUES real values, evenly spaced segments are replicated.
    """
    segments = _select_segments(real, reference.window)
    count = int(np.clip(REPLICA_VALUES // segments.values.size, 1, MAX_REPLICAS))
    sampled, parts = get_capabilities(generator.metadata).generated_conditions, []
    for index in range(len(segments)):
        rows = segments.rows(index)
        labels = decode_conditions(real.schema, segments.conditions[rows], None)
        conditions: dict[str, Any] = {
            name: values if (values != values[0]).any() else values[0].item()
            for name, values in labels.items()
            if name not in sampled
        }
        start_time = np.nan if segments.start_times is None else segments.start_times[index]
        is_dated = generator.metadata.schema.sample_rate and not np.isnan(start_time)
        results = generator.generate(
            count,
            length=rows.stop - rows.start,
            start=format_timestamp(start_time, real.schema.timezone) if is_dated else None,
            conditions=conditions,
            extrapolate=True,
            seed=seed + 1 + index,
        )
        parts.append(convert_to_recordings(results, reference))
    is_dated = all(part.start_times is not None for part in parts)
    joined = replace(
        parts[0],
        values=np.concatenate([part.values for part in parts]),
        conditions=np.concatenate([part.conditions for part in parts]),
        regimes=np.concatenate([part.regimes for part in parts]) if real.schema.regimes else None,
        bounds=np.cumsum([0, *np.diff(segments.bounds).repeat(count)]),
        units=tuple(f"{replica}:{index:09}" for index in range(len(parts)) for replica in range(count)),
        start_times=np.concatenate([part.start_times for part in parts]) if is_dated else None,
    )
    # One replica of all recordings follows another, so that consecutive rows cover the real span.
    return joined.select(np.argsort(joined.unit_indices).tolist())


def _select_segments(real: Recordings, window: int) -> Recordings:
    """Return up to about MAX_SEGMENTS recordings or parts of them, which are spread over `real`."""
    starts, stops = real.find_spans()
    starts, stops = starts[stops - starts >= window], stops[stops - starts >= window]
    if (stops - starts).sum() * real.values.shape[1] > REPLICA_VALUES or len(starts) > MAX_SEGMENTS:
        row_count = max(window, REPLICA_VALUES // real.values.shape[1] // MAX_SEGMENTS)
        ends = np.cumsum(stops - starts)
        positions = ((np.arange(MAX_SEGMENTS) + 0.5) * ends[-1] / MAX_SEGMENTS).astype(np.intp)
        indices = np.searchsorted(ends, positions, "right")
        centres = stops[indices] - (ends[indices] - positions)
        first_rows = np.maximum(
            np.minimum(centres - row_count // 2, stops[indices] - row_count), starts[indices]
        )
        starts, unique = np.unique(first_rows, return_index=True)
        stops = np.minimum(starts + row_count, stops[indices][unique])
    return select_spans(real, starts, stops)


def _select_matching_rows(real: Recordings, generated: Recordings) -> Recordings | None:
    """Return the real rows in the classes, bands and months that occur in `generated`, or None."""
    mask = np.ones(len(real.values), bool)
    for index, condition in enumerate(real.schema.conditions):
        mask &= np.isin(
            *assign_strata(condition, real.conditions[:, index], generated.conditions[:, index])[1:]
        )
    times = get_local_times(generated, draw_row_indices(generated))
    if not np.isnan(times).any() and covers_year(get_local_times(real, draw_row_indices(real))):
        mask &= np.isin(get_months(get_local_times(real, np.arange(len(mask)))), np.unique(get_months(times)))
    return real if mask.all() else select_spans(real, *real.find_spans(mask)) if mask.any() else None
