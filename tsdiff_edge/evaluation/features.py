"""Statistics of single windows: the features of the discriminators, the learners and coverage."""

import numpy as np
import torch

from tsdiff_edge.estimators.statistics import compute_band_powers, compute_kurtosis_and_skew
from tsdiff_runtime.engines.gaussian.model import compute_summaries

EPSILON = 1e-8  # keeps a constant channel's ratios and logarithms finite
BAND_COUNT = 8
MIN_ROWS_FOR_BANDS = 128  # the band powers of a shorter window are mostly sampling noise
SEGMENT_COUNT = 4
MAX_PAIRS = 128
PAIR_STATISTIC_PREFIX = "correlation between the "  # these are per pair of channels

Statistics = dict[str, np.ndarray]


def centre_windows(values: np.ndarray) -> np.ndarray:
    """Return (window, time, channel) `values` minus each window's mean."""
    return values - values.mean(axis=1, keepdims=True)


def compute_window_statistics(values: np.ndarray) -> Statistics:
    """Return (window, channel) statistics by name, from (window, time, channel) standardised `values`."""
    level, log_variance, log_roughness = compute_summaries(values).astype(np.float32).swapaxes(0, 1)
    centred = values - level[:, None]
    time = np.linspace(-1, 1, values.shape[1], dtype=np.float32)
    series = torch.from_numpy(centred).mT
    kurtosis = compute_kurtosis_and_skew(series * torch.from_numpy(np.exp(-log_variance / 2))[..., None])[0]
    statistics = {
        "level": level,
        "trend": time @ centred / (time @ time),
        "spread": log_variance / 2,
        "roughness": log_roughness / 2,
        "kurtosis": kurtosis[..., 0].numpy(),
        "peak": centred.max(axis=1),
        "fraction of repeated readings": (values[:, 1:] == values[:, :-1]).mean(axis=1, dtype=np.float32),
    }
    if values.shape[1] >= MIN_ROWS_FOR_BANDS:
        for number, power in enumerate(compute_band_powers(series, BAND_COUNT).numpy().transpose(2, 0, 1), 1):
            statistics[f"power in band {number} of {BAND_COUNT}"] = np.log(power + EPSILON)
    return statistics


def compute_learner_features(values: np.ndarray) -> np.ndarray:
    """Return (window, feature) inputs for predicting a condition.

    They include segment means, since a fault may show in only one part of a cycle.
    """
    segment_means = [part.mean(axis=1) for part in np.array_split(values, SEGMENT_COUNT, axis=1)]
    statistics = compute_window_statistics(values)
    return np.hstack([*statistics.values(), values.min(axis=1) - statistics["level"], *segment_means])


def compute_compressed_steps(values: np.ndarray) -> np.ndarray:
    """Return (window, time − 1, channel) differences: linear up to their median size, then logarithmic."""
    steps = np.diff(values, axis=1)
    magnitudes = np.abs(steps[:: max(1, steps.size // 2**18)]).reshape(-1, steps.shape[2]).T
    median_steps = np.array(
        [
            np.median(channel_steps[channel_steps > 0]) if channel_steps.any() else 1
            for channel_steps in magnitudes
        ],
        np.float32,
    )
    return np.arcsinh(steps / median_steps)


def compute_discriminator_statistics(values: np.ndarray) -> Statistics:
    """Return the window statistics, and further ones of extremes, first differences and correlations."""
    steps = compute_compressed_steps(values)
    sizes = np.abs(steps)
    statistics = compute_window_statistics(values) | {
        "lowest reading": values.min(axis=1),
        "highest reading": values.max(axis=1),
        "mean step size": sizes.mean(axis=1),
        "largest step": sizes.max(axis=1),
        "balance of rises and falls": steps.mean(axis=1),
    }
    for name, normalised in _normalise_series(values, steps).items():
        statistics[f"autocorrelation of the {name}"] = (normalised[:, 1:] * normalised[:, :-1]).sum(axis=1)
        statistics[PAIR_STATISTIC_PREFIX + name] = _compute_pair_correlations(normalised)
    return statistics


def select_channel_pairs(values: np.ndarray) -> dict[str, np.ndarray]:
    """Return the (pair, 2) channel indices behind the correlations of "readings" and of "steps"."""
    series = _normalise_series(values, compute_compressed_steps(values))
    return {name: _find_correlated_pairs(normalised) for name, normalised in series.items()}


def _normalise_series(values: np.ndarray, steps: np.ndarray) -> dict[str, np.ndarray]:
    series = {"readings": centre_windows(values), "steps": centre_windows(steps)}
    for centred in series.values():
        centred /= np.sqrt(np.square(centred).sum(axis=1, keepdims=True)) + 1e-5
    return series


def _find_correlated_pairs(normalised: np.ndarray) -> np.ndarray:
    """Return (pair, 2) indices of the MAX_PAIRS pairs of channels that are most correlated overall."""
    pairs = np.transpose(np.triu_indices(normalised.shape[2], 1))
    if len(pairs) <= MAX_PAIRS:
        return pairs
    rows = normalised.reshape(-1, normalised.shape[2])
    return pairs[np.argsort(-np.abs(rows.T @ rows)[tuple(pairs.T)], kind="stable")[:MAX_PAIRS]]


def _compute_pair_correlations(normalised: np.ndarray) -> np.ndarray:
    """Return the (window, pair) correlations of `_find_correlated_pairs`."""
    pairs = _find_correlated_pairs(normalised)
    if len(pairs) < MAX_PAIRS:
        return (normalised.transpose(0, 2, 1) @ normalised)[:, pairs[:, 0], pairs[:, 1]]
    return np.column_stack([(normalised[..., a] * normalised[..., b]).sum(axis=1) for a, b in pairs])


def compute_roughness_ratio(real: np.ndarray, generated: np.ndarray, by_window: bool = False) -> float:
    """Return the RMS first difference of `generated` ÷ that of `real`, averaged over non-constant channels.

    `by_window` averages the RMS of each window, so that a few large shocks do not dominate.
    """
    powers = (
        np.square(np.diff(values, axis=1)).mean(axis=1, dtype=np.float64) for values in (real, generated)
    )
    real_rms, generated_rms = (
        np.sqrt(p).mean(axis=0) if by_window else np.sqrt(p.mean(axis=0)) for p in powers
    )
    ratios = generated_rms[real_rms > 0] / real_rms[real_rms > 0]
    return float(ratios.mean()) if len(ratios) else 1.0
