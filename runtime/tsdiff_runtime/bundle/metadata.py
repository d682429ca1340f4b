"""The schema and the fitted statistics of a model's training data. Run directories and bundles store them."""

from itertools import pairwise
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from tsdiff_runtime.bundle.autoregressive import PlantMetadata
from tsdiff_runtime.bundle.degradation import DegradationModel
from tsdiff_runtime.bundle.operating_points import MAX_POINTS, OperatingPoint
from tsdiff_runtime.errors import check_field
from tsdiff_runtime.rules import Rule

HI = "hi"
REGIME = "regime"
MAX_WINDOW = 65_536


class Channel(Struct, frozen=True, omit_defaults=True):
    """A sensor. Its readings are `origin` plus a multiple of `resolution`, or one of `levels`."""

    name: str
    unit: str = ""
    resolution: float = 0.0  # 0: continuous
    origin: float = 0.0
    levels: tuple[float, ...] = ()  # ascending; for constants, switches, set-points and uneven grids
    decimals: int | None = None  # of the written readings, if `resolution` has more
    # (sampler output, reading) knots of a non-decreasing curve, which is flat at a frequent reading.
    warp: tuple[tuple[float, float], ...] = ()
    # (sampler output, width) knots. A reading is held until the output differs from it by the width.
    dead_band: tuple[tuple[float, float], ...] = ()
    # (sampler output, fraction) knots. The sensor samples more slowly: that fraction of rows repeat.
    stale: tuple[tuple[float, float], ...] = ()
    heading: str = ""  # in the training file, if it differs from `name`
    # If the channel is blank while the machine is off: the sentinel in those rows, just below its range.
    blank_value: float | None = field(default=None, name="blank")

    def __post_init__(self) -> None:
        is_monotonic = all(a[0] < b[0] and a[1] <= b[1] for a, b in pairwise(self.warp))
        check_field(
            len(self.warp) != 1 and is_monotonic, "warp", self.warp, "none, or at least 2 rising knots"
        )
        check_field(0 <= (self.decimals or 0) <= 16, "decimals", self.decimals, "0 to 16")


class Condition(Struct, frozen=True, omit_defaults=True):
    """A variable that generation is conditioned on. Categorical if it has `classes`, else continuous."""

    name: str
    classes: tuple[str, ...] = ()
    definition: str = ""
    # One unit of the condition is `scale` of `scale_unit`: hi 1 is 125 cycles on C-MAPSS.
    scale: float = 1.0
    scale_unit: str = ""
    heading: str = ""  # in the training file, if it differs from `name`
    normal_class: str = ""  # the class without a fault; empty if there is none, or it is ambiguous


class TableLayout(Struct, frozen=True, omit_defaults=True):
    """The properties of a table that training detected, beyond the data settings and the headings."""

    separator: str = ""
    decimal: str = ""
    unnamed_columns: Annotated[int, Meta(ge=0)] = 0  # the column count of a file without a header
    date_order: str = ""  # such as "dmy", if the dates were ambiguous
    step: Annotated[float, Meta(ge=0)] = 0.0  # between rows; 0 without a time column
    step_in_seconds: bool = False  # otherwise in the unit of the time column
    resampled: bool = False
    scheduled: tuple[str, ...] = ()  # headings of the resampled tags that report at fixed times
    off_hours: bool = False  # some times of the day or the week have no rows
    quality: dict[str, str] = field(default_factory=dict)  # quality column → its convention, or its good cell
    markers: dict[str, tuple[float, ...]] = field(default_factory=dict)  # channel → codes for no reading


class Schema(Struct, frozen=True, omit_defaults=True):
    """The names and meanings of a data set's columns."""

    source: str
    channels: Annotated[tuple[Channel, ...], Meta(min_length=1)]
    conditions: tuple[Condition, ...] = ()
    regimes: tuple[str, ...] = ()  # operating modes, which can change from row to row
    sample_rate: float | None = None  # Hz
    # The settings that the training files were read with, so that `evaluate` reads real data the same way.
    data_settings: dict[str, Any] = field(default_factory=dict, name="reading")
    # C-MAPSS columns that are not channels → their typical value per regime, or one value without regimes.
    fixed_columns: dict[str, tuple[float, ...]] = field(default_factory=dict)
    timezone: str = ""  # the plant's IANA zone; without one, dates are local time stored as if UTC
    dtype: Literal["float32", "float64"] = "float32"  # float64 where float32 would lose a channel's steps
    time_heading: str = ""  # of the training file's time column
    run_headings: tuple[str, ...] = ()  # of its columns that identify the machine or the run
    layout: TableLayout | None = None  # which --fill and --continue-from apply

    @property
    def channel_names(self) -> tuple[str, ...]:
        return tuple(channel.name for channel in self.channels)

    @property
    def condition_names(self) -> tuple[str, ...]:
        return tuple(condition.name for condition in self.conditions)


class ConditionTable(Struct, frozen=True, omit_defaults=True):
    """The combinations of condition values in training (classes by index), and their window counts."""

    rows: Annotated[tuple[tuple[float, ...], ...], Meta(min_length=1)]
    counts: tuple[float, ...]
    is_anonymized: bool = field(default=False, name="blurred")  # see `privacy`


class RegimeChain(Struct, frozen=True):
    """Operating regimes as a Markov chain over rows."""

    probabilities: tuple[float, ...] = field(name="shares")  # the marginal distribution
    transitions: tuple[tuple[float, ...], ...]  # [from][to]


class Cluster(Struct, frozen=True):
    """A mixture component of the windows, such as a failure mode, with a Gaussian over the conditions."""

    weight: Annotated[float, Meta(gt=0)] = field(name="share")
    centre: tuple[float, ...]
    width: tuple[Annotated[float, Meta(gt=0)], ...]


class HiLevel(Struct, frozen=True):
    """The per-channel mean and standard deviation of training rows near one value of hi."""

    hi: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


# Recording digest → the [start, stop) row spans that were trained on. Any other row is held out.
TrainingSpans = dict[str, tuple[tuple[int, int], ...]]


class ModelMetadata(Struct, frozen=True, omit_defaults=True):
    """Everything that generation needs besides the networks."""

    schema: Schema
    window: Annotated[int, Meta(ge=1, le=MAX_WINDOW)]
    condition_table: ConditionTable = field(name="joint")
    channel_deviations: tuple[float, ...] = field(name="spread")  # within a regime, in physical units
    training_spans: TrainingSpans = field(name="seen")
    clusters: tuple[Cluster, ...] = ()
    speed_condition: str = ""  # a shaft speed, whose untrained values are generated by time stretching
    regime_chain: RegimeChain | None = None
    hi_levels: tuple[HiLevel, ...] = ()
    # The minimum and maximum number of rows that a recording takes from one window.
    hop_range: tuple[int, int] = field(default=(1, 1), name="hops")
    rules: tuple[Rule, ...] = ()  # that the training rows obey
    plant: PlantMetadata | None = None
    dropped_rules: tuple[str, ...] = ()  # by the user, so that `evaluate` does not look for them again
    operating_points: Annotated[tuple[OperatingPoint, ...], Meta(max_length=MAX_POINTS)] = ()  # of vibration
    # `condition_table` has the last rows of windows. If lives start above its hi: the initial row per class.
    initial_conditions: tuple[tuple[float, ...], ...] = field(default=(), name="newest")
    degradation: DegradationModel | None = None  # if hi declines along the training recordings
    # The name of a condition → for every class, the rows of its longest episode.
    longest_episodes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    trained_months: tuple[Annotated[int, Meta(ge=0, le=11)], ...] = ()  # with dated rows; January is 0

    def __post_init__(self) -> None:
        schema, table, (min_hop, max_hop) = self.schema, self.condition_table, self.hop_range
        check_field(
            1 <= min_hop <= max_hop <= self.window,
            "hops",
            self.hop_range,
            f"a range within 1 to {self.window}",
        )
        is_known = self.speed_condition in ("", *schema.condition_names)
        check_field(is_known, "speed_condition", self.speed_condition, "the name of a condition")
        rule_channels = {name for rule in self.rules for name in rule.channels}
        check_field(
            rule_channels <= set(schema.channel_names), "rules[].channel", rule_channels, "channel names"
        )
        if self.degradation:
            continuous_names = [condition.name for condition in schema.conditions if not condition.classes]
            check_field(
                HI in continuous_names, "schema.conditions", continuous_names, "hi, for `degradation`"
            )
            feature_count = sum(len(c.classes) or c.name != HI for c in schema.conditions)
            self.degradation.check_shapes(len(schema.channels), len(schema.regimes) or 1, feature_count)
        for name, rows, length in (
            ("spread", [self.channel_deviations], len(schema.channels)),
            ("joint.counts", [table.counts], len(table.rows)),
            ("joint.rows[]", table.rows, len(schema.conditions)),
            ("newest[]", self.initial_conditions, len(schema.conditions)),
            ("schema.fixed_columns[]", schema.fixed_columns.values(), max(1, len(schema.regimes))),
            (
                "regime_chain.shares",
                [self.regime_chain.probabilities if self.regime_chain else ()],
                len(schema.regimes),
            ),
        ):
            invalid_row = next((row for row in rows if len(row) != length), None)
            check_field(invalid_row is None, name, invalid_row, f"{length} values")

    @property
    def window_shape(self) -> tuple[int, int]:
        return self.window, len(self.schema.channels)
