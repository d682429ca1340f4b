"""Cross-fit a learner on real windows, so that it never predicts a window whose rows it trained on."""

import numpy as np

from tsdiff_edge.evaluation.learners import ConditionLearner, Target
from tsdiff_edge.evaluation.reference import WindowSample

FOLD_COUNT = 3


def split_scarce_classes(sample: WindowSample, target: Target, block_count: int) -> np.ndarray:
    """Return (window,) groups. A class of under `block_count` groups is cut into that many time blocks."""
    if not target.condition.classes or sample.starts is None:
        return sample.groups
    groups, labels = sample.groups.astype(np.intp), target.get_labels(sample)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        if len(np.unique(sample.groups[members])) < block_count:
            ordered = members[np.argsort(sample.starts[members])]
            groups[ordered] = groups.max() + 1 + np.arange(len(ordered)) * block_count // len(ordered)
    return groups


class CrossFittedPredictor:
    """A learner's models for FOLD_COUNT folds of the real units or time blocks."""

    def __init__(self, learner: ConditionLearner, target: Target, real: WindowSample, seed: int) -> None:
        assert real.starts is not None
        self.learner, real = learner, real[np.argsort(real.starts)]
        self._starts = np.asarray(real.starts)
        _, first, groups = np.unique(
            split_scarce_classes(real, target, FOLD_COUNT), return_index=True, return_inverse=True
        )
        # Assign folds round-robin in label order, so that every fold has every class.
        self._folds = (np.argsort(np.argsort(target.get_labels(real)[first], kind="stable")) % FOLD_COUNT)[
            groups
        ]
        self._predictors = []
        for fold in range(self._folds.max() + 1):
            test_starts = self._starts[self._folds == fold]
            gaps = np.abs(test_starts[_find_nearest(test_starts, self._starts)] - self._starts)
            is_disjoint = gaps >= real.values.shape[1]
            self._predictors.append(learner.fit(real[is_disjoint] if is_disjoint.any() else real, seed))
        self.real_labels, self.real_predictions = target.get_labels(real), self.predict(real, real)
        self.loss = float(target.compute_losses(self.real_predictions, real).mean())

    def predict(self, sample: WindowSample, partners: WindowSample) -> np.ndarray:
        """Return (window,) predictions, each by the model that did not train on its real partner."""
        assert partners.starts is not None
        predictions, folds = np.empty(len(sample)), self._folds[_find_nearest(self._starts, partners.starts)]
        for fold in np.unique(folds):
            predictions[folds == fold] = self._predictors[fold](sample[folds == fold])
        return predictions


def _find_nearest(ascending: np.ndarray, queries: np.ndarray) -> np.ndarray:
    return np.searchsorted((ascending[1:] + ascending[:-1]) / 2, queries)
