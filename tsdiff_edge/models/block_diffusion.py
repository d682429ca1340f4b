"""Diffusion of a plant's blocks. It stops at a moderate noise level, and so returns a coarse sample.

The noise is white in the scaled readings. A mode of the Gaussian prior with variance V is then at the angle
atan(level ÷ √V). The state holds every mode at unit variance, so a network that returns 0 samples the prior.
The time is a (batch,) or (1,) tensor `progress`, from 0 (pure noise) to 1 (the stop level).
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from tsdiff_edge.batches.batch import Batch
from tsdiff_edge.devices import supports_bfloat16
from tsdiff_edge.models.decoder.network import RowDecoder
from tsdiff_edge.models.diffusion import Conditioning, DiffusionModel, Network
from tsdiff_edge.models.embeddings import SinusoidalEmbedding, build_mlp
from tsdiff_edge.models.unet import TdrUnet
from tsdiff_edge.settings import SamplingSettings, Settings
from tsdiff_edge.transforms.base import Stages
from tsdiff_edge.transforms.cosine_whitening import CosineWhitening
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.capabilities import get_capabilities
from tsdiff_runtime.engines.inputs import SamplerInputEncoder
from tsdiff_runtime.inputs import CONDITION, TIMING

MAX_NOISE_LEVEL = 40.0  # in standard deviations; a block's strongest mode reaches about 30
PROGRESS_SCALE = 0.4  # at the embedding's input
INPUT_GAIN = 4.0  # puts the first layers in their nonlinear range, which they need to separate signal levels
MIN_LOSS_WEIGHT = 0.02
MAX_FINAL_STEP = 10.0  # limits the last step in modes that are too weak to appear in the coarse sample


class BlockDenoiser(nn.Module):
    """Only the progress modulates the layers, so export folds the modulation into a student's weights."""

    def __init__(self, metadata: ModelMetadata, settings: Settings) -> None:
        super().__init__()
        width, column_count = settings.network.embedding, get_capabilities(metadata).sampler_shape[1]
        shapes = SamplerInputEncoder(metadata).shapes
        self.embed_progress = nn.Sequential(SinusoidalEmbedding(width), *build_mlp(width, width), nn.SiLU())
        input_count = 4 * column_count + shapes[TIMING][1] + shapes[CONDITION][0] + 1
        self.unet = TdrUnet(input_count, column_count, settings.network)

    def forward(self, rows: Tensor, progress: Tensor) -> Tensor:
        return self.unet(rows, self.embed_progress(PROGRESS_SCALE * progress))


class BlockDiffusion(DiffusionModel):
    """The `decoder` turns a coarse sample into readings."""

    samplers = ("multistep",)
    batch_values: ClassVar[dict[str, int]] = {"cpu": 2**17, "cuda": 2**21}
    trajectory_dtype = torch.float16

    def __init__(
        self, metadata: ModelMetadata, settings: Settings, stages: Stages, stop_level: float
    ) -> None:
        super().__init__(metadata, settings, stages)
        self.stop_level, self.uses_bfloat16 = stop_level, False
        self.denoiser = BlockDenoiser(metadata, settings)
        self.decoder = RowDecoder(metadata, settings.decoder)

    @property
    def whitening(self) -> CosineWhitening:
        return cast(CosineWhitening, self.stages["whitening"])

    def build_conditioning(self, batch: Batch, network: Network | None = None) -> Conditioning:
        return Conditioning(batch, network or self.denoiser, self.whitening.compute_prior(batch))

    def compute_loss(
        self, batch: Batch, network: Network, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """The velocity's weighted squared error at stratified noise levels. `batch.values` are scaled."""
        clean, conditioning = self.whitening.encode(batch).values, self.build_conditioning(batch, network)
        count, device = len(clean), clean.device
        progress = (
            torch.arange(count, device=device) + torch.rand(1, device=device, generator=generator)
        ) / count
        angle = self._compute_angle(progress, conditioning.prior.map_variances(lambda variance: variance))
        cos, sin, noise = (
            angle.cos(),
            angle.sin(),
            torch.randn(clean.shape, device=device, generator=generator),
        )
        is_kept = (
            torch.rand(count, 1, device=device, generator=generator) >= self.settings.diffusion.condition_drop
        )
        conditioning = conditioning._replace(batch=batch._replace(condition=batch.condition * is_kept))
        velocity = self.predict_velocity(cos * clean + sin * noise, progress, conditioning)
        errors = velocity - (sin * clean - cos * noise)
        weights = cos * sin + MIN_LOSS_WEIGHT  # a mode matters at the levels at which its angle changes
        loss = (errors**2 * weights / weights.mean(dim=(1, 2), keepdim=True)).mean()
        return loss, loss

    def predict_velocity(self, state: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        """Return the change of `state` per radian towards the data."""
        batch, network, prior = conditioning
        assert batch.time_features is not None
        assert batch.observed is not None
        assert batch.mask is not None
        level = self._compute_noise_level(time)
        posterior_mean = prior.mean + self.whitening.to_rows(
            state * prior.map_variances(lambda variance: variance / (variance + level**2).sqrt())
        )
        residuals = (batch.observed - posterior_mean) * batch.mask
        condition = torch.cat([batch.condition[:, None], prior.has_context], dim=2)
        inputs = [
            INPUT_GAIN * posterior_mean,
            self.whitening.to_rows(state),
            INPUT_GAIN * residuals,
            batch.mask,
            batch.time_features,
            condition + condition.new_zeros(int(state.shape[1]), 1),
        ]
        with torch.autocast(state.device.type, torch.bfloat16, enabled=self.uses_bfloat16):
            velocity = network(torch.cat(inputs, dim=2), time)
        return self.whitening.to_modes(velocity.float())

    def advance_state(
        self, state: Tensor, velocity: Tensor, start: Tensor, stop: Tensor, conditioning: Conditioning
    ) -> Tensor:
        return state + velocity * conditioning.prior.map_variances(
            lambda variance: self._compute_angle(start, variance) - self._compute_angle(stop, variance)
        )

    def decode_state(self, state: Tensor, conditioning: Conditioning) -> Tensor:
        """Return the coarse sample of a denoised state at the stop level."""
        gain = conditioning.prior.map_variances(lambda variance: (1 + self.stop_level**2 / variance).rsqrt())
        return self.whitening.colour_latent(state * gain, conditioning.prior)

    def iter_solver_states(self, conditioning: Conditioning, sampling: SamplingSettings) -> Iterator[Tensor]:
        """Second-order Adams-Bashforth steps.

        The last state is also denoised, which removes most of the network's error. The runtime then adds
        new noise.
        """
        state, previous = conditioning.batch.values, None
        times = torch.linspace(0, 1, sampling.steps + 1, device=state.device)[:, None]
        for index, (start, stop) in enumerate(pairwise(times)):
            velocity = self.predict_guided_velocity(state, start, conditioning, sampling.guidance)
            extrapolated = velocity if previous is None else 1.5 * velocity - 0.5 * previous
            state, previous = self.advance_state(state, extrapolated, start, stop, conditioning), velocity
            if index == sampling.steps - 1:
                step_size = conditioning.prior.map_variances(
                    lambda variance: (self.stop_level / variance.sqrt()).clamp(max=MAX_FINAL_STEP)
                )
                state = state + step_size * self.predict_guided_velocity(
                    state, stop, conditioning, sampling.guidance
                )
            yield state

    def get_step_times(self, index: int | Tensor, step_count: int) -> tuple[Tensor, Tensor]:
        # An int becomes a constant of the graph, so export folds whatever depends on it.
        indices = self.whitening.axes.new_tensor([index]) if isinstance(index, int) else index.float()
        return indices / step_count, (indices + 1) / step_count

    def select_training_steps(self, update: int, batch_size: int, step_count: int) -> Tensor:
        return torch.arange(batch_size, device=self.device) % step_count

    def compute_distillation_loss(self, state: Tensor, target: Tensor, conditioning: Conditioning) -> Tensor:
        """Strong modes weigh more. The root per block keeps a diverging trajectory from dominating."""
        weights = conditioning.prior.map_variances(
            lambda variance: variance / (variance + self.stop_level**2).sqrt()
        )
        return (((state - target) ** 2 * weights).mean(dim=(1, 2)) + 1e-4).sqrt().mean()

    def get_muon_parameters(self) -> list[nn.Parameter]:
        """Return the convolution kernels, except the output layer's, which must grow slowly from zero."""
        parameters = self.denoiser.named_parameters()
        return [weight for name, weight in parameters if weight.ndim == 4 and "head" not in name]

    def set_mixed_precision(self, enabled: bool) -> None:
        self.uses_bfloat16 = enabled and supports_bfloat16(self.device)

    def copy_for_student(self) -> DiffusionModel:
        model = super().copy_for_student()
        if hasattr(model, "decoder"):  # a student's model, which the next student copies, has none
            del model.decoder
        return model

    def _compute_noise_level(self, progress: Tensor) -> Tensor:
        return (MAX_NOISE_LEVEL * (self.stop_level / MAX_NOISE_LEVEL) ** progress)[:, None, None]

    def _compute_angle(self, progress: Tensor, variance: Tensor) -> Tensor:
        return (self._compute_noise_level(progress) / variance.sqrt()).atan()
