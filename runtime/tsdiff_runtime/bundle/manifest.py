"""The bundle: a zip of a manifest, ONNX graphs and arrays. docs/reference/formats.md describes it."""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from tsdiff_runtime.bundle.compat.recipe import read_recipe_record
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.bundle.recipe import RecipeRecord
from tsdiff_runtime.bundle.validation.archive import parse_float_array, unpack_zip
from tsdiff_runtime.bundle.validation.graph import check_graph, read_graph_shapes
from tsdiff_runtime.bundle.validation.metadata import validate_metadata
from tsdiff_runtime.errors import TsdiffError, check_field, check_format_version
from tsdiff_runtime.graphs import DECODER_BATCH_SIZES, NOISE, OUTPUT, Arrays, Graph, Shapes

FORMAT_VERSION = 3
MAX_BYTES = 512 * 2**20
MAX_MANIFEST_BYTES = 32 * 2**20
MAX_KNOWN_ANSWER_BATCH = 64

Precision = Literal["fp32", "fp16"]
MANIFEST = "manifest.json"
KNOWN_ANSWER = "known_answer.npz"
GRAPHS: dict[Precision, str] = {"fp32": "sampler_fp32.onnx", "fp16": "sampler_fp16.onnx"}
# Optional members. `engines.bundles.check_bundle` verifies that those of the model's engine are present.
SERIES, DECODER_WEIGHTS = "series.npz", "decoder.npz"
DECODER, DECODER_ANSWER = "decoder.onnx", "decoder_answer.npz"  # in place of the weights, in format 2
ASSESSMENT = "assessment.msgpack"  # only `assess` needs it
# The maximum RMS difference between a back end and the known answer, in standard deviations of a channel.
TOLERANCES: dict[Precision, float] = {"fp32": 1e-3, "fp16": 1e-2}


class Manifest(msgspec.Struct, frozen=True):
    format_version: int
    card: ModelMetadata
    steps: int
    inputs: dict[str, tuple[int, ...]]  # the sampler's input shapes by name, without the batch axis
    scores: dict[str, dict[str, float | None]]  # sampler → measure → value
    provenance: dict[str, Any]
    checksums: dict[str, str]  # member → SHA-256
    recipe: RecipeRecord | None = None


@dataclass(frozen=True, eq=False)
class KnownAnswer:
    """Sampler inputs and PyTorch's FP32 output for them, before rounding to the sensor resolution."""

    inputs: Arrays
    output: np.ndarray

    def to_bytes(self) -> bytes:
        return pack_arrays({**self.inputs, OUTPUT: self.output})


@dataclass(frozen=True, eq=False)
class Bundle:
    path: Path
    sha256: str
    manifest: Manifest
    graphs: dict[Precision, bytes]  # the sampler
    known_answer: KnownAnswer
    members: Mapping[str, bytes]  # all but the manifest, by file name
    decoders: tuple[Graph, ...] = ()  # FP32 graphs that run on the sampler's output, in format 2

    @classmethod
    def read(cls, path: str | Path) -> "Bundle":
        """Load a bundle, and validate its archive, manifest and graphs without running or extracting them.

        The checks that depend on the model's engine are in `engines.bundles.check_bundle`.
        """
        path = Path(path)
        content = _read_file(path)
        with report_invalid_bundle(path):
            members = unpack_zip(content)
            check_members(members, MANIFEST, GRAPHS["fp32"], KNOWN_ANSWER)
            manifest = _parse_manifest(members.pop(MANIFEST), path)
            check_members(members, *manifest.checksums)
            for name, member in members.items():
                if compute_sha256(member) != manifest.checksums.get(name):
                    raise ValueError(f"{name} does not match its checksum")
            graphs = {precision: members[name] for precision, name in GRAPHS.items() if name in members}
            for precision, graph in graphs.items():
                with report_member(GRAPHS[precision]):
                    check_graph(graph, manifest.inputs)
            inputs, outputs = _read_known_answer(
                members, KNOWN_ANSWER, manifest.inputs, {OUTPUT: manifest.inputs[NOISE]}
            )
            decoders = (_read_decoder(members),) if DECODER in members else ()
        answer = KnownAnswer(inputs, outputs[OUTPUT])
        return cls(path, compute_sha256(content), manifest, graphs, answer, members, decoders)


def pack_arrays(arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def unpack_arrays(content: bytes) -> Arrays:
    """Return the float32 arrays of an untrusted .npz file. Raise ValueError for any other content."""
    return {
        name.removesuffix(".npy"): parse_float_array(array) for name, array in unpack_zip(content).items()
    }


def compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def check_members(members: Mapping[str, bytes], *names: str) -> None:
    if missing := [name for name in names if name not in members]:
        raise ValueError(f"the member {missing[0][:80]!r} is missing")


@contextmanager
def report_invalid_bundle(path: Path) -> Iterator[None]:
    """Convert the errors of parsing and validation to a TsdiffError that names `path`."""
    try:
        yield
    # zipfile reports a corrupt header as any of these.
    except (
        *(zipfile.BadZipFile, zlib.error, msgspec.DecodeError),
        *(EOFError, KeyError, OSError, OverflowError, RuntimeError, ValueError),
    ) as error:
        raise TsdiffError(
            f"{path} is truncated, damaged or not a bundle ({error}). Copy or export it again."
        ) from None


@contextmanager
def report_member(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, msgspec.DecodeError) as error:
        raise ValueError(f"invalid {name}: {error}") from None


def _read_file(path: Path) -> bytes:
    if path.is_dir():
        raise TsdiffError(f"{path} is a directory, not a bundle. Create one with: tsdiff-edge export {path}")
    if not path.exists():
        raise TsdiffError(f"{path} does not exist. `tsdiff-edge export` creates a bundle.")
    if not path.is_file():
        raise TsdiffError(f"{path} is a device or a pipe, not a bundle.")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise TsdiffError(f"{path} has {size >> 20} MiB, expected a bundle of at most {MAX_BYTES >> 20} MiB.")
    return path.read_bytes()


def _parse_manifest(content: bytes, path: Path) -> Manifest:
    with report_member(MANIFEST):
        if len(content) > MAX_MANIFEST_BYTES:
            raise ValueError(f"it has {len(content):,} bytes, expected at most {MAX_MANIFEST_BYTES:,}")
        fields = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
        check_format_version(msgspec.json.decode(fields.get("format_version", b"0")), FORMAT_VERSION, path)
        manifest = msgspec.json.decode(content, type=Manifest)
        validate_metadata(manifest.card)
        noise_shape = manifest.inputs.get(NOISE, ())
        is_valid = len(noise_shape) == 2 and min(noise_shape) > 0
        check_field(is_valid, f"inputs.{NOISE}", noise_shape, "a positive (time, channel) shape")
        return msgspec.structs.replace(manifest, recipe=read_recipe_record(content))


def _read_decoder(members: Mapping[str, bytes]) -> Graph:
    check_members(members, DECODER_ANSWER)
    with report_member(DECODER):
        inputs, outputs = read_graph_shapes(members[DECODER])
    answer = _read_known_answer(members, DECODER_ANSWER, inputs, outputs)
    return Graph("decoder", members[DECODER], inputs, outputs, DECODER_BATCH_SIZES, answer)


def _read_known_answer(
    members: Mapping[str, bytes], name: str, inputs: Shapes, outputs: Shapes
) -> tuple[Arrays, Arrays]:
    """Return the input and output arrays in the member `name`, which must have the graph's shapes."""
    with report_member(name):
        arrays, shapes = unpack_arrays(members[name]), {**inputs, **outputs}
        check_field(arrays.keys() == shapes.keys(), "arrays", list(arrays), str(list(shapes)))
        batch = arrays[next(iter(outputs))].shape[:1]
        is_valid = (1,) <= batch <= (MAX_KNOWN_ANSWER_BATCH,)
        check_field(is_valid, "batch", batch, f"a size from 1 to {MAX_KNOWN_ANSWER_BATCH}")
        for key, array in arrays.items():
            expected = (*batch, *shapes[key])
            check_field(array.shape == expected, f"{key}.shape", array.shape, str(expected))
    return {key: arrays[key] for key in inputs}, {key: arrays[key] for key in outputs}
