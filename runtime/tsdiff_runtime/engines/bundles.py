"""What the engines require of a bundle, beyond the checks of `Bundle.read`."""

from pathlib import Path
from typing import TYPE_CHECKING

from tsdiff_runtime.backends import Backend, open_graph
from tsdiff_runtime.bundle.autoregressive import PlantMetadata
from tsdiff_runtime.bundle.manifest import (
    DECODER_WEIGHTS,
    SERIES,
    Bundle,
    check_members,
    report_invalid_bundle,
    report_member,
    unpack_arrays,
)
from tsdiff_runtime.bundle.metadata import HI, REGIME, ModelMetadata
from tsdiff_runtime.design_matrix import DesignMatrix
from tsdiff_runtime.engines.autoregressive.decoder.interface import BlockDecoder
from tsdiff_runtime.engines.inputs import SamplerInputEncoder
from tsdiff_runtime.errors import TsdiffError, check_field
from tsdiff_runtime.graphs import Arrays

if TYPE_CHECKING:
    from tsdiff_runtime.engines.gaussian.model import SeriesModel


def load_bundle(path: str | Path) -> Bundle:
    """Return the bundle at `path`, fully validated."""
    bundle = Bundle.read(path)
    check_bundle(bundle)
    return bundle


def check_bundle(bundle: Bundle) -> None:
    """Raise TsdiffError unless the members, graph shapes and metadata are those that the engine needs."""
    metadata, inputs = bundle.manifest.card, bundle.manifest.inputs
    with report_invalid_bundle(bundle.path):
        check_operating_points(metadata)
        encoder = SamplerInputEncoder(metadata)
        check_field(inputs == encoder.shapes, "inputs", inputs, f"{encoder.shapes}, as `card` implies")
        if metadata.plant is None:
            check_members(bundle.members, SERIES)
            return
        _check_plant(metadata, metadata.plant, encoder.feature_count)
        if bundle.decoders:
            from tsdiff_runtime.engines.autoregressive.decoder.compat import check_decoder_graph

            check_decoder_graph(bundle.decoders[0], metadata)
        else:
            read_decoder_weights(bundle)


def read_decoder_weights(bundle: Bundle) -> Arrays:
    """Unpack and validate the weights of a plant's decoder."""
    from tsdiff_runtime.engines.autoregressive.decoder.weights import check_weights

    with report_invalid_bundle(bundle.path):
        check_members(bundle.members, DECODER_WEIGHTS)
        with report_member(DECODER_WEIGHTS):
            check_weights(weights := unpack_arrays(bundle.members[DECODER_WEIGHTS]), bundle.manifest.card)
    return weights


def open_decoder(bundle: Bundle, backend: Backend) -> BlockDecoder | None:
    """Return the decoder of a plant's `bundle`, which has passed `check_bundle`. Other models have none."""
    if bundle.manifest.card.plant is None:
        return None
    if bundle.decoders:
        from tsdiff_runtime.engines.autoregressive.decoder.compat import GraphDecoder

        return GraphDecoder(bundle.decoders[0], open_graph(backend, bundle.decoders[0]))
    from tsdiff_runtime.engines.autoregressive.decoder.compiled import CompiledDecoder

    return CompiledDecoder(bundle.manifest.card, read_decoder_weights(bundle))


def compile_decoder(bundle: Bundle) -> Path | None:
    """Compile the kernel that `bundle` needs, and return its file in the cache, or None if it needs none."""
    if DECODER_WEIGHTS not in bundle.members or bundle.manifest.card.plant is None:
        return None
    from tsdiff_runtime.engines.autoregressive.decoder.compiled import CompiledDecoder

    if (path := CompiledDecoder(bundle.manifest.card, read_decoder_weights(bundle)).cache_path) is None:
        raise TsdiffError(
            "The decoder's kernel works but could not be stored, so each run would compile it again."
        )
    return path


def read_series_model(bundle: Bundle) -> "SeriesModel":
    """Unpack and validate the series model. Independent windows do not need it, so this is done on use."""
    from tsdiff_runtime.engines.compat import load_series_model

    with report_invalid_bundle(bundle.path):
        return load_series_model(unpack_arrays(bundle.members[SERIES]), bundle.manifest.card)


def check_operating_points(metadata: ModelMetadata) -> None:
    conditions, channel_count = metadata.schema.conditions, len(metadata.schema.channels)
    for index, point in enumerate(metadata.operating_points):
        field = f"card.operating_points[{index}]"
        is_valid = len(point.conditions) == len(conditions) and all(
            value in range(len(condition.classes))
            for condition, value in zip(conditions, point.conditions, strict=True)
            if condition.classes
        )
        check_field(is_valid, f"{field}.conditions", point.conditions, "a value or class index per condition")
        channels = [component.channel for component in point.components]
        is_valid = max(channels, default=0) < channel_count
        check_field(is_valid, f"{field}.clocks[].channel", channels, f"indices below {channel_count}")
        check_field(
            len(point.steps) in (0, channel_count), f"{field}.steps", point.steps, "none, or one per channel"
        )


def _check_plant(metadata: ModelMetadata, plant: PlantMetadata, feature_count: int) -> None:
    schema, term_count = metadata.schema, DesignMatrix(metadata).term_count
    names_by_role = {
        "channel": schema.channel_names,
        "condition": schema.condition_names,
        "regime": (REGIME,),
    }
    classes = {condition.name: condition.classes for condition in schema.conditions} | {
        REGIME: schema.regimes
    }
    for index, column in enumerate(plant.columns):
        field, names = f"card.plant.columns[{index}]", names_by_role[column.role]
        check_field(column.name in names, f"{field}.name", column.name, f"a {column.role} of the schema")
        if column.role == "regime" or (column.role == "condition" and classes[column.name]):
            class_count = len(classes[column.name])
            is_valid = bool(column.levels) and set(column.levels) <= set(range(class_count))
            check_field(is_valid, f"{field}.levels", column.levels, f"class indices below {class_count}")
        for name in ("total_gains", "total_log_scale"):
            weights = getattr(column, name)
            check_field(
                len(weights) <= term_count, f"{field}.{name}", weights, f"at most {term_count} numbers"
            )
    for key, durations in (("batches", plant.batch_durations), ("lives", plant.life_durations)):
        for entry in durations:
            expected = term_count * bool(entry.residuals)
            lengths = len(entry.location), len(entry.log_scale), len(entry.decay_log_ratio)
            is_valid = lengths == (expected, expected, expected * bool(entry.decay_rows))
            is_valid &= len(entry.decay_rows) in (0, len(entry.row_counts))
            check_field(is_valid, f"card.plant.{key}[]", entry, f"regressions of {expected} weights")
    level_counts = [len(column.levels) * (column.role != "channel") for column in plant.columns]
    plant.moments.check_sizes(len(schema.conditions), level_counts)
    is_valid = len(plant.regime_centres) == len(metadata.clusters)
    check_field(is_valid, "card.plant.centres", plant.regime_centres, "one row per cluster")
    is_valid = len(plant.likelihood_linear) in (0, feature_count)
    check_field(is_valid, "card.plant.evidence", plant.likelihood_linear, f"0 or {feature_count} rows")
    is_valid = not plant.life_durations or HI in schema.condition_names
    check_field(is_valid, "card.plant.lives", plant.life_durations, "none without the condition hi")
