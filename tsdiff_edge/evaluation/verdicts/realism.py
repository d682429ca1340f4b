"""The verdicts on fidelity, rules, diversity and copying."""

import numpy as np

from tsdiff_edge.evaluation.comparison import GAUSSIAN, GENERATED, REAL, RECORDINGS, Comparison
from tsdiff_edge.evaluation.copying import MAX_COPIED_FRACTION
from tsdiff_edge.evaluation.estimates import EstimateTable
from tsdiff_edge.evaluation.rules import RuleCheck
from tsdiff_edge.evaluation.tags import TagComparison, compare_tags
from tsdiff_edge.evaluation.verdicts.levels import (
    ACCURACY_LIMITS,
    WITHIN_MARGIN,
    Verdict,
    classify_value,
    format_percentage,
    merge_verdicts,
    select_worst,
)

ROUGHNESS_ERROR_LIMITS = (0.10, 0.25)
MISSED_FRACTION_LIMITS = (0.35, 0.65)  # 1 − coverage
LOST_VARIETY_LIMITS = (0.40, 0.70)  # 1 − variety
COPIED_FRACTION_LIMITS = (0.03, MAX_COPIED_FRACTION)
MAX_VIOLATION_RATE = 0.001  # per row, above that of held-out real rows
INCREMENT_DEFICIT_LIMITS = (0.5, 0.9)  # 1 − a meter's increment ÷ real
MAX_MARGINAL_DISTANCE = 2.0  # in standard deviations
MAX_ACCURACY_MARGIN = 0.15  # above it, a pass is reported as unknown
CLOSE_DISTANCE_RATIO = 0.7  # to the real segments' distance from the training data
MAX_LISTED_RULES = 3

DISCRIMINATOR_NAMES = {
    "trees": "boosted trees",
    "rows": "trees on single rows",
    "lstm": "an LSTM",
    "cnn": "a CNN",
}
COLUMN_DESCRIPTIONS = {GENERATED: "the windows", RECORDINGS: "the long recordings"}


def assess_fidelity(comparison: Comparison, table: EstimateTable, tags: list[TagComparison]) -> Verdict:
    marginals = table["marginals"][GENERATED].value
    if marginals > MAX_MARGINAL_DISTANCE:
        tag = max(tags, key=lambda tag: abs(tag.level[1] - tag.level[0]) / (tag.spread[0] or np.inf))
        return Verdict(
            "fail",
            f"Values lie {marginals:,.0f} standard deviations from the real ones: {tag.name} averages "
            f"{tag.level[1]:.5g}, against {tag.level[0]:.5g}. Check that the output was scaled back to the "
            "data's units, and that its channels are in the same order.",
        )
    windows = _assess_realism(table, GENERATED, tags)
    if comparison.recording_pair is None or RECORDINGS not in table.get("trees", {}):
        return _add_fidelity_advice(windows)
    recordings = _assess_realism(
        table, RECORDINGS, compare_tags(comparison.reference, comparison.recording_pair)
    )
    parts = (
        f"{name}: {verdict.level}. {verdict.sentence}"
        for name, verdict in (("Windows", windows), ("Long recordings", recordings))
    )
    level = windows.level if recordings.level == "unknown" else select_worst([windows, recordings]).level
    return _add_fidelity_advice(Verdict(level, " ".join(parts)))


def _add_fidelity_advice(verdict: Verdict) -> Verdict:
    if verdict.level not in ("warn", "fail"):
        return verdict
    return Verdict(
        verdict.level,
        f"{verdict.sentence} See in the table of tags whether that matters for your use. If it does, train "
        "for more updates, or on fewer tags (--channel).",
    )


def _assess_realism(table: EstimateTable, column: str, tags: list[TagComparison]) -> Verdict:
    discriminator_verdict = _assess_discriminators(table, column, tags[0].difference)
    roughness = {name: estimate.value for name, estimate in table["roughness"].items()}
    ratio = roughness[column]
    sentence = f"Readings change {ratio:.2f} times as much from row to row as real ones"
    # The real ratio differs from 1 by sampling error too, especially if a few windows dominate.
    level = classify_value(abs(ratio - 1) - abs(roughness.get(REAL, 1) - 1), ROUGHNESS_ERROR_LIMITS)
    if level == "pass":
        if abs(ratio - 1) <= ROUGHNESS_ERROR_LIMITS[0]:
            return discriminator_verdict
        excuse = f"{sentence}, which passes since held-out real ones are at {roughness[REAL]:.2f}."
        return Verdict(discriminator_verdict.level, f"{discriminator_verdict.sentence} {excuse}")
    tag = (min if ratio < 1 else max)(
        tags, key=lambda tag: tag.steps[1] / tag.steps[0] if tag.steps[0] else 1
    )
    roughness_verdict = Verdict(
        level, f"{sentence}: the output is too {'smooth' if ratio < 1 else 'noisy'}, most of all {tag.name}."
    )
    if discriminator_verdict.level in ("warn", "fail"):
        return merge_verdicts([discriminator_verdict, roughness_verdict])
    return roughness_verdict


def _assess_discriminators(table: EstimateTable, column: str, difference: str) -> Verdict:
    scores = {name: table[name][column] for name in DISCRIMINATOR_NAMES if column in table.get(name, {})}
    if not scores:
        return Verdict(
            "unknown",
            "The discriminators need 50 pairs of windows from 5 units or blocks of time. Give more of both.",
        )
    name = max(scores, key=lambda key: scores[key].value - scores[key].margin)
    best, level = scores[name], classify_value(scores[name].value - scores[name].margin, ACCURACY_LIMITS)
    gaussian = table[name].get(GAUSSIAN) if column == GENERATED else None
    sentence = (
        f"The best discriminator, {DISCRIMINATOR_NAMES[name]}, tells a generated window from a real one "
        f"{best.value:.0%} ± {best.margin:.0%} of "
        f"the time (chance: 50%{f'; a plain Gaussian: {gaussian.value:.0%}' if gaussian else ''})."
    )
    if level != "pass":
        return Verdict(level, f"{sentence} What differs most is {difference}.")
    if best.margin > MAX_ACCURACY_MARGIN:
        return Verdict("unknown", f"{sentence} That is too uncertain: give more real units.")
    if (highest := max(score.value for score in scores.values())) > ACCURACY_LIMITS[0]:
        other = "" if best.value > ACCURACY_LIMITS[0] else f" Another scores {highest:.0%}."
        return Verdict("pass", f"{sentence}{other} {WITHIN_MARGIN}")
    return Verdict("pass", sentence)


def assess_rules(checks: list[RuleCheck]) -> Verdict:
    if not checks:
        return Verdict("pass", "The real data shows no rule to break.")
    violations, stalled, max_rate = [], [], 0.0
    for check in checks:
        rate, column = max(
            (check.violation_rates[name], name)
            for name in COLUMN_DESCRIPTIONS
            if name in check.violation_rates
        )
        max_rate = max(max_rate, rate)
        if rate > MAX_VIOLATION_RATE + check.violation_rates.get(REAL, 0):
            violations.append(
                (
                    rate,
                    f'"{check.rule}" on {format_percentage(rate)} '
                    f"of the rows of {COLUMN_DESCRIPTIONS[column]}",
                )
            )
        if (
            check.increment_ratio is not None
            and (level := classify_value(1 - check.increment_ratio, INCREMENT_DEFICIT_LIMITS)) != "pass"
        ):
            ratio = check.increment_ratio
            sentence = (
                f"{check.rule.channel} stalls: it rises {ratio:.2f} times as fast as the real one. "
                "Compute it from its rate instead."
            )
            stalled.append(Verdict(level, sentence))
    count = f"the real data's {len(checks)} rules" if checks[1:] else "the real data's rule"
    if violations:
        listed = "; ".join(text for _, text in sorted(violations, reverse=True)[:MAX_LISTED_RULES])
        subject = f"{len(violations)} of {count}" if checks[1:] else count
        qualifier = ", most often" if violations[MAX_LISTED_RULES:] else ""
        verdict = Verdict(
            "fail",
            f"They break {subject}{qualifier}: {listed}. Discard such rows or, if the machine can break a "
            "rule, list it in data.drop_rules.",
        )
    elif max_rate:
        reason = " Held-out real rows break them as often." * (max_rate > MAX_VIOLATION_RATE)
        verdict = Verdict(
            "pass",
            f"They keep {count}, each on all but {format_percentage(max_rate)} of rows at most.{reason}",
        )
    else:
        verdict = Verdict("pass", f"Every row keeps {count}.")
    return Verdict(
        select_worst([verdict, *stalled]).level, " ".join(part.sentence for part in (verdict, *stalled))
    )


def assess_diversity(table: EstimateTable, tags: list[TagComparison]) -> Verdict:
    variety = table["variety"][GENERATED].value
    variety_verdict = Verdict(
        classify_value(1 - variety, LOST_VARIETY_LIMITS),
        f"Generated windows lie {variety:.2f} times as far from one another as real ones do, so they repeat "
        "themselves. Check that each is generated from different noise.",
    )
    if not (coverage := table.get("coverage", {}).get(GENERATED)):
        coverage_verdict = Verdict(
            "unknown", "Coverage needs 30 pairs of windows, from 2 units or blocks of time."
        )
        return select_worst([coverage_verdict, variety_verdict])
    level, precision = (
        classify_value(1 - coverage.value, MISSED_FRACTION_LIMITS),
        table["precision"][GENERATED].value,
    )
    if level == "pass":
        advice = "More windows will add variety, not repeats."
    elif precision < 0.5:
        # Unrealistic windows cover nothing, however varied they are.
        level, advice = (
            "warn",
            f"Only {precision:.0%} of them lie near a real one, so first fix {tags[0].difference}.",
        )
    else:
        advice = (
            f"Some behaviour is missing, above all in {tags[0].difference}. Keep the real data beside them."
        )
    coverage_verdict = Verdict(
        level, f"{coverage.value:.0%} of real windows have a generated one nearby. {advice}"
    )
    return select_worst([coverage_verdict, variety_verdict])


def assess_copying(table: EstimateTable) -> Verdict:
    fractions = {
        column: estimate.value
        for column, estimate in table.get("copied_share", {}).items()
        if column in COLUMN_DESCRIPTIONS
    }
    if not fractions:
        return Verdict("unknown", "The generator saw none of this real data. Give --real its training data.")
    column = max(fractions, key=lambda name: fractions[name])
    level = classify_value(fractions[column], COPIED_FRACTION_LIMITS)
    windows = "the windows" if column == GENERATED else "the windows cut from long recordings"
    sentence = (
        f"{format_percentage(fractions[column])} of {windows} repeat training rows, "
        "at any shift, level or gain"
    )
    if level != "pass":
        return Verdict(
            level,
            f"{sentence}, which inflates every other score. Treat them as the training data itself, and "
            "train on more data or for less time.",
        )
    distance = table.get("nearest_distance", {}).get(column)
    if distance:
        sentence += f", and they lie {distance.value:.2f} times as far from them as other real segments do"
    if distance and distance.value < CLOSE_DISTANCE_RATIO:
        return Verdict(
            "pass", f"{sentence}. That is close, but equally so to many segments, as quiet windows are."
        )
    if fractions[column]:
        return Verdict("pass", f"{sentence}. So few matches can occur by chance.")
    return Verdict("pass", f"{sentence}. They are new data.")
