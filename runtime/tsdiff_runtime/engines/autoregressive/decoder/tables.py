"""Arrange a decoder's arrays, which `weights` lists, and its metadata as the kernel reads them."""

import numpy as np

from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.autoregressive.class_effects import ClassEffects
from tsdiff_runtime.engines.autoregressive.decoder.constraints import ConstraintBuilder
from tsdiff_runtime.engines.autoregressive.kernel import layout
from tsdiff_runtime.engines.autoregressive.kernel.layout import LANES, Tables, pad_to_lanes
from tsdiff_runtime.graphs import Arrays

STEP_SCALES = (0.01, 0.2, 0.7, 2.0)  # of the logistics that start from the previous value, in median steps
MIN_SCALE = 0.15  # in quantized units
MIN_WEIGHT = 1e-15  # a smaller one becomes 0, since its products could be denormal numbers, which are slow
CACHE_LINE_BYTES = 64


def build_tables(metadata: ModelMetadata, weights: Arrays) -> Tables:
    """Return the tables for the statistics and regressions in `weights`. No layer's weights are read."""
    columns, effects = _build_column_table(metadata, weights), ClassEffects(metadata)
    columns["first_class"] = [effects.first_levels.get(index, -1) for index in range(len(columns))]
    assert metadata.plant is not None
    columns["max_residual"] = metadata.plant.moments.max_residuals or 0
    constraints = ConstraintBuilder(metadata, columns, weights["max_level_step"]).build_tables()
    is_earlier = np.tri(len(columns), k=-1, dtype=np.float32)
    level_gains = (
        weights["covariate_gain"],
        weights["level_gain"] * is_earlier.repeat(layout.VALUE_FEATURES, 1),
    )
    step_gains = weights["history_gain"], weights["row_gain"] * is_earlier
    gains = (_pad_rows(np.hstack(parts)) for parts in (level_gains, step_gains))
    class_tables = (np.array(table, np.float32, order="C") for table in (effects.offsets, effects.scales))
    return Tables(columns, *constraints, *gains, *class_tables)


def compute_decade_starts(metadata: ModelMetadata) -> np.ndarray:
    """Return the (column, decade) magnitudes from which a column's resolution is 10, 100, ..."""
    assert metadata.plant is not None
    digits = np.array([column.digits or 20 for column in metadata.plant.columns])
    return 10.0 ** (digits[:, None] + np.arange(layout.COARSE_DECADES))


def pack_layers(weights: Arrays) -> np.ndarray:
    """Return all the layers in the order in which `decode_rows` applies them, as `apply_layer` reads them."""
    panels = [_pack_layer(weights[f"{name}_bias"], weights[f"{name}_weight"]) for name in ("first", "second")]
    first_input = 0
    for index, trunk_weight in enumerate(weights["trunk_weight"]):
        row_weight = weights["row_weight"][:, first_input : first_input + index * layout.ROW_FEATURES]
        first_input += row_weight.shape[1]
        panels += [
            _pack_layer(
                weights["history_bias"][index], trunk_weight, row_weight, weights["history_weight"][index]
            ),
            _pack_layer(weights["middle_bias"][index], weights["middle_weight"][index]),
            _pack_layer(weights["head_bias"][index], weights["head_weight"][index], padding=layout.LOG_ZERO),
        ]
    return np.concatenate(panels, out=allocate_aligned(sum(map(len, panels))))


def allocate_aligned(size: int) -> np.ndarray:
    """Return `size` float32 zeros that start on a cache line, so that no vector load spans two."""
    buffer = np.zeros(size + CACHE_LINE_BYTES // 4, np.float32)
    return buffer[-buffer.ctypes.data % CACHE_LINE_BYTES // 4 :][:size]


def _pack_layer(bias: np.ndarray, *weights: np.ndarray, padding: float = 0.0) -> np.ndarray:
    """`padding` is the value of the outputs that complete the last panel."""
    matrix = _pad_rows(np.column_stack([bias, *weights]).T)
    matrix[0, len(bias) :] = padding
    matrix[np.abs(matrix) < MIN_WEIGHT] = 0
    return matrix.reshape(len(matrix), -1, LANES).swapaxes(0, 1).ravel()


def _pad_rows(matrix: np.ndarray) -> np.ndarray:
    padded = np.zeros((len(matrix), pad_to_lanes(matrix.shape[1])), np.float32)
    padded[:, : matrix.shape[1]] = matrix
    return padded


def _build_column_table(metadata: ModelMetadata, weights: Arrays) -> np.ndarray:
    assert metadata.plant is not None
    columns = metadata.plant.columns
    table = np.zeros(len(columns), layout.COLUMN)
    for name in ("origin", "step", "period", "deviation"):
        table[name] = [getattr(column, name) for column in columns]
    for name in ("median_step", "median_residual", "max_step", "low", "high", "rank_features", "hold_logits"):
        table[name] = weights[name]
    table["blank"] = [column.blank or 0 for column in columns]
    table["floor"] = [-np.inf if column.blank is None else column.floor for column in columns]
    table["noise"], table["decade_starts"] = metadata.plant.noise, compute_decade_starts(metadata)
    table["column_gains"], median_step = weights["autoregressive_gain"], weights["median_step"][:, None]
    table["step_scales"] = np.maximum(median_step * STEP_SCALES, MIN_SCALE)

    largest_step = np.maximum(weights["max_step"].astype(np.float64), 2)
    knots = np.pad(np.geomspace(1, largest_step, layout.STEP_KNOTS - 1, axis=1), ((0, 0), (1, 0)))
    table["step_knots"] = np.pad(knots, ((0, 0), (0, LANES - layout.STEP_KNOTS)), constant_values=np.inf)
    features = np.log1p(knots / median_step), np.log1p(30 * knots / median_step) / 3, knots > 0
    table["step_features"] = np.stack(features, axis=2)

    bins, is_used = (
        slice(layout.FIRST_BIN, layout.COMPONENT_COUNT),
        weights["bin_log_probability"] > layout.LOG_ZERO,
    )
    widths = weights["bin_width"] * is_used
    centres = weights["bin_start"] + widths / 2
    table["bin_starts"], table["bin_widths"][:, bins] = weights["bin_start"], widths
    table["bin_centres"][:, bins] = centres
    # A draw stays further from a bin's edges than float32's rounding error.
    table["bin_spans"][:, bins] = widths - np.minimum((np.abs(centres) + widths) * 2**-22, 1)
    return table
