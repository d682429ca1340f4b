"""The verdict on seasons, cycles, trends and variograms, which is part of continuity."""

from collections.abc import Sequence

from tsdiff_edge.evaluation.span import DAILY, SEASON, TREND, VARIOGRAM, WEEKLY, SpanError
from tsdiff_edge.evaluation.verdicts.levels import (
    WITHIN_MARGIN,
    Thresholds,
    Verdict,
    classify_value,
    join_names,
    merge_verdicts,
    rank_error,
)

PROFILE_LIMITS = (0.15, 0.30)  # RMS difference between the centred profiles, in real standard deviations
SPAN_LIMITS: dict[str, Thresholds] = {
    SEASON: PROFILE_LIMITS,
    WEEKLY: PROFILE_LIMITS,
    DAILY: PROFILE_LIMITS,
    TREND: (0.5, 1.0),  # in real standard deviations
    VARIOGRAM: (1.5, 2.5),  # a ratio
}
PROFILE_PERIODS = {SEASON: "month", WEEKLY: "weekday", DAILY: "hour"}
ADVICE = {
    SEASON: "Generate with --start, from a model trained on a year or more of dated rows.",
    WEEKLY: "Generate with --start, from a model trained on several weeks of dated rows.",
    DAILY: "Generate with --start, from a model trained on dated rows.",
    TREND: "Give its cause as a condition, such as hi, or use recordings too short for it to matter.",
    VARIOGRAM: "Train with a --window nearer that lag, or do not rely on that time scale.",
}


def sort_span_errors(errors: Sequence[SpanError]) -> list[SpanError]:
    """Return `errors` with the worst first."""
    return sorted(
        errors,
        key=lambda e: rank_error(
            e.error, e.significant_error, SPAN_LIMITS[e.feature], e.feature == VARIOGRAM
        ),
        reverse=True,
    )


def assess_span_errors(errors: Sequence[SpanError]) -> Verdict | None:
    """Return the verdict, or None if no feature could be compared."""
    errors, failures = sort_span_errors(errors), []
    features = [feature for feature in SPAN_LIMITS if any(error.feature == feature for error in errors)]
    for feature in features:
        limits = SPAN_LIMITS[feature]
        if failed := [e for e in errors if e.feature == feature and e.significant_error > limits[0]]:
            others = (
                f" Also off: {join_names([error.channel for error in failed[1:]])}." if failed[1:] else ""
            )
            sentence = f"{_describe_error(failed[0])}{others} {ADVICE[feature]}"
            failures.append(Verdict(classify_value(failed[0].significant_error, limits), sentence))
    if failures or not features:
        return merge_verdicts(failures) if failures else None
    sentence = f"The {join_names(features)} {'match' if features[1:] else 'matches'} the real data."
    if outlier := next((error for error in errors if error.error > SPAN_LIMITS[error.feature][0]), None):
        sentence += f" The {outlier.feature} of {outlier.channel} differs: {_compare_figures(outlier)}."
        sentence += f" {WITHIN_MARGIN}"
    return Verdict("pass", sentence)


def _describe_error(error: SpanError) -> str:
    if error.feature == VARIOGRAM:
        defect = "too low" if error.generated < error.real else "too high"
    elif abs(error.generated) < abs(error.real) / 2:
        defect = "missing"
    elif abs(error.real) < abs(error.generated) / 2:
        defect = "not in the real data"
    else:
        defect = "wrong" if error.feature == TREND else "out of phase or misshapen"
    return f"The {error.feature} of {error.channel} is {defect}: {_compare_figures(error)}."


def _compare_figures(error: SpanError) -> str:
    rows = f"{error.row_count:,} row{'s' * (error.row_count > 1)}"
    if error.feature == VARIOGRAM:
        return f"over {rows} it changes by {error.generated:.3g} on average, against {error.real:.3g}"
    if error.feature == TREND:
        return f"over {rows} it moves by {error.generated:+.3g}, against {error.real:+.3g}"
    return f"its means by {PROFILE_PERIODS[error.feature]} are {error.error:.2f} σ from the real ones (RMS)"
