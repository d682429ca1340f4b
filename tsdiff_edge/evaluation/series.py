"""Evaluate and plot recordings, lives and batches. docs/reference/report.md explains the limits."""

import math
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.stats import ks_2samp

from tsdiff_edge.evaluation.continuity import Drift, discriminate_joins, measure_block_line, measure_drift
from tsdiff_edge.evaluation.generated_rows import convert_to_recordings
from tsdiff_edge.evaluation.lifetimes import MIN_LIVES, compute_life_scores, extract_real_lives
from tsdiff_edge.evaluation.plot_style import RenderedFigure
from tsdiff_edge.evaluation.reference import Reference
from tsdiff_edge.evaluation.rows import standardise_rows
from tsdiff_edge.evaluation.rules import find_meters
from tsdiff_edge.evaluation.series_figures import draw_lives, draw_recording
from tsdiff_edge.evaluation.series_sample import SeriesSample
from tsdiff_edge.evaluation.span import SpanComparison
from tsdiff_edge.evaluation.verdicts.levels import ACCURACY_LIMITS, Verdict, assess_estimate, merge_verdicts
from tsdiff_edge.evaluation.verdicts.span import assess_span_errors
from tsdiff_runtime import Windows
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.autoregressive.time_features import SECONDS_PER_HOUR
from tsdiff_runtime.engines.capabilities import get_capabilities
from tsdiff_runtime.engines.gaussian.joins import compute_join_rows
from tsdiff_runtime.origin import get_start_timestamps

# Each is (warn above, fail above), for a value from which its sampling margin is subtracted.
DRIFT_LIMITS = (0.10, 0.30)
LIFETIME_DISTANCE_LIMITS = (0.10, 0.30)
VARIANCE_ERROR_LIMITS = (math.log(1.25), math.log(2))
MIN_DRIFT_CYCLES = 4  # days, weeks or batches per tenth of a recording, so that the cycle averages out


@dataclass
class SeriesReport:
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    measures: dict[str, dict[str, Any]] = field(default_factory=dict)
    figures: list[RenderedFigure] = field(default_factory=list)

    def add_measure(self, name: str, title: str, value: float, margin: float = 0.0) -> None:
        self.measures[name] = {"title": title, "value": value, "margin": margin}


def evaluate_series(
    samples: Sequence[SeriesSample],
    reference: Reference,
    seed: int,
    with_figures: bool,
    span: SpanComparison | None = None,
) -> SeriesReport:
    report = SeriesReport()
    for sample in samples:
        head, metadata = sample.head, sample.head.origin.metadata
        results = _standardise_results(head, reference)
        joins = [
            compute_join_rows(metadata, head.seed, head.first_index + i, len(rows))
            if metadata
            else np.zeros(0, int)
            for i, rows in enumerate(results)
        ]
        if "continuity" not in report.verdicts:
            report.verdicts["continuity"] = _assess_continuity(
                sample, results, joins, reference, seed, span or SpanComparison(), report
            )
        if head.origin.kind == "lives":
            real = extract_real_lives(reference)
            report.verdicts["lives"] = _assess_lives(
                real, results, reference.data.schema.channel_names, report
            )
            report.figures += draw_lives(real, results, reference) if with_figures else []
        elif head.origin.kind == "batches":
            report.verdicts["batches"] = _assess_batches(
                np.diff(reference.data.bounds), sample.lengths, report
            )
        # One figure is enough where a bundle generates both recordings and batches.
        if with_figures and head.origin.kind != "lives" and sample is samples[0] and metadata:
            report.figures.append(draw_recording(head.values[0, : len(results[0])], joins[0], reference))
    return report


def _standardise_results(results: Windows, reference: Reference) -> list[np.ndarray]:
    """Return the (row, channel) standardised values of each result, without its padding."""
    data = convert_to_recordings(results, reference)
    return np.split(standardise_rows(data, reference, slice(None)), data.bounds[1:-1])


def _assess_continuity(
    sample: SeriesSample,
    results: list[np.ndarray],
    joins: list[np.ndarray],
    reference: Reference,
    seed: int,
    span: SpanComparison,
    report: SeriesReport,
) -> Verdict:
    metadata, span_verdict = sample.head.origin.metadata, assess_span_errors(span.errors)
    verdicts = [span_verdict] if span_verdict else []
    if metadata is None:
        unscored = (
            "Joins and drift are scored only in an HDF5, .npz or Parquet file, with its bundle as --model."
        )
        return (
            Verdict(span_verdict.level, f"{span_verdict.sentence} {unscored}")
            if span_verdict
            else Verdict("unknown", unscored)
        )
    cycle_rows = _get_common_cycle_rows(sample.head, metadata)
    if not cycle_rows and (score := discriminate_joins(results, joins, seed)):
        report.add_measure(
            "joins",
            "Accuracy at separating segments with a join from those without (0.5 is chance)",
            score.accuracy,
            score.margin,
        )
        sentence = (
            f"A discriminator finds the joins {score.accuracy:.0%} ± {score.margin:.0%} "
            "of the time (chance: 50%)."
        )
        advice = "Train with a longer --window, which has fewer and gentler joins."
        verdicts.append(assess_estimate(score.accuracy, score.margin, ACCURACY_LIMITS, sentence, advice))
    # Meters rise, and so may a channel with a real season or trend.
    excluded = {*find_meters(metadata.rules, metadata), *span.drifting_channels}
    names = [name for name in metadata.schema.channel_names if name not in excluded]
    if drift := _measure_channel_drift(sample, names, reference, cycle_rows):
        report.add_measure(
            "drift", "Drift of the worst channel's mean, in real standard deviations", *drift.mean_shift
        )
        report.add_measure(
            "spread_drift",
            "Drift of the worst channel's deviation, as a fraction of it",
            *drift.deviation_change,
        )
        value, margin = max(drift.mean_shift, drift.deviation_change, key=lambda pair: pair[0] - pair[1])
        sentence = (
            f"From the first tenth to the last, a mean drifts by up to {drift.mean_shift[0]:.2f} standard "
            f"deviations, and a standard deviation by {drift.deviation_change[0]:.0%}."
        )
        advice = f"{names[drift.worst_channel]} drifts most. Prefer several shorter recordings."
        verdicts.append(assess_estimate(value, margin, DRIFT_LIMITS, sentence, advice))
    # Where no windows are joined, a plant's cycles would be mistaken for such lines.
    if (
        sample.tenths
        and get_capabilities(metadata).joins_windows
        and (line := measure_block_line(np.array(results), metadata.window, metadata.hop_range)) is not None
    ):
        report.add_measure("block_line", "Highest spectral line near the rate of the joins, in dB", line)
    if not verdicts:
        join_limitation = (
            "not scored where they fall at set times of a day or a batch"
            if cycle_rows
            else "scored from 50 on"
        )
        return Verdict(
            "unknown",
            f"Joins are {join_limitation}, and drift is scored from 5 long recordings at fixed conditions.",
        )
    return merge_verdicts(verdicts)


def _get_common_cycle_rows(head: Windows, metadata: ModelMetadata) -> float:
    """Return the rows in a batch or timetable that all results follow in phase, or 0.

    A discriminator would locate their joins by the phase or the hour, however smooth they are.
    """
    capabilities = get_capabilities(metadata)
    is_dated = get_start_timestamps(head.origin, head.start_times) is not None
    timetable_rows = capabilities.timetable_hours * SECONDS_PER_HOUR * (metadata.schema.sample_rate or 0)
    return capabilities.max_batch_rows or is_dated * timetable_rows


def _measure_channel_drift(
    sample: SeriesSample, names: Sequence[str], reference: Reference, cycle_rows: float
) -> Drift | None:
    """Return the drift of the channels `names`, or None if the recordings are too short."""
    if not (names and sample.tenths) or sample.tenths[0].values.shape[1] < MIN_DRIFT_CYCLES * cycle_rows:
        return None
    channels = [reference.data.schema.channel_names.index(name) for name in names]
    return measure_drift(
        *(np.array(_standardise_results(part, reference))[..., channels] for part in sample.tenths)
    )


def _assess_batches(real: np.ndarray, generated: np.ndarray, report: SeriesReport) -> Verdict:
    """Return the verdict on batch durations, from the row count of each batch."""
    if min(len(real), len(generated)) < MIN_LIVES:
        return Verdict("unknown", "Durations are scored from 3 generated batches and 3 real ones.")
    distance = float(ks_2samp(real, generated, method="asymp").statistic)
    median, margin = (
        float(np.median(generated) / np.median(real)),
        1.36 * _compute_sampling_scale(real, generated),
    )
    report.add_measure("median_duration", "Median duration of a batch ÷ real", median)
    report.add_measure("duration_distance", "Kolmogorov–Smirnov distance of the durations", distance, margin)
    sentence = (
        f"The median batch lasts {median:.2f} times as long as the real one. The Kolmogorov–Smirnov distance "
        f"of the durations is {distance:.2f}."
    )
    return assess_estimate(
        distance, margin, LIFETIME_DISTANCE_LIMITS, sentence, "Train on whole batches only."
    )


def _compute_sampling_scale(real: Sized, generated: Sized) -> float:
    return math.sqrt(1 / len(real) + 1 / len(generated))


def _assess_lives(
    real: list[np.ndarray], generated: list[np.ndarray], names: Sequence[str], report: SeriesReport
) -> Verdict:
    if not (scores := compute_life_scores(real, generated)):
        return Verdict(
            "unknown", "Lives are scored from 3 generated units and 3 real ones that ran to failure."
        )
    sampling_scale = _compute_sampling_scale(real, generated)
    report.add_measure("median_lifetime", "Median lifetime ÷ real", scores.median_ratio)
    report.add_measure(
        "lifetime_distance",
        "Kolmogorov–Smirnov distance of the lifetimes",
        scores.distance,
        1.36 * sampling_scale,
    )
    report.add_measure("between_units", "Variance between units ÷ real", scores.between_unit_ratio)
    report.add_measure("within_units", "Variance within a unit ÷ real", scores.within_unit_ratio)
    error = max(
        abs(math.log(max(ratio, 1e-9))) for ratio in (scores.between_unit_ratio, scores.within_unit_ratio)
    )
    lifetimes = assess_estimate(
        scores.distance,
        1.36 * sampling_scale,
        LIFETIME_DISTANCE_LIMITS,
        f"The median life is {scores.median_ratio:.2f} times the real one, and the survival curves are up to "
        f"{scores.distance:.2f} apart.",
        "Train on more whole lives.",
    )
    variances = assess_estimate(
        error,
        2 * math.sqrt(2) * sampling_scale,
        VARIANCE_ERROR_LIMITS,
        f"The variance between units is {scores.between_unit_ratio:.2f} times the real one, and that along "
        f"a life {scores.within_unit_ratio:.2f} times.",
        f"{names[scores.worst_channel]} differs most. Train on more units.",
    )
    return merge_verdicts([lifetimes, variances])
