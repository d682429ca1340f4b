"""Split the rows into training and validation sets, and identify the training rows again later."""

from collections.abc import Iterable, Iterator

import numpy as np

from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.rows import compact_codes, concatenate_ranges, find_true_spans
from tsdiff_runtime.bundle.metadata import TrainingSpans
from tsdiff_runtime.dates import get_month_indices
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.schedules import find_hi_index

MIN_UNITS = 10  # with fewer units, blocks of time are held out instead of whole units
MIN_SNAPSHOTS = 20  # with this many short recordings, whole recordings are the blocks
MAX_BLOCKS = 8  # per recording; every block also removes the training windows that would overlap it
MIN_KEPT_FRACTION = 1 / 3  # of the windows of every stratum
TRANSIENT_WINDOWS = 3  # after the first row of a class
MAX_DATED_WINDOWS = 2**16  # that are sampled for the strata of months
TAIL_FRACTION, MIN_TAIL_STARTS = 0.15, 16  # of the rows that replace a missing validation split


def choose_training_rows(data: Recordings, window: int, fraction: float, seed: int) -> np.ndarray:
    """Return a (row,) mask of the training rows, with about `fraction` of the rows held out.

    Training keeps every class, the first rows of every class, and every month of the year.
    """
    holdout = _Holdout(data, window, np.ones(len(data.values), bool))
    if not holdout.window_count:
        raise TsdiffError(
            f"--window is {window} rows, and the longest recording has {np.diff(data.bounds).max()}. "
            "Choose a shorter window."
        )
    rng, target_rows = np.random.default_rng(seed), fraction * len(data.values)
    units = data.find_units_with_windows(window)
    if by_unit := _are_comparable_units(data, units):
        _hold_out_units(holdout, data, rng.permutation(units), fraction)
    else:
        for block in _choose_validation_blocks(data, window, fraction, rng):
            holdout.try_add([block])
    # Too few rows are held out if, for example, every class has one unit.
    if holdout.row_count < target_rows / 2:
        holdout.fill(_list_episode_ends(data, window, window // 2, window, fraction), target_rows)
    if holdout.row_count < target_rows / 2 and by_unit:
        holdout.fill(_choose_validation_blocks(data, window, fraction, rng), target_rows)
    return holdout.training_mask


def hold_out_episode_ends(data: Recordings, training_mask: np.ndarray, window: int) -> np.ndarray:
    """Return `training_mask` without the ends of some episodes, for a table too short for a block with gaps.

    The mask is unchanged if too few training windows would remain.
    """
    holdout = _Holdout(data, window, training_mask.copy())
    target_rows = max(window + MIN_TAIL_STARTS, TAIL_FRACTION * len(data.values))
    holdout.fill(_list_episode_ends(data, window, MIN_TAIL_STARTS, 0, TAIL_FRACTION), target_rows)
    return holdout.training_mask if holdout.window_count > MIN_TAIL_STARTS else training_mask


def find_validation_starts(data: Recordings, training_mask: np.ndarray, window: int) -> np.ndarray:
    """Return the starts of the held-out windows that are `window` rows or more from their training rows."""
    starts, stops = data.find_spans(~training_mask)
    gap_before, gap_after = (window * ~np.isin(edges, data.bounds) for edges in (starts, stops))
    return concatenate_ranges(starts + gap_before, stops - gap_after - window + 1)


def fingerprint_training_rows(data: Recordings, training_mask: np.ndarray) -> TrainingSpans:
    """Return the (start, stop) spans of training rows within each recording, by the recording's digest."""
    spans_by_digest: TrainingSpans = {}
    for index in range(len(data)):
        digest, spans = data.compute_digest(index), find_true_spans(training_mask[data.rows(index)])
        # A recording can be given twice. A row is a training row if it is one in either copy.
        spans_by_digest[digest] = (*spans_by_digest.get(digest, ()), *spans)
    return spans_by_digest


def find_seen_rows(data: Recordings, spans_by_digest: TrainingSpans) -> np.ndarray:
    """Return a (row,) mask of the rows of `data` that are in a model's `fingerprint_training_rows`."""
    mask = np.zeros(len(data.values), bool)
    for index in range(len(data)):
        for start, stop in spans_by_digest.get(data.compute_digest(index), ()):
            mask[data.rows(index)][start:stop] = True
    return mask


class _Holdout:
    """A training mask from which spans are removed, as long as every stratum keeps enough windows."""

    def __init__(self, data: Recordings, window: int, training_mask: np.ndarray) -> None:
        self.training_mask, self._window, self.row_count = training_mask, window, 0
        self._stratifications = [
            (starts, strata, np.ones(len(starts), bool), np.bincount(strata))
            for starts, strata in _stratify_windows(data, data.starts(window, training_mask), window)
        ]
        self._min_counts = [MIN_KEPT_FRACTION * counts for *_, counts in self._stratifications]

    @property
    def window_count(self) -> int:
        """The number of training windows."""
        return int(self._stratifications[0][-1].sum())

    def try_add(self, spans: list[slice]) -> bool:
        """Hold out all `spans` and return True, or hold out none and return False."""
        removals, ranges = [], [(span.start - self._window + 1, span.stop) for span in spans]
        for (starts, strata, is_kept, counts), min_counts in zip(
            self._stratifications, self._min_counts, strict=True
        ):
            overlapping = concatenate_ranges(*np.searchsorted(starts, ranges).T)
            removed = overlapping[is_kept[overlapping]]
            removals.append((removed, np.bincount(strata[removed], minlength=len(counts))))
            if (counts - removals[-1][1] < min_counts).any():
                return False
        for (*_, is_kept, counts), (removed, removed_counts) in zip(
            self._stratifications, removals, strict=True
        ):
            is_kept[removed] = False
            counts -= removed_counts
        for span in spans:
            self.row_count += int(self.training_mask[span].sum())
            self.training_mask[span] = False
        return True

    def fill(self, blocks: Iterable[slice], target_rows: float) -> None:
        """Hold out each of `blocks` that brings the number of held-out rows closer to `target_rows`."""
        for block in blocks:
            if block.stop - block.start <= 2 * (target_rows - self.row_count):
                self.try_add([block])


def _stratify_windows(
    data: Recordings, starts: np.ndarray, window: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield ascending window starts and their stratum indices: by class and regime, transient, and month."""
    last_rows = starts + window - 1
    groups = data.get_class_groups(last_rows)
    if data.regimes is None:
        yield starts, groups
    else:
        yield starts, compact_codes(groups * len(data.schema.regimes) + data.regimes[last_rows])
    if groups.any():
        firsts, stops = data.find_episodes()
        transient_starts = firsts[:, None] + window * np.arange(TRANSIENT_WINDOWS)
        strata = data.get_class_groups(firsts)[:, None] * TRANSIENT_WINDOWS + np.arange(TRANSIENT_WINDOWS)
        is_inside = transient_starts + window <= stops[:, None]
        yield transient_starts[is_inside], strata[is_inside]
    sampled = starts[:: 1 + len(starts) // MAX_DATED_WINDOWS]
    is_dated = ~np.isnan(times := data.get_timestamps(sampled))
    yield sampled[is_dated], get_month_indices(times[is_dated])


def _are_comparable_units(data: Recordings, units: np.ndarray) -> bool:
    """Return whether there are enough `units` to hold out whole, and a few do not have most of the rows."""
    if len(units) < MIN_UNITS:
        return False
    row_counts = np.bincount(data.unit_indices, np.diff(data.bounds))[units]
    effective_count = row_counts.sum() ** 2 / (row_counts**2).sum()  # Kish's effective sample size
    return bool(effective_count >= min(MIN_UNITS, len(units) / 2))


def _hold_out_units(holdout: _Holdout, data: Recordings, units: np.ndarray, fraction: float) -> None:
    """Hold out `fraction` of `units`, in their order, and more until half that fraction of the rows is."""
    spans_by_unit: list[list[slice]] = [[] for _ in range(data.unit_indices.max() + 1)]
    for recording, unit in enumerate(data.unit_indices):
        spans_by_unit[unit].append(data.rows(recording))
    pending_count = round(fraction * len(units))
    for unit in units:
        if pending_count <= 0 and holdout.row_count >= fraction * len(data.values) / 2:
            break
        pending_count -= holdout.try_add(spans_by_unit[unit])


def _list_episode_ends(
    data: Recordings, window: int, start_count: int, gap_rows: int, fraction: float
) -> Iterator[slice]:
    """Yield the last rows of every episode, the longest first. Of a life, whose end is rare, the first rows.

    A block has `fraction` of the episode, or else `start_count` windows and `gap_rows` on each inner side.
    """
    firsts, stops = data.find_episodes()
    hi_index, bounds = find_hi_index(data.schema), set(data.bounds.tolist())
    for index in np.argsort(stops - firsts, kind="stable")[::-1]:
        first, stop = int(firsts[index]), int(stops[index])
        is_life = (
            hi_index is not None and data.conditions[stop - 1, hi_index] < data.conditions[first, hi_index]
        )
        gap_count = 1 + ((first if is_life else stop) not in bounds)
        size = max(window + start_count + gap_count * gap_rows, round(fraction * (stop - first)))
        if size <= stop - first or (first in bounds and stop in bounds and stop - first >= window):
            size = min(size, stop - first)
            yield slice(first, first + size) if is_life else slice(stop - size, stop)


def _choose_validation_blocks(
    data: Recordings, window: int, fraction: float, rng: np.random.Generator
) -> list[slice]:
    """Return row blocks spread over the recordings. They avoid the ends of lives, whose rows are rare."""
    lengths = np.diff(data.bounds)
    eligible = np.flatnonzero(lengths >= window)
    min_block_rows = 3 * window + window // 2  # half a window of starts, with a gap of a window on each side
    typical_length = np.average(lengths, weights=lengths)  # of the recording that a random row is in
    if len(eligible) >= MIN_SNAPSHOTS and fraction * typical_length < min_block_rows:
        count = round(fraction * len(eligible))
        final_recordings = {unit: index for index, unit in enumerate(data.units)}.values()
        selected = eligible[((np.arange(count) + 0.5) * len(eligible) / max(count, 1)).astype(int)]
        return [data.rows(index) for index in selected if index not in final_recordings]

    row_budget, blocks = fraction * lengths.sum(), []
    for index in rng.permutation(eligible):
        start, length = int(data.bounds[index]), int(lengths[index])
        count = int(np.clip(fraction * length // (2 * min_block_rows), 1, MAX_BLOCKS))
        size, stride = max(min_block_rows, int(fraction * length / count)), length // count
        if stride > size + 2 * window:
            offsets = (
                np.arange(count) * stride + window + rng.integers(stride - size - 2 * window, size=count)
            )
        elif len(eligible) > 2 and length >= min_block_rows:
            # Too short for an inner block, so its first rows are held out, which needs only one gap.
            offsets, size = np.array([0]), min_block_rows - window
        else:
            continue
        # Very short data is all used for training, since one block would far exceed `fraction`.
        if len(offsets) * size <= 2 * row_budget:
            row_budget -= len(offsets) * size
            blocks += [slice(start + offset, start + offset + size) for offset in offsets.tolist()]
    return blocks
