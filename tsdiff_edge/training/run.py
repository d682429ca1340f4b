"""The run directory: settings, prepared recordings and one checkpoint. See docs/reference/formats.md."""

import csv
import io
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
import safetensors.torch

from tsdiff_edge.compat.runs import STORED_STAGE_TYPES, migrate_run
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.estimators.assessment import fit_assessment_model
from tsdiff_edge.recipes.base import Recipe, RunState
from tsdiff_edge.recipes.registry import RECIPES
from tsdiff_edge.settings import Settings, load_settings
from tsdiff_edge.training.run_directory import (
    CHECKPOINT,
    DESCRIPTION,
    FILES,
    LOSSES,
    RECORDINGS,
    SETTINGS,
    check_not_locked,
    check_run_output,
    is_run_directory,
)
from tsdiff_edge.transforms.base import Stages
from tsdiff_runtime.assessment.model import AssessmentModel
from tsdiff_runtime.bundle.manifest import compute_sha256
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.bundle.recipe import DISABLED, RecipeRecord
from tsdiff_runtime.errors import TsdiffError, check_format_version
from tsdiff_runtime.files import atomic_output, atomic_output_directory

FORMAT_VERSION = 3


class ParentRun(msgspec.Struct, rename={"surrogate_count": "surrogates"}):
    """The run from which another was fine-tuned."""

    trained_on: str
    teacher_sha256: str
    surrogate_count: int  # it generated this many of the last recordings


class RunDescription(msgspec.Struct, rename={"metadata": "card"}):
    format_version: int
    metadata: ModelMetadata
    units: tuple[str, ...]
    parent: ParentRun | None = None
    recipe: RecipeRecord | None = None
    running_units: tuple[str, ...] = ()


class LossRow(msgspec.Struct):
    """One validation step. The field names are the header of losses.csv."""

    update: int
    seconds: float
    training_loss: float | None
    validation_loss: float | None
    mmd_weight: float
    decoder_loss: float | None = None
    decoder_validation_loss: float | None = None


class TrainingProgress(msgspec.Struct, rename={"early_stops": "cooling"}):
    updates: int = 0
    seconds: float = 0.0
    finished: bool = False
    teacher_update: int = 0  # the update whose averaged weights are the teacher
    log: list[LossRow] = []
    # Network name → the update and the budget fraction at which its validation loss stopped falling.
    early_stops: dict[str, tuple[int, float]] = {}


@dataclass(eq=False)
class Run(RunState):
    path: Path
    progress: TrainingProgress
    is_saved: bool = False
    parent: ParentRun | None = None

    @classmethod
    def load(cls, path: str | Path) -> "Run":
        path = Path(path)
        if not is_run_directory(path):
            check_not_locked(path)
            problem = (
                f"is not a run directory: it has no {DESCRIPTION}" if path.exists() else "does not exist"
            )
            raise TsdiffError(f"{path} {problem}. `tsdiff-edge train` creates a run directory.")
        with _report_damage(path / DESCRIPTION):
            content = (path / DESCRIPTION).read_bytes()
            fields = msgspec.json.decode(content, type=dict)
            check_format_version(fields.get("format_version"), FORMAT_VERSION, path)
            description = msgspec.convert(fields, RunDescription)
        metadata = description.metadata
        with _report_damage(path / RECORDINGS):
            arrays = safetensors.numpy.load_file(path / RECORDINGS)
            columns = arrays["values"], arrays["conditions"], arrays.get("regimes"), arrays["bounds"]
            data = Recordings(
                metadata.schema,
                *columns,
                description.units,
                start_times=arrays.get("start_times"),
                running_units=description.running_units,
            )
            training_mask = arrays["training"]
        with _report_damage(path / CHECKPOINT), safetensors.safe_open(path / CHECKPOINT, "pt") as file:
            progress = msgspec.json.decode(file.metadata()["progress"], type=TrainingProgress)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        settings = load_settings(path / SETTINGS)
        record, tensors = migrate_run(description.format_version, content, metadata, settings, tensors)
        if record.kind not in RECIPES:
            raise TsdiffError(
                f"The recipe in {path / DESCRIPTION} is '{record.kind}', "
                f"expected one of {', '.join(RECIPES)}."
            )
        return cls(
            settings, record, metadata, data, training_mask, tensors, path, progress, True, description.parent
        )

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.record.kind]

    @property
    def real_data(self) -> Recordings:
        """`data` without the surrogate recordings."""
        return (
            self.data.take_first(len(self.data) - self.parent.surrogate_count) if self.parent else self.data
        )

    @property
    def resume_command(self) -> str:
        return f"tsdiff-edge train --out {shlex.quote(str(self.path))} --resume"

    def change_settings(self, settings: Settings) -> None:
        if settings.distillation != self.settings.distillation:
            self.record = self.recipe.update_record(self.record, settings)
        self.settings = settings

    def build_teacher(self) -> Any:
        """Return the recipe's `DiffusionModel` with the teacher's weights, on the CPU in evaluation mode."""
        try:
            stages = Stages()
            for choice in self.record.stages:
                if choice.method != DISABLED:
                    state = self.get_tensors(f"teacher.stages.{choice.name}")
                    stage_type = STORED_STAGE_TYPES[choice.method]
                    stages[choice.name] = stage_type.create_empty(self.metadata, self.settings, state)
            model = self.recipe.build_model(self, stages)
            model.load_state_dict(self.get_tensors("teacher"))
        except (KeyError, RuntimeError):
            raise TsdiffError(
                f"The weights in {self.path} do not fit the network in its {SETTINGS} and {DESCRIPTION}."
            ) from None
        return model.eval()

    def fit_assessment_model(self) -> AssessmentModel | None:
        """Return the model that `assess` uses, or None if the real training rows are too few."""
        data = self.real_data
        return fit_assessment_model(data, self.training_mask[: len(data.values)], self.metadata)

    def compute_teacher_sha256(self) -> str:
        return compute_sha256(safetensors.torch.save(self.get_tensors("teacher")))

    def require_finished(self) -> None:
        if not self.progress.finished:
            check_not_locked(self.path)
            raise TsdiffError(
                f"Training of {self.path} stopped at update {self.progress.updates}. "
                f"Finish it with: {self.resume_command}"
            )

    def save(self, force: bool = False) -> None:
        """Write a checkpoint. The first one creates the directory atomically."""
        if self.is_saved:
            for name, content in self._serialize_state().items():
                with atomic_output(self.path / name, force=True) as temporary_path:
                    temporary_path.write_bytes(content)
            return
        check_run_output(self.path, force)  # again, because another run may have taken the name meanwhile
        with atomic_output_directory(self.path, FILES) as staging:
            for name, content in self._serialize_state().items():
                (staging / name).write_bytes(content)
            self._write_recordings(staging / RECORDINGS)
            shutil.copymode(staging / DESCRIPTION, staging / RECORDINGS)  # safetensors creates it as 0600
        self.is_saved = True

    def _write_recordings(self, path: Path) -> None:
        data = self.data
        arrays = {"values": data.values, "conditions": data.conditions, "regimes": data.regimes}
        arrays |= {"bounds": data.bounds, "training": self.training_mask, "start_times": data.start_times}
        stored = {name: np.ascontiguousarray(array) for name, array in arrays.items() if array is not None}
        try:  # directly to the file, since bytes in memory would be two more copies of the data
            safetensors.numpy.save_file(stored, path)
        except safetensors.SafetensorError as error:
            raise OSError(error) from error

    def _serialize_state(self) -> dict[str, bytes]:
        """Return files in write order: after a crash, the settings are never older than the weights."""
        header, losses = {"progress": msgspec.json.encode(self.progress).decode()}, io.StringIO()
        csv.writer(losses).writerows(
            [LossRow.__struct_fields__, *map(msgspec.structs.astuple, self.progress.log)]
        )
        description = RunDescription(
            FORMAT_VERSION, self.metadata, self.data.units, self.parent, self.record, self.data.running_units
        )
        return {
            SETTINGS: self.settings.to_yaml().encode(),
            LOSSES: losses.getvalue().encode(),
            CHECKPOINT: safetensors.torch.save(self.tensors, header),
            DESCRIPTION: msgspec.json.encode(description),
        }


@contextmanager
def _report_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        KeyError,
        TypeError,
        ValueError,
        msgspec.DecodeError,
        safetensors.SafetensorError,
    ) as error:
        raise TsdiffError(f"{path} is missing or damaged ({error}).") from None
