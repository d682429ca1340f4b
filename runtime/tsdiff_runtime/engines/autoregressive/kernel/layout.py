"""The sizes, constants and record types that the kernel shares with its tables and with training.

A "value" is a quantized value, and a "step" is the difference between those of consecutive rows.
"""

from typing import NamedTuple

import numpy as np

from tsdiff_runtime.bundle.autoregressive import LOOKAHEAD_ROWS

LANES = 16  # of a vector. An array that is read in vectors is padded to a multiple of this
UNBOUNDED = 1e9  # in quantized units
LOG_ZERO = -1e4

# (start, stop) offsets from the current row. The decoder reads the coarse sample's mean over every span.
COARSE_SPANS = ((0, 1), (1, 2), (2, 4), (4, 1 + LOOKAHEAD_ROWS))
SPAN_COUNT = len(COARSE_SPANS)
UNIFORM_MARGIN = 1e-5  # from 0 and 1, which keeps a uniform draw's logit finite

# A value's features are its standardized value and cosines of its rank. A step's are its signed size, its
# size and whether it is nonzero. Both are piecewise linear: over the bins, and over the step knots.
RANK_FEATURES, STEP_FEATURES = 5, 3
VALUE_FEATURES = 1 + RANK_FEATURES
ROW_FEATURES = VALUE_FEATURES + STEP_FEATURES  # of a column, for the later columns of its row
HISTORY_FEATURES = 27  # of a column, from the previous rows, the coarse sample and the observed values
BIN_COUNT, STEP_KNOTS = 32, 11
COARSE_DECADES = 3  # of coarser resolution, where a logger keeps a number of significant digits
LAG_COUNT = 3
MEAN_DECAYS = (0.7, 0.93)  # per row, of the exponential moving averages
AGE_DECAYS = (0.0, *MEAN_DECAYS)
AGE_FEATURES = len(AGE_DECAYS)
# A step is regressed on these terms of every column, on these of its own, and on the earlier columns' steps.
SHARED_REGRESSORS, COLUMN_REGRESSORS = 2 + len(MEAN_DECAYS), 6
HOLD_ROWS = 256  # repeats that are counted; longer holds are not told apart

# The mixture has a repeat, logistics and the bins. Of the logistics, one extrapolates linearly, three follow
# learned blends of the forecasts, one lies at the prediction from earlier columns, one at the coarse sample.
LOGISTIC_COUNT, BLEND_COUNT, FORECAST_COUNT = 6, 3, 4
STEP_LOGISTICS = 1 + BLEND_COUNT  # those that start from the previous value
FIRST_BIN = 1 + LOGISTIC_COUNT
COMPONENT_COUNT, COMPONENT_LANES = FIRST_BIN + BIN_COUNT, 3 * LANES
FIRST_ROW_PENALTY = 30.0  # on the logits of the components that need a previous row
MIN_WIDTH, MAX_LOG_WIDTH = 0.05, 7.5  # of a logistic: in quantized units, and relative to its scale
# The index of every part of the network's output. The first holds a blend's weight for every forecast.
OFFSETS = FORECAST_COUNT * BLEND_COUNT
SHIFT = OFFSETS + LOGISTIC_COUNT  # of the coarse sample
SHARPNESS = SHIFT + 1
LOG_WIDTHS = SHARPNESS + 1
LOGITS = LOG_WIDTHS + LOGISTIC_COUNT
OUTPUT_COUNT = LOGITS + COMPONENT_COUNT

# The kinds of a constraint, the forms of its formula, and the sources of a term.
BOUND, DETERMINED, TIE = range(3)
SUM, PRODUCT, CURVE = range(3)
CURRENT_ROW, PREVIOUS_ROW, COVARIATE = range(3)


def pad_to_lanes(count: int) -> int:
    return -(-count // LANES) * LANES


def _define_record(**fields: object) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


# One column of one result. All of it is 0 before the first row.
STATE = _define_record(
    # The memory, as of the last value that was recorded.
    value="f4",
    predicted="f4",  # from the earlier columns of its row
    standardized="f4",
    centred="f4",  # the value minus its location
    features=("f4", ROW_FEATURES),
    steps=("f4", LAG_COUNT),  # the latest first
    averages=("f4", (len(MEAN_DECAYS), 3)),  # of the step, its size and whether it is nonzero
    ages=("f4", AGE_FEATURES),  # moving averages of 1
    hold_rows="f4",  # repeats since the last change, or since the first row
    has_changed="f4",
    # The inputs for the current row.
    location="f4",
    scale="f4",
    class_offset="f4",  # the drawn classes' part of the location
    class_excess="f4",  # their factor of the scale, minus 1
    restandardized="f4",  # the previous value, by this row's location and scale
    coarse=("f4", SPAN_COUNT),
    observed="f4",  # the next observed value within the lookahead, or 0
    proximity="f4",  # 1 / (1 + the rows until that value), or 0
    # What is computed from both.
    previous="f4",
    has_previous="f4",
    is_known="f4",  # `value` is the current row's
    hold_logit="f4",  # added to the repeat's
    history=("f4", 2 * LANES),
    age_features=("f4", AGE_FEATURES),
    shared_regressors=("f4", SHARED_REGRESSORS),
    column_regressors=("f4", COLUMN_REGRESSORS),
    # Of the step: the last one, its regression, the change in `predicted`, and that towards `observed`.
    forecasts=("f4", FORECAST_COUNT),
    anchors=("f4", LOGISTIC_COUNT),  # the logistics' centres, before the network moves them
    scales=("f4", LOGISTIC_COUNT),  # the units of their offsets and widths
)

COLUMN = _define_record(
    origin="f8",
    step="f8",
    first_level="i8",  # in `Tables.constants`
    level_count="i8",
    first_class="i8",  # the row of its first level in the class tables, or −1
    first_constraint="i8",
    stop_constraint="i8",
    formula="i8",  # the constraint that determines the value, or −1
    noise="f4",  # of the coarse sample
    deviation="f4",  # of all rows
    median_step="f4",
    median_residual="f4",
    max_step="f4",
    max_residual="f4",  # in scales; 0 for no limit
    low="f4",
    high="f4",
    period="f4",  # of an angle, and otherwise 0
    blank="f4",
    floor="f4",  # a value below this one becomes `blank`
    # A meter's level never decreases, except to `restart` or below, which it must do on reaching `ceiling`.
    restart="f4",
    ceiling="f4",
    decade_starts=("f4", COARSE_DECADES),  # the magnitudes from which the resolution is 10, 100, ...
    step_scales=("f4", STEP_LOGISTICS),
    column_gains=("f4", COLUMN_REGRESSORS),
    step_knots=("f4", LANES),
    step_features=("f4", (STEP_KNOTS, STEP_FEATURES)),
    hold_logits=("f4", (2, HOLD_ROWS)),  # by `has_changed` and `hold_rows`
    bin_starts=("f4", BIN_COUNT),
    rank_features=("f4", (BIN_COUNT + 1, RANK_FEATURES)),  # at the bins' edges
    # By component. They are 0 for a component that is not a bin, and so is a bin without readings.
    bin_widths=("f4", COMPONENT_LANES),
    bin_centres=("f4", COMPONENT_LANES),
    bin_spans=("f4", COMPONENT_LANES),  # within which a value is drawn
)

CONSTRAINT = _define_record(
    kind="i8",
    sign="i8",  # 1 for a lower bound, −1 for an upper bound
    is_strict="i8",
    tolerance="f8",  # of the formula; in quantized units for a determined value
    off="f8",  # of a tie: the value while the formula is 0, and the nearest other value
    on="f8",
    # The formula, in the column's physical units.
    form="i8",
    constant="f8",
    first_term="i8",
    stop_term="i8",
    first_knot="i8",  # in `Tables.constants`: a curve's inputs, followed by its outputs
    knot_count="i8",
    # The terms from `stop_term` to `stop_test` name classes: those that are exempt, or the only one.
    stop_test="i8",
    is_only_class="i8",
)

# A physical value or a covariate. `weight` is its factor in a sum, its power in a product, or its class.
TERM = _define_record(source="i8", index="i8", weight="f8")

# The distribution of one value. The arrays are indexed by component.
MIXTURE = _define_record(
    weights=("f4", COMPONENT_LANES),  # logits, until `normalize_weights`
    centres=("f4", COMPONENT_LANES),
    widths=("f4", COMPONENT_LANES),
    values=("f4", COMPONENT_LANES),  # the value that every component would give
)


class Tables(NamedTuple):
    """Everything about a model that the kernel reads, except the network's weights."""

    columns: np.ndarray  # of COLUMN
    constraints: np.ndarray  # of CONSTRAINT
    terms: np.ndarray  # of TERM
    constants: np.ndarray  # float64
    level_gains: np.ndarray  # (column, padded regressor): covariates, then the columns' value features
    step_gains: np.ndarray  # (column, padded regressor): the shared regressors, then the columns' steps
    class_offsets: np.ndarray  # (class level, column)
    class_scales: np.ndarray


class Workspace(NamedTuple):
    """Zeroed float32 (result, padded size) arrays for the inputs and outputs of the layers."""

    level_regressors: np.ndarray
    step_regressors: np.ndarray
    trunk_inputs: np.ndarray
    # The trunk's output, the features of the row's earlier columns, and the current column's history.
    column_inputs: np.ndarray
    hidden: np.ndarray
    residual: np.ndarray
    outputs: np.ndarray
