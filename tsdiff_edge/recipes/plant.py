"""The plant recipe, for smooth, switching or constrained signals: block diffusion and a row decoder."""

import math
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from tsdiff_edge.batches.batch import Batch
from tsdiff_edge.batches.mirror_images import add_mirror_images
from tsdiff_edge.batches.plant_rows import PlantRows
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.split import hold_out_episode_ends
from tsdiff_edge.models.block_diffusion import BlockDiffusion
from tsdiff_edge.models.decoder.dataset import DecoderDataset
from tsdiff_edge.models.decoder.likelihood import compute_negative_log_likelihood
from tsdiff_edge.models.decoder.network import RowDecoder
from tsdiff_edge.models.decoder.regressions import fit_decoder
from tsdiff_edge.models.diffusion import Network
from tsdiff_edge.recipes.base import (
    DENOISER,
    PROGRESSIVE,
    VALIDATION_BATCHES,
    Artifacts,
    NoiseSource,
    Objective,
    Recipe,
    RunState,
    choose_network,
    have_same_condition_inputs,
)
from tsdiff_edge.recipes.plant_metadata import describe_plant, fit_plant_metadata
from tsdiff_edge.recipes.selection import PLANT, find_exceeded_plant_limit, find_plant_reason
from tsdiff_edge.recipes.stages import fit_stages
from tsdiff_edge.settings import Settings
from tsdiff_edge.transforms.base import FitContext, Stages
from tsdiff_runtime.backends.base import Backend
from tsdiff_runtime.bundle.manifest import DECODER_WEIGHTS, pack_arrays
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.bundle.recipe import Choice, RecipeRecord
from tsdiff_runtime.engines.autoregressive.decoder.compiled import CompiledDecoder
from tsdiff_runtime.engines.capabilities import get_capabilities
from tsdiff_runtime.engines.inputs import SamplerInputEncoder
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.inputs import CONDITION

# How far a validation loss may exceed the best before the weights count as overfitted.
DENOISER_MARGIN, DECODER_MARGIN = 0.03, 0.1  # a fraction of the loss, and nats per reading
WEIGHT_DECAY = 0.1
MIN_DECODER_BATCH, MAX_DECODER_BATCH = 64, 512  # rows
STEM_WEIGHT = "unet.stem.weight"


class PlantRecipe(Recipe[BlockDiffusion]):
    id = PLANT
    network_names = (DENOISER, "decoder")
    enforces_rules = True

    def build_record(
        self, data: Recordings, training_mask: np.ndarray, metadata: ModelMetadata, settings: Settings
    ) -> RecipeRecord:
        if limit := find_exceeded_plant_limit(metadata):
            raise TsdiffError(
                f"The data is too large: {limit}. Choose fewer, or --set stages.recipe=mixture."
            )
        decoder = Choice(
            "decoder",
            "autoregressive",
            "It generates repeated readings, set-points, limits and the rules within a row exactly.",
            "decoder.*",
            f"widths {settings.decoder.width}/{settings.decoder.column_width}",
        )
        return RecipeRecord(
            self.id,
            find_plant_reason(data, training_mask, metadata) or "The settings select it.",
            Choice("rounding", "quantized", "Every column has a grid.", "stages.clock, stages.slow_states"),
            (
                Choice(
                    "whitening",
                    "cosine_pca",
                    "The network learns only what a Gaussian cannot.",
                    "stages.recipe",
                ),
            ),
            choose_network(settings),
            self.choose_distillation(settings),
            (decoder,),
        )

    def choose_distillation(self, settings: Settings) -> Choice:
        reason = "From four steps down, while the coarse samples stay close to the teacher's."
        return Choice("distillation", PROGRESSIVE, reason, "export --steps")

    def fit_transforms(self, run: RunState, context: FitContext) -> None:
        schema = replace(context.metadata.schema, dtype=context.data.schema.dtype)
        metadata = replace(context.metadata, schema=schema, speed_condition="")
        context.plant_rows = fit_plant_metadata(
            context.data, context.training_mask, context.real_mask, metadata, context.settings
        )
        run.metadata = context.metadata = context.plant_rows.metadata
        assert run.metadata.plant is not None
        rounding = replace(run.record.rounding, fitted=describe_plant(run.metadata.plant))
        run.record = replace(fit_stages(run.record, context), rounding=rounding)

    def build_model(self, run: RunState, stages: Stages) -> BlockDiffusion:
        assert run.metadata.plant is not None
        return BlockDiffusion(run.metadata, run.settings, stages, run.metadata.plant.noise)

    def initialize_model(self, model: BlockDiffusion, context: FitContext) -> None:
        rng = np.random.default_rng(context.settings.training.seed)
        fit_decoder(model.decoder, context.plant_rows, context.metadata.rules, rng)

    def transfer_weights(self, parent: RunState, run: RunState) -> dict[str, Tensor]:
        """If the condition vector changed, the stem's weights on it are zeroed and its others are kept."""
        weights = super().transfer_weights(parent, run)
        if parent.record.kind != self.id or have_same_condition_inputs(parent, run):
            return weights
        old, new = (state.tensors[f"teacher.denoiser.{STEM_WEIGHT}"] for state in (parent, run))
        # The stem's inputs are the rows' features, the condition vector and one context flag.
        old_count, new_count = (
            stem.shape[1] - SamplerInputEncoder(state.metadata).shapes[CONDITION][0] - 1
            for stem, state in ((old, parent), (new, run))
        )
        if old_count == new_count and len(old) == len(new):
            weights[STEM_WEIGHT] = torch.cat(
                [old[:, :old_count], 0 * new[:, new_count:-1], old[:, -1:]], dim=1
            )
        return weights

    def build_objectives(self, run: RunState, model: BlockDiffusion, process_count: int) -> list[Objective]:
        model.set_mixed_precision(True)
        rows = _split_rows(run)
        return [
            _build_denoiser_objective(model, *rows, process_count),
            _build_decoder_objective(model, *rows, process_count),
        ]

    def create_noise_source(self, run: RunState, device: torch.device) -> NoiseSource:
        rows = add_mirror_images(PlantRows.from_recordings(run.data, run.training_mask, run.metadata))

        def draw_batch(rng: np.random.Generator, batch_size: int) -> Batch:
            batch = rows.sample_blocks(rng, batch_size, device)
            return batch.with_values(torch.randn_like(batch.values))

        return draw_batch

    def load_artifacts(
        self, run: RunState, teacher: BlockDiffusion, backend: Backend, steps: int
    ) -> dict[str, Any]:
        return {"decode": CompiledDecoder(run.metadata, teacher.decoder.export_weights())}

    def export_artifacts(self, run: RunState, teacher: BlockDiffusion) -> Artifacts:
        weights = teacher.decoder.export_weights()
        return Artifacts(
            CompiledDecoder(run.metadata, weights), lambda _: {DECODER_WEIGHTS: pack_arrays(weights)}
        )


def _split_rows(run: RunState) -> tuple[PlantRows, PlantRows | None]:
    """Return the training rows and the validation rows, if there are any.

    A table that is too short for a held-out block overfits soonest, so the ends of its episodes are used.
    """
    data, training_mask, window = run.data, run.training_mask, run.metadata.window
    validation_mask = ~training_mask

    def count_windows(mask: np.ndarray) -> int:
        return len(data.starts(window, mask))

    if run.settings.data.validation and not count_windows(validation_mask):
        training_mask = hold_out_episode_ends(data, training_mask, window)
        validation_mask = run.training_mask & ~training_mask
    training = PlantRows.from_recordings(data, training_mask, run.metadata)
    if not count_windows(validation_mask):
        return training, None
    return training, PlantRows.from_recordings(data, validation_mask, run.metadata)


def _build_denoiser_objective(
    model: BlockDiffusion, training: PlantRows, validation: PlantRows | None, process_count: int
) -> Objective:
    settings, device, training = model.settings.training, model.device, add_mirror_images(training)

    def compute_loss(network: Network, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        batch = training.sample_blocks(rng, math.ceil(settings.batch / process_count), device)
        return model.compute_loss(
            batch, network, torch.Generator(device).manual_seed(int(rng.integers(2**63)))
        )

    def compute_validation_loss(network: Network) -> Tensor:
        assert validation is not None
        rng = np.random.default_rng(0)
        batches = (validation.sample_blocks(rng, settings.batch, device) for _ in range(VALIDATION_BATCHES))
        return torch.stack([model.compute_loss(batch, network)[1] for batch in batches]).mean()

    return Objective(
        DENOISER,
        model.denoiser,
        compute_loss,
        None if validation is None else compute_validation_loss,
        lambda best: best * (1 + DENOISER_MARGIN),
        settings.learning_rate,
        WEIGHT_DECAY,
        stops_early=True,
        averages_gradients=True,
        uses_global_rng=False,
        muon_parameters=model.get_muon_parameters(),
    )


def _build_decoder_objective(
    model: BlockDiffusion, training: PlantRows, validation: PlantRows | None, process_count: int
) -> Objective:
    settings, column_count = model.settings.decoder, get_capabilities(model.metadata).sampler_shape[1]
    batch_size = int(np.clip(settings.readings // column_count, MIN_DECODER_BATCH, MAX_DECODER_BATCH))
    training_set = DecoderDataset(model.decoder, training)
    validation_set = None if validation is None else DecoderDataset(model.decoder, validation)

    def compute_loss(decoder: RowDecoder, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        batch = training_set.sample_batch(rng, math.ceil(batch_size / process_count))
        loss = compute_negative_log_likelihood(decoder, batch, model.uses_bfloat16)
        return loss, loss

    def compute_validation_loss(decoder: RowDecoder) -> Tensor:
        assert validation_set is not None
        batch = validation_set.sample_batch(np.random.default_rng(0), VALIDATION_BATCHES * batch_size)
        return compute_negative_log_likelihood(decoder, batch, model.uses_bfloat16)

    return Objective(
        "decoder",
        model.decoder,
        compute_loss,
        None if validation_set is None else compute_validation_loss,
        lambda best: best + DECODER_MARGIN,
        settings.learning_rate,
        WEIGHT_DECAY,
        stops_early=True,
        averages_gradients=True,
    )
