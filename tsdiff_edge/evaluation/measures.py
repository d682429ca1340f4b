"""Compute every measure, for the generated windows and for the held-out real and Gaussian baselines."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from threadpoolctl import threadpool_limits  # type: ignore[import-untyped, unused-ignore]

from tsdiff_edge.evaluation import discriminators, distances
from tsdiff_edge.evaluation.comparison import GAUSSIAN, GENERATED, MIN_PAIRS, REAL, RECORDINGS, Comparison
from tsdiff_edge.evaluation.copying import CopyCheck, CopyResult
from tsdiff_edge.evaluation.downstream import READBACK_PREFIX, DownstreamTasks, Readback, Usefulness
from tsdiff_edge.evaluation.estimates import Estimate, EstimateTable
from tsdiff_edge.evaluation.features import compute_roughness_ratio
from tsdiff_edge.evaluation.matching import SamplePair
from tsdiff_edge.evaluation.networks import EPOCHS, use_one_thread
from tsdiff_edge.evaluation.signals import compute_signal_scores
from tsdiff_runtime.progress import ProgressCallback

# Pairs to test before a default run stops cross-validating. The baseline columns decide no verdict.
LSTM_TEST_COUNT, BASELINE_TREE_TEST_COUNT, BASELINE_NETWORK_TEST_COUNT = 1000, 500, 50


@dataclass(frozen=True, eq=False)
class Measurements:
    table: EstimateTable
    readbacks: list[Readback]
    copying: dict[str, CopyResult]  # by column
    usefulness: Usefulness | None


def compute_measurements(
    comparison: Comparison, seed: int, epochs: int, update: ProgressCallback, estimator: Any = None
) -> Measurements:
    """Return all measures. The network discriminators train on a second thread."""
    pairs = dict(comparison.pairs)
    if (recording_pair := comparison.recording_pair) and len(recording_pair) >= MIN_PAIRS:
        pairs[RECORDINGS] = recording_pair
    with use_one_thread(), threadpool_limits(1, "blas"), ThreadPoolExecutor(1) as executor:
        try:
            futures = {
                (name, column): future
                for column, pair in pairs.items()
                for name, future in _submit_networks(executor.submit, column, pair, seed, epochs).items()
            }
            measurements = _measure_with_trees(comparison, pairs, seed, epochs, update, estimator)
            update(0.9, "training the network discriminators")
            for (name, column), future in futures.items():
                if score := future.result():
                    measurements.table.setdefault(name, {})[column] = Estimate(score.accuracy, score.margin)
        finally:
            executor.shutdown(cancel_futures=True)
    return measurements


def _submit_networks(
    submit: Callable[..., Future], column: str, pair: SamplePair, seed: int, epochs: int
) -> dict[str, Future]:
    """Return the future `DiscriminatorScore | None` of each network, by the name of its measure."""
    arguments, cnn_count, lstm_count = (pair.real, pair.other, seed, epochs), None, None
    if epochs == EPOCHS:
        cnn_count = BASELINE_NETWORK_TEST_COUNT if column in (REAL, GAUSSIAN) else None
        lstm_count = cnn_count or LSTM_TEST_COUNT
    futures = {"cnn": submit(discriminators.discriminate_with_cnn, *arguments, cnn_count)}
    if column != RECORDINGS:
        futures["lstm"] = submit(discriminators.discriminate_with_lstm, *arguments, lstm_count)
        futures["lstm_random_split"] = submit(discriminators.discriminate_with_random_split, *arguments)
    return futures


def _measure_with_trees(
    comparison: Comparison,
    pairs: dict[str, SamplePair],
    seed: int,
    epochs: int,
    update: ProgressCallback,
    estimator: Any,
) -> Measurements:
    """Return every measure but those of the network discriminators."""
    table: EstimateTable = {}

    def add_column(column: str, estimates: dict[str, Estimate]) -> None:
        for name, estimate in estimates.items():
            table.setdefault(name, {})[column] = estimate

    for completed_count, (column, pair) in enumerate(pairs.items()):
        update(
            completed_count / 8,
            f"scoring {'long recordings' if column == RECORDINGS else f'{column} windows'}",
        )
        test_count = BASELINE_TREE_TEST_COUNT if epochs == EPOCHS and column in (REAL, GAUSSIAN) else None
        scores = {
            "trees": discriminators.discriminate_with_trees(
                pair.real, pair.other, seed, test_count=test_count
            ),
            "rows": discriminators.discriminate_rows(pair.real, pair.other, seed, test_count),
        }
        add_column(column, {name: Estimate(s.accuracy, s.margin) for name, s in scores.items() if s})
        add_column(
            column,
            {"roughness": Estimate(compute_roughness_ratio(pair.real.values, pair.other.values))}
            if column == RECORDINGS
            else _compute_statistics(pair),
        )

    update(0.5, "training models on real and generated windows")
    downstream = DownstreamTasks(comparison, seed, epochs)
    usefulness = downstream.compute_usefulness(estimator)
    readbacks = downstream.compute_readbacks()
    for readback in readbacks:
        table[READBACK_PREFIX + comparison.reference.data.schema.condition_names[readback.target]] = (
            readback.scores
        )
    table |= usefulness.table if usefulness else {}

    copying = _check_copying(comparison, seed)
    for column, result in copying.items():
        add_column(column, {"copied_share": Estimate(result.fraction)})
        if result.distance_ratio is not None:
            add_column(column, {"nearest_distance": Estimate(result.distance_ratio)})
    return Measurements(table, readbacks, copying, usefulness)


def _compute_statistics(pair: SamplePair) -> dict[str, Estimate]:
    real, other = pair.real, pair.other
    scores = compute_signal_scores(real.values, other.values)
    scores["dtw"], scores["frechet"] = (
        distances.compute_mean_dtw(real, other),
        distances.compute_mean_frechet(real, other),
    )
    scores["variety"] = distances.compute_variety(real, other)
    if neighbourhood := distances.compute_precision_and_coverage(real, other):
        scores["precision"], scores["coverage"] = neighbourhood
    return {name: Estimate(score) for name, score in scores.items()}


def _check_copying(comparison: Comparison, seed: int) -> dict[str, CopyResult]:
    if comparison.training_reference is None:
        return {}
    reference, check = comparison.training_reference, CopyCheck(comparison.training_reference, seed)
    samples = {GENERATED: comparison.generated}
    if GAUSSIAN in comparison.pairs:
        samples[GAUSSIAN] = comparison.pairs[GAUSSIAN].other
    if comparison.recording_windows is not None:
        samples[RECORDINGS] = comparison.recording_windows
    # After a fallback holdout, the training rows are standardised differently from the samples.
    results = {
        column: check(
            reference.build_paired_sample(
                sample, comparison.reference.to_physical(sample.values, sample.regimes)
            )
        )
        for column, sample in samples.items()
    }
    return results | ({REAL: held_out} if (held_out := check.check_held_out()) else {})
