"""The variables that an assessment models, one row of them per frame.

A frame is one row of a table, or a part of a window of vibration, which is described by its spectrum.
"""

import numpy as np

from tsdiff_runtime.bundle.metadata import HI, ModelMetadata
from tsdiff_runtime.engines.capabilities import get_capabilities
from tsdiff_runtime.engines.stationary import to_stationary_values
from tsdiff_runtime.inputs import InputEncoder

MIN_SPECTRAL_WINDOW = 256  # rows
SPECTRAL_FRAMES_PER_WINDOW = 4
BAND_COUNT = 12
SPECTRAL_FEATURE_COUNT = BAND_COUNT + 2  # per channel: its mean, its kurtosis and its band powers
MAX_GROUP_COLUMNS = 128  # in one mixture, whose size is quadratic in them


class FrameEncoder:
    """Converts rows to frames.

    Attributes:
        frame_rows, window_rows: The rows in a frame, and in a window of `window_frames` frames.
        columns_per_channel: The features of one channel, which are adjacent columns.
        column_groups: The columns of each mixture.
    """

    def __init__(self, metadata: ModelMetadata) -> None:
        is_spectral = metadata.window >= MIN_SPECTRAL_WINDOW and get_capabilities(metadata).joins_windows
        self._metadata, self._is_spectral, schema = metadata, is_spectral, metadata.schema
        self.window_frames = SPECTRAL_FRAMES_PER_WINDOW if is_spectral else metadata.window
        self.frame_rows = metadata.window // self.window_frames
        self.window_rows = self.frame_rows * self.window_frames
        self.columns_per_channel = SPECTRAL_FEATURE_COUNT if is_spectral else 1
        self.column_count = self.columns_per_channel * len(schema.channels)
        group_count = -(-self.column_count // MAX_GROUP_COLUMNS)
        edges = np.arange(group_count + 1) * self.column_count // group_count
        self.column_groups = list(map(slice, edges[:-1].tolist(), edges[1:].tolist()))
        # hi is inferred and not given, so a worn machine is compared with the worn ones in training.
        self._conditions = [(i, entry) for i, entry in enumerate(schema.conditions) if entry.name != HI]
        self.covariate_count = sum(len(condition.classes) or 1 for _, condition in self._conditions)
        self._input_encoder = InputEncoder(metadata)

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """Return float64 (frame, column) features of the whole frames in consecutive (row, channel) values.

        A feature is NaN if a reading that it needs is missing.
        """
        stationary = to_stationary_values(self._metadata, values)
        if not self._is_spectral:
            return stationary
        frame_count = len(values) // self.frame_rows
        frames = stationary[: frame_count * self.frame_rows].reshape(-1, self.frame_rows, values.shape[1])
        deviations = np.array(self._metadata.channel_deviations)
        frames = np.ascontiguousarray((frames / np.where(deviations > 0, deviations, 1)).transpose(0, 2, 1))
        return _describe_spectra(frames).reshape(frame_count, self.column_count)

    def encode_conditions(self, conditions: np.ndarray) -> np.ndarray:
        """Return (frame, covariate) values of (row, condition) `conditions`; NaN where those are missing."""
        conditions, encoder = self.select_last_rows(conditions), self._input_encoder
        covariates = [np.empty((len(conditions), 0))]
        for index, condition in self._conditions:
            values = conditions[:, index, None]
            if condition.classes:
                covariates.append(np.where(np.isnan(values), np.nan, values == range(len(condition.classes))))
            else:
                covariates.append((values - encoder.low[index]) / encoder.span[index])
        return 2 * np.hstack(covariates) - 1

    def select_last_rows(self, array: np.ndarray) -> np.ndarray:
        """Return the entries of a (row, ...) array on the last row of each whole frame."""
        return array[self.frame_rows - 1 :: self.frame_rows]


def _describe_spectra(frames: np.ndarray) -> np.ndarray:
    """Return (frame, channel, feature) for (frame, channel, row) values in standard deviations."""
    row_count, power_floor = frames.shape[-1], 1e-10
    means = frames.mean(axis=-1, keepdims=True)
    centred = frames - means
    squares = centred * centred
    variances = squares.mean(axis=-1, keepdims=True) + power_floor
    kurtosis = (squares * squares).mean(axis=-1, keepdims=True) / variances**2
    spectra = np.fft.rfft(centred * np.hanning(row_count))
    # Bands widen with frequency, since the shaft's harmonics are low and close together.
    offsets = np.arange(BAND_COUNT)
    first_bins = offsets + (offsets**2 * (row_count // 2 - BAND_COUNT)) // BAND_COUNT**2
    powers = np.add.reduceat(spectra.real**2 + spectra.imag**2, first_bins, axis=-1) / row_count**2
    # The cube root of a band's power is close to normal, also where the band has a single bin.
    return np.concatenate([means, np.log1p(kurtosis), np.cbrt(powers + power_floor)], axis=-1)
