"""Describe a data set, run directory, bundle or generated file as JSON values. The first two need torch."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tsdiff_edge.cli.common import parse_settings
from tsdiff_edge.extras import require_train_extra
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.bundles import load_bundle
from tsdiff_runtime.engines.description import describe_engine
from tsdiff_runtime.engines.enforcement import describe_rule
from tsdiff_runtime.injection.labels import INJECT_OPTION
from tsdiff_runtime.inputs import InputEncoder
from tsdiff_runtime.io.generated import is_generated, open_generated
from tsdiff_runtime.onset import get_normal_class
from tsdiff_runtime.tabular.conditions import list_stored_conditions

Description = dict[str, Any]
ZIPPED_DATA_SUFFIXES = (".npz", ".xlsx", ".xlsm", ".xlsb", ".ods")


def describe_paths(
    paths: Sequence[Path],
    data_options: Mapping[str, Any] | None = None,
    overrides: Sequence[str] | None = None,
) -> Description:
    """Return the description of `paths`. `data_options` and the --set `overrides` say how to read data."""
    path = paths[0]
    if len(paths) == 1:
        if (path / "run.json").is_file():
            return _describe_run(path)
        if is_generated(path):
            return _describe_generated_file(path)
        if path.suffix == ".tsdiff" or (
            path.suffix.lower() not in ZIPPED_DATA_SUFFIXES and zipfile.is_zipfile(path)
        ):
            return _describe_bundle(path)
    return _describe_data(paths, data_options or {}, overrides)


def _describe_bundle(path: Path) -> Description:
    bundle = load_bundle(path)
    manifest = bundle.manifest
    return {
        "kind": "bundle",
        "path": path,
        "bytes": path.stat().st_size,
        "sha256": bundle.sha256,
        "steps": manifest.steps,
        "precisions": list(bundle.graphs),
        **{graph.name: f"FP32, {len(graph.content):,} bytes" for graph in bundle.decoders},
        "scores": manifest.scores,
        "recipe": msgspec.to_builtins(manifest.recipe),
        **_describe_metadata(manifest.card),
    }


def _describe_generated_file(path: Path) -> Description:
    with open_generated(path) as file:
        origin, schema = file.origin, file.origin.schema
    return {
        "kind": "synthetic windows",
        "path": path,
        "windows": len(file.layout.indices),
        "results": origin.kind,
        "seed": origin.seed,
        "backend": origin.backend,
        "model_sha256": origin.model_sha256,
        **(
            {"injected": origin.request.options[INJECT_OPTION]}
            if INJECT_OPTION in origin.request.options
            else {}
        ),
        "trained_on": origin.trained_on,
        "window": origin.window,
        "sample_rate": schema.sample_rate,
        "channels": [msgspec.structs.asdict(channel) for channel in schema.channels],
        "conditions": [
            {"name": entry.name, "definition": entry.definition, "classes": entry.classes}
            for entry in list_stored_conditions(schema)
        ],
    }


def _describe_run(path: Path) -> Description:
    with require_train_extra("Reading a run directory"):
        from tsdiff_edge.training.run import Run
    run = Run.load(path)
    progress = run.progress
    teacher_rows = [row for row in progress.log if row.update == progress.teacher_update]
    return {
        "kind": "run folder",  # a documented value of --json
        "path": path,
        "finished": progress.finished,
        "updates": progress.updates,
        "seconds": round(progress.seconds, 1),
        "training_loss": teacher_rows[0].training_loss if teacher_rows else None,
        "validation_loss": teacher_rows[0].validation_loss if teacher_rows else None,
        "recordings": len(run.real_data),
        "rows": len(run.real_data.values),
        "surrogate_recordings": run.parent and run.parent.surrogate_count,
        "started_from_teacher_sha256": run.parent and run.parent.teacher_sha256,
        "held_out_rows": int(np.count_nonzero(~run.training_mask)),
        "recipe": msgspec.to_builtins(run.record),
        **_describe_metadata(run.metadata),
    }


def _describe_data(
    paths: Sequence[Path], data_options: Mapping[str, Any], overrides: Sequence[str] | None
) -> Description:
    with require_train_extra("Reading training data"):
        from tsdiff_edge.data.load import load_with_settings
        from tsdiff_edge.data.metadata import build_metadata
        from tsdiff_edge.data.rules import find_rules
        from tsdiff_edge.data.summary import describe_columns
        from tsdiff_edge.estimators.running import infer_hi_from_failures
        from tsdiff_edge.recipes.selection import select_preset
        from tsdiff_edge.settings import keywords_to_changes, load_settings
    settings = load_settings().with_changes(parse_settings(overrides) | keywords_to_changes(data_options))
    data = infer_hi_from_failures(load_with_settings(list(paths), settings.data))
    lengths = np.diff(data.bounds)
    rules = find_rules(data, None, settings.data.add_rules, settings.data.drop_rules)
    row_mask, window = np.ones(len(data.values), bool), data.window or settings.data.window
    metadata = build_metadata(data, row_mask, 1, rules=rules, normal_classes=settings.data.normal_classes)
    metadata = msgspec.structs.replace(metadata, window=window)
    description = _describe_metadata(metadata)
    return {
        "kind": "data set",
        "source": description.pop("trained_on"),
        "recordings": len(data),
        "rows": len(data.values),
        "shortest_recording": int(lengths.min()),
        "longest_recording": int(lengths.max()),
        "units": len(set(data.units)),
        "preset": select_preset(data, row_mask, metadata, settings),
        "window": description.pop("window"),
        **description,
        "rules": {rule.label: str(rule) for rule in rules},  # there is no model yet to enforce them
        "columns": describe_columns(data),
        "notes": data.notes,
    }


def _describe_metadata(metadata: ModelMetadata) -> Description:
    schema, encoder = metadata.schema, InputEncoder(metadata)
    conditions = [
        {"name": entry.name, "definition": entry.definition}
        | (
            {"classes": entry.classes, "normal_class": get_normal_class(entry) or None}
            if entry.classes
            else {"range": [float(str(low)), float(str(high))]}
        )
        for entry, low, high in zip(schema.conditions, encoder.low, encoder.row_maximum, strict=True)
    ]
    return {
        "trained_on": schema.source,
        "window": metadata.window,
        "sample_rate": schema.sample_rate,
        "channels": [msgspec.structs.asdict(channel) for channel in schema.channels],
        "conditions": conditions,
        "regimes": dict(zip(schema.regimes, metadata.regime_chain.probabilities, strict=True))
        if metadata.regime_chain
        else {},
        "hi_levels": msgspec.to_builtins(metadata.hi_levels),
        "rules": {rule.label: describe_rule(rule, metadata) for rule in metadata.rules},
        **describe_engine(metadata),
    }
