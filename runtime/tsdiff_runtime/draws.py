"""Random numbers that depend only on the seed and the result's index."""

import hashlib
import secrets
import struct
from bisect import bisect
from enum import IntEnum
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence

from tsdiff_runtime.errors import TsdiffError

DRAW_BLOCK_SIZE = 64  # results that share one generator; changing it changes the output of every seed
SEED_BITS = 63  # seeds are stored as HDF5 int64
SEED_LIMIT = 2**SEED_BITS
MAX_SCALAR_CHAINS = 16  # up to this many Markov chains, a Python loop is faster than NumPy


class RandomStream(IntEnum):
    """The purpose of a random number. Every purpose has an independent stream."""

    NOISE = 0
    CONDITIONS = 1
    REGIMES = 2
    CLUSTERS = 3
    RANDOM_EFFECTS = 4
    LIVES = 5
    HOPS = 6
    CHAINS = 7
    SERIES_NOISE = 8
    POSTERIOR = 9
    PHASES = 10
    REMAINING_LIFE = 20


def resolve_seed(seed: int | None) -> int:
    """Return `seed`, checked, or a fresh one for None."""
    if seed is None:
        return secrets.randbits(SEED_BITS)
    if not isinstance(seed, int | np.integer) or not 0 <= seed < SEED_LIMIT:
        raise TsdiffError(f"The seed must be a whole number from 0 to {SEED_LIMIT - 1}, not {seed}.")
    return int(seed)


class _HashSeedSequence(ISeedSequence):
    """A generator's state from a hash of integers. NumPy's `SeedSequence` takes as long as a window does."""

    def __init__(self, *integers: int) -> None:
        self._hash = hashlib.shake_128(struct.pack(f"<{len(integers)}Q", *integers))

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.frombuffer(self._hash.digest(n_words * np.dtype(dtype).itemsize), dtype)


def create_rng(seed: int, stream: RandomStream, *key: int) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(_HashSeedSequence(seed, stream, *key)))  # type: ignore[arg-type]


def draw_values(seed: int, stream: RandomStream, indices: range, shape: tuple[int, ...]) -> np.ndarray:
    """Return (len(indices), *shape) float32: normal for noise and random effects, else uniform in [0, 1)."""
    first = indices.start - indices.start % DRAW_BLOCK_SIZE
    values = np.empty((indices.stop - first, *shape), np.float32)
    is_normal = stream in (RandomStream.NOISE, RandomStream.RANDOM_EFFECTS)
    for start in range(first, indices.stop, DRAW_BLOCK_SIZE):
        rng = create_rng(seed, stream, start // DRAW_BLOCK_SIZE)
        fill = rng.standard_normal if is_normal else rng.random
        fill(dtype=np.float32, out=values[start - first : start - first + DRAW_BLOCK_SIZE])
    return values[indices.start - first :]


def sample_indices(cumulative: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Return (draw,) indices from (1 or draw, choice) cumulative weights and (draw,) uniform values."""
    thresholds = uniform * cumulative[:, -1]
    if len(cumulative) == 1:
        return cumulative[0].searchsorted(thresholds, side="right")
    return (cumulative <= thresholds[:, None]).sum(axis=1)


def sample_index(weights: np.ndarray, uniform: float) -> int:
    return int(sample_indices(weights.cumsum(dtype=np.float64)[None], np.array([uniform]))[0])


def sample_next_state(cumulative: list[list[float]], state: int, uniform: float) -> int:
    """Return a Markov chain's next state, by (from, to) cumulative weights. `uniform` = −1 − k forces k."""
    row = cumulative[state]
    return bisect(row, uniform * row[-1]) if uniform >= 0 else int(-1 - uniform)


def sample_markov_paths(cumulative: np.ndarray, first: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Return (chain, 1 + step) states from (chain,) `first` states and (chain, step) `uniform` values.

    Steps follow `sample_next_state`, but states can be forced only in up to `MAX_SCALAR_CHAINS` chains.
    """
    if len(first) <= MAX_SCALAR_CHAINS:
        step = partial(sample_next_state, cumulative.tolist())
        chains = zip(first.tolist(), uniform.tolist(), strict=True)
        return np.array([list(accumulate(draws, step, initial=state)) for state, draws in chains], np.intp)
    # The chain axis is innermost, and a step takes few NumPy calls, since every call releases the GIL.
    bounds = np.ascontiguousarray((cumulative[:, :-1] / cumulative[:, -1:]).T)  # (to − 1, from)
    states = np.empty((1 + uniform.shape[1], len(first)), np.min_scalar_type(len(bounds)))
    states[0] = first
    for row, draws in enumerate(np.ascontiguousarray(uniform.T, np.float64)):
        is_exceeded = bounds.take(states[row], axis=1) <= draws
        np.add.reduce(is_exceeded.view(np.uint8), axis=0, dtype=states.dtype, out=states[row + 1])
    return np.ascontiguousarray(states.T, np.intp)
