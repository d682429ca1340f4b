"""The verdict type, its levels, and the accuracy limits that fidelity and continuity share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tsdiff_edge.evaluation.discriminators import FAIL_ACCURACY, WARN_ACCURACY

VerdictLevel = Literal["pass", "warn", "fail", "unknown"]
LEVELS_BY_SEVERITY: tuple[VerdictLevel, ...] = ("pass", "unknown", "warn", "fail")
Thresholds = tuple[float, float]  # warn above, fail above

ACCURACY_LIMITS = (WARN_ACCURACY, FAIL_ACCURACY)
WITHIN_MARGIN = "That exceeds the limit only within sampling error."


@dataclass(frozen=True)
class Verdict:
    level: VerdictLevel
    sentence: str


def classify_value(value: float, limits: Thresholds) -> VerdictLevel:
    return "fail" if value > limits[1] else "warn" if value > limits[0] else "pass"


def assess_estimate(value: float, margin: float, limits: Thresholds, sentence: str, advice: str) -> Verdict:
    """Return the verdict on `value` less `margin`: `sentence` with `advice`, or with why it passes."""
    level = classify_value(value - margin, limits)
    addition = advice if level != "pass" else WITHIN_MARGIN if value > limits[0] else ""
    return Verdict(level, f"{sentence} {addition}".strip())


def rank_error(
    error: float, significant_error: float, limits: Thresholds, is_ratio: bool
) -> tuple[float, ...]:
    """Return a sort key that rises with severity, and compares errors that have different `limits`."""
    origin = float(is_ratio)
    return (
        LEVELS_BY_SEVERITY.index(classify_value(significant_error, limits)),
        (significant_error - origin) / (limits[1] - origin),
        (error - origin) / (limits[0] - origin),
    )


def select_worst(verdicts: list[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: LEVELS_BY_SEVERITY.index(verdict.level))


def merge_verdicts(verdicts: list[Verdict]) -> Verdict:
    """Return the worst level, with the sentences of all `verdicts`, the worst first."""
    ordered = sorted(verdicts, key=lambda verdict: -LEVELS_BY_SEVERITY.index(verdict.level))
    return Verdict(ordered[0].level, " ".join(verdict.sentence for verdict in ordered))


def join_names(names: Sequence[str], max_count: int = 5) -> str:
    """Return "a, b and c", or the first `max_count` of `names` and the number of others."""
    *first, last = [*names[:max_count], f"{len(names) - max_count} more"] if names[max_count:] else names
    return f"{', '.join(first)} and {last}" if first else last


def format_percentage(fraction: float) -> str:
    """Return `fraction` as a percentage that reads 0% only if it is exactly 0."""
    return (
        f"{fraction:.0%}"
        if fraction >= 0.0995 or not fraction
        else f"{100 * fraction:.2g}%"
        if fraction >= 1e-5
        else "<0.001%"
    )
