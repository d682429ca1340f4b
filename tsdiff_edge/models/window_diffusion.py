"""Diffusion of whole windows in the stages' latent space. Its time is the noise angle, as a float."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tsdiff_edge.batches.batch import Batch
from tsdiff_edge.models.denoiser import Denoiser
from tsdiff_edge.models.diffusion import Conditioning, DiffusionModel, Network
from tsdiff_edge.models.loss import DiffusionLoss
from tsdiff_edge.models.process import compute_sampling_angles, noise_to_velocity
from tsdiff_edge.models.solvers import take_ddim_step, take_ddpm_step, take_heun_step
from tsdiff_edge.models.unet import zero_parameters
from tsdiff_edge.settings import SamplingSettings, Settings
from tsdiff_edge.transforms.base import Stages
from tsdiff_runtime.bundle.metadata import ModelMetadata


class WindowDiffusion(DiffusionModel):
    samplers = ("heun", "ddim", "ddpm")  # DDIM's trajectories would lose noise power in distillation
    batch_values: ClassVar[dict[str, int]] = {"cpu": 2**18, "cuda": 2**21}
    supports_cuda_graphs = True

    def __init__(self, metadata: ModelMetadata, settings: Settings, stages: Stages) -> None:
        super().__init__(metadata, settings, stages)
        self.denoiser = Denoiser(metadata, settings)
        self.predicts_noise = settings.diffusion.prediction == "noise"

    @cached_property
    def criterion(self) -> DiffusionLoss:
        """Not a registered submodule, because its parameter is training state and no part of the teacher."""
        return DiffusionLoss(self.settings.diffusion).to(self.device)

    def compute_loss(self, batch: Batch, network: Network) -> tuple[Tensor, Tensor]:
        """`batch.values` are latents."""
        mask_noise = None  # drawn here, since threads or processes may each run the network on a slice
        if (
            self.settings.diffusion.condition_mask == "random" and torch.is_grad_enabled()
        ):  # not in validation
            mask_noise = torch.randn(len(batch.values), self.settings.network.embedding, device=self.device)
        return self.criterion(
            lambda *inputs: network(*inputs, mask_noise), batch.values, batch.condition, batch.auxiliary_input
        )

    def predict_velocity(self, state: Tensor, time: float, conditioning: Conditioning) -> Tensor:
        # One constant angle for the whole batch, so that export folds its embedding into the graph.
        angle, batch = torch.full((1,), time, device=state.device), conditioning.batch
        prediction = conditioning.network(state, angle, batch.condition, batch.auxiliary_input)
        return noise_to_velocity(prediction, state, time) if self.predicts_noise else prediction

    def advance_state(
        self, state: Tensor, velocity: Tensor, start: float, stop: float, conditioning: Conditioning
    ) -> Tensor:
        return state + (stop - start) * velocity

    def decode_state(self, state: Tensor, conditioning: Conditioning) -> Tensor:
        return self.stages.to_scaled(conditioning.batch.with_values(state))

    def unscale_values(self, scaled: Tensor, batch: Batch) -> Tensor:
        return self.stages.scaling.decode(batch.with_values(scaled))

    def iter_solver_states(self, conditioning: Conditioning, sampling: SamplingSettings) -> Iterator[Tensor]:
        state = conditioning.batch.values
        velocity = partial(
            self.predict_guided_velocity, conditioning=conditioning, guidance=sampling.guidance
        )
        take_step: Any = take_ddim_step if sampling.sampler == "ddim" else take_heun_step
        if sampling.sampler == "ddpm":
            take_step = partial(take_ddpm_step, draw_noise=_create_step_noise(state))
        for angles in pairwise(compute_sampling_angles(self.settings.diffusion, sampling.steps)):
            state = take_step(velocity, state, *angles)
            yield state

    def get_step_times(self, index: int, step_count: int) -> tuple[float, float]:
        angles = compute_sampling_angles(self.settings.diffusion, step_count)
        return angles[index], angles[index + 1]

    def select_training_steps(self, update: int, batch_size: int, step_count: int) -> int:
        return update % step_count

    def compute_distillation_loss(self, state: Tensor, target: Tensor, conditioning: Conditioning) -> Tensor:
        return functional.mse_loss(state, target)

    def copy_for_student(self) -> DiffusionModel:
        model: Any = super().copy_for_student()
        if self.predicts_noise:  # the hidden features transfer, but the output layer does not
            zero_parameters(model.denoiser.unet.head)
            model.predicts_noise = False
        return model


def _create_step_noise(initial_noise: Tensor) -> Callable[[], Tensor]:
    """Return a source of DDPM noise, seeded per window by its initial noise to be independent of batching."""
    rngs = [
        np.random.default_rng(window.ravel()[:8].view(np.uint32)) for window in initial_noise.cpu().numpy()
    ]

    def draw_noise() -> Tensor:
        windows = [rng.standard_normal(initial_noise.shape[1:], np.float32) for rng in rngs]
        return torch.from_numpy(np.stack(windows)).to(initial_noise.device)

    return draw_noise
