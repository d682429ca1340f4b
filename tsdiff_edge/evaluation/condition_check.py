"""Run the conditioning measures on a bundle or on stored results, for `evaluate` and for `export`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.evaluation.candidate import Candidate
from tsdiff_edge.evaluation.comparison import Comparison
from tsdiff_edge.evaluation.conditioning import (
    ConditionError,
    measure_episode_errors,
    measure_series_errors,
    measure_window_errors,
)
from tsdiff_edge.evaluation.generated_rows import (
    compute_window_times,
    convert_to_recordings,
    covers_strata,
    generate_monthly_rows,
    generate_stratified_rows,
)
from tsdiff_edge.evaluation.reference import Reference
from tsdiff_edge.evaluation.rows import WeightedRows, flatten_windows
from tsdiff_edge.evaluation.rules import find_meters
from tsdiff_edge.evaluation.series_sample import SeriesSample, generate_whole_runs
from tsdiff_edge.evaluation.verdicts.conditioning import assess_condition_errors
from tsdiff_runtime import Generator, Windows
from tsdiff_runtime.engines.capabilities import get_capabilities
from tsdiff_runtime.progress import log, track_phase

EXPORT_VALUES = 2**18  # of the lives or batches that `export` generates


def measure_candidate_errors(
    candidate: Candidate,
    comparison: Comparison,
    samples: Sequence[SeriesSample],
    real_mask: np.ndarray,
    meters: Sequence[str],
    seed: int,
) -> list[ConditionError]:
    """Return the errors of the windows of `candidate`, and of its recordings, lives or batches `samples`."""
    reference, errors = comparison.reference, []
    if isinstance(candidate, Generator):
        windows = comparison.augmentation
        # They are independent draws, whichever real units they are paired with.
        rows = (
            flatten_windows(replace(windows, groups=np.arange(len(windows))), reference.data)
            if covers_strata(windows, reference.data)
            else generate_stratified_rows(candidate, reference, real_mask, seed)
        )
        errors = _measure_generator_errors(candidate, rows, reference, real_mask, seed)
    elif not samples:
        windows = comparison.generated
        times = compute_window_times(candidate.origin, len(windows)) if candidate.origin else None
        rows = flatten_windows(windows, reference.data, times)
        errors = measure_window_errors(rows, reference, real_mask, meters)
    # Forecasts are draws for one machine, not for the fleet.
    for sample in (sample for sample in samples if sample.head.origin.kind != "continued"):
        errors += _measure_result_errors(sample.head, reference, real_mask, meters)
    return errors


def log_conditioning_verdict(bundle: Path, data: Recordings, training_mask: np.ndarray) -> None:
    """Log the verdict on a bundle's windows, lives and batches, if `data` has conditions or seasons."""
    with track_phase("Checking the conditions"), Generator.load(bundle, "cpu") as generator:
        reference = Reference(data, training_mask, generator.metadata.window)
        real_mask = np.ones_like(training_mask)
        rows = generate_stratified_rows(generator, reference, real_mask, seed=0)
        errors = _measure_generator_errors(generator, rows, reference, real_mask, seed=0)
        if data.schema.conditions and (results := generate_whole_runs(generator, 0, EXPORT_VALUES)):
            errors += _measure_result_errors(results, reference, real_mask, ())
    if verdict := assess_condition_errors(errors):
        write_line = log.info if verdict.level == "pass" else log.warning
        write_line(f"Conditioning: {verdict.level}. {verdict.sentence}")


def _measure_generator_errors(
    generator: Generator, rows: WeightedRows | None, reference: Reference, real_mask: np.ndarray, seed: int
) -> list[ConditionError]:
    """Return the errors of the undated windows in `rows`, and of new windows in every month."""
    meters = find_meters(generator.metadata.rules, generator.metadata)
    samples = filter(None, (rows, generate_monthly_rows(generator, reference, real_mask, seed)))
    return [
        error for sample in samples for error in measure_window_errors(sample, reference, real_mask, meters)
    ]


def _measure_result_errors(
    results: Windows, reference: Reference, real_mask: np.ndarray, meters: Sequence[str]
) -> list[ConditionError]:
    origin, recordings = results.origin, convert_to_recordings(results, reference)
    if origin.kind in ("lives", "batches"):
        return measure_series_errors(origin.kind, recordings, reference, real_mask, ())
    sampled = get_capabilities(origin.metadata).generated_conditions if origin.metadata else ()
    names = [name for name in sampled if name not in origin.request.conditions]
    return [
        *measure_series_errors("recordings", recordings, reference, real_mask, meters),
        *measure_episode_errors(recordings, reference.data, real_mask, names),
    ]
