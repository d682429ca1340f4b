"""The random numbers of a recording's segments, which do not depend on how many are taken at a time."""

from typing import NamedTuple

import numpy as np

from tsdiff_runtime.backends.base import count_windows_within
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.draws import RandomStream, create_rng

SPAN_VALUES = 2**19  # in the windows of a full span; changing it changes the output of every seed
MIN_SPAN_SEGMENTS = 8


def count_span_segments(metadata: ModelMetadata) -> int:
    """Return the number of segments in a full span."""
    return max(MIN_SPAN_SEGMENTS, count_windows_within(SPAN_VALUES, metadata))


class HopSampler:
    """The lengths of a recording's segments. They are random, so that the joins leave no spectral line."""

    def __init__(self, metadata: ModelMetadata, seed: int, index: int) -> None:
        self._rng, (self._shortest, self._longest) = (
            create_rng(seed, RandomStream.HOPS, index),
            metadata.hop_range,
        )
        self._unused = np.empty(0, np.intp)

    def take_hops(self, row_count: int, max_count: int, boundary: int = 0) -> np.ndarray:
        """Return the next lengths: as many as cover `row_count` rows, and at most `max_count`.

        If `boundary` is positive, a segment is shortened so that it ends after that many rows.
        """
        needed_count = -(-row_count // self._shortest) + (boundary > 0)
        uniform = self._rng.random(max(0, min(needed_count, max_count) - len(self._unused)))
        drawn = self._shortest + (uniform * (self._longest - self._shortest + 1)).astype(np.intp)
        hops = np.concatenate([self._unused, drawn])
        if 0 < boundary < (stops := hops.cumsum())[-1]:
            index = np.searchsorted(stops, boundary)
            hops[index] -= stops[index] - boundary
        count = min(int(np.searchsorted(hops.cumsum(), row_count)) + 1, max_count)
        self._unused = hops[count:]
        return hops[:count]


class NoiseRngs(NamedTuple):
    windows: np.random.Generator
    smooth_terms: np.random.Generator


class SegmentDraws:
    """One generator for every kind of random number.

    The noise has new generators for every full span, so that full spans can be sampled on any thread. Shorter
    spans, which a stream takes, must be sampled in order.
    """

    def __init__(self, metadata: ModelMetadata, seed: int, index: int) -> None:
        self._seed, self._index, self._hops = seed, index, HopSampler(metadata, seed, index)
        self._span_segments, self._taken_count = count_span_segments(metadata), 0
        self.cluster_rng = create_rng(seed, RandomStream.CHAINS, index)
        self.regime_rng = create_rng(seed, RandomStream.CHAINS, index, 1)

    def take_segments(self, row_count: int, boundary: int = 0) -> tuple[np.ndarray, NoiseRngs]:
        """Return the hops that cover `row_count` rows, or else complete a full span, and their noise."""
        span_number, offset = divmod(self._taken_count, self._span_segments)
        if not offset:
            key = (self._seed, RandomStream.SERIES_NOISE, self._index, span_number)
            self._noise = NoiseRngs(create_rng(*key), create_rng(*key, 1))
        hops = self._hops.take_hops(row_count, self._span_segments - offset, boundary)
        self._taken_count += len(hops)
        return hops, self._noise
