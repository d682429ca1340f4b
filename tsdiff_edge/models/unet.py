"""The temporal decomposition reconstruction U-Net (TDR-UNet) of Diff-MTS, section III-C.

Activations are (batch, width, 1, time): PyTorch and ONNX Runtime both run such two-dimensional
convolutions about twice as fast as the equivalent one-dimensional ones.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from tsdiff_edge.settings import NetworkSettings

HEAD_WIDTH = 32
NORM_GROUPS = 8


def build_convolution(in_channels: int, out_channels: int, kernel: int = 1, stride: int = 1) -> nn.Conv2d:
    """Return a convolution along time, padded so that the output length is the input length ÷ `stride`."""
    kernel = max(kernel, stride)
    kernel += (kernel - stride) % 2
    return nn.Conv2d(in_channels, out_channels, (1, kernel), (1, stride), (0, (kernel - stride) // 2))


def zero_parameters(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _is_fp32_export(x: Tensor) -> bool:
    """Return True while the FP32 graph is exported. It uses equivalent forms that suit ONNX Runtime."""
    return torch.onnx.is_in_onnx_export() and x.dtype == torch.float32


def _project_embedding(layer: nn.Linear, embedding: Tensor, length: int) -> Tensor:
    """Apply `layer` to a (batch or 1, width, 1, 1) embedding. The result broadcasts over `length` rows."""
    has_dynamic_batch = isinstance(embedding.shape[0], torch.SymInt)
    if not (has_dynamic_batch and _is_fp32_export(embedding)):
        return layer(embedding.flatten(1))[:, :, None, None]
    # ONNX Runtime runs these two operators in its convolutions' blocked layout, but not a broadcast.
    output = functional.conv2d(embedding, layer.weight[:, :, None, None], layer.bias)
    return functional.interpolate(output, scale_factor=(1.0, float(length)))


class GroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        # PyTorch's channels-last CPU kernel can crash on a height of 1, so that axis is dropped.
        return super().forward(x.flatten(2).contiguous()).unsqueeze(2)


class ResidualBlock(nn.Module):
    """Two convolutions. The embedding scales and shifts the first one's output (FiLM)."""

    def __init__(
        self, in_channels: int, out_channels: int, settings: NetworkSettings, has_attention: bool
    ) -> None:
        super().__init__()
        self.first = build_convolution(in_channels, out_channels, 3)
        self.second = build_convolution(out_channels, out_channels, 3)
        self.first_norm, self.second_norm = (
            GroupNorm(NORM_GROUPS, out_channels) if settings.group_norm else nn.Identity() for _ in range(2)
        )
        self.scale, self.shift = (nn.Linear(settings.embedding, out_channels) for _ in range(2))
        nn.init.ones_(self.scale.bias)
        self.shortcut = (
            nn.Identity() if in_channels == out_channels else build_convolution(in_channels, out_channels)
        )
        self.attention = (
            ConvolutionalAttention(out_channels, settings.attention_heads) if has_attention else nn.Identity()
        )

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = (
            _project_embedding(layer, embedding, x.shape[3]) for layer in (self.scale, self.shift)
        )
        hidden = functional.silu(self.first_norm(self.first(x)) * scale + shift)
        return self.attention(self.shortcut(x) + functional.silu(self.second_norm(self.second(hidden))))


class Decomposition(nn.Module):
    """Trend (average pool) and peaks (max pool), merged by a convolution: Eq. 15."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.merge = build_convolution(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        trend = functional.avg_pool2d(x, (1, 3), 1, (0, 1), count_include_pad=False)
        peaks = functional.max_pool2d(x, (1, 3), 1, (0, 1))
        return x + self.merge(torch.cat([trend, peaks], dim=1))


class AttentionWeights(nn.Module):
    """softmax(QKᵀ/√d), as a separate module so that mixed precision can keep it in FP32."""

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        if torch.is_autocast_enabled(device := queries.device.type):  # the product overflows FP16
            with torch.autocast(device, enabled=False):
                return self.forward(queries.float(), keys.float())
        return ((queries / math.sqrt(HEAD_WIDTH)) @ keys.transpose(2, 3)).softmax(dim=-1)


class ConvolutionalAttention(nn.Module):
    """Self-attention over time whose queries, keys and values come from convolutions: Eq. 16."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.project = build_convolution(width, 3 * head_count * HEAD_WIDTH)
        self.attention_weights = AttentionWeights()
        self.reconstruct = zero_parameters(build_convolution(head_count * HEAD_WIDTH, width))

    def forward(self, x: Tensor) -> Tensor:
        length = x.shape[3]
        projected = self.project(x).reshape(-1, 3 * self.head_count, HEAD_WIDTH, length).transpose(2, 3)
        queries, keys, values = projected.split(self.head_count, dim=1)
        attended = self.attention_weights(queries, keys) @ values
        attended = attended.transpose(2, 3).reshape(-1, self.head_count * HEAD_WIDTH, 1, length)
        return x + self.reconstruct(attended)


class Upsampler(nn.Module):
    """Doubles the length and joins the skip connection. Adding it makes the next block cheaper."""

    def __init__(self, in_channels: int, skip_channels: int, adds_skip: bool) -> None:
        super().__init__()
        self._adds_skip = adds_skip
        self.narrow = build_convolution(in_channels, skip_channels) if adds_skip else nn.Identity()

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = functional.interpolate(self.narrow(x), scale_factor=(1.0, 2.0))
        return x + skip if self._adds_skip else torch.cat([x, skip], dim=1)


class TdrUnet(nn.Module):
    """(batch, time, channel) values and a (batch or 1, width) embedding → (batch, time, output channel).

    The output is zero at initialisation. With `phase_channels`, it also takes (batch, phase channel,
    position) features, with one position for every `stem_stride` rows.
    """

    def __init__(
        self, input_channels: int, output_channels: int, settings: NetworkSettings, phase_channels: int = 0
    ) -> None:
        super().__init__()
        widths, stride = settings.widths, settings.stem_stride
        self.output_channels, self._total_stride = output_channels, stride * 2 ** (len(widths) - 1)

        def build_blocks(in_channels: int, width: int, count: int, attention_count: int = 0) -> nn.ModuleList:
            """With `block_attention`, as in TSDM, the last `attention_count` blocks end in attention."""
            return nn.ModuleList(
                ResidualBlock(
                    width if index else in_channels,
                    width,
                    settings,
                    has_attention=settings.block_attention and index >= count - attention_count,
                )
                for index in range(count)
            )

        self.stem = build_convolution(input_channels, widths[0], settings.stem_kernel, stride)
        self.encoders = nn.ModuleList(build_blocks(width, width, settings.blocks) for width in widths[:-1])
        self.downsamplers = nn.ModuleList(build_convolution(*pair, 4, 2) for pair in pairwise(widths))
        self.middle_blocks = build_blocks(
            widths[-1], widths[-1], settings.middle_blocks, settings.middle_blocks
        )
        self.middle = nn.Sequential()
        if settings.decomposition:
            self.middle.append(Decomposition(widths[-1]))
        if settings.attention:
            self.middle.append(ConvolutionalAttention(widths[-1], settings.attention_heads))
        levels, adds_skips = list(pairwise(widths[::-1])), settings.skips == "add"
        self.upsamplers = nn.ModuleList(Upsampler(coarse, fine, adds_skips) for coarse, fine in levels)
        self.decoders = nn.ModuleList(
            build_blocks(fine if adds_skips else coarse + fine, fine, settings.decoder_blocks, 1)
            for coarse, fine in levels
        )
        self.head = zero_parameters(build_convolution(widths[0], output_channels * stride))
        self.phase_stem = build_convolution(phase_channels, widths[0]) if phase_channels else nn.Identity()

    def forward(self, x: Tensor, embedding: Tensor, phase_features: Tensor | None = None) -> Tensor:
        length = x.shape[1]
        if padding := -length % self._total_stride:
            x = functional.pad(x, (0, 0, 0, padding))
        x, embedding = self._apply_stem(x), embedding[:, :, None, None]
        if phase_features is not None:
            if missing_positions := x.shape[3] - phase_features.shape[2]:
                phase_features = functional.pad(phase_features, (0, missing_positions))
            x = x + self.phase_stem(phase_features.unsqueeze(2))
        skips = []
        for encoder, downsample in zip(self.encoders, self.downsamplers, strict=True):
            for block in encoder.children():
                x = block(x, embedding)
            skips.append(x)
            x = downsample(x)
        x = self.middle(x)
        for block in self.middle_blocks:
            x = block(x, embedding)
        for upsample, decoder in zip(self.upsamplers, self.decoders, strict=True):
            x = upsample(x, skips.pop())
            for block in decoder.children():
                x = block(x, embedding)
        # Each position of the head holds `stem_stride` rows.
        rows = self.head(x).permute(0, 2, 3, 1).reshape(-1, length + padding, self.output_channels)
        return rows[:, :length] if padding else rows

    def _apply_stem(self, x: Tensor) -> Tensor:
        stem, channels = self.stem, self.stem.in_channels
        if not _is_fp32_export(stem.weight):
            return stem(x.unsqueeze(1).permute(0, 3, 1, 2))
        # With the rows flattened into one channel, there is no transpose, and any channel count runs fast.
        weight = stem.weight.permute(0, 2, 3, 1).reshape(stem.out_channels, 1, 1, -1)
        stride, padding = (1, stem.stride[1] * channels), (0, int(stem.padding[1]) * channels)
        return functional.conv2d(
            x.reshape(-1, 1, 1, x.shape[1] * channels), weight, stem.bias, stride, padding
        )
