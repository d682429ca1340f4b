"""Models that predict a condition from windows: three fast defaults, or a user's scikit-learn estimator."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.linear_model import RidgeClassifierCV, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped, unused-ignore]

from tsdiff_edge.evaluation.estimates import Estimate, compute_variance_of_mean
from tsdiff_edge.evaluation.features import compute_learner_features
from tsdiff_edge.evaluation.networks import EPOCHS, LabelledWindows, Lstm, fit_network, predict_targets
from tsdiff_edge.evaluation.reference import WindowSample, build_validation_mask
from tsdiff_runtime.bundle.metadata import Condition, Schema
from tsdiff_runtime.errors import TsdiffError

TREE_COUNT = 32
PENALTIES = np.logspace(0, 4, 5)
# A model has skill if it removes this fraction of the best constant prediction's loss.
MIN_SKILL = 0.25

PredictFunction = Callable[[WindowSample], np.ndarray]  # (window,) values or class indices


@dataclass(frozen=True)
class ConditionLearner:
    name: str
    fit: Callable[[WindowSample, int], PredictFunction]  # takes a seed
    is_random: bool = True  # whether the seed changes the model


@dataclass(frozen=True)
class Target:
    """A condition to predict, and how predictions of it are scored. Classes are weighted equally."""

    schema: Schema
    index: int

    @property
    def condition(self) -> Condition:
        return self.schema.conditions[self.index]

    def get_labels(self, sample: WindowSample) -> np.ndarray:
        labels = sample.conditions[:, self.index]
        return labels.astype(np.intp) if self.condition.classes else labels.astype(np.float64)

    def compute_losses(self, predictions: np.ndarray, sample: WindowSample) -> np.ndarray:
        """Return (..., window) squared errors in the condition's `scale_unit`, or weighted 0-1 losses."""
        labels = self.get_labels(sample)
        if not self.condition.classes:
            return ((predictions - labels) * self.condition.scale) ** 2
        counts = np.bincount(labels)
        return (predictions != labels) * len(labels) / (counts[labels] * np.count_nonzero(counts))

    def loss_to_score(self, loss: float) -> float:
        """Return the RMSE or the balanced accuracy for a mean `loss`."""
        return float(1 - loss if self.condition.classes else np.sqrt(loss))

    def build_estimate(self, loss: float, variance: float) -> Estimate:
        score = self.loss_to_score(loss)
        return Estimate(score, abs(score - self.loss_to_score(max(0, loss - 2 * np.sqrt(variance)))))

    def compute_loss_variance(self, losses: np.ndarray, sample: WindowSample) -> float:
        """Return the variance of the mean of (window,) `losses`."""
        if self.condition.classes:  # class sizes are fixed, so only variation within a class counts
            labels = self.get_labels(sample)
            losses = losses - (np.bincount(labels, losses) / np.bincount(labels).clip(1))[labels]
        return compute_variance_of_mean(losses, sample.groups)

    def is_learned(self, loss: float, training: WindowSample) -> bool:
        labels = self.get_labels(training)
        class_count = len(np.unique(labels))
        baseline_loss = (
            1 - 1 / class_count if self.condition.classes else labels.var() * self.condition.scale**2
        )
        return bool(loss < (1 - MIN_SKILL) * baseline_loss)


def fit_lstm_predictor(
    target: Target, train: WindowSample, validation: WindowSample | None, seed: int, epochs: int = EPOCHS
) -> PredictFunction:
    """Return a 2-layer LSTM's predictions, clipped to the labels' range. `validation` selects the epoch."""
    labels, class_count = train.conditions[:, target.index], len(target.condition.classes)
    centre, scale = (0.0, 1.0) if class_count else (float(labels.mean()), float(labels.std()) or 1.0)

    def label_windows(sample: WindowSample) -> LabelledWindows:
        return LabelledWindows(
            sample.values, (sample.conditions[:, target.index] - centre) / scale, class_count
        )

    validation_windows = None if validation is None else label_windows(validation)
    network = fit_network(Lstm, label_windows(train), validation_windows, seed, epochs)
    return lambda sample: np.clip(
        predict_targets(network, sample.values) * scale + centre, labels.min(), labels.max()
    )


def build_default_learners(target: Target, epochs: int) -> list[ConditionLearner]:
    def fit_lstm(train: WindowSample, seed: int) -> PredictFunction:
        # Long training overfits, so some units are held out to select the epoch.
        is_validation = build_validation_mask(train.groups) & (epochs > EPOCHS)
        validation = train[is_validation] if is_validation.any() else None
        return fit_lstm_predictor(target, train[~is_validation], validation, seed, epochs)

    if target.condition.classes:
        trees = ExtraTreesClassifier(TREE_COUNT, max_features=0.2, class_weight="balanced")
        linear = RidgeClassifierCV(PENALTIES, class_weight="balanced")
    else:
        trees, linear = (
            ExtraTreesRegressor(TREE_COUNT, min_samples_leaf=3, max_features=0.2),
            RidgeCV(PENALTIES),
        )
    return [
        replace(
            _build_feature_learner("a linear model", make_pipeline(StandardScaler(), linear), target),
            is_random=False,
        ),
        _build_feature_learner("a forest", trees, target),
        ConditionLearner("an LSTM", fit_lstm),
    ]


def check_estimator(estimator: Any, target: Target | None) -> None:
    if not all(hasattr(estimator, name) for name in ("fit", "predict", "get_params")) or isinstance(
        estimator, type
    ):
        raise TsdiffError("estimator must be a scikit-learn estimator, such as RandomForestClassifier().")
    if target is None:
        raise TsdiffError(
            "estimator has nothing to learn: the windows share no condition with the real data."
        )
    is_categorical = bool(target.condition.classes)
    if hasattr(estimator, "__sklearn_tags__") and (is_regressor if is_categorical else is_classifier)(
        estimator
    ):
        kind = (
            "classes, so estimator must be a classifier" if is_categorical else "numbers, so give a regressor"
        )
        raise TsdiffError(f"The task is to predict '{target.condition.name}', which has {kind}.")


def build_user_learner(estimator: Any, target: Target) -> ConditionLearner:
    return _build_feature_learner(f"your {type(estimator).__name__}", estimator, target)


def _build_feature_learner(name: str, estimator: Any, target: Target) -> ConditionLearner:
    def fit(train: WindowSample, seed: int) -> PredictFunction:
        labels = target.get_labels(train)
        if not np.ptp(labels):
            return lambda sample: np.full(len(sample), labels[0])
        model = clone(estimator)
        unseeded_keys = [
            key for key, value in model.get_params().items() if key.endswith("random_state") and value is None
        ]
        with threadpool_limits(1, "openmp"):
            model.set_params(**dict.fromkeys(unseeded_keys, seed % 2**32))
            model.fit(compute_learner_features(train.values).astype(np.float64), labels)

        def predict_labels(sample: WindowSample) -> np.ndarray:
            with threadpool_limits(1, "openmp"):
                predictions = model.predict(compute_learner_features(sample.values).astype(np.float64))
            return np.ravel(predictions).clip(labels.min(), labels.max())

        return predict_labels

    return ConditionLearner(name, fit)
