"""The model that `train --from` starts from: a run directory or a bundle."""

from dataclasses import dataclass
from pathlib import Path

import torch

from tsdiff_edge.recipes.base import Recipe
from tsdiff_edge.recipes.registry import RECIPES
from tsdiff_edge.recipes.selection import get_recipe_id
from tsdiff_edge.settings import Settings, load_settings
from tsdiff_edge.training.run import Run
from tsdiff_edge.training.teacher import create_teacher_generator, get_reference_sampling
from tsdiff_runtime.bundle.manifest import Bundle, report_invalid_bundle
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.errors import TsdiffError, check_field
from tsdiff_runtime.generator import Generator


@dataclass(frozen=True, eq=False)
class ParentModel:
    path: Path
    settings: Settings
    teacher_sha256: str
    generator: Generator
    run: Run | None = None  # a bundle has neither the teacher's weights nor the training rows

    @property
    def metadata(self) -> ModelMetadata:
        return self.generator.metadata

    @property
    def recipe(self) -> Recipe:
        return RECIPES[get_recipe_id(self.settings)]

    @property
    def infers_hi(self) -> bool:
        """Whether it trained on lives. The generator is asked last, since a teacher first fits its joins."""
        return self.metadata.degradation is not None or self.generator.knows_lifetimes

    @property
    def span_lengths(self) -> list[int]:
        """The row counts of the contiguous spans of real rows that the model trained on."""
        return [stop - start for spans in self.metadata.training_spans.values() for start, stop in spans]

    @property
    def training_row_count(self) -> int:
        """The condition table counts training windows, so this includes the parent's own surrogates."""
        window_count = sum(self.metadata.condition_table.counts)
        return round(window_count) + len(self.span_lengths) * (self.metadata.window - 1)


def load_parent(path: Path, device: torch.device) -> ParentModel:
    """Return the finished run or the bundle at `path`. A run's teacher is moved to `device`."""
    if not path.exists():
        raise TsdiffError(f"--from is {path}, which does not exist. Expected a run directory or a bundle.")
    if not path.is_dir():
        return _load_bundle_parent(path)
    run = Run.load(path)
    run.require_finished()
    teacher = run.build_teacher()
    generator = create_teacher_generator(run, teacher, get_reference_sampling(teacher), device)
    return ParentModel(path, run.settings, run.compute_teacher_sha256(), generator, run)


def _load_bundle_parent(path: Path) -> ParentModel:
    bundle = Bundle.read(path)
    provenance, window = bundle.manifest.provenance, bundle.manifest.card.window
    stored_settings, teacher_sha256 = provenance.get("settings"), provenance.get("teacher_sha256")
    with report_invalid_bundle(path):
        check_field(isinstance(stored_settings, dict), "provenance.settings", stored_settings, "an object")
        check_field(isinstance(teacher_sha256, str), "provenance.teacher_sha256", teacher_sha256, "a string")
    try:
        settings = load_settings().with_changes(provenance["settings"]).with_changes({"data.window": window})
    except TsdiffError as error:
        raise TsdiffError(f"{path} has invalid training settings: {error}") from None
    return ParentModel(path, settings, str(teacher_sha256), Generator.of_bundle(bundle, "cpu"))
