"""The arrays that a bundle stores for its decoder, and their validation. None of them holds an index."""

from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.autoregressive.decoder.interface import count_covariates
from tsdiff_runtime.engines.autoregressive.kernel import layout
from tsdiff_runtime.errors import check_field
from tsdiff_runtime.graphs import Arrays, Shapes

MAX_WIDTH = 4096
MAX_MAGNITUDE = 1e30
POSITIVE_ARRAYS = ("median_step", "bin_width")


def list_weight_shapes(metadata: ModelMetadata, trunk_width: int, width: int) -> Shapes:
    """Return the shape of every array. A layer's weight is (output, input), and `width` is a column's."""
    assert metadata.plant is not None
    columns, covariates = len(metadata.plant.columns), count_covariates(metadata)
    scalars = "median_step", "max_step", "max_level_step", "median_residual", "low", "high"
    return {
        **dict.fromkeys(scalars, (columns,)),
        **dict.fromkeys(("bin_start", "bin_width", "bin_log_probability"), (columns, layout.BIN_COUNT)),
        "rank_features": (columns, layout.BIN_COUNT + 1, layout.RANK_FEATURES),
        "hold_logits": (columns, 2, layout.HOLD_ROWS),
        "level_gain": (columns, columns * layout.VALUE_FEATURES),
        "covariate_gain": (columns, covariates),
        "row_gain": (columns, columns),
        "history_gain": (columns, layout.SHARED_REGRESSORS * columns),
        "autoregressive_gain": (columns, layout.COLUMN_REGRESSORS),
        "first_weight": (trunk_width, columns * layout.HISTORY_FEATURES + covariates + layout.AGE_FEATURES),
        "first_bias": (trunk_width,),
        "second_weight": (trunk_width, trunk_width),
        "second_bias": (trunk_width,),
        "trunk_weight": (columns, width, trunk_width),
        # For every column in turn, from the features of the earlier ones.
        "row_weight": (width, columns * (columns - 1) // 2 * layout.ROW_FEATURES),
        "history_weight": (columns, width, layout.HISTORY_FEATURES),
        "history_bias": (columns, width),
        "middle_weight": (columns, width, width),
        "middle_bias": (columns, width),
        "head_weight": (columns, layout.OUTPUT_COUNT, width),
        "head_bias": (columns, layout.OUTPUT_COUNT),
    }


def check_weights(weights: Arrays, metadata: ModelMetadata) -> None:
    """Raise ValueError unless `weights` are finite, and have the shapes that `metadata` implies."""
    names = list(list_weight_shapes(metadata, 1, 1))
    differing = sorted(weights.keys() ^ set(names))
    check_field(not differing, "arrays that are missing or unknown", differing, "none")
    shape = weights["trunk_weight"].shape
    is_valid = len(shape) == 3 and min(shape) > 0 and max(shape) <= MAX_WIDTH
    check_field(is_valid, "trunk_weight.shape", shape, f"three sizes from 1 to {MAX_WIDTH}")
    for name, expected in list_weight_shapes(metadata, shape[2], shape[1]).items():
        array, lowest = weights[name], 0 if name in POSITIVE_ARRAYS else -MAX_MAGNITUDE
        check_field(array.shape == expected, f"{name}.shape", array.shape, str(expected))
        invalid = array[~((array > lowest) & (array < MAX_MAGNITUDE))][:1].tolist()
        check_field(not invalid, name, invalid, f"numbers between {lowest:g} and {MAX_MAGNITUDE:g}")
