"""Back-test forecasts on held-out lives: their intervals' coverage of the readings and the life left."""

import itertools
from collections.abc import Sequence

import numpy as np

from tsdiff_edge.data.lifetimes import split_lives
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.evaluation.alignment import RealData
from tsdiff_edge.evaluation.lifetimes import MAX_FAILURE_HI
from tsdiff_edge.evaluation.series import SeriesReport
from tsdiff_edge.evaluation.verdicts.levels import Verdict, classify_value
from tsdiff_runtime import Generator
from tsdiff_runtime.bundle.degradation import DegradationModel
from tsdiff_runtime.bundle.metadata import HI
from tsdiff_runtime.observed import ObservedRecording
from tsdiff_runtime.prognosis.filter import DegradationFilter

CUT_FRACTIONS = (0.3, 0.5, 0.7)
NOMINAL_COVERAGE = 0.9
SHORTFALL_LIMITS = (0.05, 0.25)  # (warn above, fail above), after the sampling margin is subtracted
DRAW_COUNT = 39  # of which the second smallest and the second largest bound a 90% interval
MAX_LIVES, MAX_FORECASTS = 100, 9
MAX_FORECAST_VALUES = 2**14  # in one draw
MIN_LIFE_ROWS = 10


def find_held_out_lives(data: Recordings, training_mask: np.ndarray) -> list[slice]:
    """Return the rows of the lives that ended in failure and have no training row.

    Of a life in several recordings, only the last is returned, since the gaps have unknown lengths.
    """
    hi = data.conditions[:, data.schema.condition_names.index(HI)]
    return [
        last
        for *earlier, last in split_lives(data, hi)
        if not any(training_mask[span].any() for span in (*earlier, last))
        and not data.is_running[data.get_recording_indices(last.start)]
        and last.stop - last.start >= MIN_LIFE_ROWS
        and hi[last.stop - 1] <= MAX_FAILURE_HI < hi[last.start]
    ]


def cut_life(data: Recordings, life: slice, fraction: float) -> tuple[ObservedRecording, np.ndarray]:
    """Return the first `fraction` of a life without its hi, and the (row, channel) readings that follow."""
    rows = slice(life.start, life.start + round(fraction * (life.stop - life.start)))
    conditions = np.where(np.isin(data.schema.condition_names, HI), np.nan, data.conditions[rows])
    regimes = np.full(len(conditions), -1) if data.regimes is None else data.regimes[rows].astype(np.intp)
    start_time = float(data.get_timestamps(np.array([rows.start]))[0])
    context = ObservedRecording(
        data.values[rows],
        conditions.astype(np.float32),
        regimes,
        None if np.isnan(start_time) else start_time,
        data.schema.timezone,
    )
    return context, data.values[rows.stop : life.stop]


def predict_remaining_lives(model: DegradationModel, data: Recordings, lives: Sequence[slice]) -> np.ndarray:
    """Return (life, cut, 4) remaining rows: the truth, the median, and the ends of the 90% interval."""
    predictions = []
    for life, fraction in itertools.product(lives, CUT_FRACTIONS):
        context, following = cut_life(data, life, fraction)
        tracker = DegradationFilter(model, data.schema)
        tracker.update(context.values, context.conditions, context.regimes)
        summary = tracker.summarize()
        predictions.append((len(following), summary.rul, summary.rul_low, summary.rul_high))
    return np.reshape(predictions, (len(lives), -1, 4))


def measure_reading_coverage(
    generator: Generator, context: ObservedRecording, following: np.ndarray, seed: int
) -> float:
    """Return the fraction of the (row, channel) readings in `following` within the forecasts' intervals."""
    following = following[: max(1, MAX_FORECAST_VALUES // following.shape[1])]
    draws = generator.generate(DRAW_COUNT, continue_from=context, length=len(following), seed=seed).values
    channels = generator.metadata.schema.channels
    blanks = [np.nan if channel.blank_value is None else channel.blank_value for channel in channels]
    ordered = np.sort(np.where(np.isnan(draws), np.array(blanks, draws.dtype), draws), axis=0)
    is_covered = (ordered[1] <= following) & (following <= ordered[-2])
    return float(is_covered[:, [len(channel.levels) != 1 for channel in channels]].mean())


def report_backtest(generator: Generator, real: RealData, seed: int, report: SeriesReport) -> None:
    """Add the back-test's measures and its verdict to `report`, if any whole life is held out."""
    data, lives = real.data, find_held_out_lives(real.data, real.training_mask)[:MAX_LIVES]
    if not lives:
        return
    cases = [(lives[index % len(lives)], index // len(lives)) for index in range(MAX_FORECASTS)]
    by_life: dict[int, list[float]] = {}
    for index, (life, repeat) in enumerate(cases[: len(lives) * len(CUT_FRACTIONS)]):
        fraction = CUT_FRACTIONS[(index % len(lives) + repeat) % len(CUT_FRACTIONS)]
        coverage = measure_reading_coverage(generator, *cut_life(data, life, fraction), seed)
        by_life.setdefault(life.start, []).append(coverage)
    coverages = {"reading": ("later readings", np.array(list(map(np.mean, by_life.values()))))}
    if model := generator.metadata.degradation:
        true, median, low, high = np.moveaxis(predict_remaining_lives(model, data, lives), 2, 0)
        coverages["life"] = ("lives left", ((low <= true) & (true <= high)).mean(axis=1))
        error, width = np.sqrt(np.mean((median - true) ** 2)), np.mean(high - low)
        report.add_measure("forecast_life_error", "RMSE of the median life left, in rows", float(error))
        report.add_measure("forecast_life_width", "Mean width of its 90% interval, in rows", float(width))
    shortfalls, findings = [], []
    for name, (subject, fractions) in coverages.items():
        # Two standard errors over the lives, and at least those of a calibrated life left.
        floor = np.sqrt(NOMINAL_COVERAGE * (1 - NOMINAL_COVERAGE)) if name == "life" else 0.1
        margin = 2 * max(fractions.std(), floor) / np.sqrt(len(fractions))
        title = f"Fraction of the {subject} within the forecasts' 90% intervals"
        report.add_measure(f"forecast_{name}_coverage", title, float(fractions.mean()), float(margin))
        shortfalls.append(NOMINAL_COVERAGE - fractions.mean() - margin)
        findings.append(f"{fractions.mean():.0%} of the {subject}")
    level = classify_value(max(shortfalls), SHORTFALL_LIMITS)
    advice = "" if level == "pass" else " They are too narrow: train on more units like the held-out ones."
    report.verdicts["forecasts"] = Verdict(
        level,
        f"From 30, 50 and 70% of {len(lives)} held-out {'life' if len(lives) == 1 else 'lives'}, the "
        f"forecasts' 90% intervals hold {' and '.join(findings)}.{advice}",
    )
