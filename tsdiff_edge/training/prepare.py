"""Prepare a run for training: the split, the recipe, its fitted transforms and a new model."""

from pathlib import Path

import numpy as np
import torch
from msgspec import structs

from tsdiff_edge.data.metadata import build_metadata
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.rules import find_rules
from tsdiff_edge.data.split import choose_training_rows
from tsdiff_edge.estimators.degradation import fit_degradation
from tsdiff_edge.recipes.registry import RECIPES
from tsdiff_edge.recipes.selection import allows_non_decimal_grids, get_recipe_id, select_settings
from tsdiff_edge.settings import Settings
from tsdiff_edge.training.run import Run, TrainingProgress
from tsdiff_edge.transforms.base import FitContext, Stages
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.progress import track_phase

MIN_WINDOWS = 8
MAX_WINDOW_VALUES = 2**19  # rows × channels


def split_rows(data: Recordings, settings: Settings) -> np.ndarray:
    """Return the (row,) training mask. Raise TsdiffError if the windows are too large or too few."""
    window, channel_count = settings.data.window, len(data.schema.channels)
    if window * channel_count > MAX_WINDOW_VALUES:
        raise TsdiffError(
            f"A window of {window} rows × {channel_count} channels has {window * channel_count:,} samples, "
            f"and the limit is {MAX_WINDOW_VALUES:,}. Choose a shorter --window or fewer channels."
        )
    training_mask = choose_training_rows(data, window, settings.data.validation, settings.training.seed)
    if (window_count := len(data.starts(window, training_mask))) < MIN_WINDOWS:
        raise TsdiffError(
            f"The data holds {window_count} training windows of {window} rows, and at least {MIN_WINDOWS} "
            "are needed. Choose a shorter --window or add data."
        )
    return training_mask


def prepare_run(
    data: Recordings,
    settings: Settings,
    path: Path,
    training_mask: np.ndarray | None = None,
    alternative: Settings | None = None,
    surrogate_rows: int = 0,
) -> Run:
    """Return an unsaved run with fitted transforms and an untrained teacher.

    Args:
        alternative: Replaces `settings` if the data requires it. See `selection.resolve_settings`.
        surrogate_rows: The number of last rows that are generated. Rules and quantization ignore them.
    """
    training_mask = split_rows(data, settings) if training_mask is None else training_mask
    real_mask = training_mask.copy()
    real_mask[len(real_mask) - surrogate_rows :] = False
    window, dropped_rules = settings.data.window, settings.data.drop_rules
    rules = find_rules(data, real_mask, settings.data.add_rules, dropped_rules, training_mask & ~real_mask)

    def build_metadata_for(candidate: Settings) -> ModelMetadata:
        speed_condition, detect_non_decimal_grids = (
            candidate.stages.speed_condition,
            allows_non_decimal_grids(data, candidate),
        )
        return build_metadata(
            data.to_float32(),
            training_mask,
            window,
            speed_condition,
            detect_non_decimal_grids,
            rules,
            dropped_rules,
            settings.data.normal_classes,
        )

    settings, metadata = select_settings(data, training_mask, settings, alternative, build_metadata_for)
    metadata = structs.replace(metadata, degradation=fit_degradation(data, training_mask))
    recipe = RECIPES[get_recipe_id(settings)]
    record = recipe.build_record(data, training_mask, metadata, settings)
    stored_data = data.with_schema(channels=metadata.schema.channels)
    run = Run(settings, record, metadata, stored_data, training_mask, {}, path, TrainingProgress())

    torch.default_generator.manual_seed(settings.training.seed)
    context = FitContext(data, training_mask, metadata, settings, Stages(), real_mask)
    with track_phase("Fitting the transforms"):
        recipe.fit_transforms(run, context)
        model = recipe.build_model(run, context.stages)
        recipe.initialize_model(model, context)
    run.store_tensors("teacher", model.state_dict())
    return run
