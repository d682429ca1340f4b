"""The network that sets a value's mixture, from the coarse sample, the previous rows and earlier columns."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from tsdiff_edge.models.decoder.column_statistics import ColumnStatistics
from tsdiff_edge.settings import DecoderSettings
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.autoregressive.decoder.interface import count_covariates
from tsdiff_runtime.engines.autoregressive.decoder.weights import list_weight_shapes
from tsdiff_runtime.engines.autoregressive.kernel import layout
from tsdiff_runtime.engines.autoregressive.kernel.layout import HISTORY_FEATURES, OUTPUT_COUNT, ROW_FEATURES
from tsdiff_runtime.graphs import Arrays

# The initial weight in every blend of the last step, of the regression, of the change in the prediction, and
# of the step towards the next observed value.
INITIAL_BLENDS = (0.7, 0.3, 0.0, 0.0, 0.7, 1.0, 0.0, 0.0, 0.0, 0.0, 0.5, 0.5)
INITIAL_LOGITS = (0, -1, 0, 0, 0, -1, -1)  # of the repeat and the logistics
BLEND_GAIN, SHARPNESS_GAIN, LOG_WIDTH_GAIN = 0.3, 0.25, 1.5  # on those outputs of the head


class RowDecoder(nn.Module):
    # Regressions that are fitted once. They give the network forecasts as precise as the data allows.
    level_gain: Tensor  # (column, column × value feature): a standardized value from the earlier columns
    covariate_gain: Tensor  # (column, covariate): and from the conditions and a batch's mean trajectory
    row_gain: Tensor  # (column, column): a step from the earlier columns' steps
    history_gain: Tensor  # (column, shared regressor × column): from every column's memory
    autoregressive_gain: Tensor  # (column, own regressor): from its own, and the change in its prediction
    causal_mask: Tensor
    output_gain: Tensor  # (output, 1)
    initial_outputs: Tensor  # of all but the bins' logits

    def __init__(self, metadata: ModelMetadata, settings: DecoderSettings) -> None:
        super().__init__()
        assert metadata.plant is not None
        self.metadata, self.statistics, self.noise = (
            metadata,
            ColumnStatistics(metadata),
            metadata.plant.noise,
        )
        columns, width, column_width = len(metadata.plant.columns), settings.width, settings.column_width
        input_count = columns * HISTORY_FEATURES + count_covariates(metadata) + layout.AGE_FEATURES
        self._dropout, self._shapes = settings.dropout, list_weight_shapes(metadata, width, column_width)
        self.first_weight = _create_weights(width, input_count, gain=0.6)
        self.first_bias = _create_weights(width, 1, gain=0)
        self.second_weight = _create_weights(width, width, gain=0.6)
        self.second_bias = _create_weights(width, 1, gain=0)
        self.trunk_weight = _create_weights(columns * column_width, width, gain=0.3)
        self.row_weight = _create_weights(columns * column_width, columns * ROW_FEATURES, gain=0.7)
        self.history_layer = _PerColumnLinear(columns, column_width, HISTORY_FEATURES, 1.0)
        self.middle = _PerColumnLinear(columns, column_width, column_width, 0.7)
        self.head = _PerColumnLinear(columns, OUTPUT_COUNT, column_width, 0.01)

        for name in ("level_gain", "covariate_gain", "row_gain", "history_gain", "autoregressive_gain"):
            self.register_buffer(name, torch.zeros(self._shapes[name]))
        gain, initial = torch.ones(OUTPUT_COUNT, 1), torch.zeros(layout.LOGITS + layout.FIRST_BIN, 1)
        gain[: layout.OFFSETS], gain[layout.SHARPNESS] = BLEND_GAIN, SHARPNESS_GAIN
        gain[layout.LOG_WIDTHS : layout.LOGITS] = LOG_WIDTH_GAIN
        initial[: layout.OFFSETS, 0], initial[layout.SHARPNESS] = torch.tensor(INITIAL_BLENDS).sqrt(), 1
        initial[layout.LOGITS :, 0] = torch.tensor(INITIAL_LOGITS)
        causal_mask = torch.ones(columns, columns).tril(-1).kron(torch.ones(column_width, ROW_FEATURES))
        for name, tensor in (
            ("causal_mask", causal_mask),
            ("output_gain", gain),
            ("initial_outputs", initial),
        ):
            self.register_buffer(name, tensor, persistent=False)

    def compute_outputs(
        self, history: Tensor, shared_inputs: Tensor, row_features: Tensor, use_bfloat16: bool
    ) -> Tensor:
        """Return the (column, output, batch) outputs, by teacher forcing with the whole row.

        `shared_inputs` are the (feature, batch) covariates and age features.
        """
        head_weight, head_bias = self._fold_head()
        with torch.autocast(history.device.type, torch.bfloat16, enabled=use_bfloat16):
            inputs = torch.cat([history.flatten(0, 1), shared_inputs])
            trunk = functional.silu(torch.addmm(self.first_bias, self.first_weight, inputs))
            trunk = trunk + functional.silu(
                torch.addmm(self.second_bias, self.second_weight, self._drop_out(trunk))
            )
            hidden = torch.addmm(
                self.trunk_weight @ self._drop_out(trunk),
                self.row_weight * self.causal_mask,
                row_features.flatten(0, 1),
            )
            hidden = functional.silu(hidden.unflatten(0, (len(history), -1)) + self.history_layer(history))
            outputs = head_weight @ (hidden + functional.silu(self.middle(hidden)))
        return outputs + head_bias  # in float32

    @torch.no_grad()
    def export_weights(self) -> Arrays:
        """Return the arrays that the runtime's `CompiledDecoder` takes, and that a bundle stores."""
        tensors: dict[str, Tensor] = dict(self.named_buffers(recurse=False)) | self.statistics.state_dict()
        tensors |= self.named_parameters(recurse=False)
        for name, layer in (("history", self.history_layer), ("middle", self.middle)):
            tensors[f"{name}_weight"], tensors[f"{name}_bias"] = layer.weight, layer.bias
        tensors["head_weight"], tensors["head_bias"] = self._fold_head()
        by_column = self.row_weight.chunk(len(self.row_gain))
        tensors["row_weight"] = torch.cat([w[:, : i * ROW_FEATURES] for i, w in enumerate(by_column)], dim=1)
        return {
            name: tensors[name].detach().cpu().numpy().reshape(shape).copy()
            for name, shape in self._shapes.items()
        }

    def _fold_head(self) -> tuple[Tensor, Tensor]:
        """Return the head's weight and bias, with the outputs' gains and initial values applied."""
        bin_logits = self.statistics.bin_log_probability - 1
        initial = torch.cat([self.initial_outputs.expand(len(bin_logits), -1, -1), bin_logits], dim=1)
        return self.output_gain * self.head.weight, self.output_gain * self.head.bias + initial

    def _drop_out(self, x: Tensor) -> Tensor:
        """`functional.dropout` draws its mask several times more slowly on a CPU."""
        if not (self.training and self._dropout):
            return x
        return x * (torch.rand(x.shape, device=x.device) >= self._dropout) / (1 - self._dropout)


class _PerColumnLinear(nn.Module):
    """A linear layer per column. Most of the weight is shared by all, which regularises a small table."""

    def __init__(self, column_count: int, output_count: int, input_count: int, gain: float) -> None:
        super().__init__()
        self.shared_weight = _create_weights(output_count, input_count, gain=gain)
        self.column_weight = _create_weights(column_count, output_count, input_count, gain=gain / 4)
        self.bias = _create_weights(column_count, output_count, 1, gain=0)

    @property
    def weight(self) -> Tensor:
        return self.shared_weight + self.column_weight

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, self.weight, x)


def _create_weights(*shape: int, gain: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * gain / math.sqrt(shape[-1]))
