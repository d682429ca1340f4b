"""Convert real data, test data and generated labels to one schema, matching classes and regimes by name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tsdiff_edge.data.health import get_hi_cap
from tsdiff_edge.data.load import RATE_TOLERANCE, find_simulator_name, load_for_model, load_recordings
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.rules.sample import get_blank_sentinels, mask_blanks
from tsdiff_edge.data.split import find_seen_rows, fingerprint_training_rows
from tsdiff_edge.evaluation.candidate import Candidate, WindowSet
from tsdiff_runtime.bundle.metadata import HI, REGIME, ModelMetadata, Schema
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.origin import Origin
from tsdiff_runtime.windows import decode_conditions


@dataclass(frozen=True, eq=False)
class RealData:
    data: Recordings  # the real recordings, then the test recordings
    training_mask: np.ndarray  # (row,) mask of the rows that the generator trained on
    is_test: np.ndarray  # (row,)
    missing_recording_count: int  # training recordings that are not in `data`
    has_conditions: bool  # of the real data, even if the generated windows carry none


def resolve_real_source(real: Any, metadata: ModelMetadata | None) -> Any:
    """Return `real`. If it is None, return the simulator that the model was trained on."""
    if real is None and not (real := metadata and find_simulator_name(metadata.schema.source)):
        trained_on = f", {metadata.schema.source}" if metadata else ""
        raise TsdiffError(f"Give --real the data that the generator was trained on{trained_on}.")
    return real


def load_real(candidate: Candidate, real: Any, test: Any) -> RealData:
    """Return the `real` and `test` recordings in the schema of `candidate`, with its training rows marked."""
    metadata = candidate.metadata
    real = resolve_real_source(real, metadata)
    sources = [real] if test is None else [real, test]
    if metadata:
        schema, training_spans = metadata.schema, metadata.training_spans
        parts = [load_for_model(source, metadata) for source in sources]
    else:
        assert isinstance(candidate, WindowSet)
        first = _load_without_model(real, candidate.channels, candidate.origin)
        # Without model metadata, any real row may have been trained on.
        schema, training_spans = (
            _build_schema(candidate, first),
            fingerprint_training_rows(first, np.ones(len(first.values), bool)),
        )
        parts = [
            first,
            *(_load_without_model(other, schema.channel_names, candidate.origin) for other in sources[1:]),
        ]
    data = _concatenate_recordings(parts, schema)
    digests = {data.compute_digest(index) for index in range(len(data))}
    missing_count = sum(bool(spans) and digest not in digests for digest, spans in training_spans.items())
    is_test = np.arange(len(data.values)) >= len(parts[0].values)
    return RealData(
        data, find_seen_rows(data, training_spans), is_test, missing_count, bool(parts[0].schema.conditions)
    )


def _load_without_model(source: Any, channels: Sequence[str] | None, origin: Origin | None) -> Recordings:
    """Return the real recordings in `source`, with the columns that `origin` describes.

    A generated file does not record the settings that training read the data with. Raise TsdiffError where
    the comparison would be wrong without them.
    """
    if origin is None:
        return load_recordings(source, channels=channels)
    schema = origin.schema
    try:
        options = {"channels": channels, "hi_cap": get_hi_cap(schema)}
        real = load_recordings(source, **options)
        # hi is not a column, but is derived with --run-to-failure or --events. That is never guessed.
        if missing_conditions := [
            entry for entry in schema.conditions if entry.name not in (HI, *real.schema.condition_names)
        ]:
            real = load_recordings(
                source,
                conditions=[entry.name for entry in missing_conditions if not entry.classes],
                labels=[entry.name for entry in missing_conditions if entry.classes],
                **options,
            )
        depends_on_hi = origin.kind == "lives" or HI in origin.request.conditions
        if depends_on_hi and HI not in real.schema.condition_names:
            raise TsdiffError(f"The results depend on hi, and {real.schema.source} has no column hi.")
        rate = real.schema.sample_rate
        if rate and schema.sample_rate and not math.isclose(rate, schema.sample_rate, rel_tol=RATE_TOLERANCE):
            raise TsdiffError(
                f"{real.schema.source} is sampled at {rate:g} Hz, expected {schema.sample_rate:g} Hz."
            )
    except TsdiffError as error:
        raise TsdiffError(
            f"Reading the real data as training did needs the bundle. Pass it as --model. Cause: {error}"
        ) from None
    return real


def encode_labels(
    labels: dict[str, np.ndarray], schema: Schema, count: int, data_name: str
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return (count, condition) values with classes by index, and the regime indices or None.

    `labels` maps each condition's name to (count,) values. `data_name` names their source in errors.
    """
    table = np.empty((count, len(schema.conditions)), np.float32)
    for index, condition in enumerate(schema.conditions):
        if condition.name not in labels:
            raise TsdiffError(f"{data_name} lacks the condition '{condition.name}'.")
        column = labels[condition.name]
        if column.shape != (count,):
            raise TsdiffError(
                f"{data_name} needs one '{condition.name}' for each window, not {column.shape}."
            )
        if condition.classes:
            column = _encode_classes(column, condition.classes, condition.name, data_name)
        elif column.dtype.kind not in "fiu" or not np.isfinite(column).all():
            raise TsdiffError(f"{data_name} has values of '{condition.name}' that are not finite numbers.")
        table[:, index] = column
    has_regimes = schema.regimes and REGIME in labels
    return table, _encode_classes(labels[REGIME], schema.regimes, REGIME, data_name) if has_regimes else None


def _encode_classes(labels: np.ndarray, classes: Sequence[str], name: str, data_name: str) -> np.ndarray:
    distinct_labels, codes = np.unique(labels.astype(str), return_inverse=True)
    if unknown := [label for label in distinct_labels if label not in classes]:
        raise TsdiffError(f"{data_name} has {name}={unknown[0]}, which is not among: {', '.join(classes)}.")
    return np.array([classes.index(label) for label in distinct_labels], np.int16)[codes].reshape(
        labels.shape
    )


def _build_schema(windows: WindowSet, real: Recordings) -> Schema:
    """Return the schema of `real` with only the conditions that the generated windows carry."""
    shape, channels = windows.values.shape, real.schema.channel_names
    if shape[2] != len(channels):
        raise TsdiffError(
            f"The generated windows have {shape[1]} rows of {shape[2]} channels, and the real data has "
            f"{len(channels)} channels: {', '.join(channels)}. The axes must be (window, time, channel)."
        )
    common_conditions = tuple(entry for entry in real.schema.conditions if entry.name in windows.conditions)
    return real.with_schema(conditions=common_conditions).schema


def _replace_blank_sentinels(part: Recordings, schema: Schema) -> np.ndarray:
    """Return the values of `part` with the blank sentinels of `schema`. They differ between data sets."""
    sentinels = get_blank_sentinels(schema)
    if np.isnan(sentinels).all():
        return part.values
    is_blank = np.isnan(mask_blanks(part.values, part.schema)) & ~np.isnan(sentinels)
    return np.where(is_blank, sentinels.astype(part.values.dtype), part.values)


def _concatenate_recordings(parts: Sequence[Recordings], schema: Schema) -> Recordings:
    tables, regimes, units, running_units = [], [], [], []
    for part, data_name in zip(parts, ("The real data", "The test data"), strict=False):
        if bool(part.schema.regimes) != bool(schema.regimes):
            raise TsdiffError(
                f"{data_name} ({part.schema.source}) has {len(part.schema.regimes) or 1} operating "
                f"regimes, and {schema.source} has {len(schema.regimes) or 1}."
            )
        labels = decode_conditions(part.schema, part.conditions, part.regimes)
        table, indices = encode_labels(labels, schema, len(part.values), data_name)
        tables.append(table)
        regimes += [] if indices is None else [indices]
        # Separately loaded data numbers its units from 1 again.
        units += [f"{data_name}: {unit}" for unit in part.units]
        running_units += [f"{data_name}: {unit}" for unit in part.running_units]
    start_times = np.concatenate(
        [np.full(len(part), np.nan) if part.start_times is None else part.start_times for part in parts]
    )
    concatenated = Recordings(
        schema,
        np.concatenate([_replace_blank_sentinels(part, schema) for part in parts]),
        np.concatenate(tables),
        np.concatenate(regimes) if regimes else None,
        np.cumsum([0, *np.concatenate([np.diff(part.bounds) for part in parts])]),
        tuple(units),
        running_units=tuple(running_units),
        start_times=start_times if np.isfinite(start_times).any() else None,
    )
    return concatenated.with_schema(source=parts[0].schema.source)
