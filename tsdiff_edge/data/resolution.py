"""Detect each sensor's quantization, and remove it from the training values."""

import numpy as np
from msgspec.structs import replace
from scipy.ndimage import uniform_filter1d
from scipy.special import ndtr, ndtri

from tsdiff_runtime.bundle.metadata import Channel
from tsdiff_runtime.resolution import Rounder

MAX_DECIMALS = 8
MAX_LEVELS = 16
MAX_SWITCH_CHANGE_RATE = 0.1  # changes per row; a few values that change less often are a switch or set-point
MAX_UNEVEN_LEVELS = 1024
MAX_SINGLETON_FRACTION = 0.03  # values that occur only once, per change of value
MAX_SET_POINTS, MAX_UNREPEATED_HOLDS = 64, 0.25  # distinct values; those that are held only once, per change
GRID_TOLERANCE = 0.1  # in steps
MIN_STEP_ULPS = 16  # an A/D converter's step spans at least this many float32 units in the last place
PROBE_ROWS = 2**20
NEIGHBOUR_COUNT = 8
# In steps. With noise below the first, values stay near their level, with the second as standard deviation.
MAX_COARSE_NOISE, COARSE_JITTER = 0.45, 0.1


def fit_channel_resolution(
    channel: Channel, readings: np.ndarray, detect_non_decimal_grids: bool = False
) -> Channel:
    """Return `channel` with the levels or the resolution of its (row,) `readings`, unless it has either.

    Decimal grids are always detected. `detect_non_decimal_grids` adds the others, even or uneven.
    """
    if channel.resolution or channel.levels:
        return channel
    if len(readings) > 2 * PROBE_ROWS:  # avoids sorting millions of values if a sample has no grid
        probe = np.unique(readings[:: len(readings) // PROBE_ROWS])
        if len(probe) > PROBE_ROWS / 2 and not _fit_decimal_grid(probe):
            return channel
    distinct, counts = np.unique(readings, return_counts=True)
    change_count = np.count_nonzero(np.diff(readings))
    is_switch = change_count < MAX_SWITCH_CHANGE_RATE * len(readings) and len(distinct) <= MAX_LEVELS
    if len(distinct) <= 2 or is_switch:
        return _with_levels(channel, distinct)
    resolution, origin = _fit_decimal_grid(distinct) or (0.0, 0.0)
    decimals = _count_decimals(resolution, origin) if resolution else None
    # Values that recur, and yet leave most of the decimal grid empty, lie on some other grid.
    is_recurring = np.count_nonzero(counts == 1) < MAX_SINGLETON_FRACTION * change_count
    if (
        is_recurring and len(distinct) > MAX_SET_POINTS
    ):  # an analyser holds every reading, and returns to none
        hold_counts = np.unique(readings[1:][np.diff(readings) != 0], return_counts=True)[1]
        is_recurring = np.count_nonzero(hold_counts == 1) < MAX_UNREPEATED_HOLDS * change_count
    typical_gap = float(np.quantile(np.diff(distinct), 0.25))
    if detect_non_decimal_grids and is_recurring and not typical_gap < 1.5 * resolution:
        if len(distinct) > MAX_LEVELS and (grid := _fit_even_grid(distinct, typical_gap)):
            return replace(channel, resolution=grid[0], origin=grid[1], decimals=decimals)
        if len(distinct) <= MAX_UNEVEN_LEVELS:
            return _with_levels(channel, distinct)
    channel = replace(channel, resolution=resolution, origin=origin)
    if (
        detect_non_decimal_grids
        and resolution
        and not np.array_equal(Rounder([channel], 1)(distinct[:, None].copy())[:, 0], distinct)
    ):
        return replace(channel, decimals=decimals)  # rounding to this grid in float32 misses the last digit
    return channel


def fit_converter_grid(readings: np.ndarray) -> tuple[float, float]:
    """Return the step and origin of one A/D converter's float32 `readings`, or zeros. They need not recur."""
    distinct = np.unique(readings)
    smallest_gap = float(np.diff(distinct).min(initial=np.inf))
    # All float32 values lie on the grid of their last bit, which is not a converter's grid.
    if len(distinct) <= MAX_LEVELS or smallest_gap < MIN_STEP_ULPS * np.spacing(np.abs(distinct).max()):
        return 0.0, 0.0
    return _fit_even_grid(distinct, smallest_gap) or (0.0, 0.0)


def dequantize_readings(readings: np.ndarray, steps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return continuous (row,) values that round back to `readings`, whose resolution per row is `steps`.

    Uniform dither would add step²/12 to the variance, and rounding the model's output would add it again.
    So each value is drawn from a normal distribution around its neighbours' mean, truncated to its step.
    """
    window_mean = uniform_filter1d(readings.astype(np.float64), NEIGHBOUR_COUNT + 1, mode="mirror")
    predicted = (window_mean * (NEIGHBOUR_COUNT + 1) - readings) / NEIGHBOUR_COUNT
    errors = np.abs(readings - predicted)
    # Clipped, so that jumps between recordings and rare spikes do not inflate the noise estimate.
    errors = np.minimum(errors, 4 * np.quantile(errors, 0.9))
    noise = np.sqrt(max(np.mean(errors**2) - np.mean(steps**2) / 12, 0)) / steps
    is_coarse = noise < MAX_COARSE_NOISE
    deviation = np.where(is_coarse, COARSE_JITTER, noise)
    mean = np.where(is_coarse, 0, np.clip((predicted - readings) / steps, -4 * deviation, 4 * deviation))
    low, high = ndtr((-0.5 - mean) / deviation), ndtr((0.5 - mean) / deviation)
    offsets = mean + deviation * ndtri(rng.uniform(low, high))
    return readings + steps * np.clip(offsets, -0.499, 0.499)


def _count_decimals(*values: float) -> int:
    return max(len(np.format_float_positional(value).split(".")[1]) for value in values)


def _with_levels(channel: Channel, distinct: np.ndarray) -> Channel:
    # str() gives the shortest decimal that represents a float32: 0.03 instead of 0.029999999.
    return replace(channel, levels=tuple(float(str(level)) for level in distinct))


def _fit_even_grid(distinct: np.ndarray, approximate_step: float) -> tuple[float, float] | None:
    """Return the step and origin of an evenly spaced grid that fits the sorted `distinct` values, or None."""
    gaps = np.diff(distinct.astype(np.float64))
    single_step_gaps = gaps[np.rint(gaps / approximate_step) == 1]
    if not len(single_step_gaps):
        return None
    indices = np.cumsum([0, *np.rint(gaps / single_step_gaps.mean())])
    step, origin = np.polyfit(indices, distinct.astype(np.float64), 1)
    is_on_grid = np.abs(origin + step * indices - distinct).max() < GRID_TOLERANCE * step
    # A grid through zero must give exactly zero.
    return (float(step), 0.0 if 0 in distinct else float(origin % step)) if is_on_grid else None


def _fit_decimal_grid(distinct: np.ndarray) -> tuple[float, float] | None:
    """Return the step and origin of the coarsest decimal grid with all sorted float32 values, or None."""
    for decimals in range(MAX_DECIMALS + 1):
        scale = 10.0**decimals
        integers = np.rint(distinct.astype(np.float64) * scale)
        if np.abs(integers).max() > 2**22:  # float32 barely resolves such a grid, so any values would fit it
            return None
        if np.array_equal((integers / scale).astype(np.float32), distinct):
            step = int(np.gcd.reduce(np.diff(integers).astype(np.int64)))
            return step / scale, int(integers[0]) % step / scale
    return None
