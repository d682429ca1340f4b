"""Select a model's engine."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tsdiff_runtime.backends.base import Backend
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.autoregressive.decoder.interface import BlockDecoder
from tsdiff_runtime.engines.base import SequenceEngine
from tsdiff_runtime.engines.gaussian.engine import GaussianEngine
from tsdiff_runtime.errors import TsdiffError

if TYPE_CHECKING:
    from tsdiff_runtime.engines.gaussian.model import SeriesModel


def create_engine(
    metadata: ModelMetadata,
    backend: Backend,
    load_series: "Callable[[], SeriesModel] | None",
    decode: BlockDecoder | None,
) -> SequenceEngine:
    """The autoregressive engine needs `decode`. The Gaussian one needs `load_series` for all but windows."""
    if metadata.plant is None:
        return GaussianEngine(metadata, backend, load_series)
    if decode is None:
        raise TsdiffError("A plant's model needs its decoder. Use Generator.of_bundle(bundle, backend).")
    # Imported on use, so that a model of the other engine starts quickly.
    from tsdiff_runtime.engines.autoregressive.engine import AutoregressiveEngine

    return AutoregressiveEngine(metadata, backend, decode)
