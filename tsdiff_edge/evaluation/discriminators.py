"""Classifiers that separate generated windows from real ones. An accuracy of 0.5 is chance.

Each takes two samples of one length, in which windows with the same index have the same conditions. It
returns None if there are too few windows or groups. With `test_count`, cross-validation stops after the fold
that brings the tested pairs to that many, which widens the margin.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata
from sklearn.ensemble import HistGradientBoostingClassifier
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped, unused-ignore]

from tsdiff_edge.evaluation.estimates import compute_variance_of_mean
from tsdiff_edge.evaluation.features import (
    Statistics,
    centre_windows,
    compute_compressed_steps,
    compute_discriminator_statistics,
)
from tsdiff_edge.evaluation.networks import (
    EPOCHS,
    DiscriminatorCnn,
    LabelledWindows,
    Lstm,
    WindowNetwork,
    compute_outputs,
    fit_network,
    predict_targets,
)
from tsdiff_edge.evaluation.reference import WindowSample, build_validation_mask

WARN_ACCURACY, FAIL_ACCURACY = 0.55, 0.70
FOLD_COUNT, LSTM_FOLD_COUNT = 3, 5  # the LSTM needs the most training windows
MIN_GROUPS = 5
MIN_WINDOWS = 50  # per sample
COMPONENT_COUNT = 6
ROW_VALUE_BUDGET, MAX_ROWS_PER_WINDOW = 2**18, 8


# Takes the (window,) training and test masks of a fold, and returns (test window, case) scores. A higher
# score means more likely generated.
FoldScorer = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class DiscriminatorScore:
    accuracy: float  # balanced
    margin: float  # two standard errors, counting each unit or time block as one observation


def discriminate_with_trees(
    real: WindowSample,
    generated: WindowSample,
    seed: int = 0,
    compute_statistics: Callable[[np.ndarray], Statistics] = compute_discriminator_statistics,
    test_count: int | None = None,
) -> DiscriminatorScore | None:
    """Return the score of boosted trees on window statistics, split by unit or time block."""
    if not _has_enough_data(real, generated):
        return None
    pooled, is_generated = _pool_samples(real, generated)
    statistics = compute_statistics(pooled.values)
    # Trees split on one feature at a time, and wear changes many channels together.
    projections = [_project_on_principal_axes(statistics[name], ~is_generated) for name in ("level", "trend")]
    # Both windows of a pair get the real one's conditions: 0.5 against 0.496 would leak the class.
    features = np.hstack([*statistics.values(), *projections, np.tile(real.conditions, (2, 1))])
    return _cross_validate_trees(
        real, generated, features[:, None], seed, test_count, max_leaves=12, max_bins=63
    )


def discriminate_rows(
    real: WindowSample, generated: WindowSample, seed: int = 0, test_count: int | None = None
) -> DiscriminatorScore | None:
    """Return the score of boosted trees on single rows and their differences. It detects impossible rows."""
    if not _has_enough_data(real, generated):
        return None
    pooled, is_generated = _pool_samples(real, generated)
    window_count, row_count, channel_count = pooled.values.shape
    rows_per_window = int(
        np.clip(
            ROW_VALUE_BUDGET // (window_count * channel_count), 1, min(row_count - 1, MAX_ROWS_PER_WINDOW)
        )
    )
    window_indices, row_indices = (
        np.arange(window_count)[:, None],
        np.random.default_rng(seed).integers(1, row_count, size=(window_count, rows_per_window)),
    )
    readings = pooled.values[window_indices, row_indices].reshape(-1, channel_count)
    steps = readings - pooled.values[window_indices, row_indices - 1].reshape(-1, channel_count)
    projections = [
        _project_on_principal_axes(part, ~is_generated.repeat(rows_per_window), slice(-COMPONENT_COUNT, None))
        for part in (readings, steps)
    ]
    features = np.hstack(
        [readings, steps, *projections, np.tile(real.conditions, (2, 1)).repeat(rows_per_window, axis=0)]
    )
    return _cross_validate_trees(
        real,
        generated,
        features.reshape(window_count, rows_per_window, -1),
        seed,
        test_count,
        max_leaves=31,
        max_bins=255,
    )


def discriminate_with_lstm(
    real: WindowSample,
    generated: WindowSample,
    seed: int = 0,
    epochs: int = EPOCHS,
    test_count: int | None = None,
) -> DiscriminatorScore | None:
    """Return the discriminative score of a 2-layer LSTM, split by unit or time block."""
    return _cross_validate_network(
        Lstm, real, generated, seed, epochs, np.asarray, test_count, LSTM_FOLD_COUNT
    )


def discriminate_with_cnn(
    real: WindowSample,
    generated: WindowSample,
    seed: int = 0,
    epochs: int = EPOCHS,
    test_count: int | None = None,
) -> DiscriminatorScore | None:
    """Return the score of a 1-D CNN on centred values, differences and repeats.

    It is not given the levels, by which it would memorise the real units.
    """

    def build_inputs(values: np.ndarray) -> np.ndarray:
        steps = compute_compressed_steps(values)
        return np.concatenate([centre_windows(values)[:, 1:], steps, steps == 0], axis=2)

    return _cross_validate_network(DiscriminatorCnn, real, generated, seed, epochs, build_inputs, test_count)


def discriminate_with_random_split(
    real: WindowSample, generated: WindowSample, seed: int = 0, epochs: int = EPOCHS
) -> DiscriminatorScore | None:
    """Return the LSTM's discriminative score as in Diff-MTS, with windows split 70/10/20 at random.

    Overlapping real windows fall on both sides, so even a perfect generator scores above 0.5.
    """
    if min(len(real), len(generated)) < MIN_WINDOWS:
        return None
    pooled, is_generated = _pool_samples(real, generated)
    order = np.random.default_rng(seed).permutation(len(pooled))
    train, validation, test = np.split(order, [int(0.7 * len(pooled)), int(0.8 * len(pooled))])
    task = LabelledWindows(pooled.values, is_generated, class_count=2)
    network = fit_network(Lstm, task[train], task[validation], seed, epochs)
    correct = predict_targets(network, pooled.values[test]) == is_generated[test]
    return _summarise_accuracy(correct, is_generated[test], groups=test)


def _cross_validate_trees(
    real: WindowSample,
    generated: WindowSample,
    features: np.ndarray,
    seed: int,
    test_count: int | None,
    max_leaves: int,
    max_bins: int,
) -> DiscriminatorScore:
    """Return the score for (window, case, feature) `features`. Each case is classified separately."""
    window_count, case_count, feature_count = features.shape
    is_generated = np.arange(window_count) >= len(real)

    def score_fold(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        trees = HistGradientBoostingClassifier(
            learning_rate=0.2,
            max_iter=50,
            max_leaf_nodes=max_leaves,
            max_bins=max_bins,
            min_samples_leaf=int(np.clip(case_count * train.sum() // 40, 5, 20)),
            early_stopping=False,
            random_state=seed,
        ).fit(features[train].reshape(-1, feature_count), is_generated[train].repeat(case_count))
        return trees.decision_function(features[test].reshape(-1, feature_count)).reshape(-1, case_count)

    # At this size OpenMP gains nothing, and its busy-waiting stalls for minutes on a loaded machine.
    with threadpool_limits(1, "openmp"):
        return _cross_validate(real, generated, score_fold, test_count)


def _cross_validate_network(
    network_type: type[WindowNetwork],
    real: WindowSample,
    generated: WindowSample,
    seed: int,
    epochs: int,
    build_inputs: Callable[[np.ndarray], np.ndarray],
    test_count: int | None,
    fold_count: int = FOLD_COUNT,
) -> DiscriminatorScore | None:
    if not _has_enough_data(real, generated):
        return None
    pooled, is_generated = _pool_samples(real, generated)
    task = LabelledWindows(build_inputs(pooled.values), is_generated, class_count=2)
    # Long training memorises the units and scores worse, so some are held out to select the epoch.
    is_validation = build_validation_mask(pooled.groups) & (epochs > EPOCHS)

    def score_fold(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        validation = task[train & is_validation] if (train & is_validation).any() else None
        network = fit_network(network_type, task[train & ~is_validation], validation, seed, epochs)
        return np.diff(compute_outputs(network, task.values[test]), axis=1)

    return _cross_validate(real, generated, score_fold, test_count, fold_count)


def _has_enough_data(*samples: WindowSample) -> bool:
    return all(len(sample) >= MIN_WINDOWS and sample.group_count >= MIN_GROUPS for sample in samples)


def _pool_samples(real: WindowSample, generated: WindowSample) -> tuple[WindowSample, np.ndarray]:
    pooled = WindowSample.concatenate([real, generated])
    return pooled, np.arange(len(pooled)) >= len(real)


def _project_on_principal_axes(
    statistic: np.ndarray, is_real: np.ndarray, components: slice = slice(COMPONENT_COUNT)
) -> np.ndarray:
    """Return `statistic` on the real rows' principal axes. The last axes are the linear dependencies."""
    axes = np.linalg.eigh(np.atleast_2d(np.cov(statistic[is_real].T)))[1]
    return statistic @ axes[:, ::-1][:, components].astype(np.float32)


def _cross_validate(
    real: WindowSample,
    generated: WindowSample,
    score_fold: FoldScorer,
    test_count: int | None,
    fold_count: int = FOLD_COUNT,
) -> DiscriminatorScore:
    ranks = np.concatenate([np.unique(side.groups, return_inverse=True)[1] for side in (real, generated)])
    is_generated = np.arange(len(ranks)) >= len(real)
    correct = np.empty(len(ranks))
    for fold in range(fold_count):
        test = ranks % fold_count == fold
        scores = score_fold(~test, test)
        # A discriminator that memorised its real units classifies all others as generated, which hides
        # defects that it detects. So the threshold is set to predict as many generated cases as there are.
        last_real = round(scores.size * (1 - is_generated[test].mean()))
        low, high = (rankdata(scores, method).reshape(scores.shape) for method in ("min", "max"))
        # Tied scores count fractionally.
        predicted = ((high - last_real) / (high - low + 1)).clip(0, 1).mean(axis=1)
        correct[test] = 1 - np.abs(predicted - is_generated[test])
        tested = ranks % fold_count <= fold
        tested_count = min(np.count_nonzero(tested & side) for side in (is_generated, ~is_generated))
        # The margin needs several groups.
        if test_count and tested_count >= test_count and len(np.unique(ranks[tested])) >= MIN_GROUPS:
            break
    return _summarise_accuracy(correct[tested], is_generated[tested], ranks[tested])


def _summarise_accuracy(
    correct: np.ndarray, is_generated: np.ndarray, groups: np.ndarray
) -> DiscriminatorScore:
    accuracy = variance = 0.0
    for class_mask in (is_generated, ~is_generated):
        accuracy += correct[class_mask].mean() / 2
        variance += compute_variance_of_mean(correct[class_mask], groups[class_mask]) / 4
    return DiscriminatorScore(float(accuracy), float(2 * np.sqrt(variance)))
