"""What `export --trt` adds: a verified mixed-precision graph and, if there is a GPU, its engine."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from tsdiff_export.half import HalfBackend
from tsdiff_export.mixed_precision import list_layers, select_sensitive_layers, to_mixed_precision
from tsdiff_export.onnx_export import compute_known_answer, export_onnx
from tsdiff_runtime.backends.accuracy import compute_relative_error
from tsdiff_runtime.backends.base import count_windows_within
from tsdiff_runtime.bench import BackendResult, benchmark_backend
from tsdiff_runtime.bundle.manifest import TOLERANCES, KnownAnswer
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.bundles import load_bundle
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.graphs import NOISE
from tsdiff_runtime.inputs import CONDITION, InputEncoder, Inputs
from tsdiff_runtime.progress import log

RANDOM_TEST_VALUES = 2**16
SPIKE_HEIGHT = 7.0  # standard deviations: one normal draw in 4 × 10¹¹ is larger
SPIKE_SPACING = 97  # values; a prime, so that spikes reach every row and channel
# The stress test multiplies the noise, and the conditions' range of ±1, by this factor. Outputs and their
# rounding errors grow about as much, so it multiplies the tolerance too.
STRESS_FACTOR = 3.0
TARGET_FRACTION = 0.6  # of the tolerance, after a failed check. The margin is for a GPU's different rounding
BENCHMARK_SECONDS = 2.0


class Fp16Error(TsdiffError):
    """The model overflows or loses too much precision in FP16. Its FP32 graph is not affected."""


class _Fp16Check(NamedTuple):
    description: str
    inputs: Inputs
    tolerance: float


def export_fp16_sampler(
    sampler: nn.Module, metadata: ModelMetadata, answer: KnownAnswer
) -> tuple[bytes, float]:
    """Return the mixed-precision graph, and its largest relative error against FP32 on in-range inputs.

    While the graph fails a check, the layers that contribute most to that error are moved to FP32.
    """
    checks, layers = _build_checks(sampler, metadata, answer), list_layers(sampler)
    with torch.no_grad():
        expected = [sampler(*map(torch.from_numpy, check.inputs.values())).numpy() for check in checks]
    fp32_layers: list[str] = []
    while True:
        graph = export_onnx(to_mixed_precision(sampler, fp32_layers), answer.inputs)
        backend = HalfBackend(metadata, graph)
        errors = [
            compute_relative_error(metadata, backend.run(check.inputs), output)
            for check, output in zip(checks, expected, strict=True)
        ]
        check, error = max(zip(checks, errors, strict=True), key=lambda pair: pair[1] / pair[0].tolerance)
        if error <= check.tolerance:
            break
        error_fraction = (TARGET_FRACTION * check.tolerance / error) or TARGET_FRACTION  # 0 after an overflow
        fp16_layers = [name for name in layers if name not in fp32_layers]
        fp32_layers += select_sensitive_layers(sampler, metadata, check.inputs, fp16_layers, error_fraction)
        if len(fp32_layers) == len(layers):
            raise Fp16Error(_describe_failure(check, error))
    error = max(errors[:-1])
    log.info(
        f"The FP16 graph differs from FP32 by {error:.3%} of a channel's standard deviation "
        "(RMS, worst channel)."
    )
    if fp32_layers:
        log.info(f"To keep it that close, {len(fp32_layers)} of the U-Net's {len(layers)} layers are FP32.")
    return graph, error


def _build_checks(sampler: nn.Module, metadata: ModelMetadata, answer: KnownAnswer) -> list[_Fp16Check]:
    """The last check is the stress test, and the others have in-range inputs."""
    window_count, tolerance = count_windows_within(RANDOM_TEST_VALUES, metadata), TOLERANCES["fp16"]
    cases = {
        "the known answer": answer.inputs,
        "random inputs": compute_known_answer(sampler, metadata, window_count, seed=1).inputs,
        "the ends of the conditions' range": _set_extreme_conditions(answer.inputs, metadata, 1.0),
        "the largest noise spikes": _add_noise_spikes(answer.inputs),
    }
    stress_inputs = _set_extreme_conditions(answer.inputs, metadata, STRESS_FACTOR)
    stress_inputs[NOISE] = STRESS_FACTOR * stress_inputs[NOISE]
    return [
        *(_Fp16Check(description, inputs, tolerance) for description, inputs in cases.items()),
        _Fp16Check("out-of-range noise and conditions", stress_inputs, STRESS_FACTOR * tolerance),
    ]


def _describe_failure(check: _Fp16Check, error: float) -> str:
    if not np.isfinite(error):
        return f"On {check.description}, the FP16 graph overflows."
    return (
        f"On {check.description}, the FP16 graph differs from FP32 by {error:.2%} of a channel's "
        f"standard deviation, expected at most {check.tolerance:.0%}."
    )


def benchmark_engine(bundle_path: Path) -> BackendResult:
    """Build, verify and time the engine if this machine can, and return the result."""
    result = benchmark_backend(load_bundle(bundle_path), "tensorrt", BENCHMARK_SECONDS)
    if result.status == "passed":
        log.info(
            f"{result.detail}: within {result.error:.3%} of the known answer, {result.latency_ms:.2f} ms for "
            f"one window, {result.windows_per_second:,.0f} windows/s."
        )
    elif result.status == "failed":
        log.warning(f"TensorRT failed on this machine. {result.detail}")
    else:
        log.info("No engine was built here, as TensorRT or a GPU is missing (see `tsdiff-edge doctor`).")
    log.info(
        f"An engine is specific to one GPU, so it will be built on the device: copy {bundle_path} there and "
        "run `tsdiff-edge build` or `tsdiff-edge generate`."
    )
    return result


def _set_extreme_conditions(inputs: Inputs, metadata: ModelMetadata, magnitude: float) -> Inputs:
    """Return `inputs` with continuous conditions at ±`magnitude`: all low, all high, then mixed by window."""
    condition, columns = inputs[CONDITION].copy(), InputEncoder(metadata).continuous_columns
    signs = np.random.default_rng(0).choice([-1, 1], (len(condition), len(columns)))
    signs[:1], signs[1:2] = -1, 1
    condition[:, columns] = magnitude * signs
    return {**inputs, CONDITION: condition}


def _add_noise_spikes(inputs: Inputs) -> Inputs:
    noise = inputs[NOISE].copy()
    spikes = noise.reshape(-1)[::SPIKE_SPACING]
    spikes[:] = np.copysign(SPIKE_HEIGHT, spikes)
    return {**inputs, NOISE: noise}
