"""The decoder's loss: the exact likelihood of every quantized value. `kernel.mixture` samples from it."""

import torch
from torch import Tensor
from torch.nn import functional

from tsdiff_edge.models.decoder.dataset import DecoderBatch
from tsdiff_edge.models.decoder.network import RowDecoder
from tsdiff_runtime.engines.autoregressive.kernel import layout
from tsdiff_runtime.engines.autoregressive.kernel.layout import BIN_COUNT, FIRST_BIN, LOG_ZERO, LOGISTIC_COUNT

SOFT_MAX_LOSS = 30.0  # nats; one outlier must not dominate an update or a validation loss
# The blends, the offsets, the coarse sample's shift and sharpness, the widths, and two kinds of logits.
OUTPUT_SIZES = (layout.OFFSETS, LOGISTIC_COUNT, 1, 1, LOGISTIC_COUNT, FIRST_BIN, BIN_COUNT)


def compute_negative_log_likelihood(
    decoder: RowDecoder, batch: DecoderBatch, use_bfloat16: bool = False
) -> Tensor:
    """Return the mean over the values that are not observed, in nats."""
    losses = -compute_log_probabilities(decoder, batch, use_bfloat16)
    losses = losses.clamp(max=SOFT_MAX_LOSS) + (losses - SOFT_MAX_LOSS).relu().log1p()
    is_missing = batch.proximity[:, 0] < 1
    return (losses * is_missing).sum() / is_missing.sum().clamp(min=1)


def compute_log_probabilities(decoder: RowDecoder, batch: DecoderBatch, use_bfloat16: bool = False) -> Tensor:
    """Return (column, batch) log-probabilities."""
    statistics, values = decoder.statistics, batch.value
    shared_inputs = torch.cat([batch.covariates, batch.age_features[0]])
    history = batch.history[:, : layout.HISTORY_FEATURES]
    outputs = decoder.compute_outputs(history, shared_inputs, batch.features, use_bfloat16)
    blends, offsets, shift, sharpness, log_widths, logits, bin_logits = outputs.split(OUTPUT_SIZES, dim=1)

    # The logistics, and the log-probability of the value's interval under each.
    weights = (blends * blends.abs()).unflatten(1, (layout.FORECAST_COUNT, layout.BLEND_COUNT))
    steps = (weights * batch.forecasts[:, :, None]).sum(dim=1)
    movements = offsets * (offsets.abs() + 1) * batch.scales
    movements = movements + functional.pad(steps, (0, 0, 1, LOGISTIC_COUNT - layout.STEP_LOGISTICS))
    widths = (
        log_widths.clamp(-layout.MAX_LOG_WIDTH, layout.MAX_LOG_WIDTH).exp() * batch.scales + layout.MIN_WIDTH
    )
    resolution = statistics.get_resolution(values)
    midpoint, half_width = (
        statistics.wrap(values - batch.anchors - movements) / widths,
        resolution / 2 / widths,
    )
    logistic_terms = (
        (-torch.expm1(-2 * half_width)).log()
        - functional.softplus(-midpoint - half_width)
        - functional.softplus(midpoint - half_width)
    )
    first_row = -layout.FIRST_ROW_PENALTY * (1 - batch.has_previous)
    logit_offsets = torch.cat([first_row + batch.hold_logit, *[first_row] * layout.STEP_LOGISTICS], dim=1)
    logits = logits + functional.pad(logit_offsets, (0, 0, 0, LOGISTIC_COUNT - layout.STEP_LOGISTICS))

    # The bins. Each one's penalty is the likelihood of the coarse sample under its noise.
    precision = (2 * decoder.noise**2 + (statistics.bin_width / batch.scale) ** 2 / 6).rsqrt()
    centres = (statistics.bin_start + statistics.bin_width / 2 - batch.location) / batch.scale
    shift = decoder.noise * shift * (shift.abs() + 1)
    distances = ((centres - batch.coarse[:, :1]) * (sharpness * sharpness.abs()) - shift) * precision
    excess = (1 - (batch.scale / statistics.deviation) ** 2).relu() / 2
    bin_logits = bin_logits - distances**2 - ((statistics.bin_width - 1) / batch.scale) ** 2 * excess
    raw_bins = (torch.searchsorted(statistics.bin_start[..., 0], values[:, 0].contiguous()) - 1)[:, None]
    bins = raw_bins.clamp(0, BIN_COUNT - 1)
    bin_start, bin_width, bin_log_probability = (
        table.expand(-1, -1, values.shape[2]).gather(1, bins)
        for table in (statistics.bin_start, statistics.bin_width, statistics.bin_log_probability)
    )
    is_inside = (raw_bins >= 0) & (values < bin_start + bin_width) & (bin_log_probability > LOG_ZERO)
    bin_term = torch.where(is_inside, (resolution / bin_width).clamp(max=1).log(), LOG_ZERO)

    repeat_term = LOG_ZERO * (values != batch.previous)
    log_weights = torch.cat([logits, bin_logits], dim=1).log_softmax(dim=1)
    components = torch.cat(
        [
            torch.arange(FIRST_BIN, device=bins.device)[:, None].expand(len(bins), -1, bins.shape[2]),
            FIRST_BIN + bins,
        ],
        dim=1,
    )
    joint = log_weights.gather(1, components) + torch.cat([repeat_term, logistic_terms, bin_term], dim=1)
    # Not `logsumexp`, whose exponential is several times slower where it underflows.
    return joint.amax(dim=1) - joint.log_softmax(dim=1).amax(dim=1)
