"""Mixed precision: cast a sampler's U-Net to FP16, and find the layers that must stay in FP32."""

import copy
from collections.abc import Collection, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from tsdiff_edge.models.unet import AttentionWeights, TdrUnet
from tsdiff_runtime.backends.accuracy import compute_relative_error
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.inputs import Inputs

# These multiply activations with each other, which overflows FP16 for values of 256 and above.
FP32_MODULES = (nn.GroupNorm, AttentionWeights)


def list_layers(sampler: nn.Module) -> list[str]:
    """Return the module names of the U-Net's layers: its blocks, and the convolutions between them."""

    def iter_layers(prefix: str, container: nn.Module) -> Iterator[str]:
        for name, child in container.named_children():
            if isinstance(child, nn.ModuleList | nn.Sequential):
                yield from iter_layers(f"{prefix}.{name}", child)
            elif not isinstance(child, nn.Identity):
                yield f"{prefix}.{name}"

    unets = ((name, module) for name, module in sampler.named_modules() if isinstance(module, TdrUnet))
    return [layer for name, unet in unets for layer in iter_layers(name, unet)]


def to_mixed_precision(sampler: nn.Module, fp32_layers: Collection[str] = ()) -> nn.Module:
    """Return a copy whose U-Net layers are FP16, except for `fp32_layers` and the `FP32_MODULES` in them."""
    mixed = copy.deepcopy(sampler)
    for name in list_layers(mixed):
        layer, dtype = mixed.get_submodule(name), torch.float32 if name in fp32_layers else torch.float16
        layer.register_forward_pre_hook(partial(_cast_inputs, dtype))
        for module in layer.modules():
            if isinstance(module, FP32_MODULES):
                module.register_forward_pre_hook(partial(_cast_inputs, torch.float32))
                module.register_forward_hook(partial(_cast_output, dtype))
            elif isinstance(module, nn.Conv2d | nn.Linear):
                module.to(dtype)
    for unet in mixed.modules():
        if isinstance(unet, TdrUnet):
            unet.head.register_forward_hook(partial(_cast_output, torch.float32))
    return mixed.eval()


def _cast_inputs(dtype: torch.dtype, _module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in inputs)


def _cast_output(dtype: torch.dtype, _module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    return output if output.dtype == dtype else output.to(dtype)


@torch.no_grad()
def select_sensitive_layers(
    sampler: nn.Module, metadata: ModelMetadata, inputs: Inputs, layers: list[str], error_fraction: float
) -> list[str]:
    """Return the fewest of `layers`, and at least one, without whose rounding `error_fraction` is left.

    Each layer's error is measured on `inputs` with only that layer rounded to FP16. The errors are
    independent, so their squares add up. If layers overflow, those alone are returned.
    """
    arguments = tuple(map(torch.from_numpy, inputs.values()))
    expected = sampler(*arguments).numpy()
    outputs = (_emulate_rounding(sampler, name)(*arguments).numpy() for name in layers)
    variances = np.square([compute_relative_error(metadata, output, expected) for output in outputs])
    order = np.argsort(-variances)
    if not (count := np.isinf(variances).sum()):
        remaining = variances.sum() - variances[order].cumsum()
        count = 1 + (remaining > error_fraction**2 * variances.sum()).sum()
    return [layers[index] for index in order[:count]]


def _emulate_rounding(sampler: nn.Module, layer_name: str) -> nn.Module:
    """Return an FP32 copy in which one layer rounds its weights, and its modules' inputs and outputs."""
    rounded = copy.deepcopy(sampler)
    for module in rounded.get_submodule(layer_name).half().float().modules():
        module.register_forward_pre_hook(lambda _, inputs: tuple(tensor.half().float() for tensor in inputs))
        module.register_forward_hook(lambda _module, _inputs, output: output.half().float())
    return rounded
