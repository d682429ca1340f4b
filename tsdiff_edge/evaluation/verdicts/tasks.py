"""The verdicts of the learners: on reading the labels back, and on usefulness."""

import numpy as np

from tsdiff_edge.evaluation.comparison import GENERATED, REAL, Comparison
from tsdiff_edge.evaluation.downstream import (
    JITTERED,
    READBACK_PREFIX,
    ClassScores,
    Readback,
    Usefulness,
    select_main_target,
)
from tsdiff_edge.evaluation.estimates import Estimate, EstimateTable
from tsdiff_edge.evaluation.verdicts.levels import (
    Thresholds,
    Verdict,
    VerdictLevel,
    classify_value,
    join_names,
    select_worst,
)
from tsdiff_runtime.bundle.metadata import Condition

# By task: the increase in RMSE as a fraction of the real one, or the decrease in accuracy.
READBACK_LOSS_LIMITS = {"rmse": (0.30, 0.75), "accuracy": (0.10, 0.25)}
AUGMENTED_LOSS_LIMITS = {"rmse": (0.03, 0.10), "accuracy": (0.01, 0.05)}
PREDICTIVE_LOSS_LIMITS = {"rmse": (0.10, 0.50), "accuracy": (0.05, 0.20)}
FALSE_ALARM_LIMITS = {
    "accuracy": (0.02, 0.10)
}  # the increase in the fraction of normal windows given a fault
MAX_FALSE_ALARM_INCREASE = 0.005  # for the advice to add the windows
TRAINING_TOLERANCE = 2.0  # real windows of other units can exceed the training limits by chance

LABEL_ADVICE = {
    "pass": "The labels can be trusted.",
    "unknown": "That is worse, but too few windows were compared to be sure. Evaluate more of them.",
    "warn": "Some windows do not show what their label says, so test any model on real data.",
    "fail": "The windows do not show what their labels say, so do not train on these labels.",
}


def classify_loss(
    condition: Condition, score: Estimate, real: float, limits: dict[str, Thresholds], tolerance: float = 1.0
) -> VerdictLevel:
    """Return the level of the loss from `real` to `score`, less its margin.

    A loss above `tolerance` times the warning threshold that passes only by its margin is unknown.
    """
    if condition.classes:
        loss, margin, thresholds = real - score.value, score.margin, limits["accuracy"]
    else:
        # At least 1% of the condition's unit, so that a near-zero real RMSE does not inflate the ratio.
        unit = max(real, condition.scale / 100)
        loss, margin, thresholds = (score.value - real) / unit, score.margin / unit, limits["rmse"]
    level = classify_value(loss - margin, thresholds)
    return "unknown" if level == "pass" and loss > tolerance * thresholds[0] else level


def _format_score(condition: Condition, score: float) -> str:
    return (
        f"{score:.1%} accuracy" if condition.classes else f"RMSE {score:.3g} {condition.scale_unit}".strip()
    )


def assess_readback(comparison: Comparison, table: EstimateTable, readbacks: list[Readback]) -> Verdict:
    conditions, verdicts = comparison.reference.data.schema.conditions, []
    for readback in filter(lambda result: result.has_skill, readbacks):
        condition = conditions[readback.target]
        score = table[READBACK_PREFIX + condition.name][GENERATED]
        level = classify_loss(condition, score, readback.real_score, READBACK_LOSS_LIMITS)
        advice = LABEL_ADVICE[level]
        if level in ("warn", "fail") and condition.classes:
            labels = comparison.pairs[GENERATED].other.conditions[:, readback.target].astype(np.intp)
            misses = np.bincount(labels, readback.predictions[GENERATED] != labels) / np.bincount(
                labels
            ).clip(1)
            advice = f"It misreads {condition.classes[misses.argmax()]} most often. {advice}"
        if level == "pass" and readback.unrecognised_classes:
            level = "unknown"
            advice = (
                f"It does not recognise {', '.join(readback.unrecognised_classes)} in real windows either, "
                "so those labels are unchecked. Give more real windows of them."
            )
        sentence = (
            f"Trained on real data, {readback.learner} reads {condition.name} back with "
            f"{_format_score(condition, score.value)}, "
            f"against {_format_score(condition, readback.real_score)} on real windows. {advice}"
        )
        verdicts.append(Verdict(level, sentence))
    if not verdicts:
        return Verdict(
            "unknown",
            (
                f"The learners cannot predict {join_names([entry.name for entry in conditions])} from real "
                "windows either, so the labels are unchecked. Give more real data."
            ),
        )
    worst = select_worst(verdicts)
    if unlearned := [conditions[result.target].name for result in readbacks if not result.has_skill]:
        return Verdict(
            worst.level, f"{worst.sentence} No model reads {', '.join(unlearned)} even from real windows."
        )
    return worst


def assess_usefulness(comparison: Comparison, table: EstimateTable, usefulness: Usefulness | None) -> Verdict:
    if comparison.test is None:
        return Verdict("unknown", "There is no real data that the generator never saw. Give some as --test.")
    if usefulness is None:
        return Verdict("unknown", "The task needs 50 real windows with differing labels, and 20 unseen ones.")
    schema = comparison.reference.data.schema
    condition, augmented = schema.conditions[select_main_target(schema)], table["augmented"]
    mixed, real, jittered = augmented[GENERATED], augmented[REAL].value, augmented[JITTERED].value
    sentence = (
        f"On {comparison.test_description}, {usefulness.learner} reads {condition.name} with "
        f"{_format_score(condition, real)} from real data only, "
        f"{_format_score(condition, jittered)} with plain augmentation and "
        f"{_format_score(condition, mixed.value)} with the generated windows added"
    )
    level = classify_loss(condition, mixed, real, AUGMENTED_LOSS_LIMITS, TRAINING_TOLERANCE)
    gains = [(mixed.value - other) * (1 if condition.classes else -1) for other in (real, jittered)]
    advice = Verdict(level, _build_training_advice(level, gains, mixed.margin))
    if objection := _assess_classes(condition, usefulness.classes, level):
        advice = Verdict(select_worst([advice, objection]).level, objection.sentence)
    if predictive := table.get("predictive", {}).get(GENERATED):
        sentence += f"; from those alone, {_format_score(condition, predictive.value)}"
        predictive_level = classify_loss(
            condition, predictive, table["predictive"][REAL].value, PREDICTIVE_LOSS_LIMITS, TRAINING_TOLERANCE
        )
        if predictive_level != "pass":
            subject = "They may teach" if predictive_level == "unknown" else "They teach"
            text = f"{advice.sentence} {subject} less than real windows, so never train on them alone."
            advice = Verdict(select_worst([advice, Verdict(predictive_level, "")]).level, text)
    if not usefulness.has_skill and not (advice.level == "pass" and min(gains) > mixed.margin):
        advice = Verdict(
            "unknown",
            "On this test even real data teaches it little, so it could show no harm. Give more --test data.",
        )
    if normal := next((scores for scores in usefulness.classes if scores.is_normal), None):
        before, after = normal.false_alarms
        sentence += f". False alarms on {normal.name} go from {before:.1%} to {after:.1%}"
    return Verdict(advice.level, f"{sentence}. {advice.sentence}")


def _assess_classes(condition: Condition, classes: list[ClassScores], level: VerdictLevel) -> Verdict | None:
    """Return the objection to adding the windows that the mean accuracy, whose verdict is `level`, hides."""
    if not classes:
        return None
    worst = max(classes, key=lambda scores: scores.recall[0] - scores.recall[1] - scores.recall_margin)
    recall = f"The recall of {worst.name} goes from {worst.recall[0]:.0%} to {worst.recall[1]:.0%}."
    normal = next((scores for scores in classes if scores.is_normal), None)
    if normal and normal.recall[0] - normal.recall[1] > MAX_FALSE_ALARM_INCREASE:
        score = Estimate(normal.recall[1], normal.recall_margin)
        alarm_level = classify_loss(
            condition, score, normal.recall[0], FALSE_ALARM_LIMITS, TRAINING_TOLERANCE
        )
        if alarm_level in ("warn", "fail"):
            return Verdict(alarm_level, "They cause false alarms, so leave them out of training.")
        if level == "pass":
            return Verdict(
                alarm_level,
                "That rise may be chance, but confirm it on more --test data before you add them.",
            )
    if level in ("warn", "fail"):
        return Verdict(level, f"{recall} Adding them does harm, so leave them out of training.")
    # Without a normal class, any class may be the one whose misses are false alarms.
    if (
        not normal
        and level == "pass"
        and worst.recall[0] - worst.recall[1] - worst.recall_margin > FALSE_ALARM_LIMITS["accuracy"][1]
    ):
        return Verdict("warn", f"{recall} Add them only if that class matters less than the others.")
    return None


def _build_training_advice(level: VerdictLevel, gains: list[float], margin: float) -> str:
    """Return the advice for `gains` over real data alone and over plain augmentation, in that order."""
    if level == "unknown":
        return "That is worse, but the test is too small to be sure. Give more --test data."
    if level != "pass":
        return "Adding them does harm, so leave them out of training."
    if gains[0] < -margin / 2:
        return "That is worse, though within the limit or its sampling error. There is no reason to add them."
    if gains[0] <= margin:
        return "The gain is within its sampling error, so there is no reason to add them."
    return (
        "Add them to training." if gains[1] > margin else "They help, but not clearly more than augmentation."
    )
