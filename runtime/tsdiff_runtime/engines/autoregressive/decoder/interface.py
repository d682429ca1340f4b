"""The interface of a decoder, which samples the rows of a block from its coarse sample."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.autoregressive.time_features import count_time_features
from tsdiff_runtime.inputs import InputEncoder


class DecoderInputs(NamedTuple):
    """The inputs for a block, which extends `LOOKAHEAD_ROWS` beyond the last row that is decoded."""

    coarse: np.ndarray  # (result, row, column), with its noise, in units of (value − location) / scale
    observed: np.ndarray | None  # (result, row, column) quantized values, NaN where missing
    uniforms: np.ndarray  # (result, 2, row, column): the draws for the component, and for the value in it
    covariates: np.ndarray  # (result, row, feature): the condition features, then the time features
    location: np.ndarray  # broadcasts to `coarse`; in quantized units, before `ClassEffects`
    scale: np.ndarray
    resets: np.ndarray  # (result, row) mask of the rows before which the memory is cleared


class BlockDecoder(ABC):
    """Its methods are safe to call from threads, and a result does not depend on the others in its group."""

    min_group_size: int  # below which a result costs more

    @abstractmethod
    def create_memory(self, result_count: int) -> np.ndarray:
        """Return the state before a first row, which `decode_rows` advances in place."""

    @abstractmethod
    def decode_rows(self, memory: np.ndarray, inputs: DecoderInputs, rows: range) -> np.ndarray:
        """Return the (result, row, column) quantized values of the consecutive `rows` of `inputs`."""


def count_covariates(metadata: ModelMetadata) -> int:
    assert metadata.plant is not None
    return InputEncoder(metadata).feature_count + count_time_features(metadata.plant)
