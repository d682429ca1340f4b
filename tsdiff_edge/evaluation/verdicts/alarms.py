"""The verdict on whether alarms occur as often, and last as long, as in the real data."""

from tsdiff_edge.evaluation.alarms import RATE_ROWS, AlarmComparison
from tsdiff_edge.evaluation.recording_checks import RecordingChecks
from tsdiff_edge.evaluation.verdicts.levels import (
    WITHIN_MARGIN,
    Verdict,
    VerdictLevel,
    classify_value,
    join_names,
)

ALARM_LIMITS = (1.25, 2.0)  # a ratio of rates or of mean durations


def classify_alarm(comparison: AlarmComparison) -> VerdictLevel:
    return classify_value(max(comparison.rate_error, comparison.duration_error), ALARM_LIMITS)


def sort_alarms(comparisons: list[AlarmComparison]) -> list[AlarmComparison]:
    """Return `comparisons` with the worst first."""
    return sorted(comparisons, key=lambda c: (-max(c.rate_error, c.duration_error), -_compute_ratio(c)))


def assess_alarms(checks: RecordingChecks, are_default: bool) -> Verdict:
    if checks.generated is None:
        return Verdict(
            "unknown", "Alarms are counted in recordings. Evaluate the bundle, or generate with --length."
        )
    if not checks.alarms:
        return Verdict("unknown", "There is no channel to set a limit on. Give one with --alarm.")
    worst, *others = sort_alarms(checks.alarms)
    if checks.span is None:
        return Verdict(
            "unknown",
            f"{_describe_alarm(worst)} No real recording has the conditions of these, so they may differ. "
            "Evaluate the bundle to compare like with like.",
        )
    subject = f"{len(checks.alarms)} {'default ' * are_default}alarms"
    if (level := classify_alarm(worst)) == "pass":
        lead = f"All {subject} occur as in the real data. The furthest off: " if others else ""
        reason = f" {WITHIN_MARGIN}" if _compute_ratio(worst) > ALARM_LIMITS[0] else ""
        return Verdict("pass", f"{lead}{_describe_alarm(worst)}{reason}")
    failed = [comparison.alarm for comparison in others if classify_alarm(comparison) != "pass"]
    lead = f"The real data contradicts {len(failed) + 1} of {subject}. " if others else ""
    rest = f" Also off: {join_names(failed, 3)}." if failed else ""
    advice = "Count your own with --alarm." if are_default else "Set its limit and delay from the real data."
    return Verdict(level, f"{lead}{_describe_alarm(worst)}{rest} {advice}")


def _compute_ratio(comparison: AlarmComparison) -> float:
    """Return the larger factor between the rates or the mean durations. A count of 0 counts as a half."""
    if comparison.generated is None:
        return 1.0
    sides = comparison.matched_real or comparison.real, comparison.generated
    if not any(side.episode_count for side in sides):
        return 1.0
    rates = [max(side.episode_count, 0.5) / side.row_count for side in sides]
    durations = [side.mean_duration for side in sides if side.mean_duration]
    return max(max(values) / min(values) for values in (rates, durations))


def _describe_alarm(comparison: AlarmComparison) -> str:
    real, generated = comparison.matched_real or comparison.real, comparison.generated
    assert generated is not None
    durations = (
        f", and lasts {generated.mean_duration:.1f} rows on average, against {real.mean_duration:.1f}"
        if generated.mean_duration and real.mean_duration
        else ""
    )
    return (
        f'"{comparison.alarm}" occurs {generated.rate:.3g} times per {RATE_ROWS:,} generated rows, against '
        f"{real.rate:.3g} in real rows{' with those conditions' * bool(comparison.matched_real)}{durations}."
    )
