"""Build the samples to compare: generated, held-out and Gaussian windows, each paired with real ones."""

from dataclasses import dataclass

import numpy as np

from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.split import choose_training_rows, find_validation_starts
from tsdiff_edge.evaluation.alignment import RealData, encode_labels
from tsdiff_edge.evaluation.candidate import Candidate, WindowSet, find_unexpected_nans
from tsdiff_edge.evaluation.gaussian import sample_gaussian_baseline
from tsdiff_edge.evaluation.matching import SamplePair, assign_groups, match_conditions
from tsdiff_edge.evaluation.reference import Reference, WindowSample
from tsdiff_runtime.bundle.metadata import HI
from tsdiff_runtime.errors import TsdiffError

GENERATED, REAL, GAUSSIAN = COLUMNS = ("generated", "real", "gaussian")
RECORDINGS = "recordings"  # windows cut from a bundle's long recordings, which have only some measures
MIN_PAIRS = 10
FALLBACK_HOLDOUT_FRACTION = 0.2
MIN_LAST_WINDOWS = 30
MIN_CLASS_WINDOWS = 300  # windows requested for a rare class, if a common class has as many


@dataclass(frozen=True, eq=False)
class Comparison:
    reference: Reference
    generated: WindowSample  # every window that was read or generated, paired or not
    pairs: dict[str, SamplePair]  # by column; a column with too few pairs is left out
    training_reference: Reference | None  # the generator's training rows, if any were given
    test: WindowSample | None  # windows that the generator never saw
    test_description: str
    augmentation: WindowSample  # `generated` and, from a bundle, more windows of the rare classes
    physical_values: dict[str, np.ndarray]  # column → (window, time, channel) in physical units
    recording_windows: WindowSample | None  # cut from a bundle's long recordings
    recording_pair: SamplePair | None

    def select_column_samples(self) -> dict[str, WindowSample]:
        """Return the windows by column: those paired with the generated ones, if there are any."""
        if pair := self.pairs.get(GENERATED):
            return {REAL: pair.real, GENERATED: pair.other, GAUSSIAN: self.pairs[GAUSSIAN].other}
        return {REAL: self.reference.cut_sample(self.reference.draw_starts(0)), GENERATED: self.generated}


def build_comparison(
    candidate: Candidate, real: RealData, seed: int, recordings: WindowSet | None = None
) -> Comparison:
    """Return the samples for one repeat. `recordings` are windows cut from a bundle's long recordings."""
    window = candidate.values.shape[1] if isinstance(candidate, WindowSet) else candidate.metadata.window
    data = real.data
    if not len(data.starts(window, ~real.is_test)):
        raise TsdiffError(f"No real recording is as long as a generated window, which has {window} rows.")
    training_reference = (
        Reference(data, real.training_mask, window) if len(data.starts(window, real.training_mask)) else None
    )
    reference = (
        training_reference
        if training_reference and len(training_reference.held_out_starts)
        else _build_fallback_reference(real, window, seed)
    )
    shuffle = np.random.default_rng(seed).permutation
    training_starts = reference.draw_starts(seed, len(reference.training_starts))

    if isinstance(candidate, WindowSet):
        physical_values = {GENERATED: candidate.values}
        generated = augmentation = _standardise_window_set(candidate, reference)
        pair = match_conditions(reference, training_starts, generated)
        pair = assign_groups(pair) if len(pair) and candidate.groups is None else pair
    else:
        partners = reference.cut_sample(training_starts[: reference.sample_size])
        requested = WindowSample.concatenate(
            [partners, partners[_oversample_rare_classes(partners, reference)]]
        )
        values = candidate.sample_windows(requested.conditions, requested.regimes, seed)
        physical_values, augmentation = (
            {GENERATED: values[: len(partners)]},
            reference.build_paired_sample(requested, values),
        )
        generated = augmentation[: len(partners)]
        pair = SamplePair(partners, generated)

    recording_windows = recording_pair = None
    if recordings:
        physical_values[RECORDINGS], recording_windows = (
            recordings.values,
            _standardise_window_set(recordings, reference),
        )
        recording_pair = (
            match_conditions(reference, training_starts, recording_windows)
            if recordings.series and is_comparable(recordings.series.head.origin.kind, data)
            else None
        )

    pairs = {}
    if len(pair) >= MIN_PAIRS:
        pairs[GENERATED] = pair
        held_out = match_conditions(reference, shuffle(reference.held_out_starts), pair.real).real
        if len(held_out_pair := match_conditions(reference, training_starts, held_out)) >= MIN_PAIRS:
            pairs[REAL] = held_out_pair
        pairs[GAUSSIAN] = SamplePair(pair.real, sample_gaussian_baseline(reference, pair.real, seed))
    # A float64 meter may exceed the precision of the real data's dtype.
    precision = np.promote_types(data.values.dtype, data.schema.dtype)
    physical_values = {
        column: values.astype(precision, copy=False) for column, values in physical_values.items()
    }
    test, test_description = _select_test_windows(real, reference, seed)
    return Comparison(
        reference,
        generated,
        pairs,
        training_reference,
        test,
        test_description,
        augmentation,
        physical_values,
        recording_windows,
        recording_pair,
    )


def _oversample_rare_classes(partners: WindowSample, reference: Reference) -> np.ndarray:
    """Return indices into `partners` that bring each combination of classes up to the most common one.

    They total at most the reference's sample size.
    """
    is_categorical = [bool(entry.classes) for entry in reference.data.schema.conditions]
    combinations = np.unique(partners.conditions[:, is_categorical], axis=0, return_inverse=True)[1].ravel()
    counts = np.bincount(combinations)
    target_count = min(int(counts.max()), MIN_CLASS_WINDOWS, reference.sample_size // len(counts))
    return np.concatenate(
        [
            np.resize(np.flatnonzero(combinations == combination), max(0, target_count - count))
            for combination, count in enumerate(counts)
        ]
    )


def is_comparable(kind: str, data: Recordings) -> bool:
    """Return False for forecasts, and for recordings if real units wear: those are expected to differ."""
    if kind in ("lives", "batches", "continued") or HI not in data.schema.condition_names:
        return kind != "continued"
    hi = data.conditions[:, data.schema.condition_names.index(HI)]
    return bool((hi[data.bounds[:-1]] == hi[data.bounds[1:] - 1]).all())


def _build_fallback_reference(real: RealData, window: int, seed: int) -> Reference:
    """Return a reference with a new random holdout, for a generator whose split holds out no window."""
    recordings = real.data.select(np.flatnonzero(~real.is_test[real.data.bounds[:-1]]).tolist())
    training = np.zeros_like(real.training_mask)
    training[~real.is_test] = choose_training_rows(recordings, window, FALLBACK_HOLDOUT_FRACTION, seed)
    return Reference(real.data, training, window)


def _standardise_window_set(windows: WindowSet, reference: Reference) -> WindowSample:
    schema, count = reference.data.schema, len(windows.values)
    if incomplete_count := int(find_unexpected_nans(windows.values, schema).sum()):
        raise TsdiffError(
            f"{incomplete_count} of the {count} generated windows read hold NaN, "
            "in a channel that is never blank."
        )
    conditions, regimes = encode_labels(windows.conditions, schema, count, "The generated data")
    if regimes is not None and regimes.shape != windows.values.shape[:2]:
        raise TsdiffError(f"The generated data needs a regime for each row, not {regimes.shape}.")
    if schema.regimes and regimes is None:
        regimes = reference.find_nearest_regimes(windows.values)
    groups = np.arange(count) if windows.groups is None else windows.groups
    return WindowSample(reference.standardise_values(windows.values, regimes), conditions, regimes, groups)


def _select_test_windows(real: RealData, reference: Reference, seed: int) -> tuple[WindowSample | None, str]:
    """Return windows that neither the generator nor the real-only model trains on, and their description."""
    data, is_training_row = real.data, real.training_mask | reference.training_mask
    first_rows = data.bounds[:-1]
    unseen_tests = np.flatnonzero(
        real.is_test[first_rows] & ~np.logical_or.reduceat(is_training_row, first_rows)
    )
    # Recordings that stop at different points of life are the C-MAPSS protocol. If all run to failure, their
    # last windows would test one value of hi.
    if len(unseen_tests) >= MIN_LAST_WINDOWS:
        last_windows = reference.cut_last_windows(data.select(unseen_tests.tolist()))
        if np.ptp(last_windows.conditions, axis=0).all():
            return last_windows, f"the last window of each of {len(last_windows)} test recordings"
    starts = find_validation_starts(data, is_training_row, reference.window)
    is_test_start = real.is_test[starts]
    starts = np.random.default_rng(seed).permutation(starts[is_test_start] if is_test_start.any() else starts)
    if not len(starts):
        return None, ""
    test = reference.cut_sample(starts[: reference.sample_size])
    return test, f"{len(test):,} windows of {'test' if is_test_start.any() else 'held-out'} data"
