"""Predict conditions from windows, to check the generated labels and to measure their use in training."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tsdiff_edge.data.episodes import assign_normal_classes
from tsdiff_edge.evaluation.comparison import GAUSSIAN, GENERATED, REAL, Comparison
from tsdiff_edge.evaluation.estimates import Estimate, EstimateTable, compute_variance_of_mean
from tsdiff_edge.evaluation.folds import CrossFittedPredictor, split_scarce_classes
from tsdiff_edge.evaluation.gaussian import sample_gaussian_baseline
from tsdiff_edge.evaluation.learners import (
    ConditionLearner,
    Target,
    build_default_learners,
    build_user_learner,
)
from tsdiff_edge.evaluation.reference import WindowSample
from tsdiff_runtime.bundle.metadata import HI, Schema

SEED_COUNT = 3
TEST_BLOCKS = 6  # for the sampling error of a class that has fewer test units
MIN_TRAINING_WINDOWS = 50
MIN_TEST_WINDOWS = 20
MIN_RECALL = 0.5  # on real windows, for a class's generated windows to be checked
JITTER_DEVIATION, GAIN_DEVIATION = (
    0.05,
    0.05,
)  # of plain augmentation, relative to each window's standard deviation
READBACK_PREFIX = "readback:"
JITTERED = "jittered"  # the column of plain augmentation


@dataclass(frozen=True, eq=False)
class Readback:
    """The predictions for one condition by a model that was trained on real windows."""

    target: int
    learner: str
    predictions: dict[str, np.ndarray]  # column → (window,) values or class indices, in its pair's order
    scores: dict[str, Estimate]  # column → RMSE or balanced accuracy
    real_score: float  # the worse of its scores on held-out windows and on the paired real windows
    has_skill: bool
    unrecognised_classes: list[str]  # generated classes with too low a recall on real windows too


@dataclass(frozen=True)
class ClassScores:
    """Each pair is the test score with real windows only, and with the generated ones added."""

    name: str
    is_normal: bool
    test_count: int
    recall: tuple[float, float]
    recall_margin: float  # two standard errors of the difference
    false_alarms: tuple[float, float]  # the fraction of normal windows, or else of other classes', given it


@dataclass(frozen=True)
class Usefulness:
    learner: str
    has_skill: bool  # on the test windows, from real data only
    table: EstimateTable
    classes: list[ClassScores]  # empty for a numeric condition


def select_main_target(schema: Schema) -> int:
    """Return the index of the condition to predict: hi, else the first categorical one, else the first."""
    ranks = [(entry.name != HI, not entry.classes) for entry in schema.conditions]
    return ranks.index(min(ranks))


class DownstreamTasks:
    """Selects one learner per condition, which the conditioning and usefulness verdicts share."""

    def __init__(self, comparison: Comparison, seed: int, epochs: int) -> None:
        self._comparison, self._seed = comparison, seed
        reference = comparison.reference
        self._schema, self._real = (
            reference.data.schema,
            reference.cut_sample(reference.draw_starts(seed + 1)),
        )
        self._learned_on_test: set[int] = set()  # indices of conditions
        has_enough_data = bool(comparison.pairs) and len(self._real) >= MIN_TRAINING_WINDOWS
        varying_indices = (
            np.flatnonzero(np.ptp(self._real.conditions, axis=0)).tolist() if has_enough_data else []
        )
        # The best learner is selected on the training units alone, so that no test data leaks.
        self._best = {
            target.index: min(
                (
                    CrossFittedPredictor(learner, target, self._real, seed)
                    for learner in build_default_learners(target, epochs)
                ),
                key=lambda fitted: fitted.loss,
            )
            for target in (Target(self._schema, index) for index in varying_indices)
        }

    def compute_readbacks(self) -> list[Readback]:
        """Call it after `compute_usefulness`, whose test may show skill that cross-validation does not."""
        return [
            self._compute_readback(Target(self._schema, index), best) for index, best in self._best.items()
        ]

    def compute_usefulness(self, estimator: Any = None) -> Usefulness | None:
        """Return test scores of models trained on each column's windows, alone and added to the real ones."""
        test = self._comparison.test
        if (
            not self._best
            or test is None
            or len(test) < MIN_TEST_WINDOWS
            or select_main_target(self._schema) not in self._best
        ):
            return None
        target = Target(self._schema, select_main_target(self._schema))
        learner = (
            self._best[target.index].learner if estimator is None else build_user_learner(estimator, target)
        )
        augmentations = self._build_augmentations(target)
        test = replace(test, groups=split_scarce_classes(test, target, TEST_BLOCKS))
        training_sets = {
            column: WindowSample.concatenate([self._real, sample]) for column, sample in augmentations.items()
        }
        predictions = self._predict_test(learner, training_sets, test)
        table = {"augmented": _score_predictions(target, predictions, test)}
        if len(augmentations[GENERATED]) >= MIN_TRAINING_WINDOWS and self._covers_labels(
            augmentations[GENERATED], target
        ):
            del augmentations[JITTERED]
            alone = self._predict_test(learner, augmentations, test)
            table["predictive"] = _score_predictions(target, alone, test)
        has_skill = target.is_learned(
            float(target.compute_losses(predictions[REAL], test).mean()), self._real
        )
        if has_skill and estimator is None:
            self._learned_on_test.add(target.index)
        classes = []
        if target.condition.classes:
            normal_class = assign_normal_classes(self._comparison.reference.data)[target.index].normal_class
            classes = score_classes(target, predictions, test, normal_class)
        return Usefulness(learner.name, has_skill, table, classes)

    def _build_augmentations(self, target: Target) -> dict[str, WindowSample]:
        """Return the windows that each column adds. All have the same label distribution."""
        comparison, rng = self._comparison, np.random.default_rng(self._seed)
        augmentations = comparison.select_column_samples()
        if target.condition.classes and len(comparison.augmentation) > len(augmentations[REAL]):
            # A rare class has more generated windows than real partners, and a user would train on all.
            labels = target.get_labels(self._real)
            generated = comparison.augmentation[np.isin(target.get_labels(comparison.augmentation), labels)]
            real_indices = [
                rng.choice(np.flatnonzero(labels == label)) for label in target.get_labels(generated)
            ]
            real = self._real[np.array(real_indices, np.intp)]
            augmentations = {
                REAL: real,
                GENERATED: generated,
                GAUSSIAN: sample_gaussian_baseline(comparison.reference, real, self._seed),
            }
        values = augmentations[REAL].values
        level, deviation = values.mean(axis=1, keepdims=True), values.std(axis=1, keepdims=True)
        jittered = (values - level) * rng.normal(1, GAIN_DEVIATION, level.shape) + rng.normal(
            0, JITTER_DEVIATION, values.shape
        ) * deviation
        return augmentations | {
            JITTERED: replace(augmentations[REAL], values=(level + jittered).astype(np.float32))
        }

    def _compute_readback(self, target: Target, best: CrossFittedPredictor) -> Readback:
        pairs, predictions, scores, real_losses = self._comparison.pairs, {}, {}, []
        for column, pair in pairs.items():
            predictions[column] = best.predict(pair.other, pair.real)
            losses = target.compute_losses(predictions[column], pair.other)
            scores[column] = target.build_estimate(
                losses.mean(), target.compute_loss_variance(losses, pair.other)
            )
            real_losses += [losses.mean()] if column == REAL else []
        partners = pairs[GENERATED].real
        real_losses.append(target.compute_losses(best.predict(partners, partners), partners).mean())
        labels, classes = best.real_labels, target.condition.classes
        unrecognised_classes = [
            classes[code]
            for code in (np.unique(target.get_labels(self._comparison.generated)) if classes else ())
            if np.count_nonzero(best.real_predictions[labels == code] == code)
            <= MIN_RECALL * np.count_nonzero(labels == code)
        ]
        has_skill = target.is_learned(best.loss, self._real) or target.index in self._learned_on_test
        return Readback(
            target.index,
            best.learner.name,
            predictions,
            scores,
            target.loss_to_score(max(real_losses)),
            has_skill,
            unrecognised_classes,
        )

    def _predict_test(
        self, learner: ConditionLearner, training: dict[str, WindowSample], test: WindowSample
    ) -> dict[str, np.ndarray]:
        """Return each column's (seed, window) predictions. Only columns that decide the verdict repeat."""
        seeds = range(SEED_COUNT * self._seed, SEED_COUNT * (self._seed + 1))
        predictions = {}
        for column, sample in training.items():
            count = SEED_COUNT if learner.is_random and column in (REAL, GENERATED) else 1
            predictions[column] = np.array([learner.fit(sample, seed)(test) for seed in seeds[:count]])
        return predictions

    def _covers_labels(self, sample: WindowSample, target: Target) -> bool:
        """Return whether `sample` has every real class, or 90% of the real range, of the target."""
        labels, real_labels = target.get_labels(sample), target.get_labels(self._real)
        if target.condition.classes:
            return bool(np.isin(real_labels, labels).all())
        return bool(np.ptp(labels) >= 0.9 * np.ptp(real_labels))


def _score_predictions(
    target: Target, predictions: dict[str, np.ndarray], test: WindowSample
) -> dict[str, Estimate]:
    """Return each column's score, with the margin of its difference from REAL's."""
    estimates, real_losses = {}, target.compute_losses(predictions[REAL], test)
    for column, column_predictions in predictions.items():
        losses = target.compute_losses(column_predictions, test)
        excess = losses - real_losses  # (seed, window)
        variance = target.compute_loss_variance(excess.mean(axis=0), test) + _compute_seed_variance(excess)
        estimates[column] = target.build_estimate(losses.mean(), variance)
    return estimates


def score_classes(
    target: Target, predictions: dict[str, np.ndarray], test: WindowSample, normal_class: str
) -> list[ClassScores]:
    """Return the scores of each class in `test`, from the (seed, window) predictions by column."""
    labels, names, scores = target.get_labels(test), target.condition.classes, []
    is_normal = np.array(names)[labels] == normal_class
    for label in np.unique(labels):
        members = labels == label
        real, mixed = (predictions[column] == label for column in (REAL, GENERATED))
        change = mixed[:, members].astype(np.float64) - real[:, members]
        variance = compute_variance_of_mean(change.mean(axis=0), test.groups[members])
        negatives = is_normal if is_normal.any() else ~members
        is_normal_class = names[label] == normal_class
        # For the normal class, that is the fraction of its windows given any fault.
        real_alarms, alarms = (
            float((side[:, negatives] != is_normal_class).mean()) if negatives.any() else 0.0
            for side in (real, mixed)
        )
        scores.append(
            ClassScores(
                names[label],
                is_normal_class,
                int(members.sum()),
                (float(real[:, members].mean()), float(mixed[:, members].mean())),
                2 * float(np.sqrt(variance + _compute_seed_variance(change))),
                (real_alarms, alarms),
            )
        )
    return scores


def _compute_seed_variance(changes: np.ndarray) -> float:
    """Return the variance that the seeds give the mean of (seed, window) `changes`."""
    return float(changes.mean(axis=1).var(ddof=1) / len(changes)) if len(changes) > 1 else 0.0
