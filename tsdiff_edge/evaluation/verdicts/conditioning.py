"""The verdict on whether each class, band and month has its real level, spread and duration."""

from collections.abc import Sequence

from tsdiff_edge.evaluation.conditioning import ConditionError
from tsdiff_edge.evaluation.verdicts.levels import (
    WITHIN_MARGIN,
    Thresholds,
    Verdict,
    VerdictLevel,
    classify_value,
    join_names,
    rank_error,
)

# A spread's limits are ratios. The others are in standard deviations of the real rows in the stratum.
ERROR_LIMITS: dict[str, Thresholds] = {"level": (0.5, 1.0), "spread": (1.4, 2.0), "duration": (0.5, 1.0)}
MAX_DESCRIBED_ERRORS = 3


def classify_error(error: ConditionError) -> VerdictLevel:
    return classify_value(error.significant_error, ERROR_LIMITS[error.statistic])


def sort_errors(errors: Sequence[ConditionError]) -> list[ConditionError]:
    """Return `errors` with the worst first."""
    return sorted(
        errors,
        key=lambda e: rank_error(
            e.error, e.significant_error, ERROR_LIMITS[e.statistic], e.statistic == "spread"
        ),
        reverse=True,
    )


def assess_condition_errors(errors: Sequence[ConditionError]) -> Verdict | None:
    """Return the verdict, or None if no stratum could be compared."""
    if not (errors := sort_errors(errors)):
        return None
    stratum_count = len({error.condition for error in errors})
    failures: dict[str, ConditionError] = {}
    for error in errors:
        if classify_error(error) != "pass":
            failures.setdefault(error.condition, error)
    if not failures:
        statistics = [name for name in ERROR_LIMITS if any(error.statistic == name for error in errors)]
        scope = f"all {stratum_count} conditions compared" if stratum_count > 1 else errors[0].condition
        sentence = f"The {join_names(statistics)} match the real data for {scope}."
        if outlier := next((e for e in errors if e.error > ERROR_LIMITS[e.statistic][0]), None):
            sentence += f" {_describe_error(outlier)} {WITHIN_MARGIN}"
        return Verdict("pass", sentence)
    sentences = [_describe_error(error) for error in list(failures.values())[:MAX_DESCRIBED_ERRORS]]
    if others := list(failures)[MAX_DESCRIBED_ERRORS:]:
        sentences.append(f"Also off: {join_names(others)}.")
    return Verdict(
        classify_error(errors[0]),
        f"{len(failures)} of {stratum_count} conditions {'differ' if len(failures) > 1 else 'differs'} from "
        f"the real data. {' '.join(sentences)} Do not rely on {'them' if len(failures) > 1 else 'it'} until "
        "the model is trained on more such rows, or for more updates.",
    )


def _describe_error(error: ConditionError) -> str:
    if error.statistic == "duration":
        subject = "an episode" if error.source == "recordings" else error.source
        verb = "lasts" if error.source == "recordings" else "last"
        comparison = f"{subject} {verb} {error.generated:,.0f} rows, against {error.real:,.0f}"
    elif error.statistic == "level":
        comparison = (
            f"{error.channel} averages {error.generated:.5g} in the {error.source}, "
            f"against {error.real:.5g} ({error.error:.1f} σ off)"
        )
    else:
        comparison = (
            f"{error.channel} has a standard deviation of {error.generated:.3g} in the {error.source}, "
            f"against {error.real:.3g}"
        )
    return f"For {error.condition}, {comparison}."
