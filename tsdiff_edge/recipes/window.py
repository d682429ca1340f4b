"""The base of the recipes that generate independent windows, and join them with a series model."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tsdiff_edge.batches.batch import Batch, build_batch
from tsdiff_edge.batches.windows import WindowSource
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.split import find_validation_starts
from tsdiff_edge.models.diffusion import Network
from tsdiff_edge.models.window_diffusion import WindowDiffusion
from tsdiff_edge.recipes.base import (
    DENOISER,
    DISTRIBUTION_MATCHING,
    NARROW_FIRST,
    REGRESSION,
    VALIDATION_BATCHES,
    Artifacts,
    NoiseSource,
    Objective,
    Recipe,
    RunState,
    choose_network,
    have_same_condition_inputs,
)
from tsdiff_edge.recipes.series import describe_series, fit_series
from tsdiff_edge.recipes.series_joins import fit_joins
from tsdiff_edge.recipes.stages import fit_stages
from tsdiff_edge.settings import Settings
from tsdiff_edge.transforms.base import FitContext, Stages
from tsdiff_runtime.backends.base import Backend
from tsdiff_runtime.bundle.manifest import SERIES, pack_arrays
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.bundle.operating_points import OperatingPoint
from tsdiff_runtime.bundle.recipe import DISABLED, Choice, RecipeRecord
from tsdiff_runtime.draws import SEED_LIMIT
from tsdiff_runtime.engines.compat import load_series_model
from tsdiff_runtime.engines.gaussian.model import SeriesModel
from tsdiff_runtime.engines.inputs import SamplerInputEncoder
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.graphs import NOISE

MAX_COUPLED_CHANNELS = 64  # inverting the regime coupling costs the cube of the channel count
# The latest weights are kept unless their validation loss exceeds the best by this fraction. Small rises
# come from the few held-out units, and large ones from memorising the training windows.
OVERFIT_MARGIN = 0.003
MAX_FULL_SAMPLE_STEPS = 4  # a sampler with more steps generates fewer windows to fit the joins


class WindowRecipe(Recipe[WindowDiffusion]):
    @abstractmethod
    def explain_selection(self, data: Recordings, training_mask: np.ndarray, metadata: ModelMetadata) -> str:
        """Return why this recipe is used."""

    @abstractmethod
    def choose_whitening(self, metadata: ModelMetadata, settings: Settings) -> list[Choice]:
        """Return the stages between the scaling and the time stretch."""

    def build_record(
        self, data: Recordings, training_mask: np.ndarray, metadata: ModelMetadata, settings: Settings
    ) -> RecipeRecord:
        reason = (
            "Regime changes exceed wear." if metadata.schema.regimes else "Channels differ in their units."
        )
        stages = [Choice("scaling", settings.stages.scaling, reason, "stages.scaling")]
        stages += self.choose_whitening(metadata, settings)
        if metadata.speed_condition:
            reason = f"{metadata.speed_condition} varies, and speeds in between can be requested."
            stages.append(Choice("speed", "time_stretch", reason, "stages.speed_condition"))
        return RecipeRecord(
            self.id,
            self.explain_selection(data, training_mask, metadata),
            choose_rounding(settings),
            tuple(stages),
            choose_network(settings),
            self.choose_distillation(settings),
        )

    def choose_distillation(self, settings: Settings) -> Choice:
        if settings.distillation.matching_updates:
            # Matching adds what the teacher lacks, so it needs the full network however little that changes.
            reason = "Regression alone reduces the amplitude of impacts."
            return Choice("distillation", DISTRIBUTION_MATCHING, reason, "distillation.matching_updates")
        method, reason = REGRESSION, "The narrow student is disabled."
        if settings.distillation.narrow_width:
            method, reason = (
                NARROW_FIRST,
                "Where the teacher barely changes the noise, a smaller student suffices.",
            )
        return Choice("distillation", method, reason, "distillation.narrow_width")

    def fit_transforms(self, run: RunState, context: FitContext) -> None:
        context.data = context.data.to_float32()
        record = fit_stages(run.record, context)
        run.metadata, series = fit_series(context, self.fit_operating_points)
        run.record = record.with_component(describe_series(run.metadata, series))
        run.store_tensors(
            "series", {key: torch.from_numpy(array) for key, array in series.to_arrays().items()}
        )

    def fit_operating_points(
        self, context: FitContext, starts: np.ndarray, clusters: np.ndarray
    ) -> tuple[OperatingPoint, ...]:
        """Return the operating points of a shuffled sample of training windows, given their clusters."""
        return ()

    def build_model(self, run: RunState, stages: Stages) -> WindowDiffusion:
        return WindowDiffusion(run.metadata, run.settings, stages)

    def transfer_weights(self, parent: RunState, run: RunState) -> dict[str, Tensor]:
        weights = super().transfer_weights(parent, run)
        if have_same_condition_inputs(parent, run):
            return weights
        return {name: weight for name, weight in weights.items() if not name.startswith("embed_condition.0.")}

    def build_objectives(self, run: RunState, model: WindowDiffusion, process_count: int) -> list[Objective]:
        settings, window = run.settings.training, run.metadata.window
        source = WindowSource(run.data, run.metadata, model.stages, settings.seed)
        training_starts = run.data.starts(window, run.training_mask)
        validation_starts = find_validation_starts(run.data, run.training_mask, window)

        def compute_loss(network: Network, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
            return model.compute_loss(
                source.read_latent(rng.choice(training_starts, settings.batch)), network
            )

        def compute_validation_loss(network: Network) -> Tensor:
            rng = np.random.default_rng(settings.seed)
            batches = map(
                source.read_latent, rng.choice(validation_starts, (VALIDATION_BATCHES, settings.batch))
            )
            return torch.stack([model.compute_loss(batch, network)[1] for batch in batches]).mean()

        return [
            Objective(
                DENOISER,
                model.denoiser,
                compute_loss,
                compute_validation_loss if len(validation_starts) else None,
                lambda best: best * (1 + OVERFIT_MARGIN),
                settings.learning_rate,
                criterion=model.criterion,
            )
        ]

    def create_noise_source(self, run: RunState, device: torch.device) -> NoiseSource:
        encoder, window = SamplerInputEncoder(run.metadata), run.metadata.window
        starts = run.data.starts(window, run.training_mask)

        def draw_batch(rng: np.random.Generator, batch_size: int) -> Batch:
            labels = run.data.labels(rng.choice(starts, batch_size), window)
            inputs = encoder.draw_inputs(*labels, seed=int(rng.integers(SEED_LIMIT)))
            return build_batch(inputs[NOISE], inputs, device)

        return draw_batch

    def load_artifacts(
        self, run: RunState, teacher: WindowDiffusion, backend: Backend, steps: int
    ) -> dict[str, Any]:
        size_factor = min(1, MAX_FULL_SAMPLE_STEPS / steps)
        return {"series": lambda: fit_joins(run.metadata, load_series(run), backend, size_factor)}

    def export_artifacts(self, run: RunState, teacher: WindowDiffusion) -> Artifacts:
        series = load_series(run)

        def serialize_series(backend: Backend) -> dict[str, bytes]:
            return {SERIES: pack_arrays(fit_joins(run.metadata, series, backend).to_arrays())}

        return Artifacts(None, serialize_series)


def load_series(run: RunState) -> SeriesModel:
    """Return the series model in the checkpoint, whose joins are not yet fitted to a sampler."""
    arrays = {key: tensor.numpy() for key, tensor in run.get_tensors("series").items()}
    try:
        return load_series_model(arrays, run.metadata)
    except (KeyError, TypeError, ValueError) as error:
        raise TsdiffError(f"The series model in the run's checkpoint is damaged ({error}).") from None


def choose_rounding(settings: Settings) -> Choice:
    if settings.stages.dither:
        return Choice("rounding", "dithered", "Training should not see quantization steps.", "stages.dither")
    return Choice("rounding", "plain", "Dither is disabled.", "stages.dither")


def choose_coupling(metadata: ModelMetadata, settings: Settings) -> list[Choice]:
    """Return the regime coupling stage, or nothing for data without regimes."""
    method, reason = "regime_coupling", "The response to wear differs between regimes."
    if not settings.stages.coupling:
        method, reason = DISABLED, "It is disabled."
    elif len(metadata.schema.channels) > MAX_COUPLED_CHANNELS:
        method, reason = DISABLED, f"There are more than {MAX_COUPLED_CHANNELS} channels."
    return [Choice("coupling", method, reason, "stages.coupling")] if metadata.schema.regimes else []
