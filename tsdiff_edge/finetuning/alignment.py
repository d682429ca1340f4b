"""Match a new machine's channels, conditions and sample rate to an old model's."""

from dataclasses import replace

import msgspec
import numpy as np

from tsdiff_edge.data.health import get_hi_cap
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.running import add_missing_hi
from tsdiff_edge.finetuning.resampling import compute_rate_ratio, count_common_rows
from tsdiff_edge.formatting import format_rate
from tsdiff_runtime.bundle.metadata import HI, Condition, ModelMetadata, Schema
from tsdiff_runtime.errors import TsdiffError

HEALTHY_CLASSES = ("normal", "healthy", "good", "ok", "none")
MIN_COMMON_ROWS = 8  # at the lower rate, for comparing the two machines' spectra
MISSING_HI_HINT = (
    "That model knows no lifetimes, so it cannot infer hi. If every run ends in failure, give "
    "--run-to-failure; if a log records the failures, give --events. Name other conditions with --condition."
)


def align_to_model(data: Recordings, metadata: ModelMetadata, assumes_running: bool) -> Recordings:
    """Return `data` with its columns in the model's order. Missing class labels become the healthy class.

    If `assumes_running` and `data` has no hi, all its units are marked as running.
    """
    old = metadata.schema
    if assumes_running and HI not in data.schema.condition_names:
        data = add_missing_hi(data, old)
    data = _add_assumed_labels(data.with_schema(sample_rate=data.schema.sample_rate or old.sample_rate), old)
    new = data.schema
    channel_order = np.argsort(pair_channels(new, old)).tolist()
    # Surrogates can omit a number such as the load, but not a condition that separates healthy from faulty.
    required = tuple(
        entry.name for entry in old.conditions if entry.classes or entry.name in (HI, *new.condition_names)
    )
    lacks_hi = HI in required and HI not in new.condition_names
    hint = MISSING_HI_HINT if lacks_hi else "Name them with --condition."
    condition_order = _match_names("conditions", new, old, new.condition_names, required, hint)
    regime_order = _match_names("regimes", new, old, new.regimes, old.regimes, "Train without --from.")
    for condition in new.conditions:
        expected = old.conditions[old.condition_names.index(condition.name)]
        if bool(condition.classes) != bool(expected.classes):
            value_type = "classes" if expected.classes else "numbers"
            raise TsdiffError(
                f"The model of {old.source} has {value_type} as '{expected.name}', and {new.source} has not."
            )
    if get_hi_cap(new) != get_hi_cap(old):
        raise TsdiffError(
            f"hi is capped at {get_hi_cap(old) or 'nothing'} in the model of {old.source}, and at "
            f"{get_hi_cap(new) or 'nothing'} in {new.source}. Give both the same data.hi_cap."
        )
    _check_sample_rates(new, metadata)
    regimes = None if data.regimes is None else np.argsort(regime_order).astype(np.int16)[data.regimes]
    data = _select_columns(data, channel_order, condition_order)
    return replace(data, regimes=regimes).with_schema(regimes=old.regimes)


def pair_channels(new: Schema, old: Schema) -> list[int]:
    """Return the old index of every new channel. They pair by name, unless both schemas have one channel."""
    if len(new.channels) == len(old.channels) == 1:
        return [0]
    if added := [name for name in new.channel_names if name not in old.channel_names]:
        unpaired = [name for name in old.channel_names if name not in new.channel_names]
        hint = f"Pair them as in --rename {added[0]}={unpaired[0]}, or leave" if unpaired else "Leave"
        raise TsdiffError(
            f"{new.source} has {', '.join(added)}, and the model of {old.source} has only "
            f"{', '.join(old.channel_names)}. {hint} them out with --channel or --drop."
        )
    return [old.channel_names.index(name) for name in new.channel_names]


def restrict_to_schema(surrogates: Recordings, new: Schema) -> Recordings:
    """Return the old machine's recordings with only the channels and conditions of `new`."""
    condition_indices = [surrogates.schema.condition_names.index(name) for name in new.condition_names]
    return _select_columns(surrogates, pair_channels(new, surrogates.schema), condition_indices)


def find_assumed_labels(new: Schema, old: Schema) -> list[Condition]:
    """Return the conditions that only `old` has, reduced to their healthy class."""
    assumed = []
    for condition in old.conditions:
        healthy = tuple(name for name in condition.classes if name.lower() in HEALTHY_CLASSES)
        if healthy and condition.name not in new.condition_names:
            assumed.append(msgspec.structs.replace(condition, classes=healthy[:1]))
    return assumed


def _add_assumed_labels(data: Recordings, old: Schema) -> Recordings:
    assumed = find_assumed_labels(data.schema, old)
    conditions = np.pad(data.conditions, ((0, 0), (0, len(assumed))))
    return replace(data, conditions=conditions).with_schema(conditions=(*data.schema.conditions, *assumed))


def _select_columns(data: Recordings, channel_indices: list[int], condition_indices: list[int]) -> Recordings:
    return replace(
        data,
        values=data.values.take(channel_indices, axis=1),
        conditions=data.conditions.take(condition_indices, axis=1),
    ).with_schema(
        channels=tuple(data.schema.channels[index] for index in channel_indices),
        conditions=tuple(data.schema.conditions[index] for index in condition_indices),
    )


def _match_names(
    field: str, new: Schema, old: Schema, actual: tuple[str, ...], expected: tuple[str, ...], hint: str
) -> list[int]:
    """Return the index in `actual` of every `expected` name. Raise TsdiffError unless the sets are equal."""
    mismatches = {
        "lacks": [name for name in expected if name not in actual],
        "adds": [name for name in actual if name not in expected],
    }
    if differences := [f"{verb} {', '.join(names)}" for verb, names in mismatches.items() if names]:
        raise TsdiffError(
            f"--from needs the {field} of the model of {old.source}, "
            f"and {new.source} {' and '.join(differences)}. {hint}"
        )
    return [actual.index(name) for name in expected]


def _check_sample_rates(new: Schema, metadata: ModelMetadata) -> None:
    old = metadata.schema
    if (ratio := compute_rate_ratio(new, old)) == 1:
        return
    if count_common_rows(metadata.window, ratio) < MIN_COMMON_ROWS:
        reason = (
            f"its window of {metadata.window} rows allows a factor of {metadata.window / MIN_COMMON_ROWS:g}"
        )
    elif old.regimes:
        reason = "regimes are labels per row"
    elif any(entry.name == HI and entry.scale_unit in ("steps", "cycles") for entry in old.conditions):
        reason = "the cap of hi counts rows"
    else:
        return
    raise TsdiffError(
        f"{new.source} has {format_rate(new.sample_rate or 0)}, the model of {old.source} has "
        f"{format_rate(old.sample_rate or 0)}, and {reason}. Bring them to one rate, as with --resample."
    )
