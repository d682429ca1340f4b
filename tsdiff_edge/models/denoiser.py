"""The trained network: the embeddings of Diff-MTS (Eq. 13 and 14) in front of the TDR-UNet."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tsdiff_edge.models.embeddings import PHASE_FEATURE_COUNT, SinusoidalEmbedding, build_mlp, embed_phases
from tsdiff_edge.models.unet import TdrUnet
from tsdiff_edge.settings import Settings
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.capabilities import get_capabilities
from tsdiff_runtime.engines.inputs import SamplerInputEncoder
from tsdiff_runtime.inputs import CONDITION


class Denoiser(nn.Module):
    """Predicts velocity or noise for (batch, time, channel) windows at (batch,) or (1,) noise angles.

    A row of `condition` that is all zero, including its constant 1, is masked for classifier-free guidance.
    `auxiliary_input` is `Batch.auxiliary_input`. With a random condition mask, (batch, embedding)
    `mask_noise` replaces the embedding of a masked condition.
    """

    def __init__(self, metadata: ModelMetadata, settings: Settings) -> None:
        super().__init__()
        width, channel_count = settings.network.embedding, len(metadata.schema.channels)
        self._uses_random_mask = settings.diffusion.condition_mask == "random"
        self.embed_angle = nn.Sequential(SinusoidalEmbedding(width), *build_mlp(width, width))
        self.embed_condition = build_mlp(SamplerInputEncoder(metadata).shapes[CONDITION][0], width)
        self._uses_phases, self._stride = (
            get_capabilities(metadata).uses_impact_phases,
            settings.network.stem_stride,
        )
        self.unet = TdrUnet(
            channel_count + len(metadata.schema.regimes),
            channel_count,
            settings.network,
            PHASE_FEATURE_COUNT * self._uses_phases,
        )

    def forward(
        self,
        x: Tensor,
        angle: Tensor,
        condition: Tensor,
        auxiliary_input: Tensor | None = None,
        mask_noise: Tensor | None = None,
    ) -> Tensor:
        condition_embedding = self.embed_condition(condition)
        if self._uses_random_mask:
            # Diff-MTS Eq. 14 masks with random values. Sampling takes their mean, to stay deterministic.
            is_kept = condition[:, :1]
            condition_embedding = condition_embedding * is_kept
            if mask_noise is not None:
                condition_embedding = condition_embedding + (1 - is_kept) * mask_noise
        embedding = functional.silu(self.embed_angle(angle) + condition_embedding)
        if auxiliary_input is None:
            return self.unet(x, embedding)
        if self._uses_phases:
            return self.unet(x, embedding, embed_phases(auxiliary_input, x.shape[1], self._stride))
        return self.unet(torch.cat([x, auxiliary_input], dim=2), embedding)
