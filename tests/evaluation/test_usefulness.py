"""Harm is seen by a learner that can learn the task, and every sentence agrees with its figures."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Ridge

from tsdiff_edge import Recording, Recordings, evaluate
from tsdiff_edge.evaluation.downstream import Usefulness, score_classes
from tsdiff_edge.evaluation.estimates import Estimate
from tsdiff_edge.evaluation.learners import Target
from tsdiff_edge.evaluation.reference import WindowSample
from tsdiff_edge.evaluation.verdicts.tasks import (
    AUGMENTED_LOSS_LIMITS,
    READBACK_LOSS_LIMITS,
    assess_usefulness,
    classify_loss,
)
from tsdiff_runtime import TsdiffError
from tsdiff_runtime.bundle.metadata import Condition

ROWS = 12
NOISE = {"healthy": 0.02, "weak": 0.06, "severe": 0.18}


def simulate_cycles(faults, seed):
    noise = np.random.default_rng(seed).normal(size=(len(faults), ROWS, 4))
    return noise * np.reshape([NOISE[fault] for fault in faults], (-1, 1, 1))


def simulate_rig(counts, seed):
    faults = np.repeat(list(NOISE), counts)
    return Recordings.join(
        [
            Recording(rows, {"leak": fault})
            for rows, fault in zip(simulate_cycles(faults, seed), faults, strict=True)
        ]
    )


REAL, TEST = simulate_rig((40, 6, 6), seed=0), simulate_rig((20, 20, 20), seed=1)
LABELS = np.repeat(["weak", "severe"], 60)
SWAPPED = {"windows": simulate_cycles(LABELS[::-1], seed=2), "leak": LABELS}


def test_many_wrong_windows_of_rare_classes_do_harm(without_networks):
    metrics = evaluate(SWAPPED, REAL, TEST)
    scores = metrics["measures"]["augmented"]
    assert scores["real"]["value"] > 0.9
    assert metrics["plain_augmentation"]["value"] > 0.9
    assert scores["generated"]["value"] < 0.7
    assert (metrics["verdict"]["usefulness"], metrics["verdict"]["conditioning"]) == ("fail", "fail")


def test_the_users_estimator_is_used_and_one_that_learns_nothing_gives_unknown(without_networks):
    forest = RandomForestClassifier(10)
    metrics = evaluate(SWAPPED | {"windows": simulate_cycles(LABELS, seed=2)}, REAL, TEST, estimator=forest)
    assert (metrics["learner"], metrics["verdict"]["usefulness"]) == ("your RandomForestClassifier", "pass")
    assert not hasattr(forest, "estimators_")
    assert evaluate(SWAPPED, REAL, TEST, estimator=DummyClassifier())["verdict"]["usefulness"] == "unknown"


@pytest.mark.parametrize(
    ("estimator", "words"), [(Ridge(), "must be a classifier"), ("forest", "scikit-learn")]
)
def test_an_estimator_of_the_wrong_type_is_refused(estimator, words):
    with pytest.raises(TsdiffError, match=words):
        evaluate(SWAPPED, REAL, TEST, estimator=estimator)


def test_a_loss_that_passes_only_by_its_margin_is_unknown():
    fault, wear = Condition("fault", ("a", "b")), Condition("hi")
    assert classify_loss(fault, Estimate(0.75, 0.4), 0.96, READBACK_LOSS_LIMITS) == "unknown"
    assert classify_loss(wear, Estimate(10.6, 0.8), 10, AUGMENTED_LOSS_LIMITS) == "unknown"
    assert classify_loss(wear, Estimate(10.6, 0.1), 10, AUGMENTED_LOSS_LIMITS) == "warn"
    assert classify_loss(wear, Estimate(10.1, 0.8), 10, AUGMENTED_LOSS_LIMITS) == "pass"


def simulate_runs(levels, seed):
    """One run of each class, in which the first channel has that class's level."""
    rng = np.random.default_rng(seed)
    runs = [
        Recording(rng.normal([level, 0], size=(100, 2)), {"fault": name}, name)
        for name, level in levels.items()
    ]
    return replace(Recordings.join(runs), window=8)


def cut_labelled_windows(data):
    starts = data.starts(8)[::8]
    return {
        "windows": data.cut(starts, 8),
        "fault": np.array(data.schema.conditions[0].classes)[data.conditions[starts, 0].astype(int)],
    }


def test_classes_with_one_run_each_are_read_by_both_verdicts(without_networks):
    levels = {f"F{index}": 3 * index for index in range(10)}
    real, test, other = (simulate_runs(levels, seed) for seed in range(3))
    metrics = evaluate(cut_labelled_windows(other), real, test)
    assert metrics["measures"]["augmented"]["real"]["value"] > 0.9
    assert metrics["measures"]["readback:fault"]["generated"]["value"] > 0.9
    assert metrics["verdict"]["conditioning"] == "pass"
    assert [scores["name"] for scores in metrics["classes"]] == list(levels)


@pytest.mark.parametrize(
    ("false_alarms", "level", "advice"),
    [(0.47, "pass", "Add them to training"), (0.49, "pass", "confirm it"), (0.63, "fail", "false alarms")],
)
def test_a_gain_in_accuracy_is_advised_only_if_it_costs_no_false_alarms(false_alarms, level, advice):
    data = simulate_runs({"normal": 0, "leak": 1}, 0)
    target, labels = Target(data.schema, 0), np.repeat([0, 1], 4000)
    test = WindowSample(np.zeros((8000, 8, 2)), labels[:, None], None, np.arange(8000) % 100)

    def predict_labels(misses, alarms):
        is_wrong = np.arange(8000) % 4000 < 4000 * np.where(labels, alarms, misses)
        return (labels ^ is_wrong)[None]

    predictions = {"real": predict_labels(0.4, 0.47), "generated": predict_labels(0.1, false_alarms)}
    classes = score_classes(target, predictions, test, "normal")
    assert classes[1].false_alarms == pytest.approx((0.47, false_alarms), abs=1e-3)
    assert classes[0].recall == pytest.approx((0.6, 0.9), abs=1e-3)
    scores = {column: Estimate(float((p == labels).mean()), 0.01) for column, p in predictions.items()}
    table = {"augmented": scores | {"jittered": scores["real"]}}
    comparison = SimpleNamespace(test=test, test_description="a test", reference=SimpleNamespace(data=data))
    verdict = assess_usefulness(comparison, table, Usefulness("a forest", True, table, classes))
    assert verdict.level == level
    assert advice in verdict.sentence
    assert ("Add them" in verdict.sentence) == (false_alarms == 0.47)
