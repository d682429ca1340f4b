"""Size limits on model metadata, far above what training produces, and the validity of its tables."""

from collections.abc import Sequence

import numpy as np

from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.errors import check_field

WEIGHTS = "non-negative weights with a positive sum"


def validate_metadata(metadata: ModelMetadata) -> None:
    _check_sizes(metadata)
    schema, counts, table = (
        metadata.schema,
        metadata.condition_table.counts,
        np.array(metadata.condition_table.rows),
    )
    check_field(_are_weights(counts), "card.joint.counts", counts, WEIGHTS)
    for index, (condition, column) in enumerate(zip(schema.conditions, table.T, strict=True)):
        if class_count := len(condition.classes):
            is_valid, expected = np.isin(column, range(class_count)), f"a class index below {class_count}"
        else:
            is_valid, expected = np.abs(column) <= np.finfo(np.float32).max, "a finite float32"
        row = int(is_valid.argmin())
        check_field(is_valid[row], f"card.joint.rows[{row}][{index}]", float(column[row]), expected)
        is_known = condition.normal_class in ("", *condition.classes)
        check_field(
            is_known, f"card.schema.conditions[{index}].normal_class", condition.normal_class, "a class"
        )
        row_counts = metadata.longest_episodes.get(condition.name, ())
        is_complete = len(row_counts) in (0, class_count)
        check_field(is_complete, "card.longest_episodes[]", row_counts, f"{class_count} row counts")
    if chain := metadata.regime_chain:
        regime_count = len(schema.regimes)
        check_field(
            _are_weights(chain.probabilities), "card.regime_chain.shares", chain.probabilities, WEIGHTS
        )
        is_valid_matrix = len(chain.transitions) == regime_count and all(
            len(weights) == regime_count and _are_weights(weights) for weights in chain.transitions
        )
        expected = f"{regime_count} rows of {regime_count} {WEIGHTS}"
        check_field(is_valid_matrix, "card.regime_chain.transitions", chain.transitions, expected)
    for index, level in enumerate(metadata.hi_levels):
        is_complete = len(level.mean) == len(level.deviation) == len(schema.channels)
        check_field(
            is_complete, f"card.hi_levels[{index}]", level, "a mean and a deviation for every channel"
        )
    rate = schema.sample_rate
    check_field(rate is None or 1e-12 < rate < 1e15, "card.schema.sample_rate", rate, "1e-12 to 1e15 Hz")


def _check_sizes(metadata: ModelMetadata) -> None:
    schema = metadata.schema
    classes = [name for condition in schema.conditions for name in condition.classes]
    names = [*schema.channel_names, *schema.condition_names, *schema.regimes, *classes]
    for quantity, size, limit in (
        ("channels", len(schema.channels), 4096),
        ("values in a window", metadata.window * max(len(schema.channels), len(schema.regimes)), 2**22),
        ("conditions", len(schema.conditions), 256),
        ("classes", len(classes), 2**14),
        ("regimes", len(schema.regimes), 256),
        ("clusters", len(metadata.clusters), 4096),
        ("rules", len(metadata.rules), 2**14),
        ("rows of conditions", len(metadata.condition_table.rows), 2**16),
        ("characters in a name", max(map(len, names)), 1024),
    ):
        if size > limit:
            raise ValueError(f"`card` has {size:,} {quantity}, expected at most {limit:,}")


def _are_weights(weights: Sequence[float]) -> bool:
    return all(0 <= weight < 1e30 for weight in weights) and sum(weights) > 0
