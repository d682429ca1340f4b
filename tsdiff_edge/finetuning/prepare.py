"""`train --from`: prepare a run from a parent model.

The fitted stages hold most of a model's information, so the network's weights alone would transfer little.
The parent therefore generates surrogate recordings, which join the new machine's as a prior. Their number is
fixed, so their fraction falls as the real data grows.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tsdiff_edge.data.metadata import build_metadata
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.split import fingerprint_training_rows
from tsdiff_edge.estimators.running import infer_hi_from_failures
from tsdiff_edge.finetuning.alignment import align_to_model, find_assumed_labels, restrict_to_schema
from tsdiff_edge.finetuning.parent import ParentModel
from tsdiff_edge.finetuning.resampling import compute_rate_ratio
from tsdiff_edge.finetuning.running import find_rescaled_channels, infer_hi_from_parent, inherit_degradation
from tsdiff_edge.finetuning.surrogates import adapt_surrogates, generate_surrogates
from tsdiff_edge.formatting import format_rate
from tsdiff_edge.recipes.selection import allows_non_decimal_grids
from tsdiff_edge.settings import Settings
from tsdiff_edge.training.prepare import prepare_run, split_rows
from tsdiff_edge.training.run import ParentRun, Run
from tsdiff_runtime.bundle.metadata import HI, Schema
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.progress import log
from tsdiff_runtime.resolution import Rounder

FIXED_KEYS = ("data.window", "network.", "diffusion.prediction", "diffusion.condition_mask")
# The time limit, and the settings that state facts about the parent's machines instead of how to read a file.
NOT_INHERITED = {
    "training.minutes": None,
    "data.run_to_failure": False,
    "data.events": None,
    "data.running": (),
    "data.sample_rate": None,
}


def inherit_settings(parent: ParentModel, config: Mapping[str, Any], changes: Mapping[str, Any]) -> Settings:
    """Return the parent's settings, with `NOT_INHERITED` reset and then `config` and `changes` applied."""
    settings = parent.settings.with_changes(NOT_INHERITED).with_changes(config).with_changes(changes)
    if fixed_keys := [
        key for key in settings.find_differences(parent.settings) if key.startswith(FIXED_KEYS)
    ]:
        raise TsdiffError(
            f"--from keeps the network and the window of {parent.metadata.window} rows of {parent.path}, "
            f"so it cannot change {', '.join(fixed_keys)}."
        )
    return settings


def prepare_finetuning(parent: ParentModel, data: Recordings, settings: Settings, path: Path) -> Run:
    """Return an unsaved run on `data` and the parent's surrogates, with a parent run's denoiser weights."""
    original_schema = data.schema
    if data.is_running.any() and not parent.infers_hi:
        raise TsdiffError(f"--running needs lives, and {parent.path} did not train on any.")
    data = align_to_model(
        data, parent.metadata, HI not in original_schema.condition_names and parent.infers_hi
    )
    _log_assumptions(original_schema, data.schema, parent.metadata.schema)
    surrogates = _generate_weighted_surrogates(parent, data, settings)
    is_adapted = np.ones(len(data.schema.channels), bool)
    if data.is_running.any():
        is_rescaled = find_rescaled_channels(data, surrogates)
        data = infer_hi_from_parent(data, parent, surrogates, is_rescaled)
        is_adapted = is_rescaled if data.is_running.all() else is_adapted
    training_mask = split_rows(data, settings)
    surrogates = _match_surrogates(surrogates, parent, data, training_mask, is_adapted, settings)
    combined, surrogate_rows = _append_surrogates(data, surrogates), len(surrogates.values)
    if not data.is_running.all():  # the units that failed have given the surrogates the new scale
        combined = infer_hi_from_failures(combined)
    combined_mask = np.append(training_mask, np.ones(surrogate_rows, bool))
    run = prepare_run(combined, settings, path, combined_mask, surrogate_rows=surrogate_rows)
    run.metadata = msgspec.structs.replace(
        run.metadata, training_spans=fingerprint_training_rows(data, training_mask)
    )
    if not is_adapted.any():
        run.metadata = inherit_degradation(run.metadata, parent.metadata, data)
    run.parent = ParentRun(parent.metadata.schema.source, parent.teacher_sha256, len(surrogates))
    if parent.run:
        run.store_tensors("teacher.denoiser", run.recipe.transfer_weights(parent.run, run))
    log.info(
        f"{parent.path} generated {len(surrogates)} surrogate recordings, "
        f"which are {surrogate_rows / combined_mask.sum():.0%} of the training rows."
    )
    for condition, real_condition in zip(combined.schema.conditions, data.schema.conditions, strict=True):
        if inherited := condition.classes[len(real_condition.classes) :]:
            log.warning(
                f"Only the old model has data for {condition.name}={', '.join(inherited)}: "
                "those classes are extrapolated from it."
            )
    return run


def _generate_weighted_surrogates(parent: ParentModel, data: Recordings, settings: Settings) -> Recordings:
    """Return surrogates that give about `training.surrogate_windows` windows at the rate of `data`."""
    training, rate_ratio = settings.training, compute_rate_ratio(data.schema, parent.metadata.schema)
    row_count = math.ceil(training.surrogate_windows * parent.metadata.window / rate_ratio)
    # More rows than the parent trained on would add no information.
    row_count = min(row_count, parent.training_row_count)
    # A degradation model that has to be fitted to the surrogates would be overconfident with more of them.
    replaces_fleet = bool(data.is_running.all()) and parent.metadata.degradation is not None
    return generate_surrogates(parent, row_count, training.seed, rate_ratio, replaces_fleet)


def _match_surrogates(
    surrogates: Recordings,
    parent: ParentModel,
    data: Recordings,
    training_mask: np.ndarray,
    is_adapted: np.ndarray,
    settings: Settings,
) -> Recordings:
    """Return `surrogates` in the columns, scale, rate and resolution of `data`. See `adapt_surrogates`."""
    seed, window = settings.training.seed, parent.metadata.window
    compared_mask = training_mask if data.is_running.all() else training_mask & ~data.running_rows
    surrogates = restrict_to_schema(surrogates, data.schema)
    surrogates = adapt_surrogates(
        surrogates, parent.generator, data, compared_mask, seed, parent.recipe.enforces_rules, is_adapted
    )
    if not parent.recipe.enforces_rules:  # otherwise the recipe quantizes them itself
        metadata = build_metadata(
            data, training_mask, window, detect_non_decimal_grids=allows_non_decimal_grids(data, settings)
        )
        Rounder(metadata.schema.channels, 1)(surrogates.values[None])
    return surrogates


def _log_assumptions(new: Schema, aligned: Schema, old: Schema) -> None:
    if HI in aligned.condition_names and HI not in new.condition_names:
        log.warning(
            f"{new.source} has no hi, so its machines are taken as still running. "
            "If they failed, give --run-to-failure or --events."
        )
    for label in find_assumed_labels(new, old):
        log.warning(
            f"{new.source} has no {label.name}, so all of it is taken as {label.name}={label.classes[0]}."
        )
    if new.channel_names[0] not in old.channel_names:
        log.info(f"{new.channel_names[0]} is paired with {old.channel_names[0]} of the old machine.")
    if old.sample_rate and not new.sample_rate:
        log.warning(
            f"{new.source} has no sample rate, so it gets the old model's: {format_rate(old.sample_rate)}. "
            "If it has another, give --sample-rate."
        )


def _append_surrogates(data: Recordings, surrogates: Recordings) -> Recordings:
    """Classes that only the surrogates have are numbered last, so the real rows are unchanged."""
    table, conditions = surrogates.conditions.copy(), []
    for index, (new, old) in enumerate(
        zip(data.schema.conditions, surrogates.schema.conditions, strict=True)
    ):
        classes = tuple(dict.fromkeys((*new.classes, *old.classes)))
        conditions.append(msgspec.structs.replace(new, classes=classes))
        if classes:
            new_codes = np.array([classes.index(name) for name in old.classes])
            table[:, index] = new_codes[table[:, index].astype(np.intp)]
    regimes = [part.regimes for part in (data, surrogates) if part.regimes is not None]
    undated = np.full(len(surrogates), np.nan)
    return replace(
        data,
        values=np.concatenate([data.values, surrogates.values]),
        conditions=np.concatenate([data.conditions, table]),
        regimes=np.concatenate(regimes) if regimes else None,
        bounds=np.append(data.bounds, data.bounds[-1] + surrogates.bounds[1:]),
        units=data.units + surrogates.units,
        start_times=None if data.start_times is None else np.append(data.start_times, undated),
    ).with_schema(
        conditions=tuple(conditions),
        source=f"{data.schema.source}, fine-tuned from a model of {surrogates.schema.source}",
    )
