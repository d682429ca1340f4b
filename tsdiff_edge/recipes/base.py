"""The interface between one kind of model and the code that trains, samples and exports all kinds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from tsdiff_edge.batches.batch import Batch
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.models.diffusion import DiffusionModel
from tsdiff_edge.models.loss import DiffusionLoss
from tsdiff_edge.settings import Settings
from tsdiff_edge.transforms.base import FitContext, Stages
from tsdiff_runtime.backends.base import Backend
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.bundle.recipe import Choice, RecipeRecord
from tsdiff_runtime.engines.autoregressive.decoder.interface import BlockDecoder

DENOISER = "denoiser"
VALIDATION_BATCHES = 8
# The ids of the distillation methods.
REGRESSION, NARROW_FIRST = "regression", "narrow_first"
DISTRIBUTION_MATCHING, PROGRESSIVE = "distribution_matching", "progressive"

ModelType = TypeVar("ModelType", bound=DiffusionModel)
# (random generator, batch size) → conditioning as it occurs in training, with noise as its `values`.
NoiseSource = Callable[[np.random.Generator, int], Batch]


@dataclass(eq=False)
class RunState:
    """The part of a run that a recipe reads and updates."""

    settings: Settings
    record: RecipeRecord
    metadata: ModelMetadata
    data: Recordings
    training_mask: np.ndarray  # (row,)
    tensors: dict[str, Tensor]  # the checkpoint, by dotted key. "teacher." prefixes the model that samples

    def get_tensors(self, prefix: str) -> dict[str, Tensor]:
        """Return the tensors under the dotted `prefix`, keyed without it."""
        prefix += "."
        return {
            key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)
        }

    def store_tensors(self, prefix: str, state: Mapping[str, Tensor]) -> None:
        for key, value in state.items():
            self.tensors[f"{prefix}.{key}"] = value.detach().cpu().contiguous().clone()


@dataclass(eq=False)
class Objective:
    """One network to train. Both losses take the network, or a wrapper or copy of it, as first argument."""

    name: str  # the network's attribute in the model
    network: nn.Module
    compute_loss: Callable[[Any, np.random.Generator], tuple[Tensor, Tensor]]  # and the term that is logged
    compute_validation_loss: Callable[[Any], Tensor] | None
    compute_loss_limit: Callable[[float], float]  # the best validation loss → the highest that is accepted
    learning_rate: float
    weight_decay: float = 0.0
    stops_early: bool = False
    averages_gradients: bool = False  # processes draw separate batches, instead of splitting a common one
    uses_global_rng: bool = True  # PyTorch's. Networks train concurrently, so at most one of them may
    muon_parameters: Sequence[nn.Parameter] = ()
    criterion: DiffusionLoss | None = None  # a loss with trainable parameters


class Artifacts(NamedTuple):
    """What a bundle holds besides the sampler."""

    decode: BlockDecoder | None  # for the `Generator` that evaluates a student
    serialize: Callable[[Backend], dict[str, bytes]]  # the chosen student's back end → bundle members by name


class Recipe(ABC, Generic[ModelType]):
    """One kind of model. Instances hold no state, and `registry.RECIPES` lists them."""

    id: ClassVar[str]  # stored in run directories and bundles, so it must never change
    network_names: ClassVar[tuple[str, ...]] = (DENOISER,)
    enforces_rules: ClassVar[bool] = False  # the model quantizes its readings, and constrains them by rules

    @abstractmethod
    def build_record(
        self, data: Recordings, training_mask: np.ndarray, metadata: ModelMetadata, settings: Settings
    ) -> RecipeRecord:
        """Return the components to use for `data`, with the reasons."""

    @abstractmethod
    def choose_distillation(self, settings: Settings) -> Choice: ...

    def update_record(self, record: RecipeRecord, settings: Settings) -> RecipeRecord:
        """Return `record` after `export` or `train --resume` changed the distillation settings."""
        return replace(record, distillation=self.choose_distillation(settings))

    @abstractmethod
    def fit_transforms(self, run: RunState, context: FitContext) -> None:
        """Fill `context.stages`, and add the fitted values to the metadata, record and tensors of `run`."""

    @abstractmethod
    def build_model(self, run: RunState, stages: Stages) -> ModelType:
        """Return a model with random weights."""

    def initialize_model(self, model: ModelType, context: FitContext) -> None:
        """Set the parts of a new model that are computed from the data instead of trained."""

    def transfer_weights(self, parent: RunState, run: RunState) -> dict[str, Tensor]:
        """Return the denoiser weights that fine-tuning copies from `parent`: those of unchanged shape."""
        old, new = (state.get_tensors("teacher.denoiser") for state in (parent, run))
        return {
            name: weight for name, weight in old.items() if name in new and weight.shape == new[name].shape
        }

    @abstractmethod
    def build_objectives(self, run: RunState, model: ModelType, process_count: int) -> list[Objective]:
        """Return one objective for each of `network_names`."""

    @abstractmethod
    def create_noise_source(self, run: RunState, device: torch.device) -> NoiseSource:
        """Return the source of the teacher's inputs in distillation."""

    def fit_output_filter(
        self, run: RunState, stages: Stages, generate_scaled: Callable[[Batch], Tensor]
    ) -> nn.Module | None:
        """Return a last layer (scaled values, condition) → scaled values for the student, if it needs one."""
        return None

    @abstractmethod
    def load_artifacts(
        self, run: RunState, teacher: ModelType, backend: Backend, steps: int
    ) -> dict[str, Any]:
        """Return the keywords that `Generator` needs besides `backend`, which takes `steps` solver steps."""

    @abstractmethod
    def export_artifacts(self, run: RunState, teacher: ModelType) -> Artifacts:
        """`teacher` is on the CPU."""


def choose_network(settings: Settings) -> Choice:
    network = settings.network
    method = "tdr_unet" if network.decomposition or network.attention else "unet"
    size = f"widths {'/'.join(map(str, network.widths))}, stride {network.stem_stride}"
    return Choice("network", method, "The settings give its size.", "network.*", size)


def have_same_condition_inputs(parent: RunState, run: RunState) -> bool:
    """Return whether weights on the condition vector transfer. Its clusters, if any, are refitted."""
    old, new = (
        [replace(condition, normal_class="") for condition in state.metadata.schema.conditions]
        for state in (parent, run)
    )
    return not run.metadata.clusters and old == new
