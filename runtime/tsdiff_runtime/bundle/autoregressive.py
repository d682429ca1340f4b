"""The model metadata that only the plant recipe has. `rename` maps each field to its stored key."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tsdiff_runtime.bundle.moments import MomentModel

CONTEXT_ROWS = 8  # before a block: the end of the previous block, or else a warm-up that is discarded
LOOKAHEAD_ROWS = 8  # after a block; the decoder reads their coarse sample
MAX_COLUMNS = 128
MAX_STATES = 1024  # of the latent regimes' Markov chain
LATENT_REGIME_WINDOWS = 6  # over which the mean that defines a latent regime is taken

PositiveFinite = Annotated[float, Meta(gt=0, lt=1e30)]
Finite = Annotated[float, Meta(gt=-1e30, lt=1e30)]
Index = Annotated[int, Meta(ge=0, lt=MAX_STATES)]
RowCount = Annotated[float, Meta(ge=1, le=1e9)]
Matrix = tuple[tuple[Finite, ...], ...]


class QuantizedColumn(
    Struct,
    frozen=True,
    omit_defaults=True,
    rename={"period": "turn", "wrap_start": "lowest", "initial_totals": "totals"},
):
    """A channel, condition or regime that is sampled on every row as an integer, its quantized value q.

    The physical value is `levels[q]`, or else `origin + step × q`.
    """

    name: str
    role: Literal["channel", "condition", "regime"] = "channel"
    step: PositiveFinite = 1.0
    origin: Finite = 0.0
    levels: tuple[Finite, ...] = ()
    decimals: Annotated[int, Meta(ge=0, le=30)] | None = None
    digits: Annotated[int, Meta(ge=0, le=7)] = 0  # significant digits, if large values have coarser steps
    mean: Finite = 0.0  # of q
    deviation: PositiveFinite = 1.0
    # An angle has `period` quantized values, centred on 0. Its physical values wrap around to `wrap_start`.
    period: Annotated[int, Meta(ge=0)] = 0
    wrap_start: Finite = 0.0
    # For a meter, q is the increment. The initial total depends on the conditions, such as wear: it is one of
    # the evenly spaced quantiles `initial_totals`, scaled and shifted by two regressions on the
    # `DesignMatrix`, and at least `floor`.
    initial_totals: tuple[Finite, ...] = ()
    total_gains: tuple[Finite, ...] = ()
    total_log_scale: tuple[Finite, ...] = ()
    # If the meter restarts by the calendar, the initial total is a multiple of this: the mean total in equal
    # parts of the period. `origin` is then the reading that it restarts from.
    restart_profile: tuple[Finite, ...] = ()
    blank: Finite | None = None  # the q that encodes a blank reading
    floor: Finite = 0.0  # with `blank`: any q below this one decodes as blank


class DurationQuantiles(
    Struct, frozen=True, omit_defaults=True, rename={"row_counts": "rows", "decay_rows": "falls"}
):
    """The distribution of the length of a batch or a life. Quantiles are evenly spaced."""

    classes: tuple[int, ...]  # empty, except in the tables that `compat.durations` reads
    row_counts: Annotated[tuple[RowCount, ...], Meta(min_length=1)]  # quantiles over all conditions
    decay_rows: tuple[RowCount, ...] = ()  # for lives: quantiles of the rows in which hi would go from 1 to 0
    # If the length depends on the conditions, its logarithm is one of the quantiles `residuals`, scaled and
    # shifted by two regressions on the `DesignMatrix`.
    residuals: tuple[Finite, ...] = ()
    location: tuple[Finite, ...] = ()
    log_scale: tuple[Finite, ...] = ()
    # For lives, a third: of the decay rows over those that have the same quantile as the lifetime.
    decay_log_ratio: tuple[Finite, ...] = ()


class PlantMetadata(
    Struct,
    frozen=True,
    omit_defaults=True,
    rename={
        "start_hour_fractions": "hours",
        "batch_durations": "batches",
        "mean_trajectory": "course",
        "life_durations": "lives",
        "regime_centres": "centres",
        "regime_metric": "metric",
        "regime_deviations": "spreads",
        "regime_transitions": "moves",
        "likelihood_linear": "evidence",
        "likelihood_quadratic": "overlap",
    },
):
    columns: Annotated[tuple[QuantizedColumn, ...], Meta(min_length=1, max_length=MAX_COLUMNS)]  # as sampled
    noise: PositiveFinite  # on the coarse sample that the decoder reads, in standard deviations of a column
    # The fraction of windows that start in each hour of the day, or of the week. Empty without a timetable.
    start_hour_fractions: tuple[Annotated[float, Meta(ge=0, le=1)], ...] = ()
    batch_durations: tuple[DurationQuantiles, ...] = ()
    mean_trajectory: Matrix = ()  # (point, column): the standardized mean batch, from start to end
    life_durations: tuple[DurationQuantiles, ...] = ()
    # Latent regimes, which are `ModelMetadata.clusters`.
    regime_centres: Matrix = ()  # (regime, column), standardized
    regime_metric: Matrix = ()  # (column, axis): the space in which the nearest centre is found
    regime_deviations: tuple[tuple[PositiveFinite, ...], ...] = ()  # of a window's mean about its centre
    # Their Markov chain: the regime of every state, and the (source, target, count) of every transition.
    state_regimes: Annotated[tuple[Index, ...], Meta(max_length=MAX_STATES)] = ()
    state_transitions: tuple[tuple[Index, Index, PositiveFinite], ...] = ()
    regime_transitions: tuple[tuple[Annotated[float, Meta(ge=0, lt=1e30)], ...], ...] = ()  # `compat.regimes`
    # The log-likelihood of a window's standardized mean m under condition features f is f·A·m − f·Q·f / 2.
    likelihood_linear: Matrix = ()  # A
    likelihood_quadratic: Matrix = ()  # Q
    moments: MomentModel = MomentModel()

    def __post_init__(self) -> None:
        columns, regimes, features = len(self.columns), len(self.regime_centres), len(self.likelihood_linear)
        matrices = {
            "course": (self.mean_trajectory, len(self.mean_trajectory) * bool(self.batch_durations), columns),
            "centres": (self.regime_centres, regimes, columns),
            "metric": (self.regime_metric, columns * bool(regimes), columns),
            "spreads": (self.regime_deviations, regimes, columns),
            "moves": (self.regime_transitions, regimes * (not self.state_regimes), regimes),
            "evidence": (self.likelihood_linear, features, columns),
            "overlap": (self.likelihood_quadratic, features, features),
        }
        for key, (matrix, height, width) in matrices.items():
            if len(matrix) != height or any(len(row) != width for row in matrix):
                raise ValueError(f"`{key}` has the wrong shape, expected {height} × {width}")
        if states := self.state_regimes:
            if set(states) != set(range(regimes)):
                raise ValueError(f"`state_regimes` is invalid, expected every regime below {regimes}")
            sources, targets = ({entry[side] for entry in self.state_transitions} for side in (0, 1))
            if sources != set(range(len(states))) or not targets <= sources:
                raise ValueError(
                    f"`state_transitions` is invalid, expected an exit from all {len(states)} states"
                )
        hours = self.start_hour_fractions
        if hours and not (len(hours) in (24, 7 * 24) and sum(hours) > 0):
            raise ValueError(f"`hours` has {len(hours)} fractions, expected 24 or 168 with a positive sum")
        if any(len(life.decay_rows) != len(life.row_counts) for life in self.life_durations):
            raise ValueError("`lives` has `falls` and `rows` of different lengths, expected equal lengths")

    @property
    def varying_conditions(self) -> tuple[str, ...]:
        """Names of the conditions that are sampled row by row. The others are steady network inputs."""
        return tuple(column.name for column in self.columns if column.role == "condition")
