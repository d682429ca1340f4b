"""Surrogates: recordings that an old model generates, adapted to a new machine's scale."""

import math
from dataclasses import replace

import numpy as np

from tsdiff_edge.data.metadata import get_row_regimes
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.evaluation.alignment import encode_labels
from tsdiff_edge.evaluation.copying import CopyCheck
from tsdiff_edge.evaluation.reference import Reference, compute_sample_size
from tsdiff_edge.finetuning.adaptation import DomainAdaptation
from tsdiff_edge.finetuning.alignment import pair_channels
from tsdiff_edge.finetuning.parent import ParentModel
from tsdiff_edge.finetuning.resampling import (
    compute_rate_ratio,
    count_common_rows,
    resample_recordings,
    resample_values,
    synthesize_upper_band,
)
from tsdiff_edge.finetuning.rules import fill_blank_sentinels, restore_rule_channels
from tsdiff_edge.training.run import Run
from tsdiff_runtime.bundle.metadata import ModelMetadata, Schema
from tsdiff_runtime.draws import sample_indices
from tsdiff_runtime.engines.capabilities import get_capabilities
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.generator import Generator
from tsdiff_runtime.inputs import InputEncoder
from tsdiff_runtime.windows import decode_conditions

WINDOWS_PER_RECORDING = 4  # the length of a surrogate that is not a whole life or batch
COMPARED_WINDOWS = 512
PLANNED_LENGTH_COUNT = 64  # lives or batches, whose lengths give the typical one
MIN_FLEET_SIZE, TIME_BLOCKS = 3, 10
# A refit to fewer lives moves the wear at failure, and narrows the lifetimes, by their sampling error.
MIN_FLEET_LIVES, MAX_ROW_FACTOR = 16, 6  # the latter limits their rows, as a multiple of the parent's


def generate_surrogates(
    parent: ParentModel, row_count: int, seed: int, rate_ratio: float, replaces_fleet: bool
) -> Recordings:
    """Return about `row_count` rows in the old machine's scale, covering every combination of classes.

    A recording is at least one window long after resampling by `rate_ratio`. If the result
    `replaces_fleet`, no real failure joins it, so it has more rows where those would be too few lives.
    """
    schema, condition_table = parent.metadata.schema, parent.metadata.condition_table
    generator = parent.generator
    lives, batches = generator.knows_lifetimes, bool(get_capabilities(parent.metadata).max_batch_rows)
    if lives or batches:
        layout = generator.create_job(PLANNED_LENGTH_COUNT, lives=lives, batches=batches, seed=seed).layout
        length = layout.valid_row_count // PLANNED_LENGTH_COUNT
        if replaces_fleet:
            row_count = max(
                row_count, min(MIN_FLEET_LIVES * length, MAX_ROW_FACTOR * parent.training_row_count)
            )
    else:
        window = math.ceil(parent.metadata.window / min(rate_ratio, 1))
        length = int(np.clip(np.median(parent.span_lengths or 0), window, WINDOWS_PER_RECORDING * window))
    categorical = {index: entry for index, entry in enumerate(schema.conditions) if entry.classes}
    class_codes = np.array(condition_table.rows)[:, list(categorical)]
    combinations, combination_indices = np.unique(class_codes, axis=0, return_inverse=True)
    fractions = np.bincount(combination_indices.ravel(), condition_table.counts) / sum(condition_table.counts)

    values, tables, regimes = [], [], []
    for seed_offset, (codes, fraction) in enumerate(zip(combinations, fractions, strict=True)):
        output = generator.generate(
            math.ceil(fraction * row_count / length),
            lives=lives,
            batches=batches,
            length=None if lives or batches else length,
            conditions={
                entry.name: entry.classes[int(code)]
                for entry, code in zip(categorical.values(), codes, strict=True)
            },
            seed=(seed + seed_offset) % 2**63,
        )
        for index in range(len(output)):
            valid_rows = length if output.lengths is None else int(output.lengths[index])
            labels = {
                name: np.broadcast_to(column[index], output.values.shape[1])[:valid_rows]
                for name, column in output.conditions.items()
            }
            table, row_regimes = encode_labels(labels, schema, valid_rows, "A surrogate")
            values.append(fill_blank_sentinels(output.values[index, :valid_rows], schema))
            tables.append(table)
            regimes += [] if row_regimes is None else [row_regimes]
    surrogates = Recordings(
        schema,
        np.concatenate(values),
        np.concatenate(tables),
        np.concatenate(regimes) if regimes else None,
        np.cumsum([0, *map(len, values)]),
        tuple(f"surrogate {index + 1} of {generator.model_sha256[:8]}" for index in range(len(values))),
    )
    if parent.run:  # `export` has checked a bundle
        _check_no_copies(parent.run, surrogates)
    return surrogates


def _check_no_copies(parent: Run, surrogates: Recordings) -> None:
    reference = Reference(parent.data, parent.training_mask, parent.metadata.window)
    starts = np.random.default_rng(0).permutation(surrogates.starts(parent.metadata.window))[
        :COMPARED_WINDOWS
    ]
    if CopyCheck(reference)(reference.cut_sample(starts, surrogates)).exceeds_limit:
        raise TsdiffError(
            f"{parent.path} copies its training windows, which would leak into the new run. "
            "Train it on more data or for fewer updates, or train on both machines' data without --from."
        )


def adapt_surrogates(
    surrogates: Recordings,
    generator: Generator,
    data: Recordings,
    training_mask: np.ndarray,
    seed: int,
    restores_rules: bool,
    is_adapted: np.ndarray,
) -> Recordings:
    """Return `surrogates` in the scale and at the rate of `data`, which has the same columns.

    Only the channels in the (channel,) mask `is_adapted` change their scale.
    """
    metadata, rng = generator.metadata, np.random.default_rng(seed)
    window, channel_indices = metadata.window, pair_channels(data.schema, metadata.schema)
    ratio = compute_rate_ratio(data.schema, metadata.schema)
    starts = _find_comparable_starts(data, training_mask, surrogates.schema, window)
    starts = rng.choice(starts, min(COMPARED_WINDOWS, compute_sample_size(*metadata.window_shape)))
    conditions, regimes = data.labels(starts, window)
    labels = decode_conditions(data.schema, conditions, None)
    table, _ = encode_labels(labels, surrogates.schema, len(starts), "The data")
    table, encoder = (
        _complete_conditions(table, data.schema.condition_names, metadata, rng),
        InputEncoder(metadata),
    )
    generated = generator.sample_windows(table.clip(encoder.low, encoder.high), regimes, seed)
    generated = fill_blank_sentinels(generated, metadata.schema)[..., channel_indices]

    # The machines are compared, and the surrogates adapted, at the lower of the two rates.
    real_windows, row_count = data.cut(starts, window), count_common_rows(window, ratio)
    real = resample_values(real_windows[:, : round(row_count * max(ratio, 1))], row_count)
    generated = resample_values(generated[:, : round(row_count / min(ratio, 1))], row_count)
    surrogates = resample_recordings(surrogates, min(ratio, 1))

    units = data.get_unit_indices(starts)
    is_fleet = len(np.unique(units)) >= MIN_FLEET_SIZE
    groups = units if is_fleet else starts // max(3 * window, len(data.values) // TIME_BLOCKS)
    regimes = np.zeros(generated.shape[:2], np.intp) if regimes is None else regimes
    adaptation = DomainAdaptation.fit(
        real, generated, regimes, len(metadata.schema.regimes) or 1, groups, is_fleet
    )
    row_regimes, spans = get_row_regimes(surrogates), map(surrogates.rows, range(len(surrogates)))
    values = np.concatenate([adaptation(surrogates.values[span], row_regimes[span]) for span in spans])
    if restores_rules and ratio == 1:
        values = values.astype(data.values.dtype)
        restore_rule_channels(values, surrogates, metadata, data, channel_indices)
    values[:, ~is_adapted] = surrogates.values[:, ~is_adapted]
    surrogates = resample_recordings(replace(surrogates, values=values), max(ratio, 1))
    if ratio > 1:  # an empty upper band would identify the classes that only the old machine has
        values = surrogates.values
        values += synthesize_upper_band(real_windows, ratio, len(values), rng)
        np.maximum(values, adaptation.floor, out=values)
    # The old model has no information about a channel that was constant.
    for index in np.flatnonzero(np.take(metadata.channel_deviations, channel_indices) == 0).tolist():
        _copy_real_channel(surrogates, data, training_mask, index)
    return surrogates


def _find_comparable_starts(
    data: Recordings, training_mask: np.ndarray, old: Schema, window: int
) -> np.ndarray:
    """Return the starts of the training windows whose classes `old` also has."""
    starts = data.starts(window, training_mask)
    for index, condition in enumerate(old.conditions):
        if condition.classes:
            is_common = np.isin(data.schema.conditions[index].classes, condition.classes)
            starts = starts[is_common[data.conditions[starts + window - 1, index].astype(np.intp)]]
    if not len(starts):
        raise TsdiffError(
            f"{data.schema.source} has none of the classes of the model of {old.source}, so their scales "
            "cannot be compared. Give the classes the same names, or train without --from."
        )
    return starts


def _copy_real_channel(
    surrogates: Recordings, data: Recordings, training_mask: np.ndarray, index: int
) -> None:
    """Overwrite channel `index` of `surrogates` with real training readings of the same regime."""
    row_regimes = get_row_regimes(surrogates)
    for regime in np.unique(row_regimes):
        readings, mask = (
            data.values[training_mask & (get_row_regimes(data) == regime), index],
            row_regimes == regime,
        )
        if len(readings):
            surrogates.values[mask, index] = np.resize(readings, np.count_nonzero(mask))


def _complete_conditions(
    table: np.ndarray, names: tuple[str, ...], metadata: ModelMetadata, rng: np.random.Generator
) -> np.ndarray:
    """Return the old model's (window, condition) values. Those not in `names` are drawn given the classes."""
    if names == metadata.schema.condition_names:
        return table
    indices = [metadata.schema.condition_names.index(name) for name in names]
    rows = np.array(metadata.condition_table.rows)
    is_categorical = np.array([bool(metadata.schema.conditions[index].classes) for index in indices], bool)
    mismatches = ((rows[:, indices] != table[:, None]) & is_categorical).sum(axis=2)
    weights = metadata.condition_table.counts * (mismatches == mismatches.min(axis=1, keepdims=True))
    completed = rows[sample_indices(weights.cumsum(axis=1), rng.random(len(table)))].astype(np.float32)
    completed[:, indices] = table
    return completed
