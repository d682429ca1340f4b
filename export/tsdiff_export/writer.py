"""Write the bundle that `tsdiff_runtime.bundle` defines and reads."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from tsdiff_runtime.assessment.model import read_assessment_model
from tsdiff_runtime.bundle import manifest as bundle
from tsdiff_runtime.bundle.manifest import KnownAnswer, Manifest, Precision
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.bundle.privacy import anonymize_metadata
from tsdiff_runtime.bundle.recipe import RecipeRecord
from tsdiff_runtime.engines.bundles import load_bundle, read_series_model
from tsdiff_runtime.engines.inputs import SamplerInputEncoder
from tsdiff_runtime.files import atomic_output


def write_bundle(
    path: Path,
    metadata: ModelMetadata,
    graphs: Mapping[Precision, bytes],
    answer: KnownAnswer,
    artifacts: Mapping[str, bytes],
    *,
    recipe: RecipeRecord,
    steps: int,
    scores: dict[str, dict[str, float | None]],
    provenance: dict[str, Any],
    force: bool = False,
) -> None:
    """Write and validate the bundle. `artifacts` are the other members, by name."""
    metadata = anonymize_metadata(metadata)
    members = {bundle.GRAPHS[precision]: graph for precision, graph in graphs.items()}
    members[bundle.KNOWN_ANSWER] = answer.to_bytes()
    members |= artifacts
    checksums = {name: bundle.compute_sha256(content) for name, content in members.items()}
    manifest = Manifest(
        bundle.FORMAT_VERSION,
        metadata,
        steps,
        SamplerInputEncoder(metadata).shapes,
        scores,
        provenance,
        checksums,
        recipe,
    )
    with atomic_output(path, force) as temporary_path:
        with zipfile.ZipFile(temporary_path, "w") as archive:
            archive.writestr(bundle.MANIFEST, msgspec.json.encode(manifest), zipfile.ZIP_DEFLATED)
            # Weights barely compress, and inflating them would slow every start.
            for name, content in members.items():
                archive.writestr(name, content)
        written = load_bundle(temporary_path)
        read_assessment_model(written)
        if bundle.SERIES in members:
            read_series_model(written)
