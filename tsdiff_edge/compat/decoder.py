"""Migrate the decoder's tensors in a checkpoint of format 2."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from tsdiff_runtime.engines.autoregressive.kernel.layout import (
    BIN_COUNT,
    HOLD_ROWS,
    SHARED_REGRESSORS,
    VALUE_FEATURES,
)


def migrate_decoder_tensors(checkpoint: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `checkpoint` with every copy of the decoder migrated: the teacher's and those of training."""
    tensors, marker = dict(checkpoint), "statistics.ramp_weights"
    for prefix in [key.removesuffix(marker) for key in checkpoint if key.endswith(marker)]:
        # Features were sums of ramps: the height below all of them, then what each adds. The bins' came last.
        del tensors[f"{prefix}statistics.ramp_start"], tensors[f"{prefix}statistics.ramp_length"]
        ramps = tensors.pop(prefix + marker)[:, 1:VALUE_FEATURES].double()
        heights = torch.cat([ramps[..., :1], ramps[..., -BIN_COUNT:]], dim=2).cumsum(dim=2)
        tensors[f"{prefix}statistics.rank_features"] = heights.transpose(1, 2).float().contiguous()
        column_gains = tensors[f"{prefix}autoregressive_gain"], tensors.pop(f"{prefix}change_gain")
        tensors[f"{prefix}autoregressive_gain"] = torch.cat(column_gains, dim=2)[:, 0]
    # The holds' table and the regressors that format 2 lacks have no effect.
    for prefix in [key.removesuffix("history_gain") for key in checkpoint if key.endswith(".history_gain")]:
        gain = tensors[f"{prefix}history_gain"]
        tensors[f"{prefix}history_gain"] = functional.pad(
            gain, (0, SHARED_REGRESSORS * len(gain) - gain.shape[1])
        )
        tensors.setdefault(f"{prefix}statistics.hold_logits", torch.zeros(len(gain), 2, HOLD_ROWS))
    return tensors
