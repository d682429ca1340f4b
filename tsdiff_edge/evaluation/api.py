"""`evaluate`: measure generated windows against real data, decide the verdicts, and write the report."""

import json
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from tsdiff_edge.data.load import load_for_model, load_recordings
from tsdiff_edge.data.split import MIN_UNITS
from tsdiff_edge.evaluation.alarm_expressions import parse_alarm
from tsdiff_edge.evaluation.alignment import RealData, load_real, resolve_real_source
from tsdiff_edge.evaluation.backtest import report_backtest
from tsdiff_edge.evaluation.candidate import Candidate, WindowSet, cut_series_windows, open_candidate
from tsdiff_edge.evaluation.comparison import (
    COLUMNS,
    GENERATED,
    REAL,
    RECORDINGS,
    Comparison,
    build_comparison,
)
from tsdiff_edge.evaluation.condition_check import measure_candidate_errors
from tsdiff_edge.evaluation.downstream import JITTERED, select_main_target
from tsdiff_edge.evaluation.estimates import EstimateTable, pool_repeats
from tsdiff_edge.evaluation.learners import Target, check_estimator
from tsdiff_edge.evaluation.measure_catalogue import describe_measures
from tsdiff_edge.evaluation.measures import Measurements, compute_measurements
from tsdiff_edge.evaluation.networks import EPOCHS, PAPER_EPOCHS
from tsdiff_edge.evaluation.recording_checks import check_recordings
from tsdiff_edge.evaluation.report import check_report_directory, write_report
from tsdiff_edge.evaluation.rules import check_rules, find_meters, select_rules
from tsdiff_edge.evaluation.series import evaluate_series
from tsdiff_edge.evaluation.series_sample import generate_series_samples
from tsdiff_edge.evaluation.span_figures import draw_span_figures
from tsdiff_edge.evaluation.tags import compare_tags
from tsdiff_edge.evaluation.text_output import is_text_output, read_text_output
from tsdiff_edge.evaluation.verdicts import decide_verdicts
from tsdiff_edge.evaluation.verdicts.alarms import assess_alarms, sort_alarms
from tsdiff_edge.evaluation.verdicts.conditioning import classify_error, sort_errors
from tsdiff_edge.evaluation.verdicts.span import sort_span_errors
from tsdiff_runtime import Generator, TsdiffError
from tsdiff_runtime.bundle.metadata import HI
from tsdiff_runtime.engines.bundles import load_bundle
from tsdiff_runtime.progress import log, track_phase, track_progress
from tsdiff_runtime.version import VERSION

FORMAT_VERSION = 1
PAPER_REPEATS = 5
SEED_LIMIT = 2**31  # scikit-learn's seeds have 32 bits, and repeats count upwards


def evaluate(
    generated: Any,
    real: Any = None,
    test: Any = None,
    out: str | Path | None = None,
    full: bool = False,
    seed: int = 0,
    force: bool = False,
    *,
    estimator: Any = None,
    model: str | Path | None = None,
    alarms: str | Sequence[str] = (),
    alarm_delay: int | None = None,
) -> dict[str, Any]:
    """Compare generated data with real data, and return the content of `metrics.json`.

    Args:
        generated: A bundle, a file that `generate` wrote, a .npy or .npz path, a `Generator`, `Windows`, a
            (window, time, channel) array, a mapping of "windows" and conditions to arrays, or DataFrames.
        real: The generator's training data, as `train` takes it. It may be None for a model of a simulator.
        test: Real data that the generator never saw.
        out: A directory for the report. Without it nothing is written.
        full: Run 5 repeats of 40 epochs, and give intervals.
        force: Replace an existing report.
        estimator: A scikit-learn estimator by which usefulness is measured.
        model: The bundle that generated a file or `Windows`, which knows the training rows. Unless the
            input is text, the default is to search beside the file and in the working directory.
        alarms: Conditions such as "temp > 80 and flow < 2", whose episodes are counted in real and generated
            recordings. By default, limits at the real quantiles and a PCA detector are counted.
        alarm_delay: The rows for which a condition must hold: by default 1, or 3 without `alarms`.
    """
    if not 0 <= seed < SEED_LIMIT:
        raise TsdiffError(f"--seed is {seed}. Expected an integer from 0 to {SEED_LIMIT - 1}.")
    if alarm_delay is not None and (not isinstance(alarm_delay, Integral) or alarm_delay < 0):
        raise TsdiffError(f"--alarm-delay is {alarm_delay!r}, expected a number of rows of at least 0.")
    if out is not None:
        check_report_directory(Path(out), force)
    repeats, epochs = (PAPER_REPEATS, PAPER_EPOCHS) if full else (1, EPOCHS)
    with ExitStack() as stack:
        candidate = _open_input(generated, real, model, seed)
        if isinstance(candidate, Generator) and candidate is not generated:
            stack.enter_context(candidate)
        real_data = load_real(candidate, real, test)
        schema = real_data.data.schema
        if estimator is not None:
            check_estimator(
                estimator, Target(schema, select_main_target(schema)) if schema.conditions else None
            )
        texts = alarms if isinstance(alarms, Sequence) and not isinstance(alarms, str) else [alarms]
        user_alarms = [parse_alarm(text, schema) for text in (() if alarms is None else texts)]
        log.info(f"Comparing with {schema.source}.")
        samples = (
            generate_series_samples(candidate, seed)
            if isinstance(candidate, Generator)
            else list(filter(None, [candidate.series]))
        )
        # The last sample holds lives or batches, if the bundle can generate them.
        recordings = cut_series_windows(samples[-1], seed) if isinstance(candidate, Generator) else None
        tables: list[EstimateTable] = []
        with track_progress("Evaluating") as update:
            for repeat_seed in range(seed, seed + repeats):
                comparison = build_comparison(candidate, real_data, repeat_seed, recordings)
                measurements = compute_measurements(
                    comparison,
                    repeat_seed,
                    epochs,
                    lambda done, note: update((len(tables) + done) / repeats, note),
                    estimator,
                )
                tables.append(measurements.table)
        # The figures and the other checks use the last repeat.
        rules = check_rules(select_rules(candidate.metadata, real_data), comparison, real_data)
        reference, real_mask = comparison.reference, ~real_data.is_test
        meters = find_meters([check.rule for check in rules], candidate.metadata)
        with track_phase("Comparing conditions, spans and alarms"):
            condition_errors = measure_candidate_errors(
                candidate, comparison, samples, real_mask, meters, seed
            )
            real_recordings = real_data.data.take_first(int(real_mask[real_data.data.bounds[:-1]].sum()))
            checks = check_recordings(
                candidate,
                samples,
                real_recordings,
                reference,
                meters,
                user_alarms,
                alarm_delay and int(alarm_delay),
                seed,
            )
        series = evaluate_series(samples, reference, seed, out is not None, checks.span)
        if isinstance(candidate, Generator) and candidate.knows_lifetimes:
            report_backtest(candidate, real_data, seed, series)
    table = pool_repeats(tables)
    tags = compare_tags(reference, comparison.pairs[GENERATED]) if comparison.pairs else []
    verdicts = decide_verdicts(
        comparison, table, measurements, rules, real_data.has_conditions, condition_errors, tags
    )
    verdicts |= series.verdicts
    if samples or user_alarms:
        verdicts["alarms"] = assess_alarms(checks, are_default=not user_alarms)
    for name, entry in describe_measures(schema).items():
        if estimate := table.get(name, {}).get(RECORDINGS):
            series.add_measure(
                name, f"{entry.title}, on windows cut from them", estimate.value, estimate.margin
            )
    jittered = table.get("augmented", {}).get(JITTERED)
    metrics = {
        "format_version": FORMAT_VERSION,
        "verdict": {topic: verdict.level for topic, verdict in verdicts.items()},
        "advice": {topic: verdict.sentence for topic, verdict in verdicts.items()},
        "notes": _build_notes(candidate, real_data, comparison, measurements),
        "generated": str(generated)
        if isinstance(generated, str | os.PathLike)
        else "windows given in Python",
        "real": schema.source,
        "tested_on": comparison.test_description or None,
        "window": comparison.reference.window,
        "channels": list(schema.channel_names),
        "split_by": "unit" if comparison.reference.by_unit else "block of time",
        "pairs": {column: len(comparison.pairs.get(column, ())) for column in COLUMNS},
        "settings": {"seed": seed, "epochs": epochs, "repeats": repeats, "version": VERSION},
        "measures": {
            name: entry._asdict() | _get_column_estimates(table, name)
            for name, entry in describe_measures(schema).items()
        },
        "learner": measurements.usefulness.learner if measurements.usefulness else None,
        "plain_augmentation": asdict(jittered) if jittered else None,
        "rules": {
            check.rule.label: {"rule": str(check.rule)}
            | {column: check.violation_rates.get(column) for column in (GENERATED, RECORDINGS, REAL)}
            for check in rules
        },
        "series": series.measures,
        "conditions": [
            asdict(error) | {"verdict": classify_error(error)} for error in sort_errors(condition_errors)
        ],
        "span": [asdict(error) for error in sort_span_errors(checks.span.errors if checks.span else [])],
        "alarms": [asdict(alarm) for alarm in (checks.alarms if user_alarms else sort_alarms(checks.alarms))],
        "tags": [asdict(tag) for tag in tags],
        "classes": [
            asdict(scores) for scores in (measurements.usefulness.classes if measurements.usefulness else [])
        ],
    }
    metrics = json.loads(json.dumps(metrics))  # tuples become lists, as in the file
    if out is not None:
        write_report(
            Path(out),
            metrics,
            comparison,
            measurements,
            [check.rule for check in rules],
            [*draw_span_figures(checks, reference), *series.figures],
            force,
        )
    return metrics


def _open_input(generated: Any, real: Any, model: str | Path | None, seed: int) -> Candidate:
    if not is_text_output(generated):
        return open_candidate(generated, seed, model)
    metadata = None if model is None else load_bundle(model).manifest.card
    real = resolve_real_source(real, metadata)
    return read_text_output(
        generated, load_for_model(real, metadata) if metadata else load_recordings(real), metadata, seed
    )


def _get_column_estimates(table: EstimateTable, name: str) -> dict[str, Any]:
    row = table.get(name, {})
    return {column: asdict(row[column]) if column in row else None for column in COLUMNS}


def _build_notes(
    candidate: Candidate, real: RealData, comparison: Comparison, measurements: Measurements
) -> list[str]:
    """Return a sentence for each circumstance that limits the verdicts."""
    notes = []
    paired_count = len(comparison.pairs.get(GENERATED, ()))
    if isinstance(candidate, WindowSet) and 0 < paired_count < candidate.total_count:
        notes.append(
            f"{paired_count:,} of the {candidate.total_count:,} windows were compared, "
            "each with a distinct real window under the same conditions."
        )
    if isinstance(candidate, WindowSet) and candidate.recording_count:
        notes.append(
            f"The windows were cut at random offsets from {candidate.recording_count:,} of the recordings."
        )
        if candidate.recording_count < MIN_UNITS and comparison.reference.by_unit:
            notes.append("Each recording is one unit, so this few can lack a whole fleet's variety.")
    if isinstance(candidate, Generator) and RECORDINGS not in measurements.table.get("trees", {}):
        notes.append("Too few real windows compare with its long recordings, so those were not scored.")
    if isinstance(candidate, WindowSet) and candidate.series:
        head = candidate.series.head
        if candidate.series.is_truncated:
            notes.append(
                f"The file is large, so only its first {candidate.series.lengths.sum():,} rows were read, "
                "also for counting alarms."
            )
        if head.origin.kind == "recordings" and (head.conditions.get(HI, np.ones(1)) < 1).all():
            notes.append("A real unit below hi 1 goes on wearing, which a recording at a fixed hi does not.")
        if head.origin.kind == "filled":
            notes.append("Filled-in recordings keep their real values, which may count as copies.")
    if candidate.metadata is None:
        notes.append(
            "The generator's training rows are unknown, so all of --real counts as seen. "
            "For the output of `generate`, pass its bundle as --model."
        )
    if real.missing_recording_count:
        notes.append(
            f"The generator trained on {real.missing_recording_count} recordings that are not in --real, so "
            "copies of those would go unnoticed."
        )
    if (real.training_mask & real.is_test).any():
        notes.append("The generator trained on some of --test. Those rows were not tested on.")
    return notes
